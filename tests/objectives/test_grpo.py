"""GRPO's loss and its sampling, against TRL and against the formula on whole rows."""

import statistics

import pytest
import torch

from lm_modules import LLaMA, TokenData, load
from lm_modules.callbacks import FileLog, RunCheckpoint
from lm_modules.errors import UserError
from lm_modules.objectives import GRPO, log_probs
from tests.data.templates import require_trl
from tests.harness import History, quiet_trainer, read_rows
from tests.models.tiny import gradients

from .tiny import LETTERS, NAMES, VOCAB, data_of, early_letters, even_records, make, tokenizer, write_prompts

EOS = VOCAB - 1


@pytest.fixture(scope="module")
def prompts(tmp_path_factory):
    return write_prompts(tmp_path_factory.mktemp("grpo") / "prompts.jsonl")


def first_batch(path, **settings):
    return next(iter(data_of(path, **settings).train_dataloader()))


def whole_row_loss(model, rollouts, temperature=1.0):
    """Each completion alone, after its prompt, with all logits."""
    total = 0
    for completion, advantage in zip(rollouts.completions, rollouts.advantages, strict=True):
        logits = model(torch.tensor([completion.prompt.ids + completion.ids[:-1]]))[0, -len(completion.ids) :]
        total -= advantage * (logits / temperature).log_softmax(-1)[range(len(logits)), completion.ids].sum()
    return total


@pytest.mark.parametrize("name", NAMES)
def test_the_gradient_is_that_of_each_completion_alone(name, prompts, monkeypatch):
    monkeypatch.setattr(log_probs, "_CPU_PASS", 8)  # The rows take several passes.
    model = make(name, objective=GRPO([early_letters], group_size=4, max_new_tokens=12, temperature=0.7))
    batch = first_batch(prompts, micro_bsz=5)
    scores = model.loss(batch)
    rollouts = batch.prompts.rollouts
    lengths = [len(each.ids) for each in rollouts.completions]
    assert len({len(each.ids) for each in batch.prompts.all}) > 1 and len(set(lengths)) > 1
    assert scores.count == sum(lengths)
    wanted = gradients(model, whole_row_loss(model, rollouts, 0.7))
    size = max(gradient.abs().max() for gradient in wanted)
    torch.testing.assert_close(gradients(model, scores.loss), wanted, atol=2e-5 * size, rtol=0)


def nothing_for_a(completions, **_):
    return [None if text.startswith(("a", "b", "c")) else float("e" in text) for text in completions]


def masked(function):
    def reward(**arguments):
        applies = nothing_for_a(**arguments)
        return [x if y is not None else None for x, y in zip(function(**arguments), applies, strict=True)]

    return reward


TRL_CASES = {
    "defaults": {},
    "grpo": {"loss_type": "grpo"},
    "bnpo": {"loss_type": "bnpo"},
    "dr_grpo": {"loss_type": "dr_grpo", "scale_rewards": "none"},
    "batch": {"scale_rewards": "batch", "temperature": 0.7},
    "kl": {"beta": 0.3},
    **{
        f"kl-masked-{kind}": {"beta": 0.3, "mask_truncated_completions": True, "loss_type": kind}
        for kind in ("dapo", "grpo")
    },
}


@pytest.mark.slow
@pytest.mark.parametrize("settings", TRL_CASES.values(), ids=TRL_CASES)
def test_one_update_is_trls(settings, prompts, tmp_path, monkeypatch):
    """Our Trainer samples and steps. TRL's gets the same samples, and each subtracts its gradient."""
    require_trl()
    monkeypatch.setenv("HF_HUB_DISABLE_TELEMETRY", "1")
    monkeypatch.setenv("TRL_EXPERIMENTAL_SILENCE", "1")
    from datasets import Dataset
    from transformers import AutoTokenizer, LlamaConfig, LlamaForCausalLM
    from trl import GRPOConfig, GRPOTrainer

    torch.manual_seed(0)
    sizes = {"hidden_size": 16, "intermediate_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2}
    config = LlamaConfig(vocab_size=VOCAB, initializer_range=0.2, bos_token_id=None, eos_token_id=EOS, **sizes)
    LlamaForCausalLM(config).save_pretrained(tmp_path / "start")
    tokenizer().save_pretrained(tmp_path / "start")
    policy = LlamaForCausalLM.from_pretrained(tmp_path / "start")
    for weight in policy.parameters():  # Away from the reference, so that the KL term has a gradient.
        weight.data += 0.05 * torch.randn_like(weight)

    seen = []

    def record(prompts, completion_ids, number, **_):
        seen.extend(zip(prompts, completion_ids, number, strict=True))
        return [None] * len(prompts)

    rewards, weights = [masked(early_letters), masked(even_records), nothing_for_a], [1.0, 0.5, -2.0]
    objective = GRPO([*rewards, record], [*weights, 0], group_size=4, max_new_tokens=10, **settings)
    ours = load(tmp_path / "start", objective=objective, optimizer="sgd", weight_decay=0.0)
    ours.tokenizer_record, ours.learning_rate = tokenizer().record(), 1.0

    def renamed(model):
        return ours.spec.converter.from_hf(config.to_dict(), model.state_dict())[1]

    ours.network.load_state_dict(renamed(policy))
    before = {name: tensor.clone() for name, tensor in ours.network.state_dict().items()}
    accumulation = 1 if settings.get("loss_type") == "bnpo" else 2  # TRL shuffles rows among its micro-batches.
    history = History()
    trainer = quiet_trainer(max_steps=1, accumulate_grad_batches=accumulation, limit_val_batches=0, callbacks=[history])
    trainer.fit(ours, data_of(prompts, micro_bsz=4 // accumulation))
    assert {ids[-1] == EOS for _, ids, _ in seen} == {True, False}

    def rollouts(texts, trainer):
        assert texts == [text for text, _, _ in seen]
        prompt_ids = [[LETTERS.index(letter) for letter in text] for text in texts]
        return {"prompt_ids": prompt_ids, "completion_ids": [ids for _, ids, _ in seen], "logprobs": None}

    words = AutoTokenizer.from_pretrained(tmp_path / "start", pad_token="<end>")
    monkeypatch.setattr(
        type(words),
        "batch_decode",
        lambda _, rows, **__: [tokenizer().decode(row).removesuffix("<end>") for row in rows],
        raising=False,
    )
    plain = {"use_cpu": True, "bf16": False, "gradient_checkpointing": False, "report_to": "none", "disable_tqdm": True}
    step = {"optim": "sgd", "learning_rate": 1.0, "max_grad_norm": 0, "max_steps": 1, "lr_scheduler_type": "constant"}
    batch = {"per_device_train_batch_size": 16 // accumulation, "gradient_accumulation_steps": accumulation}
    batch |= {"num_generations": 4, "max_completion_length": 10, "shuffle_dataset": False, "reward_weights": weights}
    arguments = GRPOConfig(str(tmp_path), save_strategy="no", logging_steps=1, **plain, **step, **batch, **settings)
    records = Dataset.from_list([{"prompt": text, "number": number} for text, _, number in seen[::4]])
    theirs = GRPOTrainer(policy, rewards, arguments, records, processing_class=words, rollout_func=rollouts)
    theirs.train()

    assert max((renamed(policy)[name] - tensor).abs().max() for name, tensor in before.items()) > 1e-2
    torch.testing.assert_close(ours.network.state_dict(), renamed(policy), atol=1e-5, rtol=0)
    found, wanted = history.updates[1], theirs.state.log_history[0]
    names = {"loss": "loss", "reward": "reward", "completion_length": "completions/mean_length"}
    names |= {"cut_off": "completions/clipped_ratio", "reward/nothing_for_a": "rewards/nothing_for_a/mean"}
    for name, trls in names.items():
        assert found[f"train/{name}"] == pytest.approx(wanted[trls], abs=1e-5), name


def count_tokens(network):
    """The shapes of the tokens that the network reads, with whether gradients are on."""
    calls = []
    network.register_forward_pre_hook(lambda _, inputs: calls.append((*inputs[0].shape, torch.is_grad_enabled())))
    return calls


@pytest.mark.parametrize("name", ["rwkv7", "llama", "gemma"])
def test_a_prompt_is_read_once_and_a_finished_row_no_more(name, prompts):
    def differing(completions, **_):
        return list(range(len(completions)))

    model = make(name, objective=GRPO([differing], group_size=7, max_new_tokens=20))
    calls, batch = count_tokens(model.network), first_batch(prompts)
    model.loss(batch)
    width = max(len(each.ids) for each in batch.prompts.all)
    sampling, training = ([call[:2] for call in calls if call[2] == has_grad] for has_grad in (False, True))
    rollouts = batch.prompts.rollouts
    lengths = [len(each.ids) for each in rollouts.completions]
    assert sampling == [(2, width)] + [(sum(n > step for n in lengths), 1) for step in range(1, max(lengths))]
    trained = [n - 1 for n, advantage in zip(lengths, rollouts.advantages, strict=True) if advantage and n > 1]
    assert training == [(2, width), (len(trained), max(trained))] and len(trained) < 14


def test_samples_depend_on_the_seed_and_the_sample_alone(prompts):
    def sampled(accumulation, seed=0, **settings):
        seen = []

        def record(completion_ids, **_):
            seen.append(completion_ids)
            return [0] * len(completion_ids)

        torch.manual_seed(accumulation)
        model = make("llama", objective=GRPO([record], group_size=3, max_new_tokens=6, **settings), weight_decay=0.0)
        data = data_of(prompts, micro_bsz=4 // accumulation, seed=seed, val_fraction=0)
        quiet_trainer(max_steps=2, accumulate_grad_batches=accumulation).fit(model, data)
        return seen

    first, second = sampled(1)
    assert len(first) == 12 and first != second and len(set(map(tuple, first))) > 9
    assert sampled(4, generation_batch_size=2) == [first, second] != sampled(1, seed=1)


def test_the_entropy_is_the_policys_over_the_sampled_tokens(prompts):
    model = make("rwkv7", objective=GRPO([early_letters], group_size=3, max_new_tokens=5, temperature=0.5))
    batch = first_batch(prompts)
    total, count = model.loss(batch).metrics["entropy"]
    entropies = []
    for each in batch.prompts.rollouts.completions:
        logits = model(torch.tensor([each.prompt.ids + each.ids[:-1]]))[0, -len(each.ids) :]
        entropies += torch.distributions.Categorical(logits=logits / 0.5).entropy().tolist()
    assert total / count == pytest.approx(statistics.fmean(entropies), abs=1e-5)


def test_under_lora_the_reference_is_the_model_without_its_adapters(prompts):
    objective = GRPO([early_letters], group_size=3, max_new_tokens=5, beta=0.5)
    model, batch = make("lora", objective=objective), first_batch(prompts)
    kl = model.loss(batch).metrics["kl"]
    plain = make("lora")
    for name, weight in plain.named_parameters():
        if weight.requires_grad and "lora_A" not in name:
            weight.data.zero_()
    gaps = []
    for each in batch.prompts.rollouts.completions:
        inputs = torch.tensor([each.prompt.ids + each.ids[:-1]])
        targets = torch.tensor([[-100] * (len(each.prompt.ids) - 1) + each.ids])
        gaps.append((plain.log_probs(inputs, targets) - model.log_probs(inputs, targets))[targets >= 0])
    gap = torch.cat(gaps)
    assert not hasattr(model, "reference") and kl > 0.01
    assert kl.item() == pytest.approx((gap.exp() - gap - 1).mean().item(), abs=1e-5)


@pytest.mark.parametrize("name", ["llama", "lora", "rwkv7"])
def test_mixed_precision_gives_every_weight_its_gradient(name, prompts):
    """Autocast keeps a weight's copy from sampling, which has no gradient."""
    model = make(name, objective=GRPO([early_letters], group_size=4, max_new_tokens=4, beta=0.1))
    with torch.autocast("cpu", torch.bfloat16):
        loss = model.loss(first_batch(prompts)).loss
    assert all(gradient.abs().sum() > 0 for gradient in gradients(model, loss))


def test_a_completion_ends_at_the_models_last_position(prompts):
    model = make("nanogpt", ctx_len=8, objective=GRPO([early_letters], group_size=4))
    batch = first_batch(prompts, micro_bsz=6)
    loss, rollouts = model.loss(batch).loss, batch.prompts.rollouts
    assert {len(each.prompt.ids + each.ids) for each in rollouts.completions if each.cut_off} == {8}
    torch.testing.assert_close(
        gradients(model, loss), gradients(model, whole_row_loss(model, rollouts)), atol=1e-4, rtol=0
    )
    with pytest.raises(UserError, match=r"prompts.jsonl, line \d+: the prompt has \d tokens, which leaves no room"):
        make("nanogpt", ctx_len=3, objective=GRPO([early_letters])).loss(batch)


def test_in_a_trainer_of_ones_own_the_data_becomes_prompts_and_the_best_checkpoint_follows_the_reward(
    prompts, tmp_path
):
    torch.manual_seed(0)
    data = TokenData(prompts, ctx_len=16, micro_bsz=4, epoch_steps=4)
    objective = GRPO([early_letters], max_new_tokens=4, val_group_size=16)
    model = LLaMA(vocab_size=data.vocab_size, n_layer=1, n_embd=32, n_head=2, objective=objective)
    model.learning_rate = 1e-2
    trainer = quiet_trainer(max_steps=12, log_every_n_steps=4, callbacks=[FileLog(tmp_path), RunCheckpoint(tmp_path)])
    trainer.fit(model, data)
    rewards = {row["step"]: row["val/reward"] for row in read_rows(tmp_path, "val/reward")}
    best = torch.load(tmp_path / "checkpoints" / "best.ckpt", weights_only=True)
    assert best["global_step"] == max(rewards, key=rewards.get) > 4 and max(rewards.values()) > 3
    assert "completions at step 4: " in (tmp_path / "train_log.txt").read_text()


def test_a_run_without_signal_is_told_so_once(prompts):
    model = make("llama", objective=GRPO([lambda completions: [1] * len(completions)], max_new_tokens=2))
    with pytest.warns(UserWarning, match="In 3 updates no group's rewards have differed") as caught:
        quiet_trainer(max_steps=7, limit_val_batches=0).fit(model, data_of(prompts))
    assert sum("no group's" in str(each.message) for each in caught) == 1


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"rewards": []}, "GRPO needs a reward"),
        ({"reward_weights": [1, 2]}, "reward_weights is"),
        ({"group_size": 1}, "group_size must be at least 2"),
        ({"max_new_tokens": 0}, "max_new_tokens must be at least 1"),
        ({"temperature": 0}, "temperature must be a number above 0"),
        ({"beta": -1}, "beta must be at least 0"),
        ({"top_p": 2}, "top_p must be"),
        ({"loss_type": "sapo"}, "loss_type must be one of dapo, grpo, dr_grpo, bnpo"),
    ],
)
def test_bad_settings_are_refused_by_name(settings, message):
    with pytest.raises(UserError, match=message):
        GRPO(**{"rewards": [early_letters]} | settings)


def test_a_batch_without_prompts_is_refused():
    with pytest.raises(UserError, match=r"prompts=True"):
        make("llama", objective=GRPO([early_letters])).loss((torch.ones(1, 2).long(), torch.ones(1, 2).long()))

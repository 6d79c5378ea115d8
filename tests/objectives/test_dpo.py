"""DPO, against TRL's and from the command line."""

import copy
import json
import math

import pytest
import torch

from lm_modules import Batch, NanoGPT, load
from lm_modules.errors import UserError
from lm_modules.objectives import DPO
from tests.data.templates import require_trl
from tests.harness import cli, loader, quiet_trainer, read_rows
from tests.models.tiny import NETWORKS, SIZES, padded
from tests.strategies.ranks import on_ranks

STRATEGIES = ["fsdp", "deepspeed_stage_3"]
PAIRS = [([3, 4, 5], [6, 7, 2], [8, 2]), ([9], [10, 2], [11, 12, 13, 14, 2]), ([4, 4], [5, 2], [6, 2])]


def paired(pairs):
    rows = []
    for prompt, *answers in pairs:
        for answer in answers:
            rows.append((torch.tensor(prompt + answer[:-1]), torch.tensor([-100] * (len(prompt) - 1) + answer)))
    return Batch(*padded(rows), paired=True)


@pytest.mark.slow
def test_the_loss_gradients_and_metrics_are_trls(tmp_path):
    require_trl()
    from datasets import Dataset
    from tokenizers import Tokenizer, models, pre_tokenizers
    from transformers import LlamaConfig, LlamaForCausalLM, PreTrainedTokenizerFast
    from trl import DPOConfig, DPOTrainer

    torch.manual_seed(0)
    sizes = {"hidden_size": 16, "intermediate_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2}
    policy, reference = (LlamaForCausalLM(LlamaConfig(vocab_size=16, initializer_range=0.2, **sizes)) for _ in range(2))
    reference.save_pretrained(tmp_path / "reference")
    ours = load(tmp_path / "reference", objective="dpo", dpo_beta=0.3).train()

    def renamed(tensors):
        return ours.spec.converter.from_hf(policy.config.to_dict(), tensors)[1]

    ours.network.load_state_dict(renamed(policy.state_dict()))

    words = Tokenizer(models.WordLevel({f"w{index}": index for index in range(16)}, unk_token="w0"))
    words.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=words, eos_token="w2", pad_token="w0")
    texts = [["".join(f" w{token}" for token in part) for part in pair] for pair in PAIRS]
    records = Dataset.from_list([dict(zip(("prompt", "chosen", "rejected"), text, strict=True)) for text in texts])
    plain = {"use_cpu": True, "bf16": False, "gradient_checkpointing": False, "report_to": "none"}
    settings = DPOConfig(str(tmp_path), beta=0.3, **plain)
    theirs = DPOTrainer(policy, reference, settings, train_dataset=records, processing_class=tokenizer)
    wanted = theirs.compute_loss(policy.train(), theirs.data_collator(list(theirs.train_dataset)))
    wanted.backward()

    found = ours.training_step(paired(PAIRS))
    found.backward()
    torch.testing.assert_close(found, wanted, atol=1e-6, rtol=0)
    gradients = renamed({name: weight.grad for name, weight in policy.named_parameters()})
    torch.testing.assert_close({name: x.grad for name, x in ours.network.named_parameters()}, gradients)
    names = {"chosen_reward": "chosen", "rejected_reward": "rejected", "margin": "margins", "accuracy": "accuracies"}
    for name, value in ours.loss(paired(PAIRS)).metrics.items():
        assert value.item() == pytest.approx(theirs._metrics["train"][f"rewards/{names[name]}"][-1], abs=1e-5)


@pytest.mark.parametrize("lora_rank", [0, 2])
@pytest.mark.parametrize("name", ["rwkv4", "rwkv7", "llama", "qwen35", "nanogpt"])
def test_training_comes_to_prefer_the_chosen_answers_over_the_starting_weights(name, lora_rank):
    kind, settings = NETWORKS[name]
    torch.manual_seed(0)
    model = kind(objective="dpo", lora_rank=lora_rank, **SIZES | settings)
    batch, start = paired(PAIRS), copy.deepcopy(model)
    assert model.training_step(batch).item() == pytest.approx(math.log(2))
    model.learning_rate, trainer = 3e-3, quiet_trainer(max_epochs=1, accumulate_grad_batches=2)
    trainer.fit(model, loader([paired(PAIRS[:1]), paired(PAIRS[1:])] * 4), loader([batch]))
    gain = (model.log_probs(*batch) - start.log_probs(*batch)).sum(1)
    margin = 0.1 * (gain[0::2] - gain[1::2]).mean().item()
    assert trainer.callback_metrics["val/margin"].item() == pytest.approx(margin, abs=1e-5)
    assert trainer.callback_metrics["val/loss"] < math.log(2) and "val/ppl" not in trainer.callback_metrics


def test_dropout_is_off_and_unpaired_rows_are_refused():
    with pytest.warns(UserWarning, match="without dropout"):
        model = NanoGPT(objective="dpo", dropout=0.5, **SIZES)
    assert model.training_step(paired(PAIRS)).item() == pytest.approx(math.log(2))
    with pytest.raises(UserError, match="data.pairs"):
        model.training_step(tuple(paired(PAIRS)))


@pytest.fixture(scope="module")
def preferences(tmp_path_factory):
    """A function from a run's name and length to the command that tunes a small LLaMA on preferences."""
    folder = tmp_path_factory.mktemp("dpo")
    records = [{"prompt": f"{n} and {n} make", "chosen": f" {2 * n}", "rejected": f" {n}{n}{n}"} for n in range(30)]
    (folder / "pairs.jsonl").write_text("\n".join(map(json.dumps, records)))
    data = ["--data.path", folder / "pairs.jsonl", "--data.tokenizer=byte", "--trainer.accelerator=cpu"]
    small = ["--model.n_layer=1", "--model.n_embd=32", "--trainer.max_steps=1", "--loss_plot=null"]
    cli("fit", "--config=llama.yaml", *data, *small, "--run_dir", folder / "base")

    def command(name, steps, *flags):
        recipe = ["--config=finetune.yaml", "--config=dpo.yaml", "--lr.init=1e-3", "--lr.total_steps=4"]
        quick = ["--trainer.log_every_n_steps=1", "--loss_plot=null", f"--trainer.max_steps={steps}"]
        return ["fit", *recipe, *data, *quick, "--weights", folder / "base", "--run_dir", folder / name, *flags]

    return folder, command


def _margins(folder):
    return [row["train/margin"] for row in read_rows(folder, "train/margin")]


def _run(commands):
    for command in commands:
        cli(*command)


def test_the_overlay_logs_rewards_resumes_and_leaves_a_plain_model(preferences):
    folder, command = preferences
    _run([command("whole", 4), command("parts", 2), command("parts", 4)])
    assert _margins(folder / "parts") == _margins(folder / "whole")
    last = read_rows(folder / "whole", "val/loss")[-1]
    assert last["val/margin"] == pytest.approx(last["val/chosen_reward"] - last["val/rejected_reward"], abs=1e-6)
    assert last["val/margin"] > 0 and last["val/accuracy"] == 1
    assert load(folder / "whole").settings["objective"] == "lm"


@pytest.fixture(scope="module")
def sharded(preferences):
    """The folder of the runs with and without LoRA: in one process, and under each strategy in one start of ranks."""
    folder, command = preferences
    commands = []
    for rank in (0, 2):
        cli(*command(f"one-{rank}", 4, f"--model.lora_rank={rank}"))
        for strategy in STRATEGIES:
            flags = [f"--model.lora_rank={rank}", f"--trainer.strategy={strategy}", "--data.micro_bsz=2"]
            commands.append(command(f"{strategy}-{rank}", 4, *flags))
    on_ranks(2, _run, commands)
    return folder


@pytest.mark.slow
@pytest.mark.parametrize("strategy", STRATEGIES)
@pytest.mark.parametrize("rank", [0, 2])
def test_sharded_runs_give_the_margins_of_one_process(sharded, strategy, rank):
    """From the command line. The tests of the strategies train DPO under every one."""
    assert _margins(sharded / f"{strategy}-{rank}") == pytest.approx(_margins(sharded / f"one-{rank}"), abs=1e-5)


def test_the_object_and_the_name_are_one_objective_with_a_reference_under_its_stored_name():
    models = []
    for settings in ({"objective": DPO(beta=0.3)}, {"objective": "dpo", "dpo_beta": 0.3}):
        models.append(NanoGPT(**SIZES | settings))
        assert models[-1].objective.beta == 0.3
    assert models[0].settings == models[1].settings
    assert {name.partition(".")[0] for name in models[0].state_dict()} == {"network", "reference"}
    with pytest.raises(UserError, match="dpo_beta is 0.2, and the objective has 0.3"):
        NanoGPT(objective=DPO(beta=0.3), dpo_beta=0.2, **SIZES)
    with pytest.raises(UserError, match="dpo_beta must be above 0"):
        NanoGPT(objective=DPO(beta=0), **SIZES)

import json
import random

import numpy as np
import pytest
import torch
from pytorch_lightning import Callback

from lm_modules import load
from lm_modules.batch import IGNORE
from lm_modules.callbacks import FileLog, RunCheckpoint
from lm_modules.callbacks.core.ranks import full_state_dict
from lm_modules.errors import UserError
from lm_modules.inference.during_training import Benchmarks, Samples, sample_text
from lm_modules.inference.tasks import evaluate
from lm_modules.inference.text import stream, tokenizer_of
from tests.harness import History, loader, quiet_trainer, read_rows, shifted
from tests.strategies.ranks import run_ranks
from tests.strategies.runs import Batches, build, make_trainer, update_batch
from tests.weights import tiny

from .local import OVER, network, save_chat_model, script, write_tasks

TASKS = "last_word,choice,rolling,writing"
BATCHES = shifted(torch.randint(tiny.VOCAB, (6, 2, 21), generator=torch.Generator().manual_seed(0)))


@pytest.fixture(scope="module")
def tasks(tmp_path_factory):
    return write_tasks(tmp_path_factory.mktemp("tasks"), records=3)


def fit(folder, callbacks, steps=5, ckpt_path=None, model=None, **settings):
    model, history = model or network("nanogpt", dropout=0.3), History()
    random.seed(0), np.random.seed(0)
    callbacks = [FileLog(folder), RunCheckpoint(folder, every_n_steps=2, keep_last=None), history, *callbacks]
    trainer = quiet_trainer(max_steps=steps, callbacks=callbacks, val_check_interval=2, **settings)
    trainer.fit(model, loader(BATCHES), loader(BATCHES[:1]), ckpt_path=ckpt_path)
    return model, history.losses, (random.random(), np.random.rand(), float(torch.rand(())))


def scores(folder):
    rows = read_rows(folder, "benchmark/choice/acc")
    return {row["step"]: {name: x for name, x in row.items() if name.startswith("benchmark/")} for row in rows}


def scores_alone(model, tasks, chosen=TASKS, **settings):
    results = evaluate(model, chosen, include_path=tasks, **settings)["results"]
    names = ["last_word/perplexity", "last_word/acc", "choice/acc", "choice/acc_norm", "rolling/bits_per_byte"]
    parts = (name.split("/") for name in [*names, "writing/exact_match"])
    return {f"benchmark/{task}/{metric}": results[task][f"{metric},none"] for task, metric in parts if task in chosen}


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:Some contexts lose")
def test_training_and_resuming_go_as_they_would_without(tmp_path, tasks):
    def both():
        return [Benchmarks(TASKS, 2, num_fewshot=1, include_path=tasks), Samples(max_tokens=5)]

    _, *plain = fit(tmp_path / "plain", [])
    model, *watched = fit(tmp_path / "run", both())
    assert watched == plain and len(plain[0]) == 5
    logged = scores(tmp_path / "run")
    assert list(logged) == [2, 4, 5] and logged[2] != logged[5]
    assert logged[5] == pytest.approx(scores_alone(model, tasks, num_fewshot=1))

    _, losses, _ = fit(tmp_path / "run", both(), ckpt_path=tmp_path / "run" / "checkpoints" / "step-2.ckpt")
    assert losses == plain[0][2:]
    assert scores(tmp_path / "run") == logged and len(read_rows(tmp_path / "run", "benchmark/choice/acc")) == 3


@pytest.mark.slow
def test_a_run_that_stops_early_is_scored_at_its_end(tmp_path, tasks):
    class Stop(Callback):
        def on_validation_end(self, trainer, _):
            trainer.should_stop = True

    fit(tmp_path, [Benchmarks(["choice"], include_path=tasks, limit=1), Stop()], model=network("rwkv4"))
    assert list(scores(tmp_path)) == [2]


@pytest.mark.slow
def test_a_task_that_cannot_run_is_found_before_the_first_update(tmp_path):
    folder = write_tasks(tmp_path / "tasks")
    with (folder / "rows.jsonl").open("a") as file:  # The last record has a character that the model lacks.
        file.write(json.dumps({"text": "Q", "long": "a", "choices": ["a", "b"], "label": 0}) + "\n")
    (folder / "broken.yaml").write_text((folder / "last_word.yaml").read_text().replace("{{long}}", "{{absent}}"))
    for task, message in {
        "choice.yaml": "'Q'",
        "broken.yaml": "'absent' is undefined",
        "no.yaml": "no task file",
    }.items():
        with pytest.raises(UserError, match=message):
            fit(tmp_path / "run", [Benchmarks(str(folder / task))])
        assert not (tmp_path / "run" / "metrics.jsonl").exists()


def test_a_bad_number_is_found_before_the_first_update(tmp_path, tasks):
    choice = str(tasks / "choice.yaml")
    cases = {
        "limit": Benchmarks(choice, limit=0),
        "batch_size": Benchmarks(choice, batch_size=0),
        "temperature": Samples(temperature=-1),
    }
    for name, callback in cases.items():
        with pytest.raises(UserError, match=f"{name} must be"):
            fit(tmp_path, [callback])
        assert not (tmp_path / "metrics.jsonl").exists()


@pytest.mark.parametrize("prompt", [None, "a cat"])
def test_a_sample_is_logged_at_each_validation(tmp_path, prompt):
    model, *_ = fit(tmp_path, [Samples(prompt, max_tokens=9)], steps=4, num_sanity_val_steps=1)
    prompt = prompt or "".join(tiny.CHARS[token] for token in BATCHES[0][0][0, :16])
    expected = prompt + "".join(stream(model, prompt, max_tokens=9, temperature=0.8, seed=0))
    log = (tmp_path / "train_log.txt").read_text(encoding="utf-8")
    assert log.count("sample") == 2 and json.dumps(expected, ensure_ascii=False) in log


def test_a_model_that_cannot_be_sampled_goes_on_training(tmp_path):
    model = network("llama")
    model.network.register_forward_hook(lambda _, args, output: output * torch.nan if len(args) == 1 else None)
    with pytest.warns(UserWarning, match="no sample for step 2: .*not finite"):
        assert len(fit(tmp_path, [Samples()], steps=3, model=model)[1]) == 3


def test_the_sample_of_a_chat_is_its_answer_up_to_eos(tmp_path, monkeypatch):
    model = load(save_chat_model(tmp_path))
    encode = tokenizer_of(model).encode
    prompt, answer = encode("<s><turn>user\nfox<over><turn>assistant\n"), encode("dog<over>")
    batch = torch.tensor([prompt + answer[:-1]]), torch.tensor([[IGNORE] * (len(prompt) - 1) + answer])
    script(monkeypatch, [*encode(" a cat"), OVER, *encode("more")])
    assert sample_text(model, batch, 50) == "user\nfox\nassistant\n a cat"


class Weights(Callback):
    def on_train_end(self, trainer, model):
        self.last = {name: tensor.clone() for name, tensor in full_state_dict(trainer, model).items()}


def byte_model(name, **settings):
    model = build(name, vocab_size=256, ctx_len=64, dropout=0.2, **settings)
    model.tokenizer_record = {"kind": "byte"}
    return model


def train_twice(cases, tasks, folder):
    """For each case, the losses without the callbacks and with them, and the last weights."""
    outcomes = []
    for name, strategy, chosen in cases:
        histories, weights = [History(), History()], Weights()
        extra = [Benchmarks(chosen, 2, include_path=tasks), Samples("a", 3), FileLog(folder / strategy), weights]
        for callbacks in ([histories[0]], [histories[1], *extra]):
            model = byte_model(name)
            settings = {
                "max_steps": 3,
                "val_check_interval": 3,
                "num_sanity_val_steps": 0,
                "check_val_every_n_epoch": None,
            }
            trainer = make_trainer(model, strategy, 2, callbacks=callbacks, use_distributed_sampler=False, **settings)
            trainer.fit(model, Batches(trainer, False), loader([update_batch(9, False)]))
        outcomes.append((*(history.losses for history in histories), weights.last))
    return outcomes


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:Some contexts lose")
def test_ranks_divide_the_work_and_train_as_they_would_without(tmp_path, tasks):
    """Three records on two ranks: their numbers of passes differ."""
    cases = [("llama", "fsdp", TASKS), ("rwkv4", "zero3", "choice,writing"), ("llama", "tensor_parallel", "choice")]
    ranks = run_ranks(2, train_twice, cases, tasks, tmp_path)
    assert not any(rank.error for rank in ranks), ranks[0].output + ranks[1].output
    assert "Invalidate" not in ranks[0].output
    for (name, strategy, chosen), (plain, watched, weights) in zip(cases, ranks[0].value, strict=True):
        assert watched == plain and len(plain) == 3, strategy
        model = byte_model(name, empty=False)
        model.load_state_dict(weights)
        logged = scores(tmp_path / strategy)
        assert list(logged) == [2, 3]
        assert logged[3] == pytest.approx(scores_alone(model, tasks, chosen), rel=1e-4), strategy
        log = (tmp_path / strategy / "train_log.txt").read_text(encoding="utf-8")
        assert json.dumps(sample_text(model, "a", 3), ensure_ascii=False) in log, strategy

"""`TokenData` in a Trainer."""

import json
import math
import sys

import numpy as np
import pytest
import torch
import yaml
from pytorch_lightning import Callback
from pytorch_lightning.cli import LightningCLI
from pytorch_lightning.loggers import CSVLogger

from lm_modules import Batch, NanoGPT, TokenData
from lm_modules.errors import UserError
from tests.harness import quiet_trainer

from .files import batches_of, jsonl, scoring, write, write_numpy

SIZES = {"vocab_size": 1000, "ctx_len": 16, "n_layer": 1, "n_head": 1, "n_embd": 8}


@pytest.fixture
def counter(tmp_path):
    return write_numpy(tmp_path / "counter.npy", np.arange(1000))


class Seen(Callback):
    """The first token of each row, by update."""

    def __init__(self):
        self.updates = {}

    def on_train_batch_start(self, trainer, module, batch, index):
        assert isinstance(batch, Batch)
        self.updates.setdefault(trainer.global_step, []).extend(batch.inputs[:, 0].tolist())


def model():
    torch.manual_seed(0)
    return NanoGPT(**SIZES)


def fit(data, resume=None, **settings):
    trainer = quiet_trainer(callbacks=[seen := Seen()], **settings)
    trainer.fit(model(), data, ckpt_path=resume)
    return trainer, list(seen.updates.values())


def small(path, **settings):
    return TokenData(path, **{"ctx_len": 8, "micro_bsz": 2, "epoch_steps": 4, "val_fraction": 0} | settings)


def test_hparams_are_plain_reach_loggers_and_rebuild_the_data(counter, tmp_path):
    trainer, _ = fit(small(counter, micro_bsz=np.int64(2)), max_steps=1, logger=CSVLogger(tmp_path, "", ""))
    logged = yaml.safe_load((tmp_path / "hparams.yaml").read_text())
    assert (logged["ctx_len"], logged["data"]["ctx_len"], logged["data"]["path"]) == (16, 8, str(counter))
    trainer.save_checkpoint(tmp_path / "a.ckpt")
    assert TokenData.load_from_checkpoint(tmp_path / "a.ckpt", weights_only=True).hparams == trainer.datamodule.hparams
    hparams = TokenData(["https://me:secret@host/a.txt?sig=secret"], {"web": "s3://b/c?token=secret"}).hparams
    assert (hparams.path, hparams.val_path) == (["https://host/a.txt"], {"web": "s3://b/c"})


@pytest.mark.slow
def test_a_stock_command_line_trains_and_resumes(counter, tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "argv", ["train"])
    sets = {"other": str(write_numpy(tmp_path / "other.npy", np.arange(50)))}
    data = {"path": str(counter), "val_path": sets, "ctx_len": 8, "micro_bsz": 2, "epoch_steps": 2}
    config = {
        "model": {"class_path": "lm_modules.NanoGPT", "init_args": SIZES},
        "data": {"class_path": "lm_modules.TokenData", "init_args": data},
        "trainer": {"accelerator": "cpu", "limit_val_batches": 1, "enable_progress_bar": False},
        "seed_everything": 7,
    }
    config["trainer"]["callbacks"] = [{"class_path": "ModelCheckpoint", "init_args": {"save_top_k": -1}}]

    def run(name, steps, *more):
        path, folder = write(tmp_path / "config.yaml", json.dumps(config)), tmp_path / name
        args = ["fit", f"--config={path}", f"--trainer.max_steps={steps}", f"--trainer.default_root_dir={folder}"]
        return LightningCLI(args=[*args, *more])

    whole = run("whole", 4)
    second = run("second", 4, f"--ckpt_path={next((tmp_path / 'whole').rglob('*step=2.ckpt'))}")
    torch.testing.assert_close(second.model.state_dict(), whole.model.state_dict(), atol=0, rtol=0)
    assert second.datamodule.hparams.seed == 7 and "val/other/loss" in second.trainer.callback_metrics


@pytest.mark.parametrize(("batches", "accumulation", "period"), [(1, 1, 1), (1, 3, 1), (2, 1, 2), (0.5, 2, 2)])
def test_overfit_batches_come_again_and_again(counter, batches, accumulation, period):
    _, updates = fit(small(counter), max_steps=6, overfit_batches=batches, accumulate_grad_batches=accumulation)
    assert updates == updates[:period] * (6 // period) and len(set(map(tuple, updates))) == period
    assert {len(update) for update in updates} == {2 * accumulation}


def test_limit_train_batches_gives_whole_updates_or_is_refused(counter):
    settings = {"max_steps": 3, "accumulate_grad_batches": 2}
    assert fit(small(counter), limit_train_batches=4, **settings)[1] == fit(small(counter), **settings)[1]
    for limit in (3, 0.4):
        with pytest.raises(UserError, match="gives 3 batches, and an update accumulates 2.* such as 4"):
            fit(small(counter), limit_train_batches=limit, **settings)


def test_named_sets_have_their_own_loss_and_bits(tmp_path):
    sets = {"web": write(tmp_path / "a.txt", "plain words " * 9), "code": [write(tmp_path / "b.txt", "é(x); " * 30)]}
    train = write(tmp_path / "train.txt", "plain words é(x); " * 9)

    def scores(val_path):
        data = small(train, val_path=val_path, tokenizer="bpe:260")
        [metrics] = quiet_trainer().validate(model(), data, verbose=False)
        return metrics | data.derived_metrics(metrics)

    together = scores(sets)
    for name, path in sets.items():
        alone = scores(path)
        assert [together[f"val/{name}/{key}"] for key in ("loss", "bpb", "bpc")] == pytest.approx(
            [alone[f"val/{key}"] for key in ("loss", "bpb", "bpc")]
        )
    assert together["val/web/bpb"] != together["val/bpb"] != together["val/code/bpb"]
    with pytest.raises(UserError, match="the set 'a/b'"):
        scores({"a/b": sets["web"]})


def test_a_few_validation_batches_reach_each_corpus_of_a_mix(tmp_path):
    for name in ("web/1.npy", "code.v2/train.npy", "more/web/1.npy"):
        write_numpy(tmp_path / name, np.arange(600))
    data = small(
        [tmp_path / "web", tmp_path / "code.v2/train.npy", tmp_path / "more/web/*.npy"], mix=[3, 2, 1], val_fraction=0.2
    )
    trainer, _ = fit(data, max_steps=4, limit_val_batches=3)
    assert {"val/loss", "val/web-1/loss", "val/code/loss", "val/web-3/loss"} <= set(trainer.callback_metrics)
    with pytest.warns(UserWarning, match="reaches only 2 of 3 sets"):
        fit(data, max_steps=1, limit_val_batches=2)


def test_a_branch_starts_new_data_at_its_first_sample_and_resumes_from_there(counter, tmp_path):
    def branch(path):
        (data := small(path)).branch()
        return data

    other = write_numpy(tmp_path / "other.npy", np.arange(999, 100, -1))
    fit(small(counter), max_steps=4)[0].save_checkpoint(trunk := tmp_path / "trunk.ckpt")
    expected = fit(small(other), max_steps=6)[1]
    trainer, updates = fit(branch(other), trunk, max_steps=8)
    assert updates == expected[:4]
    trainer.save_checkpoint(tmp_path / "branch.ckpt")
    trainer, updates = fit(small(other), tmp_path / "branch.ckpt", max_steps=10)
    assert updates == expected[4:]
    assert trainer.datamodule.derived_metrics({"tokens": 160}) == {"passes": 12 / 112}
    assert fit(branch(counter), trunk, max_steps=6)[1] == fit(small(counter), max_steps=6)[1][4:]


def test_a_checkpoint_whose_reading_was_corrected_says_so(tmp_path):
    data = TokenData(write(tmp_path / "a.csv", "text\n" + "words\n" * 99), ctx_len=8)
    with pytest.raises(UserError, match="reads such files more exactly.*--weights RUN"):
        data.load_state_dict({"sample": 6, "fingerprint": "of the first release"})
    with pytest.raises(UserError, match="differs. To start a new run"):
        data.load_state_dict(data.state_dict() | {"fingerprint": "of this one"})


def test_data_that_a_checkpoint_reopens_keeps_the_models_limit_and_its_warning(tmp_path):
    """Version 0.2 held out the end and truncated, and its checkpoints record neither."""
    records = [{"prompt": f"{i}?", "completion": "a" * (40 if i == 0 else 3)} for i in range(99)]
    path = write(tmp_path / "a.jsonl", jsonl(records))
    earlier = TokenData(path, tokenizer="byte", ctx_len=16, reading=1, holdout="end", overlong="truncate")
    data = TokenData(path, tokenizer="byte", ctx_len="auto")
    with pytest.warns(UserWarning):
        state = {"fingerprint": earlier.fingerprint}
        quiet_trainer().validate(model(), data, verbose=False)
    with pytest.warns(UserWarning, match="1 of 99 examples are truncated to a context of 16"):
        data.load_state_dict(state)
    assert (data.ctx_len, data.fingerprint) == (16, earlier.fingerprint)


def test_a_magic_prime_gives_the_order_of_rwkv_lm(counter):
    data = small(counter, ctx_len=10, micro_bsz=1, epoch_steps=100, magic_prime=89, val_fraction=0.02)
    factor = int(89 * ((math.sqrt(5) - 1) / 2))
    assert [inputs[0][0] for inputs, _ in batches_of(data, 100)] == [factor * n**3 % 89 * 10 for n in range(1, 101)]
    assert data.samples_per_pass == 89
    for wrong in (97, 95, 101, 83, -1):
        with pytest.raises(UserError, match=f"magic_prime is {wrong}.*Use 89"):
            small(counter, ctx_len=10, magic_prime=wrong).open()


@pytest.mark.parametrize("kind", ["text", "documents", "answers", "val_path"])
def test_a_new_tokenizer_never_sees_held_out_text(tmp_path, kind):
    """The held-out end takes few tokens for its length, so a tenth of the tokens is more than a tenth of the text."""
    rng = np.random.default_rng(0)
    lines = ["".join(rng.choice(list("abcdefgh "), 40)) for _ in range(80)] + [f"{i} " + "quiz " * 8 for i in range(12)]
    lines += ["0 " + "quiz " * 5 + "XYZ" * 5] * 8
    forms = {
        "documents": jsonl({"text": line} for line in lines),
        "answers": jsonl({"prompt": line[:9], "completion": line[9:]} for line in lines),
        "val_path": "\n".join(lines[:92]),
    }
    path, held_out = write(tmp_path / "a", forms.get(kind, "\n".join(lines))), write(tmp_path / "b", lines[-1] * 50)
    data = TokenData(path, held_out if kind == "val_path" else None, tokenizer="bpe:300", ctx_len=64, holdout="end")
    encode = data.tokenizer.encode
    assert (data.tokenizer.vocab_size, len(encode(" quiz")), len(encode("XYZ"))) == (300, 1, 3)
    assert scoring(path, tokenizer="bpe:300").vocab_size == 300
    validated = "".join(data.tokenizer.decode(row) for batch in data.val_dataloader() for row in batch.inputs.tolist())
    assert "XYZ" in validated and len(validated) <= 0.11 * len("".join(lines)) or kind == "val_path"


def test_a_resumed_run_keeps_the_date_in_its_chats(tmp_path):
    template = "{{ strftime_now('%d %B %Y') }}{% for m in messages %}{{ m.role }}: {{ m.content }}\n\n{% endfor %}"
    template += "{% if add_generation_prompt %}assistant:{% endif %}"
    chat = {"messages": [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "Hello"}]}
    data = TokenData(write(tmp_path / "a.jsonl", jsonl([chat] * 9)), tokenizer="byte", chat_template=template)
    state = data.state_dict() | {"date": "2001-05-03"}
    data.load_state_dict(state)
    assert data.state_dict() == state and bytes(batches_of(data, 1)[0][0][0]).startswith(b"03 May 2001")

"""What the tests of several packages share."""

import contextlib
import io
import json
import os
from typing import NamedTuple

import pytest
import torch
from pytorch_lightning import Callback, Trainer
from safetensors.torch import load_file
from torch.utils.data import DataLoader

from lm_modules.callbacks import LRSchedule
from lm_modules.commands import fit

fit.SAMPLE_TOKENS = 30  # The whole closing sample would take a third of a tiny run's time.
# A killed process loses nothing that it has written, so only the test of the order of flushes needs to see them.
os.fsync = lambda descriptor: None


def quiet_trainer(**settings):
    """A real Trainer on the CPU that prints and writes nothing of its own."""
    defaults = {
        "accelerator": "cpu",
        "logger": False,
        "enable_checkpointing": False,
        "enable_progress_bar": False,
        "enable_model_summary": False,
        "num_sanity_val_steps": 0,
    }
    return Trainer(**defaults | settings)


def loader(batches):
    """A DataLoader that yields these (inputs, targets) as they are."""
    return DataLoader(list(batches), batch_size=None)


def shifted(tokens):
    """Batches from tokens [batches, rows, time + 1]."""
    return [(batch[:, :-1], batch[:, 1:]) for batch in tokens.long()]


class History(Callback):
    """Keeps each update's loss and gradient norm."""

    def __init__(self):
        self.updates = {}

    def on_train_batch_end(self, trainer, *_):
        if trainer.global_step and trainer.global_step not in self.updates:
            self.updates[trainer.global_step] = {name: float(x) for name, x in trainer.callback_metrics.items()}

    @property
    def losses(self):
        return [metrics["train/loss"] for metrics in self.updates.values()]

    @property
    def grad_norms(self):
        return [metrics["train/grad_norm"] for metrics in self.updates.values()]


def check_reference(model, folder, to_upstream=dict):
    """Hold a model with the folder's weights, and betas (0.9, 0.99), to its logits, gradients and twelve updates.

    `to_upstream` maps tensors from the network's names and layout to those of the upstream file.
    """
    expected = load_file(folder / "expected.safetensors")
    batches = shifted(expected["tokens"])
    torch.testing.assert_close(model(batches[0][0]), expected["logits"], atol=1e-4, rtol=0)

    model.train().training_step(batches[0], 0).backward()
    named = model.network.named_parameters(remove_duplicate=False)
    gradients = to_upstream({name: weight.grad for name, weight in named if weight.grad is not None})
    wanted = {name.removeprefix("grad/"): value for name, value in expected.items() if name.startswith("grad/")}
    assert wanted
    for name, gradient in wanted.items():
        assert (gradients[name].reshape(gradient.shape) - gradient).norm() <= 1e-4 * gradient.norm(), name
    model.zero_grad()

    history = History()
    callbacks = [LRSchedule(init=1e-3, final=1e-3, decay="constant"), history]
    quiet_trainer(max_steps=12, gradient_clip_val=1.0, callbacks=callbacks).fit(model, loader(batches))
    assert history.losses == pytest.approx(expected["losses"].tolist(), abs=1e-5, rel=0)
    assert history.grad_norms == pytest.approx(expected["grad_norms"].tolist(), rel=1e-3)


class Result(NamedTuple):
    status: int
    out: str
    err: str


def cli(*args, status=0):
    """Run the command line in this process, and check its exit status unless that is None."""
    from lm_modules.commands.main import main

    out, err = io.StringIO(), io.StringIO()
    with contextlib.redirect_stdout(out), contextlib.redirect_stderr(err):
        try:
            code = main([str(arg) for arg in args])
        except SystemExit as exit:
            code = exit.code
    assert status is None or code == status, f"status {code}\n{out.getvalue()}\n{err.getvalue()}"
    return Result(code, out.getvalue(), err.getvalue())


def read_rows(run_dir, key):
    """The rows of a run's metrics.jsonl that have this key."""
    rows = map(json.loads, (run_dir / "metrics.jsonl").read_text().splitlines())
    return [row for row in rows if key in row]

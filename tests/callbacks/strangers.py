"""Modules and loaders such as another project might have. They know nothing of lm_modules."""

import json
import random

import numpy as np
import pytorch_lightning as pl
import torch
from torch import nn
from torch.utils.data import DataLoader, Dataset, IterableDataset

QUIET = {
    "accelerator": "cpu",
    "devices": 1,
    "logger": False,
    "enable_checkpointing": False,
    "enable_progress_bar": False,
    "enable_model_summary": False,
    "num_sanity_val_steps": 0,
    "log_every_n_steps": 1,
}


class Points(Dataset):
    """A regression whose inputs are jittered by all three global generators, if asked."""

    def __init__(self, size=20, jitter=False):
        self.x = torch.randn(size, 4, generator=torch.Generator().manual_seed(size))
        self.jitter = jitter

    def __len__(self):
        return len(self.x)

    def __getitem__(self, index):
        noise = 0.1 * (random.random() + float(np.random.rand()) + torch.rand(())) if self.jitter else 0
        return self.x[index] + noise, self.x[index].sum(0, keepdim=True)


class Stream(IterableDataset):
    def __iter__(self):
        points = Points()
        return (points[index] for index in torch.randperm(len(points)))


def points(batch_size=4, size=20, **options):
    """Five batches an epoch, by default."""
    return DataLoader(Points(size, jitter=options.get("shuffle", False)), batch_size=batch_size, **options)


class Regressor(pl.LightningModule):
    def __init__(self, dropout=0.0, rates=(0.01, 0.01), as_dict=False):
        super().__init__()
        self.save_hyperparameters()
        self.net = nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Dropout(dropout), nn.Linear(8, 1))
        self.applied = []  # Each optimiser step's rates, group by group.
        self.losses = []

    def loss(self, batch):
        return nn.functional.mse_loss(self.net(batch[0]), batch[1])

    def training_step(self, batch, batch_idx):
        loss = self.loss(batch)
        self.losses.append(loss.detach())
        return {"loss": loss, "other": 1} if self.hparams.as_dict else loss

    def validation_step(self, batch, batch_idx):
        self.log("val_loss", self.loss(batch))

    def on_before_optimizer_step(self, optimizer):
        self.applied.append([group["lr"] for group in optimizer.param_groups])

    def groups(self):
        layers = (self.net[0], self.net[3])
        return [{"params": layer.parameters(), "lr": r} for layer, r in zip(layers, self.hparams.rates, strict=True)]

    def configure_optimizers(self):
        return torch.optim.Adam(self.groups())


class TwoOptimizers(Regressor):
    """Manual optimisation, with both optimisers stepping after every `every` batches."""

    def __init__(self, every=1, **settings):
        super().__init__(**settings)
        self.automatic_optimization, self.every = False, every

    def training_step(self, batch, batch_idx):
        loss = self.loss(batch)
        self.manual_backward(loss)
        self.log("fit_loss", loss)
        if (batch_idx + 1) % self.every == 0:
            for optimizer in self.optimizers():
                optimizer.step()
                optimizer.zero_grad()

    def configure_optimizers(self):
        return [torch.optim.Adam([group]) for group in self.groups()]


def fit(folder, callbacks, model=Regressor, train=points, val=None, ckpt_path=None, seed=0, **options):
    """Build the model and the loaders from `seed`, train, and return the Trainer."""
    pl.seed_everything(seed, verbose=False)
    trainer = pl.Trainer(**{**QUIET, "default_root_dir": folder, "callbacks": callbacks, **options})
    trainer.fit(model(), train(), val and val(), ckpt_path=ckpt_path)
    return trainer


def rows(folder, key="train/loss"):
    lines = (folder / "metrics.jsonl").read_text().splitlines()
    return [row for row in map(json.loads, lines) if key in row]


def column(folder, key, of="train/loss"):
    return [row[key] for row in rows(folder, of)]


def saved(folder):
    return sorted(path.name for path in (folder / "checkpoints").iterdir())


def same_weights(first, second):
    one, other = first.lightning_module.state_dict(), second.lightning_module.state_dict()
    return all(torch.equal(one[name], other[name]) for name in one)


class At(pl.Callback):
    """Call `action(trainer)` before micro-batch number `batch` of the run, counted from 1."""

    def __init__(self, batch, action):
        self.batch, self.action = batch, action

    def on_train_batch_start(self, trainer, *_):
        if trainer.fit_loop.total_batch_idx + 1 == self.batch:
            self.action(trainer)


def steps(*numbers):
    return sorted(f"step-{number}.ckpt" for number in numbers)


def step_of(path):
    return torch.load(path, weights_only=True)["global_step"]


class Bigram(pl.LightningModule):
    def __init__(self):
        super().__init__()
        self.table = torch.nn.Embedding(5, 5)

    def flops_per_token(self, ctx_len):
        return 1e9 * ctx_len

    def training_step(self, batch):
        loss = torch.nn.functional.cross_entropy(self.table(batch["input_ids"]).transpose(1, 2), batch["input_ids"])
        self.log("train/loss", loss)
        return loss

    def validation_step(self, batch):
        self.log("val/loss", 1.0, batch_size=1)

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.1)


def texts(batches=200):
    """Batches of 2 x 8 tokens, behind a tensor of another shape."""
    batch = {"weight": torch.ones(3), "input_ids": torch.arange(16).view(2, 8) % 5}
    return DataLoader([batch] * batches, batch_size=None)

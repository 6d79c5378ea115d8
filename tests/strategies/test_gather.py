"""Whole weights from a stranger's module under Lightning's own strategies."""

import pytest
import torch
from pytorch_lightning import LightningModule, Trainer
from pytorch_lightning.strategies import FSDPStrategy, ModelParallelStrategy
from torch import nn

from lm_modules.callbacks.core.ranks import full_state_dict

from .pool import on_pool

pytestmark = pytest.mark.slow


class OlderFSDP(FSDPStrategy):
    """Lightning refuses only the class itself on a CPU."""

    def _setup_model(self, model):
        from torch.distributed.fsdp import FullyShardedDataParallel

        return FullyShardedDataParallel(model, device_id=torch.device("cpu"), use_orig_params=True)

    def barrier(self, name=None):
        torch.distributed.barrier()


class Tied(LightningModule):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.layers = nn.Sequential(nn.Linear(5, 5), nn.BatchNorm1d(5), nn.Linear(5, 5))
        self.layers[2].weight = self.layers[0].weight

    def configure_model(self):
        from torch.distributed.fsdp import fully_shard

        if isinstance(self.trainer.strategy, ModelParallelStrategy):
            fully_shard(self.layers, mesh=self.device_mesh["data_parallel"])

    def on_train_start(self):
        self.gathered = {name: x.clone() for name, x in full_state_dict(self.trainer, self).items()}

    def training_step(self, batch):
        return self.layers(batch).square().sum()

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.1)


def gathered(name):
    strategies = {"fsdp1": OlderFSDP(), "fsdp2": ModelParallelStrategy(2, 1)}
    model, quiet = Tied(), {"logger": False, "enable_checkpointing": False}
    trainer = Trainer(accelerator="cpu", devices=2, strategy=strategies.get(name, name), max_steps=1, **quiet)
    trainer.fit(model, iter([torch.randn(3, 5)]))
    return model.gathered


@pytest.mark.parametrize("strategy", ["ddp", "fsdp1", "fsdp2"])
def test_rank_0_gets_every_tensor_whole(strategy):
    first, second = on_pool(2, gathered, strategy)
    torch.testing.assert_close(first, dict(Tied().state_dict()), atol=0, rtol=0)
    assert second == {}

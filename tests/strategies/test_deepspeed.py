"""ZeRO where the ranks' losses use different layers, and where a run changes its precision."""

import pytest
import torch
from pytorch_lightning import Callback, Trainer
from pytorch_lightning.plugins import DeepSpeedPrecision

import lm_modules
from lm_modules.strategies.deepspeed import DeepSpeed

from .ranks import on_ranks
from .runs import MODELS, TIME, VOCAB, Batches, build, result_of, train, train_all

pytestmark = pytest.mark.slow


class Routed(lm_modules.LLaMA):
    """A batch's own tokens choose which of three equal layers follow the network, and in which order."""

    def __init__(self):
        torch.manual_seed(0)
        super().__init__(vocab_size=VOCAB, ctx_len=TIME, **MODELS["llama"][1])
        self.experts = torch.nn.ModuleList(torch.nn.Linear(VOCAB, VOCAB) for _ in range(3))
        self.routes = []

    def loss(self, batch):
        route = [(0, 1), (1, 0), (2,)][int(batch.inputs.sum()) % 3]
        self.routes.append(route)
        logits = self(batch.inputs)
        for index in route:
            logits = self.experts[index](logits)
        loss = torch.nn.functional.cross_entropy(logits.mT, batch.targets, reduction="sum")
        if self.trainer.world_size == 1:  # ZeRO steps every weight, as if an unused one had a gradient of zero.
            loss = loss + 0 * sum(weight.sum() for weight in self.experts.parameters())
        return lm_modules.Scores(loss)


ZERO = {
    "stage 1": {"stage": 1},
    "stage 1, overlapped": {"stage": 1, "overlap_comm": True},
    "stage 2": {"stage": 2},
    "stage 2, small buckets": {"stage": 2, "reduce_bucket_size": 1500},
    "stage 2, offloaded": {"stage": 2, "offload_optimizer": {"device": "cpu"}},
}


def train_routed():
    common = {"devices": 2, "steps": 4, "masked": False}
    runs = {
        name: common | {"model": Routed(), "strategy": DeepSpeed(config={"zero_optimization": zero})}
        for name, zero in ZERO.items()
    }
    return train_all(runs), runs["stage 2"]["model"].routes


def test_ranks_that_use_other_layers_get_the_gradients_of_one_process():
    expected = train(Routed(), "auto", 1, steps=4, masked=False, accumulate_grad_batches=4)
    (runs, routes), (_, other_routes) = on_ranks(2, train_routed, timeout=120)
    meetings = {frozenset(pair) for pair in zip(routes, other_routes, strict=True)}
    assert {(0, 1), (1, 0)} in meetings and {(0, 1), (2,)} in meetings
    for name in ZERO:
        assert result_of(runs, name).norms == pytest.approx(expected.norms, abs=1e-4), name
        torch.testing.assert_close(runs[name].end, expected.end, atol=3e-4, rtol=0)  # A tenth of one update.


class Scaler(Callback):
    """Notes the loss scale with which training starts, and halves it."""

    def on_train_start(self, trainer, model):
        zero = trainer.strategy.deepspeed_engine.optimizer
        self.found = zero.dynamic_loss_scale, zero.loss_scale
        if zero.dynamic_loss_scale:
            zero.loss_scale /= 2


def scalers_of_resumed_runs(folder, stage):
    from deepspeed.accelerator import get_accelerator

    type(get_accelerator()).is_fp16_supported = lambda self: True  # It is only slow on a CPU without fp16 of its own.
    found, path = [], None
    for steps, precision in enumerate(["32-true", "16-mixed", "16-mixed", "32-true"], start=1):
        scaler = Scaler()
        trainer = Trainer(
            accelerator="cpu",
            devices=1,
            strategy=DeepSpeed(config={"zero_optimization": {"stage": stage}, "fp16": {"initial_scale_power": 8}}),
            plugins=[DeepSpeedPrecision(precision)],
            max_steps=steps,
            callbacks=[scaler],
            logger=False,
            enable_checkpointing=False,
        )
        trainer.fit(build("nanogpt"), Batches(trainer, masked=False), ckpt_path=path)
        trainer.save_checkpoint(path := folder / f"{steps}.ckpt", weights_only=False)
        found.append(scaler.found)
    return found


@pytest.mark.parametrize("stage", [2, 3])
def test_a_run_that_changes_its_precision_has_the_loss_scaling_of_the_new_one(stage, tmp_path):
    assert on_ranks(1, scalers_of_resumed_runs, tmp_path, stage)[0] == [
        (False, 1),
        (True, 256),
        (True, 128),
        (False, 1),
    ]

"""How fast a run goes, and how much memory it takes."""

import re
import sys
from typing import TYPE_CHECKING, Any

import torch

from ._shared.base import Callback, find
from ._shared.internals import logger_step
from ._shared.meter import Metered
from ._shared.offers import flops_per_token_of, shares_rows
from ._shared.ranks import largest
from ._shared.rows import RowRecorder
from .errors import require_at_least

if TYPE_CHECKING:
    from pytorch_lightning import LightningModule, Trainer

# NVIDIA's dense TFLOP/s in float32, tf32 and 16 bits. Only whole names match: a part of a name, as in a MIG slice or
# a laptop's chip, says nothing of the speed. Lightning's own table takes an L40S for an L4.
_PEAKS = {
    r"NVIDIA (H100 80GB HBM3|H200)": (66.9, 494.7, 989.4),
    r"NVIDIA H100 PCIe": (51.2, 378.0, 756.0),
    r"(NVIDIA )?A100[- ](SXM4-[48]0GB|PCIE-40GB|80GB PCIe)": (19.5, 156.0, 312.0),
    r"NVIDIA L40S": (91.6, 183.0, 362.0),
    r"NVIDIA L4": (30.3, 60.0, 121.0),
    r"NVIDIA A40": (37.4, 74.8, 149.7),
    r"Tesla V100-SXM2-(16|32)GB": (15.7, 15.7, 125.0),
    r"Tesla T4": (8.1, 8.1, 65.0),
}


class Throughput(Callback, Metered):
    """At each logged step, log `samples_per_s`, `tokens_per_s`, `peak_memory_gb` and `utilization`.

    Rates cover all ranks and every update since the last logged step, without validation. Utilisation needs a module
    with `flops_per_token(ctx_len)` and a device whose peak speed is known.

    Args:
        peak_tflops: One device's peak speed at the run's precision, for a device that the built-in table lacks.
    """

    def __init__(self, peak_tflops: float | None = None) -> None:
        require_at_least(1e-9, peak_tflops=peak_tflops)
        self.peak_tflops = peak_tflops

    def setup(self, trainer: "Trainer", pl_module: "LightningModule", stage: str) -> None:
        super().setup(trainer, pl_module, stage)
        if shares_rows(pl_module):
            RowRecorder.of(trainer)

    def on_train_start(self, trainer: "Trainer", pl_module: "LightningModule") -> None:
        device = trainer.strategy.root_device
        self._peak = self.peak_tflops
        if self._peak is None and device.type == "cuda":
            self._peak = known_peak(torch.cuda.get_device_name(device), str(trainer.precision))
        super().on_train_start(trainer, pl_module)

    def on_train_batch_end(
        self, trainer: "Trainer", pl_module: "LightningModule", outputs: Any, batch: Any, batch_idx: int
    ) -> None:
        assert self.meter is not None
        self.meter.add(batch)
        if not self.clock.logs_now(trainer):
            return
        metrics = self.meter.read()
        if memory := largest(trainer, _peak_bytes(self.meter.device)):
            metrics["peak_memory_gb"] = memory / 1e9
        if self._peak and "tokens_per_s" in metrics and (flops := flops_per_token_of(pl_module, self.meter.ctx_len)):
            metrics["utilization"] = metrics["tokens_per_s"] * flops / (self._peak * 1e12 * trainer.world_size)
        # Not through `self.log`, which takes a millisecond a value and copies each to the device.
        trainer.callback_metrics.update({name: torch.tensor(value, device="cpu") for name, value in metrics.items()})
        for logger in [] if shares_rows(pl_module) else trainer.loggers:
            logger.log_metrics(metrics, step=logger_step(trainer))
        for recorder in find(trainer, RowRecorder):
            recorder.additions = metrics


def known_peak(device_name: str, precision: str) -> float | None:
    """A GPU's peak TFLOP/s at one of Lightning's precisions, or None."""
    peaks = next((peaks for pattern, peaks in _PEAKS.items() if re.fullmatch(pattern, device_name)), None)
    if peaks and precision.startswith("32"):
        return peaks[torch.get_float32_matmul_precision() != "highest"]
    emulated = precision.startswith("bf16") and device_name.startswith("Tesla")
    return peaks[2] if peaks and precision.startswith(("16", "bf16")) and not emulated else None


def _peak_bytes(device: torch.device) -> int:
    """The most that tensors took on a GPU, or that the process took on a CPU. 0 where nothing records it."""
    if device.type == "cuda":
        return torch.cuda.max_memory_allocated(device)
    if device.type != "cpu" or sys.platform == "win32":
        return 0
    import resource

    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)

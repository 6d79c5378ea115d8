"""How fast a run goes, and how much memory it takes."""

import re
import sys
from typing import TYPE_CHECKING, Any

import torch

from .core.base import Callback, find
from .core.hooks import ModuleHooks
from .core.internals import logger_step
from .core.metrics import MetricsRecorder, set_callback_metrics
from .core.ranks import all_reduce_max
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


class Throughput(Callback):
    """At each logged step, log `samples_per_s`, `tokens_per_s`, `peak_memory_gb` and `utilization` (MFU).

    Speeds cover all ranks and every update since the last logged step, without validation. Utilisation needs a module
    with `flops_per_token(ctx_len)` and a device whose peak speed is known.

    Args:
        peak_tflops: One device's peak speed at the run's precision, for a device that the built-in table lacks.
    """

    def __init__(self, peak_tflops: float | None = None) -> None:
        require_at_least(1e-9, peak_tflops=peak_tflops)
        self.peak_tflops = peak_tflops

    def setup(self, trainer: "Trainer", pl_module: "LightningModule", stage: str) -> None:
        super().setup(trainer, pl_module, stage)
        if ModuleHooks(pl_module).rows_to_loggers:
            MetricsRecorder.of(trainer)

    def on_train_start(self, trainer: "Trainer", pl_module: "LightningModule") -> None:
        device = trainer.strategy.root_device
        self._peak = self.peak_tflops
        if self._peak is None and device.type == "cuda":
            self._peak = known_peak(torch.cuda.get_device_name(device), str(trainer.precision))

    def on_train_batch_end(self, trainer: "Trainer", pl_module: "LightningModule", *_: Any, **__: Any) -> None:
        if not self.clock.logs_now(trainer):
            return
        metrics, hooks = self.clock.speeds(), ModuleHooks(pl_module)
        memory = all_reduce_max(trainer, _peak_bytes(trainer.strategy.root_device))
        if memory:
            metrics["peak_memory_gb"] = memory / 1e9
        if self._peak and "tokens_per_s" in metrics and hooks.batches_hold_all_tokens:
            flops = hooks.flops_per_token(self.clock.ctx_len)
            if flops:
                metrics["utilization"] = metrics["tokens_per_s"] * flops / (self._peak * 1e12 * trainer.world_size)
        set_callback_metrics(trainer, metrics)
        for recorder in find(trainer, MetricsRecorder):
            recorder.extra_columns = metrics
        if not hooks.rows_to_loggers:
            for logger in trainer.loggers:
                logger.log_metrics(metrics, step=logger_step(trainer))


def known_peak(device_name: str, precision: str) -> float | None:
    """A GPU's peak TFLOP/s at one of Lightning's precisions, or None."""
    for pattern, (float32, tf32, half) in _PEAKS.items():
        if not re.fullmatch(pattern, device_name):
            continue
        if precision.startswith("32"):
            return float32 if torch.get_float32_matmul_precision() == "highest" else tf32
        has_bf16 = not device_name.startswith("Tesla")
        if precision.startswith("16") or (precision.startswith("bf16") and has_bf16):
            return half
    return None


def _peak_bytes(device: torch.device) -> int:
    """The most that tensors took on a GPU, or that the process took on a CPU. 0 where nothing records it."""
    if device.type == "cuda":
        return torch.cuda.max_memory_allocated(device)
    if device.type != "cpu" or sys.platform == "win32":
        return 0
    import resource

    unit = 1 if sys.platform == "darwin" else 1024
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit

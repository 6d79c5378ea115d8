"""Callbacks for any Lightning project, under `pytorch_lightning` or `lightning.pytorch`.

This folder uses relative imports only, so a copy of it works under any name.
"""

from .divergence_guard import DivergenceGuard
from .epoch_checkpoint import EpochCheckpoint
from .file_log import FileLog
from .graceful_stop import GracefulStop
from .loss_plot import LossPlot
from .lr_schedule import LRSchedule
from .run_checkpoint import RunCheckpoint
from .throughput import Throughput
from .wandb_log import WandbLog

__all__ = [
    "DivergenceGuard",
    "EpochCheckpoint",
    "FileLog",
    "GracefulStop",
    "LRSchedule",
    "LossPlot",
    "RunCheckpoint",
    "Throughput",
    "WandbLog",
]

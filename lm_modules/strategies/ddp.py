"""DDP: every rank holds the whole model."""

from pytorch_lightning.strategies import DDPStrategy

from .launcher import Launching


class DDP(Launching, DDPStrategy):
    """Lightning's DDP, with processes that end together."""

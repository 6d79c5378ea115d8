"""What DeepSpeed needs in order to run on CPU processes. None of it applies to a run on GPUs."""

import os

import torch

from ..errors import UserError

# DeepSpeed takes the index of a rank's device, and a plain CPU device has none.
DEVICE = torch.device("cpu", 0)


def import_deepspeed() -> None:
    """Import it without its warning that there is no GPU."""
    if not torch.cuda.is_available():
        os.environ.setdefault("DS_ACCELERATOR", "cpu")
    try:
        import deepspeed  # noqa: F401
    except ModuleNotFoundError as error:
        raise UserError(
            f"DeepSpeed is not installed ({error}); it runs on Linux. Use --trainer.strategy fsdp."
        ) from None


def use_cpu() -> None:
    """Call this before DeepSpeed joins the process group."""
    import deepspeed
    from deepspeed.accelerator import get_accelerator, set_accelerator
    from deepspeed.accelerator.cpu_accelerator import CPU_Accelerator

    if get_accelerator().device_name() != "cpu":
        set_accelerator(CPU_Accelerator())
    # Otherwise it compiles a shared-memory all-reduce for minutes, and a killed build blocks the next run.
    deepspeed.ops.__compatible_ops__ = {"deepspeed_shm_comm": False}

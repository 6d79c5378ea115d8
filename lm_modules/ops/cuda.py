"""What a CUDA card can do."""

import re

import torch
from torch import Tensor

from ..errors import UserError

Device = torch.device | int

_OLDEST_IN_DEFAULT_BUILD = (7, 5)  # Of torch's builds for CUDA 13. Those for 12.6 go back to 5.0.


@torch.compiler.assume_constant_result
def is_ampere_or_later(device: Device) -> bool:
    """Whether the card has bfloat16 tensor cores and runs FlashAttention. A T4 or a V100 does neither."""
    return torch.cuda.get_device_capability(device) >= (8, 0)


def fast_dtype(device: Device) -> torch.dtype:
    """The type that the card's tensor cores multiply, for mixed precision."""
    return torch.bfloat16 if is_ampere_or_later(device) else torch.float16


def check_supported(device: Device) -> None:
    """Refuse a card that is older than all the code in this build of torch. Its first kernel would fail."""
    matches = [re.match(r"(?:sm|compute)_(\d+)(\d)", name) for name in torch.cuda.get_arch_list()]
    built_for = [(int(match[1]), int(match[2])) for match in matches if match]
    oldest, capability = min(built_for, default=_OLDEST_IN_DEFAULT_BUILD), torch.cuda.get_device_capability(device)
    if capability < oldest:
        raise UserError(
            f"The GPU, {torch.cuda.get_device_name(device)}, has compute capability {capability[0]}.{capability[1]}, "
            f"and torch {torch.__version__} has code only for {oldest[0]}.{oldest[1]} and later. Install torch's build "
            "for CUDA 12.6, which runs on older cards, or hide the GPU with CUDA_VISIBLE_DEVICES= to use the CPU."
        )


def compute_type(device: torch.device, otherwise: torch.dtype) -> torch.dtype:
    """The type of autocast on any kind of device, if that is on."""
    return torch.get_autocast_dtype(device.type) if torch.is_autocast_enabled(device.type) else otherwise


def to_compute_type(x: Tensor) -> Tensor:
    """`x` in the type of CUDA's autocast, if that is on. Autocast itself would make and keep a copy for each matmul."""
    if x.is_cuda and torch.is_autocast_enabled("cuda") and x.dtype != torch.float64:
        return x.to(torch.get_autocast_dtype("cuda"))
    return x

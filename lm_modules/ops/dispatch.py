from typing import Any

import torch.nn.functional as F

from . import wkv
from .wkv import kernel_name  # noqa: F401  # SHIM

backend: Any = None  # SHIM: patch wkv.choose_backend


def _with_lengths(op: Any, count: int) -> Any:  # SHIM: use ops.wkv
    def call(*given: Any) -> Any:
        if len(given) == count + 2:
            return op(*given[:-1], F.pad(given[-1].cumsum(0), (1, 0)))
        return op(*given)

    return call


wkv4, wkv6, wkv7 = _with_lengths(wkv.wkv4, 4), _with_lengths(wkv.wkv6, 5), _with_lengths(wkv.wkv7, 6)

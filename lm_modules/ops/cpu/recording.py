"""What a CUDA graph does, on a CPU: record a pass's operators and kernels, and run them again on the same memory.

A decoding step spends a third of its time in the Python between them, since the weights evict that from the caches.
"""

import threading
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode

_ALLOCATIONS = {"empty", "empty_like", "empty_strided", "new_empty", "new_empty_strided"}


class _Current(threading.local):
    recording: "Recording | None" = None


current = _Current()


class Recording(TorchDispatchMode):
    """Records all that runs inside `with`. A replay reads the tensors' present values, and the same Python numbers."""

    def __init__(self) -> None:
        super().__init__()
        self._calls: list[Callable[[], Any]] = []
        self._memory: list[Any] = []  # A kernel has only the addresses.

    def __enter__(self) -> "Recording":
        current.recording = self
        return super().__enter__()

    def __exit__(self, *details: Any) -> None:
        current.recording = None
        super().__exit__(*details)

    def add(self, call: Callable[[], Any], memory: Any) -> None:
        """Record a kernel's launch."""
        self._calls.append(call)
        self._memory.append(memory)

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        call = partial(op, *args, **kwargs or {})
        result = call()
        inputs, outputs = _tensors(args), _tensors(result)
        if op._schema.is_mutable:
            self._calls.append(call)
        elif (inputs and not outputs) or torch.Tag.dynamic_output_shape in op.tags:
            raise RuntimeError(f"what follows {op} depends on its result")
        elif op.overloadpacket.__name__ in _ALLOCATIONS or _storages(outputs) <= _storages(inputs):
            pass  # A view shows whatever its base holds.
        elif isinstance(result, Tensor):
            self._calls.append(lambda: result.copy_(call()))
        else:
            self._calls.append(lambda: torch._foreach_copy_(outputs, _tensors(call())))
        return result

    def replay(self) -> None:
        with torch.autocast("cpu", enabled=False):  # Its casts are among the operators.
            for call in self._calls:
                call()


def _tensors(value: Any) -> list[Tensor]:
    if isinstance(value, list | tuple):
        return [tensor for item in value for tensor in _tensors(item)]
    return [value] if isinstance(value, Tensor) else []


def _storages(tensors: list[Tensor]) -> set[int]:
    return {tensor.untyped_storage().data_ptr() for tensor in tensors}

"""Compiles kernels, caches them on disk, and runs them on torch's own threads.

A second pool of threads would spin against torch's between operations, need its own count, and not survive a fork.
So a kernel is a serial C function over a range of tasks, and `torch_parallel_for`, of torch's stable C interface,
hands out the ranges.
"""

import ctypes
import functools
import hashlib
import platform
import sys
from array import array
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeAlias

import numba
import torch
from llvmlite import binding, ir
from numba import cfunc, types
from numba.core import cgutils
from numba.extending import intrinsic
from torch import Tensor

from . import simd

Arguments: TypeAlias = Any  # In a kernel, `arguments[0]` is the tuple of what the launch was given.
Argument: TypeAlias = Tensor | list[Tensor] | int

GRAIN = 16_384  # An operation on fewer elements than this is not worth another thread.
ON_X86 = platform.machine().lower() in ("x86_64", "amd64")
POINTERS = {torch.float32: simd.floats, torch.bfloat16: simd.halves}
FLUSH_DENORMALS = 0x8040  # In x86's MXCSR register.


@functools.cache
def _fingerprint() -> str:
    """All that compiled code depends on: the source of the kernels and their constants, Numba and the processor."""
    here = Path(__file__).parent
    sources = [path.read_bytes() for path in sorted([*here.glob("*.py"), here.parent / "elementwise.py"])]
    return repr((sources, numba.__version__, binding.get_host_cpu_name(), binding.get_host_cpu_features().flatten()))


def _compile(function: Callable[..., None], signature: Any) -> Any:
    """Compile a C function, or load it from Numba's cache: beside the source, or else in the user's cache folder."""
    # Numba would notice neither a change in another file, nor a process that stores other code under the same name.
    # With the fingerprint in the name, ranks that race can only write the same thing.
    digest = hashlib.sha256(f"{_fingerprint()} {signature}".encode()).hexdigest()[:16]
    function.__qualname__ = f"{function.__name__}_{digest}"
    try:
        return cfunc(signature, error_model="numpy", cache=True)(function)
    except Exception:  # No folder can be written to, the disk is full, or a file is damaged. Other errors recur below.
        return cfunc(signature, error_model="numpy")(function)


@intrinsic
def _call_kernel(typing: Any, address: Any, part: Any, begin: Any, end: Any, launch: Any) -> Any:
    """The kernel's arguments follow the first three words of `launch`."""

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        def mxcsr(action: str, value: Any) -> Any:
            slot = cgutils.alloca_once_value(builder, value)
            kind = ir.FunctionType(ir.VoidType(), [cgutils.voidptr_t])
            function = cgutils.get_or_insert_function(builder.module, kind, f"llvm.x86.sse.{action}mxcsr")
            builder.call(function, [builder.bitcast(slot, cgutils.voidptr_t)])
            return builder.load(slot)

        # A decaying state passes through the denormal numbers, where x86 processors can be a hundred times slower.
        if ON_X86:
            mode = mxcsr("st", simd.INT32(0))
            mxcsr("ld", builder.or_(mode, simd.INT32(FLUSH_DENORMALS)))
        kind = ir.FunctionType(ir.VoidType(), [value.type for value in values[1:]])
        builder.call(
            builder.inttoptr(values[0], kind.as_pointer()), [*values[1:4], builder.gep(values[4], [simd.INT32(3)])]
        )
        if ON_X86:
            mxcsr("ld", mode)
        return context.get_dummy_value()

    return types.none(address, part, begin, end, launch), emit


def _run_parts(first: int, last: int, launch: Any) -> None:
    address, tasks, parts = launch[0], launch[1], launch[2]
    for part in range(first, last):
        _call_kernel(address, part, part * tasks // parts, (part + 1) * tasks // parts, launch)


@functools.cache
def _runtime() -> tuple[Any, Any]:
    library = ctypes.CDLL("torch_cpu.dll" if sys.platform == "win32" else torch._C.__file__)
    parallel_for = library.torch_parallel_for
    parallel_for.argtypes = [ctypes.c_int64] * 3 + [ctypes.c_void_p] * 2
    return parallel_for, _compile(_run_parts, types.void(types.int64, types.int64, types.CPointer(types.int64)))


def per_thread(like: Tensor, *shape: int) -> Tensor:
    """Uninitialised float32 memory of this shape for each `part` of a launch."""
    return like.new_empty((torch.get_num_threads(), *shape), dtype=torch.float32)


class Kernel:
    """Decorates `function(part, begin, end, arguments)`, which does tasks `begin` to `end` as thread number `part`.

    It is compiled at its first launch with each combination of float32 and bfloat16 tensors.
    """

    def __init__(self, function: Callable[[int, int, int, Arguments], None]) -> None:
        self._function = function
        self._compiled: dict[tuple[torch.dtype, ...], Any] = {}

    def __call__(self, tasks: int, work: int, *arguments: Argument) -> None:
        """Run all tasks. Together they take about `work` element-wise steps. The caller answers for the shapes."""
        words, dtypes = [], []
        for argument in arguments:
            for item in argument if isinstance(argument, list) else (argument,):
                if isinstance(item, int):
                    words.append(item)
                elif item.is_cpu and item.is_contiguous():
                    words.append(item.data_ptr())
                    dtypes.append(item.dtype)
                else:
                    raise TypeError(f"The kernel {self._function.__name__} needs contiguous tensors on the CPU.")
        if (key := tuple(dtypes)) not in self._compiled:
            kinds = types.CPointer(types.Tuple([_kind(argument) for argument in arguments]))
            self._compiled[key] = _compile(self._function, types.void(types.int64, types.int64, types.int64, kinds))
        parts = min(torch.get_num_threads(), tasks, 1 + work // GRAIN)
        launch = array("q", [self._compiled[key].address, tasks, parts, *words])
        parallel_for, run_parts = _runtime()
        if parallel_for(0, parts, 1, run_parts.address, launch.buffer_info()[0]):
            raise RuntimeError(f"torch could not run the kernel {self._function.__name__} on its threads.")


def _kind(argument: Argument) -> Any:
    if isinstance(argument, list):
        return types.Tuple([_kind(item) for item in argument])
    return types.int64 if isinstance(argument, int) else POINTERS[argument.dtype]

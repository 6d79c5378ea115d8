"""Compiles kernels, caches them on disk, runs them on torch's own threads, and makes them differentiable.

A second thread pool would spin against torch's between operations, need its own thread count, and not survive a fork.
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
from torch.autograd.function import once_differentiable

from . import fast_apply, simd
from .recording import current

Arguments: TypeAlias = Any  # Inside a kernel, `arguments[0]` is the tuple of what the launch was given.
Argument: TypeAlias = Tensor | list[Tensor] | int

_GRAIN = 16_384  # Less work than this, in element-wise steps, is not worth another thread.
_ON_X86 = platform.machine().lower() in ("x86_64", "amd64")
_POINTER_TYPES = {torch.float32: simd.float32_pointer, torch.bfloat16: simd.bfloat16_pointer}
_FLUSH_DENORMALS = 0x8040  # Flags in x86's MXCSR register.


class Kernel:
    """Decorates `function(thread, begin, end, arguments)`, which does the tasks from `begin` to `end` on one thread.

    Inside it, each tensor is a `simd.Pointer`. It is compiled at its first launch with each combination of dtypes.
    """

    def __init__(self, function: Callable[[int, int, int, Arguments], None]) -> None:
        self._function = function
        self._compiled: dict[tuple[torch.dtype, ...], Any] = {}

    def __call__(self, tasks: int, work: int, *arguments: Argument) -> None:
        """Run `tasks` tasks, which take about `work` element-wise steps together. The caller checks the shapes."""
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
        key = tuple(dtypes)
        if key not in self._compiled:
            pointer = types.CPointer(_numba_type(list(arguments)))
            self._compiled[key] = _compile(self._function, types.void(types.int64, types.int64, types.int64, pointer))
        threads = min(torch.get_num_threads(), tasks, 1 + work // _GRAIN)
        launch = array("q", [self._compiled[key].address, tasks, threads, *words])
        parallel_for, run_threads = _runtime()
        call = 0, threads, 1, run_threads.address, launch.buffer_info()[0]
        if parallel_for(*call):
            raise RuntimeError(f"torch could not run the kernel {self._function.__name__} on its threads.")
        if current.recording is not None:
            current.recording.add(functools.partial(parallel_for, *call), memory=(launch, arguments))


def per_thread(like: Tensor, *shape: int) -> Tensor:
    """Uninitialised float32 memory of this shape for each thread of a launch."""
    return like.new_empty((torch.get_num_threads(), *shape), dtype=torch.float32)


def shape_error(*tensors: Tensor) -> ValueError:
    """The error for tensors that a kernel would read past the end of."""
    return ValueError(f"These shapes do not belong together: {[tuple(x.shape) for x in tensors]}.")


def tokenwise(
    forward: Kernel, backward: Kernel, outputs: int = 1, parameters: int = 0, dtype: torch.dtype | None = None
) -> Callable[..., Any]:
    """Make a differentiable function of two kernels whose task is one token.

    The function takes activations of equal size, and then parameters as wide as one token. Below, C is a token's width,
    and N is the last dimension of the first activation.

    Args:
        forward: Gets (inputs, outputs, C, N).
        backward: Gets (inputs, the outputs' gradients, the inputs' gradients, C, N). A parameter's gradient is
            [threads, C] and starts as zeros, so that each thread adds to its own row.
        outputs: The number of outputs. Each is shaped like the first activation.
        parameters: The number of parameters.
        dtype: The outputs' dtype, if it is not the first activation's.
    """

    class Tokenwise(torch.autograd.Function):
        @staticmethod
        def forward(ctx: Any, *tensors: Tensor) -> Any:
            inputs = [x.contiguous() for x in tensors]
            numel, N = inputs[0].numel(), inputs[0].shape[-1]
            C = inputs[-1].numel() if parameters else N
            sizes = [numel] * (len(inputs) - parameters) + [C] * parameters
            if [x.numel() for x in inputs] != sizes or numel % C or C % N:
                raise shape_error(*inputs)
            results = [torch.empty_like(inputs[0], dtype=dtype) for _ in range(outputs)]
            forward(numel // C, numel * len(inputs), inputs, results, C, N)
            ctx.save_for_backward(*inputs)
            ctx.sizes = numel, C, N
            return results[0] if outputs == 1 else tuple(results)

        @staticmethod
        @once_differentiable
        def backward(ctx: Any, *output_grads: Tensor) -> tuple[Tensor, ...]:
            inputs = list(ctx.saved_tensors)
            numel, C, N = ctx.sizes
            activations = len(inputs) - parameters
            grads = [torch.empty_like(x) for x in inputs[:activations]]
            sums = [per_thread(x, *x.shape).zero_() for x in inputs[activations:]]
            given = [grad.contiguous() for grad in output_grads]
            backward(numel // C, numel * len(inputs), inputs, given, grads + sums, C, N)
            return tuple(grads + [rows.sum(0) for rows in sums])

    return fast_apply(Tokenwise)


def _numba_type(argument: Any) -> Any:
    if isinstance(argument, list):
        return types.Tuple([_numba_type(item) for item in argument])
    return types.int64 if isinstance(argument, int) else _POINTER_TYPES[argument.dtype]


@functools.cache
def _fingerprint() -> str:
    """All that compiled code depends on: the source of the kernels and their constants, Numba and the processor."""
    here = Path(__file__).parent
    sources = [path.read_bytes() for path in sorted([*here.glob("*.py"), here.parent / "numerics.py"])]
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


@functools.cache
def _runtime() -> tuple[Any, Any]:
    """torch's `parallel_for`, and the compiled `_run_threads` for it to call."""
    library = ctypes.CDLL("torch_cpu.dll" if sys.platform == "win32" else torch._C.__file__)
    parallel_for = library.torch_parallel_for
    parallel_for.argtypes = [ctypes.c_int64] * 3 + [ctypes.c_void_p] * 2
    return parallel_for, _compile(_run_threads, types.void(types.int64, types.int64, types.CPointer(types.int64)))


def _run_threads(first: int, last: int, launch: Any) -> None:
    """`launch` is an array of words: the kernel's address, the numbers of tasks and threads, and its arguments."""
    address, tasks, threads = launch[0], launch[1], launch[2]
    for thread in range(first, last):
        _call_kernel(address, thread, thread * tasks // threads, (thread + 1) * tasks // threads, launch)


@intrinsic
def _call_kernel(typing: Any, address: Any, thread: Any, begin: Any, end: Any, launch: Any) -> Any:
    """Call a kernel with denormal numbers flushed to zero.

    A decaying state passes through the denormal numbers, where x86 processors can be a hundred times slower.
    """

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        def mxcsr(action: str, value: Any) -> Any:
            """`st` reads the floating-point control register, and `ld` sets it."""
            slot = cgutils.alloca_once_value(builder, value)
            function_type = ir.FunctionType(ir.VoidType(), [cgutils.voidptr_t])
            function = cgutils.get_or_insert_function(builder.module, function_type, f"llvm.x86.sse.{action}mxcsr")
            builder.call(function, [builder.bitcast(slot, cgutils.voidptr_t)])
            return builder.load(slot)

        address, thread, begin, end, launch = values
        if _ON_X86:
            mode = mxcsr("st", simd.INT32(0))
            mxcsr("ld", builder.or_(mode, simd.INT32(_FLUSH_DENORMALS)))
        kernel_type = ir.FunctionType(ir.VoidType(), [thread.type, begin.type, end.type, launch.type])
        arguments = builder.gep(launch, [simd.INT32(3)])
        builder.call(builder.inttoptr(address, kernel_type.as_pointer()), [thread, begin, end, arguments])
        if _ON_X86:
            mxcsr("ld", mode)
        return context.get_dummy_value()

    return types.none(address, thread, begin, end, launch), emit

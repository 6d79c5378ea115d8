"""The recurrences on fla-core's Triton kernels, for CUDA. `reference.py` states what each function computes.

bfloat16 runs on tensor cores. Every other type runs in float32: in float16 the kernels would round states to it.
"""

import contextlib
import warnings
from collections.abc import Callable, Iterator
from functools import cache, partial
from itertools import accumulate
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.autograd.graph import get_gradient_edge, saved_tensors_hooks

from . import reference
from .documents import side_by_side
from .first_use import Comparison, passes
from .fla_setup import fla_ops
from .opaque import Op, Outputs, PullBack, opaque
from .reference import empty_state

# RWKV-6's kernels subtract running sums of log decays. Anything below this is zero to float32, and would swamp them.
WKV6_FLOOR = -20.0
# RWKV-7's kernels divide by the decay of half a chunk, which overflows not far below this. The model stays above -0.61.
WKV7_FLOOR = -2.0


def wkv4(
    w: Tensor, u: Tensor, k: Tensor, v: Tensor, state: Tensor | None = None, lengths: Tensor | None = None
) -> Outputs:
    state = empty_state(v, lengths) if state is None else state
    if lengths is not None:
        return _wkv4_documents(w, u, k, v, state, lengths=lengths)
    # fla takes time_decay itself, and keeps its state in the type of k.
    time_decay = w.float().clamp(1e-30, 1e30).log()
    y, state = _wkv4_op([time_decay, u.float(), k.float(), v.float(), state.unsqueeze(2)], None)
    return y.to(v.dtype), state.squeeze(2)


@torch.compiler.disable
def _wkv4_documents(*inputs: Tensor, lengths: Tensor) -> Outputs:
    """This kernel knows no documents. The number of calls depends on their lengths, so no graph can hold them."""
    return side_by_side(wkv4, *inputs, lengths=lengths.tolist())


def wkv6(
    r: Tensor, k: Tensor, v: Tensor, w: Tensor, u: Tensor, state: Tensor | None = None, lengths: Tensor | None = None
) -> Outputs:
    dtype = _kernel_type(v.dtype)
    return _run(_wkv6_op, [r.to(dtype), k.to(dtype), w.float().clamp(min=WKV6_FLOOR), u.float()], v, state, lengths)


def wkv7(
    r: Tensor,
    w: Tensor,
    k: Tensor,
    v: Tensor,
    a: Tensor,
    b: Tensor,
    state: Tensor | None = None,
    lengths: Tensor | None = None,
) -> Outputs:
    """A log decay below `WKV7_FLOOR` makes the results NaN. To raise an error would mean waiting for the device."""
    dtype = _kernel_type(v.dtype)
    state = empty_state(v, lengths) if state is None else state.mT  # fla's is [key, value].
    state = state.masked_fill(w.detach().amin() < WKV7_FLOOR, torch.nan)
    y, state = _run(_wkv7_op, [r.to(dtype), w.float(), k.to(dtype), a.to(dtype), b.to(dtype)], v, state, lengths)
    return y, state.mT


def _kernel_type(dtype: torch.dtype) -> torch.dtype:
    return dtype if dtype == torch.bfloat16 else torch.float32


def _run(op: Op, others: list[Tensor], v: Tensor, state: Tensor | None, lengths: Tensor | None) -> Outputs:
    inputs = [*others, v.to(_kernel_type(v.dtype))]
    state = empty_state(v, lengths) if state is None else state
    size = v.shape[-1]
    if padding := -size % 16:  # Triton's smallest matrix product.
        inputs, state = [F.pad(x, (0, padding)) for x in inputs], F.pad(state, (0, padding, 0, padding))
    y, state = op([*inputs, state], lengths)
    return y[..., :size].to(v.dtype), state[..., :size, :size]


def _wkv4(*inputs: Tensor, lengths: None) -> Outputs:
    return fla_ops().rwkv4(*inputs)


def _wkv6(r: Tensor, k: Tensor, w: Tensor, u: Tensor, v: Tensor, state: Tensor, lengths: list[int] | None) -> Outputs:
    with _precision(v.dtype) as chunk_size:
        return fla_ops().rwkv6(
            r, k, v, w, u, 1.0, state, output_final_state=True, chunk_size=chunk_size, **_bounds(lengths, v)
        )


def _wkv7(
    r: Tensor, w: Tensor, k: Tensor, a: Tensor, b: Tensor, v: Tensor, state: Tensor, lengths: list[int] | None
) -> Outputs:
    settings = {"output_final_state": True, "lower_bound": WKV7_FLOOR, "disable_recompute": True}
    with _precision(v.dtype) as chunk_size:
        return fla_ops().rwkv7(r, w, k, v, a, b, 1.0, state, chunk_size=chunk_size, **settings, **_bounds(lengths, v))


def _bounds(lengths: list[int] | None, v: Tensor) -> dict[str, Any]:
    if lengths is None:
        return {}
    bounds = torch.tensor([0, *accumulate(lengths)], device="cpu")
    return {"cu_seqlens": bounds.to(v.device, non_blocking=True), "cu_seqlens_cpu": bounds}


@contextlib.contextmanager
def _precision(dtype: torch.dtype) -> Iterator[int]:
    """Have Triton multiply float32 inputs as float32, where it would round them to tf32. Yields the chunk size."""
    if dtype == torch.bfloat16:
        yield 64
        return
    from triton import knobs

    with knobs.language.scope(), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "ChunkDeltaRuleFunction does not support float32")  # `usable` finds out.
        knobs.language.fp32_default = "ieee"
        # Triton does not tell compiled kernels apart by that setting, so the two types must never share a chunk size.
        yield 16


def _record(function: Callable[..., Outputs], inputs: list[Tensor]) -> tuple[Outputs, PullBack]:
    """Keep what fla saves for its backward pass, but not the inputs: compiled code may reuse their memory."""
    leaves, given_back = [x.detach().requires_grad_() for x in inputs], list[Tensor]()
    places = {id(leaf): index for index, leaf in enumerate(leaves)}
    without_inputs = saved_tensors_hooks(
        lambda x: places.get(id(x), x.detach()), lambda x: given_back[x].contiguous() if isinstance(x, int) else x
    )
    with torch.enable_grad(), without_inputs:
        y, state = function(*leaves)
    ends = [get_gradient_edge(y), get_gradient_edge(state)]

    def pull_back(inputs: list[Tensor], grads: Outputs) -> tuple[Tensor, ...]:
        given_back.extend(inputs)
        with _precision(inputs[-2].dtype):
            return torch.autograd.grad(ends, leaves, grads)

    return (y.detach(), state.detach()), pull_back


_wkv4_op, _wkv6_op, _wkv7_op = (opaque(f"fla{f.__name__}", f, _record) for f in (_wkv4, _wkv6, _wkv7))


@torch.compiler.assume_constant_result
def usable(
    op_name: str,
    device: torch.device,
    dtype: torch.dtype = torch.float32,
    heads: tuple[int, ...] = (1, 64),
    packed: bool = False,
) -> bool:
    """Whether this op gives the reference's outputs and gradients here. The first call finds out, and warns if not.

    Args:
        op_name: `wkv4`, `wkv6` or `wkv7`.
        device: Where it is to run.
        dtype: The type of the values.
        heads: Their number and size. Triton compiles for each, so the check runs the very kernels that will train.
        packed: Whether it is given `lengths`, for which Triton compiles anew as well.
    """
    device = torch.device(device)
    if device.type == "cuda" and device.index is None and torch.cuda.is_available():
        device = torch.device("cuda", torch.cuda.current_device())
    if op_name == "wkv4":
        return _usable(op_name, device, torch.float32, (64,), packed)
    return _usable(op_name, device, _kernel_type(dtype), tuple(heads), packed)


@cache
def _usable(op_name: str, device: torch.device, dtype: torch.dtype, shape: tuple[int, ...], packed: bool) -> bool:
    compare = partial(_compare, op_name, device, dtype, shape, packed)
    return passes(f"fla-core's {op_name} kernel", "fla-core and triton", dtype, compare)


def _compare(
    op_name: str, device: torch.device, dtype: torch.dtype, shape: tuple[int, ...], packed: bool
) -> Comparison:
    generator = torch.Generator().manual_seed(0)

    def random(*size: int) -> Tensor:
        return torch.randn(size, generator=generator, dtype=torch.float32)

    r, w, k, v, a = random(5, 1, 80, *shape).to(dtype)  # More than one chunk, and a part of one.
    w, a, u = -w.float().sigmoid(), F.normalize(a, dim=-1), random(*shape)
    inputs = {"wkv4": [-w[0, 0], u, k, v], "wkv6": [r, k, v, w, u], "wkv7": [r, w, k, v, -a, a / 2]}[op_name]
    lengths = torch.tensor([3, 77], device="cpu") if packed else None
    inputs.append(random(*empty_state(v, lengths).shape).abs())
    grads = random(*v.shape).to(dtype), random(*inputs[-1].shape)

    def results(function: Callable[..., Outputs], inputs: list[Tensor]) -> list[Tensor]:
        leaves = [x.to(device, copy=True).requires_grad_() for x in inputs]
        outputs = function(*leaves, lengths)
        return [*outputs, *torch.autograd.grad(outputs, leaves, [g.to(y) for g, y in zip(grads, outputs, strict=True)])]

    return results(globals()[op_name], inputs), results(getattr(reference, op_name), [x.double() for x in inputs])

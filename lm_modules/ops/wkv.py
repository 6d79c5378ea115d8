"""RWKV's recurrences (WKV): the functions that models call, their naive versions, and the choice of a backend.

Each returns the output y, in the dtype of v, and the next state. They compute in float32, or in float64 if given
that, and are differentiable in every tensor. A state of None is an empty history.

For packed documents, pass `cu_seqlens`: integers [D + 1] on the CPU, the offsets at which D documents start and end
when the batch is read row after row. The state then has one row for each document, and no document sees another.
"""

import operator
from collections.abc import Callable
from functools import cache, partial
from importlib.util import find_spec
from itertools import pairwise
from typing import Any, Literal

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.compiler import is_compiling

from . import wkv_chunked, wkv_fla
from .cpu import wkv as wkv_cpu
from .numerics import Comparison, check_kernel, is_fake, upcast

Backend = Literal["naive", "cpu", "fla", "recurrent", "chunked"]

_EMPTY_EXPONENT = -1e38  # The largest exponent of an empty sum. It is finite, so that the difference of two is too.


def wkv4(
    w: Tensor, u: Tensor, k: Tensor, v: Tensor, state: Tensor | None = None, cu_seqlens: Tensor | None = None
) -> tuple[Tensor, Tensor]:
    """RWKV-4: a mean of the values so far, weighted by exp(key - age × w), and by exp(key + u) for the newest.

    Args:
        w: The positive rate of decay, [C].
        u: The newest token's bonus, [C].
        k, v: [B, T, C].
        state: [B, 3, C]: the numerator and the denominator, both divided by exp(top), and top, their largest exponent.
    """
    return run_on(choose_backend("wkv4", v, cu_seqlens), "wkv4", [w, u, k, v], state, cu_seqlens)


def wkv6(
    r: Tensor, k: Tensor, v: Tensor, w: Tensor, u: Tensor, state: Tensor | None = None, cu_seqlens: Tensor | None = None
) -> tuple[Tensor, Tensor]:
    """RWKV-5 and 6: y = rᵀ(S + diag(u) k vᵀ), then S ← diag(exp w) S + k vᵀ.

    Args:
        r, k, v: [B, T, H, N].
        w: The logarithm of the decay, at most 0, [B, T, H, N].
        u: The newest token's bonus, [H, N].
        state: S, [B, H, N key, N value].
    """
    return run_on(choose_backend("wkv6", v, cu_seqlens), "wkv6", [r, k, w, u, v], state, cu_seqlens)


def wkv7(
    r: Tensor,
    w: Tensor,
    k: Tensor,
    v: Tensor,
    a: Tensor,
    b: Tensor,
    state: Tensor | None = None,
    cu_seqlens: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """RWKV-7, a generalised delta rule: S ← S diag(exp w) + (S a) bᵀ + v kᵀ, then y = S r.

    Args:
        r, k, v, a, b: [B, T, H, N].
        w: The logarithm of the decay, at most 0, [B, T, H, N].
        state: S, [B, H, N value, N key].
    """
    return run_on(choose_backend("wkv7", v, cu_seqlens), "wkv7", [r, w, k, a, b, v], state, cu_seqlens)


def empty_state(v: Tensor, cu_seqlens: Tensor | None = None) -> Tensor:
    """The state before any token, for values [B, T, C] (RWKV-4) or [B, T, H, N]."""
    rows = v.shape[0] if cu_seqlens is None else cu_seqlens.shape[0] - 1
    if v.dim() == 4:
        return upcast(v.new_zeros(rows, *v.shape[2:], v.shape[3]))
    zeros = upcast(v.new_zeros(rows, v.shape[2]))
    return torch.stack([zeros, zeros, zeros + _EMPTY_EXPONENT], 1)


# The naive versions, one token at a time. Every backend is tested against these.


def _naive_wkv4(w: Tensor, u: Tensor, k: Tensor, v: Tensor, state: Tensor) -> tuple[Tensor, Tensor]:
    numerator, denominator, top = state.unbind(1)
    ys = []
    for k_t, v_t in zip(k.unbind(1), v.unbind(1), strict=True):
        peak = torch.maximum(top, u + k_t)
        old, new = torch.exp(top - peak), torch.exp(u + k_t - peak)
        ys.append((old * numerator + new * v_t) / (old * denominator + new))

        peak = torch.maximum(top - w, k_t)
        old, new = torch.exp(top - peak - w), torch.exp(k_t - peak)
        numerator = old * numerator + new * v_t
        denominator = old * denominator + new
        top = peak
    return torch.stack(ys, 1), torch.stack([numerator, denominator, top], 1)


def _naive_wkv6(r: Tensor, k: Tensor, w: Tensor, u: Tensor, v: Tensor, state: Tensor) -> tuple[Tensor, Tensor]:
    ys = []
    for r_t, k_t, w_t, v_t in zip(r.unbind(1), k.unbind(1), w.unbind(1), v.unbind(1), strict=True):
        outer = k_t[..., :, None] * v_t[..., None, :]
        ys.append((r_t[..., None, :] @ (state + u[..., None] * outer)).squeeze(-2))
        state = w_t.exp()[..., None] * state + outer
    return torch.stack(ys, 1), state


def _naive_wkv7(
    r: Tensor, w: Tensor, k: Tensor, a: Tensor, b: Tensor, v: Tensor, state: Tensor
) -> tuple[Tensor, Tensor]:
    ys = []
    by_token = [x.unbind(1) for x in (r, w, k, a, b, v)]
    for r_t, w_t, k_t, a_t, b_t, v_t in zip(*by_token, strict=True):
        erased = (state @ a_t[..., None]) * b_t[..., None, :]
        state = state * w_t.exp()[..., None, :] + erased + v_t[..., :, None] * k_t[..., None, :]
        ys.append((state @ r_t[..., None]).squeeze(-1))
    return torch.stack(ys, 1), state


def _run_naive(op: str, inputs: list[Tensor], state: Tensor, cu_seqlens: Tensor | None) -> tuple[Tensor, Tensor]:
    recurrences: dict[str, Callable[..., tuple[Tensor, Tensor]]]
    recurrences = {"wkv4": _naive_wkv4, "wkv6": _naive_wkv6, "wkv7": _naive_wkv7}
    inputs = [upcast(x) for x in inputs]
    with torch.autocast(state.device.type, enabled=False):
        if cu_seqlens is None:
            return recurrences[op](*inputs, state)
        ys, states = [], []
        for row, (start, end) in enumerate(pairwise(cu_seqlens.tolist())):
            document = [x[:, start:end] if x.dim() > 2 else x for x in inputs]
            y, last_state = recurrences[op](*document, state[row : row + 1])
            ys.append(y)
            states.append(last_state)
    return torch.cat(ys, 1), torch.cat(states)


# Backends. Each has one function, `run(op, inputs, state, cu_seqlens)`, with the arguments of `run_on`. The state is
# always given, and packed documents lie in one row. An input of more than two dimensions has a value for each token.

_BACKENDS: dict[Backend, Callable[..., tuple[Tensor, Tensor]]] = {
    "naive": _run_naive,
    "cpu": wkv_cpu.run,
    "fla": wkv_fla.run,
    "recurrent": wkv_fla.run_recurrent,
    "chunked": wkv_chunked.run,
}


def run_on(
    backend: Backend, op: str, inputs: list[Tensor], state: Tensor | None, cu_seqlens: Tensor | None
) -> tuple[Tensor, Tensor]:
    """Run `wkv4`, `wkv6` or `wkv7` on a given backend. `inputs` are in the op's order, but with v moved to the end."""
    v = inputs[-1]
    if state is None:
        state = empty_state(v, cu_seqlens)
    if cu_seqlens is None:
        y, state = _BACKENDS[backend](op, inputs, state, None)
        return y.to(v.dtype), state
    one_row = [x.flatten(0, 1)[None] if x.dim() > 2 else x for x in inputs]
    y, state = _BACKENDS[backend](op, one_row, state, cu_seqlens)
    return y.to(v.dtype).reshape(v.shape), state


def choose_backend(op: str, v: Tensor, cu_seqlens: Tensor | None = None) -> Backend:
    """The fastest backend that can run `op` on values like these."""
    if v.dtype == torch.float64:  # The others would lose the precision that was asked for.
        return "naive"
    if v.is_cpu:
        return "cpu"
    is_decoding = v.shape[1] == 1 and cu_seqlens is None and not (torch.is_grad_enabled() or is_compiling())
    if is_decoding and op != "wkv4":  # RWKV-4 has only a recurrent kernel.
        has_kernel = v.is_cuda and not is_fake(v) and _check_recurrent(op, v.device, v.dtype, tuple(v.shape[2:]))
        return "recurrent" if has_kernel else "naive"
    if v.is_cuda and (is_fake(v) or fla_is_usable(op, v, packed=cu_seqlens is not None)):
        return "fla"
    return "naive" if is_decoding else "chunked"


def kernel_name(op: str, device: torch.device) -> str:
    """The backend that `op` is expected to use on this device, for the start-up summary."""
    if device.type == "cpu":
        return f"{op} (Numba)"
    # `fla_is_usable` would compile kernels for shapes that may never run. If it fails later, it warns.
    if device.type == "cuda" and find_spec("fla"):
        return f"{op} (fla-core)"
    return f"{op} (chunked PyTorch)"


def fla_is_usable(op: str, v: Tensor, packed: bool = False) -> bool:
    """Whether fla-core's kernel gives the naive outputs and gradients for values like these. If not, it warns once.

    Triton compiles anew for each dtype, for each shape of heads and for packing. So each has its own check, which runs
    the very kernels that will train.
    """
    if op == "wkv4":  # One float32 kernel serves every width.
        return _check_fla_untraced(op, v.device, torch.float32, (64,), packed)
    heads = operator.index(v.shape[2]), operator.index(v.shape[3])  # For `torch.compile`, this makes them constants.
    return _check_fla_untraced(op, v.device, wkv_fla.kernel_dtype(v), heads, packed)


@torch.compiler.assume_constant_result
def _check_fla_untraced(*arguments: Any) -> bool:
    return _check_fla(*arguments)


@cache
def _check_fla(op: str, device: torch.device, dtype: torch.dtype, heads: tuple[int, ...], packed: bool) -> bool:
    compare = partial(_compare_fla_with_naive, op, device, dtype, heads, packed)
    return check_kernel(f"fla-core's {op} kernel", "fla-core and triton", dtype, compare)


@cache
def _check_recurrent(op: str, device: torch.device, dtype: torch.dtype, heads: tuple[int, ...]) -> bool:
    def compare() -> Comparison:
        *inputs, state = (x.to(device) for x in _random_arguments(op, dtype, (2, 1, *heads), None)[:-2])
        exact = [x.double() for x in inputs]
        return run_on("recurrent", op, inputs, state, None), run_on("naive", op, exact, state.double(), None)

    return check_kernel(f"fla-core's recurrent {op} kernel", "fla-core and triton", dtype, compare)


def _random_arguments(op: str, dtype: torch.dtype, shape: tuple[int, ...], cu_seqlens: Tensor | None) -> list[Tensor]:
    """For values of this shape: the op's inputs, a state, and gradients for y and the next state."""
    generator = torch.Generator().manual_seed(0)

    def random(*size: int) -> Tensor:
        return torch.randn(size, generator=generator, dtype=torch.float32)

    r, w, k, v, a = random(5, *shape).to(dtype)
    w = -w.float().sigmoid()
    a = F.normalize(a.float(), dim=-1).to(dtype)
    u = random(*shape[2:])
    inputs = {"wkv4": [-w[0, 0], u, k, v], "wkv6": [r, k, w, u, v], "wkv7": [r, w, k, -a, a / 2, v]}[op]
    state = random(*empty_state(v, cu_seqlens).shape).abs()
    return [*inputs, state, random(*shape).to(dtype), random(*state.shape)]


def _compare_fla_with_naive(
    op: str, device: torch.device, dtype: torch.dtype, heads: tuple[int, ...], packed: bool
) -> Comparison:
    """The outputs and gradients of both on 80 random tokens: more than one of fla's chunks, and a part of another."""
    cu_seqlens = torch.tensor([0, 3, 80], device="cpu") if packed else None
    *tensors, y_grad, state_grad = _random_arguments(op, dtype, (1, 80, *heads), cu_seqlens)

    def outputs_and_gradients(backend: Backend, tensors: list[Tensor]) -> list[Tensor]:
        leaves = [x.to(device, copy=True).requires_grad_() for x in tensors]
        y, next_state = run_on(backend, op, leaves[:-1], leaves[-1], cu_seqlens)
        grads = torch.autograd.grad((y, next_state), leaves, (y_grad.to(y), state_grad.to(next_state)))
        return [y, next_state, *grads]

    return outputs_and_gradients("fla", tensors), outputs_and_gradients("naive", [x.double() for x in tensors])

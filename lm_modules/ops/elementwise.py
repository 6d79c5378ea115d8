"""The element-wise work between a network's matmuls.

Each function's body is its naive version. On a CPU, a kernel of the same name does that work in one pass over memory,
and keeps no intermediate result for the backward pass. Under `torch.compile` the compiler fuses the naive version.
"""

import functools
from collections.abc import Callable
from importlib import import_module
from typing import Any, TypeVar, cast

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.autograd.function import once_differentiable

from . import cpu
from .numerics import HEAD_NORM_EPS, KEY_NORM_EPS, MIN_LOG_DECAY, upcast

Function = TypeVar("Function", bound=Callable[..., Any])


def _with_cpu_kernel(module: str, when: Callable[[Tensor], bool] | None = None) -> Callable[[Function], Function]:
    """Send calls to the function of the same name in `cpu/<module>.py`, if it can take them.

    `when` is a further condition, on the first argument.
    """

    def decorate(naive: Function) -> Function:
        @functools.cache
        def kernel() -> Callable[..., Any]:
            return getattr(import_module(f"{cpu.__name__}.{module}"), naive.__name__)

        @functools.wraps(naive)
        def dispatch(*tensors: Any, **numbers: float) -> Any:
            x = tensors[0]
            if cpu.supports(*tensors) and x.shape[-1] % cpu.LANES == 0 and (when is None or when(x)):
                return kernel()(*tensors, **numbers)
            return naive(*tensors, **numbers)

        return cast(Function, dispatch)

    return decorate


# RWKV.


@_with_cpu_kernel("rwkv")
def token_shift(
    x: Tensor, last: Tensor, mixes: Tensor, offsets: Tensor | None, starts: Tensor | None = None
) -> tuple[Tensor, ...]:
    """x + mix × (the previous token's x - x), once for each of J mixes.

    Args:
        x: [B, T, C].
        last: What comes before the first token, [B, C].
        mixes: [J, C].
        offsets: Added to the mixes for each token, [J, B, T, C].
        starts: [B, T], in float32. It is 1 where a document starts, and there the previous token counts as zeros.
    """
    if torch.is_autocast_enabled(x.device.type):  # The matmuls that read the results would round them anyway.
        dtype = torch.get_autocast_dtype(x.device.type)
        x, last, mixes = x.to(dtype), last.to(dtype), mixes.to(dtype)
    previous = torch.cat([last[:, None], x[:, :-1]], 1)
    if starts is not None:
        previous = previous.masked_fill(starts[..., None] != 0, 0)
    step = previous - x
    if offsets is not None:
        mixes = mixes[:, None, None] + offsets
    return tuple(torch.addcmul(x, mix, step) for mix in mixes.unbind())


@_with_cpu_kernel("rwkv")
def squared_relu(x: Tensor) -> Tensor:
    x = F.relu(x)
    return x * x  # CUDA's autocast would run a power in float32.


@_with_cpu_kernel("rwkv")
def sigmoid_gate(x: Tensor, gate: Tensor) -> Tensor:
    return x * torch.sigmoid(gate)


@_with_cpu_kernel("rwkv")
def value_residual(v: Tensor, v_first: Tensor, gate: Tensor, v0: Tensor) -> Tensor:
    """Move RWKV-7's values [B, T, C] towards those of the first block. `v0` is the gate's bias."""
    return v + (v_first - v) * torch.sigmoid(v0.to(v.dtype) + gate)


@_with_cpu_kernel("rwkv")
def wkv6_log_decay(w: Tensor, w0: Tensor) -> Tensor:
    """RWKV-6's logarithm of the decay, in float32, from a projection [B, T, C] and a parameter of C."""
    return -(upcast(w0) + w).exp()


@_with_cpu_kernel("rwkv")
def wkv7_inputs(
    w: Tensor, k: Tensor, a: Tensor, w0: Tensor, a0: Tensor, k_k: Tensor, k_a: Tensor
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """The arguments w, k, a and b of `wkv7`, from three projections [B, T, H, N] and four parameters of H × N."""
    heads = k.shape[2:]
    log_decay = MIN_LOG_DECAY * torch.sigmoid(upcast(w) + w0.view(heads))
    a0, k_k, k_a = (parameter.view(heads).to(k.dtype) for parameter in (a0, k_k, k_a))
    rate = torch.sigmoid(a0 + a)
    kappa = F.normalize(upcast(k * k_k), dim=-1, eps=KEY_NORM_EPS).to(k.dtype)
    return log_decay, k * (1 + (rate - 1) * k_a), -kappa, kappa * rate


@_with_cpu_kernel("rwkv")
def wkv6_output(y: Tensor, gate: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    """For RWKV-5 and 6: normalise each head of the recurrence's y [B, T, H, N], and apply a SiLU gate [B, T, C]."""
    return _head_norm(y, weight, bias) * F.silu(gate).view(y.shape)


@_with_cpu_kernel("rwkv")
def wkv7_output(
    y: Tensor, gate: Tensor, r: Tensor, k: Tensor, v: Tensor, r_k: Tensor, weight: Tensor, bias: Tensor
) -> Tensor:
    """For RWKV-7: normalise each head of y [B, T, H, N], add the newest token's bonus, and apply a gate [B, T, C]."""
    bonus = (r * k * r_k.to(v.dtype)).sum(-1, keepdim=True).to(v.dtype) * v
    return (_head_norm(y, weight, bias) + bonus) * gate.view(y.shape)


def _head_norm(y: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    normalised = F.layer_norm(y, y.shape[-1:], eps=HEAD_NORM_EPS)
    return torch.addcmul(bias.view(y.shape[2:]), normalised, weight.view(y.shape[2:])).to(y.dtype)


# Gated DeltaNet.


@_with_cpu_kernel("convolution")
def causal_conv_silu(x: Tensor, weight: Tensor, reach: Tensor) -> Tensor:
    """The SiLU of a causal convolution of each channel, [B, T, C].

    Args:
        x: [B, K - 1 + T, C]: what came before, and then the tokens.
        weight: [K, C]. The last row is for the token itself.
        reach: [B, T, K], in float32: 1 where that row of the weight falls within the token's document, and else 0.
    """
    time = reach.shape[1]
    total = upcast(x[:, -time:]) * weight[-1]
    for tap in range(len(weight) - 1):
        total = torch.addcmul(total, x[:, tap : tap + time] * reach[..., tap, None].to(x.dtype), weight[tap])
    return F.silu(total.to(x.dtype))


# Transformers.


def _is_worth_numba(x: Tensor) -> bool:
    """A transformer that only generates is spared the second that Numba takes to load, unless its matmuls need it."""
    return torch.is_grad_enabled() or cpu.mkl_is_slow()


def _trains_eagerly_on_cuda(x: Tensor) -> bool:
    return x.is_cuda and torch.is_grad_enabled() and not torch.compiler.is_compiling()


def _suits_rope_kernel(x: Tensor) -> bool:
    """A SIMD vector must hold a whole head, or lie within one half of it."""
    head_size = x.shape[-1]
    return _is_worth_numba(x) and (head_size == cpu.LANES or head_size % (2 * cpu.LANES) == 0)


@_with_cpu_kernel("transformer", when=_is_worth_numba)
def rms_norm(x: Tensor, weight: Tensor, *, eps: float) -> Tensor:
    return F.rms_norm(x, weight.shape, weight, eps)


@_with_cpu_kernel("transformer", when=_is_worth_numba)
def swiglu(x: Tensor, gate: Tensor) -> Tensor:
    return _SwiGLU.apply(x, gate) if _trains_eagerly_on_cuda(x) else x * F.silu(gate)


class _SwiGLU(torch.autograd.Function):
    """Computes the SiLU again in the backward pass. Kept, it would be a fifth of a block's activations."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, gate: Tensor) -> Tensor:
        ctx.save_for_backward(x, gate)
        return x * F.silu(gate)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor, Tensor]:
        x, gate = ctx.saved_tensors
        return F.silu(gate).mul_(dy), torch.ops.aten.silu_backward(dy * x, gate)


@_with_cpu_kernel("transformer", when=_suits_rope_kernel)
def apply_rope(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    """Rotate the pairs of channels (i, i + N/2) in each head of x [B, T, H, N].

    `cos` and `sin` are [T, 1, N] if all rows have the same position ids, or else [B × T, 1, N]. The angles in the first
    half of a head are negated.
    """
    # With -1 for the rows, inductor does not see that a symbolic size is 1, and reads past the end of `sin`.
    shape = (1 if cos.shape[0] == x.shape[1] else x.shape[0], x.shape[1], 1, x.shape[3])
    cos, sin = cos.to(x.dtype).view(shape), sin.to(x.dtype).view(shape)
    return _Rotation.apply(x, cos, sin) if _trains_eagerly_on_cuda(x) else _rotate(x, cos, sin)


def _rotate(x: Tensor, cos: Tensor, sin: Tensor, direction: int = 1) -> Tensor:
    return torch.addcmul(x * cos, x.roll(x.shape[-1] // 2, -1), sin, value=direction)


class _Rotation(torch.autograd.Function):
    """The gradient of a rotation is the rotation back: three kernels, where autograd takes five."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        ctx.save_for_backward(cos, sin)
        return _rotate(x, cos, sin)

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        cos, sin = ctx.saved_tensors
        return _rotate(dy, cos, sin, -1), None, None

"""The gated delta rule: the recurrence of Gated DeltaNet (Yang et al., 2024), as Qwen3.5 has it.

It is a case of `wkv7`, whose backends run it. On CUDA it has a kernel of its own in fla-core, since the one for `wkv7`
cannot take so fast a decay. A log decay of `FORGET` empties the state, which is how packed documents stay apart.
"""

import operator
from functools import cache
from importlib.util import find_spec

import torch
import torch.nn.functional as F
from torch import Tensor

from . import wkv, wkv_fla
from .custom_op import Outputs
from .numerics import Comparison, check_kernel, is_fake, upcast

FORGET = -1e4
_NORM_EPS = 1e-6  # Added to the square of a query's or a key's length.


def gated_delta_rule(q: Tensor, k: Tensor, v: Tensor, g: Tensor, beta: Tensor, state: Tensor | None = None) -> Outputs:
    """S ← exp(g) S, then S ← S + beta (v - S k) kᵀ, and y = S q / √K. Returns y, like v, and the next state.

    Args:
        q, k: [B, T, key heads, K]. Each is normalised to length 1 here. A key head serves consecutive value heads.
        v: [B, T, H, V].
        g: The logarithm of the decay, at most 0, [B, T, H].
        beta: The rate of writing, from 0 to 1, [B, T, H].
        state: S, [B, H, V, K], in float32. None is an empty history.
    """
    if state is None:
        state = upcast(v.new_zeros(v.shape[0], *v.shape[2:], k.shape[3]))
    return run_on(_choose_backend(k, v), q, k, v, g, beta, state)


def naive_gated_delta_rule(q: Tensor, k: Tensor, v: Tensor, g: Tensor, beta: Tensor, state: Tensor) -> Outputs:
    """The formula, one token at a time."""
    q, k = _unit_heads(q, v.shape[2]), _unit_heads(k, v.shape[2])
    ys = []
    for q_t, k_t, v_t, g_t, beta_t in zip(*(upcast(x).unbind(1) for x in (q, k, v, g, beta)), strict=True):
        state = state * g_t.exp()[..., None, None]
        error = v_t - (state * k_t[..., None, :]).sum(-1)
        state = state + (beta_t[..., None] * error)[..., None] * k_t[..., None, :]
        ys.append((state * q_t[..., None, :]).sum(-1) * k.shape[3] ** -0.5)
    return torch.stack(ys, 1).to(v.dtype), state


def run_on(backend: wkv.Backend, q: Tensor, k: Tensor, v: Tensor, g: Tensor, beta: Tensor, state: Tensor) -> Outputs:
    """`gated_delta_rule` on a given backend."""
    if backend == "naive":
        return naive_gated_delta_rule(q, k, v, g, beta, state)
    if backend in ("fla", "recurrent"):
        y, state = wkv_fla.run_delta_rule(q, k, v, g, beta, state, recurrent=backend == "recurrent")
        return y.to(v.dtype), state

    (heads, value_size), key_size = v.shape[2:], k.shape[3]
    q, k = _unit_heads(q, heads, key_size**-0.5), _unit_heads(k, heads)
    g, beta = upcast(g)[..., None], upcast(beta)[..., None]
    # `wkv7` adds (S a) bᵀ + v kᵀ to the decayed state, and reads the state before its decay.
    inputs = [q, g.expand_as(k), k * beta, k, k * (-beta * g.exp()), v]
    if key_size != value_size:  # Its state is square.
        size = max(key_size, value_size)
        inputs = [F.pad(x, (0, size - x.shape[3])) for x in inputs]
        state = F.pad(state, (0, size - key_size, 0, size - value_size))
    y, state = wkv.run_on(backend, "wkv7", inputs, state, None)
    return y[..., :value_size], state[..., :value_size, :key_size]


def _unit_heads(x: Tensor, heads: int, length: float = 1.0) -> Tensor:
    """Queries or keys of this length, for each of so many value heads."""
    x = upcast(x)
    x = x * (length * torch.rsqrt(torch.linalg.vector_norm(x, dim=-1, keepdim=True).square() + _NORM_EPS))
    return x if x.shape[2] == heads else x.repeat_interleave(heads // x.shape[2], 2)


def kernel_name(device: torch.device) -> str:
    """The backend that is expected to run on this device, for the start-up summary."""
    if device.type == "cuda" and find_spec("fla"):
        return "gated delta rule (fla-core)"
    return f"gated delta rule, as {wkv.kernel_name('wkv7', device)}"


def _choose_backend(k: Tensor, v: Tensor) -> wkv.Backend:
    if v.dtype == torch.float64:
        return "naive"
    if v.is_cpu:
        return "cpu"
    is_decoding = v.shape[1] == 1 and not (torch.is_grad_enabled() or torch.compiler.is_compiling())
    fast: wkv.Backend = "recurrent" if is_decoding else "fla"
    heads = tuple(operator.index(size) for size in (*k.shape[2:], *v.shape[2:]))  # Constants, for `torch.compile`.
    if v.is_cuda and (is_fake(v) or _check_untraced(fast, v.device, wkv_fla.kernel_dtype(v), heads)):
        return fast
    return "naive" if is_decoding else "chunked"


@torch.compiler.assume_constant_result
def _check_untraced(backend: wkv.Backend, device: torch.device, dtype: torch.dtype, heads: tuple[int, ...]) -> bool:
    return is_usable(backend, device, dtype, heads)


@cache
def is_usable(backend: wkv.Backend, device: torch.device, dtype: torch.dtype, heads: tuple[int, ...]) -> bool:
    """Whether one of fla-core's kernels gives the naive results. `heads` is (key heads, K, H, V). If not, it warns."""
    is_decoding = backend == "recurrent"
    tokens = (2, 1) if is_decoding else (1, 80)  # More than one of fla's chunks, and a part of another.

    def compare() -> Comparison:
        generator = torch.Generator().manual_seed(0)

        def random(*size: int) -> Tensor:
            return torch.randn(size, generator=generator, dtype=torch.float32)

        q, k = random(2, *tokens, *heads[:2]).to(dtype)
        v, y_grad = random(2, *tokens, *heads[2:]).to(dtype)
        g, beta = random(2, *tokens, heads[2]).sigmoid()
        g = -g / 8
        g[:, 70:71] = FORGET
        state, state_grad = random(2, tokens[0], *heads[2:], heads[1])

        def results(backend: wkv.Backend, tensors: list[Tensor]) -> list[Tensor]:
            leaves = [x.to(device, copy=True).requires_grad_(not is_decoding) for x in tensors]
            y, last = run_on(backend, *leaves)
            if is_decoding:
                return [y, last]
            return [y, last, *torch.autograd.grad((y, last), leaves, (y_grad.to(y), state_grad.to(last)))]

        inputs = [q, k, v, g, beta, state]
        return results(backend, inputs), results("naive", [x.double() for x in inputs])

    return check_kernel("fla-core's gated delta rule", "fla-core and triton", dtype, compare)

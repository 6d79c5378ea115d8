"""The CPU kernels as torch custom ops, with the signatures of `reference`. Numba loads when one first runs."""

from collections.abc import Callable, Sequence
from importlib import import_module
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ..reference import empty_matrix_state, empty_state4
from . import LANES


def _register(name: str, values: int, extras: int = 0) -> Callable[[list[Tensor]], list[Tensor]]:
    """Make an op of `forward` and `backward` in the module `name`.

    The op takes float32 tensors, the state last. It returns y, the new state, and `extras` tensors for the backward
    pass. Those and y have the shape of input number `values`.
    """

    @torch.library.custom_op(f"lm_modules::cpu_{name}", mutates_args=(), device_types="cpu")
    def forward(inputs: list[Tensor]) -> list[Tensor]:
        return import_module(f".{name}", __package__).forward(*(x.contiguous() for x in inputs))

    @torch.library.custom_op(f"lm_modules::cpu_{name}_backward", mutates_args=(), device_types="cpu")
    def backward(inputs: list[Tensor], others: list[Tensor]) -> list[Tensor]:
        return import_module(f".{name}", __package__).backward(*(x.contiguous() for x in inputs + others))

    def save(ctx: Any, inputs: tuple[list[Tensor]], output: list[Tensor]) -> None:
        ctx.count = len(inputs[0])
        ctx.save_for_backward(*inputs[0], *output[2:])
        ctx.mark_non_differentiable(*output[2:])
        ctx.set_materialize_grads(False)

    def differentiate(ctx: Any, grads: list[Tensor | None]) -> list[Tensor]:
        saved = list(ctx.saved_tensors)
        inputs, kept = saved[: ctx.count], saved[ctx.count :]
        dy = torch.zeros_like(inputs[values]) if grads[0] is None else grads[0]
        dstate = torch.zeros_like(inputs[-1]) if grads[1] is None else grads[1]
        return backward(inputs, [*kept, dy, dstate])

    forward.register_fake(
        lambda inputs: [inputs[i].new_empty(inputs[i].shape) for i in [values, -1] + [values] * extras]
    )
    backward.register_fake(lambda inputs, others: [x.new_empty(x.shape) for x in inputs])
    forward.register_autograd(differentiate, setup_context=save)
    return forward


_wkv4, _wkv6, _wkv7 = _register("wkv4", values=3), _register("wkv6", values=2), _register("wkv7", values=3, extras=1)


def _run(
    op: Callable[[list[Tensor]], list[Tensor]], v: Tensor, *given: tuple[Tensor, Sequence[int]]
) -> tuple[Tensor, Tensor]:
    """Call an op on tensors that must have these shapes, padded with zeros to whole vectors."""
    if v.shape[1] == 0:
        raise ValueError("A recurrence needs at least one token.")
    for tensor, shape in given:
        if tensor.shape != tuple(shape):
            raise ValueError(f"With values of shape {tuple(v.shape)}, a {tuple(tensor.shape)} must be {tuple(shape)}.")
    inputs = [tensor.float() for tensor, _ in given]
    size, has_matrix = v.shape[-1], v.dim() == 4
    if size % LANES == 0:
        y, state = op(inputs)[:2]
        return y.to(v.dtype), state
    padding = (0, -size % LANES)
    state = F.pad(inputs.pop(), padding * 2 if has_matrix else padding)
    y, state = op([*(F.pad(x, padding) for x in inputs), state])[:2]
    return y[..., :size].to(v.dtype), state[..., :size, :size] if has_matrix else state[..., :size]


def wkv4(w: Tensor, u: Tensor, k: Tensor, v: Tensor, state: Tensor | None = None) -> tuple[Tensor, Tensor]:
    B, _, C = v.shape
    state = empty_state4(v) if state is None else state
    return _run(_wkv4, v, (w, [C]), (u, [C]), (k, v.shape), (v, v.shape), (state, [B, 3, C]))


def wkv6(r: Tensor, k: Tensor, v: Tensor, w: Tensor, u: Tensor, state: Tensor | None = None) -> tuple[Tensor, Tensor]:
    B, _, H, N = v.shape
    state = empty_matrix_state(v) if state is None else state
    return _run(_wkv6, v, *[(x, v.shape) for x in (r, k, v, w)], (u, [H, N]), (state, [B, H, N, N]))


def wkv7(
    r: Tensor, w: Tensor, k: Tensor, v: Tensor, a: Tensor, b: Tensor, state: Tensor | None = None
) -> tuple[Tensor, Tensor]:
    B, _, H, N = v.shape
    state = empty_matrix_state(v) if state is None else state
    return _run(_wkv7, v, *[(x, v.shape) for x in (r, w, k, v, a, b)], (state, [B, H, N, N]))

"""Turns a recurrence into a torch custom op, which `torch.compile` calls and does not trace."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from .reference import empty_matrix_state, empty_state4

Outputs = tuple[Tensor, Tensor]
Op = Callable[[list[Tensor]], Outputs]


def opaque(name: str, recurrence: Callable[..., Outputs], vjp: Callable[..., Any] = torch.func.vjp) -> Op:
    """Register `recurrence` as `lm_modules::<name>`. The op keeps only its inputs, and recomputes the rest.

    Args:
        name: The op's name.
        recurrence: Takes tensors, the state last. Returns an output like the one before the state, and a new state.
        vjp: Differentiates `recurrence`, in the manner of `torch.func.vjp`.
    """

    @torch.library.custom_op(f"lm_modules::{name}", mutates_args=())
    def forward(inputs: list[Tensor]) -> tuple[Tensor, Tensor]:
        with torch.autocast(inputs[0].device.type, enabled=False):
            y, state = recurrence(*inputs)
        return y.contiguous(), state.contiguous()

    @torch.library.custom_op(f"lm_modules::{name}_backward", mutates_args=())
    def backward(inputs: list[Tensor], y_grad: Tensor, state_grad: Tensor) -> list[Tensor]:
        with torch.autocast(inputs[0].device.type, enabled=False):
            _, pull_back = vjp(recurrence, *inputs)
            return [grad.contiguous() for grad in pull_back((y_grad, state_grad))]

    def keep_inputs(ctx: Any, inputs: tuple[list[Tensor]], output: Outputs) -> None:
        ctx.save_for_backward(*inputs[0])

    forward.register_fake(lambda inputs: tuple(x.new_empty(x.shape) for x in inputs[-2:]))
    backward.register_fake(lambda inputs, *grads: [x.new_empty(x.shape) for x in inputs])
    forward.register_autograd(lambda ctx, *grads: backward(list(ctx.saved_tensors), *grads), setup_context=keep_inputs)
    return forward


def empty_state(v: Tensor) -> Tensor:
    """The state before the first token, for values [B, T, C] (RWKV-4) or [B, T, H, N]."""
    return empty_matrix_state(v) if v.dim() == 4 else empty_state4(v)

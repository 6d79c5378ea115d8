"""Registers a recurrence as a torch custom op, which `torch.compile` calls without tracing it."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor

Outputs = tuple[Tensor, Tensor]  # y and the next state.
Recurrence = Callable[..., Outputs]
CustomOp = Callable[[list[Tensor], Tensor | None], Outputs]  # Takes the inputs and `cu_seqlens`.
Pullback = Callable[[list[Tensor], Outputs], Sequence[Tensor]]  # From inputs and outputs' gradients to inputs'.
Vjp = Callable[[Recurrence, list[Tensor]], tuple[Outputs, Pullback]]  # Runs the forward pass, and returns its pullback.

# A custom op can pass only tensors to its backward pass. So it passes a handle, a one-byte tensor whose storage is the
# key to the pullback. Activation checkpointing frees the handle, and with it the pullback. If a handle has no entry
# here, as after it was copied, the backward pass runs the forward pass again.
_pullbacks: WeakKeyDictionary[torch.UntypedStorage, Pullback] = WeakKeyDictionary()


def register_recurrence(name: str, recurrence: Recurrence, vjp: Vjp | None = None) -> CustomOp:
    """Register `recurrence` as `lm_modules::<name>`, with its backward pass.

    Args:
        name: The op's name.
        recurrence: Takes tensors, of which the last two are v and the state, and `cu_seqlens` as a list or None.
            Returns y, shaped like v, and the next state.
        vjp: Keeps what the backward pass needs. Without it, the op keeps only its inputs and recomputes the rest.
    """

    def with_documents(cu_seqlens: Tensor | None) -> Recurrence:
        return partial(recurrence, cu_seqlens=None if cu_seqlens is None else cu_seqlens.tolist())

    @torch.library.custom_op(f"lm_modules::{name}", mutates_args=())
    def forward(inputs: list[Tensor], cu_seqlens: Tensor | None, needs_grad: bool) -> tuple[Tensor, Tensor, Tensor]:
        handle = _new_handle(inputs)
        with torch.autocast(inputs[0].device.type, enabled=False):
            if vjp is not None and needs_grad:
                (y, state), pullback = vjp(with_documents(cu_seqlens), inputs)
                _pullbacks[handle.untyped_storage()] = pullback
            else:
                y, state = with_documents(cu_seqlens)(*inputs)
        return y.contiguous(), state.contiguous(), handle

    @torch.library.custom_op(f"lm_modules::{name}_backward", mutates_args=())
    def backward(
        inputs: list[Tensor], cu_seqlens: Tensor | None, handle: Tensor, y_grad: Tensor, state_grad: Tensor
    ) -> list[Tensor]:
        with torch.autocast(inputs[0].device.type, enabled=False):
            pullback = _pullbacks.pop(handle.untyped_storage(), None)
            if pullback is None:
                pullback = (vjp or _functorch_vjp)(with_documents(cu_seqlens), inputs)[1]
            grads = [grad.contiguous() for grad in pullback(inputs, (y_grad, state_grad))]
        # An op's results may not share memory. For a single token, slices of one tensor are contiguous, and do.
        return [grad.clone() if grad.storage_offset() else grad for grad in grads]

    @forward.register_fake
    def forward_shapes(inputs: list[Tensor], *_: Any) -> tuple[Tensor, Tensor, Tensor]:
        v, state = inputs[-2:]
        return v.new_empty(v.shape), state.new_empty(state.shape), _new_handle(inputs)

    @backward.register_fake
    def backward_shapes(inputs: list[Tensor], *_: Any) -> list[Tensor]:
        return [x.new_empty(x.shape) for x in inputs]

    def setup_context(ctx: Any, inputs: tuple[list[Tensor], Tensor | None, bool], output: tuple[Tensor, ...]) -> None:
        tensors, cu_seqlens, _ = inputs
        ctx.save_for_backward(*tensors, cu_seqlens, output[2])

    def differentiate(ctx: Any, y_grad: Tensor, state_grad: Tensor, _: Any) -> tuple[list[Tensor], None, None]:
        *inputs, cu_seqlens, handle = ctx.saved_tensors
        return backward(inputs, cu_seqlens, handle, y_grad, state_grad), None, None

    forward.register_autograd(differentiate, setup_context=setup_context)

    def op(inputs: list[Tensor], cu_seqlens: Tensor | None) -> Outputs:
        needs_grad = torch.is_grad_enabled() and any(x.requires_grad for x in inputs)
        y, state, _ = forward(inputs, cu_seqlens, needs_grad)
        return y, state

    return op


@contextmanager
def autograd_inside_op() -> Iterator[None]:
    """Inside a custom op, autograd records only `autograd.Function`s. With this it records torch's operators too."""
    keys = torch._C.DispatchKey
    with (
        torch._C._SetExcludeDispatchKeyGuard(keys.AutogradFunctionality, False),  # type: ignore[attr-defined]
        torch._C._SetExcludeDispatchKeyGuard(keys.ADInplaceOrView, False),  # type: ignore[attr-defined]
    ):
        yield


def _new_handle(inputs: list[Tensor]) -> Tensor:
    return inputs[0].new_empty(1, dtype=torch.uint8)


def _functorch_vjp(recurrence: Recurrence, inputs: list[Tensor]) -> tuple[Outputs, Pullback]:
    """Differentiate plain PyTorch code. Ordinary autograd records nothing inside a custom op."""
    outputs, pullback, *_ = torch.func.vjp(recurrence, *inputs)
    return outputs, lambda inputs, grads: pullback(grads)

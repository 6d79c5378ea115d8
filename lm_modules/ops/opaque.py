"""Turns a recurrence into a torch custom op, which `torch.compile` calls and does not trace."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor

Outputs = tuple[Tensor, Tensor]
Op = Callable[[list[Tensor], Tensor | None], Outputs]
PullBack = Callable[[list[Tensor], Outputs], Sequence[Tensor]]  # From the inputs and the outputs' gradients.
Record = Callable[[Callable[..., Outputs], list[Tensor]], tuple[Outputs, PullBack]]

# An op can hand only tensors to its backward pass. So it hands over a ticket, with which the record lives and dies:
# activation checkpointing drops both. Where a ticket has lost its record, as a copy has, the forward pass runs again.
_records: WeakKeyDictionary[torch.UntypedStorage, PullBack] = WeakKeyDictionary()


def opaque(name: str, recurrence: Callable[..., Outputs], record: Record | None = None) -> Op:
    """Register `recurrence` as `lm_modules::<name>`.

    Args:
        name: The op's name.
        recurrence: Takes tensors, the state last, and the documents' `lengths` as a list or None. Returns an output
            like the tensor before the state, and a new state.
        record: Runs the recurrence and keeps what its backward pass needs. Without it, the op keeps only its inputs,
            and recomputes the rest.
    """

    def over(lengths: Tensor | None) -> Callable[..., Outputs]:
        return partial(recurrence, lengths=None if lengths is None else lengths.tolist())

    @torch.library.custom_op(f"lm_modules::{name}", mutates_args=())
    def forward(inputs: list[Tensor], lengths: Tensor | None, trains: bool) -> tuple[Tensor, Tensor, Tensor]:
        ticket = _ticket(inputs)
        with torch.autocast(inputs[0].device.type, enabled=False):
            if record and trains:
                (y, state), _records[ticket.untyped_storage()] = record(over(lengths), inputs)
            else:
                y, state = over(lengths)(*inputs)
        return y.contiguous(), state.contiguous(), ticket

    @torch.library.custom_op(f"lm_modules::{name}_backward", mutates_args=())
    def backward(
        inputs: list[Tensor], lengths: Tensor | None, ticket: Tensor, y_grad: Tensor, state_grad: Tensor
    ) -> list[Tensor]:
        with torch.autocast(inputs[0].device.type, enabled=False):
            pull_back = _records.pop(ticket.untyped_storage(), None) or (record or _vjp)(over(lengths), inputs)[1]
            grads = [grad.contiguous() for grad in pull_back(inputs, (y_grad, state_grad))]
        # An op's results may not share memory, as slices of one tensor do that are contiguous for a single token.
        return [grad.clone() if grad.storage_offset() else grad for grad in grads]

    def keep(ctx: Any, inputs: tuple[list[Tensor], Tensor | None, bool], output: tuple[Tensor, ...]) -> None:
        ctx.save_for_backward(*inputs[0], inputs[1], output[2])

    def differentiate(ctx: Any, y_grad: Tensor, state_grad: Tensor, _: Any) -> tuple[list[Tensor], None, None]:
        *inputs, lengths, ticket = ctx.saved_tensors
        return backward(inputs, lengths, ticket, y_grad, state_grad), None, None

    def op(inputs: list[Tensor], lengths: Tensor | None) -> Outputs:
        return forward(inputs, lengths, torch.is_grad_enabled() and any(x.requires_grad for x in inputs))[:2]

    forward.register_fake(lambda inputs, *_: (*(x.new_empty(x.shape) for x in inputs[-2:]), _ticket(inputs)))
    backward.register_fake(lambda inputs, *_: [x.new_empty(x.shape) for x in inputs])
    forward.register_autograd(differentiate, setup_context=keep)
    return op


def _ticket(inputs: list[Tensor]) -> Tensor:
    return inputs[0].new_empty(1, dtype=torch.uint8)


def _vjp(function: Callable[..., Outputs], inputs: list[Tensor]) -> tuple[Outputs, PullBack]:
    outputs, pull_back, *_ = torch.func.vjp(function, *inputs)
    return outputs, lambda inputs, grads: pull_back(grads)

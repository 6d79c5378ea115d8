"""The CPU backend of `ops.wkv`: checks and pads the inputs, and calls the Numba kernels.

Below `run`, `tensors` are an op's inputs in float32, followed by the state. The kernels know no documents, so they are
launched once for each.
"""

from collections.abc import Callable, Sequence
from functools import cache
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.autograd.function import once_differentiable

from . import LANES, supports

Pass = Callable[..., list[Tensor]]  # The forward or the backward pass of a recurrence.

_PARAMETERS = {"wkv4": (0, 1), "wkv6": (3,), "wkv7": ()}  # The indices of the inputs that all tokens share.


def run(op: str, inputs: list[Tensor], state: Tensor, cu_seqlens: Tensor | None) -> tuple[Tensor, Tensor]:
    """Run `wkv4`, `wkv6` or `wkv7`. `ops.wkv.run_on` describes the arguments."""
    _check_shapes(op, inputs, state, cu_seqlens)
    inputs = [x.float() for x in inputs]
    state = state.float()
    size = state.shape[-1]
    padding = -size % LANES
    if not padding:
        return _call(op, [*inputs, state], cu_seqlens)

    inputs = [F.pad(x, (0, padding)) for x in inputs]
    if op == "wkv4":
        y, state = _call(op, [*inputs, F.pad(state, (0, padding))], cu_seqlens)
        return y[..., :size], state[..., :size]
    y, state = _call(op, [*inputs, F.pad(state, (0, padding, 0, padding))], cu_seqlens)
    return y[..., :size], state[..., :size, :size]


def _check_shapes(op: str, inputs: list[Tensor], state: Tensor, cu_seqlens: Tensor | None) -> None:
    """The kernels check no bounds."""
    shape = tuple(inputs[-1].shape)
    if shape[1] == 0:
        raise ValueError("A recurrence needs at least one token.")
    rows = shape[0] if cu_seqlens is None else cu_seqlens.shape[0] - 1
    wanted = [shape] * len(inputs)
    for index in _PARAMETERS[op]:
        wanted[index] = shape[2:]
    if op == "wkv4":
        wanted.append((rows, 3, shape[2]))
    else:
        wanted.append((rows, shape[2], shape[3], shape[3]))
    for x, wanted_shape in zip([*inputs, state], wanted, strict=True):
        if x.shape != wanted_shape:
            raise ValueError(f"With values of shape {shape}, a {tuple(x.shape)} must be {wanted_shape}.")


def _call(op: str, tensors: list[Tensor], cu_seqlens: Tensor | None) -> tuple[Tensor, Tensor]:
    """`torch.compile` needs the custom op. Elsewhere, calling it takes longer than a small recurrence runs."""
    if not supports(*tensors):
        outputs = _forward_op(op, tensors, cu_seqlens)
    elif torch.is_grad_enabled():
        outputs = _Recurrence.apply(op, cu_seqlens, *tensors)
    else:
        outputs = _forward(op, tensors, cu_seqlens)
    return outputs[0], outputs[1]


@cache
def _passes(op: str) -> tuple[Pass, Pass]:
    if op == "wkv4":
        from . import wkv4

        return wkv4.forward, wkv4.backward
    from . import wkv_matrix

    if op == "wkv6":
        return wkv_matrix.forward6, wkv_matrix.backward6
    return wkv_matrix.forward7, wkv_matrix.backward7


def _outputs_like(op: str, tensors: list[Tensor]) -> list[Tensor]:
    """Tensors shaped like the forward pass's results: y, the next state, and what it saves for the backward pass."""
    v, state = tensors[-2:]
    return [v, state, v] if op == "wkv7" else [v, state]


def _forward(op: str, tensors: list[Tensor], cu_seqlens: Tensor | None) -> list[Tensor]:
    return _launch(_passes(op)[0], tensors, _outputs_like(op, tensors), cu_seqlens)


def _backward(op: str, tensors: list[Tensor], others: list[Tensor], cu_seqlens: Tensor | None) -> list[Tensor]:
    """The gradients of `tensors`. `others` are what the forward pass saved, then the gradients of y and the state."""
    return _launch(_passes(op)[1], tensors + others, tensors, cu_seqlens)


def _launch(run_pass: Pass, arguments: list[Tensor], like: list[Tensor], cu_seqlens: Tensor | None) -> list[Tensor]:
    """Run a pass on each document, and join the results into tensors shaped like those of `like`."""
    arguments = [x.contiguous() for x in arguments]
    if cu_seqlens is None or len(cu_seqlens) == 2:
        return run_pass(*arguments)
    lengths = cu_seqlens.diff().tolist()
    if min(lengths) < 1:
        raise ValueError("A document needs at least one token.")

    pieces: list[Sequence[Tensor]] = []
    for x in arguments:
        if x.dim() <= 2:  # A parameter.
            pieces.append([x] * len(lengths))
        elif len(x) == 1:  # The one row of tokens.
            pieces.append(x.split(lengths, dim=1))
        else:  # A state for each document.
            pieces.append(x.split(1))
    by_document = [run_pass(*document) for document in zip(*pieces, strict=True)]

    joined = []
    for index, x in enumerate(like):
        parts = [results[index] for results in by_document]
        if x.dim() <= 2:
            joined.append(torch.stack(parts).sum(0))
        elif len(x) == 1:
            joined.append(torch.cat(parts, dim=1))
        else:
            joined.append(torch.cat(parts))
    return joined


def _setup_context(ctx: Any, inputs: tuple[str, list[Tensor], Tensor | None], output: Sequence[Tensor]) -> None:
    op, tensors, cu_seqlens = inputs
    ctx.op = op
    ctx.count = len(tensors)
    ctx.save_for_backward(*tensors, *output[2:], cu_seqlens)
    ctx.mark_non_differentiable(*output[2:])
    ctx.set_materialize_grads(False)  # Or autograd would fill zeros for the saved outputs too.


def _backward_arguments(ctx: Any, grads: Sequence[Tensor | None]) -> tuple[Any, ...]:
    """The arguments of `_backward`. An output that was not used gets a gradient of zeros."""
    *saved, cu_seqlens = ctx.saved_tensors
    tensors, others = saved[: ctx.count], saved[ctx.count :]
    for grad, like in zip(grads[:2], tensors[-2:], strict=True):
        others.append(torch.zeros_like(like) if grad is None else grad)
    return ctx.op, tensors, others, cu_seqlens


class _Recurrence(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, op: str, cu_seqlens: Tensor | None, *tensors: Tensor) -> tuple[Tensor, ...]:
        output = _forward(op, list(tensors), cu_seqlens)
        _setup_context(ctx, (op, list(tensors), cu_seqlens), output)
        return tuple(output)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, *grads: Tensor | None) -> tuple[Tensor | None, ...]:
        return None, None, *_backward(*_backward_arguments(ctx, grads))


_forward_op = torch.library.custom_op("lm_modules::cpu_wkv", _forward, mutates_args=())
_backward_op = torch.library.custom_op("lm_modules::cpu_wkv_backward", _backward, mutates_args=())
_forward_op.register_fake(lambda op, tensors, *_: [x.new_empty(x.shape) for x in _outputs_like(op, tensors)])
_backward_op.register_fake(lambda op, tensors, *_: [x.new_empty(x.shape) for x in tensors])
_forward_op.register_autograd(
    lambda ctx, grads: (None, _backward_op(*_backward_arguments(ctx, grads)), None), setup_context=_setup_context
)

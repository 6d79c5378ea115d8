"""The CPU kernels with the signatures of `reference`, as ops for `torch.compile`. Numba loads when one first runs."""

from collections.abc import Callable, Sequence
from functools import cache
from importlib import import_module
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.autograd.function import once_differentiable

from ..documents import one_by_one
from ..reference import empty_state
from . import LANES, takes

Op = Callable[[list[Tensor], Tensor | None], Sequence[Tensor]]


def _register(name: str, values: int, extras: int = 0) -> Op:
    """Make an op of `forward` and `backward` in the module `name`.

    The op takes float32 tensors, the state last, and the documents' lengths. It returns y, the new state, and `extras`
    tensors for the backward pass. Those and y have the shape of input number `values`.
    """

    kernels = cache(lambda: import_module(f".{name}", __package__))

    def outputs_like(inputs: list[Tensor]) -> list[Tensor]:
        return [inputs[i] for i in [values, -1] + [values] * extras]

    def launch(direction: str, given: list[Tensor], like: list[Tensor], lengths: Tensor | None) -> list[Tensor]:
        kernel = getattr(kernels(), direction)
        given = [x.contiguous() for x in given]
        if lengths is None:
            return kernel(*given)
        if lengths.min() < 1:
            raise ValueError("A document needs at least one token.")
        return one_by_one(kernel, given, like, lengths.tolist())

    def forward(inputs: list[Tensor], lengths: Tensor | None) -> list[Tensor]:
        return launch("forward", inputs, outputs_like(inputs), lengths)

    def backward(inputs: list[Tensor], others: list[Tensor], lengths: Tensor | None) -> list[Tensor]:
        return launch("backward", inputs + others, inputs, lengths)

    forward_op = torch.library.custom_op(f"lm_modules::cpu_{name}", forward, mutates_args=())
    backward_op = torch.library.custom_op(f"lm_modules::cpu_{name}_backward", backward, mutates_args=())

    def save(ctx: Any, inputs: tuple[list[Tensor], Tensor | None], output: Sequence[Tensor]) -> None:
        ctx.count = len(inputs[0])
        ctx.save_for_backward(*inputs[0], *output[2:], inputs[1])
        ctx.mark_non_differentiable(*output[2:])
        ctx.set_materialize_grads(False)

    def differentiate(ctx: Any, grads: Sequence[Tensor | None], run: Any = backward_op) -> tuple[list[Tensor], None]:
        *saved, lengths = ctx.saved_tensors
        inputs, kept = saved[: ctx.count], saved[ctx.count :]
        dy = torch.zeros_like(inputs[values]) if grads[0] is None else grads[0]
        dstate = torch.zeros_like(inputs[-1]) if grads[1] is None else grads[1]
        return run(inputs, [*kept, dy, dstate], lengths), None

    class Recurrence(torch.autograd.Function):
        @staticmethod
        def forward(ctx: Any, lengths: Tensor | None, *inputs: Tensor) -> tuple[Tensor, ...]:
            output = forward(list(inputs), lengths)
            save(ctx, (list(inputs), lengths), output)
            return tuple(output)

        @staticmethod
        @once_differentiable
        def backward(ctx: Any, *grads: Tensor | None) -> tuple[Tensor | None, ...]:
            return None, *differentiate(ctx, grads, backward)[0]

    def call(inputs: list[Tensor], lengths: Tensor | None) -> Sequence[Tensor]:
        if not takes(*inputs):
            return forward_op(inputs, lengths)
        # An op takes longer to call than a small recurrence takes to run.
        return Recurrence.apply(lengths, *inputs) if torch.is_grad_enabled() else forward(inputs, lengths)

    forward_op.register_fake(lambda inputs, lengths: [x.new_empty(x.shape) for x in outputs_like(inputs)])
    backward_op.register_fake(lambda inputs, *others: [x.new_empty(x.shape) for x in inputs])
    forward_op.register_autograd(differentiate, setup_context=save)
    return call


_wkv4, _wkv6, _wkv7 = _register("wkv4", values=3), _register("wkv6", values=2), _register("wkv7", values=3, extras=1)


def _run(op: Op, v: Tensor, lengths: Tensor | None, *given: tuple[Tensor, Sequence[int]]) -> tuple[Tensor, Tensor]:
    """Call an op on tensors that must have these shapes, padded with zeros to whole vectors."""
    if v.shape[1] == 0:
        raise ValueError("A recurrence needs at least one token.")
    if lengths is not None and len(v) != 1:
        raise ValueError(f"Documents must lie in one row, not in {len(v)}.")
    for tensor, shape in given:
        if tensor.shape != tuple(shape):
            raise ValueError(f"With values of shape {tuple(v.shape)}, a {tuple(tensor.shape)} must be {tuple(shape)}.")
    inputs = [tensor.float() for tensor, _ in given]
    size, has_matrix = v.shape[-1], v.dim() == 4
    if size % LANES == 0:
        y, state = op(inputs, lengths)[:2]
        return y.to(v.dtype), state
    padding = (0, -size % LANES)
    state = F.pad(inputs.pop(), padding * 2 if has_matrix else padding)
    y, state = op([*(F.pad(x, padding) for x in inputs), state], lengths)[:2]
    return y[..., :size].to(v.dtype), state[..., :size, :size] if has_matrix else state[..., :size]


def wkv4(
    w: Tensor, u: Tensor, k: Tensor, v: Tensor, state: Tensor | None = None, lengths: Tensor | None = None
) -> tuple[Tensor, Tensor]:
    B, C = (v if lengths is None else lengths).shape[0], v.shape[2]
    state = empty_state(v, lengths) if state is None else state
    return _run(_wkv4, v, lengths, (w, [C]), (u, [C]), (k, v.shape), (v, v.shape), (state, [B, 3, C]))


def wkv6(
    r: Tensor, k: Tensor, v: Tensor, w: Tensor, u: Tensor, state: Tensor | None = None, lengths: Tensor | None = None
) -> tuple[Tensor, Tensor]:
    B, (H, N) = (v if lengths is None else lengths).shape[0], v.shape[2:]
    state = empty_state(v, lengths) if state is None else state
    return _run(_wkv6, v, lengths, *[(x, v.shape) for x in (r, k, v, w)], (u, [H, N]), (state, [B, H, N, N]))


def wkv7(
    r: Tensor,
    w: Tensor,
    k: Tensor,
    v: Tensor,
    a: Tensor,
    b: Tensor,
    state: Tensor | None = None,
    lengths: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    B, (H, N) = (v if lengths is None else lengths).shape[0], v.shape[2:]
    state = empty_state(v, lengths) if state is None else state
    return _run(_wkv7, v, lengths, *[(x, v.shape) for x in (r, w, k, v, a, b)], (state, [B, H, N, N]))

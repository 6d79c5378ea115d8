"""Makes a differentiable function of a pair of kernels that treat each token alone."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from . import applied
from .launch import Kernel, per_thread


def rowwise(
    forward: Kernel, backward: Kernel, outputs: int = 1, parameters: int = 0, dtype: torch.dtype | None = None
) -> Callable[..., Any]:
    """The function takes activations of one size, then `parameters` tensors as wide as one token's.

    A task is a token. `forward` gets (inputs, outputs, C, N), and `backward` gets (inputs, the outputs' gradients,
    the inputs' gradients, C, N). C is a token's width and N the last size of the first input, whose shape the outputs
    have, and its type unless there is a `dtype`. A parameter's gradient has a row of zeros for each `part` to add to.
    """

    class Rowwise(torch.autograd.Function):
        @staticmethod
        def forward(ctx: Any, *tensors: Tensor) -> Any:
            inputs = [x.contiguous() for x in tensors]
            count, size = inputs[0].numel(), inputs[0].shape[-1]
            width = inputs[-1].numel() if parameters else size
            sizes = [count] * (len(inputs) - parameters) + [width] * parameters
            if [x.numel() for x in inputs] != sizes or count % width or width % size:
                raise ValueError(f"These shapes do not belong together: {[tuple(x.shape) for x in inputs]}.")
            results = [torch.empty_like(inputs[0], dtype=dtype) for _ in range(outputs)]
            forward(count // width, count * len(inputs), inputs, results, width, size)
            ctx.save_for_backward(*inputs)
            ctx.sizes = count, width, size
            return results[0] if outputs == 1 else tuple(results)

        @staticmethod
        @once_differentiable
        def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor, ...]:
            inputs, (count, width, size) = list(ctx.saved_tensors), ctx.sizes
            split = len(inputs) - parameters
            results = [torch.empty_like(x) for x in inputs[:split]]
            sums = [per_thread(x, *x.shape).zero_() for x in inputs[split:]]
            given = [grad.contiguous() for grad in grads]
            backward(count // width, count * len(inputs), inputs, given, results + sums, width, size)
            return *results, *(rows.sum(0) for rows in sums)

    return applied(Rowwise)

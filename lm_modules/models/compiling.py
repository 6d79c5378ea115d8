"""Run a network's blocks through `torch.compile`, in few graphs, and eagerly if that fails.

The blocks share their graphs: one for training and one without gradients, for each kind of block. All use of the
compiler's private settings is here.
"""

from collections.abc import Callable
from contextlib import nullcontext
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves

from ..batch import current_context, in_backward_pass
from ..ops.numerics import warn_of_fallback
from .network import Network

# In torch 2.11 that pass returns gradients of the wrong shape on a GPU.
_OPTIONS: dict[str, Any] = {"triton.mix_order_reduction": False}


def compile_blocks(network: Network, ctx_len: int) -> None:
    """Compile each block's `forward` on its first call. Hooks, such as FSDP's, stay outside it."""
    prefer_oldest_graph()
    network.is_compiled = True
    failures: list[Exception] = []
    for block in network.blocks:
        if not isinstance(block.forward, _CompiledForward):
            block.forward = _CompiledForward(block.forward, ctx_len, failures)


def prefer_oldest_graph() -> None:
    """Activation checkpointing must recompute a block with the graph that it first ran, and not with a newer one."""
    torch._C._dynamo.eval_frame._set_lru_cache(False)  # type: ignore[attr-defined]  # As torch advises for that.


class _CompiledForward:
    """Takes the place of a block's `forward`. All the blocks of a network share `failures`."""

    def __init__(self, forward: Callable[..., Any], ctx_len: int, failures: list[Exception]) -> None:
        self._eager, self._ctx_len, self._failures = forward, ctx_len, failures
        self._compiled: Callable[..., Any] | None = None

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        from torch._functorch import config

        if args and isinstance(args[0], Tensor):
            args = (with_gradient(args[0]), *args[1:])
            if not self._has_fixed_shape(args[0]):
                _mark_dynamic(args, kwargs)
        # After a failure, the graphs that exist stay in use: a block may have to recompute what one has run.
        stance = torch.compiler.set_stance("eager_on_recompile") if self._failures else nullcontext()
        try:
            # Compiled at its first use, the backward pass would fail where nothing can catch it.
            with stance, config.patch(force_non_lazy_backward_lowering=True):
                self._compiled = self._compiled or torch.compile(self._eager, options=_OPTIONS)
                return self._compiled(*args, **kwargs)
        except Exception as error:
            # Activation checkpointing ends a recomputation with an exception.
            if isinstance(error, torch.OutOfMemoryError) or in_backward_pass():
                raise
            failure = error.with_traceback(None)
        result = self._eager(*args, **kwargs)  # If this fails too, the compiler was not at fault.
        if not self._failures:
            self._failures.append(failure)
            cause = getattr(failure, "inner_exception", failure)
            warn_of_fallback("torch.compile", "torch, triton and a C compiler", cause, line=0)
        return result

    def _has_fixed_shape(self, x: Tensor) -> bool:
        """Training on plain text has one shape, for which the compiler makes faster code. All other batches vary."""
        context = current_context()
        if not torch.is_grad_enabled() or context.positions is not None or x.shape[1] != self._ctx_len:
            return False
        return context.scored is None or len(context.scored) == x.shape[0] * x.shape[1]

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy of the block, or a pickled one, is eager."""
        return partial, (self._eager,)


def with_gradient(x: Tensor) -> Tensor:
    """`x`, made to need a gradient in training. A graph serves either inputs that do, or those that do not."""
    if x.requires_grad or not (torch.is_grad_enabled() and x.is_floating_point()):
        return x
    return x.detach().requires_grad_()


def _mark_dynamic(*arguments: Any) -> None:
    """Have the first graph take any sizes. By itself, the compiler makes one for the first sizes, and then another."""
    for tensor in tree_leaves(arguments):
        if isinstance(tensor, Tensor):
            torch._dynamo.maybe_mark_dynamic(tensor, list(range(tensor.ndim)))

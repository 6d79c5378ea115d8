"""Run a network's blocks through `torch.compile`, in few graphs, and eagerly if that fails or gives other results.

The blocks share their graphs: one for training and one without gradients, for each kind of block. All use of the
compiler's private settings is here.
"""

import warnings
from collections.abc import Callable
from contextlib import nullcontext
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.graph import saved_tensors_hooks
from torch.utils._pytree import tree_leaves

from ..batch import current_context, in_backward_pass
from ..ops.numerics import warn_of_fallback
from .network import Network

# In torch 2.11 that pass returns gradients of the wrong shape on a GPU.
_OPTIONS: dict[str, Any] = {"triton.mix_order_reduction": False}
_MOST_GRAPHS = 32  # Beyond dynamo's own limit of 8 in a process, blocks would run eagerly.
_TOLERANCE = 0.1  # Far above the roundings that fusing saves in 16 bits, and far below what a wrong index does.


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
                _mark_dynamic(args[0], args[1:], kwargs)
        # After a failure, the graphs that exist stay in use: a block may have to recompute what one has run.
        stance = torch.compiler.set_stance("eager_on_recompile") if self._failures else nullcontext()
        # For DDP, dynamo would cut the graphs into pieces. Each block's gradients are ready early enough as it is.
        limit = torch._dynamo.config.patch(recompile_limit=_MOST_GRAPHS, optimize_ddp=False)
        try:
            # Compiled at its first use, the backward pass would fail where nothing can catch it.
            with stance, config.patch(force_non_lazy_backward_lowering=True), limit:
                self._compiled = self._compiled or torch.compile(self._eager, backend=_checked_inductor)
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


def _checked_inductor(graph: Callable[..., Any], example_inputs: list[Any]) -> Callable[..., Any]:
    """A backend: inductor's code for the graph, unless on the first call it differs from the graph run eagerly."""
    from torch import _inductor

    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "TensorFloat32 tensor cores")  # The run has chosen its precision.
        compiled: Any = _inductor.compile(graph, example_inputs, _OPTIONS)  # type: ignore[arg-type]
    chosen = None

    def run(*inputs: Any) -> Any:
        nonlocal chosen
        if chosen is None:
            chosen, error = compiled, _distance(compiled, graph, inputs)
            if not error <= _TOLERANCE:
                chosen, cause = (
                    graph,
                    ArithmeticError(f"its results differ from eager ones by {error:.2g} of their size"),
                )
                warn_of_fallback("torch.compile", "torch", cause)
        return chosen(*inputs)

    return run


def _distance(compiled: Callable[..., Any], eager: Callable[..., Any], inputs: tuple[Any, ...]) -> float:
    """The largest relative error of an output or a gradient. 0 where there is nothing to hold them to."""
    tensors = [x for x in inputs if isinstance(x, Tensor)]
    if any(type(x) not in (Tensor, nn.Parameter) for x in tensors):  # A rank of tensor parallelism has only a part.
        return 0.0

    def results(function: Callable[..., Any]) -> tuple[list[Tensor], list[Tensor]]:
        copies = [x.detach().requires_grad_(x.requires_grad) if isinstance(x, Tensor) else x for x in inputs]
        outputs = [y for y in function(*copies) if isinstance(y, Tensor) and y.is_floating_point()]
        ends = [y for y in outputs if y.requires_grad]
        leaves = [x for x in copies if isinstance(x, Tensor) and x.requires_grad]
        if not (ends and torch.is_grad_enabled()):
            return [y.detach().float() for y in outputs], []
        # These draw no random numbers, and are small enough for float16.
        grads = [torch.arange(y.numel(), device=y.device).remainder(1009).sin().view(y.shape).to(y) / 100 for y in ends]
        gradients = torch.autograd.grad(ends, leaves, grads, materialize_grads=True)
        return [y.detach().float() for y in outputs], [x.float() for x in gradients]

    def distance(found: list[Tensor], wanted: list[Tensor]) -> float:
        if not wanted:
            return 0.0
        errors = torch.stack([(x - y).norm().cpu() for x, y in zip(found, wanted, strict=True)])
        sizes = torch.stack([y.norm().cpu() for y in wanted])
        # A tensor that is tiny beside the others may be nothing but rounding.
        return float((errors / (sizes + sizes.max() / 100 + 1e-30)).max()) if sizes.isfinite().all() else 0.0

    devices = {x.device.index for x in tensors if x.is_cuda}
    # Activation checkpointing must not take these passes for the block's own.
    with torch.random.fork_rng(devices), saved_tensors_hooks(Tensor.detach, lambda x: x):
        before = _random_state(devices)
        outputs, gradients = results(eager)
        if not all(map(torch.equal, before, _random_state(devices))):  # Compiled dropout draws other numbers.
            return 0.0
        found_outputs, found_gradients = results(compiled)
    return distance(found_outputs, outputs) + distance(found_gradients, gradients)


def _random_state(devices: set[int]) -> list[Tensor]:
    return [torch.get_rng_state(), *map(torch.cuda.get_rng_state, devices)]


def with_gradient(x: Tensor) -> Tensor:
    """`x`, made to need a gradient in training. A graph serves either inputs that do, or those that do not."""
    if x.requires_grad or not (torch.is_grad_enabled() and x.is_floating_point()):
        return x
    return x.detach().requires_grad_()


def _mark_dynamic(x: Tensor, *others: Any) -> None:
    """Have the first graph take any lengths. By itself, the compiler makes one for the first, and then another.

    The number of rows stays fixed. It seldom varies, and the code is faster for knowing it.
    """
    torch._dynamo.maybe_mark_dynamic(x, 1)
    for tensor in tree_leaves(others):
        if isinstance(tensor, Tensor):
            torch._dynamo.maybe_mark_dynamic(tensor, list(range(tensor.ndim)))

"""Plain versions of the kernels that only a card can run, so that the stand-in device takes a card's paths.

Import `standin`, from ../shared/standin, first. These compute on the host's side of it, and so add no waits.
"""

import contextlib
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any
from unittest import mock

import standin
import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map

from lm_modules.ops import delta_rule, loss, loss_triton, nf4, wkv, wkv_fla
from lm_modules.ops.fla_internals import DeltaRuleKernels, FlaKernels

_library = torch.library.Library("aten", "IMPL")
_thread = ThreadPoolExecutor(1)


def install() -> None:
    """Stand in for FlashAttention, fla-core's kernels, the loss's kernel, bitsandbytes' and CUDA graphs."""
    _library.impl("_flash_attention_forward", _on_host(_flash_forward), "CUDA")
    _library.impl("_flash_attention_backward", _on_host(_flash_backward), "CUDA")
    loss_triton.loss_and_gradient.register_kernel("cuda", _on_host(loss.naive_loss_and_gradient))
    kernels = FlaKernels(_rwkv4, _rwkv6, _rwkv7, _rwkv6, _rwkv7)
    wkv_fla.fla_kernels = lambda: kernels
    wkv_fla.delta_rule_kernels = lambda: DeltaRuleKernels(_delta_rule, _delta_rule)
    with mock.patch.object(torch.cuda, "is_available", lambda: False):  # Its CUDA code cannot be imported here.
        nf4.import_bitsandbytes()
    nf4.dequantize.register_kernel("cuda", _on_host(_dequantize))
    torch.cuda.CUDAGraph, torch.cuda.graph = Graph, _capture


def _on_host(function: Callable[..., Any]) -> Callable[..., Any]:
    def kernel(*args: Any, **kwargs: Any) -> Any:
        standin.launches[function.__name__] += 1
        with torch.autocast("cpu", enabled=False):
            return tree_map(standin.device, function(*tree_map(standin.host, args), **kwargs))

    return torch.compiler.disable(kernel)


def _probabilities(q: Tensor, k: Tensor, cu_seqlens: Tensor, longest: int, left: int | None) -> Tensor:
    """[key heads, group, tokens, tokens], for q [tokens, heads, size]. It insists on what the real kernel does."""
    assert q.dtype == k.dtype and q.dtype.itemsize == 2 and q.stride(-1) == k.stride(-1) == 1
    assert cu_seqlens.dtype == torch.int32 and cu_seqlens[-1] == len(q) and cu_seqlens.diff().max() <= longest
    index = torch.arange(len(q))
    document, distance = torch.bucketize(index, cu_seqlens, right=True), index[:, None] - index
    seen = (document[:, None] == document) & (distance >= 0) & (distance <= (len(q) if left in (None, -1) else left))
    scores = torch.einsum("thgn,shn->hgts", q.float().unflatten(1, (k.shape[1], -1)), k.float()) / q.shape[2] ** 0.5
    return scores.masked_fill(~seen, -torch.inf).softmax(-1)


def _flash_forward(
    q: Tensor, k: Tensor, v: Tensor, cu_q: Tensor, _: Tensor, longest: int, *__: Any, **more: Any
) -> Any:
    assert more["window_size_right"] == 0
    p = _probabilities(q, k, cu_q, longest, more["window_size_left"])
    y = torch.einsum("hgts,shn->thgn", p, v.float()).flatten(1, 2).to(q.dtype).contiguous()
    return y, torch.zeros(q.shape[1], len(q)), torch.zeros(2), torch.zeros(()), torch.zeros(1)


def _flash_backward(dy: Tensor, q: Tensor, k: Tensor, v: Tensor, *rest: Any, **more: Any) -> Any:
    p = _probabilities(q, k, rest[2], rest[4], more["window_size_left"])
    dy, queries = (x.float().unflatten(1, (k.shape[1], -1)) for x in (dy, q))
    dp = torch.einsum("thgn,shn->hgts", dy, v.float())
    dscores = p * (dp - (p * dp).sum(-1, keepdim=True)) / q.shape[2] ** 0.5
    dq = torch.einsum("hgts,shn->thgn", dscores, k.float()).flatten(1, 2)
    dk, dv = torch.einsum("hgts,thgn->shn", dscores, queries), torch.einsum("hgts,thgn->shn", p, dy)
    return tuple(x.to(q.dtype).contiguous() for x in (dq, dk, dv))


class _Kernel(torch.autograd.Function):
    """One node of autograd's graph, like fla's kernels. In a custom op, only a new thread records any other."""

    @staticmethod
    def forward(ctx: Any, function: Callable[..., Any], *inputs: Tensor) -> Any:
        ctx.function = function
        ctx.save_for_backward(*inputs)
        if Graph.capturing:  # A graph records only what runs on the device.
            return function("naive", *inputs)
        return tuple(standin.device(x.clone()) for x in function("cpu", *(standin.host(x.detach()) for x in inputs)))

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> Any:
        leaves = [standin.host(x.detach()).requires_grad_() for x in ctx.saved_tensors]

        def differentiate() -> Any:
            return torch.autograd.grad(ctx.function("cpu", *leaves), leaves, [standin.host(x) for x in grads])

        return None, *map(standin.device, _thread.submit(differentiate).result())


def _rwkv4(*inputs: Tensor) -> Any:
    def function(backend: Any, log_w: Tensor, u: Tensor, k: Tensor, v: Tensor, state: Tensor) -> Any:
        y, state = wkv.run_on(backend, "wkv4", [log_w.exp(), u, k, v], state.squeeze(2), None)
        return y, state.unsqueeze(2)

    return _Kernel.apply(function, *inputs)


def _rwkv6(*inputs: Tensor, initial_state: Tensor, cu_seqlens_cpu: Tensor | None = None, **_: Any) -> Any:
    def function(backend: Any, r: Tensor, k: Tensor, v: Tensor, w: Tensor, u: Tensor, state: Tensor) -> Any:
        return wkv.run_on(backend, "wkv6", [r, k, w, u, v], state, cu_seqlens_cpu)

    return _Kernel.apply(function, *inputs, initial_state)


def _rwkv7(*inputs: Tensor, initial_state: Tensor, cu_seqlens_cpu: Tensor | None = None, **_: Any) -> Any:
    def function(backend: Any, r: Tensor, w: Tensor, k: Tensor, v: Tensor, a: Tensor, b: Tensor, state: Tensor) -> Any:
        y, state = wkv.run_on(backend, "wkv7", [r, w, k, a, b, v], state.mT, cu_seqlens_cpu)
        return y, state.mT.contiguous()

    return _Kernel.apply(function, *inputs, initial_state)


def _delta_rule(q: Tensor, k: Tensor, v: Tensor, g: Tensor, beta: Tensor, initial_state: Tensor, **options: Any) -> Any:
    assert options["state_v_first"] and options["use_qk_l2norm_in_kernel"] and q.dtype == k.dtype == v.dtype
    return _Kernel.apply(delta_rule.run_on, q, k, v, g, beta, initial_state)


def _dequantize(packed: Tensor, shape: list[int], dtype: torch.dtype) -> Tensor:
    return nf4.dequantize(packed, shape, dtype)


class Graph(TorchDispatchMode):
    """As a CUDA graph, it replays its operators on the same memory and with the same Python numbers.

    Capturing changes no tensor, and fails on a wait or on a copy from the host.
    """

    capturing, replays = False, 0

    def __init__(self) -> None:
        super().__init__()
        self.operators: list[tuple[Any, Any, Any, Any]] = []
        self.overwritten: list[tuple[Tensor, Tensor]] = []

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if any(isinstance(x, Tensor) and x.is_cpu and x.ndim for x in tree_leaves(args)):
            raise RuntimeError(f"{op} reads the host's memory in a capture")
        if op._schema.is_mutable:
            self.overwritten.append((args[0], args[0].clone()))
        result = op(*args, **kwargs or {})
        if not op.is_view:
            self.operators.append((op, args, kwargs or {}, result))
        return result

    def replay(self) -> None:
        Graph.replays += 1
        with torch.autocast("cuda", enabled=False):
            for op, args, kwargs, result in self.operators:
                for old, new in zip(tree_leaves(result), tree_leaves(op(*args, **kwargs)), strict=True):
                    if isinstance(old, Tensor) and old is not new:
                        old.copy_(new)


@contextlib.contextmanager
def _capture(graph: Graph, **_: Any) -> Iterator[None]:
    waits, Graph.capturing = standin.waits.total(), True
    try:
        with graph:
            yield
    finally:
        Graph.capturing = False
    for tensor, value in reversed(graph.overwritten):
        tensor.copy_(value)
    if standin.waits.total() > waits:
        raise RuntimeError("the host waited for the device in a capture")

"""The CUDA backend of `wkv` and `delta_rule`: fla-core's Triton kernels.

bfloat16 runs on tensor cores. Every other dtype runs in float32, since in float16 the kernels would round the state.
"""

import contextlib
import warnings
from collections.abc import Iterator
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.autograd.graph import get_gradient_edge, saved_tensors_hooks

from . import cuda
from .custom_op import CustomOp, Outputs, Pullback, Recurrence, autograd_inside_op, register_recurrence
from .fla_internals import cu_seqlens_on, delta_rule_kernels, fla_kernels
from .wkv_chunked import run_packed

# RWKV-6's kernels subtract running sums of log decays. A decay below this is zero in float32, and would swamp the sums.
WKV6_MIN_LOG_DECAY = -20.0
# RWKV-7's kernels divide by the decay of half a chunk, which overflows not far below this. The model stays above -0.61.
WKV7_MIN_LOG_DECAY = -2.0
# Those of the delta rule subtract such sums too. What this leaves of a state is far below float32's rounding.
DELTA_MIN_LOG_DECAY = -30.0
_HEAD_MULTIPLE = 16  # Triton's smallest matmul.
_DELTA_OPTIONS: dict[str, Any] = {"use_qk_l2norm_in_kernel": True, "state_v_first": True, "output_final_state": True}


def run(op: str, inputs: list[Tensor], state: Tensor, cu_seqlens: Tensor | None) -> Outputs:
    """Run `wkv4`, `wkv6` or `wkv7`. `wkv.run_on` describes the arguments."""
    if op == "wkv4":
        w, u, k, v = inputs
        # fla takes the logarithm of the rate, and keeps its state in the dtype of k.
        time_decay = w.float().clamp(1e-30, 1e30).log()
        y, state = _wkv4_op([time_decay, u.float(), k.float(), v.float(), state.unsqueeze(2)], cu_seqlens)
        return y, state.squeeze(2)

    dtype = kernel_dtype(inputs[-1])
    if op == "wkv6":
        r, k, w, u, v = inputs
        inputs = [r.to(dtype), k.to(dtype), w.float().clamp(min=WKV6_MIN_LOG_DECAY), u.float(), v.to(dtype)]
        return _run_padded(_wkv6_op, inputs, state, cu_seqlens)

    r, w, k, a, b, v = inputs
    inputs = [r.to(dtype), w.float(), k.to(dtype), a.to(dtype), b.to(dtype), v.to(dtype)]
    # A decay out of range makes the results NaN. Raising an error would mean waiting for the device.
    state = state.mT.masked_fill(w.detach().amin() < WKV7_MIN_LOG_DECAY, torch.nan)  # fla's state is [key, value].
    y, state = _run_padded(_wkv7_op, inputs, state, cu_seqlens)
    return y, state.mT


def run_recurrent(op: str, inputs: list[Tensor], state: Tensor, cu_seqlens: None) -> Outputs:
    """Run `wkv6` or `wkv7` on one kernel that takes token after token, in float32. It gives no gradient."""
    options = {"scale": 1.0, "output_final_state": True}
    with torch.autocast(state.device.type, enabled=False):
        if op == "wkv6":
            r, k, w, u, v = inputs
            return fla_kernels().recurrent_rwkv6(r, k, v, w, u, initial_state=state, **options)
        r, w, k, a, b, v = inputs
        y, state = fla_kernels().recurrent_rwkv7(r, w, k, v, a, b, initial_state=state.mT, **options)
    return y, state.mT


def run_delta_rule(q: Tensor, k: Tensor, v: Tensor, g: Tensor, beta: Tensor, state: Tensor, recurrent: bool) -> Outputs:
    """Run `gated_delta_rule`. The `recurrent` kernel takes token after token, and gives no gradient."""
    dtype = kernel_dtype(v)
    q, k, v, beta = (x.to(dtype) for x in (q, k, v, beta))
    g = g.float().clamp(min=DELTA_MIN_LOG_DECAY)
    if not recurrent:
        return _delta_rule_op([q, k, g, beta, v, state], None)
    with torch.autocast(state.device.type, enabled=False):
        return delta_rule_kernels().recurrent(q, k, v, g=g, beta=beta, initial_state=state, **_DELTA_OPTIONS)


def kernel_dtype(v: Tensor) -> torch.dtype:
    """The dtype in which the chunked kernels of RWKV-5, 6 and 7 take values like these."""
    # A T4 has too little shared memory for the bfloat16 kernels' chunks, and no tensor cores for them.
    card_has_bfloat16 = not v.is_cuda or cuda.is_ampere_or_later(v.device)
    return torch.bfloat16 if v.dtype == torch.bfloat16 and card_has_bfloat16 else torch.float32


def _run_padded(op: CustomOp, inputs: list[Tensor], state: Tensor, cu_seqlens: Tensor | None) -> Outputs:
    """Call an op with the head size padded to one that Triton takes."""
    size = state.shape[-1]
    padding = -size % _HEAD_MULTIPLE
    if padding:
        inputs = [F.pad(x, (0, padding)) for x in inputs]
        state = F.pad(state, (0, padding, 0, padding))
    y, state = op([*inputs, state], cu_seqlens)
    return y[..., :size], state[..., :size, :size]


def _fla_wkv4(*inputs: Tensor, cu_seqlens: list[int] | None) -> Outputs:
    """RWKV-4's kernel takes no `cu_seqlens`, so packed documents take several calls."""
    with autograd_inside_op() if cu_seqlens and torch.is_grad_enabled() else contextlib.nullcontext():
        return run_packed(fla_kernels().rwkv4, *inputs, cu_seqlens=cu_seqlens)


def _fla_wkv6(
    r: Tensor, k: Tensor, w: Tensor, u: Tensor, v: Tensor, state: Tensor, cu_seqlens: list[int] | None
) -> Outputs:
    options = _common_options(v, state, cu_seqlens)
    with _without_tf32(v.dtype):
        return fla_kernels().rwkv6(r, k, v, w, u, **options)


def _fla_wkv7(
    r: Tensor, w: Tensor, k: Tensor, a: Tensor, b: Tensor, v: Tensor, state: Tensor, cu_seqlens: list[int] | None
) -> Outputs:
    options = _common_options(v, state, cu_seqlens)
    with _without_tf32(v.dtype):
        return fla_kernels().rwkv7(r, w, k, v, a, b, lower_bound=WKV7_MIN_LOG_DECAY, disable_recompute=True, **options)


def _fla_delta_rule(
    q: Tensor, k: Tensor, g: Tensor, beta: Tensor, v: Tensor, state: Tensor, cu_seqlens: None
) -> Outputs:
    options = _DELTA_OPTIONS | {"initial_state": state, "chunk_size": _chunk_size(v)}
    with _without_tf32(v.dtype):
        return delta_rule_kernels().chunked(q, k, v, g=g, beta=beta, **options)


def _chunk_size(v: Tensor) -> int:
    """Triton's cache of compiled kernels ignores `_without_tf32`, so the two dtypes must never share a chunk size."""
    return 64 if v.dtype == torch.bfloat16 else 16


def _common_options(v: Tensor, state: Tensor, cu_seqlens: list[int] | None) -> dict[str, Any]:
    """The keyword arguments that fla's `chunk_rwkv6` and `chunk_rwkv7` share."""
    options = {"scale": 1.0, "initial_state": state, "output_final_state": True, "chunk_size": _chunk_size(v)}
    if cu_seqlens is not None:
        on_host = torch.tensor(cu_seqlens, device="cpu")
        options["cu_seqlens"] = cu_seqlens_on(v.device, on_host)
        options["cu_seqlens_cpu"] = on_host
    return options


@contextlib.contextmanager
def _without_tf32(dtype: torch.dtype) -> Iterator[None]:
    """Have Triton multiply float32 inputs in float32. By default it rounds them to tf32."""
    if dtype == torch.bfloat16:
        yield
        return
    from triton import knobs

    with knobs.language.scope(), warnings.catch_warnings():
        # The check on first use finds out whether it does.
        warnings.filterwarnings("ignore", "ChunkDeltaRuleFunction does not support float32")
        knobs.language.fp32_default = "ieee"
        yield


def _vjp(recurrence: Recurrence, inputs: list[Tensor]) -> tuple[Outputs, Pullback]:
    """Run the forward pass, and keep what fla saves for its backward pass, except the inputs.

    Compiled code may reuse the inputs' memory, so each is saved as its index, and the pullback is given them again.
    """
    leaves = [x.detach().requires_grad_() for x in inputs]
    index_of = {id(leaf): index for index, leaf in enumerate(leaves)}
    inputs_in_backward: list[Tensor] = []

    def pack(x: Tensor) -> int | Tensor:
        return index_of.get(id(x), x.detach())

    def unpack(saved: int | Tensor) -> Tensor:
        return inputs_in_backward[saved].contiguous() if isinstance(saved, int) else saved

    with torch.enable_grad(), saved_tensors_hooks(pack, unpack):
        y, state = recurrence(*leaves)
    edges = [get_gradient_edge(y), get_gradient_edge(state)]

    def pullback(inputs: list[Tensor], grads: Outputs) -> tuple[Tensor, ...]:
        inputs_in_backward.extend(inputs)
        v = inputs[-2]
        with _without_tf32(v.dtype):
            return torch.autograd.grad(edges, leaves, grads)

    return (y.detach(), state.detach()), pullback


_wkv4_op = register_recurrence("fla_wkv4", _fla_wkv4, _vjp)
_wkv6_op = register_recurrence("fla_wkv6", _fla_wkv6, _vjp)
_wkv7_op = register_recurrence("fla_wkv7", _fla_wkv7, _vjp)
_delta_rule_op = register_recurrence("fla_delta_rule", _fla_delta_rule, _vjp)

"""What the sublayers of all versions are made of."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from ...ops.documents import has_tokens
from ...ops.elementwise import HEAD_NORM_EPS, blend
from ...ops.linear import Linear
from ...ops.reference import empty_state, precise

Memory = dict[str, Any]  # What one sublayer keeps between calls: its last input, and the recurrence's state.


class Documents(NamedTuple):
    """Where the D documents of a batch lie. A row's first may continue one that the state has read the start of."""

    starts: Tensor  # [B, T], in float32: 1 where a position is 0.
    lengths: Tensor  # [D], on the CPU, through one row after another.
    rows: Tensor  # [D]: the row of each.
    fresh: Tensor  # [D]: whether it starts here.
    lasts: Tensor  # [B]: each row's last document.

    @classmethod
    def among(cls, positions: Tensor) -> "Documents | None":
        """None if no document starts here. This waits for the device, so that no block has to."""
        starts = positions == 0
        if not starts.any():
            return None
        edges = starts.clone()
        edges[:, 0] = True
        begins = edges.flatten().nonzero()[:, 0]
        lengths = begins.diff(append=begins.new_full((1,), edges.numel())).cpu()
        rows, lasts = begins // edges.shape[1], edges.sum(1).cumsum(0) - 1
        return cls(starts.float(), lengths, rows, starts.flatten()[begins], lasts)


class Before(NamedTuple):
    """What a token shift needs beside its input: the last one of the call before, [B, C], and `Documents.starts`."""

    last: Tensor
    starts: Tensor | None


def parameter(*shape: int) -> nn.Parameter:
    return nn.Parameter(torch.empty(shape))


def linear(n_in: int, n_out: int) -> Linear:
    return Linear(n_in, n_out, bias=False)


def swap_last(x: Tensor, memory: Memory, documents: Documents | None) -> Before:
    """Return what came before x [B, T, C], and remember x's own last position."""
    last = memory["x"] if "x" in memory else x.new_zeros(x.shape[0], x.shape[2])
    memory["x"] = x[:, -1].clone()  # A view would keep all of x alive.
    return Before(last, None if documents is None else documents.starts)


def shift(x: Tensor, before: Before, *mixes: Tensor, offsets: Tensor | None = None) -> tuple[Tensor, ...]:
    """x + μ·(x′ − x) for each μ [1, 1, C], where x′ is the input one position earlier. Versions 6 and 7."""
    return blend(x, before.last, torch.cat(mixes).flatten(1), offsets, before.starts)


def keep(x: Tensor, before: Before, *mixes: Tensor) -> tuple[Tensor, ...]:
    """μ·x + (1 − μ)·x′ for each μ. Versions 4 and 5."""
    return blend(x, before.last, 1 - torch.cat(mixes).flatten(1), None, before.starts)


def recur(
    op: Callable[..., tuple[Tensor, Tensor]],
    inputs: list[Tensor],
    memory: Memory,
    documents: Documents | None,
    first: Tensor | None = None,
) -> Tensor:
    """Run a recurrence on from the state in `memory`. Each document starts from the state `first`, or an empty one."""
    state, like = memory.get("wkv"), inputs[2]
    if documents is None:
        if state is None and first is not None:
            state = precise(first).expand(len(like), *first.shape)
        y, memory["wkv"] = op(*inputs, state)
        return y
    states = empty_state(like[:1]) if first is None else precise(first)[None]
    if state is None:
        states = states.expand(documents.rows.shape[0], *states.shape[1:])
    else:
        states = torch.where(documents.fresh.view(-1, *[1] * (state.dim() - 1)), states, state[documents.rows])
    y, states = op(*(x.flatten(0, 1)[None] if has_tokens(x) else x for x in inputs), states, documents.lengths)
    memory["wkv"] = states[documents.lasts]
    return y[0].unflatten(0, like.shape[:2])


class HeadNorm(nn.GroupNorm):
    """`ln_x`, a norm over each head. It hands its weights to `output`, which fuses the norm with what follows."""

    def __init__(self, n_embd: int, head_size: int, output: Callable[..., Tensor]) -> None:
        super().__init__(n_embd // head_size, n_embd, eps=HEAD_NORM_EPS)
        self.output = output

    def forward(self, y: Tensor, gate: Tensor, *others: Tensor) -> Tensor:  # type: ignore[override]
        return self.output(y, gate, *others, self.weight, self.bias).flatten(2)

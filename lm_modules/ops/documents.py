"""Recurrences over several documents that lie end to end in one row. `reference` states what that means.

Each kernel takes the way that suits it. fla-core's for versions 5 to 7 need neither of these.
"""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor


def has_tokens(x: Tensor) -> bool:
    """Whether an argument of a recurrence, other than the state, has a value for each token, as parameters do not."""
    return x.dim() > 2


def one_by_one(
    function: Callable[..., Sequence[Tensor]], given: Sequence[Tensor], like: Sequence[Tensor], lengths: list[int]
) -> list[Tensor]:
    """Call a forward or a backward pass on each document, and join its results into tensors that are shaped `like`.

    Nothing is copied on the way in, so this suits a kernel that is cheap to launch. Parameters' gradients are summed.
    """
    if len(lengths) == 1:
        return list(function(*given))

    def parts(x: Tensor) -> Sequence[Tensor]:  # Tokens are in one row, and states in one for each document.
        return [x] * len(lengths) if not has_tokens(x) else x.split(lengths, 1) if len(x) == 1 else x.split(1)

    def joined(results: Sequence[Tensor], x: Tensor) -> Tensor:
        return torch.cat(list(results), int(len(x) == 1)) if has_tokens(x) else torch.stack(list(results)).sum(0)

    results = [function(*document) for document in zip(*map(parts, given), strict=True)]
    return [joined(*pair) for pair in zip(zip(*results, strict=True), like, strict=True)]


def side_by_side(
    recurrence: Callable[..., tuple[Tensor, Tensor]], *inputs: Tensor, lengths: list[int] | None
) -> tuple[Tensor, Tensor]:
    """Run a recurrence, whose last input is the state, on all documents in a few batches and without padding.

    A length is a sum of powers of two. One call for each power takes that many tokens of each document that has it.
    """
    if lengths is None:
        return recurrence(*inputs)
    *others, state = inputs
    sizes = torch.tensor(lengths, device="cpu")
    done = sizes.cumsum(0) - sizes
    members, places = [], []
    for size in (1 << bit for bit in range(max(lengths).bit_length())):
        if any(length & size for length in lengths):
            members.append(torch.tensor([i for i, length in enumerate(lengths) if length & size], device="cpu"))
            places.append(done[members[-1], None] + torch.arange(size, device="cpu"))
            done = done + (sizes & size)
    order = torch.cat([place.flatten() for place in places]).to(state.device, non_blocking=True)
    counts = [place.numel() for place in places]
    pieces = [x[0].index_select(0, order).split(counts) if has_tokens(x) else [x] * len(counts) for x in others]

    ys = []
    for documents, place, *piece in zip(members, places, *pieces, strict=True):
        documents = documents.to(state.device, non_blocking=True)
        batch = [
            x.unflatten(0, place.shape) if has_tokens(whole) else x for x, whole in zip(piece, others, strict=True)
        ]
        y, advanced = recurrence(*batch, state.index_select(0, documents))
        state = state.index_copy(0, documents, advanced)
        ys.append(y.flatten(0, 1))
    return torch.cat(ys).index_select(0, order.argsort())[None], state

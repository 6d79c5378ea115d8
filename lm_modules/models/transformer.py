"""What the transformer networks share: causal attention over a key-value cache, and a head that also embeds."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from .network import Head


class TiedHead(Head):
    """One matrix as both embedding and head: token ids are looked up in it, and features are projected by it.

    Two modules that share a parameter come untied on the meta device and in some sharding engines. One owner cannot.
    """

    def forward(self, hidden: Tensor, targets: Tensor | None = None) -> Any:
        if hidden.is_floating_point():
            return super().forward(hidden, targets)
        return F.embedding(hidden, self.weight)


def attend(query: Tensor, key: Tensor, value: Tensor, cache: dict[str, Any] | None, dropout: float) -> Tensor:
    """Causal attention, from [batch, time, heads, head size] to [batch, time, width].

    There may be fewer key and value heads than query heads. `cache` holds those of earlier calls, and gains these.
    """
    query, key, value = query.transpose(1, 2), key.transpose(1, 2), value.transpose(1, 2)
    if cache is not None:
        if cache:
            key, value = torch.cat((cache["key"], key), 2), torch.cat((cache["value"], value), 2)
        cache.update(key=key, value=value)

    new, past = query.shape[2], key.shape[2] - query.shape[2]
    mask = None
    if past and new > 1:  # `is_causal` would align the first query with the first key.
        mask = torch.ones(new, past + new, dtype=torch.bool, device=query.device).tril(past)

    group = query.shape[1] // key.shape[1]
    if group > 1 and query.is_cuda and (mask is not None or query.dtype == torch.float32):
        # Flash attention takes neither, and with grouped heads the fallback would hold every score in memory.
        key, value, group = key.repeat_interleave(group, 1), value.repeat_interleave(group, 1), 1
    mixed = F.scaled_dot_product_attention(query, key, value, mask, dropout, is_causal=past == 0, enable_gqa=group > 1)
    return mixed.transpose(1, 2).flatten(2)

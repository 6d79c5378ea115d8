"""Causal attention, with grouped queries (GQA) and packed documents, on the fastest kernel that the device has."""

import torch
import torch.nn.functional as F
from torch import Tensor

from . import cpu, cuda

# With shorter rows or shorter documents on average, one call for each document is slower than a mask.
_MIN_SEQ_LEN, _MIN_MEAN_DOCUMENT = 128, 16
_MIN_KERNEL_WORK = 2**20  # Multiplications. Fewer are not worth the second that Numba takes to load.


def attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: Tensor | None = None,
    cu_seqlens: Tensor | None = None,
    dropout: float = 0.0,
) -> Tensor:
    """Attend from q [B, T, H, N] to k and v [B, S, key heads, N], and return [B, T, H, N].

    Without a mask, S must be T and attention is causal, or else there is one query, which sees the whole KV cache.

    Args:
        mask: True where a query sees a key, [B or 1, 1, T, S].
        cu_seqlens: In place of a mask, the offsets [D + 1], on the CPU, of D packed documents in the batch read row
            after row. Each attends to itself alone.
        dropout: The share of the attention weights to drop.
    """
    if cu_seqlens is not None:
        lengths = cu_seqlens.diff().tolist()
        by_document = [x.flatten(0, 1)[None].split(lengths, dim=1) for x in (q, k, v)]
        outputs = [attention(q_d, k_d, v_d, dropout=dropout) for q_d, k_d, v_d in zip(*by_document, strict=True)]
        return torch.cat(outputs, dim=1).view(q.shape)

    is_causal = False
    if mask is None and k.shape[1] == q.shape[1]:  # The comparison itself may be symbolic, under `torch.compile`.
        is_causal = True
    if is_causal and not dropout and _suits_cpu_kernel(q, k, v):
        from .cpu.transformer import causal_attention

        return causal_attention(q, k, v)

    B, T, H, N = q.shape
    group = H // k.shape[2]
    k, v = k.transpose(1, 2), v.transpose(1, 2)
    if T == 1:  # The heads of a group serve as so many queries, and read the KV cache once.
        return F.scaled_dot_product_attention(q.reshape(B, -1, group, N), k, v, mask, dropout).reshape(q.shape)
    if group > 1 and q.is_cuda and (mask is not None or v.dtype.itemsize > 2 or not cuda.is_ampere_or_later(q.device)):
        # Only FlashAttention takes grouped heads. Where it cannot run, torch would hold every score in memory.
        k, v = k.repeat_interleave(group, 1), v.repeat_interleave(group, 1)
        group = 1
    q = q.transpose(1, 2)
    y = F.scaled_dot_product_attention(q, k, v, mask, dropout, is_causal=is_causal, enable_gqa=group > 1)
    return y.transpose(1, 2)


def naive_attention(q: Tensor, k: Tensor, v: Tensor, window: int | None = None) -> Tensor:
    """Causal `attention` from its formula, with all the scores in memory. A token sees at most `window` tokens."""
    group = q.shape[2] // k.shape[2]
    k, v = k.repeat_interleave(group, 2), v.repeat_interleave(group, 2)
    scores = torch.einsum("bthn,bshn->bhts", q, k) / q.shape[-1] ** 0.5
    seen = torch.ones_like(scores, dtype=torch.bool).tril()
    if window is not None:
        seen = seen.triu(1 - window)
    return torch.einsum("bhts,bshn->bthn", scores.masked_fill(~seen, -torch.inf).softmax(-1), v)


def prefers_cu_seqlens(cu_seqlens: Tensor, seq_len: int, device: torch.device) -> bool:
    """Whether `attention` is faster on these packed documents with `cu_seqlens` than with a mask.

    A CPU computes every masked score too, and most scores of a packed row are masked.
    """
    if device.type != "cpu" or torch.compiler.is_compiling() or seq_len < _MIN_SEQ_LEN:
        return False
    documents, tokens = len(cu_seqlens) - 1, int(cu_seqlens[-1])
    return documents * _MIN_MEAN_DOCUMENT <= tokens


def _suits_cpu_kernel(q: Tensor, k: Tensor, v: Tensor) -> bool:
    """torch's own attention multiplies with MKL, so ours wins only where MKL is slow."""
    if not (cpu.supports(q, k, v) and cpu.mkl_is_slow()):
        return False
    B, T, key_heads, N = k.shape
    busies_all_threads = B * key_heads >= torch.get_num_threads()
    return N % cpu.LANES == 0 and busies_all_threads and q.numel() * T >= _MIN_KERNEL_WORK

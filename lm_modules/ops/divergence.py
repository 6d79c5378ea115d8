"""The divergence of a student's next-token distribution from a teacher's.

`divergence` is the naive version, which takes logits. `linear_divergence` takes each model's hidden states and head
instead, and holds only one chunk of logits at a time.
"""

import math
from typing import NamedTuple

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from .loss import ACCELERATOR_CHUNK, CPU_CHUNK, HeadWeights
from .numerics import upcast

_COPIES = 4  # A chunk has this much fewer logits than the cross-entropy's, since several tensors of its size are held.


class HeadInput(NamedTuple):
    """Hidden states [tokens, C] with the head that turns them into logits, or logits with None."""

    hidden: Tensor
    head: HeadWeights | None


def divergence(student: Tensor, teacher: Tensor, beta: float, temperature: float = 1.0) -> Tensor:
    """For logits [tokens, vocab], each token's KL(T‖S) at a `beta` of 0, and its KL(S‖T) at 1.

    Between them it is βKL(T‖M) + (1 − β)KL(S‖M), for the mixture M = βT + (1 − β)S.
    """
    log_s, log_t = ((upcast(logits) / temperature).log_softmax(-1) for logits in (student, teacher))
    if beta == 0:
        return _kl(log_t, log_s)
    if beta == 1:
        return _kl(log_s, log_t)
    log_m = torch.logaddexp(log_t + math.log(beta), log_s + math.log1p(-beta))
    return beta * _kl(log_t, log_m) + (1 - beta) * _kl(log_s, log_m)


def _kl(log_p: Tensor, log_q: Tensor) -> Tensor:
    return (log_p.exp() * (log_p - log_q)).sum(-1)


def linear_divergence(
    student: HeadInput, teacher: HeadInput, vocab_size: int, beta: float, temperature: float = 1.0
) -> Tensor:
    """`divergence` over the first `vocab_size` ids. The backward pass computes each chunk's logits again."""

    def of_chunk(student_hidden: Tensor, teacher_hidden: Tensor) -> Tensor:
        pairs = (student_hidden, student.head), (teacher_hidden, teacher.head)
        student_logits, teacher_logits = (x if head is None else head.logits(x) for x, head in pairs)
        torch.clear_autocast_cache()  # The chunks would share a weight's 16-bit copy, and sum its gradient in 16 bits.
        return divergence(student_logits[:, :vocab_size], teacher_logits[:, :vocab_size], beta, temperature)

    most_logits = (CPU_CHUNK if student.hidden.is_cpu else ACCELERATOR_CHUNK) // _COPIES
    rows = max(1, most_logits // vocab_size)
    chunks = list(zip(student.hidden.split(rows), teacher.hidden.split(rows), strict=True))
    if len(chunks) == 1 or not torch.is_grad_enabled():
        return torch.cat([of_chunk(*chunk) for chunk in chunks])
    # The check compares shapes, and ZeRO-3 has emptied the weights again by the time that it runs.
    options = {"use_reentrant": False, "preserve_rng_state": False, "determinism_check": "none"}
    return torch.cat([checkpoint(of_chunk, *chunk, **options) for chunk in chunks])  # type: ignore[arg-type]

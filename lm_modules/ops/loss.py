"""The cross-entropy of a language model, with RWKV's logit penalty.

`cross_entropy` and `token_losses` are the naive versions, which take logits. The two `linear_` functions take the
head's input and weights instead, and hold only one chunk of logits at a time. A target of IGNORE is masked.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from functools import cache
from importlib.util import find_spec
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.autograd.function import once_differentiable

from ..batch import IGNORE
from .cuda import compute_type
from .linear import linear, matmul_into
from .numerics import TOLERANCE, Comparison, check_kernel, is_fake, upcast

# The most logits in a chunk. Each chunk reads the whole head again, and an accelerator needs more work to be busy.
CPU_CHUNK, ACCELERATOR_CHUNK = 2**24, 2**28
_VOCAB_MULTIPLE = 64  # Tensor cores are much slower on a vocabulary that is no multiple of this, such as GPT-2's.

LossAndGradient = Callable[[Tensor, Tensor, float, Tensor | None], Tensor]


class RowChanges(NamedTuple):
    """`values` [rows, C] that count as added to the rows `ids` of a frozen head, without a copy of the head."""

    ids: Tensor
    values: Tensor


def add_to_logits(logits: Tensor, hidden: Tensor, changes: RowChanges | None) -> Tensor:
    """Turn the frozen head's logits for `hidden` into those of the head with these changes."""
    if changes is None:
        return logits
    return logits.index_add(-1, changes.ids, F.linear(hidden, changes.values).to(logits.dtype))


class HeadWeights(NamedTuple):
    """What turns hidden states into logits.

    Attributes:
        weight: [vocabulary, C].
        changes: To some of its rows.
        bias: [vocabulary].
        softcap: If not 0, each logit x becomes softcap × tanh(x / softcap), as in Gemma.
    """

    weight: Tensor
    changes: RowChanges | None = None
    bias: Tensor | None = None
    softcap: float = 0.0

    def logits(self, hidden: Tensor) -> Tensor:
        logits = add_to_logits(linear(hidden, self.weight, self.bias), hidden, self.changes)
        return self.softcap * torch.tanh(logits / self.softcap) if self.softcap else logits


def cross_entropy(logits: Tensor, targets: Tensor, penalty: float = 0.0) -> Tensor:
    """The sum of the cross-entropy over the targets that are not masked.

    The gradient also holds that of `penalty` × (the largest logit)² at those positions. The value does not.
    """
    logits, targets = upcast(logits.flatten(0, -2)), targets.flatten()
    loss = F.cross_entropy(logits, targets, ignore_index=IGNORE, reduction="sum")
    if penalty:
        extra = penalty * (logits.max(-1).values.square() * (targets != IGNORE)).sum()
        loss = loss + (extra - extra.detach())
    return loss


def token_losses(logits: Tensor, targets: Tensor) -> Tensor:
    """The cross-entropy at each target, and 0 at those that are masked."""
    losses = F.cross_entropy(upcast(logits.flatten(0, -2)), targets.flatten(), ignore_index=IGNORE, reduction="none")
    return losses.view(targets.shape)


def linear_cross_entropy(hidden: Tensor, head: HeadWeights, targets: Tensor, penalty: float = 0.0) -> Tensor:
    """`cross_entropy` of `head.logits(hidden)`."""
    hidden, targets = hidden.flatten(0, -2), targets.flatten()
    if hidden.is_cpu and len(hidden) * len(head.weight) <= CPU_CHUNK:  # For one chunk, a CPU gains nothing by fusing.
        return cross_entropy(head.logits(hidden), targets, penalty)
    arguments = _arguments(hidden, head, targets, penalty)
    if arguments[-1] == torch.float16:
        # Its gradients are in range only once the loss scale is in them, so they must wait for the backward pass.
        return _FusedTokenLosses.apply(*arguments).sum()
    return _FusedCrossEntropy.apply(*arguments)


def linear_token_losses(
    hidden: Tensor, head: HeadWeights, targets: Tensor, scored: Tensor | None = None
) -> tuple[Tensor, Tensor | None]:
    """`token_losses` of `head.logits(hidden)`, and, with gradients off, the likeliest token at each target.

    Only scored positions get logits, and the backward pass computes them again. `scored` is as in `scored_rows`.
    """
    hidden, scored_targets, scored = scored_rows(hidden, targets, scored)
    arguments = _arguments(hidden, head, scored_targets, 0.0)

    def shaped_like_targets(rows: Tensor, where_masked: int) -> Tensor:
        if scored is not None:
            rows = rows.new_full((targets.numel(),), where_masked).index_copy(0, scored, rows)
        return rows.view(targets.shape)

    if torch.is_grad_enabled():
        return shaped_like_targets(_FusedTokenLosses.apply(*arguments), 0), None
    predictions = torch.empty_like(scored_targets)
    losses = _ChunkedHead(*arguments).losses(predictions)
    return shaped_like_targets(losses, 0), shaped_like_targets(predictions, IGNORE)


def scored_rows(hidden: Tensor, targets: Tensor, scored: Tensor | None = None) -> tuple[Tensor, Tensor, Tensor | None]:
    """Drop the masked positions.

    Args:
        hidden: [..., C].
        targets: [...].
        scored: The flat indices of the targets that are not masked. Finding them here would wait for an
            accelerator, so without them nothing is dropped there.

    Returns:
        The remaining features [rows, C] and targets [rows], and their flat indices, or None if none was dropped.
    """
    hidden, targets = hidden.flatten(0, -2), targets.flatten()
    if scored is None and targets.is_cpu:
        scored = (targets != IGNORE).nonzero()[:, 0]
    if scored is None or len(scored) == len(targets):
        return hidden, targets, None
    if not len(scored):  # One masked row still gives every weight its gradient, for which the other ranks wait.
        scored = scored.new_zeros(1)
    return hidden.index_select(0, scored), targets[scored], scored


def _arguments(hidden: Tensor, head: HeadWeights, targets: Tensor, penalty: float) -> tuple[Any, ...]:
    """Those of `_ChunkedHead`, flat as autograd needs them: four tensors with gradients, two without, three others."""
    ids, values = head.changes or (None, None)
    dtype = compute_type(head.weight.device, head.weight.dtype)
    return hidden, head.weight, values, head.bias, ids, targets, penalty, head.softcap, dtype


def _chunk_rows(hidden: Tensor, vocab_size: int, adds_dweight: bool) -> int:
    """The number of tokens in a chunk, such that all chunks are about equal."""
    max_logits = CPU_CHUNK if hidden.is_cpu else ACCELERATOR_CHUNK
    if not (hidden.is_cpu or adds_dweight):  # Adding to the head's gradient is most of what a further chunk costs.
        max_logits //= 2
    max_rows = max(1, max_logits // vocab_size)
    chunks = math.ceil(len(hidden) / max_rows)
    return math.ceil(len(hidden) / chunks)


def naive_loss_and_gradient(logits: Tensor, targets: Tensor, penalty: float, scales: Tensor | None = None) -> Tensor:
    """Return each row's loss, [rows, 1], for its target in [rows, 1], and overwrite `logits` with its gradient.

    That is multiplied by the row's entry of `scales` [rows, 1], before it is rounded to the type of the logits.
    """
    if penalty:
        top, argmax = logits.max(1, keepdim=True)
    log_p = upcast(logits)
    torch.log_softmax(log_p, 1, out=log_p)
    losses = -log_p.gather(1, targets)
    gradient = logits if scales is None else log_p
    # The gradient is p, less 1 at the target. Subtracting after rounding p would lose that of a confident answer.
    torch.exp(log_p, out=gradient).scatter_(1, targets, torch.expm1(-losses).to(gradient.dtype))
    if penalty:
        gradient.scatter_add_(1, argmax, 2 * penalty * top.to(gradient.dtype))
    if scales is not None:
        torch.mul(gradient, scales, out=logits)
    return losses


def _triton_kernel(logits: Tensor, targets: Tensor, penalty: float, scales: Tensor | None) -> Tensor:
    from . import loss_triton

    return loss_triton.loss_and_gradient(logits, targets, float(penalty), scales)


@cache
def checked_kernel(device: torch.device, dtype: torch.dtype, vocab_size: int) -> LossAndGradient:
    """The Triton kernel if it agrees with `naive_loss_and_gradient` on this device, and otherwise that function."""

    def compare() -> Comparison:
        logits = (3 * torch.randn(3, vocab_size, generator=torch.Generator().manual_seed(0))).to(device, dtype)
        exact = logits.double()
        targets = torch.tensor([[0], [vocab_size // 2], [vocab_size - 1]], device=device)
        rest = targets, 0.1, torch.tensor([[1.0], [-0.5], [3.0]], dtype=torch.float32, device=device)
        return [_triton_kernel(logits, *rest), logits], [naive_loss_and_gradient(exact, *rest), exact]

    if dtype in TOLERANCE and check_kernel("The loss's kernel", "triton", dtype, compare):
        return _triton_kernel
    return naive_loss_and_gradient


def _can_use_triton(x: Tensor) -> bool:
    return x.is_cuda and not torch.compiler.is_compiling() and find_spec("triton") is not None


class _ChunkedHead:
    """Computes the logits of one chunk of tokens after another in one buffer, and from them losses and gradients."""

    def __init__(
        self,
        hidden: Tensor,  # [tokens, C]
        weight: Tensor,  # [vocabulary, C]
        values: Tensor | None,  # With `ids`, the `RowChanges`.
        bias: Tensor | None,
        ids: Any,
        targets: Tensor,  # [tokens]
        penalty: float,
        softcap: float,
        dtype: torch.dtype,  # Of the matmuls.
    ) -> None:
        self.is_scored = (targets != IGNORE)[:, None]
        self.targets = targets[:, None].where(self.is_scored, 0)
        self.hidden = hidden.to(dtype).where(self.is_scored, 0)  # So masked rows add nothing to `dweight`.
        self.values = None if values is None else values.to(dtype)
        self.bias = None if bias is None else bias.to(dtype)
        self.ids, self.penalty, self.softcap, self.vocab_size = ids, penalty, softcap, len(weight)
        self.weight = weight.to(dtype)
        if dtype.itemsize == 2 and self.vocab_size % _VOCAB_MULTIPLE:
            self.weight = F.pad(self.weight, (0, 0, 0, -self.vocab_size % _VOCAB_MULTIPLE))
        self.kernel: LossAndGradient = naive_loss_and_gradient
        if _can_use_triton(hidden):
            self.kernel = _triton_kernel if is_fake(hidden) else checked_kernel(hidden.device, dtype, len(self.weight))

    def losses(self, predictions: Tensor | None = None) -> Tensor:
        """Each token's loss, [tokens]. `predictions` is filled with the likeliest ids."""
        losses = upcast(self.hidden.new_empty(len(self.hidden), 1))
        with torch.autocast(self.hidden.device.type, enabled=False):
            for chunk, logits in self._logits():
                if predictions is not None:
                    predictions[chunk] = logits.argmax(-1).where(self.is_scored[chunk, 0], IGNORE)
                if self.kernel is naive_loss_and_gradient:  # There, the gradient would cost further passes.
                    losses[chunk] = token_losses(logits, self.targets[chunk])
                else:
                    losses[chunk] = self.kernel(logits, self.targets[chunk], 0.0, None)
        return losses.where(self.is_scored, 0)[:, 0]

    def loss_and_gradients(self, needs: Sequence[bool], scales: Tensor | None = None) -> tuple[Tensor, list[Any]]:
        """The summed loss, and the gradients of `hidden`, `weight`, `values` and `bias`, as `needs` asks.

        `scales` [tokens, 1] weights each token's share of the gradients.
        """
        hidden, weight, values, ids = self.hidden, self.weight, self.values, self.ids
        losses = upcast(hidden.new_empty(len(hidden), 1))
        dhidden = torch.empty_like(hidden) if needs[0] else None
        dweight = losses.new_zeros(weight.shape) if needs[1] else None
        dvalues = None if values is None else losses.new_zeros(values.shape)
        dbias = losses.new_zeros(self.vocab_size) if needs[3] else None
        with torch.autocast(hidden.device.type, enabled=False):
            for chunk, logits in self._logits(adds_dweight=needs[1]):
                own_scales = None if scales is None else scales[chunk]
                # The cap's derivative, 1 - tanh². The kernel overwrites the logits that it comes from.
                slope = (
                    logits[:, : self.vocab_size].div(self.softcap).square_().neg_().add_(1) if self.softcap else None
                )
                losses[chunk] = self.kernel(logits, self.targets[chunk], self.penalty, own_scales)
                dlogits = logits
                if slope is not None:
                    dlogits[:, : self.vocab_size] *= slope
                    del slope
                if dbias is not None:
                    dbias += (self.is_scored[chunk].T.to(dlogits.dtype) @ dlogits)[0, : self.vocab_size]
                if dhidden is not None:
                    matmul_into(dhidden[chunk], dlogits, weight)
                if dweight is not None:
                    matmul_into(dweight, dlogits.T, hidden[chunk], add=True)
                if values is not None and dvalues is not None:
                    dvalues += dlogits[:, ids].T @ hidden[chunk]
                    if dhidden is not None:
                        dhidden[chunk].addmm_(dlogits[:, ids], values)
        if dhidden is not None:
            dhidden = upcast(dhidden) * self.is_scored
        if dweight is not None:
            dweight = dweight[: self.vocab_size]
        return losses.where(self.is_scored, 0).sum(), [dhidden, dweight, dvalues, dbias]

    def _logits(self, adds_dweight: bool = False) -> Iterator[tuple[slice, Tensor]]:
        rows = _chunk_rows(self.hidden, self.vocab_size, adds_dweight)
        buffer = self.hidden.new_empty(rows, len(self.weight))
        for start in range(0, len(self.hidden), rows):
            chunk = slice(start, start + rows)
            inputs = self.hidden[chunk]
            logits = matmul_into(buffer[: len(inputs)], inputs, self.weight.T)
            if self.values is not None:
                logits.index_add_(1, self.ids, inputs @ self.values.T)
            if self.bias is not None:
                logits[:, : self.vocab_size] += self.bias
            if self.softcap:
                logits.div_(self.softcap).tanh_().mul_(self.softcap)
            logits[:, self.vocab_size :] = -torch.inf
            yield chunk, logits


class _FusedCrossEntropy(torch.autograd.Function):
    """Takes each chunk's gradients in the forward pass, while its logits are at hand, so nothing is computed twice."""

    @staticmethod
    def forward(ctx: Any, *arguments: Any) -> Tensor:
        loss, gradients = _ChunkedHead(*arguments).loss_and_gradients(ctx.needs_input_grad)
        ctx.save_for_backward(*gradients)
        return loss

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, dloss: Tensor) -> tuple[Tensor | None, ...]:
        gradients = [None if gradient is None else gradient * dloss for gradient in ctx.saved_tensors]
        return *gradients, None, None, None, None, None


class _FusedTokenLosses(torch.autograd.Function):
    """Each token's weight in the gradient is known only in the backward pass, which computes the logits again."""

    @staticmethod
    def forward(ctx: Any, *arguments: Any) -> Tensor:
        ctx.save_for_backward(*arguments[:6])
        ctx.others = arguments[6:]
        return _ChunkedHead(*arguments).losses()

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, dlosses: Tensor) -> tuple[Tensor | None, ...]:
        head = _ChunkedHead(*ctx.saved_tensors, *ctx.others)
        _, gradients = head.loss_and_gradients(ctx.needs_input_grad, dlosses[:, None])
        return *gradients, None, None, None, None, None

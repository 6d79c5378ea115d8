"""What every architecture's network has in common. Nothing here knows of Lightning."""

from collections import defaultdict
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from ..ops.linear import Linear
from ..ops.loss import linear_cross_entropy, linear_scores


@dataclass
class State:
    """What a network remembers of the tokens that it has read. A call advances it in place.

    Attributes:
        position: The number of tokens read so far.
        memory: A dict for each part of the network, by block number or by name: recurrent state or keys and values.
    """

    position: int = 0
    memory: defaultdict[int | str, dict[str, Any]] = field(default_factory=lambda: defaultdict(dict))


class Scores(NamedTuple):
    """A network's result on a batch with targets."""

    loss: Tensor  # Summed over the targets that are not masked.
    predictions: Tensor | None = None  # [batch, time]; only when gradients are off.
    metrics: dict[str, Tensor] | None = None  # Further scalars to log.


class Head(Linear):
    """The projection to logits. Given targets, it returns `Scores` and never holds all the logits.

    The loss is computed in `forward` because sharding engines gather a weight only while its module runs.
    """

    def __init__(self, n_embd: int, vocab_size: int, logit_penalty: float = 0.0) -> None:
        super().__init__(n_embd, vocab_size, bias=False)
        self.logit_penalty = logit_penalty

    def forward(self, hidden: Tensor, targets: Tensor | None = None) -> Any:
        if targets is None:
            return super().forward(hidden)
        if torch.is_grad_enabled():
            return Scores(linear_cross_entropy(hidden, self.weight, targets, self.logit_penalty))
        return Scores(*linear_scores(hidden, self.weight, targets))


class Network(nn.Module):
    """Tokens to logits, or tokens and targets to a loss.

    A network is built on the meta device and then filled tensor by tensor, from `initial_value` or from a file,
    so that no process ever needs all of it. A subclass supplies `blocks`, `head`, `features` and `initial_value`.
    """

    blocks: nn.ModuleList  # The unit of sharding, compilation and activation checkpointing.
    head: Head
    grad_cp = False
    max_positions: int | None = None  # The longest sequence that it can read, if there is a limit.

    def forward(
        self, tokens: Tensor, targets: Tensor | None = None, state: State | None = None, last_only: bool = False
    ) -> Any:
        """Return `Scores` if there are targets, else logits [batch, time, vocab], with time = 1 if `last_only`."""
        hidden = self.features(tokens, state)
        if state is not None:
            state.position += tokens.shape[1]
        return self.head(hidden[:, -1:] if last_only else hidden, targets)

    def features(self, tokens: Tensor, state: State | None) -> Tensor:
        """The head's input, [batch, time, width]."""
        raise NotImplementedError

    def initial_value(self, name: str, shape: torch.Size, generator: torch.Generator) -> Tensor:
        """A fresh value, on the CPU, for the parameter or buffer `name`. All randomness comes from `generator`."""
        raise NotImplementedError

    def decays(self, name: str, shape: torch.Size) -> bool:
        """Whether weight decay reaches this parameter."""
        return len(shape) == 2 and name.endswith(".weight")

    def rate_scale(self, name: str) -> float:
        """This parameter's learning rate, as a multiple of the schedule's."""
        return 1.0

    def attention_flops(self, ctx_len: int) -> int:
        """The operations that training spends on one token outside the products with weights."""
        return 0

    def kernel(self, device: torch.device) -> str:
        """The name of the sequence-mixing kernel on this device, for the start-up summary."""
        return "torch's fused attention"

    def run_block(self, block: nn.Module, *inputs: Any) -> Any:
        """Call a block, and with `grad_cp` recompute its activations in the backward pass."""
        if self.grad_cp and self.training and torch.is_grad_enabled():
            # The check compares shapes, and ZeRO-3 has emptied the weights again by the time that it runs.
            return checkpoint(block, *inputs, use_reentrant=False, determinism_check="none")
        return block(*inputs)


def whole_shape(parameter: Tensor) -> torch.Size:
    """A parameter's shape, also after ZeRO-3 has replaced its data with an empty tensor."""
    return torch.Size(getattr(parameter, "ds_shape", parameter.shape))

"""The base class of every architecture's network: a plain torch module, with no Lightning in it."""

from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from ..batch import implied_positions
from ..errors import UserError
from .layers.heads import Head, PerToken, Scores
from .state import State, checkpointed

__all__ = ["Head", "Network", "Scores", "State", "whole_shape"]


class Network(nn.Module):
    """Tokens to logits, or tokens and targets to a loss.

    A network is built on the meta device and then materialised tensor by tensor, from `initial_value` or from a file,
    so that no process ever needs all of it. A subclass supplies `blocks`, `head`, `features` and `initial_value`.
    """

    blocks: nn.ModuleList  # The unit of sharding, compilation and activation checkpointing.
    head: Head
    grad_cp = False  # Whether `run_block` uses activation checkpointing.
    is_compiled = False  # Whether its blocks run through `torch.compile`.
    max_positions: int | None = None  # The longest sequence that it can read, if there is a limit.
    counts_padding = False  # Whether a row's left padding counts towards `max_positions`.
    separates_documents = False  # Whether `features` takes `positions`, and lets no document see the one before.
    is_recurrent = False  # Whether its state has a fixed size.
    takes_chunks = False  # Whether it honours `chunk_len`.
    is_capturable = False  # Whether a decoding step, with `State.slot`, can be recorded and replayed.
    chunk_len = 0  # If not 0, a longer sequence is read in chunks of this many tokens.
    compute_type: torch.dtype | None = None  # Set while matrices are cast to it. Every pass is then under autocast.
    transformers_config: Any = None  # The config object of the transformers model that it wraps, if it wraps one.

    def forward(
        self,
        tokens: Tensor,
        targets: Tensor | None = None,
        state: State | None = None,
        last_only: bool = False,
        positions: Tensor | None = None,
        per_token: PerToken = False,
    ) -> Any:
        """Logits [batch, time, vocab] for tokens [batch, time], or `Scores` if there are targets.

        Args:
            tokens: Token ids.
            targets: The token that follows each, or -100.
            state: The KV cache or recurrent state that earlier calls have left. It is advanced.
            last_only: Give the logits of the last token alone.
            positions: Position ids. By default those of the packed batch that the tokens belong to, or else each row
                goes on from `state`.
            per_token: Give the loss at each target, [batch, time], in place of their sum. A `TokenLoss` gives its own.
        """
        if positions is None:
            positions = implied_positions(tokens)
        if positions is None and state is not None and state.positions is not None and not self.is_recurrent:
            positions = state.positions[:, None] + torch.arange(tokens.shape[1], device=tokens.device)
        if positions is not None and not self.separates_documents:
            raise UserError(f"{type(self).__name__} cannot keep the documents of a row apart. Turn data.pack off.")
        arguments, device_type = (tokens, targets, state, last_only, positions, per_token), tokens.device.type
        if self.compute_type is None or torch.is_autocast_enabled(device_type):
            result = self.outputs(*arguments)
        else:
            with torch.autocast(device_type, self.compute_type):
                result = self.outputs(*arguments)
        if state is not None:
            state.position += tokens.shape[1]
            state.positions = None if positions is None else positions[:, -1] + 1
            state.slot = None if state.slot is None else state.slot + 1
        return result

    @property
    def pads_left(self) -> bool:
        """Whether a state can go on from rows whose padding was read as a document before the prompt."""
        return self.separates_documents

    @property
    def shares_prompts(self) -> bool:
        """Whether training can read left-padded prompts once, and go on from copies of the state with gradients."""
        return self.pads_left

    @property
    def is_sharded(self) -> bool:
        """Whether FSDP or ZeRO-3 gathers its weights in each pass, so that all ranks must make the same passes."""
        return is_sharded(self.blocks[0])

    @property
    def holds_logits(self) -> bool:
        """Whether its loss needs all of a batch's logits at once."""
        return not isinstance(self.head, Head)

    def outputs(
        self,
        tokens: Tensor,
        targets: Tensor | None,
        state: State | None,
        last_only: bool,
        positions: Tensor | None,
        per_token: PerToken,
    ) -> Any:
        """What `forward` returns. A network whose logits are more than `head` of its `features` overrides this."""
        hidden = self.features(tokens, state) if positions is None else self.features(tokens, state, positions)
        if last_only:
            hidden = hidden[:, -1:]
        return self.head(hidden, targets, per_token)

    def features(self, tokens: Tensor, state: State | None, positions: Tensor | None = None) -> Tensor:
        """The last hidden state, [batch, time, width]. Only a network that `separates_documents` gets `positions`."""
        raise NotImplementedError

    def initial_value(self, name: str, shape: torch.Size, generator: torch.Generator) -> Tensor:
        """A fresh value, on the CPU, for the parameter or buffer `name`. All randomness comes from `generator`."""
        raise NotImplementedError

    def calls(self, name: str) -> bool:
        """Whether the output depends on calls of this projection, so that an adapter around it has an effect."""
        return True

    def decays(self, name: str, shape: torch.Size) -> bool:
        """Whether weight decay reaches this parameter."""
        return len(shape) == 2 and name.endswith(".weight")

    def rate_scale(self, name: str) -> float:
        """This parameter's learning rate, as a multiple of the schedule's."""
        return 1.0

    def attention_flops(self, ctx_len: int) -> int:
        """The operations that training spends on one token outside the matmuls with weights."""
        return 0

    def kernel(self, device: torch.device) -> str:
        """The name of the sequence-mixing kernel on this device, for the start-up summary."""
        return "torch's fused attention"

    def run_block(self, block: nn.Module, *inputs: Any) -> Any:
        """Call a block. With `grad_cp`, its activations are recomputed in the backward pass."""
        return checkpointed(block, *inputs) if self.grad_cp and self.training else block(*inputs)


def is_sharded(block: nn.Module) -> bool:
    if not (dist.is_available() and dist.is_initialized()):
        return False
    from torch.distributed.fsdp import FSDPModule

    return isinstance(block, FSDPModule) or hasattr(next(block.parameters()), "ds_shape")


def whole_shape(parameter: Tensor) -> torch.Size:
    """A parameter's shape, also after ZeRO-3 has replaced its data with an empty tensor."""
    return torch.Size(getattr(parameter, "ds_shape", parameter.shape))

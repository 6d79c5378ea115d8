"""A batch and its context: all that the data and the models know of each other.

A packed row holds several documents, which must not see each other. The loader's `Batch` says where they lie, and a
model's `loss` runs inside the batch's `BatchContext`. So every model that the loss calls keeps them apart.
"""

import copy
import threading
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from .errors import UserError

IGNORE = -100  # A target that counts in no loss.

Move = Callable[[Tensor], Tensor]


class PackedInputs(Tensor):
    """A packed batch's token ids. They bring their position ids to a model that is called outside any context."""

    positions: Tensor
    __torch_function__ = nn.Parameter.__torch_function__  # As for a parameter, each operation gives a plain tensor.

    @classmethod
    def of(cls, tokens: Tensor, positions: Tensor) -> Tensor:
        if type(tokens) not in (Tensor, cls):  # Another subclass, such as a fake tensor, cannot change its class.
            return tokens
        inputs = tokens.as_subclass(cls)
        inputs.positions = positions
        return inputs

    def __deepcopy__(self, memo: dict[int, Any]) -> Tensor:
        return self.of(self.clone(), copy.deepcopy(self.positions, memo))


class BatchContext:
    """Where a batch's documents and scored targets lie. It is worked out on the host, so that no GPU is waited for.

    `with context:` makes it the current one. `with BatchContext():` sets the current one aside, to read other tokens.

    Attributes:
        positions: The position ids, [batch, time], or None if each row is one document.
        cu_seqlens: On the CPU: the offset of each document in the flattened batch, and the end of the last.
        max_seqlen: The length of the longest of those documents.
        scored: The indices of the targets that are not masked, in the flattened batch.

    The last three are unknown if the batch was put together on an accelerator.
    """

    def __init__(
        self, inputs: Tensor | None = None, targets: Tensor | None = None, positions: Tensor | None = None
    ) -> None:
        self._refer_to(inputs, targets, positions)
        self.host_targets: Tensor | None = None
        self.host_positions: Tensor | None = None
        self.scored: Tensor | None = None
        self.cu_seqlens: Tensor | None = None
        self.max_seqlen = 0
        if targets is not None and targets.is_cpu:
            self.host_targets = targets
            self.scored = (targets.flatten() != IGNORE).nonzero()[:, 0]
        if positions is not None and positions.is_cpu:
            self.host_positions = positions
            starts = positions == 0
            starts[:, 0] = True
            self.cu_seqlens = F.pad(starts.flatten().nonzero()[:, 0], (0, 1), value=positions.numel())
            self.max_seqlen = int(self.cu_seqlens.diff().max())

    def _refer_to(self, inputs: Tensor | None, targets: Tensor | None, positions: Tensor | None) -> None:
        self.inputs, self.targets, self.positions = inputs, targets, positions
        self._versions = _version(targets), _version(positions)

    def describes(self, tensor: Tensor | None) -> bool:
        """Whether this is the batch's own `targets` or `positions`, and is known to be unchanged."""
        for own, version in zip((self.targets, self.positions), self._versions, strict=True):
            if tensor is own:
                return version is not None and version == _version(tensor)
        return False

    def moved(self, inputs: Tensor, targets: Tensor | None, positions: Tensor | None, move: Move) -> "BatchContext":
        """This context for the copies that `move` has made of the batch's tensors."""
        context = copy.copy(self)
        context._refer_to(inputs, targets, positions)
        if self.scored is not None:
            context.scored = move(self.scored)
        return context

    def of_chunk(
        self, inputs: Tensor, targets: Tensor | None, positions: Tensor | None, columns: slice
    ) -> "BatchContext":
        """The context of some columns of these tensors. Its own `inputs`, `targets` and `positions` are the slices."""

        def cut(tensor: Tensor | None) -> Tensor | None:
            return None if tensor is None else tensor[:, columns]

        host_targets = self.host_targets if self.describes(targets) else targets
        host_positions = self.host_positions if self.describes(positions) else positions
        on_host = BatchContext(None, cut(host_targets), cut(host_positions))
        return on_host.moved(
            inputs[:, columns], cut(targets), cut(positions), lambda x: x.to(inputs.device, non_blocking=True)
        )

    def __enter__(self) -> None:
        _thread.contexts.append(self)

    def __exit__(self, *_: object) -> None:
        _thread.contexts.pop()

    def extend_to_backward(self, loss: Tensor) -> None:
        """Be current in the backward pass of `loss` too, where activation checkpointing calls a model again.

        That pass runs after the `with` block, and on CUDA in another thread.
        """

        def begin(_: Tensor) -> None:
            global _backward
            _backward = _backward_pass_id(), self

        if loss.requires_grad:
            loss.register_hook(begin)


class _Thread(threading.local):
    def __init__(self) -> None:
        self.contexts: list[BatchContext] = []


def _version(tensor: Tensor | None) -> int | None:
    """torch's count of the tensor's changes in place. It keeps none for a tensor that was made in inference mode."""
    if tensor is None or torch.compiler.is_compiling() or tensor.is_inference():
        return None
    return tensor._version


def _backward_pass_id() -> int:
    """The number of the backward pass that this thread works on, or -1."""
    return torch._C._current_graph_task_id()


def in_backward_pass() -> bool:
    return _backward_pass_id() != -1


_EMPTY = BatchContext()
_thread = _Thread()
_backward: tuple[int | None, BatchContext] = None, _EMPTY  # The latest backward pass of a loss, and its context.


def current_context() -> BatchContext:
    """The context of the batch whose loss is being computed, or an empty one."""
    if _thread.contexts:
        return _thread.contexts[-1]
    if not torch.compiler.is_compiling() and _backward[0] == _backward_pass_id():
        return _backward[1]
    return _EMPTY


def context_on_host(positions: Tensor) -> BatchContext:
    """A context with the `cu_seqlens` of these position ids. Unless it is the current one, this waits for a GPU."""
    context = current_context()
    if context.describes(positions) and context.cu_seqlens is not None:
        return context
    return BatchContext(positions=positions.cpu())


def implied_positions(tokens: Tensor) -> Tensor | None:
    """The position ids of tokens that were given none: a packed batch's inputs, or an edited copy of them."""
    if isinstance(tokens, PackedInputs):
        return tokens.positions
    context = current_context()
    if context.positions is None or context.inputs is None:
        return None
    remedy = "Pass their own `positions=`. If each row is one document, call the model `with BatchContext():`."
    if tokens.shape != context.inputs.shape:
        raise UserError(
            f"The batch is packed, and its positions {list(context.inputs.shape)} do not fit the tokens "
            f"{list(tokens.shape)} that the model was given. {remedy}"
        )
    equal_rows = (tokens[:, None] == context.inputs.to(tokens.device)).all(2)  # [rows of tokens, rows of the batch]
    in_order = (equal_rows.diagonal() | ~equal_rows.any(1)).all()
    reordered = f"The batch is packed, and the model was given its rows in another order. {remedy}"
    if not tokens.is_cpu or torch.compiler.is_compiling():
        torch._assert_async(in_order, reordered)  # The device checks it, so the host need not wait.
    elif not in_order:
        raise UserError(reordered)
    return context.positions.to(tokens.device)


@dataclass(frozen=True)
class Prompt:
    """A record to sample from.

    Attributes:
        ids: The tokens that a completion follows.
        content: The text, or the list of messages.
        fields: The record's other fields.
        place: Its file and line, for a message.
        seed: Fixes its completions. No two samples of a run have the same.
    """

    ids: list[int]
    content: str | list[dict[str, Any]]
    fields: dict[str, Any]
    place: str
    seed: str


class PromptSet:
    """One rank's prompts for an update, or for a batch of validation. It is no list, which Lightning would copy.

    Attributes:
        rollouts: What the objective has sampled from them, at the update's first micro-batch.
    """

    def __init__(self, prompts: list[Prompt]) -> None:
        self.all = prompts
        self.rollouts: Any = None


@dataclass
class Batch:
    """Rows of tokens to train on or to score. It unpacks and indexes as the pair `(inputs, targets)`.

    Attributes:
        inputs: Token ids, [batch, time].
        targets: The token that follows each input, or -100 where the loss mask leaves it out.
        positions: Position ids: each token's place in its document, [batch, time]. A 0 starts a document, which sees
            nothing before it. None: each row is one document.
        paired: Whether rows 2i and 2i + 1 are the chosen and the rejected answer to one prompt.
        source: The named validation set, or the corpus of a mix, that all of these rows come from.
        prompts: If the rows are prompts to sample from, those of the whole update.
        first_prompt: Which of them is the first row.
        context: Made from the tensors above.
    """

    inputs: Tensor
    targets: Tensor
    positions: Tensor | None = None
    paired: bool = False
    source: str | None = None
    prompts: PromptSet | None = None
    first_prompt: int = 0
    context: BatchContext = field(init=False, repr=False, compare=False)

    def __post_init__(self) -> None:
        if self.positions is not None:
            self.inputs = PackedInputs.of(self.inputs, self.positions)
        self.context = BatchContext(self.inputs, self.targets, self.positions)

    @classmethod
    def of(cls, batch: Any) -> "Batch":
        """A `Batch` or a plain pair, as a `Batch` whose context is that of the tensors that it holds now."""
        if not isinstance(batch, Batch):
            return cls(*batch)
        context = batch.context
        if context.inputs is batch.inputs and context.targets is batch.targets and context.positions is batch.positions:
            return batch
        return replace(batch)

    def to(self, device: torch.device | str | int, **kwargs: Any) -> "Batch":
        """The batch on a device. As with Lightning's transfer of plain tensors, a copy to CUDA is not waited for."""
        kwargs.setdefault("non_blocking", torch.device(device).type == "cuda")
        return self._moved(lambda tensor: tensor.to(device, **kwargs))

    def pin_memory(self) -> "Batch":
        return self._moved(lambda tensor: tensor.contiguous().pin_memory())

    def _moved(self, move: Move) -> "Batch":
        batch = copy.copy(self)
        for name, value in vars(self).items():
            if isinstance(value, Tensor):
                setattr(batch, name, move(value))
        if batch.positions is not None:
            batch.inputs = PackedInputs.of(batch.inputs, batch.positions)
        context = self.context
        if not context.describes(self.targets) or not (self.positions is None or context.describes(self.positions)):
            context = BatchContext(self.inputs, self.targets, self.positions)
        batch.context = context.moved(batch.inputs, batch.targets, batch.positions, move)
        return batch

    def __iter__(self) -> Iterator[Tensor]:
        return iter((self.inputs, self.targets))

    def __len__(self) -> int:
        return 2

    def __getitem__(self, index: Any) -> Any:
        return (self.inputs, self.targets)[index]

"""The one thing that data and models both know."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

IGNORE = -100  # A target that counts in no loss.

_positions = WeakIdKeyDictionary()  # By the identity of a batch's inputs.


@dataclass
class Batch:
    """Rows of tokens to train on or to score. It unpacks and indexes as the pair `(inputs, targets)`.

    Attributes:
        inputs: Token ids, [batch, time].
        targets: The token that follows each input, or -100 where the loss leaves it out.
        positions: Each token's place in its document, [batch, time]. A 0 starts a document, which sees nothing
            before it. None: each row is one document.
        paired: Whether rows 2i and 2i + 1 are the chosen and the rejected answer to one prompt.
        source: The named validation set, or the corpus of a mix, that all of these rows come from.
    """

    inputs: Tensor
    targets: Tensor
    positions: Tensor | None = None
    paired: bool = False
    source: str | None = None

    def __post_init__(self) -> None:
        if self.positions is not None:
            _positions[self.inputs] = self.positions

    @classmethod
    def of(cls, batch: Any) -> "Batch":
        """A `Batch` or a plain pair, as a `Batch`."""
        return replace(batch) if isinstance(batch, Batch) else cls(*batch)

    def to(self, *args: Any, **kwargs: Any) -> "Batch":
        """The batch with `Tensor.to` applied to each of its tensors."""
        return replace(self, **{name: tensor.to(*args, **kwargs) for name, tensor in self._tensors().items()})

    def pin_memory(self) -> "Batch":
        return replace(self, **{name: tensor.contiguous().pin_memory() for name, tensor in self._tensors().items()})

    def _tensors(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if isinstance(value, Tensor)}

    def __iter__(self) -> Iterator[Tensor]:
        return iter((self.inputs, self.targets))

    def __len__(self) -> int:
        return 2

    def __getitem__(self, index: Any) -> Any:
        return (self.inputs, self.targets)[index]


def positions_of(inputs: Tensor) -> Tensor | None:
    """The positions in the batch whose very `inputs` these are. So `model(batch.inputs)` keeps documents apart."""
    return _positions.get(inputs)

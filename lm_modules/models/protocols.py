"""What a strategy or a DataModule may offer to a language model."""

from typing import Any, Protocol, runtime_checkable

from torch import Tensor


@runtime_checkable
class PlacesModel(Protocol):
    """A strategy that gives each rank its part of a model while it fills that."""

    def place_model(self, model: Any) -> None: ...


@runtime_checkable
class OwnsGradients(Protocol):
    """A strategy whose engine keeps the gradients out of the parameters, and clips them itself."""

    def scale_gradients(self, factor: Tensor) -> None:
        """Multiply the gradient of the update that is about to be made."""

    def gradient_norm(self) -> Tensor:
        """The norm of the last update's gradient, before clipping."""


@runtime_checkable
class KnowsTokenizer(Protocol):
    """A DataModule whose tokenizer goes into the model's checkpoints."""

    @property
    def tokenizer_record(self) -> dict[str, Any] | None: ...


@runtime_checkable
class MarksAnswers(Protocol):
    """A DataModule that may score only the answers in its rows, whose accuracy is then worth logging."""

    @property
    def has_answers(self) -> bool: ...

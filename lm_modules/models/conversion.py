"""What the architectures' weight mappings share."""

from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor

from ..errors import UserError

Change = Callable[[Tensor], Tensor]


class Inexpressible(UserError):
    """A model has a setting that the other side of a conversion lacks. The message is a phrase that names it."""


class Converted(Mapping[str, Tensor]):
    """Tensors, some of which are changed as they are read, so that a whole model is never copied at once."""

    def __init__(self, stored: Mapping[str, Tensor], changes: Mapping[str, Change] | None = None) -> None:
        self.stored, self.changes = stored, changes or {}  # A change keeps the shape.

    def __getitem__(self, name: str) -> Tensor:
        tensor = self.stored[name]
        return self.changes[name](tensor) if name in self.changes else tensor

    def __contains__(self, name: object) -> bool:
        return name in self.stored

    def __iter__(self) -> Iterator[str]:
        return iter(self.stored)

    def __len__(self) -> int:
        return len(self.stored)


def unconverted(tensors: Mapping[str, Tensor]) -> Mapping[str, Tensor]:
    """Tensors of the same names and shapes, which cost nothing to look at."""
    return unconverted(tensors.stored) if isinstance(tensors, Converted) else tensors


def replaced(tensors: Mapping[str, Tensor], new: Mapping[str, Tensor]) -> Mapping[str, Tensor]:
    """`tensors | new`, without reading any."""
    if not isinstance(tensors, Converted):
        return {**tensors, **new}
    changes = {name: change for name, change in tensors.changes.items() if name not in new}
    return type(tensors)(replaced(tensors.stored, new), changes)


def rename(name: str, parts: Mapping[str, str], backwards: bool = False) -> str:
    """Replace whole dotted parts of a name, in the table's order: keys by values, or `backwards`."""
    name = f".{name}."
    for old, new in parts.items():
        name = name.replace(f".{new}.", f".{old}.") if backwards else name.replace(f".{old}.", f".{new}.")
    return name[1:-1]


def renamed(tensors: Mapping[str, Tensor], parts: Mapping[str, str], backwards: bool = False) -> dict[str, Tensor]:
    return {rename(name, parts, backwards): tensor for name, tensor in tensors.items()}


def count_blocks(tensors: Mapping[str, Tensor]) -> int:
    """The depth of a network, from its tensors' names."""
    return len({name.split(".")[1] for name in tensors if name.startswith("blocks.")})


def require_values(config: Mapping[str, Any], implemented: Mapping[str, tuple[Any, ...]]) -> None:
    """Refuse a transformers config in which any of these keys has another value. An absent key has an allowed one."""
    for key, values in implemented.items():
        if key in config and config[key] not in values:
            raise Inexpressible(f"{key} = {config[key]!r}")


def require_heads(n_head: Any) -> int:
    """The number of heads, for a file whose shapes cannot tell it."""
    if n_head is None:
        raise UserError(
            "it does not record the number of attention heads. Give that with --model.n_head, or to `load` as n_head."
        )
    if not isinstance(n_head, int) or n_head < 1:
        raise UserError(f"n_head must be a whole number of at least 1, not {n_head!r}.")
    return n_head


def cast(name: str, dtype: torch.dtype, tensor: Tensor) -> Tensor:
    """Floating-point values in another type, unless they would overflow."""
    result = tensor.to(dtype) if tensor.is_floating_point() else tensor
    if result.dtype != tensor.dtype and result.isinf().sum() > tensor.isinf().sum():
        raise UserError(f"{name} has values too large for {dtype}. Choose bfloat16 or float32.")
    return result

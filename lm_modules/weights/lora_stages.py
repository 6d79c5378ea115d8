"""Several stages of LoRA, such as SFT and then DPO, as one adapter on one base model.

Checkpoints and exported adapters store these classes by the names of their fields, so those names cannot change.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor


@dataclass(frozen=True)
class Adapter:
    """What LoRA has changed in a model, by the names of the network's tensors.

    Attributes:
        pairs: For each adapted matrix, LoRA's A [rank, inputs] and B [outputs, rank].
        scale: The factor on every product B A.
        rows: For an embedding or a head, the ids of the trained rows. Their values are in the merged weights.
        whole: The names of the tensors that were trained whole. Their values are in the merged weights.
    """

    pairs: dict[str, tuple[Tensor, Tensor]]
    scale: float
    rows: dict[str, list[int]]
    whole: list[str]

    def on_top_of(self, earlier: "Adapter | None") -> "Adapter":
        """One adapter that does what both do. A sum of two products is one product, whose rank is the sum of theirs."""
        if earlier is None:
            return self
        pairs = {}
        for name in earlier.pairs | self.pairs:
            stages = [stage for stage in (earlier, self) if name in stage.pairs]
            down = torch.cat([stage.pairs[name][0].float() for stage in stages])
            up = torch.cat([stage.scale * stage.pairs[name][1].float() for stage in stages], 1)
            pairs[name] = down, up
        rows = {}
        for name in earlier.rows | self.rows:
            rows[name] = sorted(set(earlier.rows.get(name, []) + self.rows.get(name, [])))
        return Adapter(pairs, 1.0, rows, sorted(set(earlier.whole + self.whole)))


@dataclass(frozen=True)
class BaseModel:
    """Identifies the weights that an adapter was trained on. It is made for sharing, and holds no absolute path.

    Attributes:
        name: A hub name, a URL without its secrets, or a relative path that starts with `./`.
        fingerprint: `LoadedCheckpoint.fingerprint` of the weights.
        architecture: The architecture under whose tensor names the fingerprint was taken.
        step: The number of updates behind the weights, if they were a checkpoint.
    """

    name: str
    fingerprint: str
    architecture: str
    step: int | None = None


@dataclass(frozen=True)
class LoraStages:
    """A base model, and one adapter with all that LoRA has added to it so far."""

    base: BaseModel
    adapter: Adapter | None = None

    def to_dict(self) -> dict[str, Any]:
        """The form that a checkpoint stores."""
        stored: dict[str, Any] = {"base": dict(vars(self.base)), "adapter": None}
        if self.adapter is not None:
            stored["adapter"] = dict(vars(self.adapter))
        return stored

    @classmethod
    def from_dict(cls, stored: Mapping[str, Any]) -> "LoraStages":
        base = BaseModel(**stored["base"])
        if not stored["adapter"]:
            return cls(base)
        return cls(base, Adapter(**stored["adapter"]))

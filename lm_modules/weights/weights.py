"""Opened weights: what a file tells, and the model that it gives."""

import hashlib
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from ..errors import UserError
from ..models import lora
from ..models.conversion import Converted
from ..models.module import TRAINING_SETTINGS, LanguageModel

# Settings that may differ from the file's, since the same weights serve either way.
_FREE = TRAINING_SETTINGS | {"ctx_len", "trust_remote_code"}


@dataclass
class Weights:
    """Weights that are recognised and mapped into memory, but not yet read.

    Attributes:
        origin: The file or folder.
        model_class: The module that runs them.
        settings: The arguments of `model_class` that the file tells.
        tensors: By the network's names.
        tokenizer_record: The tokenizer as plain data, if the file carries one.
        run_dir: The folder of the run that wrote the file, if it still lies there.
    """

    origin: Path
    model_class: type[LanguageModel]
    settings: dict[str, Any]
    tensors: Mapping[str, Tensor]
    tokenizer_record: dict[str, Any] | None = None
    run_dir: Path | None = None

    @property
    def fixed(self) -> frozenset[str]:
        """The names of the settings that cannot change."""
        return frozenset(self.settings) - _FREE

    @cached_property
    def fingerprint(self) -> str:
        """A short hash of the names, the shapes and a sample of each tensor's values. The path plays no part."""
        digest = hashlib.sha256()
        for name, tensor in sorted(self._stored.items()):
            places = torch.linspace(0, tensor.numel() - 1, min(32, tensor.numel()), dtype=torch.float64, device="cpu")
            digest.update(f"{name} {list(tensor.shape)} {tensor.take(places.long()).tolist()}".encode())
        return digest.hexdigest()[:12]

    def build(self, **overrides: Any) -> LanguageModel:
        """The model with these weights. Under the meta device it stays empty, and fills itself when it is placed."""
        if unknown := overrides.keys() - self.model_class.defaults().keys():
            raise UserError(f"{self.origin} is a {self.model_class.__name__}, which has no setting {min(unknown)}.")
        if conflicts := sorted(
            name for name in self.fixed & overrides.keys() if overrides[name] != self.settings[name]
        ):
            found = " and ".join(f"{name} {self.settings[name]}, not {overrides[name]}" for name in conflicts)
            raise UserError(f"The weights in {self.origin} have {found}. Leave out what the weights settle.")
        with torch.device("meta"):
            model = self.model_class(**self.settings | overrides)
        self._check(model)
        model.source, model.tokenizer_record = self.tensors, self.tokenizer_record
        if torch.get_default_device().type != "meta":
            model.materialize()
            model.source = None  # Unmaps the file.
        return model

    @property
    def _stored(self) -> Mapping[str, Tensor]:
        return self.tensors.stored if isinstance(self.tensors, Converted) else self.tensors

    def _check(self, model: LanguageModel) -> None:
        """Nothing may be left at its initial value, reshaped or dropped without a word."""
        state = model.network.state_dict()
        wanted = {lora.plain_name(name): tensor for name, tensor in state.items() if not lora.is_adapter(name)}
        stored = self._stored
        faults = [f"it has no {name}" for name in wanted if name not in stored]
        faults += [f"its {name} has no place" for name in stored if name not in wanted]
        for name in (name for name in wanted if name in stored):
            if stored[name].shape != wanted[name].shape:
                faults.append(f"its {name} is {list(stored[name].shape)}, not {list(wanted[name].shape)}")
            elif wanted[name].is_floating_point() and not _is_plain_float(stored[name]):
                faults.append(f"its {name} is quantized ({stored[name].dtype})")
        if faults:
            more = f", and {len(faults) - 1} more tensors are wrong" if len(faults) > 1 else ""
            raise UserError(
                f"{self.origin} does not fit the {self.model_class.__name__} that it describes: {faults[0]}{more}."
            )


def _is_plain_float(tensor: Tensor) -> bool:
    return tensor.is_floating_point() and tensor.element_size() > 1

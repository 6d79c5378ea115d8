"""`LoadedCheckpoint`, which every format of weights opens as and which builds the model, and its stages of LoRA."""

import hashlib
import textwrap
import warnings
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from ..data.tokenizers.choice import WeightsVocabulary
from ..errors import UserError
from ..models import lora
from ..models.config import Affects
from ..models.conversion import LazyTensors, Settings, Tensors, split_by_prefix, stored_tensors, with_tensors
from ..models.filling import empty, stays_empty
from ..models.module import OWN, LanguageModel
from ..models.registry import ARCHITECTURES

_FINGERPRINT_SAMPLES = 32  # Values of each tensor.


@dataclass(frozen=True)
class Adapter:
    """What LoRA has changed in a model, by the names of the network's tensors.

    Attributes:
        pairs: For each adapted matrix, LoRA's A [rank, inputs] and B [outputs, rank]. For experts, stacks of them.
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
            down = torch.cat([stage.pairs[name][0].float() for stage in stages], -2)
            up = torch.cat([stage.scale * stage.pairs[name][1].float() for stage in stages], -1)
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
    """A base model, and one adapter with all that the stages of LoRA so far, such as SFT and DPO, have added."""

    base: BaseModel
    adapter: Adapter | None = None

    def to_dict(self) -> dict[str, Any]:
        """The form that a checkpoint stores. The names of all three classes' fields are part of it."""
        return {"base": dict(vars(self.base)), "adapter": self.adapter and dict(vars(self.adapter))}

    @classmethod
    def from_dict(cls, stored: Mapping[str, Any]) -> "LoraStages":
        adapter = Adapter(**stored["adapter"]) if stored["adapter"] else None
        return cls(BaseModel(**stored["base"]), adapter)


@dataclass(frozen=True, eq=False)
class LoadedCheckpoint:
    """Weights, with all that their file says about the model. The tensors are memory-mapped, and not yet read.

    Attributes:
        path: The local file or folder.
        model_class: The class that runs the weights.
        settings: The arguments of `model_class` that the file supplies.
        tensors: The network's state dict, with any adapters merged in.
        source: The path, hub name or URL that the user gave.
        run_dir: The folder of the run that wrote the file, if the file is still in it.
        step: The number of updates behind the weights, if they are one of our checkpoints.
        tokenizer_record: The tokenizer as plain data, if the file carries one.
        generation: The settings of transformers' generation_config.json.
        saved_settings: All settings that one of our own files records, also those that a new model does not inherit.
        adapter: What the last stage of LoRA trained, unmerged.
        earlier_stages: What `adapter` was trained on, if the file records that.
        all_stages: What a new adapter on these weights is trained on. It is set only if they were opened for LoRA.
        own_settings: The names of the settings that a user's subclass added.
        extra_tensors: A subclass's tensors outside the network, trained or frozen, by their names in the module.
        own_weights: The names of the `extra_tensors` that were trained.
        passthrough: What the weights came with that the network does not use, such as a vision tower.
        merged_into_nf4: Whether the blocks' matrices are a QLoRA run's: NF4's values, with adapters merged in.
    """

    path: Path
    model_class: type[LanguageModel]
    settings: Settings
    tensors: Tensors
    source: str = ""
    run_dir: Path | None = None
    step: int | None = None
    tokenizer_record: dict[str, Any] | None = None
    generation: Settings = field(default_factory=dict)
    saved_settings: Settings = field(default_factory=dict)
    adapter: Adapter | None = None
    earlier_stages: LoraStages | None = None
    all_stages: LoraStages | None = None
    own_settings: frozenset[str] = frozenset()
    extra_tensors: Tensors = field(default_factory=dict)
    own_weights: frozenset[str] = frozenset()
    passthrough: Tensors = field(default_factory=dict)
    merged_into_nf4: bool = False

    @property
    def vocabulary(self) -> WeightsVocabulary:
        """What `choose_tokenizer` needs to know of these weights."""
        vocab_size = self.settings["vocab_size"]
        usual = self.model_class.spec.converter.tokenizer_by_vocab_size.get(vocab_size)
        guess = {"kind": usual} if usual and not self.tokenizer_record else None
        return WeightsVocabulary(self.tokenizer_record, vocab_size, guess)

    @property
    def fixed_settings(self) -> frozenset[str]:
        """The names of the settings that decide what the weights compute, and so cannot be overridden."""
        free = self.model_class.setting_names(Affects.TRAINING, Affects.SPEED)
        return frozenset(self.settings) - free - self.own_settings

    @cached_property
    def fingerprint(self) -> str:
        """A short hash of each tensor's name, shape and a sample of its values. Runs and adapters store it."""
        tensors = self.tensors
        if type(tensors) is LazyTensors:  # A reordering of rows does not count. Merged adapters, a subclass, do.
            tensors = stored_tensors(tensors)
        tensors = with_tensors(tensors, {OWN + name: self.extra_tensors[name] for name in self.own_weights})
        stored = stored_tensors(tensors)
        digest = hashlib.sha256()
        for name in sorted(tensors):
            tensor = tensors[name]
            if self.adapter and name in self.adapter.pairs:  # Merging gives float32. Hash it in its parts' type.
                _, up = self.adapter.pairs[name]
                tensor = tensor.to(torch.promote_types(stored[name].dtype, up.dtype))
            count = min(_FINGERPRINT_SAMPLES, tensor.numel())
            indices = torch.linspace(0, tensor.numel() - 1, count, dtype=torch.float64, device="cpu").long()
            digest.update(f"{name} {list(tensor.shape)} {tensor.take(indices).tolist()}".encode())
        return digest.hexdigest()[:12]

    def meta_model(self) -> LanguageModel:
        """The model on the meta device, which shows its layers and the tensors' shapes."""
        return build_on_meta(self.model_class, self.settings)

    def build(self, *, partial: bool = False, **overrides: Any) -> LanguageModel:
        """The model with these weights. Under `filling.empty()` it stays empty until a strategy fills it.

        Args:
            partial: Allow more blocks than the file has. A tensor that the file lacks gets its initial value.
            overrides: Settings that complete or replace the file's. One that contradicts the weights is refused.
        """
        self._check_overrides(overrides, partial)
        if overrides.get("frozen_dtype") == "nf4" and overrides.get("lora_rank"):
            overrides["frozen_rank"] = self._rank_beside_nf4()
        with empty():
            model = self.model_class(**{**self.settings, **overrides})
        self._check_network(model, partial)
        self._check_own_weights(model)

        shapes = {name: tensor.shape for name, tensor in model.state_dict().items()}
        extra = {name: tensor for name, tensor in self.extra_tensors.items() if shapes.get(name) == tensor.shape}
        model.source = with_tensors(self.tensors, {OWN + name: tensor for name, tensor in extra.items()})
        model.tokenizer_record = self.vocabulary.default_record
        model.generation = dict(self.generation)
        model.passthrough = dict(self.passthrough)
        if self.all_stages and model.config.lora_rank:
            model.earlier_stages = self.all_stages.to_dict()
        parts = {name: part for name, part in model.named_modules() if isinstance(part, LanguageModel)}
        for name, part in parts.items():
            # A second model, such as a teacher, is restored if the constructor loaded nothing and the file has it all.
            saved, _ = split_by_prefix(extra, f"{name}.network.")
            if part.source is None and saved.keys() == part.network.state_dict().keys():
                part.source = saved
        if not stays_empty():
            for part in parts.values():
                part.materialize()
                part.source = None  # Unmaps the file.
        return model

    def _rank_beside_nf4(self) -> int:
        """The rank of all stages of LoRA so far. Quantising the merged weights would round those away."""
        adapter = self.all_stages and self.all_stages.adapter
        if adapter:
            return max((up.shape[-1] for _, up in adapter.pairs.values()), default=0)
        if self.merged_into_nf4:
            raise UserError(
                f"{self.path} is a QLoRA run that was merged, and frozen_dtype nf4 would round its training away. "
                "Give that run's folder, a checkpoint or its peft adapter, or use lora.yaml."
            )
        return 0

    def _check_overrides(self, overrides: Mapping[str, Any], partial: bool) -> None:
        unknown = overrides.keys() - self.model_class.defaults().keys()
        if unknown:
            raise UserError(f"{self.path} is a {self.model_class.__name__}, which has no setting {min(unknown)}.")
        conflicts = []
        for name in sorted(self.fixed_settings & overrides.keys()):
            if overrides[name] != self.settings[name] and not (partial and name == "n_layer"):
                conflicts.append(f"{name} {self.settings[name]}, not {overrides[name]}")
        if conflicts:
            raise UserError(
                f"The weights in {self.path} have {' and '.join(conflicts)}. Leave out what the weights settle."
            )

    def _check_network(self, model: LanguageModel, partial: bool) -> None:
        """Refuse weights that would leave a tensor at its initial value, or have one reshaped or dropped."""
        state = model.network.state_dict()
        wanted = lora.plain_shapes(model.network)
        stored = stored_tensors(self.tensors)
        faults = []
        for name in wanted:
            if name not in stored and not partial and not model.spec.converter.is_optional(name, self.settings):
                faults.append(f"it has no {name}")
        for name, tensor in stored.items():
            is_plain_float = tensor.is_floating_point() and tensor.element_size() > 1
            if name not in wanted:
                faults.append(f"its {name} has no place")
            elif tensor.shape != wanted[name]:
                faults.append(f"its {name} is {list(tensor.shape)}, not {list(wanted[name])}")
            elif (name not in state or state[name].is_floating_point()) and not is_plain_float:
                faults.append(f"its {name} is quantized ({tensor.dtype})")
        if faults:
            more = f", and {len(faults) - 1} more tensors are wrong" if len(faults) > 1 else ""
            class_name = self.model_class.__name__
            raise UserError(f"{self.path} does not fit the {class_name} that it describes: {faults[0]}{more}.")

    def _check_own_weights(self, model: LanguageModel) -> None:
        """Refuse a subclass's trained tensor of the wrong shape, and warn of those that either side lacks."""
        state = model.state_dict()
        class_name = self.model_class.__name__
        for name in sorted(self.own_weights & state.keys()):
            found, wanted = list(self.extra_tensors[name].shape), list(state[name].shape)
            if found != wanted:
                raise UserError(f"{self.path} does not fit this {class_name}: its {name} is {found}, not {wanted}.")
        dropped = self.own_weights - state.keys()
        if dropped:
            warnings.warn(
                f"{self.path} loads without the trained {_first_few(dropped)}, for which {class_name} has no place. To "
                "keep that, name the class that was trained with --model.class_path, or to `load` as model_class.",
                stacklevel=2,
            )
        fresh = model.own_weights().keys() - self.own_weights
        if fresh:
            warnings.warn(f"{self.path} has no {_first_few(fresh)}, which {class_name} starts afresh.", stacklevel=2)


def build_on_meta(model_class: type[LanguageModel], settings: Settings) -> LanguageModel:
    """A model without values. Building it leaves the run's random numbers as they were."""
    with empty(), torch.random.fork_rng(devices=[]):
        return model_class(**settings)


def architectures(wanted: type[LanguageModel] | None = None) -> dict[str, type[LanguageModel]]:
    """The package's model classes by their architectures' names, after `wanted` if it brings another architecture."""
    return {model_class.spec.name: model_class for model_class in (wanted, *ARCHITECTURES.values()) if model_class}


def _first_few(names: Iterable[str]) -> str:
    return textwrap.shorten(", ".join(sorted(names)), width=120, placeholder=" …")

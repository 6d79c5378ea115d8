"""A model's settings: a frozen dataclass whose fields hold their default, their help and what they affect."""

import functools
import inspect
import math
import re
from collections.abc import Callable, Mapping
from dataclasses import MISSING, dataclass, field, fields
from enum import Enum, auto
from inspect import Parameter
from typing import Annotated, Any, Literal, get_args, get_origin, get_type_hints

import torch

from ..errors import UserError
from .objective import Objective, json_values

MOST_LAYERS = 2048  # Even without values, each takes some milliseconds to build.
MOST_EXPERTS = 16_384
MOST_LABELS = 100_000  # transformers names each.
LARGEST_SIZE = 2**24  # Of any other count, such as a width, the vocabulary or the positions.

# By the usual endings of the keys, since each family of models has names of its own.
_LIMITS = {
    re.compile(r"(^|_)(layers?|blocks)$"): MOST_LAYERS,
    re.compile(r"(^|_)experts$"): MOST_EXPERTS,
    re.compile(r"(^|_)labels$"): MOST_LABELS,
    re.compile(r"(^|_)(size|dim|embd|heads?|positions|embeddings|ctx|inner|ffn)$|^d_"): LARGEST_SIZE,
}
_TORCH_OPTIMIZERS = {name.lower(): name for name, member in vars(torch.optim).items() if isinstance(member, type)}
_UNFIT_OPTIMIZERS = {"LBFGS": "evaluates each batch several times", "SparseAdam": "takes only sparse gradients"}


class Affects(Enum):
    """What a setting changes, and so when it may change."""

    WEIGHTS = auto()  # The function that the weights compute. Weights that exist settle it.
    TRAINING = auto()  # How they are trained. A new run may choose it anew.
    SPEED = auto()  # Only speed and memory. A run may change it when it resumes.


WEIGHTS, TRAINING, SPEED = Affects

# Types for a config's fields, each with its range: in words, and as a test. A `Literal` is checked too.
Count = Annotated[int, "at least 1", lambda value: value >= 1]
CountOrOff = Annotated[int, "0 (off) or more", lambda value: value >= 0]
Positive = Annotated[float, "above 0", lambda value: 0 < value < math.inf]
NotNegative = Annotated[float, "at least 0", lambda value: value >= 0]
Share = Annotated[float, "at least 0 and below 1", lambda value: 0 <= value < 1]


def setting(default: Any, help: str, affects: Affects = WEIGHTS, inherited: bool = True, stored: bool = True) -> Any:
    """A field of a config. A plain dataclass field is a setting too: it affects the weights and has no help.

    Args:
        default: None also stands for a value that the config works out from the others.
        help: What `--help` says.
        affects: What the setting changes.
        inherited: Whether a model that is loaded from a run's weights takes the value of that run.
        stored: Whether checkpoints record it. A shorthand for other settings is not stored.
    """
    metadata = {"help": help, "affects": affects, "inherited": inherited, "stored": stored}
    return field(default=default, metadata=metadata)


def run_setting(default: Any, help: str, affects: Affects = TRAINING) -> Any:
    """A setting that belongs to one run, and that its weights do not pass on."""
    return setting(default, help, affects, inherited=False)


@dataclass(frozen=True, kw_only=True)
class ModelConfig:
    """The settings of every model. An architecture's config adds its own, and checks them in `__post_init__`."""

    vocab_size: Count = setting(0, "The number of token ids. On the command line, 0 takes it from data or weights.")
    ctx_len: Count = setting(1024, "The sequence length. The command line takes it from the data.", TRAINING)
    weight_decay: NotNegative = setting(0.1, "The weight decay, which reaches matrices only.", TRAINING)
    betas: tuple[float, float] = setting((0.9, 0.95), "Adam's two averaging factors.", TRAINING)
    adam_eps: NotNegative = setting(1e-8, "Adam's epsilon.", TRAINING)
    optimizer: str | dict[str, Any] = setting(
        "adamw",
        "`adamw`; `adamw8bit`, with its state in 8 bits; `muon`, for the blocks' matrices beside AdamW for the rest; "
        "or any optimiser's `class_path` and `init_args`.",
        TRAINING,
    )
    grad_cp: bool = setting(False, "Activation checkpointing: recompute each block in the backward pass.", SPEED)
    compile: bool = run_setting(
        False, "Run the blocks through `torch.compile`. `fit` does for a long run on a GPU.", SPEED
    )
    lora_rank: CountOrOff = run_setting(0, "Freeze the weights and train LoRA adapters of this rank. 0 is off.")
    lora_alpha: Positive = run_setting(16.0, "The adapters' output is scaled by `lora_alpha / lora_rank`.")
    lora_targets: list[str] | None = run_setting(
        None, "The projections that get adapters, by the ends of their names. By default, all in the blocks."
    )
    lora_dropout: Share = run_setting(0.0, "The share of an adapter's input that training drops.")
    frozen_dtype: Literal["bfloat16", "nf4"] = run_setting(
        None, "Store the blocks' frozen matrices rounded: as `bfloat16`, or in 4 bits as `nf4`, which is QLoRA."
    )
    frozen_rank: CountOrOff = run_setting(
        0, "With `nf4`, the rank of the earlier stages of LoRA that stay beside the matrices. The weights set it."
    )
    added_tokens: list[str] | None = run_setting(
        None, "Strings to add to the tokenizer of the weights, each as one token with an embedding of its own."
    )
    objective: Literal["lm", "dpo"] | Objective = run_setting(
        "lm",
        "`lm` predicts each next token. `dpo` learns from a chosen and a rejected answer. Or any `Objective`, such as "
        "those of grpo.yaml and distill.yaml.",
    )
    dpo_beta: Positive = run_setting(0.1, "How strongly DPO holds the model to the weights that it started from.")
    lora_tokens: list[int] | Literal["auto"] = run_setting(
        "auto",
        "The ids whose rows of the embedding and the head train beside the adapters. On the command line, `auto` takes "
        "those of the data's tokens that the weights never learnt.",
    )
    allow_bf16_true: bool = run_setting(
        False, "Train bfloat16 weights that have no float32 copy, though small updates are lost to rounding.", SPEED
    )

    def __post_init__(self) -> None:
        self.resolve(betas=tuple(self.betas), optimizer=check_optimizer(self.optimizer), grad_cp=bool(self.grad_cp))
        hints = get_type_hints(type(self), include_extras=True)
        for each in fields(self):
            value = getattr(self, each.name)
            if value is not None or each.default is not None:
                _check_range(each.name, value, hints[each.name])
        if len(self.betas) != 2 or not all(0 <= beta < 1 for beta in self.betas):
            raise UserError(f"betas must be two numbers from 0 up to 1, not {list(self.betas)}.")
        given = [
            name for name in ("lora_targets", "lora_dropout", "frozen_dtype", "frozen_rank") if getattr(self, name)
        ]
        ids, size = self.lora_tokens, self.vocab_size
        if ids not in ("auto", []):
            given.append("lora_tokens")
            are_ids = isinstance(ids, list) and all(type(token) is int and 0 <= token < size for token in ids)
            if not are_ids or len(set(ids)) != len(ids):
                raise UserError(
                    f"lora_tokens must be auto, or a list of different token ids below {size:,}, not {ids!r}."
                )
        if given and not self.lora_rank:
            raise UserError(f"{given[0]} is a setting of LoRA, which is off. Set lora_rank, or add --config lora.yaml.")
        if "lora_tokens" in given and self.added_tokens:
            raise UserError("With added_tokens, all rows of the embedding and the head train. Leave lora_tokens out.")

    def resolve(self, **values: Any) -> None:
        """For `__post_init__` alone: give fields their final values."""
        for name, value in values.items():
            object.__setattr__(self, name, value)

    def resolve_defaults(self, **values: Any) -> None:
        """As `resolve`, for those of the fields that are None."""
        self.resolve(**{name: value for name, value in values.items() if getattr(self, name) is None})

    def to_dict(self) -> dict[str, Any]:
        """The settings as checkpoints store them."""
        names = [each.name for each in fields(self) if each.metadata.get("stored", True)]
        return {name: getattr(self, name) for name in names} | {"betas": list(self.betas)}


def _check_range(name: str, value: Any, hint: Any) -> None:
    arguments = get_args(hint)
    if get_origin(hint) is Literal and value not in arguments:
        choices = " or ".join(", ".join(map(str, arguments)).rsplit(", ", 1))
        raise UserError(f"{name} must be {choices}, not {value!r}.")
    if get_origin(hint) is Annotated and callable(arguments[-1]) and not arguments[-1](value):
        raise UserError(f"{name} must be {arguments[1]}, not {value}.")


def takes_settings(config_class: type[ModelConfig]) -> Callable[[Callable[..., None]], Callable[..., None]]:
    """Decorate a constructor with `**settings`, so that its signature and its docstring list the config's fields.

    That is where `help` and jsonargparse look, and so how each field becomes a flag. The fields that the config's own
    class declares may also be given by position.
    """
    hints, declared = get_type_hints(config_class), list(inspect.get_annotations(config_class))
    parameters = {}
    for each in fields(config_class):
        parameter = Parameter(each.name, Parameter.KEYWORD_ONLY, annotation=hints[each.name])
        default = each.default if each.default_factory is MISSING else each.default_factory()
        if default is None:
            parameter = parameter.replace(annotation=hints[each.name] | None)
        if default is not MISSING:
            parameter = parameter.replace(default=default)
        parameters[each.name] = parameter
    lines = [f"    {each.name}: {each.metadata.get('help', '')}" for each in fields(config_class)]

    def decorate(init: Callable[..., None]) -> Callable[..., None]:
        own = [each for each in inspect.signature(init).parameters.values() if each.name not in parameters]
        optional = [name for name in declared if parameters[name].default is not Parameter.empty]
        by_position = [parameters[name].replace(kind=Parameter.POSITIONAL_OR_KEYWORD) for name in optional]
        by_name = [parameter for name, parameter in parameters.items() if name not in optional]
        signature = inspect.Signature(sorted(own + by_position + by_name, key=lambda parameter: parameter.kind))
        names = list(signature.parameters)[1:]

        @functools.wraps(init)
        def __init__(self: Any, *args: Any, **settings: Any) -> None:
            signature.bind(self, *args, **settings)  # Refuses too many arguments, or one that is given twice.
            init(self, **dict(zip(names, args, strict=False)), **settings)

        __init__.__signature__ = signature  # type: ignore[attr-defined]
        __init__.__doc__ = "\n".join(["Build the model.", "", "Args:", *lines])
        return __init__

    return decorate


def records_arguments(init: Callable[..., None]) -> Callable[..., None]:
    """Decorate a subclass's constructor, so that its own arguments become settings, as far as JSON can hold them."""
    signature = inspect.signature(init)
    names = [parameter.name for parameter in constructor_parameters(init)]

    @functools.wraps(init)
    def __init__(self: Any, *args: Any, **kwargs: Any) -> None:
        given = signature.bind(self, *args, **kwargs)
        given.apply_defaults()
        in_config = {each.name for each in fields(self.spec.config)}
        own = {name: given.arguments[name] for name in names if name not in in_config}
        self._arguments = json_values(own) | self._arguments  # The outermost constructor's value counts.
        init(self, *args, **kwargs)

    return __init__


def constructor_parameters(init: Callable[..., None]) -> list[Parameter]:
    """A constructor's parameters, without `self`, `*args` and `**kwargs`."""
    parameters = list(inspect.signature(init).parameters.values())[1:]
    return [each for each in parameters if each.kind not in (each.VAR_POSITIONAL, each.VAR_KEYWORD)]


def check_optimizer(value: Any) -> str | dict[str, Any]:
    """The `optimizer` setting in its one form: a name of ours, or a class path with its arguments."""
    if value in ("adamw", "adamw8bit", "muon"):
        return value
    choice = dict(value) if isinstance(value, Mapping) else {"class_path": value}
    path = choice.pop("class_path", None)
    arguments = choice.pop("init_args", None) or {}
    if choice or not isinstance(path, str) or not isinstance(arguments, Mapping):
        raise UserError(f"optimizer must be adamw, adamw8bit, muon, or a class_path with its init_args, not {value!r}.")
    if "." not in path:
        if path.lower() not in _TORCH_OPTIMIZERS:
            raise UserError(
                f"There is no optimizer {path}. Choose adamw, adamw8bit, muon, one of torch.optim, or a class path."
            )
        path = f"torch.optim.{_TORCH_OPTIMIZERS[path.lower()]}"
    name = path.rpartition(".")[2]
    if path.startswith("torch.optim.") and name in _UNFIT_OPTIMIZERS:
        raise UserError(f"The optimizer {path} {_UNFIT_OPTIMIZERS[name]}, so it cannot train this model.")
    return {"class_path": path, "init_args": dict(arguments)}


def check_sizes(config: Mapping[str, Any], where: str) -> None:
    """Refuse NaN or an absurd count in a file's settings, ours or transformers', before anything is built."""
    for key, value in config.items():
        if isinstance(value, Mapping):
            check_sizes(value, where)
        elif isinstance(value, float) and math.isnan(value):
            raise UserError(f"{where} has {key} = NaN, which is no number.")
        elif isinstance(value, int | float):
            for pattern, limit in _LIMITS.items():
                if value > limit and pattern.search(str(key)):
                    raise UserError(f"{where} has {key} = {value}, and the limit is {limit:,}.")

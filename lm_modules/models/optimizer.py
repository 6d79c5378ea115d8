"""Parameter groups, and the optimiser over them."""

import inspect
from collections import defaultdict
from collections.abc import Callable, Iterable
from pkgutil import resolve_name
from typing import Any

import torch
from torch import nn
from torch.optim import AdamW, Optimizer

from ..errors import UserError
from ..ops.nf4 import require_bitsandbytes
from .config import ModelConfig
from .lora import plain_name
from .muon import Muon
from .network import Network, whole_shape

DEFAULT_LR = 6e-4  # Without a schedule. `LRSchedule` keeps only the ratios between groups.

Group = dict[str, Any]


def base_lr(config: ModelConfig) -> float:
    """The learning rate before any schedule."""
    return _init_args(config).get("lr", DEFAULT_LR)


def _init_args(config: ModelConfig) -> dict[str, Any]:
    return {} if isinstance(config.optimizer, str) else config.optimizer["init_args"]


def check_trained_dtype(dtype: torch.dtype, config: ModelConfig) -> None:
    """Refuse to let an optimiser update 16-bit weights that have no float32 copy."""
    if dtype == torch.float16:
        raise UserError("In pure fp16 the optimiser's state underflows. Use --trainer.precision 16-mixed.")
    if dtype == torch.bfloat16 and not config.allow_bf16_true:
        raise UserError(
            "In pure bfloat16 (bf16-true), an update below 0.2% of a weight is lost to rounding, so many weights "
            "never move. Use --trainer.precision bf16-mixed, which keeps only the weights that train in float32. "
            "For an optimiser that makes up for rounding, add --model.allow_bf16_true true."
        )


def build_optimizer(
    network: Network,
    config: ModelConfig,
    fused: bool = True,
    lr: float = DEFAULT_LR,
    others: Iterable[tuple[str, nn.Parameter]] = (),
) -> Optimizer:
    """The optimiser that the config chooses, over the trainable parameters of the network and `others`."""
    muon_groups, groups = _parameter_groups(network, config, lr, others)
    adam: dict[str, Any] = {"betas": config.betas, "eps": config.adam_eps}
    if not isinstance(config.optimizer, str):
        return _named_optimizer(config.optimizer["class_path"], groups, _init_args(config), adam)
    if config.optimizer == "adamw8bit":
        require_bitsandbytes("The optimizer adamw8bit")
        from .adamw8bit import AdamW8bit

        return AdamW8bit(groups, **adam)
    parts: list[Optimizer] = []
    if muon_groups:
        parts.append(Muon(muon_groups))
    if groups:
        parts.append(AdamW(groups, **adam, fused=fused or None))
    optimizer = parts[0] if len(parts) == 1 else JointOptimizer(parts)
    if fused and not muon_groups:
        optimizer.register_load_state_dict_pre_hook(_stay_fused)
    return optimizer


def _stay_fused(optimizer: Optimizer, state_dict: dict[str, Any]) -> dict[str, Any]:
    """A checkpoint's groups may say otherwise. fp16's loss scaler would still count on the fused step."""
    return state_dict | {"param_groups": [group | {"fused": True} for group in state_dict["param_groups"]]}


def _parameter_groups(
    network: Network, config: ModelConfig, lr: float, others: Iterable[tuple[str, nn.Parameter]]
) -> tuple[list[Group], list[Group]]:
    """The groups that Muon trains, and the rest. Checkpoints depend on their order."""
    weight_decay = _init_args(config).get("weight_decay", config.weight_decay)
    in_blocks = set(network.blocks.parameters())
    in_network = set(network.parameters())  # FSDP shards only these, and a fused group cannot hold both kinds.
    members: dict[tuple[bool, bool, float, bool], list[tuple[str, nn.Parameter]]] = defaultdict(list)
    for name, parameter in [*network.named_parameters(), *others]:
        if parameter.requires_grad:
            decays = network.decays(plain_name(name), whole_shape(parameter))
            uses_muon = config.optimizer == "muon" and decays and parameter.ndim == 2 and parameter in in_blocks
            members[uses_muon, decays, network.rate_scale(name), parameter in in_network].append((name, parameter))

    groups: dict[bool, list[Group]] = {True: [], False: []}
    # Groups at the schedule's own learning rate come first, since logs show the first group's.
    for key in sorted(members, key=lambda key: key[2] != 1):
        uses_muon, decays, scale, _ = key
        group = {"params": members[key], "lr": lr * scale, "weight_decay": weight_decay if decays else 0.0}
        groups[uses_muon].append(group)
    return groups[True], groups[False]


def _named_optimizer(path: str, groups: list[Group], arguments: dict[str, Any], adam: dict[str, Any]) -> Optimizer:
    """An optimiser by its class path. It is imported only here, when a run trains, and never by loading weights."""
    try:
        optimizer_class = resolve_name(path)
    except (ImportError, AttributeError, ValueError):
        optimizer_class = None
    if not (isinstance(optimizer_class, type) and issubclass(optimizer_class, Optimizer)):
        raise UserError(f"The optimizer {path} is no subclass of torch.optim.Optimizer that can be imported.")
    if adam.keys() <= inspect.signature(optimizer_class).parameters.keys():
        arguments = adam | arguments
    try:
        optimizer = optimizer_class(groups, **arguments)
    except (TypeError, ValueError) as error:
        raise UserError(f"The optimizer {path} refuses its settings: {error}") from error
    if "weight_decay" not in optimizer.defaults and any(group["weight_decay"] for group in groups):
        raise UserError(f"The optimizer {path} has no weight decay. Set model.weight_decay to 0.")
    return optimizer


class JointOptimizer(Optimizer):
    """Several optimisers over separate parameters, as the one that Lightning's automatic optimisation needs."""

    def __init__(self, parts: list[Optimizer]) -> None:
        super().__init__([group for part in parts for group in part.param_groups], {})
        self.parts = parts

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        loss = closure() if closure else None
        groups = iter(self.param_groups)
        for part in self.parts:
            # Loading a checkpoint replaces the groups and the state, so the parts borrow them for each step.
            part.param_groups = [next(groups) for _ in part.param_groups]
            part.state = self.state
            part.step()
        return loss

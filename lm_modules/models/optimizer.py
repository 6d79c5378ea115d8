"""Parameter groups, and the optimiser over them."""

from collections import defaultdict
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import nn
from torch.optim import AdamW, Optimizer

from .lora import plain_name
from .network import Network, whole_shape

RATE = 6e-4  # Without a schedule. `LRSchedule` keeps only the ratios between groups.


def build_optimizer(network: Network, settings: Mapping[str, Any], fused: bool = True) -> Optimizer:
    """AdamW, or Muon for the blocks' matrices beside AdamW for the rest, over the trainable parameters."""
    in_blocks = set(network.blocks.parameters()) if settings["optimizer"] == "muon" else set()
    members: dict[tuple[bool, bool, float], list[tuple[str, nn.Parameter]]] = defaultdict(list)
    for name, parameter in network.named_parameters():
        if parameter.requires_grad:
            is_matrix = network.decays(plain_name(name), whole_shape(parameter))
            uses_muon = is_matrix and parameter.ndim == 2 and parameter in in_blocks
            members[uses_muon, is_matrix, network.rate_scale(name)].append((name, parameter))

    def groups(for_muon: bool) -> list[dict[str, Any]]:
        # Groups at the schedule's own rate come first, since logs show the first group's.
        return [
            {"params": params, "lr": RATE * scale, "weight_decay": settings["weight_decay"] if decays else 0.0}
            for (uses_muon, decays, scale), params in sorted(members.items(), key=lambda item: item[0][2] != 1)
            if uses_muon == for_muon
        ]

    parts: list[Optimizer] = []
    if groups(for_muon=True):
        # Scaled so that AdamW's rate and decay suit Muon too.
        parts.append(torch.optim.Muon(groups(for_muon=True), adjust_lr_fn="match_rms_adamw"))
    if groups(for_muon=False):
        beta1, beta2 = settings["betas"]
        parts.append(AdamW(groups(for_muon=False), betas=(beta1, beta2), eps=settings["adam_eps"], fused=fused or None))
    return parts[0] if len(parts) == 1 else Joint(parts)


class Joint(Optimizer):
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

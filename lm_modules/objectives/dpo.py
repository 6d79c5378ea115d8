"""Direct preference optimisation (Rafailov et al., 2023)."""

from collections.abc import Mapping
from typing import Any

import torch.nn.functional as F
from torch import Tensor, nn

from ..batch import IGNORE, Batch
from ..errors import UserError
from ..models.module import LanguageModel
from ..models.network import Scores
from ..models.objective import Objective
from .reference import reference_modules, reference_network


class DPO(Objective):
    """Learns to prefer each chosen answer to its rejected one. The loss is summed over the pairs.

    An answer's reward is `beta` times the log of how much likelier the model makes it than the reference does. The
    reference is a frozen copy of the first weights, or under LoRA the model without its adapters.

    Args:
        beta: How strongly the model is held to the reference. It is the model's setting `dpo_beta`.
    """

    data_form = "pairs"
    uses_dropout = False
    constant_modules = ("reference",)

    def __init__(self, beta: float = 0.1) -> None:
        self.beta = beta

    def extra_modules(self, model: LanguageModel) -> dict[str, nn.Module]:
        return reference_modules(model)

    def loss(self, model: LanguageModel, batch: Batch) -> Scores:
        if not batch.paired or batch.positions is not None or len(batch.inputs) % 2:
            raise UserError(
                "model.objective dpo needs one answer a row, each chosen one followed by its rejected one. "
                "Give records with `chosen` and `rejected`, with data.pairs true and data.pack false, as dpo.yaml does."
            )
        reference = self.reference_log_probs(model, batch).sum(1)
        policy = model.log_probs(batch.inputs, batch.targets).sum(1)
        rewards = self.beta * (policy - reference)
        chosen, rejected = rewards.view(-1, 2).unbind(1)
        margin = chosen - rejected

        # A rank that has run out of pairs gets one whose targets are all masked.
        counted = (batch.targets != IGNORE).any(1).view(-1, 2).any(1)
        count = counted.sum()
        values = {"chosen_reward": chosen, "rejected_reward": rejected, "margin": margin, "accuracy": margin > 0}
        metrics = {name: (value.detach() * counted).sum() / count.clamp(min=1) for name, value in values.items()}
        return Scores((-F.logsigmoid(margin) * counted).sum(), metrics=metrics, count=count)

    def reference_log_probs(self, model: LanguageModel, batch: Batch) -> Tensor:
        """Each target's log-probability under the reference, [batch, time]."""
        with reference_network(model) as network:
            return -network(batch.inputs, batch.targets, per_token=True).loss

    @classmethod
    def from_settings(cls, settings: Mapping[str, Any]) -> "DPO":
        return cls(settings["dpo_beta"])

    def settings(self) -> dict[str, Any]:
        if type(self) is not DPO:  # A subclass is recorded under its own name.
            return super().settings() | {"dpo_beta": self.beta}
        return {"objective": "dpo", "dpo_beta": self.beta}

"""The objectives that a setting can choose. Any other is a subclass's own `loss`."""

from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor

from ..batch import IGNORE, Batch
from ..errors import UserError
from .network import Scores

LogProbs = Callable[[Tensor, Tensor], Tensor]  # From inputs and targets to each target's log-probability.


def preference_loss(batch: Batch, policy: LogProbs, reference: LogProbs, beta: float) -> Scores:
    """DPO (Rafailov et al., 2023), summed over the batch's pairs.

    An answer's reward is `beta` times the log of how much likelier the policy makes it than the reference does.
    """
    if not batch.paired or batch.positions is not None or len(batch.inputs) % 2:
        raise UserError(
            "model.objective dpo needs one answer a row, each chosen one followed by its rejected one. "
            "Give records with `chosen` and `rejected`, with data.pairs true and data.pack false, as dpo.yaml does."
        )
    with torch.no_grad():
        before = reference(batch.inputs, batch.targets).sum(1)
    chosen, rejected = (beta * (policy(batch.inputs, batch.targets).sum(1) - before)).view(-1, 2).unbind(1)
    margin = chosen - rejected
    real = (batch.targets != IGNORE).any(1).view(-1, 2).any(1)  # A rank that has run out of pairs gets a masked one.
    count = real.sum()
    values = {"chosen_reward": chosen, "rejected_reward": rejected, "margin": margin, "accuracy": margin > 0}
    metrics = {name: (value.detach() * real).sum() / count.clamp(min=1) for name, value in values.items()}
    return Scores((-F.logsigmoid(margin) * real).sum(), metrics=metrics, count=count)

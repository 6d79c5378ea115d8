"""The language-model loss, for pretraining and supervised fine-tuning (SFT)."""

from typing import Any

from ..batch import Batch
from ..models.module import LanguageModel
from ..models.network import Scores
from ..models.objective import Objective


class NextToken(Objective):
    """The cross-entropy of each target that is not masked. It never holds all the logits."""

    def loss(self, model: LanguageModel, batch: Batch) -> Scores:
        return model.network(batch.inputs, batch.targets, positions=batch.positions)

    @property
    def reports_likelihood(self) -> bool:
        return type(self).loss is NextToken.loss

    def settings(self) -> dict[str, Any]:
        if type(self) is not NextToken:  # A subclass is recorded under its own name.
            return super().settings()
        return {"objective": "lm"}

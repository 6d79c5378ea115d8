"""Running the model that a Trainer trains, on all of its ranks."""

from collections.abc import Callable, Sequence
from typing import TypeVar

from pytorch_lightning import Trainer

from ..callbacks._shared.ranks import from_all, largest
from ..errors import UserError
from ..models.module import LanguageModel
from ..models.network import State
from .reading import read

Item = TypeVar("Item")
Result = TypeVar("Result")


class Lockstep:
    """Divides work between the replicas of a model. Every rank makes the same calls to this.

    Sharded weights are gathered in each pass through the network, so all ranks must make the same number of passes.
    They agree before each pass that someone still has work, and a rank that has none reads a token for company.
    """

    def __init__(self, trainer: Trainer, model: LanguageModel) -> None:
        self.trainer, self.model = trainer, model
        # The ranks that split a replica's matrices have the same number here, and so the same work.
        layout = trainer.distributed_sampler_kwargs or {"rank": 0, "num_replicas": 1}
        self._replica, self._replicas = layout["rank"], layout["num_replicas"]

    def divide(
        self, work: Callable[[list[Item]], list[Result]], items: Sequence[Item], groups: Sequence[int]
    ) -> list[Result]:
        """`work(items)`, where one replica does all the items of a group. Any rank's `UserError` is raised on all."""
        own = [index for index, group in enumerate(groups) if group % self._replicas == self._replica]
        outcome: dict[int, Result] | UserError
        with self.trainer.precision_plugin.forward_context():
            with self.model.network.register_forward_pre_hook(self._announce, prepend=True):
                try:
                    outcome = dict(zip(own, work([items[index] for index in own]), strict=True))
                except UserError as error:
                    outcome = error
            while largest(self.trainer, 0):
                read(self.model, [[0]], State())
        results: dict[int, Result] = {}
        for share in from_all(self.trainer, outcome):
            if isinstance(share, UserError):
                raise share
            results = share | results
        return [results[index] for index in range(len(items))]

    def _announce(self, *_: object) -> None:
        largest(self.trainer, 1)

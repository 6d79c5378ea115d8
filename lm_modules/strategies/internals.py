"""All that the package uses of Lightning's private names, each behind a public one. test_internals.py holds them."""

from datetime import timedelta
from typing import Any

from lightning_fabric.utilities.distributed import _set_num_threads_if_needed
from pytorch_lightning.strategies import DeepSpeedStrategy, ModelParallelStrategy
from pytorch_lightning.strategies.launchers import _SubprocessScriptLauncher
from torch.optim import Optimizer


class ScriptLauncher(_SubprocessScriptLauncher):
    def start_other_ranks(self) -> None:
        self._call_children_scripts()

    def divide_threads(self) -> None:
        _set_num_threads_if_needed(num_processes=self.num_processes)


class ChoosesLauncher:
    """Goes before a parallel strategy among a class's bases."""

    def make_launcher(self) -> ScriptLauncher:
        raise NotImplementedError

    def _configure_launcher(self) -> None:
        self._launcher: Any = self.make_launcher()


class OpenDeepSpeedStrategy(DeepSpeedStrategy):
    def complete_config(self) -> None:
        """Called once, when the Trainer and the model are known."""
        raise NotImplementedError

    def adapt_optimizer(self, optimizer: Optimizer, has_scheduler: bool) -> Optimizer:
        """What the engine gets in place of the module's optimiser."""
        raise NotImplementedError

    def ensure_config(self) -> None:
        self._init_config_if_needed()

    def join_process_group(self) -> None:
        self._init_deepspeed_distributed()

    def _format_config(self) -> None:
        self.complete_config()

    def _init_optimizers(self) -> tuple[Optimizer, Any]:
        optimizer, scheduler = super()._init_optimizers()
        return self.adapt_optimizer(optimizer, scheduler is not None), scheduler


def timeout_of(strategy: Any) -> timedelta:
    return strategy._timeout


def copy_group_settings(source: Any, target: Any) -> None:
    """Give one strategy the other's timeout and backend."""
    target._timeout, target._process_group_backend = source._timeout, source.process_group_backend


def mesh_sizes(strategy: ModelParallelStrategy) -> tuple[Any, Any]:
    """The tensor-parallel size and the data-parallel size that were asked for. Either may be `auto`."""
    return strategy._tensor_parallel_size, strategy._data_parallel_size


def set_data_parallel_size(strategy: ModelParallelStrategy, size: int) -> None:
    strategy._data_parallel_size = size

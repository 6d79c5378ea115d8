"""Lightning's private names that the strategies use, each behind a public one."""

from typing import Any

from lightning_fabric.utilities.distributed import _set_num_threads_if_needed
from pytorch_lightning.strategies import DeepSpeedStrategy, ModelParallelStrategy
from pytorch_lightning.strategies.launchers import _SubprocessScriptLauncher
from torch.optim import Optimizer


class ScriptLauncher(_SubprocessScriptLauncher):
    """The launcher that runs the same command again for each further rank."""

    def start_other_ranks(self) -> None:
        self._call_children_scripts()

    def divide_threads(self) -> None:
        _set_num_threads_if_needed(num_processes=self.num_processes)


class LauncherMixin:
    """Replaces a parallel strategy's launcher. It goes before the strategy among a class's bases."""

    launcher_class: type[ScriptLauncher]

    def _configure_launcher(self: Any) -> None:
        self._launcher = self.launcher_class(self.cluster_environment, self.num_processes, self.num_nodes)


class DeepSpeedBase(DeepSpeedStrategy):
    """Lightning's DeepSpeed strategy, with two hooks for a subclass to fill."""

    def complete_config(self) -> None:
        """Hook: finish `self.config`. It is called once, when the Trainer and the model are known."""
        raise NotImplementedError

    def adapt_optimizer(self, optimizer: Optimizer, has_scheduler: bool) -> Optimizer:
        """Hook: return the optimiser that the engine gets in place of the module's."""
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


def copy_group_settings(source: Any, target: Any) -> None:
    """Give one strategy the timeout and the process-group backend of another."""
    target._timeout = source._timeout
    target._process_group_backend = source.process_group_backend


def mesh_sizes(strategy: ModelParallelStrategy) -> tuple[Any, Any]:
    """The tensor-parallel size and the data-parallel size that were asked for. Either may be `auto`."""
    return strategy._tensor_parallel_size, strategy._data_parallel_size


def set_data_parallel_size(strategy: ModelParallelStrategy, size: int) -> None:
    strategy._data_parallel_size = size

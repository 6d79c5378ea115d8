"""transformers' initial values, one tensor at a time. This is the only use of its private `_init_weights`."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules.module import register_module_parameter_registration_hook


def parameters_on_meta() -> AbstractContextManager[Any]:
    """A model that is built in this context has real buffers and empty parameters."""

    def to_meta(module: nn.Module, name: str, parameter: nn.Parameter) -> Any:
        return parameter if parameter.is_meta else nn.Parameter(parameter.to("meta"), parameter.requires_grad)

    return register_module_parameter_registration_hook(to_meta)


class InitialValues:
    """Holds a second model that `build` makes, with empty parameters. The one in training may be sharded or wrapped."""

    def __init__(self, build: Callable[[], Any]) -> None:
        self._build = build
        with torch.random.fork_rng(devices=[]), parameters_on_meta():
            torch.default_generator.manual_seed(0)  # Any random buffer must be the same on all ranks.
            self.model = self._build()

    def value(self, name: str, generator: torch.Generator) -> Tensor:
        """Make one parameter real, and let each module around it initialise what it holds, innermost first."""
        from transformers import PreTrainedModel

        *path, leaf = name.split(".")
        chain = [self.model.get_submodule(".".join(path[:depth])) for depth in range(len(path) + 1)]
        empty = getattr(chain[-1], leaf)
        if not empty.is_meta:
            return empty

        value = nn.Parameter(torch.full(empty.shape, torch.nan))
        setattr(chain[-1], leaf, value)
        with torch.random.fork_rng(devices=[]), torch.no_grad():
            torch.default_generator.set_state(generator.get_state())
            for depth in reversed(range(len(chain))):
                owner = next(module for module in chain[depth::-1] if isinstance(module, PreTrainedModel))
                owner._init_weights(chain[depth])
            value = getattr(chain[-1], leaf)
            setattr(chain[-1], leaf, empty)
            if value.isnan().any():
                # Only a constructor sets this one, so the whole model has to exist. It then serves the rest too.
                self.model = self._build()
                value = self.model.get_parameter(name)
        return value.detach()

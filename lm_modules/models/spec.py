"""What shared code needs to know of an architecture, as data on its class."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from .config import ModelConfig
from .conversion import Converter
from .network import Network


@dataclass(frozen=True)
class ParallelPlan:
    """How tensor parallelism splits a block. Modules go by their names within the block.

    Attributes:
        colwise: The projections that are split by their outputs.
        rowwise: The projections that are split by their inputs. An all-reduce follows each.
        head_norms: Norms over [batch, time, heads, head size], of which each rank sees its own heads. A block may
            lack them.
        shared_inputs: Modules whose first argument goes only to `colwise` projections. Its gradient then takes one
            all-reduce, and not one for each projection.
        divisible: The settings that the number of ranks must divide.
    """

    colwise: tuple[str, ...]
    rowwise: tuple[str, ...]
    head_norms: tuple[str, ...] = ()
    divisible: tuple[str, ...] = ()
    shared_inputs: tuple[str, ...] = ()


@dataclass(frozen=True)
class ModelSpec:
    """An architecture. A `LanguageModel` class holds one as `spec`.

    Attributes:
        name: What checkpoints record in place of the class.
        config: The dataclass of its settings. The fields become the class's arguments and flags.
        network: Makes the network from a config. None: the class's constructor calls `build` itself.
        converter: Maps its weights to and from other programs' files.
        parallel_plan: None if it has no tensor parallelism.
    """

    name: str
    config: type[ModelConfig] = ModelConfig
    network: Callable[[Any], Network] | None = None
    converter: Converter = field(default_factory=Converter)
    parallel_plan: ParallelPlan | None = None

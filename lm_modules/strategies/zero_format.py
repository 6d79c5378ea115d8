"""How ZeRO lays out weights and optimiser state, in its checkpoint files and in a running engine.

Each rank's optimiser sees a few flat tensors, each of which strings together pieces of several weights. At stages 1
and 2 a parameter group is joined and then cut among the ranks. At stage 3 each weight is cut, and the pieces joined.
A `zero_state` is the state dict of one rank's ZeRO optimiser.
"""

import math
from collections import defaultdict
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from ..errors import UserError
from .zero_engine import FlatShapes, flat_shapes, load_engine_file

TAG = "checkpoint"  # The engine's subfolder, under Lightning's name for it.
_SAME_LAYOUT = "with the same stage, precision and number of ranks"


class Piece(NamedTuple):
    """The part of one weight that one rank holds."""

    flat: int  # The index of the flat tensor that it is in.
    in_flat: slice
    in_weight: slice  # Of the flattened weight.


def engine_can_load(engine: Any, folder: Path) -> bool:
    """Whether a checkpoint of the same stage and ranks also has this engine's precision and flat tensors."""
    if any((folder / TAG).glob("bf16_*")) != engine.bfloat16_enabled():
        return False
    path = next((folder / TAG).glob("*mp_rank_00_model_states.pt"), None)
    if path is None:
        return False
    saved = load_engine_file(path, mmap=True)
    if _fp16_settings(saved["ds_config"]) != _fp16_settings(engine.config):  # It would adopt the saved loss scaler.
        return False
    return saved["param_shapes"] == flat_shapes(engine)


class ZeroReader:
    """Reads a ZeRO checkpoint as whole tensors, named `weights/<name>` and `optimizer/<position>/<key>`.

    Attributes:
        tensors: A tensor on the meta device for each name.
        param_groups: Those of a torch optimiser over the whole weights.
    """

    def __init__(self, folder: Path, ranks: int) -> None:
        if (folder / TAG / "offloaded_tensors").exists():
            raise UserError(f"{folder} has its optimiser on NVMe. It resumes only {_SAME_LAYOUT}.")
        files = [_load(folder, f"*zero_pp_rank_{rank}_mp_rank_00_optim_states.pt") for rank in range(ranks)]
        self._zero_states = [file["optimizer_state_dict"] for file in files]
        self._frozen_shapes: dict[str, torch.Size] = {}  # Only stage 3 cuts frozen weights.
        if _is_stage_3(self._zero_states[0]):
            self._models = [_load(folder, f"zero_pp_rank_{rank}_mp_rank_00_model_states.pt") for rank in range(ranks)]
            self._frozen_shapes = self._models[0]["frozen_param_shapes"] or {}
        else:
            self._models = [_load(folder, "mp_rank_00_model_states.pt")]
        self._layout = _FlatLayout(self._models[0]["param_shapes"], self._zero_states[0], files[0]["ds_config"], ranks)

        torch_state = _torch_state(self._zero_states[0])
        self.param_groups = []
        start = 0
        for group, names in zip(torch_state["param_groups"], self._layout.groups, strict=True):
            self.param_groups.append(group | {"params": list(range(start, start + len(names)))})
            start += len(names)

        self.tensors: dict[str, Tensor] = {}
        for name, tensor in self._models[0]["module"].items():
            stored = self._stored_name(name)
            if stored in self._layout.shapes:
                self.tensors[f"weights/{name}"] = torch.empty(self._layout.shapes[stored], device="meta")
            else:
                shape = self._frozen_shapes.get(stored, tensor.shape)
                self.tensors[f"weights/{name}"] = tensor.new_empty(shape, device="meta")
        for position, name in enumerate(self._layout.names):
            for key, value in torch_state["state"].get(self._layout.flat_of[name], {}).items():
                shape = () if _is_scalar(value) else self._layout.shapes[name]
                self.tensors[f"optimizer/{position}/{key}"] = torch.empty(shape, device="meta")

    def whole(self, name: str) -> Tensor:
        """The tensor of this name, joined from the ranks' pieces."""
        kind, _, rest = name.partition("/")
        if kind == "optimizer":
            position, key = rest.split("/", 1)
            weight = self._layout.names[int(position)]
            flat = self._layout.flat_of[weight]
            by_rank = [_torch_state(state)["state"][flat][key] for state in self._zero_states]
            if _is_scalar(by_rank[0]):
                return torch.as_tensor(by_rank[0]).float()
            return self._join(weight, by_rank)

        weight = self._stored_name(rest)
        if weight in self._layout.shapes:  # It is trained, so the optimiser has it in float32.
            flat = self._layout.flat_of[weight]
            return self._join(weight, [_master_weights(state)[flat] for state in self._zero_states])
        if weight in self._frozen_shapes:
            shape = self._frozen_shapes[weight]
            padded = torch.cat([model["frozen_param_fragments"][weight] for model in self._models])
            return padded[: shape.numel()].view(shape)
        return self._models[0]["module"][weight]

    def _stored_name(self, name: str) -> str:
        """Tied weights are stored once, under one of their names."""
        return self._models[0]["shared_params"].get(name, name)

    def _join(self, weight: str, flat_by_rank: list[Tensor]) -> Tensor:
        parts = [flat_by_rank[rank].detach()[piece.in_flat] for rank, piece in self._layout.pieces[weight].items()]
        return torch.cat(parts).view(self._layout.shapes[weight])


class ZeroLoader:
    """Loads whole tensors into the optimiser of a running engine, by cutting out this rank's pieces."""

    def __init__(self, engine: Any) -> None:
        self._zero = engine.optimizer
        if getattr(self._zero, "swap_optimizer", False):
            raise UserError(f"An optimiser on NVMe resumes only {_SAME_LAYOUT}.")
        self._zero_state = self._zero.state_dict()
        self._torch_state = _torch_state(self._zero_state)
        self._torch_state["state"] = {}
        self._layout = _FlatLayout(flat_shapes(engine), self._zero_state, engine.config, dist.get_world_size())
        self.group_sizes = [len(names) for names in self._layout.groups]

    def put_weight(self, name: str, whole: Tensor) -> None:
        """Set the optimiser's float32 copy of a weight, if it has one."""
        piece = self._own_piece(name)
        if piece:
            _master_weights(self._zero_state)[piece.flat].data[piece.in_flat] = whole.flatten()[piece.in_weight]

    def put_state(self, position: int, key: str, whole: Any) -> None:
        """Set one entry of the optimiser's state for the weight at this position."""
        name = self._layout.names[position]
        flat = self._layout.flat_of[name]
        state = self._torch_state["state"].setdefault(flat, {})
        if key == "step" or not isinstance(whole, Tensor) or whole.shape != self._layout.shapes[name]:
            state.setdefault(key, whole)  # The weights of one flat tensor share it.
            return
        if key not in state:
            state[key] = torch.zeros(self._layout.flat_sizes[flat])
        piece = self._own_piece(name)
        if piece:
            state[key][piece.in_flat] = whole.flatten()[piece.in_weight]

    def finish(self, param_groups: Iterable[Mapping[str, Any]]) -> None:
        """Hand all that was put to the engine, with the saved groups' hyperparameters."""
        for group, saved in zip(self._torch_state["param_groups"], param_groups, strict=True):
            group.update({key: value for key, value in saved.items() if key not in ("params", "fused", "foreach")})
        states = [self._zero_state] * dist.get_world_size()  # Each rank reads its own entry.
        self._zero.load_state_dict(states, load_optimizer_states=True, load_from_fp32_weights=True)

    def _own_piece(self, name: str) -> Piece | None:
        return self._layout.pieces.get(name, {}).get(dist.get_rank())


class _FlatLayout:
    """Where each trained weight lies in the ranks' flat tensors.

    Attributes:
        shapes: Each weight's shape, by its name.
        flat_of: The index of each weight's flat tensor.
        flat_sizes: The lengths of the flat tensors, which are the same on every rank.
        pieces: Each weight's pieces, by rank. The engine's own `param_slice_mappings` are wrong under round-robin.
        groups: The names in each parameter group, in the order in which the module gave them to its optimiser.
        names: Those of all groups, so that a weight's index is its position in a torch optimiser's state.
    """

    def __init__(
        self, by_flat: FlatShapes, zero_state: Mapping[str, Any], config: Mapping[str, Any], ranks: int
    ) -> None:
        self.flat_sizes = [len(flat) for flat in _master_weights(zero_state)]
        for flat, padding in enumerate(zero_state.get("group_paddings", [])):  # Stages 1 and 2 save none of it.
            self.flat_sizes[flat] += padding

        self.shapes: dict[str, torch.Size] = {}
        self.flat_of: dict[str, int] = {}
        self.pieces: dict[str, dict[int, Piece]] = defaultdict(dict)
        for flat, shapes in enumerate(by_flat):
            self.shapes.update(shapes)
            self.flat_of.update(dict.fromkeys(shapes, flat))
            self._add_pieces(flat, shapes, zero_state, ranks)

        zero = config["zero_optimization"]
        self.groups: list[list[str]] = []
        for group in _torch_state(zero_state)["param_groups"]:
            names = [name for flat in group["params"] for name in by_flat[flat]]
            if zero["stage"] != 3 and zero.get("round_robin_gradients"):
                names = _undo_round_robin(names, ranks)
            self.groups.append(names)
        self.names = [name for names in self.groups for name in names]

    def _add_pieces(
        self, flat: int, shapes: Mapping[str, torch.Size], zero_state: Mapping[str, Any], ranks: int
    ) -> None:
        gaps = zero_state.get("param_alignment_paddings")
        start = 0
        for index, (name, shape) in enumerate(shapes.items()):
            numel = shape.numel()
            # Each rank takes `per_rank` numbers of what is being cut, in which this weight starts at `offset`.
            if _is_stage_3(zero_state):
                per_rank, offset = math.ceil(numel / ranks), 0
            else:
                per_rank, offset = self.flat_sizes[flat], start
            for rank in range(ranks):
                low = max(0, rank * per_rank - offset)
                high = min(numel, (rank + 1) * per_rank - offset)
                if low < high:
                    first = start + low - rank * per_rank
                    self.pieces[name][rank] = Piece(flat, slice(first, first + high - low), slice(low, high))
            if _is_stage_3(zero_state):
                start += per_rank
            else:
                start += numel + (gaps[flat][index] if gaps else 0)


def _undo_round_robin(names: list[str], ranks: int) -> list[str]:
    """The engine has dealt a group's weights to the ranks like cards, and joined the hands. Restore their order."""
    positions = sorted(range(len(names)), key=lambda position: position % ranks)
    return [name for _, name in sorted(zip(positions, names, strict=True))]


def _load(folder: Path, pattern: str) -> dict[str, Any]:
    path = next((folder / TAG).glob(pattern), None)
    if path is None:
        raise UserError(f"{folder} is not a whole checkpoint: it has no {pattern}.")
    return load_engine_file(path, mmap=True)


def _is_stage_3(zero_state: Mapping[str, Any]) -> bool:
    return "fp32_flat_groups" in zero_state


def _master_weights(zero_state: Mapping[str, Any]) -> list[Tensor]:
    """A rank's flat float32 weights."""
    return zero_state["fp32_flat_groups" if _is_stage_3(zero_state) else "single_partition_of_fp32_groups"]


def _torch_state(zero_state: Mapping[str, Any]) -> dict[str, Any]:
    """The state dict of the torch optimiser over a rank's flat weights."""
    if _is_stage_3(zero_state):
        return zero_state["optimizer_state_dict"]
    if not isinstance(zero_state["base_optimizer_state"], dict):
        raise UserError(f'With "elastic_checkpoint", ZeRO resumes only {_SAME_LAYOUT}.')
    return zero_state["base_optimizer_state"]


def _is_scalar(value: Any) -> bool:
    return torch.as_tensor(value).ndim == 0


def _fp16_settings(config: Mapping[str, Any]) -> dict[str, Any] | None:
    """The config's `fp16` section, or None in another precision."""
    section = config.get("fp16", {})
    return section if section.get("enabled") else None

"""Checkpoints that are folders, and how checkpoints pass between strategies.

A folder's `meta.pt` is an ordinary Lightning checkpoint without its weights and optimiser state, and says which engine
holds those. Under FSDP they are a torch distributed checkpoint, which is not tied to a number of ranks. Its tensors are
named `weights/<name>` and `optimizer/<position>/<key>`.
"""

import warnings
from collections import defaultdict
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NoReturn

import torch
import torch.distributed as dist
from pytorch_lightning.plugins import TorchCheckpointIO
from torch import Tensor, nn
from torch.optim import Optimizer

from ..errors import UserError

SHARDS_VERSION = 1
META = "meta.pt"
SHARDS_KEY = "shards"


def write_meta(checkpoint: dict[str, Any], folder: Path, **shards: Any) -> None:
    """Write all but the tensors. This goes last, so a folder without it is not whole."""
    meta = {key: value for key, value in checkpoint.items() if key not in ("state_dict", "optimizer_states")}
    torch.save(meta | {SHARDS_KEY: {"format_version": SHARDS_VERSION, **shards}}, folder / META)


def read_meta(path: Path, engine: str) -> dict[str, Any]:
    """Read a folder's `meta.pt`, and refuse a checkpoint that this engine did not write."""
    if not path.exists():
        raise UserError(f"There is no checkpoint at {path}.")
    if not path.is_dir():
        refuse(path, "was saved without DeepSpeed, which cannot read its optimiser state", "its first strategy")
    meta = torch.load(path / META, map_location="cpu", weights_only=True) if (path / META).is_file() else {}
    if SHARDS_KEY not in meta:
        raise UserError(f"{path} is not a whole checkpoint of lm-modules: it has no {META} that describes its shards.")
    shards = meta[SHARDS_KEY]
    if shards["format_version"] > SHARDS_VERSION:
        raise UserError(f"{path} has shards of format version {shards['format_version']}. Upgrade lm-modules.")
    if shards["engine"] != engine:
        refuse(path, f"holds its optimiser state in {shards['engine']}'s own form", shards["engine"])
    return meta


def refuse(path: Path, cause: str, needed: str) -> NoReturn:
    raise UserError(
        f"{path} {cause}. Resume it with {needed}, "
        f"or start a new run from its weights alone with --run_dir NEW --weights {path}"
    )


def save_shards(checkpoint: dict[str, Any], folder: Path) -> None:
    """On all ranks: save a checkpoint whose tensors are DTensors, each rank writing its own parts."""
    import torch.distributed.checkpoint as dcp

    tensors = {f"weights/{name}": tensor for name, tensor in checkpoint["state_dict"].items()}
    groups = None
    for optimizer in checkpoint.get("optimizer_states", []):  # There is one at most.
        groups = optimizer["param_groups"]
        for position, state in optimizer["state"].items():
            tensors |= {f"optimizer/{position}/{key}": tensor for key, tensor in state.items()}
    try:
        dcp.save(tensors, storage_writer=dcp.FileSystemWriter(folder, overwrite=True))
    except dcp.CheckpointException as failure:
        # This is raised on every rank, but is no Exception, and hides a cause such as a full disk.
        raise next(iter(failure.failures.values()))[0] from None
    if dist.get_rank() == 0:
        write_meta(checkpoint, folder, engine="FSDP", param_groups=groups)


def load_into_shards(path: Path, model: nn.Module, optimizers: Sequence[Optimizer]) -> dict[str, Any]:
    """On all ranks: load a file or a folder into a sharded model and its optimiser, and return the rest of it."""
    weights = model.state_dict()
    parameters = [weight for optimizer in optimizers for group in optimizer.param_groups for weight in group["params"]]

    def empty(name: str, shape: torch.Size, dtype: torch.dtype) -> Tensor | None:
        kind, _, rest = name.partition("/")
        if kind == "weights":
            return weights[rest]
        if not optimizers:
            return None
        return torch.empty_like(parameters[int(rest.split("/")[0])]) if shape else torch.empty(shape, dtype=dtype)

    checkpoint = _read_folder(path, empty) if not path.is_file() else _read_file(path, empty)
    if missing := weights.keys() - checkpoint.pop("state_dict").keys():
        raise UserError(f"{path} holds another model: it has no {min(missing)}.")
    states = checkpoint.pop("optimizer_states", [])
    if len(states) < len(optimizers):
        refuse(path, "holds no optimiser state", "a full checkpoint")
    for optimizer, state in zip(optimizers, states, strict=False):
        optimizer.load_state_dict(state)
    return checkpoint


class WholeCheckpointIO(TorchCheckpointIO):
    """Lets one device, or DDP, resume from the folder of an FSDP run as well as from a file."""

    def load_checkpoint(self, path: str | Path, *args: Any, **kwargs: Any) -> dict[str, Any]:  # type: ignore[override]
        if not Path(path).is_dir():
            return super().load_checkpoint(path, *args, **kwargs)
        return _read_folder(Path(path), lambda _, shape, dtype: torch.empty(shape, dtype=dtype))


# From a tensor's name, shape and type to where it is loaded, or to None if it is not wanted.
Destination = Callable[[str, torch.Size, torch.dtype], Tensor | None]


def _read_folder(folder: Path, destination: Destination) -> dict[str, Any]:
    import torch.distributed.checkpoint as dcp

    checkpoint = read_meta(folder, "FSDP")
    reader = dcp.FileSystemReader(folder)
    saved: dict[str, Any] = reader.read_metadata().state_dict_metadata
    wanted = {name: destination(name, entry.size, entry.properties.dtype) for name, entry in saved.items()}
    tensors = {name: tensor for name, tensor in wanted.items() if tensor is not None}
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*load in a single process")
        dcp.load(tensors, storage_reader=reader)

    checkpoint["state_dict"] = {}
    states: dict[int, dict[str, Tensor]] = defaultdict(dict)
    for name, tensor in tensors.items():
        kind, _, rest = name.partition("/")
        if kind == "weights":
            checkpoint["state_dict"][rest] = tensor
        else:
            position, key = rest.split("/")
            states[int(position)][key] = tensor
    if groups := checkpoint[SHARDS_KEY]["param_groups"]:
        checkpoint["optimizer_states"] = [{"state": dict(states), "param_groups": groups}]
    return checkpoint


def _read_file(path: Path, destination: Destination) -> dict[str, Any]:
    from torch.distributed.tensor import DTensor, distribute_tensor

    def place(name: str, whole: Tensor) -> Tensor | None:
        target = destination(name, whole.shape, whole.dtype)
        if isinstance(target, DTensor):
            whole = distribute_tensor(whole, target.device_mesh, target.placements, src_data_rank=None)
        return None if target is None else target.copy_(whole)

    checkpoint = torch.load(path, map_location="cpu", weights_only=True, mmap=True)
    for name, tensor in checkpoint["state_dict"].items():
        place(f"weights/{name}", tensor)
    for optimizer in checkpoint.get("optimizer_states", []):
        optimizer["state"] = {
            position: {key: place(f"optimizer/{position}/{key}", tensor) for key, tensor in state.items()}
            for position, state in optimizer["state"].items()
        }
    return checkpoint

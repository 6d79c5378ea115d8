"""Sharded checkpoints, which are folders, and resuming from the checkpoint of any strategy.

A folder's `meta.pt` is a Lightning checkpoint without its weights and optimiser state, and says which engine wrote the
shards. Every checkpoint is read as whole tensors, named `weights/<name>` and `optimizer/<position>/<key>`, so it is
tied neither to an engine nor to a number of ranks.
"""

import copy
import pickle
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path, PurePosixPath
from typing import Any

import torch
from lightning_utilities import apply_to_collection
from pytorch_lightning import LightningModule
from pytorch_lightning.plugins import TorchCheckpointIO
from torch import Tensor

from ..callbacks.storage.checkpoints import save_file, with_frozen
from ..errors import UserError
from ..models.network import whole_shape
from .zero_format import ZeroReader

SHARDS_VERSION = 1
META = "meta.pt"
SHARDS_KEY = "shards"  # In `meta.pt`: the format's version, the engine, and what the engine needs to read its shards.
_BYTES_AT_ONCE = 1 << 29  # Of whole tensors, for a reader that keeps only a shard of each.

# All that the index of FSDP's shards may name, beside dtypes and the folder's path. Each only holds values.
_INDEX_CLASSES = {
    "torch": {"Size"},
    "torch.serialization": {"_get_layout"},
    "torch.distributed.checkpoint.filesystem": {"_StorageInfo"},
    "torch.distributed.checkpoint.metadata": {
        "Metadata",
        "MetadataIndex",
        "StorageMeta",
        "TensorStorageMetadata",
        "ChunkStorageMetadata",
        "TensorProperties",
        "_MEM_FORMAT_ENCODING",
    },
}


class BackgroundSaveMixin:
    """For a strategy whose ranks each write their own shards: lets them write while training goes on."""

    _save_thread: ThreadPoolExecutor | None = None
    _pending_writes: list[Future[None]]

    @contextmanager
    def background_save(self) -> Iterator[list[Future[None]]]:
        """A save inside this context returns once its state is copied. The list then has this rank's writes."""
        thread = ThreadPoolExecutor(1, "checkpoint")
        self._save_thread = thread
        self._pending_writes = []
        try:
            yield self._pending_writes
        finally:
            self._save_thread = None
            thread.shutdown(wait=False)

    @property
    def saves_in_background(self) -> bool:
        return self._save_thread is not None

    def submit_write(self, action: Callable[[], None]) -> None:
        """Run `action` after the earlier writes: at once, unless this is a background save."""
        if self._save_thread is None:
            action()
        else:
            self._pending_writes.append(self._save_thread.submit(action))

    def write_file(self, content: Any, path: str | Path) -> None:
        if self.saves_in_background:
            content = _copy_to_host(content)
        self.submit_write(partial(_save_with_folder, content, Path(path)))


def _copy_to_host(content: Any) -> Any:
    """A deep copy whose tensors are in main memory."""
    copies: dict[int, Any] = {}
    apply_to_collection(content, Tensor, lambda x: copies.setdefault(id(x), x.detach().to("cpu", copy=True)))
    return copy.deepcopy(content, memo=copies)


def _save_with_folder(content: Any, path: Path) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    save_file(content, path)


def flatten_checkpoint(checkpoint: Mapping[str, Any]) -> tuple[dict[str, Tensor], dict[str, Any], Any]:
    """A Lightning checkpoint's tensors by name, its optimiser's other state, and the optimiser's groups or None."""
    values = {f"weights/{name}": tensor for name, tensor in checkpoint["state_dict"].items()}
    optimizers = checkpoint.get("optimizer_states", [])
    if len(optimizers) > 1:
        raise UserError("A sharded checkpoint holds one optimiser. Give its parameter groups to a single one.")
    param_groups = None
    if optimizers:
        param_groups = optimizers[0]["param_groups"]
        for position, state in optimizers[0]["state"].items():
            values |= {f"optimizer/{position}/{key}": value for key, value in state.items()}
    tensors = {name: value for name, value in values.items() if isinstance(value, Tensor)}
    scalars = {name: value for name, value in values.items() if name not in tensors}
    return tensors, scalars, param_groups


def make_meta(checkpoint: Mapping[str, Any], **shards: Any) -> dict[str, Any]:
    """The content of `meta.pt`."""
    return _without_tensors(checkpoint) | {SHARDS_KEY: {"format_version": SHARDS_VERSION, **shards}}


def read_meta(folder: Path) -> dict[str, Any]:
    meta = {}
    if (folder / META).is_file():
        meta = torch.load(folder / META, map_location="cpu", weights_only=True)
    if SHARDS_KEY not in meta:
        raise UserError(f"{folder} is not a whole checkpoint of lm-modules: it has no {META} to describe its shards.")
    version = meta[SHARDS_KEY]["format_version"]
    if version > SHARDS_VERSION:
        raise UserError(f"{folder} has shards of format version {version}. Upgrade lm-modules.")
    return meta


def _without_tensors(checkpoint: Mapping[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in checkpoint.items() if key not in ("state_dict", "optimizer_states")}


@dataclass
class LazyCheckpoint:
    """A checkpoint whose tensors are still on disk.

    Attributes:
        path: Where it is.
        meta: All of it but the weights and the optimiser's state.
        tensors: A tensor on the meta device for each name.
        read_into: Fills the given tensors, which may be DTensors. Every rank calls it with the same names.
        param_groups: The optimiser's, or None if it was not saved.
        scalars: The optimiser's state that is no tensor, under names of the same form.
    """

    path: Path
    meta: dict[str, Any]
    tensors: dict[str, Tensor]
    read_into: Callable[[dict[str, Tensor]], None]
    param_groups: list[dict[str, Any]] | None
    scalars: dict[str, Any]

    def stream(self, names: Iterable[str]) -> Iterator[tuple[str, Tensor]]:
        """Yield these tensors whole, with only a few in memory at a time."""
        batch: dict[str, Tensor] = {}
        for name in names:
            if sum(tensor.nbytes for tensor in batch.values()) >= _BYTES_AT_ONCE:
                self.read_into(batch)
                yield from batch.items()
                batch = {}
            batch[name] = torch.empty_like(self.tensors[name], device="cpu")
        if batch:
            self.read_into(batch)
            yield from batch.items()

    def match_weights(self, model: LightningModule) -> dict[str, Tensor]:
        """The model's own tensors that this checkpoint has values for, by the names here. Another model is refused."""
        matched = {}
        for name, tensor in model.state_dict(keep_vars=True).items():
            saved = self.tensors.get(f"weights/{name}")
            if saved is None:
                if model.strict_loading or tensor.requires_grad:
                    raise UserError(f"{self.path} holds another model: it has no {name}.")
            elif saved.shape != whole_shape(tensor):
                raise UserError(f"{self.path} holds another model: its {name} has another shape.")
            else:
                matched[f"weights/{name}"] = tensor
        return matched

    def check_groups(self, sizes: list[int]) -> None:
        """Refuse an optimiser whose groups have other numbers of weights, since state is matched by position."""
        saved = [len(group["params"]) for group in self.param_groups or []]
        if saved == sizes:
            return
        cause = "holds no optimiser state"
        if saved:
            cause = f"has optimiser groups of {saved} weights, and this run of {sizes}"
        raise UserError(
            f"{self.path} {cause}. Start a new run from its weights alone with --run_dir NEW --weights {self.path}"
        )

    def optimizer_slots(self) -> dict[str, tuple[int, str]]:
        """The position and the key in each name `optimizer/<position>/<key>`."""
        slots = {}
        for name in (*self.scalars, *self.tensors):
            if name.startswith("optimizer/"):
                _, position, key = name.split("/", 2)
                slots[name] = int(position), key
        return slots

    def optimizer_state(self, tensors: Mapping[str, Tensor]) -> dict[str, Any]:
        """A torch optimiser's state dict, from the tensors that were read."""
        values = {**self.scalars, **tensors}
        state: dict[int, dict[str, Any]] = {}
        for name, (position, key) in self.optimizer_slots().items():
            state.setdefault(position, {})[key] = values[name]
        return {"state": state, "param_groups": self.param_groups}


def open_lazily(path: Path) -> LazyCheckpoint:
    """Open the checkpoint of any strategy: a file, or a folder of FSDP's or ZeRO's shards."""
    if not path.exists():
        raise UserError(f"There is no checkpoint at {path}.")
    if path.is_file():
        checkpoint = with_frozen(torch.load(path, map_location="cpu", weights_only=True, mmap=True), path)
        mapped, scalars, param_groups = flatten_checkpoint(checkpoint)
        tensors = {name: tensor.to("meta") for name, tensor in mapped.items()}
        read_into = partial(_copy_from_whole, mapped.__getitem__)
        return LazyCheckpoint(path, _without_tensors(checkpoint), tensors, read_into, param_groups, scalars)
    meta = read_meta(path)
    if meta[SHARDS_KEY]["engine"] == "FSDP":
        return _open_fsdp(path, meta)
    reader = ZeroReader(path, meta[SHARDS_KEY]["ranks"])
    return LazyCheckpoint(path, meta, reader.tensors, partial(_copy_from_whole, reader.whole), reader.param_groups, {})


class WholeCheckpointIO(TorchCheckpointIO):
    """Lets one device, or DDP, resume from the folder of an FSDP or ZeRO run as well as from a file."""

    def load_checkpoint(self, path: str | Path, *args: Any, **kwargs: Any) -> dict[str, Any]:  # type: ignore[override]
        if not Path(path).is_dir():
            # Where this is left open, Lightning unpickles anything from a URL.
            kwargs["weights_only"] = kwargs.get("weights_only") is not False
            return with_frozen(super().load_checkpoint(path, *args, **kwargs), path)
        saved = open_lazily(Path(path))
        tensors = dict(saved.stream(saved.tensors))
        weights = {name.removeprefix("weights/"): x for name, x in tensors.items() if name.startswith("weights/")}
        checkpoint = saved.meta | {"state_dict": weights}
        if saved.param_groups:
            checkpoint["optimizer_states"] = [saved.optimizer_state(tensors)]
        return checkpoint


def _copy_from_whole(read_whole: Callable[[str], Tensor], targets: dict[str, Tensor]) -> None:
    from torch.distributed.tensor import DTensor, distribute_tensor

    for name, target in targets.items():
        value = read_whole(name)
        if isinstance(target, DTensor):
            value = distribute_tensor(value, target.device_mesh, target.placements, src_data_rank=None)
        target.copy_(value)


def _open_fsdp(folder: Path, meta: dict[str, Any]) -> LazyCheckpoint:
    """FSDP's shards are a torch distributed checkpoint.

    torch's own reader unpickles any class in the index, and any entry of the shards that is no tensor.
    """
    import torch.distributed.checkpoint as dcp

    index_path = folder / ".metadata"
    tensors = {}
    try:
        with index_path.open("rb") as file:
            index = _IndexUnpickler(file).load()
        for name, entry in index.state_dict_metadata.items():
            if not isinstance(entry, dcp.TensorStorageMetadata):
                raise pickle.UnpicklingError(f"{name} is no tensor")
            tensors[name] = torch.empty(entry.size, dtype=entry.properties.dtype, device="meta")
    except Exception as error:  # A damaged pickle can raise any class.
        raise UserError(f"{index_path} is damaged, or holds more than the index of FSDP's tensors: {error}.") from error

    class CheckedReader(dcp.FileSystemReader):
        def read_metadata(self, *args: Any, **kwargs: Any) -> dcp.Metadata:
            return index

    def read_into(targets: dict[str, Tensor]) -> None:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", ".*load in a single process")
            dcp.load(targets, storage_reader=CheckedReader(folder))

    shards = meta[SHARDS_KEY]
    return LazyCheckpoint(folder, meta, tensors, read_into, shards["param_groups"], shards.get("scalars", {}))


class _IndexUnpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        if module in ("pathlib", "pathlib._local") and name.endswith("Path"):
            return PurePosixPath  # Where the checkpoint was written, which nothing reads.
        is_dtype = module == "torch" and isinstance(vars(torch).get(name), torch.dtype)
        if is_dtype or name in _INDEX_CLASSES.get(module, ()):
            return super().find_class(module, name)
        raise pickle.UnpicklingError(f"it names {module}.{name}, and no code is loaded from a checkpoint")

"""Read safetensors and `torch.save` files, memory-mapped, without running any code in them."""

import os
import pickle
import re
import warnings
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file
from torch import Tensor

from ..callbacks.errors import SettingError
from ..callbacks.storage.checkpoints import is_valid, with_frozen
from ..errors import UserError

SUFFIXES = (".pth", ".pt", ".ckpt", ".safetensors", ".bin")
# What torch.compile, DistributedDataParallel and Lightning's DeepSpeed wrapper put before every name.
_WRAPPER_PREFIXES = re.compile(r"^((_orig_mod|module|_forward_module)\.)+")
_OTHER_FILES = {  # By their first bytes.
    b"GGUF": "a GGUF file, which is for inference. Use the weights that it was made from",
    b"version https://git-lfs": "a Git LFS pointer. Fetch the real file with `git lfs pull`",
    b"<": "a web page, probably from a failed download. Download the file again",
}


class DamagedFile(UserError):
    """A file that is cut short, fails its checksums or cannot be read."""


def read_state_dict(path: Path) -> dict[str, Tensor]:
    """The tensors of a file that holds nothing else."""
    return as_state_dict(read_tensor_file(path), path)


def read_tensor_file(path: Path) -> Any:
    """Whatever the file holds. Its first bytes decide the format, not its suffix, and checksums are verified."""
    try:
        with path.open("rb") as file:
            start = file.read(32)
    except OSError as error:
        raise DamagedFile(f"{path} cannot be read: {error.strerror}.") from error
    is_safetensors = start[4:9] == b"\0\0\0\0{"  # The high half of the header's length, and then the header's JSON.
    is_zip = start.startswith(b"PK") and not is_safetensors
    is_pickle = start.startswith(b"\x80")
    if not (is_safetensors or is_zip or is_pickle):
        raise _unknown_format(path, start)
    if is_zip and not is_valid(path):
        raise DamagedFile(
            f"{path} is truncated or damaged, or holds no weights: it fails its checksums. Copy or download it again."
        )
    try:
        if is_safetensors:
            return load_file(path)
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Detected pickle protocol")  # The error that follows says enough.
            return with_frozen(torch.load(path, map_location="cpu", weights_only=True, mmap=is_zip), path)
    except SettingError as error:
        raise DamagedFile(str(error)) from None
    except Exception as error:  # A damaged pickle can raise any class.
        raise _load_failure(path, error) from error


def is_intact(path: Path) -> bool:
    """Whether a weights file is complete and passes its checksums. Frozen weights beside it are not checked."""
    if is_valid(path):  # That result is cached, which spares most files a second reading.
        return True
    try:
        read_tensor_file(path)
    except DamagedFile:
        return False
    return True


def _unknown_format(path: Path, start: bytes) -> UserError:
    for magic, description in _OTHER_FILES.items():
        if start.startswith(magic):
            return UserError(f"{path} is {description}.")
    if not start:
        return DamagedFile(f"{path} is empty. Copy or download it again.")
    return DamagedFile(f"{path} is no weights file: it was written neither by torch.save nor by safetensors.")


def _load_failure(path: Path, error: Exception) -> UserError:
    forbidden = re.search(r"GLOBAL ([\w.]+)", str(error))
    if isinstance(error, pickle.UnpicklingError) and forbidden:
        return UserError(
            f"{path} holds a Python object ({forbidden[1]}), and loading that could run code. "
            "If you trust the file, save its state dict alone, and use that."
        )
    reason = str(error) if isinstance(error, SafetensorError) else type(error).__name__
    return DamagedFile(f"{path} is truncated or damaged, or holds no weights ({reason}). Copy or download it again.")


def as_state_dict(content: Any, path: Path) -> dict[str, Tensor]:
    """Check that a file's content is a flat dict of dense tensors, and remove wrappers' prefixes from their names."""
    if not isinstance(content, Mapping) or not content:
        raise UserError(f"{path} holds no state dict.")
    for name, value in content.items():
        if not isinstance(name, str) or not isinstance(value, Tensor):
            raise UserError(f"{path} is no weights file that lm-modules knows: its entry {name!r} is not a tensor.")
        if value.is_meta or value.layout != torch.strided:
            raise UserError(f"{path} has no dense values for {name}.")
    return {_WRAPPER_PREFIXES.sub("", name): value.detach() for name, value in content.items()}


def record_names(name: str) -> list[str]:
    """The .json files that may describe a .pth: `rwkv-5.json`, and `rwkv.json` if it ends in a number or `final`."""
    stem = os.path.splitext(name)[0]
    return list(dict.fromkeys([f"{stem}.json", re.sub(r"-(\d+|final)$", "", stem) + ".json"]))


def cast(name: str, dtype: torch.dtype, tensor: Tensor) -> Tensor:
    """A floating-point tensor in the type in which it is to be written. Values that would overflow are refused."""
    if not tensor.is_floating_point() or tensor.dtype == dtype:
        return tensor
    result = tensor.to(dtype)
    if result.isinf().sum() > tensor.isinf().sum():
        raise UserError(f"{name} has values too large for {dtype}. Choose bfloat16 or float32.")
    return result

"""From what the user names to a file, or to a transformers folder, on this machine."""

import re
import warnings
from fnmatch import fnmatch
from pathlib import Path

from ..errors import UserError
from .files import DamagedFile, read_file

SUFFIXES = (".pth", ".pt", ".ckpt", ".safetensors", ".bin")
_HUB_NAME = re.compile(r"(?!.*(--|\.\.))\w([\w.-]*\w)?/\w([\w.-]{0,94}\w)?", re.ASCII)
_HUB_TIMEOUT = 15
_BESIDE_WEIGHTS = ["*.json", "*.jinja", "merges.txt", "tokenizer.model"]


def find(source: str | Path) -> Path:
    """A weights file, or a folder that has a config.json."""
    if not str(source):
        raise UserError("The name of the weights is empty.")
    path = Path(source).expanduser()
    if path.is_dir():
        return _in_folder(path)
    if path.exists():
        is_part = path.name == "config.json" or path.name.startswith(("model.", "model-", "pytorch_model"))
        is_part = is_part and path.suffix not in (".pth", ".pt", ".ckpt") and path.with_name("config.json").is_file()
        return path.parent if is_part else path
    # Whatever looks like a path stays one, so that a typing mistake costs no request.
    if (
        isinstance(source, str)
        and _HUB_NAME.fullmatch(source)
        and path.suffix not in SUFFIXES
        and not path.parent.exists()
    ):
        return _download(source)
    hint = " A hub name has its owner in front, as in openai-community/gpt2." if path.stem == str(source) else ""
    raise UserError(f"There is no file or folder {source} to take weights from.{hint}")


def run_folder(path: Path) -> Path | None:
    """The folder of the run that wrote this weights file, if it still lies there."""
    folder = path.parent.parent if path.name == "weights.ckpt" else path.parent
    folder = folder.absolute().parent if folder.absolute().name == "checkpoints" else folder
    return folder if (folder / "config.yaml").is_file() else None


def _in_folder(folder: Path) -> Path:
    if (folder / "weights.ckpt").exists():
        return folder / "weights.ckpt"
    for place, pattern in (folder / "checkpoints", "step-*.ckpt"), (folder, "step-*.ckpt"):
        if found := _numbered(place, pattern):
            return _newest_whole(found)
    if (folder / "config.json").is_file():
        return folder
    epochs = _numbered(folder, "*-*.pth")
    if len({path.stem.rpartition("-")[0] for path in epochs}) == 1:
        return _newest_whole(epochs)
    files = sorted(path for path in folder.iterdir() if path.suffix.lower() in SUFFIXES and path.name[0] != ".")
    if len(files) > 1:
        raise UserError(f"{folder} holds several files that may be weights, such as {files[0].name}. Name one.")
    if not files:
        raise UserError(f"{folder} holds no checkpoint, no weights file and no config.json.")
    return find(files[0])


def _numbered(folder: Path, pattern: str) -> list[Path]:
    """The matches whose names end in a number, highest first."""
    numbers = {path: path.stem.rpartition("-")[2] for path in folder.glob(pattern) if path.name[0] != "."}
    return sorted((path for path in numbers if numbers[path].isdecimal()), key=lambda path: -int(numbers[path]))


def _newest_whole(candidates: list[Path]) -> Path:
    faults = []
    for candidate in candidates:
        path = candidate / "weights.ckpt" if candidate.is_dir() else candidate
        try:
            read_file(path)
        except DamagedFile as error:
            faults.append(error)
            continue
        if faults:
            warnings.warn(f"{candidates[0]} is damaged, so the weights come from {candidate}.", stacklevel=2)
        return path
    raise faults[0]


def _download(name: str) -> Path:
    """Fetch the config, the tokenizer and one form of the weights. Without the hub, use what is in its cache."""
    from huggingface_hub import HfApi, snapshot_download, try_to_load_from_cache

    cached = try_to_load_from_cache(name, "config.json")
    folder = Path(cached).parent if isinstance(cached, str) else None
    try:
        # One request, without the minutes of retries that a download makes.
        info = HfApi().model_info(name, timeout=_HUB_TIMEOUT)
    except Exception as error:  # The HTTP library beneath differs between versions, and so do its errors.
        status = getattr(getattr(error, "response", None), "status_code", None)
        if folder:
            return folder
        reason = "has no such model that is open to you" if status in (401, 403, 404) else "cannot be reached"
        raise UserError(f"There is no file or folder {name}, and the Hugging Face hub {reason}.") from error

    files = [file.rfilename for file in info.siblings or [] if "/" not in file.rfilename]
    if "config.json" not in files:
        raise UserError(f"{name} on the hub has no config.json. Download its weights file, and give that file's path.")
    has_safetensors = any(re.fullmatch(r"model.*\.safetensors", file) for file in files)
    patterns = [*_BESIDE_WEIGHTS, "model*.safetensors" if has_safetensors else "pytorch_model*.bin"]
    wanted = [file for file in files if any(fnmatch(file, pattern) for pattern in patterns)]
    if folder and folder.name == info.sha and all((folder / file).exists() for file in wanted):
        return folder
    try:
        return Path(snapshot_download(name, allow_patterns=wanted))
    except Exception as error:
        cause = (str(error).strip() or type(error).__name__).splitlines()[0]
        raise UserError(f"{name} could not be downloaded. If it is gated, run `hf auth login`. ({cause})") from error

"""A run's folder: its name, the run that it belongs to, and its config."""

import hashlib
import json
import shutil
from dataclasses import dataclass
from itertools import count
from pathlib import Path
from typing import Any

import yaml

from ..callbacks.files import atomic
from ..errors import UserError

FORMAT_VERSION = 1

Identity = dict[str, Any]  # What makes two commands the same run, by dotted name.


def default_folder(name: str, identity: Identity) -> Path:
    digest = hashlib.sha256(json.dumps(identity, sort_keys=True).encode()).hexdigest()
    return Path("runs", f"{name}-{digest[:8]}")


def differences(old: Identity, new: Identity) -> dict[str, str]:
    """Each difference in words, by its key. A key that one side lacks belongs to another class or release."""
    return {
        key: f"other {key}" if key in ("data", "tokenizer", "weights") else f"{key} {old[key]}, not {new[key]}"
        for key in new
        if key in old and old[key] != new[key]
    }


@dataclass
class RunFolder:
    """`holds` and the checks only read, so that every rank may call them. Rank 0 alone calls `start`."""

    path: Path
    identity: Identity

    def __post_init__(self) -> None:
        nearest = next(place for place in (self.path, *self.path.absolute().parents) if place.exists())
        if not nearest.is_dir():
            raise UserError(f"The run folder cannot be {self.path}, since {nearest} is a file.")

    def differences(self) -> dict[str, str] | None:
        """How the run in the folder differs from this one. None if the folder names no run."""
        file = self.path / "run.json"
        if not file.exists():
            return None
        try:
            record = json.loads(file.read_text(encoding="utf-8"))
            version, identity = int(record["format_version"]), dict(record["identity"])
        except (ValueError, KeyError, TypeError):
            raise UserError(f"{file} is damaged. {self._remedy()}") from None
        if version > FORMAT_VERSION:
            raise UserError(f"{self.path} was written by a newer lm-modules. Upgrade to continue it.")
        return differences(identity, self.identity)

    def holds(self) -> bool:
        """Whether this run has already started here."""
        return self.differences() == {}

    def check_free(self) -> None:
        """Refuse a folder that has another run's results."""
        if self.holds() or not (any(self.path.glob("*.pth")) or any(self.path.glob("checkpoints/*.ckpt"))):
            return
        found = "; ".join((self.differences() or {}).values())
        raise UserError(f"{self.path} holds a different run{f' ({found})' if found else ''}. {self._remedy()}")

    def check_continuation(self, weights: Path, settled: set[str], epochs: range) -> None:
        """Refuse to go on from `weights` in an earlier run's folder unless that run's weights stay whole.

        Args:
            weights: What this run starts from.
            settled: The keys of the identity that must agree, since the weight files share one record of them.
            epochs: The epochs that this run may write.
        """
        if self.holds():
            return
        if found := [words for key, words in (self.differences() or {}).items() if key in settled]:
            raise UserError(f"{self.path} holds a different model ({'; '.join(found)}). Choose a new --run_dir.")
        if (
            weights.resolve() == self.path.resolve()
            or (self.path / "checkpoints").resolve() in weights.resolve().parents
        ):
            raise UserError(
                f"To go on in {self.path}, give --weights one of its .pth files. Or choose a new --run_dir."
            )
        numbers = [file.stem.rpartition("-")[2] for file in self.path.glob("*-*.pth")]
        if taken := [int(number) for number in numbers if number.isdecimal() and int(number) in epochs]:
            raise UserError(
                f"{self.path} already has the weights of epoch {max(taken)}, which this run would overwrite. "
                f"Use --epoch_begin {max(taken) + 1}, or a new --run_dir."
            )

    def _remedy(self) -> str:
        return f"Choose a new --run_dir. To start from its weights, use --run_dir NEW --weights {self.path}."

    def start(self, settings: dict[str, Any]) -> None:
        """Record the run and its settings. What an earlier run or the user left under our names is kept aside."""
        if not self.holds():
            self._set_aside()
            with atomic(self.path / "run.json") as file:
                record = {"format_version": FORMAT_VERSION, "identity": self.identity}
                file.write_text(json.dumps(record, indent=2) + "\n", encoding="utf-8")
        with atomic(self.path / "config.yaml") as file:
            file.write_text(yaml.safe_dump(settings, sort_keys=False, allow_unicode=True), encoding="utf-8")

    def _set_aside(self) -> None:
        names = [
            name for name in ("config.yaml", "metrics.jsonl", "run.json", "checkpoints") if (self.path / name).exists()
        ]
        if names:
            aside = next(place for n in count(1) if not (place := self.path / f"earlier-{n}").exists())
            aside.mkdir()
            for name in names:
                if name == "checkpoints":
                    (self.path / name).rename(aside / name)
                else:
                    shutil.copy2(self.path / name, aside / name)

"""A run's history, as `.lineage.json` stores it: each start of training, and which start wrote each file of weights.

A folder holds one lineage. When training starts from anything but its latest point, the files that do not lead to the
new starting point are archived in `earlier-N/`. So the checkpoint of the highest step is always the newest.
"""

import json
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

from ..errors import SettingError
from .files import stays_inside

HISTORY = ".lineage.json"
VERSION = 1
LOGS = ("run.json", "config.yaml", "metrics.jsonl", "train_log.txt", "loss.png")


@dataclass(frozen=True)
class Lineage:
    """A step of training, with the starts that led to it. Every checkpoint carries its own."""

    starts: tuple[tuple[str, int], ...]  # The id and the first step of each start, the oldest first.
    step: int

    @property
    def last_start(self) -> str:
        return self.starts[-1][0]

    def includes(self, start: str | None, step: int) -> bool:
        """Whether the weights that `start` had at `step` are these, or led to them."""
        end = self.step
        for own_start, first_step in reversed(self.starts):
            if start == own_start and step <= end:
                return True
            end = first_step
        return False


@dataclass(frozen=True)
class SavedFile:
    """What a history knows of one checkpoint or weights file. The fields' names are stored."""

    start: str | None  # The id of the start that wrote it. With None, no run may replace it.
    step: int
    stamp: str | None  # None if a plugin wrote it, which may do so at any later time.
    needs: str | None = None  # The file beside it that holds its frozen weights.
    by_plugin: bool = False  # A CheckpointIO plugin wrote it, in any format.

    def same_as(self, other: "SavedFile | None") -> bool:
        """Whether both stand for the same content."""
        if other is None or (self.step, self.stamp) != (other.step, other.stamp):
            return False
        return self.stamp is not None or self.start == other.start


@dataclass
class History:
    """The content of `.lineage.json`."""

    # Each has "id", "step" and "time", the checkpoint that it began "from", and under "set_aside" the archive it made.
    starts: list[dict[str, Any]] = field(default_factory=list)
    latest: tuple[str, int] | None = None  # The start and the step of the newest checkpoint, or of the run's end.
    files: dict[str, SavedFile] = field(default_factory=dict)  # By their names relative to the run's folder.

    @classmethod
    def from_json(cls, text: bytes, place: object) -> "History | None":
        """Parse the history of the run at `place`. None if it is damaged."""
        try:
            content = json.loads(text)
            if content["format_version"] <= VERSION:
                starts = [start | {"id": str(start["id"])} for start in content["starts"]]
                latest = (str(content["tip"][0]), int(content["tip"][1])) if content["tip"] else None
                files = {name: SavedFile(**fields) for name, fields in content["files"].items()}
                return cls(starts, latest, files) if all(map(_is_well_formed, files, files.values())) else None
        except (ValueError, KeyError, TypeError, AttributeError, IndexError, RecursionError):
            return None
        raise SettingError(f"{place} was written by a newer release. Upgrade to continue it.")

    def to_json(self) -> bytes:
        content = {"format_version": VERSION, "starts": self.starts, "tip": self.latest, "files": self.files}
        return json.dumps(content, default=vars).encode() + b"\n"  # With an indent, json would loop in Python.

    def copy(self) -> "History":
        return History(list(self.starts), self.latest, dict(self.files))

    @property
    def start_ids(self) -> list[str]:
        return [start["id"] for start in self.starts]

    @property
    def latest_step(self) -> int:
        return self.latest[1] if self.latest else 0

    @property
    def current_files(self) -> dict[str, SavedFile]:
        """The files that are not archived."""
        return {name: saved for name, saved in self.files.items() if not name.startswith("earlier-")}

    def writer_of(self, name: str) -> str | None:
        """The id of the start that wrote a file, if that is known."""
        return self.files[name].start if name in self.files else None


def _is_well_formed(name: str, saved: SavedFile) -> bool:
    """A history may come from a store, so none of its names may lead out of the run's folder."""
    has_right_types = isinstance(saved.step, int) and isinstance(saved.stamp, str | None)
    return has_right_types and stays_inside(name) and (not saved.needs or stays_inside(saved.needs))


def log_names(weights: Iterable[str]) -> list[str]:
    """The files that describe a run with these weights files: its logs, and `prefix.json` for `prefix-N.pth`."""
    prefixes = {name.rpartition("-")[0] for name in weights if name.endswith(".pth") and "-" in name}
    return [*LOGS, *(f"{prefix}.json" for prefix in sorted(prefixes))]

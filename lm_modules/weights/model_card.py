"""The model card of an export: where the weights came from, what they were trained on, and how they scored.

A card is made to be published. So it takes only the settings listed here, and of a path or URL only the last name.
"""

import json
import math
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

import yaml

from ..callbacks.storage.secrets import short_url
from ..data.batches.settings import data_paths
from ..data.files.hub import hub_dataset
from ..models.module import LanguageModel
from ..version import __version__
from .checkpoint import LoadedCheckpoint
from .hub import hub_name
from .resolve import read_run_config

_MODEL_SETTINGS = ("version", "n_layer", "n_embd", "n_head", "vocab_size", "optimizer", "weight_decay", "dropout")
_LORA_SETTINGS = ("lora_rank", "lora_alpha", "lora_dropout", "lora_targets", "frozen_dtype")
_RUN_SETTINGS = {
    "data": ("subset", "split", "ctx_len", "micro_bsz", "pack"),
    "lr": ("init", "final", "warmup_steps", "decay"),
    "trainer": ("accumulate_grad_batches", "gradient_clip_val", "precision"),
}
MERGED_INTO_NF4 = "The adapters are merged into the base as training had it: rounded to NF4, and not the original."
PEFT_ON_NF4 = "It was trained on the base rounded to NF4, which `load_in_4bit` with the quant type `nf4` gives."
_SCORES = ("train/loss", "val/", "test/", "benchmark/")


def write_model_card(
    checkpoint: LoadedCheckpoint, model: LanguageModel, base: str | None, library: str, folder: Path
) -> None:
    """Write README.md. `base` names what the weights started from, and `library` is `transformers` or `peft`."""
    header: dict[str, Any] = {"library_name": library, "pipeline_tag": "text-generation", "tags": ["lm-modules"]}
    origin = "Trained" if checkpoint.saved_settings else "Converted"
    on_hub = hub_name(base)
    if on_hub:
        header["base_model"] = on_hub.repository
        origin += f" from {_as_code(base)}"
    elif base:
        origin += f" from {_as_code(_file_name(base))}"
    model_type = model.settings.get("config", {}).get("model_type") or model.architecture
    title = f"A LoRA adapter for {model_type}" if library == "peft" else f"A {model_type} model"
    parameters = sum(weight.numel() for weight in model.network.parameters())

    run = read_run_config(checkpoint.run_dir)
    metrics = _metrics_up_to(checkpoint)
    on_the_hub = map(hub_dataset, data_paths((run.get("data") or {}).get("path")))
    if datasets := [match["repository"] for match in on_the_hub if match and match["revision"]]:  # A run adds that.
        header["datasets"] = datasets
    lines = [
        f"---\n{yaml.safe_dump(header, sort_keys=False)}---\n",
        f"# {title}\n",
        f"{origin} with lm-modules {__version__}. The model has {parameters:,} parameters.",
    ]
    if checkpoint.merged_into_nf4:
        lines.append(f"\n{PEFT_ON_NF4 if library == 'peft' else MERGED_INTO_NF4}")
    lines += _table("Data", ("Use", "Files"), _data_rows(run))
    lines += _table("Settings", ("Setting", "Value"), _settings_rows(checkpoint, model, run, metrics))
    lines += _table("Scores", ("Metric", "Value", "Measured at update"), _score_rows(metrics))
    (folder / "README.md").write_text("\n".join(lines) + "\n", encoding="utf-8")


def _data_rows(run: Mapping[str, Any]) -> list[tuple[str, ...]]:
    data = run.get("data") or {}
    rows: list[tuple[str, ...]] = []
    for use, key in (("Training", "path"), ("Validation", "val_path")):
        if data.get(key):
            rows.append((use, ", ".join(_as_code(_file_name(path)) for path in data_paths(data[key]))))
    return rows


def _settings_rows(
    checkpoint: LoadedCheckpoint, model: LanguageModel, run: Mapping[str, Any], metrics: list[dict[str, Any]]
) -> list[tuple[str, ...]]:
    settings = {**model.settings, **checkpoint.saved_settings}
    for name, key in (("optimizer", "class_path"), ("objective", "name")):  # Their arguments may be private.
        if isinstance(settings[name], dict):
            settings[name] = settings[name].get(key)
    names = [*_MODEL_SETTINGS, "objective"]
    if settings["lora_rank"]:
        names += _LORA_SETTINGS
    if settings["objective"] == "dpo":
        names.append("dpo_beta")
    shown = {f"model.{name}": settings.get(name) for name in names}
    for section, keys in _RUN_SETTINGS.items():
        shown |= {f"{section}.{key}": (run.get(section) or {}).get(key) for key in keys}
    shown["updates"] = checkpoint.step
    if metrics and not checkpoint.step:
        shown["updates"] = metrics[-1]["step"]
    return [(_as_code(name), _as_code(value)) for name, value in shown.items() if value]


def _score_rows(metrics: list[dict[str, Any]]) -> list[tuple[str, ...]]:
    """Each score's last value."""
    rows: dict[str, tuple[str, ...]] = {}
    for logged in metrics:
        for key, value in logged.items():
            if key.startswith(_SCORES) and isinstance(value, int | float):
                name = _as_code(_metric_name(key))
                rows[name] = name, f"{value:.4g}", f"{logged['step']:,}"
    return list(rows.values())


def _metrics_up_to(checkpoint: LoadedCheckpoint) -> list[dict[str, Any]]:
    """The rows of the run's metrics.jsonl up to these weights. Later scores are those of other weights."""
    if checkpoint.run_dir is None or not (checkpoint.run_dir / "metrics.jsonl").is_file():
        return []
    epoch = re.search(r"-(\d+)\.pth$", checkpoint.path.name)
    last: float
    if checkpoint.step is not None:
        key, last = "step", checkpoint.step
    elif epoch:
        key, last = "epoch", int(epoch[1])
    elif checkpoint.path.stem.endswith("-final"):
        key, last = "epoch", math.inf
    else:
        return []
    rows = []
    for line in (checkpoint.run_dir / "metrics.jsonl").read_bytes().splitlines():
        try:
            row = json.loads(line)
        except ValueError:  # A run that is going on, or was killed, may have written half a line.
            continue
        if row.get(key, 0) > last:
            break
        rows.append(row)
    return rows


def _file_name(path: str) -> str:
    """The last name in a path or a URL, without its folders, host, login or query."""
    if "://" in path:
        path = urlsplit(short_url(path)).path
    return re.split(r"[/\\]", path.rstrip("/\\"))[-1]


def _metric_name(key: str) -> str:
    """A metric's key, in which the name of a validation set may be a path, without that path's folders."""
    kind, _, rest = key.partition("/")
    source, _, metric = rest.rpartition("/")
    return "/".join(part for part in (kind, _file_name(source), metric) if part)


def _as_code(value: Any) -> str:
    """Inline code that cannot break out of a table's cell."""
    if isinstance(value, list):
        value = ", ".join(map(str, value))
    return "`" + re.sub(r"[`|\x00-\x1f]", " ", str(value)) + "`"


def _table(title: str, columns: tuple[str, ...], rows: list[tuple[str, ...]]) -> list[str]:
    if not rows:
        return []
    lines = [f"\n## {title}\n", f"| {' | '.join(columns)} |", "|---" * len(columns) + "|"]
    return lines + [f"| {' | '.join(row)} |" for row in rows]

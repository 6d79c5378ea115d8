"""What `validate` and `test` do: score every token once, and print the metrics as JSON."""

import json
import math
from pathlib import Path
from typing import Any

from ..errors import UserError
from .assembly import make_data, make_model
from .config_files import read_config
from .program import Program, build_trainer
from .progress import Progress

# How the run read its records. These carry over to another corpus; its files and their format do not.
_READING = ("ctx_len", "micro_bsz", "text_key", "prompt_template", "answer_template", "label_words")
_TOKENS_IN_A_BATCH = 8192


def score(command: str, argv: list[str]) -> None:
    program = Program(command, argv, weights_of=_weights_of)
    settings, whole = _data_settings(program)
    data = make_data(settings, program.choice)
    if whole:
        data.score_all()
    data.open()
    model = make_model(program.choice, data)
    trainer_settings, _ = program.instantiate_parts()
    if not program.arguments.typed("trainer.limit_val_batches"):
        trainer_settings["limit_val_batches"] = None  # A recipe's limit is there to keep training quick.
    trainer = build_trainer(trainer_settings, model, [], Progress(), training=False)
    if not data.val_dataloader() and not (command == "test" and data.test_dataloader()):
        raise UserError("This run holds out no data. Give --data.path.")
    if trainer.is_global_zero:
        print(f"Scoring {_weights_of(program)} on {data.describe()}", flush=True)
    results = getattr(trainer, command)(model, datamodule=data, verbose=False)
    if trainer.is_global_zero:
        metrics = results[0] | data.derived_metrics(results[0])
        print(json.dumps({name: value if math.isfinite(value) else None for name, value in metrics.items()}))


def _weights_of(program: Program) -> str:
    """A run's own config names both its folder and the weights that it started from. The folder is what is meant."""
    config = program.config
    source = config.weights if program.arguments.typed("weights") else config.ckpt_path or config.run_dir
    if not (source := source or config.weights):
        raise UserError("There is nothing to score. Give --weights.")
    return source


def _data_settings(program: Program) -> tuple[dict[str, Any], bool]:
    """The data's settings, over those of the weights' run, and whether all of `path` is to be scored."""
    weights, arguments = program.choice.weights, program.arguments
    assert weights is not None
    parsed = program.config.data.as_dict()
    in_files = {key for file in arguments.files for key in file.settings.get("data") or {}}
    given = {key: value for key, value in parsed.items() if key in in_files or arguments.typed(f"data.{key}")}
    own = _run_data(weights.run_dir)
    path = given.get("path")
    whole = bool(path) and (arguments.typed("data.path") or path != own.get("path"))
    if not path and not own:
        raise UserError(f"{weights.origin} lies in no run folder, so it has no split of its own. Give --data.path.")
    if whole:
        own = {key: own[key] for key in _READING if key in own}
    ctx_len = (own | given).get("ctx_len") or weights.settings.get("ctx_len") or parsed["ctx_len"]
    fitting = {"ctx_len": ctx_len, "micro_bsz": max(1, _TOKENS_IN_A_BATCH // ctx_len)}
    return parsed | fitting | own | given, whole


def _run_data(run_dir: Path | None) -> dict[str, Any]:
    if run_dir is None or not (run_dir / "run.json").is_file():
        return {}
    return read_config(str(run_dir / "config.yaml")).settings.get("data") or {}

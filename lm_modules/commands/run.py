"""A training run, settled and checked before anything is written or allocated."""

import hashlib
import json
import math
import os
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from ..callbacks import RunCheckpoint
from ..errors import UserError, require_positive
from ..strategies.select import plan
from ..weights.loading import open_weights
from .assembly import make_data, make_model
from .model_choice import class_path
from .program import Program
from .run_folder import Identity, RunFolder, default_folder, differences

_SPEED_SETTINGS = ("grad_cp", "compile")  # A run may change these when it resumes.


class Run:
    """The data, the empty model, the callbacks, the length and the folder that a `fit` command line asks for."""

    def __init__(self, argv: Sequence[str]) -> None:
        self.program = Program("fit", argv, weights_of=_weights_of)
        self.config = config = self.program.config
        self.trainer_settings, self.callbacks = self.program.instantiate_parts()
        self.accumulation: int = config.trainer.accumulate_grad_batches
        require_positive(accumulate_grad_batches=self.accumulation)
        if config.epoch_begin < 0:
            raise UserError(f"epoch_begin must not be negative, and is {config.epoch_begin}.")

        self.data = make_data(config.data.as_dict(), self.program.choice)
        self.first_step: int = config.epoch_begin * self.data.epoch_steps
        self.total_steps = self._total_steps()
        if config.data.path:
            self.data.open()
        elif not (self.data.settings.vocab_size or self.program.choice.weights):
            raise _no_data(self.program)  # Even a dry run needs the vocabulary's size.
        self.model = make_model(self.program.choice, self.data)
        self.parameters = sum(weight.numel() for weight in self.model.parameters())
        self.trust = {key: value for key, value in self.model.settings.items() if key == "trust_remote_code"}
        self.plan = plan(self.trainer_settings, self.model)
        self.tokens_per_sample = self.data.tokens_per_sample if config.data.path else self.data.ctx_len
        self.tokens_per_step = (
            self.tokens_per_sample * self.data.micro_bsz * self.accumulation * self.plan.data_parallel_size
        )
        self.folder = self._folder()

    def _total_steps(self) -> int | None:
        """The update at which the run ends. Both limits count from `epoch_begin`."""
        trainer = self.config.trainer
        limits = [] if trainer.max_steps == -1 else [trainer.max_steps]
        if trainer.max_epochs not in (None, -1):
            limits.append(trainer.max_epochs * self.data.epoch_steps)
        if not limits and trainer.max_epochs is None and trainer.max_time is None:
            raise UserError("The run has no length. Give --trainer.max_steps or --trainer.max_epochs.")
        if limits and min(limits) < 1:
            raise UserError("trainer.max_steps and trainer.max_epochs must be at least 1, or -1 for no limit.")
        return self.first_step + min(limits) if limits else None

    def loop_settings(self) -> dict[str, Any]:
        """The Trainer's limits. Ours count updates from `epoch_begin`; Lightning's validation counts micro-batches."""
        epochs = self.config.trainer.max_epochs
        last_epoch = -1 if epochs in (None, -1) else self.config.epoch_begin + epochs
        settings = {"max_steps": self.total_steps or -1, "max_epochs": last_epoch}
        interval = self.config.trainer.val_check_interval
        if isinstance(interval, float) and interval != 1:
            interval = max(1, int(interval * self.data.epoch_steps if interval < 1 else interval))
        if isinstance(interval, int):
            require_positive(val_check_interval=interval)
            return settings | {"val_check_interval": interval * self.accumulation, "check_val_every_n_epoch": None}
        return settings

    def _folder(self) -> RunFolder:
        config, choice = self.config, self.program.choice
        origin: Identity = {
            "model": self.model.architecture,
            "data": self.data.fingerprint if config.data.path else None,
            "data.ctx_len": self.data.ctx_len,
            "data.epoch_steps": self.data.epoch_steps,
            "data.seed": config.data.seed,
            "seed_everything": config.seed_everything,
            "weights": choice.weights and choice.weights.fingerprint,
            "epoch_begin": config.epoch_begin,
        }
        model = model_identity(self.model.settings)
        tokenizer = hashlib.sha256(json.dumps(self.model.tokenizer_record, sort_keys=True).encode()).hexdigest()[:16]
        # Only what was chosen enters the name, so that a setting added in a later release renames no folder.
        defaults = model_identity(self.model.defaults())
        chosen = {key: value for key, value in model_identity(choice.settings).items() if value != defaults.get(key)}
        files = self.program.arguments.files
        name = files[0].path.stem if files else self.model.architecture
        named = config.run_dir or config.trainer.default_root_dir
        path = Path(named).expanduser() if named else default_folder(name, origin | chosen)
        return RunFolder(path, origin | model | {"tokenizer": tokenizer})

    def check_folder(self) -> None:
        """Refuse a folder, or a `ckpt_path`, that belongs to another run."""
        weights = self.program.choice.weights
        if weights is not None and self.config.epoch_begin:
            last = sys.maxsize if self.total_steps is None else math.ceil(self.total_steps / self.data.epoch_steps)
            settled = {"model", "tokenizer", *(f"model.{name}" for name in weights.fixed)}
            self.folder.check_continuation(weights.origin, settled, range(self.config.epoch_begin, last))
        else:
            self.folder.check_free()
        if self.config.ckpt_path:
            self._check_checkpoint(Path(self.config.ckpt_path).expanduser())

    def _check_checkpoint(self, path: Path) -> None:
        if path.suffix != ".ckpt":
            raise UserError(f"--ckpt_path takes a .ckpt from a run's checkpoints folder. For {path}, use --weights.")
        saved = open_weights(path, **self.trust)
        identity = {key: value for key, value in self.folder.identity.items() if key != "weights"}
        found = differences({"model": saved.model_class.architecture} | model_identity(saved.settings), identity)
        if saved.run_dir is not None:
            found |= RunFolder(saved.run_dir, identity).differences() or {}
        if found:
            raise UserError(
                f"{path} belongs to a different run ({'; '.join(found.values())}). "
                f"To start from its weights, use --weights {path}."
            )

    def checkpoint(self) -> Path | None:
        """Where the run resumes, if it does."""
        if self.config.ckpt_path:
            return Path(self.config.ckpt_path).expanduser()
        folder = getattr(self.callbacks.get("checkpoint"), "dirpath", None) or self.folder.path
        return RunCheckpoint(folder).latest() if self.folder.holds() else None

    def is_complete(self, checkpoint: Path | None) -> bool:
        step = checkpoint.stem.removeprefix("step-") if checkpoint else ""
        return step.isdecimal() and self.total_steps is not None and int(step) >= self.total_steps

    def resolved_settings(self) -> dict[str, Any]:
        """A config that runs this again from any working folder."""
        settings = self.program.settings()
        settings |= {"run_dir": str(self.folder.path.absolute()), "ckpt_path": None}
        settings["weights"] = _absolute(settings["weights"])
        for key in ("path", "val_path", "tokenizer"):
            settings["data"][key] = _absolute(settings["data"][key])
        return {"model": {"class_path": class_path(type(self.model)), "init_args": self.model.settings}} | settings


def _weights_of(program: Program) -> str | None:
    """Missing data is reported first, since opening the weights may start a long download."""
    config, arguments = program.config, program.arguments
    if not (arguments.files or arguments.flags):
        raise UserError("There is nothing to train. Start with --config rwkv.yaml.")
    if not (config.data.path or config.dry_run or arguments.typed("print_config")):
        raise _no_data(program)
    return config.weights


def _no_data(program: Program) -> UserError:
    notes = "".join(f"\n{file.header}" for file in program.arguments.files[:1] if file.is_bundled)
    return UserError(f"There is no data to train on. Give --data.path.{notes}")


def model_identity(settings: dict[str, Any]) -> Identity:
    return {
        f"model.{key}": value for key, value in json.loads(json.dumps(settings)).items() if key not in _SPEED_SETTINGS
    }


def _absolute(value: Any) -> Any:
    """Make local paths absolute, and leave names, such as `builtin` or a hub model's, as they are."""
    if isinstance(value, list):
        return [_absolute(item) for item in value]
    if isinstance(value, dict):
        return {_absolute(path): weight for path, weight in value.items()}
    is_local = (
        isinstance(value, str)
        and "://" not in value
        and (os.path.exists(value) or os.path.exists(f"{value}.idx") or "*" in value)
    )
    return os.path.abspath(os.path.expanduser(value)) if is_local else value

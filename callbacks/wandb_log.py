"""Logs on Weights & Biases."""

import html
import os
import secrets
import shlex
import sys
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from datetime import datetime
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

from .core.base import Callback, Row
from .core.hooks import ModuleHooks
from .core.metrics import MetricsRecorder, run_settings
from .errors import SettingError, require_at_least
from .storage.secrets import without_secrets

if TYPE_CHECKING:
    from pytorch_lightning import LightningModule, Trainer


class WandbLog(Callback):
    """Send FileLog's rows to wandb. Without a login or a working service, it warns once and keeps them on disk.

    A resumed run goes on in the same wandb run. The key comes from `wandb login` or `WANDB_API_KEY`, and is never a
    setting. Set the attribute `settings` to record those, in place of what the module and the Trainer tell.

    Args:
        dirpath: The folder in which wandb keeps its `wandb` folder. None takes the Trainer's.
        project: The wandb project. None leaves it to wandb.
        name: The run's name. None takes `WANDB_NAME`, or makes one of the vocabulary, context, depth, width and time.
        entity: The wandb user or team.
        mode: `offline` only writes to disk. None leaves it to `WANDB_MODE`.
        timeout: The seconds to wait for the service at the start, and again at the end.
    """

    writes_files = True

    def __init__(
        self,
        dirpath: str | Path | None = None,
        project: str | None = None,
        name: str | None = None,
        entity: str | None = None,
        mode: Literal["online", "offline"] | None = None,
        timeout: float = 30.0,
    ) -> None:
        super().__init__(dirpath)
        require_at_least(1, timeout=timeout)
        if find_spec("wandb") is None:
            raise SettingError("WandbLog needs wandb. Install it, or leave WandbLog out.")
        self.project, self.name, self.entity, self.mode, self.timeout = project, name, entity, mode, timeout
        self.settings: dict[str, Any] | None = None
        self._identity: dict[str, str] = {}  # The run's id and name.
        self._run: Any = None
        self._has_started = False
        self._has_warned = False
        self._project_owns_run = False  # It opened the run itself, and will finish it.

    def setup(self, trainer: "Trainer", pl_module: "LightningModule", stage: str) -> None:
        super().setup(trainer, pl_module, stage)
        MetricsRecorder.of(trainer)
        if stage == "fit" and trainer.global_step == 0:
            self._identity, self._has_warned = {}, False

    def on_log_start(self, trainer: "Trainer") -> None:
        self._has_started = True
        identity = self._identity or {"id": secrets.token_hex(6), "name": _run_name(trainer.lightning_module)}
        self._identity = {  # A sweep's agent chooses both through the environment.
            "id": os.environ.get("WANDB_RUN_ID") or identity["id"],
            "name": os.environ.get("WANDB_NAME") or identity["name"],
        }
        config = run_settings(trainer, self.settings)
        try:
            with _arguments_without_secrets():
                self._run = self._connect(config)
        except Exception as error:
            self._warn(f"wandb failed ({_reason(error)}), so training goes on without it.")

    def on_log_row(self, trainer: "Trainer", row: Row) -> None:
        self._log(trainer, row)

    def on_log_text(self, trainer: "Trainer", name: str, text: str) -> None:
        import wandb

        # The text itself is for tables and the API. Only media get a panel with a slider for the step.
        page = wandb.Html(f"<pre>{html.escape(text)}</pre>", data_is_not_path=True)
        self._log(trainer, {"step": self.clock.step, name: text, f"{name}_view": page})

    def _log(self, trainer: "Trainer", row: dict[str, Any]) -> None:
        if not self._has_started:  # Validation or a test, outside `fit`.
            self.on_log_start(trainer)
        try:
            if self._run:
                self._run.log(row)
        except Exception as error:
            self._warn(f"wandb failed ({_reason(error)}), so training goes on without it.")
            self._finish(1)

    def on_exception(self, trainer: "Trainer", pl_module: "LightningModule", exception: BaseException) -> None:
        self._finish(0 if isinstance(exception, SystemExit) else 1)
        super().on_exception(trainer, pl_module, exception)

    def close(self) -> None:
        self._finish(0)
        self._has_started = False
        super().close()

    def state_dict(self) -> dict[str, Any]:
        return self._identity

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self._identity = state_dict

    def _connect(self, config: dict[str, Any]) -> Any:
        """The wandb run to log to: online if that works, and offline otherwise."""
        import wandb

        self._project_owns_run = wandb.run is not None and wandb.run.id == self._identity["id"]
        if self._project_owns_run:
            return wandb.run
        mode = self.mode or wandb.setup().settings.mode
        if mode in ("offline", "dryrun", "disabled"):
            return self._start(mode, config)
        try:
            if wandb.run or wandb.login(prompt=False, verify=False):
                return self._start(mode, config)
            problem = "wandb has no login (run `wandb login`)"
        except Exception as error:
            problem = f"wandb did not accept the run ({_reason(error)})"
            # The client's helper process holds on to the id of a run that timed out, until it is restarted.
            if wandb.setup().most_recent_active_run is None:
                wandb.teardown()
            else:
                self._identity["id"] = secrets.token_hex(6)
        run = self._start("offline", config)
        self._warn(f"{problem}, so it logs offline. Upload later with `{_sync_command(Path(run.dir).parent)}`.")
        return run

    def _start(self, mode: Any, config: dict[str, Any]) -> Any:
        import wandb

        self.folder.mkdir(parents=True, exist_ok=True)
        run = wandb.init(
            dir=self.folder,
            project=self.project,
            entity=self.entity,
            id=self._identity["id"],
            name=self.name or self._identity["name"],
            config=config,
            mode=mode,
            resume=None if "WANDB_RESUME" in os.environ else "allow",  # Offline too, or a sync replaces the rows.
            reinit="create_new",  # The project may have a run of its own open.
            settings=wandb.Settings(
                console="off",
                quiet=True,
                init_timeout=self.timeout,
                finish_timeout=self.timeout,
                finish_timeout_raises=True,
            ),
        )
        # wandb drops a row whose own step number is not new, as after a resume. So ours is a column, and the x-axis.
        run.define_metric("*", step_metric="step")
        return run

    def _finish(self, exit_code: int) -> None:
        run, self._run = self._run, None
        if run and not self._project_owns_run:
            folder = self.folder / "wandb"
            with suppress(Exception):
                folder = Path(run.dir).parent
            try:
                run.finish(exit_code)
            except Exception as error:
                self._warn(f"wandb did not take every row ({_reason(error)}). Upload with `{_sync_command(folder)}`.")

    def _warn(self, message: str) -> None:
        if not self._has_warned:
            self._has_warned = True
            warnings.warn(message, stacklevel=2)


def _sync_command(folder: Path) -> str:
    return f"wandb sync --include-online {shlex.quote(str(folder))}"


@contextmanager
def _arguments_without_secrets() -> Iterator[None]:
    """wandb records the command line, where a URL may hold a key."""
    given, sys.argv = sys.argv, without_secrets(sys.argv)
    try:
        yield
    finally:
        sys.argv = given


def _reason(error: Exception) -> str:
    """The error's kind alone, since its text may quote a key."""
    return type(error).__name__


def _run_name(module: Any) -> str:
    """RWKV-LM's form, such as `65 ctx64 L4 D128 2026-01-31-12-00-00`, or the class and the time."""
    settings = {**module.hparams, **ModuleHooks(module).settings}
    sizes = []
    for name, label in {"vocab_size": "", "ctx_len": "ctx", "n_layer": "L", "n_embd": "D"}.items():
        size = settings.get(name, getattr(module, name, None))
        if size:
            sizes.append(f"{label}{size}")
    return f"{' '.join(sizes) or type(module).__name__} {datetime.now():%Y-%m-%d-%H-%M-%S}"

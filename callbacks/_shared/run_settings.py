"""A run's settings as plain data that is safe to publish."""

import re
from collections.abc import Mapping
from pathlib import PurePath
from typing import TYPE_CHECKING, Any

from .offers import settings_of

if TYPE_CHECKING:
    from pytorch_lightning import Trainer

HIDDEN = "<hidden>"
_SECRET_NAME = re.compile(
    r"^(key|token)$|api_?key|secret|password|credential|connection_string"
    r"|(access|account|auth|hf|hub|sas|session|wandb)_(key|token)(_id)?$",
    re.IGNORECASE,
)
_SECRET_IN_URL = re.compile(
    r"(?<=://)(?:[^/\s]+|[^/:@\s]+:(?!:|\d+/)[^@\s]+)(?=@)"  # Before the host. A secret key may hold a slash.
    r"|(?<=[?&;])([\w-]*(?:key|keyid|token|signature|sig|credential|secret|password|pwd|auth)=)[^&\s]+",
    re.IGNORECASE,
)
_TRAINER = ("max_steps", "max_epochs", "accumulate_grad_batches", "gradient_clip_val", "precision", "world_size")


def run_settings(trainer: "Trainer", given: Mapping[str, Any] | None) -> dict[str, Any]:
    """The given settings, or else those that the module, the data and the Trainer tell."""
    if given is None:
        module, data = trainer.lightning_module, trainer.datamodule  # type: ignore[attr-defined]
        given = {
            "model": {"class": type(module).__name__, **settings_of(module)},
            "data": dict(getattr(data, "hparams", {})),
            "trainer": {name: getattr(trainer, name) for name in _TRAINER},
        }
    return without_secrets(given)


def without_secrets(value: Any, name: str = "") -> Any:
    """A text or nested settings as plain data, with keys and passwords hidden, by their names and within URLs."""
    if isinstance(value, Mapping):
        return {str(key): without_secrets(item, str(key)) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [without_secrets(item, name) for item in value]
    if value is None or isinstance(value, bool | int | float):
        return value
    if _SECRET_NAME.search(name):
        return HIDDEN
    if isinstance(value, str | PurePath):
        return _SECRET_IN_URL.sub(lambda match: (match[1] or "") + HIDDEN, str(value))
    return f"<{type(value).__name__}>"

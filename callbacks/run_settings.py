"""A run's settings as plain data that is safe to publish."""

import re
from collections.abc import Mapping
from pathlib import PurePath
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from pytorch_lightning import Trainer

HIDDEN = "<hidden>"
_SECRET_NAME = re.compile(
    r"^(key|token)$|api_?key|secret|password|credential|(access|auth|hf|hub|wandb)_(key|token)$", re.IGNORECASE
)
_SECRET_IN_URL = re.compile(
    r"(?<=://)[^/@\s]+(?=@)|(?<=[?&])((?:\w|-)*(?:key|token|signature|sig|credential)=)[^&\s]+", re.I
)
_TRAINER = ("max_steps", "max_epochs", "accumulate_grad_batches", "gradient_clip_val", "precision", "world_size")


def run_settings(trainer: "Trainer", given: Mapping[str, Any] | None) -> dict[str, Any]:
    """The given settings, or else those that the module, the data and the Trainer tell."""
    if given is None:
        module, data = trainer.lightning_module, trainer.datamodule  # type: ignore[attr-defined]
        settings = getattr(module, "settings", None)
        given = {
            "model": {
                "class": type(module).__name__,
                **(settings if isinstance(settings, Mapping) else module.hparams),
            },
            "data": dict(getattr(data, "hparams", {})),
            "trainer": {name: getattr(trainer, name) for name in _TRAINER},
        }
    return _plain(given)


def _plain(value: Any, name: str = "") -> Any:
    if isinstance(value, Mapping):
        return {str(key): _plain(item, str(key)) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_plain(item, name) for item in value]
    if value is None or isinstance(value, bool | int | float):
        return value
    if _SECRET_NAME.search(name):
        return HIDDEN
    if isinstance(value, str | PurePath):
        return _SECRET_IN_URL.sub(lambda match: (match[1] or "") + HIDDEN, str(value))
    return f"<{type(value).__name__}>"

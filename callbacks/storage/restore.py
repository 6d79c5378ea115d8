from typing import Any

from .mirror import Mirror


def restore(url: str, folder: Any, report: object, vet: Any) -> None:  # SHIM: use Mirror.restore
    Mirror(url, folder).restore(vet)

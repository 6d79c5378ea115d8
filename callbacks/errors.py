"""The errors that callbacks raise. Each message is complete without a traceback."""


class SettingError(ValueError):
    """A setting that cannot work, found before training starts."""


class RunError(RuntimeError):
    """A run that cannot go on, such as one that diverged or filled its disk."""


class StoreError(RunError):
    """A store did not answer, or refused a request. This never means that a file is absent.

    Args:
        message: What could not be done, and why.
        reason: The cause alone, in a few words that hold no secret.
        denied: Whether the store answered that access is denied.
    """

    def __init__(self, message: str, reason: str = "", denied: bool = False) -> None:
        super().__init__(message)
        self.reason, self.denied = reason, denied


def require_at_least(least: float, **settings: float | None) -> None:
    """Refuse any setting below `least`, by its name. None passes."""
    for name, value in settings.items():
        if value is not None and not value >= least:
            raise SettingError(f"{name} must be at least {least}, not {value}.")

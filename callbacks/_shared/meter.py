from typing import Any

from ..core.base import UpdateClock, find


def off_the_clock(trainer: Any) -> Any:  # SHIM: use self.clock.paused()
    return find(trainer, UpdateClock)[0].paused()

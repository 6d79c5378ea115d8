"""The state of every global random generator, in a form that opens with `weights_only=True`."""

import random
from typing import Any

import numpy as np
import torch


def get_random_state(device: torch.device) -> dict[str, Any]:
    name, key, *rest = np.random.get_state()
    state = {
        "python": random.getstate(),
        "numpy": (name, np.asarray(key).tolist(), *rest),
        "torch": {"cpu": torch.get_rng_state()},
    }
    if device.type != "cpu" and hasattr(torch, device.type):
        state["torch"][device.type] = getattr(torch, device.type).get_rng_state(device)  # type: ignore[index]
    return state


def set_random_state(state: dict[str, Any], device: torch.device) -> None:
    version, words, spare_normal = state["python"]
    random.setstate((version, tuple(words), spare_normal))
    np.random.set_state(tuple(state["numpy"]))
    torch.set_rng_state(state["torch"]["cpu"].cpu())
    if device.type != "cpu" and device.type in state["torch"]:
        getattr(torch, device.type).set_rng_state(state["torch"][device.type].cpu(), device)

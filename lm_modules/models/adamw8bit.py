"""AdamW with its two moments in 8 bits (Dettmers et al., 2022). This module imports bitsandbytes, which is an extra."""

from collections.abc import Callable
from typing import Any

import torch

from ..ops.nf4 import import_bitsandbytes

_Base: Any = import_bitsandbytes().optim.AdamW8bit


class AdamW8bit(_Base):
    """bitsandbytes' optimiser, whose own step waits for the GPU after every weight, for the sake of paged state."""

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        loss = closure() if closure else None
        with torch.no_grad():
            for group_index, group in enumerate(self.param_groups):
                for index, weight in enumerate(group["params"]):
                    if weight.grad is None:
                        continue
                    if not self.state[weight]:
                        self.init_state(group, weight, group_index, index)
                    self.update_step(group, weight, group_index, index)
        return loss

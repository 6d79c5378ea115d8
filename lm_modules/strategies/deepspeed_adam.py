"""DeepSpeed's compiled Adam in place of torch's, where it can be built."""

import contextlib
import io
import logging

from torch.optim import Optimizer

log = logging.getLogger(__name__)

_SHARED_KEYS = ("params", "param_names", "lr", "betas", "eps", "weight_decay")


def compiled_adam(optimizer: Optimizer, offloaded: bool) -> Optimizer:
    """The same AdamW with DeepSpeed's CPU or fused CUDA kernel, or `optimizer` itself if that cannot be built."""
    from deepspeed.ops.adam import DeepSpeedCPUAdam, FusedAdam
    from deepspeed.ops.op_builder import CPUAdamBuilder, FusedAdamBuilder

    groups = [{key: group[key] for key in _SHARED_KEYS} for group in optimizer.param_groups]
    logging.getLogger("torch.utils.cpp_extension").setLevel(logging.ERROR)  # Its banner about an unfit compiler.
    try:
        with contextlib.redirect_stdout(io.StringIO()):
            (CPUAdamBuilder if offloaded else FusedAdamBuilder)().load(verbose=False)
            return DeepSpeedCPUAdam(groups, adamw_mode=True) if offloaded else FusedAdam(groups, adam_w_mode=True)
    except Exception as error:  # No compiler, no CUDA toolkit or the wrong one: each has an exception of its own.
        log.info("Using torch's fused AdamW, since DeepSpeed's Adam cannot be built: %s", error)
        return optimizer


def adopt_state(optimizer: Optimizer) -> None:
    """After a load: the run may have been saved on a machine that had the other implementation."""
    for group in optimizer.param_groups:
        group.update(optimizer.defaults | group)
    if "bias_correction" in optimizer.defaults:  # DeepSpeed's. torch's converts the step by itself.
        for state in optimizer.state.values():
            if "step" in state:
                state["step"] = int(state["step"])

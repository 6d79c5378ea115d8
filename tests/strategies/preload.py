"""What the fork server imports once, so that starting a rank costs a fraction of a second."""

import atexit
import gc
import importlib
import os

os.environ |= {"CUDA_VISIBLE_DEVICES": "", "DS_ACCELERATOR": "cpu", "OMP_NUM_THREADS": "1"}

for name in (
    "tests.strategies.runs",
    "deepspeed",
    "torch._inductor.compile_fx",  # DeepSpeed loads it with its first engine.
    "numba",
    "peft",
    "torch.distributed.checkpoint",
    "torch.distributed.fsdp",
    "torch.distributed.tensor.parallel",
    "lm_modules.commands.fit",
    "transformers.models.gpt2.modeling_gpt2",
    "transformers.models.gptj.modeling_gptj",
):
    importlib.import_module(name)

gc.freeze()  # DeepSpeed collects garbage often, and would visit all of these each time.
atexit.register(gc.unfreeze)  # Or Triton reports its objects as leaked.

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

# Every rank would load the kernels and the parser's parts for itself, for seconds. This starts no thread.
runs = importlib.import_module("tests.strategies.runs")
for name in ("rwkv4", "rwkv6", "rwkv7", "llama"):
    runs.build(name, empty=False).training_step(runs.update_batch(0, masked=True)).backward()
importlib.import_module("tests.harness").cli("fit", "--config=rwkv.yaml", "--print_config")

gc.freeze()  # DeepSpeed collects garbage often, and would visit all of these each time.
atexit.register(gc.unfreeze)  # Or Triton reports its objects as leaked.

"""Small models and batches, and a training run that any strategy can make."""

import logging
import traceback
import warnings
from contextlib import nullcontext
from types import SimpleNamespace
from typing import NamedTuple

import torch
from pytorch_lightning import Callback, Trainer

import lm_modules
from lm_modules.callbacks.core.ranks import full_state_dict
from lm_modules.models import filling
from lm_modules.models.lora import plain_name
from lm_modules.strategies.deepspeed import DeepSpeed
from lm_modules.strategies.fsdp import FSDP
from lm_modules.strategies.select import select_strategy

VOCAB, TIME = 37, 12  # An odd vocabulary cannot be divided evenly.
ROWS = 8  # In an update, however it is divided.
CLIP = 0.3  # Below every gradient norm here.

_GPTJ = {"model_type": "gptj", "n_layer": 2, "n_embd": 32, "n_head": 2, "rotary_dim": 8, "n_positions": TIME}
_GPT2 = {"model_type": "gpt2", "n_layer": 2, "n_embd": 32, "n_head": 2, "n_positions": TIME}
_NO_DROPOUT = {"resid_pdrop": 0.0, "embd_pdrop": 0.0, "attn_pdrop": 0.0, "bos_token_id": 0, "eos_token_id": 0}
_SIZE = {"n_layer": 2, "n_embd": 32}
_HYBRID = _SIZE | {"n_head": 2, "delta_value_heads": 4, "layer_types": ["linear_attention", "full_attention"]}
_MOE = {"model_type": "qwen3_moe", "num_hidden_layers": 1, "hidden_size": 32, "num_attention_heads": 2}
_MOE |= {"num_key_value_heads": 2, "num_experts": 3, "num_experts_per_tok": 2, "moe_intermediate_size": 16}
_NF4 = {"lora_rank": 2, "frozen_dtype": "nf4"}
MODELS = {
    "rwkv4": ("RWKV", _SIZE | {"version": 4}),
    "rwkv4-variants": ("RWKV", _SIZE | {"version": 4, "pre_ffn": True, "head_qk": 8}),
    "rwkv5": ("RWKV", _SIZE | {"version": 5, "head_size": 16}),
    "rwkv6": ("RWKV", _SIZE | {"version": 6, "head_size": 16}),
    "rwkv7": ("RWKV", _SIZE | {"version": 7, "head_size": 16}),
    "llama": ("LLaMA", _SIZE | {"n_head": 4, "n_kv_head": 2, "n_ffn": 48}),
    "qwen35": ("Qwen35", _HYBRID),
    "nanogpt": ("NanoGPT", _SIZE | {"n_head": 2}),
    "lora": ("NanoGPT", _SIZE | {"n_head": 2, "lora_rank": 2}),
    "gptj": ("HuggingFaceLM", {"config": _GPTJ | _NO_DROPOUT}),
    "gpt2": ("HuggingFaceLM", {"config": _GPT2 | _NO_DROPOUT}),
}


class Distilled(lm_modules.LLaMA):
    """Holds a frozen teacher, a layer and a bare weight, and calls its network with and without gradients."""

    def __init__(self, **settings):
        super().__init__(**settings)
        self.teacher = lm_modules.NanoGPT(
            vocab_size=VOCAB, ctx_len=TIME, n_head=2, n_layer=1, n_embd=32
        ).requires_grad_(False)
        self.mix = torch.nn.Linear(VOCAB, VOCAB)
        self.sharpness = torch.nn.Parameter(torch.ones(3))

    def loss(self, batch):
        with torch.no_grad():
            wanted = (self.teacher(batch.inputs) + self(batch.inputs.flip(1))).softmax(-1)
        logits = self.mix(self(batch.inputs)) * self.sharpness.mean()
        soft = torch.nn.functional.cross_entropy(logits.mT.float(), wanted.mT.float(), reduction="none")
        return lm_modules.Scores((soft * (batch.targets >= 0)).sum() + super().loss(batch).loss)


class Paired(lm_modules.LLaMA):
    def loss(self, batch):
        return super().loss(lm_modules.Batch(*batch, paired=True))


_LLAMA = MODELS["llama"][1] | {"n_layer": 1}  # Each tensor costs a sharded run some milliseconds at every use.
VARIANTS = {
    "distilled": (Distilled, _LLAMA),
    "dpo": (Paired, _LLAMA | {"objective": "dpo"}),
    "dpo-lora": (Paired, _LLAMA | {"objective": "dpo", "lora_rank": 2, "lora_tokens": [3]}),
    "rows": ("NanoGPT", MODELS["lora"][1] | {"n_layer": 1, "lora_tokens": [1, 2, 5]}),
    "rows-wrapped": ("HuggingFaceLM", MODELS["gpt2"][1] | {"lora_rank": 2, "lora_tokens": [1, 2, 5]}),
    "qwen": ("LLaMA", _LLAMA | {"qkv_bias": True, "qk_norm": True}),
    "state": ("RWKV", MODELS["rwkv7"][1] | {"state_tuning": True, "grad_cp": True}),
    "chunks": ("RWKV", MODELS["rwkv7"][1] | {"chunk_len": 5}),
    "chunks-lora": ("RWKV", MODELS["rwkv4"][1] | {"chunk_len": 5, "lora_rank": 2, "lora_tokens": [2]}),
    "chunks-hybrid": ("Qwen35", _HYBRID | {"chunk_len": 5, "tie_head": True}),
    "experts": ("HuggingFaceLM", {"config": _MOE, "lora_rank": 2}),
    "qlora": (Paired, _LLAMA | _NF4 | {"objective": "dpo", "grad_cp": True}),
    "qlora-experts": ("HuggingFaceLM", {"config": _MOE} | _NF4),
}


def build(name, seed=0, empty=True, **settings):
    torch.manual_seed(seed)
    kind, own = (MODELS | VARIANTS)[name]
    kind = getattr(lm_modules, kind) if isinstance(kind, str) else kind
    with filling.empty() if empty else nullcontext():
        model = kind(**{"vocab_size": VOCAB, "ctx_len": TIME} | own | settings)
    if name in ("state", "chunks-lora"):  # RWKV starts with zeros that would keep all gradient from what trains here.
        generator = torch.Generator().manual_seed(0)
        shapes = {name: weight.shape for name, weight in model.network.named_parameters() if not weight.requires_grad}
        model.source = {plain_name(name): 0.3 * torch.randn(size, generator=generator) for name, size in shapes.items()}
    return model


def strategy_of(name):
    """ZeRO-3 leaves weights as small as these whole, unless it is told not to."""
    if name == "zero3":
        return DeepSpeed(config={"zero_optimization": {"stage": 3, "stage3_param_persistence_threshold": 0}})
    if name == "fsdp-and-tensor":
        return FSDP(tensor_parallel_size=2)
    return name() if callable(name) else name


def update_batch(step, masked):
    """An update's rows, which can be learnt. With masks, rows count from no token to all of them."""
    generator = torch.Generator().manual_seed(step)
    tokens = torch.randint(3, (ROWS, TIME + 1), generator=generator).cumsum(1) % VOCAB
    targets = tokens[:, 1:].clone()
    if masked:
        prompts = torch.randint(TIME + 1, (ROWS, 1), generator=generator)
        targets[torch.arange(TIME) < prompts] = -100
        targets[: 2 * (step % 2)] = -100  # At times a whole micro-batch has nothing to learn.
    return tokens[:, :-1], targets


class Batches:
    """A rank's share of each update's rows, from the update that the Trainer has reached."""

    def __init__(self, trainer, masked):
        self.trainer, self.masked = trainer, masked

    def __iter__(self):
        place = self.trainer.distributed_sampler_kwargs or {"num_replicas": 1, "rank": 0}
        ranks, accumulation = place["num_replicas"], self.trainer.accumulate_grad_batches
        for step in range(self.trainer.global_step, self.trainer.max_steps):
            inputs, targets = (part.view(accumulation, ranks, -1, TIME) for part in update_batch(step, self.masked))
            yield from zip(inputs[:, place["rank"]], targets[:, place["rank"]], strict=True)


class Watch(Callback):
    """Sets a falling rate, and records the run."""

    def __init__(self, save_to):
        self.save_to, self.losses, self.norms = save_to, [], []

    def on_train_start(self, trainer, model):
        self.start, self.step = _copy(full_state_dict(trainer, model)), trainer.global_step
        self.held = sum(local_part(weight).numel() for weight in model.parameters())
        self.optimizer = type(getattr(trainer.optimizers[0], "optimizer", trainer.optimizers[0])).__name__

    def on_train_batch_start(self, trainer, *_):
        for group in trainer.optimizers[0].param_groups:
            group["lr"] = 3e-3 / (1 + 0.1 * trainer.global_step)

    def on_train_batch_end(self, trainer, *_):
        if trainer.global_step > self.step:
            self.step = trainer.global_step
            self.losses.append(float(trainer.callback_metrics["train/loss"]))
            self.norms.append(float(trainer.callback_metrics["train/grad_norm"]))

    def on_train_end(self, trainer, model):
        self.end = _copy(full_state_dict(trainer, model))
        if self.save_to:
            trainer.save_checkpoint(self.save_to, weights_only=False)


def make_trainer(model, strategy, devices, **settings):
    for package in ("pytorch_lightning", "lightning_fabric", "lightning.pytorch", "lightning.fabric"):
        logging.getLogger(package).setLevel(logging.WARNING)
    warnings.filterwarnings("ignore", ".*(validation_step.*val_dataloader|LeafSpec)")
    quiet = {
        "logger": False,
        "enable_checkpointing": False,
        "enable_progress_bar": False,
        "enable_model_summary": False,
    }
    settings = {"accelerator": "cpu", "strategy": strategy_of(strategy), "devices": devices} | quiet | settings
    return Trainer(**select_strategy(settings, model))


def train(model, strategy, devices, steps=10, masked=True, save_to=None, ckpt_path=None, options=None, **settings):
    """Train the model of this name, built with `options`. The result's weights are on rank 0 only."""
    model = build(model, **options or {}) if isinstance(model, str) else model
    watch = Watch(save_to)
    settings = {"accumulate_grad_batches": 2, "gradient_clip_val": CLIP} | settings
    settings["callbacks"] = [*settings.get("callbacks", []), watch]
    trainer = make_trainer(model, strategy, devices, max_steps=steps, **settings)
    trainer.fit(model, Batches(trainer, masked), ckpt_path=ckpt_path)
    return SimpleNamespace(**{k: getattr(watch, k) for k in ("losses", "norms", "start", "end", "held", "optimizer")})


class Failure(NamedTuple):
    error: Exception
    trace: str


def train_all(runs):
    """Several runs, from each name to the arguments of `train`. An error gives a `Failure`."""
    results = {}
    for name, arguments in runs.items():
        try:
            results[name] = train(**arguments)
        except Exception as error:
            results[name] = Failure(error, traceback.format_exc())
    return results


def result_of(results, name):
    assert not isinstance(results[name], Failure), results[name].trace
    return results[name]


def _copy(state):
    return {name: tensor.clone() for name, tensor in state.items()}


def local_part(weight):
    return weight.to_local() if hasattr(weight, "to_local") else getattr(weight, "ds_tensor", weight)

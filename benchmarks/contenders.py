"""The models that `speed.py` times, ours and the peers', each as a function that does one training update."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers import (
    GPT2Config,
    GPT2LMHeadModel,
    LlamaConfig,
    LlamaForCausalLM,
    Qwen3_5ForCausalLM,
    Qwen3_5TextConfig,
    RwkvConfig,
    RwkvForCausalLM,
)

from lm_modules import RWKV, HuggingFaceLM, LLaMA, NanoGPT, Qwen35
from lm_modules.models.module import LanguageModel
from lm_modules.ops import linear, wkv
from lm_modules.strategies import cpu_heap


class Shape(NamedTuple):
    n_layer: int
    n_embd: int
    n_head: int  # Of the transformers. RWKV has its default heads of 64.
    ctx_len: int
    batch: int
    vocab_size: int


SHAPES = {
    "small": Shape(4, 128, 4, 64, 12, 65),
    "wide": Shape(6, 512, 8, 1024, 1, 256),
    "long": Shape(6, 512, 8, 8192, 1, 256),
    "vocab": Shape(4, 256, 4, 512, 4, 50_304),
    "250k": Shape(4, 256, 4, 512, 4, 250_000),
    "0.8B": Shape(4, 1024, 8, 512, 1, 248_320),  # Four blocks of Qwen3.5-0.8B.
    "0.8B-blocks": Shape(4, 1024, 8, 512, 1, 256),  # Without the head, which is three quarters of the work.
}
QWEN35 = {
    "n_kv_head": 2,
    "head_size": 256,
    "n_ffn": 3584,
    "delta_key_heads": 16,
    "delta_key_size": 128,
    "tie_head": True,
}
GRANITE = {"model_type": "granite", "logits_scaling": 8.0}
RWKVS = ["rwkv4", "rwkv5", "rwkv6", "rwkv7"]
OURS = [*RWKVS, "llama", "nanogpt"]
MATMULS = {"torch": F.linear, "ours": linear.linear, "bf16": F.linear}


@dataclass(frozen=True)
class Contender:
    model: str  # One of OURS, `qwen35`, `wrapped`, `hf-rwkv`, `hf-gpt2`, `hf-llama`, `hf-qwen35` or `matmul`.
    shape: str = ""
    variant: str = ""  # Ours may be `plain` (the naive recurrence), `compiled` or `bf16`. For `matmul`, see MATMULS.

    def __str__(self) -> str:
        return " ".join(filter(None, [self.model, self.variant, self.shape]))


class Work(NamedTuple):
    step: Callable[[], Any]
    tokens: int
    flops: int  # 0 where they are not counted.


def ours(name: str, shape: Shape, **settings: Any) -> LanguageModel:
    settings |= {key: getattr(shape, key) for key in ("n_layer", "n_embd", "ctx_len", "vocab_size")}
    if name in RWKVS:
        return RWKV(version=int(name[-1]), **settings)
    if name == "wrapped":  # Granite is a LLaMA with scaled logits, which the wrapper runs.
        return HuggingFaceLM(peer("hf-llama", shape).config.to_dict() | GRANITE, ctx_len=shape.ctx_len)
    if name == "qwen35":
        return Qwen35(n_head=shape.n_head, **QWEN35 | settings)
    return {"llama": LLaMA, "nanogpt": NanoGPT}[name](n_head=shape.n_head, **settings)


def peer(name: str, shape: Shape) -> nn.Module:
    """transformers' model of this shape, with its defaults but for dropout and the cache."""
    n_layer, n_embd, n_head, ctx_len, _, vocab_size = shape
    settings = {"vocab_size": vocab_size, "hidden_size": n_embd, "num_hidden_layers": n_layer, "use_cache": False}
    settings |= {"max_position_embeddings": ctx_len, "bos_token_id": 0, "eos_token_id": 0}
    if name == "hf-rwkv":
        return RwkvForCausalLM(RwkvConfig(**settings))
    if name == "hf-gpt2":
        return GPT2LMHeadModel(GPT2Config(n_head=n_head, resid_pdrop=0.0, embd_pdrop=0.0, attn_pdrop=0.0, **settings))
    if name == "hf-qwen35":
        with torch.device("meta"):
            twin = ours("qwen35", shape)
        config, _ = twin.spec.converter.to_hf(twin.settings, twin.network.state_dict())
        return Qwen3_5ForCausalLM(Qwen3_5TextConfig.from_dict(config | settings))
    with torch.device("meta"):
        n_ffn = ours("llama", shape).config.n_ffn
    return LlamaForCausalLM(LlamaConfig(num_attention_heads=n_head, intermediate_size=n_ffn, **settings))


def prepare(contender: Contender, device: str = "cpu") -> Work:
    """Build a contender. A `plain` one changes the dispatcher, so it needs a process of its own."""
    torch.manual_seed(0)
    cpu_heap.keep_freed_blocks()  # As `fit` does. The peers gain from it too.
    if contender.model == "matmul":
        a, b = torch.randn(2, 4096, 4096, device=device).to(torch.bfloat16 if contender.variant == "bf16" else None)
        return Work(lambda: MATMULS[contender.variant](a, b), 0, 2 * 4096**3)

    shape = SHAPES[contender.shape]
    model: Any
    is_ours = not contender.model.startswith("hf-")
    if is_ours:
        model = ours(contender.model, shape)
        flops = model.flops_per_token(shape.ctx_len)
        if contender.variant == "plain":
            wkv.choose_backend = lambda *_, **__: "naive"
        if contender.variant == "compiled":
            for block in model.network.blocks:
                block.compile()
    else:
        model, flops = peer(contender.model, shape), 0
    model.to(device).train()
    parameters = [parameter for parameter in model.parameters() if parameter.requires_grad]
    optimizer = torch.optim.AdamW(parameters, lr=6e-4, fused=True)

    def loss(inputs: Tensor, targets: Tensor) -> Tensor:
        if is_ours:
            return model.training_step((inputs, targets))
        return F.cross_entropy(model(inputs).logits.flatten(0, 1), targets.flatten())

    def step() -> None:
        tokens = torch.randint(shape.vocab_size, (shape.batch, shape.ctx_len + 1), device=device)
        optimizer.zero_grad()
        with torch.autocast(device, torch.bfloat16, enabled=contender.variant == "bf16"):
            value = loss(tokens[:, :-1], tokens[:, 1:])
        value.backward()
        nn.utils.clip_grad_norm_(parameters, 1.0)
        optimizer.step()

    return Work(step, shape.batch * shape.ctx_len, shape.batch * shape.ctx_len * flops)

"""The LightningModule that every architecture shares."""

import hashlib
from collections.abc import Iterator, Mapping
from itertools import chain
from typing import Any, ClassVar, Literal

import torch
from pytorch_lightning import LightningModule
from torch import Tensor, nn

from ..errors import UserError, require_positive
from .network import Network, State

FORMAT_VERSION = 1
RECORD_KEY = "lm_modules"

# Settings that change how a model trains, and not what its weights compute.
TRAINING_SETTINGS = frozenset(
    {"weight_decay", "betas", "adam_eps", "optimizer", "dropout", "grad_cp", "compile", "lora_rank", "lora_alpha"}
)


class LanguageModel(LightningModule):
    """An architecture passes its own settings to `build`; the rest is here.

    Args:
        vocab_size: The number of token ids. On the command line, 0 takes it from the data or the weights.
        ctx_len: The context length that the model is trained at. The command line takes it from the data.
        weight_decay: AdamW's decay, which reaches matrices only.
        betas: Adam's two averaging factors.
        adam_eps: Adam's epsilon.
        optimizer: `muon` trains the hidden matrices with Muon and the rest with AdamW.
        grad_cp: Recompute each block's activations in the backward pass, to save memory.
        compile: Run the blocks through `torch.compile`.
        lora_rank: Freeze the weights and train LoRA adapters of this rank. 0 trains the weights themselves.
        lora_alpha: The adapters' output is scaled by `lora_alpha / lora_rank`.
    """

    architecture: ClassVar[str]  # The name under which checkpoints record the class.
    network: Network

    def __init__(
        self,
        vocab_size: int = 0,
        ctx_len: int = 1024,
        weight_decay: float = 0.1,
        betas: tuple[float, float] = (0.9, 0.95),
        adam_eps: float = 1e-8,
        optimizer: Literal["adamw", "muon"] = "adamw",
        grad_cp: bool = False,
        compile: bool = False,
        lora_rank: int = 0,
        lora_alpha: float = 16.0,
    ) -> None:
        super().__init__()
        require_positive(vocab_size=vocab_size, ctx_len=ctx_len)
        self.vocab_size, self.ctx_len = vocab_size, ctx_len
        self.settings: dict[str, Any] = {
            "vocab_size": vocab_size,
            "ctx_len": ctx_len,
            "weight_decay": weight_decay,
            "betas": list(betas),
            "adam_eps": adam_eps,
            "optimizer": optimizer,
            "grad_cp": grad_cp,
            "compile": compile,
            "lora_rank": lora_rank,
            "lora_alpha": lora_alpha,
        }
        self.tokenizer_record: dict[str, Any] | None = None
        self.source: Mapping[str, Tensor] | None = None  # Weights to start from, by the network's names.
        self.seed = int(torch.randint(2**62, (), device="cpu"))

    def build(self, network_class: Any, **settings: Any) -> None:
        self.settings.update(settings)
        with torch.device("meta"):
            self.network = network_class(vocab_size=self.vocab_size, **settings)
        self.network.grad_cp = self.settings["grad_cp"]
        if torch.get_default_device().type != "meta":
            self.materialize()

    def initial_tensor(self, name: str, shape: torch.Size) -> Tensor:
        if self.source is not None and name in self.source:
            return self.source[name]
        digest = hashlib.sha256(f"{self.seed} {name}".encode()).digest()
        with torch.device("cpu"):
            return self.network.initial_value(name, shape, torch.Generator().manual_seed(int.from_bytes(digest[:7], "big")))

    def materialize(self) -> None:
        for name, tensor in list(chain(self.network.named_parameters(), self.network.named_buffers())):
            if tensor.is_meta:
                value = self.initial_tensor(name, tensor.shape).to(tensor.dtype, copy=True)
                torch.utils.swap_tensors(tensor, nn.Parameter(value, tensor.requires_grad) if isinstance(tensor, nn.Parameter) else value)

    def forward(self, tokens: Tensor, state: State | None = None) -> Tensor:
        return self.network(tokens, state=state)

"""The LightningModule that every architecture shares: its settings, weights, optimiser and checkpoint record."""

import inspect
from collections.abc import Callable, Mapping
from typing import Any, ClassVar, Literal

import torch
from pytorch_lightning.strategies import DeepSpeedStrategy, FSDPStrategy, ModelParallelStrategy
from torch import Tensor

from ..errors import UserError, require_positive
from . import lora
from .filling import fill, seeded_value
from .network import Network, State, whole_shape
from .optimizer import build_optimizer
from .steps import Steps

FORMAT_VERSION = 1
RECORD_KEY = "lm_modules"

# Settings that change how a model trains, and not what its weights compute.
TRAINING_SETTINGS = frozenset(
    {"weight_decay", "betas", "adam_eps", "optimizer", "dropout", "grad_cp", "compile", "lora_rank", "lora_alpha"}
)


class LanguageModel(Steps):
    """The base of every architecture, which passes its network's class and its own settings to `build`.

    Args:
        vocab_size: The number of token ids. On the command line, 0 takes it from the data or the weights.
        ctx_len: The context length that the model is trained at. The command line takes it from the data.
        weight_decay: The decay, which reaches matrices only.
        betas: Adam's two averaging factors.
        adam_eps: Adam's epsilon.
        optimizer: `muon` trains the blocks' matrices with Muon and the rest with AdamW.
        grad_cp: Recompute each block's activations in the backward pass, to save memory.
        compile: Run the blocks through `torch.compile`.
        lora_rank: Freeze the weights and train LoRA adapters of this rank. 0 trains the weights themselves.
        lora_alpha: The adapters' output is scaled by `lora_alpha / lora_rank`.
    """

    architecture: ClassVar[str]  # The name under which checkpoints record the class.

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
        if len(betas) != 2 or not all(0 <= beta < 1 for beta in betas):
            raise UserError(f"betas must be two numbers from 0 up to 1, not {list(betas)}.")
        if optimizer not in ("adamw", "muon"):
            raise UserError(f"optimizer must be adamw or muon, not {optimizer!r}.")
        for name, value in {"weight_decay": weight_decay, "adam_eps": adam_eps, "lora_rank": lora_rank}.items():
            if value < 0:
                raise UserError(f"{name} must not be negative, and is {value}.")
        self.vocab_size, self.ctx_len = vocab_size, ctx_len
        self.settings: dict[str, Any] = {
            "vocab_size": vocab_size,
            "ctx_len": ctx_len,
            "weight_decay": weight_decay,
            "betas": list(betas),
            "adam_eps": adam_eps,
            "optimizer": optimizer,
            "grad_cp": bool(grad_cp),
            "compile": compile,
            "lora_rank": lora_rank,
            "lora_alpha": lora_alpha,
        }
        self.tokenizer_record: dict[str, Any] | None = None
        self.source: Mapping[str, Tensor] | None = None  # Weights to start from, by the network's names.
        self.seed = int(torch.randint(2**62, (), device="cpu"))
        self._compiled = False

    @classmethod
    def defaults(cls) -> dict[str, Any]:
        """Every setting that the class takes, with those that it hands to its bases, and each one's default."""
        bases = [base for base in reversed(cls.__mro__) if issubclass(base, LanguageModel)]
        parameters = (item for base in bases for item in inspect.signature(base).parameters.values())
        return {item.name: item.default for item in parameters if item.kind is not item.VAR_KEYWORD}

    def build(self, network_class: Callable[..., Network], **settings: Any) -> None:
        """Make the network and fill it, unless the caller builds on the meta device to have it filled later."""
        self.settings.update(settings)
        with torch.device("meta"):
            self.network = network_class(vocab_size=self.vocab_size, **settings)
            if self.settings["lora_rank"]:
                lora.add_adapters(self.network, self.settings["lora_rank"], self.settings["lora_alpha"])
        self.network.grad_cp = self.settings["grad_cp"]
        if torch.get_default_device().type != "meta":
            self.materialize()

    def initial_tensor(self, name: str, shape: torch.Size) -> Tensor:
        """One whole tensor of the network, on the CPU: from `source`, else from the seed and the name alone."""
        if lora.is_adapter(name):
            return seeded_value(lora.initial_value, self.seed, name, shape)
        name = lora.plain_name(name)
        if self.source is not None and name in self.source:
            return self.source[name]
        return seeded_value(self.network.initial_value, self.seed, name, shape)

    def materialize(self) -> None:
        """Give a value to every tensor that is still on the meta device."""
        fill(self.network, self.initial_tensor)

    def cpu(self) -> "LanguageModel":
        """Lightning calls this after any error. On a model that is still empty, it would fail and hide that error."""
        return self if any(weight.is_meta for weight in self.parameters()) else super().cpu()

    def setup(self, stage: str) -> None:
        datamodule = getattr(self.trainer, "datamodule", None)
        self.tokenizer_record = self.tokenizer_record or getattr(datamodule, "tokenizer_record", None)
        if stage == "fit" and (layout := self.trainer.distributed_sampler_kwargs):
            # Every rank fills its share of the same weights, and each replica draws its own dropout.
            self.seed = self.trainer.strategy.broadcast(self.seed)
            torch.manual_seed(self.seed + layout["rank"])

    def configure_model(self) -> None:
        strategy = self._strategy()
        if hasattr(strategy, "place_model"):
            strategy.place_model(self)
        elif isinstance(strategy, DeepSpeedStrategy | FSDPStrategy | ModelParallelStrategy):
            ours = "deepspeed.DeepSpeed" if isinstance(strategy, DeepSpeedStrategy) else "fsdp.FSDP"
            raise UserError(
                f"Lightning's {type(strategy).__name__} can give this model wrong gradients. "
                f"Pass the Trainer an instance of lm_modules.strategies.{ours}."
            )
        self.materialize()
        if self.settings["compile"] and not self._compiled:
            # Block by block: the compiler's work is shared between blocks, and sharding hooks stay outside it.
            for block in self.network.blocks:
                # In torch 2.11 that pass returns gradients of the wrong shape on a GPU.
                block.compile(options={"triton.mix_order_reduction": False})
            self._compiled = True

    def _strategy(self) -> Any:
        try:
            return self.trainer.strategy
        except RuntimeError:  # `load_from_checkpoint` configures a model that has no Trainer.
            return None

    def configure_optimizers(self) -> torch.optim.Optimizer:
        # A fused optimiser unscales fp16 gradients in its own step, which is too late for clipping.
        scaled = getattr(self.trainer.precision_plugin, "scaler", None) is not None
        return build_optimizer(self.network, self.settings, fused=not scaled)

    def forward(self, tokens: Tensor, state: State | None = None) -> Tensor:
        """Logits [batch, time, vocab] for tokens [batch, time]. A `state` continues from earlier calls."""
        return self.network(tokens, state=state)

    def new_state(self) -> State:
        """The state before the first token."""
        return State()

    def flops_per_token(self, ctx_len: int) -> int:
        """Training operations: 6 for each weight in a matrix product (4 if it is frozen), and those of attention."""
        matrices = [self.network.head.weight]
        matrices += [weight for weight in self.network.blocks.parameters() if _is_matrix(weight)]
        weights = sum(whole_shape(weight).numel() * (6 if weight.requires_grad else 4) for weight in matrices)
        return weights + self.network.attention_flops(ctx_len)

    def plain_weights(self, state_dict: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """This module's state dict under the network's own names, with any adapters merged in."""
        tensors = {name.removeprefix("network."): tensor for name, tensor in state_dict.items()}
        if self.settings["lora_rank"]:
            return lora.merge(self.network, tensors, self.settings["lora_alpha"] / self.settings["lora_rank"])
        return tensors

    def record(self) -> dict[str, Any]:
        """All that is needed beside the weights to rebuild and use this model, as plain data."""
        return {
            "format_version": FORMAT_VERSION,
            "architecture": self.architecture,
            "settings": dict(self.settings),
            "tokenizer": self.tokenizer_record,
        }

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        checkpoint[RECORD_KEY] = self.record()
        checkpoint[self.CHECKPOINT_HYPER_PARAMS_KEY] = checkpoint[RECORD_KEY]["settings"]  # For load_from_checkpoint.

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        version = checkpoint.get(RECORD_KEY, {}).get("format_version", FORMAT_VERSION)
        if version > FORMAT_VERSION:
            raise UserError(
                f"This checkpoint has format version {version}, and this lm-modules reads up to {FORMAT_VERSION}. "
                "Upgrade lm-modules."
            )


def _is_matrix(parameter: Tensor) -> bool:
    return sum(size > 1 for size in whole_shape(parameter)) > 1

"""A transformers causal model behind the interface of our own networks."""

import inspect
from functools import cached_property
from typing import Any

import torch
from torch import Tensor, nn

from ...batch import IGNORE
from ...errors import UserError
from ..filling import seeded_value
from ..network import Network, Scores, State, scores_of
from .config import causal_model, config_object
from .initial import InitialValues

# The argument, and the output, in which a model keeps what it has read. The name varies by model and version.
_CACHES = ("cache", "past_key_values", "cache_params", "state")


class HuggingFaceNetwork(Network):
    """The wrapped model computes its own logits, since some scale or cap them after the head."""

    def __init__(self, vocab_size: int, config: dict[str, Any], trust_remote_code: bool) -> None:
        super().__init__()
        # Not named `config`, or peft would take this network for one of transformers' own.
        self._config = config_object(config, trust_remote_code, vocab_size)
        self.trust_remote_code = trust_remote_code
        if hasattr(self._config, "rescale_every"):
            self._config.rescale_every = 0  # Otherwise validation halves weights in place, and a checkpoint keeps that.
        self.model = causal_model(self._config, trust_remote_code)
        self.max_positions = max_positions(self._config)

        sizes = {
            name: sum(weight.numel() for weight in module.parameters())
            for name, module in self.model.named_modules()
            if isinstance(module, nn.ModuleList)
        }
        if not sizes:
            raise UserError(f"{type(self.model).__name__} has no list of blocks to shard, compile or adapt.")
        self._blocks_name = max(sizes, key=sizes.__getitem__)
        arguments = inspect.signature(self.model.forward).parameters
        self._cache_name = next((name for name in _CACHES if name in arguments), None)
        self._slices_logits = "logits_to_keep" in arguments
        self._frequencies = [name for name, _ in self.model.named_buffers() if name.endswith("inv_freq")]
        self._grad_cp = False

    @property
    def blocks(self) -> nn.ModuleList:  # type: ignore[override]
        return self.model.get_submodule(self._blocks_name)

    @property
    def head(self) -> nn.Module:  # type: ignore[override]
        return self.model.get_output_embeddings()

    @property
    def grad_cp(self) -> bool:
        return self._grad_cp

    @grad_cp.setter
    def grad_cp(self, wanted: bool) -> None:
        if wanted == self._grad_cp:
            return
        if not self.model.supports_gradient_checkpointing:
            raise UserError(f"{type(self.model).__name__} cannot recompute its activations. Turn grad_cp off.")
        kind = "activation" if hasattr(self.model, "activation_checkpointing_enable") else "gradient"
        if wanted:
            getattr(self.model, f"{kind}_checkpointing_enable")({"use_reentrant": False, "determinism_check": "none"})
        else:
            getattr(self.model, f"{kind}_checkpointing_disable")()
        self._grad_cp = wanted

    def read(
        self,
        tokens: Tensor,
        targets: Tensor | None,
        state: State | None,
        last_only: bool,
        positions: Tensor | None,
        per_token: bool,
    ) -> Any:
        self._restore_frequencies()
        length = tokens.shape[1]
        end = length + (0 if state is None else state.position)
        if self.max_positions and end > self.max_positions:
            raise UserError(f"This model has {self.max_positions} positions, so it cannot read {end} tokens.")
        options: dict[str, Any] = {"logits_to_keep": 1} if last_only and self._slices_logits else {}
        if state is not None:
            memory = state.memory["model"]
            memory["tokens"] = torch.cat((memory.get("tokens", tokens[:, :0]), tokens), 1)
            if self._cache_name and "cache" in memory and (length == 1 or _holds_keys_alone(memory["cache"])):
                options[self._cache_name] = memory["cache"]
            else:  # Some models have no cache, and Mamba's serves only single tokens. So read everything again.
                tokens = memory["tokens"]
        if self._cache_name:
            options["use_cache"] = state is not None

        output = self.model(input_ids=tokens, return_dict=True, **options)
        if state is not None and self._cache_name:
            memory["cache"] = output[self._cache_name]
        logits = output.logits[:, -1 if last_only else -length :]
        return logits if targets is None else self._scores(logits, targets, per_token, output)

    def _scores(self, logits: Tensor, targets: Tensor, per_token: bool, output: Any) -> Scores:
        loss, predictions, *_ = scores_of(logits, targets, per_token)
        metrics = {name: x for name, x in output.items() if isinstance(x, Tensor) and x.ndim == 0 and name != "loss"}
        if "aux_loss" in metrics and not per_token:
            # A mixture of experts balances its router with this. Like RWKV's penalty, it enters only the gradient.
            weight = getattr(self._config.get_text_config(), "router_aux_loss_coef", 0.0) * (targets != IGNORE).sum()
            loss = loss + weight * (metrics["aux_loss"] - metrics["aux_loss"].detach())
        return Scores(loss, predictions, metrics)

    def _restore_frequencies(self) -> None:
        """Half precision casts the buffers with the weights. Rotary angles would then be a radian off at 1,024."""
        for name in self._frequencies:
            buffer = self.model.get_buffer(name)
            if buffer.dtype.itemsize < 4:
                exact = seeded_value(self.initial_value, 0, f"model.{name}", buffer.shape)
                owner, _, leaf = name.rpartition(".")
                with torch.inference_mode(False):
                    setattr(self.model.get_submodule(owner), leaf, exact.to(buffer.device, copy=True))

    @cached_property
    def _initial(self) -> InitialValues:
        return InitialValues(self._config, self.trust_remote_code)

    def initial_value(self, name: str, shape: torch.Size, generator: torch.Generator) -> Tensor:
        return self._initial.value(name.removeprefix("model."), generator)

    def decays(self, name: str, shape: torch.Size) -> bool:
        return sum(size > 1 for size in shape) > 1 and not name.endswith("A_log")  # Mamba's decay rates.

    def attention_flops(self, ctx_len: int) -> int:
        text = self._config.get_text_config()
        attends = hasattr(text, "num_attention_heads") and hasattr(text, "hidden_size")
        return 6 * len(self.blocks) * text.hidden_size * ctx_len if attends else 0

    def kernel(self, device: torch.device) -> str:
        return f"transformers' {type(self.model).__name__}"


def _holds_keys_alone(cache: Any) -> bool:
    from transformers.cache_utils import DynamicCache, DynamicLayer, DynamicSlidingWindowLayer

    return type(cache) is DynamicCache and {DynamicLayer, DynamicSlidingWindowLayer}.issuperset(map(type, cache.layers))


def max_positions(config: Any) -> int | None:
    """The longest sequence that a config object allows, if it sets a limit."""
    return getattr(config.get_text_config(), "max_position_embeddings", None)

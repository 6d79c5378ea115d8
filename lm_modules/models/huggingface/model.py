"""A transformers causal model behind the interface of our own networks."""

import inspect
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from functools import cached_property, partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules.module import register_module_parameter_registration_hook

from ...batch import IGNORE
from ...errors import UserError
from ..filling import seeded_value
from ..layers.heads import Scores, score_logits
from ..network import Network, State
from .config import HuggingFaceConfig, causal_model, config_object, max_positions

# The argument, and the output, that holds a model's KV cache or recurrent state. The name varies by model and version.
_CACHE_NAMES = ("cache", "past_key_values", "cache_params", "state")


class HuggingFaceNetwork(Network):
    """The wrapped model computes its own logits, since some scale or cap them after the head."""

    def __init__(self, config: HuggingFaceConfig) -> None:
        super().__init__()
        self.trust_remote_code = config.trust_remote_code
        self.transformers_config = config_object(config.config, self.trust_remote_code, config.vocab_size)  # type: ignore[arg-type]
        if hasattr(self.transformers_config, "rescale_every"):
            # Otherwise validation halves weights in place, and a checkpoint keeps that.
            self.transformers_config.rescale_every = 0
        self.model = causal_model(self.transformers_config, self.trust_remote_code)
        self.max_positions = max_positions(self.transformers_config)

        sizes = {}
        for name, module in self.model.named_modules():
            if isinstance(module, nn.ModuleList):
                sizes[name] = sum(weight.numel() for weight in module.parameters())
        if not sizes:
            raise UserError(f"{type(self.model).__name__} has no list of blocks to shard, compile or adapt.")
        self._blocks_name = max(sizes, key=sizes.__getitem__)
        arguments = inspect.signature(self.model.forward).parameters
        self._cache_name = next((name for name in _CACHE_NAMES if name in arguments), None)
        self._slices_logits = "logits_to_keep" in arguments
        self._rope_buffers = [name for name, _ in self.model.named_buffers() if name.endswith("inv_freq")]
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

    def outputs(
        self,
        tokens: Tensor,
        targets: Tensor | None,
        state: State | None,
        last_only: bool,
        positions: Tensor | None,
        per_token: bool,
    ) -> Any:
        self._restore_rope_frequencies()
        length = tokens.shape[1]
        end = length if state is None else state.position + length
        if self.max_positions and end > self.max_positions:
            raise UserError(f"This model has {self.max_positions} positions, so it cannot read {end} tokens.")
        options: dict[str, Any] = {}
        if last_only and self._slices_logits:
            options["logits_to_keep"] = 1
        if self._cache_name:
            options["use_cache"] = state is not None
        if state is not None:
            memory = state.memory["model"]
            memory["tokens"] = torch.cat((memory.get("tokens", tokens[:, :0]), tokens), 1)
            if self._cache_name and "cache" in memory and (length == 1 or _is_kv_cache(memory["cache"])):
                options[self._cache_name] = memory["cache"]
            else:  # Some models have no cache, and Mamba's serves only single tokens. So read everything again.
                tokens = memory["tokens"]

        with _rows_are_unpacked() if tokens.is_cuda else nullcontext():
            output = self.model(input_ids=tokens, return_dict=True, **options)
        if state is not None and self._cache_name:
            memory["cache"] = output[self._cache_name]
        kept = 1 if last_only else length
        logits = output.logits[:, -kept:]
        if targets is None:
            return logits
        return self._scores(logits, targets, per_token, output)

    def _scores(self, logits: Tensor, targets: Tensor, per_token: bool, output: Any) -> Scores:
        scores = score_logits(logits, targets, per_token)
        loss = scores.loss
        metrics = {name: x for name, x in output.items() if isinstance(x, Tensor) and x.ndim == 0 and name != "loss"}
        if "aux_loss" in metrics and not per_token:
            # A mixture of experts balances its router with this. Like RWKV's penalty, it enters only the gradient.
            coefficient = getattr(self.transformers_config.get_text_config(), "router_aux_loss_coef", 0.0)
            weight = coefficient * (targets != IGNORE).sum()
            loss = loss + weight * (metrics["aux_loss"] - metrics["aux_loss"].detach())
        return Scores(loss, scores.predictions, metrics)

    def _restore_rope_frequencies(self) -> None:
        """Half precision casts the buffers with the weights. RoPE's angles would then be a radian off at 1,024."""
        for name in self._rope_buffers:
            buffer = self.model.get_buffer(name)
            if buffer.dtype.itemsize < 4:
                exact = seeded_value(self.initial_value, 0, f"model.{name}", buffer.shape)
                owner, _, leaf = name.rpartition(".")
                with torch.inference_mode(False):
                    setattr(self.model.get_submodule(owner), leaf, exact.to(buffer.device, copy=True))

    @cached_property
    def _initial(self) -> "InitialValues":
        return InitialValues(self.transformers_config, self.trust_remote_code)

    def initial_value(self, name: str, shape: torch.Size, generator: torch.Generator) -> Tensor:
        return self._initial.value(name.removeprefix("model."), generator)

    def decays(self, name: str, shape: torch.Size) -> bool:
        return sum(size > 1 for size in shape) > 1 and not name.endswith("A_log")  # Mamba's decay rates.

    def attention_flops(self, ctx_len: int) -> int:
        text = self.transformers_config.get_text_config()
        if not (hasattr(text, "num_attention_heads") and hasattr(text, "hidden_size")):
            return 0
        return 6 * len(self.blocks) * text.hidden_size * ctx_len

    def kernel(self, device: torch.device) -> str:
        return f"transformers' {type(self.model).__name__}"


@contextmanager
def _rows_are_unpacked() -> Iterator[None]:
    """Keep transformers from searching its own position ids for packed rows, for which it would wait for the GPU."""
    from transformers import masking_utils

    search = masking_utils.find_packed_sequence_indices
    masking_utils.find_packed_sequence_indices = lambda position_ids: None
    try:
        yield
    finally:
        masking_utils.find_packed_sequence_indices = search


def _is_kv_cache(cache: Any) -> bool:
    """Whether this holds only keys and values, and so can take several new tokens at once."""
    from transformers.cache_utils import DynamicCache, DynamicLayer, DynamicSlidingWindowLayer

    return type(cache) is DynamicCache and {DynamicLayer, DynamicSlidingWindowLayer}.issuperset(map(type, cache.layers))


class InitialValues:
    """transformers' initial values, one tensor at a time. This is the only use of its private `_init_weights`.

    It holds a second model, with real buffers and empty parameters. The one in training may be sharded or wrapped.
    """

    def __init__(self, config: Any, trust_remote_code: bool) -> None:
        self._build = partial(causal_model, config, trust_remote_code)
        with torch.random.fork_rng(devices=[]), register_module_parameter_registration_hook(_to_meta):
            torch.default_generator.manual_seed(0)  # Any random buffer must be the same on all ranks.
            self.model = self._build()

    def value(self, name: str, generator: torch.Generator) -> Tensor:
        """Make one parameter real, and let each module around it initialise what it holds, innermost first."""
        from transformers import PreTrainedModel

        *path, leaf = name.split(".")
        chain = [self.model.get_submodule(".".join(path[:depth])) for depth in range(len(path) + 1)]
        empty = getattr(chain[-1], leaf)
        if not empty.is_meta:
            return empty

        value = nn.Parameter(torch.full(empty.shape, torch.nan))
        setattr(chain[-1], leaf, value)
        with torch.random.fork_rng(devices=[]), torch.no_grad():
            torch.default_generator.set_state(generator.get_state())
            for depth in reversed(range(len(chain))):
                owner = next(module for module in chain[depth::-1] if isinstance(module, PreTrainedModel))
                owner._init_weights(chain[depth])
            value = getattr(chain[-1], leaf)
            setattr(chain[-1], leaf, empty)
            if value.isnan().any():
                # Only a constructor sets this one, so the whole model has to exist. It then serves the rest too.
                self.model = self._build()
                value = self.model.get_parameter(name)
        return value.detach()


def _to_meta(module: nn.Module, name: str, parameter: nn.Parameter) -> Any:
    return parameter if parameter.is_meta else nn.Parameter(parameter.to("meta"), parameter.requires_grad)

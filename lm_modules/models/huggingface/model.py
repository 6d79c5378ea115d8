"""A transformers causal model behind the interface of our own networks."""

import re
import warnings
from contextlib import ExitStack
from functools import cached_property, partial
from typing import Any

import torch
from torch import Tensor, nn

from ...batch import IGNORE
from ...errors import UserError
from ..filling import seeded_value
from ..layers.heads import PerToken, Scores, score_logits
from ..network import Network, State
from .calling import WrappedHead, aux_loss_only, run_model
from .config import HuggingFaceConfig, causal_model, config_object, max_positions
from .initial import InitialValues
from .probe import head_name, probe


class HuggingFaceNetwork(Network):
    """It takes each fast path that `probe` finds right for the architecture.

    Attributes:
        abilities: The probe's results.
        left_out: The names of the parameters that text never reaches. With `multimodal`, the model does not hold them.
    """

    counts_padding = True

    def __init__(self, config: HuggingFaceConfig) -> None:
        super().__init__()
        self.transformers_config = config_object(config.config, config.trust_remote_code, config.vocab_size)  # type: ignore[arg-type]
        self._build = partial(causal_model, self.transformers_config, config.trust_remote_code, config.multimodal)
        self.model = self._build()
        self.max_positions = max_positions(self.transformers_config)
        self.abilities = abilities = probe(config)
        self.separates_documents = abilities.packs
        kind = type(self.model).__name__
        if not abilities.is_causal:
            raise UserError(
                f"In this {kind} a token sees those after it, and so its target: {_why_not_causal(self.model)}."
            )
        if abilities.failure:
            warnings.warn(
                f"{kind} takes no fast path, as it failed a trial on the CPU ({abilities.failure}).", stacklevel=2
            )
        if abilities.logit_scale is not None:
            head = WrappedHead(self.model.get_output_embeddings(), abilities.logit_scale, abilities.softcap)
            self.model.set_submodule(head_name(self.model), head)

        idle = abilities.idle
        self.left_out = [
            name for name, _ in self.model.named_parameters() if config.multimodal and name.startswith(idle)
        ]
        for name in self.left_out:
            owner, _, leaf = name.rpartition(".")
            layer = self.model.get_submodule(owner)
            layer.register_parameter(leaf, None)
            layer.extra_repr = str  # Its own may read the weight's shape, and ZeRO-3 takes the model's `repr`.
        sizes = {}
        for name, module in self.model.named_modules():
            if isinstance(module, nn.ModuleList) and not f"{name}.".startswith(idle):
                sizes[name] = sum(weight.numel() for weight in module.parameters())
        if not sizes:
            raise UserError(f"{kind} has no list of blocks to shard, compile or adapt.")
        self._blocks_name = max(sizes, key=sizes.__getitem__)
        self._rope_buffers = [name for name, _ in self.model.named_buffers() if name.endswith("inv_freq")]
        self._grad_cp = False

    @property
    def blocks(self) -> nn.ModuleList:  # type: ignore[override]
        return self.model.get_submodule(self._blocks_name)

    @property
    def head(self) -> nn.Module:  # type: ignore[override]
        return self.model.get_output_embeddings()

    @property
    def pads_left(self) -> bool:
        return self.abilities.pads_left

    @property
    def shares_prompts(self) -> bool:
        """A model that packs has only attention, whose cache passes gradients. Checkpointed blocks keep no cache."""
        abilities = self.abilities
        return abilities.packs and abilities.pads_left and abilities.cache == "many" and not self.grad_cp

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
        per_token: PerToken,
    ) -> Any:
        self._restore_rope_frequencies()
        length = tokens.shape[1]
        end = length if state is None else state.position + length
        if self.max_positions and end > self.max_positions:
            raise UserError(f"This model has {self.max_positions} positions, so it cannot read {end} tokens.")
        memory = None if state is None else state.memory["model"]
        run = partial(run_model, self.model, self.abilities, tokens, positions, memory, last_only)
        kept = 1 if last_only else length
        if targets is None:
            return run().logits[:, -kept:]

        head, has_aux_loss = self.head, self.abilities.has_aux_loss and not per_token and state is None
        with ExitStack() as stack:
            options, hidden = {}, []
            if has_aux_loss:
                masks_blocks = self.holds_logits and positions is None  # That loss may read every logit.
                options = stack.enter_context(aux_loss_only(self.model, tokens, _before_padding(targets), masks_blocks))
            if isinstance(head, WrappedHead):
                hidden = stack.enter_context(head.intercepting())
            output = run(**options)
        if hidden:
            scores = head(hidden[0][:, -kept:], targets, per_token)
        else:
            scores = score_logits(output.logits[:, -kept:], targets, per_token)
        loss = scores.loss
        if has_aux_loss:  # Like RWKV's penalty, it enters only the gradient.
            loss = loss + (targets != IGNORE).sum() * (output.loss - output.loss.detach())
        metrics = {name: x for name, x in output.items() if isinstance(x, Tensor) and x.ndim == 0 and name != "loss"}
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
    def _initial(self) -> InitialValues:
        return InitialValues(self._build)

    def initial_value(self, name: str, shape: torch.Size, generator: torch.Generator) -> Tensor:
        return self._initial.value(name.removeprefix("model."), generator)

    def calls(self, name: str) -> bool:
        owner, _, leaf = name.rpartition(".")
        # On a GPU, Mamba's kernel multiplies by this weight itself. peft refuses an adapter there.
        if leaf == "out_proj" and re.search("Mamba|Mixer", type(self.get_submodule(owner)).__name__):
            return False
        return name.removeprefix("model.") not in self.abilities.dead

    def decays(self, name: str, shape: torch.Size) -> bool:
        return sum(size > 1 for size in shape) > 1 and not name.endswith("A_log")  # Mamba's decay rates.

    def attention_flops(self, ctx_len: int) -> int:
        text = self.transformers_config.get_text_config()
        if not (hasattr(text, "num_attention_heads") and hasattr(text, "hidden_size")):
            return 0
        return 6 * len(self.blocks) * text.hidden_size * ctx_len

    def kernel(self, device: torch.device) -> str:
        """With the fast paths that this model does not get."""
        slow = {
            "cannot pack": not self.abilities.packs,
            "holds all logits": self.holds_logits,
            "generates without a cache": self.abilities.cache == "none",
        }
        words = " and ".join(name for name, is_slow in slow.items() if is_slow)
        return f"transformers' {type(self.model).__name__}" + (f", which {words}" if words else "")


def _why_not_causal(model: Any) -> str:
    config = model.config.get_text_config()
    for key, usual in ("use_bidirectional_attention", False), ("is_causal", True):
        if getattr(config, key, None) not in (usual, None):
            return f"its config has {key} = {getattr(config, key)}"
    return "it is no causal model"


def _before_padding(targets: Tensor) -> Tensor:
    """True up to each row's last scored target, and at its first token in any case."""
    is_scored = targets != IGNORE
    is_scored[:, 0] = True
    return is_scored.flip(1).cumsum(1).flip(1) > 0

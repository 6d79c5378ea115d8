"""Find out which fast paths give an architecture's right results, by trying each against the plain path.

The trials run on a twin of the model, on the CPU: the same config and code, with random weights that take almost no
memory or time. So the answer is known before any weight is read, and is the same on every rank and in any precision.
"""

import json
import re
from collections import Counter
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from dataclasses import replace
from functools import cache
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from ...errors import UserError
from ...imports import quiet
from ..lora import is_projection
from ..state import State
from .calling import Abilities, WrappedHead, aux_loss_only, run_model
from .config import HuggingFaceConfig, causal_model, config_object, rope_of
from .initial import parameters_on_meta

# Shares of the logits' spread. Two ways to the same result differ by rounding, which stays below a tenth of the first.
# The second is for one way, on two texts that differ where it should not matter.
_TOLERANCE, _LEAK = 1e-3, 2e-5
_WIDE, _LOGITS = 30_000, 256  # Of a projection with so many outputs, only the first few are computed.
_INPUTS = 32  # A projection of the twin reads about so many of its inputs.
# The twin's upper limit on some settings: so that a few tokens reach beyond each window or chunk, or to save time.
_LIMITS = dict.fromkeys(["sliding_window", "attention_chunk_size", "attention_window_size", "floor_scale"], 4)
_LIMITS |= dict.fromkeys(["chunk_size", "mamba_chunk_size", "state_size", "mamba_d_state", "ssm_state_size"], 4)
_LIMITS |= dict.fromkeys(["intermediate_size", "moe_intermediate_size"], 64)
_FIRST, _LENGTH = 5, 11  # The tokens of a row's first document, and of the row.


def probe(config: HuggingFaceConfig) -> Abilities:
    return _probe(json.dumps(config.config), config.trust_remote_code, config.vocab_size, config.multimodal)


@cache
def _probe(text: str, trust_remote_code: bool, vocab_size: int, multimodal: bool) -> Abilities:
    def run() -> Abilities:
        config = config_object(json.loads(text), trust_remote_code, vocab_size)
        with quiet("transformers"), torch.random.fork_rng(devices=[]), torch.no_grad():
            torch.default_generator.manual_seed(0)
            twin = _twin(config, trust_remote_code, multimodal)
            with _NarrowProjections():
                if not _passes(lambda: bool(run_model(twin, Abilities(), torch.zeros(1, 2, dtype=torch.int64)))):
                    twin.set_attn_implementation("eager")  # Its own may need a GPU. The masks are the same.
                return _Trials(twin, vocab_size).run()

    # A new thread is free of the caller's autocast, inference mode and default device.
    with ThreadPoolExecutor(1) as pool:
        try:
            return pool.submit(run).result()
        except UserError:
            raise
        except Exception as error:  # Such as a model whose own code needs a GPU.
            return Abilities(failure=f"{type(error).__name__}: {str(error).strip().partition(chr(10))[0]}")


def _twin(config: Any, trust_remote_code: bool, multimodal: bool) -> Any:
    text = config.get_text_config()
    for name, limit in _LIMITS.items():
        if isinstance(vars(text).get(name), int):
            setattr(text, name, min(vars(text)[name], limit))
    with parameters_on_meta():
        model = causal_model(config, trust_remote_code, multimodal).eval().requires_grad_(False)
    for weight in model.parameters():
        if weight.ndim < 2 or weight.numel() == max(weight.shape):
            value = 0.5 + 0.1 * torch.randn(weight.shape, dtype=torch.float32)
        else:  # Each row is the one before, shifted by one.
            numbers = torch.randn(sum(weight.shape), dtype=torch.float32) * 0.5 * min(weight.shape[-1], _INPUTS) ** -0.5
            value = numbers.as_strided(weight.shape, (1,) * weight.ndim)
        torch.utils.swap_tensors(weight, nn.Parameter(value.to(weight.dtype), requires_grad=False))
    for module in model.modules():
        if getattr(getattr(module, "down_proj", None), "ndim", 0) == 3:  # Experts act on each token alone.
            module.forward = lambda x, *_, **__: x.clone()
    return model


class _NarrowProjections(TorchFunctionMode):
    """Has each projection read only some of its inputs, and the head compute only the logits that are compared."""

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function is not F.linear or len(args) < 2:
            return function(*args, **kwargs or {})
        x, weight, *bias = args
        step = max(1, x.shape[-1] // _INPUTS)
        if len(weight) < _WIDE:
            return F.linear(x[..., ::step], weight[:, ::step], *bias, **kwargs or {})
        return F.pad(F.linear(x[..., ::step], weight[:_LOGITS, ::step]), (0, len(weight) - _LOGITS))


def _passes(trial: Callable[..., bool], *arguments: Any) -> bool:
    try:
        return trial(*arguments)
    except Exception:  # A model may refuse a path in any way.
        return False


def _same(found: Tensor, wanted: Tensor, tolerance: float = _TOLERANCE) -> bool:
    is_finite = wanted.abs() < 1e30  # Some models rule tokens out.
    error = (found - wanted)[is_finite].abs().max()
    return found.shape == wanted.shape and bool(error <= tolerance * wanted[is_finite].std())


class _Trials:
    def __init__(self, model: Any, vocab_size: int) -> None:
        self.model = model
        self.tokens = torch.randint(min(vocab_size // 8, 1000), min(vocab_size, 2000), (2, _LENGTH))
        self.whole = self.logits(self.tokens)
        # The first row has two documents, and the second one.
        self.positions = torch.arange(_LENGTH).repeat(2, 1)
        self.positions[0, _FIRST:] -= _FIRST

    def logits(self, tokens: Tensor, *arguments: Any, abilities: Abilities | None = None) -> Tensor:
        return run_model(self.model, abilities or Abilities(), tokens, *arguments).logits[..., :_LOGITS].clone()

    def run(self) -> Abilities:
        if not self.whole.isfinite().any():
            raise ArithmeticError("its logits are not finite")
        edited = torch.cat((self.tokens[:, :_FIRST], self.tokens[:, _FIRST:].flip(0)), 1)
        if not _same(self.logits(edited)[:, :_FIRST], self.whole[:, :_FIRST]):
            return Abilities(is_causal=False)
        found = self.reach()
        for ways in ("many", False), ("many", True), ("one", False), ("one", True):
            candidate = replace(found, cache=ways[0], needs_positions=ways[1])  # type: ignore[arg-type]
            if _passes(self.caches, candidate):
                found = candidate
                break
        if _passes(self.packs):
            found = replace(found, packs=True)
            # With these, the longest row of a batch would choose the frequencies for all.
            has_one_rope = rope_of(self.model.config).get("rope_type") not in ("longrope", "dynamic")
            if found.cache != "none" and has_one_rope:
                found = replace(found, pads_left=_passes(self.pads_left, replace(found, pads_left=True)))
        found = replace(found, has_aux_loss=_passes(lambda: bool(self.aux_loss())))
        try:
            return self.with_head(found)
        except Exception:  # What it does after its head needs the whole logits.
            return found

    def reach(self) -> Abilities:
        """The parts that are never called, and the projections that cannot take an adapter."""
        called: set[nn.Module] = set()
        marks: dict[nn.Module, Tensor] = {}  # Each is added to a layer's output, to see if a gradient comes back.

        def note(module: Any, inputs: Any, output: Any) -> Any:
            called.add(module)
            is_plain = isinstance(module, nn.Embedding) or is_projection(module)
            if not (is_plain and isinstance(output, Tensor)):
                return None
            if isinstance(module, nn.Linear) and output.shape[-1] != module.out_features:  # It is one in name only.
                return None
            return output + marks.setdefault(module, torch.zeros((), requires_grad=True))

        with ExitStack() as hooks, torch.enable_grad():
            for module in self.model.modules():
                hooks.enter_context(module.register_forward_hook(note))
            total = self.logits(self.tokens[:1, :_FIRST]).sum()
            if not _passes(lambda: total.backward() is None):  # Reformer has no backward pass outside training.
                return Abilities()
        named = dict(self.model.named_modules())
        # One weight cannot be merged with the adapters of several layers.
        uses = Counter(weight for _, weight in self.model.named_parameters(remove_duplicate=False))
        live = set()
        for name, module in named.items():
            if module in marks and marks[module].grad is not None and uses[module.weight] == 1:
                live.add(_any_expert(name))
        dead = [name for name, module in named.items() if is_projection(module) and _any_expert(name) not in live]

        parts = {*self.model.children(), *self.model.base_model.children()}
        idle: list[str] = []
        for name, module in named.items():
            # A single layer may have its weight read without a call, and the blocks must stay as they are.
            is_part = module in parts or (list(module.children()) and not re.search(r"\.\d+(\.|$)", name))
            if is_part and called.isdisjoint(module.modules()) and not name.startswith(tuple(idle)):
                idle.append(f"{name}.")
        return Abilities(idle=tuple(idle), dead=frozenset(dead))

    def packs(self) -> bool:
        packed = self.logits(self.tokens, self.positions)
        alone = self.logits(self.tokens[:1, _FIRST:])
        edited = torch.cat((self.tokens[:, :_FIRST].flip(0), self.tokens[:, _FIRST:]), 1)
        is_apart = _same(self.logits(edited, self.positions)[0, _FIRST:], packed[0, _FIRST:], _LEAK)
        return is_apart and _same(packed[:1, _FIRST:], alone) and _same(packed[1], self.whole[1])

    def caches(self, abilities: Abilities) -> bool:
        """Read in pieces, with another text in between and with rows chosen anew, as generation does."""
        state, rows = State(), torch.tensor([1, 0, 1])
        self.logits(self.tokens[:, :_FIRST], None, state.memory[0], abilities=abilities)
        self.logits(self.tokens[:1, _FIRST:], None, {}, abilities=abilities)
        memory = state.select(rows).memory[0]
        pieces = self.tokens[rows, _FIRST:].split([1, _LENGTH - _FIRST - 2, 1], 1)
        found = [self.logits(piece, None, memory, abilities=abilities)[:, -piece.shape[1] :] for piece in pieces]
        return "cache" in memory and _same(torch.cat(found, 1), self.whole[rows, _FIRST:])

    def pads_left(self, abilities: Abilities) -> bool:
        memory: dict[str, Any] = {}
        for piece in slice(0, _FIRST - 2), slice(_FIRST - 2, -1), slice(-1, None):
            found = self.logits(self.tokens[:, piece], self.positions[:, piece], memory, True, abilities=abilities)
        return _same(found[:, -1], self.logits(self.tokens, self.positions)[:, -1])

    def aux_loss(self) -> float:
        """What the model adds to the cross-entropy in training. 0 if it has a cross-entropy of its own in that."""
        self.model.training = True  # Not its layers, whose dropout would make two calls differ.
        losses = []
        for labels in self.tokens, self.tokens.flip(0):
            with aux_loss_only(self.model, labels, torch.ones_like(labels)) as options:
                losses.append(float(run_model(self.model, Abilities(), self.tokens, **options).loss))
        return losses[0] if losses[0] == losses[1] else 0.0

    def with_head(self, found: Abilities) -> Abilities:
        """Add the scale and the cap, if the logits are the head's output with no more than those."""
        head = self.model.get_output_embeddings()
        if type(head) is not nn.Linear:
            return found
        # After a tiny value the logit shows the scale, and after a huge one the cap.
        given = 20 * torch.randn(1, 2, head.out_features)
        given[..., 0], given[..., 1] = 2.0**-20, 2.0**40
        with head.register_forward_hook(lambda *_: given.clone()):
            logits = run_model(self.model, Abilities(), self.tokens[:1, :2]).logits.double()
        scale = float(logits[0, 0, 0]) * 2.0**20
        top = float(logits[0, 0, 1])
        cap = top if top < scale * 2.0**30 else 0.0
        wanted = cap * torch.tanh(given * scale / cap) if cap else given * scale
        if logits.shape != given.shape or not torch.allclose(logits, wanted.double(), rtol=1e-5, atol=0):
            return found

        aux_loss = self.aux_loss() if found.has_aux_loss else None
        wrapped = WrappedHead(head, scale, cap)
        self.model.set_submodule(head_name(self.model), wrapped)
        with wrapped.intercepting() as inputs:
            self.logits(self.tokens)
            if len(inputs) != 1 or inputs[0].shape[:-1] != self.tokens.shape:
                return found
            if aux_loss is not None and self.aux_loss() != aux_loss:  # It depends on the logits.
                return found
        return replace(found, logit_scale=float(f"{scale:.7g}"), softcap=float(f"{cap:.7g}"))


def head_name(model: Any) -> str:
    head = model.get_output_embeddings()
    return next(name for name, module in model.named_modules() if module is head)


def _any_expert(name: str) -> str:
    """The same name for each of a list of experts, of which a few tokens reach only some."""
    return re.sub(r"(experts\.\D*)\d+", r"\1", name)

"""LoRA for any network: adapters on the blocks' projections, and trained rows for chosen tokens."""

import math
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial

import torch
from torch import Tensor, nn

from ..errors import UserError
from ..ops.loss import add_to_logits
from .config import ModelConfig
from .conversion import LazyTensors
from .layers.adapter import LoRALinear, is_transposed
from .layers.heads import TokenRows, embed_changes
from .network import Network

# The ends of the tensors' names: peft's, under the projection, and ours, under an embedding or a head.
DOWN, UP = ".lora_A.default.weight", ".lora_B.default.weight"
ROWS, ROW_SCALE = ".token_rows.weight", ".token_rows.scale"

_USUAL_SIZE = 0.02  # The root mean square of the weights that learning rates are chosen for.
_SAMPLED_ROWS = 1024

# Recipes for transformers' models name targets in its words. nanoGPT's names are GPT-2's already.
_ALIASES = {
    "att.query": ["self_attn.q_proj"],
    "att.key": ["self_attn.k_proj", "attn.k_proj", "attention.key"],
    "att.value": ["self_attn.v_proj", "attn.v_proj", "attention.value"],
    "att.output": ["self_attn.o_proj", "attn.o_proj", "attention.output"],
    "att.receptance": ["attn.r_proj", "attention.receptance"],
    "ffn.gate": ["mlp.gate_proj"],
    "ffn.up": ["mlp.up_proj"],
    "ffn.down": ["mlp.down_proj"],
    "ffn.key": ["feed_forward.key"],
    "ffn.value": ["feed_forward.value"],
    "ffn.receptance": ["feed_forward.receptance"],
}


def apply_lora(network: Network, config: ModelConfig) -> None:
    """Freeze the network, and add all that the config's LoRA settings ask for."""
    add_adapters(network, config.lora_rank, config.lora_alpha, config.lora_targets, config.lora_dropout)
    if config.lora_tokens != "auto" and config.lora_tokens:
        _add_token_rows(network, config.lora_tokens)
    if config.added_tokens:
        for weight in vocabulary_matrices(network).values():
            weight.requires_grad_(True)
    if config.frozen_dtype:
        for layer in filter(is_projection, network.blocks.modules()):
            if not layer.weight.requires_grad:
                layer.to(torch.bfloat16)


def add_adapters(
    network: Network, rank: int, alpha: float, targets: Sequence[str] | None = None, dropout: float = 0.0
) -> None:
    """Wrap the blocks' projections, or those whose names end in one of `targets`, and freeze all but the adapters."""
    network.requires_grad_(False)
    for name, projection in _projections(network, targets).items():
        network.set_submodule(name, LoRALinear(projection, rank, alpha / rank, dropout))


def _projections(network: Network, targets: Sequence[str] | None) -> dict[str, nn.Module]:
    """The projections that `targets` name, in a network that has no adapters yet."""
    in_blocks = set(filter(is_projection, network.blocks.modules()))
    found = {name: module for name, module in network.named_modules() if module in in_blocks}
    if targets is None or "all-linear" in targets:  # peft's word for all of them.
        return found
    if isinstance(targets, str) or not targets:
        raise UserError(f"lora_targets must be a list of names, such as [query, value], not {targets!r}.")
    for target in targets:
        if not any(_matches(name, target) for name in found):
            choices = ", ".join(dict.fromkeys(re.sub(r"^.*?\.\d+\.", "", name) for name in found))
            raise UserError(f"lora_targets names {target}, which is no projection in this model's blocks: {choices}.")
    return {name: module for name, module in found.items() if any(_matches(name, target) for target in targets)}


def _matches(name: str, target: str) -> bool:
    ending = ".".join(name.split(".")[-2:])
    forms = [name, *_ALIASES.get(ending, ())]
    return any(f".{form}".endswith(f".{target}") for form in forms)


def is_projection(module: nn.Module) -> bool:
    return isinstance(module, nn.Linear) or is_transposed(module)


def vocabulary_matrices(network: Network) -> dict[str, nn.Parameter]:
    """The parameters that have a row for every token: those of the embedding and the head, under each name."""
    found = {}
    for owner, module in network.named_modules():
        is_embedding = isinstance(module, nn.Embedding) and module.num_embeddings == len(network.head.weight)
        embeds_positions = owner.rpartition(".")[2] == "wpe"  # It may have as many rows as there are tokens.
        if module is network.head or (is_embedding and not embeds_positions):
            found.update(module.named_parameters(owner, recurse=False))
    return found


def _add_token_rows(network: Network, ids: Sequence[int]) -> None:
    """Train these tokens' rows of the embedding and the head. Where those are tied, so are the changes."""
    shared: dict[int, TokenRows] = {}
    for name, matrix in vocabulary_matrices(network).items():
        if matrix.ndim != 2:
            continue
        owner = network.get_submodule(name.removesuffix(".weight"))
        if not hasattr(owner, "token_rows"):  # Our `Head` uses the rows itself. Any other layer needs a hook.
            owner.register_forward_hook(_after_embedding if isinstance(owner, nn.Embedding) else _after_head)
        owner.token_rows = shared.setdefault(id(matrix), TokenRows(ids, matrix.shape[1]))


def _after_embedding(embedding: nn.Module, inputs: tuple[Tensor, ...], output: Tensor) -> Tensor:
    factor = getattr(embedding, "embed_scale", 1.0)  # Gemma's embedding, for one, scales what it looks up.
    changes = embedding.get_submodule("token_rows")()
    return output + (factor * embed_changes(inputs[0], changes)).to(output.dtype)


def _after_head(head: nn.Module, inputs: tuple[Tensor, ...], logits: Tensor) -> Tensor:
    return add_to_logits(logits, inputs[0], head.get_submodule("token_rows")())


def row_scale(matrix: Tensor) -> Tensor:
    """The `TokenRows.scale` for a matrix. It is a power of two, which half precision holds exactly."""
    sample = matrix[:: max(1, len(matrix) // _SAMPLED_ROWS)].float()
    size = float(sample.square().mean().sqrt()) or _USUAL_SIZE
    return torch.tensor([2.0 ** round(math.log2(size / _USUAL_SIZE))], device="cpu")


def initial_value(name: str, shape: torch.Size, generator: torch.Generator) -> Tensor:
    """An adapter's first value: a Linear's going down and zeros going up, so training starts from the frozen model."""
    if name.endswith((UP, ROWS)):
        return torch.zeros(shape)
    bound = shape[1] ** -0.5
    return torch.empty(shape).uniform_(-bound, bound, generator=generator)


@contextmanager
def without_adapters(network: Network) -> Iterator[None]:
    """Make the network compute what its frozen weights alone would.

    The adapters still run, scaled by zero, since ZeRO-3 has recorded the order of the calls to fetch weights ahead.
    """
    modules = [module for module in network.modules() if isinstance(module, LoRALinear | TokenRows)]
    for module in modules:
        module.set_strength(0.0)
    try:
        yield
    finally:
        for module in modules:
            module.set_strength(1.0)


def is_adapter(name: str) -> bool:
    """Whether LoRA added the tensor of this name."""
    return name.endswith((DOWN, UP, ROWS, ROW_SCALE))


def plain_name(name: str) -> str:
    """A frozen tensor's name in the network without adapters."""
    return name.replace(".base_layer.", ".")


class Merged(LazyTensors):
    """Weights into which their adapters are merged as they are read."""


def merged(network: Network, tensors: Mapping[str, Tensor], scale: float) -> Merged:
    """`tensors` with their adapters merged into the weights. `network` gives only the layout, and may be empty."""
    changes = {}
    for name, tensor in tensors.items():
        if name.endswith(UP):
            owner = name.removesuffix(UP)
            transposed = is_transposed(network.get_submodule(f"{owner}.base_layer"))
            changes[f"{owner}.weight"] = partial(fold, tensors[owner + DOWN], tensor, scale, transposed)
        elif name.endswith(ROWS):
            owner = name.removesuffix(ROWS)
            ids = network.get_buffer(f"{owner}.token_rows.ids").cpu()
            changes[f"{owner}.weight"] = partial(fold_rows, ids, tensor, tensors[owner + ROW_SCALE])
    return Merged({plain_name(name): tensor for name, tensor in tensors.items() if not is_adapter(name)}, changes)


def fold(down: Tensor, up: Tensor, scale: float, transposed: bool, weight: Tensor) -> Tensor:
    """The weight with its adapter merged in. In float32, since half precision would round a small change away."""
    change = scale * up.float() @ down.float()
    return weight.float() + (change.T if transposed else change)


def fold_rows(ids: Tensor, rows: Tensor, scale: Tensor, matrix: Tensor) -> Tensor:
    """The embedding or the head with its trained rows merged in."""
    return matrix.float().index_add(0, ids, rows.float() * scale.float())

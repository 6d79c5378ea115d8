"""LoRA for any network: adapters on the blocks' projections, and trained rows for chosen tokens."""

import math
import re
import warnings
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial

import torch
from torch import Tensor, nn

from ..errors import UserError
from ..ops.loss import add_to_logits
from . import quantizing
from .config import ModelConfig
from .conversion import LazyTensors
from .layers.adapter import LoRALinear, fold, is_gpt2_projection, is_transposed
from .layers.experts import ComputedExperts, LoRAStack, Stack, stack_names
from .layers.heads import TokenRows, embed_changes
from .layers.quantized import EARLIER_DOWN, EARLIER_UP, PACKED, NF4Matrix
from .network import Network, whole_shape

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
    "experts.gate_up_proj": ["experts.gate_proj", "experts.up_proj"],
}


def apply_lora(network: Network, config: ModelConfig) -> None:
    """Freeze the network, and add all that the config's LoRA settings ask for."""
    add_adapters(network, config.lora_rank, config.lora_alpha, config.lora_targets, config.lora_dropout)
    if config.lora_tokens != "auto" and config.lora_tokens:
        _add_token_rows(network, config.lora_tokens)
    if config.added_tokens:
        for weight in vocabulary_matrices(network).values():
            weight.requires_grad_(True)
    if config.frozen_dtype == "nf4":
        for name in _expert_stacks(network):
            _as_module(network, name)
        quantizing.quantize_layers(network, lambda name: network.calls(plain_name(f"{name}.")[:-1]), config.frozen_rank)
    elif config.frozen_dtype:
        for layer in filter(holds_matrix, network.blocks.modules()):
            if not layer.weight.requires_grad:
                layer.to(torch.bfloat16)


def add_adapters(
    network: Network, rank: int, alpha: float, targets: Sequence[str] | None = None, dropout: float = 0.0
) -> None:
    """Wrap the blocks' projections, or those that `targets` choose, and freeze all but the adapters."""
    network.requires_grad_(False)
    in_blocks = set(filter(is_projection, network.blocks.modules()))
    projections = [name for name, module in network.named_modules() if module in in_blocks]
    stacks = _expert_stacks(network)
    if targets == "auto":
        projections = list(filter(network.calls, projections))
    else:
        projections, stacks = _chosen(projections, stacks, targets)
        if idle := _listed([name for name in projections if not network.calls(name)]):
            warnings.warn(f"Adapters on {idle} may have no effect. Leave lora_targets out, to skip them.", stacklevel=2)
    if stacks and dropout:
        raise UserError("lora_dropout cannot act on the adapters of experts. Set it to 0, or name other lora_targets.")
    for name in projections:
        network.set_submodule(name, LoRALinear(network.get_submodule(name), rank, alpha / rank, dropout))
    for name in stacks:
        name = _as_module(network, name)
        network.set_submodule(name, LoRAStack(network.get_submodule(name), rank, alpha / rank))


def _expert_stacks(network: Network) -> list[str]:
    """The names of the parameters that hold a matrix for each expert, and have no module of their own."""
    in_blocks = set(network.blocks.modules())
    owners = {name: module for name, module in network.named_modules() if module in in_blocks}
    return [f"{owner}.{name}" for owner, module in owners.items() for name in stack_names(module)]


def _as_module(network: Network, stack: str) -> str:
    """Give a stack a module of its own, and return that module's name."""
    owner, _, leaf = stack.rpartition(".")
    if not isinstance(network.get_submodule(owner), ComputedExperts):
        network.set_submodule(owner, ComputedExperts(network.get_submodule(owner)))
    return f"{owner}.stacks.{leaf}"


def _chosen(projections: list[str], stacks: list[str], targets: Sequence[str] | None) -> tuple[list[str], list[str]]:
    """The projections and the stacks that `targets` name. A name that a projection has means no stack."""
    if targets is None or "all-linear" in targets:  # peft's word for all projections.
        return projections, stacks if "experts" in (targets or ()) else []
    if isinstance(targets, str) or not targets:
        raise UserError(f"lora_targets must be a list of names, such as [query, value], not {targets!r}.")
    chosen: set[str] = set()
    for target in targets:
        found = [name for name in projections if _matches(name, target)]
        found = found or [name for name in stacks if target == "experts" or _matches(name, target)]
        if not found:
            choices = _listed(projections + stacks)
            raise UserError(f"lora_targets names {target}, which is no projection in this model's blocks: {choices}.")
        chosen.update(found)
    return [name for name in projections if name in chosen], [name for name in stacks if name in chosen]


def _listed(names: list[str]) -> str:
    """The names within a block, each once."""
    return ", ".join(dict.fromkeys(re.sub(r"^.*?\.\d+\.", "", name) for name in names))


def left_without_adapters(network: Network) -> str:
    """The names of the blocks' large matrices that have no adapter, for the start-up summary."""
    adapted = {
        plain_name(name.removesuffix(UP) + ".weight") for name in network.blocks.state_dict() if name.endswith(UP)
    }
    sizes = {name: shape.numel() for name, shape in plain_shapes(network.blocks).items() if len(shape) > 1}
    large = max(sizes.values(), default=0) / 4
    return _listed(
        [f".{name}".removesuffix(".weight") for name in sizes if name not in adapted and sizes[name] > large]
    )


def _matches(name: str, target: str) -> bool:
    ending = ".".join(name.split(".")[-2:])
    forms = [name, *_ALIASES.get(ending, ())]
    return any(f".{form}".endswith(f".{target}") for form in forms)


def is_projection(module: nn.Module) -> bool:
    return isinstance(module, nn.Linear) or is_gpt2_projection(module)


def holds_matrix(module: nn.Module) -> bool:
    """Whether this layer's `weight` only ever enters a matmul."""
    return is_projection(module) or isinstance(module, Stack)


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
    bound = shape[-1] ** -0.5
    return torch.empty(shape).uniform_(-bound, bound, generator=generator)


@contextmanager
def without_adapters(network: Network) -> Iterator[None]:
    """Make the network compute what its frozen weights alone would.

    The adapters still run, scaled by zero, since ZeRO-3 has recorded the order of the calls to fetch weights ahead.
    """
    modules = [module for module in network.modules() if isinstance(module, LoRALinear | LoRAStack | TokenRows)]
    for module in modules:
        module.set_strength(0.0)
    try:
        yield
    finally:
        for module in modules:
            module.set_strength(1.0)


def is_adapter(name: str) -> bool:
    """Whether LoRA added the tensor of this name."""
    return name.endswith((DOWN, UP, ROWS, ROW_SCALE, EARLIER_DOWN, EARLIER_UP))


def plain_name(name: str) -> str:
    """A frozen tensor's name in the network without adapters."""
    name = name.replace(".base_layer.", ".")
    if name.endswith(PACKED):
        name = name.removesuffix(PACKED) + ".weight"
    return re.sub(r"\.stacks\.(\w+)\.weight$", r".\1", name)


def plain_shapes(network: nn.Module) -> dict[str, torch.Size]:
    """The shape of each tensor in the network's state dict, as it would be without adapters and quantisation."""
    shapes = {}
    for name, tensor in network.state_dict(keep_vars=True).items():
        layer = network.get_submodule(name.rpartition(".")[0])
        if isinstance(layer, NF4Matrix) and name.endswith(PACKED):
            shapes[plain_name(name)] = layer.shape
        elif not is_adapter(name):
            shapes[plain_name(name)] = whole_shape(tensor)
    return shapes


def holds_transposed(network: Network, name: str) -> bool:
    """Whether the matrix of this name, in a network without adapters, is [in, out]."""
    return is_transposed(network.get_submodule(name.rpartition(".")[0]))


class Merged(LazyTensors):
    """Weights that are computed as they are read: their adapters are merged in, or they are unpacked from NF4."""


def merged(network: Network, tensors: Mapping[str, Tensor], scale: float) -> Merged:
    """`tensors` with their adapters merged into the weights. `network` gives only the layout, and may be empty."""
    changes = {}
    for name, tensor in tensors.items():
        if name.endswith(UP):
            owner = name.removesuffix(UP)
            transposed = is_transposed(network.get_submodule(f"{owner}.base_layer"))
            changes[plain_name(f"{owner}.weight")] = partial(fold, tensors[owner + DOWN], tensor, scale, transposed)
        elif name.endswith(ROWS):
            owner = name.removesuffix(ROWS)
            ids = network.get_buffer(f"{owner}.token_rows.ids").cpu()
            changes[f"{owner}.weight"] = partial(fold_rows, ids, tensor, tensors[owner + ROW_SCALE])
    frozen = {plain_name(name): tensor for name, tensor in tensors.items() if not is_adapter(name)}
    unpacking = {}
    for name, (placeholder, transform) in quantizing.unpacked(network, tensors).items():
        frozen[plain_name(name)], unpacking[plain_name(name)] = placeholder, transform
    return Merged(Merged(frozen, unpacking) if unpacking else frozen, changes)


def fold_rows(ids: Tensor, rows: Tensor, scale: Tensor, matrix: Tensor) -> Tensor:
    """The embedding or the head with its trained rows merged in."""
    return matrix.float().index_add(0, ids, rows.float() * scale.float())

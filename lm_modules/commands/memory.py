"""What a run needs of a device's memory, and what to say when that is not there."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil
import torch

from ..callbacks.errors import RunError
from ..data.datamodule import TokenData
from ..errors import UserError
from ..models import lora
from ..models.module import LanguageModel
from ..models.network import Head, whole_shape
from ..strategies.layout import Layout
from ..strategies.select import bytes_per_device

_VECTORS_PER_BLOCK = 8  # No block keeps fewer vectors of the model's width for each token's backward pass.
_OUT_OF_MEMORY = (
    "can't allocate memory",
    "not enough memory",
    "out of memory",
    "bad_alloc",
    "size calculation overflow",
)
_USABLE = 0.85  # Of a device's memory. The rest is for the system, workspaces and the allocator's gaps.
_SMALLER_TRAINING_BATCH = (
    "Lower data.micro_bsz and raise trainer.accumulate_grad_batches, lower data.ctx_len, "
    "or set model.grad_cp true. RWKV also has model.chunk_len."
)


def count_parameters(model: LanguageModel) -> int:
    return sum(weight.numel() for weight in model.parameters())


def format_bytes(count: float) -> str:
    for unit, bytes_in_unit in (("TB", 1e12), ("GB", 1e9), ("MB", 1e6)):
        if count >= bytes_in_unit:
            return f"{count / bytes_in_unit:,.1f} {unit}"
    return f"{count / 1e3:.1f} kB"


def check_memory(model: LanguageModel, layout: Layout, tokens: int | None = None) -> None:
    """Refuse what cannot fit by the lowest estimate, since a system that is out of memory may hang or kill in silence.

    Args:
        model: The model, which may be on the meta device.
        layout: The devices.
        tokens: The tokens of one forward pass in training. None if only the weights are held.
    """
    capacity, owner = _device_memory(layout)
    available = f"{owner} has {format_bytes(capacity)}"
    if tokens:
        held = sum(bytes_per_device(model, layout).values())
        advice = "Lower model.n_embd or model.n_layer, add --config lora.yaml, or shard it with --config fsdp.yaml."
    else:
        held = bytes_per_device(model, layout)["weights"]
        advice = "Use --trainer.precision bf16-true."
    if held > capacity:
        raise UserError(
            f"A model of {count_parameters(model):,} parameters needs {format_bytes(held)} before any activations, "
            f"and {available}. {advice}"
        )
    if not tokens:
        return
    blocks = len(model.network.blocks)
    vectors = blocks + _VECTORS_PER_BLOCK if model.config.grad_cp else blocks * _VECTORS_PER_BLOCK
    bytes_per_vector = model.network.head.weight.shape[1] * (2 if "16" in layout.precision else 4)
    activations = tokens * vectors * bytes_per_vector / layout.tensor_parallel_size
    if held + activations > capacity:
        raise UserError(
            f"A forward pass over {tokens:,} tokens needs over {format_bytes(activations)} beside the model's "
            f"{format_bytes(held)}, and {available}. {_SMALLER_TRAINING_BATCH}"
        )


def most_tokens(model: LanguageModel, layout: Layout) -> int | None:
    """The most tokens in a micro-batch that training has memory for, by a realistic estimate.

    The backward pass keeps about the input and the output of each matrix in a block. The result is None if not even
    the weights fit, which `check_memory` reports, or if the model reads a row in chunks.
    """
    room = _USABLE * _device_memory(layout)[0] - sum(bytes_per_device(model, layout).values())
    if room <= 0 or model.network.chunk_len:
        return None
    network = model.network
    shapes = [whole_shape(weight) for name, weight in network.blocks.named_parameters() if not lora.is_adapter(name)]
    numbers = sum(sum(shape) for shape in shapes if len(shape) == 2) / layout.tensor_parallel_size
    vocab_size, width = whole_shape(network.head.weight)
    if model.config.grad_cp:
        numbers = numbers / len(network.blocks) + len(network.blocks) * width
    if not isinstance(network.head, Head):  # It holds all the logits, their softmax and their gradient.
        numbers += 3 * vocab_size
    bytes_per_number = 3 if "16" in layout.precision else 4  # Mixed precision keeps some in float32.
    return int(room / (numbers * bytes_per_number))


def _device_memory(layout: Layout) -> tuple[float, str]:
    """The bytes that one process has, and words for what has them."""
    if layout.device_type == "cuda" and torch.cuda.is_available():
        return torch.cuda.get_device_properties(0).total_memory, "each GPU"
    where = "this machine" if layout.devices == 1 else f"each of this machine's {layout.devices} processes"
    return host_memory() / layout.devices, where


def host_memory() -> float:
    """The bytes of main memory and swap, within any limit of the container."""
    total = psutil.virtual_memory().total + psutil.swap_memory().total
    with suppress(OSError, ValueError):
        return min(total, int(Path("/sys/fs/cgroup/memory.max").read_text()) + psutil.swap_memory().total)
    return total


@contextmanager
def memory_errors(model: LanguageModel, data: TokenData, training: bool = True) -> Iterator[None]:
    """Turn an allocator's failure into a message with the sizes, and what to lower."""
    try:
        yield
    except RunError:
        raise
    except (MemoryError, RuntimeError) as error:
        if isinstance(error, RuntimeError) and not any(words in str(error) for words in _OUT_OF_MEMORY):
            raise
        advice = _SMALLER_TRAINING_BATCH if training else "Lower data.micro_bsz or data.ctx_len."
        raise RunError(
            f"The memory ran out, with {count_parameters(model):,} parameters and micro-batches of "
            f"{data.micro_bsz:,} × {data.ctx_len:,} tokens. {advice}"
        ) from None

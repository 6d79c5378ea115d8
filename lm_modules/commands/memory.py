"""What a run needs of a device's memory, and what to say when that is not there."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import NamedTuple

import torch

from ..callbacks.errors import RunError
from ..errors import UserError
from ..models import lora, quantizing
from ..models.module import LanguageModel
from ..models.network import whole_shape
from ..ops.loss import ACCELERATOR_CHUNK
from ..strategies.layout import Layout
from ..strategies.memory import device_memory
from ..strategies.select import bytes_per_device

_VECTORS_PER_BLOCK = 8  # No block keeps fewer vectors of the model's width for each token's backward pass.
_OUT_OF_MEMORY = (
    "can't allocate memory",
    "not enough memory",
    "out of memory",
    "bad_alloc",
    "ALLOC_FAILED",  # cuBLAS's and cuDNN's.
    "size calculation overflow",
)
_USABLE = 0.85  # Of a device's memory. The rest is for the system, workspaces and the allocator's gaps.
_CONTEXT_MULTIPLE = 64


class MicroBatches(NamedTuple):
    """How one device's share of an update is divided."""

    samples: int  # In each.
    rows_per_sample: int
    row_tokens: int
    accumulation: int

    def pass_tokens(self, model: LanguageModel) -> int:
        """The tokens in one forward pass. A model with a `chunk_len` reads a row in several."""
        return self.samples * self.rows_per_sample * min(self.row_tokens, model.network.chunk_len or self.row_tokens)


def count_parameters(model: LanguageModel) -> int:
    packed = quantizing.packed_shapes(model)
    return sum(packed.get(weight, weight.shape).numel() for weight in model.parameters())


def format_bytes(count: float) -> str:
    for unit, bytes_in_unit in (("TB", 1e12), ("GB", 1e9), ("MB", 1e6)):
        if count >= bytes_in_unit:
            return f"{count / bytes_in_unit:,.1f} {unit}"
    return f"{count / 1e3:.1f} kB"


def check_memory(model: LanguageModel, layout: Layout, batches: MicroBatches | None = None) -> None:
    """Refuse what cannot fit by the lowest estimate, since a system that is out of memory may hang or kill in silence.

    Args:
        model: The model, which may be on the meta device.
        layout: The devices.
        batches: Those of training. None if only the weights are held.
    """
    capacity = device_memory(layout.device_type, layout.devices)
    owner = "this machine" if layout.devices == 1 else f"each of this machine's {layout.devices} processes"
    if layout.device_type == "cuda" and torch.cuda.is_available():
        owner = "each GPU"
    available = f"{owner} has {format_bytes(capacity)}"
    sizes = bytes_per_device(model, layout)
    held = sum(sizes.values()) if batches else sizes["weights"]
    if held > capacity:
        raise UserError(
            f"A model of {count_parameters(model):,} parameters needs {format_bytes(held)} before any activations, "
            f"and {available}. {_smaller_model(model, layout) if batches else 'Use --trainer.precision bf16-true.'}"
        )
    if not batches:
        return
    tokens = batches.pass_tokens(model)
    blocks = len(model.network.blocks)
    vectors = blocks + _VECTORS_PER_BLOCK if model.config.grad_cp else blocks * _VECTORS_PER_BLOCK
    bytes_per_vector = model.network.head.weight.shape[1] * (2 if "16" in layout.precision else 4)
    activations = tokens * vectors * bytes_per_vector / layout.tensor_parallel_size
    if held + activations > capacity:
        raise UserError(
            f"A forward pass over {tokens:,} tokens needs over {format_bytes(activations)} beside the model's "
            f"{format_bytes(held)}, and {available}. {settings_that_fit(model, layout, batches)}"
        )


def most_tokens(model: LanguageModel, layout: Layout, grad_cp: bool | None = None) -> int | None:
    """The most tokens in a forward pass that training has memory for, by a realistic estimate.

    The backward pass keeps about the input and the output of each matrix in a block. The result is None if not even
    the weights fit, which `check_memory` reports. `grad_cp` is the model's own, unless it is given.
    """
    network = model.network
    capacity = device_memory(layout.device_type, layout.devices)
    room = _USABLE * capacity - sum(bytes_per_device(model, layout, accumulates=True).values())
    bytes_per_number = 3.0 if "16" in layout.precision else 4.0  # Mixed precision keeps some in float32.
    if layout.device_type == "cuda":
        room -= 2 * ACCELERATOR_CHUNK  # The logits.
        if layout.precision.endswith("mixed") and layout.engine in ("single", "ddp"):
            room -= 2 * sum(weight.numel() for weight in model.parameters() if weight.requires_grad)  # Autocast's copy.
        if network.is_recurrent:  # Its element-wise work is not fused, and its kernel keeps states.
            bytes_per_number *= 2
    if room <= 0:
        return None
    shapes = lora.plain_shapes(network.blocks).values()
    numbers = sum(sum(shape) for shape in shapes if len(shape) == 2) / layout.tensor_parallel_size
    vocab_size, width = whole_shape(network.head.weight)
    if model.config.grad_cp if grad_cp is None else grad_cp:
        numbers = numbers / len(network.blocks) + len(network.blocks) * width
    if network.holds_logits:  # With their softmax and their gradient.
        numbers += 3 * vocab_size
    return int(room / (numbers * bytes_per_number))


def settings_that_fit(model: LanguageModel, layout: Layout, batches: MicroBatches) -> str:
    """Advice for micro-batches that do not fit: the flags that cost least, and change no update if that can be."""
    tokens = batches.pass_tokens(model)
    row = tokens // (batches.samples * batches.rows_per_sample)

    def room(grad_cp: bool) -> int:
        """The tokens of one row's share. The estimate may be too high, since the present settings have failed."""
        limit = tokens // 2 if grad_cp == model.config.grad_cp else tokens
        return min(most_tokens(model, layout, grad_cp) or 0, limit) // batches.rows_per_sample

    def flags_for(samples: int, grad_cp: bool) -> list[str]:
        flags = ["--model.grad_cp true"] if grad_cp != model.config.grad_cp else []
        if samples == batches.samples:
            return flags
        count = batches.accumulation * batches.samples // samples
        return [f"--data.micro_bsz {samples}", f"--trainer.accumulate_grad_batches {count}", *flags]

    same = "These should fit, and make the same updates:"
    for grad_cp in model.config.grad_cp, True:
        sizes = range(min(batches.samples, room(grad_cp) // row), 0, -1)
        samples = next((size for size in sizes if batches.samples % size == 0), None)
        if samples:
            return f"{same} {' '.join(flags_for(samples, grad_cp))}"
    length = room(True) // _CONTEXT_MULTIPLE * _CONTEXT_MULTIPLE
    if not length:
        return _smaller_model(model, layout)
    if model.network.takes_chunks:
        return " ".join([same, *flags_for(1, True), f"--model.chunk_len {length}"])
    return " ".join(["These should fit, as a new run:", *flags_for(1, True), f"--data.ctx_len {length}"])


def _smaller_model(model: LanguageModel, layout: Layout) -> str:
    ways = ["lower model.n_embd or model.n_layer"]
    if not model.config.lora_rank:
        ways.append("add --config lora.yaml")
    elif model.config.frozen_dtype != "nf4":
        ways.append("use qlora.yaml for lora.yaml")
    ways.append("add devices" if layout.shards_weights else "shard it with --config fsdp.yaml")
    return f"{', '.join(ways[:-1])}, or {ways[-1]}.".capitalize()


def training_memory_errors(model: LanguageModel, layout: Layout, batches: MicroBatches) -> AbstractContextManager[None]:
    """Turn an allocator's failure into a message with the sizes, and the settings that would fit."""
    sizes = f"micro-batches of {batches.samples:,} × {batches.row_tokens:,} tokens"
    advice = settings_that_fit(model, layout, batches)
    if not model.batches_hold_all_tokens:
        advice += "\nIf it ran out while sampling, lower --objective.generation_batch_size, which changes no update."
    return _memory_errors(model, sizes, advice)


def inference_memory_errors(
    model: LanguageModel, batch_size: int = 1, flag: str = "--batch_size"
) -> AbstractContextManager[None]:
    """The same for a command that only reads. `flag` sets its batch."""
    advice = f"Try {flag} {batch_size // 2}." if batch_size > 1 else "Try shorter texts, or a device with more memory."
    return _memory_errors(model, f"batches of up to {batch_size:,}", advice)


@contextmanager
def _memory_errors(model: LanguageModel, sizes: str, advice: str) -> Iterator[None]:
    parameters = count_parameters(model)  # A strategy may have emptied them by the time of the error.
    try:
        yield
    except RunError:
        raise
    except (MemoryError, RuntimeError) as error:
        is_known = isinstance(error, MemoryError | torch.OutOfMemoryError)
        if not is_known and not any(words in str(error) for words in _OUT_OF_MEMORY):
            raise
        raise RunError(f"The memory ran out, with {parameters:,} parameters and {sizes}. {advice}") from None

"""Write GGUF, the file that llama.cpp and Ollama run. Each architecture's names and layout are in its `Converter`."""

import re
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..data.tokenizers import Tokenizer
from ..errors import UserError
from ..models.conversion import Settings, Tensors, Unsupported, stored_tensors
from ..models.huggingface import HuggingFaceLM
from ..models.module import LanguageModel
from .checkpoint import build_on_meta
from .gguf_tokenizer import add_tokenizer
from .hf_folder import generation_as_trained, native_class, stop_ids, to_hf
from .tensor_files import cast

# The `gguf` package's names for the type of a tensor, and for that of a file.
_TENSOR_TYPES = {"float32": "F32", "float16": "F16", "bfloat16": "BF16", "q8_0": "Q8_0"}
_FILE_TYPES = {"float32": "ALL_F32", "float16": "MOSTLY_F16", "bfloat16": "MOSTLY_BF16", "q8_0": "MOSTLY_Q8_0"}
_Q8_BLOCK = 32
_ROWS_AT_ONCE = 4096  # Quantizing makes several copies of what it is given.


def write_gguf(
    model: LanguageModel, tensors: Tensors, tokenizer: Tokenizer | None, dtype: str | None, path: Path
) -> None:
    """Write the network's `tensors`, one at a time. `model` may be empty. Without a `dtype`, the head's is taken."""
    try:
        import gguf
    except ImportError:
        raise UserError("GGUF needs the gguf package. Install it with: pip install gguf") from None
    if tokenizer is None:
        raise UserError("A GGUF file holds the tokenizer, and these weights carry none. Give it with --tokenizer.")
    generation = generation_as_trained(model.generation, tokenizer)
    if isinstance(model, HuggingFaceLM):
        model, tensors = _unwrap(model, tensors)
    converter = model.spec.converter
    try:
        architecture, metadata = converter.gguf_metadata(model.settings)
        # The header lists every tensor, so the shapes alone go through the converter first.
        on_meta = {name: tensor.to("meta") for name, tensor in stored_tensors(tensors).items()}
        shapes = {name: tensor.shape for name, tensor in converter.to_gguf(model.settings, on_meta)}
    except Unsupported as error:
        raise UserError(f"This {type(model).__name__} cannot be exported: llama.cpp cannot run {error}.") from error

    if dtype is None:
        dtype = str(tensors["head.weight"].dtype).removeprefix("torch.").replace("float64", "float32")
    dtypes = {name: _tensor_dtype(name, shape, dtype, converter.gguf_float32) for name, shape in shapes.items()}
    writer = gguf.GGUFWriter(path, architecture)
    writer.add_file_type(gguf.LlamaFileType[_FILE_TYPES[dtype]])
    writer.add_quantization_version(gguf.GGML_QUANT_VERSION)
    add_by_type: dict[type, Any] = {int: writer.add_uint32, float: writer.add_float32, list: writer.add_array}
    for key, value in metadata.items():
        add_by_type[type(value)](f"{architecture}.{key}", value)
    add_tokenizer(writer, tokenizer, model.vocab_size, stop_ids(generation))
    _add_sampling(writer, generation)
    try:
        _write_tensors(writer, shapes, dtypes, converter.to_gguf(model.settings, tensors))
    finally:
        writer.close()


def _unwrap(model: HuggingFaceLM, tensors: Tensors) -> tuple[LanguageModel, Tensors]:
    """A wrapped transformers model as one of our own architectures, whose converter knows GGUF."""
    config, tensors = to_hf(model, tensors)
    native = native_class(config["model_type"])
    try:
        if native is None:
            raise Unsupported(f"model_type {config['model_type']}")
        settings, tensors = native.spec.converter.from_hf(config | {"vocab_size": model.vocab_size}, tensors)
    except Unsupported as error:
        raise UserError(
            f"GGUF is not written here for a model with {error}. "
            "Export it with --format hf, and give that folder to llama.cpp's convert_hf_to_gguf.py."
        ) from error
    return build_on_meta(native, settings | {"ctx_len": model.ctx_len}), tensors


def _add_sampling(writer: Any, generation: Settings) -> None:
    adders = {
        "temperature": writer.add_sampling_temp,
        "top_k": lambda top_k: writer.add_sampling_top_k(int(top_k)),
        "top_p": writer.add_sampling_top_p,
        "repetition_penalty": writer.add_sampling_penalty_repeat,
    }
    for key, add in adders.items():
        value = generation.get(key)
        if isinstance(value, int | float):
            add(value)
        elif value is not None:
            raise UserError(f"In the weights' generation settings, {key} must be a number, not {value!r}.")


def _tensor_dtype(name: str, shape: torch.Size, wanted: str, always_float32: re.Pattern[str] | None) -> str:
    if len(shape) != 2 or (always_float32 and always_float32.search(name)):
        return "float32"
    if wanted == "q8_0" and shape[1] % _Q8_BLOCK:
        return "float16"
    return wanted


def _write_tensors(
    writer: Any, shapes: Mapping[str, torch.Size], dtypes: Mapping[str, str], tensors: Iterable[tuple[str, Tensor]]
) -> None:
    import gguf

    types = {name: gguf.GGMLQuantizationType[_TENSOR_TYPES[dtype]] for name, dtype in dtypes.items()}
    for name, shape in shapes.items():
        byte_shape = gguf.quant_shape_to_byte_shape(shape, types[name])
        writer.add_tensor_info(name, byte_shape, np.dtype(np.uint8), int(np.prod(byte_shape)), types[name])
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_ti_data_to_file()
    for name, tensor in tensors:
        if dtypes[name] == "float16":
            tensor = cast(name, torch.float16, tensor)  # Refuses values that would overflow.
        parts = [gguf.quantize(rows.float().contiguous().numpy(), types[name]) for rows in tensor.split(_ROWS_AT_ONCE)]
        writer.write_tensor_data(np.concatenate(parts))

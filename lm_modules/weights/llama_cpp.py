"""GGUF, the file that llama.cpp and Ollama run. Each architecture's names and layout are in its `gguf_mapping`."""

import re
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..data.tokenizers import Tokenizer
from ..errors import UserError
from ..models.conversion import Inexpressible, cast, unconverted
from ..models.huggingface.module import HuggingFaceLM
from ..models.module import LanguageModel
from .architectures import mapping_of
from .generation_config import as_trained, stop_ids
from .llama_cpp_tokenizer import add_tokenizer
from .opened import Weights
from .pretrained import own_module, to_transformers

# The `gguf` package's names for a tensor's type and for the file's.
_TYPES = {
    "float32": ("F32", "ALL_F32"),
    "float16": ("F16", "MOSTLY_F16"),
    "bfloat16": ("BF16", "MOSTLY_BF16"),
    "q8_0": ("Q8_0", "MOSTLY_Q8_0"),
}
_Q8_BLOCK = 32
_ROWS = 4096  # Converted at a time, since quantizing makes several copies.
# Matrices that llama.cpp adds and does not multiply, or that are small and sensitive. Vectors stay float32 too.
_ALWAYS_FLOAT32 = re.compile(r"(position_embd|time_mix_(first|[wavg][12]|decay_w[12]))\.weight$")
_OTHER_WAY = "Export it with --format hf, and give that folder to llama.cpp's convert_hf_to_gguf.py."
_SAMPLING = {"temperature": "temp", "top_k": "top_k", "top_p": "top_p", "repetition_penalty": "penalty_repeat"}


def write_gguf(
    weights: Weights, model: LanguageModel, tokenizer: Tokenizer | None, dtype: str | None, path: Path
) -> None:
    """Write one tensor at a time. `model` is empty, and shows the layout."""
    try:
        import gguf
    except ImportError:
        raise UserError("GGUF needs the gguf package. Install it with: pip install gguf") from None
    if tokenizer is None:
        raise UserError("A GGUF file holds the tokenizer, and these weights carry none. Give it with --tokenizer.")
    generation, tensors = as_trained(model.generation, tokenizer), weights.tensors
    try:
        if isinstance(model, HuggingFaceLM):
            model, tensors = _unwrapped(weights, model)
        if (mapping := mapping_of(model.architecture, "gguf_mapping")) is None:
            raise Inexpressible(f"the architecture {model.architecture}")
        settings = model.settings
        architecture, keys = mapping.gguf_settings(settings)
        # The header lists every tensor, so the shapes alone go through the mapping first.
        empty = {name: tensor.to("meta") for name, tensor in unconverted(tensors).items()}
        shapes = {name: tensor.shape for name, tensor in mapping.gguf_tensors(settings, empty)}
    except Inexpressible as error:
        raise UserError(f"llama.cpp cannot run {error}.") from error

    dtype = dtype or str(tensors["head.weight"].dtype).removeprefix("torch.").replace("float64", "float32")
    writer = gguf.GGUFWriter(path, architecture)
    writer.add_file_type(gguf.LlamaFileType[_TYPES[dtype][1]])
    writer.add_quantization_version(gguf.GGML_QUANT_VERSION)
    for key, value in ({"block_count": settings["n_layer"], "embedding_length": settings["n_embd"]} | keys).items():
        (writer.add_float32 if isinstance(value, float) else writer.add_uint32)(f"{architecture}.{key}", value)
    add_tokenizer(writer, tokenizer, model.vocab_size, stop_ids(generation))
    for ours, theirs in _SAMPLING.items():
        value = generation.get(ours)
        if isinstance(value, int | float):
            getattr(writer, f"add_sampling_{theirs}")(int(value) if ours == "top_k" else value)
        elif value is not None:
            raise UserError(f"In the weights' generation settings, {ours} must be a number, not {value!r}.")
    try:
        _write_tensors(writer, shapes, mapping.gguf_tensors(settings, tensors), dtype)
    finally:
        writer.close()


def _write_tensors(
    writer: Any, shapes: Mapping[str, torch.Size], tensors: Iterable[tuple[str, Tensor]], dtype: str
) -> None:
    import gguf

    dtypes = {name: _dtype_of(name, shape, dtype) for name, shape in shapes.items()}
    kinds = {name: gguf.GGMLQuantizationType[_TYPES[dtypes[name]][0]] for name in shapes}
    for name, shape in shapes.items():
        in_bytes = gguf.quant_shape_to_byte_shape(shape, kinds[name])
        writer.add_tensor_info(name, in_bytes, np.dtype(np.uint8), int(np.prod(in_bytes)), kinds[name])
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_ti_data_to_file()
    for name, tensor in tensors:
        if dtypes[name] == "float16":
            tensor = cast(name, torch.float16, tensor)
        parts = [gguf.quantize(rows.float().contiguous().numpy(), kinds[name]) for rows in tensor.split(_ROWS)]
        writer.write_tensor_data(np.concatenate(parts))


def _dtype_of(name: str, shape: torch.Size, wanted: str) -> str:
    if len(shape) != 2 or _ALWAYS_FLOAT32.search(name):
        return "float32"
    return "float16" if wanted == "q8_0" and shape[1] % _Q8_BLOCK else wanted


def _unwrapped(weights: Weights, model: HuggingFaceLM) -> tuple[LanguageModel, Mapping[str, Tensor]]:
    """The same weights in our own module, where there is one."""
    config, tensors = to_transformers(model, weights.tensors)
    try:
        if (own := own_module(config["model_type"])) is None:
            raise Inexpressible(f"model_type {config['model_type']}")
        settings, tensors = own[1].from_transformers(config | {"vocab_size": model.vocab_size}, tensors)
    except Inexpressible as error:
        raise UserError(f"GGUF is not written here for a model with {error}. {_OTHER_WAY}") from error
    return Weights(weights.origin, own[0], settings | {"ctx_len": model.ctx_len}, tensors).layout(), tensors

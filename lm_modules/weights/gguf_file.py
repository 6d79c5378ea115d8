"""Write GGUF, the file that llama.cpp and Ollama run. Each architecture's names and layout are in its `Converter`.

llama.cpp runs tokenizers of its own, so ours is written as one of those, or is refused if none gives the same ids.
"""

import json
import re
import warnings
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..data.examples.chat import Chat
from ..data.tokenizers import Tokenizer
from ..data.tokenizers.builtin import ByteTokenizer, CharTokenizer, WorldTokenizer
from ..data.tokenizers.sentencepiece import SentencePieceTokenizer
from ..data.tokenizers.tokenizer import ExtendedTokenizer
from ..errors import UserError
from ..models.conversion import Settings, Tensors, Unsupported, stored_tensors, with_tensors
from ..models.huggingface import HuggingFaceLM
from ..models.module import LanguageModel
from .checkpoint import build_on_meta
from .generation_config import generation_as_trained, stop_ids
from .hf_export import to_hf
from .hf_folder import PROCESSOR_FILES, native_class
from .tensor_files import cast

# The `gguf` package's names for the type of a tensor, and for that of a file.
_TENSOR_TYPES = {"float32": "F32", "float16": "F16", "bfloat16": "BF16", "q8_0": "Q8_0"}
_FILE_TYPES = {"float32": "ALL_F32", "float16": "MOSTLY_F16", "bfloat16": "MOSTLY_BF16", "q8_0": "MOSTLY_Q8_0"}
_Q8_BLOCK = 32
_ROWS_AT_ONCE = 4096  # Quantizing makes several copies of what it is given.

# The types of token, numbered alike in GGUF and in SentencePiece.
_NORMAL, _UNKNOWN, _CONTROL, _USER_DEFINED, _UNUSED, _BYTE = range(1, 7)
_BYTE_TOKENS = [f"<0x{value:02X}>" for value in range(256)]

# The regular expressions by which published byte-level BPE tokenizers split text.
_QWEN_SPLIT = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
_QWEN35_SPLIT = _QWEN_SPLIT.replace(r"?\p{L}+", r"?[\p{L}\p{M}]+").replace(r"[^\s\p{L}", r"[^\s\p{L}\p{M}")
_LLAMA3_SPLIT = _QWEN_SPLIT.replace(r"|\p{N}|", r"|\p{N}{1,3}|")
_TEKKEN_SPLIT = (
    r"[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]*[\p{Ll}\p{Lm}\p{Lo}\p{M}]+"
    r"|[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]+[\p{Ll}\p{Lm}\p{Lo}\p{M}]*"
    r"|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n/]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
# llama.cpp's name for a pre-tokenizer, by its splits and by `ignore_merges`.
_PRE_TOKENIZERS = {
    (("gpt-2",), False): "gpt-2",
    (("digits", "gpt-2"), False): "smollm",
    ((_QWEN_SPLIT,), False): "qwen2",
    ((_QWEN35_SPLIT,), False): "qwen35",
    ((_LLAMA3_SPLIT,), True): "llama-bpe",
    ((_LLAMA3_SPLIT,), False): "dbrx",
    ((_TEKKEN_SPLIT,), True): "tekken",
}


def write_gguf(
    model: LanguageModel,
    tensors: Tensors,
    passthrough: Tensors,
    tokenizer: Tokenizer | None,
    dtype: str | None,
    path: Path,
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
    placed = converter.passthrough_to_gguf(model.settings, passthrough)
    tensors = with_tensors(tensors, {new: passthrough[name] for name, new in placed.items()})
    settings = model.settings | {"gguf_passthrough": bool(placed)}
    try:
        architecture, metadata = converter.gguf_metadata(settings)
        # The header lists every tensor, so the shapes alone go through the converter first.
        on_meta = {name: tensor.to("meta") for name, tensor in stored_tensors(tensors).items()}
        shapes = {name: tensor.shape for name, tensor in converter.to_gguf(settings, on_meta)}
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
    _add_tokenizer(writer, tokenizer, model.vocab_size, stop_ids(generation))
    _add_sampling(writer, generation)
    try:
        _write_tensors(writer, shapes, dtypes, converter.to_gguf(settings, tensors))
    finally:
        writer.close()
    if left_out := passthrough.keys() - placed.keys() - set(PROCESSOR_FILES):
        warnings.warn(
            f"The file has no place for {len(left_out):,} tensors that training did not change, such as "
            f"{max(left_out)}. llama.cpp takes a vision tower as a second file (--mmproj), and the base model's fits.",
            stacklevel=2,
        )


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


@dataclass
class _Vocabulary:
    algorithm: str  # By llama.cpp's name.
    tokens: dict[int, tuple[str, int]]  # Each id's text and type.
    scores: dict[int, float] = field(default_factory=dict)
    keys: dict[str, Any] = field(default_factory=dict)  # Each is written by the writer's method `add_<key>`.


def _add_tokenizer(writer: Any, tokenizer: Tokenizer, vocab_size: int, stops: list[int]) -> None:
    """Give a `gguf.GGUFWriter` the vocabulary, padded to `vocab_size`, the BOS and EOS tokens and the chat template."""
    base = tokenizer.base if isinstance(tokenizer, ExtendedTokenizer) else tokenizer
    stops = [token for token in stops if 0 <= token < vocab_size]
    if isinstance(base, WorldTokenizer):
        stops += base.encode("\n\n")  # It ends a turn.
    try:
        vocabulary = _vocabulary_of(base)
        if not stops and vocabulary.algorithm != "rwkv":
            raise Unsupported("has no end token, so llama.cpp would take an ordinary token for one")
        if len(tokenizer.start_ids) > 1:
            raise Unsupported("starts a text with several tokens")
        texts, types = _token_table(vocabulary, tokenizer, vocab_size)
    except Unsupported as error:
        raise UserError(f"llama.cpp would tokenize text differently: this tokenizer {error}.") from error

    writer.add_tokenizer_model(vocabulary.algorithm)
    writer.add_token_list(texts)
    writer.add_token_types(types)
    if vocabulary.scores:
        writer.add_token_scores([vocabulary.scores.get(token, 0.0) for token in range(vocab_size)])
    for key, value in vocabulary.keys.items():
        getattr(writer, f"add_{key}")(value)
    writer.add_add_bos_token(bool(tokenizer.start_ids))
    writer.add_add_eos_token(False)
    starts = [token for token in (*tokenizer.start_ids, tokenizer.bos_id, *stops) if token is not None]
    if starts:
        writer.add_bos_token_id(starts[0])
    # A template may write eos_token, so the tokenizer's own comes first.
    stops = sorted(dict.fromkeys(stops), key=lambda token: token != tokenizer.eos_id)
    slots = (writer.add_eos_token_id, writer.add_eot_token_id, writer.add_eom_token_id)
    for add, token in zip(slots, stops, strict=False):
        add(token)
    if stops[3:]:
        warnings.warn(f"GGUF has room for three stop tokens, so it does not name the ids {stops[3:]}.", stacklevel=2)
    writer.add_chat_template(_chat_template(tokenizer))


def _vocabulary_of(tokenizer: Tokenizer) -> _Vocabulary:
    if isinstance(tokenizer, WorldTokenizer | ByteTokenizer | CharTokenizer):
        return _longest_match(tokenizer)
    if isinstance(tokenizer, SentencePieceTokenizer):
        return _sentencepiece(tokenizer)
    return _from_json(tokenizer)


def _token_table(vocabulary: _Vocabulary, tokenizer: Tokenizer, vocab_size: int) -> tuple[list[str], list[int]]:
    """Each id's text and type, with the special and added tokens, and with placeholders for unused ids."""
    tokens = {token: (f"<|unused {token}|>", _UNUSED) for token in range(vocab_size)} | vocabulary.tokens
    special = set(tokenizer.special_tokens)
    for name, token in tokenizer.named_ids.items():
        if vocabulary.algorithm == "rwkv" and "\\" in name:
            raise Unsupported(f"has the added token {name}, whose backslash llama.cpp would take for an escape")
        if tokens.get(token) != (name, _UNKNOWN):
            tokens[token] = name, _CONTROL if name in special else _USER_DEFINED
    texts = [tokens[token][0] for token in range(vocab_size)]
    if len(set(texts)) < vocab_size or any("\0" in text for text in texts):
        raise Unsupported("has two tokens of one text, or a token with a NUL character")
    return texts, [tokens[token][1] for token in range(vocab_size)]


def _chat_template(tokenizer: Tokenizer) -> Any:
    template = Chat(tokenizer).template
    if template == WorldTokenizer.chat_template:  # Programs without Jinja recognise the format by this name.
        return "{# rwkv-world #}" + template
    if tokenizer.tool_template:
        return [{"name": "default", "template": template}, {"name": "tool_use", "template": tokenizer.tool_template}]
    return template


def _longest_match(tokenizer: Tokenizer) -> _Vocabulary:
    """World's algorithm serves bytes and characters too, and unlike the others it needs no end token."""
    if isinstance(tokenizer, CharTokenizer):
        warnings.warn(
            "llama.cpp has no message for a character that this model's table lacks: it fails or hangs. "
            "Keep prompts within the table.",
            stacklevel=2,
        )
    escaped = {token: (repr(piece)[2:-1], _NORMAL) for token, piece in enumerate(tokenizer.pieces) if piece}
    return _Vocabulary("rwkv", escaped)


def _sentencepiece(tokenizer: SentencePieceTokenizer) -> _Vocabulary:
    proto = tokenizer.proto()
    spec = proto.trainer_spec
    normal = proto.normalizer_spec
    tokens = {token: (piece.piece, piece.type) for token, piece in enumerate(proto.pieces)}
    scores = {token: piece.score for token, piece in enumerate(proto.pieces)}
    keys = {"add_space_prefix": normal.add_dummy_prefix, "unk_token_id": spec.unk_id}
    if spec.treat_whitespace_as_suffix or spec.model_type not in (spec.UNIGRAM, spec.BPE):
        raise Unsupported("is neither a unigram nor a BPE SentencePiece model with leading spaces")
    if normal.add_dummy_prefix and tokenizer.chat.get("joined"):
        _warn_of_added_spaces()
    if spec.model_type == spec.UNIGRAM:
        if spec.byte_fallback:
            raise Unsupported("is a unigram model with byte_fallback, which llama.cpp has only for BPE")
        keys["remove_extra_whitespaces"] = normal.remove_extra_whitespaces
        if normal.precompiled_charsmap:
            keys["precompiled_charsmap"] = normal.precompiled_charsmap
        return _Vocabulary("t5", tokens, scores, keys)
    if normal.precompiled_charsmap or normal.remove_extra_whitespaces:
        raise Unsupported(f"normalizes text ({normal.name}, or extra whitespace), which llama.cpp's BPE does not")
    if not spec.byte_fallback:
        raise Unsupported("has no byte_fallback, without which llama.cpp fails on an unknown character")
    return _Vocabulary("llama", tokens, scores, keys)


def _from_json(tokenizer: Tokenizer) -> _Vocabulary:
    """The vocabulary of a tokenizer.json, which has to be a byte-level BPE or a converted SentencePiece BPE."""
    content = json.loads(tokenizer.to_huggingface()[0].to_str())
    model = content["model"]
    for token in content["added_tokens"]:
        for key in ("lstrip", "rstrip", "single_word"):
            if token[key]:
                raise Unsupported(f"has the token {token['content']} with {key}")
    normalizers = _flatten_steps(content["normalizer"], "normalizers")
    splitters = _flatten_steps(content["pre_tokenizer"], "pretokenizers")
    if model["type"] != "BPE":
        raise Unsupported(f"is a {model['type']} model, and only BPE is written from a tokenizer.json")
    for key in ("dropout", "continuing_subword_prefix", "end_of_word_suffix"):
        if model[key]:
            raise Unsupported(f"has {key}")
    if any(step["type"] == "ByteLevel" for step in splitters):
        return _byte_level(model, normalizers, splitters)
    return _converted_sentencepiece(model, normalizers + splitters)


def _byte_level(model: dict[str, Any], normalizers: list[Any], splitters: list[Any]) -> _Vocabulary:
    for step in normalizers:
        if step["type"] != "NFC":
            raise Unsupported(f"has the normalizer {step['type']}")
        warnings.warn(
            "This tokenizer composes a letter and a separate accent into one character (NFC), and llama.cpp does not. "
            "Ordinary text is composed already.",
            stacklevel=2,
        )
    splits = []
    for step in splitters:
        match step:
            case {"type": "ByteLevel", "add_prefix_space": False}:
                if step["use_regex"]:
                    splits.append("gpt-2")
            case {"type": "Digits", "individual_digits": True}:
                splits.append("digits")
            case {"type": "Split", "pattern": {"Regex": pattern}, "behavior": "Isolated", "invert": False}:
                splits.append(pattern)
            case _:
                raise Unsupported(f"has a pre-tokenizer that llama.cpp lacks: {json.dumps(step)}")
    pre = _PRE_TOKENIZERS.get((tuple(splits), model["ignore_merges"]))
    if not model["merges"]:  # Then every byte is a token, however the text is split.
        pre = "gpt-2"
    if pre is None:
        raise Unsupported(f"splits text in a way that llama.cpp has no name for: {splits or 'not at all'}")
    if pre == "tekken":
        warnings.warn(
            "llama.cpp splits this tokenizer's words by the case of ASCII letters only, so a word that mixes cases "
            "in other letters may get other tokens.",
            stacklevel=2,
        )
    merges = [" ".join(pair) for pair in model["merges"]] or ["<none> <none>"]  # It insists on a list.
    tokens = {token: (text, _NORMAL) for text, token in model["vocab"].items()}
    return _Vocabulary("gpt2", tokens, keys={"tokenizer_pre": pre, "token_merges": merges})


def _converted_sentencepiece(model: dict[str, Any], steps: list[Any]) -> _Vocabulary:
    """A tokenizer.json such as Llama 2's or Mistral's, whose merges are in the order of SentencePiece's scores."""
    ids = model["vocab"]
    prefixed = marks_spaces = False
    for step in steps:
        match step:
            case {"type": "Prepend", "prepend": "\u2581"}:
                prefixed = True
            case {"type": "Replace", "pattern": {"String": " "}, "content": "\u2581"}:
                marks_spaces = True
            case {"type": "Metaspace", "replacement": "\u2581", "split": False}:
                marks_spaces = True
                prefixed = step["prepend_scheme"] != "never"
                if prefixed:
                    _warn_of_added_spaces()
            case _:
                raise Unsupported(f"has a step that llama.cpp lacks: {json.dumps(step)[:200]}")
    if not (marks_spaces and model["byte_fallback"] and ids.keys() >= set(_BYTE_TOKENS)) or model["ignore_merges"]:
        raise Unsupported("is a BPE that is neither byte-level nor SentencePiece's with byte_fallback")

    # llama.cpp joins any two neighbours that spell a token, the best token first.
    merges = {tuple(pair) for pair in model["merges"]}
    scores: dict[int, float] = {}
    for rank, pair in enumerate(model["merges"]):
        scores.setdefault(ids["".join(pair)], -float(rank))
    merged = [text for text, token in ids.items() if token in scores]
    for text in merged:
        for cut in range(1, len(text)):
            left, right = text[:cut], text[cut:]
            if left in ids and right in ids and (left, right) not in merges:
                raise Unsupported(f"never merges {left!r} with {right!r}, as llama.cpp would")
    types = dict.fromkeys(_BYTE_TOKENS, _BYTE) | {model["unk_token"]: _UNKNOWN}
    tokens = {token: (text, types.get(text, _NORMAL)) for text, token in ids.items()}
    return _Vocabulary("llama", tokens, scores, {"add_space_prefix": prefixed})


def _warn_of_added_spaces() -> None:
    warnings.warn(
        "llama.cpp puts a space before text that follows a special token, and before a text that starts with a space. "
        "This tokenizer does not, so its chats get slightly other tokens there.",
        stacklevel=2,
    )


def _flatten_steps(step: dict[str, Any] | None, key: str) -> list[dict[str, Any]]:
    """A normalizer or pre-tokenizer of a tokenizer.json as a list of steps. A `Sequence` holds its own under `key`."""
    if step is None:
        return []
    if step["type"] != "Sequence":
        return [step]
    steps = []
    for part in step[key]:
        steps += _flatten_steps(part, key)
    return steps

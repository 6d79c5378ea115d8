"""A tokenizer in GGUF's terms. llama.cpp runs tokenizers of its own, so ours must be one of those, or is refused."""

import json
import warnings
from dataclasses import dataclass, field
from typing import Any

from ..data.examples.chat import Chat
from ..data.tokenizers import Tokenizer
from ..data.tokenizers.extended import ExtendedTokenizer
from ..data.tokenizers.sentencepiece import SentencePieceTokenizer
from ..data.tokenizers.simple import ByteTokenizer, CharTokenizer
from ..data.tokenizers.world import WorldTokenizer
from ..errors import UserError
from ..models.conversion import Inexpressible

# The kinds of token, numbered alike in GGUF and in SentencePiece.
_NORMAL, _UNKNOWN, _CONTROL, _USER_DEFINED, _UNUSED, _BYTE = range(1, 7)
_BYTES = [f"<0x{value:02X}>" for value in range(256)]

_REST = r"| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
_WORDS = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}"
_LEAD, _UPPER, _LOWER = r"[^\r\n\p{L}\p{N}]?", r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_CASED = rf"{_LEAD}{_UPPER}*{_LOWER}+|{_LEAD}{_UPPER}+{_LOWER}*|\p{{N}}" + _REST.replace(r"+[\r\n]*", r"+[\r\n/]*")
# llama.cpp's name for a byte-level BPE, by how it splits text and by whether a word that is a token skips merging.
_SPLITS = {
    (("gpt-2",), False): "gpt-2",
    (("digits", "gpt-2"), False): "smollm",
    ((_WORDS + _REST,), False): "qwen2",
    ((_WORDS + "{1,3}" + _REST,), True): "llama-bpe",
    ((_WORDS + "{1,3}" + _REST,), False): "dbrx",
    ((_CASED,), True): "tekken",
}


@dataclass
class _Vocabulary:
    model: str  # llama.cpp's name for the algorithm.
    tokens: dict[int, tuple[str, int]]  # Each id's text and kind.
    scores: dict[int, float] = field(default_factory=dict)
    keys: dict[str, Any] = field(default_factory=dict)  # By the end of the writer's method.


def add_tokenizer(writer: Any, tokenizer: Tokenizer, size: int, stops: list[int]) -> None:
    """Give a `gguf.GGUFWriter` the vocabulary, padded to `size` ids, the chat template and the tokens that stop."""
    base = tokenizer.base if isinstance(tokenizer, ExtendedTokenizer) else tokenizer
    stops = [token for token in stops if 0 <= token < size]
    try:
        if isinstance(base, WorldTokenizer | ByteTokenizer | CharTokenizer):
            vocabulary = _longest_match(base)
            stops += base.encode("\n\n") if isinstance(base, WorldTokenizer) else []  # It ends a turn.
        else:
            vocabulary = _sentencepiece(base) if isinstance(base, SentencePieceTokenizer) else _from_json(base)
            if not stops:
                raise Inexpressible("has no end token, so llama.cpp would take an ordinary token for one")
        if len(tokenizer.start_ids) > 1:
            raise Inexpressible("starts a text with several tokens")
        special = set(tokenizer.special_tokens)
        for name, token in tokenizer.named_ids.items():
            if vocabulary.model == "rwkv" and "\\" in name:
                raise Inexpressible(f"has the added token {name}, whose backslash llama.cpp would take for an escape")
            if vocabulary.tokens.get(token) != (name, _UNKNOWN):
                vocabulary.tokens[token] = name, _CONTROL if name in special else _USER_DEFINED
        texts, kinds = zip(*(vocabulary.tokens.get(i, (f"<|unused {i}|>", _UNUSED)) for i in range(size)), strict=True)
        if len(set(texts)) < size or any("\0" in text for text in texts):
            raise Inexpressible("has two tokens of one text, or a token with a NUL character")
    except Inexpressible as error:
        raise UserError(f"llama.cpp would tokenize text differently: this tokenizer {error}.") from error

    writer.add_tokenizer_model(vocabulary.model)
    writer.add_token_list(list(texts))
    writer.add_token_types(list(kinds))
    if vocabulary.scores:
        writer.add_token_scores([vocabulary.scores.get(token, 0.0) for token in range(size)])
    for key, value in vocabulary.keys.items():
        getattr(writer, f"add_{key}")(value)
    writer.add_add_bos_token(bool(tokenizer.start_ids))
    writer.add_add_eos_token(False)
    starts = [token for token in (*tokenizer.start_ids, tokenizer.bos_id, *stops) if token is not None]
    if starts:
        writer.add_bos_token_id(starts[0])
    # A template may write eos_token, so the tokenizer's own keeps that place.
    stops = sorted(dict.fromkeys(stops), key=lambda token: token != tokenizer.eos_id)
    for add, token in zip((writer.add_eos_token_id, writer.add_eot_token_id, writer.add_eom_token_id), stops):  # noqa: B905
        add(token)
    if stops[3:]:
        warnings.warn(f"GGUF has room for three stop tokens, so it does not name the ids {stops[3:]}.", stacklevel=2)
    writer.add_chat_template(_template(tokenizer))


def _template(tokenizer: Tokenizer) -> Any:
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
    spec, normal = proto.trainer_spec, proto.normalizer_spec
    tokens = {token: (piece.piece, piece.type) for token, piece in enumerate(proto.pieces)}
    scores = {token: piece.score for token, piece in enumerate(proto.pieces)}
    keys = {"add_space_prefix": normal.add_dummy_prefix, "unk_token_id": spec.unk_id}
    if spec.treat_whitespace_as_suffix or spec.model_type not in (spec.UNIGRAM, spec.BPE):
        raise Inexpressible("is neither a unigram nor a BPE SentencePiece model with leading spaces")
    if normal.add_dummy_prefix and tokenizer.chat.get("joined"):
        _note_space_after_tokens()
    if spec.model_type == spec.UNIGRAM:
        if spec.byte_fallback:
            raise Inexpressible("is a unigram model with byte_fallback, which llama.cpp has only for BPE")
        keys["remove_extra_whitespaces"] = normal.remove_extra_whitespaces
        keys |= {"precompiled_charsmap": normal.precompiled_charsmap} if normal.precompiled_charsmap else {}
        return _Vocabulary("t5", tokens, scores, keys)
    if normal.precompiled_charsmap or normal.remove_extra_whitespaces:
        raise Inexpressible(f"normalizes text ({normal.name}, or extra whitespace), which llama.cpp's BPE does not")
    if not spec.byte_fallback:
        raise Inexpressible("has no byte_fallback, without which llama.cpp fails on an unknown character")
    return _Vocabulary("llama", tokens, scores, keys)


def _from_json(tokenizer: Tokenizer) -> _Vocabulary:
    content = json.loads(tokenizer.converted()[0].to_str())
    model = content["model"]
    for token in content["added_tokens"]:
        for key in ("lstrip", "rstrip", "single_word"):
            if token[key]:
                raise Inexpressible(f"has the token {token['content']} with {key}")
    normalizers, splitters = (
        _steps(content["normalizer"], "normalizers"),
        _steps(content["pre_tokenizer"], "pretokenizers"),
    )
    if model["type"] != "BPE":
        raise Inexpressible(f"is a {model['type']} model, and only BPE is written from a tokenizer.json")
    for key in ("dropout", "continuing_subword_prefix", "end_of_word_suffix"):
        if model[key]:
            raise Inexpressible(f"has {key}")
    if any(step["type"] == "ByteLevel" for step in splitters):
        return _byte_level(model, normalizers, splitters)
    return _converted_sentencepiece(model, normalizers + splitters)


def _byte_level(model: dict[str, Any], normalizers: list[Any], splitters: list[Any]) -> _Vocabulary:
    for step in normalizers:
        if step["type"] != "NFC":
            raise Inexpressible(f"has the normalizer {step['type']}")
        warnings.warn(
            "This tokenizer composes a letter and a separate accent into one character (NFC), and llama.cpp does not. "
            "Ordinary text is composed already.",
            stacklevel=2,
        )
    splits = []
    for step in splitters:
        match step:
            case {"type": "ByteLevel", "add_prefix_space": False}:
                splits += ["gpt-2"] if step["use_regex"] else []
            case {"type": "Digits", "individual_digits": True}:
                splits.append("digits")
            case {"type": "Split", "pattern": {"Regex": pattern}, "behavior": "Isolated", "invert": False}:
                splits.append(pattern)
            case _:
                raise Inexpressible(f"has a pre-tokenizer that llama.cpp lacks: {json.dumps(step)}")
    pre = _SPLITS.get((tuple(splits), model["ignore_merges"])) if model["merges"] else "gpt-2"
    if pre is None:
        raise Inexpressible(f"splits text in a way that llama.cpp has no name for: {splits or 'not at all'}")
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
    ids, prefixed, marks_spaces = model["vocab"], False, False
    for step in steps:
        match step:
            case {"type": "Prepend", "prepend": "\u2581"}:
                prefixed = True
            case {"type": "Replace", "pattern": {"String": " "}, "content": "\u2581"}:
                marks_spaces = True
            case {"type": "Metaspace", "replacement": "\u2581", "split": False}:
                marks_spaces, prefixed = True, step["prepend_scheme"] != "never"
                if prefixed:
                    _note_space_after_tokens()
            case _:
                raise Inexpressible(f"has a step that llama.cpp lacks: {json.dumps(step)[:200]}")
    if not (marks_spaces and model["byte_fallback"] and ids.keys() >= set(_BYTES)) or model["ignore_merges"]:
        raise Inexpressible("is a BPE that is neither byte-level nor SentencePiece's with byte_fallback")

    # llama.cpp joins any two neighbours that spell a token, the best token first.
    merges = {tuple(pair) for pair in model["merges"]}
    scores = {ids["".join(pair)]: -float(rank) for rank, pair in reversed(list(enumerate(model["merges"])))}
    for text in (text for text, token in ids.items() if token in scores):
        for pair in ((text[:cut], text[cut:]) for cut in range(1, len(text))):
            if pair[0] in ids and pair[1] in ids and pair not in merges:
                raise Inexpressible(f"never merges {pair[0]!r} with {pair[1]!r}, as llama.cpp would")
    kinds = dict.fromkeys(_BYTES, _BYTE) | {model["unk_token"]: _UNKNOWN}
    tokens = {token: (text, kinds.get(text, _NORMAL)) for text, token in ids.items()}
    return _Vocabulary("llama", tokens, scores, {"add_space_prefix": prefixed})


def _note_space_after_tokens() -> None:
    warnings.warn(
        "llama.cpp puts a space before text that follows a special token, and before a text that starts with a space. "
        "This tokenizer does not, so its chats get slightly other tokens there.",
        stacklevel=2,
    )


def _steps(step: dict[str, Any] | None, key: str) -> list[dict[str, Any]]:
    if step is None:
        return []
    return [inner for part in step[key] for inner in _steps(part, key)] if step["type"] == "Sequence" else [step]

"""Open a tokenizer: by name, from its files, or from the record in a checkpoint.

Which tokenizer a command uses is decided in `choice.py`.
"""

import base64
import json
import re
from pathlib import Path
from typing import Any

from ...errors import UserError
from ..files.remote import NotOnHub, download_from_hub
from ..files.source import decode_text
from ..files.token_files import read_meta
from .builtin import ByteTokenizer, CharTokenizer, WorldTokenizer
from .huggingface import END_OF_TEXT, HuggingFaceTokenizer
from .sentencepiece import SentencePieceTokenizer
from .tokenizer import Tokenizer, named_template

__all__ = ["Tokenizer", "from_record", "identity_of", "open_tokenizer", "read_json"]

_MAIN_FILES = ("tokenizer.json", "tokenizer.model", "spiece.model", "meta.pkl", "vocab.json")  # By preference.
_CONFIG_FILES = ("special_tokens_map.json", "tokenizer_config.json")
_TOOL_TEMPLATE = "additional_chat_templates/tool_use.jinja"
_HUB_FILES = (*_MAIN_FILES, *_CONFIG_FILES, "chat_template.jinja", _TOOL_TEMPLATE, "merges.txt")
_CHOICES = "A tokenizer is char, byte, world, bpe:SIZE, a hub name, or the path of a tokenizer's file or folder."


def from_record(record: dict[str, Any]) -> Tokenizer:
    """The inverse of `Tokenizer.record`."""
    tokenizer: Tokenizer
    match record:
        case {"kind": "extended", "base": dict(base), "tokens": list(tokens)}:
            tokenizer = from_record(base).with_tokens(tokens)
        case {"kind": "char", "chars": str(chars)} if chars:
            tokenizer = CharTokenizer(chars)
        case {"kind": "byte"}:
            tokenizer = ByteTokenizer()
        case {"kind": "world"}:
            tokenizer = WorldTokenizer()
        case {"kind": "huggingface", "json": str(text)}:
            tokenizer = HuggingFaceTokenizer(text, record.get("config") or {})
        case {"kind": "sentencepiece", "model": str(model)}:
            tokenizer = SentencePieceTokenizer(base64.b64decode(model))
        case _:
            raise UserError(f"The stored tokenizer is damaged, or needs a newer lm-modules: {str(record)[:60]}")
    return tokenizer.with_chat(**record.get("chat", {}))


def identity_of(record: dict[str, Any] | None) -> dict[str, Any] | None:
    """`Tokenizer.identity`, from a record and without building the tokenizer."""
    return record and {key: value for key, value in record.items() if key != "chat"}


def open_tokenizer(spec: str) -> Tokenizer:
    """Open `byte`, `world`, a hub name, or the path of a tokenizer's file or folder."""
    if spec.lower() in ("byte", "world"):
        return from_record({"kind": spec.lower()})
    if spec.lower().startswith("bpe:"):
        raise UserError(f"{spec} is trained on a corpus, by `fit`. To reuse one, give the run's weights or an export.")
    if spec.lower() == "char":
        raise UserError("A character table is made from a corpus. To reuse one, give its vocab.json or meta.pkl.")
    path = Path(spec).expanduser()
    if not path.exists():
        path = _download(spec)
    if path.is_dir():
        files = [path / name for name in _MAIN_FILES if (path / name).is_file()]
        if not files:
            raise UserError(f"{spec} holds none of {', '.join(_MAIN_FILES)}.")
        path = files[0]
    try:
        return _with_tool_template(_from_file(path), path.parent)
    except OSError as error:
        raise UserError(f"Cannot read {error.filename}: {error.strerror}.") from None


def read_json(path: Path) -> dict[str, Any]:
    """The content of a file that holds one JSON object."""
    try:
        value = json.loads(decode_text(path.read_bytes(), str(path)))
    except (json.JSONDecodeError, RecursionError) as error:
        raise UserError(f"{path} is broken JSON: {error}.") from None
    if not isinstance(value, dict):
        raise UserError(f"{path} must hold a JSON object.")
    return value


def _from_file(path: Path) -> Tokenizer:
    """Recognise a tokenizer's file by its content."""
    content = path.read_bytes()
    if content.startswith(b"\x80") or path.suffix.lower() == ".pkl":  # nanoGPT's meta.pkl.
        table = CharTokenizer.from_table(read_meta(path).get("itos"))
    else:
        head = content[:256].decode(json.detect_encoding(content[:256]), "ignore")
        is_json = re.match(r'\ufeff?\s*\{\s*"', head)
        if not is_json:
            return SentencePieceTokenizer(content, str(path)).with_config(_read_config(path.parent))
        values = read_json(path)
        if isinstance(values.get("model"), dict):
            return HuggingFaceTokenizer(decode_text(content, str(path)), _read_config(path.parent), str(path))
        if "format_version" in values and isinstance(values.get("tokenizer"), dict):  # Beside our weights or binidx.
            return from_record(values["tokenizer"])
        table = CharTokenizer.from_table(values)
        if table is None and path.with_name("merges.txt").is_file():
            return _from_merges(path)
    if table is None:
        raise UserError(f"{path} is not a tokenizer: it does not map each id from 0 on to one character.")
    return table


def _from_merges(vocabulary: Path) -> Tokenizer:
    """GPT-2's older pair of files: `vocab.json` and `merges.txt`."""
    from tokenizers import ByteLevelBPETokenizer

    try:
        backend = ByteLevelBPETokenizer(str(vocabulary), str(vocabulary.with_name("merges.txt")))
    except Exception as error:  # The library raises nothing narrower.
        raise UserError(f"{vocabulary} and its merges.txt are not a byte-level BPE: {error}.") from None
    special = [token for token in (END_OF_TEXT, "<s>", "</s>") if backend.token_to_id(token) is not None]
    backend.add_special_tokens(special)
    return HuggingFaceTokenizer(backend.to_str(), _read_config(vocabulary.parent))


def _read_config(folder: Path) -> dict[str, Any]:
    """The special tokens and the chat template that transformers saves beside a tokenizer."""
    config: dict[str, Any] = {}
    for name in _CONFIG_FILES:
        if (folder / name).is_file():
            config |= read_json(folder / name)
    template = folder / "chat_template.jinja"
    if template.is_file():
        config["chat_template"] = decode_text(template.read_bytes(), str(template))
    return config


def _with_tool_template(tokenizer: Tokenizer, folder: Path) -> Tokenizer:
    """transformers saves the template for chats with tools in a file of its own, or among those of the config."""
    file = folder / _TOOL_TEMPLATE
    if file.is_file():
        return tokenizer.with_chat(tool_template=decode_text(file.read_bytes(), str(file)))
    if isinstance(tokenizer, SentencePieceTokenizer):
        return tokenizer.with_chat(tool_template=named_template(_read_config(folder), "tool_use"))
    return tokenizer


def _download(name: str) -> Path:
    """The local folder with the tokenizer files of a model on the hub."""
    if not re.fullmatch(r"\w[\w.-]*(/[\w.-]+)?", name) or name.lower().endswith((".json", ".model", ".pkl", ".txt")):
        raise UserError(f"There is no file {name}. {_CHOICES}")
    try:
        return download_from_hub(name, None, lambda files: [file for file in files if file in _HUB_FILES])
    except NotOnHub as error:
        raise UserError(f"The tokenizer {name} is no local file, and the hub {error}. {_CHOICES}") from None

"""The tokenizers that need no file (characters, bytes and RWKV World), and the chat templates that are built in."""

import ast
import re
from functools import cache, cached_property
from itertools import groupby
from pathlib import Path
from typing import Any

import numpy as np

from ...errors import UserError
from .tokenizer import Tokenizer, byte_alphabet

# The templates are Jinja, so that an export can carry them.
# Reasoning and calls are tagged as Hermes and Qwen tag them.
_ANSWER = (
    "{% if m.reasoning_content %}<think>{{ m.reasoning_content }}</think>{{ '\\n' }}{% endif %}{{ m.content or '' }}"
    "{% for call in m.tool_calls or [] %}{{ '\\n' if m.content or not loop.first else '' }}<tool_call>\n"
    "{{ {'name': call.function.name, 'arguments': call.function.arguments} | tojson }}\n</tool_call>{% endfor %}"
)
_TOOLS = "{% if tools %}System: Tools: {{ tools | tojson }}{{ '\\n\\n' }}{% endif %}"

# For a tokenizer without a template. An answer ends with EOS, or else like any other turn.
PLAIN_CHAT = (
    _TOOLS + "{% for m in messages %}{{ m.role | capitalize }}: "
    "{% if m.role == 'assistant' %}" + _ANSWER + "{{ eos_token or '\\n\\n' }}"
    "{% else %}{{ m.content }}{{ '\\n\\n' }}{% endif %}"
    "{% endfor %}{% if add_generation_prompt %}Assistant:{% endif %}"
)

# RWKV's. A blank line joins the turns, so only an answer may hold one. A tool speaks as the user, where a reply stops.
RWKV_CHAT = (
    _TOOLS + "{% for m in messages %}{{ '' if loop.first else '\\n\\n' }}"
    "{% if m.role == 'assistant' %}Assistant: " + _ANSWER + "{% else %}"
    "{{ 'System' if m.role in ('system', 'developer') else 'User' }}: "
    "{{ '<tool_response>\\n' if m.role == 'tool' else '' }}"
    "{% for line in m.content.strip().replace('\\r\\n', '\\n').split('\\n') if line.strip() %}"
    "{{ '' if loop.first else '\\n' }}{{ line }}{% endfor %}"
    "{{ '\\n</tool_response>' if m.role == 'tool' else '' }}"
    "{% endif %}{% endfor %}{% if add_generation_prompt %}{{ '\\n\\n' if messages else '' }}Assistant:{% endif %}"
)

_WORLD_EOS = "<|rwkv_tokenizer_end_of_text|>"
_WORLD_VOCABULARY = "rwkv_vocab_v20230424.txt"


class UnknownCharacter(UserError):
    """A text has a character that the model's character table lacks."""

    def __init__(self, character: str, where: str = "The text") -> None:
        super().__init__(
            f"{where} has the character {character!r} (U+{ord(character):04X}), which the model's character table "
            "lacks. Remove it, or train a new model with data.tokenizer byte, which reads any text."
        )
        self.character = character


class CharTokenizer(Tokenizer):
    """A character's id is its index in `chars`."""

    name = "characters"
    context_free = True

    def __init__(self, chars: str) -> None:
        self.chars, self.vocab_size = chars, len(chars)
        codes = code_points(chars)
        # The id of each code point, or -1. Higher code points are clipped to the last entry.
        self._ids = np.full(int(codes.max()) + 2, -1, np.int32)
        self._ids[codes] = np.arange(len(chars))

    @classmethod
    def from_table(cls, table: Any) -> "CharTokenizer | None":
        """From RWKV-LM's `vocab.json` or nanoGPT's `itos`. None unless ids 0, 1, ... map to distinct characters."""
        if isinstance(table, list):
            table = dict(enumerate(table))
        if not isinstance(table, dict) or not table:
            return None
        chars = [table.get(index, table.get(str(index))) for index in range(len(table))]
        if all(isinstance(char, str) and len(char) == 1 for char in chars) and len(set(chars)) == len(chars):
            return cls("".join(map(str, chars)))
        return None

    @cached_property
    def pieces(self) -> list[bytes]:
        return [char.encode() for char in self.chars]

    def encode(self, text: str) -> list[int]:
        return self.encode_batch([text])[0].tolist()

    def encode_batch(self, texts: list[str]) -> list[np.ndarray]:
        joined = "".join(texts)
        ids = self._ids.take(code_points(joined), mode="clip")
        if ids.size and ids.min() < 0:
            raise UnknownCharacter(joined[ids.argmin()])
        return np.split(ids, np.cumsum([len(text) for text in texts[:-1]], dtype=np.int64))

    def identity(self) -> dict[str, Any]:
        return {"kind": "char", "chars": self.chars}

    def to_huggingface(self) -> tuple[Any, dict[str, Any]]:
        import tokenizers

        backend = tokenizers.Tokenizer(tokenizers.models.BPE({char: i for i, char in enumerate(self.chars)}, []))
        backend.decoder = tokenizers.decoders.Fuse()
        return backend, {}


def code_points(text: str) -> np.ndarray:
    if text.isascii():
        return np.frombuffer(text.encode(), np.uint8)
    return np.frombuffer(text.encode("utf-32le", "surrogatepass"), "<u4")


class ByteTokenizer(Tokenizer):
    """A byte's id is its value."""

    name = "bytes"
    vocab_size = 256
    context_free = True

    @cached_property
    def pieces(self) -> list[bytes]:
        return [bytes([value]) for value in range(256)]

    @cached_property
    def text_sizes(self) -> np.ndarray:
        return np.ones((2, 256), np.int64)  # Results on enwik8 count each byte as a character.

    def encode(self, text: str) -> list[int]:
        return list(text.encode("utf-8", "surrogateescape"))

    def encode_batch(self, texts: list[str]) -> list[np.ndarray]:
        return [np.frombuffer(text.encode(), np.uint8) for text in texts]

    def identity(self) -> dict[str, Any]:
        return {"kind": "byte"}

    def to_huggingface(self) -> tuple[Any, dict[str, Any]]:
        import tokenizers

        backend = tokenizers.Tokenizer(tokenizers.models.BPE({char: i for i, char in enumerate(byte_alphabet())}, []))
        backend.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
        backend.decoder = tokenizers.decoders.ByteLevel()
        return backend, {}


class WorldTokenizer(Tokenizer):
    """RWKV's World tokenizer: the longest match among 65,529 byte strings, with id 0 as EOS."""

    name = "World tokens"
    vocab_size = 65530
    eos_id = 0
    pad_to = 64
    chat_template = RWKV_CHAT

    @cached_property
    def pieces(self) -> list[bytes]:
        return _world_pieces()

    @cached_property
    def named_ids(self) -> dict[str, int]:
        return {_WORLD_EOS: 0}

    def encode(self, text: str) -> list[int]:
        return _world_backend().encode(text)

    def encode_batch(self, texts: list[str]) -> list[list[int]]:
        return _world_backend().encode_batch(texts)

    def identity(self) -> dict[str, Any]:
        return {"kind": "world"}

    def to_huggingface(self) -> tuple[Any, dict[str, Any]]:
        """No model of `tokenizers` takes the longest match. So a regular expression splits, and a table gives ids."""
        import tokenizers
        from tokenizers import pre_tokenizers

        alphabet = byte_alphabet()
        words = ["".join(alphabet[value] for value in piece) for piece in self.pieces[1:]]
        ids = {word: index for index, word in enumerate([_WORLD_EOS, *words])}
        backend = tokenizers.Tokenizer(tokenizers.models.WordLevel(ids, unk_token=_WORLD_EOS))
        to_alphabet = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
        split = pre_tokenizers.Split(tokenizers.Regex(_trie_pattern(sorted(words))), "isolated")
        backend.pre_tokenizer = pre_tokenizers.Sequence([to_alphabet, split])
        backend.decoder = tokenizers.decoders.ByteLevel()
        backend.add_special_tokens([_WORLD_EOS])
        return backend, {"eos_token": _WORLD_EOS, "chat_template": RWKV_CHAT}


@cache
def _world_backend() -> Any:
    """One for the process, since its trie takes 300 MB and half a second to build."""
    return _import_world().RWKVTokenizer()


@cache
def _world_pieces() -> list[bytes]:
    """Read from the vocabulary file, since the library's `decode` panics on a part of a character."""
    text = Path(_import_world().__file__).with_name(_WORLD_VOCABULARY).read_text("utf-8")
    pieces = [b""]
    for line in text.rstrip("\n").split("\n"):
        literal = line[line.index(" ") + 1 : line.rindex(" ")]  # A line is an id, a Python literal and a length.
        if literal.startswith("b"):
            pieces.append(ast.literal_eval(literal))
        elif "\\" in literal:
            pieces.append(ast.literal_eval(literal).encode())
        else:
            pieces.append(literal[1:-1].encode())  # Much faster, and most lines are like this.
    return pieces


def _import_world() -> Any:
    try:
        import pyrwkv_tokenizer
    except ImportError:
        raise UserError(
            "The World tokenizer needs `pip install pyrwkv-tokenizer`, which has wheels up to Python 3.13."
        ) from None
    return pyrwkv_tokenizer


def _trie_pattern(words: list[str]) -> str:
    """A regular expression, shaped as a trie, for the longest of the sorted `words`."""
    branches = []
    for first, group in groupby(filter(None, words), lambda word: word[0]):
        branches.append(re.escape(first) + _trie_pattern([word[1:] for word in group]))
    ends_here = words[0] == ""  # The longer words are then optional.
    if len(branches) > 1 or (branches and ends_here):
        return f"(?:{'|'.join(branches)})" + "?" * ends_here
    return "".join(branches)

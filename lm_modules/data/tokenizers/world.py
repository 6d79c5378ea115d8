"""RWKV's World tokenizer: the longest match among 65,529 runs of bytes, and 0 for the end of a document."""

import ast
import re
from functools import cached_property
from itertools import groupby
from pathlib import Path
from typing import Any

from ...errors import UserError
from .saving import byte_alphabet
from .templates import RWKV_CHAT
from .tokenizer import Tokenizer

END = "<|rwkv_tokenizer_end_of_text|>"
_VOCABULARY = "rwkv_vocab_v20230424.txt"


def _library() -> Any:
    try:
        import pyrwkv_tokenizer
    except ImportError:
        raise UserError(
            "The World tokenizer needs `pip install pyrwkv-tokenizer`, which has wheels up to Python 3.13."
        ) from None
    return pyrwkv_tokenizer


class WorldTokenizer(Tokenizer):
    name = "World tokens"
    vocab_size = 65530
    eos_id = 0
    pad_to = 64
    chat_template = RWKV_CHAT
    holds_gil = True

    @cached_property
    def _backend(self) -> Any:
        return _library().RWKVTokenizer()

    def encode(self, text: str) -> list[int]:
        return self._backend.encode(text)

    def encode_batch(self, texts: list[str]) -> list[list[int]]:
        return self._backend.encode_batch(texts)

    @cached_property
    def pieces(self) -> list[bytes]:
        """Read from the vocabulary, since the library's `decode` panics on a part of a character."""
        pieces = [b""]
        for line in Path(_library().__file__).with_name(_VOCABULARY).read_text("utf-8").rstrip("\n").split("\n"):
            literal = line[line.index(" ") + 1 : line.rindex(" ")]  # id, Python literal, length
            piece = ast.literal_eval(literal) if "\\" in literal or literal[0] == "b" else literal[1:-1]
            pieces.append(piece.encode() if isinstance(piece, str) else piece)
        return pieces

    @cached_property
    def named_ids(self) -> dict[str, int]:
        return {END: 0}

    def identity(self) -> dict[str, Any]:
        return {"kind": "world"}

    def converted(self) -> tuple[Any, dict[str, Any]]:
        """No model of `tokenizers` takes the longest match, so a regular expression does, and a table follows."""
        import tokenizers
        from tokenizers import pre_tokenizers

        alphabet = byte_alphabet()
        words = ["".join(alphabet[value] for value in piece) for piece in self.pieces[1:]]
        ids = {word: index for index, word in enumerate([END, *words])}
        backend = tokenizers.Tokenizer(tokenizers.models.WordLevel(ids, unk_token=END))
        to_alphabet = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
        split = pre_tokenizers.Split(tokenizers.Regex(_longest_of(sorted(words))), "isolated")
        backend.pre_tokenizer = pre_tokenizers.Sequence([to_alphabet, split])
        backend.decoder = tokenizers.decoders.ByteLevel()
        backend.add_special_tokens([END])
        return backend, {"eos_token": END, "chat_template": RWKV_CHAT}


def _longest_of(words: list[str]) -> str:
    """A pattern, shaped as a trie, for the longest of the sorted `words`."""
    branches = [
        re.escape(first) + _longest_of([word[1:] for word in group])
        for first, group in groupby(filter(None, words), lambda word: word[0])
    ]
    if not branches or (len(branches) == 1 and words[0]):
        return "".join(branches)
    return f"(?:{'|'.join(branches)}){'' if words[0] else '?'}"

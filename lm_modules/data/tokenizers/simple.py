"""Characters and bytes."""

from functools import cached_property
from typing import Any

import numpy as np

from ...errors import UserError
from .saving import byte_alphabet
from .tokenizer import Tokenizer


class UnknownCharacter(UserError):
    """A character that the table lacks."""

    def __init__(self, character: str, where: str = "The text") -> None:
        super().__init__(
            f"{where} has the character {character!r} (U+{ord(character):04X}), which the model's character table "
            "lacks. Remove it, or train a new model with data.tokenizer byte, which reads any text."
        )
        self.character = character


def code_points(text: str) -> np.ndarray:
    if text.isascii():
        return np.frombuffer(text.encode(), np.uint8)
    return np.frombuffer(text.encode("utf-32le", "surrogatepass"), "<u4")


class CharTokenizer(Tokenizer):
    """A character's id is its index in `chars`."""

    name = "characters"
    context_free = True

    def __init__(self, chars: str) -> None:
        self.chars, self.vocab_size = chars, len(chars)
        codes = code_points(chars)
        self._ids = np.full(int(codes.max()) + 2, -1, np.int32)  # Higher code points are clipped to the last entry.
        self._ids[codes] = np.arange(len(chars))

    def encode(self, text: str) -> list[int]:
        return self.encode_batch([text])[0].tolist()

    def encode_batch(self, texts: list[str]) -> list[np.ndarray]:
        text = "".join(texts)
        ids = self._ids.take(code_points(text), mode="clip")
        if ids.size and ids.min() < 0:
            raise UnknownCharacter(text[ids.argmin()])
        return np.split(ids, np.cumsum([len(text) for text in texts[:-1]], dtype=np.int64))

    @cached_property
    def pieces(self) -> list[bytes]:
        return [char.encode() for char in self.chars]

    def identity(self) -> dict[str, Any]:
        return {"kind": "char", "chars": self.chars}

    def converted(self) -> tuple[Any, dict[str, Any]]:
        import tokenizers

        backend = tokenizers.Tokenizer(tokenizers.models.BPE({char: i for i, char in enumerate(self.chars)}, []))
        backend.decoder = tokenizers.decoders.Fuse()
        return backend, {}


class ByteTokenizer(Tokenizer):
    """A byte's id is its value."""

    name = "bytes"
    vocab_size = 256
    context_free = True

    def encode(self, text: str) -> list[int]:
        return list(text.encode("utf-8", "surrogateescape"))

    def encode_batch(self, texts: list[str]) -> list[np.ndarray]:
        return [np.frombuffer(text.encode(), np.uint8) for text in texts]

    @cached_property
    def pieces(self) -> list[bytes]:
        return [bytes([value]) for value in range(256)]

    @cached_property
    def sizes(self) -> np.ndarray:
        return np.ones((2, 256), np.int64)  # Results on enwik8 count each byte as a character.

    def identity(self) -> dict[str, Any]:
        return {"kind": "byte"}

    def converted(self) -> tuple[Any, dict[str, Any]]:
        import tokenizers

        backend = tokenizers.Tokenizer(tokenizers.models.BPE({char: i for i, char in enumerate(byte_alphabet())}, []))
        backend.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
        backend.decoder = tokenizers.decoders.ByteLevel()
        return backend, {}

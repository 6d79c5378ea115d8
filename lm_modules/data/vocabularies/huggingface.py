"""Any `tokenizer.json`, through the `tokenizers` library."""

import re
from functools import cached_property
from pathlib import Path
from typing import Any

from ...errors import UserError
from .base import Tokenizer
from .pretrained import byte_alphabet, save_backend

# GPT-2's files, like any bare tokenizer.json, do not say which token ends a text.
_USUAL_ENDS = ("<|endoftext|>", "<|end_of_text|>", "</s>", "<eos>", "[EOS]", "[SEP]")


class HuggingFaceTokenizer(Tokenizer):
    """From the text of `tokenizer.json` and the content of `tokenizer_config.json`."""

    name = "tokens"

    def __init__(self, json: str, config: dict[str, Any], origin: str = "The stored tokenizer") -> None:
        import tokenizers

        self._json, self._config = json, config
        try:
            self._backend = tokenizers.Tokenizer.from_str(json)
        except Exception as error:  # The library raises nothing narrower.
            raise UserError(f"{origin} is not a tokenizer.json that `tokenizers` can read: {error}.") from None
        # A tokenizer saved for a classifier would cut every text to a few hundred tokens.
        self._backend.no_truncation()
        self._backend.no_padding()
        self._vocabulary = self._backend.get_vocab()
        self.vocab_size = max(self._vocabulary.values(), default=0) + 1
        self._named = {
            key: value["content"] if isinstance(value, dict) else value
            for key, value in config.items()
            if key.endswith("_token") and isinstance(value, str | dict)
        }
        ends = [name for name in (self._named.get("eos_token"), *_USUAL_ENDS) if name in self._vocabulary]
        if ends:
            self._named["eos_token"], self.eos_id = ends[0], self._vocabulary[ends[0]]
        template = config.get("chat_template")
        if isinstance(template, list):
            template = next((entry["template"] for entry in template if entry["name"] == "default"), None)
        self.chat_template = template

    def encode(self, text: str) -> list[int]:
        return self._backend.encode(text, add_special_tokens=False).ids

    def encode_batch(self, texts: list[str]) -> list[list[int]]:
        return [encoding.ids for encoding in self._backend.encode_batch_fast(texts, add_special_tokens=False)]

    def decode(self, ids: Any) -> str:
        return self._backend.decode([int(token) for token in ids])

    @cached_property
    def start_ids(self) -> list[int]:
        encoding = self._backend.encode("a")
        mask = encoding.special_tokens_mask
        return encoding.ids[: mask.index(0)] if 0 in mask else []

    @cached_property
    def special_tokens(self) -> list[str]:
        """Longest first."""
        added = {token.content for token in self._backend.get_added_tokens_decoder().values() if token.special}
        return sorted(added | set(self._named.values()), key=len, reverse=True)

    @cached_property
    def pieces(self) -> list[bytes]:
        values = {char: value for value, char in enumerate(byte_alphabet())}
        table, special = str.maketrans({char: chr(value) for char, value in values.items()}), set(self.special_tokens)
        added = self._backend.get_added_tokens_decoder()
        byte_level = "ByteLevel" in repr(self._backend.decoder or self._backend.pre_tokenizer)
        # Decoders treat a first token apart, so read each one after another.
        first = self.encode("a")[-1:]
        skip = len(self._backend.decode(first))
        pieces = [b""] * self.vocab_size
        for token, index in self._vocabulary.items():
            if token in special:
                continue
            if index in added:
                pieces[index] = token.encode()
            elif byte_level and values.keys() >= set(token):
                pieces[index] = token.translate(table).encode("latin-1")
            elif re.fullmatch("<0x[0-9A-F]{2}>", token):
                pieces[index] = bytes.fromhex(token[3:5])
            else:
                pieces[index] = self._backend.decode([*first, index])[skip:].encode()
        return pieces

    @cached_property
    def _renderer(self) -> Any:
        from transformers import PreTrainedTokenizerFast

        return PreTrainedTokenizerFast(tokenizer_object=self._backend, chat_template=self.chat_template, **self._named)

    def render_chat(self, messages: list[dict[str, Any]]) -> str:
        """transformers runs the template in Jinja's sandbox."""
        renderer = self._renderer
        try:
            return renderer.apply_chat_template(messages, tokenize=False)
        except Exception as error:  # A template is a program, and may fail in any way.
            raise UserError(f"the tokenizer's chat template refuses these messages: {error}") from None

    def record(self) -> dict[str, Any]:
        return {"kind": "huggingface", "json": self._json, "config": self._config}

    def save_pretrained(self, folder: str | Path) -> None:
        save_backend(self._backend, {**self._config, **self._named}, folder)

"""Any `tokenizer.json`, through the `tokenizers` library."""

import copy
import re
from collections.abc import Sequence
from functools import cached_property
from typing import Any

from ...errors import UserError
from .saving import byte_alphabet
from .templates import named_template
from .tokenizer import ESCAPE, Tokenizer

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
        self.bos_id = self._vocabulary.get(self._named.get("bos_token", ""))
        self.chat_template, self.tool_template = named_template(config), named_template(config, "tool_use")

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
    def named_ids(self) -> dict[str, int]:
        added = {token.content: index for index, token in self._backend.get_added_tokens_decoder().items()}
        return added | {name: self._vocabulary[name] for name in self._named.values() if name in self._vocabulary}

    @cached_property
    def special_tokens(self) -> list[str]:
        added = {token.content for token in self._backend.get_added_tokens_decoder().values() if token.special}
        return sorted(added | set(self._named.values()))

    @cached_property
    def template_tokens(self) -> dict[str, str]:
        return self._named | super().template_tokens

    def with_tokens(self, tokens: Sequence[str]) -> Tokenizer:
        from tokenizers import AddedToken

        if not (new := self.lacking(tokens)):
            return self
        backend, _ = self.converted()
        backend.add_tokens([AddedToken(token, normalized=False) for token in new])
        return HuggingFaceTokenizer(backend.to_str(), self._config).with_chat(**self.chat)

    def encode_marked(self, texts: list[str]) -> list[list[int]]:
        runs = self.encode_batch(texts)
        for i, text in enumerate(texts):
            if ESCAPE in text or any(name in text for name in self._unmatched):
                runs[i] = self._encode_parts(self.cut_marked(text))
        return runs

    @cached_property
    def _unmatched(self) -> set[str]:
        """Tokens that the library misses: those only in the config, and an end token that needs a space before it."""
        added = {token.content for token in self._backend.get_added_tokens_decoder().values()}
        end = self._named.get("eos_token")
        missed = {end} if end and self.encode(f"a{end}")[-1:] != [self._vocabulary.get(end)] else set()
        return set(self.named_ids) - (added - missed)

    @cached_property
    def _aliased(self) -> tuple[Any, dict[int, list[int]]]:
        """A copy that matches named tokens only under aliases, and what the ids that it gives stand for.

        Tokenizing the stretches between tokens apart would start each as a new text, which may add a space.
        """
        from tokenizers import AddedToken

        (backend, _), added = self.converted(), self._backend.get_added_tokens_decoder()
        backend.add_special_tokens(list(self.named_ids))
        backend.encode_special_tokens = True
        known = {index: added.get(index) or AddedToken(name) for name, index in self.named_ids.items()}
        backend.add_tokens(
            [AddedToken(_alias(i), lstrip=t.lstrip, rstrip=t.rstrip, normalized=False) for i, t in known.items()]
        )
        meaning = {backend.token_to_id(_alias(index)): [index] for index in known}
        for name in set(self.special_tokens) & set(self.named_ids) - {self._named.get("unk_token")}:
            # A unigram model has its special tokens among its pieces, and finds them there.
            meaning[self.named_ids[name]] = [self._vocabulary[char] for char in name if char in self._vocabulary]
        return backend, meaning

    def _encode_parts(self, parts: list[str]) -> list[int]:
        backend, meaning = self._aliased
        text = "".join(_alias(self.named_ids[part]) if i % 2 else part for i, part in enumerate(parts))
        ids = backend.encode(text, add_special_tokens=False).ids
        return [token for index in ids for token in meaning.get(index, [index])]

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

    def identity(self) -> dict[str, Any]:
        return {"kind": "huggingface", "json": self._json, "config": self._config}

    def converted(self) -> tuple[Any, dict[str, Any]]:
        return copy.deepcopy(self._backend), self._config | self._named


def _alias(index: int) -> str:
    return f"{ESCAPE}\U0010ffff{index}\U0010fffe"

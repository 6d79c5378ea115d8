"""Any `tokenizer.json`, through Hugging Face's `tokenizers` library, and training a new byte-level BPE with it."""

import copy
import re
import warnings
from collections.abc import Iterable, Sequence
from functools import cached_property
from itertools import chain
from typing import Any

from ...errors import UserError
from .tokenizer import ESCAPE, Tokenizer, byte_alphabet, named_template

END_OF_TEXT = "<|endoftext|>"  # The EOS token of a BPE that is trained here.
TRAINED_AS = "lm_modules_spec"  # The entry in such a BPE's config that holds its setting, as "bpe:8192".
# GPT-2's files, like any bare tokenizer.json, do not say which token is EOS.
_USUAL_EOS_TOKENS = (END_OF_TEXT, "<|end_of_text|>", "</s>", "<eos>", "[EOS]", "[SEP]")


class HuggingFaceTokenizer(Tokenizer):
    """From the text of `tokenizer.json` and the content of `tokenizer_config.json`. Messages call it `origin`."""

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

        self._roles: dict[str, str] = {}  # The strings of `bos_token`, `eos_token` and their like.
        for key, value in config.items():
            if key.endswith("_token") and isinstance(value, str | dict):
                self._roles[key] = value if isinstance(value, str) else value["content"]
        for name in (self._roles.get("eos_token", ""), *_USUAL_EOS_TOKENS):
            if name and name in self._vocabulary:
                self._roles["eos_token"], self.eos_id = name, self._vocabulary[name]
                break
        self.bos_id = self._vocabulary.get(self._roles.get("bos_token", ""))
        self.chat_template, self.tool_template = named_template(config), named_template(config, "tool_use")

    @cached_property
    def _added(self) -> dict[int, Any]:
        """The library's `AddedToken`s, by id."""
        return self._backend.get_added_tokens_decoder()

    @cached_property
    def pieces(self) -> list[bytes]:
        alphabet, special = byte_alphabet(), set(self.special_tokens)
        letters, to_latin_1 = set(alphabet), str.maketrans({char: chr(value) for value, char in enumerate(alphabet)})
        is_byte_level = "ByteLevel" in repr(self._backend.decoder or self._backend.pre_tokenizer)
        # Decoders treat the first token specially, so decode each token after another.
        lead = self.encode("a")[-1:]
        lead_length = len(self._backend.decode(lead))
        pieces = [b""] * self.vocab_size
        for token, index in self._vocabulary.items():
            if token in special:
                continue
            if index in self._added:
                pieces[index] = token.encode()
            elif is_byte_level and letters.issuperset(token):
                pieces[index] = token.translate(to_latin_1).encode("latin-1")
            elif re.fullmatch("<0x[0-9A-F]{2}>", token):
                pieces[index] = bytes.fromhex(token[3:5])
            else:
                pieces[index] = self._backend.decode([*lead, index])[lead_length:].encode()
        return pieces

    @cached_property
    def named_ids(self) -> dict[str, int]:
        added = {token.content: index for index, token in self._added.items()}
        return added | {name: self._vocabulary[name] for name in self._roles.values() if name in self._vocabulary}

    @cached_property
    def special_tokens(self) -> list[str]:
        added = {token.content for token in self._added.values() if token.special}
        return sorted(added | set(self._roles.values()))

    @cached_property
    def start_ids(self) -> list[int]:
        encoding = self._backend.encode("a")
        is_special = encoding.special_tokens_mask
        return encoding.ids[: is_special.index(0)] if 0 in is_special else []

    @cached_property
    def template_tokens(self) -> dict[str, str]:
        return self._roles | super().template_tokens

    def encode(self, text: str) -> list[int]:
        return self._backend.encode(text, add_special_tokens=False).ids

    def encode_batch(self, texts: list[str]) -> list[list[int]]:
        return [encoding.ids for encoding in self._backend.encode_batch_fast(texts, add_special_tokens=False)]

    def encode_marked(self, texts: list[str]) -> list[list[int]]:
        runs = self.encode_batch(texts)  # The library matches most named tokens by itself.
        for i, text in enumerate(texts):
            if ESCAPE in text or any(name in text for name in self._missed_by_library):
                runs[i] = self._encode_parts(self.cut_marked(text))
        return runs

    @cached_property
    def _missed_by_library(self) -> set[str]:
        """The named tokens that are only in the config, and EOS if it is matched only after a space."""
        missed = set(self.named_ids) - {token.content for token in self._added.values()}
        eos = self._roles.get("eos_token", "")
        if eos in self.named_ids and self.encode(f"a{eos}")[-1:] != [self._vocabulary[eos]]:
            missed.add(eos)
        return missed

    def _encode_parts(self, parts: list[str]) -> list[int]:
        """Tokenizing the parts one by one would start each as a new text, which may add a space. So use aliases."""
        backend, replacements = self._aliased
        aliased = list(parts)
        aliased[1::2] = [_alias(self.named_ids[name]) for name in parts[1::2]]
        ids: list[int] = []
        for token in backend.encode("".join(aliased), add_special_tokens=False).ids:
            ids += replacements.get(token, [token])
        return ids

    @cached_property
    def _aliased(self) -> tuple[Any, dict[int, list[int]]]:
        """A backend that matches each named token only by its alias, and the real ids for those that it returns."""
        from tokenizers import AddedToken

        backend, _ = self.to_huggingface()
        backend.add_special_tokens(list(self.named_ids))
        backend.encode_special_tokens = True  # Their own strings are now ordinary text.
        aliases = {}
        for name, index in self.named_ids.items():
            token = self._added.get(index) or AddedToken(name)
            aliases[index] = AddedToken(_alias(index), lstrip=token.lstrip, rstrip=token.rstrip, normalized=False)
        backend.add_tokens(list(aliases.values()))
        replacements = {backend.token_to_id(_alias(index)): [index] for index in aliases}
        # A unigram model also has its special tokens among its pieces. If it finds one there, spell it out.
        for name in self.special_tokens:
            if name in self.named_ids and name != self._roles.get("unk_token"):
                spelled = [self._vocabulary[char] for char in name if char in self._vocabulary]
                replacements[self.named_ids[name]] = spelled
        return backend, replacements

    def decode(self, ids: Iterable[int]) -> str:
        return self._backend.decode([int(token) for token in ids])

    def with_tokens(self, tokens: Sequence[str]) -> Tokenizer:
        from tokenizers import AddedToken

        new = self._new_tokens(tokens)
        if not new:
            return self
        backend, _ = self.to_huggingface()
        backend.add_tokens([AddedToken(token, normalized=False) for token in new])
        return HuggingFaceTokenizer(backend.to_str(), self._config).with_chat(**self.chat)

    def identity(self) -> dict[str, Any]:
        return {"kind": "huggingface", "json": self._json, "config": self._config}

    def to_huggingface(self) -> tuple[Any, dict[str, Any]]:
        return copy.deepcopy(self._backend), self._config | self._roles


def _alias(index: int) -> str:
    """A string of noncharacters, which no text holds, to stand for the token with this id."""
    return f"{ESCAPE}\U0010ffff{index}\U0010fffe"


def train_bpe(texts: Iterable[str], size: int) -> Tokenizer:
    """A byte-level BPE that splits words as GPT-2 does. It has EOS and all 256 bytes, so it reads any text."""
    import tokenizers
    from tokenizers.pre_tokenizers import ByteLevel

    # Lone surrogates are dropped here. Tokenizing refuses them later, and knows their line.
    documents = chain.from_iterable(text.encode(errors="ignore").decode().split(END_OF_TEXT) for text in texts)
    backend = tokenizers.Tokenizer(tokenizers.models.BPE())
    backend.pre_tokenizer = ByteLevel(add_prefix_space=False)
    backend.decoder = tokenizers.decoders.ByteLevel()
    trainer = tokenizers.trainers.BpeTrainer(
        vocab_size=size, special_tokens=[END_OF_TEXT], initial_alphabet=ByteLevel.alphabet(), show_progress=False
    )
    backend.train_from_iterator(documents, trainer)
    found = backend.get_vocab_size()
    if found < size:
        warnings.warn(f"The text has only enough different words for {found:,} tokens, not {size:,}.", stacklevel=2)
    return HuggingFaceTokenizer(backend.to_str(), {"eos_token": END_OF_TEXT, TRAINED_AS: f"bpe:{size}"})

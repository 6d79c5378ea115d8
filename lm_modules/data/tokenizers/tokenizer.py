"""The base class of all tokenizers, and the wrapper that adds tokens to one.

Chats and prompts are tokenized as *marked text*. In it, the string of a special token, such as `<|im_end|>`, is that
token, unless `ESCAPE` comes before it. So a template can write special tokens, and a user's message cannot.
"""

import codecs
import copy
import json
import re
from array import array
from collections.abc import Iterable, Iterator, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any, TypeVar

import numpy as np

from ...errors import UserError

ESCAPE = "\ufdd0"  # A Unicode noncharacter, which works in marked text as a backslash would.
Ids = Sequence[int] | np.ndarray
Self = TypeVar("Self", bound="Tokenizer")


class Tokenizer:
    """Text to token ids and back. It never changes: the `with_` methods return copies.

    A subclass supplies `encode`, `pieces`, `identity` and `to_huggingface`.

    Attributes:
        name: What messages call its tokens, as in "1,000 characters".
        eos_id: The EOS token, which ends a document or an answer.
        bos_id: The BOS token. Whether the model expects it before a text is told by `start_ids`.
        pad_to: A new model rounds the vocabulary size up to a multiple of this.
        chat: What a run has set on top of the vocabulary: `template`, `tool_template`, `end_token`, `date`, and
            `stops`, the tokens that ended its answers.
        tool_template: The chat template for chats that have tools, if there is a separate one.
        context_free: Whether a text can be cut anywhere without changing its tokens.
    """

    name: str
    vocab_size: int
    eos_id: int | None = None
    bos_id: int | None = None
    pad_to = 1
    chat: dict[str, Any] = {}
    chat_template: str | None = None
    tool_template: str | None = None
    context_free = False

    # The vocabulary.

    @cached_property
    def pieces(self) -> list[bytes]:
        """The UTF-8 bytes that each id stands for. A special token has none."""
        raise NotImplementedError

    @cached_property
    def named_ids(self) -> dict[str, int]:
        """The special and the added tokens, which are matched by name before the rest of a text is split."""
        return {}

    @cached_property
    def special_tokens(self) -> list[str]:
        """The names in `named_ids` that decode to no text."""
        return list(self.named_ids)

    @cached_property
    def start_ids(self) -> list[int]:
        """What the model expects before a document or a prompt: the BOS token, or nothing."""
        return []

    @cached_property
    def end_ids(self) -> list[int]:
        """What follows a document or an answer: the EOS token, or a blank line if there is none."""
        return self.encode("\n\n") if self.eos_id is None else [self.eos_id]

    @cached_property
    def template_tokens(self) -> dict[str, str]:
        """The variables that a chat template can use, such as `bos_token` and `eos_token`."""
        names = {token: name for name, token in self.named_ids.items()}
        variables = {}
        for variable, token in ("bos_token", self.bos_id), ("eos_token", self.eos_id):
            if token is not None:
                variables[variable] = names.get(token) or self.decode([token])
        return variables

    @property
    def date(self) -> str | None:
        """The day, as 2026-01-31, that the chat template was given in training, if it asks for one."""
        return self.chat.get("date")

    def agrees_with(self, other: "Tokenizer") -> bool:
        """Whether the ids that both know mean the same text, whatever special tokens either has added."""
        return all(a == b for a, b in zip(self.pieces, other.pieces, strict=False) if a and b)

    # Encoding.

    def encode(self, text: str) -> list[int]:
        """The ids of the text alone, without BOS or EOS."""
        raise NotImplementedError

    def encode_batch(self, texts: list[str]) -> Sequence[Ids]:
        """`encode` for many texts, on several cores where the library can do that."""
        return [self.encode(text) for text in texts]

    def encode_marked(self, texts: list[str]) -> Sequence[Ids]:
        """`encode_batch` for marked text."""
        split_texts = [self.cut_marked(text) for text in texts]
        if all(len(parts) == 1 for parts in split_texts):
            return self.encode_batch([parts[0] for parts in split_texts])
        return [self._encode_parts(parts) for parts in split_texts]

    def encode_prompt(self, text: str) -> list[int]:
        """The ids of a prompt that a user typed. Special tokens count as such, and BOS comes once."""
        return self.with_bos(as_list(self.encode_marked([verbatim(text)])[0]))

    def encode_ordinary(self, text: str, first: bool) -> list[int]:
        """The ids of text in which no token is matched by name. Unless it is `first`, it follows a named token."""
        return self.encode(text)

    def with_bos(self, ids: list[int]) -> list[int]:
        """The ids with exactly one BOS token in front, if the model expects one."""
        start, skipped = self.start_ids, 0
        while start and ids[skipped : skipped + len(start)] == start:
            skipped += len(start)
        return start + ids[skipped:]

    def cut_marked(self, text: str) -> list[str]:
        """Split marked text into [text, token name, text, ..., text], and remove the escapes."""
        parts, done = [""], 0
        for match in self._marks.finditer(text):
            parts[-1] += text[done : match.start()]
            if match[1]:  # An escaped character.
                parts[-1] += match[1]
            else:
                parts += [match[0], ""]
            done = match.end()
        parts[-1] += text[done:]
        return parts

    def find_named(self, text: str, start: int) -> Iterator[re.Match[str]]:
        """The named tokens in marked text, from `start` on."""
        return (match for match in self._marks.finditer(text, start) if not match[1])

    @cached_property
    def _marks(self) -> re.Pattern[str]:
        """Matches a named token, or an escape with the escaped character as group 1."""
        return re.compile(f"{ESCAPE}(.)|{any_of(self.named_ids)}", re.DOTALL)

    def _encode_parts(self, parts: list[str]) -> list[int]:
        """The ids of what `cut_marked` returns."""
        ids = self.encode_ordinary(parts[0], first=True)
        for name, text in zip(parts[1::2], parts[2::2], strict=True):
            ids.append(self.named_ids[name])
            ids += self.encode_ordinary(text, first=False)
        return ids

    # Decoding.

    def decode(self, ids: Iterable[int]) -> str:
        return "".join(self.stream(ids))

    def stream(self, ids: Iterable[int]) -> Iterator[str]:
        """Text as the ids arrive, in whole characters. Special tokens and a model's padding ids give none."""
        decoder = codecs.getincrementaldecoder("utf-8")("replace")
        pieces = self.pieces
        for token in ids:
            if 0 <= token < len(pieces):
                text = decoder.decode(pieces[token])
                if text:
                    yield text
        yield from decoder.decode(b"", final=True)  # What is left of a broken character.

    @cached_property
    def text_sizes(self) -> np.ndarray:
        """[2, vocab]: for each id, its bytes, and the characters that start in it."""
        lengths = np.fromiter(map(len, self.pieces), np.int64)
        starts_character = np.frombuffer(b"".join(self.pieces), np.uint8) >> 6 != 0b10
        characters_before = np.append(0, starts_character.cumsum())
        return np.stack([lengths, np.diff(characters_before[lengths.cumsum()], prepend=0)])

    def measure(self, ids: np.ndarray) -> np.ndarray:
        """[2]: the bytes and the characters that these ids spell."""
        if len(ids) < self.vocab_size:
            return self.text_sizes[:, ids[ids < self.vocab_size]].sum(1)
        counts = np.bincount(ids.astype(np.intp), minlength=self.vocab_size)
        return self.text_sizes @ counts[: self.vocab_size]

    # Changed copies.

    def with_chat(self: Self, **settings: Any) -> Self:
        """A copy with these entries in `chat`. A value of None changes nothing."""
        settings = {key: value for key, value in settings.items() if value is not None}
        if not settings:
            return self
        other = copy.copy(self)
        if "template" in settings:  # The template for tools belongs to the one that is replaced.
            other = other.without_tool_template()
            other.chat_template, other.tool_template = settings["template"], None
        other.chat = other.chat | settings
        if "tool_template" in settings:
            other.tool_template = settings["tool_template"]
        if "end_token" in settings:
            other.eos_id = self._id_of_end_token(settings["end_token"])
        return other

    def _id_of_end_token(self, name: str) -> int:
        ids = [self.named_ids[name]] if name in self.named_ids else self.encode(name)
        if len(ids) == 1:
            return ids[0]
        message = f"data.end_token is {name!r}, which is {len(ids)} tokens and must be one. "
        if self.named_ids:
            message += f"The special tokens include {' '.join(list(self.named_ids)[:12])}. "
        raise UserError(message + "model.added_tokens adds a new one.")

    def without_tool_template(self: Self) -> Self:
        """A copy without the `tool_template` of `chat`."""
        if "tool_template" not in self.chat:
            return self
        other = copy.copy(self)
        other.chat = {key: value for key, value in self.chat.items() if key != "tool_template"}
        other.tool_template = None
        return other

    def with_tokens(self, tokens: Sequence[str]) -> "Tokenizer":
        """A copy in which each of these strings is one token. New ones take the next ids, in order."""
        new = self._new_tokens(tokens)
        return ExtendedTokenizer(self, new) if new else self

    def _new_tokens(self, tokens: Sequence[str]) -> list[str]:
        """Those of the strings that are no named token yet, each once."""
        if not all(isinstance(token, str) and token for token in tokens):
            raise UserError(f"model.added_tokens must be a list of strings, none empty, and is {list(tokens)}.")
        return [token for token in dict.fromkeys(tokens) if token not in self.named_ids]

    def __getstate__(self) -> dict[str, Any]:
        """Copies and pickles leave out cached properties, which may go stale, be large or hold a native object."""
        cached = {name for name in vars(self) if isinstance(getattr(type(self), name, None), cached_property)}
        return {name: value for name, value in vars(self).items() if name not in cached}

    # Saving.

    def identity(self) -> dict[str, Any]:
        """The record without `chat`. Fingerprints use it, so that only other tokens make another run."""
        raise NotImplementedError

    def record(self) -> dict[str, Any]:
        """The tokenizer as JSON values, for checkpoints. `from_record` rebuilds it."""
        if not self.chat:
            return self.identity()
        return self.identity() | {"chat": self.chat}

    def to_huggingface(self) -> tuple[Any, dict[str, Any]]:
        """The same vocabulary as a new `tokenizers.Tokenizer`, and the content of its `tokenizer_config.json`."""
        raise NotImplementedError

    def save_pretrained(self, folder: str | Path) -> None:
        """Write the files that transformers' `AutoTokenizer` loads, with the chat template and EOS as trained."""
        backend, own_config = self.to_huggingface()
        config: dict[str, Any] = {"clean_up_tokenization_spaces": False}
        config["model_input_names"] = ["input_ids", "attention_mask"]
        config |= own_config
        if "tool_template" in self.chat:
            named = {"default": self.chat_template, "tool_use": self.tool_template}
            config["chat_template"] = [{"name": name, "template": text} for name, text in named.items() if text]
        elif "template" in self.chat:
            config["chat_template"] = self.chat_template
        if "end_token" in self.chat:
            config["eos_token"] = backend.id_to_token(self.eos_id)
        elif "stops" in self.chat and "eos_token" not in (self.chat_template or ""):  # Or the template would change.
            config["eos_token"] = self.chat["stops"][0]
        # The generic class takes tokenizer.json as it is, and runs no code of a repository.
        config["tokenizer_class"] = "PreTrainedTokenizerFast"
        config.pop("auto_map", None)

        folder = Path(folder)
        folder.mkdir(parents=True, exist_ok=True)
        (folder / "tokenizer.json").write_text(backend.to_str(), "utf-8")
        (folder / "tokenizer_config.json").write_text(json.dumps(config, indent=2), "utf-8")


class ExtendedTokenizer(Tokenizer):
    """A tokenizer with added tokens, for a `base` whose own library cannot add any."""

    def __init__(self, base: Tokenizer, tokens: list[str]) -> None:
        self.base, self.tokens = base, tokens
        self.vocab_size = base.vocab_size + len(tokens)
        self.name, self.pad_to = base.name, base.pad_to
        self.bos_id, self.eos_id = base.bos_id, base.eos_id
        self.chat, self.chat_template, self.tool_template = base.chat, base.chat_template, base.tool_template

    @cached_property
    def pieces(self) -> list[bytes]:
        return self.base.pieces + [token.encode() for token in self.tokens]

    @cached_property
    def named_ids(self) -> dict[str, int]:
        return self.base.named_ids | {token: self.base.vocab_size + i for i, token in enumerate(self.tokens)}

    @cached_property
    def special_tokens(self) -> list[str]:
        return self.base.special_tokens

    @cached_property
    def start_ids(self) -> list[int]:
        return self.base.start_ids

    @cached_property
    def _added_pattern(self) -> re.Pattern[str]:
        return re.compile(f"({any_of(self.tokens)})")

    def encode(self, text: str) -> list[int]:
        return self._encode_parts(self._added_pattern.split(text))

    def encode_marked(self, texts: list[str]) -> list[list[int]]:
        return [self._encode_parts(self.cut_marked(text)) for text in texts]

    def encode_ordinary(self, text: str, first: bool) -> list[int]:
        return self.base.encode_ordinary(text, first)

    def with_tokens(self, tokens: Sequence[str]) -> Tokenizer:
        return ExtendedTokenizer(self.base, self.tokens + self._new_tokens(tokens)).with_chat(**self.chat)

    def identity(self) -> dict[str, Any]:
        return {"kind": "extended", "base": self.base.record(), "tokens": self.tokens}

    def to_huggingface(self) -> tuple[Any, dict[str, Any]]:
        from tokenizers import AddedToken

        backend, config = self.base.to_huggingface()
        backend.add_tokens([AddedToken(token, normalized=False) for token in self.tokens])
        return backend, config


def named_template(config: dict[str, Any], name: str = "default") -> str | None:
    """A chat template from a `tokenizer_config.json`, which has either one, or a list of them by name."""
    templates = config.get("chat_template")
    if isinstance(templates, list):
        return next((entry["template"] for entry in templates if entry["name"] == name), None)
    return templates if name == "default" else None


def byte_alphabet() -> list[str]:
    """The printable character that stands for each byte in a byte-level `tokenizer.json`, as in GPT-2."""
    printable, spare = {*range(33, 127), *range(161, 173), *range(174, 256)}, iter(range(256, 512))
    return [chr(value if value in printable else next(spare)) for value in range(256)]


def verbatim(text: str) -> str:
    """Plain text as marked text, in which the string of every special token is that token."""
    return text.replace(ESCAPE, 2 * ESCAPE)


def any_of(names: Iterable[str]) -> str:
    """A regular expression for the longest of these strings. Without any, it matches nothing."""
    return "|".join(map(re.escape, sorted(names, key=len, reverse=True))) or "(?!)"


def as_list(ids: Ids) -> list[int]:
    return ids.tolist() if isinstance(ids, np.ndarray) else list(ids)


def flatten(runs: Sequence[Ids]) -> np.ndarray:
    """Concatenate runs of ids. For Python lists, `array` is several times faster than NumPy."""
    joined = array("I")
    for run in runs:
        if isinstance(run, np.ndarray):
            joined.frombytes(run.astype(np.uintc, copy=False).tobytes())
        else:
            joined.fromlist(run)  # type: ignore[arg-type]
    return np.frombuffer(joined, np.uintc)

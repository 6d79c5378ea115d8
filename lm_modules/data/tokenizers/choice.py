"""Decide which tokenizer a command uses. `choose_tokenizer` alone does that."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from ...errors import UserError
from . import Tokenizer, from_record, open_tokenizer
from .huggingface import TRAINED_AS

_BPE_SIZES = range(257, (1 << 20) + 1)  # The smallest has the bytes and EOS alone.
_GPT2 = "openai-community/gpt2"
_USUAL_TOKENIZERS = {256: "byte", 50257: _GPT2, 50304: _GPT2, 50277: "EleutherAI/gpt-neox-20b", 65536: "world"}


@dataclass(frozen=True)
class WeightsVocabulary:
    """What a model's weights say about their tokens.

    Attributes:
        record: The tokenizer that they carry, if any, as `Tokenizer.record` gives it.
        vocab_size: The rows of their embedding.
        guess: The record of the tokenizer that such weights are published with: World, for an RWKV of 65,536 ids.
    """

    record: dict[str, Any] | None
    vocab_size: int
    guess: dict[str, Any] | None = None

    @property
    def default_record(self) -> dict[str, Any] | None:
        """What `choose_tokenizer` takes for the weights alone, without the cost of building a tokenizer."""
        return self.record or self.guess


@dataclass(frozen=True)
class TokenizerChoice:
    tokenizer: Tokenizer | None  # None if nothing names one and none is needed, as for plain token files.
    note: str = ""  # What to tell the user if it is a guess.

    @property
    def record(self) -> dict[str, Any] | None:
        return self.tokenizer.record() if self.tokenizer else None


def choose_tokenizer(
    name: str | None,
    weights: WeightsVocabulary | None,
    *,
    required: bool = False,
    stored: dict[str, Tokenizer] | None = None,
    make: Callable[[], Tokenizer] | None = None,
) -> TokenizerChoice:
    """Take the first of these that exists. All of the first three that exist must agree.

    1. The tokenizer that the user names.
    2. The one that the weights carry.
    3. The one that is stored beside the corpus's token files.
    4. The guess for the weights. A corpus that needs no tokenizer takes no guess.
    5. A new one, made from the corpus's text, unless there are weights or token files whose ids it would contradict.

    Args:
        name: The value of `--tokenizer`, or with a corpus that of `data.tokenizer`. There `char` and `bpe:N` only say
            what to make in the last case.
        weights: Those that the command starts from, if any.
        required: Whether it is an error to find no tokenizer.
        stored: The tokenizers beside the token files, each under a phrase for messages. None if there is no corpus.
        make: Makes the new tokenizer, for a corpus that is all text.
    """
    has_corpus = stored is not None
    setting = "data.tokenizer" if has_corpus else "--tokenizer"
    candidates: dict[str, Tokenizer] = {}  # By their origin.
    if name and not (has_corpus and _is_made_from_text(name)):
        candidates[f"{setting} ({name})"] = open_tokenizer(name)
    elif weights and bpe_size(name):  # The config of the run that trained these weights may be given again.
        config = (weights.record or {}).get("config", {})
        if config.get(TRAINED_AS) != f"bpe:{bpe_size(name)}":
            raise UserError(
                f"data.tokenizer is {name}, a new vocabulary, and the weights were trained with another. Leave it out."
            )
    if weights and weights.record:
        candidates["the weights' tokenizer"] = from_record(weights.record)
    candidates |= stored or {}

    if not candidates:
        if weights and weights.guess and not name and (required or not has_corpus):
            note = f"These weights have {weights.vocab_size:,} ids and carry no tokenizer, "
            return TokenizerChoice(from_record(weights.guess), note + "so they get RWKV's World tokenizer.")
        if make and not weights:
            return TokenizerChoice(make())
        if required:
            raise UserError(_why_a_tokenizer_is_needed(setting, weights))
        return TokenizerChoice(None)

    origin, tokenizer = next(iter(candidates.items()))
    for other_origin, other in candidates.items():
        if other.record() != tokenizer.record() and not other.agrees_with(tokenizer):
            remedy = f"Leave {setting} out." if origin.startswith(setting) else "Tokenize the text again."
            raise UserError(f"The same ids mean other text in {origin} than in {other_origin}. {remedy}")
    if weights and (name or has_corpus) and tokenizer.vocab_size > weights.vocab_size:
        raise UserError(
            f"There are {tokenizer.vocab_size:,} ids in {origin}, and {weights.vocab_size:,} in the weights. "
            "Use the tokenizer that they were trained with."
        )
    return TokenizerChoice(tokenizer)


def bpe_size(name: str | None) -> int | None:
    """The N of `bpe:N`, or None for any other tokenizer."""
    if not name or not name.lower().startswith("bpe:"):
        return None
    size = name[len("bpe:") :]
    if not (size.isdecimal() and len(size) < 9 and int(size) in _BPE_SIZES):
        raise UserError(
            f"data.tokenizer is {name}. Give a size from {_BPE_SIZES[0]} to {_BPE_SIZES[-1]}, as in bpe:8192."
        )
    return int(size)


def reads_any_bytes(name: str | None, weights: WeightsVocabulary | None) -> bool:
    """Whether the name or the weights ask for the byte tokenizer, for which a binary file is text like any other."""
    if name and not _is_made_from_text(name):
        return name.lower() == "byte"
    return bool(weights and weights.record and weights.record.get("kind") == "byte")


def _is_made_from_text(name: str) -> bool:
    return name.lower() == "char" or bpe_size(name) is not None


def _why_a_tokenizer_is_needed(setting: str, weights: WeightsVocabulary | None) -> str:
    if weights is None:
        return (
            "Added tokens, a chat template, an end token, and data with both text and token files need a tokenizer. "
            "Set data.tokenizer to the one that made the tokens."
        )
    message = (
        f"The weights carry no tokenizer. Set {setting} to the one that they were trained with: world, byte, "
        "a hub name, or a tokenizer.json, tokenizer.model, vocab.json or meta.pkl."
    )
    if weights.vocab_size in _USUAL_TOKENIZERS:
        message += f" With {weights.vocab_size:,} ids, that is probably {_USUAL_TOKENIZERS[weights.vocab_size]}."
    return message

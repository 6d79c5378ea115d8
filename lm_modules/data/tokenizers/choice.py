"""Decide which tokenizer a command uses, and the size of the vocabulary. `choose_tokenizer` alone does that."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from ...errors import UserError
from . import Tokenizer, from_record, open_tokenizer
from .huggingface import TRAINED_AS

_BPE_SIZES = range(257, (1 << 20) + 1)  # The smallest has the bytes and EOS alone.
_GUESS_NOTE = "These weights have {size:,} ids and carry no tokenizer, so they get RWKV's World tokenizer."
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
class CorpusVocabulary:
    """What a corpus and the data's settings say about its tokens.

    Attributes:
        stored: The tokenizers that lie beside its token files, each under a phrase that names it in messages.
        has_text: Whether some of it has yet to be tokenized.
        token_file: The name of its first token file, if it has any.
        make_tokenizer: Makes a tokenizer from its text: a BPE of the given size, or a character table for None.
        scan_size: Gives the largest id in its token files, plus one. It may be slow.
        given_size: `data.vocab_size`, or 0.
        listed_size: The `vocab_size` in nanoGPT's `meta.pkl`, or 0.
        added_tokens: Strings to add to the tokenizer, each as one token.
        sets_chat_format: Whether a chat template or an end token is set, which needs a tokenizer.
    """

    stored: dict[str, Tokenizer]
    has_text: bool
    token_file: str | None
    make_tokenizer: Callable[[int | None], Tokenizer]
    scan_size: Callable[[], int]
    given_size: int = 0
    listed_size: int = 0
    added_tokens: Sequence[str] = ()
    sets_chat_format: bool = False


@dataclass(frozen=True)
class TokenizerChoice:
    """The result of `choose_tokenizer`.

    Attributes:
        tokenizer: None if nothing names one and none is needed, as for plain token files.
        vocab_size: The number of ids that the model needs.
        note: What to tell the user if the tokenizer is a guess, and otherwise empty.
    """

    tokenizer: Tokenizer | None
    vocab_size: int
    note: str = ""

    @property
    def record(self) -> dict[str, Any] | None:
        return self.tokenizer.record() if self.tokenizer else None


def choose_tokenizer(
    name: str | None,
    weights: WeightsVocabulary | None,
    *,
    required: bool = False,
    corpus: CorpusVocabulary | None = None,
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
        weights: Those that the command starts from. There must be weights, a corpus, or both.
        required: Without a corpus, whether it is an error to find no tokenizer.
        corpus: The data that the command reads, before it is tokenized.
    """
    setting = "data.tokenizer" if corpus else "--tokenizer"
    if corpus:
        _check_settings(name, weights, corpus)
        required = corpus.has_text or corpus.sets_chat_format or bool(corpus.added_tokens)

    candidates: dict[str, Tokenizer] = {}  # By their origin, as a phrase for messages.
    if name and not (corpus and _is_made_from_text(name)):
        candidates[f"{setting} ({name})"] = open_tokenizer(name)
    if weights and weights.record:
        candidates["the weights' tokenizer"] = from_record(weights.record)
    if corpus:
        candidates |= corpus.stored

    note = ""
    if candidates:
        origin, tokenizer = _first_if_all_agree(candidates, setting)
    elif weights and weights.guess and not name and (required or not corpus):
        origin, tokenizer = "the weights' tokenizer", from_record(weights.guess)
        note = _GUESS_NOTE.format(size=weights.vocab_size)
    elif corpus and corpus.has_text and not corpus.token_file and not weights:
        origin, tokenizer = f"{setting} ({name or 'char'})", corpus.make_tokenizer(bpe_size(name))
    elif required:
        raise UserError(_why_a_tokenizer_is_needed(setting, weights, corpus))
    elif corpus and not weights:
        return TokenizerChoice(None, corpus.given_size or corpus.listed_size or corpus.scan_size())
    else:
        assert weights is not None
        return TokenizerChoice(None, weights.vocab_size)

    if weights and (name or corpus) and tokenizer.vocab_size > weights.vocab_size:
        raise UserError(
            f"There are {tokenizer.vocab_size:,} ids in {origin}, and {weights.vocab_size:,} in the weights. "
            "Use the tokenizer that they were trained with."
        )
    if corpus is None:
        assert weights is not None
        return TokenizerChoice(tokenizer, weights.vocab_size, note)
    tokenizer = tokenizer.with_tokens(corpus.added_tokens)
    size = tokenizer.vocab_size
    if weights:  # The model grows by the added tokens.
        return TokenizerChoice(tokenizer, max(weights.vocab_size, size), note)
    if 0 < corpus.given_size < size:
        raise UserError(
            f"There are {size} ids in {origin}, more than vocab_size, {corpus.given_size}. Leave vocab_size out."
        )
    padded = math.ceil(size / tokenizer.pad_to) * tokenizer.pad_to
    return TokenizerChoice(tokenizer, corpus.given_size or max(corpus.listed_size, padded))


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


def _check_settings(name: str | None, weights: WeightsVocabulary | None, corpus: CorpusVocabulary) -> None:
    """Refuse a `data.vocab_size` or a `bpe:N` that could not be honoured."""
    if weights and corpus.given_size not in (0, weights.vocab_size):
        raise UserError(
            f"data.vocab_size is {corpus.given_size}, and the weights have {weights.vocab_size}. Leave the setting out."
        )
    size = bpe_size(name)
    if size is None:
        return
    if weights:
        # The config of the run that trained these weights may be given again.
        config = (weights.record or {}).get("config", {})
        if config.get(TRAINED_AS) != f"bpe:{size}":
            raise UserError(
                f"data.tokenizer is {name}, a new vocabulary, and the weights were trained with another. Leave it out."
            )
    elif corpus.stored or not corpus.has_text:
        raise UserError(f"data.tokenizer is {name}, but {corpus.token_file} holds tokens. Leave it out.")


def _first_if_all_agree(candidates: dict[str, Tokenizer], setting: str) -> tuple[str, Tokenizer]:
    """The first candidate. One whose ids mean other text than the first's is refused."""
    (first_origin, first), *others = candidates.items()
    for origin, other in others:
        if other.record() != first.record() and not other.agrees_with(first):
            remedy = f"Leave {setting} out." if first_origin.startswith(setting) else "Tokenize the text again."
            raise UserError(f"The same ids mean other text in {first_origin} than in {origin}. {remedy}")
    return first_origin, first


def _why_a_tokenizer_is_needed(setting: str, weights: WeightsVocabulary | None, corpus: CorpusVocabulary | None) -> str:
    if corpus and not corpus.has_text:
        return "Added tokens, a chat template or an end token need a tokenizer. Set data.tokenizer."
    if weights is None:
        return "The data has both text and token files. Set data.tokenizer to the one that made the tokens."
    message = (
        f"The weights carry no tokenizer. Set {setting} to the one that they were trained with: world, byte, "
        "a hub name, or a tokenizer.json, tokenizer.model, vocab.json or meta.pkl."
    )
    if weights.vocab_size in _USUAL_TOKENIZERS:
        message += f" With {weights.vocab_size:,} ids, that is probably {_USUAL_TOKENIZERS[weights.vocab_size]}."
    return message

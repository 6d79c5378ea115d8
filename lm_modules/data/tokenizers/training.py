"""`bpe:N`: a byte-level BPE, trained on the corpus."""

import warnings
from collections.abc import Iterable

from ...errors import UserError
from .huggingface import HuggingFaceTokenizer
from .tokenizer import Tokenizer

TRAINED_AS = "lm_modules_spec"  # The entry of the tokenizer's config that holds the setting.
END = "<|endoftext|>"
_SIZES = range(257, (1 << 20) + 1)  # From the bytes and the end token alone.


def bpe_size(spec: str | None) -> int | None:
    """The N of `bpe:N`, or None for any other tokenizer."""
    kind, colon, size = (spec or "").partition(":")
    if kind.lower() != "bpe" or not colon:
        return None
    if not (size.isdecimal() and len(size) < 9 and int(size) in _SIZES):
        raise UserError(f"data.tokenizer is {spec}. Give a size from {_SIZES[0]} to {_SIZES[-1]}, as in bpe:8192.")
    return int(size)


def train_bpe(texts: Iterable[str], size: int) -> Tokenizer:
    """A tokenizer with GPT-2's splitting of words, all 256 bytes and an end token, so that it reads any text."""
    import tokenizers
    from tokenizers.pre_tokenizers import ByteLevel

    backend = tokenizers.Tokenizer(tokenizers.models.BPE())
    backend.pre_tokenizer, backend.decoder = ByteLevel(add_prefix_space=False), tokenizers.decoders.ByteLevel()
    trainer = tokenizers.trainers.BpeTrainer(
        vocab_size=size, special_tokens=[END], initial_alphabet=ByteLevel.alphabet(), show_progress=False
    )
    # Halves of characters are refused when the text is tokenized, which knows their line.
    whole = (part.encode("utf-8", "ignore").decode() for text in texts for part in text.split(END))
    backend.train_from_iterator(whole, trainer)
    if (found := backend.get_vocab_size()) < size:
        warnings.warn(f"The text has only enough different words for {found:,} tokens, not {size:,}.", stacklevel=2)
    return HuggingFaceTokenizer(backend.to_str(), {"eos_token": END, TRAINED_AS: f"bpe:{size}"})

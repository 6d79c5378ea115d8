"""The DataModule."""

import math
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from pytorch_lightning import LightningDataModule

from ..errors import UserError, require_positive
from .corpus import Corpus
from .fields import Fields, label_key
from .loader import Position, TrainLoader
from .sampling import EvaluationLoader, Sampler
from .settings import Settings
from .summary import describe
from .tokenizers import Tokenizer
from .vocabulary import Pretrained


class TokenData(LightningDataModule):
    """Batches of (inputs, targets) from text, records or token files.

    Args:
        path: A file, a folder, a glob, a binidx prefix, an http(s) URL, or a list of them.
        val_path: Validation data, in place of the end of `path`.
        format: auto, text, jsonl, parquet, numpy, binidx, llmc, uint8, uint16, uint32, or RWKV-LM's utf-8 and utf-16le.
        tokenizer: char, byte, world, a path or a hub name. By default the weights' or the files' own, else char.
        ctx_len: Tokens in a sample.
        micro_bsz: Samples in one forward pass on one device.
        epoch_steps: Updates in an epoch.
        workers: Workers that read batches ahead. With 0 the training loop reads them.
        val_fraction: The share at the end of the corpus that is held out, if it has no validation files.
        val_tokens: The most tokens that are held out in this way.
        vocab_size: The number of token ids. 0 takes it from the tokenizer, the weights or a scan of the file.
        seed: Fixes the order of samples. By default it is that of `seed_everything`.
        test_fraction: A further share, after the validation split, for `test`.
        mix: A weight for each entry of `path`: its share of the samples. By default the entries are joined.
        encoding: The encoding of text that is not UTF-8 or UTF-16, such as cp1252.
        text_key: The field of a record that holds its text. By default `text`, or the only field with a string.
        prompt_template: The prompt of an example, with fields of the record in braces.
        answer_template: Its answer, which alone is scored.
        label_words: The word for each value of the answer's fields. Rows whose value maps to null are left out.
    """

    def __init__(
        self,
        path: str | Path | list[str | Path] | None = None,
        val_path: str | Path | list[str | Path] | None = None,
        format: str = "auto",
        tokenizer: str | Path | None = None,
        ctx_len: int = 1024,
        micro_bsz: int = 12,
        epoch_steps: int = 1000,
        workers: int = 0,
        val_fraction: float = 0.1,
        val_tokens: int = 1_000_000,
        vocab_size: int = 0,
        seed: int | None = None,
        test_fraction: float = 0.0,
        mix: list[float] | None = None,
        encoding: str | None = None,
        text_key: str | None = None,
        prompt_template: str | None = None,
        answer_template: str | None = None,
        label_words: dict[Any, str | None] | None = None,
    ) -> None:
        super().__init__()
        words = {label_key(value): word for value, word in label_words.items()} if label_words else None
        self.settings = Settings(
            paths=_names(path),
            val_paths=_names(val_path),
            mix=mix,
            format=(format or "auto").lower(),
            encoding=encoding,
            fields=Fields(text_key, prompt_template, answer_template, words),
            tokenizer=None if tokenizer is None else str(tokenizer),
            vocab_size=vocab_size,
            ctx_len=ctx_len,
            val_fraction=val_fraction,
            val_tokens=val_tokens,
            test_fraction=test_fraction,
        )
        self.ctx_len, self.micro_bsz, self.epoch_steps, self.workers = ctx_len, micro_bsz, epoch_steps, workers
        self.seed = int(os.environ.get("PL_GLOBAL_SEED", 42)) if seed is None else seed
        self._position = Position()
        self._pretrained: Pretrained | None = None
        self._whole = False
        self._corpus: Corpus | None = None

    def adopt(self, tokenizer_record: dict[str, Any] | None, vocab_size: int) -> None:
        """Read text as the weights that the run starts from do. If they name no tokenizer, the settings must."""
        self._pretrained, self._corpus = Pretrained(tokenizer_record, vocab_size), None

    def score_all(self) -> None:
        """Make all of `path` the validation and test split."""
        self._whole, self._corpus = True, None

    def open(self) -> Corpus:
        """Find, check and if need be tokenize the data. Of several processes, one does the work."""
        if self._corpus is None:
            require_positive(**{"data.micro_bsz": self.micro_bsz, "data.epoch_steps": self.epoch_steps})
            if self.workers < 0:
                raise UserError(f"data.workers must be at least 0, not {self.workers}.")
            self._corpus = Corpus(self.settings, self._pretrained, self._whole)
        return self._corpus

    def prepare_data(self) -> None:
        self.open()

    def setup(self, stage: str | None = None) -> None:
        # Lightning warns of a missing or empty loader, unless validation is turned off.
        if not self.open().val and self.trainer and stage == "fit":
            self.trainer.limit_val_batches = 0

    @property
    def vocab_size(self) -> int:
        return self.open().vocab_size

    @property
    def tokenizer(self) -> Tokenizer | None:
        return self.open().tokenizer

    @property
    def tokenizer_record(self) -> dict[str, Any] | None:
        return self.tokenizer.record() if self.tokenizer else None

    @property
    def train_tokens(self) -> int:
        return sum(rows.tokens for rows in self.open().train)

    @property
    def tokens_per_sample(self) -> int:
        """What the logs count for a sample. The mean length of examples, unlike their padding, suits any batch size."""
        return self.open().tokens_per_sample

    @property
    def has_answers(self) -> bool:
        return self.open().has_answers

    @property
    def fingerprint(self) -> str:
        """Changes with the content, the tokenizer and the split, and with nothing else."""
        return self.open().fingerprint

    def describe(self) -> str:
        return describe(self.open())

    def derived_metrics(self, row: Mapping[str, float]) -> dict[str, float]:
        """From `tokens`, the passes over the corpus. From each loss, the bits per byte and per character."""
        derived = {}
        if "tokens" in row and self.open().train:
            derived["passes"] = row["tokens"] / self.tokens_per_sample / sum(map(len, self.open().train))
        for split in ("train", "val", "test"):
            if f"{split}/loss" in row:
                for name, size in zip(("bpb", "bpc"), self.open().text_per_target(split), strict=True):
                    if size:
                        derived[f"{split}/{name}"] = row[f"{split}/loss"] / math.log(2) / size
        return derived

    def train_dataloader(self) -> TrainLoader:
        sampler = Sampler(self.open().train, self.settings.weights, self.seed, self.ctx_len)
        return TrainLoader(sampler, self.trainer, self._position, self.micro_bsz, self.epoch_steps, self.workers)

    def val_dataloader(self) -> Any:
        return self._evaluation_loader("val")

    def test_dataloader(self) -> Any:
        return self._evaluation_loader("test")

    def _evaluation_loader(self, split: str) -> Any:
        if not (corpora := self.open().split(split)):
            return []  # No loaders, so Lightning skips the loop.
        layout = (self.trainer and self.trainer.distributed_sampler_kwargs) or {"num_replicas": 1, "rank": 0}
        return EvaluationLoader(corpora, self.ctx_len, self.micro_bsz, layout["num_replicas"], layout["rank"])

    def state_dict(self) -> dict[str, Any]:
        return {**self._position.state_dict(), "fingerprint": self.fingerprint}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        training = self.trainer is None or self.trainer.state.fn == "fit"  # A checkpoint may be scored on any data.
        if training and state_dict.get("fingerprint", self.fingerprint) != self.fingerprint:
            raise UserError(
                "The checkpoint was trained on other data: the content, the tokenizer or the split differs. "
                "To start a new run from its weights, use --weights, or `lm_modules.load` in Python."
            )
        self._position.load_state_dict(state_dict)


def _names(paths: str | Path | list[str | Path] | None) -> list[str]:
    if not paths:
        return []
    return [str(path) for path in ([paths] if isinstance(paths, str | os.PathLike) else paths)]

"""`TokenData`, the LightningDataModule."""

import math
import os
import re
import warnings
from collections.abc import Mapping, MutableMapping
from dataclasses import fields, replace
from pathlib import Path
from typing import Any, Literal

import numpy as np
from pytorch_lightning import LightningDataModule, Trainer

from ..callbacks.storage.secrets import short_url
from ..errors import UserError, require_positive
from ..safe_loading import SafeLoading
from .batches.auto import TrainingStep, choose_row_format, model_limit
from .batches.corpus import Corpus
from .batches.loader import EvaluationLoader, SampleCursor, Sampler, TrainLoader, data_parallel_rank
from .batches.settings import DEFAULT_CTX_LEN, DataSettings, RowFormat
from .batches.splits import Splits
from .earlier_data import changed_reading_note, reopen_as_saved, rules_of
from .examples.settings import RecordSettings, label_key
from .tokenizers import Tokenizer
from .tokenizers.choice import WeightsVocabulary

# How records become rows. Unlike the files and their format, these carry over from a run to another corpus.
READING_SETTINGS = ("pack", *(field.name for field in fields(RecordSettings) if field.name != "reading"))
_LOSS_KEY = re.compile(r"(?P<prefix>(?P<split>train|val|test)/((?P<set>.+)/)?)loss")


class TokenData(SafeLoading, LightningDataModule):
    """Batches from text, records or token files. Each is a `Batch`, which unpacks as (inputs, targets).

    Args:
        path: A file, a folder, a glob, a binidx prefix, a URL (http, s3, gs, ...), a data set of the hub as owner/name,
            or a list of them.
        val_path: Validation data, in place of a part of `path`. With {NAME: path}, each set has a loss of its own.
        format: auto, text, jsonl, csv, tsv, parquet, arrow, numpy, binidx, llmc, uint8, uint16, uint32, or
            RWKV-LM's utf-8 and utf-16le.
        tokenizer: char, byte, world, bpe:SIZE, a path or a hub name. By default the weights' or the files' own, else
            char.
        ctx_len: The sequence length: the most tokens in a row. `auto` holds the examples, within the model's limit.
        micro_bsz: Samples in one forward pass on one device.
        epoch_steps: Updates in an epoch.
        workers: Threads that read batches ahead. With 0 the training loop reads them.
        val_fraction: The share of the corpus that is held out, if it has no validation files.
        val_tokens: The most tokens that are held out in this way.
        vocab_size: The number of token ids. 0 takes it from the tokenizer, the weights or a scan of the file.
        seed: Fixes the order of samples, and which records are held out. By default it is that of `seed_everything`.
        test_fraction: A further share, for `test`.
        mix: A weight for each entry of `path`: its share of the samples. By default the entries are joined.
        encoding: The encoding of text that is not UTF-8 and has no byte-order mark, such as cp1252.
        text_key: The field of a record that holds its text. By default `text`, or the only field with a string.
        prompt_template: The prompt of an example, with fields of the record in braces.
        answer_template: Its answer, which alone is scored.
        label_words: The word for each value of the answer's fields. Rows whose value maps to null are left out.
        pack: Fill each row with several examples or documents, none of which sees another. `auto` does so where
            that gives the same loss and saves time.
        pairs: Keep the chosen and the rejected answer of each preference pair, for DPO. A sample is then a pair.
        chat_template: A Jinja chat template in place of the tokenizer's: a file, a tokenizer's folder, or the template.
        end_token: The EOS token, which ends a document or an answer, where the tokenizer names none, or another.
        score_end: Whether the EOS token of an answer is scored too. Turn it off to test one-word answers.
        as_chat: Make each prompt and answer a user's and an assistant's message, in the chat template.
        ignore_keys: Keys of records and of their messages to leave out, such as those that the template cannot write.
        magic_prime: Draw the first so many windows in RWKV-LM's order, in place of the seeded one.
        overlong: What becomes of examples that are longer than `ctx_len`: `drop` or `truncate`. By default a few are
            left out, and more than a few stop the run.
        holdout: `hash` holds out records by a hash of their content, and `end` the last ones. Running text is always
            held out at its end.
        holdout_seed: The seed of that hash, where it should not be `seed`.
        reading: 1 reads files as version 0.2 did. A run that began then has it by itself.
        subset: For a data set of the hub that has several, the subset (config) to read.
        split: For a data set of the hub, the split to train on. By default `train`.
        prompts: Read each record as a prompt to sample from, with its fields. An objective that samples sets it.
    """

    def __init__(
        self,
        path: str | Path | list[str | Path] | None = None,
        val_path: str | Path | list[str | Path] | dict[str, str | Path | list[str | Path]] | None = None,
        format: str = "auto",
        tokenizer: str | Path | None = None,
        ctx_len: int | Literal["auto"] = DEFAULT_CTX_LEN,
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
        pack: bool | Literal["auto"] = False,
        pairs: bool = False,
        chat_template: str | None = None,
        end_token: str | None = None,
        score_end: bool = True,
        as_chat: bool = False,
        magic_prime: int | None = None,
        overlong: Literal["drop", "truncate"] | None = None,
        holdout: Literal["hash", "end"] = "hash",
        holdout_seed: int | None = None,
        reading: int = 2,
        ignore_keys: list[str] | None = None,
        subset: str | None = None,
        split: str | None = None,
        prompts: bool = False,
    ) -> None:
        if seed is None:
            seed = int(os.environ.get("PL_GLOBAL_SEED", 42))
        given = {name: value for name, value in locals().items() if name not in ("self", "__class__")}
        super().__init__()
        self.save_hyperparameters({name: _plain(value) for name, value in given.items()})
        self.settings = DataSettings.from_arguments(given)
        self.micro_bsz, self.epoch_steps, self.workers, self.seed = micro_bsz, epoch_steps, workers, seed
        self.rows_per_sample = self.settings.rows_per_sample
        self._corpus: Corpus | None = None
        self._splits: Splits | None = None
        self._row_format: RowFormat | None = None
        self._is_decided = False  # Whether the row format is final.
        self._cursor = SampleCursor()
        self._may_branch = self._branched = False
        self._overfit_batches = 0

    @classmethod
    def for_command(
        cls, arguments: Mapping[str, Any], revisions: Mapping[str, str] | None = None, **further: Any
    ) -> "TokenData":
        """`TokenData(**arguments)`, with the fields of `DataSettings` that a command works out and no user gives."""
        data = cls(**arguments)
        data.settings = replace(data.settings, hub=replace(data.settings.hub, revisions=revisions or {}), **further)
        return data

    @property
    def hparams_initial(self) -> MutableMapping[str, Any]:  # type: ignore[override]
        """What loggers get. Lightning merges it with the module's, which has a vocab_size and a ctx_len of its own."""
        return {"data": dict(super().hparams_initial)}

    # Opening.

    @property
    def corpus(self) -> Corpus:
        """The data, which is found, tokenized and split on first use. Of several processes, one does the work."""
        if self._corpus is None:
            require_positive(**{"data.micro_bsz": self.micro_bsz, "data.epoch_steps": self.epoch_steps})
            if self.workers < 0:
                raise UserError(f"data.workers must be at least 0, not {self.workers}.")
            self._corpus = Corpus(self.settings)
        return self._corpus

    def open(self) -> Splits:
        """The rows of each split. Until the row format is decided, `auto` goes by the data alone."""
        if self._splits is None:
            self._splits = Splits(self.corpus, self._row_format or choose_row_format(self.corpus))
            if self._splits.truncated:
                warnings.warn(self._splits.truncated_note, stacklevel=2)
        return self._splits

    def set_row_format(self, row_format: RowFormat) -> None:
        """Take this sequence length and packing, from `choose_row_format`. `setup` then chooses nothing."""
        if self._splits and self._splits.row_format != row_format:
            self._splits = None
        self._row_format, self._is_decided = row_format, True
        self.open()

    # Lightning's hooks.

    def prepare_data(self) -> None:
        self._suit_objective()
        _ = self.corpus

    def setup(self, stage: str | None = None) -> None:
        trainer = self.trainer
        self._suit_objective()
        if trainer and self.settings.auto_names and not self._is_decided:
            self._resolve_auto(trainer, training=stage == "fit")
        splits = self.open()
        if splits.dropped:
            warnings.warn(f"{splits.dropped_note}.", stacklevel=2)
        if trainer and stage == "fit":
            self._keep_updates_whole(trainer)
            self._check_validation(trainer, len(splits.val))

    def _suit_objective(self) -> None:
        """Read prompts if the Trainer's model samples. It may have been sized by the tokenizer, so that stays."""
        objective = getattr(self.trainer and self.trainer.lightning_module, "objective", None)
        if getattr(objective, "data_form", None) != "prompts" or self.settings.records.prompts:
            return
        weights = self.settings.weights
        if self._corpus and not weights:
            weights = WeightsVocabulary(self.tokenizer_record, self.vocab_size, None)
        self.settings = replace(self.settings, records=replace(self.settings.records, prompts=True), weights=weights)
        self._corpus = self._splits = None

    def _resolve_auto(self, trainer: Trainer, training: bool) -> None:
        """In a Trainer of the user's own, choose for its model. Only training makes the choice final."""
        model, step = trainer.lightning_module, None
        if training:
            samples_per_step = self.micro_bsz * trainer.accumulate_grad_batches * data_parallel_rank(trainer)[1]
            step = TrainingStep(model, self.micro_bsz, samples_per_step, trainer.strategy.root_device.type)
        self.set_row_format(choose_row_format(self.corpus, limit=model_limit(model), step=step))
        self._is_decided = training

    def _keep_updates_whole(self, trainer: Trainer) -> None:
        """Lightning's limits count micro-batches, and it makes a smaller update of what is left at an epoch's end."""
        accumulation = trainer.accumulate_grad_batches
        length = self.epoch_steps * accumulation
        self._overfit_batches = _limited(length, trainer.overfit_batches)  # type: ignore[attr-defined]
        count = _limited(length, trainer.limit_train_batches)
        whole = math.ceil(count / accumulation) * accumulation
        if count == whole or trainer.fast_dev_run:  # type: ignore[attr-defined]
            return
        if not self._overfit_batches:
            raise UserError(
                f"trainer.limit_train_batches gives {count} batches, and an update accumulates {accumulation}. "
                f"Use a multiple of that, such as {whole}, or shorten data.epoch_steps."
            )
        trainer.limit_train_batches = whole

    def _check_validation(self, trainer: Trainer, sets: int) -> None:
        if not sets:  # Lightning warns of a missing or empty loader, unless validation is turned off.
            trainer.limit_val_batches = 0
        elif not (trainer.fast_dev_run or self._overfit_batches):  # type: ignore[attr-defined]
            count = _limited(len(self.val_dataloader()), trainer.limit_val_batches)
            if 0 < count < sets:
                warnings.warn(f"trainer.limit_val_batches reaches only {count} of {sets} sets.", stacklevel=2)

    def train_dataloader(self) -> TrainLoader:
        sampler = Sampler(self.open(), self.seed)
        return TrainLoader(
            sampler, self.trainer, self._cursor, self.micro_bsz, self.epoch_steps, self.workers, self._overfit_batches
        )

    def val_dataloader(self) -> Any:
        return self._evaluation_loader("val")

    def test_dataloader(self) -> Any:
        return self._evaluation_loader("test")

    def _evaluation_loader(self, split: str) -> Any:
        if not self.open()[split]:
            return []  # No loaders, so Lightning skips the loop.
        rank, ranks = data_parallel_rank(self.trainer)
        network = getattr(self.trainer and self.trainer.lightning_module, "network", None)
        size, pads = self.micro_bsz, getattr(network, "is_compiled", False)
        if self.settings.records.prompts:  # Sampling is faster in large batches, and takes little memory.
            size, pads = size * (self.trainer.accumulate_grad_batches if self.trainer else 1), False
        return EvaluationLoader(self.open(), split, size, rank, ranks, pads, self.seed)

    # Checkpoints.

    def branch(self) -> None:
        """Let a checkpoint of other data load. This data then starts at its first sample."""
        self._may_branch = True

    def step_back(self) -> None:
        """Let a checkpoint count the latest training batch as unread."""
        self._cursor.step_back()

    def state_dict(self) -> dict[str, Any]:
        return {
            **self._cursor.state_dict(),
            "fingerprint": self.fingerprint,
            "date": self.tokenizer.date if self.tokenizer else None,
            "branched": self._branched,
            "revisions": self.corpus.revisions,
            **rules_of(self.settings),
            "auto": self.auto_values | {"data": self.open().unpacked_fingerprint},
        }

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self._take_rules_and_row_format(state_dict)
        if state_dict.get("fingerprint", self.fingerprint) == self.fingerprint:
            if self.tokenizer and state_dict.get("date", self.tokenizer.date) != self.tokenizer.date:
                self.settings = replace(self.settings, date=state_dict["date"])
                self._corpus = self._splits = None
            self._branched = state_dict.get("branched", False)
            self._cursor.load_state_dict(state_dict)
        elif self._may_branch:
            self._branched = True
            self._cursor.restart()
        elif self.trainer is None or self.trainer.state.fn == "fit":  # A checkpoint may be scored on any data.
            remedy = "To start a new run from its weights, use --weights, or `lm_modules.load` in Python."
            if "reading" not in state_dict:
                remedy = changed_reading_note(self.corpus) or remedy
            raise UserError(
                "The checkpoint was trained on other data: the content, the tokenizer, the split or data.pack differs. "
                + remedy
            )

    def _take_rules_and_row_format(self, state: dict[str, Any]) -> None:
        """If this is the checkpoint's data, a run keeps the defaults and the `auto` values that it began with."""
        revisions = state.get("revisions", {})
        if not self._may_branch and any(revisions.get(name, now) != now for name, now in self.corpus.revisions.items()):
            self.settings = replace(self.settings, hub=replace(self.settings.hub, revisions=revisions))
            self._corpus = self._splits = None
        if not self._may_branch:
            reopened = reopen_as_saved(self.settings, self._row_format, state)
            if reopened:
                self.settings, self._corpus, self._splits = reopened.settings, reopened, None
        stored = state.get("auto", {})
        if self.settings.auto_names and stored.get("data") == self.open().unpacked_fingerprint:
            values = self.auto_values | stored
            self.set_row_format(choose_row_format(self.corpus, limit=self.row_format.limit, stored=values))

    # What the model, the callbacks and the commands ask of the data.

    @property
    def row_format(self) -> RowFormat:
        return self.open().row_format

    @property
    def auto_values(self) -> dict[str, Any]:
        """The value of each setting that was given as `auto`."""
        return {name: getattr(self.row_format, name) for name in self.settings.auto_names}

    @property
    def ctx_len(self) -> int:
        """The sequence length, also where it is chosen."""
        settings = self.settings
        if settings.ctx_len != "auto" and not settings.hold_every_example:
            return settings.ctx_len
        if settings.paths:
            return self.row_format.ctx_len
        if settings.limit:  # A dry run may have no data.
            return min(DEFAULT_CTX_LEN, settings.limit.tokens)
        return DEFAULT_CTX_LEN

    @property
    def vocab_size(self) -> int:
        return self.corpus.vocab_size

    @property
    def tokenizer(self) -> Tokenizer | None:
        return self.corpus.tokenizer

    @property
    def tokenizer_record(self) -> dict[str, Any] | None:
        return self.tokenizer.record() if self.tokenizer else None

    @property
    def tokenizer_note(self) -> str:
        """What to tell the user if the tokenizer is a guess, and otherwise empty."""
        return self.corpus.contents.tokenizer_note

    @property
    def samples_per_pass(self) -> int:
        """The windows, examples, packed rows or pairs of the training split."""
        return self.open().samples_per_pass

    @property
    def tokens_per_sample(self) -> int:
        """What the logs count for a sample. The mean length of examples, unlike their padding, suits any batch size."""
        return self.open().tokens_per_sample

    @property
    def has_answers(self) -> bool:
        """Whether every example has an answer, and none is a plain document."""
        return self.open().has_answers

    @property
    def fingerprint(self) -> str:
        """Changes with the content, the tokenizer, the split and the packing, and with nothing else."""
        return self.open().fingerprint

    def token_counts(self) -> tuple[np.ndarray, np.ndarray]:
        """How often each id is a scored target, and how often an input, in the training split or a sample of it."""
        return self.open().token_counts()

    def describe(self) -> str:
        """The data's lines in the start-up summary."""
        return self.open().describe()

    def derived_metrics(self, row: Mapping[str, float]) -> dict[str, float]:
        """From `tokens`, the passes over the corpus. From each loss, the bits per byte and per character."""
        derived = {}
        if "tokens" in row and self.samples_per_pass:
            samples = row["tokens"] / self.tokens_per_sample
            if self._branched:  # The run's tokens then include those of other data.
                samples = self._cursor.sample or 0
            derived["passes"] = samples / self.samples_per_pass
        for key, loss in row.items():
            match = _LOSS_KEY.fullmatch(key)
            if not match:
                continue
            sizes = self.open().text_per_target(match["split"], match["set"])
            for unit, size in zip(("bpb", "bpc"), sizes, strict=True):
                if size:
                    derived[match["prefix"] + unit] = loss / math.log(2) / size
        return derived


def _limited(batches: int, limit: float) -> int:
    """What one of Lightning's limits, a count or a fraction, leaves of a loader's batches."""
    return min(limit, batches) if isinstance(limit, int) else int(limit * batches)


def _plain(value: Any) -> Any:
    """A setting as plain data, which a checkpoint can hold without code, and with no secret in a URL."""
    if isinstance(value, Mapping):
        return {label_key(key): _plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_plain(item) for item in value]
    if isinstance(value, np.generic | np.ndarray):
        return value.tolist()
    if value is None or isinstance(value, int | float):
        return value
    return short_url(str(value))

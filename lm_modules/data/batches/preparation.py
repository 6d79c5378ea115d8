"""From files to tokens: recognise the files, get their tokenizer, and tokenize the text once, into the cache."""

import hashlib
import math
from array import array
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from dataclasses import asdict, replace
from functools import partial
from itertools import chain, product
from pathlib import Path
from typing import Any

import numpy as np

from ...errors import UserError
from ..examples.encoder import CorpusEncoder, training_texts
from ..examples.settings import RecordSettings
from ..files.cache import CacheEntry, content_hash, digest
from ..files.formats import recognise
from ..files.locate import SplitFiles
from ..files.source import Source, is_legacy_encoding, progress_bar
from ..files.stream import DocumentStarts, TokenFile
from ..files.token_files import read_meta, sibling
from ..tokenizers import Tokenizer, from_record, read_json
from ..tokenizers.builtin import ByteTokenizer, CharTokenizer, code_points
from ..tokenizers.choice import bpe_size, choose_tokenizer, reads_any_bytes
from ..tokenizers.huggingface import train_bpe
from .holdout import held_out_counts, held_out_keys, holds_out_by_hash
from .settings import DataSettings

META_SUFFIX = ".meta.json"  # What `prepare` writes beside binidx.
META_VERSION = 1
_SCAN_LIMIT = 10**9  # Bytes of token files that are scanned for their largest id.
_LARGEST_ID = 1 << 24  # A scan that finds a higher id has met something other than tokens.

# The files of a cache entry beside `tokens`, with their types. Entries that users have stored fix the names.
_ARRAYS = {
    "ends": "<i8",  # For each document or example, where it ends,
    "keys": "<u8",  # and the hash of its record's content.
    "scored": "?",  # The loss mask: a flag for each token of the examples.
    "answers": "<i8",  # For each example, where its first answer starts,
    "joined": "?",  # and whether it comes from the same record as the one before.
}
_PROMPT_ARRAYS = {"records": "u1", "record_ends": "<i8"}  # Those of `StoredRecords`.


class Contents:
    """What the files of a run hold, and their tokenizer.

    Args:
        corpora: The files of each corpus of a mix.
        val_files: Those of `data.val_path`.
        settings: The data's settings.

    Attributes:
        token_files: The files that hold token ids.
        sources: The files, or members of archives, that have yet to be tokenized.
        with_answers: Those of the sources that hold prompts and answers.
        tokenizer: With the run's added tokens and chat format. None for token files that name none.
        tokenizer_note: What to tell the user if the tokenizer is a guess.
        unseen_by_bpe: For a BPE that was trained here, how much it did not see at the end of each corpus. The keys are
            (the corpus's number, whether it is of answers). Answers count in records, and documents in bytes.
    """

    def __init__(self, corpora: Sequence[SplitFiles], val_files: Sequence[Path], settings: DataSettings) -> None:
        self._corpora, self._settings = corpora, settings
        self._stored: dict[str, Tokenizer] = {}  # The tokenizers beside the token files.
        self._listed_size = 0  # The `vocab_size` in nanoGPT's `meta.pkl`.
        any_bytes = reads_any_bytes(settings.tokenizer, settings.weights)
        self._items: dict[Path, list[Source | TokenFile]] = {}
        for path in chain(*(files.all for files in corpora), val_files):
            found = recognise(path, settings.format, settings.encoding, any_bytes, settings.records.reading)
            self._items[path] = [self._with_metadata(item) if isinstance(item, TokenFile) else item for item in found]
        items = list(chain.from_iterable(self._items.values()))
        self.token_files = [item for item in items if isinstance(item, TokenFile)]
        self.sources = [item for item in items if isinstance(item, Source)]

        records = settings.records
        answered = [source for source in self.sources if records.has_answers(source)]
        self.with_answers = set(answered)
        plain = [item.path for item in items if item not in self.with_answers]
        if plain and records.prompts:
            raise UserError(f"data.prompts needs text or records, and {plain[0]} holds tokens.")
        if plain and (records.pairs or (records.answer_template and not answered)):
            setting = "pairs" if records.pairs else "answer_template"
            raise UserError(f"data.{setting} is set, but {plain[0]} holds plain documents.")

        self.unseen_by_bpe: dict[tuple[int, bool], int] = {}
        name, weights = settings.tokenizer, settings.weights
        if bpe_size(name) and self.token_files and not weights:
            raise UserError(f"data.tokenizer is {name}, but {self.token_files[0].path} holds tokens. Leave it out.")
        required = bool(self.sources or records.chat_template or records.end_token or settings.added_tokens)
        make = None if self.token_files else self._make_tokenizer
        choice = choose_tokenizer(name, weights, required=required, stored=self._stored, make=make)
        tokenizer = choice.tokenizer and choice.tokenizer.with_tokens(settings.added_tokens)
        self.vocab_size, self.tokenizer_note = self._vocab_size(tokenizer), choice.note
        self.tokenizer = tokenizer and records.configure_tokenizer(tokenizer, answered, settings.date)

    def _vocab_size(self, tokenizer: Tokenizer | None) -> int:
        """The number of ids that the model needs."""
        given, weights = self._settings.vocab_size, self._settings.weights
        size = tokenizer.vocab_size if tokenizer else 0
        if weights and given not in (0, weights.vocab_size):
            raise UserError(f"data.vocab_size is {given}, and the weights have {weights.vocab_size}. Leave it out.")
        if weights:  # The model grows by any added tokens.
            return max(weights.vocab_size, size)
        if 0 < given < size:
            raise UserError(f"The tokenizer has {size} ids, more than vocab_size, {given}. Leave vocab_size out.")
        if tokenizer:
            size = math.ceil(size / tokenizer.pad_to) * tokenizer.pad_to
        return given or max(self._listed_size, size) or _scan_vocab_size(self.token_files)

    def of_kind(self, paths: Sequence[Path], answers: bool) -> list[Any]:
        """What these files hold of examples with answers, or else of documents and tokens."""
        items = chain.from_iterable(self._items[path] for path in paths)
        return [item for item in items if (item in self.with_answers) == answers]

    def _with_metadata(self, file: TokenFile) -> TokenFile:
        """Read what `prepare` or nanoGPT left beside a token file, and note any tokenizer that it has."""
        path = file.path.with_suffix(META_SUFFIX)
        meta = read_json(path) if path.is_file() else {}
        if "format_version" in meta and "tokenizer" in meta:
            if meta["format_version"] != META_VERSION:
                raise UserError(f"{path} was written by a newer lm-modules. Upgrade, or prepare the data again.")
            if meta.get("tokens") != file.count:
                raise UserError(f"{path} describes other tokens than {file.path.name}. Prepare it again, or delete it.")
            if all(known.record() != meta["tokenizer"] for known in self._stored.values()):  # Shards share one.
                self._stored[f"the tokenizer of {file.path}"] = from_record(meta["tokenizer"])
            return replace(file, scale=tuple(meta.get("scale", file.scale)))

        pickled, is_binidx = sibling(file.path, "meta.pkl"), sibling(file.path, file.path.stem + ".idx")
        if pickled and not is_binidx:
            meta = read_meta(pickled)
            self._listed_size = max(self._listed_size, meta.get("vocab_size", 0))
            table = CharTokenizer.from_table(meta.get("itos"))
            if table:
                self._stored[str(pickled)] = table
        return file

    def _make_tokenizer(self) -> Tokenizer:
        """A BPE that is trained on the training split only, or else a character table. Both are cached."""
        settings, size = self._settings, bpe_size(self._settings.tokenizer)
        if size is None:
            return _character_table(self.sources, settings.records)
        parts = {}
        for number, answers in product(range(len(self._corpora)), (False, True)):
            sources = self.of_kind(self._corpora[number].train, answers)
            if sources:
                parts[number, answers] = sources

        def build(_: Path) -> dict[str, Any]:
            unseen: list[int] = []
            texts = (self._bpe_texts(*part, sources, unseen) for part, sources in parts.items())
            return {"record": train_bpe(chain.from_iterable(texts), size).record(), "unseen": unseen}

        contents = [content_key(sources, settings.records) for sources in parts.values()]
        shares = [held_out_counts(settings, files, 10**9) for files in self._corpora]
        key: list[Any] = [settings.tokenizer, list(parts), contents, shares]
        if any(holds_out_by_hash(settings, sources) for sources in parts.values()):
            key.append(settings.holdout_seed)
        trained = CacheEntry("tokenizers", digest(*key), build).summary
        self.unseen_by_bpe = dict(zip(parts, trained["unseen"], strict=True))
        return from_record(trained["record"])

    def _bpe_texts(self, number: int, answers: bool, sources: list[Source], unseen: list[int]) -> Iterator[str]:
        """The texts of one corpus that will not be held out. How much is left out at its end is appended to `unseen`.

        The end is held out in tokens, which do not exist yet. So that share of the text is left out here, and `Corpus`
        then holds out no more than that text.
        """
        settings, files = self._settings, self._corpora[number]
        keys, size_left = array("Q"), 0
        for key, record in training_texts(sources, settings.records, "Measuring"):
            keys.append(key)
            size_left += _record_size(record, answers)
        held_out: set[int] = set()
        if holds_out_by_hash(settings, sources):
            held_out.update(*(part.tolist() for part in held_out_keys(settings, files, np.asarray(keys), answers)))
        end = 0 if held_out else sum(held_out_counts(settings, files, size_left))
        unseen.append(end)
        size_left -= end
        for key, record in training_texts(sources, settings.records, "Training the tokenizer"):
            size = _record_size(record, answers)
            if size > size_left:
                if not answers:
                    yield "".join(record).encode(errors="ignore")[:size_left].decode(errors="ignore")
                return
            if key not in held_out:
                yield from record
            size_left -= size


def _record_size(record: list[str], answers: bool) -> int:
    """1 for a record with answers, and the bytes of a document. The last text of a record only marks its end."""
    has_text = any(record[:-1])
    if answers:
        return int(has_text)
    if len(record) > 1 and not has_text:
        return 0
    return len("".join(record).encode(errors="ignore"))  # Tokenizing refuses lone surrogates later, with their line.


def _character_table(sources: Sequence[Source], records: RecordSettings) -> CharTokenizer:
    """Every character of the sources, in code-point order, as RWKV-LM and nanoGPT number them."""

    def build(_: Path) -> dict[str, Any]:
        seen = np.zeros(0x110000, bool)
        for _key, record in training_texts(sources, records, "Listing characters"):
            seen[code_points("".join(record))] = True
        seen[0xD800:0xE000] = False  # Surrogates.
        return {"chars": "".join(map(chr, np.flatnonzero(seen)))}

    chars = CacheEntry("characters", content_key(sources, records), build).summary["chars"]
    if not chars:
        raise UserError(f"{sources[0]} is empty: it holds no text.")
    return CharTokenizer(chars)


def _scan_vocab_size(files: Sequence[TokenFile]) -> int:
    """The largest id in token files, plus one."""
    size = sum(file.count * file.dtype.itemsize for file in files)
    if size >= _SCAN_LIMIT:
        raise UserError(
            f"{files[0].path} names no tokenizer, and {size / 1e9:.1f} GB is too much to scan for the largest id. "
            "Set data.tokenizer, or data.vocab_size (50304 for GPT-2, 65536 for World)."
        )
    largest = 0
    for file in files:
        if file.count:
            tokens = np.memmap(file.path, file.dtype, "r", file.offset, file.count)  # Ours would not read ahead.
            file.check_ids(tokens, 0, _LARGEST_ID)
            largest = max(largest, int(tokens.max()))
    return largest + 1


class CachedTokens:
    """The cache entry with the tokens of some sources, which are all documents, or with `answers` all examples."""

    def __init__(self, sources: Sequence[Source], records: RecordSettings, tokenizer: Tokenizer, answers: bool) -> None:
        key: list[Any] = [content_key(sources, records), tokenizer.record()]
        if tokenizer.start_ids:
            key.append(1)  # Unlike the entries of version 0.1, which could give a text two BOS tokens.
        build = partial(
            tokenize_into, sources=sources, records=records, tokenizer=tokenizer, answers=answers, binidx=False
        )
        self._entry = CacheEntry("tokens", digest(*key), build)
        self.summary = self._entry.summary
        self.tokens = replace(
            self.array("tokens"),
            scale=tuple(self.summary["scale"]),
            digest=self.summary["digest"],
            document_starts=DocumentStarts(self.array("ends")),
        )

    def array(self, name: str) -> TokenFile:
        """`tokens`, or one of `_ARRAYS` or `_PROMPT_ARRAYS`."""
        dtype = (_ARRAYS | _PROMPT_ARRAYS).get(name) or self.summary["dtype"]
        return TokenFile.from_cache(self._entry, name, np.dtype(dtype))


def content_key(sources: Sequence[Source], records: RecordSettings) -> str:
    """A hash of the sources and of how they are read. Users' caches and fingerprints depend on its exact value."""
    hashes = {path: content_hash(path) for path in {source.path for source in sources}}
    files = [(hashes[source.path], source.member, source.format, source.encoding) for source in sources]
    is_plain_text = all(source.format == "text" and not is_legacy_encoding(source.encoding) for source in sources)
    if is_plain_text and not records.prompts:
        # The key of version 0.1, whose entries for plain text still hold.
        return digest(files, dict.fromkeys(("text_key", "prompt_template", "answer_template", "label_words")))
    settings = asdict(records)
    reading, ignored = settings.pop("reading"), settings.pop("ignore_keys")
    if not records.prompts:
        del settings["prompts"]
    return digest(files, settings, reading, *ignored)


def tokenize_into(
    folder: Path, sources: Sequence[Source], records: RecordSettings, tokenizer: Tokenizer, answers: bool, binidx: bool
) -> dict[str, Any]:
    """Write the files of a cache entry, and return its summary.

    For `binidx`, the last text ends with EOS like the others, and a token has the two bytes or more that RWKV-LM needs.
    """
    dtype = np.dtype("<u2" if tokenizer.vocab_size <= 1 << 16 else "<i4")
    if tokenizer.vocab_size <= 1 << 8 and not binidx:
        dtype = np.dtype("u1")
    encoder = CorpusEncoder(tokenizer, records)
    codes = _ARRAYS | _PROMPT_ARRAYS if records.prompts else _ARRAYS
    types = {"tokens": dtype} | {name: np.dtype(code) for name, code in codes.items()}
    hashers = {name: hashlib.sha256() for name in ("tokens", "scored", "records") if name in types}
    token_count = document_count = 0
    spelled = np.zeros(2, np.int64)  # The bytes and characters that the scored tokens decode to.
    with ExitStack() as stack, progress_bar(sources, "Tokenizing") as tracked:
        files = {name: stack.enter_context((folder / name).open("wb")) for name in types}
        if records.prompts:
            blocks = encoder.prompts(tracked)
        else:
            blocks = encoder.examples(tracked) if answers else encoder.documents(tracked, close_last=binidx)
        for block in blocks:
            arrays = {"tokens": block.tokens, "ends": token_count + np.array(block.ends, "<i8"), "keys": block.keys}
            scored_tokens = block.tokens
            if block.loss_mask is not None:
                arrays |= {"scored": block.loss_mask, "answers": block.answer_starts, "joined": block.same_record}
                scored_tokens = block.tokens[block.loss_mask]
            if block.records:
                arrays["records"] = np.frombuffer(b"".join(block.records), np.uint8)
                arrays["record_ends"] = files["records"].tell() + np.cumsum(list(map(len, block.records)))
            for name, values in arrays.items():
                content = np.asarray(values, types[name]).data
                files[name].write(content)
                if name in hashers:
                    hashers[name].update(content)
            spelled += tokenizer.measure(scored_tokens)
            token_count += len(block.tokens)
            document_count += len(block.ends)
    chars = encoder.bytes if isinstance(tokenizer, ByteTokenizer) else encoder.chars
    return {
        "dtype": dtype.str,
        "tokens": token_count,
        "documents": document_count,
        "bytes": encoder.bytes,
        "left_out": encoder.left_out,
        "notes": encoder.notes,
        "warnings": encoder.reader.warnings,
        "scale": (np.array([encoder.bytes, chars]) / np.maximum(spelled, 1)).tolist(),
        "digest": digest(*(hasher.hexdigest() for hasher in hashers.values())),
        "fields": list(encoder.reader.field_names) if records.prompts else [],
    }

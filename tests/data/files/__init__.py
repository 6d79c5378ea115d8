"""For all tests of data: writers of the formats that users bring, and short ways to read them back."""

import io
import json
import struct
import zipfile

import numpy as np

from lm_modules import TokenData


def write(path, content):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content.encode() if isinstance(content, str) else content)
    return path


def jsonl(records):
    return "".join(json.dumps(record, ensure_ascii=False) + "\n" for record in records)


def zipped(content, **others):
    archive = io.BytesIO()
    with zipfile.ZipFile(archive, "w", zipfile.ZIP_DEFLATED) as file:
        for name, member in {"corpus": content, **others}.items():
            file.writestr(name, member)
    return archive.getvalue()


def zipf_tokens(count, vocab_size, seed=0):
    """Ids with the skew of real text."""
    weights = 1 / np.arange(1, vocab_size + 1)
    return np.random.default_rng(seed).choice(vocab_size, count, p=weights / weights.sum())


def write_numpy(path, array):
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("wb") as file:
        np.save(file, array)
    return path


def write_binidx(prefix, documents, dtype="<u2", code=8, modes=False):
    lengths = np.array([len(document) for document in documents], "<i4")
    offsets = (lengths.cumsum() - lengths).astype("<i8") * np.dtype(dtype).itemsize
    header = b"MMIDIDX\0\0" + struct.pack("<QBQQ", 1, code, len(lengths), len(lengths) + 1)
    starts = np.arange(len(lengths) + 1, dtype="<i8")
    index = header + lengths.tobytes() + offsets.tobytes() + starts.tobytes() + bytes(len(lengths) * modes)
    write(prefix.with_suffix(".idx"), index)
    write(prefix.with_suffix(".bin"), np.concatenate(documents).astype(dtype).tobytes())
    return prefix


def read_binidx(prefix):
    """The documents, as Megatron's reader finds them."""
    index, content = prefix.with_suffix(".idx").read_bytes(), prefix.with_suffix(".bin").read_bytes()
    magic, version, code, sequences, documents = struct.unpack_from("<9sQBQQ", index)
    assert (magic, version, len(index)) == (b"MMIDIDX\0\0", 1, 34 + 12 * sequences + 8 * documents)
    lengths = np.frombuffer(index, "<i4", sequences, 34)
    offsets = np.frombuffer(index, "<i8", sequences, 34 + 4 * sequences)
    starts = np.frombuffer(index, "<i8", documents, 34 + 12 * sequences)
    dtype = {4: "<i4", 8: "<u2"}[code]
    runs = [np.frombuffer(content, dtype, n, offset).tolist() for n, offset in zip(lengths, offsets, strict=True)]
    return [sum(runs[first:stop], []) for first, stop in zip(starts, starts[1:], strict=False)]


def write_llmc(path, tokens, wide=False):
    header = np.zeros(256, "<i4")
    header[:3] = (20240801, 7, len(tokens)) if wide else (20240520, 1, len(tokens))
    return write(path, header.tobytes() + tokens.astype("<u4" if wide else "<u2").tobytes())


def scoring(path, **settings):
    """The opened data, with all of `path` as its validation split."""
    data = TokenData.for_command({"path": path, **settings}, score_all=True)
    data.open()
    return data


def served(loader):
    """The tokens that an evaluation loader serves: its first input, then every target."""
    batches = list(loader)
    return [int(batches[0][0][0, 0])] + [token for _, targets in batches for token in targets[targets >= 0].tolist()]


def tokens_of(path, **settings):
    return served(scoring(path, **settings).val_dataloader())


def text_of(path, **settings):
    data = scoring(path, **settings)
    return data.tokenizer.decode(served(data.val_dataloader()))


def batches_of(data, count):
    batches = zip(range(count), data.train_dataloader(), strict=False)
    return [(inputs.tolist(), targets.tolist()) for _, (inputs, targets) in batches]

import os
import pickle
import random
import re

import numpy as np
import pytest

from lm_modules import TokenData
from lm_modules.data.tokenizers.choice import WeightsVocabulary
from lm_modules.errors import UserError
from tests.data.files import batches_of, scoring, tokens_of, write, write_binidx, write_llmc, write_numpy, zipf_tokens

TOKENS = zipf_tokens(5000, 200)
WIDE = zipf_tokens(5000, 50257)


def test_the_same_tokens_in_every_format_give_the_same_batches(tmp_path):
    documents = np.array_split(TOKENS, 7)
    for i, shard in enumerate(np.array_split(TOKENS, 12)):
        write_llmc(tmp_path / "shards" / f"part_{i}.bin", shard)
    types = {1: "u1", 3: "<i2", 4: "<i4", 5: "<i8", 8: "<u2"}
    forms = [
        *({"path": write_numpy(tmp_path / f"{t[1:]}.npy", TOKENS.astype(t))} for t in ("|u1", ">u2", "<i4", "<u8")),
        *({"path": write_binidx(tmp_path / f"b{code}", documents, t, code)} for code, t in types.items()),
        *(
            {"path": write(tmp_path / f"{t}.bin", TOKENS.astype(t).tobytes()), "format": t}
            for t in ("uint8", "uint16", "uint32")
        ),
        {"path": write_numpy(tmp_path / "no extension", TOKENS.reshape(50, 100))},
        {"path": write_numpy(tmp_path / "ÉTÉ.NPY", TOKENS), "format": "numpy"},
        {"path": write_binidx(tmp_path / "megatron", documents, modes=True), "format": "binidx"},
        {"path": tmp_path / "b8.bin"},
        {"path": tmp_path / "b8.idx"},
        {"path": write_llmc(tmp_path / "llmc.bin", TOKENS), "format": "uint16"},
        {"path": write_llmc(tmp_path / "llmc32.bin", TOKENS, wide=True)},
        {"path": tmp_path / "shards"},
        {"path": tmp_path / "shards" / "part_*.bin"},
        {"path": [write_numpy(tmp_path / "z.npy", TOKENS[:99]), write_llmc(tmp_path / "a.bin", TOKENS[99:])]},
        {"path": write(tmp_path / "bytes.txt", TOKENS.astype("u1").tobytes()), "tokenizer": "byte"},
    ]
    expected = batches_of(TokenData(**forms[0], ctx_len=24, micro_bsz=5), 60)
    for form in forms:
        assert batches_of(TokenData(**form, ctx_len=24, micro_bsz=5), 60) == expected, form
        assert tokens_of(**form, ctx_len=24) == TOKENS.tolist(), form


def nanogpt_folder(folder, dtype="<u2"):
    chars = [chr(0x100 + i) for i in range(200)]
    meta = {"vocab_size": 200, "itos": dict(enumerate(chars)), "stoi": {c: i for i, c in enumerate(chars)}}
    write(folder / "meta.pkl", pickle.dumps(meta))
    write(folder / "train.bin", TOKENS[:4000].astype(dtype).tobytes())
    write(folder / "val.bin", TOKENS[4000:].astype(dtype).tobytes())
    for stray in ("input.txt", "prepare.py", "readme.md", ".DS_Store"):
        write(folder / stray, "not the corpus")
    return folder


@pytest.mark.parametrize("dtype", ["<u2", "u1"])
def test_a_nanogpt_folder_needs_no_setting(tmp_path, dtype):
    data = TokenData(nanogpt_folder(tmp_path, dtype), ctx_len=1000, tokenizer="char")
    assert (data.open().train[0].tokens, data.vocab_size, data.tokenizer.decode([0, 1])) == (4000, 200, "Āā")
    assert next(iter(data.val_dataloader()))[1][0, :999].tolist() == TOKENS[4001:].tolist()


def test_a_raw_file_alone_asks_for_its_width(tmp_path):
    with pytest.raises(UserError, match="raw.bin does not record the width.*data.format.*look like uint16"):
        scoring(write(tmp_path / "raw.bin", WIDE.astype("<u2").tobytes()))


def test_the_wrong_width_is_never_silent(tmp_path, manual):
    rng = np.random.default_rng(0)
    text = np.frombuffer(manual.encode(), "u1")[:4000]
    narrow = [text, TOKENS, rng.integers(65, size=4000), np.arange(4000) % 200]
    wide = [WIDE, TOKENS[:40], rng.integers(50257, size=9000), rng.integers(1000, size=4000), np.arange(4000)]
    cases = [(tokens, "uint8", "uint16") for tokens in narrow] + [(tokens, "uint16", "uint8") for tokens in wide]
    for i, (tokens, right, wrong) in enumerate([*cases, (WIDE, "uint32", "uint16"), (WIDE, "uint16", "uint32")]):
        path = write(tmp_path / f"{i}.bin", tokens.astype(right).tobytes())
        assert tokens_of(path, format=right) == tokens.tolist()
        with pytest.raises(UserError, match=f"{i}.bin is to be read as {wrong}.*data.format to {right}"):
            scoring(path, format=wrong)
    with pytest.raises(UserError, match="3,999 bytes.*no whole number of uint16"):
        scoring(write(tmp_path / "odd.bin", text[1:].tobytes()), format="uint16")
    with pytest.raises(UserError, match="binidx file of uint16, but data.format is uint8"):
        scoring(write_binidx(tmp_path / "pair", [WIDE]), format="uint8")


@pytest.mark.parametrize("seed", range(5))
def test_the_right_width_is_never_refused(tmp_path, seed):
    rng = random.Random(seed)
    for i in range(30):
        name, limit = rng.choice([("uint8", 256), ("uint16", 65536), ("uint32", 200_000)])
        count, size = int(2 ** rng.uniform(5, 15)), rng.choice([2, 65, limit, rng.randrange(2, limit)])
        forms = [
            zipf_tokens(count, size, i),
            np.random.default_rng(i).integers(size, size=count),
            np.arange(count) % size,
        ]
        path = write(tmp_path / f"{i}.bin", rng.choice(forms).astype(name).tobytes())
        assert scoring(path, format=name).open().val[0].tokens == count


@pytest.mark.parametrize(("bad", "fault"), [(300, "beyond the vocabulary of 200"), (-1, "negative")])
def test_a_bad_id_is_named_with_its_file_and_position(tmp_path, bad, fault):
    tokens = TOKENS.copy()
    tokens[1234] = bad
    paths = [write_numpy(tmp_path / "good.npy", TOKENS), write_numpy(tmp_path / "bad.npy", tokens)]
    with pytest.raises(UserError, match=f"bad.npy, position 1234: the token id {bad} is {fault}"):
        TokenData(paths, vocab_size=200).open()


def test_a_large_file_is_not_scanned_and_its_ids_are_checked_in_the_batch(tmp_path):
    tokens = np.resize(WIDE, 100_000).astype("<u2")
    tokens[50_001] = 60_000  # Between the first two sampled blocks.
    path = write(tmp_path / "large.bin", tokens.tobytes())
    os.truncate(path, 2 * 10**9)
    with pytest.raises(UserError, match="2.0 GB is too much to scan.*data.vocab_size"):
        TokenData(path, format="uint16").open()
    os.truncate(path, 4 * 10**7)  # The fingerprint reads all of it.
    data = scoring(path, format="uint16", vocab_size=50304)
    with pytest.raises(UserError, match="large.bin, position 50001: the token id 60000"):
        list(zip(range(5), data.val_dataloader(), strict=False))
    assert TokenData(path, format="uint16", vocab_size=50304).open().train[0].tokens == 2 * 10**7 - 10**6


def test_the_vocabulary_comes_from_the_tokenizer_the_weights_or_a_scan(tmp_path):
    path = write_numpy(tmp_path / "a.npy", TOKENS)
    assert TokenData(path).vocab_size == TOKENS.max() + 1
    assert TokenData(path, write_numpy(tmp_path / "v.npy", np.array([1, 777]))).vocab_size == 778
    assert TokenData(path, tokenizer="byte").vocab_size == 256
    assert TokenData(path, tokenizer="world").vocab_size == 65536
    data = TokenData.for_command({"path": path}, weights=WeightsVocabulary(None, 320))
    assert (data.vocab_size, data.tokenizer) == (320, None)


def patched(path, position, content):
    old = path.read_bytes()
    write(path, old[:position] + content + old[position + len(content) :])


@pytest.mark.parametrize(
    ("position", "content", "message"),
    [
        (0, b"TNTIDX\0\0", "older TNTIDX format"),
        (0, b"x", "not a binidx index"),
        (9, b"\2", "version 2 at byte 9"),
        (17, b"\6", "floats"),
        (17, b"\4", "damaged at sequence 1"),
        (18, b"\xff" * 8, "truncated or damaged"),
        (34 + 4, b"\1", "damaged at sequence 2"),
        (34 + 4 * 4, b"\1", "disagrees with .*a.bin"),
        (34 + 4 * 5, b"\2", "damaged at sequence 0"),
    ],
)
def test_a_damaged_index(tmp_path, position, content, message):
    prefix = write_binidx(tmp_path / "a", np.split(TOKENS, 5))
    patched(tmp_path / "a.idx", position, content)
    with pytest.raises(UserError, match=f"a.idx.*{message}"):
        scoring(prefix)


@pytest.mark.parametrize("seed", range(3))
def test_a_cut_file_is_refused_and_a_changed_header_never_misread(tmp_path, seed):
    rng = random.Random(seed)
    write_binidx(tmp_path / "a", np.split(TOKENS, 5))
    headers = {
        tmp_path / "a.bin": 0,
        tmp_path / "a.idx": 34 + 12 * 5,
        write_numpy(tmp_path / "b.npy", TOKENS.astype("<u2")): 128,
        write_llmc(tmp_path / "c.bin", TOKENS): 12,
    }
    for path, header in headers.items():
        whole = path.read_bytes()
        for size in [0, 3, len(whole) - 1, *(rng.randrange(len(whole)) for _ in range(8))]:
            with pytest.raises(UserError, match=re.escape(path.name)):
                scoring(write(path, whole[:size]))
        for _ in range(40 * bool(header)):
            patched(write(path, whole), rng.randrange(header), bytes([rng.randrange(256)]))
            try:
                assert tokens_of(path, vocab_size=200) == TOKENS.tolist()
            except UserError as error:
                assert str(path.with_suffix("")) in str(error)
        write(path, whole)


class Touch:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return open, (str(self.path), "w")


def test_no_file_runs_code(tmp_path):
    trap = Touch(tmp_path / "ran")
    with pytest.raises(UserError, match="holds object values"):
        scoring(write_numpy(tmp_path / "a.npy", np.array([trap])))
    write(nanogpt_folder(tmp_path / "folder") / "meta.pkl", pickle.dumps({"itos": trap}))
    with pytest.raises(UserError, match="meta.pkl.*no code is loaded"):
        scoring(tmp_path / "folder")
    assert not trap.path.exists()


def test_other_arrays_are_refused(tmp_path):
    with pytest.raises(UserError, match="a.npy holds float32"):
        scoring(write_numpy(tmp_path / "a.npy", TOKENS.astype("f4")))
    with pytest.raises(UserError, match="b.npy is empty"):
        scoring(write_numpy(tmp_path / "b.npy", TOKENS[:0]))
    with pytest.raises(UserError, match="column by column"):
        scoring(write_numpy(tmp_path / "c.npy", TOKENS.reshape(50, 100).T))
    np.savez(tmp_path / "d.npz", tokens=TOKENS)
    with pytest.raises(UserError, match="d.npz.*unpack"):
        scoring(tmp_path / "d.npz")

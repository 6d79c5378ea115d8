import bz2
import gzip
import io
import lzma
import random

import pytest
import zstandard

from lm_modules import TokenData
from lm_modules.data.files import source
from lm_modules.data.files.formats import recognise
from lm_modules.data.files.source import decode_blocks, decode_text, progress_bar
from lm_modules.errors import UserError
from tests.data.files import scoring, served, text_of, tokens_of, write, write_numpy, zipf_tokens, zipped
from tests.harness import cli

TEXT = "First line, café.\n\n今天是美好的一天 😀\n\tLast line\u2028goes on\n" * 3


PACKERS = {"gz": gzip.compress, "zst": zstandard.compress, "zip": zipped, "bz2": bz2.compress, "xz": lzma.compress}


def test_characters_are_numbered_in_code_point_order(tmp_path):
    chars = sorted(set(TEXT))
    assert tokens_of(write(tmp_path / "a.txt", TEXT)) == [chars.index(char) for char in TEXT]


@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize(
    ("mark", "encoding"),
    [*((mark, e) for mark in ("", "\ufeff") for e in ("utf-8", "utf-16le", "utf-16be")), ("\ufeff", "utf-32le")],
)
def test_text_as_people_save_it(tmp_path, recwarn, mark, encoding, newline):
    content = (mark + TEXT.replace("\n", newline)).encode(encoding)
    path = write(tmp_path / "mon été" / "A [1].TXT", content)
    assert text_of(path) == decode_text(content, "a") == TEXT
    is_guessed = any("is a guess. State its encoding in data.encoding" in str(each.message) for each in recwarn)
    assert is_guessed == (not mark and encoding != "utf-8")
    assert scoring(path).fingerprint == scoring(write(tmp_path / "clean.txt", TEXT)).fingerprint
    assert tokens_of(path, tokenizer="byte") == list(content)


@pytest.mark.parametrize("seed", range(20))
def test_decoding_does_not_depend_on_where_blocks_end(seed):
    rng = random.Random(seed)
    text = "".join(rng.choices("a é今😀\r\n\n", k=200))
    encoding = rng.choice(["utf-8", "utf-16le", "utf-16be", "utf-32be"])
    content = ("\ufeff" + text).encode(encoding)
    cuts = [0, *sorted(rng.choices(range(len(content)), k=150)), len(content)]
    blocks = [content[start:stop] for start, stop in zip(cuts, cuts[1:], strict=False)]
    expected = io.TextIOWrapper(io.BytesIO(text.encode()), "utf-8").read()
    assert "".join(decode_blocks(blocks, encoding, "a", "")) == expected


def test_rwkv_lm_names_for_text(tmp_path):
    record = '{"text": "not a record here"}\n'
    assert text_of(write(tmp_path / "a.txt", record), format="utf-8") == record
    assert text_of(write(tmp_path / "b.txt", "今天是美好的".encode("utf-16le")), format="utf-16le") == "今天是美好的"
    with pytest.raises(UserError, match="c.txt is not UTF-8 text"):
        scoring(write(tmp_path / "c.txt", "plain words".encode("utf-16le")), format="utf-8")


def test_utf16_without_a_mark_is_stated_with_its_byte_order(tmp_path, recwarn):
    path = write(tmp_path / "a.txt", TEXT.encode("utf-16be"))
    assert text_of(path, encoding="utf-16be") == TEXT and not recwarn.list
    with pytest.raises(UserError, match="a.txt: .*data.encoding with its byte order"):
        scoring(path, encoding="utf-16")


def test_another_encoding_is_asked_for_with_the_position(tmp_path):
    path = write(tmp_path / "a.txt", ("line\n" * 300_000 + "café au lait").encode("cp1252"))
    with pytest.raises(UserError, match="a.txt, line 300001, byte 1500003: not valid UTF-8.*data.encoding"):
        scoring(path)
    assert "é" in scoring(path, encoding="cp1252").tokenizer.chars
    with pytest.raises(UserError, match="b.txt, line 1, byte 2: not valid UTF-8"):
        scoring(write(tmp_path / "b.txt", "ab😀".encode()[:-1]))


@pytest.mark.parametrize("suffix", PACKERS)
def test_compressed_text_is_whole_or_refused(tmp_path, manual, suffix):
    manual = manual[:70_000]  # More than is read to recognise a file.
    packed = PACKERS[suffix](manual.encode())
    assert text_of(write(tmp_path / f"a.txt.{suffix}", packed)) == manual
    assert tokens_of(write(tmp_path / "no-extension", packed), tokenizer="byte") == list(manual.encode())
    for size in [len(packed) - 1, *random.Random(0).sample(range(10, len(packed)), 5)]:
        with pytest.raises(UserError, match="cut.*truncated"):
            scoring(write(tmp_path / f"cut.{suffix}", packed[:size]))


@pytest.mark.parametrize("suffix", ["gz", "zst"])
def test_joined_compressed_files(tmp_path, suffix):
    assert text_of(write(tmp_path / "a", PACKERS[suffix](b"one ") + PACKERS[suffix](b"two"))) == "one two"


def test_the_progress_bar_ends_at_its_total_however_often_a_file_is_read(tmp_path, manual, monkeypatch):
    bar = source.tqdm(file=io.StringIO())
    monkeypatch.setattr(source, "tqdm", lambda total, **_: bar.reset(total) or bar)
    packed = write(tmp_path / "a.gz", gzip.compress(manual.encode()))
    archive = write(tmp_path / "b.zip", zipped(manual, other=TEXT))
    found = [each for path in (packed, archive) for each in recognise(path, "auto", None, False)]
    with progress_bar(found, "Reading") as tracked:
        for each in tracked:
            assert list(each.text()) == list(each.text())
        assert bar.n == bar.total == packed.stat().st_size + len((manual + TEXT).encode())


def test_strays_in_a_folder_or_an_archive_are_left_out(tmp_path):
    strays = {
        ".DS_Store": "\0\0\0\1Bud1",
        "__MACOSX/._2.txt": "\0",
        "README.md": "no",
        "Thumbs.db": "\0",
        "a.png": "\0",
    }
    files = {"10.txt": "ten", "2.TXT": "two ", "1/the test.txt": "one ", "2.txt~": "old", "blank.txt": "", **strays}
    for name, content in files.items():
        write(tmp_path / "books" / name, content)
    (tmp_path / "books/1/loop").symlink_to(tmp_path / "books")
    before = sorted(tmp_path.rglob("*"))
    assert text_of(tmp_path / "books") == "one two ten"
    assert "3 files, 2 other files left out" in scoring(tmp_path / "books").describe()
    assert sorted(tmp_path.rglob("*")) == before
    assert text_of(write(tmp_path / "books.zip", zipped("no extension", **files))) == "one two ten"


def test_eos_separates_text_files_even_if_one_is_given_twice(tmp_path):
    path = write(tmp_path / "a.txt", "ab")
    assert tokens_of([path, path], end_token="a") == [0, 1, 0, 0, 1]


def test_a_folder_laid_out_by_split(tmp_path):
    for name, text in {"wiki.train.txt": "a" * 50, "wiki.valid.txt": "bbb", "test/0.txt": "cccc"}.items():
        write(tmp_path / name, text)
    data = TokenData(tmp_path, ctx_len=8)
    assert data.open().train[0].tokens == 50
    assert (served(data.val_dataloader()), served(data.test_dataloader())) == ([1] * 3, [2] * 4)


def test_validation_files_are_never_trained_on(tmp_path):
    write(tmp_path / "a.txt", "a" * 50)
    held_out = write(tmp_path / "b.txt", "b" * 20)
    assert TokenData(tmp_path / "*.txt", held_out, ctx_len=8).open().train[0].tokens == 50
    with pytest.raises(UserError, match="data.path and data.val_path are both"):
        TokenData(held_out, held_out, ctx_len=8).open()


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", "is empty"),
        (b"\xef\xbb\xbf", "is empty"),
        (gzip.compress(b""), "is empty"),
        (zipf_tokens(500, 65).astype("<u2").tobytes(), "not UTF-8 text.*data.format"),
        (b"version https://git-lfs.github.com/spec/v1\noid sha256:0\n", "Git LFS pointer"),
        (b"%PDF-1.7\n", "is a PDF"),
        (gzip.compress(b"a.txt".ljust(257, b"\0") + b"ustar\0"), "tar archive"),
        (zipped("x", **{"[Content_Types].xml": "x"}), "office document"),
    ],
    ids=range(8),
)
def test_what_is_not_a_corpus(tmp_path, content, message):
    with pytest.raises(UserError, match=f"thing.*{message}"):
        scoring(write(tmp_path / "thing", content))


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"path": None}, "--data.path"),
        ({"path": "nowhere.txt"}, "no file or folder .*nowhere.txt"),
        ({"path": "nowhere/*.txt"}, "No data file matches"),
        ({"format": "xlsx"}, "Choose from auto"),
        ({"format": "binidx"}, "no index"),
        ({"encoding": "rot13"}, "data.encoding"),
        ({"tokenizer": "nowhere/tokenizer.json"}, "no file nowhere"),
        ({"ctx_len": 0}, "data.ctx_len"),
        ({"micro_bsz": 0}, "data.micro_bsz"),
        ({"val_fraction": 1.0}, "data.val_fraction"),
        ({"mix": [1, 2]}, "each of the 1 paths"),
        ({"vocab_size": 10}, "more than vocab_size"),
        ({"text_key": "body"}, "is plain text"),
    ],
)
def test_impossible_settings(settings, message):
    data = TokenData(**{"path": "builtin", **settings})
    with pytest.raises(UserError, match=message):
        data.open()


def test_text_beside_tokens_needs_their_tokenizer(tmp_path):
    paths = [write(tmp_path / "a.txt", "ab"), write_numpy(tmp_path / "b.npy", [7, 8])]
    assert tokens_of(paths, tokenizer="byte") == [97, 98, 7, 8]
    with pytest.raises(UserError, match="both text and token files"):
        scoring(paths)


@pytest.mark.parametrize("name", ["b.txt", "b.jsonl"])
def test_utf8_beside_another_encoding_is_named_and_not_garbled(tmp_path, name):
    write(tmp_path / "a.txt", "café ".encode("cp1252"))
    write(tmp_path / "ascii.txt", "and ")
    text = "x" * 70_000 + "thé"
    content = text if name == "b.txt" else f'{{"text": "{text}"}}'
    write(tmp_path / name, content)
    with pytest.raises(UserError, match=rf"{name} is UTF-8, which data.encoding \(cp1252\) would garble"):
        scoring(tmp_path, encoding="cp1252")
    write(tmp_path / name, "\ufeff" + content)
    assert text_of(tmp_path, encoding="cp1252").rstrip() == f"café and {text}"


def test_a_folder_says_how_much_it_leaves_out_and_what_takes_that(tmp_path):
    for name, content in {"a.py": "a" * 2000, "sub/b.py": "b" * 1000, "c.cfg": "c", "notes.txt": "notes"}.items():
        write(tmp_path / name, content)
    with pytest.warns(UserWarning, match=r"3 file\(s\) .* left out \(3.00kB\), and 1 read \(5.00B\)") as warned:
        assert text_of(tmp_path) == "notes"
    assert text_of(str(warned[0].message).split("'")[1]) == "a" * 2000 + "b" * 1000


@pytest.mark.parametrize("name", [".", "**/*"])
@pytest.mark.parametrize("corpus", ["a.txt", "a.py"])
def test_what_runs_write_is_never_corpus(tmp_path, monkeypatch, recwarn, name, corpus):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("LM_MODULES_CACHE", "cache")
    write(tmp_path / corpus, "the corpus")
    own = ["run.json", "config.yaml", "metrics.jsonl", "train_log.txt", "gpt.json", "gpt-1.pth", "earlier-1/run.json"]
    own.append("checkpoints/step-1.ckpt/manifest.json")
    others = ["runs/both/comparison.md", "runs/both/comparison.png", "wandb/run/files/requirements.txt", "nohup.out"]
    for file in [*own, *others, *(f"runs/a/{file}" for file in [*own, "samples.txt"])]:
        write(tmp_path / file, "{}")
    scoring("builtin", tokenizer="byte")
    assert text_of(name) == "the corpus" and not recwarn.list


@pytest.mark.slow
def test_a_run_on_the_working_folder_resumes(tmp_path, monkeypatch, manual):
    monkeypatch.chdir(write(tmp_path / "a.txt", manual[:3000]).parent)
    command = ["fit", "--config=nanogpt.yaml", "--data.path=.", "--n_layer=1", "--n_embd=16", "--ctx_len=8"]
    cli(*command, "--trainer.max_steps=2")
    assert "Resuming from" in cli(*command, "--trainer.max_steps=3").out

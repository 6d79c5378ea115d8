"""Data at a URL: a real S3 client against moto's server on loopback, and fsspec's store in memory."""

import hashlib
import pickle

import fsspec
import numpy as np
import pytest

from lm_modules import TokenData
from lm_modules.errors import UserError
from tests.callbacks.storage.servers import S3, SECRET, serving, use_s3_at
from tests.data.files import jsonl, scoring, text_of, tokens_of, write, write_binidx
from tests.harness import cli


@pytest.fixture
def s3(monkeypatch, tmp_path):
    with serving(S3()) as endpoint:
        use_s3_at(endpoint, monkeypatch, tmp_path)
        store = fsspec.filesystem("s3")
        store.mkdir("corpora")
        yield store, "s3://corpora"
        store.rm("corpora", recursive=True)


@pytest.fixture
def memory():
    store = fsspec.filesystem("memory")
    yield store, "memory://corpora"
    store.rm("corpora", recursive=True)


@pytest.mark.parametrize("kind", ["memory", pytest.param("s3", marks=pytest.mark.slow)])
def test_a_store_is_read_as_a_disk_is(kind, request, tmp_path, capsys):
    store, url = request.getfixturevalue(kind)
    local = tmp_path / "local"
    texts = {"10.txt": "ten", "2.txt": "two ", "sub/3.jsonl": jsonl([{"text": "!"}]), "README.md": "no"}
    for name, text in (texts | {"run/run.json": "{}", "run/train_log.txt": "no"}).items():
        write(local / "books" / name, text)
    write_binidx(local / "pair", [[1, 2, 3], [4]])
    write(local / "nano/meta.pkl", pickle.dumps({"vocab_size": 3, "itos": dict(enumerate("abc"))}))
    for name, count in {"train": 50, "val": 9}.items():
        write(local / f"nano/{name}.bin", (np.arange(count) % 3).astype("<u2").tobytes())
    store.put(f"{local}/", "corpora", recursive=True)

    for name in ("books", "books/", "books/2.txt", "books/**/*.txt", "pair", "pair.idx", "nano"):
        assert tokens_of(f"{url}/{name}") == tokens_of(f"file://{local}/{name}"), name
    assert TokenData(f"{url}/nano", ctx_len=4).fingerprint == TokenData(local / "nano", ctx_len=4).fingerprint
    capsys.readouterr()
    assert text_of(f"{url}/books") == "two ten!\n\n" and "Downloading" not in capsys.readouterr().err
    store.pipe("corpora/books/2.txt", b"TWO ")
    assert text_of(f"{url}/books") == "TWO ten!\n\n"
    assert text_of(f"{url}/books/2.txt#md5={hashlib.md5(b'TWO ').hexdigest()}") == "TWO "
    with pytest.raises(UserError, match=f"no data file at {url}/nothing"):
        scoring(f"{url}/nothing")


@pytest.mark.slow
def test_no_key_reaches_a_runs_files(s3, manual, tmp_path):
    store, url = s3
    store.pipe("corpora/a.txt", manual[:3000].encode())
    command = ["fit", "--config=nanogpt.yaml", "--n_layer=1", "--n_embd=16", "--ctx_len=8", "--trainer.max_steps=1"]
    for number, path in enumerate([f"{url}/a.txt", store.url("corpora/a.txt") + f"&token={SECRET}"]):
        result = cli(*command, "--data.path", path, "--run_dir", tmp_path / f"run{number}")
        files = [file for file in tmp_path.rglob("*") if file.is_file()]
        assert [file.name for file in files if SECRET.encode() in file.read_bytes()] == []
        assert files and SECRET not in result.out + result.err


@pytest.mark.parametrize(
    ("url", "message"),
    [
        (f"memory://me:{SECRET}/+@corpora/a.txt", "password in a URL"),
        (f"nostore://corpora/a.txt?key={SECRET}", "Cannot download nostore://corpora/a.txt: Protocol not known"),
    ],
)
def test_a_url_that_cannot_serve(url, message):
    with pytest.raises(UserError, match=message) as caught:
        scoring(url)
    assert SECRET not in str(caught.value)

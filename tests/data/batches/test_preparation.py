import hashlib
import multiprocessing
import os
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from http.server import BaseHTTPRequestHandler, HTTPServer

import numpy as np
import pytest
import yaml

from lm_modules import TokenData
from lm_modules.data.batches import preparation
from lm_modules.data.examples.encoder import CorpusEncoder
from lm_modules.data.files import cache, token_files
from lm_modules.data.tokenizers import open_tokenizer
from lm_modules.errors import UserError
from tests.conftest import ROOT
from tests.harness import cli, read_rows
from tests.strategies import ranks  # noqa: F401  (It makes the fork server preload the package.)

from ..files import jsonl, read_binidx, scoring, text_of, tokens_of, write, zipped


@pytest.fixture(autouse=True)
def cache_folder(tmp_path, monkeypatch):
    monkeypatch.setenv("LM_MODULES_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache"


@pytest.fixture
def preparations(monkeypatch):
    """The folders that tokens have been written to."""
    folders, tokenize_into = [], preparation.tokenize_into

    def counted(folder, **arguments):
        folders.append(folder)
        time.sleep(0.05)  # Lets rivals reach the lock.
        return tokenize_into(folder, **arguments)

    monkeypatch.setattr(preparation, "tokenize_into", counted)
    return folders


def test_a_document_too_long_for_one_sequence_takes_several(tmp_path, monkeypatch):
    monkeypatch.setattr(token_files, "_LONGEST_SEQUENCE", 4)
    monkeypatch.setattr(token_files, "_DOCUMENTS_AT_ONCE", 2)
    documents = [list(range(length)) for length in (9, 4, 0, 1, 8)]
    write(tmp_path / "a.bin", np.array(sum(documents, []), "<u2").tobytes())
    ends = write(tmp_path / "ends", np.cumsum([len(document) for document in documents], dtype="<i8").tobytes())
    token_files.write_index(tmp_path / "a.idx", np.dtype("<u2"), ends)
    assert read_binidx(tmp_path / "a") == documents
    assert tokens_of(tmp_path / "a") == sum(documents, [])


@pytest.mark.parametrize("remember_from", [0, 1 << 30])
def test_the_cache_is_keyed_on_content_and_tokenizer(tmp_path, preparations, monkeypatch, remember_from):
    monkeypatch.setattr(cache, "_HASH_CACHED_FROM", remember_from)
    path = write(tmp_path / "a.txt", "first")
    assert text_of(path) == text_of(write(tmp_path / "copy.txt", "first"), ctx_len=2) == "first"
    assert len(preparations) == 1
    assert text_of(path, tokenizer="byte") == "first"
    status = path.stat()
    os.utime(write(path, "other"), ns=(status.st_atime_ns, status.st_mtime_ns))
    assert text_of(path) == "other"
    assert len(preparations) == 3


def test_of_concurrent_openers_one_prepares(tmp_path, manual, preparations):
    path = write(tmp_path / "a.txt", manual[:5000])
    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(text_of, [path] * 4)) == [manual[:5000]] * 4
    assert len(preparations) == 1


def test_world_gives_the_tokens_of_its_library_in_order(tmp_path, manual):
    world = open_tokenizer("world")  # Its `encode` is the library's.
    texts = [manual, *filter(None, manual.split("\n\n"))]
    path = write(tmp_path / "a.jsonl", jsonl({"text": text} for text in texts))
    expected = [token for text in texts for token in [*world.encode(text), 0]]
    assert tokens_of(path, tokenizer="world") == expected


def test_a_damaged_entry_is_made_again(tmp_path, cache_folder):
    path = write(tmp_path / "a.txt", "some text")
    scoring(path)
    os.truncate(next(cache_folder.glob("*/tokens/*/tokens")), 3)
    assert text_of(path) == "some text"


def die_after_the_first_block(path, cache_folder):
    documents = CorpusEncoder.documents

    def dying(*args, **kwargs):
        yield next(documents(*args, **kwargs))
        os._exit(9)

    os.environ["LM_MODULES_CACHE"], CorpusEncoder.documents = str(cache_folder), dying
    TokenData(path, tokenizer="byte").open()


@pytest.mark.slow
def test_a_killed_preparation_leaves_nothing_that_looks_whole(tmp_path, manual, cache_folder):
    path = write(tmp_path / "a.txt", manual * 8)
    preloaded = multiprocessing.get_context("forkserver")
    process = preloaded.Process(target=die_after_the_first_block, args=(path, cache_folder))
    process.start()
    process.join()
    assert process.exitcode == 9
    assert next(cache_folder.glob("*/tokens/*.partial/tokens")).stat().st_size > 0
    assert bytes(tokens_of(path, tokenizer="byte")) == path.read_bytes()
    assert not list(cache_folder.glob("*/tokens/*.partial"))


def test_a_cache_that_cannot_be_written_names_its_variable(cache_folder):
    write(cache_folder, "a file in the way")
    with pytest.raises(UserError, match="LM_MODULES_CACHE"):
        TokenData("builtin").open()


@pytest.fixture
def server(monkeypatch):
    """Serves `files` on loopback. It breaks off `cut` bytes early, and lists its `requests`."""

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            http.requests.append(self.path)
            content = http.files.get(self.path.partition("?")[0])
            self.send_response(404 if content is None else 200)
            self.send_header("Content-Length", str(len(content or b"")))
            self.end_headers()
            self.wfile.write(content[: len(content) - http.cut] if content else b"")

        def log_message(self, *_):
            pass

    monkeypatch.setenv("no_proxy", "127.0.0.1")
    with HTTPServer(("127.0.0.1", 0), Handler) as http:
        http.files, http.requests, http.cut, http.url = {}, [], 0, f"http://127.0.0.1:{http.server_port}"
        threading.Thread(target=http.serve_forever, args=[0.01], daemon=True).start()
        yield http
        http.shutdown()


def test_a_url_is_downloaded_once_and_checked(server, capsys):
    server.files["/my%20corpus.zip"] = content = zipped("some text")
    url, checksum = f"{server.url}/my corpus.zip", hashlib.sha256(content).hexdigest()
    assert text_of(f"{url}#sha256={checksum}") == text_of(f"{url}#sha256={checksum}") == "some text"
    assert len(server.requests) == 1 and "Downloading" in capsys.readouterr().err
    with pytest.raises(UserError, match=f"checksum {checksum}, not 00"):
        scoring(f"{url}#sha256=00")
    with pytest.raises(UserError, match="#sha256=HEX"):
        scoring(f"{url}#{checksum}")


def test_a_failed_download_is_not_kept(server):
    url = f"{server.url}/a.txt?key=secret"
    with pytest.raises(UserError, match=r"Cannot download \S+/a.txt: .*404"):
        scoring(url)
    server.files["/a.txt"], server.cut = b"some text", 2
    with pytest.raises(UserError, match=r"Cannot download \S+/a.txt: .*not completed"):
        scoring(url)
    server.cut = 0
    assert text_of(url) == "some text" and "secret" not in scoring(url).describe()


def test_the_enwik8_recipe_splits_at_90_and_95_million(tmp_path):
    recipe = yaml.safe_load((ROOT / "configs/nanogpt-enwik8.yaml").read_text())
    path = write(tmp_path / "enwik8.bin", b"")
    os.truncate(path, 10**8)
    corpus = TokenData(path, format="uint8", **recipe["data"]).open()
    assert [split[0].tokens for split in (corpus.train, corpus.val, corpus.test)] == [90 * 10**6, 5 * 10**6, 5 * 10**6]


@pytest.mark.slow
def test_the_enwik8_recipe_runs_from_a_url(server, manual, tmp_path):
    server.files["/enwik8.zip"], run = zipped(manual[:4000].encode() + b"\xff\r\n"), tmp_path / "run"
    small = ["--n_layer=1", "--n_embd=16", "--ctx_len=32", "--precision=32", "--accelerator=cpu", "--epoch_count=1"]
    small.append("--epoch_steps=3")
    cli("fit", "--config", "nanogpt-enwik8.yaml", "--data.path", f"{server.url}/enwik8.zip", "--run_dir", run, *small)
    [row] = read_rows(run, "val/loss")
    assert row["val/bpc"] == pytest.approx(row["val/loss"] / np.log(2))
    assert list(run.glob("*.pth"))
    assert "test/bpc" in cli("test", "--weights", run / "checkpoints/best.ckpt").out.splitlines()[-1]

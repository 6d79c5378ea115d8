"""Weights and data from a web server, and from a proxy of the hub, on loopback."""

import hashlib
import json
import os
import shutil
from importlib import import_module
from pathlib import Path

import aiohttp
import fsspec
import pytest
import torch
from fsspec.implementations.memory import MemoryFileSystem

from lm_modules import NanoGPT, load
from lm_modules.errors import UserError
from tests.data.files import text_of
from tests.harness import cli
from tests.weights import tiny

from .servers import Web, serving

LONG_AGO = 1_600_000_000


@pytest.fixture
def web(tmp_path):
    (tmp_path / "site").mkdir()
    with serving(app := Web(tmp_path / "site")) as app.url:
        yield app


def publish(folder, modified=None):
    """Write new weights of one size as m-3.pth, with their record, and return them."""
    model = NanoGPT(vocab_size=9, ctx_len=4, n_layer=1, n_head=2, n_embd=8)
    with (folder / "m-3.pth").open("wb") as file:
        torch.save(tiny.noisy(model).plain_weights(model.state_dict()), file)
    (folder / "m.json").write_text(json.dumps(model.record()))
    if modified:
        os.utime(folder / "m-3.pth", (modified, modified))
    return model.state_dict()


@pytest.mark.parametrize("server", ["tells the time", "within one second", "tells nothing"])
def test_a_replaced_file_of_one_size_is_fetched_again(web, server):
    web.tells_time = server != "tells nothing"
    for version in (1, 2):
        expected = publish(web.folder, LONG_AGO + version if server == "tells the time" else None)
        torch.testing.assert_close(load(f"{web.url}/m-3.pth").state_dict(), expected)


def test_an_unchanged_file_is_downloaded_once(web):
    publish(web.folder, LONG_AGO)
    load(f"{web.url}/m-3.pth")
    load(f"{web.url}/m-3.pth")
    assert web.downloads("m-3.pth") == 1


def test_a_file_that_the_store_has_lost_is_not_taken_from_the_cache(web):
    tiny.theirs("gpt2").save_pretrained(web.folder / "model")
    load(f"{web.url}/model")
    (web.folder / "model/model.safetensors").unlink()
    new = tiny.noisy(tiny.theirs("gpt2"))
    torch.save(new.state_dict(), web.folder / "model/pytorch_model.bin")
    torch.testing.assert_close(load(f"{web.url}/model").state_dict(), load(web.folder / "model").state_dict())


def test_a_server_that_fails_is_not_a_missing_file(fit, web):
    fit("--run_dir", web.folder / "run")
    for failing, name in ("nanogpt.json", "/nanogpt-1.pth"), ("step-4.ckpt", ""), (".lineage.json", ""):
        web.failing = {failing: 503}
        with pytest.raises(UserError, match=f"{failing}: the server answered 503"):
            load(f"{web.url}/run{name}")
    web.failing = {"config.yaml": 403}  # As a bucket that may not be listed answers for what it lacks.
    assert load(f"{web.url}/run/nanogpt-1.pth").tokenizer_record


def test_a_query_stays_behind_each_files_name(web):
    expected = publish(web.folder)
    torch.testing.assert_close(load(f"{web.url}/m-3.pth?download=true").state_dict(), expected)
    assert web.downloads("m.json") and {query for *_, query in web.requests} == {"download=true"}


def test_weights_take_a_checksum_as_data_does(web):
    expected = publish(web.folder)
    checksum = hashlib.sha256((web.folder / "m-3.pth").read_bytes()).hexdigest()
    torch.testing.assert_close(load(f"{web.url}/m-3.pth#sha256={checksum}").state_dict(), expected)
    with pytest.raises(UserError, match=f"checksum {checksum}, not 00"):
        load(f"{web.url}/m-3.pth#sha256=00")


def test_a_download_has_no_limit_on_its_whole_time(web, monkeypatch):
    """aiohttp's default limit of five minutes is made so short that any request would pass it."""
    monkeypatch.setattr(aiohttp.client, "DEFAULT_TIMEOUT", aiohttp.ClientTimeout(total=1e-6))
    fsspec.get_filesystem_class("http").clear_instance_cache()
    expected = publish(web.folder)
    torch.testing.assert_close(load(f"{web.url}/m-3.pth").state_dict(), expected)


def test_data_on_the_web_follows_a_change_and_outlasts_an_outage(web):
    for number, text in enumerate(["first text", "other text", "other text"]):
        (path := web.folder / "a.txt").write_text(text)
        os.utime(path, (LONG_AGO, LONG_AGO + min(number, 1)))
        assert text_of(f"{web.url}/a.txt") == text
    assert web.downloads("a.txt") == 2
    web.failing = {"a.txt": 503}
    with pytest.warns(UserWarning, match="503.*downloaded before"):
        assert text_of(f"{web.url}/a.txt") == "other text"


def register(monkeypatch, scheme, kind):
    """fsspec has no public way to undo a registration."""
    monkeypatch.setitem(import_module("fsspec.registry")._registry, scheme, kind)


class Unsteady(MemoryFileSystem):
    """A store in memory that cannot list the folder `b`."""

    protocol = "unsteady"

    @classmethod
    def _strip_protocol(cls, path):
        return super()._strip_protocol(path.removeprefix("unsteady://"))

    def ls(self, path, *args, **kwargs):
        if path.endswith("/b"):
            raise ConnectionResetError
        return super().ls(path, *args, **kwargs)


@pytest.fixture
def memory():
    store = fsspec.filesystem("memory")
    yield store
    store.store.clear()
    store.pseudo_dirs[:] = [""]


@pytest.mark.parametrize("name", ["shards/*/*.txt", "shards"])
def test_a_folder_that_cannot_be_listed_is_not_left_out_of_the_data(memory, monkeypatch, name):
    register(monkeypatch, "unsteady", Unsteady)
    memory.pipe({"shards/a/1.txt": b"one ", "shards/b/2.txt": b"two"})
    with pytest.raises(UserError, match="ConnectionResetError"):
        text_of(f"unsteady://{name}")


@pytest.mark.parametrize("place", ["abfs://container@account.dfs.core.windows.net", "sftp://me@host"])
def test_a_name_before_the_host_is_no_login(fit, memory, monkeypatch, place):
    """The scheme is served from memory, so no request leaves the process."""
    scheme = place.partition(":")[0]

    class Named(MemoryFileSystem):
        protocol = scheme

        @classmethod
        def _strip_protocol(cls, path):
            return super()._strip_protocol(path.removeprefix(place))

    register(monkeypatch, scheme, Named)
    assert f"mirrored to {place}/run" in fit(f"--checkpoint.mirror={place}/run", "--run_dir=run").out
    shutil.rmtree("run/checkpoints")
    assert "is complete" in cli("fit", "--config=run/config.yaml").out
    torch.testing.assert_close(load(f"{place}/run").state_dict(), load("run").state_dict())
    refused = fit(f"--checkpoint.mirror={place.replace('@', ':hunter2@')}/run", status=2)
    assert "password" in refused.err and "hunter2" not in refused.err


def test_the_cache_counts_the_subfolders_of_a_fetched_run(fit, tmp_path, monkeypatch):
    fit("--run_dir=run")
    monkeypatch.setenv("LM_MODULES_CACHE", str(tmp_path / "fresh"))
    load(Path("run").absolute().as_uri())
    size = sum(path.stat().st_size for path in (tmp_path / "fresh").rglob("*") if path.is_file())
    assert "Deleted 0 entries" in cli("cache", "--keep_gb", (size + 1) / 1e9).out
    assert "Deleted 1 entries" in cli("cache", "--keep_gb", (size - 1) / 1e9).out


@pytest.fixture
def proxy(tmp_path, monkeypatch):
    """A proxy of the hub that has owner/name's info and files, and nothing else. Its `folder` holds the files."""
    commit, folder = "c" * 40, tmp_path / "repository"

    def app(environ, start_response):
        path, body, status = environ["PATH_INFO"], b"", 200
        if app.is_down:
            status = 503
        elif path == "/api/models/owner/name":
            siblings = [{"rfilename": file.name} for file in folder.iterdir()]
            body = json.dumps({"id": "owner/name", "sha": commit, "siblings": siblings}).encode()
        elif path.startswith("/owner/name/resolve/") and (folder / Path(path).name).is_file():
            body = (folder / Path(path).name).read_bytes()
        else:
            status = 404
        headers = {"Content-Length": len(body), "ETag": f'"{hashlib.sha1(body).hexdigest()}"', "X-Repo-Commit": commit}
        start_response(f"{status} Answer", [(name, str(value)) for name, value in headers.items()])
        return [] if environ["REQUEST_METHOD"] == "HEAD" else [body]

    app.folder, app.is_down = folder, False
    with serving(app) as url:
        template = url + "/{repo_id}/resolve/{revision}/{filename}"
        settings = {"ENDPOINT": url, "HUGGINGFACE_CO_URL_TEMPLATE": template, "HF_HUB_CACHE": str(tmp_path / "hub")}
        settings |= {f"HF_HUB_DISABLE_{name}": True for name in ("TELEMETRY", "IMPLICIT_TOKEN", "XET")}
        for name, value in settings.items():
            monkeypatch.setattr(f"huggingface_hub.constants.{name}", value)
        yield app


def test_a_proxy_of_the_hub_need_not_serve_the_tree(proxy):
    tiny.theirs("gpt2").save_pretrained(proxy.folder)
    expected = load(proxy.folder).state_dict()
    torch.testing.assert_close(load("owner/name").state_dict(), expected)
    proxy.is_down = True
    torch.testing.assert_close(load("owner/name").state_dict(), expected)

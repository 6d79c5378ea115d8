"""Data sets of the hub, through the real client and a stand-in for the hub on loopback."""

import hashlib
import io
import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import yaml

from lm_modules import NanoGPT, TokenData
from lm_modules.errors import UserError
from tests.harness import cli, quiet_trainer, read_rows


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        hub, parts = self.server, unquote(urlsplit(self.path).path).removeprefix("/api").split("/")[2:]
        hub.requests.append(self.path)
        name, (_, revision, *path) = "/".join(parts[:2]), parts[2:] or ["", "main"]
        commits = hub.sets.get(name, {})
        commit = next(reversed(commits), None) if revision == "main" else revision
        if commit not in commits:
            return self.answer(404, b"", {"X-Error-Code": "RevisionNotFound" if commits else "RepoNotFound"})
        files = commits[commit]
        if self.path.startswith("/api/"):
            info = {"id": name, "sha": commit, "siblings": [{"rfilename": file} for file in files]}
            return self.answer(200, json.dumps(info).encode(), {})
        if name in hub.gated and path != ["README.md"]:
            return self.answer(403, b"", {"X-Error-Code": "GatedRepo"})
        content = files["/".join(path)]
        return self.answer(200, content, {"X-Repo-Commit": commit, "ETag": hashlib.sha256(content).hexdigest()})

    do_HEAD = do_GET

    def answer(self, status, content, headers):
        self.send_response(status)
        for key, value in (headers | {"Content-Length": len(content)}).items():
            self.send_header(key, str(value))
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(content)

    def log_message(self, *_):
        pass


class Hub(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), Handler)
        self.sets, self.gated, self.requests = {}, set(), []
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()

    def publish(self, *names, configs=None, repository="owner/name", word=""):
        """A commit in which each file's records hold its own name."""
        files = {name: content_of(name, word) for name in names} | {".gitattributes": b"*.parquet filter=lfs"}
        if configs is not None:
            files["README.md"] = f"---\r\n{yaml.safe_dump({'configs': configs})}---\r\n# A card".encode()
        commit = hashlib.sha1(repr(files).encode()).hexdigest()
        self.sets.setdefault(repository, {})[commit] = files
        return commit

    def stop(self):
        self.shutdown()
        self.server_close()


def content_of(name, word):
    rows = [{"text": f"{word}{name} {number}"} for number in range(20)]
    if not name.endswith(".parquet"):
        return "".join(json.dumps(row) + "\n" for row in rows).encode()
    pq.write_table(pa.Table.from_pylist(rows), file := io.BytesIO())
    return file.getvalue()


@pytest.fixture
def server(tmp_path, monkeypatch):
    hub = Hub()
    address = f"http://127.0.0.1:{hub.server_port}"
    values = {"ENDPOINT": address, "HUGGINGFACE_CO_URL_TEMPLATE": address + "/{repo_id}/resolve/{revision}/{filename}"}
    values |= {"HF_HUB_CACHE": str(tmp_path / "hub"), "HF_HUB_DISABLE_TELEMETRY": True}
    for name, value in values.items():
        monkeypatch.setattr(f"huggingface_hub.constants.{name}", value)
    monkeypatch.setattr("huggingface_hub.utils._cache_assets.HF_ASSETS_CACHE", str(tmp_path / "assets"))
    monkeypatch.chdir(tmp_path)
    yield hub
    hub.stop()


SHARDS = [f"data/{split}-0000{n}-of-00002.parquet" for split in ("train_sft", "test_sft", "train_gen") for n in (0, 1)]
TWO = ["a/train.jsonl", "a/test.jsonl", "b/train.jsonl", "b/valid.jsonl", "b/extra.jsonl"]
CONFIGS = [
    {"config_name": "a", "data_dir": "a"},
    {
        "config_name": "b",
        "data_files": [
            {"split": "train", "path": ["b/train*", "b/extra.jsonl"]},
            {"split": "validation", "path": "b/valid*"},
        ],
    },
]


@pytest.mark.parametrize(
    ("files", "configs", "settings", "train", "held_out"),
    [
        (["corpus.json"], None, {}, ["corpus.json"], []),
        (["train.jsonl", "dev.jsonl", "test.jsonl", "name.py"], [], {}, ["train.jsonl"], ["dev.jsonl", "test.jsonl"]),
        (["train.jsonl", "test.jsonl"], None, {"split": "test"}, ["test.jsonl"], []),
        (SHARDS, None, {"split": "train_sft"}, SHARDS[:2], SHARDS[2:4]),
        (SHARDS, None, {"split": "train_gen"}, SHARDS[4:], []),
        (TWO, CONFIGS, {"subset": "a"}, ["a/train.jsonl"], ["a/test.jsonl"]),
        (TWO, CONFIGS, {"subset": "b"}, ["b/extra.jsonl", "b/train.jsonl"], ["b/valid.jsonl"]),
        (TWO, [CONFIGS[1], CONFIGS[0] | {"default": True}], {}, ["a/train.jsonl"], ["a/test.jsonl"]),
        (TWO, [{"config_name": "default", "data_files": "*/train.jsonl"}], {}, ["a/train.jsonl", "b/train.jsonl"], []),
        (TWO, None, {"subset": "a"}, ["a/train.jsonl"], ["a/test.jsonl"]),
    ],
)
def test_the_files_of_a_split_and_no_others_are_fetched(server, tmp_path, files, configs, settings, train, held_out):
    commit = server.publish(*files, configs=configs)
    corpus = TokenData("owner/name", tokenizer="byte", ctx_len=8, **settings).corpus
    snapshot = tmp_path / "hub/datasets--owner--name/snapshots" / commit
    assert corpus.train[0].paths == [snapshot / name for name in train]
    assert corpus.paths == [snapshot / name for name in train + held_out] and corpus.revisions == {"owner/name": commit}
    assert {name for name in files if (snapshot / name).exists()} == {*train, *held_out}


@pytest.mark.parametrize(
    ("files", "configs", "settings", "message"),
    [
        (TWO, CONFIGS, {}, "several subsets. Give data.subset one of: a, b"),
        (TWO, CONFIGS, {"subset": "c"}, "no subset c. Give data.subset one of: a, b"),
        (TWO[:4], None, {}, "several configs.*data.subset"),
        (TWO, None, {"subset": "c"}, "no subset c. Its folders: a, b"),
        (SHARDS, None, {}, "Give data.split one of: test_sft, train_gen, train_sft"),
        (["train.jsonl"], None, {"split": "train[:5%]"}, r"no split train\[:5%\]. Give data.split one of: train"),
        (["data/test-00000-of-00001.parquet"], None, {}, "Give data.split one of: test"),
        (["test.jsonl"], None, {}, "Give data.split one of: test"),
        (["name.py"], [], {}, "no data files"),
        (TWO, [{"config_name": "a", "data_files": [{"split": "train"}]}], {}, "README.md.*cannot be read"),
        (TWO, [{"config_name": "a", "data_files": "c/*"}], {}, "lacks the files"),
        (TWO, None, {"path": "owner/other"}, "no file or folder owner/other.*no such data set.*hf auth login"),
        (TWO, None, {"path": "owner/name@v2"}, "revision v2"),
    ],
)
def test_a_message_says_what_to_do(server, files, configs, settings, message):
    server.publish(*files, configs=configs)
    with pytest.raises(UserError, match=message):
        TokenData(**{"path": "owner/name"} | settings).open()


def test_a_gated_set_and_a_hub_that_is_down(server):
    server.publish("train.jsonl", configs=[])
    server.gated.add("owner/name")
    with pytest.raises(UserError, match="gated. Accept its terms.*hf auth login"):
        TokenData("owner/name").open()
    server.stop()
    with pytest.raises(UserError, match="only a part"):
        TokenData("owner/name").open()
    with pytest.raises(UserError, match="cannot be reached"):
        TokenData("owner/other").open()


def test_a_mistyped_path_causes_no_request(server, tmp_path):
    (tmp_path / "data").mkdir()
    for path in "data/train", "corpus/train.jsonl", "a/b/c":
        with pytest.raises(UserError, match="There is no file or folder /"):
            TokenData(path).open()
    with pytest.raises(UserError, match="data.split is for a data set of the hub"):
        TokenData("builtin", split="train").open()
    assert not server.requests


def test_val_path_takes_a_held_out_split_and_a_mix_keeps_its_names(server):
    commit = server.publish(*TWO, configs=CONFIGS)
    server.publish("train.jsonl", "test.jsonl", repository="owner/other")
    for val_path, name in ("owner/name", "b/valid.jsonl"), ("owner/other", "test.jsonl"):
        corpus = TokenData("owner/name", val_path, subset="b", tokenizer="byte", ctx_len=8).corpus
        assert [str(source.path).endswith(name) for source in corpus.contents.sources] == [False, False, True]
    mix = TokenData([f"owner/name@{commit}", "builtin"], mix=[1, 1], subset="b", tokenizer="byte", ctx_len=8)
    assert [rows.name for rows in mix.corpus.val] == ["name", "builtin"]


FIT = ("fit", "--config=nanogpt.yaml", "--model.n_layer=1", "--model.n_embd=16", "--loss_plot=null", "--data.ctx_len=8")
FIT += ("--data.path=owner/name", "--data.tokenizer=byte", "--trainer.log_every_n_steps=1", "--lr.warmup_steps=0")


@pytest.mark.slow
def test_a_run_keeps_its_revision_and_resumes_offline(server, tmp_path):
    commit = server.publish("train.jsonl", "test.jsonl")
    assert f"owner/name at commit {commit[:10]}" in cli(*FIT, "--trainer.max_steps=1").out
    server.publish("train.jsonl", "test.jsonl", word="new ")
    cli(*FIT, "--trainer.max_steps=2")
    [run] = (tmp_path / "runs").iterdir()
    assert yaml.safe_load((run / "config.yaml").read_text())["data"]["path"] == f"owner/name@{commit}"
    server.stop()
    cli("fit", "--config", run / "config.yaml", "--trainer.max_steps=3")
    cli(*FIT, "--trainer.max_steps=4")
    assert [row["step"] for row in read_rows(run, "train/loss")] == [1, 2, 3, 4]
    named = cli("validate", "--weights", run, "--data.path", f"owner/name@{commit}").out.splitlines()[-1]
    own = cli("test", "--weights", run).out.splitlines()[-1]
    assert json.loads(named)["val/loss"] == pytest.approx(json.loads(own)["test/loss"])
    cli("export", "--weights", run, "--format=hf", "--out=out")
    assert "datasets:\n- owner/name\n" in (tmp_path / "out/README.md").read_text()


def test_so_does_a_trainer_of_ones_own(server):
    for steps in 1, 2:
        commit = server.publish("train.jsonl", word=str(steps))
        data, trainer = TokenData("owner/name", tokenizer="byte", ctx_len=8), quiet_trainer(max_steps=steps)
        trainer.fit(NanoGPT(vocab_size=256, n_layer=1, n_embd=16), data, ckpt_path="a.ckpt" if steps > 1 else None)
        trainer.save_checkpoint("a.ckpt")
    assert trainer.global_step == 2 and data.corpus.revisions["owner/name"] != commit

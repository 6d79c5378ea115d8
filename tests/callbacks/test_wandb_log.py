"""The real wandb client: offline, and against a stand-in for the service on loopback."""

import gzip
import json
import os
import re
import shlex
import struct
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from lm_modules.callbacks import FileLog, RunCheckpoint, WandbLog
from lm_modules.callbacks.core.metrics import add_text

from .strangers import At, Regressor, fit, points, rows

pytestmark = pytest.mark.slow
KEY = "5ec2e7" * 6 + "abcd"


class Service(BaseHTTPRequestHandler):
    """Answers as much of wandb's API as a run needs, or fails in the way that `server.fault` names."""

    def do_POST(self):
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        if self.server.fault == "silence":
            self.server.released.wait(120)
            return
        answer = {}
        if not self.server.fault:
            request = json.loads(gzip.decompress(body) if body[:2] == b"\x1f\x8b" else body)
            answer = self.stream(request) if self.path.endswith("file_stream") else {"data": self.graphql(request)}
        content = json.dumps(answer).encode()
        self.send_response(self.server.fault or 200)
        self.send_header("Content-Length", str(len(content)))
        self.end_headers()
        self.wfile.write(content)

    def graphql(self, request):
        name = (request.get("variables") or {}).get("name")
        project = {"id": "p", "name": "trial", "entity": {"id": "e", "name": "team"}}
        if "upsertBucket" in request["query"]:
            return {"upsertBucket": {"bucket": {"id": name, "name": name, "project": project}, "inserted": True}}
        if "createRunFiles" in request["query"]:
            return {"createRunFiles": {"runID": "r", "uploadHeaders": [], "files": []}}
        if "features" in request["query"]:
            return {"serverInfo": {"features": []}}
        if "historyTail" in request["query"] and (history := self.server.histories.get(name)):
            tail = json.dumps(history[-1])
            counts = {"historyLineCount": len(history), "logLineCount": 0, "eventsLineCount": 0}
            known = {"historyTail": json.dumps([tail]), "summaryMetrics": tail, "eventsTail": "[]", "config": "{}"}
            return {
                "model": {**project, "bucket": {"id": name, "name": name, "wandbConfig": '{"t": 1}'} | counts | known}
            }
        return {"viewer": {"id": "u", "entity": "team", "username": "me", "flags": "{}", "teams": {"edges": []}}}

    def stream(self, request):
        if chunk := request.get("files", {}).get("wandb-history.jsonl"):
            history = self.server.histories.setdefault(self.path.split("/")[-2], [])
            history[chunk["offset"] :] = map(json.loads, chunk["content"])
        return {"exitcode": None, "limits": {}}

    def log_message(self, *args):
        pass


@pytest.fixture(autouse=True)
def service(tmp_path, monkeypatch):
    """A user with no login, whose wandb knows no address but the stand-in's."""
    import wandb

    server = ThreadingHTTPServer(("127.0.0.1", 0), Service)
    server.fault, server.histories, server.released = None, {}, threading.Event()
    threading.Thread(target=server.serve_forever, args=(0.05,), daemon=True).start()
    for name in [name for name in os.environ if name.startswith("WANDB_")]:
        monkeypatch.delenv(name)
    home = tmp_path / "home"
    home.mkdir()
    environment = {
        "HOME": home,
        "NETRC": home / ".netrc",
        "WANDB_BASE_URL": f"http://127.0.0.1:{server.server_port}",
        "WANDB_ERROR_REPORTING": "false",
        "WANDB__DISABLE_STATS": "true",
        "WANDB__DISABLE_META": "true",
        "WANDB__DISABLE_MACHINE_INFO": "true",
    }
    for name, value in environment.items():
        monkeypatch.setenv(name, str(value))
    wandb.teardown()  # The client reads its environment once.
    yield server
    server.released.set()
    wandb.teardown()
    server.shutdown()
    server.server_close()


def records(path):
    """The records of a .wandb file: a 7-byte header, then LevelDB's log format in blocks of 32 KiB."""
    from wandb.proto.wandb_internal_pb2 import Record

    content, offset, pieces = path.read_bytes(), 7, b""
    while offset + 7 <= len(content):
        if -offset % 32768 in range(1, 7):
            offset += -offset % 32768
            continue
        _, length, kind = struct.unpack_from("<IHB", content, offset)
        pieces += content[offset + 7 : offset + 7 + length]
        offset += 7 + length
        if kind in (1, 4):  # A whole record, or the last piece of one.
            yield Record.FromString(pieces)
            pieces = b""


def on_disk(folder, pattern="offline-run-*"):
    """Each start's run record and rows."""
    import wandb

    wandb.teardown()  # Closes the files.
    for path in sorted(folder.glob(f"wandb/{pattern}/*.wandb")):
        found = list(records(path))
        history = [
            {item.key or ".".join(item.nested_key): json.loads(item.value_json) for item in record.history.item}
            for record in found
            if record.HasField("history")
        ]
        yield next(record.run for record in found if record.HasField("run")), history


def ours(history):
    return [{name: value for name, value in row.items() if not name.startswith("_")} for row in history]


def about_wandb(recwarn):
    return [str(warning.message) for warning in recwarn if str(warning.message).startswith("wandb")]


def test_offline_it_writes_file_logs_rows_and_a_resume_keeps_the_run(tmp_path, monkeypatch, recwarn):
    class Sized(Regressor):
        settings = {"vocab_size": 65, "ctx_len": 64, "n_layer": 4, "n_embd": 128, "api_key": KEY}

    monkeypatch.setenv("WANDB_API_KEY", KEY)
    monkeypatch.setenv("WANDB_MODE", "offline")
    monkeypatch.setattr(sys, "argv", ["train.py", f"--data=https://me:{KEY}@127.0.0.1/a.txt"])
    monkeypatch.delenv("WANDB__DISABLE_META")
    starts = []
    for max_steps in (6, 8):
        saver = RunCheckpoint(tmp_path)
        used = [WandbLog(tmp_path / str(max_steps), project="trial"), FileLog(), saver]
        fit(tmp_path, used, Sized, val=points, max_steps=max_steps, ckpt_path=saver.latest())
        starts += on_disk(tmp_path / str(max_steps))
    (first, early), (second, late) = starts
    assert ours(early + late) == rows(tmp_path, "step") and len(early + late) == 9
    assert (first.run_id, first.display_name, "trial") == (second.run_id, second.display_name, second.project)
    assert second.resume  # Otherwise its sync would replace the first part.
    assert re.fullmatch(r"65 ctx64 L4 D128 \d{4}(-\d\d){5}", first.display_name)
    config = {item.key: json.loads(item.value_json) for item in first.config.update}
    assert config["model"]["n_layer"] == 4 and config["trainer"]["max_steps"] == 6
    assert not about_wandb(recwarn)
    assert not [path for path in tmp_path.rglob("*") if path.is_file() and KEY.encode() in path.read_bytes()]


def test_online_a_resume_from_an_earlier_step_loses_no_row(tmp_path, monkeypatch, service, recwarn):
    monkeypatch.setenv("WANDB_API_KEY", KEY)
    for ckpt_path in (None, tmp_path / "checkpoints/step-2.ckpt"):
        fit(tmp_path, [WandbLog(project="trial"), RunCheckpoint(every_n_steps=2)], max_steps=4, ckpt_path=ckpt_path)
    assert not about_wandb(recwarn)
    [history] = service.histories.values()
    assert [row["step"] for row in history] == [1, 2, 3, 4, 3, 4]
    assert not [path for path in tmp_path.rglob("*") if path.is_file() and KEY.encode() in path.read_bytes()]


@pytest.mark.parametrize(
    ("key", "fault", "says"),
    [
        (None, None, "no login"),
        ("short", 401, "did not accept"),
        (KEY, 500, "did not accept"),
        (KEY, "silence", "did not accept"),
    ],
    ids=["no login", "a wrong key", "errors", "silence"],
)
def test_without_a_login_or_a_service_it_warns_once_and_goes_on_offline(
    tmp_path, monkeypatch, service, recwarn, key, fault, says
):
    if key:
        monkeypatch.setenv("WANDB_API_KEY", key)
    monkeypatch.setattr("wandb.sdk.lib.identity._RESOLVE_TIMEOUT_SECONDS", 0.2)  # Its wait for the user's name.
    service.fault = fault
    fit(tmp_path, [WandbLog(project="trial", timeout=2), FileLog()], max_steps=3)
    [message] = about_wandb(recwarn)
    assert says in message and "wandb sync" in message and KEY not in message
    [(_, history)] = on_disk(tmp_path)
    assert ours(history) == rows(tmp_path) and len(history) == 3


def test_a_service_that_fails_during_the_run_holds_up_nothing(tmp_path, monkeypatch, service, recwarn):
    import wandb

    monkeypatch.setenv("WANDB_API_KEY", KEY)
    usual = wandb.Settings  # The timeout is short for the sake of the end. A busy machine needs longer to start.
    monkeypatch.setattr(wandb, "Settings", lambda **settings: usual(**settings | {"init_timeout": 30}))
    outage = At(2, lambda _: setattr(service, "fault", 500))
    fit(tmp_path, [WandbLog(project="trial", timeout=1), FileLog(), outage], max_steps=3)
    [message] = about_wandb(recwarn)
    assert "did not take every row" in message
    [(_, history)] = on_disk(tmp_path, "run-*")
    assert ours(history) == rows(tmp_path) and len(history) == 3
    service.fault = None
    subprocess.run([sys.executable, "-m", *shlex.split(message.split("`")[1])], check=True, timeout=120)
    assert [[row["step"] for row in history] for history in service.histories.values()] == [[1, 2, 3]]


def test_a_sweeps_trial_gets_its_id_name_settings_and_texts(tmp_path, monkeypatch):
    (tmp_path / "trial.yaml").write_text("wandb_version: 1\nlr.init: {value: 0.25}\n")
    agent = {"MODE": "offline", "RUN_ID": "trial7", "NAME": "seven", "SWEEP_ID": "sweep1"}
    for name, value in (agent | {"SWEEP_PARAM_PATH": tmp_path / "trial.yaml"}).items():
        monkeypatch.setenv(f"WANDB_{name}", str(value))
    fit(tmp_path, [WandbLog(), At(2, lambda trainer: add_text(trainer, "sample", "<b>Hi"))], max_steps=2)
    [(run, history)] = on_disk(tmp_path)
    assert (run.run_id, run.display_name, run.sweep_id) == ("trial7", "seven", "sweep1")
    assert {item.key: item.value_json for item in run.config.update}["lr.init"] == "0.25"
    assert [(row["step"], row.get("sample")) for row in history] == [(1, None), (1, "<b>Hi"), (2, None)]
    assert ["&lt;b&gt;Hi" in page.read_text() for page in tmp_path.glob("wandb/offline-*/**/*.html")] == [True]


def test_it_writes_into_the_run_that_the_project_opened_under_the_same_id(tmp_path, monkeypatch):
    import wandb

    monkeypatch.setenv("WANDB_MODE", "offline")
    monkeypatch.setenv("WANDB_RUN_ID", "trial8")
    with wandb.init(dir=tmp_path) as run:
        fit(tmp_path, [WandbLog()], max_steps=2)
        run.log({"step": 3})
    assert [[row["step"] for row in history] for _, history in on_disk(tmp_path)] == [[1, 2, 3]]


def test_it_leaves_the_projects_own_run_alone(tmp_path, monkeypatch):
    from pytorch_lightning.loggers import WandbLogger

    monkeypatch.setenv("WANDB_MODE", "offline")
    logger = WandbLogger(save_dir=tmp_path, project="theirs")
    fit(tmp_path, [WandbLog(project="ours")], max_steps=2, logger=logger)
    logger.experiment.log({"afterwards": 1})
    logger.experiment.finish()
    runs = {run.project: ours(history) for run, history in on_disk(tmp_path)}
    assert [row["afterwards"] for row in runs["theirs"]] == [1]
    assert [row["step"] for row in runs["ours"]] == [1, 2]

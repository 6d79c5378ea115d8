"""A run whose mirror is slow, full, down, emptied or shared: a real S3 client against moto on loopback."""

import json
import os
import shutil
import signal
import threading
import time
from pathlib import Path

import fsspec
import pytest

from lm_modules.callbacks import EpochCheckpoint, GracefulStop, RunCheckpoint
from lm_modules.callbacks.errors import RunError
from lm_modules.callbacks.storage import retries
from tests.callbacks import strangers
from tests.callbacks.strangers import At
from tests.harness import cli, read_rows
from tests.test_formats import FINE_TUNE, FIXTURES

from .servers import S3, SECRET, closed_port, serving, use_s3_at

pytestmark = pytest.mark.slow

URL = "s3://runs/one"
MIRRORED = [f"--checkpoint.mirror={URL}", "--run_dir=run"]


@pytest.fixture(scope="module")
def server():
    with serving(app := S3()) as app.endpoint:
        yield app


@pytest.fixture
def s3(server, monkeypatch, tmp_path):
    """The server, with an empty bucket and a client of the test's own as `fs`."""
    use_s3_at(server.endpoint, monkeypatch, tmp_path)
    server.fs = fsspec.filesystem("s3", skip_instance_cache=True, use_listings_cache=False)
    server.fs.mkdir("runs")
    yield server
    server.open()
    server.fs.rm("runs", recursive=True)


def stored(s3):
    names = (name.removeprefix("runs/one/") for name in s3.fs.find("runs/one"))
    return {name: s3.fs.cat_file(f"runs/one/{name}") for name in names if not Path(name).name.startswith(".")}


def held(folder):
    files = (path for path in Path(folder).rglob("[!.]*") if path.is_file())
    return {path.relative_to(folder).as_posix(): path.read_bytes() for path in files}


def train(machine, steps, *more, **options):
    """Train another project's module on a machine, which is a folder."""
    saver = RunCheckpoint(machine, every_n_steps=2, mirror=URL)
    return strangers.fit(machine, [saver, *more], max_steps=steps, ckpt_path=saver.latest(), **options)


def test_a_run_never_starts_over_because_the_store_did_not_answer(fit, s3, monkeypatch, tmp_path):
    fit(*MIRRORED)
    before, longer = stored(s3), [*MIRRORED, "--trainer.max_steps=6"]
    shutil.rmtree("run")
    with closed_port() as stopped, monkeypatch.context() as patch:
        use_s3_at(stopped, patch, tmp_path)
        assert URL in fit(*longer, status=1).err
    for part in ("", "step-4.ckpt", "run.json"):
        s3.fail(S3.DOWN, "GET", part)
        said = fit(*longer, status=1).err
        assert "ServiceUnavailable" in said and SECRET not in said and not held("run")
    s3.open()
    assert stored(s3) == before

    faults = [S3.DOWN] * 3  # It comes back while the run waits.
    s3.gate = lambda *_: faults.pop() if faults else None
    assert "from run/checkpoints/step-4.ckpt" in fit(*longer).out
    assert [row["step"] for row in read_rows(Path("run"), "train/loss")] == [1, 2, 3, 4, 5, 6]


def test_a_mirror_of_the_last_release_is_carried_on_from_machine_to_machine(s3):
    shutil.copytree(FIXTURES / "format-1-finetune", ".", dirs_exist_ok=True)
    s3.fs.put("mirror/", "runs/one", recursive=True)
    command = [*FINE_TUNE.split(), "--data.pack=true", f"--checkpoint.mirror={URL}"]
    assert "from a/checkpoints/step-470.ckpt" in cli(*command, "--run_dir=a").out
    assert stored(s3) == held("a")
    assert "is complete: b/checkpoints/step-500.ckpt" in cli(*command, "--run_dir=b").out


def test_a_failed_listing_is_not_an_empty_store(s3):
    train("a", 2)
    s3.fs.rm("runs/one/.lineage.json")
    s3.gate = lambda method, path: S3.DOWN if path.rstrip("/") == "/runs" else None
    with pytest.raises(RunError, match="ServiceUnavailable"):
        RunCheckpoint("b", mirror=URL).latest()


def test_a_mirror_without_its_history_stops_an_empty_machine_and_is_mended_by_its_own(fit):
    mirrored, history = ["--checkpoint.mirror=store", "--run_dir=run"], Path("store/.lineage.json")
    fit(*mirrored)
    for damage in (lambda: history.write_text(""), history.unlink):
        damage()
        assert ".lineage.json" in fit(*mirrored, "--run_dir=empty", status=1).err
        assert held("store") == held("run") and not held("empty")
        assert "is complete" in fit(*mirrored).out
    assert "is complete" in fit(*mirrored, "--run_dir=empty").out


def test_checkpoints_count_that_a_history_does_not_list_yet(fit):
    fit("--checkpoint.mirror=store", "--run_dir=a")
    history = Path("store/.lineage.json")
    history.write_text(json.dumps(json.loads(history.read_text()) | {"files": {}, "tip": None}))
    resumed = fit("--checkpoint.mirror=store", "--run_dir=b", "--trainer.max_steps=5")
    assert "from b/checkpoints/step-4.ckpt" in resumed.out


def test_a_mirror_that_has_lost_its_checkpoints_is_no_fresh_start(s3):
    train("a", 4)
    s3.fs.rm("runs/one/checkpoints", recursive=True)
    with pytest.raises(RunError, match="none of its checkpoints is whole"):
        RunCheckpoint("b", mirror=URL).latest()


def test_a_place_that_cannot_be_written_is_found_before_training(fit, s3):
    result = fit("--checkpoint.mirror=s3://rnus/one", "--run_dir=run", status=1)
    assert "NoSuchBucket" in result.err and "mirrored to" not in result.out
    for fault in (S3.FULL, S3.DENIED):
        s3.fail(fault, "PUT")
        assert fault[1] in fit(*MIRRORED, status=1).err
    assert not held("run") and s3.fs.ls("") == ["runs"]


@pytest.mark.parametrize("url", ["s3:/runs/one", "s3:runs/one", "s3//runs/one"])
def test_a_slip_in_the_url_makes_no_local_folder(fit, url):
    assert f"Did you mean {URL}?" in fit(f"--checkpoint.mirror={url}", status=2).err
    assert not list(Path().glob("s3*"))


def test_the_status_is_0_only_once_the_last_checkpoint_is_in_the_store(fit, s3):
    s3.fail(S3.FULL, "PUT", "step-4")
    assert "not up to date" in fit(*MIRRORED, status=1).err
    assert "checkpoints/step-4.ckpt" in held("run")
    assert "is complete" not in fit(*MIRRORED, status=1).out
    s3.open()
    assert "is complete" in fit(*MIRRORED).out and stored(s3) == held("run")
    s3.fail(S3.DENIED, "PUT")  # With nothing to send, it writes nothing.
    assert "is complete" in fit(*MIRRORED).out


def test_a_finished_run_without_a_history_is_sent(fit):
    fit("--run_dir=a")
    os.remove("a/.lineage.json")
    fit("--checkpoint.mirror=store", "--run_dir=a")
    assert "is complete: b/checkpoints/step-4.ckpt" in fit("--checkpoint.mirror=store", "--run_dir=b").out


def test_a_file_where_the_mirror_needs_a_folder_is_left_alone(fit):
    Path("store").mkdir()
    Path("store/checkpoints").write_text("mine")
    assert "not up to date" in fit("--checkpoint.mirror=store", "--run_dir=a", status=1).err
    assert Path("store/checkpoints").read_text() == "mine"
    assert "own folder" in fit("--checkpoint.mirror=b", "--run_dir=b", status=2).err


def test_a_stop_on_a_signal_fails_if_its_checkpoint_is_not_mirrored(s3):
    def stop(_):
        s3.fail(S3.FULL, "PUT")
        signal.raise_signal(signal.SIGTERM)

    with pytest.raises(RunError, match="not up to date"):
        train("a", 9, GracefulStop(), At(3, stop))
    assert "checkpoints/step-3.ckpt" in held("a")


def test_an_outage_in_mid_run_is_a_warning_and_is_caught_up(s3):
    def come_back(_):
        while not any("not up to date" in str(warning.message) for warning in warned):
            time.sleep(0.01)
        s3.open()

    with pytest.warns(UserWarning, match="not up to date") as warned:
        train("a", 6, At(1, lambda _: s3.fail(S3.DOWN)), At(4, come_back))
    assert stored(s3) == held("a") and not any(SECRET in str(warning.message) for warning in warned)


def test_a_store_that_forbids_deleting_still_serves(s3):
    s3.gate = lambda method, path: S3.DENIED if method in ("POST", "DELETE") else None
    train("a", 2)
    with pytest.warns(UserWarning, match="keeps files"):
        train("a", 6)
    assert RunCheckpoint("b", mirror=URL).latest().name == "step-6.ckpt"


def test_what_the_store_has_lost_is_sent_again(fit, s3):
    fit(*MIRRORED)
    s3.fs.rm(["runs/one/checkpoints/step-4.ckpt", "runs/one/nanogpt-0.pth", "runs/one/metrics.jsonl"])
    s3.fs.pipe("runs/one/nanogpt-1.pth", b"cut short")
    s3.fs.pipe("runs/one/checkpoints/best.ckpt", bytes(len(held("run")["checkpoints/best.ckpt"])))
    fit(*MIRRORED)
    assert stored(s3) == held("run")


def test_a_store_that_is_emptied_in_mid_run_is_filled_again(s3):
    train("a", 5, EpochCheckpoint())
    train("a", 9, EpochCheckpoint(), At(6, lambda _: s3.fs.rm("runs/one/checkpoints", recursive=True)))
    assert stored(s3) == held("a")
    train("a", 12, EpochCheckpoint(), At(10, lambda _: s3.fs.rm("runs/one", recursive=True)))
    assert stored(s3) == held("a")


@pytest.mark.parametrize("name", ["config.yaml", "nanogpt.json"])
def test_a_users_own_file_at_the_url_is_never_replaced(fit, s3, name):
    s3.fs.pipe(f"runs/one/{name}", b"mine")
    result = fit(*MIRRORED, status=None)
    assert stored(s3)[name] == b"mine" and result.status and name in result.err


@pytest.mark.parametrize("shared_start", [0, 2])
def test_of_two_machines_the_loser_is_told_and_nothing_is_lost(s3, shared_start):
    """Machine a trains to the end while b, which has started, is held before its first update."""
    if shared_start:
        train("a", shared_start)
    with pytest.raises(RunError, match="went on elsewhere.*only in b"):
        train("b", 8, At(shared_start + 1, lambda _: train("a", 6)))
    assert stored(s3) == held("a") and "checkpoints/step-8.ckpt" in held("b")


def test_an_upload_that_arrives_late_does_not_replace_the_winners_checkpoint(s3):
    arrived, released = threading.Event(), threading.Event()

    def hold_the_first(method, path):
        if method == "PUT" and path.endswith("step-2.ckpt") and not arrived.is_set():
            arrived.set()
            released.wait(60)

    def overtake(_):
        assert arrived.wait(60)
        train("a", 4, seed=1)
        released.set()

    s3.gate = hold_the_first
    with pytest.raises(RunError, match="only in b"):
        train("b", 4, At(3, overtake))
    assert stored(s3) == held("a")


def test_a_machine_that_went_on_alone_does_not_prune_the_further_run(s3):
    def copy_the_folder(_):
        shutil.copytree("a", "b", ignore=shutil.ignore_patterns(".mirroring"))

    train("a", 8, At(3, copy_the_folder))
    alone = RunCheckpoint("b", every_n_steps=2)
    strangers.fit("b", [alone], max_steps=3, ckpt_path=alone.latest())
    with pytest.raises(ValueError, match="went on elsewhere"):
        train("b", 4)
    assert stored(s3) == held("a")


def test_an_upload_that_reports_no_progress_finishes_while_the_store_answers(s3, monkeypatch):
    probed = threading.Event()

    def slow(method, path):
        if path.endswith(".probe"):
            probed.set()
        if method == "PUT" and path.endswith("step-2.ckpt"):
            monkeypatch.setattr(retries, "PROBE_AFTER", 0)
            probed.wait(10)
            monkeypatch.setattr(retries, "PATIENCE", 1.5)
            time.sleep(2)
            monkeypatch.setattr(retries, "PATIENCE", 60)

    class Padded(strangers.Regressor):
        def on_save_checkpoint(self, checkpoint):
            checkpoint["padding"] = " " * 1_000_000

    s3.gate = slow
    train("a", 2, model=Padded)
    assert stored(s3) == held("a")

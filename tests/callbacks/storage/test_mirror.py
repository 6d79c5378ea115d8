"""The second copy of a run."""

import json
import shutil
import threading

import pytest
from fsspec.implementations.local import LocalFileSystem

from lm_modules.callbacks import EpochCheckpoint, FileLog, RunCheckpoint
from lm_modules.callbacks.errors import RunError, SettingError
from lm_modules.callbacks.storage import retries
from lm_modules.callbacks.storage.mirror import Mirror
from tests.callbacks.damage import flip
from tests.callbacks.strangers import At, column, fit, points, same_weights, saved, steps
from tests.test_formats import FIXTURES


@pytest.fixture
def run(tmp_path):
    """Train or go on training on a machine, which is a folder, with `tmp_path / "store"` as the mirror."""

    def run(machine, limit, *more, ckpt_path=None, **options):
        saver = RunCheckpoint(tmp_path / machine, every_n_steps=2, mirror=(tmp_path / "store").as_uri())
        used = [saver, EpochCheckpoint(), FileLog(), *more]
        return fit(tmp_path / machine, used, max_steps=limit, ckpt_path=ckpt_path or saver.latest(), **options)

    return run


def contents(folder):
    return {path.relative_to(folder): path.read_bytes() for path in folder.rglob("[!.]*") if path.is_file()}


def trained(trainer):
    return len(trainer.lightning_module.losses)


def test_an_empty_machine_goes_on_from_the_mirror_and_the_first_one_catches_up(tmp_path, run):
    run("a", 7, val=points)
    assert contents(tmp_path / "store") == contents(tmp_path / "a")
    assert trained(run("b", 12, val=points)) == 5
    assert saved(tmp_path / "store") == ["best.ckpt", *steps(10, 12)]
    last = run("a", 13, val=points)
    assert trained(last) == 1 and same_weights(last, fit(tmp_path, [], max_steps=13))
    assert column(tmp_path / "store", "step") == list(range(1, 14))
    assert sorted(path.name for path in (tmp_path / "store").glob("*.pth")) == [f"regressor-{n}.pth" for n in range(3)]


def test_a_half_copied_or_damaged_checkpoint_is_not_taken(tmp_path, run):
    run("a", 4)
    checkpoints = tmp_path / "store/checkpoints"
    (checkpoints / "step-6.ckpt").write_bytes((checkpoints / "step-4.ckpt").read_bytes()[:999])
    flip(checkpoints / "step-4.ckpt")
    with pytest.warns(UserWarning, match="store/checkpoints/step-4.ckpt is damaged"):
        resumed = run("b", 5)
    assert trained(resumed) == 3 and same_weights(resumed, fit(tmp_path, [], max_steps=5))
    assert saved(tmp_path / "store") == steps(4, 5)


def test_the_mirror_mends_a_damaged_local_checkpoint(tmp_path, run):
    run("a", 4)
    flip(tmp_path / "a/checkpoints/step-4.ckpt")
    assert trained(run("a", 5)) == 1


def test_what_a_run_archives_is_archived_in_the_mirror(tmp_path, run):
    run("a", 4)
    before = (tmp_path / "store/checkpoints/step-4.ckpt").read_bytes()
    run("a", 3, ckpt_path=tmp_path / "a/checkpoints/step-2.ckpt")
    assert saved(tmp_path / "store") == steps(2, 3)
    assert (tmp_path / "store/earlier-1/checkpoints/step-4.ckpt").read_bytes() == before
    assert trained(run("b", 5)) == 2


@pytest.mark.parametrize("recorded", [True, False])
def test_another_runs_mirror_is_left_alone(tmp_path, run, recorded):
    run("a", 2)
    if not recorded:
        (tmp_path / "store/.lineage.json").unlink()
    before, stranger = contents(tmp_path / "store"), RunCheckpoint(mirror=(tmp_path / "store").as_uri())
    with pytest.raises(SettingError, match="holds another run"):
        fit(tmp_path / "b", [stranger], max_steps=2, seed=1)
    assert contents(tmp_path / "store") == before


def test_a_store_that_hangs_holds_up_neither_training_nor_its_end(tmp_path, run, monkeypatch):
    answer = threading.Event()

    def hang(_):
        monkeypatch.setattr(retries, "PATIENCE", 0.1)
        monkeypatch.setattr(LocalFileSystem, "cat_file", lambda *_, **__: answer.wait(60))

    with pytest.raises(RunError, match="not up to date.*no answer"), pytest.warns(UserWarning, match="no answer"):
        run("a", 6, At(1, hang))
    answer.set()
    assert saved(tmp_path / "a") == steps(4, 6)


def test_a_history_in_a_mirror_cannot_name_a_file_outside_the_folder(tmp_path, run):
    run("a", 2)
    history = json.loads((path := tmp_path / "store/.lineage.json").read_text())
    history["files"]["../outside.pth"] = history["files"]["regressor-0.pth"] | {"step": 9}
    path.write_text(json.dumps(history))
    with pytest.raises(RunError, match="damaged"):
        RunCheckpoint(tmp_path / "b", mirror=path.parent.as_uri()).latest()


@pytest.mark.parametrize(
    ("url", "words"), [("s3://id:SECRET@bucket/run", "in the environment"), ("nowhere://bucket", "Protocol not known")]
)
def test_a_url_that_cannot_work_is_refused(url, words):
    with pytest.raises(SettingError, match=words) as error:
        RunCheckpoint(mirror=url)
    assert "SECRET" not in str(error.value)


def test_a_sharded_checkpoint_of_the_first_release_is_sent_mended_and_fetched(tmp_path):
    folder, store = shutil.copytree(FIXTURES / "format-1/llama-fsdp", tmp_path / "a"), tmp_path / "store"
    Mirror(store.as_uri(), folder).finish()
    (store / "checkpoints/step-3.ckpt/__1_0.distcp").write_bytes(b"cut short")
    Mirror(store.as_uri(), folder).finish()
    assert RunCheckpoint(tmp_path / "b", mirror=store.as_uri()).latest() == tmp_path / "b/checkpoints/step-3.ckpt"
    assert contents(tmp_path / "b/checkpoints") == contents(folder / "checkpoints")

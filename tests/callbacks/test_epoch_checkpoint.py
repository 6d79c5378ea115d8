"""Which weights EpochCheckpoint writes, and that it replaces no other run's."""

import json
from functools import partial

import pytest
import pytorch_lightning as pl
import torch

from lm_modules.callbacks import EpochCheckpoint, RunCheckpoint
from tests.callbacks.strangers import At, Regressor, fit, points


@pytest.mark.parametrize(
    ("every", "limit", "expected"),
    [(2, {"max_epochs": 4}, [0, 2, 3]), (1, {"max_steps": 7}, [0, 1]), (0, {"max_epochs": 2}, [1])],
)
def test_weights_are_kept_at_multiples_and_after_the_last_epoch(tmp_path, every, limit, expected):
    trainer = fit(tmp_path, [EpochCheckpoint(every_n_epochs=every, prefix="m")], **limit)
    assert sorted(path.name for path in tmp_path.glob("m*")) == [f"m-{epoch}.pth" for epoch in expected]
    last = torch.load(tmp_path / f"m-{expected[-1]}.pth", weights_only=True)
    torch.testing.assert_close(last, dict(trainer.lightning_module.state_dict()), rtol=0, atol=0)


def test_a_module_can_choose_its_layout_and_leave_a_record(tmp_path):
    class Tidy(Regressor):
        def plain_weights(self, state):
            return {"only": state["net.0.bias"]}

        def record(self):
            return {"width": 8}

    fit(tmp_path, [EpochCheckpoint()], Tidy, max_steps=1)
    assert list(torch.load(tmp_path / "tidy-0.pth", weights_only=True)) == ["only"]
    assert json.loads((tmp_path / "tidy.json").read_text()) == {"width": 8}


def weights_in(folder):
    return {path.name: path.read_bytes() for path in folder.glob("*.pth")}


def test_old_epochs_are_pruned_but_only_the_runs_own(tmp_path):
    (tmp_path / "other-0.pth").write_text("the user's")
    for epochs in (3, 4):
        saver, pruner = RunCheckpoint(tmp_path), EpochCheckpoint(prefix="m", keep_last=2, final=True)
        fit(tmp_path, [saver, pruner], max_epochs=epochs, ckpt_path=saver.latest())
    found = weights_in(tmp_path)
    assert sorted(found) == ["m-2.pth", "m-3.pth", "m-final.pth", "other-0.pth"]
    assert found["m-final.pth"] == found["m-3.pth"] and not list(tmp_path.glob("earlier-*"))


def test_a_second_run_keeps_the_first_ones_weights(tmp_path):
    fit(tmp_path, [EpochCheckpoint()], max_epochs=2)
    first = weights_in(tmp_path)
    with pytest.warns(UserWarning, match="earlier-1"):
        fit(tmp_path, [EpochCheckpoint()], max_epochs=1, seed=1)
    assert weights_in(tmp_path / "earlier-1") == first and list(weights_in(tmp_path)) == ["regressor-0.pth"]


def test_going_back_through_a_stock_checkpoint_keeps_the_later_weights(tmp_path):
    def run(**more):
        stock = pl.callbacks.ModelCheckpoint(tmp_path / "stock", "{epoch}", save_top_k=-1)
        fit(tmp_path, [stock, EpochCheckpoint()], max_epochs=3, enable_checkpointing=True, **more)

    run()
    first = weights_in(tmp_path)
    run(ckpt_path=tmp_path / "stock/epoch=0.ckpt", train=partial(points, 2))
    assert weights_in(tmp_path / "earlier-1") == {name: first[name] for name in ("regressor-1.pth", "regressor-2.pth")}
    assert weights_in(tmp_path)["regressor-0.pth"] == first["regressor-0.pth"]


def test_a_file_that_appears_during_the_run_is_not_replaced(tmp_path):
    theirs = At(2, lambda _: (tmp_path / "regressor-0.pth").write_text("the user's"))
    fit(tmp_path, [EpochCheckpoint(), theirs], max_epochs=1)
    assert weights_in(tmp_path / "earlier-1") == {"regressor-0.pth": b"the user's"}


def test_after_a_crash_the_run_writes_its_own_files_again_and_sets_nothing_aside(tmp_path):
    saver = RunCheckpoint(tmp_path, every_n_steps=4)
    with pytest.raises(ZeroDivisionError):
        fit(tmp_path, [saver, EpochCheckpoint(), At(7, lambda _: 1 / 0)], val=points, max_epochs=2)
    fit(tmp_path, [saver, EpochCheckpoint()], val=points, max_epochs=2, ckpt_path=saver.latest())
    assert len(weights_in(tmp_path)) == 2 and not list(tmp_path.glob("earlier-*"))

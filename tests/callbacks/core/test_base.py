"""The order in which callbacks run."""

import pytorch_lightning as pl

from lm_modules.callbacks import FileLog, GracefulStop, RunCheckpoint
from lm_modules.callbacks.core.base import Callback, Priority
from tests.callbacks.strangers import At, fit


class Early(Callback):
    priority = Priority.EARLY


def test_priorities_order_the_callbacks_and_each_internal_one_is_added_once(tmp_path):
    stock = pl.callbacks.ModelCheckpoint(tmp_path / "stock")
    given = [stock, GracefulStop(), FileLog(), At(1, print), RunCheckpoint(), FileLog(tmp_path / "second"), Early()]
    trainer = fit(tmp_path, given, max_steps=1, enable_checkpointing=True)
    assert [type(callback).__name__ for callback in trainer.callbacks] == [
        *["UpdateClock", "Early", "FileLog", "At", "RunCheckpoint", "FileLog", "GracefulStop"],
        *["MetricsRecorder", "ModelCheckpoint", "RunState"],
    ]

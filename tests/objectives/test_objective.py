"""An objective of the user's own: how it is chosen and recorded."""

import pytest
import torch

from lm_modules import LLaMA, Scores, load
from lm_modules.errors import UserError
from lm_modules.objectives import NextToken, instantiate
from tests.harness import loader, quiet_trainer
from tests.models.tiny import SIZES, batches


class Scaled(NextToken):
    def __init__(self, factor: float = 1.0) -> None:
        self.factor, self.helper = factor, torch.relu

    def loss(self, model, batch):
        return Scores(self.factor * super().loss(model, batch).loss)


def test_a_checkpoint_records_it_without_naming_code_and_loads_without_it(tmp_path):
    model, trainer, [batch] = LLaMA(objective=Scaled(2.0), **SIZES), quiet_trainer(max_steps=1), batches(1)
    trainer.fit(model, loader([batch]))
    trainer.save_checkpoint(tmp_path / "a.ckpt")
    record = torch.load(tmp_path / "a.ckpt", weights_only=True)["lm_modules"]
    assert record["settings"]["objective"] == {"name": "Scaled", "factor": 2.0}
    assert __name__.encode() not in (tmp_path / "a.ckpt").read_bytes()
    assert not model.reports_likelihood
    for plain in (load(tmp_path / "a.ckpt"), LLaMA.load_from_checkpoint(tmp_path / "a.ckpt")):
        assert plain.reports_likelihood
        torch.testing.assert_close(2 * plain.loss(batch).loss, model.loss(batch).loss)


@pytest.mark.parametrize("objective", [f"{__name__}.Scaled", {"class_path": f"{__name__}.Scaled"}])
def test_only_instantiate_imports_a_path_since_a_file_may_give_the_model_its_arguments(objective):
    with pytest.raises(UserError, match="objective must be lm or dpo"):
        LLaMA(objective=objective, **SIZES)
    assert type(instantiate(objective)) is Scaled


@pytest.mark.parametrize(
    ("objective", "words"),
    [
        ("dop", "not 'dop'"),
        ("torch.nn.ReLU", "subclass of Objective"),
        ({"class_path": f"{__name__}.Scaled", "init_args": {"factr": 2}}, "factr"),
        ({"class_path": f"{__name__}.Scaled", "init_args": {"factor": "much"}}, "float"),
    ],
)
def test_a_wrong_objective_is_refused_by_name(objective, words):
    with pytest.raises(UserError, match=words):
        instantiate(objective)

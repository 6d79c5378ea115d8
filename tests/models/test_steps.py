"""The shared training step, against the same update written out by hand."""

import copy
import csv

import pytest
import torch
import torch.nn.functional as F
from pytorch_lightning.loggers import CSVLogger

from tests.harness import History, loader, quiet_trainer
from tests.models.tiny import MODELS, batches, every_model, masked_rows, padded, train


@every_model
@pytest.mark.parametrize("micro_bsz", [1, 2])
def test_masked_batches_of_unequal_length_accumulate_to_the_whole_batch(make, micro_bsz):
    rows, whole = masked_rows(24), make()
    split = copy.deepcopy(whole)
    one = train(whole, [padded(rows[i : i + 8]) for i in range(0, 24, 8)], gradient_clip_val=0.5)
    parts = [padded(rows[i : i + micro_bsz]) for i in range(0, 24, micro_bsz)]
    many = train(split, parts, gradient_clip_val=0.5, accumulate_grad_batches=8 // micro_bsz)
    assert len(one.losses) == 3
    assert many.losses == pytest.approx(one.losses, abs=1e-5)
    assert many.grad_norms == pytest.approx(one.grad_norms, rel=1e-4)


def test_updates_equal_a_loop_written_by_hand():
    """The last update has two micro-batches where the others have three."""
    rows, model = masked_rows(8), MODELS["llama"](weight_decay=0.0)
    twin = copy.deepcopy(model)
    history = train(model, [padded([row]) for row in rows], gradient_clip_val=0.1, accumulate_grad_batches=3)

    optimizer = torch.optim.AdamW(twin.parameters(), lr=6e-4, betas=(0.9, 0.95), weight_decay=0.0)
    for update, first in enumerate(range(0, 8, 3)):
        inputs, targets = padded(rows[first : first + 3])
        loss = F.cross_entropy(twin(inputs).transpose(1, 2), targets)
        loss.backward()
        norm = torch.nn.utils.clip_grad_norm_(twin.parameters(), 0.1)
        optimizer.step()
        optimizer.zero_grad()
        assert norm > 0.1
        assert history.losses[update] == pytest.approx(loss.item(), rel=1e-5)
        assert history.grad_norms[update] == pytest.approx(norm.item(), rel=1e-5)
    torch.testing.assert_close(model.state_dict(), twin.state_dict(), atol=1e-5, rtol=0)


@every_model
def test_the_step_returns_the_cross_entropy_without_a_trainer(make):
    model, (inputs, targets) = make(), padded(masked_rows(4))
    expected = F.cross_entropy(model(inputs).transpose(1, 2), targets)
    assert model.training_step((inputs, targets), 0).item() == pytest.approx(expected.item(), abs=1e-6)


def test_a_logger_gets_each_updates_own_values(tmp_path):
    logger = CSVLogger(tmp_path)
    data, model = batches(3), MODELS["llama"]()
    history = History()
    quiet_trainer(max_epochs=2, logger=logger, log_every_n_steps=1, callbacks=[history]).fit(model, loader(data))
    with open(logger.experiment.metrics_file_path) as file:
        logged = [float(row["train/loss"]) for row in csv.DictReader(file)]
    assert logged == history.losses
    assert len(set(logged)) == 6


def test_an_update_with_no_target_changes_no_weight():
    model, (inputs, targets) = MODELS["rwkv4"](), batches(1)[0]
    before = copy.deepcopy(model.state_dict())
    history = train(model, [(inputs, torch.full_like(targets, -100))], gradient_clip_val=1.0)
    assert history.losses == [0]
    torch.testing.assert_close(model.state_dict(), before, atol=0, rtol=0)


@every_model
def test_validation_weights_by_token(make):
    model, rows = make(), masked_rows(5)
    inputs, targets = padded(rows)
    expected = F.cross_entropy(model(inputs).transpose(1, 2), targets).item()
    [metrics] = quiet_trainer().validate(model, loader(padded([row]) for row in rows), verbose=False)
    assert metrics == pytest.approx({"val/loss": expected, "val/ppl": torch.e**expected}, rel=1e-5)


@every_model
def test_activation_checkpointing_changes_nothing(make):
    data, histories = batches(3), []
    for grad_cp in (False, True):
        torch.manual_seed(1)
        histories.append(train(make(grad_cp=grad_cp), data))
    assert histories[1].updates == histories[0].updates


@every_model
@pytest.mark.parametrize("precision", ["32-true", "bf16-mixed", "bf16-true", "16-mixed"])
def test_one_layer_at_an_odd_context_trains_in_each_precision(make, precision):
    from pytorch_lightning.plugins import MixedPrecision

    # Given only the name, Lightning swaps fp16 for bf16 on a CPU.
    fp16 = {"plugins": MixedPrecision("16-mixed", "cpu", torch.amp.GradScaler("cpu"))}
    settings = fp16 if precision == "16-mixed" else {"precision": precision}
    model = make(n_layer=1, allow_bf16_true=precision == "bf16-true")
    history = train(model, batches(1) * 12, gradient_clip_val=1.0, **settings)
    assert history.losses[-1] < history.losses[0] - 0.02


@pytest.mark.slow
@pytest.mark.parametrize("make", [MODELS["rwkv7"], MODELS["llama"]], ids=["rwkv7", "llama"])
def test_compiled_blocks_train_alike(make):
    from torch._inductor import config

    data, histories = batches(3), []
    for compiled in (False, True):
        torch.manual_seed(1)
        with config.patch({"cpp.vec_isa_ok": False}):  # Probing for vector instructions takes many seconds.
            histories.append(train(make(compile=compiled, n_layer=1), data))
    assert histories[1].losses == pytest.approx(histories[0].losses, abs=1e-5)
    assert histories[1].grad_norms == pytest.approx(histories[0].grad_norms, rel=1e-4)

"""Resuming under each engine, on other numbers of ranks, and under another engine."""

from functools import partial

import pytest
import torch

from lm_modules.errors import UserError
from lm_modules.strategies import checkpoints
from lm_modules.strategies.deepspeed import DeepSpeed

from .ranks import on_ranks, run_ranks
from .runs import train
from .test_training import one_process


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    """A function to the checkpoint of a model's fourth update on two ranks."""
    folder = tmp_path_factory.mktemp("saved")

    def save(model, strategy):
        path = folder / f"{model}-{strategy}.ckpt"
        if not path.exists():
            on_ranks(2, train, model, strategy, 2, steps=4, save_to=path)
        return path

    return save


@pytest.mark.slow
@pytest.mark.parametrize(
    ("model", "first", "then", "ranks"),
    [
        ("rwkv7", "ddp", "ddp", 1),
        ("rwkv7", "ddp", "fsdp", 2),
        ("rwkv7", "fsdp", "fsdp", 1),
        ("rwkv7", "fsdp", "fsdp", 4),
        ("rwkv7", "fsdp", "auto", 1),
        ("rwkv7", "fsdp", "ddp", 2),
        ("llama", "tensor_parallel", "fsdp", 2),
        ("llama", "ddp", "tensor_parallel", 2),
        ("gpt2", "fsdp", "fsdp", 1),
        ("lora", "fsdp", "auto", 1),
        ("lora", "zero3", "zero3", 2),
        ("gpt2", "zero3", "zero3", 2),
        ("llama", "deepspeed_stage_2", "deepspeed_stage_1", 2),
        ("llama", "deepspeed_stage_2", "deepspeed_stage_2_offload", 2),
    ],
)
def test_a_resumed_run_keeps_its_optimiser_state(saved, model, first, then, ranks):
    path, expected = saved(model, first), one_process(model)
    # Another seed shows that every weight comes from the checkpoint, the frozen ones too.
    outcomes = run_ranks(ranks, train, model, then, ranks, ckpt_path=path, options={"seed": 1})
    assert not (printed := "".join(outcome.output for outcome in outcomes)), printed
    run = outcomes[0].value
    assert run.losses == pytest.approx(expected.losses[4:], abs=1e-4, rel=0)
    assert run.norms == pytest.approx(expected.norms[4:], abs=1e-4, rel=0)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("first", "then", "ranks", "cause"),
    [
        ("deepspeed_stage_2", "deepspeed_stage_2", 1, "saved on 2 ranks"),
        ("deepspeed_stage_2", "zero3", 2, "ZeRO stage 2"),
        ("zero3", partial(DeepSpeed, config={"zero_optimization": {"stage": 3, "sub_group_size": 64}}), 2, "sub_group"),
        ("deepspeed_stage_2", "fsdp", 2, "DeepSpeed's own form"),
        ("deepspeed_stage_2", "auto", 1, "DeepSpeed's own form"),
        ("ddp", "deepspeed_stage_2", 2, "without DeepSpeed"),
        ("tensor_parallel", "deepspeed_stage_2", 2, "FSDP's own form"),
    ],
)
def test_a_resume_that_would_lose_the_optimiser_state_is_refused(saved, first, then, ranks, cause):
    for rank in run_ranks(ranks, train, "llama", then, ranks, ckpt_path=saved("llama", first)):
        assert isinstance(rank.error, UserError), rank.output
        assert cause in str(rank.error) and "--weights" in str(rank.error)


def test_a_folder_without_its_description_or_from_a_later_release_is_refused(tmp_path):
    with pytest.raises(UserError, match="not a whole checkpoint"):
        checkpoints.read_meta(tmp_path, "FSDP")
    torch.save({"shards": {"format_version": checkpoints.SHARDS_VERSION + 1}}, tmp_path / "meta.pt")
    with pytest.raises(UserError, match="Upgrade"):
        checkpoints.read_meta(tmp_path, "FSDP")

"""The command line on two ranks, with all of its callbacks."""

import json
import os
import resource
import shutil
import signal
import sys

import pytest
import torch
from pytorch_lightning import Callback

from lm_modules import load
from lm_modules.commands import fit
from lm_modules.commands.main import main

from ..conftest import ROOT
from ..harness import cli, read_rows
from .pool import run_pooled
from .ranks import run_ranks

pytestmark = pytest.mark.slow

OVERLAYS = {
    "ddp": ["--config", "ddp.yaml"],
    "fsdp": ["--config", "fsdp.yaml"],
    "zero2": ["--config", "deepspeed.yaml"],
    "zero3": ["--trainer.strategy", "deepspeed_stage_3"],
    "tensor": ["--config", "tensor-parallel.yaml"],
    "one": ["--trainer.accumulate_grad_batches", "4"],
}


def tiny_fit(run_dir, strategy, *more, recipe="llama.yaml"):
    """Eight updates of 8 rows, in two epochs, with a row in the log for each."""
    sizes = "--n_layer 1 --n_embd 32 --ctx_len 16 --micro_bsz 2 --epoch_steps 4 --warmup_steps 2 --data.val_tokens 160"
    trainer = "--trainer.max_steps 8 --trainer.accumulate_grad_batches 2 --trainer.log_every_n_steps 1"
    quiet = "--accelerator cpu --trainer.enable_progress_bar false --loss_plot null"
    words = ["fit", "--config", recipe, *f"{sizes} {trainer} {quiet}".split(), *OVERLAYS[strategy], *more]
    return [str(word) for word in (*words, "--run_dir", run_dir)]


def _status(argv):
    fit.SAMPLE_TOKENS = 2  # Sharded weights are gathered again for each.
    try:
        return main(argv)
    except SystemExit as exit:
        return exit.code


def command(argv, ranks=2, status=0, entry=_status, run=run_pooled, **kwargs):
    """What each rank printed. With `run=run_ranks`, the ranks are new processes."""
    outcomes = run(ranks, entry, [str(word) for word in argv], **kwargs)
    assert [rank.value for rank in outcomes] == [status] * ranks, "\n".join(rank.output for rank in outcomes)
    return [rank.output for rank in outcomes]


def losses(run_dir):
    return {row["step"]: row["train/loss"] for row in read_rows(run_dir, "train/loss")}


def assert_same_losses(run_dir, expected_dir):
    assert list(losses(run_dir)) == list(range(1, 9))
    assert losses(run_dir) == pytest.approx(losses(expected_dir), abs=1e-4)
    found, expected = ([row["val/loss"] for row in read_rows(folder, "val/loss")] for folder in (run_dir, expected_dir))
    assert found[-1] == pytest.approx(expected[-1], abs=1e-4)


@pytest.fixture(scope="module")
def one_process(tmp_path_factory):
    folder = tmp_path_factory.mktemp("one")
    command(tiny_fit(folder, "one"), ranks=1)
    return folder


class Signal(Callback):
    """Sends SIGTERM to some ranks, in the middle of the third update."""

    def __init__(self, ranks: list[int]):
        self.ranks = ranks

    def on_train_batch_start(self, trainer, model, batch, index):
        if trainer.global_step == 2 and index % 2 == 0 and trainer.global_rank in self.ranks:
            os.kill(os.getpid(), signal.SIGTERM)


def signal_to(*ranks):
    return ["--trainer.callbacks", json.dumps([{"class_path": f"{__name__}.Signal", "init_args": {"ranks": ranks}}])]


@pytest.mark.parametrize("strategy", ["ddp", "fsdp", "zero2", "zero3"])
def test_a_run_gives_the_losses_and_files_of_one_process(tmp_path, one_process, strategy):
    first, second = command(tiny_fit(tmp_path, strategy))
    assert second == "" and "2 CPU processes" in first and "Sample:" in first and "warn" not in first.lower()
    assert_same_losses(tmp_path, one_process)
    assert [row["tokens"] for row in read_rows(tmp_path, "train/loss")] == [128 * step for step in range(1, 9)]
    assert (tmp_path / "llama-1.pth").is_file()
    tokens = torch.arange(16)[None]
    expected = load(one_process)(tokens)
    for weights in (tmp_path, tmp_path / "llama-1.pth", tmp_path / "checkpoints" / "best.ckpt"):
        torch.testing.assert_close(load(weights)(tokens), expected, atol=1e-4, rtol=0)
    assert "complete" in command(tiny_fit(tmp_path, strategy))[0]


@pytest.mark.parametrize(
    ("strategy", "ranks"),
    [("ddp", [0]), ("fsdp", [1]), ("zero2", [0, 1]), ("zero3", [1]), ("tensor", [1])],
)
def test_sigterm_saves_and_the_resumed_run_is_identical(tmp_path, strategy, ranks):
    whole, broken, dropout = tmp_path / "whole", tmp_path / "broken", ["--model.dropout", "0.2"]
    command(tiny_fit(whole, strategy, *dropout))
    command(tiny_fit(broken, strategy, *dropout, *signal_to(*ranks)), status=143)
    assert [path.name for path in (broken / "checkpoints").iterdir()] == ["step-3.ckpt"]
    command(tiny_fit(broken, strategy, *dropout), run=run_ranks)  # Nothing but the folder carries over.
    assert losses(broken) == losses(whole) and len(read_rows(broken, "train/loss")) == 8
    torch.testing.assert_close(load(broken).state_dict(), load(whole).state_dict(), atol=0, rtol=0)


@pytest.mark.parametrize(("first", "then"), [("ddp", "ddp"), ("fsdp", "fsdp"), ("fsdp", "one"), ("zero2", "zero3")])
def test_saved_on_two_ranks_and_resumed_on_one_with_twice_the_accumulation(tmp_path, one_process, first, then):
    command(tiny_fit(tmp_path, first, *signal_to(0)), status=143)
    command(tiny_fit(tmp_path, then, "--devices", "1", *OVERLAYS["one"]), ranks=1)
    assert_same_losses(tmp_path, one_process)


def _in_folder(argv):
    os.chdir(argv[0])
    return _status(argv[1:])


@pytest.mark.parametrize(("stage", "ranks"), [(2, 2), (3, 1)])
def test_the_releases_zero_2_run_resumes_in_its_own_layout_and_in_another(tmp_path, stage, ranks):
    folder = shutil.copytree(ROOT / "tests/fixtures/format-1", tmp_path / "copy")
    layout = f"--trainer.strategy deepspeed_stage_{stage} --devices {ranks} --micro_bsz {2 // ranks}".split()
    words = [folder, "fit", "--config", "llama-zero2/config.yaml", "--trainer.max_steps=6", *layout]
    assert "Resuming" in command(words, ranks, entry=_in_folder, run=run_ranks)[0]
    expected = json.loads((folder / "expected.json").read_text())["llama-zero2"]["losses"]
    assert list(losses(folder / "llama-zero2").values()) == pytest.approx(expected, abs=1e-5)


@pytest.mark.parametrize("strategy", ["fsdp", "zero3"])
def test_pretrained_weights_frozen_under_lora_train_and_export_as_on_one_process(tmp_path, one_process, strategy):
    lora = ["--weights", one_process, "--model.lora_rank", "2"]
    command(tiny_fit(tmp_path / "one", "one", *lora), ranks=1)
    command(tiny_fit(tmp_path / "two", strategy, *lora))
    assert_same_losses(tmp_path / "two", tmp_path / "one")
    assert losses(tmp_path / "two")[1] < losses(one_process)[1]
    command(["export", "--weights", tmp_path / "two", "--format", "hf", "--out", tmp_path / "hf"], ranks=1)
    tokens = torch.arange(16)[None]
    torch.testing.assert_close(load(tmp_path / "hf")(tokens), load(tmp_path / "one")(tokens), atol=1e-4, rtol=0)


@pytest.mark.parametrize(
    ("recipe", "file", "strategy"), [("rwkv.yaml", "rwkv-1.pth", "zero3"), ("nanogpt.yaml", "nanogpt-1.pth", "fsdp")]
)
def test_weight_files_have_full_shapes(tmp_path, recipe, file, strategy):
    for folder, chosen, ranks in (("one", "one", 1), ("two", strategy, 2)):
        command(tiny_fit(tmp_path / folder, chosen, recipe=recipe), ranks=ranks)
    one, two = (torch.load(tmp_path / folder / file, weights_only=True) for folder in ("one", "two"))
    assert {name: x.shape for name, x in one.items()} == {name: x.shape for name, x in two.items()}
    one, two = (load(tmp_path / folder / file)(torch.arange(16)[None]) for folder in ("one", "two"))
    torch.testing.assert_close(two, one, atol=1e-4, rtol=0)


@pytest.mark.parametrize("strategy", ["ddp", "fsdp", "zero3", "tensor"])
def test_validate_scores_one_window_on_two_ranks(tmp_path, one_process, strategy):
    (tmp_path / "short.txt").write_text("the value of x")
    argv = ["validate", "--weights", one_process, "--data.path", tmp_path / "short.txt", "--accelerator", "cpu"]
    expected = json.loads(command(argv, ranks=1)[0].splitlines()[-1])
    first, second = command([*argv, *OVERLAYS[strategy]])
    assert json.loads(first.splitlines()[-1]) == pytest.approx(expected, rel=1e-5) and second == ""


def _on_a_small_disk(argv):
    signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    resource.setrlimit(resource.RLIMIT_FSIZE, (100_000, 100_000))
    return _status(argv)


@pytest.mark.parametrize("strategy", ["fsdp", "zero3"])
def test_a_full_disk_leaves_the_earlier_checkpoint_whole(tmp_path, one_process, strategy):
    command(tiny_fit(tmp_path, strategy, *signal_to(0)), status=143)
    argv = tiny_fit(tmp_path, strategy, "--epoch_checkpoint", "null")
    first, _ = command(argv, status=1, entry=_on_a_small_disk, run=run_ranks)
    assert "Could not write" in first and "Traceback" not in first
    assert "step-3.ckpt" in command(tiny_fit(tmp_path, strategy))[0]
    assert_same_losses(tmp_path, one_process)


@pytest.mark.parametrize("strategy", ["fsdp", "zero3"])
def test_two_slurm_nodes_train_one_model(tmp_path, one_process, strategy):
    job = {"SLURM_JOB_ID": "7", "SLURM_STEP_ID": "0", "SLURM_JOB_NAME": "train", "SLURM_NODELIST": "127.0.0.1"}
    job |= {"SLURM_NNODES": "2", "SLURM_NTASKS": "2", "SLURM_NTASKS_PER_NODE": "1", "SLURM_LOCALID": "0"}
    tasks = [job | {"SLURM_PROCID": rank, "SLURM_NODEID": rank} for rank in "01"]
    first, second = command(tiny_fit(tmp_path, strategy), run=run_ranks, environments=tasks)
    assert "over 2 nodes" in first and second == ""
    assert_same_losses(tmp_path, one_process)


def test_a_users_deepspeed_json_is_used(tmp_path, one_process):
    zero = {"stage": 3, "stage3_param_persistence_threshold": 0, "reduce_bucket_size": "auto"}
    config = {
        "zero_optimization": zero,
        "train_batch_size": 8,
        "gradient_clipping": "auto",
        "bf16": {"enabled": "auto"},
    }
    (tmp_path / "ds.json").write_text(json.dumps(config))
    own = ["--trainer.strategy", "DeepSpeedStrategy", "--trainer.strategy.config", tmp_path / "ds.json"]
    assert "ZeRO-3" in command(tiny_fit(tmp_path / "run", "zero2", *own))[0]
    assert_same_losses(tmp_path / "run", one_process)

    for mistake, words in (
        ({"train_batch_size": 64}, "train_batch_size"),
        ({"zero_optimization": {"stag": 3}}, "stag"),
    ):
        (tmp_path / "ds.json").write_text(json.dumps(config | mistake))
        output = command(tiny_fit(tmp_path / words, "zero2", *own), status=2)[0]
        assert words in output.split("error:")[-1] and "Traceback" not in output


def test_the_7b_recipe_is_summarised_without_being_allocated(tmp_path):
    def peak():
        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)

    before = peak()
    out = cli("fit", "--config", "llama-7b.yaml", "--dry_run", "--run_dir", tmp_path / "run").out
    assert "6,738,415,616 trainable" in out and "FSDP on 4" in out and "8,192 a step" in out and "600,000 steps" in out
    assert "weights 6.7 GB, gradients 6.7 GB, optimizer 13.5 GB" in out
    assert peak() - before < 500e6 and not (tmp_path / "run").exists()

"""GRPO and distillation from the command line: resuming, ranks, logs and failures."""

import json
import re

import pytest
import torch
import yaml

from lm_modules import load
from tests.callbacks.test_wandb_log import on_disk
from tests.harness import cli, read_rows
from tests.strategies.ranks import on_ranks
from tests.strategies.runs import strategy_of

from .tiny import early_letters, save, write_prompts

REWARDS = "--objective.rewards=[tests.objectives.tiny.early_letters, tests.objectives.tiny.even_records]"
GRPO = ["--config=grpo.yaml", REWARDS, "--objective.group_size=4", "--objective.max_new_tokens=12"]
STRATEGIES = ["ddp", "fsdp", "deepspeed_stage_2", "zero3"]
CASES = {
    "grpo": ("rwkv7", [*GRPO, "--objective.scale_rewards=batch"]),
    "grpo-kl": ("llama", [*GRPO, "--objective.beta=0.1", "--objective.loss_type=grpo"]),
    "grpo-lora": ("gemma", [*GRPO, "--objective.beta=0.1", "--model.lora_rank=2"]),
    "grpo-qlora": ("llama", [*GRPO, "--config=qlora.yaml"]),
    "distill": ("rwkv7", ["--config=distill.yaml", "--objective.teacher={folder}/gemma.ckpt"]),
    "on-policy": (
        "llama",
        ["--config=distill.yaml", "--objective.teacher={folder}/rwkv7.ckpt", "--objective.on_policy=true"]
        + ["--objective.max_new_tokens=12", "--model.lora_rank=2"],
    ),
}
SHARDED = [(case, name) for case in CASES for name in STRATEGIES if (case, name) != ("grpo-qlora", "zero3")]
SHARDED += [("grpo-kl", "tensor")]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("runs")
    for name in ("rwkv7", "llama", "gemma"):
        save(name, folder / f"{name}.ckpt", **{"n_kv_head": 2} if name == "llama" else {})
    write_prompts(folder / "prompts.jsonl", 50)
    return folder


def command(folder, case, run, steps, *more):
    weights, flags = CASES[case]
    data = [f"--data.path={folder}/prompts.jsonl", "--data.micro_bsz=4", "--trainer.accelerator=cpu"]
    loop = ["--lr.init=1e-3", "--lr.total_steps=20", "--validations=null", "--trainer.log_every_n_steps=1"]
    loop += ["--loss_plot=null", f"--trainer.max_steps={steps}", f"--run_dir={folder / run}"]
    flags = [flag.format(folder=folder) for flag in flags]
    return ["fit", "--config=finetune.yaml", *flags, f"--weights={folder / weights}.ckpt", *data, *loop, *more]


def curves(run, split="train"):
    rows = read_rows(run, f"{split}/loss")
    return [{name: x for name, x in row.items() if name.startswith(f"{split}/")} for row in rows]


def assert_same_weights(first, second, atol=0.0):
    torch.testing.assert_close(load(first).state_dict(), load(second).state_dict(), atol=atol, rtol=0)


@pytest.mark.parametrize("case", ["grpo", pytest.param("grpo-lora", marks=pytest.mark.slow), "on-policy"])
def test_20_updates_are_7_and_13(folder, case):
    for run, steps in ("whole", 20), ("parts", 7), ("parts", 20):
        cli(*command(folder, case, f"{case}-{run}", steps, "--data.micro_bsz=1", "--trainer.accumulate_grad_batches=2"))
    whole, parts = folder / f"{case}-whole", folder / f"{case}-parts"
    assert len(curves(whole)) == 20 and curves(parts) == curves(whole)
    assert_same_weights(whole, parts)


def _run(commands):
    for words in commands:
        cli(*words)


def _strategy_flags(folder, strategy):
    flags = ["--trainer.devices=2", "--data.micro_bsz=1", "--trainer.accumulate_grad_batches=2"]
    if strategy == "tensor":
        return ["--config=tensor-parallel.yaml", "--trainer.devices=2"]
    if strategy != "zero3":
        return [*flags, f"--trainer.strategy={strategy}"]
    given = {"class_path": "lm_modules.strategies.deepspeed.DeepSpeed"}
    given["init_args"] = {"config": {"zero_optimization": strategy_of("zero3").config["zero_optimization"]}}
    return [*flags, f"--trainer.strategy={json.dumps(given)}"]


@pytest.fixture(scope="module")
def sharded(folder):
    """Each case in one process, and under each strategy with a stop after two of its three updates."""
    for case in CASES:
        cli(*command(folder, case, f"{case}-one", 3))
    commands = []
    for case, strategy in SHARDED:
        flags = _strategy_flags(folder, strategy)
        commands += [command(folder, case, f"{case}-{strategy}", steps, *flags) for steps in (2, 3)]
    on_ranks(2, _run, commands, timeout=900)
    return folder


@pytest.mark.slow
@pytest.mark.parametrize(("case", "strategy"), SHARDED)
def test_two_ranks_give_the_losses_of_one_process(sharded, case, strategy):
    """Their completions end at different times, and one has no prompt in the last batch of validation."""
    one, two = sharded / f"{case}-one", sharded / f"{case}-{strategy}"
    found, wanted = [*curves(two), curves(two, "val")[-1]], [*curves(one), curves(one, "val")[-1]]
    for row, wanted_row in zip(found, wanted, strict=True):
        assert row == pytest.approx(wanted_row, abs=1e-5, rel=1e-4)
    if "grpo" not in case:
        stored = b"".join(file.read_bytes() for file in (two / "checkpoints").rglob("*") if file.is_file())
        assert set(re.findall(rb"(teacher\.)?network\.[\w.]+\.weight", stored)) == {b""}


FAULT = {"rank": None}  # The rank on which the function below raises.


def fragile(completions, trainer_state, **_):
    if trainer_state.global_step == 3 and FAULT["rank"] == int(not trainer_state.is_world_process_zero):
        raise KeyError("no grade")
    return early_letters(completions)


def _fail_and_mend(words, rank):
    FAULT["rank"] = rank
    error = cli(*words, status=2).err
    FAULT["rank"] = None
    return error, cli(*words).out


def test_a_failed_reward_stops_the_run_and_loses_no_update(folder):
    flags = [f"--objective.rewards=[{__name__}.fragile]", "--data.micro_bsz=2", "--trainer.accumulate_grad_batches=2"]
    cli(*command(folder, "grpo", "unbroken", 5, *flags))
    error, resumed = _fail_and_mend(command(folder, "grpo", "mended", 5, *flags), 0)
    assert "prompts.jsonl, line " in error and "the reward fragile raised KeyError: 'no grade'" in error
    assert "The run is saved in" in error and "step-3.ckpt" in resumed
    assert curves(folder / "mended") == curves(folder / "unbroken")
    assert_same_weights(folder / "mended", folder / "unbroken")


def _fail_on_rank_1(commands):
    return [_fail_and_mend(words, 1) for words in commands]


@pytest.mark.slow
def test_so_does_one_on_another_rank(folder):
    flags = [f"--objective.rewards=[{__name__}.fragile]"]
    cli(*command(folder, "grpo", "alone", 5, *flags))
    strategies = ["fsdp", "zero3"]
    commands = [
        command(folder, "grpo", f"mended-{name}", 5, *flags, *_strategy_flags(folder, name)) for name in strategies
    ]
    first, _ = on_ranks(2, _fail_on_rank_1, commands)
    for name, (error, resumed) in zip(strategies, first, strict=True):
        assert "the reward fragile raised KeyError" in error and "step-3.ckpt" in resumed
        rewards = [[row["train/reward"] for row in curves(folder / run)] for run in ("alone", f"mended-{name}")]
        assert rewards[0] == rewards[1]


def test_the_logs_the_closing_lines_and_validate_follow_the_reward(folder):
    words = command(folder, "grpo", "logged", 6, "--lr.init=1e-2", "--validations=3")
    words.remove("--loss_plot=null")
    out, run = cli(*words).out, folder / "logged"
    names = {"reward", "reward/early_letters", "reward/even_records", "completion_length", "cut_off", "no_signal"}
    for split in ("train", "val"):
        assert {f"{split}/{name}" for name in (*names, "entropy")} <= curves(run, split)[-1].keys()
    rewards = {row["step"]: row["val/reward"] for row in read_rows(run, "val/reward")}
    best = max(rewards, key=rewards.get)
    assert f"Before tuning it was {rewards[0]:.4f}. The best was {rewards[best]:.4f}, at step {best}" in out
    checkpoint = torch.load(run / "checkpoints" / "best.ckpt", weights_only=True)
    assert checkpoint["global_step"] == best
    assert list(checkpoint["callbacks"]["LossPlot"]["best"]) == ["val/reward"]
    assert "--- reward " in (run / "train_log.txt").read_text()

    scored = json.loads(cli("validate", "--config", run / "config.yaml").out.splitlines()[-1])
    assert scored["val/reward"] == pytest.approx(rewards[6])
    assert "held out prompts" in cli("validate", "--weights", run, status=2).err
    assert "val/ppl" in cli("validate", "--weights", run, "--data.path", folder / "prompts.jsonl").out
    assert "complete" in cli("fit", "--config", run / "config.yaml").out


@pytest.mark.slow
def test_completions_reach_wandb_as_text(folder):
    cli(*command(folder, "grpo", "wandb", 2, "--wandb_log.project=rewards"))
    [(_, history)] = on_disk(folder / "wandb")
    assert sum("train/reward" in row for row in history) == 2
    assert sum("--- reward " in row.get("completions", "") for row in history) == 2


@pytest.mark.slow
def test_compare_goes_by_the_reward(tmp_path):
    recipe = ["--configs", "llama.yaml", "--config=grpo-digits.yaml", "--seeds=1", "--tokens=2560", "--validations=3"]
    out = cli("compare", *recipe, "--run_dir", tmp_path).out
    [run] = [file.parent for file in tmp_path.rglob("metrics.jsonl")]
    best = max(row["val/reward"] for row in read_rows(run, "val/reward"))
    assert "Best validation reward" in out and f"| {best:.4f} " in out


def test_a_run_is_found_by_its_teachers_fingerprint(folder, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "moved.ckpt").write_bytes((folder / "gemma.ckpt").read_bytes())
    words = [word for word in command(folder, "distill", "", 1) if not word.startswith("--run_dir")]
    cli(*words, "--objective.teacher=moved.ckpt")
    [run] = (tmp_path / "runs").iterdir()
    stored = yaml.safe_load((run / "config.yaml").read_text())["model"]["init_args"]["objective"]
    assert stored["init_args"]["teacher"] == str(tmp_path / "moved.ckpt")
    assert "Resuming from" in cli(*words, "--trainer.max_steps=2").out
    other = [f"--objective.teacher={folder}/llama.ckpt", f"--run_dir={run}", "--trainer.max_steps=3"]
    assert "teacher" in cli(*words, *other, status=2).err


def test_a_new_student_takes_its_teachers_tokenizer(folder):
    recipe = ["--config=rwkv7.yaml", "--config=distill.yaml", "--model.n_layer=1", "--model.n_embd=64"]
    recipe += [f"--objective.teacher={folder}/gemma.ckpt", f"--data.path={folder}/prompts.jsonl", "--loss_plot=null"]
    cli("fit", *recipe, "--trainer.max_steps=2", "--run_dir", folder / "new")
    assert load(folder / "new").tokenizer_record == load(folder / "gemma.ckpt").tokenizer_record
    assert "has another vocabulary" in cli("fit", *recipe, "--data.tokenizer=byte", "--dry_run", status=2).err


def test_a_later_file_adds_to_the_objective_and_lora_raises_the_rate(folder, tmp_path):
    (tmp_path / "own.yaml").write_text(
        "objective:\n  rewards: [exact_answer, {pattern: 'a+'}]\n  group_size: 3\n  beta:\n"
    )
    recipe = [f"--config={name}" for name in ("finetune.yaml", "grpo.yaml", "lora.yaml", tmp_path / "own.yaml")]
    out = cli("fit", *recipe, f"--weights={folder}/llama.ckpt", f"--data.path={folder}/prompts.jsonl", "--dry_run").out
    assert "24 completions of up to 512" in out and "from 1e-05 to 1e-06" in out


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--config=grpo.yaml"], "GRPO needs a reward"),
        (["--config=distill.yaml"], "--objective.teacher"),
        ([REWARDS], "Add --config grpo.yaml"),
        ([*GRPO, "--objective.num_generations=4"], "The nearest is --objective.group_size"),
        ([*GRPO, "--objective.group_size=many"], "objective.group_size must be of type int"),
        ([*GRPO, "--data.pack=true"], "Turn data.pack off"),
        (["--data.prompts=true"], "data.prompts leaves the answers out"),
    ],
)
def test_mistakes_are_named(folder, flags, message):
    given = [f"--weights={folder}/llama.ckpt", f"--data.path={folder}/prompts.jsonl", "--dry_run"]
    assert message in cli("fit", "--config=finetune.yaml", *flags, *given, status=2).err


@pytest.mark.slow
@pytest.mark.parametrize("recipe", ["rwkv7.yaml", "llama.yaml"])
def test_the_example_multiplies_its_held_out_reward(recipe, tmp_path):
    """A quarter of the run."""
    short = ["--trainer.max_steps=100", "--lr.total_steps=400", "--validations=1", "--loss_plot=null"]
    cli("fit", "--config", recipe, "--config=grpo-digits.yaml", *short, "--run_dir", tmp_path)
    first, last = (row["val/reward"] for row in read_rows(tmp_path, "val/reward"))
    assert last > 5 * first > 0

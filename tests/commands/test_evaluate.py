"""tests/inference/test_adapter.py holds the scores to those of lm-eval's own backend."""

import io
import json
import re
import sys
from pathlib import Path

import pytest

from tests.conftest import ROOT
from tests.harness import cli, read_rows
from tests.inference.local import WORDS, save_chat_model, write_tasks


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return save_chat_model(tmp_path_factory.mktemp("model"))


def test_without_lm_eval_there_is_one_message(folder, monkeypatch):
    monkeypatch.setitem(sys.modules, "lm_eval", None)
    result = cli("evaluate", "--weights", folder, "--tasks", "hellaswag", status=2)
    assert "pip install lm-eval" in result.err and result.err.count("\n") == 1


@pytest.mark.slow
@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--limit", 0], "limit must be"),
        (["--limit", 2.5], "limit must be"),
        (["--num_fewshot", -1], "num_fewshot must be"),
        (["--tasks", ","], "no task to run"),
        (["--include_path", "absent"], "not a folder"),
        (["--max_length", 129], "only 128 positions"),
        (["--batch_size", 0], "batch_size must be"),
    ],
)
def test_mistakes_get_one_line(folder, tmp_path, flags, message):
    result = cli("evaluate", "--weights", folder, "--tasks", write_tasks(tmp_path) / "choice.yaml", *flags, status=2)
    assert message in result.err.splitlines()[-1] and result.out == ""


@pytest.mark.slow
def test_a_misspelt_name_is_looked_up_among_lm_evals_own(folder, monkeypatch):
    from lm_eval.tasks import manager

    # It indexes all that lies beside it, which takes ten seconds.
    monkeypatch.setattr(manager, "__file__", str(Path(manager.__file__).with_name("hellaswag") / "manager.py"))
    assert "Did you mean hellaswag?" in cli("evaluate", "--weights", folder, "--tasks", "helaswag", status=2).err


@pytest.mark.slow
def test_the_manuals_task_and_python_examples_run(tmp_path, monkeypatch):
    def blocks(page, language):
        return re.findall(rf"```{language}\n(.*?)```", (ROOT / "docs" / page).read_text(encoding="utf-8"), re.DOTALL)

    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("datasets.config.HF_DATASETS_CACHE", tmp_path / "cache")
    monkeypatch.setattr("lm_eval.evaluator.add_env_info", lambda results: None)  # It takes seconds.
    save_chat_model(tmp_path / "tuned")
    (tmp_path / "tasks").mkdir()
    (tmp_path / "tasks" / "quiz.yaml").write_text(blocks("evaluation.md", "yaml")[0])
    (tmp_path / "quiz.jsonl").write_text(blocks("evaluation.md", "json")[0])
    names = {}
    for page in ("generation.md", "evaluation.md"):
        exec("".join(blocks(page, "python")), names)
    assert len(names["texts"]) == 2 and len(names["chat"].messages) == 3
    out = cli("evaluate", "--weights", "tuned", "--tasks", "tasks/quiz.yaml").out
    assert json.loads(out.splitlines()[-1]) == names["report"]["results"]
    assert "quiz" in cli("evaluate", "--weights", "tuned", "--apply_chat_template", "--tasks", "tasks/quiz.yaml").out


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:Some contexts lose")
def test_fit_logs_the_scores_and_samples_of_a_model_that_then_chats(folder, tmp_path, monkeypatch):
    answer = {"role": "assistant", "content": "the lazy dog"}
    chats = [json.dumps({"messages": [{"role": "user", "content": word}, answer]}) for word in WORDS * 4]
    (tmp_path / "chats.jsonl").write_text("\n".join(chats))
    run, task = tmp_path / "run", write_tasks(tmp_path / "tasks", records=3) / "rolling.yaml"
    fit = ["fit", "--config=finetune.yaml", "--weights", folder, "--data.path", tmp_path / "chats.jsonl"]
    fit += ["--run_dir", run, "--data.ctx_len=64", "--lr.init=1e-2", "--lr.warmup_steps=0", "--trainer.max_steps=40"]
    fit += ["--trainer.accelerator=cpu", "--loss_plot=null", "--samples.max_tokens=20", "--validations=1"]
    assert "no task file" in cli(*fit, "--benchmarks.tasks=absent.yaml", status=2).err and not run.exists()

    assert "\nassistant\nthe lazy dog\n\nFiles are in" in cli(*fit, "--benchmarks.tasks", task).out
    assert 'assistant\\nthe lazy dog"' in (run / "train_log.txt").read_text(encoding="utf-8")
    [row] = read_rows(run, "benchmark/rolling/bits_per_byte")
    results = json.loads(cli("evaluate", "--weights", run, "--tasks", task).out.splitlines()[-1])
    assert row["benchmark/rolling/bits_per_byte"] == pytest.approx(results["rolling"]["bits_per_byte,none"])
    monkeypatch.setattr(sys, "stdin", io.StringIO("fox\n"))
    assert cli("chat", "--weights", run, "--temperature=0").out == "the lazy dog\n"

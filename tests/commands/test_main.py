"""What the commands print: users' text stays text, and a run shows how it goes."""

import io
import json
import re
from contextlib import redirect_stderr, redirect_stdout
from types import SimpleNamespace

import click
import pytest
from pytorch_lightning import Callback
from tqdm import tqdm

from lm_modules.commands.main import main
from tests.harness import cli, read_rows

from .tiny import fit_args

TITLE = "\x1b]0;t\x07"  # Sets the window's title.
SHOWN = r"\x1b]0;t\x07"
CONTROL = re.compile("[\x00-\x08\x0b\x0c\x0e-\x1f\x7f-\x9f]")


class Terminal(io.StringIO):
    def isatty(self):
        return True


def at_a_terminal(*args):
    with redirect_stdout(screen := Terminal()), redirect_stderr(screen):
        main([str(arg) for arg in args])
    return screen.getvalue()


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    """A run in which the corpus, its name and the folder's name all hold escape sequences."""
    home = tmp_path_factory.mktemp("terminal")
    corpus, folder = home / f"a{TITLE}.txt", home / f"run{TITLE}"
    text = f"{TITLE}a\x9b2J {'the lazy dog sleeps ' * 400}"
    corpus.write_text(text * 2, encoding="utf-8")
    (home / "val.txt").write_text(text, encoding="utf-8")
    command = fit_args(corpus, "--run_dir", folder, "--data.val_path", home / "val.txt", "--data.val_tokens=64")
    printed = cli(*command, "--samples.max_tokens=8", "--lr.init=1e-2", "--lr.final=1e-3")
    return SimpleNamespace(corpus=corpus, folder=folder, printed=printed)


def test_fit_prints_no_control_character_of_a_corpus_or_a_name(run):
    assert not CONTROL.search(run.printed.out + run.printed.err) and "\r" not in run.printed.out
    assert f"run{SHOWN}" in run.printed.out and SHOWN in run.printed.out.partition("Sample:")[2].splitlines()[1]


@pytest.mark.parametrize("command", ["generate", "validate", "preview", "export", "an error"])
def test_nor_does_any_other_command(run, command):
    args = {
        "generate": ["generate", "--weights", run.folder, "--prompt", TITLE, "--max_tokens=30"],
        "validate": ["validate", "--weights", run.folder],
        "preview": ["preview", "--data.path", run.corpus],
        "export": ["export", "--weights", run.folder, "--format=hf", "--out", run.folder / "hf"],
        "an error": ["fit", "--config", f"absent\rover{TITLE}.yaml"],
    }[command]
    screen = at_a_terminal(*args).replace("\x1b[A", "")  # A progress bar moves the cursor up.
    assert SHOWN in screen and not CONTROL.search(screen) and "\rover" not in screen


def test_a_pipe_gets_generated_text_as_it_is(run):
    assert cli("generate", "--weights", run.folder, "--prompt", TITLE, "--max_tokens=0").out == TITLE


class Draws(Callback):
    def on_train_end(self, *_):
        click.secho("wandb's way", bold=True, err=True)
        with tqdm(desc=TITLE, position=1, total=1):
            pass


def test_libraries_still_draw_but_a_bars_title_stays_text(run, tmp_path):
    screen = at_a_terminal(
        *fit_args(run.corpus, "--run_dir", tmp_path, f"--trainer.callbacks={__name__}.Draws", steps=1)
    )
    assert "\x1b[1mwandb's way" in screen and f"\r{SHOWN}" in screen and "\x1b[A" in screen


def test_the_progress_bar_shows_the_speed_and_the_learning_rate(run):
    row = read_rows(run.folder, "lr")[-1]
    found = re.findall(r"6/6 .* loss ([\d.]+), lr ([\d.e-]+), ([\d,]+) tokens/s", run.printed.err)[-1]
    assert found[:2] == (f"{row['train/loss']:.4f}", "1.00e-03")
    assert float(found[2].replace(",", "")) == pytest.approx(row["tokens_per_s"], abs=1)


def test_each_sample_is_printed(run):
    logged = re.findall(r'sample at step (\d+): (".*")', (run.folder / "train_log.txt").read_text(), re.ASCII)
    assert [step for step, _ in logged] == ["3", "6"]
    for step, text in logged:
        assert f"Sample at step {step}:\n{ascii(json.loads(text))[1:-1]}\n" in run.printed.err

"""The manual's links, commands and its example of a new architecture."""

import json
import re
import shlex

import pytest
import torch

from lm_modules import load
from lm_modules.commands.config_files import bundled_names
from tests.commands.tiny import fit_args, write_corpus
from tests.conftest import ROOT
from tests.harness import cli, read_rows

PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
every_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)


def blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", page.read_text(encoding="utf-8"), re.DOTALL)


def fit_commands():
    for page in PAGES:
        for line in "".join(blocks(page, "(?:bash|sh)")).replace("\\\n", " ").splitlines():
            if found := re.search(r"(?:lm-modules|cli\.py|lm_modules) (fit .*)", line):
                yield shlex.split(found[1], comments=True)


@every_page
def test_links_lead_somewhere(page):
    assert page.name == "README.md" or f"(docs/{page.name})" in PAGES[0].read_text(encoding="utf-8")
    for target, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text(encoding="utf-8")):
        linked = page.parent / target if target else page
        assert linked.exists(), target
        if anchor:
            headings = re.findall(r"^#+ (.*)", linked.read_text(encoding="utf-8"), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings]


def test_the_manual_names_every_bundled_config():
    text = (ROOT / "docs" / "configs.md").read_text(encoding="utf-8")
    assert [name for name in bundled_names() if f"`{name}`" not in text] == []


@pytest.mark.slow
def test_every_fit_command_parses():
    """Without the reader's own files and classes, and without downloads."""
    commands = list(fit_commands())
    assert len(commands) > 10
    for words in commands:
        ours = [word for word in words if not word.endswith(".yaml") or word in bundled_names()]
        if ours == words:
            cli("fit", "--config=rwkv.yaml", *words[1:], "--weights=null", "--print_config", *_our_class(words))


def _our_class(words):
    return ["--model=LLaMA"] if "mixer.Mixer" in words else []


def test_the_readmes_python_example_runs(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    [source], names = blocks(PAGES[0], "python"), {}
    exec(source, names)
    assert names["model"](torch.zeros(2, 5, dtype=torch.long)).shape == (2, 5, names["data"].vocab_size)
    assert read_rows(tmp_path / "out", "val/loss")[-1]["step"] == 20


def test_the_example_architecture_trains_loads_and_continues_from_a_state(tmp_path, monkeypatch):
    [source] = blocks(ROOT / "docs" / "architectures.md", "python")
    (tmp_path / "mixer.py").write_text(source)
    monkeypatch.syspath_prepend(tmp_path)
    run = tmp_path / "run"
    flags = ["--model=mixer.Mixer", "--model.grad_cp=true", "--run_dir", run, "--lr.init=2e-2", "--data.epoch_steps=30"]
    assert "Sample" in cli(*fit_args(write_corpus(tmp_path / "words.txt"), *flags, steps=30)).out
    loss = read_rows(run, "val/loss")[-1]["val/loss"]
    assert loss < 2
    scored = cli("validate", "--model=mixer.Mixer", "--weights", run, "--trainer.accelerator=cpu").out
    assert json.loads(scored.splitlines()[-1])["val/loss"] == pytest.approx(loss, abs=1e-6)

    from mixer import Mixer

    model, tokens = load(run / "mixer-0.pth", Mixer), torch.randint(20, (2, 9))
    state = model.new_state()
    torch.testing.assert_close(torch.cat([model(part, state) for part in tokens.split(4, 1)], 1), model(tokens))

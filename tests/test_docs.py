"""The manual's links, names, commands and examples. Those of a page with a test file of its own run there."""

import re
import shlex
from dataclasses import fields
from pkgutil import resolve_name

import pytest
import torch
import yaml

import lm_modules
from lm_modules.commands.command_line import bundled_names
from lm_modules.objectives import GRPO
from tests.commands.tiny import write_corpus
from tests.conftest import ROOT
from tests.harness import cli, read_rows

PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md")), ROOT / "CHANGELOG.md"]
every_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)


def blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", page.read_text(encoding="utf-8"), re.DOTALL)


def fit_commands():
    for page in (page for page in PAGES if page.name != "extending.md"):  # Its commands have tests of their own.
        for line in "".join(blocks(page, "(?:bash|sh)")).replace("\\\n", " ").splitlines():
            if found := re.search(r"(?:lm-modules|cli\.py|lm_modules) (fit .*)", line):
                yield shlex.split(found[1], comments=True)


@every_page
def test_links_lead_somewhere(page):
    assert page.name == "README.md" or f"({page.relative_to(ROOT).as_posix()})" in PAGES[0].read_text(encoding="utf-8")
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
        if all(word in bundled_names() for word in words if word.endswith(".yaml")):
            cli("fit", "--config=rwkv.yaml", *words[1:], "--weights=null", "--print_config")


def test_the_readmes_python_example_runs(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    [source], names = blocks(PAGES[0], "python"), {}
    exec(source, names)
    assert names["model"](torch.zeros(2, 5, dtype=torch.long)).shape == (2, 5, names["data"].vocab_size)
    assert read_rows(tmp_path / "out", "val/loss")[-1]["step"] == 20


@pytest.mark.slow
def test_the_examples_of_rewards_run(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    page, names = ROOT / "docs/rewards.md", {}
    exec("".join(blocks(page, "python")), names)
    assert names["trainer"].callback_metrics["train/reward"] > 0.5
    assert names["brief_and_right"]([[{"content": "19."}]], [19]) == [0.997]
    objective = GRPO(**yaml.safe_load(*blocks(page, "yaml"))["objective"])
    assert [each.name for each in fields(objective) if f"`{each.name}`" not in page.read_text(encoding="utf-8")] == []


def test_the_example_of_data_runs(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_corpus(tmp_path / "book.txt", words=2000)
    names = {}
    exec("".join(blocks(ROOT / "docs/data.md", "python")), names)
    assert names["model"].vocab_size == len(set((tmp_path / "book.txt").read_text()))


def test_every_name_that_the_manual_shows_can_be_imported():
    text = "".join(page.read_text(encoding="utf-8") for page in PAGES if page.name != "CHANGELOG.md")
    names = set(re.findall(r"\blm_modules(?:\.\w+)+", text))
    for module, members in re.findall(r"from (lm_modules[\w.]*) import ([\w, ]+)", text):
        names.update(f"{module}.{member.strip()}" for member in members.split(","))
    assert "lm_modules.callbacks.RunCheckpoint" in names
    for name in sorted(names):
        resolve_name(name)


@pytest.mark.parametrize(
    "term",
    ["KV cache", "RoPE", "GQA", "MFU", "BOS", "EOS", "SFT", "loss mask", "sequence length", "gradient accumulation"],
)
def test_a_search_for_the_usual_term_finds_a_page(term):
    pages = [page for page in ROOT.glob("docs/*.md") if page.name != "architecture.md"]
    text = " ".join(" ".join(page.read_text(encoding="utf-8") for page in pages).split())
    assert re.search(rf"\b{term}\b", text, re.IGNORECASE)


@pytest.mark.parametrize("name", lm_modules.ARCHITECTURES)
def test_the_page_of_models_has_every_setting(name):
    text = (ROOT / "docs" / "models.md").read_text(encoding="utf-8")
    sections = "".join(part for part in text.split("\n## ") if part.startswith(("Every model", name)))
    assert [setting for setting in getattr(lm_modules, name).defaults() if f"`{setting}`" not in sections] == []

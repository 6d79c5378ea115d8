"""A release's commands keep working, and find their runs. Each `interface.yaml` in `fixtures` came from a release."""

import pytest
import yaml

from tests.commands.tiny import write_corpus
from tests.conftest import ROOT
from tests.harness import cli

RELEASES = [yaml.safe_load(path.read_text()) for path in sorted(ROOT.glob("tests/fixtures/format-*/interface.yaml"))]


def released(section):
    return [item for release in RELEASES for item in release[section].items()]


@pytest.mark.parametrize("command, options", released("options"))
def test_a_command_keeps_its_options(command, options):
    words = cli(command, "--help").out.replace("[", " ").replace(",", " ").split()
    assert [name for name in options if f"--{name}" not in words] == []


def test_flags_and_bundled_configs_stay():
    values = {"precision": "bf16", "data_type": "utf-8", "strategy": "ddp", "accelerator": "cpu", "load_model": ""}
    for release in RELEASES:
        flags = [f"--{flag}={values.get(flag, 1)}" for flag in release["flags"]]
        assert "n_layer: 1" in cli("fit", "--config=rwkv-lm.yaml", *flags, "--print_config").out
        assert [name for name in release["configs"] if not (ROOT / "configs" / name).is_file()] == []


@pytest.mark.parametrize("config, folder", released("default_folders"))
def test_a_default_run_folder_keeps_its_name(config, folder, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    corpus = write_corpus(tmp_path / "words.txt")
    assert folder in cli("fit", "--config", config, "--data.path", corpus, "--dry_run").out.split()

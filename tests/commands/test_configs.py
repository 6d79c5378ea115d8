"""Config files: the bundled ones, layering, and the forms in which people save them."""

import subprocess
import sys

import pytest
import yaml

from lm_modules.commands.config_files import bundled_names, parse_yaml, read_config
from lm_modules.errors import UserError
from tests.conftest import ROOT
from tests.harness import cli

TEXT = "# Café\nlr:\n  init: 6e-4\ntrainer:\n  max_steps: 1_000\n"


def settings(*args):
    return yaml.safe_load(cli("fit", *args, "--print_config").out)


@pytest.mark.parametrize("name", bundled_names())
def test_every_bundled_config_loads_and_opens_with_a_comment(name):
    file = read_config(name)
    assert file.header
    # An overlay needs a recipe under it, and pretrained weights would be a download.
    found = settings("--config=llama.yaml", f"--config={name}", "--weights=null")
    for key, value in file.settings.get("data", {}).items():
        assert str(found["data"][key]) == str(value)
    assert file.settings.get("model", {}).get("init_args", {}).items() <= found["model"]["init_args"].items()


def test_files_layer_and_flags_come_last(tmp_path):
    (tmp_path / "a.yaml").write_text("model: {init_args: {n_layer: 2}}\nlr: {final: 0}\nfile_log: null\nwandb_log: {}")
    found = settings("--model.n_embd=64", "--lr.init=1e-2", "-c", "rwkv", "--config", tmp_path / "a.yaml")
    assert found["model"]["init_args"] == {"version": 4, "n_layer": 2, "n_embd": 64}
    assert [found["lr"][key] for key in ("init", "final", "decay")] == [1e-2, 0, "cosine"]
    assert found["file_log"] is None
    assert found["wandb_log"] is not None


def test_a_section_left_blank_turns_nothing_off(tmp_path):
    (tmp_path / "a.yaml").write_text("checkpoint:\n  # keep_last: 5\ntrainer:\nmodel:\n")
    assert settings("--config=rwkv.yaml", "--config", tmp_path / "a.yaml") == settings("--config=rwkv.yaml")


def test_another_class_keeps_the_settings_that_it_shares():
    found = settings("--config=rwkv.yaml", "--model=llama", "--model.init_args.n_head=2")
    assert found["model"] == {"class_path": "lm_modules.LLaMA", "init_args": {"n_layer": 4, "n_embd": 128, "n_head": 2}}


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le"])
@pytest.mark.parametrize("newline", ["\n", "\r\n"])
def test_a_config_reads_the_same_however_it_was_saved(tmp_path, encoding, newline):
    path = tmp_path / "mön réglage.YAML"
    path.write_bytes(TEXT.replace("\n", newline).encode(encoding))
    assert read_config(str(path)).settings == {"lr": {"init": 0.0006}, "trainer": {"max_steps": 1000}}


@pytest.mark.parametrize(
    "text, value",
    [("6E-4", 6e-4), ("6e5", 600_000), ("1.0", 1.0), ("010", 10), ("00:01:30:00", "00:01:30:00"), ("7B", "7B")],
)
def test_numbers_mean_what_people_mean(text, value):
    assert repr(parse_yaml(text, "")) == repr(value)


@pytest.mark.parametrize(
    "text, words",
    [
        ("lr:\n  init: 1\nlr:\n  final: 1\n", "line 3: the key lr stands twice"),
        ("lr:\n\tinit: 1\n", "not tabs"),
        ("lr:\xa01\ndata: {}\n", "no-break spaces"),
        ("\n", "is empty"),
        ("- 1\n- 2\n", "must hold settings"),
        ("a: 1\n---\nb: 2\n", "2 YAML documents"),
        ("lr: !!python/object/apply:os.getcwd []\n", "line 1"),
    ],
)
def test_a_broken_config_is_refused_with_its_cause(tmp_path, text, words):
    (tmp_path / "a.yaml").write_text(text)
    with pytest.raises(UserError, match=words):
        read_config(str(tmp_path / "a.yaml"))


@pytest.mark.parametrize("text, key", [("foo: 1", "foo"), ("data: {foo: 1}", "data.foo"), ("lr: {foo: 1}", "lr.foo")])
def test_an_unknown_key_is_named_with_its_file(tmp_path, text, key):
    (tmp_path / "a.yaml").write_text(text)
    error = cli("fit", "--config=rwkv.yaml", "--config", tmp_path / "a.yaml", status=2).err
    assert f"a.yaml: There is no setting {key}." in error


def test_bare_help_imports_no_torch():
    result = subprocess.run([sys.executable, "-Ximporttime", ROOT / "cli.py", "--help"], capture_output=True, text=True)
    assert result.returncode == 0
    assert "rwkv.yaml" in result.stdout
    assert "lm_modules.commands.main" in result.stderr
    assert "torch" not in result.stderr


@pytest.mark.parametrize(
    "args, word",
    [
        (["fit", "--help"], "--data.ctx_len"),
        (["fit", "--model.help", "RWKV"], "head_qk"),
        (["fit", "--lr.help"], "warmup_steps"),
        (["compare", "--help"], "--seeds"),
    ],
)
def test_help_lists_the_settings(args, word):
    assert word in cli(*args).out

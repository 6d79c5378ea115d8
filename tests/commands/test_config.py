"""Config files: the bundled ones, layering, and the forms in which people save them."""

import inspect
import re
import subprocess
import sys
from typing import get_args

import pytest
import yaml

from lm_modules import LanguageModel, NanoGPT, TokenData
from lm_modules.callbacks import LRSchedule
from lm_modules.callbacks.errors import SettingError
from lm_modules.commands.command_line import bundled_names, parse_yaml, read_command_line, read_config
from lm_modules.commands.config import parse_config
from lm_modules.commands.settings import CALLBACKS, setting_types
from lm_modules.errors import UserError
from lm_modules.models.filling import empty
from lm_modules.models.registry import ARCHITECTURES
from lm_modules.strategies.layout import read_layout
from tests.commands.tiny import write_corpus
from tests.conftest import ROOT
from tests.harness import cli
from tests.inference.local import write_tasks

TEXT = "# Café\nlr:\n  init: 6e-4\ntrainer:\n  max_steps: 1_000\n"


def settings(*args):
    return yaml.safe_load(cli("fit", *args, "--print_config").out)


@pytest.mark.parametrize("name", bundled_names())
def test_every_bundled_config_loads_and_opens_with_a_comment(name):
    file = read_config(name)
    assert file.header
    # An overlay needs a recipe under it, and pretrained weights would be a download.
    found = settings("--config=rwkv7.yaml", f"--config={name}", "--weights=null")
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


def test_a_trial_of_a_wandb_sweep_logs_to_wandb(monkeypatch):
    monkeypatch.setenv("WANDB_SWEEP_ID", "abc123")
    assert settings("--config=rwkv.yaml")["wandb_log"] is not None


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


def test_all_unknown_settings_are_named_at_once_each_with_the_nearest(tmp_path):
    (tmp_path / "a.yaml").write_text("data: {ctxlen: 8}")
    nearest = {
        "max_steps": "trainer.max_steps",
        "model.n_layers": "model.n_layer",
        "lr.warmup": "lr.warmup_steps",
        "head_siz": "head_size",
        "learning_rate": "lr.init",
    }
    flags = [f"--{name}=1" for name in nearest]
    lines = cli("fit", "--config=rwkv.yaml", "--config", tmp_path / "a.yaml", *flags, status=2).err.splitlines()
    assert lines[0].endswith("a.yaml: There is no setting data.ctxlen. The nearest is data.ctx_len.")
    assert [line.strip() for line in lines[1:]] == [
        f"There is no setting {name}. The nearest is --{other}." for name, other in nearest.items()
    ]


def test_a_count_may_be_typed_as_a_power_of_ten_and_a_name_stays_a_name():
    found = settings("--config=rwkv.yaml", "--trainer.max_steps=1e4", "--data.val_tokens=2.5e3", "--run_dir=1e4")
    assert (found["trainer"]["max_steps"], found["data"]["val_tokens"], found["run_dir"]) == (10_000, 2500, "1e4")


def test_the_latest_kind_of_length_replaces_the_others(tmp_path):
    def lengths(*flags):
        found = settings("--config=rwkv.yaml", "--config", tmp_path / "a.yaml", *flags)
        return found["trainer"]["max_steps"], found["max_tokens"], found["max_passes"]

    (tmp_path / "a.yaml").write_text("max_tokens: 1e6")
    assert lengths() == (-1, 1_000_000, None)
    assert lengths("--trainer.max_steps=5") == (5, None, None)
    assert lengths("--max_passes=2", "--trainer.max_steps=5") == (5, None, 2)


def test_a_file_may_choose_the_optimiser_as_under_lightnings_cli(tmp_path):
    (tmp_path / "a.yaml").write_text("optimizer: {class_path: torch.optim.SGD, init_args: {lr: 0.5, momentum: 0.9}}")
    found = settings("--config=rwkv.yaml", "--config", tmp_path / "a.yaml", "--optimizer.init_args.nesterov=true")
    assert found["model"]["init_args"]["optimizer"]["init_args"] == {"momentum": 0.9, "nesterov": True}
    assert found["lr"]["init"] == 0.5


def test_a_flag_adds_to_the_objective_that_a_file_names(tmp_path):
    (tmp_path / "a.yaml").write_text("objective: {class_path: mine.Loss, init_args: {a: 1}}")
    found = settings("--config=rwkv.yaml", "--config", tmp_path / "a.yaml", "--objective.b=2")
    assert found["model"]["init_args"]["objective"] == {"class_path": "mine.Loss", "init_args": {"a": 1, "b": 2}}


def test_a_wrong_type_is_named_with_its_file_and_a_quoted_number_stays_text(tmp_path):
    (tmp_path / "a.yaml").write_text("data: {micro_bsz: many}")
    (tmp_path / "b.yaml").write_text("run_dir: '1e4'\ndata: {label_words: {0: '1e4'}}")
    error = cli("fit", "--config=rwkv.yaml", "--config", tmp_path / "a.yaml", "--config=lora.yaml", status=2).err
    assert "a.yaml: data.micro_bsz must be of type int, not many." in error
    found = settings("--config=rwkv.yaml", "--config", tmp_path / "b.yaml")
    assert (found["run_dir"], found["data"]["label_words"]) == ("1e4", {0: "1e4"})


def test_a_config_cannot_be_changed_and_one_command_leaves_nothing_for_the_next():
    before = settings("--config=rwkv.yaml")
    flags = ["--trainer.callbacks+=Timer", "--lr.total_steps=3", "--checkpoint=null", "--wandb_log.project=a"]
    config = parse_config("fit", read_command_line(["--config=llama.yaml", *flags]))
    with pytest.raises(AttributeError):
        config.weights = "other"
    with pytest.raises(TypeError):
        config.data["ctx_len"] = 8
    assert settings("--config=rwkv.yaml") == before


class Scaled(LRSchedule):
    def __init__(self, scale: float = 1.0):
        super().__init__(1e-3 * scale)


def test_a_section_takes_a_subclass_with_settings_of_its_own():
    found = settings("--config=rwkv.yaml", f"--lr={__name__}.Scaled", "--lr.scale=2")
    assert found["lr"] == {"class_path": f"{__name__}.Scaled", "init_args": {"scale": 2}}


def test_every_number_has_a_range(tmp_path):
    """No count, size or rate makes sense at -2. Each goes straight to the part that takes it."""
    corpus, tasks = write_corpus(tmp_path / "words.txt"), write_tasks(tmp_path / "tasks")
    model = NanoGPT(vocab_size=256, n_layer=1, n_head=1, n_embd=8)
    model.tokenizer_record = {"kind": "byte"}

    def give(name):
        section, _, key = name.rpartition(".")
        if section == "data":
            TokenData(corpus, **{"ctx_len": 16, key: -2}).open()
        elif section == "benchmarks":
            CALLBACKS[section](str(tasks / "choice.yaml"), **{key: -2}).check(model)
        elif section == "samples":
            CALLBACKS[section](**{key: -2}).check(model)
        elif section in CALLBACKS:
            CALLBACKS[section](**{key: -2})
        elif section in ARCHITECTURES:
            with empty():
                ARCHITECTURES[section](**{"vocab_size": 8, "n_layer": 1, key: -2})
        else:
            read_layout(dict(parse_config("fit", read_command_line([f"--{name}=-2"])).trainer))

    types = setting_types("fit")
    for name in ("RWKV", "LLaMA", "NanoGPT"):
        for base in (LanguageModel, ARCHITECTURES[name]):
            types |= {f"{name}.{key}": item.annotation for key, item in inspect.signature(base).parameters.items()}
    numbers = [name for name, kind in types.items() if {kind, *get_args(kind)} & {int, float}]
    numbers = [
        name
        for name in numbers
        if name.partition(".")[2] not in ("seed", "holdout_seed", "mix", "betas", "ranks", "pre_ffn")
    ]
    assert len(numbers) > 80
    taken = []
    for name in numbers:
        try:
            give(name)
            taken.append(name)
        except (UserError, SettingError) as error:
            assert name.rpartition(".")[2] in str(error)
    assert not taken, " ".join(taken)


def test_the_short_help_is_short_and_names_only_real_settings():
    for command in ("fit", "validate"):
        text = cli(command, "--help").out
        assert len(text.splitlines()) < 60
        named = set(re.findall(r"^  --([\w.]+)", text, re.MULTILINE)) - setting_types(command).keys()
        assert {name.partition(".")[0] for name in named} <= {
            "config",
            "model",
            "optimizer",
            "objective",
            "print_config",
        }


def test_bare_help_imports_no_torch():
    result = subprocess.run([sys.executable, "-Ximporttime", ROOT / "cli.py", "--help"], capture_output=True, text=True)
    assert result.returncode == 0
    assert "rwkv.yaml" in result.stdout
    assert "lm_modules.commands.main" in result.stderr
    assert "torch" not in result.stderr


@pytest.mark.parametrize(
    "args, word",
    [
        (["fit", "--help"], "--lr.init"),
        (["fit", "--help", "all"], "--trainer.detect_anomaly"),
        (["fit", "--data.help"], "--data.val_fraction"),
        (["fit", "--model.help", "RWKV"], "head_qk"),
        (["fit", "--lr.help"], "warmup_steps"),
        (["compare", "--help"], "--seeds"),
    ],
)
def test_help_lists_the_settings(args, word):
    assert word in cli(*args).out

"""What an export and a checkpoint tell of themselves, and what they keep to this machine."""

import io
import json
import re
import shutil
import zipfile

import pytest
import torch
from safetensors.torch import load_file

from lm_modules import load
from tests.harness import cli
from tests.weights import tiny
from tests.weights.tiny import OLD_COMMIT
from tests.weights.tuning import TOKENS, adapter_config, chat_model, export, tune, write_records

pytestmark = pytest.mark.slow


def files_that_hold(text, *places):
    def content(path):
        if not zipfile.is_zipfile(path):
            return path.read_bytes()
        with zipfile.ZipFile(path) as archive:
            return b"".join(map(archive.read, archive.namelist()))

    files = [path for place in places for path in (place, *place.rglob("*")) if path.is_file()]
    assert files
    return [path.name for path in files if text.encode() in content(path)]


def test_nothing_for_sharing_holds_a_path_and_the_base_is_found_all_the_same(tmp_path, monkeypatch):
    home = tmp_path / "private-folder"
    base, run = chat_model(home / "models/base"), home / "run"
    chats = write_records(home)[0]
    flags = (
        "--data.val_path",
        shutil.copy(chats, home / "val.jsonl"),
        "--data.tokenizer",
        base,
        "--data.chat_template",
        base,
        "--epoch_checkpoint={}",
    )
    tune(base, chats, run, *flags, steps=1)
    for format in ("peft", "hf", "gguf"):
        export(run, format, home / "out" / format)
    export(run, "peft", home / "out/named", "--base", base)
    assert files_that_hold(home.name, home / "out", run / "checkpoints", *run.glob("llama*")) == []
    assert adapter_config(home / "out/peft")["base_model_name_or_path"] == "./models/base"

    assert "Resuming" in tune(base, chats, run, *flags, steps=2).out
    expected = load(home / "out/hf")
    far = shutil.copytree(home / "out/peft", tmp_path / "far/adapter")
    tiny.assert_same_logits(load(far), expected, TOKENS)  # This machine's cache knows where the base is.
    monkeypatch.setenv("LM_MODULES_CACHE", str(tmp_path / "another-cache"))
    moved = home.rename(tmp_path / "moved")
    tiny.assert_same_logits(load(moved / "out/peft"), expected, TOKENS)


def test_a_base_in_the_hubs_cache_is_named_as_on_the_hub(repository, tmp_path):
    base = chat_model(repository(OLD_COMMIT))
    checkpoint = tiny.save_checkpoint(load(base, lora_rank=2), tmp_path / "a.ckpt")
    export(checkpoint, "peft", tmp_path / "adapter")
    config = adapter_config(tmp_path / "adapter")
    assert (config["base_model_name_or_path"], config["revision"]) == ("owner/name", OLD_COMMIT)


@pytest.mark.usefixtures("own_code_cache")
def test_the_folder_of_a_models_own_code_is_found_without_its_path(tmp_path):
    base, run = chat_model(tmp_path / "models/base", "gptj"), tmp_path / "run"
    tiny.give_own_code(base)
    chats, trust = write_records(tmp_path)[0], "--model.trust_remote_code=true"
    tune(base, chats, run, trust, steps=1)
    tune(base, chats, run, trust, "--ckpt_path", run / "checkpoints/step-1.ckpt", steps=2)
    for format in ("peft", "hf"):
        export(run, format, tmp_path / "out" / format, trust)
    assert files_that_hold(str(tmp_path), tmp_path / "out", run / "checkpoints") == []
    assert (tmp_path / "out/hf/own.py").is_file()
    assert type(load(run, trust_remote_code=True).network.model).__name__ == "OwnModel"


def test_each_command_says_which_step_it_opened_and_which_was_best(tmp_path, monkeypatch):
    base, run, chats = chat_model(tmp_path / "base"), tmp_path / "run", write_records(tmp_path)[0]
    (tmp_path / "other.jsonl").write_text(chats.read_text().replace("Yes.", "Hmpf"))
    tune(base, chats, run, "--data.val_path", tmp_path / "other.jsonl", "--trainer.val_check_interval=1", steps=6)
    best = run / "checkpoints/best.ckpt"
    step = torch.load(best)["global_step"]
    assert step < 6

    monkeypatch.setattr("sys.stdin", io.StringIO("1?\n"))
    for command, *flags in [
        ("chat", "--max_tokens=1"),
        ("generate", "--prompt=a", "--max_tokens=1"),
        ("export", "--format=hf", f"--out={tmp_path / 'hf'}"),
        ("evaluate", "--tasks=no-such-task.yaml"),
    ]:
        result = cli(command, "--weights", run, *flags, status=None)
        assert "Opened step 6" in result.err and "Opened" not in result.out
        assert f"Step {step} has the best" in result.err and f"--weights {best}" in result.err
    said = export(best, "hf", tmp_path / "best").err
    assert f"Opened step {step}" in said and "--weights" not in said


@pytest.mark.parametrize("overlays", [("dpo.yaml",), ("lora.yaml", "dpo.yaml"), ()], ids=str)
def test_an_export_says_how_much_of_the_change_its_type_undoes(tmp_path, overlays, recwarn):
    base, run = chat_model(tmp_path / "base", dtype=torch.bfloat16), tmp_path / "run"
    tune(base, write_records(tmp_path)[1], run, "--lr.init=2e-5", "--lr.final=2e-5", overlays=overlays)
    export(run, "hf", tmp_path / "exact")
    assert not [each for each in recwarn if "undoes" in str(each.message)]
    with pytest.warns(UserWarning, match="bfloat16 undoes .* --dtype float32 keeps it") as said:
        export(run, "hf", tmp_path / "rounded", "--dtype=bfloat16")

    start, exact, rounded = (
        torch.cat([x.double().flatten() for _, x in sorted(load_file(folder / "model.safetensors").items())])
        for folder in (base, tmp_path / "exact", tmp_path / "rounded")
    )
    kept = (rounded - start) @ (exact - start) / (exact - start).square().sum()
    percent = re.search(r"undoes (\d+)%", " ".join(str(each.message) for each in said))[1]
    assert int(percent) == pytest.approx(100 * (1 - kept), abs=1) and kept < 0.5


def test_by_default_an_export_rounds_nothing(tmp_path):
    import gguf

    base = chat_model(tmp_path / "base", dtype=torch.bfloat16)
    export(base, "hf", tmp_path / "copy")
    assert {x.dtype for x in load_file(tmp_path / "copy/model.safetensors").values()} == {torch.bfloat16}

    model = load(base, lora_rank=2)
    for name, weight in model.named_parameters():
        if "lora_B" in name:
            torch.nn.init.normal_(weight, std=1e-4)
    checkpoint = tiny.save_checkpoint(model.bfloat16(), tmp_path / "a.ckpt")  # As DeepSpeed saves it.
    export(checkpoint, "peft", tmp_path / "adapter", "--base", base)
    for number, source in enumerate((checkpoint, tmp_path / "adapter")):
        export(source, "hf", out := tmp_path / f"merged-{number}")
        assert json.loads((out / "config.json").read_text())["dtype"] == "float32"
        tiny.assert_same_logits(load(out), model.float(), atol=1e-5)
        export(source, "gguf", out.with_suffix(".gguf"))
        assert {x.tensor_type.name for x in gguf.GGUFReader(out.with_suffix(".gguf")).tensors} == {"F32"}

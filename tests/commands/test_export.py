import json
import re
import subprocess
import sys

import pytest
import torch
import yaml
from safetensors.torch import load_file

from lm_modules import load
from lm_modules.data.tokenizers import from_record
from tests.conftest import ROOT
from tests.harness import cli, read_rows
from tests.weights import tiny

TEXT = "é 1 cat.\n\n😀  x"


def export(source, format, out, *flags, status=0):
    return cli("export", "--weights", source, "--format", format, "--out", out, *flags, status=status)


@pytest.mark.parametrize(
    ("kind", "settings"),
    [
        ("rwkv", {}),
        ("rwkv", {"lora_rank": 2, "n_layer": 7}),
        ("llama", {}),
        ("llama", {"tie_head": True, "rope_scaling": tiny.LLAMA3, "rope_base": 30.0, "lora_rank": 2}),
        ("nanogpt", {}),
        ("nanogpt", {"bias": True, "gelu": "tanh", "dropout": 0.1, "lora_rank": 2}),
        ("hf-gptj", {}),
        ("hf-gpt2", {"lora_rank": 2}),
        ("hf-mixtral", {"lora_rank": 2}),
    ],
)
def test_from_pretrained_loads_the_export_with_its_tokenizer(tmp_path, kind, settings):
    from transformers import AutoModelForCausalLM, AutoTokenizer

    model, out = tiny.ours(kind, **settings), tmp_path / "new/model"
    export(tiny.save_checkpoint(model, tmp_path / "a.ckpt"), "hf", out)
    exported, report = AutoModelForCausalLM.from_pretrained(out, output_loading_info=True)
    assert not any(report.values())
    tiny.assert_same_logits(exported, model)
    tokenizer = AutoTokenizer.from_pretrained(out)
    ids = tokenizer(TEXT).input_ids
    assert ids == [tiny.CHARS.index(char) for char in TEXT]
    assert tokenizer.decode(ids) == TEXT

    tiny.assert_same_logits(load(out, type(model)), model)


@pytest.mark.slow
def test_the_world_tokenizer_and_its_end_token_are_exported(tmp_path):
    from transformers import AutoConfig, AutoTokenizer

    model = tiny.ours("rwkv", vocab_size=65536, n_embd=4)
    model.tokenizer_record = {"kind": "world"}
    export(tiny.save_checkpoint(model, tmp_path / "a.ckpt"), "hf", tmp_path / "out")
    assert AutoConfig.from_pretrained(tmp_path / "out").eos_token_id == 0
    assert AutoTokenizer.from_pretrained(tmp_path / "out")(TEXT).input_ids == from_record({"kind": "world"}).encode(
        TEXT
    )


def test_llama_is_written_for_older_transformers_too(tmp_path):
    model = tiny.ours("llama", rope_base=30.0, rope_scaling=tiny.LLAMA3)
    export(tiny.save_checkpoint(model, tmp_path / "a.ckpt"), "hf", tmp_path / "out")
    config = json.loads((tmp_path / "out/config.json").read_text())
    assert (config["rope_theta"], config["rope_scaling"]) == (30, {"rope_type": "llama3", **tiny.LLAMA3})


def test_weights_without_a_tokenizer_take_one_and_a_dtype(tmp_path):
    from transformers import AutoModelForCausalLM, AutoTokenizer

    model = tiny.ours("rwkv", vocab_size=256)
    torch.save(model.plain_weights(model.state_dict()), tmp_path / "a.pth")
    assert "--tokenizer" in export(tmp_path / "a.pth", "hf", tmp_path / "bare").err
    export(tmp_path / "a.pth", "hf", tmp_path / "out", "--tokenizer", "byte", "--dtype", "bfloat16")
    assert {x.dtype for x in load_file(tmp_path / "out/model.safetensors").values()} == {torch.bfloat16}
    assert AutoModelForCausalLM.from_pretrained(tmp_path / "out").dtype == torch.bfloat16
    assert AutoTokenizer.from_pretrained(tmp_path / "out")(TEXT).input_ids == list(TEXT.encode())
    tiny.assert_same_logits(load(tmp_path / "out"), model.bfloat16().float(), atol=0)


@pytest.mark.parametrize("settings", [{"head_qk": 4, "pre_ffn": True}, {"version": 6}, {"version": 7, "lora_rank": 2}])
def test_rwkv_format_round_trip(tmp_path, settings):
    model = tiny.ours("rwkv", **settings)
    export(tiny.save_checkpoint(model, tmp_path / "a.ckpt"), "rwkv", tmp_path / "out.pth")
    assert load(tmp_path / "out.pth").tokenizer_record == model.tokenizer_record
    (tmp_path / "out.json").unlink()
    tiny.assert_same_logits(load(tmp_path / "out.pth"), model)


@pytest.mark.parametrize("name", ["rwkv4", "rwkv4-preffn-headqk", "rwkv5", "rwkv6", "rwkv7"])
def test_rwkv_lms_files_come_back_as_they_were(shared, tmp_path, name):
    source = original = shared / "reference" / name / "weights.pth"
    if name == "rwkv4":
        export(original, "hf", source := tmp_path / "hf")
    export(source, "rwkv", tmp_path / "out.pth")
    expected = {name.removeprefix("_forward_module."): x for name, x in torch.load(original).items()}
    torch.testing.assert_close(torch.load(tmp_path / "out.pth"), expected, atol=0, rtol=0)


@pytest.mark.parametrize(
    ("kind", "settings", "format", "message"),
    [
        ("llama", {}, "rwkv", "holds only RWKV, and this is a LLaMA"),
        ("rwkv", {"version": 6}, "hf", "no class for RWKV-6. Use --format rwkv"),
        ("llama", {"qkv_bias": True, "qk_norm": True}, "hf", "both qkv_bias and qk_norm"),
        ("rwkv", {"version": 7}, "state", "no tuned RWKV state"),
        ("llama", {}, "peft", "holds no adapters"),
        ("rwkv", {"head_qk": 4}, "hf", "RWKV-4 with head_qk"),
        ("rwkv", {"pre_ffn": True}, "hf", "RWKV-4 with pre_ffn"),
    ],
)
def test_what_the_target_cannot_express_is_refused(tmp_path, kind, settings, format, message):
    source = tiny.save_checkpoint(tiny.ours(kind, **settings), tmp_path / "a.ckpt")
    assert message in export(source, format, tmp_path / "new/out.pth", status=2).err
    assert list(tmp_path.iterdir()) == [source]


def test_nothing_is_overwritten_or_rounded_to_infinity(tmp_path):
    model = tiny.ours("rwkv")
    model.network.head.weight.data[0, 0] = 1e6
    source = tiny.save_checkpoint(model, tmp_path / "a.ckpt")
    (tmp_path / "notes.json").write_text("mine")
    for format, out, flags, message in [
        ("hf", tmp_path, [], "exists already"),
        ("rwkv", tmp_path / "notes.pth", [], "notes.json exists already"),
        ("rwkv", tmp_path / "out", [], "ends in .pth"),
        ("hf", source / "out", [], "cannot be written"),
        ("rwkv", tmp_path / "out.pth", ["--dtype", "float16"], "head.weight has values too large"),
    ]:
        assert message in export(source, format, out, *flags, status=2).err
    assert {path.name for path in tmp_path.iterdir()} == {"a.ckpt", "notes.json"}
    (tmp_path / "empty").mkdir()
    export(source, "hf", tmp_path / "empty")
    assert (tmp_path / "empty/model.safetensors").is_file()


@pytest.mark.slow
def test_a_real_process_prints_one_line_and_writes_readable_files(tmp_path):
    source, out = tiny.save_checkpoint(tiny.ours("llama"), tmp_path / "a.ckpt"), tmp_path / "out"
    command = [sys.executable, ROOT / "cli.py", "export", "--weights", source, "--format", "hf", "--out", out]
    result = subprocess.run(command, capture_output=True, text=True, check=True)
    assert result.stdout == f"Wrote {out}\n"
    assert "warn" not in result.stderr.lower()
    assert len({path.stat().st_mode for path in out.iterdir()}) == 1


def test_a_tuned_state_is_written_alone_and_is_no_model(tmp_path):
    model = tiny.ours("rwkv", version=7, state_tuning=True)
    checkpoint = tiny.save_checkpoint(model, tmp_path / "a.ckpt")
    export(checkpoint, "state", tmp_path / "state.pth")
    expected = {f"blocks.{i}.att.time_state": block.att.time_state for i, block in enumerate(model.network.blocks)}
    torch.testing.assert_close(torch.load(tmp_path / "state.pth"), expected, atol=0, rtol=0)
    assert "Give it with --state" in export(tmp_path / "state.pth", "hf", tmp_path / "out", status=2).err
    loaded = load(checkpoint)
    assert not loaded.settings["state_tuning"]
    tiny.assert_same_logits(loaded, model, atol=0)


def chat_model(folder, stops, **tokenizer):
    """A transformers folder whose tokenizer has `<s>`, `</s>`, `<turn>` and `<over>` as its first ids."""
    tiny.theirs("llama", vocab_size=330, bos_token_id=0, eos_token_id=stops).save_pretrained(folder)
    sampling = {"eos_token_id": stops, "do_sample": True, "temperature": 0.7, "top_p": 0.8}
    (folder / "generation_config.json").write_text(json.dumps(sampling))
    from_record(tiny.bpe_record(bos_token="<s>", eos_token="</s>", **tokenizer)).save_pretrained(folder)
    return folder


def tune(base, run_dir, *flags):
    chats = run_dir.with_name("chats.jsonl")
    turns = [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "Hello"}]
    chats.write_text((json.dumps({"messages": turns}) + "\n") * 8)
    flags = ("--data.ctx_len", 32, "--data.micro_bsz", 1, "--trainer.max_steps", 2, "--run_dir", run_dir, *flags)
    cli("fit", "--config", "finetune.yaml", "--weights", base, "--data.path", chats, *flags)
    return run_dir


def settings_of(folder):
    from transformers import AutoModelForCausalLM

    model = AutoModelForCausalLM.from_pretrained(folder)
    return model.config.eos_token_id, model.generation_config.eos_token_id, model.generation_config.temperature


@pytest.mark.parametrize("flags", [(), ("--model.class_path", "HuggingFaceLM")])
def test_generation_settings_survive_an_export(tmp_path, flags):
    export(chat_model(tmp_path / "base", [1, 3]), "hf", tmp_path / "out", *flags)
    assert settings_of(tmp_path / "out") == ([1, 3], [1, 3], 0.7)


@pytest.mark.slow
def test_a_tuned_model_stops_at_the_token_that_was_trained(tmp_path):
    two_stops, base = (
        chat_model(tmp_path / "two", [1, 3], chat_template=tiny.TEMPLATE),
        chat_model(tmp_path / "base", 1),
    )
    from_record(tiny.bpe_record(bos_token="<s>", eos_token="<over>", chat_template=tiny.TEMPLATE)).save_pretrained(
        tmp_path / "chat"
    )
    for name, source, flags, stops in [
        ("kept", two_stops, [], [1, 3]),
        ("replaced", base, ["--data.tokenizer", tmp_path / "chat"], 3),
        ("joined", chat_model(tmp_path / "one", 1, chat_template=tiny.TEMPLATE), [], [3, 1]),
    ]:
        export(tune(source, tmp_path / name, *flags), "hf", tmp_path / f"{name}-hf")
        assert settings_of(tmp_path / f"{name}-hf") == (stops, stops, 0.7)


@pytest.mark.slow
def test_a_run_with_added_tokens_exports_an_adapter_that_names_its_base(tmp_path):
    base = chat_model(tmp_path / "base", 1, chat_template=tiny.TEMPLATE)
    run = tune(base, tmp_path / "run", "--config", "lora.yaml", "--model.added_tokens", "[Hello]")
    export(run, "peft", tmp_path / "adapter")
    tuned, loaded = load(run), load(tmp_path / "adapter")
    assert from_record(loaded.tokenizer_record).encode("Hello") == [330]
    tiny.assert_same_logits(loaded, tuned, torch.arange(320, 331)[None], atol=1e-6)
    card = (tmp_path / "adapter/README.md").read_text()
    assert f"| `val/loss` | {read_rows(run, 'val/loss')[-1]['val/loss']:.4g} | 2 |" in card
    assert "`chats.jsonl`" in card
    assert str(tmp_path) not in card


def test_the_card_has_the_scores_of_its_weights_and_no_path_or_secret(tmp_path):
    checkpoint = tiny.save_checkpoint(tiny.ours("llama"), tmp_path / "checkpoints/step-20.ckpt")
    torch.save(torch.load(checkpoint) | {"global_step": 20}, checkpoint)
    mix = {"/home/private/web|`.txt": 2, "https://me:hunter2@private.example/a/code.jsonl?sig=hunter2": 1}
    data = {"path": mix, "val_path": {"held": r"C:\private\held.txt"}, "ctx_len": 32}
    config = {"weights": "owner/base@abc", "data": data, "lr": {"init": 0.003}, "wandb_log": {"key": "hunter2"}}
    (tmp_path / "config.yaml").write_text(json.dumps(config))
    rows = [
        {"step": 10, "val/loss": 3.5, "benchmark/lambada/acc": 0.25},
        {"step": 20, "val/loss": 2.5, "val//home/private/web.txt/loss": 2.75},
        {"step": 30, "val/loss": 1.5},
    ]
    (tmp_path / "metrics.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows) + '{"step": 4')
    export(checkpoint, "hf", tmp_path / "out")
    card = (tmp_path / "out/README.md").read_text()
    assert yaml.safe_load(card.split("---\n")[1])["base_model"] == "owner/base"
    for line in [
        "| Training | `web  .txt`, `code.jsonl` |",
        "| Validation | `held.txt` |",
        "| `lr.init` | `0.003` |",
        "| `val/loss` | 2.5 | 20 |",
        "| `val/web.txt/loss` | 2.75 | 20 |",
        "| `benchmark/lambada/acc` | 0.25 | 10 |",
    ]:
        assert line in card.splitlines()
    assert not re.search("private|hunter2|1\\.5", card)

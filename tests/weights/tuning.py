"""Tiny chat models, and short LoRA runs on them."""

import json

import torch

from lm_modules.data.tokenizers import from_record
from tests.harness import cli
from tests.weights import tiny

SPECIAL = ("<s>", "</s>", *(f"<spare{number}>" for number in range(6)), "<turn>", "<over>")
TURN, OVER = SPECIAL.index("<turn>"), SPECIAL.index("<over>")
ANSWER = "Yes."
TOKENS = torch.cat((tiny.TOKENS, torch.tensor([[TURN, OVER], [OVER, TURN]])), 1)


def chat_model(folder, kind="llama", untrained=None, dtype=torch.float32, template=tiny.TEMPLATE, **changes):
    """A transformers folder. `untrained` makes the special tokens' rows nearly equal (`twins`), or `zeros`."""
    model = tiny.theirs(kind, vocab_size=330, **changes)
    for layer in (model.get_input_embeddings(), model.get_output_embeddings()) if untrained else ():
        rows = layer.weight.data[2 : len(SPECIAL)]
        rows.copy_(rows[0] + 1e-4 * torch.randn(rows.shape) if untrained == "twins" else torch.zeros(()))
    model.to(dtype).save_pretrained(folder)
    config = {"bos_token": "<s>", "eos_token": "</s>"} | ({"chat_template": template} if template else {})
    from_record(tiny.bpe_record(tiny.bpe(SPECIAL), **config)).save_pretrained(folder)
    return folder


def write_records(folder):
    """Chats and preference pairs, each of at most 32 tokens."""
    asked = [[{"role": "user", "content": f"{number}?"}] for number in range(8)]
    chats = [{"messages": [*turns, {"role": "assistant", "content": ANSWER}]} for turns in asked]
    pairs = [{"prompt": turns, "chosen": "Yes.", "rejected": "No."} for turns in asked]
    for name, records in ("chats.jsonl", chats), ("pairs.jsonl", pairs):
        (folder / name).write_text("".join(json.dumps(record) + "\n" for record in records))
    return folder / "chats.jsonl", folder / "pairs.jsonl"


def tune(weights, data, run, *flags, overlays=("lora.yaml",), steps=2, status=0):
    configs = [f"--config={name}" for name in ("finetune.yaml", *overlays)]
    quick = ("--data.ctx_len=32", "--data.val_fraction=0", "--loss_plot=null", "--trainer.accelerator=cpu")
    rate = ("--lr.init=2e-2", "--lr.final=2e-2", "--lr.warmup_steps=0", f"--trainer.max_steps={steps}")
    places = ("--weights", weights, "--data.path", data, "--run_dir", run)
    return cli("fit", *configs, *places, *quick, *rate, *flags, status=status)


def export(weights, format, out, *flags, status=0):
    return cli("export", "--weights", weights, "--format", format, "--out", out, *flags, status=status)


def in_peft(base, adapter):
    from peft import PeftModel
    from transformers import AutoModelForCausalLM

    return PeftModel.from_pretrained(AutoModelForCausalLM.from_pretrained(base, dtype=torch.float32), adapter)


def adapter_config(folder):
    return json.loads((folder / "adapter_config.json").read_text())


def base_folder(tmp_path, kind, **changes):
    model = tiny.theirs(kind, **changes)
    model.save_pretrained(tmp_path / "base")
    from_record({"kind": "char", "chars": tiny.CHARS}).save_pretrained(tmp_path / "base")
    return model, tmp_path / "base"


def trained(model):
    """The model with noise on its trainable weights."""
    with torch.no_grad():
        for weight in (weight for weight in model.parameters() if weight.requires_grad):
            weight += 0.1 * torch.randn(weight.shape)
    return model.eval()


def peft_folder(tmp_path, kind="llama", changes=None, **config):
    from peft import LoraConfig, get_peft_model

    original, base = base_folder(tmp_path, kind, **changes or {})
    original.name_or_path = str(base)
    model = trained(get_peft_model(original, LoraConfig(**{"r": 2, "target_modules": "all-linear"} | config)))
    model.save_pretrained(tmp_path / "adapter")
    return model, tmp_path / "adapter"

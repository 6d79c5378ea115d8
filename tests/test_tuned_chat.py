"""The way of the fine-tuning page, from a file to a chat and an adapter, with a real model."""

import io
import json

import pytest
import torch

from lm_modules.commands import fit
from tests.data.files import jsonl, write
from tests.data.templates import assistant, system, user
from tests.harness import cli

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
ASKED, FACT = [system("Be brief."), user("Who keeps the Orvelle lighthouse?")], "A blue heron."
# Adapters on all 30 blocks would triple the time, with the backward pass and with 420 tensors to build and to load.
LAST_BLOCKS = [f"blocks.{block}.{name}" for block in range(26, 30) for name in ("att.query", "ffn.down")]


@pytest.mark.slow
def test_a_made_up_fact_is_stated_in_chat_and_under_peft(hub, tmp_path, monkeypatch):
    from peft import PeftModel
    from transformers import AutoModelForCausalLM, AutoTokenizer

    base, run, adapter = hub(MODEL), tmp_path / "tuned", tmp_path / "adapter"
    path = write(tmp_path / "chats.jsonl", jsonl([{"messages": [*ASKED, assistant(FACT)]}]))
    monkeypatch.setattr(fit, "_sample", lambda run: None)  # The closing sample loads the model once more.
    cli(
        *("fit", "--config=finetune.yaml", "--config=lora.yaml", "--weights", base, "--run_dir", run),
        *("--data.path", path, "--data.val_fraction=0", "--data.micro_bsz=1", "--loss_plot=null"),
        *("--trainer.max_steps=6", "--lr.init=2e-2", "--lr.final=1e-2"),
        *("--model.lora_targets", json.dumps(LAST_BLOCKS)),
    )
    monkeypatch.setattr("sys.stdin", io.StringIO(ASKED[1]["content"] + "\n"))
    assert cli("chat", "--weights", run, "--system", ASKED[0]["content"], "--temperature=0").out == FACT + "\n"

    cli("export", "--weights", run, "--format=peft", "--out", adapter)
    tokenizer = AutoTokenizer.from_pretrained(adapter)
    prompt = tokenizer.apply_chat_template(ASKED, add_generation_prompt=True, return_tensors="pt")
    model = PeftModel.from_pretrained(AutoModelForCausalLM.from_pretrained(base, dtype=torch.float32), adapter)

    def reply():
        ids = model.generate(**prompt, do_sample=False, max_new_tokens=8)
        return tokenizer.decode(ids[0, prompt.input_ids.shape[1] :])

    assert reply() == FACT + "<|im_end|>"
    with model.disable_adapter():
        assert "heron" not in reply()

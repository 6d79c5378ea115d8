import json

import pytest

from tests.harness import cli, read_rows
from tests.weights import tiny


@pytest.mark.slow
@pytest.mark.parametrize("folder", [(), ("--run_dir", "runs/named")])
def test_a_run_that_began_as_huggingfacelm_goes_on_as_that(tmp_path, monkeypatch, folder):
    monkeypatch.chdir(tmp_path)
    tiny.theirs("qwen2", vocab_size=256).save_pretrained("base")
    data = ("--data.path", "builtin", "--data.tokenizer", "byte", "--data.ctx_len", 8, "--data.val_tokens", 16)
    data += ("--loss_plot", "null")
    command = ("fit", "--config", "finetune.yaml", "--weights", "base", *data, "--trainer.log_every_n_steps", 1)
    cli(*command, *folder, "--trainer.max_steps", 1, "--model.class_path", "HuggingFaceLM")  # Version 0.1's choice.
    [record] = (tmp_path / "runs").glob("*/run.json")
    content = json.loads(record.read_text())
    del content["defaults"], content["identity"]["model.lora_tokens"]  # That version wrote neither.
    record.write_text(json.dumps(content))
    with pytest.warns(UserWarning, match="began as HuggingFaceLM"):
        cli(*command, *folder, "--trainer.max_steps", 2)
    (run,) = (tmp_path / "runs").iterdir()
    assert [row["step"] for row in read_rows(run, "train/loss")] == [1, 2]
    if not folder:
        assert "LLaMA" in cli(*command, "--seed_everything", 7, "--dry_run", "true").out

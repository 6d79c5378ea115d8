"""A user's own DeepSpeed JSON."""

import json

import pytest

from lm_modules.errors import UserError
from lm_modules.strategies import deepspeed_config
from lm_modules.strategies.select import checked_layout

from .runs import build

# The form that transformers' Trainer reads.
LEFT_TO_THE_TRAINER = {
    "fp16": {"enabled": "auto", "loss_scale_window": 500},
    "bf16": {"enabled": "auto"},
    "optimizer": {"type": "AdamW", "params": {"lr": "auto", "betas": "auto"}},
    "scheduler": {"type": "WarmupLR", "params": {"warmup_num_steps": "auto"}},
    "zero_optimization": {"stage": 3, "reduce_bucket_size": "auto", "stage3_max_live_parameters": 7},
    "gradient_accumulation_steps": "auto",
    "gradient_clipping": "auto",
}


def completed(source, precision="bf16-mixed"):
    return deepspeed_config.with_trainer_settings(deepspeed_config.load_config(source), precision, 4, 1.0)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_auto_takes_the_trainers_settings_and_the_rest_stays(tmp_path, encoding):
    (tmp_path / "ds.json").write_text(json.dumps(LEFT_TO_THE_TRAINER), encoding=encoding)
    config = completed(tmp_path / "ds.json")
    assert config == {
        "fp16": {"enabled": False, "loss_scale_window": 500},
        "bf16": {"enabled": True},
        "zero_optimization": {"stage": 3, "stage3_max_live_parameters": 7},
        "gradient_accumulation_steps": 4,
        "gradient_clipping": 1.0,
    }
    deepspeed_config.add_bucket_sizes(config, build("llama", n_embd=2048).network)
    zero = config["zero_optimization"]
    assert zero["stage3_max_live_parameters"] == 7 and 12e6 < zero["reduce_bucket_size"] < 13e6  # One block.


def test_lightnings_environment_variable_names_a_file_which_may_choose_the_precision(tmp_path, monkeypatch):
    (tmp_path / "ds.json").write_text('{"bf16": {"enabled": true}, "zero_optimization": {"stage": 1}}')
    monkeypatch.setenv("PL_DEEPSPEED_CONFIG_PATH", str(tmp_path / "ds.json"))
    result = checked_layout({"strategy": "deepspeed"}, build("llama"))
    assert "ZeRO-1" in result.description and result.precision == "bf16-mixed"


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("{stage: 2}", "not valid JSON.*line 1"),
        ("[]", "one JSON object"),
        ('{"zero_optimization": 2}', "must be an object"),
        ('{"zero_optimization": {"stage": 0}}', "must be 1, 2 or 3"),
        ('{"zero_optimization": {"offload_param": {"device": "cpu"}}}', "Only ZeRO stage 3"),
        ('{"optimizer": {"type": "Adam", "params": {"lr": 0.1}}}', 'Remove "optimizer"'),
        ('{"optimizer": {"type": "Lamb", "params": {"lr": "auto"}}}', 'Remove "optimizer"'),
        ('{"scheduler": {"type": "OneCycle"}}', 'Remove "scheduler"'),
        ('{"gradient_accumulation_steps": 2}', "accumulate_grad_batches makes it 4"),
        ('{"gradient_clipping": 0.5}', "gradient_clip_val makes it 1.0"),
        ('{"fp16": {"enabled": true}}', "turns fp16 on"),
        ('{"bf16": {"enabled": false}}', "turns bf16 off"),
        (None, "Cannot read"),
    ],
)
def test_a_config_that_cannot_be_followed_is_refused(tmp_path, text, words):
    if text:
        (tmp_path / "ds.json").write_text(text)
    with pytest.raises(UserError, match=words):
        completed(tmp_path / "ds.json")

"""Translate the flags of RWKV-LM's `train.py` into our settings, in one pass before the command line is parsed."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from ..errors import UserError
from .parsing import LENGTH_SETTINGS, MAX_NUMBER, Flag

EPOCH_SAMPLES = 40_320  # The length of RWKV-LM's epoch under --magic_prime.


@dataclass(frozen=True)
class ScriptOptions:
    """What RWKV-LM's flags ask for that no setting of ours expresses."""

    train_stage: int  # 1 writes the initial weights. 2 and 3 go on from the newest weights in the run's folder.
    dim_att: int  # The width of the time mix, which must be 0 or `n_embd`.
    epoch_in_samples: bool  # Whether an epoch is `EPOCH_SAMPLES` samples, in place of `data.epoch_steps` updates.
    unused: Mapping[str, str]  # The flags that were given and change nothing, each with the reason.


def translate_flags(given: Sequence[Flag]) -> tuple[list[Flag], ScriptOptions]:
    """The flags in their order, with each of RWKV-LM's replaced by the settings that it stands for."""
    given = [(_V5_NAMES.get(name, name), text) for name, text in given]
    last_values = dict(given)
    magic_prime = _whole_number("magic_prime", last_values)
    train_stage = _whole_number("train_stage", last_values)
    if train_stage > 3:
        raise UserError(f"--train_stage must be from 0 to 3, not {train_stage}.")

    flags: list[Flag] = []
    unused = {}
    for name, text in given:
        if name in _KERNEL_FLAGS:
            unused[name] = "they tune RWKV-LM's own kernels"
        elif magic_prime and name in ("epoch_steps", "epoch_count"):
            unused[name] = "--magic_prime sets the epochs"
        elif name in _EXPERIMENTS:
            default, advice = _EXPERIMENTS[name]
            if text not in (default, f"{default}.0"):
                raise UserError(f"--{name} can only be {default}, not {text}. {advice}")
            unused[name] = "at their defaults they change nothing"
        elif name in _MEANINGS or name in _CHOICES:
            flags += _translate(name, text)
        elif name not in ("train_stage", "dim_att"):
            flags.append((name, text))

    names = {name for name, _ in flags}
    if magic_prime and names.isdisjoint(LENGTH_SETTINGS):
        flags = [("max_passes", "1"), ("epoch_checkpoint.final", "true"), *flags]
    epoch_in_samples = magic_prime > 0 and "data.epoch_steps" not in names
    return flags, ScriptOptions(train_stage, _whole_number("dim_att", last_values), epoch_in_samples, unused)


def steps_in_epoch(samples_per_step: int) -> int:
    """The updates in an epoch of `EPOCH_SAMPLES` samples."""
    if samples_per_step < 1 or EPOCH_SAMPLES % samples_per_step:
        raise UserError(
            f"With --magic_prime an epoch is {EPOCH_SAMPLES:,} samples, which updates of {samples_per_step} "
            "do not divide. Change --micro_bsz, or give --data.epoch_steps."
        )
    return EPOCH_SAMPLES // samples_per_step


def _whole_number(name: str, values: Mapping[str, str]) -> int:
    text = values.get(name, "0")
    if not (text.isdecimal() and float(text) <= MAX_NUMBER):
        raise UserError(f"--{name} must be a whole number from 0 up to {MAX_NUMBER:,}, not {text[:40]!r}.")
    return int(text)


def _translate(name: str, text: str) -> list[Flag]:
    meaning = _SPECIAL_VALUES.get(name, {}).get(text, _MEANINGS.get(name))
    if meaning is None:
        raise UserError(f"--{name} must be {_CHOICES[name].format(repr(text))}")
    flags = []
    for setting in meaning.split():
        key, has_value, value = setting.partition("=")
        flags.append((key, value if has_value else text))
    return flags


# The settings that each flag stands for. One without `=` gets the flag's value.
# `--epoch_begin` is a setting of ours under the same name.
_MEANINGS = {
    "load_model": "weights",
    "load_partial": "load_partial",
    "proj_dir": "run_dir",
    "wandb": "wandb_log.project",
    "random_seed": "seed_everything",
    "data_file": "data.path",
    "data_type": "data.format",
    "data_workers": "data.workers",
    "vocab_size": "data.vocab_size",
    "ctx_len": "data.ctx_len",
    "micro_bsz": "data.micro_bsz",
    "magic_prime": "data.magic_prime data.val_fraction=0",
    "epoch_steps": "data.epoch_steps",
    "epoch_count": "trainer.max_epochs trainer.max_steps=-1",
    "epoch_save": "epoch_checkpoint.every_n_epochs",
    "my_exit_tokens": "max_tokens lr.decay=cosine epoch_checkpoint.final=true",
    "dropout": "model.dropout",
    "n_layer": "model.n_layer",
    "n_embd": "model.n_embd",
    "dim_ffn": "model.n_ffn",
    "head_size": "model.head_size",
    "pre_ffn": "model.pre_ffn",
    "head_qk": "model.head_qk",
    "lr_init": "lr.init",
    "lr_final": "lr.final",
    "warmup_steps": "lr.warmup_steps",
    "beta1": "model.betas.0",
    "beta2": "model.betas.1",
    "adam_eps": "model.adam_eps",
    "weight_decay": "model.weight_decay",
    "grad_cp": "model.grad_cp",
    "grad_clip": "trainer.gradient_clip_val",
    "accumulate_grad_batches": "trainer.accumulate_grad_batches",
    "accelerator": "trainer.accelerator",
    "devices": "trainer.devices",
    "num_nodes": "trainer.num_nodes",
    "precision": "trainer.precision",
    "strategy": "trainer.strategy",
    "enable_progress_bar": "trainer.enable_progress_bar",
}
# What a flag stands for instead at certain values.
_SPECIAL_VALUES = {
    "load_model": {"": "weights=null"},
    "load_partial": {"0": "load_partial=false", "1": "load_partial=true"},
    "wandb": {"": "wandb_log=null"},
    "random_seed": {"-1": ""},  # RWKV-LM's "no seed". An exact resume needs one, so ours stays.
    "magic_prime": {"0": ""},
    "my_exit_tokens": {"0": ""},
    "my_testing": {
        "x040": "model.version=4",
        "x052": "model.version=5",
        "x060": "model.version=6",
        "x070": "model.version=7",
    },
    "train_type": {"": "", "states": "model.state_tuning=true"},
    # At 0 these four are off or automatic. As null, they also suit an architecture that has no such setting.
    "dim_ffn": {"0": "model.n_ffn=null"},
    "head_size": {"0": "model.head_size=null"},
    "pre_ffn": {"0": "model.pre_ffn=null", "1": "model.pre_ffn=true"},
    "head_qk": {"0": "model.head_qk=null"},
    "warmup_steps": {"-1": "lr.warmup_steps=0"},
    "grad_cp": {"0": "model.grad_cp=false", "1": "model.grad_cp=true"},
    "precision": {
        "fp32": "trainer.precision=32-true matmul_precision=highest",
        "tf32": "trainer.precision=32-true matmul_precision=high",
        "fp16": "trainer.precision=16-mixed",
        "bf16": "trainer.precision=bf16-mixed",
    },
    "enable_progress_bar": {"0": "trainer.enable_progress_bar=false", "1": "trainer.enable_progress_bar=true"},
}
# The flags that take only those values, each with the end of the message for any other.
_CHOICES = {
    "my_testing": "one of x040, x052, x060, x070, not {}.",
    "train_type": "states or empty, not {}. For LoRA, add --config lora.yaml.",
}
_KERNEL_FLAGS = ("kernel", "head_chunk", "ds_bucket_mb")
# RWKV-v5/train.py's names for flags that its successor renamed.
_V5_NAMES = {"my_pile_stage": "train_stage", "head_size_a": "head_size"}
_NO_EQUIVALENT = "These models have no such variant."
# The experiments of RWKV-v5/train.py. Each has its default, which is off, and the advice for any other value.
_EXPERIMENTS = {
    "my_pile_edecay": ("0", "To hold the learning rate before it falls, use --lr.decay wsd and --lr.decay_fraction."),
    "my_pile_version": ("1", "To train on several files, give --data.path a list of them."),
    "my_pile_shift": ("-1", "For another order of samples, use --data.seed."),
    "my_random_steps": ("0", "For another order of samples, use --data.seed."),
    "my_qa_mask": ("0", "Records with a prompt and an answer in --data.path are scored on the answer alone."),
    "my_exit": ("99999999", "To end the run after some epochs, use --trainer.max_epochs."),
    "my_sample_len": ("0", "For samples during training, use --samples.max_tokens."),
    "weight_decay_final": ("-1", "The decay stays at --weight_decay throughout."),
    "layerwise_lr": ("1", "The weights always learn at the rates that 1 gives them."),
    "head_size_divisor": ("8", _NO_EQUIVALENT),
    "tiny_att_dim": ("0", _NO_EQUIVALENT),
    "tiny_att_layer": ("-999", _NO_EQUIVALENT),
    "my_pos_emb": ("0", _NO_EQUIVALENT),
    "my_att_shift": ("1", _NO_EQUIVALENT),
    "my_ffn_shift": ("1", _NO_EQUIVALENT),
}

RWKV_LM_FLAGS = (*_MEANINGS, *_CHOICES, "train_stage", "dim_att", *_KERNEL_FLAGS, *_V5_NAMES, *_EXPERIMENTS)

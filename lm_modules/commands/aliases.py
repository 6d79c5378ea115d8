"""RWKV-LM's flags, as the settings that they stand for."""

from collections.abc import Callable

Flag = tuple[str, str]  # A setting's dotted name, and its value as it would be typed.

_PRECISIONS = {"fp32": "32-true", "tf32": "32-true", "fp16": "16-mixed", "bf16": "bf16-mixed"}


def _switch(name: str) -> Callable[[str], list[Flag]]:
    return lambda value: [(name, {"0": "false", "1": "true"}.get(value, value))]


def _precision(value: str) -> list[Flag]:
    matmul = {"tf32": "high", "fp32": "highest"}
    flags = [("trainer.precision", _PRECISIONS.get(value, value))]
    return [*flags, ("matmul_precision", matmul[value])] if value in matmul else flags


# `--epoch_begin` is a setting of its own.
ALIASES: dict[str, str | Callable[[str], list[Flag]]] = {
    "load_model": lambda value: [("weights", value or "null")],
    "proj_dir": "run_dir",
    "wandb": lambda value: [("wandb_log.project", value) if value else ("wandb_log", "null")],
    "data_file": "data.path",
    "data_type": "data.format",
    "vocab_size": "data.vocab_size",
    "ctx_len": "data.ctx_len",
    "epoch_steps": "data.epoch_steps",
    "epoch_count": lambda value: [("trainer.max_epochs", value), ("trainer.max_steps", "-1")],
    "epoch_save": "epoch_checkpoint.every_n_epochs",
    "micro_bsz": "data.micro_bsz",
    "n_layer": "model.n_layer",
    "n_embd": "model.n_embd",
    # At 0 these two are off, which is all that another architecture can be.
    "pre_ffn": lambda value: [("model.pre_ffn", {"0": "null", "1": "true"}.get(value, value))],
    "head_qk": lambda value: [("model.head_qk", "null" if value == "0" else value)],
    "lr_init": "lr.init",
    "lr_final": "lr.final",
    "warmup_steps": lambda value: [("lr.warmup_steps", "0" if value == "-1" else value)],
    "beta1": "model.betas.0",
    "beta2": "model.betas.1",
    "adam_eps": "model.adam_eps",
    "grad_cp": _switch("model.grad_cp"),
    "data_workers": "data.workers",
    "accelerator": "trainer.accelerator",
    "devices": "trainer.devices",
    "num_nodes": "trainer.num_nodes",
    "precision": _precision,
    "strategy": "trainer.strategy",
}


def expand(name: str, value: str) -> list[Flag]:
    """The settings that one flag stands for. A flag that is no alias stands for itself."""
    meaning = ALIASES.get(name, name)
    return [(meaning, value)] if isinstance(meaning, str) else meaning(value)

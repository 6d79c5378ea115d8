"""Write a loaded checkpoint in another program's format, whole or not at all."""

import json
import warnings
from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path

import torch
from safetensors import SafetensorError

from ..callbacks.storage.files import atomic, write_failure
from ..data.tokenizers import from_record
from ..errors import UserError
from ..models import lora
from ..models.conversion import LazyTensors, Tensors, split_by_prefix, stored_tensors
from ..models.module import LanguageModel
from .checkpoint import LoadedCheckpoint
from .gguf_file import write_gguf
from .hf_folder import write_hf_folder
from .loading import (
    BaseModelChanged,
    as_base_model,
    base_model_paths,
    earlier_stages,
    find_base_model,
    open_like,
    starting_weights,
)
from .lora_stages import Adapter, BaseModel
from .model_card import write_model_card
from .peft_adapter import write_peft_folder
from .resolve import is_local, read_run_config, shareable_name
from .tensor_files import cast

_NOTICEABLE_ROUNDING = 0.02  # The share of a run's change that rounding may undo without a warning.
_ROUNDING_SAMPLES = 2**18  # Values of each tensor.


def export_checkpoint(
    checkpoint: LoadedCheckpoint, model: LanguageModel, format: str, target: Path, dtype: str | None, base: str | None
) -> None:
    """Write the file or folder `target`. A failure leaves nothing behind.

    Args:
        checkpoint: The weights.
        model: The model that they build, with the tokenizer to write. It may be empty.
        format: `hf`, `peft`, `gguf`, `rwkv` or `state`.
        target: Where to write.
        dtype: The name of a torch type, `q8_0` for GGUF, or None to round nothing.
        base: The base model to name in an adapter or a model card, if not the recorded one.
    """
    if dtype is None and checkpoint.adapter and format != "peft":
        dtype = "float32"  # Merged matrices are float32. A reader would round them to the type of the frozen ones.
    new_folders = [folder for folder in target.absolute().parents if not folder.exists()]
    try:
        with atomic(target.resolve()) as partial_path:
            _write(checkpoint, model, format, target, dtype, base, partial_path)
    except (OSError, RuntimeError, SafetensorError) as error:
        if isinstance(error, RuntimeError) and write_failure(error) is None:  # torch.save raises one on a full disk.
            raise
        raise UserError(f"{target} cannot be written. Check the path and the free space. ({error})") from error
    finally:
        for folder in new_folders:
            with suppress(OSError):  # It is not empty if the export succeeded.
                folder.rmdir()
    if dtype in ("bfloat16", "float16") and format not in ("peft", "state"):
        _warn_of_rounding(checkpoint, getattr(torch, dtype))


def _write(
    checkpoint: LoadedCheckpoint,
    model: LanguageModel,
    format: str,
    target: Path,
    dtype: str | None,
    base: str | None,
    path: Path,
) -> None:
    """Write at `path` what will be renamed to `target`."""
    tokenizer = None
    if model.tokenizer_record:
        tokenizer = from_record(model.tokenizer_record)
    if format == "gguf":
        write_gguf(model, checkpoint.tensors, tokenizer, dtype, path)
        return

    tensors, torch_dtype = checkpoint.tensors, None
    if dtype is not None:
        torch_dtype = getattr(torch, dtype)
        tensors = LazyTensors(tensors, {name: partial(cast, name, torch_dtype) for name in tensors})
    converter = model.spec.converter
    if format == "hf":
        write_hf_folder(model, tensors, tokenizer, path)
        write_model_card(checkpoint, model, base or _origin_name(checkpoint), "transformers", path)
    elif format == "peft":
        adapter, base_model = _adapter_and_base(checkpoint, base, target)
        write_peft_folder(checkpoint, model, tokenizer, adapter, base_model, torch_dtype, path)
        if isinstance(base_model, BaseModel):
            base_model = base_model.name
        write_model_card(checkpoint, model, base_model, "peft", path)
    elif format == "state":
        state = converter.tuned_state(tensors)
        if not state:
            raise UserError("These weights hold no tuned RWKV state. Train one with --config state-tuning.yaml.")
        _save_pth(state, path)
    elif format == converter.upstream_format:
        _save_pth(converter.to_flat(model.settings, tensors), path)
        with atomic(target.with_suffix(".json")) as record_path:
            record_path.write_text(json.dumps(model.record(), indent=1), encoding="utf-8")
    else:
        raise UserError(f"RWKV-LM's format holds only RWKV, and this is a {type(model).__name__}. Use --format hf.")


def _save_pth(tensors: Tensors, path: Path) -> None:
    # A view would bring all of the storage beneath it into the file.
    torch.save({name: tensor.clone() for name, tensor in tensors.items()}, path)


def _origin_name(checkpoint: LoadedCheckpoint) -> str | None:
    """The name of the model that these weights were trained or converted from."""
    if checkpoint.earlier_stages is not None:
        return checkpoint.earlier_stages.base.name
    source: str | None = checkpoint.source
    if checkpoint.saved_settings:  # We trained them.
        source = read_run_config(checkpoint.run_dir).get("weights")
    return source and shareable_name(source)


def _adapter_and_base(
    checkpoint: LoadedCheckpoint, given: str | None, target: Path
) -> tuple[Adapter, BaseModel | str | None]:
    """All stages of LoRA as one adapter, and its base model: with a fingerprint, or only a name, or unknown.

    `given` is the user's --base. A local base model is named relative to `target`.
    """
    if checkpoint.adapter is None:
        raise UserError(
            f"{checkpoint.path} holds no adapters apart from its weights. Give the folder or a checkpoint of a run "
            "with --config lora.yaml: in its .pth files they are merged."
        )
    if given is not None:
        return _adapter_for_given_base(checkpoint, checkpoint.adapter, given, target)
    try:
        earlier = earlier_stages(checkpoint)
        if earlier is None:
            return checkpoint.adapter, _unverified_base_name(checkpoint, target)
        return checkpoint.adapter.on_top_of(earlier.adapter), _relocated_base(checkpoint, earlier.base, target)
    except BaseModelChanged as error:
        raise UserError(
            f"{error} Name a copy of the earlier weights with --base, or use --format hf, which needs no base."
        ) from error


def _adapter_for_given_base(
    checkpoint: LoadedCheckpoint, last_stage: Adapter, given: str, target: Path
) -> tuple[Adapter, BaseModel | str]:
    """All stages, or only the last one if the given base model has the earlier ones merged in."""
    earlier = None
    with suppress(BaseModelChanged):
        earlier = earlier_stages(checkpoint)
    all_stages = last_stage
    if earlier is not None:
        all_stages = last_stage.on_top_of(earlier.adapter)
    if not is_local(given):
        return all_stages, shareable_name(given)
    if not Path(given).expanduser().exists():  # It may be a path on another machine.
        return all_stages, given

    try:
        base = as_base_model(open_like(given, checkpoint), target)
    except UserError as error:  # Such as a quantized copy, which other programs open.
        warnings.warn(f"The adapter's base could not be checked. {error}", stacklevel=2)
        return all_stages, shareable_name(given, target)
    if earlier is None or base.fingerprint == earlier.base.fingerprint:
        return all_stages, base
    assert isinstance(checkpoint.tensors, lora.Merged)
    before_last_stage = replace(checkpoint, tensors=checkpoint.tensors.stored)
    if base.fingerprint == before_last_stage.fingerprint:
        return last_stage, base
    warnings.warn(
        f"{given} is not the model that the adapter was trained on, {earlier.base.name}: "
        f"its fingerprint is {base.fingerprint}, not {earlier.base.fingerprint}.",
        stacklevel=2,
    )
    return all_stages, base


def _relocated_base(checkpoint: LoadedCheckpoint, base: BaseModel, target: Path) -> BaseModel:
    """The recorded base model. A local one is looked for, and gets the name that finds it from `target`."""
    if not is_local(base.name):
        return base
    paths = [path for path in _ancestor_weights(checkpoint.run_dir) if path.name == Path(base.name).name]
    paths += base_model_paths(base.name, base, checkpoint.path)
    found = find_base_model(dict.fromkeys(paths), base, partial(open_like, like=checkpoint))
    if found is None:
        warnings.warn(f"The adapter names {base.name} as its base, which is not there. See --base.", stacklevel=2)
        return base
    return as_base_model(found, target)


def _ancestor_weights(run_dir: Path | None) -> list[Path]:
    """The --weights of a run, of the run that those are from, and so on."""
    paths: list[Path] = []
    while True:
        source = read_run_config(run_dir).get("weights")
        if not source or Path(source) in paths:
            return paths
        run_dir = Path(source)
        paths.append(run_dir)
        if run_dir.suffix == ".ckpt":
            run_dir = run_dir.parent.parent


def _unverified_base_name(checkpoint: LoadedCheckpoint, target: Path) -> str | None:
    source = read_run_config(checkpoint.run_dir).get("weights")
    if not source:
        warnings.warn("The adapter does not name its base model, since nothing records it. --base does.", stacklevel=2)
        return None
    if is_local(source):
        warnings.warn(f"The adapter goes on {source}, which is not there to be checked. See --base.", stacklevel=2)
    return shareable_name(source, target)


def _warn_of_rounding(checkpoint: LoadedCheckpoint, dtype: torch.dtype) -> None:
    """Warn if an export in `dtype` undoes a noticeable share of the run's change, and name a type that keeps it."""
    start = _tensors_before_training(checkpoint)
    if start is None:
        return
    undone = _undone_shares(start, checkpoint.tensors, {dtype, torch.float16})
    if undone[dtype] < _NOTICEABLE_ROUNDING:
        return
    advice = "--dtype float32 keeps it"
    if undone[torch.float16] < _NOTICEABLE_ROUNDING:
        advice = "--dtype float16 keeps it"
    if checkpoint.adapter:
        advice += ", and so does --format peft"
    warnings.warn(
        f"Rounding to {str(dtype).removeprefix('torch.')} undoes {undone[dtype]:.0%} of the change that this run made "
        f"to its weights. {advice}.",
        stacklevel=2,
    )


def _undone_shares(start: Tensors, end: Tensors, dtypes: set[torch.dtype]) -> dict[torch.dtype, float]:
    """For each type, the share of the way from `start` to `end` that is gone once both are rounded to it.

    A change below half a step of the type rounds back to where it began, if it began on a step. Rounding errors that
    point elsewhere than the change are noise, and do not count.
    """
    total = 0.0
    kept = dict.fromkeys(dtypes, 0.0)
    stored = stored_tensors(start)
    for name, tensor in stored_tensors(end).items():
        if not tensor.is_floating_point() or name not in stored or stored[name].shape != tensor.shape:
            continue
        stride = tensor.numel() // _ROUNDING_SAMPLES | 1  # Odd, so that it does not stay in one column.
        before = start[name].flatten()[::stride].double()
        after = end[name].flatten()[::stride].double()
        change = after - before
        total += stride * float(change @ change)
        for dtype in dtypes:
            kept[dtype] += stride * float(change @ (after.to(dtype).double() - before.to(dtype).double()))
    if not total:
        return dict.fromkeys(dtypes, 0.0)
    return {dtype: 1 - kept[dtype] / total for dtype in dtypes}


def _tensors_before_training(checkpoint: LoadedCheckpoint) -> Tensors | None:
    """LoRA's frozen weights, DPO's reference model, or the run's --weights."""
    if isinstance(checkpoint.tensors, lora.Merged):
        return checkpoint.tensors.stored
    if checkpoint.saved_settings.get("objective") == "dpo":
        reference, _ = split_by_prefix(checkpoint.extra_tensors, "reference.")
        if reference:
            return reference
    with suppress(BaseModelChanged):
        start = starting_weights(checkpoint)
        if start is not None:
            return start.tensors
    return None

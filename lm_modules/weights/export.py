"""Write a loaded checkpoint in another program's format, whole or not at all."""

import json
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from functools import partial
from pathlib import Path

import torch
from safetensors import SafetensorError

from ..callbacks.storage.files import atomic, write_failure
from ..data.tokenizers import from_record
from ..errors import UserError
from ..models import lora
from ..models.conversion import LazyTensors, Tensors
from ..models.module import LanguageModel
from .checkpoint import Adapter, BaseModel, LoadedCheckpoint
from .gguf_file import write_gguf
from .hf_export import write_hf_folder
from .loading import (
    BaseModelChanged,
    as_base_model,
    base_model_paths,
    earlier_stages,
    find_base_model,
    open_like,
)
from .model_card import write_model_card
from .peft_export import write_peft_folder
from .resolve import is_local, read_run_config, shareable_name
from .rounding import warn_of_rounding
from .tensor_files import cast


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
    tokenizer = from_record(model.tokenizer_record) if model.tokenizer_record else None
    converter = model.spec.converter
    tensors, passthrough, torch_dtype = checkpoint.tensors, checkpoint.passthrough, None
    if dtype is not None and format != "gguf":  # GGUF has a type for each tensor.
        torch_dtype = getattr(torch, dtype)
        tensors = LazyTensors(tensors, {name: partial(cast, name, torch_dtype) for name in tensors})
        passthrough = LazyTensors(passthrough, {name: partial(cast, name, torch_dtype) for name in passthrough})

    with _writing(target) as path:
        if format == "gguf":
            write_gguf(model, tensors, passthrough, tokenizer, dtype, path)
        elif format == "hf":
            write_hf_folder(model, tensors, tokenizer, path, passthrough, checkpoint.merged_into_nf4)
            write_model_card(checkpoint, model, base or _origin_name(checkpoint), "transformers", path)
        elif format == "peft":
            adapter, base_model = _adapter_and_base(checkpoint, base, target)
            write_peft_folder(checkpoint, model, tokenizer, adapter, base_model, torch_dtype, path)
            base_name = base_model.name if isinstance(base_model, BaseModel) else base_model
            write_model_card(checkpoint, model, base_name, "peft", path)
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
    if dtype in ("bfloat16", "float16") and format not in ("peft", "state"):
        warn_of_rounding(checkpoint, dtype)


@contextmanager
def _writing(target: Path) -> Iterator[Path]:
    """Yield the path to write at, and then rename it to `target`. After a failure, no new folder is left."""
    new_folders = [folder for folder in target.absolute().parents if not folder.exists()]
    try:
        with atomic(target.resolve()) as path:
            yield path
    except (OSError, RuntimeError, SafetensorError) as error:
        if isinstance(error, RuntimeError) and write_failure(error) is None:  # torch.save raises one on a full disk.
            raise
        raise UserError(f"{target} cannot be written. Check the path and the free space. ({error})") from error
    finally:
        for folder in new_folders:
            with suppress(OSError):  # It is not empty if the export succeeded.
                folder.rmdir()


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
        base = earlier.base
        if is_local(base.name):  # It needs the name that finds it from `target`.
            paths = base_model_paths(base.name, base, checkpoint.path)
            found = find_base_model(paths, base, partial(open_like, like=checkpoint))
            if found:
                base = as_base_model(found, target)
            else:
                message = f"The adapter names {base.name} as its base, which is not there. See --base."
                warnings.warn(message, stacklevel=2)
        return checkpoint.adapter.on_top_of(earlier.adapter), base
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
    all_stages = last_stage.on_top_of(earlier.adapter) if earlier else last_stage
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


def _unverified_base_name(checkpoint: LoadedCheckpoint, target: Path) -> str | None:
    source = read_run_config(checkpoint.run_dir).get("weights")
    if not source:
        warnings.warn("The adapter does not name its base model, since nothing records it. --base does.", stacklevel=2)
        return None
    if is_local(source):
        warnings.warn(f"The adapter goes on {source}, which is not there to be checked. See --base.", stacklevel=2)
    return shareable_name(source, target)

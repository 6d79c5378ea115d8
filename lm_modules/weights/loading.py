"""`open_weights` and `load`, and the search for the base model that an adapter or a run started from."""

import os
import warnings
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from dataclasses import replace
from functools import partial
from itertools import product
from pathlib import Path
from typing import Any

from ..callbacks.storage.run_dir import RunDir
from ..callbacks.storage.secrets import without_secrets
from ..data.files.cache import cache_folder, digest
from ..data.files.remote import cached_snapshot
from ..errors import UserError
from ..local_paths import absolute, find_relative
from ..models.conversion import Unsupported
from ..models.huggingface import HuggingFaceLM
from ..models.module import LanguageModel
from .checkpoint import BaseModel, LoadedCheckpoint, LoraStages, architectures
from .hf_folder import has_weights, open_hf_folder
from .hub import hub_name
from .peft_adapter import ADAPTER_CONFIG, PeftFolder, merge_peft_folder, read_peft_folder
from .resolve import is_local, read_run_config, resolve, shareable_name
from .single_file import open_single_file
from .tokens import with_added_tokens

# An override that opens weights as versions up to 0.5 did, for the runs and adapters that have their fingerprint: an
# adapter unties no embedding, one beside a model is left out, and the wrapper builds transformers' causal class.
AS_EARLIER = "as_earlier"


class BaseModelChanged(UserError):
    """Other weights have taken the place of a base model."""


def load(source: str | Path, model_class: type[LanguageModel] | None = None, **overrides: Any) -> LanguageModel:
    """A model with these weights, in float32 on the CPU, in evaluation mode. No code in a file runs.

    Args:
        source: A run folder (its latest valid checkpoint), a checkpoint, an epoch's `.pth`, a weights file of RWKV-LM,
            nanoGPT or lit-llama, or a transformers or peft folder. It is a path, a hub name or a URL.
        model_class: The class to load into. `HuggingFaceLM` runs transformers' code even where we have our own.
        overrides: Settings that complete or replace the file's. One that contradicts the weights is refused.
    """
    return open_weights(source, model_class, **overrides).build(**overrides).eval()


def open_weights(
    source: str | Path, model_class: type[LanguageModel] | None = None, **overrides: Any
) -> LoadedCheckpoint:
    """Recognise weights in any format, without reading the tensors. The arguments are those of `load`.

    Only some `overrides` matter here: `n_head`, for a file that does not record it, `added_tokens`, `lora_rank`, and
    the settings that only `HuggingFaceLM` has, which choose that class. Give all of them to `build` as well.
    """
    checkpoint = _open_any_format(source, model_class, overrides)
    if overrides.get("lora_rank"):
        checkpoint = replace(checkpoint, all_stages=_all_stages(checkpoint))
    if overrides.get("added_tokens"):
        checkpoint = with_added_tokens(checkpoint, overrides["added_tokens"])
    model_class = model_class or checkpoint.model_class
    if not issubclass(model_class, checkpoint.model_class):
        raise UserError(f"{source} holds a {checkpoint.model_class.__name__}, not a {model_class.__name__}.")
    implied = checkpoint.model_class.spec.converter.implied_settings(checkpoint.settings)
    return replace(checkpoint, model_class=model_class, settings={**checkpoint.settings, **implied})


def _open_any_format(
    source: str | Path,
    model_class: type[LanguageModel] | None,
    overrides: Mapping[str, Any],
    adapters_above: tuple[Path, ...] = (),
) -> LoadedCheckpoint:
    """`adapters_above` are the peft folders that have led here, each naming the next as its base model."""
    path = resolve(source)
    trust_remote_code = overrides.get("trust_remote_code") is True
    if not path.is_dir():
        return replace(
            open_single_file(path, model_class, trust_remote_code, overrides.get("n_head")), source=str(source)
        )

    as_earlier = overrides.get(AS_EARLIER, False)
    multimodal = overrides.get("multimodal", False if as_earlier else None)

    def open_named(name: str, model_class: type[LanguageModel] | None, **more: Any) -> LoadedCheckpoint:
        return _open_any_format(name, model_class, {**overrides, **more}, (*adapters_above, path.resolve()))

    def open_model_here(model_class: type[LanguageModel] | None) -> LoadedCheckpoint:
        names = {name.partition(".")[0] for name in overrides}
        if model_class is None and names & {"config", "trust_remote_code", "multimodal"}:
            model_class = HuggingFaceLM
        checkpoint = open_hf_folder(path, source, model_class, trust_remote_code, multimodal)
        return replace(checkpoint, source=str(source))

    # As in transformers, an adapter goes on the model in its own folder, if there is one.
    is_base = has_weights(path)
    if not (path / ADAPTER_CONFIG).is_file() or (is_base and as_earlier):
        return open_model_here(model_class)
    if path.resolve() in adapters_above:
        raise UserError(f"The adapter in {path} names itself as its base model.")
    peft = read_peft_folder(path, str(source) if is_base else None)
    open_base = open_model_here if is_base else partial(_open_base_model, peft, open_base=open_named)
    base = open_base(model_class)
    try:
        merged = merge_peft_folder(base, peft, may_untie=not as_earlier)
    except Unsupported as error:
        if model_class is not None or not base.path.is_dir():
            raise UserError(f"{path} gives its base {error}, which {base.model_class.__name__} cannot hold.") from error
        base = open_base(HuggingFaceLM)
        merged = merge_peft_folder(base, peft)
    # The folder's name stands for both together, so it cannot name the base.
    return replace(merged, earlier_stages=None if is_base else _all_stages(base), source=str(source))


def _open_base_model(
    peft: PeftFolder, model_class: type[LanguageModel] | None, open_base: Callable[..., LoadedCheckpoint]
) -> LoadedCheckpoint:
    """The model that an adapter names. If the adapter records a fingerprint, no other weights will do."""
    config_file = peft.path / ADAPTER_CONFIG
    sources: list[Any] = [peft.base_name]
    if is_local(peft.base_name):
        sources = base_model_paths(peft.base_name, peft.base, peft.path) or sources
    try:
        if peft.base is not None:
            # A fingerprint covers the tensors' names, so it has to be compared in the class that it was taken in.
            recorded_class = architectures().get(peft.base.architecture, model_class)
            found = find_base_model(sources, peft.base, partial(open_base, model_class=recorded_class))
            if found is not None:
                if model_class is None or issubclass(found.model_class, model_class):
                    return found
                sources = [found.source]
        return open_base(sources[0], model_class)
    except BaseModelChanged as error:
        raise UserError(f"{error} Name the right weights as base_model_name_or_path in {config_file}.") from error
    except UserError as error:
        raise UserError(f"The base model that {config_file} names does not open. {error}") from error


def open_like(source: str | Path, like: LoadedCheckpoint, **overrides: Any) -> LoadedCheckpoint:
    """Open the weights that `like` was trained from, in its architecture, so that their tensors compare."""
    for name in ("n_head", "trust_remote_code"):
        if like.settings.get(name):
            overrides[name] = like.settings[name]
    if issubclass(like.model_class, HuggingFaceLM):
        overrides["multimodal"] = like.settings.get("multimodal", False)
    return open_weights(source, architectures(like.model_class)[like.model_class.architecture], **overrides)


def starting_weights(checkpoint: LoadedCheckpoint) -> LoadedCheckpoint | None:
    """The --weights of the checkpoint's run, if its folder records them and they are still on this machine.

    Raises `BaseModelChanged` if other weights have taken their place.
    """
    run_dir = checkpoint.run_dir
    if run_dir is None:
        return None
    source = read_run_config(run_dir).get("weights")
    fingerprint = (RunDir(run_dir).identity() or {}).get("weights")
    if not source or not fingerprint:
        return None
    on_hub = hub_name(source)
    if on_hub:
        paths = [cached_snapshot(*on_hub)]
    elif not is_local(source):
        return None
    elif absolute(source).exists():
        paths = [absolute(source)]
    else:  # The folder that holds both runs may have moved.
        paths = [*find_relative(Path(source).name, checkpoint.path)]
    # The run itself may have been renamed to what it started from.
    sources = [path for path in paths if path and not path.is_relative_to(run_dir.absolute())]
    overrides: dict[str, Any] = {name: checkpoint.saved_settings.get(name) for name in ("lora_rank", "added_tokens")}
    base = BaseModel(str(source), fingerprint, checkpoint.model_class.architecture)
    return find_base_model(sources, base, partial(open_like, like=checkpoint, **overrides))


def earlier_stages(checkpoint: LoadedCheckpoint) -> LoraStages | None:
    """What the checkpoint's adapter was trained on. Files of earlier releases lack that, so their run is asked."""
    if checkpoint.earlier_stages is not None:
        return checkpoint.earlier_stages
    start = starting_weights(checkpoint)
    return start.all_stages if start else None


def _all_stages(checkpoint: LoadedCheckpoint) -> LoraStages:
    """The weights as a base model and an adapter. If no base model is known, they are one themselves."""
    if checkpoint.adapter is not None:
        with suppress(BaseModelChanged):
            earlier = earlier_stages(checkpoint)
            if earlier is not None:
                return LoraStages(earlier.base, checkpoint.adapter.on_top_of(earlier.adapter))
    return LoraStages(as_base_model(checkpoint))


def as_base_model(checkpoint: LoadedCheckpoint, near: Path | None = None) -> BaseModel:
    """Identify weights for a file that is stored at `near`. The cache remembers the absolute path, which that omits."""
    if is_local(checkpoint.source):
        note = _last_seen_file(checkpoint.fingerprint)
        with suppress(OSError):  # A cache may be read-only. A torn note is harmless, as what it names is checked.
            note.parent.mkdir(parents=True, exist_ok=True)
            note.write_bytes(os.fsencode(absolute(checkpoint.source)))
    name = shareable_name(checkpoint.source, near)
    return BaseModel(name, checkpoint.fingerprint, checkpoint.model_class.architecture, checkpoint.step)


def base_model_paths(name: str, base: BaseModel | None, near: Path) -> list[Path]:
    """Where a local base model may be: at its name as seen from the file `near`, or where this machine last saw it."""
    paths = find_relative(name, near)
    if base is not None and _last_seen_file(base.fingerprint).is_file():
        last_seen = Path(os.fsdecode(_last_seen_file(base.fingerprint).read_bytes()))
        if last_seen.exists() and last_seen not in paths:
            paths.append(last_seen)
    return paths


def _last_seen_file(fingerprint: str) -> Path:
    return cache_folder() / "bases" / digest(fingerprint)


def find_base_model(
    sources: Iterable[str | Path], base: BaseModel, open_source: Callable[..., LoadedCheckpoint]
) -> LoadedCheckpoint | None:
    """The weights with the base model's fingerprint: one of `sources`, or an earlier checkpoint of a run among them.

    Returns None if none of them opens, and raises `BaseModelChanged` if all that do are other weights.
    """
    changed = []
    for source in map(str, sources):
        candidates = [source]
        if is_local(source):
            candidates += sorted(map(str, Path(source).glob("checkpoints/*.ckpt")), reverse=True)
        for as_earlier, candidate in product((False, True), candidates):
            try:
                found = open_source(candidate, **{AS_EARLIER: True} if as_earlier else {})
            except UserError:
                continue
            if found.fingerprint != base.fingerprint:
                changed.append(found)
                continue
            if candidate != source:
                warnings.warn(f"{source} has changed since it was tuned, so the base is {candidate}.", stacklevel=2)
            return found
    if not changed:
        return None
    found = changed[0]
    change = f"its fingerprint was {base.fingerprint} and is {found.fingerprint}"
    if base.step and found.step and base.step != found.step:
        change = f"it was at step {base.step:,} and is at step {found.step:,}"
    shown = without_secrets(found.source)
    raise BaseModelChanged(f"The base model {shown} has changed since the adapter was trained on it: {change}.")

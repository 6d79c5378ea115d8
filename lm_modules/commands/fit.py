"""`fit`: train a model, or continue a run that was stopped."""

from contextlib import nullcontext
from pathlib import Path

from pytorch_lightning import Trainer

from ..callbacks.final_validation import FinalValidation
from ..callbacks.lock import FolderLock
from ..callbacks.progress import start_at
from ..errors import UserError
from ..models.generation import generate
from ..ops.loss import IGNORE
from ..weights.loading import load
from .program import build_trainer
from .progress import Progress
from .run import Run
from .summary import summary

# Parameters. The closing sample is drawn on the CPU in one process, which is no place for a model that needs sharding.
_SMALL, _LARGEST_SAMPLED = 20_000_000, 500_000_000


def main(argv: list[str]) -> None:
    run = Run(argv)
    description = summary(run)
    if run.config.dry_run:
        print(description)
        return

    trainer = _trainer(run)
    run.check_folder()  # The lock makes the folder, and a refused run writes nothing.
    speak = print if trainer.is_global_zero else lambda *args, **kwargs: None
    with FolderLock(run.folder.path) if trainer.is_global_zero else nullcontext():
        run.check_folder()  # Another run may have come and gone since.
        speak(description, end="\n\n", flush=True)
        checkpoint = run.checkpoint()
        if run.is_complete(checkpoint):
            speak(f"This run is complete: {checkpoint}")
            speak("A larger --trainer.max_steps extends it, and a new --run_dir starts afresh.")
            return
        settings = run.resolved_settings()
        if trainer.is_global_zero:
            run.folder.start(settings)
        for log in ("file_log", "wandb_log"):
            if log in run.callbacks:
                run.callbacks[log].settings = settings
        if checkpoint is None:
            start_at(trainer, run.first_step, run.config.epoch_begin)
        else:
            speak(f"Resuming from {checkpoint}", flush=True)
        trainer.fit(run.model, datamodule=run.data, ckpt_path=checkpoint, weights_only=True)
        if trainer.is_global_zero:
            _report(run, trainer)


def _trainer(run: Run) -> Trainer:
    callbacks = [*run.callbacks.values(), FinalValidation()]
    settings = run.trainer_settings | run.loop_settings() | {"default_root_dir": run.folder.path}
    return build_trainer(settings, run.model, callbacks, Progress(run.total_steps), training=True)


def _report(run: Run, trainer: Trainer) -> None:
    print(f"\nFinished at step {trainer.global_step:,}.")
    if "val/loss" in trainer.callback_metrics:
        loss = float(trainer.callback_metrics["val/loss"])
        derived = run.data.derived_metrics({"val/loss": loss})
        bits = [(f"val/bp{unit[0]}", unit) for unit in ("character", "byte")]
        more = next((f", {derived[key]:.3f} bits per {unit}" for key, unit in bits if key in derived), "")
        print(f"Validation loss {loss:.4f}{more}")
    if sample := _sample(run, run.folder.path):
        print(f"\nSample:\n{sample}")
    print(f"\nFiles are in {run.folder.path.absolute()}")


def _sample(run: Run, folder: Path) -> str | None:
    """Text from the weights as they were saved, since no one rank holds a sharded model."""
    tokenizer = run.data.tokenizer
    if tokenizer is None or run.parameters > (_SMALL if run.plan.sharded else _LARGEST_SAMPLED):
        return None
    try:
        model = load(folder, type(run.model), **run.trust)
    except UserError:  # The run saves nothing there.
        return None
    prompt = _opening(run)
    length = 300 if run.parameters <= _SMALL else 40
    tokens = generate(
        model, prompt, length, temperature=0.8, seed=run.config.seed_everything, vocab_size=tokenizer.vocab_size
    )
    return tokenizer.decode([*prompt, *tokens])


def _opening(run: Run) -> list[int]:
    """A prompt from the corpus: the start of its first window, or the whole prompt of its first example."""
    inputs, targets = next(iter(run.data.val_dataloader() or run.data.train_dataloader()))
    masked = int((targets[0] != IGNORE).int().argmax())
    return inputs[0, : masked + 1 if run.data.has_answers else 16].tolist()

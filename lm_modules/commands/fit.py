"""`fit`: train a model, or continue a run that was stopped."""

from pytorch_lightning import Trainer

from ..callbacks.core.base import find
from ..callbacks.core.console import output_may_be_lost
from ..callbacks.core.internals import start_at
from ..errors import UserError
from ..inference.during_training import sample_text
from ..strategies import cpu_heap
from ..strategies.cpu_threads import sharing_cores
from ..weights.loading import load
from .build import choose_model, config_as_yaml
from .command_line import read_command_line
from .config import exit_with_help, parse_config
from .earlier_runs import find_earlier_run
from .fit_callbacks import FinalValidation, StepProgressBar, ValidationHistory, main_metric
from .memory import MicroBatches, check_memory, training_memory_errors
from .resolve import Run, resolve_run
from .resume import Branch, Complete, Resume, ResumePlan, RunInfo
from .run_folder import MetadataWriter, claim_folder, preview_plan, write_initial_weights
from .stored_runs import follow_moved_run
from .summary import summary
from .trainer import early_stop_reason, lightning_errors, loop_arguments, make_trainer

# The closing sample is drawn on the CPU in one process, so a larger model gets a shorter one, or none.
SAMPLE_TOKENS = 300
_SHORT_SAMPLE_TOKENS = 40
_SMALL_MODEL = 20_000_000  # Parameters.
_LARGE_MODEL = 500_000_000


@output_may_be_lost()
def main(argv: list[str]) -> None:
    # Parse: the files and the flags become one config, which no one changes.
    exit_with_help("fit", argv)
    command_line = follow_moved_run(read_command_line(argv))
    if not (command_line.files or command_line.flags):
        raise UserError("There is nothing to train. Start with --config rwkv.yaml.")
    config = parse_config("fit", command_line)
    if command_line.print_config:
        source = config.weights if config.rwkv_lm.train_stage <= 1 else None  # A later stage takes the folder's.
        print(config_as_yaml(config, choose_model(config, source)), end="")
        return

    # Resolve: open the weights and the data, choose the `auto` settings, and find the run's folder.
    run = find_earlier_run(command_line, config) or resolve_run(config)
    if config.rwkv_lm.train_stage == 1 and not config.dry_run:
        check_memory(run.model, run.layout)
        path = write_initial_weights(run.model, run.folder)
        print(f"Wrote the initial weights, {path}. --train_stage 3 trains them.")
        return
    _check_length(run)
    if config.dry_run:
        print(summary(run, preview_plan(run)))
        return
    if run.last_step is not None and run.last_step <= run.length.first_step:
        print(f"This run is complete: {run.config.weights} has had all {run.last_step:,} of its steps.")
        return

    # Build the Trainer. Plan where the run starts, which its ranks must do together. Train.
    trainer = _build_trainer(run)
    with claim_folder(run, trainer) as (plan, info):
        _print_once(trainer, f"{summary(run, plan)}\n")
        if isinstance(plan, Complete):
            _print_once(trainer, plan.message)
            return
        _train(run, trainer, plan, info)
        if trainer.is_global_zero:
            _report(run, trainer)


def _check_length(run: Run) -> None:
    """Refuse a run that is endless by oversight, or whose schedule needs the length that it lacks."""
    if run.last_step is None and run.config.trainer["max_epochs"] is None and run.config.trainer["max_time"] is None:
        raise UserError("The run has no length. Give --trainer.max_steps, --max_tokens or --max_passes.")
    if "lr" in run.callbacks:
        run.callbacks["lr"].describe(run.schedule_steps)


def _build_trainer(run: Run) -> Trainer:
    """The Trainer, with all of the run's callbacks. It has written nothing yet."""
    config, length = run.config, run.length
    trial_steps = int(config.trainer["fast_dev_run"])
    schedule = run.callbacks.get("lr")
    if schedule and (trial_steps or run.schedule_steps != run.last_step):  # The Trainer will stop before it ends.
        schedule.total_steps = schedule.total_steps or run.schedule_steps

    history = ValidationHistory(run.data.fingerprint, config.validations is not None, run.model.best_metric)
    callbacks = [MetadataWriter(run.folder), *run.callbacks.values(), history, FinalValidation()]
    if trial_steps:
        callbacks = [callback for callback in callbacks if not callback.writes_files]
    bar = StepProgressBar(min(trial_steps, length.epoch_steps) or run.last_step)

    if run.layout.device_type == "cpu" and run.layout.engine in ("single", "ddp"):
        cpu_heap.keep_freed_blocks()
    arguments = {**run.trainer_arguments, **loop_arguments(config, length, run.progress)}
    trainer = make_trainer(arguments | {"default_root_dir": run.folder}, run.model, callbacks, bar, training=True)
    # Both make Lightning cut an epoch to some micro-batches, which need not be whole updates.
    if trial_steps or config.trainer["overfit_batches"]:
        trainer.limit_train_batches = (trial_steps or length.epoch_steps) * trainer.accumulate_grad_batches

    check_memory(run.model, run.layout, _micro_batches(run, run.tokens_per_sample // run.data.rows_per_sample))
    return trainer


def _micro_batches(run: Run, row_tokens: int) -> MicroBatches:
    accumulation = run.config.trainer["accumulate_grad_batches"]
    return MicroBatches(run.data.micro_bsz, run.data.rows_per_sample, max(row_tokens, 1), accumulation)


def _train(run: Run, trainer: Trainer, plan: ResumePlan, info: RunInfo) -> None:
    settings = run.stored_settings(info)
    for writer in find(trainer, MetadataWriter):
        writer.info, writer.settings = info, settings
    for key in run.callbacks.keys() & {"file_log", "wandb_log"}:
        run.callbacks[key].settings = settings
    if "graceful_stop" in run.callbacks:
        run.callbacks["graceful_stop"].leaves_hpc_checkpoint = False  # The plan alone says where a run resumes.

    checkpoint = None
    if isinstance(plan, Resume | Branch):
        checkpoint = plan.checkpoint
        _print_once(trainer, f"Resuming from {checkpoint}")
    elif run.config.trainer["fast_dev_run"]:
        start_at(trainer, 0, 0)
    else:
        start_at(trainer, run.length.first_step, run.config.epoch_begin)
    if isinstance(plan, Branch):
        run.data.branch()
    completions, new_tokens = run.model.objective.completion_shape()
    longest = _micro_batches(run, run.data.ctx_len + completions * new_tokens)
    memory_errors = training_memory_errors(run.model, run.layout, longest)
    with lightning_errors(), memory_errors, sharing_cores():
        trainer.fit(run.model, datamodule=run.data, ckpt_path=checkpoint, weights_only=True)


def _print_once(trainer: Trainer, text: str) -> None:
    if trainer.is_global_zero:
        print(text, flush=True)


def _report(run: Run, trainer: Trainer) -> None:
    """Print the run's closing lines."""
    print(f"\nFinished at step {trainer.global_step:,}.")
    reason = early_stop_reason(trainer)
    if reason:
        print(reason)
    metrics = {name: float(value) for name, value in trainer.callback_metrics.items() if value.numel() == 1}
    name = main_metric(run.model)
    if f"val/{name}" in metrics:
        print(f"Validation {name} {metrics[f'val/{name}']:.4f}{_in_bits(run, metrics)}")
        comparison = find(trainer, ValidationHistory)[0].describe(metrics[f"val/{name}"])
        if comparison:
            print(comparison)
    if run.config.trainer["fast_dev_run"]:
        print("This was a fast_dev_run, so nothing is kept.")
        return
    sample = _sample(run)
    if sample:
        print(f"\nSample:\n{sample}")
    print(f"\nFiles are in {run.folder.absolute()}")


def _in_bits(run: Run, metrics: dict[str, float]) -> str:
    """The validation loss in bits per character or per byte, where it is a likelihood of known text."""
    derived = run.data.derived_metrics(metrics) if run.model.reports_likelihood else {}
    if "val/bpc" in derived:
        return f", {derived['val/bpc']:.3f} bits per character"
    if "val/bpb" in derived:
        return f", {derived['val/bpb']:.3f} bits per byte"
    return ""


def _sample(run: Run) -> str | None:
    """Text from the weights as they were saved, since no one rank holds a sharded model."""
    largest = _SMALL_MODEL if run.layout.shards_weights else _LARGE_MODEL
    if not run.model.tokenizer_record or run.parameters > largest:
        return None
    trust = {key: value for key, value in run.model.settings.items() if key == "trust_remote_code"}
    try:
        model = load(run.folder, type(run.model), **trust)
    except UserError:  # The run saves nothing there.
        return None
    batch = next(iter(run.data.val_dataloader() or run.data.train_dataloader()))
    tokens = SAMPLE_TOKENS if run.parameters <= _SMALL_MODEL else _SHORT_SAMPLE_TOKENS
    tokens = min(tokens, run.model.objective.completion_shape()[1] or tokens)
    with sharing_cores():
        return sample_text(model, batch, tokens, seed=run.config.seed_everything)

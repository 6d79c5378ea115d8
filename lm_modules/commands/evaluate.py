"""The `evaluate` command."""

import json
from typing import Any

from ..inference.tasks import Tasks
from ..strategies.cpu_threads import sharing_cores
from .loading import Dtype, load_onto_device, open_model
from .memory import inference_memory_errors
from .parsing import run_function


def evaluate(
    weights: str,
    tasks: str,
    include_path: str | None = None,
    limit: float | None = None,
    num_fewshot: int | None = None,
    apply_chat_template: bool = False,
    system: str = "",
    max_length: int | None = None,
    batch_size: int = 32,
    confirm_run_unsafe_code: bool = False,
    state: str | None = None,
    tokenizer: str | None = None,
    device: str | None = None,
    dtype: Dtype | None = None,
    model: dict[str, Any] | None = None,
) -> None:
    """Score weights on lm-eval's tasks. Print a table, and then the results as one line of JSON.

    Args:
        weights: A run folder, checkpoint, weight file, transformers folder or hub name.
        tasks: Names of lm-eval's tasks or groups, or task files, with commas between them.
        include_path: A folder of task files, whose names --tasks may use.
        limit: Score only so many records of each task, or if it is below 1, that share of them.
        num_fewshot: Few-shot examples before each question. By default, each task's own number.
        apply_chat_template: Ask through the model's chat template, with the examples as earlier turns.
        system: A system prompt.
        max_length: The longest sequence that the model sees. By default, a transformer's context window.
        batch_size: The most requests in a batch.
        confirm_run_unsafe_code: Allow tasks that run the code that the model writes.
        state: An RWKV state file to start from.
        tokenizer: For weights that carry none: byte, world, a path or a hub name.
        device: One of torch's devices. By default, cuda where there is one, else cpu.
        dtype: The weights' precision. By default float32, and on a GPU the card's fast one.
        model: Settings that the weights do not record, as in --model.n_head 8.
    """
    checkpoint, module = open_model(weights, tokenizer, model, needs_tokenizer=True, device=device)
    loaded = Tasks(
        tasks, include_path, limit, num_fewshot, apply_chat_template, system or None, confirm_run_unsafe_code
    )
    # lm-eval is optional. By now, `Tasks` has explained if it is missing.
    from lm_eval.utils import handle_non_serializable, make_table

    from ..inference.adapter import LMEvalAdapter

    loaded.dry_run(module, max_length, batch_size, limit=2)  # The last task should not fail after hours of the others.
    load_onto_device(checkpoint, module, device, dtype, state)
    with inference_memory_errors(module, batch_size), sharing_cores():
        report = loaded.run(LMEvalAdapter(module, max_length, batch_size))
    print(make_table(report))
    as_json = json.dumps(report["results"], default=handle_non_serializable)
    print(json.dumps(json.loads(as_json, parse_constant=lambda name: None)))  # NaN and infinity become null.


def main(argv: list[str]) -> None:
    # lm-eval's users type these two without a value, and jsonargparse needs one.
    switches = ("--apply_chat_template", "--confirm_run_unsafe_code")
    arguments = []
    for index, word in enumerate(argv):
        has_value = index + 1 < len(argv) and not argv[index + 1].startswith("--")
        if word in switches and not has_value:
            word += "=true"
        arguments.append(word)
    run_function(evaluate, arguments)

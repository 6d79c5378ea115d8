"""The `chat` command."""

import sys
from collections.abc import Iterator
from contextlib import closing, suppress
from importlib import import_module
from typing import Any

from ..errors import UserError
from ..inference.text import Conversation
from ..strategies.cpu_threads import sharing_cores
from .generate import collect_stop_options, exit_quietly_on_broken_pipe
from .loading import Dtype, load_onto_device, open_model
from .memory import inference_memory_errors
from .parsing import run_function


def chat(
    weights: str,
    system: str = "",
    max_tokens: int = 512,
    temperature: float | None = None,
    top_k: int | None = None,
    top_p: float | None = None,
    repetition_penalty: float | None = None,
    seed: int | None = None,
    stop: list[str] | None = None,
    chat_template_kwargs: dict[str, Any] | None = None,
    state: str | None = None,
    tokenizer: str | None = None,
    device: str | None = None,
    dtype: Dtype | None = None,
    model: dict[str, Any] | None = None,
) -> None:
    """Talk to a model, through the chat template that it was trained with. From a pipe, each line is a turn.

    Args:
        weights: A run folder, checkpoint, weight file, transformers folder or hub name.
        system: The system prompt.
        max_tokens: The most tokens in a reply.
        temperature: Divides the logits. 0 is greedy decoding. Without this, top_k and top_p, the model's own
            generation settings apply, or else a temperature of 1.
        top_k: Sample from this many of the likeliest tokens.
        top_p: Then, from the fewest whose probabilities add up to this.
        repetition_penalty: Above 1, it makes each token of the chat so far less likely.
        seed: Fixes the samples. By default, each run differs.
        stop: End a reply before this text. Repeat the option for several.
        chat_template_kwargs: The template's variables, as in --chat_template_kwargs.enable_thinking false.
        state: An RWKV state file to start from.
        tokenizer: For weights that carry none: byte, world, a path or a hub name.
        device: One of torch's devices. By default, cuda where there is one, else cpu.
        dtype: The weights' precision. By default float32, and on a GPU the card's fast one.
        model: Settings that the weights do not record, as in --model.n_head 8.
    """
    checkpoint, module = open_model(weights, tokenizer, model, needs_tokenizer=True, device=device)
    sampling = {"temperature": temperature, "top_k": top_k, "top_p": top_p, "repetition_penalty": repetition_penalty}
    conversation = Conversation(
        module, system or None, max_tokens, seed=seed, stop=stop, chat_template_kwargs=chat_template_kwargs, **sampling
    )
    load_onto_device(checkpoint, module, device, dtype, state)
    with exit_quietly_on_broken_pipe(), inference_memory_errors(module), sharing_cores():
        if sys.stdin.isatty():
            _chat_at_terminal(conversation)
        else:
            for turn in _piped_turns():
                _print_reply(conversation, turn)


def _print_reply(conversation: Conversation, turn: str) -> None:
    with closing(conversation.stream(turn)) as pieces:
        for piece in pieces:
            print(piece, end="", flush=True)
    print(flush=True)
    if conversation.cut_off:
        print("warning: The reply was cut off. A larger --max_tokens lets it go on.", file=sys.stderr)


def _piped_turns() -> Iterator[str]:
    try:
        for line in sys.stdin:
            line.encode()  # In some locales, Python turns undecodable bytes into surrogates. This raises on them.
            turn = line.lstrip("\ufeff").strip()
            if turn:
                yield turn
    except UnicodeError:
        raise UserError(f"The input is not {sys.stdin.encoding} text. Set PYTHONIOENCODING to its encoding.") from None


def _chat_at_terminal(conversation: Conversation) -> None:
    with suppress(ImportError):
        import_module("readline")  # Gives `input` line editing and a history.
    print("Ctrl-C stops a reply, and Ctrl-D ends the chat.", file=sys.stderr)
    while True:
        try:
            turn = input("\n> " if sys.stdout.isatty() else "").strip()
        except EOFError:
            print(file=sys.stderr)
            return
        try:
            if turn:
                _print_reply(conversation, turn)
        except KeyboardInterrupt:
            print()
        except UserError as error:  # One turn that cannot be tokenized should not lose the conversation.
            print(f"error: {error}", file=sys.stderr)


def main(argv: list[str]) -> None:
    run_function(chat, collect_stop_options(argv))

"""Generate text: tokenize prompts and chats, detokenize as tokens arrive, and end at EOS or a stop string."""

import codecs
import warnings
from bisect import bisect_left
from collections.abc import Generator, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any
from weakref import WeakKeyDictionary

from ..data.examples.chat import Chat
from ..data.examples.messages import Message
from ..data.tokenizers import Tokenizer, from_record
from ..errors import UserError, require_positive
from ..models.module import LanguageModel
from ..models.network import State
from .generation import Request, prefill, run_requests
from .sampling import SamplingParams, with_model_defaults

Prompt = str | list[Message]

# How many batches' worth of prompts are sorted by length at a time. More would pad less, and hold results back longer.
_SORTED_BATCHES = 16

# Building a tokenizer takes up to a second, so each model's is kept, beside the record that it was built from.
_tokenizers: WeakKeyDictionary[LanguageModel, tuple[object, Tokenizer]] = WeakKeyDictionary()


def stream(model: LanguageModel, prompt: Prompt, **settings: Any) -> Iterator[str]:
    """The continuation of a text, or the reply to a list of messages, in pieces as it is sampled.

    `settings` are those of `TextGenerator`, such as `max_tokens`, `temperature` and `stop`.
    """
    generator = TextGenerator(model, **settings)
    request = generator.request(prompt)
    generator.refuse_unused_template_kwargs([request])
    return generator.stream(request)


def complete(model: LanguageModel, prompts: Sequence[Prompt], batch_size: int = 16, **settings: Any) -> list[str]:
    """For each prompt, the text that `stream` gives, generated in batches. With a seed, prompt n takes `seed + n`."""
    if isinstance(prompts, str):
        raise UserError("`complete` takes a list of prompts. Put this one in a list, or use `stream`.")
    generator = TextGenerator(model, **settings)
    requests = [generator.request(prompt) for prompt in prompts]
    generator.refuse_unused_template_kwargs(requests)
    return list(generator.complete(requests, batch_size))


class TextRequest(Request):
    """A request that detokenizes its completion as it grows, and ends before the first stop string.

    Attributes:
        text: The completion so far. It only grows: what may yet turn into a stop string is held back.
        is_reply: Whether the prompt is a chat. A reply has no white space at either end.
    """

    def __init__(
        self, model: LanguageModel, prompt: Sequence[int], params: SamplingParams, stop: Sequence[str], is_reply: bool
    ) -> None:
        super().__init__(model, prompt, params)
        self.text = ""
        self.is_reply = is_reply
        self._stop_strings = stop
        self._held_back = ""
        self._token_bytes = tokenizer_of(model).pieces
        self._utf8 = codecs.getincrementaldecoder("utf-8")("replace")  # A character may span several tokens.

    def append(self, token: int) -> None:
        super().append(token)
        new_bytes = b"" if self.stopped or token >= len(self._token_bytes) else self._token_bytes[token]
        pending = self._held_back + self._utf8.decode(new_bytes, self.finished)

        stop_starts = [pending.index(stop) for stop in self._stop_strings if stop in pending]
        if stop_starts:
            pending = pending[: min(stop_starts)]
            self.stopped = True

        ready = pending if self.finished else self._without_partial_stop(pending)
        if self.is_reply:
            ready = ready.rstrip()
        self._held_back = pending[len(ready) :]
        if self.is_reply and not self.text:
            ready = ready.lstrip()
        self.text += ready

    def _without_partial_stop(self, text: str) -> str:
        """Cut off the longest ending of `text` that is the beginning of a stop string."""
        for start in range(len(text)):
            if any(stop.startswith(text[start:]) for stop in self._stop_strings):
                return text[:start]
        return text


class TextGenerator:
    """Turns prompts into requests that share one set of sampling parameters, and runs them.

    Args:
        model: A model with a tokenizer, in train or eval mode. To make requests, it may still be empty.
        max_tokens: The most tokens to generate. An EOS of the tokenizer, the model or its chat template stops sooner.
        seed: Fixes the samples. The nth request, counted from 0, takes `seed + n`.
        stop: The text ends before the first of these strings.
        chat_template_kwargs: Variables of the chat template, such as `enable_thinking` or `tools`.
        sampling: `temperature`, `top_k`, `top_p` and `repetition_penalty`, as in `SamplingParams`. If none of the
            first three is given, the model's generation_config.json applies.
    """

    def __init__(
        self,
        model: LanguageModel,
        max_tokens: int = 200,
        seed: int | None = None,
        stop: str | Sequence[str] | None = None,
        chat_template_kwargs: Mapping[str, Any] | None = None,
        **sampling: Any,
    ) -> None:
        self.model = model
        self.tokenizer = tokenizer_of(model)
        self.chat = Chat(self.tokenizer)
        self.template_kwargs = dict(chat_template_kwargs or {})
        self.stop_strings = _as_list(stop) + _as_list(model.generation.get("stop_strings"))
        if "" in self.stop_strings:
            raise UserError("A stop string must not be empty.")
        stop_ids = self.chat.stop_ids + _as_list(model.generation.get("eos_token_id"))
        # A special token detokenizes to nothing, so a stop string that names one is matched by its id.
        stop_ids += [token for name, token in self.tokenizer.named_ids.items() if name in self.stop_strings]
        sampling = with_model_defaults(model.generation, **sampling)
        self.params = SamplingParams(
            max_tokens, seed=seed, vocab_size=self.tokenizer.vocab_size, stop_ids=frozenset(stop_ids), **sampling
        )
        self._request_count = 0

    def encode(self, prompt: Prompt, template_kwargs: Mapping[str, Any] | None = None) -> list[int]:
        """Tokenize a text, or a chat through its template. `template_kwargs` are variables for this chat alone."""
        if isinstance(prompt, str):
            # Without BOS, an empty prompt is what came between two documents in training.
            return self.tokenizer.encode_prompt(prompt) or self.tokenizer.end_ids
        return self.chat.prompt(prompt, **self.template_kwargs | dict(template_kwargs or {}))

    def request(self, prompt: Prompt, template_kwargs: Mapping[str, Any] | None = None) -> TextRequest:
        """A request to continue a text, or to reply to a chat. The arguments are those of `encode`."""
        ids = self.encode(prompt, template_kwargs)
        window = self.model.context_window
        if window and len(ids) > window:
            warnings.warn(f"A prompt is longer than the model's {window:,} positions. Its start is cut.", stacklevel=1)
        return self.request_from_ids(ids, is_reply=not isinstance(prompt, str))

    def request_from_ids(self, ids: Sequence[int], is_reply: bool = False) -> TextRequest:
        params = self.params
        if params.seed is not None:
            params = replace(params, seed=params.seed + self._request_count)
        self._request_count += 1
        stop_strings = self.stop_strings + self.chat.stop_strings if is_reply else self.stop_strings
        return TextRequest(self.model, ids, params, stop_strings, is_reply)

    def refuse_unused_template_kwargs(self, requests: Sequence[TextRequest]) -> None:
        """Text is continued without the chat template, so the template's variables need a chat among the prompts."""
        if self.template_kwargs and not any(request.is_reply for request in requests):
            raise UserError(
                f"chat_template_kwargs ({', '.join(self.template_kwargs)}) would have no effect: no prompt is a chat, "
                "and text is continued without the chat template. Give messages, or leave it out."
            )

    def stream(self, request: TextRequest, prefix_state: State | None = None) -> Iterator[str]:
        """Run one request, and yield each new piece of its text. `prefix_state` is as in `run_requests`."""
        yielded = 0
        for _ in run_requests(self.model, [request], prefix_state=prefix_state):
            piece = request.text[yielded:]
            if piece:
                yielded += len(piece)
                yield piece

    def complete(self, requests: Sequence[TextRequest], batch_size: int) -> Iterator[str]:
        """Run the requests in batches, and yield the whole text of each, in order."""
        require_positive(batch_size=batch_size)
        group_size = _SORTED_BATCHES * batch_size
        for start in range(0, len(requests), group_size):
            group = requests[start : start + group_size]
            for _ in run_requests(self.model, group, batch_size):
                pass
            yield from (request.text for request in group)


class Conversation:
    """A chat with a model, which keeps its history and the KV cache or recurrent state between turns.

    Only new tokens are prefilled, unless the history was edited or the chat template has rewritten an earlier turn.

    Args:
        model: A model with a tokenizer.
        system: The system prompt. None leaves it to the chat template.
        max_tokens: The most tokens in a reply.
        settings: Those of `TextGenerator`, such as `temperature`, `stop` and `chat_template_kwargs`.

    Attributes:
        messages: The history. It may be edited between turns.
        cut_off: Whether the latest reply was ended by `max_tokens` or by the caller.
    """

    def __init__(self, model: LanguageModel, system: str | None = None, max_tokens: int = 512, **settings: Any) -> None:
        self.model = model
        self.messages: list[Message] = [] if system is None else [{"role": "system", "content": system}]
        self.cut_off = False
        self._generator = TextGenerator(model, max_tokens, **settings)
        self._generator.chat.check_variables(self._generator.template_kwargs)  # Or every turn would be refused.
        # The state holds prompts only. A reply may have other tokens in the next prompt than it was sampled with.
        self._state = model.new_state()
        self._cached_tokens: list[int] = []

    def reply(self, text: str) -> str:
        """The reply to a user's turn. Both are added to `messages`."""
        return "".join(self.stream(text))

    def stream(self, text: str) -> Generator[str, None, None]:
        """The reply, in pieces as it is sampled. If the caller stops early, `messages` has the reply up to there."""
        turn = {"role": "user", "content": text}
        request = self._generator.request(self._truncate(self.messages + [turn]))
        try:
            self._cache_prefix(request.context[:-1])  # The last token is left to give the first logits.
            yield from self._generator.stream(request, self._state)
        finally:
            self.messages += [turn, {"role": "assistant", "content": request.text}]
            self.cut_off = not request.stopped

    def _truncate(self, messages: list[Message]) -> list[Message]:
        """Drop the oldest exchanges until the context window has room for a reply. The system prompt stays."""
        window = self.model.context_window
        if window is None:
            return messages
        max_prompt_length = window - min(self._generator.params.max_tokens, window // 4)
        user_turns = [index for index, message in enumerate(messages) if message["role"] == "user"]

        def without_exchanges(count: int) -> list[Message]:
            return messages[: user_turns[0]] + messages[user_turns[count] :]

        def fits_without(count: int) -> bool:
            return len(self._generator.encode(without_exchanges(count))) <= max_prompt_length

        # A binary search for the smallest count that fits. The newest turn always stays.
        dropped = bisect_left(range(len(user_turns) - 1), True, key=fits_without)
        if dropped:
            warnings.warn(f"The chat has outgrown {window:,} positions. Its oldest turns are left out.", stacklevel=1)
        return without_exchanges(dropped)

    def _cache_prefix(self, tokens: list[int]) -> None:
        """Make the state hold exactly `tokens`. If they go on from what it holds, only the rest is prefilled."""
        cached = self._cached_tokens
        if not cached or tokens[: len(cached)] != cached:
            self._state = self.model.new_state()
            cached = []
        self._cached_tokens = []  # Should Ctrl-C interrupt the prefill, the next turn starts from an empty state.
        if len(tokens) > len(cached):
            prefill(self.model, [tokens[len(cached) :]], self._state)
        self._cached_tokens = tokens


def tokenizer_of(model: LanguageModel) -> Tokenizer:
    """The tokenizer that the model's `tokenizer_record` describes."""
    record = model.tokenizer_record
    if record is None:
        raise UserError(
            "This model has no tokenizer, so it cannot read or write text. Give data.tokenizer, or in Python set "
            "`model.tokenizer_record = open_tokenizer(NAME).record()`."
        )
    if model not in _tokenizers or _tokenizers[model][0] is not record:
        _tokenizers[model] = (record, from_record(record))
    return _tokenizers[model][1]


def _as_list(value: Any) -> list[Any]:
    """A setting that may be None, one value or several."""
    if value is None:
        return []
    if isinstance(value, str | int):
        return [value]
    return list(value)

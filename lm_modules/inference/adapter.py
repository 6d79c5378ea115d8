"""Our models behind the interface of lm-eval (lm-evaluation-harness). Importing this needs the extra `evaluate`."""

import hashlib
import json
import random
import warnings
from collections.abc import Callable, Mapping, Sequence
from types import SimpleNamespace
from typing import Any

import torch
from lm_eval.api.instance import Instance
from lm_eval.api.model import TemplateLM
from lm_eval.models.utils import normalize_gen_kwargs, postprocess_generated_text, resolve_max_length
from lm_eval.utils import get_rolling_token_windows, make_disjoint_window
from tqdm.auto import tqdm

from ..data.examples.chat import Chat
from ..data.examples.messages import Message
from ..errors import UserError, require_positive
from ..models.module import LanguageModel
from .generation import LogitsProcessor, Request, device_of, run_requests
from .likelihood import LogLikelihood, Pair, log_likelihoods
from .text import TextGenerator, tokenizer_of

# The keys of a task's generation_kwargs, and of a model's generation_config.json. We apply these, with the defaults
# that they have in lm-eval's transformers backend:
_SAMPLING_DEFAULTS = {"temperature": 0.0, "top_k": 50, "top_p": 1.0, "repetition_penalty": 1.0}
# We apply these through transformers' logits processors:
_TOKEN_BANS = {
    "no_repeat_ngram_size",
    "bad_words_ids",
    "min_length",
    "min_new_tokens",
    "suppress_tokens",
    "begin_suppress_tokens",
}
# We refuse these, unless they have the value at which they have no effect:
_UNSUPPORTED = {
    "num_beams": 1,
    "penalty_alpha": 0,
    "guidance_scale": 1,
    "sequence_bias": [],
    "encoder_repetition_penalty": 1,
    "encoder_no_repeat_ngram_size": 0,
    "exponential_decay_length_penalty": None,
    "forced_eos_token_id": None,
}
_UNSUPPORTED_UNLESS_GREEDY = {"min_p": 0, "top_h": None, "typical_p": 1, "epsilon_cutoff": 0, "eta_cutoff": 0}


class LMEvalAdapter(TemplateLM):
    """A model for `lm_eval.simple_evaluate`. It tokenizes, truncates and stops as lm-eval's transformers backend does.

    Args:
        model: A model with a tokenizer, on its device, in train or eval mode.
        max_length: The longest sequence that the model sees. Longer contexts lose their start. None takes what that
            backend would. Our RWKV then sees any context whole, and a rolling text in windows of its `ctx_len`.
        batch_size: The most requests in a batch. Long ones are scored fewer at a time.
        progress: Show progress bars, where standard error is a terminal.
    """

    def __init__(
        self, model: LanguageModel, max_length: int | None = None, batch_size: int = 32, progress: bool = True
    ) -> None:
        super().__init__()
        require_positive(batch_size=batch_size)
        if max_length is not None:
            require_positive(max_length=max_length)
            window = model.context_window
            if window and max_length > window:
                raise UserError(f"max_length is {max_length:,}, and this model has only {window:,} positions.")
        self.model = model
        self.max_length = max_length or _default_max_length(model)
        self.batch_size = batch_size
        self.progress = progress
        self._tokenizer = tokenizer_of(model)
        self._chat = Chat(self._tokenizer)
        self._chat_prompts: set[str] = set()  # lm-eval hands a rendered chat back as plain text.

    @property
    def eot_token_id(self) -> int:
        return self._tokenizer.end_ids[-1]

    @property
    def prefix_token_id(self) -> int:
        """The context of a text's first token: BOS, or else EOS."""
        return self.eot_token_id if self._tokenizer.bos_id is None else self._tokenizer.bos_id

    @property
    def tokenizer_name(self) -> str:
        """lm-eval names its caches of rendered requests by this."""
        return hashlib.sha256(json.dumps(self.model.tokenizer_record, sort_keys=True).encode()).hexdigest()[:12]

    def tok_encode(self, string: str, add_special_tokens: bool | None = None, **_: Any) -> list[int]:
        if add_special_tokens is False:
            return self._tokenizer.encode(string)
        return self._tokenizer.encode_prompt(string)

    def chat_template(self, chat_template: bool | str = False) -> str | None:
        if isinstance(chat_template, str):
            raise UserError(f"A model has one chat template, so none can be chosen by the name {chat_template!r}.")
        return self._chat.template if chat_template else None

    def apply_chat_template(self, chat_history: list[Message], add_generation_prompt: bool = True) -> str:
        if not add_generation_prompt:  # The task has begun the answer itself.
            return self._chat.continued_text(chat_history)
        text = self._chat.prompt_text(chat_history)
        self._chat_prompts.add(text)
        return text

    def loglikelihood(self, requests: list[Instance], disable_tqdm: bool = True) -> list[tuple[float, bool]]:
        """Overridden only to turn off lm-eval's progress bar for tokenizing."""
        return super().loglikelihood(requests, disable_tqdm)

    def _loglikelihood_tokens(self, requests: list[Any], **_: Any) -> list[tuple[float, bool]]:
        pairs = []
        for (_, text), context, continuation in requests:
            if not continuation:
                raise UserError(f"The continuation {text!r} adds no token to its context, so it cannot be scored.")
            if self.max_length and len(continuation) > self.max_length:
                raise UserError(
                    f"A continuation has {len(continuation):,} tokens, and the model reads at most {self.max_length:,}."
                )
            if not context:  # It was all white space, which lm-eval moves into the continuation.
                context = [self.prefix_token_id]
            context = self._truncate(context, reserved=len(continuation) - 1)
            pairs.append(Pair(tuple(context), tuple(continuation)))
        return [(log_prob, is_greedy) for log_prob, is_greedy in self._score(pairs)]

    def loglikelihood_rolling(self, requests: list[Instance], disable_tqdm: bool = True) -> list[float]:
        width = self.max_length or self.model.ctx_len
        pairs, request_indices = [], []
        for index, request in enumerate(requests):
            tokens = self.tok_encode(request.args[0])
            for window in get_rolling_token_windows(tokens, self.prefix_token_id, width, 1):
                context, continuation = make_disjoint_window(window)
                pairs.append(Pair(tuple(context), tuple(continuation)))
                request_indices.append(index)
        totals = [0.0] * len(requests)
        for index, result in zip(request_indices, self._score(pairs), strict=True):
            totals[index] += result.log_prob
        return totals

    def generate_until(self, requests: list[Instance], disable_tqdm: bool = True) -> list[str]:
        # One generator serves all the requests that have the same generation_kwargs.
        distinct = {repr(instance.args[1]): instance.args[1] for instance in requests}
        generators = {key: self._make_generator(generation_kwargs) for key, generation_kwargs in distinct.items()}
        our_requests = []
        for context, generation_kwargs in (instance.args for instance in requests):
            generator, settings = generators[repr(generation_kwargs)]
            our_requests.append(self._make_request(generator, settings, context))

        texts = []
        for instance, tokens in zip(requests, self._generate(our_requests), strict=True):
            context, generation_kwargs = instance.args
            if context in self._chat_prompts:
                text = self._tokenizer.decode(tokens)
            else:  # SentencePiece's `decode` would drop the first space, which a continuation must keep.
                text = "".join(self._tokenizer.stream(tokens))
            texts.append(postprocess_generated_text(text, generation_kwargs.get("until"), None))
        return texts

    def _make_generator(self, generation_kwargs: dict[str, Any]) -> tuple[TextGenerator, dict[str, Any]]:
        """The generator for a task's generation_kwargs, and those merged with the model's own settings."""
        options = dict(normalize_gen_kwargs(generation_kwargs))
        del options["do_sample"]  # `normalize_gen_kwargs` has turned False into a temperature of 0.
        stop = [text for text in options.pop("until") if text]
        max_tokens = options.pop("max_gen_toks")
        settings = _merge_generation_settings(self.model.generation, options)
        sampling = {name: settings[name] for name in _SAMPLING_DEFAULTS}
        seed = random.getrandbits(63)  # lm-eval seeds Python's generator.
        return TextGenerator(self.model, max_tokens, seed=seed, stop=stop, **sampling), settings

    def _make_request(self, generator: TextGenerator, settings: dict[str, Any], context: str) -> Request:
        reserved = generator.params.max_tokens
        if self.max_length is None or reserved >= self.max_length:
            reserved = 0  # The completion alone could fill the context window, which then slides.
        request = generator.request_from_ids(self._truncate(generator.encode(context), reserved))
        request.logits_processors = _logits_processors(settings, request, device_of(self.model))
        return request

    def _truncate(self, context: list[int], reserved: int) -> list[int]:
        """Cut the start of a context, so that it and `reserved` more tokens fit into `max_length`."""
        if self.max_length is None or len(context) + reserved <= self.max_length:
            return context
        warnings.warn(f"Some contexts lose their start, to fit into {self.max_length:,} tokens.", stacklevel=1)
        return context[reserved - self.max_length :]

    # Only `_score` and `_generate` run the model. The subclasses below override them.

    def _score(self, pairs: Sequence[Pair]) -> list[LogLikelihood]:
        with self._progress_bar(len(set(pairs)), "Scoring") as bar:
            return log_likelihoods(self.model, pairs, self.batch_size, bar.update)

    def _generate(self, requests: Sequence[Request]) -> list[list[int]]:
        with self._progress_bar(len(requests), "Generating") as bar:
            for request in run_requests(self.model, requests, self.batch_size):
                if request.finished:
                    bar.update()
        return [request.completion for request in requests]

    def _progress_bar(self, total: int, title: str) -> tqdm:
        disable = None if self.progress else True  # With None, tqdm shows it only at a terminal.
        return tqdm(total=total, desc=title, leave=False, disable=disable)


class DryRunAdapter(LMEvalAdapter):
    """Tokenizes and checks every request, and answers with placeholders. The model never runs, so it may be empty."""

    def _score(self, pairs: Sequence[Pair]) -> list[LogLikelihood]:
        return [LogLikelihood(-1.0, False)] * len(pairs)

    def _generate(self, requests: Sequence[Request]) -> list[list[int]]:
        return [request.tokens[-1:] for request in requests]


class DistributedAdapter(LMEvalAdapter):
    """Divides the requests among the ranks that train a model. Every rank gets every result.

    Args:
        map_over_ranks: Called as `(function, items, groups)`, it gives `function(items)`. All the items that have
            the same number in `groups` go to one rank.
    """

    def __init__(
        self, model: LanguageModel, max_length: int | None, batch_size: int, map_over_ranks: Callable[..., list[Any]]
    ) -> None:
        super().__init__(model, max_length, batch_size, progress=False)
        self._map_over_ranks = map_over_ranks

    def _score(self, pairs: Sequence[Pair]) -> list[LogLikelihood]:
        # The pairs of one context stay together, so that it is prefilled once.
        contexts = dict.fromkeys(pair.context for pair in pairs)
        numbers = {context: number for number, context in enumerate(contexts)}
        return self._map_over_ranks(super()._score, pairs, [numbers[pair.context] for pair in pairs])

    def _generate(self, requests: Sequence[Request]) -> list[list[int]]:
        return self._map_over_ranks(super()._generate, requests, range(len(requests)))


def _default_max_length(model: LanguageModel) -> int | None:
    """The context window. A transformers model that has none, such as Mamba, gets the length that lm-eval gives it."""
    config = model.network.transformers_config
    if model.context_window or config is None:
        return model.context_window
    tokenizer_config = (model.tokenizer_record or {}).get("config") or {}
    tokenizer = SimpleNamespace(model_max_length=tokenizer_config.get("model_max_length"))
    return resolve_max_length(config, tokenizer)


def _merge_generation_settings(generation_config: Mapping[str, Any], options: Mapping[str, Any]) -> dict[str, Any]:
    """A task's options over the model's generation_config.json. A setting that we cannot apply is refused."""
    # The task alone decides whether to sample.
    own = {name: value for name, value in generation_config.items() if value is not None and name != "temperature"}
    settings = _SAMPLING_DEFAULTS | own | dict(options)

    unknown = options.keys() - _TOKEN_BANS - _SAMPLING_DEFAULTS.keys() - _UNSUPPORTED_UNLESS_GREEDY.keys()
    unsupported: dict[str, Any] = dict.fromkeys(sorted(unknown)) | _UNSUPPORTED
    if settings["temperature"]:
        unsupported |= _UNSUPPORTED_UNLESS_GREEDY
    for name, neutral in unsupported.items():
        if settings.get(name) not in (None, neutral):
            origin = "The task's generation_kwargs" if name in options else "The model's generation settings"
            raise UserError(
                f"{origin} have {name}, which this backend cannot apply as lm-eval's transformers backend would. "
                f"To score without it, set `{name}: null` in the task's generation_kwargs."
            )
    return settings


def _logits_processors(settings: Mapping[str, Any], request: Request, device: torch.device) -> list[LogitsProcessor]:
    """transformers' own logits processors, for the settings that ban tokens."""
    if not any(settings.get(name) for name in _TOKEN_BANS):
        return []
    from transformers import generation

    eos_ids = sorted(request.params.stop_ids)
    min_length = settings.get("min_length") or 0
    if settings.get("min_new_tokens") is not None:
        min_length = request.prompt_length + settings["min_new_tokens"]

    processors = []
    if settings.get("no_repeat_ngram_size"):
        processors.append(generation.NoRepeatNGramLogitsProcessor(settings["no_repeat_ngram_size"]))
    if settings.get("bad_words_ids"):
        processors.append(generation.NoBadWordsLogitsProcessor(settings["bad_words_ids"], eos_ids))
    if min_length and eos_ids:
        processors.append(generation.MinLengthLogitsProcessor(min_length, eos_ids, device=device))
    if settings.get("suppress_tokens"):
        processors.append(generation.SuppressTokensLogitsProcessor(settings["suppress_tokens"], device=device))
    if settings.get("begin_suppress_tokens"):
        tokens = settings["begin_suppress_tokens"]
        processors.append(generation.SuppressTokensAtBeginLogitsProcessor(tokens, request.prompt_length, device=device))
    return processors

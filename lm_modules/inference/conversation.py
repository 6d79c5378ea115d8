"""A chat that keeps its history, and the model's state."""

import warnings
from bisect import bisect_left
from collections.abc import Generator
from typing import Any

from ..models.module import LanguageModel
from ..models.network import State
from .generation import advance
from .reading import read, window_of
from .text import Messages, TextDraft, Writer, pieces_of


class Conversation:
    """Talks in the format that the model was trained on.

    Each reply follows the tokens that the format gives `messages`, which may be edited between turns. Only what is new
    is read, unless a template has rewritten an earlier turn.

    Args:
        model: A model with a tokenizer.
        system: The system prompt. None leaves it to the chat template.
        max_tokens: The most tokens in a reply.
        settings: Those of `Writer`, such as `temperature`, `stop` and `chat_template_kwargs`.
    """

    def __init__(self, model: LanguageModel, system: str | None = None, max_tokens: int = 512, **settings: Any) -> None:
        self.model = model
        self.messages: Messages = [] if system is None else [{"role": "system", "content": system}]
        self.cut_off = False  # Whether the latest reply was ended by `max_tokens` or by the caller.
        self._writer = Writer(model, max_tokens, **settings)
        # The state never holds a reply as it was drawn, since its text may be tokenized or rendered otherwise.
        self._state = State()
        self._known: list[int] = []  # The tokens that it has read.

    def reply(self, text: str) -> str:
        """The reply to a user's turn. Both are added to `messages`."""
        return "".join(self.stream(text))

    def stream(self, text: str) -> Generator[str, None, None]:
        """The reply, in pieces as it is drawn. If the caller stops early, `messages` has the reply up to there."""
        turn = {"role": "user", "content": text}
        draft = self._writer.begin(self._fitting([*self.messages, turn]))
        try:
            self._read_up_to(draft)
            yield from pieces_of(advance(self.model, [draft], state=self._state, known=len(self._known)))
        finally:
            self.messages += [turn, {"role": "assistant", "content": draft.text}]
            self.cut_off = not draft.stopped

    def _fitting(self, messages: Messages) -> Messages:
        """Without as many of the oldest exchanges as must go, to leave room for a reply. The system prompt stays."""
        window = window_of(self.model)
        if window is None:
            return messages
        room = window - min(self._writer.sampling.max_tokens, window // 4)
        starts = [index for index, message in enumerate(messages) if message["role"] == "user"]

        def since(start: int) -> Messages:
            return messages[: starts[0]] + messages[start:]

        dropped = bisect_left(starts[:-1], True, key=lambda start: len(self._writer.encode(since(start))) <= room)
        if dropped:
            warnings.warn(f"The chat has outgrown {window:,} positions. Its oldest turns are left out.", stacklevel=1)
        return since(starts[dropped])

    def _read_up_to(self, draft: TextDraft) -> None:
        """Bring the state to the prompt's last token, from which the reply is drawn."""
        wanted, known = draft.tokens[draft.first : -1], self._known
        self._known = []  # An interrupted read leaves a state that is of no use.
        if not known or wanted[: len(known)] != known:
            self._state, known = State(), []
        if len(wanted) > len(known):
            read(self.model, [wanted[len(known) :]], self._state)
        self._known = wanted

"""The forms that a record can have, such as a chat or an Alpaca instruction, and the examples that each gives.

To add a form, write its `_parse_...` function and give it a row in `FORMS`, at the end of this file. If a data set
only has other names for the fields of a known form, add those to `names.NAMES` instead.
"""

import re
from collections.abc import Callable
from itertools import pairwise, takewhile
from os.path import commonprefix
from typing import Any, NamedTuple

from ...errors import UserError
from .messages import ChatExample, Message, MessageParser, is_message, parse_flag, parse_tools, refuse_media_and_masks
from .names import ALIASES, AliasedDict, Aliases, folded
from .values import field_names, first_item, is_missing, shown, unstringified

_RESERVED_VARIABLES = {"messages", "conversations", "chat_template", "add_generation_prompt", "continue_final_message"}
_PREFERENCE_SCORES = {"preferred": 1, "nonpreferred": 0}
# What opens an answer in a transcript: "Assistant:", "### Response:", a chat template's header, or Llama 2's.
_ANSWER_LABEL = re.compile(
    r"^(?:#+ )?(?:assistant|gpt|model|response):|[>|](?:assistant|model)\S{0,20}\n+|\[/INST\]", re.I | re.MULTILINE
)
_HH_SPEAKER = re.compile(r"\n\n(Human|Assistant): ?")  # In the transcripts of Anthropic's HH-RLHF.


class Completion(NamedTuple):
    """A prompt and an answer that are joined as they are, with no chat template."""

    prompt: str
    answer: str


Example = ChatExample | Completion


class ParseOptions(NamedTuple):
    as_chat: bool  # Whether a prompt and an answer that are both text become messages.
    whole_answer: bool = True  # In a pair of transcripts, whether an answer includes the words that both start with.


class Form(NamedTuple):
    name: str  # In the plural, for the summary.
    # Gives one example, or for a pair the chosen and then the rejected. It gives none if prompt or answer is missing.
    parse: Callable[["DataRecord", ParseOptions], list[Example]]


class DataRecord(AliasedDict):
    """The fields of one record. Its `form` is None if it is a plain document, or lacks its answer."""

    def __init__(self, fields: dict[str, Any], aliases: Aliases = ALIASES) -> None:
        super().__init__(fields, "field", aliases)
        self.parser = MessageParser(aliases)
        self.form: Form | None = next((form for matches, form in FORMS if matches(self)), None)

    def examples(self, options: ParseOptions) -> list[Example]:
        _refuse_conflicting_spellings(self)
        return self.form.parse(self, options) if self.form else []

    def text(self, *meanings: str) -> str:
        """The first field with one of these meanings that has content, as text. It is empty if there is none."""
        key = self.find(*meanings)
        return "" if key is None else self.text_at(key)

    def text_at(self, key: str) -> str:
        value = self.data[key]
        if not isinstance(value, str | int | float):
            raise UserError(
                f"the field {key!r} is {shown(value)}, not text or a number. "
                "Mend the record, or name its parts in data.prompt_template and data.answer_template."
            )
        self.used.add(key)
        return value if isinstance(value, str) else shown(value)

    def messages_key(self) -> str | None:
        """The key of the record's messages. A name such as `dialogue` counts only if its value is a list."""
        key = self.find("messages")
        if key:
            return key
        for key in self.filled_keys("dialogue"):
            value = self.data[key]
            if isinstance(value, list) and (is_message(value[0]) or not self.find("text")):
                return key
        return None

    def known_values(self) -> list[Any]:
        """The values of all the fields that have a meaning."""
        return [self.data[key] for key in set(self.keys_for(*self.by_meaning))]

    def is_incomplete_example(self) -> bool:
        """Whether this is no document, but an example that lacks its prompt or its answer."""
        if self.form or self.find("text", "body"):
            return False
        has_prompt = self.keys_for("messages", "dialogue", "prompt", "instruction", "question")
        return bool(has_prompt or self.keys_for("chosen", "answer", "completion"))

    def is_blank_prompt(self) -> bool:
        """Whether it has a field for a prompt, and none of those has content."""
        meanings = "prompt", "messages", "dialogue", "instruction", "question", "text"
        return bool(self.keys_for(*meanings)) and not self.find(*meanings, "chosen")

    def is_preferred(self) -> bool:
        """False if the answer is labelled as bad, as in data for KTO, or has a weight of 0."""
        keys = [key for key in self.keys_for("label") if str(self.data[key]).lower() in ("true", "false")]
        keys += self.filled_keys("weight")
        self.used.update(keys)
        flags = [parse_flag(key, self.data[key]) for key in keys]
        return all(flags)


def _refuse_conflicting_spellings(record: DataRecord) -> None:
    """`Input` and `input` are one field, which cannot have two values."""
    for meaning in record.by_meaning:
        for first, second in pairwise(record.filled_keys(meaning)):
            if folded(first) == folded(second) and record.data[first] != record.data[second]:
                raise UserError(f"the fields {first!r} and {second!r} have one meaning, and they differ. Keep one.")


def _parse_chat(record: DataRecord, options: ParseOptions) -> list[Example]:
    chat = _own_messages(record)
    if record.find("completion", "answer") and chat.messages and chat.messages[-1]["role"] != "assistant":
        return [_answered(record, chat.messages, _take_answer(record, "completion", "answer"))]
    return [_with_context(record, chat)]


def _parse_completion(record: DataRecord, options: ParseOptions) -> list[Example]:
    answer = _take_answer(record, "completion", "answer")
    if answer is None or is_missing(record.peek("prompt")):
        return []
    if isinstance(answer, str) and not (options.as_chat or _needs_chat(record)):
        return [Completion(record.text("prompt"), answer)]
    prompt = _prompt_messages(record)
    return [_answered(record, prompt, answer)] if prompt else []


def refuse_unasked_choices(record: DataRecord) -> None:
    is_question = record.form is QUESTION or (record.form is None and not record.find("prompt", "text"))
    if is_question and record.find("choices"):
        raise UserError(
            f"the question would be asked without its `{record.find('choices')}`. "
            "Place them with data.prompt_template and data.answer_template, and set data.as_chat."
        )


def _parse_instruction(record: DataRecord, options: ParseOptions) -> list[Example]:
    refuse_unasked_choices(record)
    prompt, answer = _prompt_messages(record), _take_answer(record, "answer", "completion")
    return [_answered(record, prompt, answer)] if prompt and answer else []


def _parse_pair(record: DataRecord, options: ParseOptions) -> list[Example]:
    if _candidates(record):
        answers = _ranked_candidates(record)
    else:
        answers = [_take_answer(record, "chosen"), _take_answer(record, "rejected")]
    answers = list(takewhile(lambda answer: answer is not None, answers))  # SFT needs no rejected answer.
    if not answers:
        return []
    if all(_includes_prompt(record, answer) for answer in answers):
        return _pair_of_chats(record, [record.parser.parse(answer, "chosen") for answer in answers])
    as_chat = options.as_chat or _needs_chat(record) or not all(isinstance(answer, str) for answer in answers)
    if record.find("prompt") and not as_chat:
        return [Completion(record.text("prompt"), answer) for answer in answers]
    prompt = _prompt_messages(record)
    if not prompt:
        return _pair_of_transcripts(record, answers, options._replace(as_chat=as_chat))
    if prompt[-1]["role"] == "assistant":  # Some data sets repeat the chosen answer there, for SFT.
        prompt = prompt[:-1]
    return [_answered(record, prompt, answer) for answer in answers]


def prompt_of(record: DataRecord, as_chat: bool = False) -> str | ChatExample:
    """What precedes the record's last answer in training, for generation. The answer itself may be missing."""
    refuse_media_and_masks(record)
    _refuse_conflicting_spellings(record)
    form = record.form
    if form is PAIR or (form is COMPLETION and isinstance(record.peek("completion"), list | dict)):
        examples = record.examples(ParseOptions(as_chat))
    elif form is CHAT:
        examples = [_with_context(record, _own_messages(record))]
    elif form is None and record.find("text") and not record.find("prompt", "instruction"):
        return record.text("text")
    elif form is not ALPACA and record.find("prompt") and not (as_chat or _needs_chat(record)):
        return record.text("prompt")
    else:
        prompt = _prompt_messages(record)
        examples = [_with_context(record, ChatExample(prompt, []))] if prompt else []
    if not examples:
        return _empty_prompt(record)
    example = examples[0]
    if isinstance(example, Completion):
        return example.prompt
    messages = example.messages
    is_answered = form in (CHAT, PAIR) or bool(example.answers)
    if is_answered and messages and messages[-1]["role"] == "assistant":
        messages = messages[:-1]
    return ChatExample(messages, [], example.options)


def _empty_prompt(record: DataRecord) -> str:
    """An empty text is a valid prompt, from which a model starts a document. An empty question is a mistake."""
    if any(record.data[key] == "" for key in record.keys_for("prompt", "text")):
        return ""
    keys = record.keys_for("instruction", "question", "prompt", "messages", "text")
    if keys:
        raise UserError(f"its `{keys[0]}` is empty.")
    names = field_names(record.data)
    raise UserError(f"there is no `prompt`, `messages`, `instruction`, `question` or `text` among its fields, {names}.")


def single_turn(record: DataRecord, prompt: str, answer: str) -> ChatExample:
    """A chat of one question and one answer, with any system prompt and tools that the record has."""
    return _answered(record, [_message("user", prompt)], answer)


def _message(role: str, text: str) -> Message:
    return {"role": role, "content": text}


def _needs_chat(record: DataRecord) -> bool:
    """Whether the record holds something that only a chat has a place for."""
    return bool(record.find("system", "tools", "history")) or isinstance(record.peek("prompt"), list | dict)


def _own_messages(record: DataRecord) -> ChatExample:
    """The record's list of messages, without a last one that only holds the candidates of a pair."""
    key = record.messages_key()
    if key is None:
        return ChatExample([], [])
    record.used.add(key)
    messages = record.data[key]
    if record.form is PAIR and _candidates_in_last_message(record):
        messages = messages[:-1]
    return record.parser.parse(messages, key)


def _prompt_messages(record: DataRecord) -> list[Message]:
    """The messages before an answer that has a field of its own."""
    if isinstance(record.peek("prompt"), list | dict):
        key = record.find("prompt")
        if key:
            return record.parser.parse(record.take("prompt"), key).messages
    elif record.messages_key():
        return _own_messages(record).messages
    key = record.find("instruction", "prompt", "question")
    if key is None:
        return []
    question = record.text_at(key)
    contexts = [other for other in record.filled_keys("context") if other != key]
    if contexts and key not in record.keys_for("prompt"):  # A `prompt` is complete as it is.
        question += "\n\n" + record.text_at(contexts[0])
    return [_message("user", question)]


def _take_answer(record: DataRecord, *meanings: str) -> Any:
    """An answer that has a field of its own: text, a message or a list of messages. None if it is missing."""
    value = record.peek(*meanings)
    if is_missing(value):
        return None
    if isinstance(value, list | dict):
        # Under a name such as `output`, a list or an object is more often data, which `text` refuses by name.
        usually_text = record.find(*meanings) in record.keys_for("answer")
        if is_message(first_item(value)) or not usually_text:
            return record.take(*meanings)
    return record.text(*meanings)


def _answered(record: DataRecord, prompt: list[Message], answer: Any) -> ChatExample:
    """The prompt followed by the answer. The loss counts no assistant's message within the prompt."""
    if isinstance(answer, str):
        answer = _message("assistant", answer)
    if isinstance(answer, dict):
        answer = [answer]
    key = record.find("chosen" if record.form is PAIR else "completion")
    reply = record.parser.parse(answer, key or "answer")
    return _with_context(record, ChatExample(prompt + reply.messages, [len(prompt) + i for i in reply.answers]))


def _with_context(record: DataRecord, chat: ChatExample) -> ChatExample:
    """The chat with what the record has in other fields: a system prompt, earlier turns and template variables."""
    before = []
    if record.find("system") and isinstance(record.peek("system"), list | dict):
        system = record.parser.system_text(record.take("system"))
    else:
        system = record.text("system")
    if system and not (chat.messages and chat.messages[0]["role"] == "system"):
        before.append(_message("system", system))
    elif system and chat.messages[0]["content"] != system:
        raise UserError(f"`{record.find('system')}` and the first message are different system prompts. Keep one.")
    history = _take_json(record, "history") or []
    if not (isinstance(history, list) and all(map(_is_question_and_answer, history))):
        raise UserError(f"`history` must be a list of [question, answer], and is {shown(history)}.")
    for question, answer in history:
        before += [_message("user", question), _message("assistant", answer)]
    answers = [len(before) + i for i in chat.answers]
    return ChatExample(before + chat.messages, answers, _template_variables(record))


def _is_question_and_answer(turn: Any) -> bool:
    return isinstance(turn, list) and len(turn) == 2 and all(isinstance(text, str) for text in turn)


def _template_variables(record: DataRecord) -> dict[str, Any]:
    given = _take_json(record, "options") or {}
    if not isinstance(given, dict) or _RESERVED_VARIABLES & given.keys():
        raise UserError(f"`chat_template_kwargs` must be an object without {', '.join(sorted(_RESERVED_VARIABLES))}.")
    variables = dict(record.aliases.without_ignored(given))
    key = record.find("tools")
    if key and not record.aliases.ignores("field", "tools"):
        tools = parse_tools(record.take("tools"), key, record.aliases)
        if tools:
            variables["tools"] = tools
    documents = _take_json(record, "documents")
    if documents:
        if not _is_list_of_objects(documents):
            raise UserError(f"`documents` must be a list of objects, and is {shown(documents)}.")
        variables["documents"] = documents
    return variables


def _take_json(record: DataRecord, meaning: str) -> Any:
    return unstringified(record.take(meaning)) if record.find(meaning) else None


def _is_list_of_objects(value: Any) -> bool:
    return isinstance(value, list) and all(isinstance(item, dict) for item in value)


def _candidates(record: DataRecord) -> list[AliasedDict]:
    """Answers with scores, which Gemini puts beside the messages and Bedrock in the last of them."""
    raw = unstringified(record.peek("candidates")) or _candidates_in_last_message(record)
    if not _is_list_of_objects(raw):
        return []
    candidates = [AliasedDict(candidate, "candidate", record.aliases) for candidate in raw]
    return candidates if all(candidate.find("score") for candidate in candidates) else []


def _candidates_in_last_message(record: DataRecord) -> Any:
    messages = record.data.get(record.messages_key() or "")
    if isinstance(messages, list) and messages and isinstance(messages[-1], dict):
        return AliasedDict(messages[-1], "message", record.aliases).peek("candidates")
    return None


def _ranked_candidates(record: DataRecord) -> list[Any]:
    """The better answer and the worse."""
    record.take("candidates")
    candidates, by_score = _candidates(record), {}
    for candidate in candidates:
        score, answer = candidate.take("score"), candidate.take("answer")
        if isinstance(score, str):
            score = _PREFERENCE_SCORES.get(folded(score))
        if answer is None:
            answer = {"role": "assistant"} | candidate.unused()
        else:
            record.parser.lost_keys.update(candidate.unused())
        if isinstance(score, int | float):
            by_score[score] = answer
    if len(candidates) != 2 or len(by_score) != 2:
        raise UserError("a pair needs two candidates: one preferred and one non-preferred, or two with unequal scores.")
    return [by_score[max(by_score)], by_score[min(by_score)]]


def _includes_prompt(record: DataRecord, answer: Any) -> bool:
    """Whether one side of a pair is a whole conversation."""
    if not isinstance(answer, list):
        return False
    first = record.parser.parse(answer[:1], record.find("chosen") or "chosen").messages
    return any(message["role"] not in ("assistant", "tool") for message in first)


def _pair_of_chats(record: DataRecord, chats: list[ChatExample]) -> list[Example]:
    """Each side is a whole conversation. The messages that they share are the prompt, which the loss leaves out."""
    both = zip(chats[0].messages[:-1], chats[-1].messages[:-1], strict=False)
    shared = len(list(takewhile(lambda pair: pair[0] == pair[1], both)))
    for chat in chats:
        chat.answers = [i for i in chat.answers if i >= shared]
    return [_with_context(record, chat) for chat in chats]


def _pair_of_transcripts(record: DataRecord, texts: list[Any], options: ParseOptions) -> list[Example]:
    """Each side is a text that holds the prompt too, as in HH-RLHF."""
    if options.as_chat:
        if not all(isinstance(text, str) and _HH_SPEAKER.match(text) for text in texts):
            key = record.find("chosen", "rejected")
            raise UserError(f"there is no prompt for `{key}`, which a file of chats needs. Put it under `prompt`.")
        return _pair_of_chats(record, [record.parser.parse(_transcript_messages(text)) for text in texts])
    shared = commonprefix(texts)
    start = len(shared.removesuffix(" "))
    if options.whole_answer:
        start = _last_answer_start(texts[0], shared)
    return [Completion(text[:start], text[start:]) for text in texts]


def _transcript_messages(transcript: str) -> list[Message]:
    pieces = _HH_SPEAKER.split(transcript)  # "", a speaker, their text, a speaker, ...
    return [_message(speaker, text) for speaker, text in zip(pieces[1::2], pieces[2::2], strict=True)]


def _last_answer_start(transcript: str, shared: str) -> int:
    """Where the last answer starts: after its label, or else at the first word that the other side does not share."""
    labels = _ANSWER_LABEL.findall(shared)
    if labels:
        return transcript.rindex(labels[-1]) + len(labels[-1])
    start = len(shared)
    if start == len(transcript):  # All of it is shared, so its last word must serve as the answer.
        start = max(0, len(transcript.rstrip(" \n.!?")) - 1)
    while start and transcript[start].isalnum() and transcript[start - 1].isalnum():
        start -= 1
    return len(transcript[:start].removesuffix(" "))


def _has(prompt: str, *answers: str) -> Callable[[DataRecord], bool]:
    """A test for a prompt and an answer. One must have content, since a table has every column in every row."""
    return lambda record: bool(record.keys_for(prompt) and record.keys_for(*answers) and record.find(prompt, *answers))


def _is_pair(record: DataRecord) -> bool:
    chosen = record.peek("chosen")  # A number there is the index of the better answer, or a verdict.
    if _has("chosen", "rejected")(record) and (isinstance(chosen, str | list | dict) or is_missing(chosen)):
        return True
    return bool(record.messages_key() and _candidates(record))


PAIR = Form("preference pairs", _parse_pair)
CHAT = Form("chats", _parse_chat)
COMPLETION = Form("prompts and completions", _parse_completion)
ALPACA = Form("Alpaca instructions", _parse_instruction)
QUESTION = Form("questions and answers", _parse_instruction)

# A record has the form of the first row whose test it passes. The tests speak of the meanings in `names.NAMES`.
FORMS: list[tuple[Callable[[DataRecord], Any], Form | None]] = [
    (_is_pair, PAIR),
    (DataRecord.messages_key, CHAT),
    (_has("prompt", "completion"), COMPLETION),
    (_has("instruction", "answer"), ALPACA),
    (lambda record: record.find("text"), None),  # A ready-made text comes before the looser matches below.
    (_has("instruction", "completion"), ALPACA),
    (_has("prompt", "answer"), COMPLETION),
    (_has("question", "answer", "completion"), QUESTION),
]

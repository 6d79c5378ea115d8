"""Small tokenizers with real chat templates, and short ways to write chats and read their examples."""

import json
import re
from functools import cache
from importlib.util import find_spec
from pathlib import Path

import numpy as np
import tokenizers
from tokenizers import pre_tokenizers

from tests.conftest import missing

from .files import jsonl, scoring, write

CHATML = (
    "{% if tools %}tools: {{ tools | tojson }}\n{% endif %}{% for m in messages %}<|im_start|>{{ m.role }}\n"
    "{% if m.reasoning_content %}({{ m.reasoning_content }}) {% endif %}{{ m.content | trim }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
CLOCK = {
    "name": "clock",
    "description": "The local time.",
    "parameters": {"type": "object", "properties": {"city": {"type": "string", "description": "Where."}}},
}
TOOLS = [{"type": "function", "function": CLOCK}]
_SPECIAL = re.compile(r"<\|\w+\|>|<｜[^｜]+｜>|<(?:start|end)_of_turn>|\[/?[A-Z_]{4,}\]|<\|\w+>|<\w+\|>")


def system(text):
    return {"role": "system", "content": text}


def user(text, **more):
    return {"role": "user", "content": text, **more}


def assistant(text, **more):
    return {"role": "assistant", "content": text, **more}


def call(city):
    return {"id": "abc123xyz", "type": "function", "function": {"name": "clock", "arguments": {"city": city}}}


@cache
def require_trl():
    if not find_spec("trl"):
        missing("needs trl, which needs Python 3.11")


def trl_template(name):
    """Read from the wheel, whose import is slow."""
    require_trl()
    return (Path(find_spec("trl").origin).with_name("chat_templates") / f"{name}.jinja").read_text("utf-8")


def tokenizer_for(template, base, folder, eos="</s>", starts=False):
    """A folder with the vocabulary of the file `base`, and the template with its special tokens."""
    backend = tokenizers.Tokenizer.from_file(str(base))
    words = pre_tokenizers.Split(tokenizers.Regex(r" ?\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+|\s*\n|\s+"), "isolated")
    as_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    backend.pre_tokenizer = pre_tokenizers.Sequence([words, as_bytes])  # As today's models keep blank lines whole.
    backend.add_special_tokens(sorted({"<s>", eos, *_SPECIAL.findall(template or "")}))
    backend.add_tokens(["<think>", "</think>", "<tool_call>", "</tool_call>"])
    if starts:
        start = [("<s>", backend.token_to_id("<s>"))]
        backend.post_processor = tokenizers.processors.TemplateProcessing("<s> $A", special_tokens=start)
    config = {"tokenizer_class": "PreTrainedTokenizerFast", "bos_token": "<s>", "eos_token": eos}
    write(folder / "tokenizer.json", backend.to_str())
    write(folder / "tokenizer_config.json", json.dumps(config | ({"chat_template": template} if template else {})))
    return folder


def opened(path, records=None, **settings):
    """All of a file as one split. The file is first written, if there are records."""
    if records is not None:
        write(path, jsonl(records))
    return scoring(path, **{"ctx_len": 4096, **settings})


def examples_of(data):
    """For each row, its ids and whether each is scored."""
    rows = []
    for batch in data.val_dataloader():
        for inputs, targets in zip(batch[0].tolist(), batch[1].numpy(), strict=True):
            last = int(np.flatnonzero(targets >= 0)[-1])
            assert all(target in (-100, token) for target, token in zip(targets[:last], inputs[1:], strict=False))
            rows.append(([*inputs[: last + 1], int(targets[last])], [False, *(targets[: last + 1] >= 0).tolist()]))
    return rows


def shown(data):
    """Each example as text, with its scored runs in «» and its special tokens in ‹›."""
    names = {data.tokenizer.named_ids[name]: f"‹{name}›".encode() for name in data.tokenizer.special_tokens}
    texts = []
    for ids, scored in examples_of(data):
        parts = [
            ("«" * (now > before)).encode() + names.get(i, data.tokenizer.pieces[i]) + ("»" * (now > after)).encode()
            for i, before, now, after in zip(ids, [False, *scored], scored, [*scored[1:], False], strict=False)
        ]
        texts.append(b"".join(parts).decode())
    return texts

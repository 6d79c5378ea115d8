"""How generation and scoring run a network: without gradients or dropout, on rows of unequal length."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from weakref import WeakKeyDictionary

import torch
from torch import Tensor

from ..data.tokenizers import Tokenizer, from_record
from ..errors import UserError
from ..models.module import LanguageModel
from ..models.network import State

PROMPT_CHUNK = 1024  # Reading a prompt in pieces bounds the activations' memory.

# Building a tokenizer takes up to a second. Each is kept with the record that it was built from.
_tokenizers: WeakKeyDictionary[LanguageModel, tuple[object, Tokenizer]] = WeakKeyDictionary()


def tokenizer_of(model: LanguageModel) -> Tokenizer:
    record = model.tokenizer_record
    if record is None:
        raise UserError(
            "This model has no tokenizer, so it cannot read or write text. Give data.tokenizer, or in Python set "
            "`model.tokenizer_record = open_tokenizer(NAME).record()`."
        )
    if model not in _tokenizers or _tokenizers[model][0] is not record:
        _tokenizers[model] = record, from_record(record)
    return _tokenizers[model][1]


def window_of(model: LanguageModel) -> int | None:
    """The most tokens that a transformer may look back on. A recurrent model has no limit."""
    return model.network.max_positions or model.settings.get("n_positions")


def device_of(model: LanguageModel) -> torch.device:
    return next(model.network.parameters()).device


def read(model: LanguageModel, rows: Sequence[Sequence[int]], state: State) -> Tensor:
    """Advance `state` over the rows, and return the logits that follow each, [rows, vocab].

    Shorter rows are padded on the left, with a document of its own that they cannot see. That needs a network that
    `separates_documents`, and a new state.
    """
    device, width = device_of(model), max(map(len, rows))
    tokens = torch.tensor([[0] * (width - len(row)) + list(row) for row in rows], device=device)
    positions = None
    if any(len(row) < width for row in rows):
        positions = torch.tensor([[*range(width - len(row)), *range(len(row))] for row in rows], device=device)
    with evaluating(model):
        for start in range(0, width, PROMPT_CHUNK):
            chunk = slice(start, start + PROMPT_CHUNK)
            places = None if positions is None else positions[:, chunk]
            logits = model.network(tokens[:, chunk], state=state, last_only=True, positions=places)
    return logits[:, -1]


def rows_of(model: LanguageModel, state: State, rows: Sequence[int]) -> State:
    """A copy of these rows of a state."""
    return state.select(torch.tensor(rows, device=device_of(model)))


@contextmanager
def evaluating(model: LanguageModel) -> Iterator[None]:
    """Turn off gradients, dropout, and compiled blocks, which would compile again for each new shape."""
    training = [module for module in model.modules() if module.training] if model.training else []
    for module in training:
        module.training = False
    try:
        # Not `inference_mode`: a sharding engine would keep its tensors and train on them.
        with torch.no_grad(), torch.compiler.set_stance("force_eager") if model.settings["compile"] else nullcontext():
            yield
    finally:
        for module in training:
            module.training = True

"""Add tokens to the tokenizer of opened weights, with rows for them in the embedding and the head."""

import torch
from torch import Tensor

from ..data.tokenizers import from_record
from ..errors import UserError
from ..models import lora
from ..models.conversion import replaced
from .opened import Weights


def add_tokens(weights: Weights, tokens: list[str]) -> None:
    """A token that the tokenizer has already adds nothing. New ones use the rows that padding left spare, if any.

    An embedding's new row is the mean of the rows that spelled the token before. A head's is the mean of all rows:
    that logit is never above the others' mean, so the model predicts much as it did.
    """
    if not isinstance(tokens, list | tuple) or not all(isinstance(token, str) and token for token in tokens):
        raise UserError(f"added_tokens must be a list of strings, such as ['<tool>'], not {tokens!r}.")
    record = weights.tokenizer_record or weights.likely_tokenizer
    if record is None:
        raise UserError(
            f"added_tokens needs the tokenizer of the weights, and {weights.origin} carries none. "
            "`export --tokenizer` writes them with one."
        )
    old = from_record(record)
    new = old.with_tokens(list(tokens))
    spellings = {new.encode(token)[-1]: old.encode(token) for token in tokens}
    size = max(weights.settings["vocab_size"], new.vocab_size)
    network = weights.layout().network
    matrices, head = lora.vocabulary_matrices(network), {id(weight) for weight in network.head.parameters()}
    grown = {}
    for name in matrices.keys() & weights.tensors.keys() if new.vocab_size > old.vocab_size else ():
        rows = weights.tensors[name]
        grown[name] = torch.cat((rows, rows.new_empty(size - len(rows), *rows.shape[1:])))
        grown[name][old.vocab_size : new.vocab_size] = _mean(rows[: old.vocab_size])
        for token, spelling in spellings.items():
            if token >= old.vocab_size and spelling and id(matrices[name]) not in head:
                grown[name][token] = _mean(rows[spelling])
    weights.tensors = replaced(weights.tensors, grown)
    weights.settings["vocab_size"] = size
    weights.tokenizer_record, weights.likely_tokenizer = new.record(), None


def _mean(rows: Tensor) -> Tensor:
    return rows.mean(0, dtype=torch.float32)

"""Rows of the embedding and the head: new ones for added tokens, and those that the base model never trained."""

from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from ..data.tokenizers import Tokenizer, from_record
from ..errors import UserError
from ..models import lora
from ..models.conversion import with_tensors
from .checkpoint import LoadedCheckpoint
from .generation_config import stop_ids

# Two rows count as the same within this share of a typical row's distance from the mean row. In SmolLM2-135M, unseen
# tokens lie within 0.03 of each other, those that only its instruction tuning saw 0.17 apart, and all others over 0.3.
_SAME_ROW = 0.1
_COLUMNS = 128  # A distance is estimated from this many of a matrix's columns.
_MAX_PROBES = 2048  # The most rows that are compared with all others.
_PROBES_AT_ONCE = 256


def with_added_tokens(checkpoint: LoadedCheckpoint, tokens: list[str]) -> LoadedCheckpoint:
    """The checkpoint with these strings as tokens. New ones take the rows that padding left spare, or else new rows.

    An embedding's new row is the mean of the rows that spelled the token before. A head's is the mean of all rows:
    that logit is the others' mean, so the model predicts much as it did.
    """
    if not isinstance(tokens, list | tuple) or not all(isinstance(token, str) and token for token in tokens):
        raise UserError(f"added_tokens must be a list of strings, such as ['<tool>'], not {tokens!r}.")
    record = checkpoint.vocabulary.default_record
    if record is None:
        raise UserError(
            f"added_tokens needs the tokenizer of the weights, and {checkpoint.path} carries none. "
            "`export --tokenizer` writes them with one."
        )
    old = from_record(record)
    new = old.with_tokens(list(tokens))
    spellings = {new.encode(token)[-1]: old.encode(token) for token in tokens}
    vocab_size = max(checkpoint.settings["vocab_size"], new.vocab_size)
    network = checkpoint.meta_model().network
    grown = {}
    for name, matrix in lora.vocabulary_matrices(network).items():
        if name not in checkpoint.tensors or new.vocab_size <= old.vocab_size:
            continue
        rows = checkpoint.tensors[name]
        grown[name] = torch.cat((rows, rows.new_empty(vocab_size - len(rows), *rows.shape[1:])))
        grown[name][old.vocab_size : new.vocab_size] = rows[: old.vocab_size].mean(0, dtype=torch.float32)
        is_head = any(matrix is weight for weight in network.head.parameters())
        for token, spelling in spellings.items():
            if token >= old.vocab_size and spelling and not is_head:
                grown[name][token] = rows[spelling].mean(0, dtype=torch.float32)
    tensors = with_tensors(checkpoint.tensors, grown)
    settings = {**checkpoint.settings, "vocab_size": vocab_size}
    return replace(checkpoint, tensors=tensors, settings=settings, tokenizer_record=new.record())


def untrained_tokens(
    checkpoint: LoadedCheckpoint, tokenizer: Tokenizer | None, target_counts: np.ndarray, input_counts: np.ndarray
) -> list[int]:
    """The ids whose rows LoRA has to train, among the data's targets and the special tokens in its inputs.

    Args:
        checkpoint: The base model.
        tokenizer: The data's tokenizer, with the chat template that is trained.
        target_counts: How often each id is a target.
        input_counts: How often each id is an input.
    """
    vocab_size = checkpoint.settings["vocab_size"]  # Data with more ids is refused later.
    target_counts, input_counts = target_counts[:vocab_size], input_counts[:vocab_size]
    used = []
    if tokenizer is not None:
        for token in sorted(tokenizer.named_ids.values()):
            if token < len(input_counts) and (input_counts[token] or target_counts[token]):
                used.append(token)
    used += [token for token in np.argsort(-target_counts, kind="stable").tolist() if target_counts[token]]
    used = list(dict.fromkeys(used))  # The special tokens, and then the most frequent targets.
    if not used:
        return []

    found = _borrowed_tokens(checkpoint, tokenizer)
    matrices = lora.vocabulary_matrices(checkpoint.meta_model().network)
    # A tied matrix has two names, and a head's bias is no matrix.
    for name in {id(matrix): name for name, matrix in matrices.items() if matrix.ndim == 2}.values():
        if name in checkpoint.tensors:
            found |= _untrained_rows(checkpoint.tensors[name], used[:_MAX_PROBES])
    return sorted(found & set(used))


def _untrained_rows(matrix: Tensor, probes: list[int]) -> set[int]:
    """The rows that are about zero, those of `probes` that are about the same as another row, and those other rows.

    Tokens that never occur all get the same gradient, while weight decay wears away their random start. So their rows
    end in one cluster, and no hidden state can make one of them likelier than the rest.
    """
    rows = matrix[:, :: max(1, matrix.shape[1] // _COLUMNS)].float()
    mean = rows.mean(0)
    rows = rows - mean
    near = _SAME_ROW * rows.norm(dim=1).median()
    is_untrained = (rows + mean).norm(dim=1) <= near
    for chunk in torch.tensor(probes, device="cpu").split(_PROBES_AT_ONCE):
        is_same = torch.cdist(rows[chunk], rows) <= near
        is_same[range(len(chunk)), chunk] = False
        is_untrained[chunk] |= is_same.any(1)
        is_untrained |= is_same.any(0)
    return set(is_untrained.nonzero()[:, 0].tolist())


def _borrowed_tokens(checkpoint: LoadedCheckpoint, tokenizer: Tokenizer | None) -> set[int]:
    """The special tokens that the trained chat template writes, and that the base model itself does not use.

    Without weight decay their rows keep their random start, and look like any others.
    """
    if tokenizer is None or checkpoint.tokenizer_record is None:
        return set()
    own = from_record(checkpoint.tokenizer_record)
    known = {own.bos_id, own.eos_id, *stop_ids(checkpoint.generation)}
    return _template_tokens(tokenizer) - _template_tokens(own) - known


def _template_tokens(tokenizer: Tokenizer) -> set[int]:
    template = (tokenizer.chat_template or "") + (tokenizer.tool_template or "")
    return {token for name, token in tokenizer.named_ids.items() if name in template or token == tokenizer.eos_id}

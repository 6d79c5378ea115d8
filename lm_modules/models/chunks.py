"""Read a sample of any length in chunks, with the gradient of reading it whole.

Each chunk is checkpointed, and hands its state to the next without detaching it. So the forward pass keeps one state
for each chunk, and the backward pass recomputes one chunk at a time and carries the state's gradient back.
"""

import copy
import ctypes
import math
import platform
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from ..batch import IGNORE, BatchContext, current_context
from .compiling import prefer_oldest_graph
from .layers.heads import PerToken
from .network import Scores, is_sharded
from .state import State, checkpointed

TRIM_EVERY = 4  # Chunks. Memory that is handed back must be mapped again, which is too slow for every chunk.


def outputs_in_chunks(
    outputs: Callable[..., Any],
    chunk_len: int,
    block: nn.Module,
    tokens: Tensor,
    targets: Tensor | None,
    state: State | None,
    last_only: bool,
    positions: Tensor | None,
    per_token: PerToken,
) -> Any:
    """What `outputs` gives for the arguments from `tokens` on, which are those of `Network.outputs`.

    It must replace each block's entry of the state, and change none in place.
    """
    own_count = math.ceil(tokens.shape[1] / chunk_len)
    count = _count_on_all_ranks(own_count, block, tokens.device)
    if count <= 1:
        return outputs(tokens, targets, state, last_only, positions, per_token)

    prefer_oldest_graph()  # The blocks may have been compiled by other code than ours.

    def run_chunk(index: int, before: State, chunk: BatchContext, chunk_tokens: Tensor) -> tuple[Any, State]:
        if index % TRIM_EVERY == TRIM_EVERY - 1 and tokens.is_cpu and torch.is_grad_enabled():
            _return_free_memory()
        # A checkpoint keeps its inputs. If they held its results too, that cycle would never be freed.
        after = replace(before, memory=copy.copy(before.memory))
        with chunk:
            result = outputs(chunk_tokens, chunk.targets, after, last_only, chunk.positions, per_token)
        after.position += chunk_tokens.shape[1]
        return result, after

    chunks = []
    for begin in range(0, tokens.shape[1], chunk_len):
        chunks.append(current_context().of_chunk(tokens, targets, positions, slice(begin, begin + chunk_len)))
    masked = None if targets is None else torch.full_like(targets[:, :1], IGNORE)
    chunks += [BatchContext(tokens[:, :1], masked)] * (count - own_count)  # Padding, which counts for nothing.

    results = []
    carried = State() if state is None else replace(state)
    for index, chunk in enumerate(chunks):
        # Checkpointing learns from a tensor among the inputs whose device's random state to restore.
        result, carried = checkpointed(run_chunk, index, carried, chunk, chunk.inputs)
        results.append(result)
        torch.clear_autocast_cache()  # The chunks would share a weight's 16-bit copy, and sum its gradient in 16 bits.
        if state is not None and index == own_count - 1:
            state.memory = carried.memory
    first = own_count - 1 if last_only else 0
    return _join(results, range(first, own_count), per_token)


def _join(results: list[Any], kept: range, per_token: PerToken) -> Any:
    """The logits or the `Scores` of the `kept` chunks. The others stay in the graph, which all ranks must walk."""

    def along_time(parts: list[Tensor]) -> Tensor:
        return torch.cat([part if index in kept else part[:, :0] for index, part in enumerate(parts)], 1)

    if not isinstance(results[0], Scores):
        return along_time(results)
    losses = [scores.loss for scores in results]
    loss = along_time(losses) if per_token else torch.stack(losses).sum()
    if results[0].predictions is None:
        return Scores(loss)
    return Scores(loss, along_time([scores.predictions for scores in results]))


def _count_on_all_ranks(own_count: int, block: nn.Module, device: torch.device) -> int:
    """The number of chunks to read. FSDP and ZeRO-3 gather each block for every chunk, so their ranks must agree."""
    if not is_sharded(block):
        return own_count
    most = torch.tensor(own_count, device=device)
    dist.all_reduce(most, dist.ReduceOp.MAX)
    return int(most)


def _return_free_memory() -> None:
    """Have glibc hand freed activations back. The graph's small objects lodge between them, so no new ones fit there.

    Without this, the process grows by a tenth of a chunk's activations for each chunk.
    """
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).malloc_trim(0)

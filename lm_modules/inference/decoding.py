"""The decoding steps of one batch: a KV cache of fixed shape, and on a GPU one CUDA graph in place of many launches."""

import math
from collections.abc import Sequence
from functools import cache
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from ..models.network import Network, State
from ..ops.numerics import TOLERANCE, warn_of_fallback

MIN_ROOM = 1024  # New tokens that a KV cache has room for, if so many may come. A full one doubles.
_CAPACITY_MULTIPLE = 64  # Attention would pad a mask of any other length, in each block.
_MIN_REPLAYS = 8  # Fewer do not repay the capture.


class Decoder:
    """Reads one more token of each row into a state that holds the prompts. The state becomes its own.

    Call it without gradients and dropout.

    Args:
        rows: The number of rows in the state.
        max_steps: The most tokens that any row will read.
    """

    graphs_work = True  # Until a capture fails.

    def __init__(self, network: Network, state: State, rows: int, max_steps: int) -> None:
        self._network, self._state, self._steps_left = network, state, max_steps
        self._graph: _CapturedStep | None = None
        self._active: Tensor | None = None  # The state's rows that are still in use, unless all are.
        self._rows = rows

    def __call__(self, tokens: Tensor) -> Tensor:
        """The logits [rows, vocab] that follow these tokens [rows]."""
        if self._state.position >= self._state.capacity:
            self._grow(tokens.device)
        elif self._graph is None and self._may_capture():
            self._graph = self._capture(tokens)
        self._steps_left -= 1
        if self._graph is None:
            return _step(self._network, tokens, self._state)
        self._state.position += 1
        return self._graph.replay(tokens, self._active)

    def keep(self, rows: Tensor) -> None:
        """Go on with these rows alone. A graph has one shape, so it computes the others too until they are half."""
        self._active = rows if self._active is None else self._active[rows]
        if self._graph is None or 2 * len(rows) <= self._rows:
            self._drop_graph()

    def _drop_graph(self) -> None:
        self._graph = None
        if self._active is not None:
            self._state = self._state.select(self._active)
            self._rows, self._active = len(self._active), None

    def _grow(self, device: torch.device) -> None:
        """Ask for a longer KV cache, which the next step makes."""
        self._drop_graph()
        state = self._state
        room = min(self._steps_left, max(MIN_ROOM, state.position))
        state.capacity = math.ceil((state.position + room) / _CAPACITY_MULTIPLE) * _CAPACITY_MULTIPLE
        if device.type == "cuda" and self._network.is_capturable:
            state.slot = torch.full((1,), state.position, device=device)

    def _may_capture(self) -> bool:
        is_alone = not (dist.is_available() and dist.is_initialized())  # Among ranks, a pass has collectives.
        return Decoder.graphs_work and self._state.slot is not None and self._steps_left >= _MIN_REPLAYS and is_alone

    def _capture(self, tokens: Tensor) -> "_CapturedStep | None":
        try:
            return _CapturedStep(self._network, self._state, tokens)
        except Exception as error:
            Decoder.graphs_work = False
            warn_of_fallback("A CUDA graph for decoding", "torch", error)
            return None


def _step(network: Network, tokens: Tensor, state: State) -> Tensor:
    return network(tokens[:, None], state=state, last_only=True)[:, -1]


class _CapturedStep:
    """`_step` as a CUDA graph that advances the state's tensors in place.

    Making one checks it against the plain step, and leaves the state where it was.
    """

    def __init__(self, network: Network, state: State, tokens: Tensor) -> None:
        self._graph = torch.cuda.CUDAGraph()
        self._tokens = tokens.clone()
        stream, main_stream = _capture_stream(tokens.device), torch.cuda.current_stream(tokens.device)
        # The graph would go on reading the casts in autocast's cache after they are freed.
        uncached = torch.autocast(
            "cuda", torch.get_autocast_dtype("cuda"), torch.is_autocast_enabled("cuda"), cache_enabled=False
        )
        stream.wait_stream(main_stream)
        with torch.cuda.stream(stream), uncached:
            after = state.fork()
            wanted = _step(network, self._tokens, after)  # It also warms the kernels up.
            saved = [(old, old.clone()) for old, _ in _replaced(state, after)]
            with torch.cuda.graph(self._graph, stream=stream, capture_error_mode="thread_local"):
                after = state.fork()
                self._logits = _step(network, self._tokens, after)
                if network.max_positions and after.positions is not None:  # A row that has finished may run past it.
                    after.positions.clamp_(max=network.max_positions - 1)
                for old, new in _replaced(state, after):
                    old.copy_(new)
            self._graph.replay()
            for tensor, value in saved:
                tensor.copy_(value)
            error = float((self._logits.float() - wanted).norm() / wanted.float().norm())
        if (
            not error <= TOLERANCE.get(wanted.dtype, 0.0) and wanted.isfinite().all()
        ):  # Sampling reports the model's NaN.
            raise ArithmeticError(f"its logits differ from the plain step's by {error:.2g} of their size")

    def replay(self, tokens: Tensor, rows: Tensor | None) -> Tensor:
        """The logits of these rows, or of all. The next call may overwrite them."""
        if rows is None:
            self._tokens.copy_(tokens)
        else:
            self._tokens.index_copy_(0, rows, tokens)
        self._graph.replay()
        return self._logits if rows is None else self._logits[rows]


def _replaced(before: State, after: State) -> Sequence[tuple[Tensor, Tensor]]:
    """The tensors that a step has replaced, each with its successor."""
    return [(old, new) for old, new in zip(before.tensors(), after.tensors(), strict=True) if old is not new]


@cache
def _capture_stream(device: torch.device) -> Any:
    """One for all graphs, since cuBLAS keeps a workspace for each stream."""
    return torch.cuda.Stream(device)

"""The decoding steps of one batch, on a KV cache of fixed shape. A step is captured once, and then only replayed."""

import math
from functools import cache
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from ..models.frozen import upcast_output
from ..models.layers.quantized import NF4Matrix
from ..models.network import Network, State
from ..ops.cpu.recording import Recording
from ..ops.numerics import TOLERANCE, warn_of_fallback

# New tokens that a KV cache has room for, if so many may come. Attention reads the empty part too, which a CPU feels.
CPU_ROOM, ACCELERATOR_ROOM = 128, 1024
_CAPACITY_MULTIPLE = 64  # Attention would pad a mask of any other length, in each block.
_MIN_REPLAYS = 8  # Fewer do not repay the capture.
_PATIENCE = 4  # Plain steps after rows have left, since more may follow them.


class Decoder:
    """Reads one more token of each row into a state that holds the prompts. The state becomes its own.

    Call it without gradients and dropout.

    Args:
        rows: The number of rows in the state.
        max_steps: The most tokens that any row will read.
    """

    captures = True  # Until a capture fails.

    def __init__(self, network: Network, state: State, rows: int, max_steps: int) -> None:
        self._network, self._state, self._rows, self._steps_left = network, state, rows, max_steps
        self._active: Tensor | None = None  # The state's rows that are still in use, unless all are.
        self._captured: _CapturedStep | None = None
        self._plain_steps = 0  # To make before the next capture.

    def __call__(self, tokens: Tensor) -> Tensor:
        """The logits [rows, vocab] that follow these tokens [rows]. The next call may overwrite them."""
        if self._state.position >= self._state.capacity:
            self._grow(tokens.device)
        self._steps_left -= 1
        if self._captured is not None:
            self._state.position += 1
            return self._captured.replay(tokens, self._active)
        self._plain_steps -= 1
        if self._plain_steps < 0 and self._steps_left >= _MIN_REPLAYS and self._state.slot is not None:
            self._captured = self._capture(tokens)
        if self._captured is None:
            return _step(self._network, tokens, self._state)
        self._state.position += 1
        return self._captured.logits

    def keep(self, rows: Tensor) -> None:
        """Go on with these rows alone. A CUDA graph goes on computing the others too, until they are half."""
        self._active = rows if self._active is None else self._active[rows]
        if self._captured is None or rows.is_cpu or 2 * len(rows) <= self._rows:
            self._release()
            self._plain_steps = _PATIENCE

    def _release(self) -> None:
        self._captured = None
        if self._active is not None:
            self._state = self._state.select(self._active)
            self._rows, self._active = len(self._active), None

    def _grow(self, device: torch.device) -> None:
        """Ask for a longer KV cache, which the next step makes. It grows by a share, so it is seldom copied."""
        self._release()
        self._plain_steps = 1
        state = self._state
        room = max(CPU_ROOM, state.position // 8) if device.type == "cpu" else max(ACCELERATOR_ROOM, state.position)
        length = state.position + min(room, self._steps_left)
        state.capacity = math.ceil(length / _CAPACITY_MULTIPLE) * _CAPACITY_MULTIPLE
        state.slot = torch.full((1,), state.position, device=device) if self._can_capture(device) else None

    def _can_capture(self, device: torch.device) -> bool:
        """A replay would skip the collectives of a pass among ranks, and whatever else a hook does in Python."""
        if not self._network.is_capturable or device.type not in ("cpu", "cuda"):
            return False
        if dist.is_available() and dist.is_initialized():
            return False
        for module in self._network.modules():
            if device.type == "cpu" and isinstance(module, NF4Matrix):  # A recording would keep it unpacked.
                return False
            if module._forward_pre_hooks or set(module._forward_hooks.values()) - {upcast_output}:
                return False
        return True

    def _capture(self, tokens: Tensor) -> "_CapturedStep | None":
        if not Decoder.captures:
            return None
        try:
            return _CapturedStep(self._network, self._state, tokens)
        except Exception as error:
            Decoder.captures = False
            warn_of_fallback("A CUDA graph for decoding" if tokens.is_cuda else "A recorded step", "torch", error)
            return None


def _step(network: Network, tokens: Tensor, state: State) -> Tensor:
    return network(tokens[:, None], state=state, last_only=True)[:, -1]


class _CapturedStep:
    """`_step` as a CUDA graph or a `Recording`, which advances the state's tensors in place.

    Making one takes the step, and leaves its `logits`. If that fails, the state is where it was.
    """

    def __init__(self, network: Network, state: State, tokens: Tensor) -> None:
        self._network, self._state, self._tokens = network, state, tokens.clone()
        self._graph: Any = torch.cuda.CUDAGraph() if tokens.is_cuda else Recording()
        # A graph would go on reading the casts in autocast's cache after they are freed.
        kind = tokens.device.type
        with torch.autocast(kind, torch.get_autocast_dtype(kind), torch.is_autocast_enabled(kind), cache_enabled=False):
            if tokens.is_cuda:
                self._capture_and_check()
            else:
                with self._graph:  # type: ignore[union-attr]
                    self._step_in_place()

    def replay(self, tokens: Tensor, rows: Tensor | None) -> Tensor:
        """The logits of these rows, or of all."""
        if rows is None:
            self._tokens.copy_(tokens)
        else:
            self._tokens.index_copy_(0, rows, tokens)
        self._graph.replay()
        return self.logits if rows is None else self.logits[rows]

    def _step_in_place(self) -> None:
        after, limit = self._state.fork(), self._network.max_positions
        self.logits = _step(self._network, self._tokens, after)
        if limit and after.positions is not None:  # A row that has finished may run past it.
            after.positions.clamp_(max=limit - 1)
        for old, new in _replaced(self._state, after):
            old.copy_(new)

    def _capture_and_check(self) -> None:
        device = self._tokens.device
        stream, main_stream = _capture_stream(device), torch.cuda.current_stream(device)
        stream.wait_stream(main_stream)
        with torch.cuda.stream(stream):
            after = self._state.fork()
            wanted = _step(self._network, self._tokens, after)  # It also warms the kernels up.
            saved = [(old, old.clone()) for old, _ in _replaced(self._state, after)]
            with torch.cuda.graph(self._graph, stream=stream, capture_error_mode="thread_local"):
                self._step_in_place()
            self._graph.replay()
            error = float((self.logits.float() - wanted).norm() / wanted.float().norm())
        if not error <= TOLERANCE.get(wanted.dtype, 0.0) and wanted.isfinite().all():  # Sampling reports a model's NaN.
            for tensor, value in saved:
                tensor.copy_(value)
            raise ArithmeticError(f"its logits differ from the plain step's by {error:.2g} of their size")


def _replaced(before: State, after: State) -> list[tuple[Tensor, Tensor]]:
    """The tensors that a step has replaced, each with its successor."""
    return [(old, new) for old, new in zip(before.tensors(), after.tensors(), strict=True) if old is not new]


@cache
def _capture_stream(device: torch.device) -> Any:
    """One for all graphs, since cuBLAS keeps a workspace for each stream."""
    return torch.cuda.Stream(device)

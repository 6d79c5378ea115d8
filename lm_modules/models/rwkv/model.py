"""RWKV: a transformer's stack of pre-norm blocks, with a recurrence (WKV) where attention would be.

The versions differ only in a block's two sublayers: the time mix, `att`, and the channel mix, `ffn`. Tensors have
RWKV-LM's names and shapes, so the state dict is a file that its tools read. Shapes are [B, T, C]: batch, time, width.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from ...batch import context_on_host, implied_positions
from ...ops import elementwise
from ...ops.elementwise import sigmoid_gate, squared_relu
from ...ops.linear import Linear, matmul, stacked_matmul
from ...ops.numerics import HEAD_NORM_EPS, upcast
from ...ops.wkv import empty_state, kernel_name, wkv4, wkv6, wkv7
from ..chunks import outputs_in_chunks
from ..compiling import with_gradient
from ..layers.heads import Head, PerToken, score_logits
from ..network import Network, State
from .config import RWKVConfig
from .initial import initial_value

LOGIT_PENALTY = 0.5e-4  # RWKV-LM's `L2Wrap`, on the square of the largest logit.

Memory = dict[str, Any]  # What one sublayer keeps between calls: its last input `x`, and the recurrence's state `wkv`.


class Documents(NamedTuple):
    """Where the D documents of a packed batch lie. A row's first may continue one that the state has begun."""

    starts: Tensor  # [B, T], in float32: 1 where a position is 0.
    cu_seqlens: Tensor  # [D + 1], on the CPU.
    rows: Tensor  # [D]: the row of each.
    fresh: Tensor  # [D]: whether it starts here.
    lasts: Tensor  # [B]: each row's last document.

    @classmethod
    def of(cls, positions: Tensor | None) -> "Documents | None":
        """The documents of these position ids, if there are any."""
        if positions is None:
            return None
        context = context_on_host(positions)
        assert context.cu_seqlens is not None
        starts = positions == 0
        offsets = context.cu_seqlens[:-1].to(positions.device, non_blocking=True)
        rows = offsets // positions.shape[1]
        lasts = torch.searchsorted(rows, torch.arange(len(positions), device=rows.device), right=True) - 1
        return cls(starts.float(), context.cu_seqlens, rows, starts.flatten()[offsets], lasts)


class TokenShift:
    """Blends each token's input x with the input x′ of the token before. It notes the last input in `memory`."""

    def __init__(self, x: Tensor, memory: Memory, documents: Documents | None) -> None:
        self.x = x
        self.last = memory["x"].to(x.dtype) if "x" in memory else x.new_zeros(x.shape[0], x.shape[2])
        self.starts = None if documents is None else documents.starts
        memory["x"] = x[:, -1].clone()  # A view would keep all of x alive.

    def toward_previous(self, *mixes: Tensor, offsets: Tensor | None = None) -> tuple[Tensor, ...]:
        """x + μ·(x′ − x) for each μ [1, 1, C]. Versions 6 and 7."""
        return elementwise.token_shift(self.x, self.last, torch.cat(mixes).flatten(1), offsets, self.starts)

    def toward_current(self, *mixes: Tensor) -> tuple[Tensor, ...]:
        """μ·x + (1 − μ)·x′ for each μ [1, 1, C]. Versions 4 and 5."""
        return elementwise.token_shift(self.x, self.last, 1 - torch.cat(mixes).flatten(1), None, self.starts)


def run_wkv(
    wkv: Callable[..., tuple[Tensor, Tensor]],
    inputs: list[Tensor],
    memory: Memory,
    documents: Documents | None,
    first_state: Tensor | None = None,
) -> Tensor:
    """Run a recurrence on from the state in `memory`. Each document starts from `first_state`, or an empty state."""
    state = memory.get("wkv")
    example = inputs[2]  # In every version, it has a value for each token.
    is_blank = memory.pop("is_blank", None)
    if is_blank is not None and state is not None and first_state is not None:
        state = torch.where(is_blank, upcast(first_state), state)
    if documents is None:
        if state is None and first_state is not None:
            state = upcast(first_state).expand(len(example), *first_state.shape)
        y, memory["wkv"] = wkv(*inputs, state)
        return y
    start = empty_state(example[:1]) if first_state is None else upcast(first_state)[None]
    if state is None:
        states = start.expand(documents.rows.shape[0], *start.shape[1:])
    else:
        fresh = documents.fresh.view((-1,) + (1,) * (state.dim() - 1))
        states = torch.where(fresh, start, state[documents.rows])
    y, states = wkv(*inputs, states, documents.cu_seqlens)
    memory["wkv"] = states[documents.lasts]
    return y


def parameter(*shape: int) -> nn.Parameter:
    return nn.Parameter(torch.empty(shape))


def per_channel(width: int, count: int) -> list[nn.Parameter]:
    """So many parameters of [1, 1, C]."""
    return [parameter(1, 1, width) for _ in range(count)]


def projections(width: int, count: int) -> list[Linear]:
    """So many projections from C to C."""
    return [Linear(width, width, bias=False) for _ in range(count)]


class HeadNorm(nn.GroupNorm):
    """`ln_x`, a norm over each head. It hands its weights to `output`, which fuses the norm with what follows."""

    def __init__(self, config: RWKVConfig, output: Callable[..., Tensor]) -> None:
        super().__init__(config.n_embd // config.head_size, config.n_embd, eps=HEAD_NORM_EPS)
        self.output = output

    def forward(self, y: Tensor, gate: Tensor, *others: Tensor) -> Tensor:  # type: ignore[override]
        return self.output(y, gate, *others, self.weight, self.bias).flatten(2)


class TimeMix4(nn.Module):
    """Each channel keeps a decaying weighted mean of its values."""

    def __init__(self, config: RWKVConfig) -> None:
        super().__init__()
        self.time_decay, self.time_first = parameter(config.n_embd), parameter(config.n_embd)
        self.time_mix_k, self.time_mix_v, self.time_mix_r = per_channel(config.n_embd, 3)
        self.key, self.value, self.receptance, self.output = projections(config.n_embd, 4)

    def forward(self, x: Tensor, memory: Memory, documents: Documents | None) -> Tensor:
        xk, xv, xr = TokenShift(x, memory, documents).toward_current(self.time_mix_k, self.time_mix_v, self.time_mix_r)
        w = upcast(self.time_decay).exp()
        y = run_wkv(wkv4, [w, self.time_first, self.key(xk), self.value(xv)], memory, documents)
        return self.output(sigmoid_gate(y, self.receptance(xr)))


class MultiHeadTimeMix(nn.Module):
    """What versions 5 to 7 share: each head's state is a matrix."""

    time_state: nn.Parameter | None  # The state that a document starts from, [head, value, key]. None: zeros.

    def __init__(self, config: RWKVConfig) -> None:
        super().__init__()
        self.heads = (config.n_embd // config.head_size, config.head_size)
        self.register_parameter("time_state", None)

    def set_time_state(self, value: Tensor, trainable: bool = True) -> None:
        self.time_state = nn.Parameter(value, trainable)


class OuterProductTimeMix(MultiHeadTimeMix):
    """What versions 5 and 6 share: each head keeps a decaying sum of the outer products of keys and values."""

    def __init__(self, config: RWKVConfig) -> None:
        super().__init__(config)
        self.time_faaaa = parameter(*self.heads)
        self.receptance, self.key, self.value, self.output, self.gate = projections(config.n_embd, 5)
        self.ln_x = HeadNorm(config, elementwise.wkv6_output)

    def mix(
        self, xk: Tensor, xv: Tensor, xr: Tensor, xg: Tensor, w: Tensor, memory: Memory, documents: Documents | None
    ) -> Tensor:
        """The sublayer's output, from its shifted inputs and the log of the decay, `w`."""
        r = self.receptance(xr).unflatten(2, self.heads)
        k = self.key(xk).unflatten(2, self.heads)
        v = self.value(xv).unflatten(2, self.heads)
        first_state = None if self.time_state is None else self.time_state.mT
        y = run_wkv(wkv6, [r, k, v, w.expand_as(k), self.time_faaaa], memory, documents, first_state)
        return self.output(self.ln_x(y, self.gate(xg)))


class TimeMix5(OuterProductTimeMix):
    """Version 5.2: each channel has one rate of decay."""

    def __init__(self, config: RWKVConfig) -> None:
        super().__init__(config)
        self.time_mix_k, self.time_mix_v, self.time_mix_r, self.time_mix_g = per_channel(config.n_embd, 4)
        self.time_decay = parameter(*self.heads)

    def forward(self, x: Tensor, memory: Memory, documents: Documents | None) -> Tensor:
        shift = TokenShift(x, memory, documents)
        xk, xv, xr, xg = shift.toward_current(self.time_mix_k, self.time_mix_v, self.time_mix_r, self.time_mix_g)
        return self.mix(xk, xv, xr, xg, -upcast(self.time_decay).exp(), memory, documents)


class TimeMix6(OuterProductTimeMix):
    """The token shift and the decay depend on the input, through low-rank maps."""

    def __init__(self, config: RWKVConfig) -> None:
        super().__init__(config)
        width, ranks = config.n_embd, config.ranks
        self.time_maa_x, self.time_maa_w, self.time_maa_k = per_channel(width, 3)
        self.time_maa_v, self.time_maa_r, self.time_maa_g = per_channel(width, 3)
        self.time_maa_w1, self.time_maa_w2 = parameter(width, 5 * ranks["mix"]), parameter(5, ranks["mix"], width)
        self.time_decay = parameter(1, 1, width)
        self.time_decay_w1, self.time_decay_w2 = parameter(width, ranks["w"]), parameter(ranks["w"], width)

    def forward(self, x: Tensor, memory: Memory, documents: Documents | None) -> Tensor:
        shift = TokenShift(x, memory, documents)
        (xx,) = shift.toward_previous(self.time_maa_x)
        low = torch.tanh(matmul(xx.flatten(0, 1), self.time_maa_w1))
        offsets = stacked_matmul(low.unflatten(1, (5, -1)), self.time_maa_w2).view(5, *x.shape)
        mixes = self.time_maa_w, self.time_maa_k, self.time_maa_v, self.time_maa_r, self.time_maa_g
        xw, xk, xv, xr, xg = shift.toward_previous(*mixes, offsets=offsets)
        w = matmul(torch.tanh(matmul(xw, self.time_decay_w1)), self.time_decay_w2)
        w = elementwise.wkv6_log_decay(w, self.time_decay)
        return self.mix(xk, xv, xr, xg, w.unflatten(2, self.heads), memory, documents)


class TimeMix7(MultiHeadTimeMix):
    """Each head's matrix also erases what it holds under a key before it writes there: the delta rule."""

    def __init__(self, config: RWKVConfig) -> None:
        super().__init__(config)
        width, ranks = config.n_embd, config.ranks
        self.x_r, self.x_w, self.x_k, self.x_v, self.x_a, self.x_g = per_channel(width, 6)
        self.w0, self.a0, self.v0, self.k_k, self.k_a = per_channel(width, 5)
        self.w1, self.a1, self.v1, self.g1 = (parameter(width, ranks[name]) for name in "wavg")
        self.w2, self.a2, self.v2, self.g2 = (parameter(ranks[name], width) for name in "wavg")
        self.r_k = parameter(*self.heads)
        self.receptance, self.key, self.value, self.output = projections(width, 4)
        self.ln_x = HeadNorm(config, elementwise.wkv7_output)

    def forward(
        self, x: Tensor, v_first: Tensor | None, memory: Memory, documents: Documents | None
    ) -> tuple[Tensor, Tensor]:
        """Return the output, and block 0's values, which later blocks take as `v_first`."""
        shift = TokenShift(x, memory, documents)
        xr, xw, xk, xv, xa, xg = shift.toward_previous(self.x_r, self.x_w, self.x_k, self.x_v, self.x_a, self.x_g)
        r, k, v = self.receptance(xr), self.key(xk), self.value(xv)
        w = matmul(torch.tanh(matmul(xw, self.w1)), self.w2)
        a = matmul(matmul(xa, self.a1), self.a2)
        gate = matmul(torch.sigmoid(matmul(xg, self.g1)), self.g2)
        if v_first is None:
            v_first = v
        else:
            v = elementwise.value_residual(v, v_first, matmul(matmul(xv, self.v1), self.v2), self.v0)

        r, w, k, v, a = (x.unflatten(2, self.heads) for x in (r, w, k, v, a))
        w, k, a, b = elementwise.wkv7_inputs(w, k, a, self.w0, self.a0, self.k_k, self.k_a)
        y = run_wkv(wkv7, [r, w, k, v, a, b], memory, documents, self.time_state)
        return self.output(self.ln_x(y, gate, r, k, v, self.r_k)), v_first


class ChannelMix4(nn.Module):
    """The feed-forward sublayer of versions 4 and 5."""

    def __init__(self, config: RWKVConfig) -> None:
        super().__init__()
        self.time_mix_k, self.time_mix_r = per_channel(config.n_embd, 2)
        self.key = Linear(config.n_embd, config.n_ffn, bias=False)
        self.receptance = Linear(config.n_embd, config.n_embd, bias=False)
        self.value = Linear(config.n_ffn, config.n_embd, bias=False)

    def forward(self, x: Tensor, memory: Memory, documents: Documents | None) -> Tensor:
        xk, xr = TokenShift(x, memory, documents).toward_current(self.time_mix_k, self.time_mix_r)
        return sigmoid_gate(self.value(squared_relu(self.key(xk))), self.receptance(xr))


class ChannelMix6(nn.Module):
    def __init__(self, config: RWKVConfig) -> None:
        super().__init__()
        self.time_maa_k, self.time_maa_r = per_channel(config.n_embd, 2)
        self.key = Linear(config.n_embd, config.n_ffn, bias=False)
        self.receptance = Linear(config.n_embd, config.n_embd, bias=False)
        self.value = Linear(config.n_ffn, config.n_embd, bias=False)

    def forward(self, x: Tensor, memory: Memory, documents: Documents | None) -> Tensor:
        xk, xr = TokenShift(x, memory, documents).toward_previous(self.time_maa_k, self.time_maa_r)
        return sigmoid_gate(self.value(squared_relu(self.key(xk))), self.receptance(xr))


class ChannelMix7(nn.Module):
    def __init__(self, config: RWKVConfig) -> None:
        super().__init__()
        self.x_k = parameter(1, 1, config.n_embd)
        self.key = Linear(config.n_embd, config.n_ffn, bias=False)
        self.value = Linear(config.n_ffn, config.n_embd, bias=False)

    def forward(self, x: Tensor, memory: Memory, documents: Documents | None) -> Tensor:
        (xk,) = TokenShift(x, memory, documents).toward_previous(self.x_k)
        return self.value(squared_relu(self.key(xk)))


TIME_MIX = {4: TimeMix4, 5: TimeMix5, 6: TimeMix6, 7: TimeMix7}
CHANNEL_MIX = {4: ChannelMix4, 5: ChannelMix4, 6: ChannelMix6, 7: ChannelMix7}


class Block(nn.Module):
    def __init__(self, config: RWKVConfig, first: bool) -> None:
        super().__init__()
        self.version = config.version
        self.pre_ffn = first and config.pre_ffn
        self.drop = nn.Dropout(config.dropout) if config.dropout else nn.Identity()
        self.ln0 = nn.LayerNorm(config.n_embd) if first else None
        self.ln1 = nn.LayerNorm(config.n_embd)
        self.ln2 = nn.LayerNorm(config.n_embd)
        if self.pre_ffn:
            self.ffnPre = ChannelMix4(config)
        else:
            self.att = TIME_MIX[config.version](config)
        self.ffn = CHANNEL_MIX[config.version](config)
        if first and config.version == 7:
            # Block 0 never uses these, but RWKV-LM expects them in a file. Frozen, they keep no engine waiting.
            for name in ("v0", "v1", "v2"):
                self.att.get_parameter(name).requires_grad_(False)

    def forward(
        self, x: Tensor, v_first: Tensor | None, memory: dict[str, Memory] | None, documents: Documents | None
    ) -> tuple[Tensor, Tensor | None, dict[str, Memory] | None]:
        """Return the new residual stream, in version 7 the values of block 0, and the new memory if one was given.

        The memory comes back as a result because sharding engines follow gradients only through results.
        """
        new = {name: dict(memory[name]) if memory else {} for name in ("att", "ffn")}
        if self.ln0 is not None:
            x = self.drop(self.ln0(x))
        if self.version == 7:
            mixed, v_first = self.att(self.ln1(x), v_first, new["att"], documents)
        elif self.pre_ffn:
            mixed = self.ffnPre(self.ln1(x), new["att"], documents)
        else:
            mixed = self.att(self.ln1(x), new["att"], documents)
        x = x + self.drop(mixed)
        x = x + self.drop(self.ffn(self.ln2(x), new["ffn"], documents))
        return x, v_first, None if memory is None else new


def uniform_memory(memory: dict[str, Any] | None, x: Tensor, config: RWKVConfig, has_wkv: bool) -> dict[str, Any]:
    """A block's state in one form for the first chunk and for the others, so that one compiled graph serves them all.

    Before the first chunk it is zeros, with the flag `is_blank`, at which the block takes any tuned state instead.
    """
    is_blank = torch.full((), not memory, device=x.device)
    if not memory:
        memory = {name: {"x": x.new_zeros(len(x), x.shape[2])} for name in ("att", "ffn")}
        if has_wkv:
            memory["att"]["wkv"] = empty_state(x if config.version == 4 else x.unflatten(2, (-1, config.head_size)))
    uniform = {}
    for name, tensors in memory.items():
        copies = {key: upcast(value).clone(memory_format=torch.contiguous_format) for key, value in tensors.items()}
        uniform[name] = {key: with_gradient(value) for key, value in copies.items()}
    if has_wkv:
        uniform["att"]["is_blank"] = is_blank
    return uniform


class RWKVNetwork(Network):
    separates_documents = True
    is_recurrent = True
    takes_chunks = True

    def __init__(self, config: RWKVConfig) -> None:
        super().__init__()
        self._config = config
        self.chunk_len = config.chunk_len
        self.is_capturable = not config.head_qk  # That head's keys grow with each token.
        self.emb = nn.Embedding(config.vocab_size, config.n_embd)
        self.blocks = nn.ModuleList(Block(config, first=index == 0) for index in range(config.n_layer))
        self.ln_out = nn.LayerNorm(config.n_embd)
        self.head = Head(config.n_embd, config.vocab_size, LOGIT_PENALTY)
        if config.head_qk:
            self.head_q = Linear(config.n_embd, config.head_qk, bias=False)
            self.head_k = Linear(config.n_embd, config.head_qk, bias=False)
        if config.state_tuning:
            self.requires_grad_(False)
        for layer in self.modules():
            if config.time_state and isinstance(layer, MultiHeadTimeMix):
                layer.set_time_state(torch.empty(*layer.heads, config.head_size))

    def features(self, tokens: Tensor, state: State | None, positions: Tensor | None = None) -> Tensor:
        if positions is None:
            positions = implied_positions(tokens)
        documents = Documents.of(positions)
        x, v_first = self.emb(tokens), None
        for index, block in enumerate(self.blocks):
            memory: Any = state and state.memory[index]
            if self.chunk_len and self.is_compiled:
                memory = uniform_memory(memory, x, self._config, has_wkv=not block.pre_ffn)
            x, v_first, memory = self.run_block(block, x, v_first, memory, documents)
            if state is not None:
                state.memory[index] = memory
        return self.ln_out(x)

    def outputs(self, *arguments: Any) -> Any:  # type: ignore[override]
        at_once = self._outputs_with_head_qk if self._config.head_qk else super().outputs
        if self.chunk_len:
            return outputs_in_chunks(at_once, self.chunk_len, self.blocks[0], *arguments)
        return at_once(*arguments)

    def _outputs_with_head_qk(
        self,
        tokens: Tensor,
        targets: Tensor | None,
        state: State | None,
        last_only: bool,
        positions: Tensor | None,
        per_token: PerToken,
    ) -> Any:
        """RWKV-4's copy head: each position also votes for the ids in its document so far, by query and key."""
        hidden = self.features(tokens, state, positions)
        starts = torch.zeros_like(tokens, dtype=torch.bool) if positions is None else positions == 0
        seen = {"keys": self.head_k(hidden), "tokens": tokens, "starts": starts}
        if state is not None:
            for name, earlier in state.memory["head_qk"].items():
                seen[name] = torch.cat([earlier, seen[name]], 1)
            state.memory["head_qk"] = seen
        if last_only:
            hidden = hidden[:, -1:]

        past = seen["keys"].shape[1] - hidden.shape[1]
        document = seen["starts"].cumsum(1)
        votes = (self.head_q(hidden) @ seen["keys"].mT / self._config.head_qk).tril(past)
        votes = votes.masked_fill(document[:, past:, None] != document[:, None], 0)
        logits = self.head(hidden).scatter_add(2, seen["tokens"][:, None].expand_as(votes), votes)
        if targets is None:
            return logits
        return score_logits(logits, targets, per_token, LOGIT_PENALTY)

    def initial_value(self, name: str, shape: torch.Size, generator: torch.Generator) -> Tensor:
        return initial_value(self._config, name, shape, generator)

    def rate_scale(self, name: str) -> float:
        is_decay = self._config.version > 4 and name.endswith((".time_decay", ".w0"))
        return 2.0 if is_decay else 1.0

    def kernel(self, device: torch.device) -> str:
        return kernel_name({4: "wkv4", 5: "wkv6", 6: "wkv6", 7: "wkv7"}[self._config.version], device)

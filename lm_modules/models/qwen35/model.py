"""Qwen3.5: pre-norm blocks that mix tokens by Gated DeltaNet or by gated attention, with a SwiGLU feed-forward.

Gated DeltaNet is linear attention with a short convolution before it, and its state has a fixed size. Its tensors have
transformers' names. Shapes are [B, T, C]: batch, time, width.
"""

import math
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ...ops.cuda import to_compute_type
from ...ops.delta_rule import FORGET, gated_delta_rule, kernel_name
from ...ops.elementwise import apply_rope, causal_conv_silu, rms_norm, sigmoid_gate, swiglu
from ...ops.linear import Linear
from ...ops.numerics import upcast
from ..chunks import outputs_in_chunks
from ..layers.attention import AttentionMask, attend, positions_and_mask
from ..layers.feed_forward import RMSNorm, SwiGLU
from ..layers.heads import Head, TiedHead
from ..layers.rope import rope_cos_sin
from ..network import Network, State
from .config import ATTENTION, DELTA, Qwen35Config

Memory = dict[str, Any]  # A block's KV cache, or the convolution's last inputs `x` and the recurrence's `state`.


class Borders(NamedTuple):
    """What keeps documents apart in Gated DeltaNet."""

    starts: Tensor  # [B, T, 1]: whether a token starts a document.
    reach: Tensor  # [B, T, conv_size]: 1 where the convolution's tap falls within the token's document.


class Rotation(NamedTuple):
    """What attention needs of the positions."""

    cos: Tensor
    sin: Tensor
    mask: AttentionMask


class CenteredRMSNorm(RMSNorm):
    """It multiplies by 1 + weight. That sum is taken in float32, where a small weight is not rounded away."""

    def forward(self, x: Tensor) -> Tensor:
        return rms_norm(upcast(x), 1 + upcast(self.weight), eps=self.eps).to(x.dtype)


class CausalConv(nn.Conv1d):
    """A convolution of each channel over the tokens so far, and a SiLU."""

    def __init__(self, channels: int, size: int) -> None:
        super().__init__(channels, channels, size, groups=channels, bias=False)

    def forward(self, x: Tensor, earlier: Tensor | None, reach: Tensor) -> tuple[Tensor, Tensor]:  # type: ignore[override]
        """Return the result, and the last inputs, which the next call takes as `earlier`."""
        time = x.shape[1]
        x = F.pad(x, (0, 0, self.kernel_size[0] - 1, 0)) if earlier is None else torch.cat((earlier.to(x.dtype), x), 1)
        return causal_conv_silu(x, self.weight[:, 0].T, reach), x[:, time:].clone()


class GatedDeltaNet(nn.Module):
    def __init__(self, config: Qwen35Config) -> None:
        super().__init__()
        self.key_heads = (config.delta_key_heads, config.delta_key_size)
        self.value_heads = (config.delta_value_heads, config.delta_value_size)
        keys, values = math.prod(self.key_heads), math.prod(self.value_heads)
        self.widths = [keys, keys, values]
        self.in_proj_qkv = Linear(config.n_embd, sum(self.widths), bias=False)
        self.in_proj_z = Linear(config.n_embd, values, bias=False)  # The output's gate.
        self.in_proj_b = Linear(config.n_embd, config.delta_value_heads, bias=False)  # The rate of writing.
        self.in_proj_a = Linear(config.n_embd, config.delta_value_heads, bias=False)  # The decay's time step.
        self.dt_bias = nn.Parameter(torch.empty(config.delta_value_heads))
        self.A_log = nn.Parameter(torch.empty(config.delta_value_heads))
        self.conv1d = CausalConv(sum(self.widths), config.conv_size)
        self.out_norm = RMSNorm(config.delta_value_size, config.norm_eps)
        self.out_proj = Linear(values, config.n_embd, bias=False)

    def forward(self, x: Tensor, borders: Borders, memory: Memory | None) -> tuple[Tensor, Memory]:
        memory = memory or {}
        x = to_compute_type(x)
        mixed, last_inputs = self.conv1d(self.in_proj_qkv(x), memory.get("x"), borders.reach)
        q, k, v = mixed.split(self.widths, 2)
        q, k, v = q.unflatten(2, self.key_heads), k.unflatten(2, self.key_heads), v.unflatten(2, self.value_heads)
        g = -upcast(self.A_log).exp() * F.softplus(upcast(self.in_proj_a(x)) + self.dt_bias)
        g = g.masked_fill(borders.starts, FORGET)
        y, state = gated_delta_rule(q, k, v, g, self.in_proj_b(x).sigmoid(), memory.get("state"))
        y = swiglu(self.out_norm(y).to(y.dtype).flatten(2), self.in_proj_z(x))
        return self.out_proj(y), {"x": last_inputs, "state": state}


class GatedAttention(nn.Module):
    """Grouped-query attention with a norm on queries and keys, RoPE on a part of each head, and an output gate."""

    def __init__(self, config: Qwen35Config) -> None:
        super().__init__()
        self.head_size, self.dropout = config.head_size, config.dropout
        queries, keys = config.n_head * config.head_size, config.n_kv_head * config.head_size
        self.query = Linear(config.n_embd, 2 * queries, bias=False)  # For each head, its query and then its gate.
        self.key = Linear(config.n_embd, keys, bias=False)
        self.value = Linear(config.n_embd, keys, bias=False)
        self.output = Linear(queries, config.n_embd, bias=False)
        self.query_norm = CenteredRMSNorm(config.head_size, config.norm_eps)
        self.key_norm = CenteredRMSNorm(config.head_size, config.norm_eps)

    def forward(self, x: Tensor, rotation: Rotation, memory: Memory | None) -> tuple[Tensor, Memory | None]:
        x = to_compute_type(x)
        query, gate = self.query(x).unflatten(2, (-1, 2, self.head_size)).unbind(3)
        key = self.key(x).unflatten(2, (-1, self.head_size))
        value = self.value(x).unflatten(2, (-1, self.head_size))
        query, key = _rotate(self.query_norm(query), rotation), _rotate(self.key_norm(key), rotation)
        cache = None if memory is None else dict(memory)
        dropout = self.dropout if self.dropout and self.training else 0.0
        y = attend(query, key, value, rotation.mask, cache, dropout)
        return self.output(sigmoid_gate(y, gate.flatten(2))), cache


def _rotate(x: Tensor, rotation: Rotation) -> Tensor:
    size = rotation.cos.shape[-1]
    return torch.cat((apply_rope(x[..., :size], rotation.cos, rotation.sin), x[..., size:]), -1)


class Block(nn.Module):
    def __init__(self, config: Qwen35Config, kind: str) -> None:
        super().__init__()
        self.attends = kind == ATTENTION
        self.att_norm = CenteredRMSNorm(config.n_embd, config.norm_eps)
        if self.attends:
            self.att = GatedAttention(config)
        else:
            self.linear_attn = GatedDeltaNet(config)
        self.ffn_norm = CenteredRMSNorm(config.n_embd, config.norm_eps)
        self.ffn = SwiGLU(config.n_embd, config.n_ffn)

    def forward(self, x: Tensor, places: Borders | Rotation, memory: Memory | None) -> tuple[Tensor, Memory | None]:
        """Return the new residual stream, and the new memory if one was given.

        The memory comes back as a result because sharding engines follow gradients only through results.
        """
        mixer = self.att if self.attends else self.linear_attn
        mixed, new = mixer(self.att_norm(x), places, memory)
        x = x + mixed
        return x + self.ffn(self.ffn_norm(x)), None if memory is None else new


class Qwen35Network(Network):
    separates_documents = True
    takes_chunks = True
    is_capturable = True

    def __init__(self, config: Qwen35Config) -> None:
        super().__init__()
        self._config = config
        self.chunk_len = config.chunk_len
        self.emb = None if config.tie_head else nn.Embedding(config.vocab_size, config.n_embd)
        self.blocks = nn.ModuleList(Block(config, kind) for kind in config.layer_types)
        self.norm = CenteredRMSNorm(config.n_embd, config.norm_eps)
        head_class = TiedHead if config.tie_head else Head
        self.head = head_class(config.n_embd, config.vocab_size)

    def features(self, tokens: Tensor, state: State | None, positions: Tensor | None = None) -> Tensor:
        config = self._config
        positions, mask = positions_and_mask(tokens, state, positions)
        rotation = Rotation(*rope_cos_sin(positions.flatten(), config.rope_size, config.rope_base, None), mask)
        places = positions.expand(tokens.shape)[..., None]
        lags = torch.arange(config.conv_size - 1, -1, -1, device=tokens.device)
        borders = Borders(places == 0, (places >= lags).float())

        x = self.head(tokens) if self.emb is None else self.emb(tokens)
        for index, block in enumerate(self.blocks):
            given = rotation if block.attends else borders
            if state is None:
                x, _ = self.run_block(block, x, given, None)
            elif block.attends:
                x, cache = self.run_block(block, x, given, _joined(state.memory[index]))
                state.memory[index] = _in_pieces(state.memory[index], cache, tokens.shape[1])
            else:
                x, state.memory[index] = self.run_block(block, x, given, state.memory[index])
        return self.norm(x)

    def outputs(self, *arguments: Any) -> Any:  # type: ignore[override]
        if self.chunk_len:
            return outputs_in_chunks(super().outputs, self.chunk_len, self.blocks[0], *arguments)
        return super().outputs(*arguments)

    def initial_value(self, name: str, shape: torch.Size, generator: torch.Generator) -> Tensor:
        """As in Mamba 2 and the Gated DeltaNet paper, the heads start with memories of one to a thousand tokens."""
        value = torch.empty(shape)
        if name.endswith(".A_log"):
            return value.uniform_(1, 16, generator=generator).log()
        if name.endswith(".dt_bias"):
            time_step = value.uniform_(math.log(1e-3), math.log(0.1), generator=generator).exp()
            return time_step.expm1().log()  # The inverse of softplus.
        if name.endswith(".conv1d.weight"):
            return value.uniform_(-(shape[2] ** -0.5), shape[2] ** -0.5, generator=generator)
        if len(shape) == 1:
            return value.fill_(1.0 if name.endswith(".out_norm.weight") else 0.0)
        return value.normal_(std=0.02, generator=generator)

    def attention_flops(self, ctx_len: int) -> int:
        config = self._config
        attention = 6 * config.n_head * config.head_size * ctx_len
        recurrence = 18 * config.delta_value_heads * config.delta_value_size * config.delta_key_size
        return attention * config.layer_types.count(ATTENTION) + recurrence * config.layer_types.count(DELTA)

    def kernel(self, device: torch.device) -> str:
        return f"{kernel_name(device)}, and {super().kernel(device)}"


# The backward pass keeps the state that each chunk started from. If each had a whole KV cache of its own, that memory
# would grow with the square of the length. So with gradients on, the cache is a tuple of the chunks' pieces.


def _joined(cache: Memory) -> Memory:
    return {name: torch.cat(x, 2) if isinstance(x, tuple) else x for name, x in cache.items()}


def _in_pieces(before: Memory, after: Memory, new_tokens: int) -> Memory:
    if not torch.is_grad_enabled():
        return after
    pieces = {}
    for name, whole in after.items():
        earlier = before.get(name, ())
        earlier = earlier if isinstance(earlier, tuple) else (earlier,)
        pieces[name] = (*earlier, whole[:, :, -new_tokens:].clone())
    return pieces

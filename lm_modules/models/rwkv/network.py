"""RWKV: a transformer's stack of pre-norm blocks, with a recurrence where attention would be.

The versions differ only in their two sublayers, `time_mix` and `channel_mix`. Tensors have RWKV-LM's names and shapes,
so the state dict is a file that its tools read.
"""

from typing import Any

import torch
from torch import Tensor, nn

from ...ops.dispatch import kernel_name
from ...ops.loss import cross_entropy
from ..network import Head, Network, Scores, State
from .channel_mix import ChannelMix4, ChannelMix6, ChannelMix7
from .initial import initial_value
from .parts import Memory, linear
from .time_mix import TimeMix4, TimeMix5, TimeMix6, TimeMix7

LOGIT_PENALTY = 0.5e-4


class Block(nn.Module):
    att: nn.Module

    def __init__(
        self,
        first: bool,
        version: int,
        n_embd: int,
        n_ffn: int,
        head_size: int,
        ranks: dict[str, int],
        pre_ffn: bool,
        dropout: float,
    ) -> None:
        super().__init__()
        self.version, self.pre_ffn = version, first and pre_ffn
        self.drop = nn.Dropout(dropout) if dropout else nn.Identity()
        self.ln0 = nn.LayerNorm(n_embd) if first else None
        self.ln1, self.ln2 = nn.LayerNorm(n_embd), nn.LayerNorm(n_embd)
        if self.pre_ffn:
            self.ffnPre = ChannelMix4(n_embd, n_ffn)
        elif version == 4:
            self.att = TimeMix4(n_embd)
        elif version == 5:
            self.att = TimeMix5(n_embd, head_size)
        elif version == 6:
            self.att = TimeMix6(n_embd, head_size, ranks)
        else:
            self.att = TimeMix7(n_embd, head_size, ranks, first)
        self.ffn = {4: ChannelMix4, 5: ChannelMix4, 6: ChannelMix6, 7: ChannelMix7}[version](n_embd, n_ffn)

    def forward(
        self, x: Tensor, v_first: Tensor | None, memory: dict[str, Memory] | None = None
    ) -> tuple[Tensor, Tensor | None]:
        """Return the new residual stream, and in version 7 the values of block 0."""
        memory = {} if memory is None else memory
        att_memory, ffn_memory = memory.setdefault("att", {}), memory.setdefault("ffn", {})
        if self.ln0 is not None:
            x = self.drop(self.ln0(x))
        if self.version == 7:
            mixed, v_first = self.att(self.ln1(x), v_first, att_memory)
        else:
            mixed = (self.ffnPre if self.pre_ffn else self.att)(self.ln1(x), att_memory)
        x = x + self.drop(mixed)
        return x + self.drop(self.ffn(self.ln2(x), ffn_memory)), v_first


class RWKVNetwork(Network):
    def __init__(
        self,
        vocab_size: int,
        version: int,
        n_layer: int,
        n_embd: int,
        n_ffn: int,
        head_size: int,
        ranks: dict[str, int],
        pre_ffn: bool,
        head_qk: int,
        dropout: float,
    ) -> None:
        super().__init__()
        self.version, self.head_size, self.head_qk = version, head_size, head_qk
        self.emb = nn.Embedding(vocab_size, n_embd)
        self.blocks = nn.ModuleList(
            Block(index == 0, version, n_embd, n_ffn, head_size, ranks, pre_ffn, dropout) for index in range(n_layer)
        )
        self.ln_out = nn.LayerNorm(n_embd)
        self.head = Head(n_embd, vocab_size, LOGIT_PENALTY)
        if head_qk:
            self.head_q, self.head_k = linear(n_embd, head_qk), linear(n_embd, head_qk)

    def features(self, tokens: Tensor, state: State | None) -> Tensor:
        x, v_first = self.emb(tokens), None
        for index, block in enumerate(self.blocks):
            if state is None:
                x, v_first = self.run_block(block, x, v_first)
            else:  # Recomputing a block would advance its memory twice.
                x, v_first = block(x, v_first, state.memory[index])
        return self.ln_out(x)

    def forward(
        self, tokens: Tensor, targets: Tensor | None = None, state: State | None = None, last_only: bool = False
    ) -> Any:
        if not self.head_qk:
            return super().forward(tokens, targets, state, last_only)
        hidden = self.features(tokens, state)
        if state is not None:
            state.position += tokens.shape[1]
        logits = self.copying_head(hidden, tokens, {} if state is None else state.memory["head_qk"], last_only)
        if targets is None:
            return logits
        loss = cross_entropy(logits, targets, LOGIT_PENALTY)
        return Scores(loss, None if torch.is_grad_enabled() else logits.argmax(-1))

    def copying_head(self, hidden: Tensor, tokens: Tensor, memory: Memory, last_only: bool) -> Tensor:
        """The logits under `head_qk`: each position also votes for the ids that it has read, by query and key."""
        keys = self.head_k(hidden)
        if memory:
            keys, tokens = torch.cat([memory["keys"], keys], 1), torch.cat([memory["tokens"], tokens], 1)
        memory.update(keys=keys, tokens=tokens)
        hidden = hidden[:, -1:] if last_only else hidden
        votes = (self.head_q(hidden) @ keys.mT / self.head_qk).tril(keys.shape[1] - hidden.shape[1])
        return self.head(hidden).scatter_add(2, tokens[:, None].expand_as(votes), votes)

    def initial_value(self, name: str, shape: torch.Size, generator: torch.Generator) -> Tensor:
        return initial_value(self.version, len(self.blocks), self.head_size, name, shape, generator)

    def rate_scale(self, name: str) -> float:
        return 2.0 if self.version > 4 and name.endswith((".time_decay", ".w0")) else 1.0

    def kernel(self, device: torch.device) -> str:
        return kernel_name({4: "wkv4", 5: "wkv6", 6: "wkv6", 7: "wkv7"}[self.version], device)

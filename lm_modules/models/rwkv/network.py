"""RWKV: a transformer's stack of pre-norm blocks, with a recurrence where attention would be.

The versions differ only in their two sublayers, `time_mix` and `channel_mix`. Tensors have RWKV-LM's names and shapes,
so the state dict is a file that its tools read.
"""

from typing import Any

import torch
from torch import Tensor, nn

from ...ops.dispatch import kernel_name
from ..network import Head, Network, State, scores_of
from .channel_mix import ChannelMix4, ChannelMix6, ChannelMix7
from .chunks import read_in_chunks
from .initial import initial_value
from .parts import Documents, Memory, linear, parameter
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
        self, x: Tensor, v_first: Tensor | None, memory: dict[str, Memory] | None, documents: Documents | None
    ) -> tuple[Tensor, Tensor | None, dict[str, Memory] | None]:
        """Return the new residual stream, in version 7 the values of block 0, and the new memory if one was given.

        The memory comes back as a result because sharding engines follow gradients only through those.
        """
        att_memory, ffn_memory = (dict((memory or {}).get(name, {})) for name in ("att", "ffn"))
        if self.ln0 is not None:
            x = self.drop(self.ln0(x))
        if self.version == 7:
            mixed, v_first = self.att(self.ln1(x), v_first, att_memory, documents)
        else:
            mixed = (self.ffnPre if self.pre_ffn else self.att)(self.ln1(x), att_memory, documents)
        x = x + self.drop(mixed)
        x = x + self.drop(self.ffn(self.ln2(x), ffn_memory, documents))
        return x, v_first, None if memory is None else {"att": att_memory, "ffn": ffn_memory}


class RWKVNetwork(Network):
    separates_documents = True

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
        chunk_len: int = 0,
        time_state: bool = False,
        state_tuning: bool = False,
    ) -> None:
        super().__init__()
        self.version, self.head_size, self.head_qk, self.chunk_len = version, head_size, head_qk, chunk_len
        self.emb = nn.Embedding(vocab_size, n_embd)
        self.blocks = nn.ModuleList(
            Block(index == 0, version, n_embd, n_ffn, head_size, ranks, pre_ffn, dropout) for index in range(n_layer)
        )
        self.ln_out = nn.LayerNorm(n_embd)
        self.head = Head(n_embd, vocab_size, LOGIT_PENALTY)
        if head_qk:
            self.head_q, self.head_k = linear(n_embd, head_qk), linear(n_embd, head_qk)
        if state_tuning:
            self.requires_grad_(False)
        for block in self.blocks if time_state else ():
            block.get_submodule("att").time_state = parameter(n_embd // head_size, head_size, head_size)

    def features(self, tokens: Tensor, state: State | None, positions: Tensor | None = None) -> Tensor:
        x, v_first = self.emb(tokens), None
        documents = None if positions is None else Documents.among(positions)
        for index, block in enumerate(self.blocks):
            x, v_first, memory = self.run_block(block, x, v_first, state and state.memory[index], documents)
            if state is not None:
                state.memory[index] = memory
        return self.ln_out(x)

    def read(self, *arguments: Any) -> Any:  # type: ignore[override]
        if self.chunk_len:
            return read_in_chunks(self.read_at_once, self.chunk_len, self.blocks[0], *arguments)
        return self.read_at_once(*arguments)

    def read_at_once(
        self,
        tokens: Tensor,
        targets: Tensor | None,
        state: State | None,
        last_only: bool,
        positions: Tensor | None,
        per_token: bool,
    ) -> Any:
        if not self.head_qk:
            return super().read(tokens, targets, state, last_only, positions, per_token)
        hidden = self.features(tokens, state, positions)
        starts = torch.zeros_like(tokens, dtype=torch.bool) if positions is None else positions == 0
        read = {"keys": self.head_k(hidden), "tokens": tokens, "starts": starts}
        if state is not None:
            earlier = state.memory["head_qk"]
            read = {name: torch.cat([earlier[name], x], 1) if earlier else x for name, x in read.items()}
            state.memory["head_qk"] = read
        logits = self.copying_head(hidden[:, -1:] if last_only else hidden, **read)
        return logits if targets is None else scores_of(logits, targets, per_token, LOGIT_PENALTY)

    def copying_head(self, hidden: Tensor, keys: Tensor, tokens: Tensor, starts: Tensor) -> Tensor:
        """The logits under `head_qk`: each position also votes for the ids in its document so far, by query and key.

        `hidden` is that of the last positions, and the others are those of all that has been read.
        """
        document, earlier = starts.cumsum(1), keys.shape[1] - hidden.shape[1]
        votes = (self.head_q(hidden) @ keys.mT / self.head_qk).tril(earlier)
        votes = votes.masked_fill(document[:, earlier:, None] != document[:, None], 0)
        return self.head(hidden).scatter_add(2, tokens[:, None].expand_as(votes), votes)

    def initial_value(self, name: str, shape: torch.Size, generator: torch.Generator) -> Tensor:
        return initial_value(self.version, len(self.blocks), self.head_size, name, shape, generator)

    def rate_scale(self, name: str) -> float:
        return 2.0 if self.version > 4 and name.endswith((".time_decay", ".w0")) else 1.0

    def kernel(self, device: torch.device) -> str:
        return kernel_name({4: "wkv4", 5: "wkv6", 6: "wkv6", 7: "wkv7"}[self.version], device)

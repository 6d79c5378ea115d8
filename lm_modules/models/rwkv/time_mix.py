"""RWKV's recurrent sublayer, `att`, in each version. Attributes carry RWKV-LM's tensor names."""

import torch
from torch import Tensor, nn

from ...ops.dispatch import wkv4, wkv6, wkv7
from ...ops.elementwise import inputs7, mix_values7, output6, output7, sigmoid_gate
from ...ops.linear import times
from ...ops.reference import precise
from .parts import Documents, HeadNorm, Memory, keep, linear, parameter, recur, shift, swap_last


class TimeMix4(nn.Module):
    """Each channel keeps a decaying weighted mean of its values."""

    def __init__(self, n_embd: int) -> None:
        super().__init__()
        self.time_decay, self.time_first = parameter(n_embd), parameter(n_embd)
        self.time_mix_k, self.time_mix_v, self.time_mix_r = (parameter(1, 1, n_embd) for _ in range(3))
        self.key, self.value, self.receptance, self.output = (linear(n_embd, n_embd) for _ in range(4))

    def forward(self, x: Tensor, memory: Memory, documents: Documents | None) -> Tensor:
        xk, xv, xr = keep(x, swap_last(x, memory, documents), self.time_mix_k, self.time_mix_v, self.time_mix_r)
        w = precise(self.time_decay).exp()
        y = recur(wkv4, [w, self.time_first, self.key(xk), self.value(xv)], memory, documents)
        return self.output(sigmoid_gate(y, self.receptance(xr)))


class HeadedTimeMix(nn.Module):
    """What versions 5 to 7 share: each head's state is a matrix."""

    time_state: nn.Parameter | None  # The state that a document starts from, [head, value, key]. None: zeros.

    def __init__(self, n_embd: int, head_size: int) -> None:
        super().__init__()
        self.heads = (n_embd // head_size, head_size)
        self.register_parameter("time_state", None)


class MatrixTimeMix(HeadedTimeMix):
    """What versions 5 and 6 share: each head keeps a decaying sum of the outer products of keys and values."""

    def __init__(self, n_embd: int, head_size: int) -> None:
        super().__init__(n_embd, head_size)
        self.time_faaaa = parameter(*self.heads)
        self.receptance, self.key, self.value, self.output, self.gate = (linear(n_embd, n_embd) for _ in range(5))
        self.ln_x = HeadNorm(n_embd, head_size, output6)

    def attend(
        self,
        xk: Tensor,
        xv: Tensor,
        xr: Tensor,
        xg: Tensor,
        log_decay: Tensor,
        memory: Memory,
        documents: Documents | None,
    ) -> Tensor:
        r, k, v = (x.unflatten(2, self.heads) for x in (self.receptance(xr), self.key(xk), self.value(xv)))
        first = None if self.time_state is None else self.time_state.mT
        y = recur(wkv6, [r, k, v, log_decay.expand_as(k), self.time_faaaa], memory, documents, first)
        return self.output(self.ln_x(y, self.gate(xg)))


class TimeMix5(MatrixTimeMix):
    """Version 5.2: each channel has one rate of decay."""

    def __init__(self, n_embd: int, head_size: int) -> None:
        super().__init__(n_embd, head_size)
        self.time_mix_k, self.time_mix_v, self.time_mix_r, self.time_mix_g = (parameter(1, 1, n_embd) for _ in range(4))
        self.time_decay = parameter(*self.heads)

    def forward(self, x: Tensor, memory: Memory, documents: Documents | None) -> Tensor:
        mixes = self.time_mix_k, self.time_mix_v, self.time_mix_r, self.time_mix_g
        xk, xv, xr, xg = keep(x, swap_last(x, memory, documents), *mixes)
        return self.attend(xk, xv, xr, xg, -precise(self.time_decay).exp(), memory, documents)


class TimeMix6(MatrixTimeMix):
    """The blends and the decay depend on the input, through low-rank maps."""

    def __init__(self, n_embd: int, head_size: int, ranks: dict[str, int]) -> None:
        super().__init__(n_embd, head_size)
        self.time_maa_x, self.time_maa_w, self.time_maa_k = (parameter(1, 1, n_embd) for _ in range(3))
        self.time_maa_v, self.time_maa_r, self.time_maa_g = (parameter(1, 1, n_embd) for _ in range(3))
        self.time_maa_w1, self.time_maa_w2 = parameter(n_embd, 5 * ranks["mix"]), parameter(5, ranks["mix"], n_embd)
        self.time_decay = parameter(1, 1, n_embd)
        self.time_decay_w1, self.time_decay_w2 = parameter(n_embd, ranks["w"]), parameter(ranks["w"], n_embd)

    def forward(self, x: Tensor, memory: Memory, documents: Documents | None) -> Tensor:
        before = swap_last(x, memory, documents)
        (xx,) = shift(x, before, self.time_maa_x)
        low = (
            torch.tanh(times(xx.flatten(0, 1), self.time_maa_w1)).unflatten(1, (5, -1)).transpose(0, 1)
        )  # [5, B·T, rank]
        offsets = (low @ self.time_maa_w2).view(5, *x.shape)
        mixes = self.time_maa_w, self.time_maa_k, self.time_maa_v, self.time_maa_r, self.time_maa_g
        xw, xk, xv, xr, xg = shift(x, before, *mixes, offsets=offsets)
        w = precise(self.time_decay) + times(torch.tanh(times(xw, self.time_decay_w1)), self.time_decay_w2)
        return self.attend(xk, xv, xr, xg, -w.exp().unflatten(2, self.heads), memory, documents)


class TimeMix7(HeadedTimeMix):
    """Each head's matrix also erases what it holds under a key before it writes there: the delta rule."""

    def __init__(self, n_embd: int, head_size: int, ranks: dict[str, int], first: bool) -> None:
        super().__init__(n_embd, head_size)
        self.x_r, self.x_w, self.x_k, self.x_v, self.x_a, self.x_g = (parameter(1, 1, n_embd) for _ in range(6))
        self.w0, self.a0, self.v0, self.k_k, self.k_a = (parameter(1, 1, n_embd) for _ in range(5))
        self.w1, self.a1, self.v1, self.g1 = (parameter(n_embd, ranks[name]) for name in "wavg")
        self.w2, self.a2, self.v2, self.g2 = (parameter(ranks[name], n_embd) for name in "wavg")
        self.r_k = parameter(*self.heads)
        self.receptance, self.key, self.value, self.output = (linear(n_embd, n_embd) for _ in range(4))
        self.ln_x = HeadNorm(n_embd, head_size, output7)
        # Block 0 never uses these, but RWKV-LM expects them in a file. Frozen, they keep no engine waiting.
        for unused in (self.v0, self.v1, self.v2) if first else ():
            unused.requires_grad_(False)

    def forward(
        self, x: Tensor, v_first: Tensor | None, memory: Memory, documents: Documents | None
    ) -> tuple[Tensor, Tensor]:
        """Return the result, and block 0's values, which later blocks take as `v_first`."""
        mixes = self.x_r, self.x_w, self.x_k, self.x_v, self.x_a, self.x_g
        xr, xw, xk, xv, xa, xg = shift(x, swap_last(x, memory, documents), *mixes)
        r, k, v = self.receptance(xr), self.key(xk), self.value(xv)
        w = times(torch.tanh(times(xw, self.w1)), self.w2)
        a = times(times(xa, self.a1), self.a2)
        gate = times(torch.sigmoid(times(xg, self.g1)), self.g2)
        if v_first is None:
            v_first = v
        else:
            v = mix_values7(v, v_first, times(times(xv, self.v1), self.v2), self.v0)

        r, w, k, v, a = (x.unflatten(2, self.heads) for x in (r, w, k, v, a))
        w, k, a, b = inputs7(w, k, a, self.w0, self.a0, self.k_k, self.k_a)
        y = recur(wkv7, [r, w, k, v, a, b], memory, documents, self.time_state)
        return self.output(self.ln_x(y, gate, r, k, v, self.r_k)), v_first

"""RWKV's feed-forward sublayer, `ffn`. Attributes carry RWKV-LM's tensor names."""

from torch import Tensor, nn

from ...ops.elementwise import sigmoid_gate, squared_relu
from .parts import Documents, Memory, keep, linear, parameter, shift, swap_last


class ChannelMix4(nn.Module):
    """Versions 4 and 5."""

    def __init__(self, n_embd: int, n_ffn: int) -> None:
        super().__init__()
        self.time_mix_k, self.time_mix_r = parameter(1, 1, n_embd), parameter(1, 1, n_embd)
        self.key, self.receptance, self.value = linear(n_embd, n_ffn), linear(n_embd, n_embd), linear(n_ffn, n_embd)

    def forward(self, x: Tensor, memory: Memory, documents: Documents | None) -> Tensor:
        xk, xr = keep(x, swap_last(x, memory, documents), self.time_mix_k, self.time_mix_r)
        return sigmoid_gate(self.value(squared_relu(self.key(xk))), self.receptance(xr))


class ChannelMix6(nn.Module):
    def __init__(self, n_embd: int, n_ffn: int) -> None:
        super().__init__()
        self.time_maa_k, self.time_maa_r = parameter(1, 1, n_embd), parameter(1, 1, n_embd)
        self.key, self.receptance, self.value = linear(n_embd, n_ffn), linear(n_embd, n_embd), linear(n_ffn, n_embd)

    def forward(self, x: Tensor, memory: Memory, documents: Documents | None) -> Tensor:
        xk, xr = shift(x, swap_last(x, memory, documents), self.time_maa_k, self.time_maa_r)
        return sigmoid_gate(self.value(squared_relu(self.key(xk))), self.receptance(xr))


class ChannelMix7(nn.Module):
    def __init__(self, n_embd: int, n_ffn: int) -> None:
        super().__init__()
        self.x_k = parameter(1, 1, n_embd)
        self.key, self.value = linear(n_embd, n_ffn), linear(n_ffn, n_embd)

    def forward(self, x: Tensor, memory: Memory, documents: Documents | None) -> Tensor:
        (xk,) = shift(x, swap_last(x, memory, documents), self.x_k)
        return self.value(squared_relu(self.key(xk)))

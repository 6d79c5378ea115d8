"""The layers that act on each token alone: RMSNorm and the SwiGLU feed-forward."""

from torch import Tensor, nn

from ...ops.cuda import to_compute_type
from ...ops.elementwise import rms_norm, swiglu
from ...ops.linear import Linear


class RMSNorm(nn.RMSNorm):
    """torch's RMSNorm, on a fused kernel where there is one."""

    eps: float

    def forward(self, x: Tensor) -> Tensor:
        return rms_norm(x, self.weight, eps=self.eps)


class SwiGLU(nn.Module):
    def __init__(self, n_embd: int, n_ffn: int) -> None:
        super().__init__()
        self.gate = Linear(n_embd, n_ffn, bias=False)
        self.up = Linear(n_embd, n_ffn, bias=False)
        self.down = Linear(n_ffn, n_embd, bias=False)

    def forward(self, x: Tensor) -> Tensor:
        x = to_compute_type(x)
        return self.down(swiglu(self.up(x), self.gate(x)))

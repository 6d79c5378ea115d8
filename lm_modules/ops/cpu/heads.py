"""Kernels for the functions of `ops.elementwise` that sum over each head.

Within a token, `head` is a head's first channel, `c` a channel, and `i` the same place in the whole tensor.
"""

import torch

from ..elementwise import FASTEST_DECAY, HEAD_NORM_EPS, SHORTEST
from . import LANES
from .launch import Arguments, Kernel
from .rowwise import rowwise
from .simd import Floats, Vector, helper, if_less, sigmoid, sqrt, total, zero


@helper
def _moments(y: Floats, N: int) -> tuple[Vector, Vector]:
    """A head's mean, and the reciprocal of its standard deviation."""
    mean, squares, share = zero(), zero(), 1 / N
    for n in range(0, N, LANES):
        mean += y[n]
    mean = total(mean) * share
    for n in range(0, N, LANES):
        squares += (y[n] - mean) * (y[n] - mean)
    return mean, 1.0 / sqrt(total(squares) * share + HEAD_NORM_EPS)


@helper
def _through_norm(dy: Floats, y: Floats, mean: Vector, scale: Vector, N: int) -> None:
    """Turn the gradient of a normalised head into that of y, in place."""
    level, slope, share = zero(), zero(), 1 / N
    for n in range(0, N, LANES):
        level += dy[n]
        slope += dy[n] * (y[n] - mean)
    level, slope = total(level) * share, total(slope) * share * scale * scale
    for n in range(0, N, LANES):
        dy[n] = (dy[n] - level - (y[n] - mean) * slope) * scale


@helper
def _dot3(a: Floats, b: Floats, c: Floats, N: int) -> Vector:
    products = zero()
    for n in range(0, N, LANES):
        products += a[n] * b[n] * c[n]
    return total(products)


@helper
def _length(k: Floats, k_k: Floats, N: int) -> Vector:
    squares = zero()
    for n in range(0, N, LANES):
        squares += (k[n] * k_k[n]) * (k[n] * k_k[n])
    return sqrt(total(squares))


@Kernel
def _output6(part: int, begin: int, end: int, arguments: Arguments) -> None:
    (y, gate, weight, bias), (out,), C, N = arguments[0]
    for row in range(begin * C, end * C, C):
        for head in range(0, C, N):
            mean, scale = _moments(y + (row + head), N)
            for c in range(head, head + N, LANES):
                i = row + c
                out[i] = ((y[i] - mean) * scale * weight[c] + bias[c]) * gate[i] * sigmoid(gate[i])


@Kernel
def _output6_backward(part: int, begin: int, end: int, arguments: Arguments) -> None:
    (y, gate, weight, bias), (dout,), (dy, dgate, dweight, dbias), C, N = arguments[0]
    for row in range(begin * C, end * C, C):
        for head in range(0, C, N):
            mean, scale = _moments(y + (row + head), N)
            for c in range(head, head + N, LANES):
                i = row + c
                normal, share = (y[i] - mean) * scale, sigmoid(gate[i])
                dinner = dout[i] * gate[i] * share
                dgate[i] = dout[i] * (normal * weight[c] + bias[c]) * share * (1.0 + gate[i] * (1.0 - share))
                dy[i] = dinner * weight[c]
                dweight[part * C + c] += dinner * normal
                dbias[part * C + c] += dinner
            _through_norm(dy + (row + head), y + (row + head), mean, scale, N)


@Kernel
def _output7(part: int, begin: int, end: int, arguments: Arguments) -> None:
    (y, gate, r, k, v, r_k, weight, bias), (out,), C, N = arguments[0]
    for row in range(begin * C, end * C, C):
        for head in range(0, C, N):
            mean, scale = _moments(y + (row + head), N)
            bonus = _dot3(r + (row + head), k + (row + head), r_k + head, N)
            for c in range(head, head + N, LANES):
                i = row + c
                out[i] = ((y[i] - mean) * scale * weight[c] + bias[c] + bonus * v[i]) * gate[i]


@Kernel
def _output7_backward(part: int, begin: int, end: int, arguments: Arguments) -> None:
    (y, gate, r, k, v, r_k, weight, bias), (dout,), (dy, dgate, dr, dk, dv, dr_k, dweight, dbias), C, N = arguments[0]
    for row in range(begin * C, end * C, C):
        for head in range(0, C, N):
            at = row + head
            mean, scale = _moments(y + at, N)
            bonus, dbonus = _dot3(r + at, k + at, r_k + head, N), _dot3(dout + at, gate + at, v + at, N)
            for c in range(head, head + N, LANES):
                i = row + c
                normal, dinner = (y[i] - mean) * scale, dout[i] * gate[i]
                dgate[i] = dout[i] * (normal * weight[c] + bias[c] + bonus * v[i])
                dy[i], dv[i] = dinner * weight[c], dinner * bonus
                dr[i], dk[i] = dbonus * k[i] * r_k[c], dbonus * r[i] * r_k[c]
                dr_k[part * C + c] += dbonus * r[i] * k[i]
                dweight[part * C + c] += dinner * normal
                dbias[part * C + c] += dinner
            _through_norm(dy + at, y + at, mean, scale, N)


@Kernel
def _inputs7(part: int, begin: int, end: int, arguments: Arguments) -> None:
    (w, k, a, w0, a0, k_k, k_a), (log_decay, key, minus_kappa, b), C, N = arguments[0]
    for row in range(begin * C, end * C, C):
        for head in range(0, C, N):
            length = _length(k + (row + head), k_k + head, N)
            scale = 1.0 / if_less(length, SHORTEST, SHORTEST, length)
            for c in range(head, head + N, LANES):
                i = row + c
                rate, kappa = sigmoid(a0[c] + a[i]), k[i] * k_k[c] * scale
                log_decay[i] = FASTEST_DECAY * sigmoid(w0[c] + w[i])
                key[i], minus_kappa[i], b[i] = k[i] * (1.0 + (rate - 1.0) * k_a[c]), 0.0 - kappa, kappa * rate


@Kernel
def _inputs7_backward(part: int, begin: int, end: int, arguments: Arguments) -> None:
    (w, k, a, w0, a0, k_k, k_a), grads, (dw, dk, da, dw0, da0, dk_k, dk_a), C, N = arguments[0]
    dlog_decay, dkey, dminus_kappa, db = grads
    for row in range(begin * C, end * C, C):
        for head in range(0, C, N):
            length = _length(k + (row + head), k_k + head, N)
            scale, radial = 1.0 / if_less(length, SHORTEST, SHORTEST, length), zero()
            for c in range(head, head + N, LANES):
                i = row + c
                speed, rate, kappa = sigmoid(w0[c] + w[i]), sigmoid(a0[c] + a[i]), k[i] * k_k[c] * scale
                dw[i] = dlog_decay[i] * FASTEST_DECAY * speed * (1.0 - speed)
                da[i] = (db[i] * kappa + dkey[i] * k[i] * k_a[c]) * rate * (1.0 - rate)
                dk[i] = dkey[i] * (1.0 + (rate - 1.0) * k_a[c])
                dw0[part * C + c] += dw[i]
                da0[part * C + c] += da[i]
                dk_a[part * C + c] += dkey[i] * k[i] * (rate - 1.0)
                radial += (db[i] * rate - dminus_kappa[i]) * kappa
            radial = if_less(length, SHORTEST, 0.0, total(radial))  # A change of length does not move kappa.
            for c in range(head, head + N, LANES):
                i = row + c
                dkappa = db[i] * sigmoid(a0[c] + a[i]) - dminus_kappa[i]
                dscaled = (dkappa - radial * k[i] * k_k[c] * scale) * scale
                dk[i] += dscaled * k_k[c]
                dk_k[part * C + c] += dscaled * k[i]


output6 = rowwise(_output6, _output6_backward, parameters=2)
output7 = rowwise(_output7, _output7_backward, parameters=3)
inputs7 = rowwise(_inputs7, _inputs7_backward, outputs=4, parameters=4, dtype=torch.float32)  # As `wkv7` reads them.

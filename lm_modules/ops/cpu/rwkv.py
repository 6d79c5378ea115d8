"""Kernels for RWKV's functions in `ops.elementwise`, which has the naive version of each. A task is a token.

Within a token, `head` is a head's first channel and `c` a channel. `i` is that channel's index in the whole tensor.
"""

from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from ..numerics import HEAD_NORM_EPS, KEY_NORM_EPS, MIN_LOG_DECAY
from . import LANES, fast_apply
from .launch import Arguments, Kernel, per_thread, shape_error, tokenwise
from .simd import Pointer, Vector, exp, if_less, inline, is_nonzero, sigmoid, sqrt, sum_lanes, zero

# Token shift. xs [B, T, C], last [B, C], mixes [J, C], offsets [J, B, T, C] and starts [B, T] give J outputs like xs.

_MAX_MIXES = 6  # The list of outputs is padded to this length, so that one compiled kernel serves every J.


@inline
def _mix(mixes: Pointer, offsets: Pointer, has_offsets: int, c: int) -> Vector:
    return mixes[c] + offsets[c] if has_offsets else mixes[c]


@inline
def _starts_document(starts: Pointer, has_starts: int, token: int) -> bool:
    return has_starts != 0 and is_nonzero(starts, token)


@Kernel
def _token_shift(thread: int, begin: int, end: int, arguments: Arguments) -> None:
    xs, last, mixes, offsets, starts, zeros, outputs, has_offsets, has_starts, J, B, T, C = arguments[0]
    for token in range(begin, end):
        x, previous = xs + token * C, xs + (token - 1) * C
        if token % T == 0:
            previous = last + token // T * C
        if _starts_document(starts, has_starts, token):
            previous = zeros
        for j in range(J):
            y, mix, offset = outputs[j] + token * C, mixes + j * C, offsets + (j * B * T + token) * C
            for c in range(0, C, LANES):
                y[c] = x[c] + _mix(mix, offset, has_offsets, c) * (previous[c] - x[c])


@Kernel
def _token_shift_backward(thread: int, begin: int, end: int, arguments: Arguments) -> None:
    xs, last, mixes, offsets, starts, zeros, dys, dxs, dlast, dmixes, doffsets = arguments[0][:11]
    has_offsets, has_starts, J, B, T, C = arguments[0][11:]
    for token in range(begin, end):
        x, dx, previous = xs + token * C, dxs + token * C, xs + (token - 1) * C
        reads_last = token % T == 0
        if reads_last:
            previous = last + token // T * C
        if _starts_document(starts, has_starts, token):
            previous, reads_last = zeros, False
        ends_document = token % T == T - 1 or _starts_document(starts, has_starts, token + 1)
        for j in range(J):
            dy, mix, dmix = dys[j] + token * C, mixes + j * C, dmixes + (thread * J + j) * C
            offset, doffset = offsets + (j * B * T + token) * C, doffsets + (j * B * T + token) * C
            for c in range(0, C, LANES):
                to_previous = dy[c] * _mix(mix, offset, has_offsets, c)
                dstep = dy[c] * (previous[c] - x[c])
                from_next = zero() if ends_document else dy[C + c] * _mix(mix, offset + C, has_offsets, c)
                so_far = dx[c] if j else zero()
                dx[c] = so_far + (dy[c] - to_previous + from_next)
                dmix[c] += dstep
                if has_offsets:
                    doffset[c] = dstep
                if reads_last:
                    dlast[token // T * C + c] += to_previous


def _pad_outputs(tensors: list[Tensor]) -> list[Tensor]:
    return tensors + tensors[:1] * (_MAX_MIXES - len(tensors))


class _TokenShift(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, x: Tensor, last: Tensor, mixes: Tensor, offsets: Tensor | None = None, starts: Tensor | None = None
    ) -> tuple[Tensor, ...]:
        B, T, C = x.shape
        J = len(mixes)
        for tensor, shape in (last, (B, C)), (mixes, (J, C)), (offsets, (J, B, T, C)), (starts, (B, T)):
            if tensor is not None and (tensor.shape != shape or J > _MAX_MIXES):
                raise shape_error(x, tensor)
        ctx.sizes = int(offsets is not None), int(starts is not None), J, B, T, C
        last, mixes = last.to(x.dtype), mixes.float()
        # The kernels never read an argument that is absent, so another tensor stands in for it.
        if offsets is None:
            offsets = mixes
        if starts is None:
            starts, zeros = mixes, last
        else:
            zeros = x.new_zeros(C)
        inputs = [tensor.contiguous() for tensor in (x, last, mixes, offsets, starts, zeros)]

        dtype = x.dtype
        if torch.is_autocast_enabled("cpu") and torch.get_autocast_dtype("cpu") is torch.bfloat16:
            dtype = torch.bfloat16
        outputs = [x.new_empty(x.shape, dtype=dtype) for _ in range(J)]
        _token_shift(B * T, J * x.numel(), *inputs, _pad_outputs(outputs), *ctx.sizes)
        ctx.save_for_backward(*inputs)
        return tuple(outputs)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, *dys: Tensor) -> tuple[Tensor | None, ...]:
        inputs = ctx.saved_tensors
        x, last, _, offsets, _, _ = inputs
        has_offsets, _, J, B, T, C = ctx.sizes
        dx, dlast, doffsets = torch.empty_like(x), torch.zeros_like(last), torch.empty_like(offsets)
        dmixes = per_thread(x, J, C).zero_()
        given = _pad_outputs([dy.contiguous() for dy in dys])
        _token_shift_backward(B * T, J * x.numel(), *inputs, given, dx, dlast, dmixes, doffsets, *ctx.sizes)
        return dx, dlast, dmixes.sum(0), doffsets if has_offsets else None, None


# Gates, which treat each channel alone. The squared ReLU's task is one vector.


@Kernel
def _squared_relu(thread: int, begin: int, end: int, arguments: Arguments) -> None:
    x, y = arguments[0]
    for i in range(begin * LANES, end * LANES, LANES):
        y[i] = if_less(x[i], 0.0, 0.0, x[i] * x[i])


@Kernel
def _squared_relu_backward(thread: int, begin: int, end: int, arguments: Arguments) -> None:
    y, dy, dx = arguments[0]
    for i in range(begin * LANES, end * LANES, LANES):
        dx[i] = 2.0 * sqrt(y[i]) * dy[i]


class _SquaredReLU(torch.autograd.Function):
    """Saves its output, which the next layer saves anyway, and not its input, the largest tensor of a block."""

    @staticmethod
    def forward(ctx: Any, x: Tensor) -> Tensor:
        y = x.new_empty(x.shape)
        _squared_relu(y.numel() // LANES, y.numel(), x.contiguous(), y)
        ctx.save_for_backward(y)
        return y

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, dy: Tensor) -> Tensor:
        (y,) = ctx.saved_tensors
        dx = torch.empty_like(y)
        _squared_relu_backward(y.numel() // LANES, y.numel(), y, dy.contiguous(), dx)
        return dx


@Kernel
def _sigmoid_gate(thread: int, begin: int, end: int, arguments: Arguments) -> None:
    (x, gate), (y,), C, _ = arguments[0]
    for i in range(begin * C, end * C, LANES):
        y[i] = x[i] * sigmoid(gate[i])


@Kernel
def _sigmoid_gate_backward(thread: int, begin: int, end: int, arguments: Arguments) -> None:
    (x, gate), (dy,), (dx, dgate), C, _ = arguments[0]
    for i in range(begin * C, end * C, LANES):
        sig = sigmoid(gate[i])
        dx[i], dgate[i] = dy[i] * sig, dy[i] * x[i] * sig * (1.0 - sig)


@Kernel
def _value_residual(thread: int, begin: int, end: int, arguments: Arguments) -> None:
    (v, first, gate, v0), (y,), C, _ = arguments[0]
    for row in range(begin * C, end * C, C):
        for c in range(0, C, LANES):
            i = row + c
            y[i] = v[i] + (first[i] - v[i]) * sigmoid(v0[c] + gate[i])


@Kernel
def _value_residual_backward(thread: int, begin: int, end: int, arguments: Arguments) -> None:
    (v, first, gate, v0), (dy,), (dv, dfirst, dgate, dv0), C, _ = arguments[0]
    for row in range(begin * C, end * C, C):
        for c in range(0, C, LANES):
            i = row + c
            sig = sigmoid(v0[c] + gate[i])
            dv[i], dfirst[i] = dy[i] * (1.0 - sig), dy[i] * sig
            dgate[i] = dy[i] * (first[i] - v[i]) * sig * (1.0 - sig)
            dv0[thread * C + c] += dgate[i]


@Kernel
def _wkv6_log_decay(thread: int, begin: int, end: int, arguments: Arguments) -> None:
    (w, w0), (y,), C, _ = arguments[0]
    for row in range(begin * C, end * C, C):
        for c in range(0, C, LANES):
            y[row + c] = 0.0 - exp(w0[c] + w[row + c])


@Kernel
def _wkv6_log_decay_backward(thread: int, begin: int, end: int, arguments: Arguments) -> None:
    (w, w0), (dy,), (dw, dw0), C, _ = arguments[0]
    for row in range(begin * C, end * C, C):
        for c in range(0, C, LANES):
            gradient = 0.0 - dy[row + c] * exp(w0[c] + w[row + c])
            dw[row + c] = gradient
            dw0[thread * C + c] += gradient


# Functions that sum over each head. Activations are [B, T, H, N], and parameters have C = H × N elements.
# `dungated` is the gradient of the output before its gate.


@inline
def _moments(y: Pointer, N: int) -> tuple[Vector, Vector]:
    """A head's mean, and the reciprocal of its standard deviation."""
    mean, squares, inverse_N = zero(), zero(), 1 / N
    for n in range(0, N, LANES):
        mean += y[n]
    mean = sum_lanes(mean) * inverse_N
    for n in range(0, N, LANES):
        squares += (y[n] - mean) * (y[n] - mean)
    return mean, 1.0 / sqrt(sum_lanes(squares) * inverse_N + HEAD_NORM_EPS)


@inline
def _norm_backward(dy: Pointer, y: Pointer, mean: Vector, scale: Vector, N: int) -> None:
    """Turn the gradient of a normalised head into that of y, in place."""
    level, slope, inverse_N = zero(), zero(), 1 / N
    for n in range(0, N, LANES):
        level += dy[n]
        slope += dy[n] * (y[n] - mean)
    level, slope = sum_lanes(level) * inverse_N, sum_lanes(slope) * inverse_N * scale * scale
    for n in range(0, N, LANES):
        dy[n] = (dy[n] - level - (y[n] - mean) * slope) * scale


@inline
def _dot3(a: Pointer, b: Pointer, c: Pointer, N: int) -> Vector:
    """The sum of a × b × c over one head."""
    products = zero()
    for n in range(0, N, LANES):
        products += a[n] * b[n] * c[n]
    return sum_lanes(products)


@inline
def _key_length(k: Pointer, k_k: Pointer, N: int) -> Vector:
    """The Euclidean length of k × k_k over one head."""
    squares = zero()
    for n in range(0, N, LANES):
        squares += (k[n] * k_k[n]) * (k[n] * k_k[n])
    return sqrt(sum_lanes(squares))


@Kernel
def _wkv6_output(thread: int, begin: int, end: int, arguments: Arguments) -> None:
    (y, gate, weight, bias), (out,), C, N = arguments[0]
    for row in range(begin * C, end * C, C):
        for head in range(0, C, N):
            mean, scale = _moments(y + (row + head), N)
            for c in range(head, head + N, LANES):
                i = row + c
                out[i] = ((y[i] - mean) * scale * weight[c] + bias[c]) * gate[i] * sigmoid(gate[i])


@Kernel
def _wkv6_output_backward(thread: int, begin: int, end: int, arguments: Arguments) -> None:
    (y, gate, weight, bias), (dout,), (dy, dgate, dweight, dbias), C, N = arguments[0]
    for row in range(begin * C, end * C, C):
        for head in range(0, C, N):
            mean, scale = _moments(y + (row + head), N)
            for c in range(head, head + N, LANES):
                i = row + c
                normal, sig = (y[i] - mean) * scale, sigmoid(gate[i])
                dungated = dout[i] * gate[i] * sig
                dgate[i] = dout[i] * (normal * weight[c] + bias[c]) * sig * (1.0 + gate[i] * (1.0 - sig))
                dy[i] = dungated * weight[c]
                dweight[thread * C + c] += dungated * normal
                dbias[thread * C + c] += dungated
            _norm_backward(dy + (row + head), y + (row + head), mean, scale, N)


@Kernel
def _wkv7_output(thread: int, begin: int, end: int, arguments: Arguments) -> None:
    (y, gate, r, k, v, r_k, weight, bias), (out,), C, N = arguments[0]
    for row in range(begin * C, end * C, C):
        for head in range(0, C, N):
            mean, scale = _moments(y + (row + head), N)
            bonus = _dot3(r + (row + head), k + (row + head), r_k + head, N)
            for c in range(head, head + N, LANES):
                i = row + c
                out[i] = ((y[i] - mean) * scale * weight[c] + bias[c] + bonus * v[i]) * gate[i]


@Kernel
def _wkv7_output_backward(thread: int, begin: int, end: int, arguments: Arguments) -> None:
    (y, gate, r, k, v, r_k, weight, bias), (dout,), (dy, dgate, dr, dk, dv, dr_k, dweight, dbias), C, N = arguments[0]
    for row in range(begin * C, end * C, C):
        for head in range(0, C, N):
            at = row + head
            mean, scale = _moments(y + at, N)
            bonus, dbonus = _dot3(r + at, k + at, r_k + head, N), _dot3(dout + at, gate + at, v + at, N)
            for c in range(head, head + N, LANES):
                i = row + c
                normal, dungated = (y[i] - mean) * scale, dout[i] * gate[i]
                dgate[i] = dout[i] * (normal * weight[c] + bias[c] + bonus * v[i])
                dy[i], dv[i] = dungated * weight[c], dungated * bonus
                dr[i], dk[i] = dbonus * k[i] * r_k[c], dbonus * r[i] * r_k[c]
                dr_k[thread * C + c] += dbonus * r[i] * k[i]
                dweight[thread * C + c] += dungated * normal
                dbias[thread * C + c] += dungated
            _norm_backward(dy + at, y + at, mean, scale, N)


@Kernel
def _wkv7_inputs(thread: int, begin: int, end: int, arguments: Arguments) -> None:
    (w, k, a, w0, a0, k_k, k_a), (log_decay, key, minus_kappa, b), C, N = arguments[0]
    for row in range(begin * C, end * C, C):
        for head in range(0, C, N):
            length = _key_length(k + (row + head), k_k + head, N)
            scale = 1.0 / if_less(length, KEY_NORM_EPS, KEY_NORM_EPS, length)
            for c in range(head, head + N, LANES):
                i = row + c
                rate, kappa = sigmoid(a0[c] + a[i]), k[i] * k_k[c] * scale
                log_decay[i] = MIN_LOG_DECAY * sigmoid(w0[c] + w[i])
                key[i], minus_kappa[i], b[i] = k[i] * (1.0 + (rate - 1.0) * k_a[c]), 0.0 - kappa, kappa * rate


@Kernel
def _wkv7_inputs_backward(thread: int, begin: int, end: int, arguments: Arguments) -> None:
    (w, k, a, w0, a0, k_k, k_a), grads, (dw, dk, da, dw0, da0, dk_k, dk_a), C, N = arguments[0]
    dlog_decay, dkey, dminus_kappa, db = grads
    for row in range(begin * C, end * C, C):
        for head in range(0, C, N):
            length = _key_length(k + (row + head), k_k + head, N)
            scale, radial = 1.0 / if_less(length, KEY_NORM_EPS, KEY_NORM_EPS, length), zero()
            for c in range(head, head + N, LANES):
                i = row + c
                sig, rate, kappa = sigmoid(w0[c] + w[i]), sigmoid(a0[c] + a[i]), k[i] * k_k[c] * scale
                dw[i] = dlog_decay[i] * MIN_LOG_DECAY * sig * (1.0 - sig)
                da[i] = (db[i] * kappa + dkey[i] * k[i] * k_a[c]) * rate * (1.0 - rate)
                dk[i] = dkey[i] * (1.0 + (rate - 1.0) * k_a[c])
                dw0[thread * C + c] += dw[i]
                da0[thread * C + c] += da[i]
                dk_a[thread * C + c] += dkey[i] * k[i] * (rate - 1.0)
                radial += (db[i] * rate - dminus_kappa[i]) * kappa
            radial = if_less(length, KEY_NORM_EPS, 0.0, sum_lanes(radial))  # A change of length does not move kappa.
            for c in range(head, head + N, LANES):
                i = row + c
                dkappa = db[i] * sigmoid(a0[c] + a[i]) - dminus_kappa[i]
                dscaled = (dkappa - radial * k[i] * k_k[c] * scale) * scale
                dk[i] += dscaled * k_k[c]
                dk_k[thread * C + c] += dscaled * k[i]


token_shift = fast_apply(_TokenShift)
squared_relu = fast_apply(_SquaredReLU)
sigmoid_gate = tokenwise(_sigmoid_gate, _sigmoid_gate_backward)
value_residual = tokenwise(_value_residual, _value_residual_backward, parameters=1)
wkv6_output = tokenwise(_wkv6_output, _wkv6_output_backward, parameters=2)
wkv7_output = tokenwise(_wkv7_output, _wkv7_output_backward, parameters=3)
# The recurrence reads float32, so these outputs skip a rounding and a conversion.
wkv6_log_decay = tokenwise(_wkv6_log_decay, _wkv6_log_decay_backward, parameters=1, dtype=torch.float32)
wkv7_inputs = tokenwise(_wkv7_inputs, _wkv7_inputs_backward, outputs=4, parameters=4, dtype=torch.float32)

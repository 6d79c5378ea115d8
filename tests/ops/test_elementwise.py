"""Each fused kernel against its naive version in float64."""

from functools import partial

import pytest
import torch

from lm_modules.ops import elementwise

from .accuracy import assert_kernel_matches, outputs_and_gradients

pytestmark = pytest.mark.usefixtures("four_threads")

B, T, H, N = 3, 37, 3, 64
C, FLAT, HEADS = H * N, (B, T, H * N), (B, T, H, N)
STARTS = (torch.arange(B * T).view(B, T) % 9 < 2).float()  # Row 1 opens with one, and row 2 does not.
CASES = {
    "token_shift": (lambda *x: elementwise.token_shift(*x, None), [FLAT, (B, C), (6, C)]),
    "token_shift of one token": (lambda *x: elementwise.token_shift(*x, None), [(B, 1, C), (B, C), (1, C)]),
    "token_shift with offsets": (elementwise.token_shift, [FLAT, (B, C), (5, C), (5, *FLAT)]),
    "token_shift of documents": (
        lambda *x: elementwise.token_shift(*x, STARTS),
        [FLAT, (B, C), (5, C), (5, *FLAT)],
    ),
    "squared_relu": (elementwise.squared_relu, [FLAT]),
    "sigmoid_gate": (elementwise.sigmoid_gate, [FLAT] * 2),
    "value_residual": (elementwise.value_residual, [FLAT] * 3 + [(1, 1, C)]),
    "wkv6_log_decay": (lambda w, w0: elementwise.wkv6_log_decay(w.clamp(max=3), w0), [FLAT, (1, 1, C)]),
    "wkv7_inputs": (elementwise.wkv7_inputs, [HEADS] * 3 + [(1, 1, C)] * 4),
    "wkv6_output": (elementwise.wkv6_output, [HEADS, FLAT, (C,), (C,)]),
    "wkv7_output": (elementwise.wkv7_output, [HEADS, FLAT, HEADS, HEADS, HEADS, (H, N), (C,), (C,)]),
    "rms_norm": (partial(elementwise.rms_norm, eps=0.01), [FLAT, (C,)]),
    "swiglu": (elementwise.swiglu, [FLAT] * 2),
}


@pytest.mark.parametrize("name", CASES)
@pytest.mark.parametrize("scale", [0, 1e-3, 1, 100])
def test_kernels_match_their_naive_versions(name, scale):
    function, shapes = CASES[name]
    inputs = [torch.randn(shape) * (scale if shape[0] == B and shape[1] == T else 1) for shape in shapes]
    assert_kernel_matches(function, function, inputs)


@pytest.mark.slow
@pytest.mark.parametrize("name", CASES)
def test_kernels_take_bfloat16_activations_beside_float32_parameters(name):
    function, shapes = CASES[name]
    inputs = [torch.randn(shape).to(torch.bfloat16 if shape[-3:] in (FLAT, HEADS[1:]) else None) for shape in shapes]
    assert_kernel_matches(function, function, inputs, torch.finfo(torch.bfloat16).eps)


def test_under_autocast_a_token_shift_is_rounded_as_torch_rounds():
    x = torch.randn(1, 500, 32)
    x[0, :, 0] = (torch.arange(500) + 256).float()  # Ties.
    x[0, -1, 1:3] = torch.tensor([0x7FFFFFFF, 0x7F7FFFFF], dtype=torch.int32).view(torch.float32)  # NaN; the largest.
    with torch.autocast("cpu", torch.bfloat16):
        (y,) = elementwise.token_shift(x, torch.zeros(1, 32), torch.zeros(1, 32), None)
    torch.testing.assert_close(y, x.bfloat16(), rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("size", [32, 64, 96, 128])
@pytest.mark.parametrize("rows", [1, B], ids=["shared positions", "positions for each row"])
def test_rope_is_a_product_of_complex_numbers(size, rows):
    angle = torch.randn(rows * T, 1, size // 2)
    both = torch.cat([-angle, angle], -1)

    def definition(x):
        rotated = torch.complex(*x.chunk(2, -1)) * (1j * angle.view(rows, T, 1, -1)).exp()
        return torch.cat([rotated.real, rotated.imag], -1)

    x = torch.randn(B, T, H, size)
    ours = outputs_and_gradients(lambda x: elementwise.apply_rope(x, both.cos(), both.sin()), [x])
    torch.testing.assert_close(ours, outputs_and_gradients(definition, [x]))


def test_the_sigmoid_is_accurate_everywhere():
    gate = torch.linspace(-85, 100, 2**16).view(-1, 32)
    ours = elementwise.sigmoid_gate(torch.ones_like(gate), gate)
    torch.testing.assert_close(ours.double(), gate.double().sigmoid(), rtol=3e-7, atol=0)
    gate = torch.tensor([-torch.inf, torch.inf, torch.nan, -1e38]).repeat(8)
    torch.testing.assert_close(elementwise.sigmoid_gate(torch.ones(32), gate), gate.sigmoid(), equal_nan=True)


def test_kernels_leave_torchs_denormal_numbers_alone():
    elementwise.squared_relu(torch.ones(2**17))
    assert (torch.full((2**17,), 2e-38) / 8).view(torch.int32).all()


@pytest.mark.parametrize("name", ["token_shift with offsets", "sigmoid_gate", "wkv7_inputs", "wkv7_output"])
def test_a_kernel_never_reads_past_a_tensor(name):
    function, shapes = CASES[name]
    for short in range(1, len(shapes)):
        inputs = [
            torch.randn(*shape[:-1], shape[-1] // (2 if index == short else 1)) for index, shape in enumerate(shapes)
        ]
        with pytest.raises(ValueError, match="do not belong"):
            function(*inputs)

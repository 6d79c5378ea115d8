"""Each fused kernel against its definition in float64."""

from functools import partial

import pytest
import torch

from lm_modules.ops import elementwise

B, T, H, N = 3, 37, 3, 64
C, FLAT, HEADS = H * N, (B, T, H * N), (B, T, H, N)
STARTS = (torch.arange(B * T).view(B, T) % 9 < 2).float()  # Row 1 opens with one, and row 2 does not.
CASES = {
    "blend": (lambda *x: elementwise.blend(*x, None), [FLAT, (B, C), (6, C)]),
    "blend of one token": (lambda *x: elementwise.blend(*x, None), [(B, 1, C), (B, C), (1, C)]),
    "blend with offsets": (elementwise.blend, [FLAT, (B, C), (5, C), (5, *FLAT)]),
    "blend of documents": (
        lambda *x: elementwise.blend(*x, STARTS),
        [FLAT, (B, C), (5, C), (5, *FLAT)],
    ),
    "squared_relu": (elementwise.squared_relu, [FLAT]),
    "sigmoid_gate": (elementwise.sigmoid_gate, [FLAT] * 2),
    "mix_values7": (elementwise.mix_values7, [FLAT] * 3 + [(1, 1, C)]),
    "inputs7": (elementwise.inputs7, [HEADS] * 3 + [(1, 1, C)] * 4),
    "output6": (elementwise.output6, [HEADS, FLAT, (C,), (C,)]),
    "output7": (elementwise.output7, [HEADS, FLAT, HEADS, HEADS, HEADS, (H, N), (C,), (C,)]),
    "rms_norm": (partial(elementwise.rms_norm, eps=0.01), [FLAT, (C,)]),
    "silu_gate": (elementwise.silu_gate, [FLAT] * 2),
}


@pytest.fixture(autouse=True)
def four_threads():
    """Their ranges end in the middle of a sequence."""
    torch.manual_seed(0)
    threads = torch.get_num_threads()
    torch.set_num_threads(4)
    yield
    torch.set_num_threads(threads)


def results(function, inputs):
    leaves = [x.detach().requires_grad_() for x in inputs]
    outputs = function(*leaves)
    outputs = outputs if isinstance(outputs, tuple) else (outputs,)
    generator = torch.Generator().manual_seed(1)
    grads = [torch.randn(y.mT.shape, generator=generator).mT.to(y.dtype) for y in outputs]
    return [*outputs, *torch.autograd.grad(outputs, leaves, grads)]


def assert_matches(function, definition, inputs, limit=1e-5):
    ours, wanted = results(function, inputs), results(definition, [x.double() for x in inputs])
    assert isinstance(ours[0].grad_fn, torch.autograd.function.BackwardCFunction), "the kernel did not run"
    for index, (x, y) in enumerate(zip(ours, wanted, strict=True)):
        assert x.shape == y.shape
        assert (x - y).norm() <= limit * y.norm(), index


@pytest.mark.parametrize("name", CASES)
@pytest.mark.parametrize("scale", [0, 1e-3, 1, 100])
def test_kernels_match_their_definitions(name, scale):
    function, shapes = CASES[name]
    inputs = [torch.randn(shape) * (scale if shape[0] == B and shape[1] == T else 1) for shape in shapes]
    assert_matches(function, function, inputs)


@pytest.mark.slow
@pytest.mark.parametrize("name", CASES)
def test_kernels_take_bfloat16_activations_beside_float32_parameters(name):
    function, shapes = CASES[name]
    inputs = [torch.randn(shape).to(torch.bfloat16 if shape[-3:] in (FLAT, HEADS[1:]) else None) for shape in shapes]
    assert_matches(function, function, inputs, torch.finfo(torch.bfloat16).eps)


def test_under_autocast_a_blend_is_rounded_as_torch_rounds():
    x = torch.randn(1, 500, 32)
    x[0, :, 0] = (torch.arange(500) + 256).float()  # Ties.
    x[0, -1, 1:3] = torch.tensor([0x7FFFFFFF, 0x7F7FFFFF], dtype=torch.int32).view(torch.float32)  # NaN; the largest.
    with torch.autocast("cpu", torch.bfloat16):
        (y,) = elementwise.blend(x, torch.zeros(1, 32), torch.zeros(1, 32), None)
    torch.testing.assert_close(y, x.bfloat16(), rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("size", [32, 64, 96, 128])
def test_rotation_is_a_product_of_complex_numbers(size):
    angle = torch.randn(T, 1, size // 2)
    both = torch.cat([-angle, angle], -1)

    def definition(x):
        return torch.cat(torch.view_as_real(torch.complex(*x.chunk(2, -1)) * (1j * angle).exp()).unbind(-1), -1)

    x = torch.randn(B, T, H, size)
    ours = results(lambda x: elementwise.rotate(x, both.cos(), both.sin()), [x])
    torch.testing.assert_close(ours, results(definition, [x]))


def test_the_sigmoid_is_accurate_everywhere():
    gate = torch.linspace(-85, 100, 2**16).view(-1, 32)
    ours = elementwise.sigmoid_gate(torch.ones_like(gate), gate)
    torch.testing.assert_close(ours.double(), gate.double().sigmoid(), rtol=3e-7, atol=0)
    gate = torch.tensor([-torch.inf, torch.inf, torch.nan, -1e38]).repeat(8)
    torch.testing.assert_close(elementwise.sigmoid_gate(torch.ones(32), gate), gate.sigmoid(), equal_nan=True)


def test_kernels_leave_torchs_denormal_numbers_alone():
    elementwise.squared_relu(torch.ones(2**17))
    assert (torch.full((2**17,), 2e-38) / 8).view(torch.int32).all()


@pytest.mark.parametrize("name", ["blend with offsets", "sigmoid_gate", "inputs7", "output7"])
def test_a_kernel_never_reads_past_a_tensor(name):
    function, shapes = CASES[name]
    for short in range(1, len(shapes)):
        inputs = [
            torch.randn(*shape[:-1], shape[-1] // (2 if index == short else 1)) for index, shape in enumerate(shapes)
        ]
        with pytest.raises(ValueError, match="do not belong"):
            function(*inputs)

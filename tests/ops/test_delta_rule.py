"""The gated delta rule and its convolution, against their formulas in float64 and against fla-core's naive version."""

import pytest
import torch
import torch.nn.functional as F

from lm_modules.ops import delta_rule, elementwise

from .accuracy import assert_kernel_matches, outputs_and_gradients

on_cuda = [pytest.mark.gpu, pytest.mark.standin]


def make_inputs(length=37, key_heads=2, key_size=16, heads=4, value_size=16):
    """The decays range from none to all, and some tokens start a document."""
    generator = torch.Generator().manual_seed(0)

    def normal(*shape):
        return torch.randn(shape, generator=generator)

    g = -(2 * normal(2, length, heads) - 2).exp()
    g[0, 5:7], g[1, 20:21] = delta_rule.FORGET, delta_rule.FORGET
    q, k = normal(2, 2, length, key_heads, key_size)
    v, beta = normal(2, length, heads, value_size), normal(2, length, heads).sigmoid()
    return [q, k, v, g, beta, normal(2, heads, value_size, key_size)]


def largest_error(function, inputs):
    wanted = outputs_and_gradients(delta_rule.naive_gated_delta_rule, [x.double() for x in inputs])
    found = outputs_and_gradients(function, inputs)
    return max(((x - y).norm() / y.norm()).item() for x, y in zip(found, wanted, strict=True))


@pytest.mark.filterwarnings("ignore")
def test_the_naive_version_is_that_of_fla_core():
    from fla.ops.gated_delta_rule.naive import naive_recurrent_gated_delta_rule

    q, k, v, g, beta, state = make_inputs(key_heads=4, value_size=8)
    units = F.normalize(q, dim=-1), F.normalize(k, dim=-1)
    y, last = naive_recurrent_gated_delta_rule(
        *units, v, beta=beta, g=g, initial_state=state.mT, output_final_state=True
    )
    torch.testing.assert_close(delta_rule.naive_gated_delta_rule(q, k, v, g, beta, state), (y, last.mT))


@pytest.mark.parametrize("backend", ["cpu", "chunked"])
@pytest.mark.parametrize("shape", [{}, {"length": 1}, {"length": 80, "key_size": 40}, {"value_size": 24}], ids=str)
def test_backends(backend, shape):
    assert largest_error(lambda *inputs: delta_rule.run_on(backend, *inputs), make_inputs(**shape)) < 1e-5


@pytest.mark.parametrize("dtype", [pytest.param(dtype, marks=on_cuda) for dtype in (torch.float32, torch.bfloat16)])
def test_on_cuda(dtype):
    def on_device(*inputs):
        return tuple(x.cpu() for x in delta_rule.gated_delta_rule(*(x.cuda() for x in inputs)))

    q, k, v, *others = make_inputs(150, key_size=64, value_size=64)
    error = largest_error(on_device, [q.to(dtype), k.to(dtype), v.to(dtype), *others])
    assert error < (1e-4 if dtype == torch.float32 else 2e-2)


def test_a_wrong_kernel_fails_its_check_on_first_use(monkeypatch):
    def without_decay(q, k, v, g, beta, state, recurrent):
        return delta_rule.naive_gated_delta_rule(q, k, v, 0 * g, beta, state)

    monkeypatch.setattr(delta_rule.wkv_fla, "run_delta_rule", without_decay)
    for backend in "fla", "recurrent":
        with pytest.warns(UserWarning, match="gated delta rule is not usable.*differ"):
            assert not delta_rule.is_usable.__wrapped__(backend, torch.device("cpu"), torch.float32, (1, 8, 2, 8))


@pytest.mark.parametrize(("size", "width"), [(4, 32), (1, 64), (3, 288)])
def test_the_convolutions_kernel(size, width):
    torch.manual_seed(0)
    positions = torch.cat((torch.arange(2, 5), torch.arange(1), torch.arange(7))).repeat(3, 1)
    reach = (positions[..., None] >= torch.arange(size - 1, -1, -1)).float()
    inputs = [torch.randn(3, size + 10, width), torch.randn(size, width)]
    naive = elementwise.causal_conv_silu.__wrapped__
    assert_kernel_matches(lambda *x: elementwise.causal_conv_silu(*x, reach), lambda *x: naive(*x, reach), inputs)
    plain = F.silu(F.conv1d(inputs[0].mT, inputs[1].T[:, None], groups=width)).mT
    torch.testing.assert_close(naive(*inputs, torch.ones_like(reach)), plain)

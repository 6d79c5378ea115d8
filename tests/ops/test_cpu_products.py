"""The CPU's matrix products and attention against torch's in float64, on any processor."""

import pytest
import torch
import torch.nn.functional as F

from lm_modules.models import transformer
from lm_modules.ops import cpu, linear

from .test_elementwise import assert_matches, four_threads  # noqa: F401

pytestmark = pytest.mark.slow  # Without a cache, the kernels take some seconds to compile.


@pytest.fixture(autouse=True)
def whatever_the_processor_and_the_size(monkeypatch):
    monkeypatch.setattr(cpu, "outruns_mkl", lambda: True)
    for module, name in (linear, "_LEAST"), (linear, "_LEAST_FOR_A_ROW"), (transformer, "_LEAST_WORK"):
        monkeypatch.setattr(module, name, 1)


@pytest.mark.parametrize("bias", [False, True])
@pytest.mark.parametrize("rows", [(1, 1), (1, 3), (3, 47), (2, 300)])
@pytest.mark.parametrize(("inputs", "outputs"), [(1, 1), (64, 65), (301, 1100)])
def test_a_linear_layer(bias, rows, inputs, outputs):
    tensors = [torch.randn(inputs, *rows).permute(1, 2, 0), torch.randn(outputs, inputs), torch.randn(outputs)]
    assert_matches(linear.linear, F.linear, tensors[: 2 + bias])
    with torch.no_grad():
        torch.testing.assert_close(linear.linear(*tensors), F.linear(*tensors), atol=1e-4, rtol=1e-5)


@pytest.mark.parametrize("rows", [(1,), (3, 47)])
def test_a_weight_with_its_inputs_first(rows):
    assert_matches(linear.times, torch.matmul, [torch.randn(*rows, 300), torch.randn(300, 40)])


def test_autocast_is_left_to_torch():
    with torch.autocast("cpu", torch.bfloat16):
        assert linear.Linear(64, 64)(torch.randn(33, 64)).dtype == torch.bfloat16


@pytest.mark.parametrize("add", [False, True])
@pytest.mark.parametrize("turned", [(False, False), (False, True), (True, False), (True, True)], ids=str)
def test_a_product_touches_nothing_beside_its_tensors(add, turned):
    def amid_nans(rows, columns, turn=False):
        whole = torch.full((rows + 2, columns), torch.nan)
        inner = whole[1:-1].normal_()
        return whole, inner.view(columns, rows).T if turn else inner

    (_, a), (_, b), (whole, out) = amid_nans(37, 290, turned[0]), amid_nans(290, 45, turned[1]), amid_nans(37, 45)
    wanted = a.double() @ b.double() + (out if add else 0)
    assert linear.product(a, b, out, add) is out
    assert (out - wanted).norm() < 1e-6 * wanted.norm()
    assert whole[[0, -1]].isnan().all()


def test_shapes_that_do_not_belong_together_are_refused():
    x, weight = torch.randn(9, 32), torch.randn(5, 32)
    for given in (x, weight[:, :31].contiguous()), (x, weight, torch.randn(4)):
        with pytest.raises(ValueError, match="do not belong"):
            linear.linear(*given)
    with pytest.raises(ValueError, match="do not belong"):
        transformer.attend(torch.randn(4, 9, 2, 32), *torch.randn(2, 4, 8, 2, 32), None, 0.0)


def test_the_number_of_threads_changes_no_bit():
    a, b = torch.randn(130, 700), torch.randn(600, 700)
    on_four = linear.linear(a, b)
    torch.set_num_threads(1)
    assert torch.equal(linear.linear(a, b), on_four)


def plain_attention(query, key, value):
    key, value = (x.repeat_interleave(query.shape[2] // x.shape[2], 2) for x in (key, value))
    scores = torch.einsum("bthn,bshn->bhts", query, key) / query.shape[-1] ** 0.5
    unseen = torch.ones(scores.shape[-2:], dtype=torch.bool).triu(1)
    return torch.einsum("bhts,bshn->bthn", scores.masked_fill(unseen, -torch.inf).softmax(-1), value)


@pytest.mark.parametrize(("dtype", "limit"), [(torch.float32, 1e-5), (torch.bfloat16, 1e-2)], ids=str)
@pytest.mark.parametrize(
    ("length", "group", "size", "scale"), [(2, 1, 32, 1), (32, 1, 64, 1), (45, 3, 96, 1), (301, 2, 32, 3)]
)
def test_attention(dtype, limit, length, group, size, scale):
    inputs = [(scale * torch.randn(3, length, 2 * heads, size)).to(dtype) for heads in (group, 1, 1)]
    from lm_modules.ops.cpu.attention import causal_attention

    assert_matches(causal_attention, plain_attention, inputs, limit)
    assert torch.equal(transformer.attend(*inputs, None, 0.0), causal_attention(*inputs).flatten(2))

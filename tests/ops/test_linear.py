"""The CPU's matmul kernel against torch's own in float64, on any processor."""

import pytest
import torch
import torch.nn.functional as F

from lm_modules.ops import linear

from .accuracy import assert_kernel_matches

pytestmark = pytest.mark.slow  # Without a cache, the kernel takes some seconds to compile.


@pytest.fixture(autouse=True)
def kernel_at_any_size(slow_mkl, four_threads, monkeypatch):
    monkeypatch.setattr(linear, "_MIN_WORK", 1)
    monkeypatch.setattr(linear, "_MIN_WORK_FOR_ONE_ROW", 1)


@pytest.mark.parametrize("bias", [False, True])
@pytest.mark.parametrize("rows", [(1, 1), (1, 3), (3, 47), (2, 300)])
@pytest.mark.parametrize(("inputs", "outputs"), [(1, 1), (64, 65), (301, 1100)])
def test_a_linear_layer(bias, rows, inputs, outputs):
    tensors = [torch.randn(inputs, *rows).permute(1, 2, 0), torch.randn(outputs, inputs), torch.randn(outputs)]
    assert_kernel_matches(linear.linear, F.linear, tensors[: 2 + bias])
    with torch.no_grad():
        torch.testing.assert_close(linear.linear(*tensors), F.linear(*tensors), atol=1e-4, rtol=1e-5)


@pytest.mark.parametrize("rows", [1, 4, 5, 6, 7, 64])
def test_the_few_rows_of_a_decoding_step(rows):
    x, weight, bias = torch.randn(rows, 1, 96), torch.randn(701, 96), torch.randn(701)
    with torch.no_grad():
        assert linear._suits_decoding_kernel(x, weight)
        found = linear.linear(x, weight, bias)
        assert torch.equal(linear.linear(x[-1], weight, bias), found[-1])  # A row is free of its batch.
    wanted = F.linear(x.double(), weight.double(), bias.double())
    assert (found - wanted).norm() < 1e-6 * wanted.norm()


@pytest.mark.parametrize("rows", [(1,), (3, 47)])
@pytest.mark.parametrize("outputs", [32, 40, 96])
def test_a_weight_with_its_inputs_first(rows, outputs):
    assert_kernel_matches(linear.matmul, torch.matmul, [torch.randn(*rows, 300), torch.randn(300, outputs)])


@pytest.mark.parametrize("rows", [1, 33, 301])
@pytest.mark.parametrize(("inputs", "outputs"), [(32, 32), (32, 160), (64, 96)])
def test_stacked_products(rows, inputs, outputs):
    tensors = [torch.randn(rows, 5, inputs), torch.randn(5, inputs, outputs)]
    assert_kernel_matches(linear.stacked_matmul, lambda x, w: torch.einsum("mjk,jkn->jmn", x, w), tensors)


def test_autocast_is_left_to_torch():
    with torch.autocast("cpu", torch.bfloat16):
        assert linear.Linear(64, 64)(torch.randn(33, 64)).dtype == torch.bfloat16


@pytest.mark.parametrize("add", [False, True])
@pytest.mark.parametrize("transposed", [(False, False), (False, True), (True, False), (True, True)], ids=str)
def test_a_matmul_touches_nothing_beside_its_tensors(add, transposed):
    def amid_nans(rows, columns, transpose=False):
        whole = torch.full((rows + 2, columns), torch.nan)
        inner = whole[1:-1].normal_()
        return whole, inner.view(columns, rows).T if transpose else inner

    (_, a), (_, b) = amid_nans(37, 290, transposed[0]), amid_nans(290, 45, transposed[1])
    whole, out = amid_nans(37, 45)
    wanted = a.double() @ b.double() + (out if add else 0)
    assert linear.matmul_into(out, a, b, add) is out
    assert (out - wanted).norm() < 1e-6 * wanted.norm()
    assert whole[[0, -1]].isnan().all()


def test_shapes_that_do_not_belong_together_are_refused():
    x, weight = torch.randn(9, 32), torch.randn(5, 32)
    for given in (x, weight[:, :31].contiguous()), (x, weight, torch.randn(4)):
        with pytest.raises(ValueError, match="do not belong"):
            linear.linear(*given)


def test_the_number_of_threads_changes_no_bit():
    x, weight = torch.randn(130, 700), torch.randn(600, 700)
    on_four = linear.linear(x, weight)
    torch.set_num_threads(1)
    assert torch.equal(linear.linear(x, weight), on_four)

import pytest
import torch

from lm_modules.models import transformer


@pytest.mark.parametrize("window", [None, 50, 200])
def test_a_call_for_each_document_gives_what_the_mask_does(window):
    torch.manual_seed(0)
    positions = torch.stack([torch.cat([*map(torch.arange, row)]) for row in [(70, 1, 89), (160,)]])
    _, mask = transformer.places(positions, None, positions, window)
    assert transformer._documents(mask, 2) == (None if window == 50 else [70, 1, 89, 160])
    inputs = [torch.randn(2, 160, heads, 8, requires_grad=True) for heads in (4, 2, 2)]
    expected = torch.nn.functional.scaled_dot_product_attention(
        *(x.transpose(1, 2) for x in inputs), mask, enable_gqa=True
    )
    results = [transformer.attend(*inputs, None, 0.0, mask), expected.transpose(1, 2).flatten(2)]
    torch.testing.assert_close(
        *[(y, *torch.autograd.grad(y.square().sum(), inputs)) for y in results], atol=1e-4, rtol=0
    )

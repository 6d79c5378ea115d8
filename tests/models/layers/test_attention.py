"""Attention's mask, over packed documents and within a sliding window."""

import pytest
import torch

from lm_modules.models.layers.attention import attend, positions_and_mask


@pytest.mark.parametrize("window", [None, 50, 200])
def test_a_call_for_each_document_gives_what_the_mask_does(window):
    positions = torch.stack([torch.cat([*map(torch.arange, row)]) for row in [(70, 1, 89), (160,)]])
    _, mask = positions_and_mask(positions, None, positions, window)
    if window == 50:
        assert mask.cu_seqlens is None
    else:
        assert mask.cu_seqlens.diff().tolist() == [70, 1, 89, 160]
    inputs = [torch.randn(2, 160, heads, 8, requires_grad=True) for heads in (4, 2, 2)]
    expected = torch.nn.functional.scaled_dot_product_attention(
        *(x.transpose(1, 2) for x in inputs), mask.dense, enable_gqa=True
    )
    results = [attend(*inputs, mask, None, 0.0), expected.transpose(1, 2).flatten(2)]
    torch.testing.assert_close(
        *[(y, *torch.autograd.grad(y.square().sum(), inputs)) for y in results], atol=1e-4, rtol=0
    )

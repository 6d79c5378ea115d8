"""Attention against its naive version in float64."""

import pytest
import torch

from lm_modules.ops import attention as module
from lm_modules.ops.attention import attention, naive_attention, prefers_cu_seqlens

from .accuracy import assert_kernel_matches


@pytest.fixture
def cpu_kernel(slow_mkl, four_threads, monkeypatch):
    monkeypatch.setattr(module, "_MIN_KERNEL_WORK", 1)


@pytest.mark.slow  # Without a cache, the kernel takes some seconds to compile.
@pytest.mark.parametrize(("dtype", "limit"), [(torch.float32, 1e-5), (torch.bfloat16, 1e-2)], ids=str)
@pytest.mark.parametrize(
    ("length", "group", "size", "scale"), [(2, 1, 32, 1), (32, 1, 64, 1), (45, 3, 96, 1), (301, 2, 32, 3)]
)
def test_the_cpu_kernel(cpu_kernel, dtype, limit, length, group, size, scale):
    inputs = [(scale * torch.randn(3, length, 2 * heads, size)).to(dtype) for heads in (group, 1, 1)]
    assert_kernel_matches(attention, naive_attention, inputs, limit)


def test_the_cpu_kernel_refuses_shapes_that_do_not_belong_together(cpu_kernel):
    with pytest.raises(ValueError, match="do not belong"):
        attention(torch.randn(4, 9, 2, 32), torch.randn(4, 9, 2, 32), torch.randn(4, 8, 2, 32))


def test_cu_seqlens_and_a_mask_both_keep_documents_apart():
    torch.manual_seed(0)
    q, k, v = torch.randn(2, 6, 4, 8), torch.randn(2, 6, 2, 8), torch.randn(2, 6, 2, 8)
    spans = [(0, 0, 2), (0, 2, 6), (1, 0, 6)]  # Each document's row, start and end.
    wanted, mask = torch.empty_like(q), torch.zeros(2, 1, 6, 6, dtype=torch.bool)
    for row, start, end in spans:
        wanted[row, start:end] = naive_attention(*(x[row : row + 1, start:end] for x in (q, k, v)))[0]
        mask[row, 0, start:end, start:end] = True
    torch.testing.assert_close(attention(q, k, v, cu_seqlens=torch.tensor([0, 2, 6, 12])), wanted)
    torch.testing.assert_close(attention(q, k, v, mask=mask.tril()), wanted)


def test_one_query_sees_the_whole_kv_cache():
    q, k, v = torch.randn(3, 2, 6, 2, 8)
    torch.testing.assert_close(attention(q[:, -1:], k, v), naive_attention(q, k, v)[:, -1:])


@pytest.mark.parametrize(
    ("step", "seq_len", "device", "wanted"),
    [(64, 256, "cpu", True), (8, 256, "cpu", False), (32, 64, "cpu", False), (64, 256, "cuda", False)],
)
def test_only_long_documents_on_a_cpu_prefer_cu_seqlens(step, seq_len, device, wanted):
    assert prefers_cu_seqlens(torch.arange(0, 257, step), seq_len, torch.device(device)) is wanted

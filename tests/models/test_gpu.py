"""The layers' paths that only CUDA takes, against the same model on the CPU."""

import warnings

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from lm_modules.models.lora import UP, without_adapters
from lm_modules.ops import attention_varlen, cuda, wkv_fla

from .tiny import NETWORKS, gradients, masked_rows, noisy, packed

pytestmark = [pytest.mark.gpu, pytest.mark.standin]


class Operators(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.names = set()

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        self.names.add(op.overloadpacket.__name__)
        return op(*args, **kwargs or {})


def results(model, batch, device, dtype=None):
    """The loss, and all the gradients as one vector."""
    with torch.autocast(device, dtype, enabled=dtype is not None):
        loss = model.to(device).loss(batch.to(device)).loss
    return loss.cpu(), torch.cat([x.flatten() for x in gradients(model, loss)]).cpu()


def assert_close(ours, wanted, limit):
    for x, y in zip(ours, wanted, strict=True):
        assert (x - y).norm() <= limit * y.norm()


@pytest.mark.parametrize("name", NETWORKS)
@pytest.mark.parametrize(("dtype", "limit"), [(None, 1e-4), (torch.float16, 1e-2)], ids=["fp32", "fp16"])
def test_packed_rows(name, dtype, limit):
    model, batch = noisy(name), packed(masked_rows(6))
    wanted = results(model, batch, "cpu")
    assert_close(results(model, batch, "cuda", dtype), wanted, limit)


@pytest.mark.parametrize(("name", "is_packed"), [("llama", True), ("nanogpt", True), ("windowed", False)])
def test_documents_and_windows_take_the_variable_length_kernel(name, is_packed):
    model, batch = noisy(name), packed(masked_rows(6))
    if not is_packed:
        batch = type(batch)(batch.inputs.clone(), batch.targets)
    wanted = results(model, batch, "cpu")
    assert_close(results(model, batch, "cuda", torch.bfloat16), wanted, 3e-2)
    with Operators() as operators:
        results(model, batch, "cuda", torch.bfloat16)
    assert {"_varlen_attn", "_varlen_attn_backward"} <= operators.names


def test_a_kernel_that_lets_documents_see_each_other_is_refused(monkeypatch):
    def leaking(q, k, v, cu_seqlens, longest, window):
        return attention_varlen.naive_attention(q, k, v, window)

    monkeypatch.setattr(attention_varlen, "varlen_attention", leaking)
    monkeypatch.setattr(attention_varlen, "_check", attention_varlen._check.__wrapped__)
    model, batch = noisy("llama"), packed(masked_rows(6))
    wanted = results(model, batch, "cpu")
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        assert_close(results(model, batch, "cuda", torch.float16), wanted, 1e-2)
    assert "Variable-length attention is not usable" in str(caught[0].message)


def test_a_t4_repeats_grouped_heads_and_runs_rwkv_in_float32(monkeypatch):
    monkeypatch.setattr(cuda, "is_ampere_or_later", lambda device: False)
    attention, heads = torch.nn.functional.scaled_dot_product_attention, []

    def spy(q, k, *others, **options):
        heads.append((q.shape[1], k.shape[1]))
        return attention(q, k, *others, **options)

    monkeypatch.setattr(torch.nn.functional, "scaled_dot_product_attention", spy)
    batch = packed(masked_rows(6))
    for rows in batch, type(batch)(batch.inputs.clone(), batch.targets):
        results(noisy("llama"), rows, "cuda", torch.float16)
    assert heads == [(2, 2)] * 4
    assert wkv_fla.kernel_dtype(torch.zeros(1, dtype=torch.bfloat16, device="cuda")) == torch.float32


@pytest.mark.parametrize("name", ["windowed", "nanogpt", "rwkv7", "qwen35"])
@pytest.mark.parametrize(("dtype", "limit"), [(None, 1e-4), (torch.float16, 1e-2)], ids=["fp32", "fp16"])
def test_the_fused_adapters(name, dtype, limit):
    model, batch = noisy(name, lora_rank=3, lora_alpha=5), packed(masked_rows(6))
    assert all(weight.any() for key, weight in model.named_parameters() if key.endswith(UP))
    wanted = results(model, batch, "cpu")
    with without_adapters(model.network):
        frozen = results(model, batch, "cpu")[0]
    assert_close(results(model, batch, "cuda", dtype), wanted, limit)
    with without_adapters(model.network), Operators() as operators:
        assert_close(results(model, batch, "cuda", dtype)[:1], [frozen], limit)
    assert "addmm_" in operators.names

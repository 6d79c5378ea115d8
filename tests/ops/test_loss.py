import pytest
import torch
import torch.nn.functional as F
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from lm_modules.ops import loss

VOCAB = 501


@pytest.fixture(autouse=True)
def chunks_of_ten_rows(monkeypatch):
    monkeypatch.setattr(loss, "CPU_CHUNK", 10 * VOCAB)
    monkeypatch.setattr(loss, "ACCELERATOR_CHUNK", 10 * VOCAB)


def example(device="cpu"):
    torch.manual_seed(0)
    targets = torch.randint(VOCAB, (3, 19))
    targets[1], targets[2, :5] = -100, -100  # A whole chunk, and a part of one.
    hidden, weight = torch.randn(3, 19, 8, device=device), torch.randn(VOCAB, 8, device=device)
    return hidden.requires_grad_(), weight.requires_grad_(), targets.to(device)


def wanted(hidden, weight, targets, penalty, scale):
    logits = (hidden.double() @ weight.double().T)[targets != -100]
    value = F.cross_entropy(logits, targets[targets != -100], reduction="sum")
    return value, *torch.autograd.grad(scale * (value + penalty * logits.amax(1).square().sum()), (hidden, weight))


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=[pytest.mark.gpu, pytest.mark.standin])])
@pytest.mark.parametrize("penalty", [0, 0.05])
@pytest.mark.parametrize(("dtype", "limit"), [(torch.float32, 1e-6), (torch.bfloat16, 2e-2), (torch.float16, 3e-3)])
@pytest.mark.parametrize("autocast", [True, False])
def test_value_and_gradients(device, penalty, dtype, limit, autocast):
    hidden, weight, targets = example(device)
    with torch.autocast(device, dtype, enabled=True) if autocast and dtype != torch.float32 else torch.enable_grad():
        inputs = (hidden, weight) if autocast else (hidden.to(dtype), weight.to(dtype))
        value = loss.linear_cross_entropy(inputs[0], loss.HeadWeights(inputs[1]), targets, penalty)
    assert value.dtype == torch.float32
    ours = value, *torch.autograd.grad(0.3 * value, (hidden, weight))
    for x, y in zip(ours, wanted(hidden, weight, targets, penalty, 0.3), strict=True):
        assert (x - y).norm() <= limit * y.norm()
    assert not ours[1][targets == -100].any()


@pytest.mark.slow
def test_on_the_cpus_matmul_kernel(slow_mkl, monkeypatch):
    monkeypatch.setattr("lm_modules.ops.linear._MIN_WORK", 1)
    test_value_and_gradients("cpu", 0.05, torch.float32, 1e-6, autocast=False)


@pytest.mark.parametrize("frozen", [0, 1])
def test_either_input_may_be_frozen(frozen):
    *inputs, targets = example()
    grad = wanted(*inputs, targets, 0.05, 1)[2 - frozen]
    inputs[frozen].requires_grad_(False)
    loss.linear_cross_entropy(inputs[0], loss.HeadWeights(inputs[1]), targets, 0.05).backward()
    torch.testing.assert_close(inputs[1 - frozen].grad, grad, atol=1e-4, rtol=1e-5)


def test_a_batch_without_targets_gives_zeros():
    hidden, weight, targets = example()
    value = loss.linear_cross_entropy(hidden, loss.HeadWeights(weight), torch.full_like(targets, -100), 0.05)
    assert not any(x.any() for x in (value, *torch.autograd.grad(value, (hidden, weight))))


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=[pytest.mark.gpu, pytest.mark.standin])])
@pytest.mark.parametrize(("dtype", "limit"), [(torch.float32, 1e-6), (torch.bfloat16, 2e-2), (torch.float16, 3e-3)])
def test_each_tokens_loss_takes_its_own_weight_in_the_gradient(device, dtype, limit):
    hidden, weight, targets = example(device)
    ids, values = torch.tensor([3, 500], device=device), torch.randn(2, 8, device=device, requires_grad=True)
    weights, leaves = torch.randn(targets.shape, device=device), (hidden, weight, values)
    with torch.autocast(device, dtype, enabled=dtype != torch.float32):
        losses, _ = loss.linear_token_losses(hidden, loss.HeadWeights(weight, loss.RowChanges(ids, values)), targets)
    logits = hidden.double() @ weight.double().index_add(0, ids, values.double()).T
    exact = F.cross_entropy(logits.mT, targets, reduction="none")
    ours, theirs = ((x, *torch.autograd.grad((x * weights).sum(), leaves)) for x in (losses, exact))
    for x, y in zip(ours[:3], theirs[:3], strict=True):
        assert (x - y).norm() <= limit * y.norm()
    assert (ours[3] - theirs[3]).norm() <= limit * theirs[2].norm()  # They are two rows of the head's gradient.
    torch.testing.assert_close(ours[3], ours[2][ids], atol=1e-5, rtol=max(limit, 1e-5))


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=[pytest.mark.gpu, pytest.mark.standin])])
@pytest.mark.parametrize(("dtype", "limit"), [(torch.float32, 1e-6), (torch.bfloat16, 2e-2)])
@pytest.mark.parametrize("per_token", [False, True])
def test_a_bias_and_a_cap(device, dtype, limit, per_token):
    hidden, weight, targets = example(device)
    bias = torch.randn(VOCAB, device=device, requires_grad=True)
    head = loss.HeadWeights(weight, bias=bias, softcap=4.0)
    with torch.autocast(device, dtype, enabled=dtype != torch.float32):
        function = loss.linear_token_losses if per_token else lambda *given: [loss.linear_cross_entropy(*given)]
        value = function(hidden, head, targets)[0].sum()
    logits = 4 * torch.tanh((hidden.double() @ weight.double().T + bias) / 4)
    exact = F.cross_entropy(logits.mT, targets, reduction="sum")
    ours, theirs = ((x, *torch.autograd.grad(x, (hidden, weight, bias))) for x in (value, exact))
    for x, y in zip(ours, theirs, strict=True):
        assert (x - y).norm() <= limit * y.norm()


@torch.no_grad()
def test_scores():
    hidden, weight, targets = example()
    value, predictions = loss.linear_token_losses(hidden, loss.HeadWeights(weight), targets)
    logits = hidden @ weight.T
    torch.testing.assert_close(value, F.cross_entropy(logits.mT, targets, reduction="none"))
    assert torch.equal(predictions, logits.argmax(-1).where(targets != -100, -100))


@torch.no_grad()
@pytest.mark.parametrize("keep", [0, 20, 57], ids=["none", "some", "all"])
def test_scored_places_that_are_given_change_nothing(keep):
    hidden, weight, targets = example()
    scored = torch.randperm(57)[:keep].sort().values
    targets = torch.full((57,), -100).index_fill(0, scored, 7).view(targets.shape)
    given = loss.linear_token_losses(hidden, loss.HeadWeights(weight), targets, scored=scored)
    torch.testing.assert_close(
        given, loss.linear_token_losses(hidden, loss.HeadWeights(weight), targets), rtol=0, atol=0
    )


def test_no_tensor_is_larger_than_a_chunk():
    sizes = []

    class Watch(TorchDispatchMode):
        def __torch_dispatch__(self, op, types, args=(), kwargs=None):
            result = op(*args, **kwargs or {})
            sizes.extend(x.numel() for x in tree_leaves(result) if isinstance(x, torch.Tensor))
            return result

    hidden, weight, targets = example()
    inputs = hidden, loss.HeadWeights(weight), targets
    with Watch():
        loss.linear_cross_entropy(*inputs, 0.05).backward()
        loss.linear_token_losses(*inputs)[0].sum().backward()
    assert max(sizes) == 10 * VOCAB


@pytest.mark.slow
def test_compiles_to_one_graph():
    hidden, weight, targets = example()
    value = torch.compile(loss.linear_cross_entropy, backend="aot_eager", fullgraph=True)(
        hidden, loss.HeadWeights(weight), targets, 0.05
    )
    ours = value, *torch.autograd.grad(value, (hidden, weight))
    torch.testing.assert_close(ours, wanted(hidden, weight, targets, 0.05, 1), atol=1e-4, rtol=1e-5, check_dtype=False)


@pytest.mark.slow
@pytest.mark.parametrize("dtype", ["fp32", "bf16", "fp16"])
def test_the_kernel_compiles_for_an_h100(dtype):
    triton = pytest.importorskip("triton")
    from triton.backends.compiler import GPUTarget

    from lm_modules.ops import loss_triton

    signature = {
        "logits": f"*{dtype}",
        "targets": "*i64",
        "scales": "*fp32",
        "losses": "*fp32",
        "size": "i32",
        "penalty": "fp32",
    }
    source = triton.compiler.ASTSource(
        loss_triton.kernel, signature | {"BLOCK": "constexpr"}, {"BLOCK": loss_triton.BLOCK}
    )
    compiled = triton.compile(source, GPUTarget("cuda", 90, 32), {"num_warps": loss_triton.WARPS})
    assert compiled.asm["cubin"]


@pytest.mark.slow
def test_a_wrong_kernel_is_refused(monkeypatch):
    pytest.importorskip("triton")
    monkeypatch.setattr(
        "lm_modules.ops.loss_triton.loss_and_gradient", lambda *given: loss.naive_loss_and_gradient(*given[:3])
    )
    with pytest.warns(UserWarning, match="loss's kernel is not usable.*differ from the reference"):
        assert (
            loss.checked_kernel.__wrapped__(torch.device("cpu"), torch.float32, VOCAB) is loss.naive_loss_and_gradient
        )


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16], ids=str)
def test_the_kernel_is_used_on_cuda(dtype):
    assert loss.checked_kernel(torch.device("cuda", 0), dtype, 50_304) is not loss.naive_loss_and_gradient

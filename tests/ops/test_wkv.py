"""The CPU and chunked backends against the naive recurrences in float64. `test_wkv_fla.py` has the third backend."""

from functools import cache, partial

import pytest
import torch
from torch.utils.checkpoint import checkpoint

from lm_modules.ops import wkv

from .accuracy import INPUTS, OPS, assert_within, errors, in_float64, make_inputs, on, packed, results

pytestmark = pytest.mark.parametrize("op", OPS)
backends = pytest.mark.parametrize("backend", ["cpu", "chunked"])
LONG_KINDS = ["ordinary", "slow", "decays", "keys"]


def by_meaning(backend, op):
    """RWKV-4 may scale its sums by any exponent, and a large one drifts in float32. So give what its state means."""

    def call(**inputs):
        y, state = on(backend, op)(**inputs)
        if op == "wkv4":
            num, den, top = state.unbind(1)
            state = torch.stack([num / den, top + den.log()])
        return y, state

    return call


def distances(ours, wanted, floor):
    return {name: float((ours[name] - x).norm() / x.norm().clamp(min=floor)) for name, x in wanted.items()}


@pytest.mark.parametrize("length", [1, 2, 15, 16, 17, 33, 131])
@pytest.mark.parametrize(("heads", "state"), [((2, 64), True), ((3, 32), False), ((3, 5), True), ((1, 40), False)])
def test_the_cpu_takes_any_length_and_head_size(op, length, heads, state):
    assert_within(errors(on("cpu", op), op, make_inputs(op, length, heads=heads, state=state)), 1e-5)


@pytest.mark.parametrize(("length", "state"), [(1, True), (2, False), (37, True), (64, False), (131, True)])
def test_chunks_take_any_length(op, length, state):
    assert_within(errors(on("chunked", op), op, make_inputs(op, length, state=state)), 1e-5)


@pytest.mark.parametrize("kind", ["slow", "decays", "keys", "repeats"])
def test_extremes(op, kind):
    inputs = make_inputs(op, 150, kind)
    assert_within(errors(on("chunked", op), op, inputs), 1e-4)
    ours, wanted = results(by_meaning("cpu", op), inputs), results(by_meaning("naive", op), in_float64(inputs))
    assert_within(distances(ours, wanted, floor=1e-3), 1e-4)


@cache
def on_4096_tokens(backend, op, meaning):
    """The results for each of LONG_KINDS. They share one call, as heads side by side, since the naive loop is slow."""

    def head_dim(x):
        return -1 if op == "wkv4" else 1 if x.shape[1:] in ((1, 16, 16), (4, 16, 16)) else -2

    cases = [make_inputs(op, 4096, kind, batch=1, heads=(1, 16)) for kind in LONG_KINDS]
    inputs = {name: torch.cat([case[name] for case in cases], head_dim(x)) for name, x in cases[0].items()}
    function = by_meaning(backend, op) if meaning else on(backend, op)
    found = results(function, in_float64(inputs) if backend == "naive" else inputs)
    return {
        kind: {name: x.chunk(len(cases), head_dim(x))[index] for name, x in found.items()}
        for index, kind in enumerate(LONG_KINDS)
    }


@pytest.mark.slow
@pytest.mark.parametrize(
    ("backend", "kind"), [*(("cpu", kind) for kind in LONG_KINDS), ("chunked", "slow"), ("chunked", "keys")]
)
def test_4096_tokens(op, backend, kind):
    meaning = (backend, op) == ("cpu", "wkv4")
    ours, wanted = (on_4096_tokens(name, op, meaning)[kind] for name in (backend, "naive"))
    assert_within(distances(ours, wanted, floor=1e-3 if backend == "cpu" else 1e-30), 1e-4)


@backends
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_half_precision_inputs_lose_only_the_final_rounding(op, backend, dtype):
    assert_within(errors(on(backend, op), op, make_inputs(op, 70, dtype=dtype)), torch.finfo(dtype).eps / 2)


def test_the_public_function_chooses_by_device_and_dtype(op):
    places = {}, {"dtype": torch.float64}, {"device": "meta"}
    assert [wkv.choose_backend(op, torch.empty(1, 1, 1, 1, **place)) for place in places] == ["cpu", "naive", "chunked"]
    assert wkv.kernel_name(op, torch.device("cpu")) == f"{op} (Numba)"
    inputs = packed(op, [2, 3])
    torch.testing.assert_close(results(getattr(wkv, op), inputs), results(on("cpu", op), inputs), rtol=0, atol=0)


class TestCPU:
    def test_the_number_of_threads_changes_no_bit(self, op, four_threads):
        inputs, found = make_inputs(op, 70, batch=4, heads=(5, 64)), []
        for count in 1, 3, 7:  # Their ranges end within a sequence and within a head.
            torch.set_num_threads(count)
            found.append(results(on("cpu", op), inputs))
        torch.testing.assert_close(found[1:], found[:1] * 2, rtol=0, atol=0)

    def test_strided_inputs_and_one_output_alone(self, op):
        inputs = make_inputs(op, 20, heads=(2, 32))
        inputs = {name: x.transpose(0, -1).contiguous().transpose(0, -1) for name, x in inputs.items()}
        for output in 0, 1:
            grads = []
            for backend in "cpu", "naive":
                k = inputs["k"].clone().requires_grad_()
                grads += torch.autograd.grad(on(backend, op)(**inputs | {"k": k})[output].sum(), k)
            torch.testing.assert_close(*grads, rtol=1e-4, atol=1e-4)

    def test_a_nan_is_not_hidden(self, op):
        for name in "k", "w":
            inputs = make_inputs(op, 3)
            inputs[name].view(-1)[0] = torch.nan
            assert on("cpu", op)(**inputs)[0].isnan().any(), name

    def test_no_tokens_and_a_state_of_another_batch_are_refused(self, op):
        inputs = make_inputs(op, 3, state=False)
        with pytest.raises(ValueError, match="at least one token"):
            on("cpu", op)(**{name: x[:, :0] if x.dim() > 2 else x for name, x in inputs.items()})
        with pytest.raises(ValueError, match="at least one token"):
            on("cpu", op)(**packed(op, [2, 0, 3]))
        inputs = make_inputs(op, 3, batch=3) | {"state": make_inputs(op, 3, batch=2)["state"]}
        with pytest.raises(ValueError, match=r"\(2, .* must be \(3, "):
            on("cpu", op)(**inputs)

    @pytest.mark.slow
    def test_is_a_well_formed_custom_op(self, op):
        inputs = make_inputs(op, 5, heads=(2, 32))
        tensors = [inputs[name].requires_grad_() for name in (*INPUTS[op], "state")]
        torch.library.opcheck(torch.ops.lm_modules.cpu_wkv, (op, tensors, None))


class TestChunked:
    def test_autocast_changes_nothing(self, op):
        inputs = make_inputs(op, 70)
        wanted = results(on("chunked", op), inputs)
        with torch.autocast("cpu", torch.bfloat16):
            torch.testing.assert_close(results(on("chunked", op), inputs), wanted, rtol=0, atol=0)

    def test_under_activation_checkpointing(self, op):
        inputs = make_inputs(op, 5)
        recomputed = partial(checkpoint, on("chunked", op), use_reentrant=False)
        torch.testing.assert_close(results(recomputed, inputs), results(on("chunked", op), inputs))

    @pytest.mark.slow
    def test_compiles_to_one_graph_for_every_length(self, op):
        torch.compiler.reset()
        compiled = torch.compile(on("chunked", op), backend="aot_eager", fullgraph=True, dynamic=True)
        for length, stance in (5, "default"), (70, "fail_on_recompile"):
            inputs = make_inputs(op, length)
            with torch.compiler.set_stance(stance):
                torch.testing.assert_close(results(compiled, inputs), results(on("chunked", op), inputs))

    @pytest.mark.gpu
    @pytest.mark.parametrize("kind", ["ordinary", "decays", "keys"])
    def test_on_cuda(self, op, kind):
        assert_within(errors(on("chunked", op), op, make_inputs(op, 333, kind), "cuda"), 1e-4)


@backends
class TestPacked:
    @pytest.mark.parametrize(("lengths", "heads"), [([3], (3, 3)), ([1, 1], (1, 32)), ([19, 1, 6, 19, 2], (2, 32))])
    def test_outputs_and_gradients(self, op, backend, lengths, heads):
        assert_within(errors(on(backend, op), op, packed(op, lengths, heads=heads)), 1e-5)

    def test_without_a_state_each_document_starts_empty(self, op, backend):
        inputs = packed(op, [2, 3])
        del inputs["state"]
        assert_within(errors(on(backend, op), op, inputs), 1e-5)

    def test_a_batch_is_read_row_after_row(self, op, backend):
        inputs = packed(op, [2, 3, 5])
        rows = {name: x.view(2, 5, *x.shape[2:]) for name, x in inputs.items() if x.shape[:2] == (1, 10)}
        y, state = on(backend, op)(**inputs | rows)
        assert y.shape == rows["v"].shape
        torch.testing.assert_close((y.flatten(0, 1)[None], state), on(backend, op)(**inputs), rtol=0, atol=0)

    @pytest.mark.slow
    def test_one_graph_serves_any_documents(self, op, backend):
        torch.compiler.reset()
        compiled = torch.compile(on(backend, op), backend="aot_eager", fullgraph=True, dynamic=True)
        for lengths, stance in ([1, 2, 1, 2, 1], "default"), ([1, 2, 1, 1, 1, 4], "fail_on_recompile"):
            inputs = packed(op, lengths, heads=(2, 32))
            with torch.compiler.set_stance(stance):
                torch.testing.assert_close(results(compiled, inputs), results(on(backend, op), inputs))

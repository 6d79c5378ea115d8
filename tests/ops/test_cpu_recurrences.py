"""The Numba recurrences against the plain ones in float64."""

import pytest
import torch

from lm_modules.ops import dispatch, reference
from lm_modules.ops.cpu import recurrences as cpu

from .accuracy import OPS, assert_within, errors, make_inputs, results

pytestmark = pytest.mark.parametrize("op", OPS)


def assert_accurate(op, inputs):
    """RWKV-4 may scale its sums by any exponent, and a large one drifts in float32. So compare what its state means."""

    def meaning(function):
        def call(**inputs):
            y, state = function(**inputs)
            if op == "wkv4":
                num, den, top = state.unbind(1)
                state = torch.stack([num / den, top + den.log()])
            return y, state

        return call

    ours = results(meaning(getattr(cpu, op)), inputs)
    wanted = results(meaning(getattr(reference, op)), {name: x.double() for name, x in inputs.items()})
    assert_within({name: float((ours[name] - x).norm() / x.norm().clamp(min=1e-3)) for name, x in wanted.items()}, 1e-4)


@pytest.mark.parametrize("length", [1, 2, 15, 16, 17, 33, 131])
@pytest.mark.parametrize(("heads", "state"), [((2, 64), True), ((3, 32), False), ((3, 5), True), ((1, 40), False)])
def test_any_length_and_head_size(op, length, heads, state):
    assert_within(errors(getattr(cpu, op), op, make_inputs(op, length, heads=heads, state=state)), 1e-5)


@pytest.mark.parametrize("kind", ["slow", "decays", "keys", "repeats"])
def test_extremes(op, kind):
    assert_accurate(op, make_inputs(op, 150, kind))


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["ordinary", "slow", "decays", "keys"])
def test_4096_tokens(op, kind):
    assert_accurate(op, make_inputs(op, 4096, kind, batch=1, heads=(1, 32)))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_half_precision_inputs_lose_only_the_final_rounding(op, dtype):
    assert_within(errors(getattr(cpu, op), op, make_inputs(op, 70, dtype=dtype)), torch.finfo(dtype).eps / 2)


def test_the_number_of_threads_changes_no_bit(op):
    inputs, threads, found = make_inputs(op, 70, batch=4, heads=(5, 64)), torch.get_num_threads(), []
    try:
        for count in 1, 3, 7:  # Their ranges end within a sequence and within a head.
            torch.set_num_threads(count)
            found.append(results(getattr(cpu, op), inputs))
    finally:
        torch.set_num_threads(threads)
    torch.testing.assert_close(found[1:], found[:1] * 2, rtol=0, atol=0)


def test_strided_inputs_and_one_output_alone(op):
    inputs = {
        name: x.transpose(0, -1).contiguous().transpose(0, -1) for name, x in make_inputs(op, 20, heads=(2, 32)).items()
    }
    for output in 0, 1:
        grads = []
        for function in getattr(cpu, op), getattr(reference, op):
            k = inputs["k"].clone().requires_grad_()
            grads += torch.autograd.grad(function(**inputs | {"k": k})[output].sum(), k)
        torch.testing.assert_close(*grads, rtol=1e-4, atol=1e-4)


def test_a_nan_is_not_hidden(op):
    for name in "k", "w":
        inputs = make_inputs(op, 3)
        inputs[name].view(-1)[0] = torch.nan
        assert getattr(cpu, op)(**inputs)[0].isnan().any(), name


def test_no_tokens_and_a_state_of_another_batch_are_refused(op):
    with pytest.raises(ValueError, match="at least one token"):
        getattr(cpu, op)(
            **{name: x[:, :0] if x.dim() > 2 else x for name, x in make_inputs(op, 3, state=False).items()}
        )
    inputs = make_inputs(op, 3, batch=3) | {"state": make_inputs(op, 3, batch=2)["state"]}
    with pytest.raises(ValueError, match=r"\(2, .* must be \(3, "):
        getattr(cpu, op)(**inputs)


@pytest.mark.slow
def test_is_a_well_formed_custom_op(op):
    order = {"wkv4": "w u k v state", "wkv6": "r k v w u state", "wkv7": "r w k v a b state"}[op]
    inputs = make_inputs(op, 5, heads=(2, 32))
    torch.library.opcheck(
        getattr(torch.ops.lm_modules, f"cpu_{op}"), ([inputs[name].requires_grad_() for name in order.split()], None)
    )


def test_the_dispatcher_chooses_by_device_and_type(op):
    chosen = [
        dispatch.backend(op, torch.empty(1, 1, 1, 1, **where))
        for where in ({}, {"dtype": torch.float64}, {"device": "meta"})
    ]
    assert chosen == [cpu, reference, dispatch.chunked]
    assert dispatch.kernel_name(op, torch.device("cpu")) == f"{op} (Numba)"

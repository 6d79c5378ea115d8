"""Documents that lie end to end in a row, on each form of the recurrences. `test_fla.py` has fla-core's."""

import pytest
import torch

from lm_modules.ops import chunked, reference
from lm_modules.ops.cpu import recurrences as cpu

from .accuracy import OPS, assert_within, errors, packed, results

pytestmark = pytest.mark.parametrize("op", OPS)
backends = pytest.mark.parametrize("backend", [cpu, chunked], ids=["numba", "chunked"])


def test_the_reference_reads_each_document_alone(op):
    inputs = packed(op, [4, 1, 6])
    y, states = getattr(reference, op)(**inputs)
    last = {name: x[:, 5:] if x.dim() > 2 else x for name, x in inputs.items()}
    wanted = getattr(reference, op)(**last | {"state": inputs["state"][2:], "lengths": None})
    torch.testing.assert_close((y[:, 5:], states[2:]), wanted, rtol=0, atol=0)


@backends
@pytest.mark.parametrize(("lengths", "heads"), [([3], (3, 3)), ([1, 1], (1, 32)), ([19, 1, 6, 19, 2], (2, 32))])
def test_outputs_and_gradients(op, backend, lengths, heads):
    assert_within(errors(getattr(backend, op), op, packed(op, lengths, heads=heads)), 1e-5)


@backends
def test_without_a_state_each_starts_empty(op, backend):
    inputs = packed(op, [2, 3])
    del inputs["state"]
    assert_within(errors(getattr(backend, op), op, inputs), 1e-5)


@backends
@pytest.mark.slow
def test_one_graph_serves_any_documents(op, backend):
    compiled = torch.compile(getattr(backend, op), backend="aot_eager", fullgraph=True, dynamic=True)
    for lengths, stance in ([1, 2, 1, 2, 1], "default"), ([1, 2, 1, 1, 1, 4], "fail_on_recompile"):
        inputs = packed(op, lengths, heads=(2, 32))
        with torch.compiler.set_stance(stance):
            torch.testing.assert_close(results(compiled, inputs), results(getattr(backend, op), inputs))

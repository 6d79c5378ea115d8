import copy
import pickle
import warnings

import pytest
import torch

from lm_modules import Batch
from lm_modules.models.compiling import compile_blocks

from .tiny import gradients, masked_rows, noisy, packed, padded

pytestmark = pytest.mark.slow


@pytest.fixture
def use_backend(monkeypatch):
    compile_function = torch.compile
    torch.compiler.reset()
    return lambda backend: monkeypatch.setattr(torch, "compile", lambda f, **_: compile_function(f, backend=backend))


def assert_same_gradients(compiled, plain, batch):
    ours, wanted = (gradients(model, model.loss(batch).loss) for model in (compiled, plain))
    torch.testing.assert_close(ours, wanted, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("is_packed", [False, True])
@pytest.mark.parametrize(("name", "settings"), [("rwkv6", {"time_state": True}), ("rwkv4", {"pre_ffn": True})])
def test_one_graph_reads_the_first_chunk_and_the_others(use_backend, name, settings, is_packed):
    graphs = []
    use_backend(lambda graph, _: graphs.append(graph) or graph.forward)
    compiled, plain = (noisy(name, n_layer=1, chunk_len=size, **settings) for size in (8, 0))
    compile_blocks(compiled.network, 64)
    batch = packed(masked_rows(6))
    positions = batch.positions[:, :20] if is_packed else None
    assert_same_gradients(compiled, plain, type(batch)(batch.inputs[:, :20], batch.targets[:, :20], positions))
    assert len(graphs) == 1


def test_a_block_recomputes_with_its_graph_after_another_has_failed(use_backend):
    from torch._dynamo.backends.common import aot_autograd

    backward_passes = []

    def compile_backward(graph, _):
        backward_passes.append(graph)
        if len(backward_passes) > 1:
            raise RuntimeError("out of resources")
        return graph.forward

    use_backend(aot_autograd(fw_compiler=lambda graph, _: graph.forward, bw_compiler=compile_backward))
    compiled, plain = (noisy("rwkv4", n_layer=3, grad_cp=True) for _ in range(2))
    compile_blocks(compiled.network, 64)
    with pytest.warns(UserWarning, match="torch.compile is not usable.*out of resources"):
        assert_same_gradients(compiled, plain, packed(masked_rows(6)))
    assert len(backward_passes) == 2


def test_a_copy_of_a_compiled_network_runs_its_own_weights(use_backend):
    use_backend("eager")
    network, tokens = noisy("llama", n_layer=1).network, torch.tensor([[1, 2, 3]])
    compile_blocks(network, 64)
    wanted = network(tokens)
    copies = copy.deepcopy(network), pickle.loads(pickle.dumps(network))
    network.blocks[0].ffn.down.weight.data.zero_()
    for each in copies:
        torch.testing.assert_close(each(tokens), wanted)


@pytest.mark.filterwarnings("error:.*is not usable")
def test_inductors_gradients_with_any_shape_and_shared_positions():
    from torch._inductor import config

    torch.compiler.reset()
    compiled, plain = (noisy("llama", n_layer=1, grad_cp=True) for _ in range(2))
    compile_blocks(compiled.network, 64)
    with config.patch({"cpp.vec_isa_ok": False}):  # Probing for vector instructions takes many seconds.
        inputs, targets = padded(masked_rows(6))
        for length in 11, 7:
            batch = Batch(inputs[:, :length].contiguous(), targets[:, :length].contiguous())
            assert_same_gradients(compiled, plain, batch)


@pytest.mark.parametrize("fault", [None, "output", "gradient", "nan"])
def test_code_that_differs_from_the_graph_is_refused_on_first_use(monkeypatch, fault):
    def miscompile(graph, *_):
        def run(*inputs):
            (y,) = graph(*inputs)
            return [{None: y, "output": 2 * y, "gradient": 2 * y - y.detach(), "nan": y * torch.nan}[fault]]

        return run

    torch.compiler.reset()
    monkeypatch.setattr("torch._inductor.compile", miscompile)
    compiled, plain = (noisy("llama", grad_cp=True) for _ in range(2))
    compile_blocks(compiled.network, 64)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        assert_same_gradients(compiled, plain, packed(masked_rows(6)))
    assert sum("differ from eager ones" in str(each.message) for each in caught) == bool(fault)


@pytest.mark.filterwarnings("error:.*is not usable")
def test_the_check_leaves_dropout_its_random_numbers(monkeypatch):
    torch.compiler.reset()
    monkeypatch.setattr("torch._inductor.compile", lambda graph, *_: graph)
    compiled, plain = (noisy("nanogpt", dropout=0.5) for _ in range(2))
    compile_blocks(compiled.network, 64)
    batch, losses = packed(masked_rows(6)), []
    for model in compiled, plain:
        torch.manual_seed(0)
        losses.append(model.loss(batch).loss)
    torch.testing.assert_close(*losses)

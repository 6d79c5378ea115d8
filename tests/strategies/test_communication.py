"""How often the ranks of FSDP and tensor parallelism communicate, and that less of it changes no result."""

from collections import Counter
from functools import partial

import pytest
import torch
from pytorch_lightning import Callback
from torch.distributed.tensor import DTensor
from torch.utils._python_dispatch import TorchDispatchMode

from lm_modules import LLaMA
from lm_modules.models.filling import empty
from lm_modules.strategies.fsdp import FSDP
from lm_modules.strategies.memory import choose_sharding

from .pool import on_pool
from .ranks import on_ranks
from .runs import train
from .test_training import STEPS, assert_same_run, one_process


class Collectives(Callback, TorchDispatchMode):
    """Counts them in the last update, up to the optimiser's step."""

    def __init__(self):
        TorchDispatchMode.__init__(self)
        self.counts, self.is_counting = Counter(), False

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        if DTensor in types:
            return NotImplemented
        for kind in ("all_reduce", "allreduce", "reduce_scatter"):
            tensor = args[0][0] if args and isinstance(args[0], list) and args[0] else args and args[0]
            if kind in op.__name__ and tensor.numel() > 8:  # The count of the tokens is no gradient.
                self.counts[kind.replace("allreduce", "all_reduce")] += 1
        return op(*args, **kwargs or {})

    def on_train_batch_start(self, trainer, *_):
        if trainer.global_step == STEPS - 1 and not self.is_counting:
            self.is_counting = True
            self.__enter__()

    def on_before_optimizer_step(self, *_):
        if self.is_counting:
            self.__exit__(None, None, None)


def counted(*arguments, **settings):
    collectives = Collectives()
    return train(*arguments, STEPS, callbacks=[collectives], **settings), collectives.counts


@pytest.mark.slow
def test_a_tensor_parallel_block_takes_four_all_reduces():
    run, counts = on_pool(2, counted, "llama", "tensor_parallel", 2, accumulate_grad_batches=1)[0]
    assert_same_run(run, one_process("llama"))
    assert counts["all_reduce"] == 2 * 4


@pytest.mark.slow
@pytest.mark.parametrize(("reduce_once", "reductions"), [(None, 1), (False, 4)])
def test_fsdp_reduces_each_block_once_an_update(reduce_once, reductions):
    strategy = partial(FSDP, reduce_once=reduce_once)
    run, counts = on_pool(2, counted, "llama", strategy, 2, accumulate_grad_batches=4)[0]
    assert_same_run(run, one_process("llama"))
    assert counts == {"reduce_scatter": 3 * reductions}  # Two blocks, and the rest.


def on_two_nodes(folder):
    nodes = {"num_nodes": 2}
    found = {"auto": counted("llama", "fsdp", 2, **nodes)}
    found["each"] = counted("llama", partial(FSDP, reduce_once=False), 2, **nodes)
    found["full"] = counted("llama", partial(FSDP, hybrid=False), 2, **nodes)
    found["tensor"] = counted("llama", partial(FSDP, 2, hybrid=True), 2, **nodes)
    train("llama", "fsdp", 2, 1, save_to=folder / "a.ckpt", **nodes)
    found["resumed"] = train("llama", partial(FSDP, hybrid=False), 2, STEPS, ckpt_path=folder / "a.ckpt", **nodes)
    muon = {"options": {"optimizer": "muon", "n_ffn": 46}}  # The ranks' shards are unequal.
    strategies = {"hybrid": "fsdp", "full": partial(FSDP, hybrid=False), "tensor": partial(FSDP, 2)}
    found["muon"] = {name: train("llama", each, 2, STEPS, **muon, **nodes) for name, each in strategies.items()}
    return found


@pytest.fixture(scope="module")
def two_nodes(tmp_path_factory):
    environments = [{"NODE_RANK": str(rank // 2), "LOCAL_RANK": str(rank % 2)} for rank in range(4)]
    return on_ranks(4, on_two_nodes, tmp_path_factory.mktemp("nodes"), environments=environments)[0]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "share", "counts"),
    [
        ("auto", 1 / 2, {"reduce_scatter": 3, "all_reduce": 3}),
        ("each", 1 / 2, {"reduce_scatter": 6, "all_reduce": 3}),
        ("full", 1 / 4, {"reduce_scatter": 3}),
        ("tensor", None, None),
    ],
)
def test_on_several_nodes_the_shards_stay_within_each(two_nodes, name, share, counts):
    run, found = two_nodes[name]
    assert_same_run(run, one_process("llama"))
    if share:
        assert found == counts and run.held / one_process("llama").held == pytest.approx(share, abs=0.02)


@pytest.mark.slow
def test_a_hybrid_checkpoint_resumes_under_full_sharding(two_nodes):
    assert two_nodes["resumed"].losses == pytest.approx(one_process("llama").losses[1:], abs=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["hybrid", "full", "tensor"])
def test_sharded_muon_makes_the_updates_of_torchs(two_nodes, name):
    options = {"options": {"optimizer": "muon", "n_ffn": 46}, "accumulate_grad_batches": 1}
    run, wanted = two_nodes["muon"][name], on_pool(1, train, "llama", "auto", 1, STEPS, **options)[0]
    for key, start in wanted.start.items():  # It works in bfloat16, where the order of a sum shows.
        assert (run.end[key] - wanted.end[key]).norm() <= 0.05 * (wanted.end[key] - start).norm(), key


@pytest.mark.parametrize(
    ("size", "nodes", "gigabytes", "wanted"),
    [
        ("7B", 1, 80, (8, False)),
        ("7B", 1, 141, (8, True)),
        ("7B", 4, 80, (8, False)),
        ("7B", 4, 24, (32, False)),
        ("65B", 8, 80, (64, False)),
    ],
)
def test_communication_is_saved_only_where_the_memory_allows(size, nodes, gigabytes, wanted):
    with empty(), torch.device("meta"):
        model = LLaMA(size=size, vocab_size=32_000)
    assert choose_sharding(model, 8 * nodes, nodes, 1, gigabytes * 1e9, None, None) == wanted

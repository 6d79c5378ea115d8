"""Where the first weights come from, and how much of them a rank holds on the way."""

import os

import pytest
import torch

from .pool import on_pool
from .runs import build, local_part, train

pytestmark = pytest.mark.slow


def largest_holding(strategy, from_source):
    """The largest share of the model that this rank has held at the moment when it asks for another tensor."""
    model = build("llama", n_layer=8)
    if from_source:
        model.source = build("llama", n_layer=8, seed=1, empty=False).network.state_dict()
    total, supply, shares = sum(weight.numel() for weight in model.parameters()), model.initial_tensor, []

    def watched(name, shape):
        held = sum(local_part(weight).untyped_storage().nbytes() for weight in model.parameters() if not weight.is_meta)
        shares.append((held / 4 + shape.numel()) / total)
        return supply(name, shape)

    model.initial_tensor = watched
    start = train(model, strategy, 2, steps=1, accumulate_grad_batches=1).start
    return max(shares), start, model.source


@pytest.mark.parametrize("from_source", [False, True])
@pytest.mark.parametrize("strategy", ["fsdp", "zero3", "tensor_parallel"])
def test_no_rank_builds_the_whole_model(strategy, from_source):
    (first, start, source), (second, *_) = on_pool(2, largest_holding, strategy, from_source)
    assert 0.45 < first < 0.6 and 0.45 < second < 0.6
    expected = source or build("llama", n_layer=8, empty=False).network.state_dict()
    torch.testing.assert_close(start, {f"network.{name}": x for name, x in expected.items()}, atol=0, rtol=0)


def unseeded(strategy, empty):
    return train(
        build("llama", seed=int(os.environ["LOCAL_RANK"]), empty=empty), strategy, 2, steps=1, accumulate_grad_batches=1
    ).start


@pytest.mark.parametrize("empty", [False, True])
@pytest.mark.parametrize("strategy", ["fsdp", "zero3", "tensor_parallel"])
def test_ranks_with_different_seeds_start_from_the_weights_of_rank_0(strategy, empty):
    expected = build("llama", seed=0, empty=False).state_dict()
    torch.testing.assert_close(on_pool(2, unseeded, strategy, empty)[0], dict(expected), atol=0, rtol=0)

import random
from collections import Counter

import pytest
import torch

from lm_modules.inference.sampling import NOT_FINITE, SamplingParams, sample


@pytest.mark.parametrize(
    ("temperature", "top_k", "top_p", "weights"),
    [
        (1, 0, 1, [1, 5, 3, 1]),
        (0.5, 0, 1, [1, 25, 9, 1]),
        (1, 2, 1, [0, 5, 3, 0]),
        (1, 99, 0.7, [0, 5, 3, 0]),
        (1, 2, 0.6, [0, 1, 0, 0]),
        (1e-60, 0, 1, [0, 1, 0, 0]),
    ],
)
def test_samples_follow_the_distribution(temperature, top_k, top_p, weights):
    logits = torch.tensor([1.0, 5, 3, 1]).log().expand(20_000, 4)
    counts = Counter(sample(logits, SamplingParams(1, temperature, top_k, top_p), seeds(20_000)).tolist())
    for token, weight in enumerate(weights):
        assert counts[token] / 20_000 == pytest.approx(weight / sum(weights), abs=0.012 if weight else 0)


def seeds(count):
    generator = random.Random(0)
    return [generator.getrandbits(63) for _ in range(count)]


def test_a_long_tail_gets_its_share():
    logits = 2 * torch.randn(300, generator=torch.Generator().manual_seed(0))
    tokens = sample(logits.expand(30_000, -1), SamplingParams(1), seeds(30_000))
    # Thirty classes of ten tokens, by likelihood. Chi-squared with 29 degrees of freedom is over 58 once in 1,000.
    order = logits.argsort()
    found = tokens.bincount(minlength=300)[order].view(30, 10).sum(1)
    wanted = 30_000 * logits.softmax(0)[order].view(30, 10).sum(1)
    assert ((found - wanted).square() / wanted).sum() < 58


def test_a_row_gets_the_token_that_it_gets_alone_and_rounding_rarely_changes_it():
    logits, params = torch.randn(200, 5000, generator=torch.Generator().manual_seed(0)), SamplingParams(1)
    tokens = sample(logits, params, seeds(200))
    assert [int(sample(logits[row, None], params, [seed])) for row, seed in enumerate(seeds(9))] == tokens[:9].tolist()
    assert (sample(logits.bfloat16(), params, seeds(200)) == tokens).sum() >= 196


@pytest.mark.parametrize("temperature", [0, 1])
def test_only_a_row_without_a_distribution_is_marked(temperature):
    logits = torch.tensor([[0, torch.nan], [-torch.inf, 0], [-torch.inf, -torch.inf], [0, torch.inf]])
    assert sample(logits, SamplingParams(1, temperature), seeds(4)).tolist() == [NOT_FINITE, 1, NOT_FINITE, NOT_FINITE]

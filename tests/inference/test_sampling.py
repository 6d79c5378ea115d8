from collections import Counter

import pytest
import torch

from lm_modules.inference.sampling import SamplingParams, sample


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
    logits, generator = torch.tensor([1.0, 5, 3, 1]).log(), torch.Generator().manual_seed(0)
    params = SamplingParams(1, temperature, top_k, top_p)
    counts = Counter(sample(logits, params, generator) for _ in range(1500))
    for token, weight in enumerate(weights):
        assert counts[token] / 1500 == pytest.approx(weight / sum(weights), abs=0.04 if weight else 0)

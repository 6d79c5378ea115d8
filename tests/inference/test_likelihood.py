import random

import pytest
import torch

from lm_modules.inference import likelihood
from lm_modules.inference.likelihood import Pair, log_likelihoods
from tests.weights import tiny

from .local import NETWORKS, network, watch


def plainly(model, context, continuation):
    log_probs = tiny.logits(model, torch.tensor([context + continuation[:-1]]))[0, len(context) - 1 :].log_softmax(-1)
    wanted = torch.tensor(continuation)
    return float(log_probs.gather(1, wanted[:, None]).sum()), bool((log_probs.argmax(-1) == wanted).all())


def tokens(count, seed):
    return tuple(random.Random(seed).choices(range(tiny.VOCAB), k=count))


@pytest.mark.slow
@pytest.mark.parametrize("name", NETWORKS)
def test_batched_and_shared_scores_are_those_of_one_plain_pass_each(name, monkeypatch):
    monkeypatch.setattr(likelihood, "CPU_BATCH_TOKENS", 64)
    model = network(name)
    # The first two fill the window between them. The last three have one continuation each.
    shapes = [(30, [1, 3]), (9, [24, 2, 1]), (9, [1, 1]), (5, [4, 4, 7]), (1, [2, 1]), (12, [3]), (1, [1]), (4, [9])]
    pairs = [
        Pair(tokens(size, n), tokens(count, 9 * n + m + 50))
        for n, (size, counts) in enumerate(shapes)
        for m, count in enumerate(counts)
    ]
    for context in (pairs[2][0], tokens(6, 99)):
        greedy = ()
        for _ in range(3):
            greedy += (int(tiny.logits(model, torch.tensor([context + greedy]))[0, -1].argmax()),)
        pairs += [Pair(context, greedy)] * 2
    pairs += [Pair(pairs[2][0], (*pairs[-3][1][:2], (pairs[-3][1][2] + 1) % tiny.VOCAB))]
    expected, found = [plainly(model, *pair) for pair in pairs], log_likelihoods(model, pairs, 3)
    assert [item.log_prob for item in found] == pytest.approx([log_prob for log_prob, _ in expected], abs=1e-4)
    assert [item.is_greedy for item in found] == [greedy for _, greedy in expected]
    assert [item.is_greedy for item in found[-5:]] == [True] * 4 + [False]


def test_a_context_is_prefilled_once_for_all_its_choices():
    model = network("llama")
    passes = watch(model)
    log_likelihoods(model, [Pair(tokens(20, n), tokens(3, 10 * n + m + 5)) for n in range(2) for m in range(4)], 32)
    assert [(len(rows), len(rows[0])) for rows in passes] == [(2, 20), (8, 2)]

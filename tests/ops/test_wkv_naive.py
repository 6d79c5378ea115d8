"""The naive recurrences against the sums and matrix products that define them."""

import pytest
import torch

from .accuracy import OPS, make_inputs, on, packed


def exact(op, kind="ordinary"):
    return {name: x.double() for name, x in make_inputs(op, 9, kind, batch=1, heads=(1, 4), state=False).items()}


def test_wkv4_is_a_softmax_over_the_past_even_where_exp_would_overflow():
    inputs = exact("wkv4", "keys")
    inputs["k"] *= 10
    w, u, k, v = inputs["w"], inputs["u"], inputs["k"][0], inputs["v"][0]
    scores = [torch.stack([k[s] - (t - 1 - s) * w for s in range(t)] + [u + k[t]]) for t in range(9)]
    wanted = torch.stack([(x.softmax(0) * v[: len(x)]).sum(0) for x in scores])
    torch.testing.assert_close(on("naive", "wkv4")(**inputs)[0][0], wanted)


def test_wkv6_is_attention_with_decay():
    inputs = exact("wkv6")
    r, k, v, w = (inputs[name][0, :, 0] for name in "rkvw")
    wanted = [
        (r[t] * inputs["u"][0]) @ k[t] * v[t] + sum((r[t] * w[s + 1 : t].sum(0).exp()) @ k[s] * v[s] for s in range(t))
        for t in range(9)
    ]
    torch.testing.assert_close(on("naive", "wkv6")(**inputs)[0][0, :, 0], torch.stack(wanted))


def test_wkv7_carries_each_key_through_the_later_transitions():
    inputs = exact("wkv7")
    r, w, k, v, a, b = (inputs[name][0, :, 0] for name in "rwkvab")
    wanted = torch.zeros_like(v)
    for s in range(9):
        key = k[s]
        for t in range(s, 9):
            if t > s:
                key = key @ (w[t].exp().diag() + a[t].outer(b[t]))
            wanted[t] += key @ r[t] * v[s]
    torch.testing.assert_close(on("naive", "wkv7")(**inputs)[0][0, :, 0], wanted)


@pytest.mark.parametrize("op", OPS)
def test_each_packed_document_is_read_alone(op):
    inputs = packed(op, [4, 1, 6])
    y, states = on("naive", op)(**inputs)
    last = {name: x[:, 5:] if x.dim() > 2 else x for name, x in inputs.items()}
    wanted = on("naive", op)(**last | {"state": inputs["state"][2:], "cu_seqlens": None})
    torch.testing.assert_close((y[:, 5:], states[2:]), wanted, rtol=0, atol=0)

"""Decoding with a KV cache of fixed shape, and by replaying a captured step, against whole passes."""

import warnings

import pytest
import torch

from lm_modules.inference import decoding, generation
from lm_modules.inference.generation import Request, run_requests
from lm_modules.inference.sampling import SamplingParams
from tests.models.tiny import NETWORKS, noisy

on_cuda = [pytest.mark.gpu, pytest.mark.standin]
DEVICES = ["cpu", pytest.param("cuda", marks=on_cuda)]


def cuda_test(function):
    for mark in on_cuda:
        function = mark(function)
    return function


@pytest.fixture(autouse=True)
def captures(monkeypatch):
    monkeypatch.setattr(decoding.Decoder, "captures", True)


@pytest.fixture
def replays(monkeypatch):
    """A list that gains the number of rows that each replay of a graph computes."""
    rows, replay = [], decoding._CapturedStep.replay
    monkeypatch.setattr(decoding._CapturedStep, "replay", lambda *a: rows.append(len(a[0]._tokens)) or replay(*a))
    return rows


def completions(model, lengths, batch_size=8, **params):
    """For each prompt's length and limit, the tokens, and the logits that each was sampled from."""
    requests, seen = [], []
    for row, (length, limit) in enumerate(lengths):
        prompt = torch.randint(23, (length,), generator=torch.Generator().manual_seed(row)).tolist()
        requests.append(Request(model, prompt, SamplingParams(limit, seed=row, **params)))
        seen.append([])
        requests[-1].logits_processors = [lambda _, x, own=seen[-1]: own.append(x[0].float().cpu().clone()) or x]
    for _ in run_requests(model, requests, batch_size):
        pass
    return [(request.tokens, torch.stack(logits)) for request, logits in zip(requests, seen, strict=True)]


def assert_as_whole_passes(model, found, limit=1e-4):
    for tokens, logits in found:
        with torch.no_grad():
            wanted = model.cpu()(torch.tensor([tokens[:-1]]))[0, -len(logits) :]
        assert (logits - wanted).abs().max() <= limit * wanted.abs().max()


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("name", NETWORKS)
def test_unequal_rows_that_end_at_different_times_in_a_cache_that_grows(name, device, monkeypatch, replays):
    monkeypatch.setattr(decoding, "CPU_ROOM", 4)
    monkeypatch.setattr(decoding, "ACCELERATOR_ROOM", 4)
    monkeypatch.setattr(decoding, "_CAPACITY_MULTIPLE", 8)
    monkeypatch.setattr(generation, "PREFILL_CHUNK", 7)
    model = noisy(name, n_layer=1).eval().to(device)
    assert_as_whole_passes(model, completions(model, [(9, 4), (2, 26), (5, 9), (1, 26)]))
    assert {4, 2} <= set(replays)


@cuda_test
def test_a_finished_row_may_run_past_the_last_position(replays):
    model = noisy("nanogpt", n_layer=1, ctx_len=20).eval().to("cuda")
    assert_as_whole_passes(model, completions(model, [(16, 4), (2, 18), (3, 16)]))
    assert replays.count(3) > 10


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("name", ["llama", "rwkv7"])
def test_under_autocast(name, device, replays):
    model = noisy(name).eval().to(device)
    with torch.autocast(device, torch.float16):
        found = completions(model, [(3, 12), (6, 12)])
    assert_as_whole_passes(model, found, 1e-2)
    assert len(replays) == 9


@cuda_test
def test_a_graph_that_is_wrong_is_refused_and_changes_no_token(monkeypatch, replays):
    model = noisy("rwkv7").eval().to("cuda")
    step, calls = decoding._step, []

    def wrong_in_the_capture(*arguments):
        calls.append(None)
        return step(*arguments) * (2 if len(calls) == 3 else 1)

    monkeypatch.setattr(decoding, "_step", wrong_in_the_capture)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        found = completions(model, [(3, 14)])
    assert ["CUDA graph for decoding is not usable" in str(each.message) for each in caught] == [True]
    assert_as_whole_passes(model, found)
    assert not replays


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "settings"), [("rwkv4", {}), ("rwkv6", {"head_size": 32}), ("rwkv7", {"head_size": 64}), ("llama", {})]
)
def test_a_recording_replays_the_cpus_kernels(name, settings, replays, monkeypatch):
    monkeypatch.setattr("lm_modules.ops.cpu.mkl_is_slow", lambda: True)
    model = noisy(name, n_embd=192, **settings).eval()
    with torch.inference_mode():
        found = completions(model, [(3, 14)])
    assert_as_whole_passes(model, found)
    assert len(replays) == 11


def test_a_step_that_branches_on_a_value_is_not_replayed(replays):
    model = noisy("llama").eval()
    norm = model.network.norm.forward
    model.network.norm.forward = lambda x: norm(x) if x.isfinite().all() else x
    with pytest.warns(UserWarning, match="recorded step is not usable.*depends on its result"):
        assert_as_whole_passes(model, completions(model, [(3, 14)]))
    assert not replays


@pytest.mark.parametrize("device", DEVICES)
def test_the_cache_is_written_in_place(device):
    model, addresses, calls = noisy("llama").eval().to(device), set(), []

    def note(_, args, kwargs, output):
        calls.append(None)
        key = kwargs["state"].memory[0]["key"]
        if args[0].shape[1] == 1:
            addresses.add((key.data_ptr(), key.shape))

    model.network.register_forward_hook(note, with_kwargs=True)
    completions(model, [(3, 20), (5, 20)])
    assert [shape[2] for _, shape in addresses] == [64]
    assert len(calls) == 20  # A replay would skip the hook.


@pytest.mark.parametrize("device", DEVICES)
def test_rows_with_other_settings_share_a_batch_and_get_the_cpus_tokens(device):
    model, settings = noisy("llama").eval(), [{"temperature": 0}, {"top_k": 3}, {"top_p": 0.8, "repetition_penalty": 2}]

    def tokens(batch_size):
        requests = [Request(model, [1, row], SamplingParams(9, seed=row, **settings[row % 3])) for row in range(6)]
        list(run_requests(model, requests, batch_size))
        return [request.completion for request in requests]

    alone = tokens(1)
    model.to(device)
    assert tokens(6) == alone

import pytest
import torch

from lm_modules import Batch
from lm_modules.errors import UserError
from lm_modules.inference import generation
from lm_modules.inference.generation import Request, generate, prefill, run_requests
from lm_modules.inference.sampling import SamplingParams
from tests.weights import tiny

from .local import watch

PROMPT = tiny.TOKENS[0, :5].tolist()


def likeliest(model, tokens):
    return int(tiny.logits(model, torch.tensor([tokens]))[0, -1].argmax())


@pytest.mark.parametrize("kind", ["rwkv", "llama", "nanogpt", "hf-gptj"])
def test_greedy_tokens_are_those_of_whole_passes(kind, monkeypatch):
    monkeypatch.setattr(generation, "PREFILL_CHUNK", 2)
    model, tokens = tiny.ours(kind), list(PROMPT)
    for token in generate(model, PROMPT, 12, temperature=0):
        assert token == likeliest(model, tokens)
        tokens.append(token)
    assert len(tokens) == 17


@pytest.mark.parametrize("kind", ["llama", "nanogpt"])
def test_a_full_window_keeps_its_newer_half(kind):
    model, prompt = tiny.ours(kind, ctx_len=8), tiny.TOKENS[0].tolist()
    seen = prompt[-8:]
    for token in generate(model, prompt, 20, temperature=0):
        assert token == likeliest(model, seen)
        seen = [*seen, token] if len(seen) < 8 else [*seen, token][-4:]


def test_a_seed_fixes_the_text_and_training_is_undisturbed():
    model = tiny.ours("nanogpt", dropout=0.5).train()
    before = torch.get_rng_state()
    first, again, other, unseeded = (list(generate(model, PROMPT, 20, seed=seed)) for seed in (1, 1, 2, None))
    assert first == again
    assert other != first != unseeded
    assert torch.equal(torch.get_rng_state(), before)
    for _ in generate(model, PROMPT, 2):
        assert torch.is_grad_enabled()
        assert all(module.training for module in model.modules())


def test_stops_and_leaves_out_padding_ids():
    model = tiny.ours("llama")
    tokens = list(generate(model, PROMPT, 25, seed=0, vocab_size=6))
    assert max(tokens) == 5
    assert list(generate(model, PROMPT, 25, seed=0, vocab_size=6, stop_ids={5})) == tokens[: tokens.index(5)]


def test_compiled_blocks_run_eagerly():
    def backend(graph, inputs):
        raise AssertionError("generation compiled a block")

    model = tiny.ours("llama", compile=True)
    expected = list(generate(model, PROMPT, 3, seed=0))
    model.network.blocks[0].compile(backend=backend)
    assert list(generate(model, PROMPT, 3, seed=0)) == expected


@pytest.mark.parametrize(
    "change",
    [{"max_tokens": -1}, {"temperature": -1}, {"temperature": float("nan")}, {"top_k": -1}, {"top_p": 0}, {"top_p": 2}],
)
def test_bad_settings_are_refused_at_the_call(change):
    with pytest.raises(UserError, match=next(iter(change))):
        generate(tiny.ours("llama"), PROMPT, **{"max_tokens": 1} | change)


def test_bad_prompts_and_diverged_weights():
    model = tiny.ours("llama")
    with pytest.raises(UserError, match="at least one token"):
        generate(model, [], 1)
    with pytest.raises(UserError, match="token 41"):
        generate(model, [41], 1)
    model.network.norm.weight.data[0] = torch.nan
    with pytest.raises(UserError, match="not finite"):
        list(generate(model, [0], 1))


@pytest.mark.parametrize("kind", ["rwkv", "llama", "hf-gptj"])
def test_a_group_of_samples_shares_one_prefill_of_its_prompt(kind):
    model = tiny.ours(kind)
    state = model.new_state()
    expected = [list(generate(model, PROMPT, 6, seed=seed)) for seed in range(3)]
    requests = [Request(model, PROMPT, SamplingParams(6, seed=seed)) for seed in range(3)]
    passes = watch(model)
    prefill(model, [PROMPT[:-1]], state)
    assert len(list(run_requests(model, requests, batch_size=3, prefix_state=state))) == 3 * 6
    assert [request.completion for request in requests] == expected
    assert [(len(rows), len(rows[0])) for rows in passes] == [(1, 4), (1, 1)] + [(3, 1)] * 5
    assert state.position == 4


def test_sampling_inside_the_loss_of_a_packed_batch_ignores_its_documents():
    model, inputs = tiny.ours("llama"), torch.tensor([PROMPT])
    expected = list(generate(model, PROMPT, 4, temperature=0))
    with Batch(inputs, inputs, torch.tensor([[0, 1, 2, 0, 1]])).context:
        assert list(generate(model, PROMPT, 4, temperature=0)) == expected

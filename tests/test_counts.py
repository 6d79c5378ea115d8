"""What a GPU would do, counted without one. The scripts take torch over, so each runs in a process of its own."""

import json
import subprocess
import sys

import pytest

from .conftest import ROOT

pytestmark = pytest.mark.slow

NATIVE = ["rwkv4", "rwkv5", "rwkv6", "rwkv7", "llama", "windowed", "qwen35", "nanogpt"]


def run(script, *arguments):
    command = [sys.executable, "-m", f"benchmarks.{script}", *arguments]
    process = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert process.returncode == 0, process.stderr
    return [json.loads(line) for line in process.stdout.splitlines()]


@pytest.fixture(scope="module")
def counts(shared):
    return {row["count"]: row["result"] for row in run("counts")}


def waits(count, models):
    rows = run("waits", "--counts", count, "--models", *models)
    assert [row["model"] for row in rows] == models
    return {row["model"]: row["result"] for row in rows}


def test_an_update_that_is_not_logged_never_waits(shared):
    for model, ways in waits("updates", [*NATIVE, "wrapped"]).items():
        assert {"text", "packed", "lora", "dpo", "fp16", "muon"} <= ways.keys()
        assert not any(ways.values()), (model, ways)


def test_nor_does_fla_core_on_packed_documents(shared):
    assert run("waits", "--counts", "fla")[0]["result"] == {"wkv4": 0, "wkv6": 0, "wkv7": 0}


def test_a_sampled_token_takes_one_wait_whatever_the_batch(shared):
    for model, by_batch in waits("sampling", [*NATIVE, "wrapped"]).items():
        assert by_batch == {"1": 1, "6": 1}, model


def test_so_it_does_in_an_update_that_samples(shared):
    for model, ways in waits("rollouts", ["rwkv7", "llama", "qwen35", "wrapped"]).items():
        assert ways.keys() == {"grpo", "distill"}
        assert all(found["a token"] == 1 and found["others"] <= 3 for found in ways.values()), (model, ways)


def test_a_whole_run_compiles_four_graphs_at_most_and_no_block_runs_eagerly(shared):
    for model, ways in waits("graphs", NATIVE).items():
        assert {"text", "packed", "lora", "dpo"} <= ways.keys()
        for way, found in ways.items():
            most = 8 if (model, way) == ("qwen35", "chunks") else 4  # Its first chunk has no KV cache yet.
            assert 1 <= found["graphs"] <= most and found["calls"] > 20, (model, way, found)
            assert found["eager"] == found["waits"] == 0, (model, way, found)


@pytest.mark.parametrize("kind", ["packed", "packed, one document a row", "sliding window"])
def test_documents_and_windows_cost_no_more_than_plain_rows(counts, kind):
    assert counts[kind]["masked attention"] == 0
    assert counts[kind]["TFLOP"] <= counts["long"]["TFLOP"]
    # Each token has its own position, and so its own angles: 8 MB.
    assert round(counts[kind]["peak GB"], 1) <= round(counts["long"]["peak GB"], 1)


def test_lora_at_one_and_a_half_billion_weights(counts):
    assert counts["lora"]["peak GB"] + counts["lora"]["AdamW GB"] <= 9
    assert counts["lora"]["operators"] <= 5522 * 2 / 3  # peft's layers under autocast take 5,522.


def test_qlora_at_seven_billion_weights(counts):
    assert counts["qlora, 7B"]["peak GB"] + counts["qlora, 7B"]["AdamW GB"] < 10


def test_a_wrapped_model_takes_about_the_memory_of_a_native_one(counts):
    assert counts["wrapped"]["peak GB"] <= 1.2 * counts["native"]["peak GB"]


@pytest.mark.parametrize("kind", ["wrapped", "qwen35", "nanogpt", "rwkv7", "lora", "few tokens", "fp16", "dpo"])
def test_the_loss_is_always_fused(counts, kind):
    assert counts[kind]["fused loss"] > 0 and counts[kind]["softmax"] == 0


def test_muon_works_in_batches_and_on_each_ranks_share(counts):
    alone, sharded = counts["muon"], counts["muon, 7B on 8 ranks"]
    assert alone["TFLOP"] == alone["torch's TFLOP"] and alone["operators"] < alone["torch's operators"] / 10
    assert sharded["TFLOP"] == pytest.approx(sharded["torch's TFLOP"] / 8, abs=0.1)


@pytest.mark.parametrize("kind", ["llama", "rwkv7", "qwen35", "a long row"])
def test_the_settings_that_are_advised_do_fit(counts, kind):
    found = counts[f"advice for {kind}"]
    assert found["GB before"] > found["GB"] > found["GB after"] > found["GB"] / 4

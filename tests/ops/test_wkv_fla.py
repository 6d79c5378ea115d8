"""The backend on fla-core: under Triton's interpreter, its check on first use, and on CUDA."""

import json
import os
import subprocess
import sys
import warnings

import pytest
import torch
from torch.utils.checkpoint import checkpoint

from lm_modules.ops import fla_internals, wkv, wkv_chunked, wkv_fla

from ..conftest import ROOT
from .accuracy import OPS, assert_within, errors, make_inputs, on, packed, results

VALUES = torch.empty(1, 1, 1, 8)  # The check on first use reads only their device, dtype and heads.
HEADS = (2, 64)  # Triton compiles anew for each shape of heads. The models of test_gpu.py have this one too.


@pytest.fixture(scope="module")
def interpreted():
    """Triton chooses its interpreter as the kernels are imported, so they run in a process of their own."""
    environment = os.environ | {"TRITON_INTERPRET": "1", "CUDA_VISIBLE_DEVICES": ""}
    command = [sys.executable, "-m", "tests.ops.interpreted"]
    process = subprocess.run(command, cwd=ROOT, env=environment, capture_output=True, text=True)
    assert process.returncode == 0, process.stderr
    return json.loads(process.stdout)


@pytest.mark.slow
class TestInterpreted:
    @pytest.mark.parametrize("case", ["odd", "one token", "decays", "keys", "repeats", "documents", "compiled"])
    @pytest.mark.parametrize("op", OPS)
    def test_matches_the_reference(self, interpreted, op, case):
        assert_within(interpreted[op][case], 1e-4 if (op, case) == ("wkv4", "keys") else 1e-5)

    @pytest.mark.parametrize("version", "4567")
    def test_chunks_and_packing_change_no_loss_or_gradient(self, interpreted, version):
        assert_within(interpreted["networks"][version], 1e-5)

    @pytest.mark.parametrize("op", OPS)
    def test_the_recurrence_runs_forward_once_unless_its_pullback_is_dropped(self, interpreted, op):
        wanted = {"plain": 1, "compiled": 1, "inputs reused": 1, "checkpointed": 2, "handle copied": 2}
        for way, passes in wanted.items():
            found, calls, pullbacks_left = interpreted["passes"][op][way]
            assert (calls, pullbacks_left) == (passes, 0), way
            assert_within(found, 1e-5)

    def test_the_kernel_of_the_loss(self, interpreted):
        found = interpreted["loss"]
        for dtype, limit in (torch.float32, 1e-6), (torch.bfloat16, torch.finfo(torch.bfloat16).eps):
            alone, within, calls = found[str(dtype)]
            assert max(alone, within) < limit
            assert calls == 3  # The first-use check and two chunks.
        assert found["a target beyond is NaN"]

    def test_the_recurrent_kernels_pass_their_check_on_first_use(self, interpreted):
        assert interpreted["recurrent"] == [True, True]

    def test_the_gated_delta_rule(self, interpreted):
        assert interpreted["delta rule"]["error"] < 1e-5 and interpreted["delta rule"]["checks"] == [True, True]

    def test_a_decay_beyond_the_kernels_range_is_never_silent(self, interpreted):
        assert interpreted["too fast is NaN"]

    def test_no_kernel_is_left_to_the_autotuner(self, interpreted):
        assert set(interpreted["candidates"].values()) == {1}
        assert set(fla_internals.LAUNCH) <= set(interpreted["candidates"])

    def test_nothing_warns(self, interpreted):
        assert interpreted["warnings"] == []


@pytest.fixture
def unchecked():
    wkv._check_fla.cache_clear()
    yield
    wkv._check_fla.cache_clear()


def replace_fla(monkeypatch, run):
    monkeypatch.setitem(wkv._BACKENDS, "fla", run)


def wrong_gradient(op, inputs, state, cu_seqlens):
    r, k, w, u, v = inputs
    return wkv_chunked.run(op, [r, k, w, 1.01 * u - 0.01 * u.detach(), v], state, cu_seqlens)


def not_a_number(*arguments):
    y, state = wkv_chunked.run(*arguments)
    return y, state * torch.nan


@pytest.mark.usefixtures("unchecked")
class TestFirstUse:
    @pytest.mark.parametrize("kernel", [wrong_gradient, not_a_number])
    def test_a_wrong_kernel_is_refused_with_one_warning(self, monkeypatch, kernel):
        replace_fla(monkeypatch, kernel)
        with pytest.warns(UserWarning, match="wkv6 kernel is not usable.*differ from the reference") as caught:
            assert [wkv.fla_is_usable("wkv6", VALUES), wkv.fla_is_usable("wkv6", VALUES)] == [False, False]
        assert len(caught) == 1

    def test_documents_are_checked_apart(self, monkeypatch):
        def leaking(op, inputs, state, cu_seqlens):
            y, last = wkv_chunked.run(op, inputs, state[:1], None)
            return y, last + state - state[:1]

        replace_fla(monkeypatch, leaking)
        assert wkv.fla_is_usable("wkv6", VALUES)
        with pytest.warns(UserWarning, match="differ from the reference"):
            assert not wkv.fla_is_usable("wkv6", VALUES, packed=True)

    def test_a_missing_package_is_named(self, monkeypatch):
        monkeypatch.setitem(sys.modules, "fla.ops.rwkv4", None)
        monkeypatch.setattr(wkv_fla, "fla_kernels", fla_internals.fla_kernels.__wrapped__)
        with pytest.warns(UserWarning, match="ModuleNotFoundError.*Falling back"):
            assert not wkv.fla_is_usable("wkv4", VALUES)

    @pytest.mark.parametrize(
        "mode", [torch.inference_mode, lambda: torch.autocast("cpu"), lambda: torch.device("meta")]
    )
    def test_the_callers_mode_does_not_matter(self, monkeypatch, mode):
        replace_fla(monkeypatch, wkv_chunked.run)
        random_state = torch.get_rng_state()
        with mode():
            assert wkv.fla_is_usable("wkv7", VALUES)
        assert torch.equal(torch.get_rng_state(), random_state)

    def test_inside_activation_checkpointing(self, monkeypatch):
        replace_fla(monkeypatch, wkv_chunked.run)
        x = torch.tensor(3.0, requires_grad=True)
        checkpoint(lambda x: x * x * wkv.fla_is_usable("wkv4", VALUES), x, use_reentrant=False).backward()
        assert x.grad == 6


@pytest.mark.slow
def test_the_kernels_fit_the_shared_memory_of_a_t4(shared):
    script = f"import sys; sys.path.insert(0, {str(shared / 'standin')!r})" + ON_A_T4
    subprocess.run([sys.executable, "-c", script], cwd=ROOT, check=True)


ON_A_T4 = """
import absent_card, torch
kernels, limit = absent_card.target(75)
from lm_modules.ops import wkv

inputs = [torch.zeros(1, 200, 2, 64, dtype=torch.float16, requires_grad=True) for _ in range(6)]
wkv.run_on("fla", "wkv7", inputs, None, None)[0].sum().backward()
assert len(kernels) > 10 and all(kernel.metadata.shared <= limit for kernel in kernels.values())
"""


def limit(op, dtype, length, kind):
    if dtype == torch.float32 and op != "wkv4":
        return 1e-5
    # RWKV-4's kernel subtracts w from the largest exponent at each token, and the roundings add up.
    drift = 0 if op != "wkv4" else length * (5e-6 if kind == "keys" else 1e-7)
    # RWKV-7's gradients for a repeated key are small differences of large terms that were rounded to bfloat16.
    roundings = 4 if (op, dtype, kind) == ("wkv7", torch.bfloat16, "repeats") else 1
    return 1e-5 + drift + roundings * torch.finfo(dtype).eps


@pytest.mark.gpu
@pytest.mark.parametrize("op", OPS)
class TestOnCuda:
    @pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16], ids=str)
    def test_matches_the_reference(self, op, dtype):
        cases = [(length, "ordinary") for length in (1, 17, 64, 333)]
        cases += [(333, "decays"), (333, "keys"), (333, "repeats"), (4096, "slow"), (4096, "keys")]
        for length, kind in cases:
            floor = wkv_fla.WKV7_MIN_LOG_DECAY if op == "wkv7" else -1e4
            batch = 1 if length == 4096 else 3
            inputs = make_inputs(op, length, kind, batch, HEADS, dtype, state=length != 17, floor=floor)
            found = errors(on("fla", op), op, inputs, "cuda")
            print(op, dtype, length, kind, f"{max(found.values()):.1e}")
            assert_within(found, limit(op, dtype, length, kind))

    @pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
    def test_documents(self, op, dtype):
        inputs = packed(op, [3, 130, 1, 64, 17], heads=HEADS, dtype=dtype)
        assert_within(errors(on("fla", op), op, inputs, "cuda"), limit(op, dtype, 130, "ordinary"))

    @pytest.mark.parametrize("heads", [(3, 8), (1, 128)], ids=str)
    def test_other_head_sizes(self, op, heads):
        inputs = make_inputs(op, 100, heads=heads, dtype=torch.bfloat16)
        assert_within(errors(on("fla", op), op, inputs, "cuda"), torch.finfo(torch.bfloat16).eps)

    @pytest.mark.usefixtures("unchecked")
    def test_the_dispatcher_takes_it_in_one_graph_and_without_a_warning(self, op):
        inputs = make_inputs(op, 100, heads=HEADS, dtype=torch.bfloat16)
        compiled = torch.compile(getattr(wkv, op), backend="aot_eager", fullgraph=True)
        with warnings.catch_warnings():
            warnings.simplefilter("error", UserWarning)
            ours = results(compiled, inputs, "cuda")
        torch.testing.assert_close(ours, results(on("fla", op), inputs, "cuda"), rtol=0, atol=0)

    @pytest.mark.standin
    @pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16], ids=str)
    @torch.no_grad()
    def test_one_token_takes_the_recurrent_kernel(self, op, dtype):
        inputs = {name: x.to("cuda") for name, x in make_inputs(op, 1, heads=HEADS, dtype=dtype).items()}
        assert wkv.choose_backend(op, inputs["v"]) == ("fla" if op == "wkv4" else "recurrent")
        exact = getattr(wkv, op)(**{name: x.double() for name, x in inputs.items()})
        for ours, wanted in zip(getattr(wkv, op)(**inputs), exact, strict=True):
            assert (ours - wanted).norm() <= limit(op, dtype, 1, "ordinary") * wanted.norm()

    @pytest.mark.usefixtures("unchecked")
    def test_the_dispatcher_falls_back(self, op, monkeypatch):
        monkeypatch.setattr(wkv_fla, "fla_kernels", None)
        with pytest.warns(UserWarning, match="Falling back"):
            assert_within(errors(getattr(wkv, op), op, make_inputs(op, 100), "cuda"), 1e-5)

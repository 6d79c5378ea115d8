"""Runs fla's real kernels on the CPU, and prints what `test_wkv_fla.py` asserts on. Needs TRITON_INTERPRET=1."""

import builtins
import dataclasses
import gc
import json
import sys
import warnings
from contextlib import ExitStack
from functools import partial
from types import SimpleNamespace
from unittest import mock

import torch
import triton.language as tl
from torch.utils.checkpoint import checkpoint
from triton.runtime import Autotuner, interpreter

from lm_modules.ops import custom_op, delta_rule, fla_internals, loss, loss_triton, wkv, wkv_fla

from ..models.rwkv.tiny import BATCH, POSITIONS, loss_and_gradients, noisy
from . import test_delta_rule
from .accuracy import OPS, errors, make_inputs, on, packed, results


class Counter(int):
    """Compiled, a loop counter is a tensor. Interpreted, it is an int, which lacks this method."""

    def to(self, dtype):
        return self


def adapt_to_the_interpreter():
    fla_internals.fla_kernels()
    fla_internals.delta_rule_kernels()
    for name, module in list(sys.modules.items()):
        if name.startswith("fla.ops."):
            module.range = lambda *bounds: map(Counter, builtins.range(*bounds))
            if hasattr(module, "gather"):
                module.gather = lambda *args, **kwargs: tl.gather(*args, **kwargs)


def speed_up_the_interpreter():
    """Spare it two chores that take half its time and change no result."""
    # It checks each integer operation for overflow, and outside its debug mode ignores what it finds.
    builder = interpreter.interpreter_builder
    builder.options = dataclasses.replace(builder.options, sanitize_overflow=False)
    # It patches triton.language at every call of a kernel or a helper. Here the patches can stay.
    patch, patched = interpreter._patch_lang, set()

    def patch_once(function):
        if function.__module__ not in patched:
            patched.add(function.__module__)
            patch(function)
        return SimpleNamespace(restore=lambda: None)

    interpreter._patch_lang = patch_once


def report(op):
    function = on("fla", op)
    small = {"batch": 1, "heads": (1, 16), "floor": wkv_fla.WKV7_MIN_LOG_DECAY if op == "wkv7" else -1e4}
    cases = {
        "odd": make_inputs(op, 37, heads=(2, 8)),
        "one token": make_inputs(op, 1, state=False, **small),
        "decays": make_inputs(op, 37, "decays", **small),
        "keys": make_inputs(op, 37, "keys", **small),
        "repeats": make_inputs(op, 37, "repeats", **small),
        "documents": packed(op, [3, 18, 1], heads=(1, 16)),
    }
    found = {name: errors(function, op, inputs) for name, inputs in cases.items()}

    def checked(**inputs):
        assert wkv.fla_is_usable(op, inputs["v"])
        return function(**inputs)

    compiled = torch.compile(checked, backend="aot_eager", fullgraph=True)
    found["compiled"] = errors(compiled, op, make_inputs(op, 3, **small))
    return found


def forward_passes(op):
    """How often the recurrence runs for one backward pass, and the error of the gradients, in each way to call it."""
    function, kernels = on("fla", op), fla_internals.fla_kernels()
    inputs = make_inputs(op, 3, batch=1, heads=(1, 16))

    def amid_others(**inputs):  # Work on both sides, whose buffers the compiler may reuse.
        y, state = function(**{name: x + 0 for name, x in inputs.items()})
        return y * 1, state * 1

    def offloaded(**inputs):
        """Autograd keeps copies, and the tensors that the kernels saw are overwritten."""
        inputs = {name: x.clone() for name, x in inputs.items()}
        with torch.autograd.graph.saved_tensors_hooks(lambda x: x.clone() if x.dtype in copied else x, lambda x: x):
            outputs = function(**inputs)
        results = [y.clone() for y in outputs]
        for x in (*inputs.values(), *outputs):
            x.data.fill_(torch.nan)
        return results

    ways = {
        "plain": function,
        "compiled": torch.compile(amid_others, backend="aot_eager", fullgraph=True),
        "checkpointed": lambda **inputs: checkpoint(amid_others, use_reentrant=False, **inputs),
        "inputs reused": offloaded,
        "handle copied": offloaded,
    }
    found = {}
    for name, way in ways.items():
        copied = [torch.float32, torch.uint8] if name == "handle copied" else [torch.float32]
        spy = mock.Mock(side_effect=getattr(kernels, f"r{op}"))
        with mock.patch.object(wkv_fla, "fla_kernels", return_value=kernels._replace(**{f"r{op}": spy})):
            found[name] = [errors(way, op, inputs), spy.call_count, len(custom_op._pullbacks)]
    return found


def fused_loss():
    """The Triton kernel's distance from the plain form, alone and within the chunked loss. A row spans three blocks."""
    torch.manual_seed(0)
    size = 2 * loss_triton.BLOCK + 77
    hidden, weight = torch.randn(7, 8, requires_grad=True), torch.randn(size, 8, requires_grad=True)
    targets = torch.tensor([0, size - 1, -100, loss_triton.BLOCK, int((weight @ hidden[4]).argmax()), 5, 6])

    def distance(ours, wanted):
        return max(((x - y).norm() / y.norm()).item() for x, y in zip(ours, wanted, strict=True))

    def chunked(fused, dtype):
        with (
            mock.patch.multiple(loss, _can_use_triton=lambda x: fused, CPU_CHUNK=4 * size),
            torch.autocast("cpu", enabled=dtype == torch.bfloat16),
        ):
            value = loss.linear_cross_entropy(hidden, loss.HeadWeights(weight), targets, 0.05)
        return value, *torch.autograd.grad(value, (hidden, weight))

    found, rest = {}, (targets.clamp(min=0)[:, None], 0.05, torch.randn(7, 1))
    for dtype in (torch.float32, torch.bfloat16):
        logits = (hidden @ weight.T).detach().to(dtype)
        exact = logits.double()
        ours, wanted = loss_triton.loss_and_gradient(logits, *rest), loss.naive_loss_and_gradient(exact, *rest)
        with mock.patch.object(loss_triton, "loss_and_gradient", side_effect=loss_triton.loss_and_gradient) as spy:
            within = distance(chunked(True, dtype), chunked(False, dtype))
        found[str(dtype)] = [distance([ours, logits], [wanted, exact]), within, spy.call_count]
    beyond = loss_triton.loss_and_gradient(torch.zeros(1, 5), torch.tensor([[5]]), 0.0, None)
    return found | {"a target beyond is NaN": bool(beyond.isnan())}


def chunked_and_packed(version):
    """A network's distance on these kernels, in two chunks, from itself on the CPU's, which reads the row at once."""
    heads = {} if version == "4" else {"head_size": 16, "time_state": True}
    inputs, targets, positions = (x[:1] for x in (*BATCH, POSITIONS))  # Three documents, and one spans the chunks.

    def found(chunk_len):
        model = noisy(version, n_layer=1, n_embd=16, chunk_len=chunk_len, **heads)
        return loss_and_gradients(model, model.network(inputs, targets, positions=positions).loss)

    with mock.patch.object(wkv, "choose_backend", lambda *_: "fla"):
        ours = found(13)
    return {name: float((ours[name] - x).norm() / x.norm()) for name, x in found(0).items()}


def gated_delta_rule():
    """fla tunes these kernels by timing them, which the interpreter cannot do. So each takes its first candidate."""

    def first_candidate(tuner, *args, **kwargs):
        return tuner.fn.run(*args, **kwargs, **tuner.configs[0].all_kwargs())

    inputs = test_delta_rule.make_inputs(key_heads=1, heads=2)
    with ExitStack() as patches:
        for tuner_class in Autotuner, *Autotuner.__subclasses__():
            patches.enter_context(mock.patch.object(tuner_class, "run", first_candidate))
        return {
            "error": test_delta_rule.largest_error(partial(delta_rule.run_on, "fla"), inputs),
            "checks": [
                delta_rule.is_usable(way, torch.device("cpu"), torch.float32, (1, 16, 2, 32))
                for way in ("fla", "recurrent")
            ],
        }


if __name__ == "__main__":
    adapt_to_the_interpreter()
    speed_up_the_interpreter()
    gc.freeze()
    candidates, launch = {}, Autotuner.run

    def counting_launch(tuner, *args, **kwargs):
        candidates[tuner.base_fn.__name__] = len(tuner.configs)
        return launch(tuner, *args, **kwargs)

    Autotuner.run = counting_launch
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        warnings.filterwarnings("ignore", module="triton.runtime.interpreter|numpy")  # About lanes that are masked.
        warnings.filterwarnings("ignore", "Triton is not supported on current platform")
        found = {op: report(op) for op in OPS}
        found["passes"] = {op: forward_passes(op) for op in OPS}
        found["delta rule"] = gated_delta_rule()
        found["loss"] = fused_loss()
        cpu = torch.device("cpu")
        found["recurrent"] = [wkv._check_recurrent(op, cpu, torch.float32, (2, 24)) for op in ("wkv6", "wkv7")]
        found["networks"] = {version: chunked_and_packed(version) for version in "4567"}
        too_fast = results(on("fla", "wkv7"), make_inputs("wkv7", 5, "decays", batch=1, heads=(1, 16), floor=-3))
    found["too fast is NaN"] = bool(too_fast["y"].isnan().all())
    print(json.dumps(found | {"candidates": candidates, "warnings": [str(w.message) for w in caught]}))

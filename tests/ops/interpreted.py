"""Runs fla's real kernels on the CPU, and prints what `test_fla.py` asserts on. Needs TRITON_INTERPRET=1."""

import builtins
import json
import sys
import warnings

import torch
import triton.language as tl
from triton.runtime import Autotuner

from lm_modules.ops import fla, fla_setup

from .accuracy import OPS, errors, make_inputs, results


class Counter(int):
    """Compiled, a loop counter is a tensor. Interpreted, it is an int, which lacks this method."""

    def to(self, dtype):
        return self


def adapt_to_the_interpreter():
    fla_setup.fla_ops()
    for name, module in list(sys.modules.items()):
        if name.startswith("fla.ops."):
            module.range = lambda *bounds: map(Counter, builtins.range(*bounds))
            if hasattr(module, "gather"):
                module.gather = lambda *args, **kwargs: tl.gather(*args, **kwargs)


def report(op):
    function = getattr(fla, op)
    small = {"batch": 1, "heads": (1, 16), "floor": fla.WKV7_FLOOR if op == "wkv7" else -1e4}
    cases = {
        "odd": make_inputs(op, 37, heads=(2, 8)),
        "one token": make_inputs(op, 1, state=False, **small),
        "decays": make_inputs(op, 37, "decays", **small),
        "keys": make_inputs(op, 37, "keys", **small),
        "repeats": make_inputs(op, 37, "repeats", **small),
    }
    found = {name: errors(function, op, inputs) for name, inputs in cases.items()}

    def checked(**inputs):
        assert fla.usable(op, inputs["v"].device, inputs["v"].dtype, tuple(inputs["v"].shape[2:]))
        return function(**inputs)

    compiled = torch.compile(checked, backend="aot_eager", fullgraph=True)
    found["compiled"] = errors(compiled, op, make_inputs(op, 3, **small))
    return found


if __name__ == "__main__":
    adapt_to_the_interpreter()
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
        too_fast = results(fla.wkv7, make_inputs("wkv7", 5, "decays", batch=1, heads=(1, 16), floor=-3))
    found["too fast is NaN"] = bool(too_fast["y"].isnan().all())
    print(json.dumps(found | {"candidates": candidates, "warnings": [str(w.message) for w in caught]}))

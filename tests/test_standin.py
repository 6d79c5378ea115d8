"""Runs the GPU tests that are marked `standin` on a device that computes on the CPU, with plain kernels."""

import os
import re
import subprocess
import sys

import pytest

from .conftest import ROOT

FILES = {
    "commands": ["tests/commands/test_gpu_defaults.py"],
    "models": ["tests/models/test_gpu.py", "tests/inference/test_decoding.py", "tests/test_gpu.py", "tests/ops"],
    "objectives": ["tests/objectives/test_gpu.py"],
}


@pytest.mark.slow
@pytest.mark.parametrize("files", FILES.values(), ids=FILES)
def test_on_the_stand_in(shared, files):
    script = f"import sys; sys.path.insert(0, {str(shared / 'standin')!r}); import standin, pytest; "
    script += "sys.exit(pytest.main(sys.argv[1:]))"
    environment = {name: value for name, value in os.environ.items() if not name.startswith("PYTEST_")}
    command = [sys.executable, "-c", script, "-q", "-m", "standin", "-p", "no:cacheprovider", *files]
    process = subprocess.run(command, cwd=ROOT, env=environment, capture_output=True, text=True)
    assert process.returncode == 0, process.stdout[-20_000:] + process.stderr
    assert re.search(r"\d+ passed", process.stdout) and "skipped" not in process.stdout.splitlines()[-1]

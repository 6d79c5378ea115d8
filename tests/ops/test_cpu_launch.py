"""The kernels' cache and threads, in processes that have not yet imported a kernel."""

import json
import os
import shutil
import subprocess
import sys

import pytest

from tests.conftest import ROOT

pytestmark = pytest.mark.slow

# Each case is a fork of this program, which spares it the import of torch and Numba. It exits with its cache hits.
SCRIPT = """
import json, os
import numba, torch

def check(x):
    from lm_modules.ops.cpu import rwkv

    result = rwkv.squared_relu(x)
    assert torch.equal(result, x.relu() ** 2)
    return result  # Not x: a loader's worker moves what it returns to shared memory, while the next call would read it.

def start(home="home", in_workers=False):
    pid = os.fork()
    if pid:
        return pid
    os.environ["HOME"] = os.path.abspath(home)
    x = torch.randn(2**18)
    check(x)
    if in_workers:
        options = {"num_workers": 1, "collate_fn": check, "multiprocessing_context": "fork"}
        assert len(list(torch.utils.data.DataLoader([x] * 3, None, **options))) == 3
        check(x)
    from lm_modules.ops.cpu import rwkv

    os._exit(10 + rwkv._squared_relu._compiled[torch.float32, torch.float32].cache_hits)

def hits(pid):
    return os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]) - 10

found = {"at once": [hits(pid) for pid in [start(), start()]], "again": hits(start())}
with open("lm_modules/ops/cpu/simd.py", "a") as source:
    source.write("# Changed.")
found["changed"] = hits(start())
found["nowhere"] = hits(start(home="lm_modules/__init__.py", in_workers=True))
print(json.dumps(found))
"""


@pytest.fixture(scope="module")
def cache_hits(tmp_path_factory):
    """Runs the cases on a copy of the ops where no cache can be written beside the source, not even by root."""
    folder = tmp_path_factory.mktemp("launch")
    package = folder / "lm_modules"
    shutil.copytree(ROOT / "lm_modules" / "ops", package / "ops", ignore=shutil.ignore_patterns("__pycache__"))
    (package / "__init__.py").touch()
    (package / "ops" / "cpu" / "__pycache__").touch()
    (folder / "home").mkdir()
    environment = {name: value for name, value in os.environ.items() if not name.startswith(("NUMBA_", "XDG_"))}
    environment["PATH"] = ""  # There is no compiler either.
    command = [sys.executable, "-c", SCRIPT]
    process = subprocess.run(command, cwd=folder, env=environment, capture_output=True, text=True, timeout=300)
    assert (process.returncode, process.stderr) == (0, "")
    return json.loads(process.stdout)


def test_ranks_fill_the_users_cache_at_once_and_a_changed_helper_is_noticed(cache_hits):
    assert min(cache_hits["at once"]) == 0
    assert (cache_hits["again"], cache_hits["changed"]) == (1, 0)


def test_kernels_run_with_nowhere_to_write_and_in_forked_loader_workers(cache_hits):
    assert cache_hits["nowhere"] == 0

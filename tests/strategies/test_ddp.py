"""How ranks start and end: under our launcher, and under torchrun."""

import multiprocessing
import os
import signal
import subprocess
import sys
import time
from contextlib import contextmanager, suppress
from functools import partial
from unittest import mock

import psutil
import pytest
from lightning_utilities.core.rank_zero import rank_zero_only
from pytorch_lightning.plugins.environments import LightningEnvironment

from lm_modules.commands.main import main
from lm_modules.strategies import ddp

from ..conftest import ROOT
from .ranks import on_ranks, run_ranks
from .test_commands import assert_same_losses, losses, one_process, tiny_fit  # noqa: F401

pytestmark = pytest.mark.slow
FORK = multiprocessing.get_context("fork")

# The main thread keeps the GIL until it exits, as it may on a busy machine, while Gloo waits to free a tensor.
LATE_GLOO = """
import os, sys, time
import torch, torch.distributed as dist
from lm_modules.callbacks import GracefulStop

os.environ["GLOO_SOCKET_IFNAME"] = "lo0" if sys.platform == "darwin" else "lo"
dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
sys.setswitchinterval(100)
dist.all_gather([torch.empty(2**24)], torch.ones(2**24), async_op=True)
end = time.monotonic() + 1
while time.monotonic() < end:
    pass
sys.exit(143)
"""


@contextmanager
def started(*arguments, cwd):
    environment = os.environ | {"PYTHONPATH": str(ROOT), "OMP_NUM_THREADS": "1", "CUDA_VISIBLE_DEVICES": ""}
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    with subprocess.Popen(
        [sys.executable, *arguments], cwd=cwd, env=environment, start_new_session=True, **pipes
    ) as run:
        try:
            yield run
        finally:
            with suppress(ProcessLookupError):
                os.killpg(run.pid, signal.SIGKILL)


def wait_for(path, is_running):
    deadline = time.monotonic() + 240
    while not path.exists():
        assert is_running() and time.monotonic() < deadline
        time.sleep(0.05)


def endless_fit(folder, strategy):
    return tiny_fit(folder, strategy, "--trainer.max_steps", "1000000")


def test_sigterm_to_the_first_process_stops_every_rank_cleanly(tmp_path):
    with started(str(ROOT / "cli.py"), *endless_fit(tmp_path, "zero3"), cwd=tmp_path) as process:
        wait_for(tmp_path / "checkpoints" / "best.ckpt", lambda: process.poll() is None)
        process.terminate()
        out, err = process.communicate(timeout=120)  # The pipes close when every rank has gone.
    assert process.returncode == 143 and out.count("Parameters") == 1, err
    last = max(losses(tmp_path))
    assert (out + err).count(f"Stopped by SIGTERM after step {last}") == 1 and len(err.strip().splitlines()) <= 1
    assert (tmp_path / "checkpoints" / f"step-{last}.ckpt" / "weights.ckpt").is_file()


def test_a_late_gloo_thread_does_not_abort_the_exit(tmp_path):
    (tmp_path / "late.py").write_text(LATE_GLOO)
    with started(str(tmp_path / "late.py"), cwd=tmp_path) as process:
        _, err = process.communicate(timeout=120)
    assert process.returncode == 143, err


class ForkedRank:
    """Stands in for the `Popen` of a further rank, so that it need not import everything again."""

    def __init__(self, program):
        theirs, self._environment = FORK.Pipe(duplex=False)
        self._process = FORK.Process(target=self._run, args=(program, theirs))
        self._process.start()
        self.kill, self.wait = self._process.kill, self._process.join

    @staticmethod
    def _run(program, environment):
        os.environ.update(environment.recv())
        rank_zero_only.rank = int(os.environ["LOCAL_RANK"])
        program()

    def start(self, command, env, cwd):
        self._environment.send(env)
        return self

    def poll(self):
        return self._process.exitcode


def kill_one_rank(program, ready, victim):
    """Run a program that starts its second rank, and kill a rank once the file `ready` exists.

    Returns the first rank's exit status, after every rank has gone.
    """

    def first_rank():
        launcher = "pytorch_lightning.strategies.launchers.subprocess_script"
        with mock.patch(f"{launcher}.subprocess", Popen=ForkedRank(program).start):
            program()

    all_gone, held_by_ranks = FORK.Pipe(duplex=False)
    first = FORK.Process(target=first_rank)
    first.start()
    held_by_ranks.close()
    ranks = [psutil.Process(first.pid)]
    try:
        wait_for(ready, first.is_alive)
        ranks += ranks[0].children()
        ranks[victim].kill()
        assert all_gone.poll(60)
        first.join()
        return first.exitcode
    finally:
        for rank in ranks:
            with suppress(psutil.NoSuchProcess):
                rank.kill()


def test_a_killed_rank_ends_the_run_with_one_message(tmp_path):
    program, ready = partial(main, endless_fit(tmp_path, "fsdp")), tmp_path / "checkpoints" / "best.ckpt"
    (run,) = run_ranks(1, kill_one_rank, program, ready, victim=1, environments=[{}])
    assert run.value == 1 and "Rank 1 of this node was killed" in run.output and "Traceback" not in run.output


def wait_as_under_nccl(folder):
    """Two ranks that wait in a way that a peer's death does not interrupt."""

    def wait():
        (folder / f"ready-{os.environ['LOCAL_RANK']}").touch()
        time.sleep(600)

    ddp._GRACE = 0.1
    ddp.Launcher(LightningEnvironment(), 2, 1).launch(wait)


@pytest.mark.parametrize("victim", [0, 1])
def test_a_death_ends_a_rank_that_cannot_notice_it(tmp_path, victim):
    program = partial(wait_as_under_nccl, tmp_path)
    statuses = on_ranks(1, kill_one_rank, program, tmp_path / "ready-1", victim, environments=[{}])
    assert statuses == [1 if victim else -signal.SIGKILL]


def torchrun_node(script, argv):
    """The real torchrun, which is told to fork its worker."""
    from torch.distributed import run

    options = f"--nnodes 2 --nproc-per-node 1 --node-rank {os.environ['NODE']} --start-method fork --run-path"
    address = f"--master-addr 127.0.0.1 --master-port {os.environ.pop('MASTER_PORT')}"
    run.main([*options.split(), *address.split(), str(script), *argv])


def test_two_torchrun_nodes_train_one_model(tmp_path, one_process):  # noqa: F811
    script = tmp_path / "fit.py"
    # Only the workers' errors count. torchrun itself warns when its first node happens to leave before the second.
    script.write_text(
        "import os\n"
        f"os.dup2(os.open({str(tmp_path / 'stderr-')!r} + os.environ['NODE'], os.O_WRONLY | os.O_CREAT), 2)\n"
        "from lm_modules.commands.main import main\nassert main() == 0"
    )
    nodes = [{"NODE": "0"}, {"NODE": "1"}]
    first, second = run_ranks(2, torchrun_node, script, tiny_fit(tmp_path / "run", "fsdp"), environments=nodes)
    stderr = "".join((tmp_path / f"stderr-{node}").read_text() for node in "01")
    assert (stderr, first.error, second.error, second.output) == ("", None, None, "")
    assert "FSDP on 2 CPU processes over 2 nodes" in first.output
    assert_same_losses(tmp_path / "run", one_process)

"""The process groups beside Lightning's own: their timeouts, and Gloo between NCCL nodes."""

import os
import socket
from datetime import timedelta
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from pytorch_lightning import Callback

from lm_modules.callbacks.core import ranks
from lm_modules.callbacks.errors import RunError
from lm_modules.strategies.deepspeed import DeepSpeed
from lm_modules.strategies.fsdp import FSDP

from .ranks import on_ranks
from .runs import train

pytestmark = pytest.mark.slow
HOURS = timedelta(hours=3)


def timeouts():
    """Those of every group in the process, after runs that have made all the kinds there are."""

    class Twin(Callback):
        def on_train_start(self, trainer, _):
            ranks.new_host_group(trainer.strategy)

    for strategy in (FSDP(2, timeout=HOURS), DeepSpeed(timeout=HOURS)):
        train("llama", strategy, 2, steps=1, callbacks=[Twin()], options={"n_layer": 1})
    groups = dist.distributed_c10d._world.pg_map
    return [group._get_backend(torch.device("cpu")).options._timeout for group in groups]


def test_every_group_has_the_strategys_timeout():
    for found in on_ranks(2, timeouts):
        assert len(found) >= 5 and set(found) == {HOURS}


def between_nodes():
    """Two nodes whose default group passes for NCCL. The host name of one stands for loopback."""
    rank = int(os.environ["LOCAL_RANK"])
    dist.init_process_group("gloo", rank=rank, world_size=2)
    os.environ.pop("GLOO_SOCKET_IFNAME", None)
    strategy = SimpleNamespace(num_nodes=2, root_device=torch.device("cpu"), is_global_zero=True)
    trainer = SimpleNamespace(strategy=strategy, world_size=2)
    address = [(None, None, None, None, (("192.0.2.1", "127.0.1.1")[rank], 0))]
    with (
        mock.patch.object(dist, "get_backend", return_value="nccl"),
        mock.patch.object(socket, "getaddrinfo", return_value=address),
        mock.patch.object(dist, "new_group", side_effect=RuntimeError("Connection refused")),
    ):
        with pytest.warns(UserWarning, match="GLOO_SOCKET_IFNAME"):
            agreed = ranks.all_reduce_max(trainer, rank + 5), ranks.all_gather(trainer, rank)
        os.environ["GLOO_SOCKET_IFNAME"] = "wrong0"
        with pytest.raises(RunError, match="Connection refused.*GLOO_SOCKET_IFNAME"):
            ranks.new_host_group(strategy)
    return agreed


def test_nodes_that_gloo_cannot_join_agree_without_it():
    assert on_ranks(2, between_nodes) == [(6, [0, 1])] * 2

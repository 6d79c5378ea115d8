"""Times several contenders in turn, each in a process of its own, so that each has its own peak memory."""

import math
import multiprocessing
import resource
import sys
import time
from collections.abc import Sequence
from multiprocessing.connection import Connection
from typing import Any, NamedTuple

import torch

from .contenders import Contender, prepare

# The least seconds of a turn, and of all one contender's turns. Many short turns even out a busy host best.
TURN, ALL_TURNS = 0.15, 4.0


class Timing(NamedTuple):
    seconds: list[float]  # For an update, in each round.
    tokens: int
    flops: int
    peak_bytes: int


def _serve(pipe: Connection, contender: Contender, device: str) -> None:
    def turn(steps: int) -> float:
        start = time.perf_counter()
        for _ in range(steps):
            work.step()
        if device != "cpu":
            torch.accelerator.synchronize()
        return (time.perf_counter() - start) / steps

    work = prepare(contender, device)
    seconds = turn(1)  # Compiles, and allocates the optimiser's state.
    if seconds < 3 or contender.variant == "compiled":
        seconds = turn(1)
    pipe.send("ready")
    while pipe.recv():
        seconds = turn(math.ceil(TURN / seconds))
        pipe.send(seconds)
    resident = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    pipe.send((work.tokens, work.flops, resident if device == "cpu" else torch.accelerator.max_memory_allocated()))


def race(contenders: Sequence[Contender], rounds: int, device: str = "cpu") -> dict[Contender, Timing]:
    """Give each contender one turn in every round. Only one runs at a time."""
    # Every process starts from one that has imported both sides' libraries, so these weigh the same in each.
    context: Any = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload([__name__])
    pipes, processes = {}, []
    try:
        for contender in contenders:
            pipes[contender], theirs = context.Pipe()
            processes.append(context.Process(target=_serve, args=(theirs, contender, device)))
            processes[-1].start()
            theirs.close()
            pipes[contender].recv()

        def ask(contender: Contender, go_on: bool) -> Any:
            time.sleep(0.02)  # The last contender's threads spin for a moment before they sleep.
            pipes[contender].send(go_on)
            return pipes[contender].recv()

        seconds: dict[Contender, list[float]] = {contender: [] for contender in contenders}
        deadline, index = time.perf_counter() + ALL_TURNS * len(contenders), 0
        while index < rounds or time.perf_counter() < deadline:
            for contender in contenders[:: -1 if index % 2 else 1]:
                seconds[contender].append(ask(contender, True))
            index += 1
        return {contender: Timing(seconds[contender], *ask(contender, False)) for contender in contenders}
    finally:
        for process in processes:
            process.kill()
            process.join()

"""What the sweeps of GPU kernels share: compiling side by side, and timing from a graph."""

import multiprocessing
import os
from collections.abc import Callable, Iterable
from concurrent.futures import ProcessPoolExecutor
from functools import cache
from typing import Any

import torch

from headrace.config.engine import EngineConfig
from headrace.platforms import select_platform

RECORDED: list[Any] = []  # the graphs' memory pool lives only as long as one of them
FORKS = 8


@cache
def platform() -> Any:
    return select_platform(EngineConfig(model="", device="gpu"))


def compile_first(warm: Callable[..., None], tasks: Iterable[tuple[Any, ...]]) -> None:
    """Fill Triton's cache from forks. Call it before this process takes the GPU."""
    torch.set_num_threads(1)  # threads do not survive a fork
    forks = min(len(os.sched_getaffinity(0)), FORKS)
    with ProcessPoolExecutor(forks, multiprocessing.get_context("fork")) as pool:
        for task in tasks:
            pool.submit(warm, *task)  # what fails there is reported when it is timed


def microseconds(calls: list[Callable[[], Any]], replays: int = 3) -> float:
    """The mean time of one of these calls, when they are replayed one after the other."""

    def work() -> None:
        for call in calls:
            call()

    calls[0]()
    replay = platform().record(work)
    RECORDED.append(replay)
    start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    replay()
    start.record()
    for _ in range(replays):
        replay()
    end.record()
    end.synchronize()
    return 1000 * start.elapsed_time(end) / (replays * len(calls))

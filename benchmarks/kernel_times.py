"""Where a workload's GPU time goes: one line a kernel, and the time in which none ran.

Usage: kernel_times.py SHAPE [WORKLOAD ...]
"""

import argparse
import itertools
import time
from collections import defaultdict
from collections.abc import Callable
from functools import partial
from pathlib import Path

import workloads
from torch.autograd import DeviceType
from torch.profiler import ProfilerActivity, profile

from headrace.config.engine import EngineConfig
from headrace.engine.core import Engine
from headrace.protocol.request import Request, Sampling

IDS = itertools.count()


def run(engine: Engine, work: workloads.Workload) -> None:
    for prompt, length in zip(work.prompts, work.output_lengths, strict=True):
        engine.scheduler.add(Request(next(IDS), prompt, length, Sampling(work.temperature)))
    while not engine.scheduler.idle:
        engine.step()


def report(name: str, work: Callable[[], object]) -> None:
    with profile(activities=[ProfilerActivity.CUDA]) as trace:
        started = time.perf_counter()
        work()
        seconds = time.perf_counter() - started
    events = trace.profiler.kineto_results.events()
    spans = [
        (e.end_ns(), e.start_ns(), e.name()) for e in events if e.device_type() == DeviceType.CUDA
    ]
    # Kernels may overlap, so each is charged from the end of the one before it.
    charged, reached = defaultdict(list), 0
    for end, start, kernel in sorted(spans):
        charged[kernel].append((end - max(start, reached)) / 1e9)
        reached = end
    idle = seconds - sum(map(sum, charged.values()))
    print(f"{name}: {seconds:.3f} s under the profiler, {idle:.3f} s idle")
    for kernel, times in sorted(charged.items(), key=lambda item: -sum(item[1]))[:14]:
        mean = sum(times) / len(times) * 1e6
        print(f"  {sum(times):7.3f} s {len(times):7} x {mean:7.1f} us  {kernel[:60]}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("shape", help="a folder name under shapes/")
    parser.add_argument("workloads", nargs="*", default=list(workloads.SHAPES))
    args = parser.parse_args()
    folder = Path(__file__).parent / "shapes" / args.shape
    engine = Engine(
        EngineConfig(model=str(folder), load_format="dummy", max_model_len=16384), folder
    )
    run(engine, workloads.Workload([[100 + i] * 200 for i in range(64)], [16] * 64, 0.6))
    for name in args.workloads:
        report(name, partial(run, engine, workloads.build(name)))


if __name__ == "__main__":
    main()

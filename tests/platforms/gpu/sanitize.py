"""Runs the GPU kernels under compute-sanitizer, by way of the ops' tests, a process to a core.

memcheck takes every test. The slower tools take a few for each kernel. Exits with 1 if a tool finds
anything, or if a kernel never ran. This module is also the pytest plugin of those processes.

Usage: python -m tests.platforms.gpu.sanitize [--tools TOOL...] [--limit SECONDS] [PATH...]
"""

import argparse
import json
import os
import re
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext
from pathlib import Path

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map_only

from headrace.platforms.cpu.cores import allowed_cores

ROOT = Path(__file__).parents[3]
TOOLS = ("memcheck", "racecheck", "synccheck")
OURS = "regex=^[a-z][a-z0-9_]*_kernel$"  # PyTorch's names are mangled
LARGE = re.compile("full_size|real_heads")
NOISE = re.compile("Host Frame|Saved host|site-packages|^Extension modules")
TESTS_PER_KERNEL = 2
RACECHECK_SINCE = 2026  # older ones miss the barriers by which warp groups get their work
MOST_PROCESSES = 16  # each takes about 1 GB of the GPU


def pytest_addoption(parser):
    parser.addoption("--share", help="INDEX/COUNT: the part of the tests to run")
    parser.addoption("--launches", help="a file to which each test's kernels are added")


@pytest.hookimpl(trylast=True)
def pytest_collection_modifyitems(config, items):
    def wanted(item):
        dtype = item.callspec.params.get("dtype") if hasattr(item, "callspec") else None
        return dtype in (None, "bfloat16") and not LARGE.search(item.name)

    index, count = map(int, config.getoption("share").split("/"))
    items[:] = [item for item in items if wanted(item)][index::count]


@pytest.fixture(autouse=True)
def note_launches(request, monkeypatch):
    from triton.runtime.jit import JITFunction

    run, names = JITFunction.run, set()

    def noting(kernel, *args, **options):
        names.add(kernel.__name__)
        return run(kernel, *args, **options)

    monkeypatch.setattr(JITFunction, "run", noting)
    yield
    with Path(request.config.getoption("launches")).open("a") as file:
        print(json.dumps([request.node.nodeid, sorted(names)]), file=file)


class ProductsOnTheCpu(TorchDispatchMode):
    """Under racecheck, cuBLAS faults if its kernels are filtered out, even with none of ours."""

    NAMES = ("mm", "addmm", "bmm", "baddbmm", "linear", "matmul", "einsum", "_scaled_mm")

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        kwargs, name = dict(kwargs or {}), op.overloadpacket.__name__
        if name not in self.NAMES:
            return op(*args, **kwargs)
        like, out = args[1][0] if name == "einsum" else args[0], kwargs.pop("out", None)
        if not like.is_cuda:
            return op(*args, **kwargs, **({} if out is None else {"out": out}))
        args = tree_map_only(torch.Tensor, lambda tensor: tensor.cpu().float(), args)
        dtype = next((each for each in args if isinstance(each, torch.dtype)), like.dtype)
        args = [each for each in args if not isinstance(each, torch.dtype)]
        if name == "_scaled_mm":
            left, right, left_scale, right_scale, bias, *_ = *args, None
            found = (left * left_scale) @ (right * right_scale) + (0 if bias is None else bias)
        else:
            found = getattr(torch.ops.aten, name)(*args, **kwargs)
        return found.to(like.device, dtype) if out is None else out.copy_(found)


@pytest.fixture(autouse=True)
def without_cublas(request):
    racing = Path(request.config.getoption("launches")).name == "racecheck"
    with ProductsOnTheCpu() if racing else nullcontext():
        yield


def run_share(tool, tests, share, launches, limit):
    """Returns what it printed, if it failed. It stops there, since a fault spoils the context."""
    command = ["compute-sanitizer", "--tool", tool, "--error-exitcode", "1", "--print-limit", "3"]
    command += ["--kernel-name", OURS, "--report-api-errors", "no"]
    command += ["--target-processes", "application-only"]  # not the compilers
    command += ["--launch-timeout", str(limit)]  # past it the tool hangs, and imports can be slow
    command += [
        sys.executable,
        "-m",
        "pytest",
        "-xq",
        "--tb=line",
        "-m",
        "gpu",
        "-p",
        __spec__.name,
    ]
    command += ["-p", "no:cacheprovider", f"--share={share}", f"--launches={launches}", *tests]
    # With its cache, PyTorch would put tensors side by side, where an overrun does not show.
    uncached = {"PYTORCH_NO_CUDA_MEMORY_CACHING": "1"} if tool == "memcheck" else {}
    with subprocess.Popen(
        command, cwd=ROOT, env=os.environ | uncached | {"OMP_NUM_THREADS": "1"}, text=True,
        stdout=subprocess.PIPE, stderr=subprocess.STDOUT, start_new_session=True,
    ) as process:  # fmt: skip
        try:
            output = process.communicate(timeout=limit)[0]
        except subprocess.TimeoutExpired:
            os.killpg(process.pid, signal.SIGKILL)
            output = f"{process.communicate()[0]}\nStopped after {limit} s."
    if process.returncode in (0, pytest.ExitCode.NO_TESTS_COLLECTED):
        return None
    lines = [line for line in output.splitlines() if not NOISE.search(line)]
    return "\n".join([f"--- {tool}, share {share}", *lines[:40], *lines[40:][-10:]])


def run_tools(tools, tests, folder, limit):
    """The tools share the cores. Returns whether all was well, and each kernel's tests."""
    started, count = time.monotonic(), max(1, min(allowed_cores(), MOST_PROCESSES) // len(tools))
    shares = [(tool, f"{index}/{count}") for tool in tools for index in range(count)]
    with ThreadPoolExecutor(len(shares)) as pool:
        runs = [pool.submit(run_share, t, tests, share, folder / t, limit) for t, share in shares]
    for failure in (failures := [run.result() for run in runs if run.result()]):
        print(failure)
    sources = (path.read_text() for path in (ROOT / "src/headrace/platforms").rglob("*.py"))
    kernels = {name for source in sources for name in re.findall(r"def (\w+_kernel)\(", source)}
    well, launched = not failures, defaultdict(set)
    for tool in tools:
        (folder / tool).touch()
        records = [json.loads(line) for line in (folder / tool).read_text().splitlines()]
        for test, names in records:
            for name in names:
                launched[name].add(test)
        missed = sorted(kernels.difference(*(names for _, names in records)))
        well &= not missed
        print(
            f"{tool}: {len(records)} tests in {time.monotonic() - started:.0f} s, "
            f"{sum(f.startswith(f'--- {tool}') for f in failures)} of {count} processes failed; "
            f"of {len(kernels)} kernels, never ran: {', '.join(missed) or 'none'}",
            flush=True,
        )
    return well, launched


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("paths", nargs="*", default=["tests/ops"])
    parser.add_argument("--tools", nargs="+", choices=TOOLS, default=TOOLS)
    parser.add_argument("--limit", type=int, default=600, help="seconds for one process")
    arguments = parser.parse_args()
    if not shutil.which("compute-sanitizer"):
        sys.exit("compute-sanitizer was not found. It comes with NVIDIA's CUDA toolkit.")
    version = subprocess.check_output(["compute-sanitizer", "--version"], text=True)
    year = int(re.search(r"Version (\d+)", version)[1])
    if "racecheck" in arguments.tools and year < RACECHECK_SINCE:
        sys.exit(
            f"racecheck from {year} reports false hazards on Hopper. Put compute-sanitizer 2026.1 "
            "(CUDA 13.2) or newer on the PATH, or pass --tools memcheck synccheck."
        )
    well, tests = True, arguments.paths
    with tempfile.TemporaryDirectory() as folder:
        if "memcheck" in arguments.tools:
            well, launched = run_tools(["memcheck"], tests, Path(folder), arguments.limit)
            spread = (
                sorted(some)[:: -(-len(some) // TESTS_PER_KERNEL)] for some in launched.values()
            )
            tests = sorted({test for some in spread for test in some})
        if tests and (others := [tool for tool in arguments.tools if tool != "memcheck"]):
            well &= run_tools(others, tests, Path(folder), arguments.limit)[0]
    return int(not well)


if __name__ == "__main__":
    sys.exit(main())

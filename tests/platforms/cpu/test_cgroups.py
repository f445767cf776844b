"""Threads and memory follow the limits of the process's cgroup, and of those above it."""

import pytest

from headrace.config.engine import EngineConfig
from headrace.platforms.cpu import cgroups, cores
from headrace.platforms.cpu.platform import CpuPlatform


@pytest.fixture
def limit(tmp_path, monkeypatch):
    """Writes the files of made-up cgroups. The process is in a/b."""
    (tmp_path / "own").write_text("1:name=other:/c\n0::/a/b\n")
    monkeypatch.setattr(cgroups, "MEMBERSHIP", tmp_path / "own")
    monkeypatch.setattr(cgroups, "ROOT", tmp_path)

    def write(files):
        for name, text in files.items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(text + "\n")

    return write


@pytest.mark.parametrize(
    ("files", "expected"),
    [
        ({}, 8),
        ({"cpu.max": ""}, 8),
        ({"cpu.max": "max 100000"}, 8),
        ({"cpu.max": "250000 100000"}, 2),
        ({"cpu.max": "50000 100000"}, 1),
        ({"a/cpu.max": "300000 100000", "a/b/cpu.max": "500000 100000"}, 3),
        ({"cpu.max": "1600000 100000"}, 8),
        ({"cpu/cpu.cfs_quota_us": "300000", "cpu/cpu.cfs_period_us": "100000"}, 3),
        ({"cpu/cpu.cfs_quota_us": "-1", "cpu/cpu.cfs_period_us": "100000"}, 8),
    ],
)
def test_threads_follow_affinity_and_quota(limit, monkeypatch, files, expected):
    limit(files)
    monkeypatch.setattr(cores.os, "sched_getaffinity", lambda pid: range(8), raising=False)
    assert cores.allowed_cores() == expected


@pytest.mark.parametrize(
    "name", ["memory.max", "a/memory.max", "a/b/memory.max", "memory/memory.limit_in_bytes"]
)
def test_free_memory_follows_the_tightest_limit(limit, name):
    platform = CpuPlatform(EngineConfig(model="", kernels="reference"))
    limit({"memory.max": str(1 << 50), "a/b/memory.max": "max"})
    assert platform.free_memory() > 0
    limit({name: str(1 << 20)})  # less than this process holds
    assert platform.free_memory() == 0

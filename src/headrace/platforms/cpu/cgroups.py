"""The limits that Linux's control groups put on this process. The tightest of each kind holds."""

from collections.abc import Iterator
from contextlib import suppress
from itertools import product
from pathlib import Path

ROOT, MEMBERSHIP = Path("/sys/fs/cgroup"), Path("/proc/self/cgroup")
# The files of versions 2 and 1.
QUOTAS = (("cpu.max",), ("cpu/cpu.cfs_quota_us", "cpu/cpu.cfs_period_us"))
MEMORY_LIMITS = (("memory.max",), ("memory/memory.limit_in_bytes",))


def core_quotas() -> list[int]:
    """Rounded down, since a throttled thread stalls the rest."""
    return [quota // period for quota, period in _numbers(QUOTAS, 2) if quota > 0]


def memory_limits() -> list[int]:
    return [limit for (limit,) in _numbers(MEMORY_LIMITS, 1)]


def _numbers(versions: tuple[tuple[str, ...], ...], count: int) -> Iterator[list[int]]:
    """Of each set of files that holds so many."""
    for folder, names in product(_folders(), versions):
        with suppress(OSError, ValueError):  # not this version of cgroups, or "max"
            words = [word for name in names for word in (folder / name).read_text().split()]
            if len(words) == count:
                yield [*map(int, words)]


def _folders() -> list[Path]:
    """Its own and those above it. A container sees its own as the root."""
    with suppress(OSError):
        for line in MEMBERSHIP.read_text().splitlines():
            if line.startswith("0::/"):
                own = Path(line.removeprefix("0::/"))
                return [ROOT / each for each in (own, *own.parents)]
    return [ROOT]

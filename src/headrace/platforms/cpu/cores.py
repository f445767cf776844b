"""How many cores this process may keep busy."""

import os

from headrace.platforms.cpu.cgroups import core_quotas


def allowed_cores() -> int:
    """By its affinity and its cgroups' quotas."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    return max(min([cores or 1, *core_quotas()]), 1)

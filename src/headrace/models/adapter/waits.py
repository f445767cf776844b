"""Finds what keeps a forward pass from being recorded. It shows on any device, the CPU included."""

from collections.abc import Callable

import torch

from headrace.ops.watch import Watcher


def first_wait(work: Callable[[], object], device: torch.device) -> str | None:
    """What `work` first does that a recorded graph could not, as the end of "it ..."."""
    watcher = Watcher(device)
    watcher.watch(work)
    return watcher.problem

"""How a platform's kernels get compiled before they are needed."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

from headrace.platforms.accelerator import AcceleratorPlatform
from headrace.platforms.base import Platform

Rehearsal = Callable[[], object]
"""Launches every kernel that an engine will, and keeps nothing."""


class Compiler:
    """For a platform that needs no help: the CPU builds all its kernels at once, as it opens."""

    @contextmanager
    def working(self, key: str, prepare: Callable[[Platform], Rehearsal] | None) -> Iterator[None]:
        """Compile while the body runs, and wait at its end.

        `prepare` is given a copy of the platform. Engines with one `key` have the same kernels.
        """
        yield

    def report_stalls(self) -> None:
        """From now on, warn of each kernel that a step has to wait for."""


def compiler_for(platform: Platform) -> Compiler:
    if isinstance(platform, AcceleratorPlatform) and platform.records_graphs:
        from headrace.platforms.gpu.compiler import TritonCompiler

        return TritonCompiler(platform)
    return Compiler()

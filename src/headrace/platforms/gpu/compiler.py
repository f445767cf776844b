"""Compiles an engine's Triton kernels side by side, where Triton would take them one by one.

This leans on parts of Triton that it makes no promise about. Whatever fails here costs only time:
a kernel that was missed is compiled at its first launch.
"""

import contextvars
import copy
import gc
import hashlib
import logging
import time
import traceback
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import triton

from headrace.platforms.base import Platform
from headrace.platforms.compiling import Compiler, Rehearsal
from headrace.platforms.cpu.cores import allowed_cores

logger = logging.getLogger(__name__)

SOURCES = Path(__file__).parents[1]
MOST_THREADS = 16  # more would queue for the interpreter, in which Triton's front end runs


class TritonCompiler(Compiler):
    def __init__(self, platform: Platform) -> None:
        self._platform = platform

    @contextmanager
    def working(self, key: str, prepare: Callable[[Platform], Rehearsal] | None) -> Iterator[None]:
        _listen(None)
        threads = ThreadPoolExecutor(min(allowed_cores(), MOST_THREADS), "kernels")
        threads.submit(_fingerprint_triton)
        try:
            jobs = None
            with _at_no_risk():
                stamp = self._stamp(key)
                if prepare and not stamp.exists():
                    jobs = _Jobs(threads)
                    self._discover(prepare, jobs)
            yield
            if jobs:
                with _at_no_risk():
                    jobs.finish()
                    stamp.parent.mkdir(parents=True, exist_ok=True)
                    stamp.touch()
        finally:
            threads.shutdown(wait=False, cancel_futures=True)

    def report_stalls(self) -> None:
        _listen(_warn_of_stall)

    def _stamp(self, key: str) -> Path:
        """A file that says that a start like this one has filled the cache which it lies in."""
        digest = hashlib.sha256(f"{key} {self._platform.description} {triton.__version__}".encode())
        for source in sorted(SOURCES.rglob("*.py")):
            digest.update(source.read_bytes())
        return Path(triton.knobs.cache.dir, "headrace", digest.hexdigest()[:32])

    def _discover(self, prepare: Callable[[Platform], Rehearsal], jobs: "_Jobs") -> None:
        started = time.perf_counter()
        with _at_no_risk(), _unlogged():
            _rehearse(self._platform, prepare, jobs)
        gc.collect()  # the stand-in's weights and cache
        self._platform.free_memory()  # which returns them to the device
        logger.debug("Found %d kernels in %.2f s", jobs.count, time.perf_counter() - started)


def _rehearse(platform: Platform, prepare: Callable[[Platform], Rehearsal], jobs: "_Jobs") -> None:
    from headrace.platforms.gpu.dry_run import dry_run

    def record(work: Callable[[], None]) -> Callable[[], None]:
        work()
        return work

    stand_in = copy.copy(platform)
    vars(stand_in)["record"] = record
    rehearsal = prepare(stand_in)
    with dry_run(jobs.add):
        rehearsal()


class _Jobs:
    """Kernels that are being compiled. It is the executor of Triton's asynchronous mode."""

    def __init__(self, threads: ThreadPoolExecutor) -> None:
        self._threads, self.count = threads, 0
        self._mode = triton.AsyncCompileMode(self, ignore_errors=True)
        self._context = contextvars.copy_context()  # so that real launches stay out of the mode
        self._context.run(self._mode.__enter__)

    def add(self, compile_kernel: Callable[[], object]) -> None:
        self._context.run(compile_kernel)

    def submit(self, compile_kernel: Callable[[], Any]) -> Future[Any]:
        self.count += 1
        return self._threads.submit(_compile_with_launcher, compile_kernel)

    def finish(self) -> None:
        self._context.run(self._mode.__exit__, None, None, None)


def _compile_with_launcher(compile_kernel: Callable[[], Any]) -> Any:
    """The launcher is a C module, which Triton builds at the first launch and keeps on disk."""
    kernel = compile_kernel()
    with _at_no_risk():
        triton.runtime.driver.active.launcher_cls(kernel.src, kernel.metadata)
    return kernel


def _fingerprint_triton() -> None:
    """Even to find a kernel in its cache, Triton first hashes its own library, which is large."""
    triton.runtime.cache.triton_key()


@contextmanager
def _at_no_risk() -> Iterator[None]:
    try:
        yield
    except Exception as error:  # a real fault is met again by the start itself, which reports it
        # As text, since a log record would keep the traceback, and with it the stand-in's memory.
        logger.debug("Not compiled ahead: %s", "".join(traceback.format_exception(error)))


@contextmanager
def _unlogged() -> Iterator[None]:
    """The stand-in would say everything that the engine is about to."""
    package = logging.getLogger("headrace")
    level = package.level
    package.setLevel(logging.ERROR)
    try:
        yield
    finally:
        package.setLevel(level)


def _listen(listener: Callable[..., None] | None) -> None:
    """Triton has room for one listener, and another program's stays."""
    with suppress(AttributeError):
        if triton.knobs.compilation.listener in (None, _warn_of_stall):
            triton.knobs.compilation.listener = listener


def _warn_of_stall(*, src: Any, cache_hit: bool, **details: Any) -> None:
    logger.warning(
        "A step waited while %s was %s, which start-up should have done. Please report this.",
        src.name,
        "loaded" if cache_hit else "compiled",
    )

"""A pool whose threads follow its load, and a lock that distant layers share."""

from collections import deque
from collections.abc import Callable
from concurrent.futures import Executor, Future
from functools import partial
from threading import Lock, Thread
from typing import Any, TypeVar

Result = TypeVar("Result")

IDLE_SECONDS = 0.5

IMPORTING_TRANSFORMERS = Lock()
"""Held to load anything with it. Its lazy modules lack their names while a thread imports them."""


class Threads(Executor):
    """The thread that fell idle last takes new work, and one that stays idle ends.

    `ThreadPoolExecutor` never ends a thread. In Python 3.12 it also loses count of the idle ones,
    so that any steady load grows it to its limit.
    """

    def __init__(self, most: int, name: str) -> None:
        self._room, self._name, self._lock = most, name, Lock()
        self._jobs: deque[tuple[Future[Any], Callable[[], Any]]] = deque()
        self._sleepers: list[Lock] = []  # each is held, until its thread is wanted

    def submit(self, work: Callable[..., Result], /, *args: Any, **kwargs: Any) -> Future[Result]:
        future = Future[Result]()
        with self._lock:
            if self._sleepers:
                self._sleepers.pop().release()
            elif self._room:
                Thread(target=self._serve, name=self._name).start()
                self._room -= 1
            self._jobs.append((future, partial(work, *args, **kwargs)))
        return future

    def _serve(self) -> None:
        (alarm := Lock()).acquire()
        while job := self._next(alarm):
            _run(*job)
            del job  # or its result would live on while this thread sleeps

    def _next(self, alarm: Lock) -> tuple[Future[Any], Callable[[], Any]] | None:
        while True:
            with self._lock:
                if self._jobs:
                    return self._jobs.popleft()
                self._sleepers.append(alarm)
            if not alarm.acquire(timeout=IDLE_SECONDS):
                with self._lock:
                    if not alarm.acquire(blocking=False):
                        self._sleepers.remove(alarm)
                        self._room += 1
                        return None


def _run(future: Future[Result], work: Callable[[], Result]) -> None:
    if future.set_running_or_notify_cancel():
        try:
            future.set_result(work())
        except BaseException as error:
            future.set_exception(error)
            del future  # or the error's traceback would hold it in a cycle

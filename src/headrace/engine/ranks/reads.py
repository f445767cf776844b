"""Joins the ranks' reads of one LoRA adapter into one."""

import threading
from concurrent.futures import Future

from headrace.engine.ranks.messages import AdapterRead
from headrace.models.lora.files import AdapterError


class Reads:
    """A place has one read at a time."""

    def __init__(self, ranks: int) -> None:
        self._ranks, self._lock = ranks, threading.Lock()
        self._open: dict[int, tuple[Future[None], list[str | None]]] = {}

    def begin(self, place: int) -> Future[None]:
        self._open[place] = (read := Future[None]()), []
        return read

    def hear(self, answer: AdapterRead) -> None:
        """Each rank's answers come on a thread of their own."""
        read, faults = self._open[answer.place]
        with self._lock:
            faults.append(answer.fault)
            if len(faults) < self._ranks:
                return
        fault = next((each for each in faults if each is not None), None)
        if fault is None:
            read.set_result(None)
        else:
            read.set_exception(AdapterError(fault))

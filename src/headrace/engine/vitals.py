"""Tells an engine that has stalled from one that is slow.

An engine reports at least once a second, unless it is in a step or loading. Only one that has been
silent for a while is looked at, from outside, together with the processes that it has started.
"""

from contextlib import suppress

import psutil

CHECK_SECONDS = 0.25
QUIET_SECONDS = 3  # of silence, before the first look
FROZEN_SECONDS = 3
ASLEEP_SECONDS = 10
WORK_SECONDS = 0.2  # of processor time: more than threads that only poll will use meanwhile
# A device that hangs keeps the host spinning, just as one that works does.
DEVICE_STEP_SECONDS = 300
CPU_STEP_SECONDS = 3600

STOPPED = psutil.STATUS_STOPPED, psutil.STATUS_TRACING_STOP
HELD_UP = psutil.STATUS_RUNNING, psutil.STATUS_DISK_SLEEP  # by a machine that is overloaded


class Vitals:
    _longest_sleep = ASLEEP_SECONDS
    _ASLEEP = "The engine stopped computing in the middle of a step, and was ended."
    _OVERDUE = (
        "The engine made no progress in {:g} s, and was ended. "
        "If its steps do take that long, raise step_timeout."
    )

    def __init__(self, pid: int, limit: float, computes_here: bool) -> None:
        """`limit` bounds any silence. If it `computes_here`, its work shows as processor time."""
        self._pid, self._limit, self._computes_here = pid, limit, computes_here
        self.heard = False
        self._silent = self._frozen = self._asleep = self._used = 0.0

    def check(self, elapsed: float) -> str | None:
        """Takes the seconds since the last call. Returns what ails the engine, if anything does."""
        if self.heard:
            self.heard, self._silent, self._frozen, self._asleep = False, 0, 0, 0
            return None
        self._silent += elapsed
        if self._silent > self._limit:
            return self._OVERDUE.format(self._limit)
        if self._silent < QUIET_SECONDS:
            return None
        states, used = _look_at(self._pid)
        if busy := abs(used - self._used) > WORK_SECONDS or not states.isdisjoint(HELD_UP):
            self._used = used
        self._frozen = self._frozen + elapsed if states.intersection(STOPPED) else 0
        self._asleep = self._asleep + elapsed if self._computes_here and not busy else 0
        if self._frozen >= FROZEN_SECONDS:
            return "The engine was frozen by a signal or a debugger, and was ended."
        return self._ASLEEP if self._asleep >= self._longest_sleep else None


class LoadVitals(Vitals):
    """Before an engine is ready, it may well wait for a download or a device."""

    _longest_sleep = 600
    _ASLEEP = f"The engine did nothing for {_longest_sleep} s while it loaded, and was ended."
    _OVERDUE = "The engine had not loaded after {:g} s, and was ended."


def _look_at(pid: int) -> tuple[set[str], float]:
    """The states of a process and its descendants, and the processor time that they have used."""
    states, used = set[str](), 0.0
    with suppress(psutil.Error):
        engine = psutil.Process(pid)
        for process in engine, *engine.children(recursive=True):
            with suppress(psutil.Error):
                states.add(process.status())
                used += sum(process.cpu_times()[:4])
    return states, used

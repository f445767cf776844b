"""Real processes that freeze, sleep or work, on a clock that the test turns."""

import math
import signal
import subprocess
import sys
from contextlib import closing, contextmanager

import psutil
import pytest

from headrace import StartupError
from headrace.engine.client import EngineClient
from headrace.engine.vitals import LoadVitals, Vitals
from tests.frontend.test_lifetime import wait_until_gone
from tests.serving.fixtures import wait_for

PARENT = "import subprocess; subprocess.run(['cat'])"


@contextmanager
def family():
    """A process and its child, which both wait."""
    with subprocess.Popen([sys.executable, "-c", PARENT], stdin=subprocess.PIPE) as process:
        (child,) = wait_for(psutil.Process(process.pid).children)
        wait_for(lambda: child.name() == "cat" and child.status() == psutil.STATUS_SLEEPING)
        try:
            yield process, child
        finally:
            child.kill()


def verdict(vitals, seconds):
    return next(filter(None, (vitals.check(1) for _ in range(seconds))), "")


def test_a_frozen_rank_is_a_frozen_engine():
    with family() as (process, child):
        child.send_signal(signal.SIGSTOP)
        wait_for(lambda: child.status() == psutil.STATUS_STOPPED)
        assert "frozen" in verdict(Vitals(process.pid, 300, computes_here=False), 6)


def test_waiting_is_a_stall_only_where_the_work_would_show():
    with family() as (process, _):
        assert "stopped computing" in verdict(Vitals(process.pid, 300, computes_here=True), 15)
        on_device = Vitals(process.pid, 30, computes_here=False)
        assert not verdict(on_device, 30)
        on_device.heard = True
        assert not verdict(on_device, 31) and "step_timeout" in verdict(on_device, 1)


def test_a_long_step_that_computes_is_no_stall(monkeypatch):
    used = iter(range(1000))
    monkeypatch.setattr("headrace.engine.vitals._look_at", lambda _: (set(), next(used)))
    assert not verdict(Vitals(0, 3600, computes_here=True), 900)


def test_a_load_may_wait_for_ten_minutes_and_work_for_as_long_as_its_limit(monkeypatch):
    with family() as (process, _):
        vitals = LoadVitals(process.pid, math.inf, computes_here=True)
        assert not verdict(vitals, 590) and "did nothing for 600 s" in verdict(vitals, 20)
    used = iter(range(4000))
    monkeypatch.setattr("headrace.engine.vitals._look_at", lambda _: (set(), next(used)))
    vitals = LoadVitals(0, 3600, computes_here=True)
    assert not verdict(vitals, 3600) and "had not loaded after 3600 s" in verdict(vitals, 1)


def test_a_first_load_that_is_frozen_fails(monkeypatch):
    monkeypatch.setattr("headrace.engine.vitals.QUIET_SECONDS", 0)
    monkeypatch.setattr("headrace.engine.vitals.FROZEN_SECONDS", 0.5)
    with closing(EngineClient()) as engine:
        process = psutil.Process(engine.pid)
        process.send_signal(signal.SIGSTOP)
        with pytest.raises(StartupError, match="frozen"):
            engine.wait_until_ready()
        assert wait_until_gone(process)

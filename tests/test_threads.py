import random
import threading
import time
import weakref
from concurrent.futures import wait

import pytest

from headrace import threads
from headrace.threads import Threads


def alive(name):
    return [thread for thread in threading.enumerate() if thread.name == name]


def test_a_steady_load_needs_no_more_threads_than_it_has_jobs_at_once():
    pool, running, source = Threads(1000, "steady"), set(), random.Random(0)
    for _ in range(2000):
        running.add(pool.submit(time.sleep, source.random() / 5000))
        if len(running) == 4:
            running = wait(running, return_when="FIRST_COMPLETED").not_done
    # One that has given its result may not be asleep yet when the next job comes.
    assert len(alive("steady")) <= 12


def test_jobs_beyond_the_limit_queue_and_can_be_cancelled():
    pool, gate, ran = Threads(2, "limited"), threading.Event(), []
    held = [pool.submit(gate.wait, 30) for _ in range(2)]
    dropped, kept = pool.submit(ran.append, 1), pool.submit(ran.append, 2)
    assert len(alive("limited")) == 2 and dropped.cancel()
    gate.set()
    assert [each.result(30) for each in (*held, kept)] == [True, True, None] and ran == [2]


def test_no_job_is_lost_to_a_thread_that_is_ending(monkeypatch):
    monkeypatch.setattr(threads, "IDLE_SECONDS", 2e-4)
    pool, source = Threads(1, "ending"), random.Random(1)
    for number in range(1000):
        assert pool.submit(abs, -number).result(30) == number
        time.sleep(source.random() * 3e-4)
    for thread in alive("ending"):
        thread.join(30)
    assert not alive("ending")


def test_errors_reach_the_caller_and_results_are_not_kept():
    pool = Threads(1, "tidy")
    with pytest.raises(SystemExit):
        pool.submit(exec, "raise SystemExit").result(30)
    result = weakref.ref(pool.submit(threading.Event).result(30))
    while not pool._sleepers and alive("tidy"):
        time.sleep(0.001)
    assert result() is None

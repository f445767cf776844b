"""The scheduler with more LoRA adapters than places, over a device that only keeps count."""

import random
from collections import deque
from concurrent.futures import Future

import pytest

from headrace.protocol.cache import Capacity
from headrace.protocol.lora import Adapter
from headrace.protocol.request import Request
from headrace.protocol.step import StepResult
from headrace.scheduling import places
from headrace.scheduling.scheduler import Scheduler

ADAPTERS = [Adapter(bytes([number]) * 32, "") for number in range(5)]


@pytest.fixture(autouse=True)
def impatient(monkeypatch):
    monkeypatch.setattr(places, "PATIENCE", 0)


class Simulation:
    """Two steps are in flight, and reading an adapter takes `delay` steps."""

    def __init__(self, count, delay=0, pages=64):
        self.scheduler = Scheduler(Capacity(pages, 4, 64, 6, 16))
        self.scheduler.places = places.Places(count, self.read)
        self.delay, self.now, self.reads, self.in_flight = delay, 0, [], deque()
        self.begun, self.held, self.slots, self.ended, self.loads = {}, {}, {}, {}, []

    def read(self, load):
        self.reads.append((self.now + self.delay, read := Future()))
        self.begun[load.place] = load.adapter, read
        return read

    def step(self):
        self.now += 1
        for due, read in self.reads:
            if due <= self.now and not read.done():
                read.set_result(None)
        if plan := self.scheduler.plan():
            self.in_flight.append(self.launch(plan))
        if self.in_flight and (not plan or len(self.in_flight) == 2):
            updates = self.scheduler.confirm(self.in_flight.popleft())
            self.ended |= {update.id: self.now for update in updates if update.finish}

    def launch(self, plan):
        for load in plan.adapter_loads:
            adapter, read = self.begun.pop(load.place)
            assert adapter == load.adapter and read.done()
            self.held[load.place] = load.adapter
            self.loads.append(ADAPTERS.index(load.adapter))
        self.slots |= {each.slot: each for each in plan.admissions}
        tokens = []
        for slot, start, count in zip(plan.slots, plan.starts, plan.counts, strict=True):
            seated = self.slots[slot]
            assert self.held.get(seated.adapter_place) == seated.request.adapter
            tokens.append([1] * (start + count >= len(seated.request.prompt + seated.generated)))
        return StepResult(tokens)

    def drain(self):
        for _ in range(2000):
            if self.scheduler.idle:
                return
            self.step()
        raise AssertionError("a request is stuck")


@pytest.mark.parametrize("tenants", ["a", "abc"])
@pytest.mark.parametrize("seed", range(60))
def test_every_request_ends_and_runs_with_its_own_adapter(seed, tenants):
    """Tenants change places in the order as they are served, even while their requests wait."""
    source = random.Random(seed)
    run, aborted = Simulation(source.randint(1, 3), source.randint(0, 4), pages=12), set()
    for number in range(40):
        prompt, adapter = [1] * source.randint(1, 20), source.choice([None, *ADAPTERS])
        fields = {"adapter": adapter, "priority": source.choice([0, 0, 1])}
        fields["tenant"] = source.choice(tenants)
        run.scheduler.add(Request(number, prompt, source.randint(1, 12), **fields))
        for _ in range(source.randint(0, 3)):
            run.step()
        if source.random() < 0.2:
            aborted.add(victim := source.randint(0, number))
            run.scheduler.abort(victim)
    run.drain()
    assert run.ended.keys() | aborted == set(range(40))


@pytest.mark.parametrize("count", [1, 2])
def test_a_busy_adapter_starves_no_other_and_the_rest_go_on(count):
    run, others = Simulation(count, delay=2), [None, *ADAPTERS[:count]]
    for number in range(120):
        adapter = ADAPTERS[4] if number == 20 else others[number % len(others)]
        run.scheduler.add(Request(number, [number] * 2, 8, adapter=adapter))
        run.step()
        run.step()
        if number == 20:
            arrived = run.now
    assert run.ended[20] <= arrived + 25
    assert run.ended[24] <= arrived + 8 + 10  # it has no adapter, and has not waited


def test_requests_that_wait_together_share_one_load():
    run = Simulation(1)
    for number in range(18):  # each adapter's requests fill the slots
        run.scheduler.add(Request(number, [number], 3, adapter=ADAPTERS[number % 3]))
    run.drain()
    assert run.loads == [0, 1, 2]


def test_the_least_recently_used_adapter_leaves():
    run = Simulation(2)
    for number, adapter in enumerate([0, 1, 0, 2, 0, 1]):
        run.scheduler.add(Request(number, [1], 2, adapter=ADAPTERS[adapter]))
        run.drain()
    assert run.loads == [0, 1, 2, 1]

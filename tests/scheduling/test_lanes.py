import itertools
import random
from collections import Counter
from statistics import median

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from headrace.protocol.cache import Capacity
from headrace.protocol.request import Request
from headrace.protocol.step import StepResult
from headrace.scheduling.lanes import REMEMBERED_STEPS
from headrace.scheduling.scheduler import Scheduler
from tests.scheduling.test_scheduler import SEEDED, check_answer, fitted, requests, simulations

TENANTS = st.sampled_from([("a", 1), ("b", 1), ("c", 3)])
PAGE, BUDGET, STEP_COST = 16, 512, 16


@settings(SEEDED, max_examples=200)
@given(
    simulations(),
    st.lists(
        st.tuples(requests(), TENANTS, st.sampled_from([0, 0, 1, 3]), st.integers(0, 40)),
        min_size=4,
        max_size=12,
    ),
)
def test_answers_do_not_depend_on_tenants_and_nothing_leaks(simulation, arrivals):
    sent = []
    for request, (tenant, weight), steps, victim in arrivals:
        sent.append(fitted(request, simulation, id=len(sent), tenant=tenant, weight=weight))
        simulation.add(sent[-1])
        for _ in range(steps):
            simulation.step()
        simulation.abort(victim)
    simulation.drain()
    for request in sent:
        check_answer(simulation, request)


class Bench:
    """A device on which a step takes as long as its tokens, and a little more."""

    def __init__(self, slots=16, pages=1024, depth=1, caching=True):
        self.scheduler = Scheduler(Capacity(pages, PAGE, 2048, slots, BUDGET), caching)
        self.depth, self.chance, self.ids = depth, random.Random(0), itertools.count()
        self.in_flight, self.floods, self.open = [], [], {}
        self.steps = self.clock = 0
        self.begun, self.done = set(), Counter()

    def send(self, tenant, prompt, answer, **fields):
        number = next(self.ids)
        self.open[number] = tenant
        self.scheduler.add(Request(number, [number] * prompt, answer, tenant=tenant, **fields))
        return number

    def flood(self, tenant, prompt, answer, **fields):
        self.floods.append((tenant, prompt, answer, fields))

    def step(self):
        for tenant, prompt, answer, fields in self.floods:
            for _ in range(48 - list(self.open.values()).count(tenant)):
                self.send(tenant, prompt, self.chance.randint(answer, 2 * answer), **fields)
        if plan := self.scheduler.plan():
            rows = self.scheduler._in_flight[-1][1]
            ends = zip(rows, plan.starts, plan.counts, strict=True)
            drawn = [[0] * (start + count >= len(row.tokens)) for row, start, count in ends]
            self.in_flight.append((plan, drawn))
        if self.in_flight and (not plan or len(self.in_flight) == self.depth):
            plan, tokens = self.in_flight.pop(0)
            self.steps += 1
            self.last_cost = STEP_COST + sum(plan.counts)
            self.clock += self.last_cost
            for update in self.scheduler.confirm(StepResult(tokens)):
                self.begun.add(update.id)
                if update.finish:
                    self.done[self.open.pop(update.id)] += 1

    def run(self, steps):
        for _ in range(steps):
            self.step()

    def first_token(self, prompt):
        """Medians, in steps and in time. Under load it arrives somewhere within a step."""
        waits = []
        for _ in range(9):
            self.run(self.chance.randint(20, 40))
            steps = self.steps
            clock = self.clock - (self.chance.random() * self.last_cost if self.open else 0)
            number = self.send("quiet", prompt, 4)
            while number not in self.begun:
                self.step()
                assert self.steps < steps + 1000, "starved"
            waits.append((self.steps - steps, self.clock - clock))
        return [median(each) for each in zip(*waits, strict=True)]


FLOODS = {
    "slots": ({}, 8, 500),
    "pages": ({"pages": 200}, 300, 300),
    "small requests in all pages": ({"pages": 200, "slots": 48}, 70, 100),
    "budget": ({}, 1500, 1),
    "all three": ({"pages": 400, "slots": 8}, 780, 6),
}


@pytest.mark.parametrize("depth", [1, 2])
@pytest.mark.parametrize("prompt", [256, 1100])
@pytest.mark.parametrize("flood", FLOODS)
def test_a_flood_at_most_doubles_the_wait_for_a_first_token(flood, prompt, depth):
    capacity, *shape = FLOODS[flood]
    bench = Bench(depth=depth, **capacity)
    steps_alone, time_alone = bench.first_token(prompt)
    bench.flood("loud", *shape, priority=-100)
    steps, time = bench.first_token(prompt)
    assert bench.scheduler.load.waiting > 0
    assert steps <= 2 * steps_alone
    assert time <= 2 * time_alone


def test_without_lanes_the_same_flood_starves_it():
    bench = Bench()
    bench.flood("quiet", 1500, 1, priority=-100)
    with pytest.raises(AssertionError, match="starved"):
        bench.first_token(256)


@pytest.mark.parametrize("shape", [(400, 2), (40, 20), (1500, 60)])
def test_floods_are_served_by_weight_with_little_preemption(shape):
    bench = Bench()
    bench.flood("a", *shape)
    bench.run(100)
    bench.flood("b", *shape, weight=3, priority=5)
    bench.run(100)
    bench.done.clear()
    before = bench.scheduler.load.preemptions
    while bench.done.total() < 300:
        bench.step()
    assert 2.5 < bench.done["b"] / bench.done["a"] < 3.5
    assert bench.scheduler.load.preemptions - before < bench.done.total() / 10


@pytest.mark.parametrize("caching", [True, False])
def test_a_request_that_needs_most_of_the_pages_ends_in_a_flood(caching):
    bench = Bench(pages=128, caching=caching)
    bench.flood("loud", 100, 10)
    bench.run(20)
    bench.send("large", 1900, 5)
    bench.run(600)
    assert bench.done["large"] == 1


def test_steps_are_full_again_once_the_light_tenant_has_gone():
    bench = Bench()
    bench.flood("loud", 1500, 1)
    bench.first_token(128)
    bench.run(10)
    assert bench.last_cost <= STEP_COST + 64
    bench.run(REMEMBERED_STEPS + 64)
    assert bench.last_cost == STEP_COST + BUDGET

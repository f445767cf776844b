"""The scheduler with connectors whose transfers end late, in any order, whole, torn or never."""

import random
from collections import Counter

from hypothesis import given, settings
from hypothesis import strategies as st

from headrace.protocol.cache import Capacity
from headrace.protocol.request import Request
from headrace.protocol.transfer import STATE, Connector, Transfer
from headrace.scheduling import transfers
from tests.scheduling.simulation import POISON, Simulation
from tests.scheduling.test_scheduler import SEEDED, check_answer, fitted, requests, simulations


class Store(Connector):
    """It fills a block with rubbish as soon as it is asked to, and reads one as late as it may."""

    def __init__(self, simulation, seed=0, failing=0.0):
        self.device, self.random, self.failing = simulation.device, random.Random(seed), failing
        self.content, self.kept, self.open, self.cancelled = {}, set(), [], set()

    def memory(self, name):
        return self.device.saved if name[0] == STATE else self.device.memory

    def serves(self, request, tokens):
        return tokens > 0

    def holds(self, name):
        return name in self.content

    def encodes(self, request, item):
        return item.key == b"a"

    def encode(self, request, items):
        return self.begin(lambda transfer: None)

    def fetch(self, request, blocks):
        contents = [self.content[name] for name, _ in blocks]
        for name, place in blocks:
            self.memory(name)[place] = ["rubbish"] * self.device.capacity.page_size

        def end(transfer):
            transfer.failed = transfer in self.cancelled or self.random.random() < self.failing
            count = self.random.randrange(len(blocks)) if transfer.failed else len(blocks)
            for (name, place), content in zip(blocks[:count], contents, strict=False):
                self.memory(name)[place] = content[:]
            transfer.arrived = blocks[:count]

        return self.begin(end)

    def keep(self, request, blocks):
        self.kept |= {name for name, _ in blocks}

        def end(transfer):
            self.content |= {n: self.memory(n)[place][:] for n, place in blocks if n in self.kept}

        return self.begin(end)

    def forget(self, names):
        for name in names:
            self.content.pop(name, None)
            self.kept.discard(name)

    def begin(self, end):
        transfer = Transfer()
        transfer.cancel = lambda: self.cancelled.add(transfer)
        self.open.append((transfer, end))
        return transfer

    def advance(self, chance):
        for transfer, end in [each for each in self.open if self.random.random() < chance]:
            self.open.remove((transfer, end))
            end(transfer)
            transfer.work.set_result(None)


class Connected(Simulation):
    def __init__(self, capacity, depth=1, chance=1.0, **store):
        super().__init__(capacity, depth)
        self.store, self.chance = Store(self, **store), chance
        self.scheduler.connect([self.store])
        self.transfers = self.scheduler._transfers
        self.transfers.wait = lambda: None

    def step(self):
        self.store.advance(self.chance)
        super().step()

    def waits_for_more(self):
        return self.transfers.active

    def held_apart(self):
        fetching = [fetch.held for fetch in self.transfers._fetches.values()]
        blocks = [block for each in [*fetching, *self.transfers.saves.values()] for block in each]
        return (Counter(p for (k, _), p in blocks if (k == STATE) == state) for state in (0, 1))

    def evict_all(self):
        for pool in (self.scheduler._cache.pool, self.scheduler._cache.states):
            pool.release(pool.take(pool.available))

    def answer(self, request):
        self.add(request)
        self.drain()
        check_answer(self, request)
        return sum(update.cached_tokens for update in self.updates[request.id])


@settings(SEEDED, max_examples=80)
@given(
    simulations(),
    st.lists(
        st.tuples(requests(), st.sampled_from([0, 0, 1, 3, 9]), st.none() | st.integers(0, 23)),
        min_size=3,
        max_size=8,
    ),
    st.sampled_from([0.15, 0.5, 1]),
    st.sampled_from([0, 0.4]),
    st.integers(0, 99),
)
def test_answers_do_not_depend_on_transfers_and_nothing_leaks(
    plain, arrivals, chance, failing, seed
):
    simulation, sent = (
        Connected(plain.capacity, plain.depth, chance, seed=seed, failing=failing),
        [],
    )
    for _ in range(3):
        for request, steps, victim in arrivals:
            sent.append(fitted(request, simulation, id=len(sent)))
            simulation.add(sent[-1])
            for _ in range(steps):
                simulation.step()
            if victim is not None:
                simulation.abort(len(sent) - 1 - victim % 3)
        simulation.drain()
        simulation.evict_all()
    for request in sent:
        check_answer(simulation, request)
    assert not simulation.transfers._coming and not simulation.store.open


@settings(SEEDED, max_examples=40)
@given(simulations())
def test_a_store_gives_back_all_that_the_device_had(plain):
    simulation, size = Connected(plain.capacity, plain.depth), plain.capacity.page_size
    simulation.answer(Request(0, [1, 2] * 9, 1))
    simulation.evict_all()
    cached = simulation.answer(Request(1, [1, 2] * 9, 1))
    assert cached == 17 // size * size or plain.capacity.saved_states == 1  # a save may hold that


def stored(slots=2):
    simulation = Connected(Capacity(40, 2, 24, slots, 8))
    simulation.answer(Request(0, [1] * 9, 1))
    simulation.evict_all()
    simulation.chance = 0
    return simulation


def test_a_fetch_holds_up_nobody_and_serves_all_that_need_it():
    simulation = stored(slots=1)
    for request in [Request(1, [1] * 9, 2), Request(2, [1] * 10, 2), Request(3, [2], 2)]:
        simulation.add(request)
    for _ in range(4):
        simulation.step()
    assert simulation.finished == [0, 3]
    assert len(simulation.transfers._fetches) == 1
    simulation.chance = 1
    simulation.drain()
    assert [simulation.updates[id_][0].cached_tokens for id_ in (1, 2)] == [8, 8]


def test_a_fetch_is_cancelled_with_the_last_of_its_requests():
    simulation = stored()
    for request_id in (1, 2):
        simulation.add(Request(request_id, [1] * 9, 2))
    for request_id in (1, 2):
        simulation.step()
        assert not simulation.store.cancelled
        simulation.abort(request_id)
    simulation.step()
    assert simulation.store.cancelled and simulation.scheduler.load.pages_in_use == 4
    simulation.chance = 1
    simulation.drain()


def test_pages_that_may_hold_a_nan_are_forgotten():
    simulation = stored()
    simulation.chance = 1
    simulation.answer(Request(1, [1] * 8 + [POISON], 1))
    assert simulation.answer(Request(2, [1] * 9, 1)) == 0


def test_an_answer_is_offered_in_runs(monkeypatch):
    monkeypatch.setattr(transfers, "ANSWER_RUN", 8)
    simulation, runs = Connected(Capacity(40, 2, 24, 1, 8)), []
    simulation.store.keep = lambda request, blocks: runs.append(len(blocks))
    simulation.answer(Request(0, [1] * 4, 20))
    assert runs == [2, 4, 4, 1]

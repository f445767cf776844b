"""Routing and supervision, over engines that are objects, on a clock that the test turns."""

import os
import random
from itertools import count, pairwise
from math import inf
from pathlib import Path
from types import SimpleNamespace

import pytest
from msgspec.structs import replace

from headrace.config.engine import EngineConfig
from headrace.engine.channel import frame
from headrace.engine.fleet import fleet as fleet_module
from headrace.engine.fleet.fleet import KILLER, Fleet
from headrace.engine.fleet.replica import AWAITED_SECONDS
from headrace.engine.fleet.totals import add
from headrace.engine.vitals import CHECK_SECONDS
from headrace.errors import EngineError, StartupError
from headrace.protocol.cache import Capacity
from headrace.protocol.lora import Adapter
from headrace.protocol.messages import Abort, Load, Progress, Ready, Submit, Vocabulary
from headrace.protocol.request import Media, Request, Sampling, Update
from headrace.protocol.speculation import Acceptance

SLOTS, CONTEXT = 4, 1000
POISON = 13  # a step that would write it kills the engine
VOCABULARY = Vocabulary(b"", 1, [])


def answer(request):
    """The model counts on from the prompt's last token."""
    return [request.prompt[-1] + step for step in range(1, request.max_tokens + 1)]


class Engine:
    """Each `receive` is one step."""

    pid, gone, local = os.getpid(), True, True

    def __init__(self, world):
        self._world, self._descriptor = world, os.open(__file__, os.O_RDONLY)
        self.failure = self.fault = self.vocabulary = None
        self.requests, self.taken, self._loaded = {}, [], False
        self.ready = Ready(Capacity(64, 16, world.context, SLOTS, 64), 100)
        world.engines.append(self)

    def fileno(self):
        return self._descriptor

    def load(self, config, folder, replica):
        self.replica, self.started = replica, self._world.now

    def learn(self, vocabulary):
        self.vocabulary = vocabulary

    def wait_until_ready(self):
        self._loaded = True
        return self.ready

    def send(self, command):
        assert self._loaded and not self.failure and self.vocabulary and frame(command)
        for request in command.unpack() if isinstance(command, Submit) else ():
            assert len(request.prompt) + request.max_tokens <= self.ready.capacity.max_model_len
            self.requests[request.id] = answer(request)[len(request.answered) :]
            self.taken.append(request)
        for request_id in command.ids if isinstance(command, Abort) else ():
            self.requests.pop(request_id, None)

    def receive(self):
        first = sorted(self.requests.items(), key=lambda each: each[0] not in self._world.favoured)
        running = dict(first[:SLOTS])
        if any(tokens[0] == POISON for tokens in running.values()):
            self.fault = "It was poisoned."
        for request_id, tokens in running.items():
            if len(tokens) >= self._world.fatal_reach.get(request_id, inf):
                self.fault = "It failed ahead."
        if fault := self.fault or (not self._loaded and self._world.cannot_load):
            self.failure = fault
            raise EngineError(fault)
        if not self._loaded:
            return [self.wait_until_ready()]
        updates = [Update(i, [t.pop(0)], None if t else "length") for i, t in running.items()]
        self.requests = {i: tokens for i, tokens in self.requests.items() if tokens}
        return [Progress(updates, Load(len(self.requests), prefix_queries=len(self.taken)))]

    def kill(self, reason):
        self.failure = self.failure or reason

    def close(self, reason="It was closed."):
        self.kill(reason)
        if self._descriptor is not None:
            self._descriptor = os.close(self._descriptor)


class World:
    def __init__(self):
        self.now, self.engines, self.context, self.cannot_load = 0.0, [], CONTEXT, None
        self.tokens, self.endings, self._ids = {}, {}, count()
        self.favoured = set()  # the ids of requests that pass the others in an engine's queue
        # By id: the engine dies if it may launch that many tokens before it confirms the first.
        self.fatal_reach = {}

    def start(self, replicas=1, restarts=5, **settings):
        config = EngineConfig(model="m", data_parallel_size=replicas, **settings)
        self.fleet = Fleet(config, restarts, lambda: Engine(self))
        self.fleet.start(Path())
        self.fleet.learn(VOCABULARY)
        return self.fleet.wait_until_ready()

    def ask(self, prompt=(20,), max_tokens=8, **fields):
        request = Request(next(self._ids), list(prompt), max_tokens, **fields)
        self.tokens[request.id] = []
        self._note(self.fleet.submit([request]))
        return request

    def step(self, times=1):
        for _ in range(times):
            self.now += CHECK_SECONDS
            self._note(self.fleet.receive(wait=False))

    def finish(self, *requests):
        for _ in range(2000):
            if self.fleet.failure or all(request.id in self.endings for request in requests):
                return
            self.step()
        raise AssertionError("a request never ended")

    def answered(self, *requests):
        self.finish(*requests)
        return all(self.tokens[request.id] == answer(request) for request in requests)

    def replica_for(self, prompt, **fields):
        """Where a request goes, with nothing else running."""
        self.finish(request := self.ask(prompt, 1, **fields))
        return next(engine.replica for engine in self.engines if request in engine.taken)

    def _note(self, updates):
        for update in updates:
            assert update.id not in self.endings
            self.tokens[update.id] += update.tokens
            if update.finish:
                self.endings[update.id] = update.error or update.finish


@pytest.fixture
def world(monkeypatch):
    world = World()
    monkeypatch.setattr(fleet_module, "time", SimpleNamespace(monotonic=lambda: world.now))
    # `select` takes a plain file, which is always readable.
    monkeypatch.setattr("selectors.DefaultSelector", fleet_module.selectors.SelectSelector)
    yield world
    for engine in world.engines:
        engine.close()


def text(seed, length=128):
    return random.Random(seed).choices(range(20, 100), k=length)


def test_a_request_goes_where_its_prefix_is_and_a_new_one_elsewhere(world):
    world.start(3)
    homes = [world.replica_for(text(seed)) for seed in range(3)]
    assert sorted(homes) == [0, 1, 2]
    for seed in (2, 2, 0, 1, 0):
        assert world.replica_for(text(seed) + text(9, 40)) == homes[seed]


def test_round_robin_takes_turns(world):
    world.start(3, data_parallel_routing="round-robin")
    assert [world.replica_for(text(0)) for _ in range(4)] == [0, 1, 2, 0]


@pytest.mark.parametrize(
    "other",
    [
        {"cache_salt": "other"},
        {"adapter": Adapter(b"key", "folder")},
        {"media": (Media(b"picture", 3, 9, {}, 6),)},
    ],
)
def test_a_prefix_that_the_cache_would_not_share_draws_no_request(world, other):
    world.start(2)
    plain, apart = world.replica_for(text(0)), world.replica_for(text(0), **other)
    assert plain != apart == world.replica_for(text(0), **other)


def test_a_prefix_is_forgotten_once_a_cache_would_have_evicted_it(world):
    world.start(2)
    home = world.replica_for(text(0))
    for seed in range(1, 21):  # more than both caches hold; the last goes to `home`
        world.replica_for(text(seed))
    assert world.replica_for(text(0)) != home


def test_a_popular_prefix_does_not_pile_up_on_one_replica(world):
    world.start(4)
    for seed in range(200):
        world.ask(text(0) + text(seed + 1))
        loads = [len(engine.requests) for engine in world.engines]
        assert max(loads) - min(loads) <= 3


def test_counts_add_up_over_replicas_and_restarts(world):
    capacity = world.start(2).capacity
    assert (capacity.num_pages, capacity.max_num_seqs, capacity.max_model_len) == (128, 8, CONTEXT)
    requests = [world.ask() for _ in range(6)]
    world.step()
    assert world.fleet.load == Load(running=6, prefix_queries=6)
    world.engines[0].fault = "It died."
    assert world.answered(*requests)
    assert (world.fleet.load, world.fleet.resumed) == (Load(prefix_queries=9), 3)
    drafts = [Load(acceptance=Acceptance(1, 2, accepted)) for accepted in [(1,), (2, 1)]]
    assert add(add(Load(), drafts[0]), drafts[1]) == Load(acceptance=Acceptance(2, 4, (3, 1)))


def test_requests_wait_for_a_restart_and_resume_from_their_tokens(world):
    world.start()
    begun = world.ask(prompt_logprobs=1)
    world.step(3)
    world.engines[0].fault = "It died."
    world.step()
    late, dropped = world.ask(prompt_logprobs=1), world.ask()
    world.fleet.abort([dropped.id])
    assert "restarting" in world.fleet.outage and world.fleet.load.waiting == 2
    assert world.answered(begun, late) and not world.fleet.outage
    resumed = replace(begun, answered=(21, 22, 23), prompt_logprobs=None)
    assert world.engines[1].taken == [resumed, late]


def test_restarts_back_off_and_are_given_up(world):
    world.start()
    world.engines[0].fault, world.cannot_load = "It died.", "It cannot load."
    world.finish(world.ask())
    starts = [engine.started for engine in world.engines]
    pauses = [int(later - earlier) for earlier, later in pairwise(starts)]
    assert pauses == [0, 1, 2, 4, 8] and world.fleet.failure == "It cannot load."
    with pytest.raises(EngineError, match="cannot load"):
        world.ask()


def test_an_engine_that_has_served_starts_its_count_again(world):
    world.start(restarts=1)
    for _ in range(3):
        world.engines[-1].fault = "It died."
        assert world.answered(world.ask())


def test_without_restarts_the_replicas_that_are_left_carry_on(world):
    world.start(2, restarts=0)
    requests = [world.ask() for _ in range(4)]
    world.engines[1].fault = "The second died."
    assert world.answered(*requests) and not world.fleet.outage
    world.engines[0].fault = "The first died."
    world.step()
    assert world.fleet.failure == "The first died." and len(world.engines) == 2


@pytest.mark.parametrize("replicas", [1, 2])
@pytest.mark.parametrize("last", [POISON - 1, POISON - 4], ids=["at once", "in mid-answer"])
def test_a_request_that_kills_engines_fails_alone_and_is_not_run_again(world, replicas, last):
    world.start(replicas)
    others = [world.ask(max_tokens=30) for _ in range(2)]
    killer = world.ask([last])
    others += [world.ask() for _ in range(12)]
    assert world.answered(*others)
    world.finish(killer)
    assert world.endings[killer.id] == f"{KILLER} It was poisoned."
    again = world.ask([last], sampling=Sampling(seed=5))
    assert world.endings[again.id] == KILLER and world.answered(world.ask([last, 20]))
    world.step(100)
    assert len(world.engines) == replicas + 3


@pytest.mark.parametrize("replicas", [1, 2])
def test_open_copies_of_a_killer_fail_with_it(world, replicas):
    world.start(replicas)
    copies = [world.ask([POISON - 1], sampling=Sampling(seed=seed)) for seed in range(10)]
    assert world.answered(world.ask())
    assert all(world.endings[copy.id].startswith(KILLER) for copy in copies)
    assert len(world.engines) <= replicas + 3 * replicas


@pytest.mark.parametrize("together", [True, False])
def test_many_different_killers_do_not_use_up_the_restarts(world, together):
    world.start()
    killers = []
    for seed in range(10):
        killers.append(world.ask([*text(seed), POISON - 1]))
        world.finish(*() if together else killers)
    assert world.answered(world.ask())
    world.finish(*killers)
    assert {world.endings[killer.id] for killer in killers} == {f"{KILLER} It was poisoned."}


@pytest.mark.parametrize(("tenant", "restarts"), [("other", 3), ("", 5)])
def test_a_killer_that_passes_the_queue_is_found(world, tenant, restarts):
    """Another tenant's has its own turn. Any request passes those that wait for a grammar."""
    world.start()
    backlog = [world.ask(max_tokens=300) for _ in range(3 * SLOTS)]
    killer = world.ask([POISON - 1], tenant=tenant)
    world.favoured.add(killer.id)
    assert world.answered(*backlog)
    assert world.endings[killer.id] == f"{KILLER} It was poisoned."
    assert len(world.engines) == 1 + restarts


@pytest.mark.parametrize("seed", range(40))
def test_no_mix_of_killers_stops_the_service(world, seed):
    rng, requests = random.Random(seed), []
    world.start(rng.randint(1, 3))
    for _ in range(40):
        last = POISON - rng.randint(1, 5) if rng.random() < 0.3 else 20
        tenant = rng.choice(["a", "a", "b"])
        requests.append(world.ask([*text(rng.randrange(4)), last], 12, tenant=tenant))
        if rng.random() < 0.3:
            world.favoured.add(requests[-1].id)
        world.step(rng.choice([0, 0, 1, 10]))
    world.finish(*requests)
    world.step(200)
    assert not any(replica.lost for replica in world.fleet.replicas)
    assert world.answered(world.ask(), *(each for each in requests if each.prompt[-1] == 20))


@pytest.mark.parametrize(
    ("settings", "reach"),
    [
        ({}, 2),
        ({"pipeline_parallel_size": 3}, 4),
        ({"speculative_config": {"method": "ngram", "num_speculative_tokens": 5}}, 7),
        ({"speculative_config": {"method": "dflash", "model": "head"}}, 17),
    ],
    ids=["overlap", "pipeline", "drafts", "a block of drafts"],
)
def test_a_killer_of_steps_launched_ahead_is_found(world, settings, reach):
    world.start(**settings)
    before, killer, after = (world.ask(text(seed), 30) for seed in range(3))
    world.fatal_reach[killer.id] = reach
    assert world.answered(before, after)
    assert world.endings[killer.id] == f"{KILLER} It failed ahead."
    assert len(world.engines) == 4


def suspect_beside_a_stuck_replica(world, **settings):
    """Returns it, and the replica that is left."""
    world.start(2, **settings)
    suspect = world.ask(max_tokens=30)
    first, second = sorted(world.fleet.replicas, key=lambda replica: -replica.open)
    first.engine.fault, second.engine.receive = "It died.", list
    while not (first.restarts and first.ready):
        world.step()
    del second.engine.receive
    second.engine.fault, second.engine.gone = "It stalled.", False
    deadline = world.now + AWAITED_SECONDS + 10
    while not world.tokens[suspect.id]:
        assert world.now < deadline
        if first.open < 2:  # it is never empty
            world.ask(max_tokens=20)
        world.step()
    return suspect, first


def test_a_trial_does_not_wait_for_ever_for_a_replica_that_is_stuck(world):
    suspect, _ = suspect_beside_a_stuck_replica(world)
    assert world.answered(suspect)


@pytest.mark.parametrize("leaves", [False, True])
def test_a_token_clears_a_suspect_that_is_tried_beside_others(world, leaves):
    suspect, replica = suspect_beside_a_stuck_replica(world, speculative_config={"method": "ngram"})
    assert replica.open > 1
    world.fleet.abort([suspect.id] * leaves)
    replica.engine.fault = "A neighbour killed it."
    world.step(100)
    assert world.endings.get(suspect.id) == (None if leaves else "length")
    assert any(each.id == suspect.id for each in replica.engine.taken) != leaves


def test_trials_do_not_wait_for_long_answers(world):
    world.start()
    killer = world.ask([POISON - 1])
    others = [world.ask(max_tokens=300, tenant="abcd"[index % 4]) for index in range(4 * SLOTS)]
    world.finish(killer)
    late = world.ask(tenant="z")
    world.step(40)
    assert late in world.engines[-1].taken and world.answered(*others)


def test_a_killer_whose_client_has_left_gets_nobody_else_blamed(world):
    world.start()
    killer, other = world.ask([POISON - 1]), world.ask()
    while len(world.engines) < 3 or not world.engines[2].taken:
        world.step()
    world.fleet.abort([killer.id])
    assert world.answered(other)


def test_an_acquitted_request_whose_client_has_left_is_not_resumed(world):
    world.start()
    left = world.ask(max_tokens=300)
    for deaths in (1, 2):
        world.engines[-1].fault = "It died."
        while len(world.engines) == deaths or not world.engines[-1].taken:
            world.step()
    world.fleet.abort([left.id])
    world.step(10)
    assert [request.max_tokens for request in world.engines[-1].taken] == [2]
    assert not (world.fleet.replicas[0].open or world.fleet.load.waiting)


def test_a_request_that_cannot_be_encoded_fails_alone(world):
    world.start()
    world.engines[0].fault = "It died."
    world.step()
    before, odd, after = world.ask(), world.ask(cache_salt="\ud800"), world.ask()
    assert world.answered(before, after) and "cannot be encoded" in world.endings[odd.id]


def test_an_engine_that_comes_back_smaller_is_sent_only_what_fits(world):
    world.start()
    world.engines[0].fault, world.context = "It died.", 10
    short, long = world.ask([20] * 5, 100), world.ask([20] * 10, 100)
    world.finish(short, long)
    assert (len(world.tokens[short.id]), world.endings[short.id]) == (5, "length")
    assert "only 10 tokens" in world.endings[long.id]


@pytest.mark.parametrize("seed", range(20))
def test_whatever_dies_every_answer_is_whole_and_nothing_is_left(world, seed):
    rng, wanted = random.Random(seed), []
    world.start(rng.randint(1, 3), restarts=100)
    for _ in range(150):
        draw = rng.random()
        if draw < 0.4:
            wanted.append(world.ask(text(rng.randrange(4)), rng.randint(1, 12)))
        elif draw < 0.45 and wanted:
            world.fleet.abort([wanted.pop(rng.randrange(len(wanted))).id])
        elif draw < 0.47:
            world.ask([POISON - rng.randint(1, 5)])
        elif draw < 0.5:
            rng.choice(world.fleet.replicas).engine.fault = "It died."
        world.step()
    world.finish(*wanted)
    taken = [request for engine in world.engines for request in engine.taken]
    wronged = [each.prompt for each in taken if world.endings.get(each.id) == f"{KILLER} It died."]
    for request in wanted:  # a death from outside may fall in its trial, or in a copy's
        if not world.answered(request):
            assert world.endings[request.id] in (f"{KILLER} It died.", KILLER)
            assert request.prompt in wronged
    world.step(1000)
    assert not any(replica.open or replica.engine.requests for replica in world.fleet.replicas)
    assert not (world.fleet._tickets or world.fleet.load.waiting)


def test_more_replicas_than_cores_are_refused_before_any_starts(world):
    with pytest.raises(StartupError, match="at most"):
        world.start(100_000)
    assert not world.engines

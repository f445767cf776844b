import itertools

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from msgspec.structs import replace

from headrace.protocol.cache import Capacity, Group
from headrace.protocol.pooling import Pooling
from headrace.protocol.request import Media, Request
from tests.scheduling.simulation import POISON, VOCAB, Simulation, alone, score_of

LONGEST, WHOLE = 24, 3
STEMS = [[1] * 16, [1] * 5 + [2] * 11, [3, 4] * 8]
SEEDED = settings(deadline=None, derandomize=True, database=None)


@st.composite
def requests(draw):
    prompt = draw(st.sampled_from(STEMS))[: draw(st.integers(0, 16))]
    prompt += draw(st.lists(st.integers(0, POISON), min_size=int(not prompt), max_size=2))
    media, start = [], 0
    while draw(st.sampled_from([False, False, True])) and start + WHOLE + 2 <= len(prompt):
        start += draw(st.sampled_from([0, 2]))
        stop = start + draw(st.sampled_from([1, WHOLE] if media or start else [0, WHOLE]))
        key, cost = draw(st.sampled_from([b"a", b"b"])), draw(st.sampled_from([1, 3, 50]))
        media.append(Media(key, start, stop, {}, cost, draw(st.booleans())))
        start = stop or 1
    return Request(
        id=0,
        media=tuple(media),
        prompt=prompt,
        max_tokens=draw(st.integers(1, LONGEST - len(prompt))),
        stop_token_ids=draw(st.frozensets(st.integers(0, VOCAB - 1), max_size=1)),
        logprobs=draw(st.sampled_from([None, 0])),
        prompt_logprobs=draw(st.sampled_from([None, None, 0])),
        priority=draw(st.sampled_from([0, 0, -1, 1])),
        cache_salt=draw(st.sampled_from(["", "", "tenant"])),
    )


@st.composite
def simulations(draw):
    page_size, slots = draw(st.sampled_from([1, 2, 4, 8])), draw(st.integers(1, 5))
    budget = slots + draw(st.sampled_from([0, 1, 4, 40]))
    windows = st.builds(Group, st.sampled_from([None, 1, 3, 8]), st.booleans(), st.integers(1, 4))
    groups = draw(st.just([Group()]) | st.lists(windows, min_size=1, max_size=3))
    pages = sum(group.most_pages(LONGEST, budget, page_size) for group in groups)
    pages += draw(st.sampled_from([0, 1, 2, 5, 40]))
    saved = draw(st.sampled_from([0, 0, 1, 6]))
    capacity = Capacity(pages, page_size, LONGEST, slots, budget, True, tuple(groups), saved)
    capacity = replace(capacity, stages=draw(st.sampled_from([1, 1, 2, 3])))
    return Simulation(capacity, draw(st.integers(1, 3)), draw(st.sampled_from([True, True, False])))


def fitted(request, simulation, **fields):
    """As the front end would let it in."""
    fits = simulation.capacity.max_num_batched_tokens >= WHOLE
    media = tuple(replace(item, whole=item.whole and fits) for item in request.media)
    return replace(request, media=media, **fields)


def check_answer(simulation, request):
    updates = simulation.updates[request.id]
    tokens = [token for update in updates for token in update.tokens]
    expected, reason = alone(request)
    if request.id in simulation.aborted:
        assert tokens == expected[: len(tokens)]
    else:
        assert (tokens, updates[-1].finish) == (expected, reason)

    whole, start = request.prompt + tokens, len(request.prompt)
    scores = [score_of(whole[: position + 1]) for position in range(len(whole))]
    found = [score for update in updates for score in update.scores or []]
    assert found == ([] if request.logprobs is None else scores[start:])
    for index, update in enumerate(updates):
        wanted = index == 0 and request.prompt_logprobs is not None
        assert (update.prompt_scores is not None) == wanted
        assert list(update.prompt_scores or ()) == (scores[1:start] if wanted else [])
        assert update.cached_tokens < (start if index == 0 else 1)


@settings(SEEDED, max_examples=500)
@given(
    simulations(),
    st.lists(
        st.tuples(requests(), st.sampled_from([0, 0, 1, 3, 9]), st.none() | st.integers(0, 11)),
        min_size=3,
        max_size=12,
    ),
)
def test_answers_do_not_depend_on_scheduling_and_nothing_leaks(simulation, arrivals):
    sent = []
    for request, steps, victim in arrivals:
        sent.append(fitted(request, simulation, id=len(sent)))
        simulation.add(sent[-1])
        for _ in range(steps):
            simulation.step()
        if victim is not None:
            simulation.abort(victim)
    simulation.drain()
    for request in sent:
        check_answer(simulation, request)

    for priority in (-1, 0, 1):
        firsts = [i for i in dict.fromkeys(simulation.admitted) if sent[i].priority == priority]
        for passed, passing in itertools.combinations(firsts[::-1], 2):
            assert passed > passing or may_wait_for_a_prefix(simulation, sent[passed], sent)


def may_wait_for_a_prefix(simulation, request, sent):
    def first_page(request):
        tokens = (request.prompt + alone(request)[0])[: simulation.capacity.page_size]
        return request.cache_salt, tokens

    ahead = [each for each in sent if (each.priority, each.id) < (request.priority, request.id)]
    return simulation.prefix_caching and first_page(request) in map(first_page, ahead)


@settings(SEEDED, max_examples=150)
@given(simulations(), *[st.lists(requests(), min_size=1, max_size=4)] * 2)
def test_no_request_starves_under_endless_later_arrivals(simulation, early, late):
    ids, later = itertools.count(), itertools.cycle(late)

    def arrive():
        request = next(later)
        simulation.add(fitted(request, simulation, id=next(ids), priority=max(request.priority, 0)))

    for _ in range(6):  # they come to a busy engine
        arrive()
        simulation.step()
    watched = [fitted(request, simulation, id=next(ids), priority=0) for request in early]
    for request in watched:
        simulation.add(request)
    # Enough for them and all ahead of them to run one at a time, a token to a confirmed step.
    for _ in range((6 + len(watched)) * LONGEST * (simulation.depth + 1)):
        if all(request.id in simulation.finished for request in watched):
            break
        arrive()
        simulation.step()
    for request in watched:
        assert request.id in simulation.finished
        check_answer(simulation, request)


@settings(SEEDED, max_examples=60)
@given(simulations(), st.lists(st.tuples(requests(), st.booleans()), max_size=8), st.booleans())
def test_a_pooled_request_ends_with_its_prompt(simulation, arrivals, encoder):
    if encoder:
        limits = {"max_num_batched_tokens": LONGEST, "num_pages": 30, "groups": (Group(),)}
        simulation = Simulation(replace(simulation.capacity, whole_prompts=True, **limits), 2)
    sent = [
        Request(index, request.prompt, 1, pooling=Pooling(every_token))
        for index, (request, every_token) in enumerate(arrivals)
    ]
    for request in sent:
        simulation.add(request)
    simulation.drain()
    for request in sent:
        check_answer(simulation, request)
        (update,) = simulation.updates[request.id]
        assert (update.pooled is None) == (update.finish == "error")


def simulate(pages=32, slots=4, budget=32, windows=(None,), saved=0, **options):
    groups = tuple(Group(window, tile=1) for window in windows)
    return Simulation(Capacity(pages, 4, 128, slots, budget, True, groups, saved), **options)


def cached_tokens(simulation, prompt, **fields):
    request = Request(len(simulation.updates), prompt, 1, **fields)
    simulation.add(request)
    simulation.drain()
    return simulation.updates[request.id][0].cached_tokens


def test_whole_pages_of_a_prefix_are_reused_within_a_salt():
    simulation, prompt = simulate(), [1, 2, 3, 4] * 3
    assert cached_tokens(simulation, prompt) == 0
    assert cached_tokens(simulation, [*prompt, 0]) == 12
    assert cached_tokens(simulation, prompt) == 8  # the last token's logits are needed
    assert cached_tokens(simulation, [*prompt[:7], 0, *prompt[8:]]) == 4
    assert cached_tokens(simulation, prompt, cache_salt="other") == 0
    assert cached_tokens(simulation, prompt, prompt_logprobs=0) == 0
    load = simulation.scheduler.load
    assert (load.prefix_queries, load.prefix_hits) == (73, 24)


@pytest.mark.parametrize("depth", [1, 2, 3])
def test_requests_that_arrive_together_compute_their_prefix_once(depth):
    simulation = simulate(budget=128, depth=depth)
    for index, prompt in enumerate([[1] * 21, [1] * 21, [1] * 12 + [2] * 9, [3] * 21]):
        simulation.add(Request(index, prompt, 5))
    simulation.drain()
    assert [updates[0].cached_tokens for updates in simulation.updates.values()] == [0, 20, 12, 0]
    assert simulation.admitted == [0, 3, 1, 2]


def test_an_item_parts_two_prompts_from_the_page_where_it_begins():
    simulation, prompt = simulate(), [1] * 17

    def reused(key, whole=False):
        return cached_tokens(simulation, prompt, media=(Media(key, 5, 11, {}, 6, whole),))

    assert [reused(b"cat"), reused(b"cat"), reused(b"dog")] == [0, 16, 4]
    prompt[11] = 2
    assert [reused(b"cat"), reused(b"dog", whole=True)] == [8, 4]


def test_a_request_resumes_in_an_item_though_one_beside_its_prompt_takes_the_budget():
    simulation, media = simulate(), (Media(b"a", 0, 0, {}, 30), Media(b"b", 2, 10, {}, 8))
    assert [cached_tokens(simulation, [1] * 11, media=media) for _ in range(2)] == [0, 8]


def test_rows_behind_a_long_prompt_do_not_each_begin_an_item():
    """The runner would have to hold all their encodings, or make them again in every step."""
    simulation = simulate(pages=400, slots=12, budget=32)
    for index in range(12):
        media = (Media(bytes(index), 1, 21, {}, 20),)
        simulation.add(Request(index, [1] * (120 if index else 21), 1, media=media))
    while not simulation.scheduler.idle:
        simulation.step()
        assert sum(1 < each.planned < 21 for each in simulation.scheduler._lanes.running) <= 1


def test_a_window_holds_only_the_pages_that_it_sees():
    simulation = simulate(pages=100, budget=8, windows=(None, 8, 8))
    simulation.add(Request(0, [1] * 60, 40))
    while not simulation.finished:
        full, *windows = simulation.scheduler._sequences[0].pages or [[]]
        simulation.step()
        assert all(len(pages) <= 4 for pages in windows)
    assert len(full) == 25
    assert cached_tokens(simulation, [1] * 61) == 60


@pytest.mark.parametrize("depth", [1, 2])
def test_a_prompt_waits_until_there_is_room_for_its_whole_window(depth):
    simulation = simulate(pages=16, budget=8, windows=(32,), depth=depth, prefix_caching=False)
    simulation.add(Request(0, [1] * 40, 60))
    simulation.add(Request(1, [2] * 60, 1))
    simulation.drain()
    assert simulation.admitted == [0, 1]


def test_a_prefix_whose_window_was_evicted_is_computed_again():
    simulation = simulate(pages=16, budget=8, windows=(None, 4))
    assert cached_tokens(simulation, [1] * 41) == 0
    assert cached_tokens(simulation, [1] * 41) == 40
    assert cached_tokens(simulation, [1] * 9) == 0


def test_state_is_saved_at_the_end_of_a_prompt_and_of_an_answer_and_where_prompts_part():
    simulation, stem = simulate(saved=8), [1] * 9
    first = Request(0, stem + [2] * 9, 13)
    simulation.add(first)
    simulation.drain()
    assert cached_tokens(simulation, first.prompt) == 16
    assert cached_tokens(simulation, first.prompt + alone(first)[0]) == 28
    assert cached_tokens(simulation, first.prompt + alone(first)[0][:7]) == 16
    assert [cached_tokens(simulation, stem + [token] * 9) for token in (3, 4)] == [0, 8]


@pytest.mark.parametrize("depth", [1, 2])
def test_many_long_answers_do_not_flush_the_state_of_a_shared_prompt(depth):
    simulation, stem = simulate(pages=400, slots=17, saved=10, depth=depth), [1] * 9
    assert [cached_tokens(simulation, [*stem, token]) for token in (2, 3)] == [0, 8]
    for index in range(2, 18):
        simulation.add(Request(index, [2], 80, cache_salt=str(index)))
        simulation.step()
    for _ in range(20):
        simulation.step()
    assert cached_tokens(simulation, [*stem, 4]) == 8


def test_recurrent_requests_that_arrive_together_compute_their_prefix_at_most_twice():
    simulation = simulate(saved=8, depth=2)
    for index in range(4):
        simulation.add(Request(index, [1] * 12 + [index, 2] * 4 + [2], 2))
    simulation.drain()
    assert [updates[0].cached_tokens for updates in simulation.updates.values()] == [0, 0, 12, 12]


def test_prefix_caching_can_be_switched_off():
    simulation = simulate(prefix_caching=False)
    assert [cached_tokens(simulation, [1] * 13) for _ in range(2)] == [0, 0]


def test_a_request_that_met_nan_leaves_nothing_in_the_cache():
    simulation = simulate()
    cached_tokens(simulation, [1] * 8 + [POISON])
    assert cached_tokens(simulation, [1] * 9) == 0


def test_a_long_prompt_is_chunked_beside_the_requests_that_decode():
    simulation = simulate(budget=8, depth=2)
    simulation.add(Request(0, [1], 20))
    simulation.add(Request(1, [2] * 30, 1))
    simulation.add(Request(2, [3], 20, priority=1))
    for _ in range(4):
        simulation.step()
        assert simulation.in_flight[-1].counts == [1, 7]


def test_an_urgent_long_prompt_does_not_stall_the_answers_behind_it():
    simulation = simulate(budget=8, depth=2)
    simulation.add(Request(0, [1], 20))
    simulation.step()
    simulation.add(Request(1, [2] * 30, 1, priority=-1))
    simulation.step()
    simulation.step()
    assert simulation.in_flight[-1].counts == [7, 1]


@pytest.mark.parametrize("depth", [1, 2, 3])
@pytest.mark.parametrize("limits", [{"pages": 8}, {"slots": 1}, {"slots": 1, "budget": 1}], ids=str)
def test_an_urgent_request_preempts_a_lesser_one(depth, limits):
    simulation = simulate(depth=depth, **limits)
    simulation.add(Request(0, [1] * 2, 28))
    for _ in range(8):
        simulation.step()
    simulation.add(Request(1, [2] * 26, 2, priority=-1))
    simulation.drain()
    assert (simulation.finished, simulation.admitted) == ([1, 0], [0, 1, 0])


@pytest.mark.parametrize("depth", [1, 2, 3])
def test_the_newest_request_gives_way_when_pages_run_out(depth):
    simulation = simulate(pages=6, depth=depth)
    for index in range(2):
        simulation.add(Request(index, [index] * 4, 20))
    simulation.drain()
    assert (simulation.finished, simulation.admitted) == ([0, 1], [0, 1, 1])
    assert simulation.scheduler.load.preemptions == 1

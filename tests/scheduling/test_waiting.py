"""A request that waits for pages costs little at each step, and still starts as soon as it fits."""

from headrace.protocol.cache import Capacity
from headrace.protocol.request import Request
from headrace.protocol.step import StepPlan
from headrace.scheduling.cache import Cache
from headrace.scheduling.sequence import Sequence


def seated(cache, sequence):
    return cache.seat(sequence, 0, cache.look_up(sequence), StepPlan())


def test_waiting_does_not_walk_the_prompt_again(monkeypatch):
    cache = Cache(Capacity(110, 1, 110, 2, 128), prefix_caching=True)
    earlier = Sequence(Request(0, [*range(100)], 1), 0)
    assert seated(cache, earlier)
    cache.confirm(earlier, 100, None)
    cache.release(earlier)
    others = cache.pool.take(10)
    waiting = Sequence(Request(1, [*range(105)], 1), 1)
    assert not seated(cache, waiting)

    asked, page_key = [], waiting.page_key
    monkeypatch.setattr(waiting, "page_key", lambda *at: asked.append(at) or page_key(*at))
    for _ in range(20):  # running requests grow into its cached prefix
        others += cache.pool.take(1)
        assert not seated(cache, waiting)
    assert len(asked) <= 20

    cache.pool.release(others[:24])
    assert not seated(cache, waiting)
    cache.pool.release(others[24:25])
    assert seated(cache, waiting)
    assert (waiting.published, cache.pool.available) == (80, 0)


def test_a_longer_hit_lets_it_in_although_no_page_came_free():
    cache = Cache(Capacity(12, 1, 12, 2, 16), prefix_caching=True)
    first, second = (Sequence(Request(i, [*range(9), 20 + i], 1), i) for i in range(2))
    assert seated(cache, first)
    assert not seated(cache, second)
    cache.confirm(first, 10, None)
    assert seated(cache, second)

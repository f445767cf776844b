"""A histogram that is cheap enough for every token."""

from bisect import bisect_left
from collections.abc import Sequence
from itertools import accumulate

# From a step of a small model on a GPU to a long wait in the queue.
SECONDS = [ms * 10**decade / 1000 for decade in range(6) for ms in (1, 1.5, 2.5, 4, 6)]
TOKENS = [float(digit * 10**decade) for decade in range(6) for digit in (1, 2, 5)]
ANSWERS = [1.0, 2.0, 5.0, 10.0, 20.0]


class Histogram:
    """prometheus-client's own takes two locks and walks its buckets."""

    def __init__(self, bounds: Sequence[float]) -> None:
        self._bounds = bounds
        self.counts = [0] * (len(bounds) + 1)
        self.total = 0.0

    def add(self, value: float, times: int = 1) -> None:
        self.counts[bisect_left(self._bounds, value)] += times
        self.total += value * times

    def buckets(self) -> list[tuple[str, float]]:
        return list(zip([*map(str, self._bounds), "+Inf"], accumulate(self.counts), strict=True))

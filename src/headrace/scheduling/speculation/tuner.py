"""Weighs the tokens that drafts are expected to bring against the time that they have cost."""

import bisect
import math
from collections import defaultdict, deque
from collections.abc import Iterable
from statistics import median_low

# A step's drafts are timed in classes, which end at these counts.
CLASSES = (1, 2, 3, 4, 5, 7, 11, 15, 23, 31, 47, 63, 95, 127, 191, 255, 383, 511)
MARGIN = 1.03  # the gain that drafts must promise, since both sides of the sum are estimates
PLAIN_LIFE = 96  # steps, after which one runs with no drafts so that it can be timed
DRAFT_LIFE = 1024  # and after which a class that has been avoided gets another chance


class Samples:
    """The first of a kind may pay for a recording or a cold cache, so one alone says nothing."""

    def __init__(self) -> None:
        self._latest: deque[float] = deque(maxlen=5)
        self.typical: float | None = None
        self.step = 0

    def add(self, value: float, step: int) -> None:
        if step - self.step > DRAFT_LIFE:
            self._latest.clear()
        self._latest.append(value)
        self.typical = median_low(self._latest) if len(self._latest) > 1 else None
        self.step = step


class Tuner:
    """Costs are shares of a plain step of the same rows, and so outlast changes in context."""

    def __init__(self, free_tokens: int) -> None:
        self._free_tokens, self._step = free_tokens, 0
        self._plain = defaultdict[int, Samples](Samples)  # seconds, by quarter octave of rows
        # The cost of one draft token, by octave of rows and by class.
        self._drafts = defaultdict[int, dict[int, Samples]](dict)

    def measure(self, rows: int, drafts: int, seconds: float) -> None:
        """A step of generating rows, with `drafts` more tokens among them, took this long."""
        self._step += 1
        plain = self._plain[_band(rows)]
        if not drafts:
            plain.add(seconds, self._step)
        elif plain.typical:
            classes, size = self._drafts[rows.bit_length()], bisect.bisect_left(CLASSES, drafts)
            cost = max(0.0, seconds / plain.typical - 1) / drafts
            classes.setdefault(size, Samples()).add(cost, self._step)

    def is_ready(self, rows: int) -> bool:
        """False while a plain step of this size is still to be timed."""
        plain = self._plain[_band(rows)]
        return plain.typical is not None and self._step - plain.step < PLAIN_LIFE

    def choose(self, rows: int, offers: Iterable[tuple[int, float]]) -> int:
        """Of (draft tokens, those expected to be accepted), the count to verify. It may be 0."""
        known = {
            size: samples.typical
            for size, samples in self._drafts[rows.bit_length()].items()
            if samples.typical is not None and self._step - samples.step < DRAFT_LIFE
        }
        best, chosen = rows * MARGIN, 0
        for drafts, expected in offers:
            cost = 1 / (self._free_tokens + rows)
            if known:
                size = bisect.bisect_left(CLASSES, drafts)
                cost = known[min((abs(other - size), other) for other in known)[1]]
            if (rate := (rows + expected) / (1 + cost * drafts)) > best:
                best, chosen = rate, drafts
        return chosen


class Survival:
    """How often a model's draft is accepted at each place, given that those before it were."""

    HOPE, WEIGHT = 0.7, 2.0  # the rate that is assumed, and the trials that it counts for
    FADING = 0.99  # each step, so that a drafter which was given up on is tried again

    def __init__(self, places: int) -> None:
        self._trials, self._hits = [0.0] * places, [0.0] * places

    def fade(self) -> None:
        self._trials = [count * self.FADING for count in self._trials]
        self._hits = [count * self.FADING for count in self._hits]

    def count(self, drafted: int, accepted: int) -> None:
        for place in range(min(drafted, accepted + 1)):
            self._trials[place] += 1
            self._hits[place] += place < accepted

    def expected(self) -> list[float]:
        """The accepted tokens to expect of a draft of 1, of 2, and so on."""
        totals, total, chance, rate = [], 0.0, 1.0, self.HOPE
        for trials, hits in zip(self._trials, self._hits, strict=True):
            rate = (hits + rate * self.WEIGHT) / (trials + self.WEIGHT)
            chance *= rate
            totals.append(total := total + chance)
        return totals


def _band(rows: int) -> int:
    return round(4 * math.log2(rows))

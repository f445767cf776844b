"""Each tenant's requests have a lane, and the lanes share the engine by their weights.

Three things are shared. **Tokens**: the lane that has been served least goes first in a step.
**Slots and pages**: a lane that holds little may have those of one that holds much. **Time**: a
step cannot be interrupted, so while a light user is about, heavy ones take short steps.
"""

import math
from collections import Counter
from collections.abc import Iterable
from typing import NamedTuple

from headrace.protocol.cache import Capacity
from headrace.scheduling.sequence import Sequence

REMEMBERED_STEPS = 1024  # for so long after its last request, a tenant is expected back
HEAD_START = 2  # steps' worth of tokens that a quiet lane may save up, beyond its next prompt
SHORTEST_PACE = 16  # as a divisor of the budget: smaller steps would waste the device
MOST_RESERVED = 4  # as a divisor of the budget: what a lane leaves to the answers behind it
SCARCE = 0.75  # of the slots or pages in use, from which holding them has a price
# Steps of that price that are counted ahead. With none, the first lane would take every slot that
# comes free, and then be preempted for it.
DEPOSIT = 16


class Lane:
    def __init__(self, weight: int) -> None:
        self.weight = weight
        self.served = -math.inf  # tokens over weight. Only the differences between lanes count
        self.deposit = 0.0
        self.waiting: list[Sequence] = []  # a heap; aborted ones are dropped when they surface
        self.running: list[Sequence] = []  # sorted
        self.unfinished = 0
        self.usual_prompt = 0
        self.last_step = 0  # in which it had a request

    @property
    def standing(self) -> float:
        """The lowest goes first."""
        return self.served + self.deposit

    @property
    def backlogged(self) -> bool:
        return self.unfinished > len(self.running)


class Turn(NamedTuple):
    lane: Lane
    reserved: int  # tokens that it leaves to the running requests of later lanes
    pace: int  # it adds to prompts only until the step holds so many of their tokens


class Lanes:
    def __init__(self, capacity: Capacity) -> None:
        self._capacity = capacity
        self._lanes: dict[str, Lane] = {}
        self._steps = 0

    @property
    def running(self) -> list[Sequence]:
        return [sequence for lane in self._lanes.values() for sequence in lane.running]

    def join(self, sequence: Sequence) -> None:
        request = sequence.request
        if (lane := self._lanes.get(request.tenant)) is None:
            lane = self._lanes[request.tenant] = Lane(request.weight)
        if not lane.backlogged:
            lead = sequence.length / lane.weight + HEAD_START * self._budget
            lane.served = max(lane.served, self._level() - lead)
        lane.usual_prompt = (3 * (lane.usual_prompt or sequence.length) + sequence.length) // 4
        lane.unfinished += 1
        sequence.lane = lane

    def leave(self, sequence: Sequence) -> None:
        lane = sequence.lane
        lane.unfinished -= 1
        lane.last_step = self._steps
        if not lane.unfinished:
            lane.waiting.clear()
            lane.deposit = 0

    def charge(self, rows: list[Sequence], counts: list[int]) -> None:
        """A lane pays for its tokens in a step, and for its part of the memory if it is scarce."""
        if len(self._lanes) == 1:
            rows[0].lane.served += sum(counts) / rows[0].lane.weight
        else:
            tokens = Counter[Lane]()
            for sequence, count in zip(rows, counts, strict=True):
                tokens[sequence.lane] += count
            holdings = {lane: self._holding(lane) for lane in self._lanes.values()}
            scarce = sum(held * lane.weight for lane, held in holdings.items()) >= SCARCE
            for lane, held in holdings.items():
                rent = held * self._budget if scarce else 0
                lane.served += tokens[lane] / lane.weight + rent
                lane.deposit = DEPOSIT * rent
        self._steps += 1
        if not self._steps % 64:
            oldest = self._steps - REMEMBERED_STEPS
            lanes = self._lanes.items()
            self._lanes = {k: v for k, v in lanes if v.unfinished or v.last_step > oldest}

    def turns(self) -> list[Turn]:
        """The lanes that have requests, in the order in which the next step serves them."""
        order = sorted(self._lanes.values(), key=lambda lane: lane.standing)
        behind = sum(len(lane.running) for lane in order)
        turns, light, pace = [], 0, self._budget
        for lane in order:
            # Lanes that compete stay within a step of each other. One further back asks for less.
            while order[light].standing + self._budget < lane.standing:
                pace = min(pace, order[light].usual_prompt // 4)
                pace = max(pace, self._budget // SHORTEST_PACE, 1)
                light += 1
            behind -= len(lane.running)
            if lane.unfinished:
                turns.append(Turn(lane, min(behind, self._budget // MOST_RESERVED), pace))
        return turns

    def victim(self, lane: Lane, slots: int, pages: int) -> Sequence | None:
        """Another tenant's request that is to make way, if `lane` has a right to so much more."""
        if len(self._lanes) == 1:
            return None
        # Only a large difference is worth computing anew. A small one evens out as requests end.
        least = max(2 * self._holding(lane), self._holding(lane, slots, pages))
        found = None
        for other in self._lanes.values():
            if slots and other.standing <= lane.standing:
                continue  # its turn comes first, so it would take its place back
            if (holding := self._holding(other)) > least:
                yielding = (s for s in reversed(other.running) if s.yielded_at < len(s.tokens))
                if sequence := next(yielding, None):
                    found, least = sequence, holding
        return found

    @property
    def _budget(self) -> int:
        return self._capacity.max_num_batched_tokens

    def _level(self) -> float:
        """How far service has come."""
        lanes = self._lanes.values()
        furthest = max(0, *(lane.served for lane in lanes))
        return min((lane.served for lane in lanes if lane.backlogged), default=furthest)

    def _holding(self, lane: Lane, slots: int = 0, pages: int = 0) -> float:
        """The larger of its parts of the slots and of the pages, with so many more of each."""
        of_slots = (len(lane.running) + slots) / self._capacity.max_num_seqs
        of_pages = (pages_held(lane.running) + pages) / max(1, self._capacity.num_pages)
        return max(of_slots, of_pages) / lane.weight


def pages_held(sequences: Iterable[Sequence]) -> int:
    """A shared page counts for each of them."""
    return sum(len(pages) for sequence in sequences for pages in sequence.pages)

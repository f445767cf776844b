"""The scheduling policy.

There is no prefill phase and no decode phase. Each step spends a budget of tokens on the gaps
between what requests have and what has been computed: running requests first, then waiting ones,
each in order of (priority, arrival). When pages run out, the last in that order is preempted.
Where there are tenants, all this holds within each one's lane, and the lanes take turns.

Steps are planned ahead of their results. A page or slot is published or freed only once every
step that touches it has been confirmed.
"""

import bisect
import heapq
import time
from collections import deque
from enum import Enum, auto
from itertools import count

from headrace.protocol.cache import Capacity
from headrace.protocol.messages import Load
from headrace.protocol.request import PackedScores, Request, Update
from headrace.protocol.step import Admission, Scoring, StepPlan, StepResult
from headrace.protocol.timing import Steps, Timing
from headrace.protocol.transfer import Connector
from headrace.scheduling.budget import Budget
from headrace.scheduling.cache import Cache, Hit
from headrace.scheduling.lanes import Lane, Lanes, pages_held
from headrace.scheduling.places import Places
from headrace.scheduling.sequence import Sequence
from headrace.scheduling.speculation.speculator import Speculator
from headrace.scheduling.transfers import Transfers, Turn


class Room(Enum):
    """What a lane's admissions leave to the lanes behind it."""

    LEFT = auto()
    NONE = auto()
    COMING = auto()  # others have made way for it, and their steps in flight have yet to end


class Scheduler:
    places: Places | None = None
    """Set before any request comes, if requests may have LoRA adapters."""

    def __init__(self, capacity: Capacity, prefix_caching: bool = True) -> None:
        self._capacity, self._cache = capacity, Cache(capacity, prefix_caching)
        self._speculator = Speculator(capacity, self._cache) if capacity.drafting else None
        self._transfers: Transfers | None = None
        self._free_slots = list(reversed(range(capacity.max_num_seqs)))
        self._vacated: list[int] = []
        self._arrivals = count()

        self._sequences: dict[int, Sequence] = {}  # the unfinished ones, by request id
        self._lanes = Lanes(capacity)
        self._draining: set[Sequence] = set()  # stopped, but steps in flight still use their pages
        self._in_flight: deque[tuple[StepPlan, list[Sequence]]] = deque()
        self._preemptions = self._prefix_queries = self._prefix_hits = 0
        self._steps = Steps()

    @property
    def idle(self) -> bool:
        moving = self._transfers and self._transfers.active
        return not (self._sequences or self._in_flight or moving)

    @property
    def load(self) -> Load:
        running = self._running
        waiting = len(self._sequences) - running
        counters = self._preemptions, self._prefix_queries, self._prefix_hits
        acceptance = self._speculator.acceptance if self._speculator else None
        traffic = self._transfers.traffic if self._transfers else None
        pages = self._cache.pool.in_use
        return Load(running, waiting, pages, *counters, acceptance, traffic, self._steps)

    def connect(self, connectors: list[Connector]) -> None:
        self._transfers = Transfers(self._capacity, self._cache, connectors)

    def add(self, request: Request) -> None:
        sequence = self._sequences[request.id] = Sequence(request, next(self._arrivals))
        self._lanes.join(sequence)
        _queue(sequence)
        if self.places:
            self.places.last_arrival = sequence.rank[1]

    def abort(self, request_id: int) -> None:
        if sequence := self._sequences.get(request_id):
            self._finish(sequence)

    def plan(self) -> StepPlan | None:
        """The next step, or None if nothing can run until a step in flight is confirmed."""
        plan, rows = StepPlan(), list[Sequence]()
        for sequence in self._transfers.collect() if self._transfers else ():
            _queue(sequence)
        if self.places:
            for sequence in self.places.unpark(idle=not (self._running or self._in_flight)):
                _queue(sequence)

        budget, room = Budget(self._capacity, self._running), Room.LEFT
        for lane, budget.reserved, budget.pace in self._lanes.turns():
            if not self._advance(lane, budget, plan, rows):
                room = Room.NONE
            if room is Room.LEFT and (room := self._admit(lane, budget, plan, rows)) is Room.COMING:
                break  # whatever was added now would run ahead of the request that it is for
            # Where the running requests take every token too, an urgent one would never get to ask.
            if budget.spent and not self._free_slots and (first := self._first_waiting(lane)):
                self._make_way(first)

        if not rows:
            if self._transfers and not self._in_flight:
                self._transfers.wait()
            return None
        if self._speculator:
            self._speculator.extend(plan, rows)
        self._lanes.charge(rows, plan.counts)
        plan.vacated, self._vacated = self._vacated, []
        self._in_flight.append((plan, rows))
        self._steps = self._steps.plus(sum(plan.counts))
        return plan

    def confirm(self, result: StepResult) -> list[Update]:
        """Take in the result of the oldest step in flight."""
        plan, rows = self._in_flight.popleft()
        if self._speculator:
            self._speculator.confirm(plan, rows, result)
        saves = {copy.slot: copy.saved for copy in plan.saves}
        updates = []
        for row, sequence in enumerate(rows):
            sequence.in_flight -= 1
            if not sequence.finished and row in result.failures:  # so none of it is published
                updates.append(Update(sequence.request.id, [], "error", error=result.failures[row]))
                self._finish(sequence)
            elif not sequence.finished:
                # A plan's start is only an upper bound behind drafts, which may have been rejected.
                computed = min(plan.starts[row] + plan.counts[row], len(sequence.tokens))
                self._cache.confirm(sequence, computed, saves.get(plan.slots[row]))
                if self._transfers:
                    self._transfers.follow(sequence)
                if row in result.prompt_scores:
                    sequence.prompt_scores.extend(result.prompt_scores[row])
                if result.tokens[row] or row in result.pooled:
                    updates.append(self._extend(sequence, result, row))
            if not sequence.in_flight and sequence in self._draining:
                self._vacate(sequence)
        self._cache.states.release([*saves.values()])
        return updates

    @property
    def _running(self) -> int:
        return self._capacity.max_num_seqs - len(self._free_slots) - len(self._draining)

    @property
    def _freeing(self) -> bool:
        """Whether pages may be about to come free."""
        return bool(self._draining or (self._transfers and self._transfers.saves))

    def _advance(self, lane: Lane, budget: Budget, plan: StepPlan, rows: list[Sequence]) -> bool:
        """Give rows to a lane's running requests. Returns whether there are pages to spare."""
        pages_to_spare, piped = True, self._capacity.stages > 1
        for index, sequence in enumerate(lane.running):  # preemption shortens it from the end
            # The last token of all is sampled but never computed.
            gap = min(sequence.length, sequence.final_length - 1) - sequence.planned
            if not gap or not budget.tokens:
                continue
            if piped and gap == 1:
                # The first stage hears of a token only once it is confirmed.
                if not budget.decoders or sequence.planned == len(sequence.tokens):
                    continue
                budget.decoders -= 1
            tokens = 1
            if gap > 1 or sequence.unencoded:
                # A long prompt leaves a token for each request behind it.
                behind = len(lane.running) - index - 1
                if not (tokens := budget.fit(sequence, sequence.planned, gap, behind)):
                    continue
            if sequence.planned + tokens > sequence.room:
                pages_to_spare = pages_to_spare and self._grow(sequence, tokens, plan)
                if not pages_to_spare:
                    continue
            self._add_row(sequence, tokens, budget, plan, rows)
        return pages_to_spare

    def _add_row(
        self, sequence: Sequence, tokens: int, budget: Budget, plan: StepPlan, rows: list[Sequence]
    ) -> None:
        assert sequence.slot is not None
        budget.spend(sequence, tokens)
        plan.slots.append(sequence.slot)
        plan.starts.append(sequence.planned)
        plan.counts.append(tokens)
        sequence.planned += tokens
        sequence.in_flight += 1
        if sequence.planned == sequence.length:
            sequence.length += 1
            if sequence.request.constraint:
                plan.constrained[len(rows)] = sequence.request.id
        last = min(sequence.planned, len(sequence.request.prompt) - 1)
        if sequence.unscored <= last:
            plan.scorings.append(Scoring(len(rows), sequence.unscored, last))
            sequence.unscored = last + 1
        if self._cache.saves_states:
            self._cache.save(sequence, plan)
        rows.append(sequence)

    def _grow(self, sequence: Sequence, tokens: int, plan: StepPlan) -> bool:
        """Find pages for a running request's next tokens, preempting others if need be."""
        lane = sequence.lane
        while not self._cache.grow(sequence, sequence.planned + tokens, plan):
            if self._freeing:
                return False
            victim = self._lanes.victim(lane, 0, 1) or lane.running[-1]
            # Under a window, its own steps in flight give pages back.
            if victim is sequence and self._cache.windows and sequence.in_flight:
                return False
            self._preempt(victim, lane)
            if victim is sequence:
                return False
        return True

    def _admit(self, lane: Lane, budget: Budget, plan: StepPlan, rows: list[Sequence]) -> Room:
        """Start waiting requests in order.

        Nobody passes one that does not fit, so none starves. One whose prefix is being computed
        ahead of it stands aside until that is cached, and a slot is kept for it meanwhile.
        """
        aside, room = list[Sequence](), Room.LEFT
        while room is Room.LEFT and not budget.spent and (sequence := self._first_waiting(lane)):
            if aside and len(aside) >= len(self._free_slots):
                break
            if self.places and self.places.park(sequence):
                heapq.heappop(lane.waiting)
                continue
            if self._free_slots:
                hit = self._cache.look_up(sequence)
                if self._prefix_is_coming(sequence, hit):
                    aside.append(heapq.heappop(lane.waiting))
                    continue
                if self._transfers:
                    plans = [plan, *(earlier for earlier, _ in self._in_flight)]
                    if (turn := self._transfers.fetch(sequence, hit, plans)) is Turn.WAIT:
                        break
                    if turn is Turn.ASIDE:
                        heapq.heappop(lane.waiting)
                        continue
                if not (tokens := self._first_tokens(sequence, hit, budget)):
                    break
                if self._seat(sequence, hit, plan):
                    bisect.insort(lane.running, heapq.heappop(lane.waiting))
                    self._add_row(sequence, tokens, budget, plan, rows)
                    continue
            if self._claim_share(sequence):
                room = Room.COMING if self._draining else Room.LEFT
            elif not self._make_way(sequence):
                room = Room.NONE
        for sequence in aside:
            _queue(sequence)
        return room

    def _first_waiting(self, lane: Lane) -> Sequence | None:
        while lane.waiting and lane.waiting[0].finished:
            heapq.heappop(lane.waiting)
        if not lane.waiting or lane.waiting[0] in self._draining:
            return None
        return lane.waiting[0]

    def _claim_share(self, sequence: Sequence) -> bool:
        """Preempt other tenants' requests, all at once, as far as they hold more than is fair."""
        lane, before = sequence.lane, self._preemptions
        if not self._lanes.victim(lane, 1, 0):  # which spares the look-up
            return False
        pages = self._cache.pages_wanted(sequence, self._cache.look_up(sequence))
        while victim := self._lanes.victim(lane, 1, pages):
            seat = self._free_slots or self._draining
            enough = seat and self._cache.pool.available + pages_held(self._draining) >= pages
            if enough and (self._freeing or self._preemptions > before):
                break
            self._preempt(victim, lane)
        return self._preemptions > before

    def _make_way(self, sequence: Sequence) -> bool:
        """Preempt a request of lower priority, unless room is about to come free anyway."""
        running = sequence.lane.running
        if self._freeing or not running or sequence.rank[0] >= running[-1].rank[0]:
            return False
        self._preempt(running[-1], sequence.lane)
        return True

    def _prefix_is_coming(self, sequence: Sequence, hit: Hit) -> bool:
        return hit.usable < hit.wanted and any(
            self._cache.is_coming(sequence, hit, other) and other < sequence
            for other in sequence.lane.running
        )

    def _first_tokens(self, sequence: Sequence, hit: Hit, budget: Budget) -> int:
        """Mark out a request's way from its cached prefix, and say how far it could go now."""
        start = hit.usable * self._capacity.page_size
        sequence.stops = self._cache.stops_for(sequence, hit)
        sequence.unencoded = [item for item in sequence.request.media if not 0 < item.stop <= start]
        return budget.fit(sequence, start, sequence.length - start)

    def _seat(self, sequence: Sequence, hit: Hit, plan: StepPlan) -> bool:
        if not self._cache.seat(sequence, self._free_slots[-1], hit, plan):
            return False
        slot = sequence.slot = self._free_slots.pop()
        sequence.planned = hit.usable * self._capacity.page_size
        if sequence.cached_tokens is None:
            sequence.cached_tokens, sequence.seated = sequence.planned, time.monotonic()
            self._prefix_queries += sequence.length if self._cache.enabled else 0
            self._prefix_hits += sequence.planned
        generated = sequence.tokens[len(sequence.request.prompt) :].tolist()
        plan.admissions.append(Admission(slot, sequence.request, generated, sequence.planned))
        if self.places:
            plan.admissions[-1].adapter_place = self.places.seat(sequence, plan)
        return True

    def _extend(self, sequence: Sequence, result: StepResult, row: int) -> Update:
        first = not sequence.generated
        tokens, finish = sequence.extend(result.tokens[row])
        if len(tokens) > 1:  # all but the last were drafts, and have been computed
            self._cache.confirm(sequence, len(sequence.tokens) - 1, None)
        update = Update(sequence.request.id, tokens, finish)
        if row in result.pooled:
            update.pooled = result.pooled[row]
            update.finish = finish = "stop"
        if row in result.scores:
            update.scores = result.scores[row][: len(tokens)]
        if first:
            update.cached_tokens = sequence.cached_tokens or 0
            seated = sequence.seated
            update.timing = Timing(seated - sequence.arrived, time.monotonic() - seated)
            if sequence.request.prompt_logprobs is not None:
                update.prompt_scores = sequence.prompt_scores
                sequence.prompt_scores = PackedScores()
        if finish:
            if finish == "error":
                # No mask hides a NaN, so it may have spread back into a prefix that others share.
                self._cache.withdraw(sequence)
                if self._transfers:
                    self._transfers.withdraw(sequence)
            self._finish(sequence)
        return update

    def _preempt(self, victim: Sequence, claimant: Lane) -> None:
        """Send a running request back to wait. It keeps its tokens."""
        victim.lane.running.remove(victim)
        if victim.lane is not claimant:
            victim.yielded_at = len(victim.tokens)
        self._preemptions += 1
        _queue(victim)
        self._vacate(victim)

    def _finish(self, sequence: Sequence) -> None:
        sequence.finished = True
        del self._sequences[sequence.request.id]
        if self._speculator:
            self._speculator.finish(sequence)
        if sequence.slot is not None and sequence not in self._draining:
            sequence.lane.running.remove(sequence)
            self._vacate(sequence)
        self._lanes.leave(sequence)

    def _vacate(self, sequence: Sequence) -> None:
        """Free a stopped request's slot and pages, now or when its last step is confirmed."""
        if sequence.in_flight:
            self._draining.add(sequence)
            return
        assert sequence.slot is not None
        self._draining.discard(sequence)
        if self._transfers:
            self._transfers.leave(sequence)
        self._cache.release(sequence)
        if self.places:
            self.places.release(sequence)
        self._free_slots.append(sequence.slot)
        self._vacated.append(sequence.slot)
        sequence.slot = None


def _queue(sequence: Sequence) -> None:
    heapq.heappush(sequence.lane.waiting, sequence)

"""Adds drafts to a planned step, and corrects the scheduler's counts once it is confirmed.

Drafts take only the tokens and pages that a step leaves over, so they never preempt or delay a
request. A step that computes part of a prompt gets none: it has no time to spare.
"""

import time
from collections import Counter, deque
from collections.abc import Callable
from itertools import accumulate

from headrace.protocol.cache import Capacity
from headrace.protocol.speculation import Acceptance, Guess
from headrace.protocol.step import StepPlan, StepResult
from headrace.scheduling.cache import Cache
from headrace.scheduling.sequence import Sequence
from headrace.scheduling.speculation.lookup import Lookup
from headrace.scheduling.speculation.tuner import CLASSES, Survival, Tuner

ROWS_A_REST = 16  # after a search that brought nothing, a step goes without one for each so many


class Speculator:
    clock: Callable[[], float] = staticmethod(time.perf_counter)

    def __init__(self, capacity: Capacity, cache: Cache) -> None:
        assert capacity.drafting
        self._limits, self._settings = capacity.drafting, capacity.drafting.settings
        self._cache, self._max_length = cache, capacity.max_model_len
        self._most_rows = self._limits.most_rows
        if self._settings.disable_by_batch_size:
            self._most_rows = min(self._most_rows, self._settings.disable_by_batch_size - 1)
        self._lookup = Lookup(self._settings) if self._settings.looks_up else None
        self._tuner = Tuner(self._limits.free_tokens)
        self._survival = Survival(self._limits.most_drafts)
        self._resting = 0
        self._planned_at: deque[float | None] = deque()  # None for a step that is not to be timed
        self._confirmed_at = 0.0
        self.acceptance = Acceptance(accepted=(0,) * self._limits.most_drafts)

    def extend(self, plan: StepPlan, rows: list[Sequence]) -> None:
        """Lengthen the rows of a step that is otherwise complete."""
        generating = len(rows) <= self._most_rows and not plan.admissions
        generating = generating and sum(plan.counts) == len(rows) and all(map(_generates, rows))
        self._planned_at.append(self.clock() if generating else None)
        if not generating or (self._settings.self_tuning and not self._tuner.is_ready(len(rows))):
            return
        # A state is saved at the very end of a page, which a draft would carry its row past.
        barred = {copy.slot for copy in plan.saves}
        most, spare = self._limits.most_drafts, self._limits.most_tokens - len(rows)
        room = [0 if s.slot in barred else min(most, s.final_length - s.length) for s in rows]
        if self._lookup:
            self._look_up(self._lookup, plan, rows, room, spare)
        else:
            self._ask_model(plan, rows, room, spare)

    def confirm(self, plan: StepPlan, rows: list[Sequence], result: StepResult) -> None:
        now, planned_at = self.clock(), self._planned_at.popleft()
        if planned_at is not None:
            seconds = now - max(planned_at, self._confirmed_at)  # it may have queued behind one
            self._tuner.measure(len(rows), sum(plan.counts) - len(rows), seconds)
            if not self._lookup:
                self._survival.fade()
        self._confirmed_at = now
        if plan.verifies:
            self._settle(plan, rows, result)

    def finish(self, sequence: Sequence) -> None:
        if self._lookup:
            self._lookup.finish(sequence)

    def _look_up(
        self, lookup: Lookup, plan: StepPlan, rows: list[Sequence], room: list[int], spare: int
    ) -> None:
        """Verify the likeliest tokens of the whole batch, as many as pay."""
        if self._resting:
            self._resting -= 1
            return
        # A guess starts from the confirmed tokens, so it first has to cover those in flight.
        unseen = [sequence.length - 1 - len(sequence.tokens) for sequence in rows]
        offered = [
            (chance, row)
            for row, sequence in enumerate(rows)
            for chance in lookup.offer(sequence, unseen[row], room[row])
        ]
        offered = sorted(offered, reverse=True)[:spare]
        if self._settings.self_tuning and offered:
            expected = [0.0, *accumulate(chance for chance, _ in offered)]
            sizes = [size for size in CLASSES if size < len(offered)] + [len(offered)]
            del offered[self._tuner.choose(len(rows), ((n, expected[n]) for n in sizes)) :]
        if self._settings.self_tuning and not offered:
            self._resting = len(rows) // ROWS_A_REST
        for row, drafts in Counter(row for _, row in offered).items():
            if self._lengthen(plan, row, sequence := rows[row], drafts, drafts):
                tokens = lookup.guess(sequence, unseen[row] + drafts)
                plan.guesses.append(Guess(plan.slots[row], len(sequence.tokens), tokens))

    def _ask_model(self, plan: StepPlan, rows: list[Sequence], room: list[int], spare: int) -> None:
        """A model drafts as many tokens for each row, though one near its end verifies fewer."""
        length = min(max(room), spare // len(rows))
        if self._settings.self_tuning:
            expected = enumerate(self._survival.expected()[:length], 1)
            offers = ((len(rows) * size, len(rows) * tokens) for size, tokens in expected)
            length = self._tuner.choose(len(rows), offers) // len(rows)
        for row, sequence in enumerate(rows):
            if drafts := min(length, room[row]):
                self._lengthen(plan, row, sequence, drafts, max(length, self._limits.reach))

    def _lengthen(
        self, plan: StepPlan, row: int, sequence: Sequence, drafts: int, reach: int
    ) -> bool:
        """Add drafts to a row, if there are pages for `reach` more tokens."""
        end = sequence.planned + reach
        if end > self._max_length:
            return False
        if end > sequence.room and not self._cache.grow(sequence, end, plan):
            return False
        plan.verifies = True
        plan.counts[row] += drafts
        sequence.planned += drafts
        sequence.length += drafts
        return True

    def _settle(self, plan: StepPlan, rows: list[Sequence], result: StepResult) -> None:
        drafts, drafted = self.acceptance.drafts, self.acceptance.drafted
        by_place = list(self.acceptance.accepted)
        for sequence, count, tokens in zip(rows, plan.counts, result.tokens, strict=True):
            sequence.planned -= count - len(tokens)
            sequence.length -= count - len(tokens)
            if count > 1 and not sequence.finished:
                drafts, drafted = drafts + 1, drafted + count - 1
                for place in range(len(tokens) - 1):
                    by_place[place] += 1
                if not self._lookup:
                    self._survival.count(count - 1, len(tokens) - 1)
        self.acceptance = Acceptance(drafts, drafted, tuple(by_place))


def _generates(sequence: Sequence) -> bool:
    """Whether the row just planned is the request's last token, and that is of its answer.

    `length` cannot tell: it is also one past `planned` where a row ends a token short.
    """
    return sequence.planned >= max(len(sequence.tokens), len(sequence.request.prompt) + 1)

"""The constrained requests of one engine: held until compiled, then given a mask each step."""

from itertools import accumulate

import numpy as np

from headrace.engine.grammar.pool import Pool
from headrace.protocol.grammar import FREE
from headrace.protocol.request import Request, Update
from headrace.protocol.step import StepPlan
from headrace.runner.sampler import Masks
from headrace.scheduling.scheduler import Scheduler

IDLE_WAIT_SECONDS = 0.005  # with nothing to run; a new request waits at most this long to be seen


class Constraints:
    """Matchers follow confirmed tokens, by request, so chunks and preemption do not touch them."""

    def __init__(self, scheduler: Scheduler, pool: Pool) -> None:
        self._scheduler, self.pool = scheduler, pool
        self.compiling: dict[int, Request] = {}
        self._unread: dict[int, list[int]] = {}  # by scheduled request, tokens new to its matcher
        self._failures: list[Update] = []

    @property
    def active(self) -> bool:
        return bool(self.compiling or self._unread or self._failures)

    def add(self, request: Request) -> None:
        assert request.constraint
        self.compiling[request.id] = request
        self.pool.open(request.id, request.constraint)

    def forget(self, request_id: int) -> None:
        self.compiling.pop(request_id, None)
        self._unread.pop(request_id, None)
        self.pool.forget(request_id)

    def admit(self) -> None:
        """Pass the requests whose grammars are ready to the scheduler."""
        if self.compiling:
            self.pool.attend(IDLE_WAIT_SECONDS if self._scheduler.idle else 0)
            self._heed()

    def follow(self, updates: list[Update]) -> None:
        for update in updates:
            if update.id in self._unread:
                self._unread[update.id] += update.tokens
                if update.finish:
                    self.forget(update.id)

    def masks(self, plan: StepPlan, drafts: dict[int, list[int]] | None = None) -> Masks | None:
        """The masks for a step, once every step before it has been followed.

        A verifying step gets one for each of its tokens, given its `drafts` by row.
        They lie in shared memory, which is not written again until this step is confirmed.
        """
        rows = {id_: row for row, id_ in plan.constrained.items() if id_ in self._unread}
        ahead = {id_: drafts.get(row, []) for id_, row in rows.items()} if drafts else {}
        answers = self.pool.fill({id_: self._unread[id_] for id_ in rows}, ahead)
        self._unread |= {request_id: [] for request_id in rows}
        self._heed()
        if not answers:
            return None
        starts = [*accumulate(plan.counts if plan.verifies else [1] * len(plan.slots), initial=0)]
        picks, complete, last = np.full(starts[-1], FREE, np.int32), set(), []
        for order, filled in answers:  # by their place in the shared masks
            places = [starts[rows[id_]] for id_ in order.tokens]  # rows of logits, mask by mask
            complete |= {starts[rows[id_]] for id_ in filled.complete}
            for request_id, walked in filled.walked.items():
                first = starts[rows[request_id]]
                places += range(first + 1, first + 1 + len(walked))
                complete |= {place for place, ends in enumerate(walked, first + 1) if ends}
                last.append(first + len(walked))
            end = order.first + len(places)
            picks[places] = np.arange(order.first, end)
        return Masks(self.pool.masks.rows[:end], picks, complete, last)

    def take_failures(self) -> list[Update]:
        failures, self._failures = self._failures, []
        return failures

    def _heed(self) -> None:
        for request_id, error in self.pool.take_news().items():
            if error is not None:
                self._fail(request_id, error)
            elif request := self.compiling.pop(request_id, None):
                self._scheduler.add(request)
                self._unread[request_id] = list(request.answered)

    def _fail(self, request_id: int, error: str) -> None:
        self.forget(request_id)
        self._scheduler.abort(request_id)
        reason = error.partition("\n")[0][:300].rstrip(".")
        message = f"The grammar could not be followed: {reason}."
        self._failures.append(Update(request_id, [], "error", error=message))

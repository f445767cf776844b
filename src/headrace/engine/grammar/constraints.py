"""The constrained requests of one engine: held until compiled, then given a mask each step."""

import time
from collections.abc import Callable
from functools import cached_property
from itertools import accumulate

import numpy as np

from headrace.engine.grammar.backend import Mask
from headrace.engine.grammar.process import GrammarProcess, SharedMasks
from headrace.protocol.grammar import FREE, Compile, Compiled, Fill, Filled, Forget, Listening
from headrace.protocol.messages import Vocabulary
from headrace.protocol.request import Constraint, Request, Update
from headrace.protocol.speculation import MOST_VERIFIED
from headrace.protocol.step import StepPlan
from headrace.runner.sampler import Masks
from headrace.scheduling.scheduler import Scheduler

IDLE_WAIT_MS = 5  # with nothing to run; a new request waits at most this long to be seen
PATIENCE_MS = 30_000  # for one step's masks, after which the process is taken to have hung
# A GPU's step can be as short as its masks. A core that sleeps between them is slow to wake, and
# slow to work once it has. So where cores are to spare, neither process sleeps in a short step.
WATCH_SECONDS = 0.005


class Constraints:
    """Matchers follow confirmed tokens, by request, so chunks and preemption do not touch them."""

    def __init__(
        self,
        scheduler: Scheduler,
        vocabulary: Vocabulary,
        rows: int,
        spin: bool,
        pin: Callable[[Mask], None] | None,
    ) -> None:
        self._scheduler, self._vocabulary, self._pin = scheduler, vocabulary, pin
        self._watch = WATCH_SECONDS * spin
        self._rows = max(rows, MOST_VERIFIED)
        self._process: GrammarProcess | None = None
        self._listening = False  # until then, sending could block
        self.compiling: dict[int, Request] = {}
        self._unsent: dict[int, Constraint] = {}
        self._unread: dict[int, list[int]] = {}  # by scheduled request, tokens new to its matcher
        self._failures: list[Update] = []

    @property
    def active(self) -> bool:
        return bool(self.compiling or self._unread or self._failures)

    def add(self, request: Request) -> None:
        assert request.constraint
        self.compiling[request.id], self._unsent[request.id] = request, request.constraint

    def forget(self, request_id: int) -> None:
        known = request_id in self.compiling or request_id in self._unread
        self.compiling.pop(request_id, None)
        self._unread.pop(request_id, None)
        if known and not self._unsent.pop(request_id, None) and self._process:
            self._process.send(Forget([request_id]))

    def admit(self) -> None:
        """Pass the requests whose grammars are ready to the scheduler."""
        if not self.compiling:
            return
        try:
            self._process = self._process or GrammarProcess(self._vocabulary, self._shared)
        except OSError as error:
            self._fail_all(f"its process could not start ({error})")
            return
        if self._listening and self._unsent:
            self._process.send(Compile(self._unsent))
            self._unsent = {}
        self._receive(IDLE_WAIT_MS if self._scheduler.idle else 0)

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
        if not rows or not (process := self._process):
            return None
        ahead = {id_: drafts.get(row, []) for id_, row in rows.items()} if drafts else {}
        process.fill(Fill({id_: self._unread[id_] for id_ in rows}, ahead, self._watch))
        self._unread |= {request_id: [] for request_id in rows}
        deadline = time.monotonic() + PATIENCE_MS / 1000
        while not (filled := self._receive(PATIENCE_MS)):
            if time.monotonic() >= deadline:
                self._fail_all("a step's masks took too long")
            if not self._process:
                return None
        for request_id, error in filled.errors.items():
            self._fail(request_id, error)
        starts = [*accumulate(plan.counts if plan.verifies else [1] * len(plan.slots), initial=0)]
        firsts = {request_id: starts[row] for request_id, row in rows.items()}
        places, last = [*firsts.values()], []  # rows of logits, in the order of their masks
        complete = {firsts[request_id] for request_id in filled.complete}
        for request_id, walked in filled.walked.items():
            first = firsts[request_id]
            places += range(first + 1, first + 1 + len(walked))
            complete |= {place for place, ends in enumerate(walked, first + 1) if ends}
            last.append(first + len(walked))
        picks = np.full(starts[-1], FREE, np.int32)
        picks[places] = FREE + 1 + np.arange(len(places))
        return Masks(process.masks[: 1 + len(places)], picks, complete, last)

    def take_failures(self) -> list[Update]:
        failures, self._failures = self._failures, []
        return failures

    @cached_property
    def _shared(self) -> SharedMasks:
        shared = SharedMasks(self._vocabulary.size, self._rows)
        if self._pin:
            self._pin(shared.rows)
        return shared

    def _receive(self, milliseconds: int) -> Filled | None:
        assert self._process
        try:
            notices = self._process.receive(milliseconds)
        except EOFError:
            self._fail_all("its process has stopped, and the log may say why")
            return None
        filled = None
        for notice in notices:
            match notice:
                case Listening():
                    self._listening = True
                case Compiled(ids, error):
                    for request_id in ids:
                        self._start(request_id, error)
                case Filled():
                    filled = notice
        return filled

    def _start(self, request_id: int, error: str | None) -> None:
        if request_id not in self.compiling:
            return  # it was aborted meanwhile
        if error is None:
            self._scheduler.add(request := self.compiling.pop(request_id))
            self._unread[request_id] = list(request.answered)
        else:
            self._fail(request_id, error)

    def _fail(self, request_id: int, error: str) -> None:
        self.forget(request_id)
        self._scheduler.abort(request_id)
        reason = error.partition("\n")[0][:300].rstrip(".")
        message = f"The grammar could not be followed: {reason}."
        self._failures.append(Update(request_id, [], "error", error=message))

    def _fail_all(self, error: str) -> None:
        """The next constrained request starts a new process."""
        if self._process:
            self._process.child.close()
        self._process, self._listening = None, False
        for request_id in [*self.compiling, *self._unread]:
            self._fail(request_id, error)

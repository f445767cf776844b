"""Made-up steps, which a runner takes before any request. They read and write page 0 alone."""

from collections.abc import Callable
from typing import NamedTuple

from headrace.protocol.request import Request, Sampling
from headrace.protocol.step import Admission, Scoring, StepPlan
from headrace.runner.finisher import Finisher, LaunchSampling
from headrace.runner.memory import worst_masks

TOKENS = (1, 2, 8, 16, 32, 64, 128, 512, 2048)  # kernels may choose tiles by the count
ROWS = (9, 17, 33, 65, 129)  # and the head by the count of rows


class WarmUp(NamedTuple):
    launch: Callable[[StepPlan], LaunchSampling]
    finisher: Finisher
    rows: int  # the most in a step
    tokens: int
    longest: int  # prompt
    vocab_size: int

    def step(self, counts: list[int], scored: bool = False, masked: bool = False) -> None:
        """One step, with prompts of these lengths."""
        plan = StepPlan(list(range(len(counts))), counts, [0] * len(counts))
        for row, count in enumerate(counts):
            pooling = self.finisher.pooling
            request = Request(row, [0] * count, 1, Sampling(temperature=1), pooling=pooling)
            plan.admissions.append(Admission(row, request, [], 0))
            if scored and count > 1:
                plan.scorings.append(Scoring(row, 1, count - 1))
        self.launch(plan)(worst_masks(len(counts), self.vocab_size) if masked else None)()

    def most_memory(self, worst: StepPlan) -> None:
        """That step and the finisher's own worst, with a grammar's mask for every draw."""
        self.launch(worst)(worst_masks(self.rows, self.vocab_size))()
        for plan in self.finisher.trials(worst=True):
            self.launch(plan)(worst_masks(sum(plan.counts), self.vocab_size))()

    def other_kernels(self, fullest: bool) -> None:
        """The paths that `most_memory` leaves out; no request should wait for their kernels.

        `fullest` adds a step of the most tokens, for when that one ran with other ops.
        """
        for count in (*TOKENS, self.tokens) if fullest else TOKENS:
            if count <= self.tokens:
                self.step([min(self.longest, left) for left in range(count, 0, -self.longest)])
        # A lone token's strides may differ from a batch's, and the worst step masks float32 alone.
        for counts in ([1], [1, 1])[: self.rows]:
            self.step(counts)
            self.step(counts, masked=True)
        for count in ROWS:
            self.step([1] * min(count, self.rows, self.tokens))
        for plan in self.finisher.trials(worst=False):
            self.launch(plan)(None)()

"""Logprobs of sampled tokens and of prompts, computed a bounded number of rows at a time."""

from collections.abc import Callable
from itertools import accumulate

import numpy as np
from torch import Tensor

from headrace.models.base import Model
from headrace.ops.slots import SlotTable
from headrace.platforms.base import Platform
from headrace.protocol.request import Request, Score
from headrace.protocol.step import StepPlan
from headrace.runner.sampler import WORKING_ELEMENTS

PendingScores = Callable[[], dict[int, list[Score]]]
"""Waits for the device, and gives the scores by row."""


class Scorer:
    def __init__(self, platform: Platform, model: Model, table: SlotTable) -> None:
        self._platform, self._head, self._table = platform, model.head, table
        self._group_size = max(1, 2 * WORKING_ELEMENTS // model.vocab_size)
        self._alternatives: dict[int, int] = {}  # by slot, for those that want logprobs
        self._prompt_alternatives: dict[int, int] = {}

    def admit(self, slot: int, request: Request) -> None:
        self._alternatives.pop(slot, None)
        if request.logprobs is not None:
            self._alternatives[slot] = request.logprobs
        self._prompt_alternatives[slot] = request.prompt_logprobs or 0

    def score_samples(self, logits: Tensor, tokens: Tensor, slots: list[int]) -> PendingScores:
        """`slots` has the slot of each row of `logits`."""
        wanted = [
            (row, self._alternatives[slot])
            for row, slot in enumerate(slots)
            if slot in self._alternatives
        ]
        if not wanted:
            return dict
        rows = self._platform.upload(np.array([row for row, _ in wanted]))
        return self._score(wanted, rows, tokens[rows], lambda group: logits[group])

    def score_prompts(self, hidden: Tensor, plan: StepPlan) -> PendingScores:
        """`hidden` holds every token of the batch. Each predicts the prompt's next."""
        row_starts = [0, *accumulate(plan.counts)]
        wanted, sources, targets = [], [], []
        for scoring in plan.scorings:
            row, slot = scoring.row, plan.slots[scoring.row]
            positions = np.arange(scoring.first, scoring.last + 1)
            wanted += [(row, self._prompt_alternatives[slot])] * len(positions)
            sources.append(positions - 1 - plan.starts[row] + row_starts[row])
            targets.append(positions + slot * self._table.tokens.shape[1])
        source, target = (self._platform.upload(np.concatenate(x)) for x in (sources, targets))
        tokens = self._table.tokens.view(-1)[target]
        return self._score(wanted, source, tokens, lambda group: self._head(hidden[group]))

    def _score(
        self,
        wanted: list[tuple[int, int]],
        sources: Tensor,
        tokens: Tensor,
        logits_of: Callable[[Tensor], Tensor],
    ) -> PendingScores:
        """Score each token against the logits of its source, for its (row, alternatives)."""
        most = max(alternatives for _, alternatives in wanted)
        groups = zip(sources.split(self._group_size), tokens.split(self._group_size), strict=True)
        downloads = [
            self._platform.download(self._platform.ops.score(logits_of(group), targets, most))
            for group, targets in groups
        ]

        def collect() -> dict[int, list[Score]]:
            scores: dict[int, list[Score]] = {}
            columns = ([column.tolist() for column in wait()] for wait in downloads)
            found = (entry for group in columns for entry in zip(*group, strict=True))
            for (row, k), (logprob, rank, ids, logprobs) in zip(wanted, found, strict=True):
                scores.setdefault(row, []).append(Score(logprob, rank, ids[:k], logprobs[:k]))
            return scores

        return collect

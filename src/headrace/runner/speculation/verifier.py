"""The one verifier of drafts.

At every position of a row it draws the token that a plain step would draw there: from the same
logits, under the same penalties and masks, with the same noise. A draft is accepted while it equals
that token, and the first that differs is replaced by it. So an answer is what it would be with no
drafts, seed for seed. For a drafter that makes one guess, that is rejection sampling exactly.
"""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from functools import partial
from itertools import accumulate
from typing import NamedTuple

import numpy as np
from torch import Tensor

from headrace.errors import StartupError
from headrace.layers.recurrent import Mixer
from headrace.models.loader import LoadedModel
from headrace.ops.batch import BatchShape
from headrace.ops.rows import MediaRow
from headrace.platforms.base import Platform
from headrace.protocol.request import Request, Sampling
from headrace.protocol.speculation import MOST_VERIFIED, Drafting, Guess
from headrace.protocol.step import Admission, StepPlan, StepResult
from headrace.runner.finisher import Drawer, LaunchSampling, PendingStep
from headrace.runner.forward import Forward, row_bound, verifying_shapes
from headrace.runner.sampler import Draws, Masks
from headrace.runner.speculation import rollback
from headrace.runner.speculation.drafter import Drafter, Stage, Step
from headrace.runner.speculation.prepare import Speculating
from headrace.runner.speculation.taps import tap
from headrace.runner.state import SlotState

# About as many tokens as a step computes in the time that it takes to read the weights.
FREE_TOKENS, FREE_TOKENS_ON_A_GPU = 8, 128


class Places(NamedTuple):
    """Where each token of a verifying step stands, on the device. All are [tokens]."""

    slots: Tensor
    rows: Tensor
    ahead: Tensor  # its place in its row
    ends: Tensor  # the most tokens that its row yields if the draft behind it is right


class Verifier(Drawer):
    drafting: Drafting

    def __init__(
        self,
        platform: Platform,
        state: SlotState,
        forward: Forward,
        model: LoadedModel,
        speculating: Speculating,
        stacks: list[Tensor],
        max_tokens: int,
    ) -> None:
        """`stacks` hold the model's recurrent state, and `max_tokens` is the limit of a step."""
        super().__init__(platform, state, forward, model)
        settings, self._drafter = speculating
        self._max_length = model.max_length
        mixers = [layer for layer in model.module.stateful_layers() if isinstance(layer, Mixer)]
        rows, tokens = len(state.table.lengths), min(max_tokens, MOST_VERIFIED)
        if mixers:
            rows, tokens = min(rows, rollback.MOST_ROWS), min(tokens, rollback.MOST_TOKENS)
        drafts = settings.num_speculative_tokens
        if drafts >= max_tokens:
            raise StartupError(
                f"num_speculative_tokens={drafts} does not fit a step of max_num_batched_tokens="
                f"{max_tokens}. Lower the one, or raise the other."
            )
        rows, tokens = min(rows, tokens - 1), min(tokens, rows * (drafts + 1))
        reach = self._drafter.reach if self._drafter else 0
        free = FREE_TOKENS_ON_A_GPU if platform.runs_ahead else FREE_TOKENS
        self.drafting = Drafting(settings, drafts, rows, tokens, reach, free)

        self._rollback = None
        if mixers:
            most = BatchShape(tokens, rows, rows, drafts + 1)
            self._rollback = rollback.Rollback(platform, mixers, stacks, state.table, most)
        self._drafts: Callable[[], dict[int, list[int]]] = dict
        self._taps: Tensor | None = None
        if self._drafter:
            self._before = replace(
                state.table,
                lengths=self._table.lengths.clone(),
                computed=self._table.computed.clone(),
            )
            before = [replace(self._before, pages=table.pages) for table in state.tables]
            if layers := self._drafter.tapped_layers:
                self._taps = tap(model, layers, max_tokens, platform.device)
            paged = model.module.attention_layers() + self._drafter.attention_layers()
            keeps_pages = all(layer.spec.cache.window is None for layer in paged)
            self._drafter.attach(
                Stage(
                    platform, state.tables, before, state.sampling, max_tokens, drafts, keeps_pages
                )
            )

    def release(self, slot: int) -> None:
        if self._drafter:
            self._drafter.release(slot)

    def launch(
        self, plan: StepPlan, media: list[MediaRow], failures: dict[int, str]
    ) -> LaunchSampling:
        if not (plan.verifies or self._drafter):
            return super().launch(plan, media, failures)
        slots, query_starts = self._forward.load_rows(plan.slots, plan.counts)
        reads_hidden = self._drafter and self._drafter.reads_hidden
        longest = row_bound(max(plan.counts), self.drafting.most_drafts) if plan.verifies else 0
        if plan.verifies:
            self._draft(plan)
            with self._trying(slots):
                hidden = self._forward.all_hidden(plan.counts, [], longest)
            logits = self._head(hidden)
            finish: LaunchSampling = partial(self._verify, plan, slots, query_starts, logits)
        else:
            every_token = plan.scorings or reads_hidden
            run = self._forward.all_hidden if every_token else self._forward.last_hidden
            hidden = run(plan.counts, media)
            finish = self._draw_from(hidden, plan, slots, query_starts, failures)
        if not self._drafter:
            return finish
        taps = None if self._taps is None else self._taps[: sum(plan.counts)]
        plain = () if plan.admissions or max(plan.counts) > 1 else plan.slots
        shown = hidden if reads_hidden else None
        step = Step(slots, query_starts, plan.counts, longest, shown, taps, plain)
        return partial(self._finish_and_follow, self._drafter, finish, step)

    def drafts(self) -> dict[int, list[int]]:
        return self._drafts()

    def trials(self, worst: bool) -> list[StepPlan]:
        limits, plans = self.drafting, []
        # A made-up request has one token, and then the one that it draws.
        if (most := min(limits.most_drafts, self._max_length - 3)) < 1:
            return []
        if limits.reach > self._max_length - 2:
            return []
        sizes = verifying_shapes(limits.most_rows, limits.most_tokens, limits.most_drafts)
        for shape in sizes[-1:] if worst else sizes:
            width = min(shape.longest, most + 1)
            rows = min(limits.most_rows, -(-shape.tokens // width))
            share, extra = divmod(min(shape.tokens, rows * width), rows)
            counts = [share + (row < extra) for row in range(rows)]
            plans += self._made_up(counts, worst)
        return plans

    def record(self, rows: int, tokens: int) -> None:
        super().record(rows, tokens)
        limits = self.drafting
        with self._trying(None):
            shapes = verifying_shapes(limits.most_rows, limits.most_tokens, limits.most_drafts)
            self._forward.record(shapes)
        if self._rollback:
            self._rollback.record()
        if self._drafter:
            self._drafter.record()

    def _made_up(self, counts: list[int], worst: bool) -> list[StepPlan]:
        rows = list(range(len(counts)))
        sampling = Sampling(temperature=1, top_k=1, repetition_penalty=2 if worst else 1)
        first = StepPlan(rows, [1] * len(rows), [0] * len(rows))
        second = StepPlan(rows, counts, [1] * len(rows), verifies=True)
        for row, count in enumerate(counts):
            request = Request(row, [0], count + 1, sampling, logprobs=1 if worst else None)
            first.admissions.append(Admission(row, request, [], 0))
            if not self._drafter:
                second.guesses.append(Guess(row, 2, [0] * (count - 1)))
        return [first, second]

    def _trying(self, slots: Tensor | None) -> AbstractContextManager[None]:
        return self._rollback.trying(slots) if self._rollback else nullcontext()

    def _draft(self, plan: StepPlan) -> None:
        """Put the drafts in the slot table, and fetch those that a grammar must see."""
        if self._drafter:
            self._mark()
            slots = [slot for slot, n in zip(plan.slots, plan.counts, strict=True) if n > 1]
            self._drafter.propose(slots, max(plan.counts) - 1)
        else:
            self._write(plan.guesses)
        self._drafts = dict
        if rows := [row for row in plan.constrained if plan.counts[row] > 1]:
            pairs = [(plan.slots[row], n) for row in rows for n in range(plan.counts[row] - 1)]
            owners, ahead = self._platform.upload(np.array(pairs)).T
            fetch = self._platform.download(
                [self._table.tokens[owners, self._table.lengths[owners] + ahead]]
            )

            def drafts() -> dict[int, list[int]]:
                tokens = iter(fetch()[0].tolist())
                return {row: [next(tokens) for _ in range(plan.counts[row] - 1)] for row in rows}

            self._drafts = drafts

    def _write(self, guesses: list[Guess]) -> None:
        entries = [
            (guess.slot, position, token)
            for guess in guesses
            for position, token in enumerate(guess.tokens, guess.first)
        ]
        drafts = self._platform.upload(np.array(entries, np.int32))
        self._platform.ops.write_drafts(self._table, drafts)

    def _mark(self) -> None:
        self._before.lengths.copy_(self._table.lengths)
        self._before.computed.copy_(self._table.computed)

    def _finish_and_follow(
        self, drafter: Drafter, finish: LaunchSampling, step: Step, masks: Masks | None
    ) -> PendingStep:
        self._mark()
        pending = finish(masks)
        drafter.follow(step)
        return pending

    def _verify(
        self,
        plan: StepPlan,
        slots: Tensor,
        query_starts: Tensor,
        logits: Tensor,
        masks: Masks | None,
    ) -> PendingStep:
        table, starts = self._table, [*accumulate(plan.counts, initial=0)]
        rows = np.repeat(np.arange(len(plan.slots)), plan.counts)
        owners, ahead = np.array(plan.slots)[rows], np.arange(len(rows)) - np.array(starts)[rows]
        ends = np.array(plan.counts)[rows]
        if masks and masks.last:
            ends[masks.last] = ahead[masks.last] + 1
        places = Places(*self._platform.upload(np.array([owners, rows, ahead, ends], np.int32)))

        draws = Draws(owners.tolist(), places.slots, ahead.tolist(), places.ahead)
        drawn = self._sampler.sample(logits, plan, draws, masks)
        kept = self._platform.ops.accept_drafts(table, slots, query_starts, drawn, places.ends)
        scores = self._scorer.score_samples(logits, drawn, draws.slots)
        download = self._platform.download([drawn, kept])
        if self._rollback:
            self._rollback.commit(slots, kept, places.ahead < kept[places.rows])

        def wait() -> StepResult:
            tokens, counts = (column.tolist() for column in download())
            spans = [range(start, start + n) for start, n in zip(starts, counts, strict=False)]
            result, scored = StepResult([tokens[s.start : s.stop] for s in spans]), scores()
            for row, span in enumerate(spans):
                if span.start in scored:
                    result.scores[row] = [scored[index][0] for index in span]
            return result

        return wait

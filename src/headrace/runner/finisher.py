"""The second half of a step: from hidden states to what the scheduler hears."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from functools import partial

from torch import Tensor

from headrace.models.loader import LoadedModel
from headrace.ops.rows import MediaRow
from headrace.platforms.base import Platform
from headrace.protocol.pooling import Pooling
from headrace.protocol.request import Request
from headrace.protocol.speculation import Drafting
from headrace.protocol.step import StepPlan, StepResult
from headrace.runner.forward import Forward, graph_shapes
from headrace.runner.pooling import pool
from headrace.runner.sampler import Draws, Masks, Sampler
from headrace.runner.scorer import PendingScores, Scorer
from headrace.runner.state import SlotState

PendingStep = Callable[[], StepResult]
"""Waits for a launched step."""
LaunchSampling = Callable[[Masks | None], PendingStep]
"""Queues the second half of a step. It must be called before the next step is launched."""


class Finisher(ABC):
    """It asks the forward pass for the hidden states that it needs, and moves the slots on."""

    pooling: Pooling | None = None
    """What a made-up request must ask of it."""
    drafting: Drafting | None = None
    """Set if it verifies drafts."""

    def __init__(self, platform: Platform, state: SlotState, forward: Forward) -> None:
        self._platform, self._table, self._forward = platform, state.table, forward

    @abstractmethod
    def admit(self, slot: int, request: Request) -> None: ...

    def release(self, slot: int) -> None:  # noqa: B027
        """Drop what it holds for a slot whose request has gone."""

    @abstractmethod
    def launch(
        self, plan: StepPlan, media: list[MediaRow], failures: dict[int, str]
    ) -> LaunchSampling:
        """Queue the forward pass. `failures` says, by slot, which rows are of no use."""

    def drafts(self) -> dict[int, list[int]]:
        """By row, those of the constrained rows in the verifying step that was just launched."""
        return {}

    def trials(self, worst: bool) -> list[StepPlan]:
        """Made-up steps that take the paths of its own: for the most memory, or for each kernel."""
        return []

    def record(self, rows: int, tokens: int) -> None:  # noqa: B027
        """Record the graphs that it can use, for steps within these limits."""


class Pooler(Finisher):
    """Answers a prompt with vectors."""

    pooling = Pooling()

    def __init__(
        self, platform: Platform, state: SlotState, forward: Forward, model: LoadedModel
    ) -> None:
        super().__init__(platform, state, forward)
        self._model = model.module
        self._requests: dict[int, Request] = {}  # by slot

    def admit(self, slot: int, request: Request) -> None:
        self._requests[slot] = request

    def release(self, slot: int) -> None:
        self._requests.pop(slot, None)

    def launch(
        self, plan: StepPlan, media: list[MediaRow], failures: dict[int, str]
    ) -> LaunchSampling:
        slots, query_starts = self._forward.load_rows(plan.slots, plan.counts)
        hidden = self._forward.all_hidden(plan.counts, media)
        self._platform.ops.advance(self._table, slots, query_starts, slots * 0)
        pending = pool(self._platform, self._model, hidden, plan, self._requests)
        return lambda masks: pending


class Relay(Finisher):
    """A pipeline's early stage, which is told later of the tokens that the last one draws."""

    def admit(self, slot: int, request: Request) -> None:
        pass

    def launch(
        self, plan: StepPlan, media: list[MediaRow], failures: dict[int, str]
    ) -> LaunchSampling:
        slots, query_starts = self._forward.load_rows(plan.slots, plan.counts)
        run = self._forward.all_hidden if plan.scorings else self._forward.last_hidden
        run(plan.counts, media)
        self._platform.ops.advance(self._table, slots, query_starts, slots * 0)
        return lambda masks: lambda: StepResult([])

    def record(self, rows: int, tokens: int) -> None:
        self._forward.record(graph_shapes(rows, tokens))


class Drawer(Finisher):
    """Draws one token for each row that reaches its request's end."""

    def __init__(
        self, platform: Platform, state: SlotState, forward: Forward, model: LoadedModel
    ) -> None:
        super().__init__(platform, state, forward)
        self._head, self._restrict = model.module.head, model.module.restrict
        self._sampler = Sampler(platform, state)
        self._scorer = Scorer(platform, model.module, state.table)

    def admit(self, slot: int, request: Request) -> None:
        self._sampler.admit(slot, request)
        self._scorer.admit(slot, request)

    def launch(
        self, plan: StepPlan, media: list[MediaRow], failures: dict[int, str]
    ) -> LaunchSampling:
        rows = self._forward.load_rows(plan.slots, plan.counts)
        run = self._forward.all_hidden if plan.scorings else self._forward.last_hidden
        return self._draw_from(run(plan.counts, media), plan, *rows, failures)

    def record(self, rows: int, tokens: int) -> None:
        self._forward.record(graph_shapes(rows, tokens))

    def _draw_from(
        self,
        hidden: Tensor,
        plan: StepPlan,
        slots: Tensor,
        query_starts: Tensor,
        failures: dict[int, str],
    ) -> LaunchSampling:
        """`hidden` is of every token if the plan scores prompts, and may be of each row's last."""
        prompt_scores: PendingScores = dict
        if plan.scorings:
            prompt_scores = self._scorer.score_prompts(hidden, plan)
        if hidden.shape[0] > len(plan.slots):
            hidden = hidden[query_starts[1:] - 1]
        logits = self._head(hidden)
        return partial(self._draw, plan, slots, query_starts, logits, prompt_scores, failures)

    def _draw(
        self,
        plan: StepPlan,
        slots: Tensor,
        query_starts: Tensor,
        logits: Tensor,
        prompt_scores: PendingScores,
        failures: dict[int, str],
        masks: Masks | None,
    ) -> PendingStep:
        allowed = self._restrict(logits, self._table, slots)
        sampled = self._sampler.sample(allowed, plan, Draws(plan.slots, slots), masks)
        appended = self._platform.ops.advance(self._table, slots, query_starts, sampled)
        scores = self._scorer.score_samples(logits, sampled, plan.slots)
        download = self._platform.download([sampled, appended])

        def wait() -> StepResult:
            drawn, counts = (column.tolist() for column in download())
            tokens = [[token] * count for token, count in zip(drawn, counts, strict=True)]
            failed = {plan.slots.index(slot): why for slot, why in failures.items()}
            return StepResult(tokens, scores(), prompt_scores(), failures=failed)

        return wait

"""Runs step plans on one device."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from itertools import product

from torch import Tensor

from headrace.config.engine import EngineConfig
from headrace.errors import StartupError
from headrace.layers.state import allocate_state
from headrace.models.base import Model
from headrace.models.loader import LoadedModel
from headrace.models.sizing import cache_dtype
from headrace.platforms.base import Platform
from headrace.protocol.pooling import Pooling
from headrace.protocol.request import Request, Sampling
from headrace.protocol.step import Admission, Scoring, StepPlan, StepResult
from headrace.runner.forward import Forward, graph_shapes
from headrace.runner.layout import Layout
from headrace.runner.media import Encodings, failing_alone
from headrace.runner.memory import choose_limits, plan_capacity, worst_masks, worst_step
from headrace.runner.pooling import pool
from headrace.runner.sampler import Masks, Sampler
from headrace.runner.scorer import PendingScores, Scorer
from headrace.runner.state import SlotState

PendingStep = Callable[[], StepResult]
"""Waits for a launched step."""
LaunchSampling = Callable[[Masks | None], PendingStep]
"""Queues the second half of a step. It must be called before the next step is launched."""

WARM_UP_PAGES = 5  # any number that a compiler would not take for a special case
WARM_UP_TOKENS = (1, 2, 8, 32, 128, 512, 2048)  # kernels may choose their tiles by the count


class Runner:
    def __init__(self, config: EngineConfig, platform: Platform, model: LoadedModel) -> None:
        _settle_cache(config, platform, model.module)
        limits = choose_limits(config, platform, model)
        rows, tokens, saved_states = limits
        self._platform, self._model, compiled = platform, model.module, None
        if config.compile:
            from headrace.runner.compiled import Compiled  # torch's compiler takes seconds to load

            compiled = Compiled(model.module, platform)
        graphed = replace(model, module=compiled) if compiled else model
        layout = Layout(graphed.module, model.max_length)
        allocate = compiled.allocate_cache if compiled else layout.allocate
        cache_format = platform.page_size, cache_dtype(config, model.dtype), platform.device

        self._state = SlotState(platform, rows, model.max_length, layout.strides)
        stacks = allocate_state(self._model.stateful_layers(), rows + saved_states, platform.device)
        self._recurrent = [stack.split([rows, saved_states], dim=1) for stack in stacks]
        self._forward = Forward(platform, graphed, self._state.tables)
        self._encodings = Encodings(self._model, tokens)
        self._requests: dict[int, Request] = {}  # by slot, those with media or pooling
        self._planned = False  # until memory is, a fault belongs to no request
        if not self._model.pools:
            self._head = graphed.module.head
            self._sampler = Sampler(platform, self._state)
            self._scorer = Scorer(platform, graphed.module, self._state.table)

        if compiled:
            allocate(WARM_UP_PAGES, *cache_format)
            compiled.warm_up(self._try_out, rows, tokens, model.max_length - 1)

        def rehearse() -> None:
            allocate(1, *cache_format)
            held = self._encodings.rehearse()
            sample = self.launch(worst_step(config, model, rows, tokens))
            sample(worst_masks(rows, model.module.vocab_size))()
            del held
            for slot in range(rows):
                self._release(slot)

        self.capacity = plan_capacity(config, platform, model, layout, limits, rehearse)
        self._planned = True
        allocate(self.capacity.num_pages, *cache_format)
        if platform.records_graphs:
            # The paths that the rehearsal leaves out; no request should wait for their kernels.
            longest = model.max_length - 1
            tokens = min(tokens, rows * longest)
            for count in WARM_UP_TOKENS:
                if count <= tokens:
                    self._try_out([min(longest, left) for left in range(count, 0, -longest)])
            if rows > 1:
                self._try_out([1, 1])  # a lone token's strides may differ from a batch's
            if self._model.recordable and not self._model.pools and not config.enforce_eager:
                self._forward.record(graph_shapes(rows, tokens))

    def _try_out(self, counts: list[int], scored: bool = False) -> None:
        """Run a step of made-up prompts, which read and write page 0 alone."""
        plan = StepPlan(list(range(len(counts))), counts, [0] * len(counts))
        for row, count in enumerate(counts):
            pooling = Pooling() if self._model.pools else None
            request = Request(row, [0] * count, 1, Sampling(temperature=1), pooling=pooling)
            plan.admissions.append(Admission(row, request, [], 0))
            if scored and count > 1:
                plan.scorings.append(Scoring(row, 1, count - 1))
        self.launch(plan)(None)()

    def launch(self, plan: StepPlan) -> LaunchSampling:
        """Queue a step's forward pass. Nothing here waits for it, or for the steps before it."""
        for slot in plan.vacated:
            self._release(slot)
        self._state.apply(plan)
        failures = self._admit(plan.admissions) if plan.admissions else {}  # by slot
        slots, query_starts = self._forward.load_rows(plan.slots, plan.counts)
        media = self._encodings.rows(plan, self._requests, failures) if self._requests else []

        for copy, (running, saved) in product(plan.restores, self._recurrent):
            running[:, copy.slot] = saved[:, copy.saved]
        every_token = self._model.pools or plan.scorings
        run = self._forward.all_hidden if every_token else self._forward.last_hidden
        hidden = run(plan.counts, media)
        for copy, (running, saved) in product(plan.saves, self._recurrent):
            saved[:, copy.saved] = running[:, copy.slot]

        if self._model.pools:
            self._platform.ops.advance(self._state.table, slots, query_starts, slots * 0)
            pending = pool(self._platform, self._model, hidden, plan, self._requests)
            return lambda masks: pending
        if not self._platform.mesh.stage.last:  # see `fill_in`
            self._platform.ops.advance(self._state.table, slots, query_starts, slots * 0)
            return lambda masks: lambda: StepResult([])
        prompt_scores: PendingScores = dict
        if plan.scorings:
            prompt_scores = self._scorer.score_prompts(hidden, plan)
            hidden = hidden[query_starts[1:] - 1]
        logits = self._head(hidden)
        return partial(self._sample, plan, slots, query_starts, logits, prompt_scores, failures)

    def fill_in(self, sampled: list[tuple[int, int, int]]) -> None:
        """Tell a pipeline's early stage the (slot, position, token)s that the last has drawn."""
        if sampled and not self._platform.mesh.stage.last:
            self._state.write_tokens(sampled)

    def _admit(self, admissions: list[Admission]) -> dict[int, str]:
        """Returns, by slot, why the model could not take up a request's items."""
        for admission in admissions:
            slot, request = admission.slot, admission.request
            if request.media or request.pooling:
                self._requests[slot] = request
            if not self._model.pools:
                self._sampler.admit(slot, request)
                self._scorer.admit(slot, request)
        if not (self._planned and any(each.request.media for each in admissions)):
            self._model.admit(admissions)
            return {}
        seated = {each.slot: each for each in admissions}
        return failing_alone(lambda some: self._model.admit([seated[s] for s in some]), [*seated])

    def _release(self, slot: int) -> None:
        self._requests.pop(slot, None)
        self._model.release(slot)

    def _sample(
        self,
        plan: StepPlan,
        slots: Tensor,
        query_starts: Tensor,
        logits: Tensor,
        prompt_scores: PendingScores,
        failures: dict[int, str],
        masks: Masks | None,
    ) -> PendingStep:
        allowed = self._model.restrict(logits, self._state.table, slots)
        sampled = self._sampler.sample(allowed, plan, slots, masks)
        appended = self._platform.ops.advance(self._state.table, slots, query_starts, sampled)
        scores = self._scorer.score_samples(logits, sampled, plan)
        download = self._platform.download([sampled, appended])

        def wait() -> StepResult:
            drawn, counts = (column.tolist() for column in download())
            tokens = [[token] * count for token, count in zip(drawn, counts, strict=True)]
            failed = {plan.slots.index(slot): why for slot, why in failures.items()}
            return StepResult(tokens, scores(), prompt_scores(), failures=failed)

        return wait


def _settle_cache(config: EngineConfig, platform: Platform, model: Model) -> None:
    """Fit the page size to the model, and refuse the cache settings that it cannot honour."""
    platform.page_size = model.page_size(platform.page_size)
    if config.block_size not in (None, platform.page_size):
        raise StartupError(
            f"block_size={config.block_size} would split this model's cache entries. "
            f"Leave it out, or raise it to {platform.page_size}."
        )
    paged = [layer.attends for layer in model.attention_layers()]
    if config.kv_cache_dtype != "auto" and not (paged and all(paged)):
        raise StartupError(
            f"kv_cache_dtype={config.kv_cache_dtype!r} needs paged attention, which this model "
            "does not use. Leave it out."
        )

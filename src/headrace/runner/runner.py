"""Runs step plans on one device."""

from concurrent.futures import Future
from dataclasses import replace
from functools import partial
from itertools import product
from typing import Any

from msgspec import structs

from headrace.config.engine import EngineConfig
from headrace.config.transfer import transfer_setting
from headrace.errors import StartupError
from headrace.layers.state import allocate_state
from headrace.models.base import Model
from headrace.models.loader import LoadedModel
from headrace.models.sizing import cache_dtype
from headrace.platforms.base import Platform
from headrace.protocol.lora import AdapterLoad
from headrace.protocol.request import Request, Sampling
from headrace.protocol.step import Admission, Scoring, StateCopy, StepPlan
from headrace.runner.blocks import Blocks, format_of
from headrace.runner.determinism import settle, watch
from headrace.runner.finisher import Drawer, Finisher, LaunchSampling, PendingStep, Pooler, Relay
from headrace.runner.forward import Forward
from headrace.runner.layout import Layout
from headrace.runner.lora import AdaptedForward, Adapters
from headrace.runner.media import Encodings, failing_alone
from headrace.runner.memory import choose_limits, plan_capacity, worst_masks, worst_step
from headrace.runner.sampler import Masks
from headrace.runner.speculation.prepare import Speculating
from headrace.runner.speculation.verifier import Verifier
from headrace.runner.state import SlotState

WARM_UP_PAGES = 5  # any number that a compiler would not take for a special case
WARM_UP_TOKENS = (1, 2, 8, 16, 32, 64, 128, 512, 2048)  # kernels may choose tiles by the count
WARM_UP_ROWS = (9, 17, 33, 65, 129)  # and the head by the count of rows


class Runner:
    def __init__(
        self,
        config: EngineConfig,
        platform: Platform,
        model: LoadedModel,
        speculating: Speculating | None = None,
    ) -> None:
        _settle_cache(config, platform, model.module)
        if platform.guard:
            watch(model.module, platform.guard)
        limits = choose_limits(config, platform, model)
        rows, tokens, saved_states = limits
        self._platform, self._model, compiled = platform, model.module, None
        if config.compile:
            from headrace.runner.compiled import Compiled  # torch's compiler takes seconds to load

            compiled = Compiled(model.module, platform)
        graphed = replace(model, module=compiled) if compiled else model
        drafter = speculating.drafter if speculating else None
        layout = Layout(graphed.module, model.max_length, drafter)
        allocate = compiled.allocate_cache if compiled else layout.allocate
        cache_format = platform.page_size, cache_dtype(config, model.dtype), platform.device

        self._state = SlotState(platform, rows, model.max_length, layout.strides)
        stacks = allocate_state(self._model.stateful_layers(), rows + saved_states, platform.device)
        self._recurrent = [stack.split([rows, saved_states], dim=1) for stack in stacks]
        keeps_all = drafter is not None and drafter.reads_hidden
        self._adapters = Adapters(config, platform, model, rows) if model.lora else None
        forward = partial(AdaptedForward, self._adapters) if self._adapters else partial(Forward)
        self._forward = forward(platform, graphed, self._state.tables, bool(speculating), keeps_all)
        self.encodings = Encodings(platform, self._model, tokens)
        self._requests: dict[int, Request] = {}  # by slot, those with media
        self._serving = False  # until then, steps are made up
        self._planned = False  # until memory is, a fault belongs to no request
        parts = platform, self._state, self._forward
        self._finisher: Finisher
        if speculating:
            self._finisher = Verifier(*parts, graphed, speculating, stacks, tokens)
        elif not platform.mesh.stage.last:
            self._finisher = Relay(*parts)
        else:
            self._finisher = (Pooler if self._model.pools else Drawer)(*parts, graphed)

        self.model = model
        self.blocks: Blocks | None = None
        if transfer_setting(config):
            page_bytes = platform.page_size * layout.elements_per_token * cache_format[1].itemsize
            self.blocks = Blocks(platform, format_of(model, page_bytes))

        if compiled:
            allocate(WARM_UP_PAGES, *cache_format)
            compiled.warm_up(self._try_out, rows, tokens, model.max_length - 1)

        def rehearse() -> None:
            allocate(1, *cache_format)
            held = self.encodings.rehearse()
            sample = self.launch(worst_step(config, model, rows, tokens))
            sample(worst_masks(rows, model.module.vocab_size))()
            for plan in self._finisher.trials(worst=True):
                self.launch(plan)(worst_masks(sum(plan.counts), model.module.vocab_size))()
            del held
            for slot in range(rows):
                self._release(slot)

        capacity = plan_capacity(config, platform, model, layout, limits, rehearse)
        self.capacity = structs.replace(capacity, drafting=self._finisher.drafting)
        self._planned = True
        allocate(self.capacity.num_pages, *cache_format)
        if self.blocks:
            saved = [saved for _, saved in self._recurrent]
            self.blocks.attach(layout.layers, layout.strides, saved)
        if platform.guard:
            settle(platform.guard, self._try_out, min(tokens, model.max_length - 1))
        if platform.records_graphs:
            # The paths that the rehearsal leaves out; no request should wait for their kernels.
            longest = model.max_length - 1
            tokens = min(tokens, rows * longest)
            for _ in self._adapters.each_way() if self._adapters else [None]:
                for count in WARM_UP_TOKENS:
                    if count <= tokens:
                        self._try_out([min(longest, left) for left in range(count, 0, -longest)])
                if rows > 1:
                    self._try_out([1, 1])  # a lone token's strides may differ from a batch's
                for count in WARM_UP_ROWS:
                    self._try_out([1] * min(count, rows, tokens))
                for plan in self._finisher.trials(worst=False):
                    self.launch(plan)(None)()
            if self._model.recordable and not config.enforce_eager:
                self._finisher.record(rows, tokens)
        self._serving = True

    def _try_out(self, counts: list[int], scored: bool = False) -> None:
        """Run a step of made-up prompts, which read and write page 0 alone."""
        plan = StepPlan(list(range(len(counts))), counts, [0] * len(counts))
        for row, count in enumerate(counts):
            pooling = self._finisher.pooling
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
        if self._adapters and self._serving:
            failures |= self._adapters.apply(plan)
        media = self.encodings.rows(plan, self._requests, failures) if self._requests else []

        for copy, (running, saved) in product(plan.restores, self._recurrent):
            running[:, copy.slot] = saved[:, copy.saved]
        sample = self._finisher.launch(plan, media, failures)
        if plan.saves or self.blocks:
            return partial(self._sample_and_save, sample, plan.saves)
        return sample

    def drafts(self) -> dict[int, list[int]]:
        """By row, the drafts of the constrained rows in the verifying step just launched."""
        return self._finisher.drafts()

    def read_adapter(self, load: AdapterLoad) -> Future[Any]:
        """Start to bring an adapter into host memory. A plan may load it once that is done."""
        assert self._adapters
        return self._adapters.read(load)

    def fill_in(self, sampled: list[tuple[int, int, int]]) -> None:
        """Tell a pipeline's early stage the (slot, position, token)s that the last has drawn."""
        if sampled and not self._platform.mesh.stage.last:
            self._state.write_tokens(sampled)

    def _admit(self, admissions: list[Admission]) -> dict[int, str]:
        """Returns, by slot, why the model could not take up a request's items."""
        for admission in admissions:
            slot, request = admission.slot, admission.request
            if request.media:
                self._requests[slot] = request
            self._finisher.admit(slot, request)
        if not (self._planned and any(each.request.media for each in admissions)):
            self._model.admit(admissions)
            return {}
        seated = {each.slot: each for each in admissions}
        return failing_alone(lambda some: self._model.admit([seated[s] for s in some]), [*seated])

    def _release(self, slot: int) -> None:
        self._requests.pop(slot, None)
        self._finisher.release(slot)
        self._model.release(slot)

    def _sample_and_save(
        self, sample: LaunchSampling, saves: list[StateCopy], masks: Masks | None
    ) -> PendingStep:
        """State is saved last, since a verifying step moves it only once drafts are accepted."""
        pending = sample(masks)
        for copy, (running, saved) in product(saves, self._recurrent):
            saved[:, copy.saved] = running[:, copy.slot]
        return self.blocks.after_step(pending) if self.blocks else pending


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

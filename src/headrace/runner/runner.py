"""Runs step plans on one device."""

import logging
from concurrent.futures import Future
from dataclasses import replace
from functools import partial
from itertools import product
from typing import TYPE_CHECKING, Any

import numpy as np
import numpy.typing as npt
from msgspec import structs

from headrace.config.engine import EngineConfig
from headrace.config.transfer import transfer_setting
from headrace.errors import StartupError
from headrace.layers.state import allocate_state
from headrace.models.base import Model
from headrace.models.loader import LoadedModel
from headrace.models.sizing import cache_dtype
from headrace.platforms.base import Platform
from headrace.protocol.cache import Capacity
from headrace.protocol.lora import AdapterLoad
from headrace.protocol.request import Request
from headrace.protocol.step import Admission, StateCopy, StepPlan
from headrace.runner.blocks import Blocks, format_of
from headrace.runner.determinism import settle, watch
from headrace.runner.finisher import Drawer, Finisher, LaunchSampling, PendingStep, Pooler, Relay
from headrace.runner.forward import Forward
from headrace.runner.layout import Layout
from headrace.runner.lora import AdaptedForward, Adapters
from headrace.runner.media import Encodings, failing_alone
from headrace.runner.memory import Limits, choose_limits, plan_capacity, worst_step
from headrace.runner.sampler import Masks
from headrace.runner.speculation.prepare import Speculating
from headrace.runner.speculation.verifier import Verifier
from headrace.runner.state import SlotState
from headrace.runner.warm_up import WarmUp

if TYPE_CHECKING:
    from headrace.runner.compiled import Compiled

logger = logging.getLogger(__name__)

WARM_UP_PAGES = 5  # any number that a compiler would not take for a special case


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
            page_elements = platform.page_size * layout.elements_per_token
            page_bytes = page_elements * cache_dtype(config, model.dtype).itemsize
            self.blocks = Blocks(platform, format_of(model, page_bytes))

        longest = model.max_length - 1
        sizes = rows, min(tokens, rows * longest), longest, model.module.vocab_size
        warm_up = WarmUp(self.launch, self._finisher, *sizes)
        self.capacity = self._plan_memory(config, layout, limits, compiled, warm_up)
        self._planned = True
        self._warm_up(config, warm_up)
        self._serving = True

    def _plan_memory(
        self,
        config: EngineConfig,
        layout: Layout,
        limits: Limits,
        compiled: "Compiled | None",
        warm_up: WarmUp,
    ) -> Capacity:
        """Give the cache what the worst step leaves, and its final place."""
        platform, model, (rows, tokens, _) = self._platform, self.model, limits
        allocate = compiled.allocate_cache if compiled else layout.allocate
        cache_format = platform.page_size, cache_dtype(config, model.dtype), platform.device
        if compiled:
            allocate(WARM_UP_PAGES, *cache_format)
            compiled.warm_up(warm_up.step, rows, tokens, warm_up.longest)

        def rehearse() -> None:
            allocate(1, *cache_format)
            held = self.encodings.rehearse()
            warm_up.most_memory(worst_step(config, model, rows, tokens))
            del held
            for slot in range(rows):
                self._release(slot)

        capacity = plan_capacity(config, platform, model, layout, limits, rehearse)
        allocate(capacity.num_pages, *cache_format)
        if self.blocks:
            saved = [saved for _, saved in self._recurrent]
            self.blocks.attach(layout.layers, layout.strides, saved)
        return structs.replace(capacity, drafting=self._finisher.drafting)

    def _warm_up(self, config: EngineConfig, warm_up: WarmUp) -> None:
        if guard := self._platform.guard:
            settle(guard, warm_up.step, min(warm_up.tokens, warm_up.longest))
        if self._platform.records_graphs:
            for adapting in self._adapters.each_way() if self._adapters else [None]:
                warm_up.other_kernels(fullest=adapting is False)  # the worst step had adapters
            if self._model.recordable and not config.enforce_eager:
                self._finisher.record(warm_up.rows, warm_up.tokens)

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

    def rest(self) -> None:
        try:
            self._platform.settle_memory()
        except Exception:  # a fault of the device itself comes again in the next step
            logger.exception("The device's memory could not be tidied")

    def pin(self, masks: npt.NDArray[np.uint8]) -> None:
        """Let the device read the steps' grammar masks where they are written."""
        self._platform.pin(masks)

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

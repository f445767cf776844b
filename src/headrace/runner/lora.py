"""Keeps LoRA adapters in host memory and on the device, and runs the steps that use them."""

import logging
from collections import OrderedDict
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from headrace.config.engine import EngineConfig
from headrace.errors import StartupError
from headrace.models.loader import LoadedModel
from headrace.models.lora.image import Image, read_image
from headrace.models.sizing import describe_bytes
from headrace.ops.batch import BatchShape
from headrace.ops.rows import MediaRow
from headrace.platforms.base import Platform
from headrace.protocol.lora import Adapter, AdapterLoad
from headrace.protocol.step import StepPlan
from headrace.runner.forward import Forward
from headrace.runner.recordings import Recordings

logger = logging.getLogger(__name__)

READERS = 4


class Adapters:
    """Every rank has its own, and all get the same calls."""

    def __init__(
        self, config: EngineConfig, platform: Platform, model: LoadedModel, slots: int
    ) -> None:
        bank, dtype = model.lora, model.dtype
        assert bank
        self.adapting = True
        """Whether the step being launched has adapters. The worst step does."""
        self._always = config.deterministic  # fused and unfused ops round differently
        self.bank, self._platform, self._max_rank = bank, platform, config.max_lora_rank
        size = bank.place_elements(config.max_lora_rank) * dtype.itemsize
        if config.max_loras * size > platform.free_memory():
            raise StartupError(
                f"Each adapter may take {describe_bytes(size)}, and there is no room for "
                f"{config.max_loras}. Lower max_loras or max_lora_rank, or set lora_target_modules."
            )
        logger.info("LoRA: %d adapters of up to %s", config.max_loras, describe_bytes(size))
        bank.allocate(config.max_loras, config.max_lora_rank, dtype, platform.device)
        self.slot_places = torch.full((slots,), -1, dtype=torch.int32, device=platform.device)
        self._adapted: set[int] = set()  # the slots whose requests have an adapter
        self._faults: dict[int, str] = {}  # by place
        self._host = OrderedDict[bytes, Future[Image]]()  # least recently used first
        self._awaited: dict[int, Future[Image]] = {}  # by place, until a plan loads them
        self._most = config.max_cpu_loras or config.max_loras
        # Beside a device the cores are free, and an adapter's many small copies gain nothing from
        # a team of threads that must be woken for each.
        beside = platform.runs_ahead
        alone = partial(torch.set_num_threads, 1) if beside else None
        self._reader = ThreadPoolExecutor(READERS if beside else 1, "adapter-reader", alone)

    def read(self, load: AdapterLoad) -> Future[Image]:
        """Start to bring an adapter into host memory, on a thread, unless it is there."""
        read = self._host.pop(load.adapter.key, None)
        if read is None or (read.done() and read.exception()):
            read = self._reader.submit(self._read, load.adapter)
        self._host[load.adapter.key] = read
        self._awaited[load.place] = read
        if len(self._host) > self._most:
            self._host.popitem(last=False)
        return read

    def apply(self, plan: StepPlan) -> dict[int, str]:
        """Returns, by slot, why a request that is admitted cannot have its adapter."""
        faults = self._admit(plan) if plan.admissions else {}
        self.adapting = self._always or not self._adapted.isdisjoint(plan.slots)
        return faults

    def _admit(self, plan: StepPlan) -> dict[int, str]:
        for load in plan.adapter_loads:
            self._load(load)
        places = {each.slot: each.adapter_place for each in plan.admissions}
        if changed := [
            (s, place) for s, place in places.items() if place >= 0 or s in self._adapted
        ]:
            slots, values = self._platform.upload(np.array(changed).T.copy())
            self.slot_places[slots] = values.int()
            self._adapted -= places.keys()
            self._adapted |= {slot for slot, place in changed if place >= 0}
        return {
            slot: self._faults[place] for slot, place in places.items() if place in self._faults
        }

    def each_way(self) -> Iterator[bool]:
        """Made-up steps run with the sites off, and then on."""
        for adapting in (True,) if self._always else (False, True):
            self.adapting = adapting
            yield adapting

    def _load(self, load: AdapterLoad) -> None:
        """The copies queue behind the steps that read what was there. The host does not wait."""
        place, read = load.place, self._awaited.pop(load.place)
        self._faults.pop(place, None)
        if load.fault is not None:
            self._faults[place] = f"The LoRA adapter cannot be used: {load.fault}."
            self.bank.table[place] = 0
            return
        image = read.result()
        self.bank.pool[place, : len(image.factors)].copy_(image.factors, non_blocking=True)
        self.bank.table[place].copy_(image.table, non_blocking=True)

    def _read(self, adapter: Adapter) -> Image:
        return read_image(adapter, self.bank, self._max_rank, self._platform.staging)


class AdaptedForward(Forward):
    """Steps with adapters have recordings of their own, so that the others keep the fused ops."""

    def __init__(self, adapters: Adapters, *args: Any) -> None:
        super().__init__(*args)
        self._adapters = adapters
        self._adapted = Recordings(self._platform, self._model.recordable)

    def record(self, shapes: list[BatchShape]) -> None:
        self.load_rows([], [])
        for adapting in self._adapters.each_way():
            (self._adapted if adapting else self._recordings).record(self._run_in_place, shapes)

    def _replay(self, shape: BatchShape) -> bool:
        recordings = self._adapted if self._adapters.adapting else self._recordings
        return recordings.run(self._run_in_place, shape)

    def _run(self, shape: BatchShape, media: list[MediaRow], every_token: bool) -> Tensor:
        if not self._adapters.adapting:
            return super()._run(shape, media, every_token)
        slots, ends = self._slots[: shape.rows], self._query_starts[1 : shape.rows + 1]
        token = torch.arange(shape.tokens, dtype=torch.int32, device=slots.device)
        row = torch.searchsorted(ends, token, right=True).clamp_(max=shape.rows - 1)
        places = torch.where(token < ends[-1], self._adapters.slot_places[slots[row]], -1)
        with self._adapters.bank.adapting(places):
            # With every token, so that each layer has the rows that were sorted.
            hidden = super()._run(shape, media, every_token=True)
        if every_token or not shape.chunks:
            return hidden
        return hidden.index_select(0, (ends - 1).clamp_(min=0))

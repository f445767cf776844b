"""The step loop."""

import logging
import time
from collections import deque
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING

import torch
from msgspec.structs import replace

from headrace.config.engine import EngineConfig
from headrace.config.speculation import check_speculation
from headrace.config.transfer import check_transfer
from headrace.engine.grammar.constraints import Constraints
from headrace.engine.grammar.pool import Pool
from headrace.engine.loading import load_runner
from headrace.engine.transfer.connectors import connect
from headrace.engine.transfer.service import Service
from headrace.engine.transfer.site import Site
from headrace.malloc import trim_heap
from headrace.platforms.cpu.cores import allowed_cores
from headrace.protocol.messages import Failed, Load, Vocabulary
from headrace.protocol.request import Request, Update
from headrace.protocol.speculation import MOST_VERIFIED
from headrace.runner.finisher import PendingStep
from headrace.runner.runner import Runner
from headrace.scheduling.places import Places
from headrace.scheduling.scheduler import Scheduler

if TYPE_CHECKING:
    from headrace.engine.ranks.executor import Executor

logger = logging.getLogger(__name__)


class Engine:
    """Joins a scheduler to a runner. `add` takes requests, and `step` moves them along."""

    def __init__(
        self,
        config: EngineConfig,
        folder: Path,
        alarm: Callable[[Failed], None] | None = None,
        wake: Callable[[], None] = lambda: None,
    ) -> None:
        """`alarm` is called, on another thread, if a rank of a split model fails.

        `wake` is called there if a peer brings work, so that the engine may no longer be idle.
        """
        started = time.perf_counter()
        check_speculation(config)
        check_transfer(config)
        self._runner: Runner | Executor
        self._stages = config.pipeline_parallel_size
        apart = config.distributed_executor_backend or config.enable_expert_parallel
        if apart or config.tensor_parallel_size * self._stages > 1:
            from headrace.engine.ranks import executor  # which one device need not wait for

            self._runner = executor.Executor(config, folder, alarm)
            loaded = self._runner.loaded
        else:
            self._runner, loaded = load_runner(config, folder)
        self.capacity = loaded.ready.capacity
        self.vocab_size = loaded.ready.vocab_size
        self.takes_images = loaded.ready.takes_images
        self.scheduler = Scheduler(self.capacity, config.enable_prefix_caching)
        self.adaptable = loaded.ready.adaptable
        if config.enable_lora:
            self.scheduler.places = Places(config.max_loras, self._runner.read_adapter)
        self.service: Service | None = None
        if mover := self._runner.blocks:
            alone = self._runner if isinstance(self._runner, Runner) else None
            site = Site(loaded.ready, mover, alone)
            self.service = connect(config, folder, site, self.scheduler, wake)

        overlap = loaded.runs_ahead if config.async_scheduling is None else config.async_scheduling
        self._depth = self._stages + overlap
        self._in_flight: deque[PendingStep] = deque()
        self._constraints: Constraints | None = None
        devices = config.data_parallel_size * config.tensor_parallel_size * self._stages
        self._spare_cores = allowed_cores() // devices if loaded.runs_ahead else 0
        elapsed = time.perf_counter() - started
        logger.info("Loaded %s in %.1f s (%s)", config.model, elapsed, loaded.description)

    @property
    def idle(self) -> bool:
        if self.service and self.service.active:
            return False
        return self.scheduler.idle and not (self._constraints and self._constraints.active)

    @property
    def load(self) -> Load:
        load = self.scheduler.load
        if self._constraints:
            load.waiting += len(self._constraints.compiling)
        return load

    def learn(self, vocabulary: Vocabulary) -> None:
        """Make constrained requests possible. It costs nothing until the first one comes."""
        vocabulary = replace(vocabulary, size=max(vocabulary.size, self.vocab_size))
        rows = max(self.capacity.max_num_seqs, MOST_VERIFIED)
        pin = self._runner.pin if isinstance(self._runner, Runner) else None
        self._constraints = Constraints(
            self.scheduler, Pool(vocabulary, rows, self._spare_cores, pin)
        )

    def add(self, request: Request) -> None:
        if request.constraint:
            assert self._constraints
            self._constraints.add(request)
        else:
            self.scheduler.add(request)

    def abort(self, request_id: int) -> None:
        self.scheduler.abort(request_id)
        if self._constraints:
            self._constraints.forget(request_id)

    def rest(self) -> None:
        """Give back what the last requests left free."""
        trim_heap()
        if isinstance(self._runner, Runner):
            self._runner.rest()

    @torch.inference_mode()
    def step(self) -> list[Update]:
        """Launch one more step if there is work, then confirm the oldest if it is time to."""
        if not self.service:
            return self._step()
        self.service.attend(self.scheduler)
        return self.service.follow(self._step())

    def _step(self) -> list[Update]:
        if self._constraints and self._constraints.active:
            return self._constrained_step(self._constraints)
        if plan := self.scheduler.plan():
            self._in_flight.append(self._runner.launch(plan)(None))
            if len(self._in_flight) < self._depth:
                return []
        return self._confirm()

    def _constrained_step(self, constraints: Constraints) -> list[Update]:
        """A mask depends on the token before it, so it is made between a step's two launches."""
        constraints.admit()
        updates: list[Update] = []
        if plan := self.scheduler.plan():
            sample, masks = self._runner.launch(plan), None
            if plan.constrained:
                if self._stages == 1:  # a pipeline plans no row before its token is confirmed
                    constraints.follow(updates := self._confirm())
                drafts = self._runner.drafts() if plan.verifies else None
                masks = constraints.masks(plan, drafts)  # while the device runs the forward pass
            self._in_flight.append(sample(masks))
        if not plan or len(self._in_flight) == self._depth:
            constraints.follow(updates := self._confirm())
        return updates + constraints.take_failures()

    def _confirm(self) -> list[Update]:
        return self.scheduler.confirm(self._in_flight.popleft()()) if self._in_flight else []

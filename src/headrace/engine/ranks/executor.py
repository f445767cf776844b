"""Stands in for a runner, and has one in each rank's process run every plan."""

import weakref
from collections import Counter
from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import replace
from functools import partial
from pathlib import Path
from queue import Empty, SimpleQueue

from msgspec import structs

from headrace.config.engine import EngineConfig
from headrace.config.transfer import transfer_setting
from headrace.engine.channel import frame
from headrace.engine.loading import Loaded
from headrace.engine.ranks.crew import Crew, start_locally
from headrace.engine.ranks.messages import (
    AdapterRead,
    Answer,
    Drafts,
    Join,
    Launch,
    Order,
    ReadAdapter,
    Sample,
    Stepped,
)
from headrace.engine.ranks.reads import Reads
from headrace.engine.transfer.ranks import RankBlocks
from headrace.errors import EngineError, HeadraceError, StartupError
from headrace.platforms.collectives import LOOPBACK, PATIENCE, Seat, open_venue
from headrace.protocol.array import Array
from headrace.protocol.lora import AdapterLoad
from headrace.protocol.messages import Failed
from headrace.protocol.step import StepPlan, StepResult
from headrace.runner.finisher import LaunchSampling, PendingStep
from headrace.runner.sampler import Masks


class Executor:
    """It takes no part in any collective, so it is free to see a rank fail and to end the rest.

    `alarm` is told of that at once, on another thread, even if no step is waited for.
    """

    def __init__(
        self, config: EngineConfig, folder: Path, alarm: Callable[[Failed], None] | None
    ) -> None:
        _refuse_combinations(config)
        self._crew = crew = _start(config)
        self.close = weakref.finalize(self, crew.close)
        self._answers = SimpleQueue[Answer]()
        self._failure: str | None = None
        self._stages = config.pipeline_parallel_size
        self._sampled: list[tuple[int, int, int]] = []
        self._reads = Reads(len(crew.workers))
        alarms: list[Callable[[Failed], None]] = []
        venue, self._venue = open_venue(crew.address)
        blocks = RankBlocks([worker.send for worker in crew.workers])
        self.blocks = blocks if transfer_setting(config) else None
        hear = partial(_hear, self._answers, self._reads, alarms)
        for worker, (settings, seat) in zip(crew.workers, _seats(config, crew), strict=True):
            worker.listen(partial(blocks.overhear, seat.rank, hear))
            worker.send(frame(Join(settings, str(folder.absolute()), seat, venue)))
        try:
            answers = [self._next_answer(loading=True) for _ in crew.workers]
            self.loaded = _merge([each for each in answers if isinstance(each, Loaded)])
        except HeadraceError as error:
            self.close()
            raise StartupError(str(error)) from None
        alarms += [alarm] if alarm else []

    def launch(self, plan: StepPlan) -> LaunchSampling:
        """As `Runner.launch`. Steps must be waited for in the order of their launches."""
        sampled, self._sampled = self._sampled, []
        self._tell(Launch(plan, sampled))
        return partial(self._sample, plan)

    def drafts(self) -> dict[int, list[int]]:
        """As `Runner.drafts`, once every earlier step has been waited for."""
        self._tell(Drafts())
        answer = self._next_answer()
        assert isinstance(answer, Drafts)
        return answer.by_row

    def read_adapter(self, load: AdapterLoad) -> Future[None]:
        """As `Runner.read_adapter`. Each rank reads the folder itself."""
        read = self._reads.begin(load.place)
        self._tell(ReadAdapter(load))
        return read

    def _sample(self, plan: StepPlan, masks: Masks | None) -> PendingStep:
        self._tell(Sample(masks and (Array.of(masks.masks), Array.of(masks.picks), *masks[2:])))
        return partial(self._result, plan)

    def _result(self, plan: StepPlan) -> StepResult:
        answer = self._next_answer()
        assert isinstance(answer, Stepped)
        if self._stages > 1:
            rows = zip(plan.slots, plan.starts, plan.counts, answer.result.tokens, strict=True)
            self._sampled += [(slot, at + count, new[0]) for slot, at, count, new in rows if new]
        return answer.result

    def _tell(self, order: Order) -> None:
        encoded = frame(order)
        for worker in self._crew.workers:
            worker.send(encoded)

    def _next_answer(self, loading: bool = False) -> Answer:
        if self._failure is None:
            try:
                answer = self._answers.get(timeout=None if loading else PATIENCE.total_seconds())
            except Empty:  # nothing else limits a collective that is inside a graph
                answer = Failed(f"A step was not done within {PATIENCE}. A rank may have hung.")
            if not isinstance(answer, Failed):
                return answer
            self._failure = answer.message
            self.close()
        raise EngineError(self._failure)


def _hear(
    answers: SimpleQueue[Answer],
    reads: Reads,
    alarms: list[Callable[[Failed], None]],
    answer: Answer,
) -> None:
    if isinstance(answer, AdapterRead):
        return reads.hear(answer)
    answers.put(answer)
    if isinstance(answer, Failed):
        for alarm in alarms:
            alarm(answer)


def _refuse_combinations(config: EngineConfig) -> None:
    if config.enable_expert_parallel and config.tensor_parallel_size == 1:
        raise StartupError(
            "enable_expert_parallel deals experts to the ranks of tensor_parallel_size, which is "
            "1. Raise that, or leave it out."
        )
    if config.compile and config.tensor_parallel_size * config.pipeline_parallel_size > 1:
        raise StartupError("compile does not work with a split model. Leave it out.")


def _start(config: EngineConfig) -> Crew:
    if config.distributed_executor_backend != "ray":
        return start_locally(config)
    from headrace.engine.ranks.cluster import start_on_cluster

    return start_on_cluster(config)


def _seats(config: EngineConfig, crew: Crew) -> list[tuple[EngineConfig, Seat]]:
    """For each rank, the settings with its own device alone, and its place among the others."""
    tenants = Counter((worker.address, worker.device) for worker in crew.workers)
    crowded = max(tenants.values()) > 1 and not crew.exclusive
    sizes = config.tensor_parallel_size, config.pipeline_parallel_size
    seats = []
    for rank, worker in enumerate(crew.workers):
        sharers = tenants[worker.address, worker.device] if crowded else 1
        settings = replace(
            config,
            device_ids=() if worker.device is None else (worker.device,),
            gpu_memory_utilization=config.gpu_memory_utilization / sharers,
            # All would say much the same.
            log_level="warning" if rank and config.log_level == "info" else config.log_level,
        )
        seat = Seat(rank, *sizes, config.enable_expert_parallel, worker.address, sharers, crowded)
        seats.append((settings, seat._replace(local=crew.address == LOOPBACK)))
    return seats


def _merge(ranks: list[Loaded]) -> Loaded:
    """They have agreed on all but what follows from the kinds of layer in a stage."""
    first = ranks[0]
    resumes = all(each.ready.capacity.resumes_at_pages for each in ranks)
    capacity = structs.replace(first.ready.capacity, resumes_at_pages=resumes)
    if len({each.ready.capacity.page_size for each in ranks}) > 1:
        largest = max(each.ready.capacity.page_size for each in ranks)
        raise StartupError(f"The stages need pages of different sizes. Set block_size={largest}.")
    description = f"{len(ranks)} ranks on {first.description}"
    return Loaded(structs.replace(first.ready, capacity=capacity), first.runs_ahead, description)

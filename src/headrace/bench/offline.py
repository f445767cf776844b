"""Measures an engine with no server in front of it."""

import uuid
from collections.abc import Callable, Iterable
from contextlib import closing
from functools import partial
from time import perf_counter

import uvloop

from headrace.bench.load import play_each
from headrace.bench.report import Report, Trace
from headrace.bench.workload import Workload
from headrace.config.engine import EngineConfig
from headrace.frontend.dispatcher import Dispatcher
from headrace.frontend.params import SamplingParams
from headrace.frontend.streams import Streams


def bench_engine(
    runs: Iterable[Workload], tell: Callable[[Report], None], config: EngineConfig
) -> None:
    with closing(Streams(Dispatcher(config))) as streams:
        uvloop.run(play_each(runs, partial(_ask, streams), tell))


async def _ask(streams: Streams, prompt: list[int], length: int, trace: Trace) -> None:
    params = SamplingParams(max_tokens=length, temperature=0, ignore_eos=True)
    job = streams.dispatcher.gate.check(prompt, params, must_fit=True)
    with streams.open(uuid.uuid4().hex, job) as stream:
        async for output in stream:
            trace.chunk_times.append(perf_counter())
            trace.output_tokens += len(output.outputs[0].token_ids)
            trace.cached_tokens = output.num_cached_tokens
            if trace.answer is not None:
                trace.answer += output.outputs[0].token_ids

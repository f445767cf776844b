"""Measures a server through its streamed /v1/completions."""

from collections.abc import Callable, Iterable
from contextlib import aclosing
from functools import partial
from time import perf_counter

import uvloop

from headrace.api.openai.client import Chunk, Client, connect
from headrace.bench.load import play_each
from headrace.bench.report import Report, Trace
from headrace.bench.workload import Workload


def bench_server(
    runs: Iterable[Workload],
    tell: Callable[[Report], None],
    url: str,
    api_key: str | None = None,
    model: str = "",
) -> None:
    async def measure() -> None:
        async with aclosing(await connect(url, api_key, model)) as client:
            await play_each(runs, partial(_ask, client), tell)

    uvloop.run(measure())


async def _ask(client: Client, prompt: list[int], length: int, trace: Trace) -> None:
    def on_chunk(chunk: Chunk) -> None:
        if chunk.choices:
            trace.chunk_times.append(perf_counter())
            if trace.answer is not None:
                trace.answer += chunk.choices[0].token_ids or ()
        if usage := chunk.usage:
            trace.output_tokens = usage.completion_tokens
            if details := usage.prompt_tokens_details:
                trace.cached_tokens = details.cached_tokens

    body = {
        "prompt": prompt,
        "max_tokens": length,
        "temperature": 0,
        "ignore_eos": True,
        "stream_options": {"include_usage": True},
    }
    if trace.answer is not None:
        body["return_token_ids"] = True
    await client.stream("/completions", body, on_chunk)
    trace.output_tokens = trace.output_tokens or len(trace.chunk_times)  # it reported no usage

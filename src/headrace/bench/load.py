"""Plays a workload against anything that can answer a prompt.

The loop is open: a request's clock starts when it was due, so that a stall, ours or the server's,
shows in the latencies of the requests that it held up.
"""

import asyncio
from collections.abc import Awaitable, Callable, Iterable
from time import perf_counter

from tqdm import tqdm

from headrace.bench.report import Report, Trace, summarize
from headrace.bench.workload import Arrival, Turn, Workload
from headrace.errors import HeadraceError

Ask = Callable[[list[int], int, Trace], Awaitable[None]]
"""Has a prompt extended by so many tokens, and notes in the trace what comes back."""

WARM_UP_TOKENS = 4


async def play_each(runs: Iterable[Workload], ask: Ask, tell: Callable[[Report], None]) -> None:
    """Each report is told at once, so that a run that breaks off loses no earlier one."""
    for workload in runs:
        tell(await play(workload, ask))


async def play(workload: Workload, ask: Ask) -> Report:
    await _warm_up(workload, ask)
    arrivals = workload.arrivals()
    room = asyncio.Semaphore(workload.max_concurrency or len(arrivals))
    traces: list[Trace] = []

    async def converse(arrival: Arrival, due: float) -> None:
        held_back = room.locked()
        turns = [Turn(0, arrival.prompt), *arrival.later_turns]
        history: list[int] = []
        error = None
        async with room:
            if held_back:
                due = perf_counter()
            for turn in turns:
                prompt, due = history + turn.message, due + turn.pause
                trace = Trace(due, len(prompt), error=error)
                traces.append(trace)
                if error is None:  # a turn that follows a failed one fails with it, unsent
                    trace.answer = None if turn is turns[-1] else []
                    await _sleep_until(due)
                    trace.lag = perf_counter() - due
                    try:
                        await ask(prompt, workload.output_len, trace)
                    except HeadraceError as failure:
                        error = trace.error = str(failure)
                history, due = prompt + (trace.answer or []), perf_counter()
                progress.update()

    with tqdm(total=workload.num_prompts, unit="request", leave=False, disable=None) as progress:
        started = perf_counter()
        async with asyncio.TaskGroup() as conversations:
            for arrival in arrivals:
                await _sleep_until(started + arrival.seconds)
                conversations.create_task(converse(arrival, started + arrival.seconds))
        duration = perf_counter() - started
    return summarize(traces, duration, workload.request_rate, workload.repeated_tokens(arrivals))


async def _warm_up(workload: Workload, ask: Ask) -> None:
    """Pays for kernels that compile on first use. A wrong URL or key fails here, once."""
    prompt = workload.warm_up_prompt()
    trace = Trace(perf_counter(), len(prompt), answer=[] if workload.num_turns > 1 else None)
    await ask(prompt, min(WARM_UP_TOKENS, workload.output_len), trace)
    if trace.answer == []:
        raise HeadraceError("--num-turns needs a server that honours `return_token_ids`.")


async def _sleep_until(moment: float) -> None:
    while (left := moment - perf_counter()) > 0:  # uvloop's timers may fire a little early
        await asyncio.sleep(left)

"""Where requests are read and long answers written, so that the event loop goes on streaming."""

import asyncio
from collections.abc import Callable
from contextvars import copy_context
from typing import TypeVar

from headrace.threads import Threads

Result = TypeVar("Result")

# Threads are made as they are needed. One of the second kind may sleep for many seconds while a
# grammar compiles, and so may every request that shares the grammar.
_PLAIN = Threads(16, "prepare")
_WITH_GRAMMAR = Threads(1024, "prepare-grammar")
_WRITER = Threads(1, "write")  # more would only take the interpreter from the event loop

MANY_SCORED = 1024  # tokens, whose logprobs would hold up every other stream


async def in_thread(work: Callable[[], Result], may_compile: bool = False) -> Result:
    """Work that cannot compile a grammar never queues behind work that may.

    The thread has the caller's context, which says whose request it is.
    """
    threads = _WITH_GRAMMAR if may_compile else _PLAIN
    return await asyncio.get_running_loop().run_in_executor(threads, copy_context().run, work)


async def written(write: Callable[[], Result], scored: int) -> Result:
    """A part of an answer that has the logprobs of `scored` tokens."""
    return await asyncio.wrap_future(_WRITER.submit(write)) if scored > MANY_SCORED else write()

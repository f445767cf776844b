"""Where requests are parsed, tokenized and checked, so that the event loop goes on streaming."""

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


async def in_thread(work: Callable[[], Result], may_compile: bool = False) -> Result:
    """Work that cannot compile a grammar never queues behind work that may.

    The thread has the caller's context, which says whose request it is.
    """
    threads = _WITH_GRAMMAR if may_compile else _PLAIN
    return await asyncio.get_running_loop().run_in_executor(threads, copy_context().run, work)

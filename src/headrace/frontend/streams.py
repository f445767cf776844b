"""Requests as asynchronous streams of deltas, for `AsyncLLM` and for every network API."""

import asyncio
import weakref
from collections.abc import AsyncIterator, Callable, Iterator
from contextlib import contextmanager
from typing import TypeVar

from headrace.engine.vitals import CHECK_SECONDS
from headrace.errors import EngineError, RequestError
from headrace.frontend.dispatcher import Dispatcher
from headrace.frontend.gate import Job
from headrace.frontend.generation import Generation
from headrace.frontend.outputs import RequestOutput
from headrace.frontend.pooling.job import Pooled

Run = TypeVar("Run", Generation, Pooled)


class Stream:
    """A request's deltas. A slow reader gets fewer and larger ones, and holds up nobody."""

    def __init__(self, generation: Generation) -> None:
        self._generation = generation
        self._news = asyncio.Event()
        generation.notify = self._news.set

    @property
    def unread_tokens(self) -> int:
        return self._generation.unread_tokens

    def __aiter__(self) -> AsyncIterator[RequestOutput]:
        return self

    async def __anext__(self) -> RequestOutput:
        generation = self._generation
        while not generation.readable:
            if generation.finished:
                raise StopAsyncIteration
            self._news.clear()
            await self._news.wait()
        if generation.error:
            raise EngineError(generation.error)
        return generation.take()


class Streams:
    """Has the running event loop pump a dispatcher."""

    def __init__(self, dispatcher: Dispatcher) -> None:
        self.dispatcher = dispatcher
        self._loop: asyncio.AbstractEventLoop | None = None
        self._by_name: dict[str, Generation | Pooled] = {}
        self._descriptor = dispatcher.engine.fileno()

    @property
    def failure(self) -> str | None:
        return self.dispatcher.engine.failure

    def watch(self) -> None:
        """Read the engines' reports on the running loop. `open` does this if nothing else has."""
        loop = asyncio.get_running_loop()
        if loop is not self._loop and not self.dispatcher.engine.failure:
            self._unwatch()
            self._loop = loop
            # Held weakly, or a notebook's loop would keep a dropped model on the device for ever.
            pump = weakref.WeakMethod(self._pump)
            loop.add_reader(self._descriptor, lambda: (pump() or _nothing)())
            self._stop_reading = weakref.finalize(self, _remove_reader, loop, self._descriptor)
            _keep_checking(loop, pump, self._stop_reading)

    @contextmanager
    def open(self, name: str, job: Job) -> Iterator[Stream]:
        """Run a request. Leaving the block aborts whatever of it is unfinished."""
        with self.running(name, lambda: self.dispatcher.submit([(name, job)])[0]) as generation:
            yield Stream(generation)

    @contextmanager
    def running(self, name: str, submit: Callable[[], Run]) -> Iterator[Run]:
        """Submit work of either kind, and keep it by name until the block is left."""
        if name in self._by_name:
            raise RequestError(f"A request with request_id {name!r} is running.", "request_id")
        self.watch()
        self._by_name[name] = run = submit()
        try:
            yield run
        finally:
            self.abort(name)
            del self._by_name[name]

    def abort(self, name: str) -> bool:
        """Returns whether a request of that name is open."""
        if generation := self._by_name.get(name):
            self.dispatcher.abort([generation])
        return generation is not None

    def close(self) -> None:
        self._unwatch()
        self.dispatcher.close()

    async def aclose(self) -> None:
        """With no request open. A process that holds much memory takes seconds to go."""
        self._unwatch()
        await asyncio.to_thread(self.dispatcher.close)

    def _pump(self) -> None:
        self.dispatcher.pump(wait=False)
        if self.dispatcher.engine.failure:
            self._unwatch()

    def _unwatch(self) -> None:
        if self._loop is not None:
            self._stop_reading()
            self._loop = None


def _nothing() -> None:
    pass


def _keep_checking(
    loop: asyncio.AbstractEventLoop,
    pump: "weakref.WeakMethod[Callable[[], None]]",
    watching: "weakref.finalize[..., Streams]",
) -> None:
    """An engine that has stalled, or is due to restart, makes nothing readable."""

    def check() -> None:
        if watching.alive:
            loop.call_later(CHECK_SECONDS, check)
            (pump() or _nothing)()

    loop.call_later(CHECK_SECONDS, check)


def _remove_reader(loop: asyncio.AbstractEventLoop, descriptor: int) -> None:
    if not loop.is_closed():
        loop.remove_reader(descriptor)

"""One replica on a cluster: a whole server, which is called by Ray in place of a socket."""

import asyncio
import os
from collections.abc import AsyncIterator
from typing import Any, NamedTuple

import ray
from starlette.types import Message

from headrace.config.engine import EngineConfig
from headrace.config.server import ServerConfig
from headrace.errors import EngineError
from headrace.frontend.dispatcher import SERVER_RESTARTS, Dispatcher
from headrace.frontend.streams import Streams
from headrace.serving.app import build_app
from headrace.serving.discretion import withhold_messages


class Part(NamedTuple):
    """Of an answer. The first has its head, and all that was written by the first byte."""

    body: bytes
    status: int = 0
    headers: tuple[tuple[bytes, bytes], ...] = ()


class Model:
    async def __init__(self, engine: EngineConfig, server: ServerConfig) -> None:  # type: ignore[misc]
        context = ray.get_runtime_context()
        os.environ["RAY_ADDRESS"] = context.gcs_address  # for an engine whose ranks Ray places
        if engine.device == "cpu":  # Ray would give each rank the threads of all
            ranks = engine.tensor_parallel_size * engine.pipeline_parallel_size
            cores = int(context.get_assigned_resources().get("CPU", 0))
            os.environ["OMP_NUM_THREADS"] = str(max(1, cores // ranks // engine.data_parallel_size))
        self._streams = Streams(await asyncio.to_thread(Dispatcher, engine, SERVER_RESTARTS))
        self._app = build_app(server, self._streams)
        withhold_messages()
        self._streams.watch()

    async def check_health(self) -> None:
        """Serve replaces a replica whose engines have been given up, perhaps on another node."""
        if failure := self._streams.dispatcher.engine.failure:
            raise EngineError(failure)

    async def answer(
        self, scope: dict[str, Any], body: bytes, affinity: bytes | None = None
    ) -> AsyncIterator[Part]:
        """`affinity` is for the router. Cancelling the call aborts the request."""
        incoming, written = asyncio.Queue[Message](), asyncio.Queue[Message | None]()
        incoming.put_nowait({"type": "http.request", "body": body})
        running = asyncio.create_task(self._app(scope, incoming.get, written.put))
        running.add_done_callback(lambda _: written.put_nowait(None))
        try:
            head, ended = await written.get(), False
            while head is not None and not ended:
                # Each part is a Ray object, so whatever has gathered meanwhile goes as one.
                messages = [await written.get()]
                messages += [written.get_nowait() for _ in range(written.qsize())]
                ended = messages[-1] is None
                data = b"".join(message.get("body", b"") for message in messages if message)
                if data or (ended and head):
                    yield Part(data, head.get("status", 0), tuple(head.get("headers", ())))
                    head = {}
            await running
        finally:
            running.cancel()

    async def whole_answer(self, scope: dict[str, Any]) -> tuple[str, Part]:
        """To a GET, with this replica's name."""
        (part,) = [part async for part in self.answer(scope, b"")]
        return ray.serve.get_replica_context().replica_id.unique_id, part

    async def __del__(self) -> None:
        if hasattr(self, "_streams"):
            self._streams.close()

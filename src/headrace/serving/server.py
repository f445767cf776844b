"""Serves an engine over HTTP, and gRPC if asked, until a signal comes or the engines are lost."""

import asyncio
import gc
import ipaddress
import logging
import signal
import socket
import time
from types import FrameType
from typing import TYPE_CHECKING, Protocol

import uvicorn
from fastapi import FastAPI

from headrace.config.server import ServerConfig
from headrace.errors import EngineError
from headrace.malloc import keep_little_spare, trim_heap
from headrace.serving.connection import impatient
from headrace.serving.discretion import withhold_messages
from headrace.serving.listener import BACKLOG, address_of, entrances
from headrace.serving.tenants import Tenants
from headrace.serving.tls import grpc_credentials, uvicorn_options

if TYPE_CHECKING:
    from headrace.serving.grpc_server import GrpcServer

logger = logging.getLogger(__name__)

# Longer than clients and proxies keep an idle connection, so that none reuses one as it closes.
KEEP_ALIVE_SECONDS = 75
SHUTDOWN_SECONDS = 3
TRIM_TICKS = 2  # tenths of a second with no request, after which a burst's memory is given back


class Engines(Protocol):
    """One model's `Streams`, or the `Shelf` of several."""

    @property
    def failure(self) -> str | None: ...

    def close(self) -> None: ...


class Server(uvicorn.Server):
    def __init__(
        self, config: ServerConfig, app: FastAPI, engines: Engines, tenants: Tenants
    ) -> None:
        self._probes = app.state.probes
        super().__init__(
            uvicorn.Config(
                app,
                loop="uvloop",
                http=impatient(config.client_timeout),
                ws="none",
                log_level="warning",
                access_log=False,
                proxy_headers=False,
                server_header=False,
                backlog=BACKLOG,
                timeout_keep_alive=KEEP_ALIVE_SECONDS,
                timeout_graceful_shutdown=SHUTDOWN_SECONDS,
                **uvicorn_options(config),
            )
        )
        self._engines, self._backend = engines, app.state.backend
        self._tenants, self._settings = tenants, config
        self._grpc: GrpcServer | None = None
        self._failure: str | None = None
        self._patience, self._deadline = config.shutdown_timeout, 0.0
        self._idle_ticks = 0

    def run_on(self, listener: socket.socket, grpc_port: socket.socket | None = None) -> None:
        """Returns after SIGINT or SIGTERM, and raises `EngineError` if no engine is left."""
        scheme = "https" if self._settings.ssl_certfile else "http"
        url, self._grpc_port = f"{scheme}://{address_of(listener)}", grpc_port
        if not (self._tenants.keyed or ipaddress.ip_address(listener.getsockname()[0]).is_loopback):
            logger.warning("Anyone who can reach %s may use it. --api-key would guard it.", url)
        withhold_messages()
        keep_little_spare()
        gc.freeze()  # or each full collection would walk every module while the streams wait
        logger.info("Serving on %s", url)
        self.run(entrances(listener))
        if self._failure:
            raise EngineError(self._failure)

    async def startup(self, sockets: list[socket.socket] | None = None) -> None:
        if self._grpc_port:
            from headrace.serving.grpc_server import GrpcServer

            self._grpc = GrpcServer(self._backend, self._tenants, self._probes)
            await self._grpc.start(self._grpc_port, grpc_credentials(self._settings))
        await super().startup(sockets)

    async def on_tick(self, counter: int) -> bool:
        self._failure = self._engines.failure
        self._idle_ticks = self._idle_ticks + 1 if self._tenants.idle else 0
        if self._idle_ticks == TRIM_TICKS:
            gc.collect()  # which also empties the lists of spare objects, wherever those lie
            trim_heap()
        if self._grpc:
            await self._grpc.follow_readiness()
        return await super().on_tick(counter) or self._failure is not None or self._drained()

    def handle_exit(self, sig: int, frame: FrameType | None) -> None:
        """uvicorn's own would raise the signal again when it is done."""
        self.should_exit |= self._probes.draining or sig != signal.SIGTERM
        self._probes.draining = True

    def _drained(self) -> bool:
        if not self._probes.draining:
            return False
        # A request ends when its answer is in the transport's buffer, and not when it is read.
        unsent = (each.transport.get_write_buffer_size() for each in self.server_state.connections)
        if self._tenants.idle and not any(unsent):
            return True
        if not self._deadline:
            self._deadline = time.monotonic() + self._patience
            logger.info("Open requests have %g s to finish", self._patience)
        return time.monotonic() >= self._deadline

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        self._engines.close()  # open requests end with an error that their clients can read
        async with asyncio.TaskGroup() as group:
            group.create_task(super().shutdown(sockets))
            if self._grpc:
                group.create_task(self._grpc.stop(SHUTDOWN_SECONDS))

"""One of a server's several models: whether it is loaded, and who runs on it or waits for it."""

import asyncio
import math
import time
from typing import Literal, NamedTuple

from starlette.types import ASGIApp

from headrace.api.backend import Backend
from headrace.api.faults import UNAVAILABLE, PushedBack
from headrace.api.tenancy.visit import current_visit
from headrace.config.catalog import Entry
from headrace.frontend.streams import Streams
from headrace.serving.shelf.inspection import adapter_names

# After a failed load, or requests for a broken model would keep the others from their memory.
FIRST_PAUSE_SECONDS, LONGEST_PAUSE_SECONDS = 2, 60


class Loaded(NamedTuple):
    streams: Streams
    backend: Backend
    app: ASGIApp  # the routes that run on this model


class Model:
    def __init__(self, entry: Entry) -> None:
        self.entry, self.name, self.adapters = entry, entry.names[0], adapter_names(entry)
        self.state: Literal["stopped", "checking", "loading", "loaded", "stopping"] = "stopped"
        self.checked = False  # its files were found sound, and no load has failed since
        self.tried = False  # it has loaded once, or failed to
        self.loaded: Loaded | None = None
        self.yielding = False  # new requests wait, so that another model gets its turn
        self.users = 0  # requests that run on it or wait for it
        self.waiters: list[asyncio.Future[Loaded | str]] = []
        self.unserved = False  # since `wanted_since`, though those that waited may have given up
        self.wanted_since = self.started = self.last_used = 0.0
        self.fault: str | None = None  # until it has loaded
        self.retry_at = self._pause = 0.0

    @property
    def offered(self) -> list[str]:
        return current_visit().tenant.offered(dict.fromkeys(self.entry.names), self.adapters)

    @property
    def status(self) -> str:
        if self.state in ("stopped", "checking"):
            return "failed" if self.fault else "stopped"
        return self.state

    @property
    def holds_memory(self) -> bool:
        """From the start of its load until its processes are gone."""
        return self.entry.resident or self.state not in ("stopped", "checking")

    @property
    def busy(self) -> bool:
        return self.state == "loading" or self.users > len(self.waiters)

    @property
    def trouble(self) -> str | None:
        return self.loaded.backend.dispatcher.engine.outage if self.loaded else self.fault

    def arrive(self, loaded: Loaded) -> None:
        self.state, self.loaded, self.last_used = "loaded", loaded, time.monotonic()
        self.tried, self.fault, self._pause = True, None, 0
        self.tell(loaded)

    def fail(self, cause: str) -> None:
        self.state, self.tried, self.checked = "stopped", True, False
        self.fault = f"The model {self.name!r} could not be loaded. {cause}"
        self._pause = min(2 * self._pause or FIRST_PAUSE_SECONDS, LONGEST_PAUSE_SECONDS)
        self.retry_at = time.monotonic() + self._pause
        self.tell(self.fault)

    def refusal(self, message: str) -> PushedBack:
        return PushedBack(message, UNAVAILABLE, math.ceil(max(1, self.retry_at - time.monotonic())))

    def tell(self, outcome: Loaded | str) -> None:
        """From here on, those that waited count as running."""
        waiters, self.waiters, self.unserved = self.waiters, [], False
        for waiter in waiters:
            if not waiter.done():
                waiter.set_result(outcome)

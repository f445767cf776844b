"""Which models are loaded. It runs on the event loop, and has threads check, load and stop them."""

import asyncio
import gc
import logging
import threading
import time
from collections.abc import AsyncIterator, Callable, Sequence
from contextlib import asynccontextmanager, nullcontext, suppress
from functools import partial
from operator import attrgetter
from typing import TypeVar

from headrace.api.backend import Backend
from headrace.api.faults import no_such_model
from headrace.api.tenancy.visit import current_visit
from headrace.config.catalog import Entry
from headrace.errors import HeadraceError
from headrace.serving.probes import DRAINING
from headrace.serving.shelf.model import Loaded, Model

logger = logging.getLogger(__name__)

Result = TypeVar("Result")

CHECK_SECONDS = 0.25
OVERDUE = 0.1  # of model_wait_timeout, after which busy models must make way for a request


class Shelf:
    def __init__(
        self,
        entries: Sequence[Entry],
        check: Callable[[Entry], None],
        load: Callable[[Entry], Loaded],
        changed: Callable[[Model], None],
    ) -> None:
        """Nothing is stopped for a model that `check` refuses. `changed` hears of each change."""
        self.models, self._settings = list(map(Model, entries)), entries[0].server
        self._check, self._load, self._changed = check, load, changed
        self._stopping: set[asyncio.Task[None]] = set()
        self._closed = False

    @property
    def failure(self) -> None:
        """No model's fault ends the server."""

    @property
    def outage(self) -> str | None:
        """It gives no model's name or fault, since a probe needs no key."""
        troubled = all(model.trouble for model in self.models)
        return "Every model has failed to load, or is restarting." if troubled else None

    @property
    def unready(self) -> str | None:
        awaited = any(model.entry.resident and not model.tried for model in self.models)
        return "A resident model is loading." if awaited else None

    def find(self, name: str | None) -> Model:
        """With no name, the first that the caller may use."""
        for model in self.models:
            if (name or model.name) in model.offered:
                return model
        raise no_such_model(name, (each for model in self.models for each in model.offered))

    @asynccontextmanager
    async def borrow(self, name: str | None) -> AsyncIterator[Loaded]:
        """The model stays loaded until the block is left."""
        model = self.find(name)
        model.users += 1
        try:
            if not (loaded := model.loaded) or model.yielding or loaded.streams.failure:
                # A call that is free on a loaded model counts as a request if it would load one.
                with nullcontext() if (visit := current_visit()).admitted else visit:
                    loaded = await self._wait_for(model)
            model.unserved = False
            yield loaded
        finally:
            model.users, model.last_used = model.users - 1, time.monotonic()
            if not model.busy:
                self._settle()

    @asynccontextmanager
    async def lend(self, model: str | None) -> AsyncIterator[Backend]:
        async with self.borrow(model) as loaded:
            yield loaded.backend

    def abort(self, name: str) -> bool:
        return any(model.loaded.backend.abort(name) for model in self.models if model.loaded)

    def watch(self) -> None:
        """Check every model, load the resident ones, and from now on stop those that are idle."""
        if not self._closed:
            asyncio.get_running_loop().call_later(CHECK_SECONDS, self.watch)
            self._settle()

    def close(self) -> None:
        """An engine that is still loading ends with this process."""
        self._closed = True
        for model in self.models:
            model.tell(DRAINING)
            if model.loaded:
                model.loaded.streams.close()

    async def _wait_for(self, model: Model) -> Loaded:
        if self._closed:
            raise model.refusal(DRAINING)
        if model.fault and time.monotonic() < model.retry_at:
            raise model.refusal(model.fault)
        waiter: asyncio.Future[Loaded | str] = asyncio.get_running_loop().create_future()
        now, patience = time.monotonic(), self._settings.model_wait_timeout
        if not (model.waiters or (model.unserved and now - model.last_used <= patience)):
            model.wanted_since, model.unserved = now, True
        model.waiters.append(waiter)
        self._settle()
        if (left := current_visit().seconds_left) is not None:
            patience = max(0, min(patience, left))
        try:
            async with asyncio.timeout(patience):
                outcome = await waiter
        except TimeoutError:
            loading = model.state in ("checking", "loading")
            why = "is still loading" if loading else "has no room, since others are busy"
            outcome = f"After {patience:.3g} s, the model {model.name!r} {why}."
        finally:
            if waiter in model.waiters:
                model.waiters.remove(waiter)
        if isinstance(outcome, str):
            raise model.refusal(outcome)
        return outcome

    def _settle(self) -> None:
        if self._closed:
            return
        now = time.monotonic()
        for model in self.models:
            model.yielding = False
            self._tend(model, now)
        for model in sorted((m for m in self.models if m.waiters), key=attrgetter("wanted_since")):
            if model.loaded and not model.yielding:
                model.tell(model.loaded)
            elif model.state == "stopped" and not any(each.yielding for each in self.models):
                self._make_room(model, now)
        if self.outage and not any(model.waiters for model in self.models):
            self._recover()

    def _tend(self, model: Model, now: float) -> None:
        """What does not depend on the other models."""
        resident, timeout = model.entry.resident, model.entry.server.model_idle_timeout
        if model.loaded:
            if model.loaded.streams.failure:
                self._stop(model, f"its engine was lost. {model.loaded.streams.failure}")
            elif timeout and not (resident or model.users) and now - model.last_used >= timeout:
                self._stop(model, "it is idle")
        elif model.state == "stopped" and now >= model.retry_at:
            if not model.checked and (resident or model.waiters or not model.fault or self.outage):
                model.state = "checking"
                self._in_thread(model, self._check, self._pass)
            elif resident:
                self._start(model)

    def _recover(self) -> None:
        """A load balancer sends nothing in an outage, so no request would end it."""
        due = (model for model in self.models if model.state == "stopped" and model.checked)
        if (model := min(due, key=attrgetter("retry_at"), default=None)) and not self._lack(model):
            self._start(model)

    def _lack(self, wanted: Model) -> int:
        """The bytes that others must free for it."""
        held = sum(model.entry.memory for model in self.models if model.holds_memory)
        return max(0, held + wanted.entry.memory - (self._settings.memory_budget_bytes or 0))

    def _make_room(self, wanted: Model, now: float) -> None:
        """Start it, or else have others yield. None does unless that will free enough."""
        if not (lacking := self._lack(wanted)):
            self._start(wanted)
            return
        overdue = now - wanted.wanted_since >= OVERDUE * self._settings.model_wait_timeout
        others = [m for m in self.models if m.holds_memory and not m.entry.resident]
        others = [model for model in others if overdue or not model.busy]
        if sum(model.entry.memory for model in others) < lacking:
            return
        for model in sorted(others, key=_order_of_leaving):
            if lacking > 0:
                lacking, model.yielding = lacking - model.entry.memory, True
                if model.loaded and not model.busy:
                    self._stop(model, f"{wanted.name} needs the memory")

    def _pass(self, model: Model, nothing: None) -> None:
        model.state, model.checked = "stopped", True

    def _start(self, model: Model) -> None:
        logger.info("Loading %s", model.name)
        model.state, model.started = "loading", time.monotonic()
        self._in_thread(model, self._load, self._arrive)

    def _arrive(self, model: Model, loaded: Loaded) -> None:
        if self._closed:
            loaded.streams.close()
            return
        loaded.streams.watch()
        model.arrive(loaded)
        self._changed(model)

    def _fail(self, model: Model, cause: str) -> None:
        model.fail(cause)
        logger.error("%s", model.fault)

    def _in_thread(
        self, model: Model, work: Callable[[Entry], Result], then: Callable[[Model, Result], None]
    ) -> None:
        loop = asyncio.get_running_loop()

        def run() -> None:
            try:
                sequel = partial(then, model, work(model.entry))
            except HeadraceError as error:
                sequel = partial(self._fail, model, str(error))
            except BaseException as error:  # a panic in a Rust library is no Exception
                logger.exception("Loading %s failed", model.name)
                sequel = partial(self._fail, model, f"{type(error).__name__}. See the log.")
            with suppress(RuntimeError):  # the server has stopped meanwhile
                loop.call_soon_threadsafe(sequel)
                loop.call_soon_threadsafe(self._settle)

        try:  # not a pool's thread, for which the server's exit would wait
            threading.Thread(target=run, name="model-loader", daemon=True).start()
        except RuntimeError as error:
            self._fail(model, f"No thread could be started for it ({error}).")

    def _stop(self, model: Model, why: str) -> None:
        assert model.loaded
        logger.info("Stopping %s: %s", model.name, why)
        streams, model.loaded, model.state = model.loaded.streams, None, "stopping"
        self._changed(model)

        async def stop() -> None:
            try:
                await streams.aclose()
            finally:
                model.state = "stopped"
            self._settle()
            asyncio.get_running_loop().call_soon(gc.collect)  # its tokenizer is held in cycles

        self._stopping.add(task := asyncio.create_task(stop()))
        task.add_done_callback(self._stopping.discard)


def _order_of_leaving(model: Model) -> tuple[int, float]:
    """Busy ones go by when they came, which holds still while their requests end."""
    if model.state == "stopping":
        return 0, 0
    return (2, model.started) if model.busy else (1, model.last_used)

"""The replicas of a model, which look to a front end like one engine that seldom fails."""

import logging
import os
import selectors
import time
from collections import defaultdict
from collections.abc import Callable, Iterable
from functools import reduce
from operator import attrgetter
from pathlib import Path

from msgspec.structs import replace

from headrace.config.engine import EngineConfig
from headrace.engine.client import CLOSED, EngineClient
from headrace.engine.fleet.replica import Replica
from headrace.engine.fleet.routing import router_for
from headrace.engine.fleet.tickets import Barred, Ticket, share_blame, trial_tokens
from headrace.engine.fleet.totals import add, together
from headrace.engine.vitals import CHECK_SECONDS
from headrace.errors import EngineError, StartupError
from headrace.protocol.messages import Abort, Load, Progress, Ready, Submit, Vocabulary
from headrace.protocol.request import Request, Update

logger = logging.getLogger(__name__)

# Longer gaps between checks are this process's own: it was suspended, or had nothing to wait for.
LONGEST_GAP_SECONDS = 1.0
ALWAYS_ALLOWED = 8  # replicas, on however few cores
KILLER = "This request brought the engine down each time that it ran, so it is not run again."


class Fleet:
    """It has no thread. Its owner calls `receive` when `fileno` is readable, and now and then."""

    def __init__(
        self, config: EngineConfig, restarts: int, spawn: Callable[[], EngineClient]
    ) -> None:
        """The processes start at once, so that they import torch while the model is found."""
        if config.data_parallel_size > (most := max(ALWAYS_ALLOWED, os.cpu_count() or 1)):
            raise StartupError(
                f"data_parallel_size={config.data_parallel_size} needs a core for each replica. "
                f"On this machine it may be at most {most}."
            )
        self.replicas = [Replica(i, spawn, restarts) for i in range(config.data_parallel_size)]
        self.failure: str | None = None
        """Why it has stopped for good, once it has."""
        self.resumed = 0  # times that a request was taken from an engine that had died
        self._config, self._router = config, router_for(config)
        self._selector = selectors.DefaultSelector()
        self._checked = time.monotonic()
        self._tickets: dict[int, Ticket] = {}
        self._unplaced: dict[int, Ticket] = {}
        self._on_trial: Ticket | None = None
        self._trial_tokens, self._unwanted_trial = trial_tokens(config), False
        self._barred = Barred()
        self._updates: list[Update] = []

    @property
    def load(self) -> Load:
        own = Load(waiting=len(self._unplaced))
        return reduce(add, (replica.total for replica in self.replicas), own)

    @property
    def outage(self) -> str | None:
        """Why no step can advance just now, if none can."""
        if self.failure or any(replica.ready for replica in self.replicas):
            return self.failure
        return "The engine is restarting. Requests wait for it."

    def fileno(self) -> int:
        return self._selector.fileno()

    def start(self, folder: Path) -> None:
        for replica in self.replicas:
            replica.start(self._config, folder)

    def learn(self, vocabulary: Vocabulary) -> None:
        for replica in self.replicas:
            replica.learn(vocabulary)

    def wait_until_ready(self) -> Ready:
        each = [replica.engine.wait_until_ready() for replica in self.replicas]
        for replica, ready in zip(self.replicas, each, strict=True):
            self._listen_to(replica)
            self._come_up(replica, ready)
        if len(each) > 1:
            logger.info("%d replicas are ready", len(each))
        return together(each)

    def submit(self, requests: Iterable[Request]) -> list[Update]:
        """Returns the ends of those that cannot be run."""
        if self.failure:
            raise EngineError(self.failure)
        tickets = []
        for request in requests:
            if request in self._barred:
                self._updates.append(Update(request.id, [], "error", error=KILLER))
            else:
                tickets.append(self._tickets.setdefault(request.id, Ticket(request)))
        if self._unplaced:  # nobody passes those that wait
            self._unplaced |= {ticket.request.id: ticket for ticket in tickets}
        else:
            self._place(tickets)
        return self._take_updates()

    def abort(self, ids: Iterable[int]) -> None:
        by_replica = defaultdict[int, list[int]](list)
        for ticket in filter(None, map(self._tickets.get, ids)):
            if ticket is self._on_trial:  # or the next would be blamed for what this one does
                self._unwanted_trial = True
                continue
            if ticket.replica is not None:
                by_replica[ticket.replica].append(ticket.request.id)
            self._retire(ticket)
        for index, theirs in by_replica.items():
            if not (engine := self.replicas[index].engine).failure:
                engine.send(Abort(theirs))

    def receive(self, wait: bool) -> list[Update]:
        """What the engines have said. With `wait`, it waits a moment for them to say anything."""
        if self.failure:
            return []
        if wait or len(self.replicas) > 1:
            for key, _ in self._selector.select(CHECK_SECONDS if wait else 0):
                self._hear(self.replicas[key.data])
        elif not self.replicas[0].engine.failure:  # asking which one spoke would cost each step
            self._hear(self.replicas[0])
        if (elapsed := time.monotonic() - self._checked) >= CHECK_SECONDS:
            self._checked += elapsed
            self._check(min(elapsed, LONGEST_GAP_SECONDS))
        if self._unplaced:
            self._place_the_waiting()
        return self._take_updates()

    def close(self, reason: str = CLOSED) -> None:
        """End the processes, which frees the devices, and wait until they are gone."""
        self.failure = self.failure or reason
        self._tickets, self._unplaced, self._on_trial = {}, {}, None
        for replica in self.replicas:
            replica.engine.close(self.failure)

    def _listen_to(self, replica: Replica) -> None:
        os.set_blocking(replica.engine.fileno(), False)
        self._selector.register(replica.engine.fileno(), selectors.EVENT_READ, replica.index)

    def _come_up(self, replica: Replica, ready: Ready) -> None:
        replica.come_up(ready)
        self._router.reset(replica.index, ready.capacity)

    def _hear(self, replica: Replica) -> None:
        try:
            reports = replica.engine.receive()
        except EngineError as error:
            self._lose(replica, str(error))
            return
        for report in reports:
            if isinstance(report, Progress):
                replica.hear(report.load)
                self._note(replica, report.updates)
            elif isinstance(report, Ready):
                self._come_up(replica, report)
                logger.warning("%s is back.", self._name(replica))

    def _note(self, replica: Replica, updates: list[Update]) -> None:
        tickets = self._tickets
        for update in updates:
            if ticket := tickets.get(update.id):  # or it was aborted meanwhile
                ticket.tokens += update.tokens
                if update.finish == "length" and ticket.shortened:
                    update.finish = None
                    replica.open -= 1
                    ticket.replica, self._unplaced[update.id] = None, ticket
                    self._acquit(ticket)
                elif update.finish:
                    self._retire(ticket)
                    if update.finish != "error":
                        replica.forgive()
        self._updates += updates

    def _check(self, elapsed: float) -> None:
        for replica in self.replicas:
            if ailment := replica.check(elapsed):
                self._lose(replica, ailment)
            if not self.failure and replica.revive():
                self._listen_to(replica)
        if all(replica.lost for replica in self.replicas):
            self.close(self.replicas[-1].engine.failure or CLOSED)

    def _lose(self, replica: Replica, reason: str) -> None:
        if self.failure:
            return
        self._selector.unregister(replica.engine.fileno())
        if (tried := self._on_trial) and tried.replica == replica.index:
            if tried.suspect or replica.open == 1:  # among others, a token has cleared it
                self._barred.add(tried.request)
                self._fail(tried, f"{KILLER} {reason}")
                for each in self.replicas:  # the request was at fault, wherever it had been
                    each.forgive()
            else:
                self._acquit(tried)
        stranded = [each for each in self._tickets.values() if each.replica == replica.index]
        if replica.ready:
            share_blame(stranded, replica.ready.capacity.max_num_seqs)
        for ticket in stranded:
            ticket.replica, self._unplaced[ticket.request.id] = None, ticket
        for ticket in [each for each in self._unplaced.values() if each.request in self._barred]:
            self._fail(ticket, KILLER)  # a copy that was open before the bar
        replica.go_down(reason)
        if all(each.lost for each in self.replicas):
            self.close(reason)
            return
        self.resumed += len(stranded)
        fate = "is given up" if replica.lost else f"restarts in {replica.pause:g} s"
        name = self._name(replica)
        logger.error("%s %s %s, and %d requests will resume.", reason, name, fate, len(stranded))

    def _place_the_waiting(self) -> None:
        if not (up := self._free_replicas()):
            return
        waiting = sorted(self._unplaced.values(), key=attrgetter("rank"))
        if not self._on_trial and (suspect := next((t for t in waiting if t.suspect), None)):
            quietest = min(up, key=attrgetter("open"))
            # One that is restarting will be empty, and there nothing else can be to blame.
            if not quietest.open or not any(each.awaited for each in self.replicas):
                self._on_trial, self._unwanted_trial = suspect, False
                self._send(quietest, [suspect])
        self._place([ticket for ticket in waiting if not ticket.suspect])

    def _free_replicas(self) -> list[Replica]:
        """One that is trying a suspect takes nothing else."""
        busy = self._on_trial and self._on_trial.replica
        return [each for each in self.replicas if each.ready and each.index != busy]

    def _place(self, tickets: list[Ticket]) -> None:
        if not (loads := {replica.index: replica.open for replica in self._free_replicas()}):
            self._unplaced |= {ticket.request.id: ticket for ticket in tickets}
            return
        by_replica = defaultdict[int, list[Ticket]](list)
        for ticket in tickets:
            by_replica[index := self._router.choose(ticket.request, loads)].append(ticket)
            loads[index] += 1
        for index, theirs in by_replica.items():
            self._send(self.replicas[index], theirs)

    def _send(self, replica: Replica, tickets: list[Ticket]) -> None:
        assert replica.ready
        requests = []
        for ticket in tickets:
            self._unplaced.pop(ticket.request.id, None)
            ticket.replica = replica.index
            replica.open += 1
            if request := self._fitted(ticket, replica.ready.capacity.max_model_len):
                # A suspect leaves once it is cleared, or it would share in the next one's trial.
                enough = len(ticket.tokens) + self._trial_tokens
                ticket.shortened = ticket.suspect and enough < request.max_tokens
                requests.append(
                    replace(request, max_tokens=enough) if ticket.shortened else request
                )
        self._post(replica, requests)

    def _post(self, replica: Replica, requests: list[Request]) -> None:
        try:
            replica.engine.send(Submit.pack(requests))
        except (TypeError, ValueError, OverflowError) as error:  # in encoding, so nothing was sent
            if len(requests) == 1:
                self._fail(self._tickets[requests[0].id], f"It cannot be encoded: {error}")
                return
            for request in requests:
                self._post(replica, [request])

    def _fitted(self, ticket: Ticket, longest: int) -> Request | None:
        """An engine that has restarted may have found less memory than the first."""
        request, room = ticket.remainder(), longest - len(ticket.request.prompt)
        if request.max_tokens <= room or (request.max_tokens, room) == (1, 0):
            return request
        if room > len(ticket.tokens):
            return replace(request, max_tokens=room)
        self._fail(ticket, f"Since its restart, the engine has memory for only {longest} tokens.")
        return None

    def _acquit(self, tried: Ticket) -> None:
        self._on_trial = None
        if self._unwanted_trial:
            self._retire(tried)

    def _fail(self, ticket: Ticket, message: str) -> None:
        self._retire(ticket)
        self._updates.append(Update(ticket.request.id, [], "error", error=message))

    def _retire(self, ticket: Ticket) -> None:
        del self._tickets[ticket.request.id]
        self._unplaced.pop(ticket.request.id, None)
        if ticket.replica is not None:
            self.replicas[ticket.replica].open -= 1
        if ticket is self._on_trial:
            self._on_trial = None

    def _take_updates(self) -> list[Update]:
        updates, self._updates = self._updates, []
        return updates

    def _name(self, replica: Replica) -> str:
        return f"Replica {replica.index}" if len(self.replicas) > 1 else "The engine"

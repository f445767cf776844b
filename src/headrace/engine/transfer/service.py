"""A producer's connector: it listens for peers, and prefills and encodes for them.

Each call has a thread, which does all that may wait. The engine's thread takes calls up in
`attend`, and hands each what there is to send. Calls that assist another take from the same outbox.
"""

import logging
import socket
import threading
import time
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from itertools import count
from queue import Empty, SimpleQueue
from typing import NamedTuple

from msgspec.structs import replace
from torch import Tensor

from headrace.config.transfer import KVTransfer
from headrace.engine.transfer.frames import Frames, raw
from headrace.engine.transfer.identity import introduce
from headrace.engine.transfer.link import Link, LinkError
from headrace.engine.transfer.messages import Assist, Encode, Encoded, End, Prefill, Question
from headrace.engine.transfer.site import Site
from headrace.errors import StartupError
from headrace.protocol.request import Request, Update
from headrace.protocol.transfer import Block, Connector, Transfer
from headrace.scheduling.scheduler import Scheduler

logger = logging.getLogger(__name__)

MOST_CALLS = 512  # at once; later ones wait to be accepted
GREETING_SECONDS = 3.0
CALL_SECONDS = 60.0  # for the call itself to cross, pictures and all
WATCH_SECONDS = 0.25  # between looks at whether a caller that is kept waiting has left


class Parcel(NamedTuple):
    run: list[Block]  # one frame's
    release: Callable[[], None]  # to be called once, whether it is sent or not


class Job:
    def __init__(self, request_id: int, call: Prefill | Encode) -> None:
        self.id, self.call = request_id, call
        self.wanted = set(call.wanted if isinstance(call, Prefill) else ())
        self.unencoded = deque(call.media if isinstance(call, Encode) else ())
        self.outbox = SimpleQueue[Parcel | Callable[[], list[Tensor]] | End]()


class Service(Connector):
    """Its requests have negative ids. `wake` is called, on another thread, when there is news."""

    def __init__(
        self,
        settings: KVTransfer,
        secret: bytes,
        identity: dict[str, str],
        site: Site,
        wake: Callable[[], None],
    ) -> None:
        self._ready, self._runner = site.ready, site.runner
        self._wake, self._frames = wake, Frames(site.mover)
        self._introduce = partial(introduce, secret=secret, identity=identity, calling=False)
        self._news = SimpleQueue[Job]()  # each comes twice: when it begins, and when it is over
        self._jobs: dict[int, Job] = {}
        self._tickets: dict[bytes, Job] = {}  # kept by the calls' threads
        self._encoding: deque[Job] = deque()
        self._ids, self._room = count(-1, -1), threading.Semaphore(MOST_CALLS)
        host, port = settings.kv_ip, settings.kv_port
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        try:
            self.listener = socket.create_server((host, port), family=family, backlog=MOST_CALLS)
        except (OSError, TypeError) as error:
            raise StartupError(
                f"kv_transfer_config: cannot listen on {host}:{port} ({error}). "
                "Change kv_ip or kv_port."
            ) from None
        threading.Thread(target=self._accept, name="peer-listener", daemon=True).start()
        logger.info("Listening for peers on %s:%d", *self.listener.getsockname()[:2])

    @property
    def active(self) -> bool:
        return bool(self._encoding) or not self._news.empty()

    def attend(self, scheduler: Scheduler) -> None:
        """Before each step. It encodes one item at most, so that steps go on."""
        while not self._news.empty():
            if (job := self._news.get()).id in self._jobs:
                self._close(job, scheduler)
            else:
                self._open(job, scheduler)
        if self._encoding and self._runner:
            job = self._encoding[0]
            encoding = self._runner.encodings.one(job.call.cache_salt, job.unencoded.popleft())
            if isinstance(encoding, str):
                job.outbox.put(End(encoding))
                job.unencoded.clear()
            else:
                job.outbox.put(encoding)
            if not job.unencoded:
                job.outbox.put(End())
                self._encoding.popleft()

    def follow(self, updates: list[Update]) -> list[Update]:
        """Returns those that are for the front end."""
        for update in updates:
            if update.finish and (job := self._jobs.get(update.id)):
                job.outbox.put(End(update.error))
        return [update for update in updates if update.id >= 0]

    def keep(self, request: Request, blocks: list[Block]) -> Transfer | None:
        job = self._jobs.get(request.id)
        if not job or not (wanted := [block for block in blocks if block.name in job.wanted]):
            return None
        job.wanted.difference_update(block.name for block in wanted)
        runs, transfer, released = [*self._frames.divide(wanted)], Transfer(), count(1)

        def release() -> None:
            if next(released) == len(runs):
                transfer.work.set_result(None)

        for run in runs:
            job.outbox.put(Parcel(run, release))
        if not job.wanted:
            job.outbox.put(End())
        return transfer

    def _open(self, job: Job, scheduler: Scheduler) -> None:
        self._jobs[job.id] = job
        if isinstance(call := job.call, Encode):
            self._encoding.append(job)
            return
        request = Request(job.id, call.prompt, 1, priority=call.priority)
        scheduler.add(replace(request, cache_salt=call.cache_salt, media=tuple(call.media)))

    def _close(self, job: Job, scheduler: Scheduler) -> None:
        del self._jobs[job.id]
        scheduler.abort(job.id)
        if job in self._encoding:
            self._encoding.remove(job)
        with suppress(Empty):
            while True:
                if isinstance(unsent := job.outbox.get_nowait(), Parcel):
                    unsent.release()
        job.outbox.put(End())  # for calls that still assist it

    def _accept(self) -> None:
        while self._room.acquire() and self.listener.fileno() >= 0:
            try:
                connection, address = self.listener.accept()
                answer = partial(self._answer, connection, address[0])
                threading.Thread(target=answer, name="peer-call", daemon=True).start()
            except (OSError, RuntimeError):  # out of descriptors or threads, for now
                self._room.release()
                time.sleep(WATCH_SECONDS)

    def _answer(self, connection: socket.socket, host: str) -> None:
        level = logging.WARNING
        try:
            with connection, Link(connection, Question) as link:
                link.limit(GREETING_SECONDS)
                self._introduce(link)
                level = logging.INFO  # a caller leaves whenever its own client does
                link.limit(CALL_SECONDS)
                match call := link.receive():
                    case Assist(ticket):
                        self._assist(link, self._tickets.get(ticket))
                    case Prefill() | Encode():
                        self._serve(link, call)
                    case _:
                        raise LinkError("it asked for nothing")
        except (LinkError, OSError) as error:
            logger.log(level, "A call from %s ended early: %s", host, error)
        finally:
            self._room.release()

    def _serve(self, link: Link, call: Prefill | Encode) -> None:
        link.limit(call.seconds)
        if refusal := self._refusal(call):
            link.send(End(refusal))
            return
        self._tell(job := Job(next(self._ids), call))
        try:
            if isinstance(call, Prefill):
                self._tickets[call.ticket] = job
            self._deliver(link, job)
        finally:
            if isinstance(call, Prefill):
                self._tickets.pop(call.ticket, None)
            self._tell(job)

    def _assist(self, link: Link, job: Job | None) -> None:
        if job:
            link.limit(job.call.seconds)
            self._deliver(link, job)
        else:  # it is over already
            link.send(End())

    def _deliver(self, link: Link, job: Job) -> None:
        while True:
            try:
                ready = job.outbox.get(timeout=WATCH_SECONDS)
            except Empty:
                link.check_open()
                continue
            if isinstance(ready, End):
                job.outbox.put(ready)  # for the other links
                link.send(ready)
                return
            if isinstance(ready, Parcel):
                try:
                    self._frames.send(link, ready.run)
                finally:
                    ready.release()
            else:
                encoding = ready()[0].contiguous()
                link.send(Encoded(encoding.shape[1]), raw(encoding))

    def _tell(self, job: Job) -> None:
        self._news.put(job)
        self._wake()

    def _refusal(self, call: Prefill | Encode) -> str | None:
        """The caller's front end has checked the request, but against limits of its own."""
        capacity = self._ready.capacity
        if isinstance(call, Encode):
            if not self._runner:
                return "a model that is split among devices encodes for no peer"
            return None if call.media and self._ready.takes_images else "it has nothing to encode"
        if not 0 < len(call.prompt) < capacity.max_model_len:
            return f"its max_model_len of {capacity.max_model_len} does not fit the prompt"
        if not 0 <= min(call.prompt) <= max(call.prompt) < self._ready.vocab_size:
            return "a token is not in its vocabulary"
        if not all(0 <= item.start <= item.stop <= len(call.prompt) for item in call.media):
            return "a picture is not within the prompt"
        if any(i.whole and i.stop - i.start > capacity.max_num_batched_tokens for i in call.media):
            return "its max_num_batched_tokens does not fit a picture"
        return None

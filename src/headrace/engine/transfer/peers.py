"""A consumer's connector: it has the peers that its operator named prefill and encode for it."""

import hashlib
import logging
import secrets
import socket
import threading
import time
from array import array
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial

import torch

from headrace.config.transfer import KVTransfer, split_address
from headrace.engine.transfer.frames import Frames, raw
from headrace.engine.transfer.identity import introduce
from headrace.engine.transfer.link import Link, LinkError
from headrace.engine.transfer.messages import (
    Answer,
    Assist,
    Computed,
    Encode,
    Encoded,
    End,
    Prefill,
)
from headrace.engine.transfer.site import Site
from headrace.protocol.request import Media, Request
from headrace.protocol.transfer import Block, Connector, Name, Transfer
from headrace.threads import Threads

logger = logging.getLogger(__name__)

GREETING_SECONDS = 3.0  # a peer answers a call at once, however busy its device is
REST_SECONDS = 5.0  # for which a peer that has failed is left alone
PREFIX_TOKENS = 256  # prompts that agree in these go to the same peer
SLACK_TOKENS = 4096  # unless it has so much more to do than another
MOST_LEVELS = 16  # an encoding is a few hidden states wide
# A link copies, sends and checks one frame at a time, so a large fetch opens more of them.
ASSISTANTS = 5  # such links, for all fetches together: many fetches are parallel as they are
BYTES_PER_LINK = 32 << 20


class DeclinedError(LinkError):
    """The peer is well, but did not do this."""


@dataclass(eq=False)
class Peer:
    address: str
    tokens: int = 0  # that it is working on for this engine
    resting_until: float = 0.0


class Pool:
    def __init__(self, addresses: list[str]) -> None:
        self._peers, self._lock = [Peer(address) for address in addresses], threading.Lock()

    @property
    def ready(self) -> bool:
        return any(peer.resting_until <= time.monotonic() for peer in self._peers)

    def take(self, topic: bytes, tokens: int) -> Peer:
        """Every consumer ranks the peers alike for a topic, so that it meets a warm cache."""
        with self._lock:
            now = time.monotonic()
            peers = [peer for peer in self._peers if peer.resting_until <= now] or self._peers
            most = min(peer.tokens for peer in peers) + SLACK_TOKENS
            peers = [peer for peer in peers if peer.tokens <= most]
            peer = max(peers, key=lambda p: hashlib.sha256(topic + p.address.encode()).digest())
            peer.tokens += tokens
        return peer

    def give_back(self, peer: Peer, tokens: int) -> None:
        with self._lock:
            peer.tokens -= tokens


class Errand(Transfer):
    """A call to a peer, which another thread may call off."""

    def __init__(self, peer: Peer, seconds: float) -> None:
        super().__init__()
        self.peer, self.seconds = peer, seconds
        self.cancelled, self.deadline = False, 0.0
        self._links: list[Link] = []
        self._cause = ""

    def cancel(self) -> None:
        self.cancelled = True
        self.cut("the request was aborted")

    def cut(self, cause: str) -> None:
        """Its links, and any that it gets later. The first cause stands."""
        self._cause = self._cause or cause
        for link in self._links:
            link.cut(self._cause)

    def add(self, link: Link) -> None:
        self._links.append(link)
        if self._cause:
            link.cut(self._cause)


class Peers(Connector):
    def __init__(
        self, settings: KVTransfer, secret: bytes, identity: dict[str, str], site: Site
    ) -> None:
        self._settings, self._runner = settings, site.runner
        self._introduce = partial(introduce, secret=secret, identity=identity, calling=True)
        self._prefill, self._encode = Pool(settings.prefill_peers), Pool(settings.encode_peers)
        self._frames = Frames(site.mover)
        self._callers = Threads(site.ready.capacity.max_num_seqs, "peer-caller")
        self._assistants = ThreadPoolExecutor(ASSISTANTS, "peer-assistant")

    def serves(self, request: Request, tokens: int) -> bool:
        # What a peer asked for, under a negative id, is not passed on: two might ask each other.
        own = request.id >= 0 and not request.adapter
        return own and tokens >= self._settings.min_tokens and self._prefill.ready

    def holds(self, name: Name) -> bool:
        return True

    def fetch(self, request: Request, blocks: list[Block]) -> Transfer:
        names, salt, prompt = [block.name for block in blocks], request.cache_salt, request.prompt
        seconds, ticket = self._settings.timeout, secrets.token_bytes(16)
        call = Prefill(seconds, salt, [*request.media], prompt, request.priority, names, ticket)
        topic = salt.encode() + array("i", prompt[:PREFIX_TOKENS]).tobytes()
        read = partial(self._gather, blocks, Assist(ticket))
        return self._begin(self._prefill, topic, len(prompt), call, read)

    def encodes(self, request: Request, item: Media) -> bool:
        if not (self._runner and self._encode.ready):
            return False
        return not self._runner.encodings.has((request.cache_salt, item.key))

    def encode(self, request: Request, items: list[Media]) -> Transfer:
        items = [*{item.key: item for item in items}.values()]
        call = Encode(self._settings.timeout, request.cache_salt, items)
        cost = sum(item.cost for item in items)
        return self._begin(self._encode, items[0].key, cost, call, partial(self._read_items, call))

    def _begin(
        self,
        pool: Pool,
        topic: bytes,
        tokens: int,
        call: Prefill | Encode,
        read: Callable[[Link, Errand], None],
    ) -> Transfer:
        errand = Errand(pool.take(topic, tokens), call.seconds)

        def run() -> None:
            try:
                self._call(call, read, errand)
            finally:
                pool.give_back(errand.peer, tokens)

        errand.work = self._callers.submit(run)
        return errand

    def _call(
        self, call: Prefill | Encode, read: Callable[[Link, Errand], None], errand: Errand
    ) -> None:
        peer = errand.peer
        try:
            with self._connect(errand) as link:
                errand.deadline = time.monotonic() + errand.seconds
                link.limit(errand.seconds)
                link.send(call)
                read(link, errand)
        except (LinkError, OSError, UnicodeError) as error:
            if errand.cancelled:
                return
            errand.failed = True
            if not isinstance(error, DeclinedError):
                peer.resting_until = time.monotonic() + REST_SECONDS
            job = type(call).__name__
            logger.warning("%s at %s failed, so it is done here: %s", job, peer.address, error)

    @contextmanager
    def _connect(self, errand: Errand) -> Iterator[Link]:
        patience = min(GREETING_SECONDS, errand.seconds)
        address = split_address(errand.peer.address)
        with Link(socket.create_connection(address, patience), Answer) as link:
            link.limit(patience)
            self._introduce(link)
            errand.add(link)  # not before, or the peer would take an abort for a stranger
            yield link

    def _gather(self, blocks: list[Block], assist: Assist, link: Link, errand: Errand) -> None:
        wanted, first = dict(blocks), link.receive()  # by which time the peer knows the ticket
        more = min(ASSISTANTS, self._frames.size_of(blocks) // BYTES_PER_LINK - 1)
        work = partial(self._assist, wanted, assist, errand)
        assistants = [self._assistants.submit(work) for _ in range(more)]
        try:
            end = self._read_blocks(wanted, link, errand, first)
        finally:  # nothing may write the blocks once the errand is over
            wait(began := [each for each in assistants if not each.cancel()])
        for each in began:
            each.result()
        if wanted:
            raise _unexpected(end)

    def _assist(self, wanted: dict[Name, int], assist: Assist, errand: Errand) -> None:
        asked = False
        try:
            with self._connect(errand) as link:
                link.limit(errand.deadline - time.monotonic())
                link.send(assist)
                asked = True
                self._read_blocks(wanted, link, errand, link.receive())
        except (LinkError, OSError):
            if asked:  # or else the other links carry everything
                raise

    def _read_blocks(
        self, wanted: dict[Name, int], link: Link, errand: Errand, answer: Answer
    ) -> Answer:
        """Takes from `wanted` the blocks that come. Returns the answer that follows them."""
        try:
            while isinstance(answer, Computed):
                try:
                    run = [Block(name, wanted.pop(name)) for name in answer.names]
                except KeyError:
                    raise LinkError("it sent a block that was not asked for") from None
                self._frames.receive(link, run)
                errand.arrived.extend(run)
                answer = link.receive()
        except Exception as error:
            errand.cut(str(error))  # what lies past a lost frame is of no use
            raise
        return answer

    def _read_items(self, call: Encode, link: Link, transfer: Transfer) -> None:
        assert self._runner
        model = self._runner.model
        for item in call.media:
            if not isinstance(answer := link.receive(), Encoded):
                raise _unexpected(answer)
            levels, odd = divmod(answer.width, model.module.hidden_size)
            if odd or levels > MOST_LEVELS:
                raise LinkError(f"it sent an encoding that is {answer.width} wide")
            encoding = torch.empty(item.stop - item.start, answer.width, dtype=model.dtype)
            link.read_payload(raw(encoding))
            self._runner.encodings.received[call.cache_salt, item.key] = encoding
            transfer.encodings.append(encoding)
        link.receive()  # the end


def _unexpected(answer: Answer) -> LinkError:
    if isinstance(answer, End):
        return DeclinedError(answer.refusal or "it ended before it had sent everything")
    return LinkError(f"it answered with {type(answer).__name__}")

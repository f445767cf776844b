"""The host tier: a copy of the prefix cache in host memory, which outlasts the device's own."""

import logging
from collections import OrderedDict
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor

from headrace.engine.transfer.site import Mover
from headrace.models.sizing import describe_bytes
from headrace.protocol.cache import Capacity
from headrace.protocol.request import Request
from headrace.protocol.transfer import STATE, Block, Connector, Move, Name, Transfer

logger = logging.getLogger(__name__)

LEAST_TOKENS = 32  # fewer are computed sooner than the step that a fetch makes a request miss


class Shelf:
    """The books of the rows of one width."""

    def __init__(self, rows: int) -> None:
        self._size = rows
        self.rows: OrderedDict[Name, int] = OrderedDict()  # least recently used first
        self.blank = list(reversed(range(rows)))

    def place(self, blocks: list[Block]) -> list[Move]:
        """Find rows for the blocks that it lacks, as far as that evicts none of the others."""
        new = []
        for block in blocks[: self._size]:
            if block.name in self.rows:
                self.rows.move_to_end(block.name)
            else:
                new.append(block)
        new.sort(key=lambda block: block.name[0])  # a kind's are gathered together
        rows = [self.blank.pop() if self.blank else self.rows.popitem(last=False)[1] for _ in new]
        self.rows.update(zip((block.name for block in new), sorted(rows), strict=True))
        return self.moves(new)

    def moves(self, blocks: list[Block]) -> list[Move]:
        moves = (Move(name[0], place, self.rows[name]) for name, place in blocks)
        return sorted(moves, key=lambda move: (move.kind, move.row))


class HostTier(Connector):
    """Blocks are copied as they are computed, so that evicting one never waits for the bus.

    One thread does the copies in the order in which they were asked for. So the books can be kept
    as if each were done at once.
    """

    def __init__(self, mover: Mover, capacity: Capacity, size: int) -> None:
        pages, states = capacity.num_pages, capacity.saved_states
        on_device = pages * mover.format.page_bytes + states * mover.format.state_bytes
        if size <= on_device:
            logger.warning(
                "kv_offloading_size adds little unless it exceeds the device's cache, of %s",
                describe_bytes(on_device),
            )
        pages, states = pages * size // on_device, states * size // on_device
        mover.reserve(pages, states)
        self._pages, self._states = Shelf(pages), Shelf(states)
        self._mover, self._copier = mover, ThreadPoolExecutor(1, "host-tier")
        tokens = pages * capacity.page_size // len(capacity.groups)
        logger.info("Host tier: %s, %d tokens", describe_bytes(size), tokens)

    def serves(self, request: Request, tokens: int) -> bool:
        return tokens >= LEAST_TOKENS

    def holds(self, name: Name) -> bool:
        return name in self._shelf(name).rows

    def fetch(self, request: Request, blocks: list[Block]) -> Transfer:
        moves = [shelf.moves(own) for shelf, own in self._by_shelf(blocks)]
        return Transfer(self._copier.submit(_copy, self._mover.restore, moves), blocks)

    def keep(self, request: Request, blocks: list[Block]) -> Transfer | None:
        moves = [shelf.place(own) for shelf, own in self._by_shelf(blocks)]
        if not any(moves):
            return None
        return Transfer(self._copier.submit(_copy, self._mover.save, moves))

    def touch(self, names: Iterable[Name]) -> None:
        for name in filter(self.holds, names):
            self._shelf(name).rows.move_to_end(name)

    def forget(self, names: Iterable[Name]) -> None:
        for name in filter(self.holds, names):
            shelf = self._shelf(name)
            shelf.blank.append(shelf.rows.pop(name))

    def _shelf(self, name: Name) -> Shelf:
        return self._states if name[0] == STATE else self._pages

    def _by_shelf(self, blocks: list[Block]) -> list[tuple[Shelf, list[Block]]]:
        shelves = self._pages, self._states
        return [(each, [b for b in blocks if self._shelf(b.name) is each]) for each in shelves]


def _copy(copy: Callable[[list[Move]], None], batches: list[list[Move]]) -> None:
    for moves in filter(None, batches):
        copy(moves)

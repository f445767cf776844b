"""The host tier: a copy of the prefix cache in host memory, which outlasts the device's own."""

import logging
from collections import OrderedDict
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor

import psutil
from torch import Tensor

from headrace.errors import StartupError
from headrace.models.sizing import describe_bytes
from headrace.platforms.base import Platform
from headrace.protocol.cache import Capacity
from headrace.protocol.request import Request
from headrace.protocol.transfer import STATE, Block, Connector, Name, Transfer
from headrace.runner.blocks import Blocks, Move

logger = logging.getLogger(__name__)

LEAST_TOKENS = 32  # fewer are computed sooner than the step that a fetch makes a request miss


class Shelf:
    """Rows of one width."""

    def __init__(self, platform: Platform, rows: int, width: int) -> None:
        self._pinned = platform.host_memory(rows * width)  # for as long as this tensor lives
        self.memory = self._pinned.view(rows, width)
        self.rows: OrderedDict[Name, int] = OrderedDict()  # least recently used first
        self.blank = list(reversed(range(rows)))

    def place(self, blocks: list[Block]) -> list[Move]:
        """Find rows for the blocks that it lacks, as far as that evicts none of the others."""
        new = []
        for block in blocks[: len(self.memory)]:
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

    def __init__(self, blocks: Blocks, capacity: Capacity, size: int) -> None:
        if size > (free := psutil.virtual_memory().available):
            raise StartupError(
                f"kv_offloading_size asks for {describe_bytes(size)} of host memory, and "
                f"{describe_bytes(free)} is free. Lower it."
            )
        pools = (capacity.num_pages, blocks.page_bytes), (capacity.saved_states, blocks.state_bytes)
        on_device = sum(count * width for count, width in pools)
        if size <= on_device:
            logger.warning(
                "kv_offloading_size adds little unless it exceeds the device's cache, of %s",
                describe_bytes(on_device),
            )
        shapes = [(count * size // on_device, width) for count, width in pools]
        self._pages, self._states = (Shelf(blocks.platform, *shape) for shape in shapes)
        self._blocks, self._copier = blocks, ThreadPoolExecutor(1, "host-tier")
        tokens = shapes[0][0] * capacity.page_size // len(capacity.groups)
        logger.info("Host tier: %s, %d tokens", describe_bytes(size), tokens)

    def serves(self, request: Request, tokens: int) -> bool:
        return tokens >= LEAST_TOKENS

    def holds(self, name: Name) -> bool:
        return name in self._shelf(name).rows

    def fetch(self, request: Request, blocks: list[Block]) -> Transfer:
        moves = [(shelf.moves(own), shelf.memory) for shelf, own in self._by_shelf(blocks)]
        return Transfer(self._copier.submit(_copy, self._blocks.write, moves), blocks)

    def keep(self, request: Request, blocks: list[Block]) -> Transfer | None:
        moves = [(shelf.place(own), shelf.memory) for shelf, own in self._by_shelf(blocks)]
        if not any(each for each, _ in moves):
            return None
        return Transfer(self._copier.submit(_copy, self._blocks.read, moves))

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


def _copy(
    copy: Callable[[list[Move], Tensor], None], batches: list[tuple[list[Move], Tensor]]
) -> None:
    for moves, memory in batches:
        if moves:
            copy(moves, memory)

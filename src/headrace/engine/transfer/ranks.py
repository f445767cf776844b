"""The blocks of a split model. Each rank has a part of every one, and copies that itself."""

import threading
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from itertools import count
from typing import Any, Literal

import numpy as np
import torch
from msgspec import Struct, structs
from torch import Tensor

from headrace.engine.channel import frame
from headrace.engine.loading import Loaded
from headrace.errors import EngineError
from headrace.protocol.messages import Failed
from headrace.protocol.transfer import STATE, Format, Move
from headrace.runner.blocks import Blocks

Action = Literal["read", "write", "reserve", "save", "restore"]


class Copy(Struct, tag=True):
    """Call a method of `Blocks`. The rank answers, with `Copied`, whenever it is done."""

    number: int
    action: Action
    moves: list[Move] = []
    rows: bytes = b""  # to write, one for each move
    counts: tuple[int, int] = (0, 0)  # to reserve


class Copied(Struct, tag=True):
    number: int
    rows: bytes = b""  # that were read


class RankBlocks:
    """Stands in for `Blocks`. A row is the ranks' rows, side by side.

    The host tier's rows stay with the ranks. Only those for a peer pass through this process.
    """

    format: Format

    def __init__(self, senders: list[Callable[[bytes], None]]) -> None:
        self._senders, self._numbers = senders, count()
        self._formats: list[Format] = []
        self._heard: dict[int, Format] = {}  # by rank
        self._open: dict[int, Future[bytes]] = {}
        self._lock, self._failure = threading.Lock(), ""

    def overhear(self, rank: int, hear: Callable[[Any], None], answer: object) -> None:
        """Take in a rank's answer, on its thread, and pass on those that are for others too."""
        with self._lock:
            match answer:
                case Copied(number, rows):
                    if waiting := self._open.pop(number, None):
                        waiting.set_result(rows)
                    return
                case Loaded(format=Format() as own):
                    self._heard[rank] = own
                    if len(self._heard) == len(self._senders):
                        self._join([self._heard[each] for each in sorted(self._heard)])
                case Failed(message):
                    self._failure = self._failure or message
                    while self._open:
                        self._open.popitem()[1].set_exception(EngineError(self._failure))
        hear(answer)

    def _join(self, formats: list[Format]) -> None:
        self._formats = formats
        self.format = structs.replace(
            formats[0],
            page_bytes=sum(each.page_bytes for each in formats),
            state_bytes=sum(each.state_bytes for each in formats),
            layout=str([each.layout for each in formats]),
        )

    def host_memory(self, size: int) -> Tensor:
        return torch.empty(size, dtype=torch.uint8)

    def read(self, moves: list[Move], host: Tensor) -> None:
        rows, read = [move.row for move in moves], self._all(Copy(0, "read", moves))
        for share, content in zip(self._shares(moves, host), read, strict=True):
            own = np.frombuffer(content, np.uint8).reshape(len(rows), share.shape[1])
            share.numpy()[rows] = own

    def write(self, moves: list[Move], host: Tensor) -> None:
        rows = [move.row for move in moves]
        shares = [share.numpy()[rows].tobytes() for share in self._shares(moves, host)]
        self._each([Copy(0, "write", moves, share) for share in shares])

    def reserve(self, pages: int, states: int) -> None:
        self._all(Copy(0, "reserve", counts=(pages, states)))

    def save(self, moves: list[Move]) -> None:
        self._all(Copy(0, "save", moves))

    def restore(self, moves: list[Move]) -> None:
        self._all(Copy(0, "restore", moves))

    def _shares(self, moves: list[Move], host: Tensor) -> tuple[Tensor, ...]:
        return host.split([each.width(moves[0].kind) for each in self._formats], dim=1)

    def _all(self, order: Copy) -> list[bytes]:
        return self._each([order] * len(self._formats))

    def _each(self, orders: list[Copy]) -> list[bytes]:
        answers = [Future[bytes]() for _ in orders]
        for send, order, answer in zip(self._senders, orders, answers, strict=True):
            with self._lock:
                if self._failure:
                    raise EngineError(self._failure)
                self._open[number := next(self._numbers)] = answer
            send(frame(structs.replace(order, number=number)))
        return [answer.result() for answer in answers]


class Copier:
    """A rank's side. Its steps do not wait for it."""

    def __init__(self, blocks: Blocks, take_device: Callable[[], None]) -> None:
        self._blocks, self._threads = blocks, ThreadPoolExecutor(2, "rank-copier", take_device)

    def begin(self, order: Copy) -> Future[Copied]:
        # Another rank has confirmed the step, and this one may still be saving or restoring states.
        lags = order.moves and order.moves[0].kind == STATE
        caught_up = self._blocks.platform.download([]) if lags else list
        return self._threads.submit(self._copy, order, caught_up)

    def _copy(self, order: Copy, caught_up: Callable[[], object]) -> Copied:
        blocks = self._blocks
        caught_up()
        if order.action == "reserve":
            blocks.reserve(*order.counts)
        elif order.action == "save":
            blocks.save(order.moves)
        elif order.action == "restore":
            blocks.restore(order.moves)
        else:
            moves = [move._replace(row=row) for row, move in enumerate(order.moves)]
            host = torch.empty(len(moves), blocks.format.width(moves[0].kind), dtype=torch.uint8)
            if order.action == "read":
                blocks.read(moves, host)
                return Copied(order.number, host.numpy().tobytes())
            host.numpy()[...] = np.frombuffer(order.rows, np.uint8).reshape(host.shape)
            blocks.write(moves, host)
        return Copied(order.number)

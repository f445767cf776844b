"""Blocks on their way between a device and a link, through a few buffers in host memory."""

from collections.abc import Iterator
from contextlib import contextmanager
from itertools import groupby
from queue import Empty, SimpleQueue

import torch
from torch import Tensor

from headrace.engine.transfer.link import Link, LinkError
from headrace.engine.transfer.messages import Computed
from headrace.engine.transfer.site import Mover
from headrace.protocol.transfer import Block, Move

FRAME_BYTES = 16 << 20
BUFFERS = 8
PATIENCE = 5  # seconds to wait for a buffer, while links that have stalled hold them all


def raw(tensor: Tensor) -> memoryview:
    """The bytes of a contiguous tensor in host memory."""
    return tensor.view(-1).view(torch.uint8).numpy().data


class Frames:
    def __init__(self, mover: Mover) -> None:
        self._mover, self._width = mover, mover.format.width
        self._size = max(FRAME_BYTES, mover.format.page_bytes, mover.format.state_bytes)
        self._buffers = SimpleQueue[Tensor]()
        for _ in range(BUFFERS):
            self._buffers.put(mover.host_memory(self._size))

    def size_of(self, blocks: list[Block]) -> int:
        return sum(self._width(_kind(block)) for block in blocks)

    def divide(self, blocks: list[Block]) -> Iterator[list[Block]]:
        """Into runs that each make a frame."""
        for kind, group in groupby(sorted(blocks, key=_kind), _kind):
            alike, most = [*group], self._size // max(1, self._width(kind))
            yield from (alike[first : first + most] for first in range(0, len(alike), most))

    def send(self, link: Link, run: list[Block]) -> None:
        with self._rows(run) as rows:
            self._mover.read(_moves(run), rows)
            link.send(Computed([block.name for block in run]), raw(rows))

    def receive(self, link: Link, run: list[Block]) -> None:
        """Read the payload of the message that named these. Only a whole one reaches the device."""
        with self._rows(run) as rows:
            link.read_payload(raw(rows))
            self._mover.write(_moves(run), rows)

    @contextmanager
    def _rows(self, run: list[Block]) -> Iterator[Tensor]:
        width = self._width(_kind(run[0]))
        if len(run) * width > self._size or len({*map(_kind, run)}) > 1:
            raise LinkError("it sent blocks that do not make a frame")
        try:
            buffer = self._buffers.get(timeout=PATIENCE)
        except Empty:
            raise LinkError("other transfers have stalled") from None
        try:
            yield buffer[: len(run) * width].view(len(run), width)
        finally:
            self._buffers.put(buffer)


def _kind(block: Block) -> int:
    return block.name[0]


def _moves(run: list[Block]) -> list[Move]:
    return [Move(_kind(block), block.place, row) for row, block in enumerate(run)]

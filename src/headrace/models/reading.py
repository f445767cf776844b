"""Brings runs of bytes from files to a device, on several threads.

A driver copies from a mapped file on one thread, a page fault at a time. `pread` does neither.
"""

import os
from collections import Counter, deque
from concurrent.futures import Future, ThreadPoolExecutor, wait
from typing import NamedTuple

import torch
from torch import Tensor

from headrace.platforms.staging import StagingBuffer

PIECE = 4 << 20  # what one thread reads at a time
THREADS = 16  # whatever the cores, since a disk needs that many requests to be kept busy
BUFFERS = 16  # of a piece each, in each of the two queues


class Extent(NamedTuple):
    file: int  # a descriptor
    start: int
    size: int

    def pieces(self) -> list["Extent"]:
        offsets = range(0, self.size, PIECE)
        return [Extent(self.file, self.start + at, min(PIECE, self.size - at)) for at in offsets]

    def read_into(self, memory: memoryview) -> None:
        done = 0
        while done < self.size:
            count = os.preadv(self.file, [memory[done : self.size]], self.start + done)
            if not count:
                raise OSError("the file has become shorter")
            done += count


class Reader:
    """What is read ahead waits on the host, so it takes none of the device's memory.

    Expected and unexpected reads have a queue each, so a wrong hint holds nothing up.
    """

    def __init__(self, device: torch.device) -> None:
        self._threads = ThreadPoolExecutor(THREADS, "weights")
        self._ahead, self._now = (_Queue(self._threads, device) for _ in range(2))
        self._expected = deque[Extent]()
        self._counts = Counter[Extent]()  # of those, to find one without a search

    def expect(self, extent: Extent) -> None:
        """A hint that `extent` will be read, after those that were expected before it."""
        self._expected.append(extent)
        self._counts[extent] += 1
        self._ahead.add(extent)

    def read(self, extent: Extent, into: Tensor) -> None:
        """`into` is a vector of bytes. Raises OSError."""
        if not self._counts[extent]:
            self._now.add(extent)
            return self._now.take(into)
        while (first := self._expected.popleft()) != extent:
            self._counts[first] -= 1
            self._ahead.skip(len(first.pieces()))
        self._counts[extent] -= 1
        self._ahead.take(into)

    def close(self) -> None:
        self._threads.shutdown(cancel_futures=True)


class _Queue:
    """Pieces in the order that they will be taken. The first `BUFFERS` are being read."""

    def __init__(self, threads: ThreadPoolExecutor, device: torch.device) -> None:
        self._threads, self._device = threads, device
        self._waiting = deque[Extent]()
        self._started = deque[tuple[StagingBuffer, Future[None]]]()
        self._free = deque[StagingBuffer]()

    def add(self, extent: Extent) -> None:
        self._waiting += extent.pieces()
        self._start()

    def take(self, into: Tensor) -> None:
        for at in range(0, len(into), PIECE):
            buffer, reading = self._started.popleft()
            reading.result()
            buffer.send(into[at : at + PIECE])
            self._free.append(buffer)
            self._start()

    def skip(self, pieces: int) -> None:
        for _ in range(pieces):
            if not self._started:
                self._waiting.popleft()
                continue
            buffer, reading = self._started.popleft()
            if not reading.cancel():
                wait([reading])
            self._free.append(buffer)
        self._start()

    def _start(self) -> None:
        while self._waiting and len(self._started) < BUFFERS:
            buffer = self._free.popleft() if self._free else StagingBuffer(PIECE, self._device)
            reading = self._threads.submit(_fill, buffer, self._waiting.popleft())
            self._started.append((buffer, reading))


def _fill(buffer: StagingBuffer, piece: Extent) -> None:
    piece.read_into(buffer.writable())


def reader_for(device: torch.device) -> Reader | None:
    """None for the CPU, where PyTorch copies from a mapping on all its threads."""
    return None if device.type == "cpu" else Reader(device)

"""Copies whole pages and saved states between the device and rows of bytes in host memory.

A page lies in two pieces in every layer. So that the bus sees few and large copies, a *run* of
blocks is put together in a buffer on the device, a block to a row: keys by layer, then values.
"""

import math
import threading
from collections.abc import Iterator, Sequence
from itertools import groupby

import numpy as np
import torch
from msgspec import structs
from torch import Tensor

from headrace.layers.attention import CachedAttention
from headrace.layers.state import state_bytes
from headrace.models.loader import LoadedModel
from headrace.platforms.base import Platform
from headrace.protocol.step import StepResult
from headrace.protocol.transfer import STATE, Format, Move
from headrace.runner.finisher import PendingStep

RUN_BYTES = 64 << 20
WORD = torch.int64  # what is moved at a time, where sizes allow


class Lane:
    """One direction of the bus. Threads take turns on it."""

    def __init__(self, platform: Platform, size: int) -> None:
        self.buffer = torch.empty(size, dtype=torch.uint8, device=platform.device)
        self.queue, self.lock = platform.side_queue(), threading.Lock()


class Blocks:
    """Any thread may copy, while steps run. No step may write those blocks, or read new ones."""

    def __init__(self, platform: Platform, format: Format) -> None:
        """Takes its buffers, so it comes before memory is planned."""
        self.platform, self.format = platform, format
        self.run_bytes = max(RUN_BYTES, format.page_bytes, format.state_bytes)
        self._out, self._in = Lane(platform, self.run_bytes), Lane(platform, self.run_bytes)
        self._parts: dict[int, list[Tensor]] = {}  # by kind, each [places, pieces, words]

    def attach(
        self, layers: Sequence[CachedAttention], strides: list[int], saved: list[Tensor]
    ) -> None:
        """`saved` has the saved states, as [layers, places, ...] for each shape."""
        pieces = {STATE: [layer for stack in saved for layer in stack if len(layer)]}
        for group, stride in enumerate(strides):
            own = [layer for layer in layers if layer.group == group]
            values = [layer.cache.values for layer in own if not layer.spec.cache.latent]
            pieces[group] = [x[::stride] for x in [layer.cache.keys for layer in own] + values]
        layout = [[(x.dtype, *x.shape[1:]) for x in each] for each in pieces.values()]
        self.format = structs.replace(self.format, layout=str(layout))
        for kind, each in pieces.items():
            self._parts[kind] = _join([x for x in each if x.numel()], self.format.width(kind))

    def after_step(self, pending: PendingStep) -> PendingStep:
        """Have a step's result wait for all that it queued: states are saved after sampling."""
        done = self.platform.download([])

        def wait() -> StepResult:
            done()
            return pending()

        return wait

    def host_memory(self, size: int) -> Tensor:
        return self.platform.host_memory(size)

    def read(self, moves: list[Move], host: Tensor) -> None:
        """Into `host`, [rows, width]. The moves are all of pages, or all of states."""
        self._copy(self._out, moves, host)

    def write(self, moves: list[Move], host: Tensor) -> None:
        self._copy(self._in, moves, host)

    def reserve(self, pages: int, states: int) -> None:
        """Set so many rows of host memory aside, which `save` and `restore` then copy with."""
        shapes = (pages, self.format.page_bytes), (states, self.format.state_bytes)
        self._pinned = [self.host_memory(rows * width) for rows, width in shapes]  # while they live
        self._shelves = [x.view(shape) for x, shape in zip(self._pinned, shapes, strict=True)]

    def save(self, moves: list[Move]) -> None:
        self.read(moves, self._shelves[moves[0].kind == STATE])

    def restore(self, moves: list[Move]) -> None:
        self.write(moves, self._shelves[moves[0].kind == STATE])

    @torch.inference_mode()
    def _copy(self, lane: Lane, moves: list[Move], host: Tensor) -> None:
        if not (width := host.shape[1]):
            return
        eager, size = self.platform.runs_ahead, self.run_bytes // width
        with lane.lock, lane.queue():
            for first in range(0, len(moves), size):
                run = moves[first : first + size]
                rows = lane.buffer[: len(run) * width].view(len(run), width)
                if lane is self._out:
                    for part, places, staged in self._pieces(run, rows):
                        torch.index_select(part, 0, places, out=staged)
                    for here, there in _stretches(run):
                        host[there].copy_(rows[here], non_blocking=eager)
                else:
                    for here, there in _stretches(run):
                        rows[here].copy_(host[there], non_blocking=eager)
                    for part, places, staged in self._pieces(run, rows):
                        part.index_copy_(0, places, staged)

    def _pieces(self, run: list[Move], rows: Tensor) -> Iterator[tuple[Tensor, Tensor, Tensor]]:
        """Each part of the cache, the places in it, and their stretch of `rows`."""
        places, first = self.platform.upload(np.array([move.place for move in run])), 0
        for kind, alike in groupby(run, lambda move: move.kind):
            own, offset = slice(first, first := first + len([*alike])), 0
            for part in self._parts[kind]:
                words = slice(offset, offset := offset + part.shape[1] * part.shape[2])
                staged = rows.view(part.dtype)[own, words]
                yield part, places[own], staged.unflatten(1, part.shape[1:])


def format_of(model: LoadedModel, page_bytes: int) -> Format:
    module, states = model.module, state_bytes(model.module.stateful_layers())
    facts = type(module).__name__, str(model.dtype), model.max_length, module.pools
    return Format(page_bytes, states, *facts)


def _stretches(run: list[Move]) -> Iterator[tuple[slice, slice]]:
    """Neighbours in the run that are neighbours in host memory too, as their rows in each."""
    first = 0
    for shift, together in groupby(move.row - index for index, move in enumerate(run)):
        stop = first + len([*together])
        yield slice(first, stop), slice(first + shift, stop + shift)
        first = stop


def _join(pieces: list[Tensor], width: int) -> list[Tensor]:
    """Each [places, ...] as words, and those that lie evenly in one storage as a single view."""
    flat = [piece.view(len(piece), -1).view(torch.uint8) for piece in pieces]
    sizes = (n for x in flat for n in (x.shape[1], x.stride(0), int(x.storage_offset())))
    word = WORD if math.gcd(width, *sizes) % WORD.itemsize == 0 else torch.uint8
    rows: list[list[Tensor]] = []
    for piece in (x.view(word) for x in flat):
        if rows and _continues(rows[-1], piece):
            rows[-1].append(piece)
        else:
            rows.append([piece])
    parts = []
    for first, *rest in rows:
        gap = int(rest[0].storage_offset() - first.storage_offset()) if rest else first.shape[1]
        shape = len(first), 1 + len(rest), first.shape[1]
        parts.append(first.as_strided(shape, (first.stride(0), gap, 1)))
    return parts


def _continues(row: list[Tensor], piece: Tensor) -> bool:
    alike = {(x.untyped_storage().data_ptr(), x.shape, x.stride()) for x in (row[0], piece)}
    gap = piece.data_ptr() - row[-1].data_ptr()
    even = len(row) == 1 or gap == row[1].data_ptr() - row[0].data_ptr()
    return len(alike) == 1 and gap > 0 and even

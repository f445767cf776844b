"""Connectors: how cached work leaves a device and comes back, beside the steps that it runs."""

from collections.abc import Iterable
from concurrent.futures import Future
from dataclasses import dataclass, field
from typing import NamedTuple

from msgspec import Struct

from headrace.protocol.request import Media, Request

STATE = -1
"""The kind of a saved recurrent state. A page's kind is the index of its group of layers."""

Name = tuple[int, bytes]
"""A block's kind, and its key in the prefix cache. Blocks of one name have the same content."""


class Block(NamedTuple):
    """A full page or a saved state, at its place on this device."""

    name: Name
    place: int


class Move(NamedTuple):
    """A block's way between the device and host memory."""

    kind: int
    place: int
    row: int


class Format(Struct, frozen=True):
    """What an engine's blocks are like, as rows of bytes, and the model that computes them."""

    page_bytes: int  # a group with fewer layers than the rest leaves the end of its rows unused
    state_bytes: int
    model_impl: str
    dtype: str
    max_length: int
    pools: bool
    layout: str = ""  # of a row

    def width(self, kind: int) -> int:
        return self.state_bytes if kind == STATE else self.page_bytes


@dataclass(eq=False)
class Transfer:
    """Its blocks are held for it until `work` is done. Only a device's fault raises there."""

    work: Future[None] = field(default_factory=Future)
    arrived: list[Block] = field(default_factory=list)  # of a fetch, those that came whole
    encodings: list[object] = field(default_factory=list)  # the runner finds them while these live
    failed: bool = False

    def cancel(self) -> None:
        """Ask it to end soon."""


class Connector:
    """A place that has blocks or encodings, or wants them. No method may wait."""

    def serves(self, request: Request, tokens: int) -> bool:
        """Whether to fetch for a request that would otherwise compute so many tokens."""
        return False

    def holds(self, name: Name) -> bool:
        return False

    def fetch(self, request: Request, blocks: list[Block]) -> Transfer:
        """Fill blocks that it holds."""
        raise NotImplementedError

    def encodes(self, request: Request, item: Media) -> bool:
        """Whether to ask it for the encoding of a picture."""
        return False

    def encode(self, request: Request, items: list[Media]) -> Transfer:
        raise NotImplementedError

    def keep(self, request: Request, blocks: list[Block]) -> Transfer | None:
        """Read those that it wants of the blocks that a request has computed or found."""
        return None

    def touch(self, names: Iterable[Name]) -> None:
        """These have been used, in this order."""

    def forget(self, names: Iterable[Name]) -> None:
        """These may be corrupt."""


class Traffic(Struct, frozen=True, array_like=True):
    """What connectors have done since the engine's start."""

    tokens: int = 0  # that were fetched in place of being computed
    encodings: int = 0
    failures: int = 0

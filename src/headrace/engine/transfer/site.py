"""What connectors know of the device, or the ranks, that an engine runs on."""

from typing import NamedTuple, Protocol

from torch import Tensor

from headrace.protocol.messages import Ready
from headrace.protocol.transfer import Format, Move
from headrace.runner.runner import Runner


class Mover(Protocol):
    """See `Blocks`, which is one."""

    format: Format

    def host_memory(self, size: int) -> Tensor: ...

    def read(self, moves: list[Move], host: Tensor) -> None: ...

    def write(self, moves: list[Move], host: Tensor) -> None: ...

    def reserve(self, pages: int, states: int) -> None: ...

    def save(self, moves: list[Move]) -> None: ...

    def restore(self, moves: list[Move]) -> None: ...


class Site(NamedTuple):
    ready: Ready
    mover: Mover
    runner: Runner | None  # unless the model is split. Encodings move only with one

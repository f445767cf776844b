"""What a module that has been cut for one rank says, as `kept`, of the whole that it was."""

from typing import NamedTuple


class Kept(NamedTuple):
    outputs: int
    inputs: int
    rows: slice | list[int] = slice(None)
    columns: slice = slice(None)


class KeptExperts(NamedTuple):
    experts: int
    inner: int
    held: slice = slice(None)
    part: slice = slice(None)  # of the inner width

"""What a grammar library must provide."""

from collections.abc import Sequence
from typing import Any, Protocol, Self

import numpy as np
import numpy.typing as npt

Mask = npt.NDArray[np.uint8]


class Matcher(Protocol):
    def copy(self) -> Self:
        """One that has read the same, and goes its own way from here."""

    def read(self, token: int) -> None: ...

    def ending(self) -> str | None:
        """As of the last mask: None if text may follow, "" if only the end may, or else a fault."""


class Backend(Protocol):
    def compile(self, grammar: str) -> Matcher: ...

    def fill(self, matchers: Sequence[tuple[Any, int]], masks: Mask) -> None:
        """Write the mask of each of its own matchers to the row given with it."""

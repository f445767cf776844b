"""The messages between an engine and its grammar processes."""

import re

from msgspec import Struct

from headrace.protocol.request import Constraint

JSON_WHITESPACE = r"\x20|\n[\x20\t]{0,24}"
"""Room for either usual layout, and none for a model to pad its answer for ever."""

FREE = 0
"""The shared mask that allows every token. Those that `Fill` asks for come after it."""


def mask_bytes(vocab_size: int) -> int:
    """A mask has a bit for each token, in whole 32-bit words."""
    return -(-vocab_size // 32) * 4


def xgrammar_fault(error: Exception) -> str:
    """Its message, less the time and the place in xgrammar's source."""
    return re.sub(r"^\[[\d:]+\] \S+ ", "", str(error))


class Compile(Struct, tag=True):
    constraints: dict[int, Constraint]  # by request id


class Fill(Struct, tag=True):
    """Take in each request's new tokens, and write the mask for its next one."""

    tokens: dict[int, list[int]]
    drafts: dict[int, list[int]] = {}  # for none or all of them; their masks follow the others
    first: int = FREE + 1  # the row of the shared masks from which they are written, in order
    watch: float = 0  # seconds for which each side may await the other without sleeping


class Forget(Struct, tag=True):
    ids: list[int]


class Listening(Struct, tag=True):
    """The process has read the vocabulary."""


class Compiled(Struct, tag=True):
    ids: list[int]  # requests that came together with one grammar, and so may start together
    error: str | None = None


class Filled(Struct, tag=True):
    complete: list[int]  # requests whose grammar allows nothing but their end
    errors: dict[int, str]
    walked: dict[int, list[bool]] = {}  # for each draft token that got a mask: is it complete there


Order = Compile | Fill | Forget
Notice = Listening | Compiled | Filled

"""What the scheduler and the runner agree on about drafts.

A draft is tokens that stand in a slot past its length. A *verifying* step computes them behind each
row's last token, and keeps those that the model would have drawn itself.
"""

from msgspec import Struct

from headrace.config.speculation import Speculation

MOST_VERIFIED = 512
"""Tokens in a verifying step. Each needs logits, and past this many no device has time to spare."""


class Drafting(Struct, frozen=True):
    """The verifying steps that the runner has memory for."""

    settings: Speculation
    most_drafts: int  # in a row
    most_rows: int
    most_tokens: int
    reach: int = 0  # a drafter writes its own cache this far past a row's last token, at least
    free_tokens: int = 8  # until it is measured: this many cost as much as an empty step


class Guess(Struct, array_like=True, gc=False):
    """Tokens for a slot from position `first` on. The device skips those that it already has."""

    slot: int
    first: int
    tokens: list[int]


class Acceptance(Struct, array_like=True, frozen=True):
    """Counted from the engine's start."""

    drafts: int = 0  # rows that had any
    drafted: int = 0  # tokens
    accepted: tuple[int, ...] = ()  # tokens, by their place in a draft

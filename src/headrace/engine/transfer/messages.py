"""What crosses a link. A caller makes one call on it, and reads the answers."""

from typing import Annotated

from msgspec import Meta, Struct

from headrace.protocol.request import Media
from headrace.protocol.transfer import Name


class Hello(Struct, tag=True):
    """Each side's first message. Nothing follows unless the two are equal."""

    identity: dict[str, str]


class Call(Struct):
    seconds: Annotated[float, Meta(gt=0, le=3600)]  # after which the caller gives up
    cache_salt: str
    media: list[Media]


class Prefill(Call, tag=True):
    """Compute a prompt, and send the `wanted` blocks as they come to be."""

    prompt: list[int]
    priority: int
    wanted: list[Name]
    ticket: bytes  # by which an `Assist` names this call


class Assist(Struct, tag=True):
    """Send some of the blocks of a `Prefill` that has begun to be answered on another link."""

    ticket: bytes


class Encode(Call, tag=True):
    """Send an encoding of each item, in order."""


class Computed(Struct, tag=True):
    """The payload is a row for each. They are all pages or all states."""

    names: Annotated[list[Name], Meta(min_length=1)]


class Encoded(Struct, tag=True):
    """The payload is a row of `width` numbers for each of the item's tokens."""

    width: Annotated[int, Meta(ge=1)]


class End(Struct, tag=True):
    """Nothing more will come on this link."""

    refusal: str | None = None


Question = Hello | Prefill | Assist | Encode
Answer = Hello | Computed | Encoded | End

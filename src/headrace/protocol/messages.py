"""The messages between a front end and its engine process."""

from collections.abc import Callable
from typing import Self

from msgspec import Struct
from msgspec.structs import replace

from headrace.config.engine import EngineConfig
from headrace.protocol.array import Array
from headrace.protocol.cache import Capacity
from headrace.protocol.lora import Adaptable
from headrace.protocol.request import Media, Request, Update
from headrace.protocol.speculation import Acceptance
from headrace.protocol.timing import Steps
from headrace.protocol.transfer import Traffic


class Start(Struct, tag=True):
    """The first command. `folder` holds the model's configuration files."""

    config: EngineConfig
    folder: str
    replica: int = 0


class Vocabulary(Struct, tag=True):
    """What grammars need to know of the tokenizer. It comes before any constrained request."""

    tokenizer: bytes  # as in tokenizer.json
    size: int
    end_tokens: list[int]


class Submit(Struct, tag=True):
    """The items of `requests` are empty, so that one that many share crosses, and is held, once."""

    requests: list[Request]
    inputs: dict[bytes, dict[str, Array]] = {}  # by the item's key

    @classmethod
    def pack(cls, requests: list[Request]) -> Self:
        inputs = {item.key: item.inputs for request in requests for item in request.media}
        return cls(_with_inputs(requests, lambda item: {}), inputs)

    def unpack(self) -> list[Request]:
        return _with_inputs(self.requests, lambda item: self.inputs[item.key])


def _with_inputs(
    requests: list[Request], inputs: Callable[[Media], dict[str, Array]]
) -> list[Request]:
    return [
        replace(r, media=tuple(replace(i, inputs=inputs(i)) for i in r.media)) if r.media else r
        for r in requests
    ]


class Abort(Struct, tag=True):
    ids: list[int]


class Ready(Struct, tag=True):
    """The answer to `Start`."""

    capacity: Capacity
    vocab_size: int
    takes_images: bool = False
    adaptable: tuple[Adaptable, ...] = ()
    on_cpu: bool = False


class Failed(Struct, tag=True):
    """The engine's last words."""

    message: str


class Load(Struct, array_like=True):
    """How busy the engine is. From `preemptions` on, it counts from its start."""

    running: int = 0
    waiting: int = 0
    pages_in_use: int = 0
    preemptions: int = 0
    prefix_queries: int = 0  # prompt tokens looked up in the prefix cache
    prefix_hits: int = 0
    acceptance: Acceptance | None = None  # of drafts
    traffic: Traffic | None = None  # of connectors
    steps: Steps = Steps()


class Progress(Struct, tag=True):
    updates: list[Update]
    load: Load


Command = Start | Vocabulary | Submit | Abort
Report = Ready | Failed | Progress

"""The messages between an executor and its workers."""

from msgspec import Struct

from headrace.config.engine import EngineConfig
from headrace.engine.loading import Loaded
from headrace.engine.transfer.ranks import Copied, Copy
from headrace.platforms.collectives import Seat, Venue
from headrace.protocol.array import Array
from headrace.protocol.lora import AdapterLoad
from headrace.protocol.messages import Failed
from headrace.protocol.step import StepPlan, StepResult


class Join(Struct, tag=True):
    """Load a part of a model, in place of any before it. The answer is `Loaded`."""

    config: EngineConfig
    folder: str
    seat: Seat
    venue: Venue


class Launch(Struct, tag=True):
    """Every rank gets every plan."""

    plan: StepPlan
    sampled: list[tuple[int, int, int]]  # (slot, position, token), for the early stages


class Sample(Struct, tag=True):
    """The second half of the step last launched. One rank answers, with `Stepped`."""

    masks: tuple[Array, Array, set[int], list[int] | None] | None


class Drafts(Struct, tag=True):
    """Asks for the drafts of the step last launched, and is also the answer that holds them."""

    by_row: dict[int, list[int]] = {}


class Stepped(Struct, tag=True):
    result: StepResult


class ReadAdapter(Struct, tag=True):
    """Every rank answers, with `AdapterRead`, whenever it is done."""

    load: AdapterLoad


class AdapterRead(Struct, tag=True):
    place: int
    fault: str | None


Order = Join | Launch | Drafts | Sample | ReadAdapter | Copy
Answer = Loaded | Drafts | Stepped | AdapterRead | Copied | Failed

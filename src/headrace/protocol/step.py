"""One step, as the scheduler plans it and as the runner reports it.

A running request lives in a *slot*. The device keeps each slot's tokens, lengths and page table,
so a plan carries only what changed, and can be made before the previous step's tokens are known.
"""

from msgspec import Struct, field

from headrace.protocol.array import Array
from headrace.protocol.lora import AdapterLoad
from headrace.protocol.request import Request, Score
from headrace.protocol.speculation import Guess

NO_TOKEN = -1
"""Sampled in place of a token where the logits were not numbers or left nothing to choose."""


class Admission(Struct):
    """A request takes a slot, for the first time or after a preemption."""

    slot: int
    request: Request
    generated: list[int]  # what it had produced before it was preempted
    computed: int  # tokens that its cached pages already hold
    adapter_place: int = -1


class PageGrant(Struct):
    """Entries to write into a slot's page table for one group of layers, from index `first` on."""

    slot: int
    first: int
    pages: list[int]
    group: int = 0


class StateCopy(Struct):
    """Recurrent state moves between a slot and one of the places that keep it for later."""

    slot: int
    saved: int


class Scoring(Struct):
    """Report prompt logprobs for the tokens at positions `first` to `last`, both included."""

    row: int
    first: int
    last: int


class StepPlan(Struct):
    """Row i computes the next `counts[i]` tokens of the request in `slots[i]`."""

    slots: list[int] = field(default_factory=list)
    counts: list[int] = field(default_factory=list)
    starts: list[int] = field(default_factory=list)  # upper bounds; exact within the prompt
    admissions: list[Admission] = field(default_factory=list)
    grants: list[PageGrant] = field(default_factory=list)
    scorings: list[Scoring] = field(default_factory=list)
    restores: list[StateCopy] = field(default_factory=list)  # before the forward pass
    saves: list[StateCopy] = field(default_factory=list)  # after it
    vacated: list[int] = field(default_factory=list)  # slots left since the last plan
    # The rows that will produce a token under a grammar, with their requests' ids.
    constrained: dict[int, int] = field(default_factory=dict)
    verifies: bool = False  # each row is its request's last token, and then any drafts
    guesses: list[Guess] = field(default_factory=list)  # the drafts, unless the device makes them
    adapter_loads: list[AdapterLoad] = field(default_factory=list)  # each has been read


class StepResult(Struct):
    """What each row produced. A row that ends short of its request's last token produces none."""

    tokens: list[list[int]]
    scores: dict[int, list[Score]] = field(default_factory=dict)  # by row
    prompt_scores: dict[int, list[Score]] = field(default_factory=dict)
    pooled: dict[int, Array] = field(default_factory=dict)  # in place of a token
    failures: dict[int, str] = field(default_factory=dict)  # why these rows computed nothing of use

"""The scheduler's record of one request."""

import time
from array import array
from hashlib import sha256
from typing import TYPE_CHECKING

from headrace.protocol.request import FinishReason, Media, PackedScores, Request
from headrace.protocol.step import NO_TOKEN
from headrace.protocol.transfer import Connector, Transfer

if TYPE_CHECKING:
    from headrace.scheduling.cache import Refusal
    from headrace.scheduling.lanes import Lane


class Sequence:
    """A request has tokens and a count of those computed; steps close the gap between the two.

    `tokens` is what confirmed steps have produced. `length` and `planned` also count the steps in
    flight, so they are upper bounds on what the device holds.
    """

    lane: "Lane"

    def __init__(self, request: Request, arrival: int) -> None:
        self.request = request
        self.rank = (request.priority, arrival)
        self.tokens = array("i", request.prompt)
        self.tokens.extend(request.answered)
        self.length = len(self.tokens)
        self.final_length = len(request.prompt) + request.max_tokens
        self.planned = 0
        self.in_flight = 0  # steps launched and not yet confirmed
        self.finished = False
        self.arrived = self.seated = time.monotonic()  # the second, once it first has a slot
        # Its length when it last made way for another tenant, which it must pass to do so again.
        self.yielded_at = 0
        self.refusal: Refusal | None = None

        self.slot: int | None = None
        self.pages: list[list[int]] = []  # by group, from the group's `passed` on
        self.passed: list[int] = []  # by group, the leading pages that its window has left behind
        self.room = 0  # every group has pages up to this position
        self.published = 0  # leading pages already offered to the prefix cache
        self.offered = 0  # and to connectors
        self.fetched: dict[tuple[Connector, str], Transfer] = {}  # each is tried once
        self.cached_tokens: int | None = None  # found in the prefix cache at first admission
        self.stops: list[int] = []  # in order, where its recurrent state is yet to be saved
        self.passing_state: bytes | None = None  # the key of one that the next will replace
        self.unencoded: list[Media] = []  # since it took its slot

        # The position of the first prompt token whose logprob is still to be planned.
        self.unscored = self.length if request.prompt_logprobs is None else 1
        self.prompt_scores = PackedScores()
        # No text begins with 0xFF, so no salt can stand for an adapter.
        adapter = b"\xff" + request.adapter.key if request.adapter else b""
        self._keys = [sha256(adapter + request.cache_salt.encode()).digest()]

    def __lt__(self, other: "Sequence") -> bool:
        if self.request.tenant == other.request.tenant:
            return self.rank < other.rank
        return (self.lane.standing, self.rank[1]) < (other.lane.standing, other.rank[1])

    @property
    def generated(self) -> int:
        return len(self.tokens) - len(self.request.prompt)

    @property
    def scope(self) -> bytes:
        """Requests may share what they have computed or written only if this is the same."""
        return self._keys[0]

    @property
    def reusable(self) -> int:
        """How many leading tokens may come from the cache: those whose logits nobody needs."""
        if self.request.pooling and self.request.pooling.every_token:
            return 0
        if self.unscored < len(self.request.prompt):
            return self.unscored - 1
        return len(self.tokens) - 1

    def page_key(self, index: int, page_size: int) -> bytes:
        """A SHA-256 chain over the adapter, the salt, and all up to the end of page `index`."""
        while (known := len(self._keys) - 1) <= index:
            start, stop = known * page_size, (known + 1) * page_size
            chain = sha256(self._keys[-1] + self.tokens[start:stop].tobytes())
            for item in self.request.media:
                if start <= item.start < stop:
                    chain.update(b"%d %d %d " % (item.start, item.stop, len(item.key)) + item.key)
            self._keys.append(chain.digest())
        return self._keys[index + 1]

    def cut_before(self, position: int) -> int:
        """The last place up to `position` where one step may end and another begin."""
        for item in self.request.media:
            if item.whole and item.start < position < item.stop:
                return item.start
        return position

    def is_passing(self, position: int) -> bool:
        """Whether the state at `position` is worth keeping only until there is a later one."""
        return position not in self.stops and position != len(self.request.prompt)

    def extend(self, tokens: list[int]) -> tuple[list[int], FinishReason | None]:
        """Append sampled tokens up to the first that ends the request. Returns those kept."""
        for index, token in enumerate(tokens):
            if token == NO_TOKEN:
                return tokens[:index], "error"
            self.tokens.append(token)
            if token in self.request.stop_token_ids:
                return tokens[: index + 1], "stop"
            if len(self.tokens) == self.final_length:
                return tokens[: index + 1], "length"
        return tokens, None

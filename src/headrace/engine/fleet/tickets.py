"""The open requests, with enough of each to resume it elsewhere, and which of them kill engines.

A request resumes from its tokens, so one that brought an engine down does so again before it yields
another. A request that is running at two deaths, with no token between them, is a *suspect*.
Suspects go back one at a time, each for a short *trial*. If the engine dies in it, that one fails.
"""

import time
from collections import Counter, deque
from collections.abc import Iterable
from dataclasses import dataclass, field
from operator import attrgetter

from msgspec.structs import replace

from headrace.config.engine import EngineConfig
from headrace.config.speculation import MOST_DRAFTS, read_speculation
from headrace.protocol.request import Request

# A request that seems to be queued may have passed those before it, so it takes some blame too.
BLAME_IF_RUNNING, BLAME_IF_QUEUED, BLAME_TO_SUSPECT = 2, 1, 4
# Clients repeat a request that has failed, and each time it would cost three engines.
BARRED_REQUESTS, BARRED_SECONDS = 32, 600


@dataclass(eq=False, slots=True)
class Ticket:
    request: Request
    tokens: list[int] = field(default_factory=list)  # that have been passed on
    replica: int | None = None
    blame: int = 0  # for deaths in a row, with no token between them
    shortened: bool = False  # its engine was asked for only a trial's tokens
    _tokens_at_death: int = 0

    @property
    def rank(self) -> tuple[int, int]:
        """As in the scheduler, among one tenant's requests."""
        return self.request.priority, self.request.id

    @property
    def suspect(self) -> bool:
        return self.blame >= BLAME_TO_SUSPECT and len(self.tokens) == self._tokens_at_death

    def witness_death(self, blame: int) -> None:
        self.blame = blame if len(self.tokens) > self._tokens_at_death else self.blame + blame
        self._tokens_at_death = len(self.tokens)

    def remainder(self) -> Request:
        """What an engine is to be asked for."""
        if not self.tokens:
            return self.request
        return replace(self.request, answered=tuple(self.tokens), prompt_logprobs=None)


def share_blame(stranded: Iterable[Ticket], slots: int) -> None:
    """For the death of an engine with that many slots, of which any tenant may have had all."""
    places = Counter[str]()
    for ticket in sorted(stranded, key=attrgetter("rank")):
        places[tenant := ticket.request.tenant] += 1
        ticket.witness_death(BLAME_IF_RUNNING if places[tenant] <= slots else BLAME_IF_QUEUED)


def trial_tokens(config: EngineConfig) -> int:
    """All that an engine may be computing before it confirms a token: any of it may be fatal."""
    speculation = read_speculation(config)
    drafts = speculation.num_speculative_tokens if speculation else 0
    if speculation and speculation.method == "dflash":  # only the engine knows its head's block
        drafts = MOST_DRAFTS
    return (config.pipeline_parallel_size + 1) * (1 + drafts)


class Barred:
    """Requests that have lately killed engines, under any id and seed."""

    def __init__(self) -> None:
        self._until = deque[tuple[float, Request]](maxlen=BARRED_REQUESTS)

    def add(self, request: Request) -> None:
        self._until.append((time.monotonic() + BARRED_SECONDS, _essence(request)))

    def __contains__(self, request: Request) -> bool:
        while self._until and self._until[0][0] < time.monotonic():
            self._until.popleft()
        return any(
            request.prompt == barred.prompt and _essence(request) == barred
            for _, barred in self._until
        )


def _essence(request: Request) -> Request:
    media = tuple(replace(item, inputs={}) for item in request.media)
    return replace(request, id=0, sampling=replace(request.sampling, seed=0), media=media)

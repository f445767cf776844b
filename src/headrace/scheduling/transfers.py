"""The scheduler's side of connectors: what to fetch before a request is seated, and what to offer.

A fetch only fills the prefix cache. Its request stands aside meanwhile, and then queues again in
its old place like any other, to compute whatever the cache lacks. So a failure needs no handling.
"""

from collections.abc import Iterable, Iterator
from concurrent.futures import FIRST_COMPLETED, wait
from enum import Enum, auto
from typing import NamedTuple

from msgspec.structs import replace

from headrace.protocol.cache import Capacity
from headrace.protocol.step import StepPlan
from headrace.protocol.transfer import STATE, Block, Connector, Name, Traffic, Transfer
from headrace.scheduling.cache import Cache, Hit
from headrace.scheduling.pages import PagePool
from headrace.scheduling.sequence import Sequence

PATIENCE = 0.002  # seconds to wait for a transfer when there is nothing else to do
ANSWER_RUN = 256  # an answer's tokens are offered this many at a time, to keep copies few


class Turn(Enum):
    SEAT = auto()  # there is nothing to fetch
    ASIDE = auto()  # until `collect` gives it back
    WAIT = auto()  # at the head of the queue: as many fetches are under way as requests could run


class Fetch(NamedTuple):
    sequences: list[Sequence]  # the one that it is for, and then those that need the same
    held: list[Block]
    usable: int  # pages that the first could have resumed after without it


class Transfers:
    def __init__(self, capacity: Capacity, cache: Cache, connectors: list[Connector]) -> None:
        """`connectors` are asked in order."""
        self._cache, self._connectors = cache, connectors
        self._size, self._groups = capacity.page_size, capacity.groups
        self._kinds = [*range(len(self._groups)), *[STATE] * cache.saves_states]
        self._most_fetches = capacity.max_num_seqs
        self._fetches: dict[Transfer, Fetch] = {}
        self._coming: dict[Name, Fetch] = {}
        self.saves: dict[Transfer, list[Block]] = {}
        self.traffic = Traffic()

    @property
    def active(self) -> bool:
        return bool(self._fetches or self.saves)

    def wait(self) -> None:
        wait([each.work for each in (*self._fetches, *self.saves)], PATIENCE, FIRST_COMPLETED)

    def collect(self) -> list[Sequence]:
        """Take in the transfers that have ended. Returns the requests to queue again."""
        ended = [transfer for transfer in self._fetches if transfer.work.done()]
        for transfer in [each for each in self.saves if each.work.done()]:
            transfer.work.result()  # before any fetch that may have read what it wrote
            self._release(self.saves.pop(transfer))
        back = [sequence for transfer in ended for sequence in self._land(transfer)]
        for transfer, fetch in self._fetches.items():
            if all(sequence.finished for sequence in fetch.sequences):
                transfer.cancel()
        return back

    def fetch(self, sequence: Sequence, hit: Hit, plans: Iterable[StepPlan]) -> Turn:
        """See if more can be had for the first in the queue. `plans` are those not confirmed."""
        full = len(self._fetches) >= self._most_fetches
        request, start = sequence.request, hit.usable * self._size
        for connector in self._connectors:
            if (connector, "blocks") in sequence.fetched:
                continue
            if not connector.serves(request, hit.wanted * self._size - start):
                continue
            pages = self._reach(sequence, hit, connector)
            if pages <= hit.usable or not connector.serves(request, pages * self._size - start):
                continue
            names = [*self._needed(sequence, pages)]
            missing = [name for name in names if not self._is_here(name)]
            if other := self._coming.get(missing[0]):
                other.sequences.append(sequence)
                return Turn.ASIDE
            if full:
                return Turn.WAIT
            if not (taken := self._take(sequence, pages, names, plans)):
                return Turn.SEAT  # which makes way for it, or has it wait for pages
            held, fresh = taken
            if sequence.generated:  # it was preempted
                request = replace(request, prompt=sequence.tokens.tolist())
            transfer = sequence.fetched[connector, "blocks"] = connector.fetch(request, fresh)
            self._fetches[transfer] = fetch = Fetch([sequence], held, hit.usable)
            self._coming |= dict.fromkeys(missing, fetch)
            return Turn.ASIDE
        for connector in self._connectors:
            items = [i for i in request.media if i.stop > start and connector.encodes(request, i)]
            if items and (connector, "encodings") not in sequence.fetched:
                if full:
                    return Turn.WAIT
                transfer = connector.encode(request, items)
                sequence.fetched[connector, "encodings"] = transfer
                self._fetches[transfer] = Fetch([sequence], [], hit.usable)
                return Turn.ASIDE
        return Turn.SEAT

    def follow(self, sequence: Sequence) -> None:
        """A step has published a request's pages."""
        new = (sequence.published - sequence.offered) * self._size
        if new > 0 and (new >= ANSWER_RUN or not sequence.generated):
            self._offer(sequence)

    def leave(self, sequence: Sequence) -> None:
        """A request gives up its pages. If it was preempted, it may fetch them back."""
        self._offer(sequence)
        # Last page first, so that a prefix is dropped from its end.
        names = [*self._names(sequence, 0, sequence.published)][::-1]
        for connector in self._connectors:
            connector.touch(names)
        sequence.offered = 0
        sequence.fetched.clear()

    def withdraw(self, sequence: Sequence) -> None:
        for connector in self._connectors:
            connector.forget(self._names(sequence, 0, sequence.published))

    def _offer(self, sequence: Sequence) -> None:
        blocks = self._find(self._names(sequence, sequence.offered, sequence.published))
        sequence.offered = sequence.published
        for connector in self._connectors if blocks else ():
            if transfer := connector.keep(sequence.request, blocks):
                self._hold(blocks)
                self.saves[transfer] = blocks

    def _land(self, transfer: Transfer) -> list[Sequence]:
        transfer.work.result()
        fetch = self._fetches.pop(transfer)
        for (kind, key), place in transfer.arrived:
            self._pool(kind).publish(place, key)
        for block in fetch.held:
            if self._coming.get(block.name) is fetch:
                del self._coming[block.name]
        self._release(fetch.held)
        gained = max(0, self._cache.look_up(fetch.sequences[0]).usable - fetch.usable)
        self.traffic = Traffic(
            self.traffic.tokens + (gained * self._size if transfer.arrived else 0),
            self.traffic.encodings + len(transfer.encodings),
            self.traffic.failures + transfer.failed,
        )
        return fetch.sequences

    def _reach(self, sequence: Sequence, hit: Hit, connector: Connector) -> int:
        """After how many pages a request could resume, with what the connector holds."""

        def first_lacking(kind: int, first: int, stop: int) -> int:
            names = ((index, self._name(sequence, kind, index)) for index in range(first, stop))
            lacking = (i for i, name in names if not (connector.holds(name) or self._is_here(name)))
            return next(lacking, stop)

        pages = hit.wanted
        rewinding = [k for k in self._kinds if k == STATE or self._groups[k].window]
        for kind in set(self._kinds).difference(rewinding):
            pages = first_lacking(kind, hit.usable, pages)
        while pages > hit.usable:
            ends = (first_lacking(kind, self._first(kind, pages), pages) for kind in rewinding)
            cut = sequence.cut_before(pages * self._size) // self._size
            if (lower := min([cut, *ends])) == pages:
                break
            pages = lower
        return pages

    def _take(
        self, sequence: Sequence, pages: int, names: list[Name], plans: Iterable[StepPlan]
    ) -> tuple[list[Block], list[Block]] | None:
        """Hold a block for each name, or none. Returns them all, and those to be filled."""
        found = self._find(names)
        places = dict(found)
        missing = [name for name in names if name not in places]
        fresh = [name for name in missing if name[0] != STATE]
        rest = sum(not g.window for g in self._groups) * (-(-sequence.length // self._size) - pages)
        shared = [place for (kind, _), place in found if kind != STATE]
        if (taken := self._cache.pool.take(len(fresh), shared, spare=rest)) is None:
            return None
        places |= zip(fresh, taken[len(shared) :], strict=True)
        if self._cache.saves_states and names[-1] in places:
            self._cache.states.take(0, [places[names[-1]]])
        elif self._cache.saves_states:
            # Nothing holds a state that a step is to restore, and a fetch does not wait its turn.
            restoring = [*{copy.saved for plan in plans for copy in plan.restores}]
            if (saved := self._cache.states.take(1, restoring)) is None:
                self._cache.pool.release(taken)
                return None
            self._cache.states.release(restoring)
            places[names[-1]] = saved[-1]
        return [Block(n, places[n]) for n in names], [Block(n, places[n]) for n in missing]

    def _needed(self, sequence: Sequence, pages: int) -> Iterator[Name]:
        """What it takes to resume after so many pages, in order of position. A state is last."""
        firsts = [(kind, self._first(kind, pages)) for kind in self._kinds]
        for index in range(pages):
            yield from (self._name(sequence, k, index) for k, first in firsts if first <= index)

    def _names(self, sequence: Sequence, first: int, stop: int) -> Iterator[Name]:
        return (self._name(sequence, kind, i) for i in range(first, stop) for kind in self._kinds)

    def _name(self, sequence: Sequence, kind: int, index: int) -> Name:
        return kind, sequence.page_key(index, self._size) + bytes(max(0, kind))

    def _first(self, kind: int, pages: int) -> int:
        if kind == STATE:
            return pages - 1
        return self._groups[kind].oldest_read(pages * self._size) // self._size

    def _pool(self, kind: int) -> PagePool:
        return self._cache.states if kind == STATE else self._cache.pool

    def _is_here(self, name: Name) -> bool:
        return name[1] in self._pool(name[0])

    def _find(self, names: Iterable[Name]) -> list[Block]:
        return [Block(n, place) for n in names for place in self._pool(n[0]).find([n[1]])]

    def _hold(self, blocks: list[Block]) -> None:
        for (kind, _), place in blocks:
            self._pool(kind).take(0, [place])

    def _release(self, blocks: list[Block]) -> None:
        self._cache.pool.release([place for (kind, _), place in blocks if kind != STATE])
        self._cache.states.release([place for (kind, _), place in blocks if kind == STATE])

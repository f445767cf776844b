"""Which LoRA adapter has each of the device's places, and which requests wait for one.

A request whose adapter is being read, or has no place, is *parked*, and others pass it. So that it
does not starve, it closes one place: no request that arrives from then on may use the adapter
there. That place therefore comes free, and the first in the queue takes it.
"""

import heapq
from collections.abc import Callable
from concurrent.futures import FIRST_COMPLETED, Future, wait
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from headrace.protocol.lora import Adapter, AdapterLoad
from headrace.protocol.step import StepPlan
from headrace.scheduling.sequence import Sequence

PATIENCE = 0.005  # seconds to wait for a read when there is nothing else to do


@dataclass(eq=False)
class Place:
    index: int
    adapter: Adapter | None = None
    read: Future[Any] | None = None  # until a plan has sent the adapter to the device
    reading: bool = False
    failed: bool = False
    users: set[Sequence] = field(default_factory=set)

    @property
    def free(self) -> bool:
        return not self.users and not self.reading


class Closure(NamedTuple):
    place: Place
    claimant: Sequence
    last_arrival: int  # that may still use the place


class Places:
    def __init__(self, count: int, read: Callable[[AdapterLoad], Future[Any]]) -> None:
        """`read` starts to bring an adapter into host memory."""
        self._places = [Place(index) for index in range(count)]  # least recently used first
        self._by_key: dict[bytes, Place] = {}
        self._read = read
        self._parked: dict[bytes, list[Sequence]] = {}  # a heap for each adapter
        self._changed = False  # a parked request may have a way in
        self._closures: dict[bytes, Closure] = {}  # by the adapter that is waited for
        self.last_arrival = 0

    def unpark(self, idle: bool) -> list[Sequence]:
        """The requests to queue again."""
        if reading := {place.read: place for place in self._places if place.reading and place.read}:
            patience = PATIENCE if idle and not self._changed else 0
            for read in wait(reading, patience, FIRST_COMPLETED).done:
                reading[read].reading, self._changed = False, True
        for key, closure in [*self._closures.items()]:
            if closure.claimant.finished:
                del self._closures[key]
                self._changed = True
        if not (self._parked and (self._changed or any(place.free for place in self._places))):
            return []
        # The queue may be long, and no more adapters than there are places could come in.
        absent = (key for key in self._parked if key not in self._by_key)
        keys = heapq.nsmallest(len(self._places), absent, key=self._first_for)
        keys += [key for key, place in self._by_key.items() if not place.reading]
        self._changed = False
        return [sequence for key in keys for sequence in self._parked.pop(key, ())]

    def park(self, sequence: Sequence) -> bool:
        """Take the first in the queue aside, unless it can be seated as far as adapters go."""
        if (adapter := sequence.request.adapter) is None:
            return False
        place = self._by_key.get(adapter.key) or self._claim(adapter)
        if place is None:
            self._close_for(sequence, adapter)
        elif not place.reading and not self._is_closed(place, sequence):
            return False
        heapq.heappush(self._parked.setdefault(adapter.key, []), sequence)
        return True

    def seat(self, sequence: Sequence, plan: StepPlan) -> int:
        """Returns the place of its adapter, or -1."""
        if (adapter := sequence.request.adapter) is None:
            return -1
        place = self._by_key[adapter.key]
        place.users.add(sequence)
        if place.read is not None:
            error = place.read.exception()
            fault = None if error is None else str(error)
            plan.adapter_loads.append(AdapterLoad(place.index, adapter, fault))
            place.failed, place.read = error is not None, None
        return place.index

    def release(self, sequence: Sequence) -> None:
        if (adapter := sequence.request.adapter) is None:
            return
        place = self._by_key[adapter.key]
        place.users.remove(sequence)
        if not place.users:
            self._places.remove(place)
            self._places.append(place)
            if place.failed:  # the next request may find it mended
                del self._by_key[adapter.key]
                place.adapter = None
            self._changed = True

    def _first_for(self, key: bytes) -> Sequence:
        """Tenants change their order as they are served, which may bury a claimant in its heap."""
        first, closure = self._parked[key][0], self._closures.get(key)
        return min(first, closure.claimant) if closure else first

    def _claim(self, adapter: Adapter) -> Place | None:
        free = [place for place in self._places if place.free]
        if not free:
            return None
        place = min(free, key=lambda place: place.adapter is not None)
        if place.adapter is not None:
            del self._by_key[place.adapter.key]
        self._by_key[adapter.key] = place
        load = AdapterLoad(place.index, adapter)
        place.adapter, place.read, place.failed = adapter, self._read(load), False
        place.reading = not place.read.done()
        self._closures.pop(adapter.key, None)
        self._changed = True
        return place

    def _close_for(self, sequence: Sequence, adapter: Adapter) -> None:
        """Close the place whose requests have least left to do, among those still open."""
        if adapter.key in self._closures and not sequence < self._closures[adapter.key].claimant:
            return
        taken = {each.place for each in self._closures.values() if each.claimant < sequence}
        if still_open := [place for place in self._places if place not in taken]:
            place = min(still_open, key=_tokens_left)
            self._closures[adapter.key] = Closure(place, sequence, self.last_arrival)

    def _is_closed(self, place: Place, sequence: Sequence) -> bool:
        """A more urgent request than the claimant may still come in, or its tenant's older one.

        So may whoever reaches an unused place first, or adapters could be read in turns for ever.
        """
        return bool(place.users) and any(
            each.place is place
            and each.claimant < sequence
            and (
                sequence.rank[1] > each.last_arrival
                or sequence.request.tenant != each.claimant.request.tenant
            )
            for each in self._closures.values()
        )


def _tokens_left(place: Place) -> int:
    return max((user.final_length - user.length for user in place.users), default=0)

"""Which pages and saved states each request holds, and where a new one may resume.

One pool serves every group of layers. A full group holds a page for every token, and a window group
only those that its next token reads. Recurrent state cannot rewind, so it is copied aside at some
page boundaries. A request resumes at the last boundary for which all of them have what they need.
"""

from collections.abc import Iterator
from typing import NamedTuple

from headrace.protocol.cache import Capacity, Group
from headrace.protocol.step import PageGrant, StateCopy, StepPlan
from headrace.scheduling.pages import PagePool
from headrace.scheduling.sequence import Sequence


class Hit(NamedTuple):
    """What the cache has of a request's leading pages, each as a count of them."""

    usable: int  # it may resume after these
    seen: int  # these have been computed before, though a window or a state may be gone
    wanted: int


class Refusal(NamedTuple):
    """A request that did not fit is asked about at every step, which must not walk its prompt."""

    hit: Hit
    until_freed: int  # it cannot fit before the pool's `freed` is this, unless the hit grows


class Cache:
    def __init__(self, capacity: Capacity, prefix_caching: bool) -> None:
        self.pool = PagePool(capacity.num_pages)
        self.enabled = prefix_caching and capacity.resumes_at_pages and not capacity.whole_prompts
        self.states = PagePool(capacity.saved_states)  # each is counted and keyed as a page is
        self.saves_states = self.enabled and capacity.saved_states > 0
        # Were every running request to leave states as it goes, they would flush all the others.
        self._trailing: set[Sequence] = set()
        self._most_trailing = capacity.saved_states // 2
        self._size, self._groups = capacity.page_size, capacity.groups
        self._step_tokens = capacity.max_num_batched_tokens
        self._full = [index for index, group in enumerate(self._groups) if not group.window]
        self.windows = [index for index, group in enumerate(self._groups) if group.window]

    def look_up(self, sequence: Sequence) -> Hit:
        """While a refusal stands, this is the refused hit, which may since have been evicted."""
        if (refusal := sequence.refusal) and self._stands(sequence, refusal):
            return refusal.hit
        sequence.refusal = None
        seen = wanted = sequence.reusable // self._size if self.enabled else 0
        for group in self._full:
            seen = len(self.pool.find(self._keys(sequence, group, 0, seen)))
        usable = seen
        while usable and (lower := self._resumable_up_to(sequence, usable)) < usable:
            usable = lower
        return Hit(usable, seen if self._full else usable, wanted)

    def is_coming(self, sequence: Sequence, hit: Hit, other: Sequence) -> bool:
        """Whether `other` is computing the first page that `sequence` lacks, or a state for it."""
        if not other.stops and other.published != hit.seen:
            return False
        size = self._size
        ahead = [stop // size - 1 for stop in other.stops if hit.usable < stop // size <= hit.seen]
        if other.published == hit.seen < min(hit.wanted, len(other.tokens) // size):
            ahead.append(hit.seen)
        return any(other.page_key(i, size) == sequence.page_key(i, size) for i in ahead)

    def stops_for(self, sequence: Sequence, hit: Hit) -> list[int]:
        """Where state is worth a step's ending: where a prompt parts from others, and its end."""
        if not self.saves_states:
            return []
        stops = {hit.seen * self._size, (len(sequence.tokens) - 1) // self._size * self._size}
        start = hit.usable * self._size
        return sorted(stop for stop in stops if start < stop == sequence.cut_before(stop))

    def pages_wanted(self, sequence: Sequence, hit: Hit) -> int:
        """About how many `seat` needs, beyond those that it finds cached."""
        rest = sequence.length - hit.usable * self._size
        return sum(group.most_pages(rest, self._step_tokens, self._size) for group in self._groups)

    def seat(self, sequence: Sequence, slot: int, hit: Hit, plan: StepPlan) -> bool:
        """Hold a request's cached prefix and pages for its other tokens, or nothing at all.

        A window group gets those for one step, and takes more as it lets others go. There must be
        room for the most that it will hold, or it would be preempted and seated again in turns.
        """
        if not self._groups:  # an encoder keeps nothing, so it needs no page
            return True
        if sequence.refusal:
            return False
        start = hit.usable * self._size
        passed = [self._first_page(group, start) for group in self._groups]
        ends = [
            min(sequence.length, start + self._step_tokens) if group.window else sequence.length
            for group in self._groups
        ]
        fresh = [-(-end // self._size) - hit.usable for end in ends]
        shared = [
            self.pool.find(self._keys(sequence, group, first, hit.usable))
            for group, first in enumerate(passed)
        ]
        most = sum(
            min(
                group.most_pages(sequence.length, self._step_tokens, self._size),
                -(-sequence.length // self._size) - first,
            )
            for group, first in zip(self._groups, passed, strict=True)
        )
        held = [page for pages in shared for page in pages]
        taken = self.pool.take(sum(fresh), held, spare=max(0, most - len(held) - sum(fresh)))
        if taken is None:
            if not self.windows:  # under a window, a shorter hit may need fewer pages
                lacking = self.pool.shortfall(sum(fresh), held)
                sequence.refusal = Refusal(hit, self.pool.freed + lacking)
            return False
        new = iter(taken[len(held) :])
        for group, pages in enumerate(shared):
            pages += [next(new) for _ in range(fresh[group])]
            plan.grants.append(PageGrant(slot, passed[group], pages.copy(), group))
        sequence.pages, sequence.passed, sequence.published = shared, passed, hit.usable
        sequence.room = (hit.usable + min(fresh)) * self._size
        if self.saves_states and hit.usable:
            # It need not be held: a step restores before it saves, and steps run in order.
            (saved,) = self.states.find([sequence.page_key(hit.usable - 1, self._size)])
            self.states.release(self.states.take(0, [saved]) or [])  # now the most recently used
            plan.restores.append(StateCopy(slot, saved))
        return True

    def grow(self, sequence: Sequence, end: int, plan: StepPlan) -> bool:
        """Take pages for the tokens up to `end`, or none at all."""
        assert sequence.slot is not None
        needed = -(-end // self._size)
        held = [passed + len(p) for passed, p in zip(sequence.passed, sequence.pages, strict=True)]
        if (taken := self.pool.take(sum(max(0, needed - count) for count in held))) is None:
            return False
        for group, count in enumerate(held):
            if count < needed:
                pages, taken = taken[: needed - count], taken[needed - count :]
                plan.grants.append(PageGrant(sequence.slot, count, pages, group))
                sequence.pages[group] += pages
        sequence.room = needed * self._size
        return True

    def save(self, sequence: Sequence, plan: StepPlan) -> None:
        """Have the state copied aside if the row that was just planned ends a page."""
        assert sequence.slot is not None
        if sequence.planned % self._size:
            return
        if sequence.is_passing(sequence.planned) and sequence not in self._trailing:
            if len(self._trailing) >= self._most_trailing:
                return
            self._trailing.add(sequence)
        if saved := self.states.take(1):
            plan.saves.append(StateCopy(sequence.slot, *saved))

    def confirm(self, sequence: Sequence, computed: int, saved: int | None) -> None:
        """Offer what a step has computed to later requests, and let passed pages go."""
        while self.enabled and sequence.published < computed // self._size:
            key = sequence.page_key(sequence.published, self._size)
            for group, pages in enumerate(sequence.pages):
                page = pages[sequence.published - sequence.passed[group]]
                self.pool.publish(page, key + bytes(group))
            sequence.published += 1
        if saved is not None and not computed % self._size:  # a rejected draft moves a row back
            self._publish_state(sequence, computed, saved)
        while sequence.stops and sequence.stops[0] <= computed:
            del sequence.stops[0]
        for group in self.windows:
            if gone := self._first_page(self._groups[group], computed) - sequence.passed[group]:
                self.pool.release(sequence.pages[group][:gone])
                del sequence.pages[group][:gone]
                sequence.passed[group] += gone

    def withdraw(self, sequence: Sequence) -> None:
        """Take all that a request has computed or used out of the prefix cache."""
        for group in range(len(self._groups)):
            self.pool.withdraw(self._keys(sequence, group, 0, sequence.published))
        self.states.withdraw(self._keys(sequence, 0, 0, sequence.published))

    def release(self, sequence: Sequence) -> None:
        """In order of position across the groups, so that a prefix is evicted from its end."""
        held = zip(sequence.passed, sequence.pages, strict=True)
        placed = [pair for passed, pages in held for pair in enumerate(pages, passed)]
        self.pool.release([page for _, page in sorted(placed)])
        sequence.pages, sequence.stops = [], []
        self._trailing.discard(sequence)

    def _stands(self, sequence: Sequence, refusal: Refusal) -> bool:
        usable, _, wanted = refusal.hit
        grown = usable < wanted and sequence.page_key(usable, self._size) in self.pool
        return not grown and self.pool.freed < refusal.until_freed

    def _publish_state(self, sequence: Sequence, computed: int, saved: int) -> None:
        """Of the states that a request leaves as it goes, only the latest stays, and its stops'."""
        key = sequence.page_key(computed // self._size - 1, self._size)
        if key in self.states:
            return
        self.states.publish(saved, key)
        if sequence.passing_state:
            self.states.withdraw([sequence.passing_state])
        sequence.passing_state = key if sequence.is_passing(computed) else None

    def _resumable_up_to(self, sequence: Sequence, pages: int) -> int:
        """`pages` if a request can resume after that many, or else a smaller number to try."""
        start = pages * self._size
        if (cut := sequence.cut_before(start)) < start:
            return cut // self._size
        if self.saves_states and sequence.page_key(pages - 1, self._size) not in self.states:
            return pages - 1
        for group in self.windows:
            first = self._first_page(self._groups[group], start)
            found = first + len(self.pool.find(self._keys(sequence, group, first, pages)))
            if found < pages:
                return found
        return pages

    def _first_page(self, group: Group, position: int) -> int:
        return group.oldest_read(position) // self._size

    def _keys(self, sequence: Sequence, group: int, first: int, stop: int) -> Iterator[bytes]:
        """A group's key for a page is the page's own, and as many zero bytes as its index."""
        suffix = bytes(group)
        return (sequence.page_key(index, self._size) + suffix for index in range(first, stop))

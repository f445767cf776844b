"""A scheduler driving a device that really stores tokens in pages, and runs its plans late.

In place of keys and values, a page entry holds its group, the salt, and every token and item up
to its own. So does a recurrent state. Each row checks all that a kernel would read.
"""

from collections import Counter, deque
from dataclasses import dataclass, field

from headrace.protocol.array import Array
from headrace.protocol.cache import Capacity
from headrace.protocol.request import Request, Score, Update
from headrace.protocol.step import NO_TOKEN, StepPlan, StepResult
from headrace.scheduling.scheduler import Scheduler

VOCAB = 5
POISON = VOCAB  # a prompt token that makes the logits NaN


def next_token(context) -> int:
    return NO_TOKEN if POISON in context else hash(tuple(context)) // 7 % VOCAB


def score_of(context) -> Score:
    """Stands for the logprob of the context's last token."""
    return Score(float(hash(tuple(context)) % 1009), len(context), [], [])


def alone(request: Request) -> tuple[list[int], str]:
    """The answer and finish reason, with no scheduler in the way."""
    if request.pooling:
        return [], "error" if POISON in request.prompt else "stop"
    answer = []
    while len(answer) < request.max_tokens:
        if (token := next_token(request.prompt + answer)) == NO_TOKEN:
            return answer, "error"
        answer.append(token)
        if token in request.stop_token_ids:
            return answer, "stop"
    return answer, "length"


@dataclass
class Slot:
    request: Request
    tokens: list[int]
    computed: int
    pages: dict[tuple[int, int], int] = field(default_factory=dict)  # by group and index
    encoded: set[int] = field(default_factory=set)

    def entry(self, position: int) -> tuple:
        items = tuple(
            (item.start, item.key) for item in self.request.media if item.start <= position
        )
        return self.request.cache_salt, items, *self.tokens[: position + 1]


class Device:
    def __init__(self, capacity: Capacity, check_writable) -> None:
        self.capacity, self.check_writable = capacity, check_writable
        self.memory = [[None] * capacity.page_size for _ in range(capacity.num_pages)]
        self.slots: dict[int, Slot] = {}
        self.states, self.saved = {}, [None] * capacity.saved_states

    def run(self, plan: StepPlan) -> StepResult:
        for each in plan.admissions:
            assert 0 <= each.slot < self.capacity.max_num_seqs
            tokens = each.request.prompt + each.generated
            self.slots[each.slot] = Slot(each.request, tokens, each.computed)
            assert not (each.computed and each.request.pooling and each.request.pooling.every_token)
        for grant in plan.grants:
            for index, page in enumerate(grant.pages, grant.first):
                assert self.slots[grant.slot].pages.setdefault((grant.group, index), page) == page
        rows = [self.slots[slot] for slot in plan.slots]
        for slot, start, count in zip(rows, plan.starts, plan.counts, strict=True):
            assert slot.computed == start < start + count <= len(slot.tokens)
            assert not self.capacity.whole_prompts or count == len(slot.tokens)
            slot.computed += count
            for group in range(len(self.capacity.groups)):
                for position in range(start, slot.computed):
                    index, offset = divmod(position, self.capacity.page_size)
                    self.check_writable(page := slot.pages[group, index])
                    self.memory[page][offset] = group, slot.entry(position)
        for slot, start in zip(rows, plan.starts, strict=True):
            self._attend(slot, start)
        self._encode(rows, plan.starts)
        if self.capacity.saved_states:
            self._recur(plan)

        result = StepResult([self._sample(slot) for slot in rows])
        for row, slot in enumerate(rows):
            if slot.request.pooling and result.tokens[row] not in ([], [NO_TOKEN]):
                result.tokens[row], result.pooled[row] = [], Array("u1", (), b"0")
            if slot.request.logprobs is not None:
                result.scores[row] = [score_of(slot.tokens)]
        for scoring in plan.scorings:
            slot = rows[scoring.row]
            # The logits for a position come from the token before it, so this row must hold that.
            assert plan.starts[scoring.row] < scoring.first <= scoring.last <= slot.computed
            positions = range(scoring.first, scoring.last + 1)
            result.prompt_scores[scoring.row] = [score_of(slot.tokens[: p + 1]) for p in positions]
        return result

    def _attend(self, slot: Slot, start: int) -> None:
        for number, group in enumerate(self.capacity.groups):
            for position in range(group.oldest_read(start), slot.computed):
                index, offset = divmod(position, self.capacity.page_size)
                assert self.memory[slot.pages[number, index]][offset] == (
                    number,
                    slot.entry(position),
                )

    def _encode(self, rows: list[Slot], starts: list[int]) -> None:
        costs = Counter()  # by the token that first needs them, since those cannot be put apart
        for slot, start in zip(rows, starts, strict=True):
            for index, item in enumerate(slot.request.media):
                if item.whole:
                    assert not any(item.start < cut < item.stop for cut in (start, slot.computed))
                reached = not item.stop or (item.start < slot.computed and start < item.stop)
                if reached and index not in slot.encoded:
                    slot.encoded.add(index)
                    costs[id(slot), max(item.start, start)] += item.cost
        assert len(costs) < 2 or costs.total() <= self.capacity.max_num_batched_tokens

    def _recur(self, plan: StepPlan) -> None:
        for copy in plan.restores:
            self.states[copy.slot] = self.saved[copy.saved]
        for index, start in zip(plan.slots, plan.starts, strict=True):
            slot = self.slots[index]
            assert not start or self.states[index] == slot.entry(start - 1)
            self.states[index] = slot.entry(slot.computed - 1)
        for copy in plan.saves:
            self.saved[copy.saved] = self.states[copy.slot]

    def _sample(self, slot: Slot) -> list[int]:
        if slot.computed < len(slot.tokens):
            return []
        token = next_token(slot.tokens)
        slot.tokens.append(max(token, 0))
        assert len(slot.tokens) <= len(slot.request.prompt) + slot.request.max_tokens
        return [token]


class Simulation:
    """Checks the scheduler's invariants at every step."""

    def __init__(self, capacity: Capacity, depth=1, prefix_caching=True) -> None:
        self.capacity, self.depth, self.prefix_caching = capacity, depth, prefix_caching
        self.scheduler = Scheduler(capacity, prefix_caching)
        self.device = Device(capacity, self._check_writable)
        self.in_flight: deque[StepPlan] = deque()
        self.updates: dict[int, list[Update]] = {}
        self.finished: list[int] = []
        self.admitted: list[int] = []  # in order, and again after each preemption
        self.aborted: set[int] = set()

    def add(self, request: Request) -> None:
        self.updates[request.id] = []
        self.scheduler.add(request)

    def abort(self, request_id: int) -> None:
        if request_id in self.updates and request_id not in self.finished:
            self.aborted.add(request_id)
        self.scheduler.abort(request_id)

    def step(self) -> None:
        if plan := self.scheduler.plan():
            assert sum(plan.counts) <= self.capacity.max_num_batched_tokens
            assert len(set(plan.slots)) == len(plan.slots)
            busy = {slot for earlier in self.in_flight for slot in earlier.slots}
            assert busy.isdisjoint(admission.slot for admission in plan.admissions)
            self.admitted += [admission.request.id for admission in plan.admissions]
            self.in_flight.append(plan)
        else:
            assert self.in_flight or self.scheduler.idle or self.waits_for_more(), "stuck"
        if self.in_flight and (not plan or len(self.in_flight) == self.depth):
            for update in self.scheduler.confirm(self.device.run(self.in_flight.popleft())):
                assert update.id not in self.aborted and update.id not in self.finished
                self.updates[update.id].append(update)
                self.finished += [update.id] * bool(update.finish)
        self._check_books()

    def drain(self) -> None:
        for _ in range(5000):
            if self.scheduler.idle:
                break
            self.step()
        load = self.scheduler.load
        assert self.scheduler.idle
        assert (load.running, load.waiting, load.pages_in_use) == (0, 0, 0)

    def waits_for_more(self) -> bool:
        """Than its steps."""
        return False

    def held_apart(self):
        """The pages and the saved states that something other than a request or a step holds."""
        return Counter(), Counter()

    def _check_writable(self, page: int) -> None:
        assert self.scheduler._cache.pool._references[page] == 1, (
            "a write to a shared or freed page"
        )
        assert page not in self.scheduler._cache.pool._key_of, "a write to a published page"

    def _check_books(self) -> None:
        scheduler, pool = self.scheduler, self.scheduler._cache.pool
        seated = [*scheduler._lanes.running, *scheduler._draining]
        slots = [sequence.slot for sequence in seated] + scheduler._free_slots
        assert sorted(slots) == list(range(self.capacity.max_num_seqs))
        held = Counter(page for sequence in seated for pages in sequence.pages for page in pages)
        pages_apart, states_apart = self.held_apart()
        held += pages_apart
        assert pool._references == [held[page] for page in range(self.capacity.num_pages)]
        assert sorted([*held, *pool._idle, *pool._blank]) == list(range(self.capacity.num_pages))
        saving = Counter(copy.saved for plan in self.in_flight for copy in plan.saves)
        saving += states_apart
        states = scheduler._cache.states
        assert states._references == [saving[each] for each in range(self.capacity.saved_states)]
        assert sorted([*saving, *states._idle, *states._blank]) == list(
            range(len(states._references))
        )

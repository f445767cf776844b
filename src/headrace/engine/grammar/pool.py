"""An engine's grammar processes, and which of them has each request's matcher."""

import logging
import time
from collections import Counter, defaultdict
from collections.abc import Callable
from functools import cached_property
from multiprocessing.connection import wait

from headrace.engine.grammar.backend import Mask
from headrace.engine.grammar.process import GrammarProcess, SharedMasks
from headrace.protocol.grammar import FREE, Compile, Compiled, Fill, Filled, Forget, Listening
from headrace.protocol.messages import Vocabulary
from headrace.protocol.request import Constraint

logger = logging.getLogger(__name__)

PATIENCE_SECONDS = 30  # for one step's masks, after which a process is taken to have hung
RETRY_SECONDS = 60  # after a process has failed to start beside others
CORES_EACH, MOST_PROCESSES = 4, 4
HAND = 8  # requests that a process takes before the next has a turn; fewer do not repay a message
# A GPU's step can be as short as its masks. A core that sleeps between them is slow to wake, and
# slow to work once it has. So where cores are to spare, no process sleeps in a short step.
AMPLE_CORES, WATCH_SECONDS = 8, 0.005


class Pool:
    """One process starts for the first request, and the others once it has more than a hand."""

    def __init__(
        self, vocabulary: Vocabulary, rows: int, cores: int, pin: Callable[[Mask], None] | None
    ) -> None:
        """`rows` is the most masks in a step, and `cores` the host's share for each device."""
        self._vocabulary, self._rows, self._pin = vocabulary, rows, pin
        self._size = max(1, min(cores // CORES_EACH, MOST_PROCESSES))
        self._watch = WATCH_SECONDS * (cores >= AMPLE_CORES)
        self.processes: list[GrammarProcess] = []
        self._grow_after, self._dealt = 0.0, 0
        self._unsent: dict[int, Constraint] = {}
        self._homes: dict[int, GrammarProcess] = {}
        self._news: dict[int, str | None] = {}

    @cached_property
    def masks(self) -> SharedMasks:
        shared = SharedMasks(self._vocabulary.size, self._rows)
        if self._pin:
            self._pin(shared.rows)
        return shared

    def open(self, request_id: int, constraint: Constraint) -> None:
        self._unsent[request_id] = constraint

    def forget(self, request_id: int) -> None:
        self._unsent.pop(request_id, None)
        self._news.pop(request_id, None)
        if home := self._homes.pop(request_id, None):
            home.send(Forget([request_id]))

    def attend(self, seconds: float) -> None:
        """Have new grammars compiled, and wait at most that long for a process to say something."""
        if self._unsent:
            self._listen(0)  # so that nothing is dealt to one that died while it was idle
            self._grow()
            self._deal()
        self._listen(seconds)

    def fill(
        self, tokens: dict[int, list[int]], drafts: dict[int, list[int]]
    ) -> list[tuple[Fill, Filled]]:
        """What each process was asked, and its answer. They all work at once."""
        orders = defaultdict[GrammarProcess, Fill](lambda: Fill({}, watch=self._watch))
        for request_id, new in tokens.items():
            order = orders[self._homes[request_id]]
            order.tokens[request_id] = new
            if drafts:
                order.drafts[request_id] = drafts[request_id]
        first = FREE + 1
        for process, order in orders.items():
            order.first = first
            process.send(order)
            first += len(order.tokens) + sum(map(len, order.drafts.values()))
        sent = time.monotonic()
        answers = [(order, self._await(process, sent)) for process, order in orders.items()]
        return [(order, filled) for order, filled in answers if filled]

    def take_news(self) -> dict[int, str | None]:
        """By request, why it has failed, or None if its grammar is now compiled."""
        news, self._news = self._news, {}
        return news

    def _grow(self) -> None:
        many = len(self._homes) + len(self._unsent) > HAND and time.monotonic() >= self._grow_after
        try:
            while self._unsent and len(self.processes) < (self._size if many else 1):
                self.processes.append(GrammarProcess(self._vocabulary, self.masks))
        except OSError as error:
            self._start_failed(f"its process could not start ({error})")

    def _deal(self) -> None:
        """A process that is still starting has its share kept, or a batch would all go to one."""
        held = Counter(self._homes.values())
        hands = defaultdict[GrammarProcess, dict[int, Constraint]](dict)
        for request_id in list(self._unsent):
            home = min(self.processes, key=lambda each: (held[each] // HAND, not each.listening))
            held[home] += 1
            if home.listening:
                self._homes[request_id] = home
                hands[home][request_id] = self._unsent.pop(request_id)
                self._dealt += 1
                if self._dealt % HAND == 0:  # in turn, so that a burst finds none of them cold
                    self.processes.append(self.processes.pop(0))
        for process, hand in hands.items():
            process.send(Compile(hand))

    def _listen(self, seconds: float) -> None:
        ready = wait([process.child.connection for process in self.processes], seconds)
        for process in [each for each in self.processes if each.child.connection in ready]:
            self._hear(process)

    def _await(self, process: GrammarProcess, sent: float) -> Filled | None:
        process.channel.watch(sent + self._watch)
        while process in self.processes:
            left = max(0.0, sent + PATIENCE_SECONDS - time.monotonic())
            if not process.channel.readable_within(1000 * left):
                self._lose(process, "a step's masks took too long")
            elif filled := self._hear(process):
                return filled
        return None

    def _hear(self, process: GrammarProcess) -> Filled | None:
        try:
            notices = process.channel.receive()
        except EOFError:
            self._lose(process, "its process has stopped, and the log may say why")
            return None
        filled = None
        for notice in notices:
            match notice:
                case Listening():
                    process.listening = True
                case Compiled(ids, error):
                    self._news |= {id_: error for id_ in ids if id_ in self._homes}
                case Filled(errors=errors):
                    self._news |= errors
                    filled = notice
        return filled

    def _lose(self, process: GrammarProcess, error: str) -> None:
        """Its requests fail, and a later one starts a process in its place."""
        process.child.close()  # which waits, so that it can write no more masks
        self.processes.remove(process)
        for request_id in [id_ for id_, home in self._homes.items() if home is process]:
            del self._homes[request_id]
            self._news[request_id] = error
        if not process.listening:
            self._start_failed(error)

    def _start_failed(self, error: str) -> None:
        """Make do with the others, since trying again at every step would hold them up."""
        if self.processes:
            self._grow_after = time.monotonic() + RETRY_SECONDS
            logger.warning("A further grammar process did not start: %s", error)
        else:
            self._news |= dict.fromkeys(self._unsent, error)
            self._unsent = {}

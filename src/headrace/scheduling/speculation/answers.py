"""A bounded index of earlier answers. Tokens are held as the characters of a string."""

from array import array
from collections import OrderedDict
from itertools import count

MOST_TOKENS = 1 << 20
BUCKETS = 1 << 21
ORDERS = (8, 4, 2)  # the lengths of the runs that are indexed
LONGEST = 1 << 13  # of one answer, so that indexing it holds up no step for long


class Answers:
    """A hash table gives the latest place of each run, and the text itself confirms it.

    An answer is found only under its own scope, whatever collides in the table.
    """

    def __init__(self, most_answers: int) -> None:
        self._most_answers, self._numbers = most_answers, count(1)
        self._texts: OrderedDict[int, tuple[bytes, str]] = OrderedDict()  # oldest first
        self._tokens = 0
        self._places = array("q", bytes(8 * BUCKETS))  # its number * LONGEST + where the run ends

    def add(self, scope: bytes, text: str) -> None:
        number, text = next(self._numbers), text[:LONGEST]
        self._texts[number] = scope, text
        self._tokens += len(text)
        while self._tokens > MOST_TOKENS or len(self._texts) > self._most_answers:
            self._tokens -= len(self._texts.popitem(last=False)[1][1])
        places, salt, base = self._places, hash(scope), number * LONGEST
        for order in ORDERS:
            for end in range(order, len(text)):
                places[(hash(text[end - order : end]) ^ salt) % BUCKETS] = base + end

    def find(self, scope: bytes, text: str) -> tuple[str, int] | None:
        """An answer, and the place in it that follows the longest indexed ending of `text`."""
        for order in ORDERS:
            run = text[-order:]
            number, end = divmod(self._places[(hash(run) ^ hash(scope)) % BUCKETS], LONGEST)
            owner, answer = self._texts.get(number, (None, ""))
            if owner == scope and answer.endswith(run, 0, end):
                return answer, end
        return None

"""Drafts that are copied from where a request's last tokens stood before.

Tokens are held as the characters of a string, whose search runs in C and needs no index. A match
is followed for as long as it holds, so a run that is being copied costs no search at all.
"""

import sys
from array import array
from dataclasses import dataclass

from headrace.config.speculation import Speculation
from headrace.scheduling.sequence import Sequence
from headrace.scheduling.speculation.answers import ORDERS, Answers

ENCODING = "utf-32-le" if sys.byteorder == "little" else "utf-32-be"
NEARBY = 32  # tokens past a broken match in which an edit is likely to take it up again
LONG_MATCH = 12  # longer ones are counted with it
HEATS = 3
WARMING = 0.1  # the weight of the latest token in a request's heat
PRIOR_TRIALS, MOST_TRIALS = 6, 256


@dataclass(slots=True)
class Trail:
    """One request's text, and the match that it is following."""

    text: str = ""
    source: str | None = None  # an earlier answer, or None for its own text
    at: int = 0  # of the next token there
    matched: int = 0
    heat: float = 0.0  # the share of its recent tokens that a match foretold


class Odds:
    """How often a match's next token was right, by the match's length and the request's heat.

    Every match is counted, drafted or not, so the odds stay fresh while speculation rests.
    """

    def __init__(self) -> None:
        hopes = [length / (length + 2.5) for length in range(LONG_MATCH + 1)]
        self._rates = [hopes.copy() for _ in range(HEATS)]
        self._trials = [[PRIOR_TRIALS] * len(hopes) for _ in range(HEATS)]

    def count(self, trail: Trail, hit: bool) -> None:
        heat, length = _heat_class(trail), min(trail.matched, LONG_MATCH)
        trials = self._trials[heat][length] = min(self._trials[heat][length] + 1, MOST_TRIALS)
        self._rates[heat][length] += (hit - self._rates[heat][length]) / trials

    def chances(self, trail: Trail, count: int, least: float) -> list[float]:
        """That the next token is right, that the next two are, and so on down to `least`."""
        rates, chances, chance = self._rates[_heat_class(trail)], [], 1.0
        for length in range(trail.matched, trail.matched + count):
            if (chance := chance * rates[min(length, LONG_MATCH)]) < least:
                break
            chances.append(chance)
        return chances


class Lookup:
    def __init__(self, settings: Speculation) -> None:
        self._shortest, self._longest = settings.prompt_lookup_min, settings.prompt_lookup_max
        self._factor = settings.suffix_decoding_max_spec_factor
        self._least = settings.suffix_decoding_min_token_prob if settings.self_tuning else 0.0
        self._answers: Answers | None = None
        if settings.method == "suffix":
            self._shortest, self._longest = 1, settings.suffix_decoding_max_tree_depth
            self._least = settings.suffix_decoding_min_token_prob
            if settings.suffix_decoding_max_cached_requests:
                self._answers = Answers(settings.suffix_decoding_max_cached_requests)
        self._trails: dict[Sequence, Trail] = {}
        self._odds = Odds()

    def offer(self, sequence: Sequence, unseen: int, most: int) -> list[float]:
        """The chance of each of up to `most` drafts, behind `unseen` tokens that are in flight."""
        if (trail := self._trails.get(sequence)) is None:
            trail = self._trails[sequence] = Trail()
        if len(trail.text) < len(sequence.tokens):
            self._follow(trail, _text(sequence.tokens[len(trail.text) :]))
            if not trail.matched:
                self._search(trail, sequence)
        if not trail.matched:
            return []
        count = unseen + min(most, int(self._factor * (trail.matched + unseen)))
        if trail.source is not None:
            count = min(count, len(trail.source) - trail.at)
        return self._odds.chances(trail, count, self._least)[unseen:]

    def guess(self, sequence: Sequence, count: int) -> list[int]:
        """The first `count` tokens of what `offer` has just spoken of, the unseen included."""
        trail = self._trails[sequence]
        run = (trail.source or trail.text)[trail.at : trail.at + count]
        # A match that runs into the end of its own text has found a cycle.
        return [*map(ord, (run * -(-count // len(run)))[:count])]

    def finish(self, sequence: Sequence) -> None:
        self._trails.pop(sequence, None)
        if self._answers and sequence.generated > 1:
            first = max(0, len(sequence.request.prompt) - max(ORDERS))
            self._answers.add(sequence.scope, _text(sequence.tokens[first:]))

    def _follow(self, trail: Trail, new: str) -> None:
        trail.text += new
        source = trail.source or trail.text
        for token in new:
            hit = False
            if trail.matched:
                self._odds.count(trail, hit := source[trail.at] == token)
            trail.heat += (hit - trail.heat) * WARMING
            trail.at += hit
            trail.matched = trail.matched + 1 if hit and trail.at < len(source) else 0
            if not hit:
                return

    def _search(self, trail: Trail, sequence: Sequence) -> None:
        """Take the longest match, and of equals the one near the last, or else the latest."""
        text, matched, at = trail.text, 0, len(trail.text)
        wanted = self._shortest
        while wanted <= self._longest and (start := text.rfind(text[-wanted:], 0, at - 1)) >= 0:
            at = start + wanted
            matched = self._match_length(text, at, text, wanted)
            wanted = matched + 1
        if matched and trail.at and trail.source is None:
            stop = min(trail.at + NEARBY, len(text) - 1)
            if (start := text.find(text[-matched:], max(0, trail.at - matched), stop)) >= 0:
                at = start + matched
        if matched:
            trail.source, trail.at, trail.matched = None, at, matched
        found = self._answers and self._answers.find(sequence.scope, text)
        if found and (length := self._match_length(*found, text, 0)) > matched:
            (trail.source, trail.at), trail.matched = found, length

    def _match_length(self, source: str, at: int, text: str, known: int) -> int:
        most = min(self._longest, at, len(text))
        while known < most and source[at - known - 1] == text[-known - 1]:
            known += 1
        return known


def _heat_class(trail: Trail) -> int:
    return min(int(trail.heat * HEATS), HEATS - 1)


def _text(tokens: "array[int]") -> str:
    return tokens.tobytes().decode(ENCODING, "surrogatepass")

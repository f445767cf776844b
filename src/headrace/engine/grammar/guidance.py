"""Matchers that llguidance runs."""

from collections.abc import Sequence
from functools import cached_property
from threading import Lock

from llguidance import LLExecutor, LLMatcher, LLParserLimits, LLTokenizer

from headrace.engine.grammar.backend import Mask
from headrace.engine.grammar.strings import Gauge, SplitVocabulary, gauged_schema

# On threads, a process's 64 masks are made sooner, but 16 no sooner and often much later.
MANY_GRAMMARS = 32


class GuidanceMatcher:
    def __init__(self, inner: LLMatcher, gauge: Gauge | None, family: object) -> None:
        self.inner, self.gauge = inner, gauge
        self.family = family  # copies share a lexer, with the states that it has built and its lock

    def copy(self) -> "GuidanceMatcher":
        gauge = self.gauge and self.gauge.copy()
        return GuidanceMatcher(self.inner.deep_copy(), gauge, self.family)

    def read(self, token: int) -> None:
        if self.inner.consume_token(token) and self.gauge:
            self.gauge.read(token)

    def ending(self) -> str | None:
        return self.inner.get_error() if self.inner.is_stopped() else None


class Guidance:
    def __init__(self, tokenizer: LLTokenizer, pieces: list[bytes]) -> None:
        self._tokenizer, self._pieces = tokenizer, pieces
        self._threads, self._splitting = LLExecutor(), Lock()

    def compile(self, grammar: str) -> GuidanceMatcher:
        matcher, gauge = _matcher(self._tokenizer, grammar), None
        matcher.compute_bitmask()  # the first is the slowest, and here no step waits for it
        if matcher.is_error():
            raise ValueError(matcher.get_error())
        if schema := gauged_schema(grammar):
            with self._splitting:
                split = self._split
            gauge = Gauge(split, _matcher(split.tokenizer, grammar), schema)
        return GuidanceMatcher(matcher, gauge, object())

    def fill(self, matchers: Sequence[tuple[GuidanceMatcher, int]], masks: Mask) -> None:
        left, families = [], set()
        for matcher, row in matchers:
            if matcher.gauge and (mask := matcher.gauge.mask()) is not None:
                masks[row] = mask
            else:
                left.append((matcher.inner, row))
                families.add(matcher.family)
        address, (rows, width) = masks.ctypes.data, masks.shape
        # Threads that share a lexer only queue for its lock, which is slower than taking turns.
        if len(families) >= max(MANY_GRAMMARS, len(left) / 2):
            self._threads.unsafe_compute_mask_ptr(left, address, width, rows)
        else:
            for inner, row in left:
                inner.unsafe_compute_mask_ptr(address + row * width, width)

    @cached_property
    def _split(self) -> SplitVocabulary:
        return SplitVocabulary(self._tokenizer, self._pieces)


def _matcher(tokenizer: LLTokenizer, grammar: str) -> LLMatcher:
    return LLMatcher(tokenizer, grammar, log_level=0, limits=LLParserLimits(verbose_errors=False))

"""Matchers that xgrammar runs. Importing it brings torch and transformers, which takes seconds."""

from collections.abc import Sequence

import numpy as np
import xgrammar

from headrace.engine.grammar.backend import Mask
from headrace.protocol.grammar import mask_bytes, xgrammar_fault


class XGrammarMatcher:
    def __init__(self, inner: xgrammar.GrammarMatcher, end_tokens: list[int]) -> None:
        self._inner, self._end_tokens = inner, end_tokens
        self._ending: str | None = None

    def copy(self) -> "XGrammarMatcher":
        other = XGrammarMatcher(self._inner.fork(), self._end_tokens)
        other._ending = self._ending
        return other

    def read(self, token: int) -> None:
        if token in self._end_tokens:
            self._ending = ""  # not passed on, since xgrammar then refuses to make masks
        elif not self._inner.accept_token(token):
            self._ending = f"it does not allow token {token}"

    def ending(self) -> str | None:
        return self._ending

    def fill(self, mask: Mask, only_ends: Mask) -> None:
        if self._ending is None:
            try:
                self._inner.fill_next_token_bitmask(mask.view(np.int32))
            except RuntimeError as error:
                self._ending = xgrammar_fault(error)
        if self._ending is not None:
            mask[:] = only_ends
        elif self._inner.is_completed():
            self._ending = None if (mask & ~only_ends).any() else ""
        elif not mask.max():
            self._ending, mask[:] = "no token can follow", only_ends


class XGrammar:
    def __init__(self, texts: list[bytes], end_tokens: list[int]) -> None:
        """A token whose text is empty is never allowed, unless it is an end."""
        vocabulary = xgrammar.TokenizerInfo(texts, stop_token_ids=end_tokens)
        self._compiler = xgrammar.GrammarCompiler(vocabulary, cache_enabled=False)
        ends = np.zeros(8 * mask_bytes(len(texts)), bool)
        ends[end_tokens] = True
        self._end_tokens, self._only_ends = end_tokens, np.packbits(ends, bitorder="little")

    def compile(self, grammar: str) -> XGrammarMatcher:
        try:
            compiled = self._compiler.compile_grammar(grammar)
        except RuntimeError as error:
            raise ValueError(xgrammar_fault(error)) from None
        return XGrammarMatcher(xgrammar.GrammarMatcher(compiled), self._end_tokens)

    def fill(self, matchers: Sequence[tuple[XGrammarMatcher, int]], masks: Mask) -> None:
        for matcher, row in matchers:
            matcher.fill(masks[row], self._only_ends)

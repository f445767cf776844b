"""Where each constrained request stands in its grammar."""

import copy
from collections import defaultdict
from concurrent.futures import Future
from functools import cached_property, lru_cache
from threading import Lock

import numpy as np
from llguidance import LLTokenizer
from msgspec.structs import replace

from headrace.engine.grammar.allowance import Anything, Countdown
from headrace.engine.grammar.backend import Backend, Mask, Matcher
from headrace.engine.grammar.guidance import Guidance
from headrace.protocol.grammar import Filled, mask_bytes
from headrace.protocol.messages import Vocabulary
from headrace.protocol.request import Constraint
from headrace.threads import Threads

COMPILERS = 32  # threads, so that slow grammars leave room for quick ones
KEPT_GRAMMARS = 64


class Preamble:
    """Free text up to a marker. It may not end the answer, nor run past the marker in mid-token."""

    def __init__(self, pieces: list[bytes], end_tokens: list[int], marker: str) -> None:
        self.marker = text = marker.encode()
        self._size = 8 * mask_bytes(len(pieces))
        # Only a token that goes on after the marker's last byte can run past it.
        risky = {t: piece[:-1] for t, piece in enumerate(pieces) if text[-1] in piece[:-1]}
        ends = [token for token in end_tokens if pieces[token] not in text]
        self._anywhere = self._without(ends + [t for t, head in risky.items() if text in head])
        self._after = {  # by the part of the marker that has been written
            text[:cut]: self._without([t for t in risky if risky[t].startswith(text[cut:])])
            for cut in range(1, len(text))
        }

    def _without(self, tokens: list[int]) -> Mask:
        allowed = np.ones(self._size, bool)
        allowed[tokens] = False
        return np.packbits(allowed, bitorder="little")

    def fill(self, written: bytes, mask: Mask) -> None:
        mask[:] = self._anywhere
        for begun, allowed in self._after.items():
            if written.endswith(begun):
                mask &= allowed


class Cursor:
    """One request's place: in its preamble while it has one, and then in its grammar."""

    def __init__(self, backend: Backend, matcher: Matcher, preamble: Preamble | None) -> None:
        self.backend, self.matcher, self.preamble = backend, matcher, preamble
        self.tail = b""  # the last of the preamble's text
        self.countdown: Countdown | None = None

    def copy(self) -> "Cursor":
        other = Cursor(self.backend, self.matcher.copy(), self.preamble)
        other.tail, other.countdown = self.tail, copy.copy(self.countdown)
        return other

    def advance(self, tokens: list[int], pieces: list[bytes]) -> None:
        for token in tokens:
            if self.countdown and not self.countdown.read(pieces[token]):
                self.countdown = None
            if self.preamble is None:
                self.matcher.read(token)
                continue
            marker = self.preamble.marker
            self.tail = (self.tail + pieces[token])[-len(marker) :]
            if self.tail == marker:
                self.preamble = self.countdown = None


class Matchers:
    def __init__(self, vocabulary: Vocabulary) -> None:
        ends = [token for token in vocabulary.end_tokens if token < vocabulary.size]
        tokenizer = LLTokenizer(vocabulary.tokenizer.decode(), vocabulary.size, ends)
        self._pieces = [tokenizer.decode_bytes([token]) for token in range(vocabulary.size)]
        self._guidance = Guidance(tokenizer, self._pieces)
        self._tokenizer, self._ends, self._loading = tokenizer, ends, Lock()
        self._compilers = Threads(COMPILERS, "compile")
        self._preamble = lru_cache(8)(lambda marker: Preamble(self._pieces, ends, marker))
        self._start = lru_cache(KEPT_GRAMMARS)(
            lambda constraint: self._compilers.submit(self._compile, constraint)
        )
        self._starts: dict[int, Future[Cursor]] = {}  # shared until a request's first token
        self._countdowns: dict[int, Countdown] = {}  # until it has a cursor to hold them
        self._cursors: dict[int, Cursor] = {}

    def open(self, request_id: int, constraint: Constraint) -> Future[Cursor]:
        """Compile on another thread. The request may be filled for once that has succeeded."""
        if constraint.allowance:
            self._countdowns[request_id] = Countdown(constraint.allowance)
        start = self._starts[request_id] = self._start(replace(constraint, allowance=None))
        return start

    def forget(self, request_id: int) -> None:
        self._starts.pop(request_id, None)
        self._countdowns.pop(request_id, None)
        self._cursors.pop(request_id, None)

    def fill(self, tokens: dict[int, list[int]], masks: Mask) -> Filled:
        """Advance each request by its tokens, and write its next mask to its row of `masks`."""
        bound = defaultdict[Backend, list[tuple[Matcher, int]]](list)
        for row, (request_id, new) in enumerate(tokens.items()):
            if request_id in self._starts:
                self._cursors[request_id] = self._starts.pop(request_id).result().copy()
                self._cursors[request_id].countdown = self._countdowns.pop(request_id, None)
            cursor = self._cursors[request_id]
            cursor.advance(new, self._pieces)
            if cursor.preamble:
                cursor.preamble.fill(cursor.tail, masks[row])
            else:
                bound[cursor.backend].append((cursor.matcher, row))
        filled, ids = Filled([], {}), list(tokens)
        for backend, matchers in bound.items():
            backend.fill(matchers, masks)
            for matcher, row in matchers:
                if ending := matcher.ending():
                    filled.errors[ids[row]] = ending
                elif ending is not None:
                    filled.complete.append(ids[row])
        for row, request_id in enumerate(ids):
            if countdown := self._cursors[request_id].countdown:
                countdown.narrow(masks[row])
        return filled

    def fill_drafts(self, drafts: dict[int, list[int]], filled: Filled, masks: Mask) -> None:
        """Write the masks that would follow each draft token, behind those of `fill`.

        `drafts` has the same requests. A walk ends at a token that could not be drawn, or at one
        that leads to a fault, which the request will meet by itself if it gets there.
        """
        row = len(drafts)
        for first, (request_id, tokens) in enumerate(drafts.items()):
            cursor, mask, walked = None, masks[first], list[bool]()
            for token in () if request_id in filled.errors else tokens:
                if token in self._ends or not mask[token // 8] >> token % 8 & 1:
                    break
                cursor, mask, ending = cursor or self._cursors[request_id].copy(), masks[row], None
                cursor.advance([token], self._pieces)
                if cursor.preamble:
                    cursor.preamble.fill(cursor.tail, mask)
                else:
                    cursor.backend.fill([(cursor.matcher, row)], masks)
                    if ending := cursor.matcher.ending():
                        break
                if cursor.countdown:
                    cursor.countdown.narrow(mask)
                walked.append(ending is not None)
                row += 1
            filled.walked[request_id] = walked

    def _compile(self, constraint: Constraint) -> Cursor:
        backend: Backend = self._guidance if constraint.grammar else Anything()
        if constraint.backend == "xgrammar":
            with self._loading:
                backend = self._xgrammar
        preamble = self._preamble(constraint.after) if constraint.after else None
        return Cursor(backend, backend.compile(constraint.grammar), preamble)

    @cached_property
    def _xgrammar(self) -> Backend:
        from headrace.engine.grammar.xgrammar import XGrammar

        special = self._tokenizer.is_special_token
        texts = [
            b"" if special(token) or piece == b"<[%d]>" % token else piece  # an id with no token
            for token, piece in enumerate(self._pieces)
        ]
        return XGrammar(texts, self._ends)

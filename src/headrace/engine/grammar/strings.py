"""Masks near a JSON string's `maxLength`, where llguidance would walk its whole vocabulary.

Most tokens are *plain*: whole characters that need no escape. In a string that may hold anything,
a plain token is allowed exactly if it fits. So a second matcher, whose vocabulary is just the bytes
and the few other tokens, says how much room is left and which of those others are allowed.
"""

import copy
import json
import re
from functools import lru_cache

import numpy as np
import numpy.typing as npt
from llguidance import LLMatcher, LLTokenizer, TokenizerWrapper

from headrace.engine.grammar.backend import Mask
from headrace.protocol.grammar import JSON_WHITESPACE, mask_bytes

AMPLE = 30  # characters of room, from which llguidance's own slices cover nearly every token
KEPT_MASKS = 512
PLAIN = re.compile(r'[^"\\\x00-\x1f\x7f\udc80-\udcff]+')  # the last range stands for stray bytes
PROBES = b"~`^|@"
PICKY = re.compile(rb'"(pattern\w*|format|propertyNames|not|if|content\w+)":')
"""Keywords that may tell one character from another. Without them, a string is either one that
the schema spells out or is bound only in length."""

QUOTE, BACKSLASH = b'"\\'


class _FewTokens:
    """What `TokenizerWrapper` reads. Token b is the byte b."""

    bos_token_id, eos_token_id, special_token_ids = None, 256, (256,)

    def __init__(self, others: list[bytes]) -> None:
        self.tokens = [*(bytes([byte]) for byte in range(256)), b"<end>", *others]

    def __call__(self, text: bytes) -> list[int]:
        return list(text)


class SplitVocabulary:
    """The plain tokens by length, and a tokenizer of the others that text can hold."""

    def __init__(self, tokenizer: LLTokenizer, pieces: list[bytes]) -> None:
        self.pieces = pieces
        anything = LLMatcher(tokenizer, LLMatcher.grammar_from_regex("(?s:.+)"))
        self._lengths = np.full(8 * mask_bytes(len(pieces)), AMPLE, np.uint8)
        self._others: list[int] = []
        for token in _allowed(anything.compute_bitmask()).tolist():
            if PLAIN.fullmatch(text := pieces[token].decode(errors="surrogateescape")):
                self._lengths[token] = min(len(text), AMPLE)
            else:
                self._others.append(token)
        few = _FewTokens([pieces[token] for token in self._others])
        self.tokenizer = LLTokenizer(TokenizerWrapper(few), slices=[])
        self.mask = lru_cache(KEPT_MASKS)(self._mask)

    def _mask(self, room: int, few: bytes) -> Mask:
        """The plain tokens that fit `room`, with the others that the mask `few` allows."""
        allowed, places = self._lengths <= room, _allowed(few) - (_FewTokens.eos_token_id + 1)
        allowed[np.array(self._others, int)[places[places >= 0]]] = True
        return np.packbits(allowed, bitorder="little")


class Gauge:
    """Follows one answer, and makes its masks where a string is short of room."""

    def __init__(self, vocabulary: SplitVocabulary, matcher: LLMatcher, schema: bytes) -> None:
        self._vocabulary, self._matcher, self._schema = vocabulary, matcher, schema
        self._probe = [next(byte for byte in PROBES if byte not in schema)] * AMPLE
        self._unread = bytearray()  # the matcher catches up only when it is asked
        self._inside = self._escaped = False
        self._opening: bytes | None = None  # the string so far, while it may be one of the schema's

    def copy(self) -> "Gauge":
        other = copy.copy(self)
        other._matcher, other._unread = self._matcher.deep_copy(), self._unread.copy()
        return other

    def read(self, token: int) -> None:
        piece = self._vocabulary.pieces[token]
        self._unread += piece
        if self._escaped or QUOTE in piece or BACKSLASH in piece:
            for byte in piece:
                self._read_byte(byte)
        elif self._opening:
            self._extend(piece)

    def mask(self) -> Mask | None:
        """None where llguidance is quick, or where length may not be all that matters."""
        if not self._inside or self._opening is not None:
            return None
        self._matcher.consume_tokens(list(self._unread))
        self._unread.clear()
        room = self._matcher.validate_tokens(self._probe)
        if not 0 < room < AMPLE:
            return None
        few = self._matcher.compute_bitmask()
        return None if self._matcher.is_error() else self._vocabulary.mask(room, few)

    def _read_byte(self, byte: int) -> None:
        if byte == QUOTE and not self._escaped:
            self._inside = not self._inside
            self._opening = b'"' if self._inside else None
        elif byte == BACKSLASH and self._opening:
            self._opening = b""  # an escape has several spellings, so the doubt stays to the end
        elif self._opening:
            self._extend(bytes([byte]))
        self._escaped = byte == BACKSLASH and not self._escaped

    def _extend(self, piece: bytes) -> None:
        assert self._opening
        opening = self._opening + piece
        self._opening = opening if opening in self._schema else None


def gauged_schema(grammar: str) -> bytes | None:
    """The schema in a grammar, as `Gauge` takes it, if a gauge would be both of use and right."""
    if '"maxLength"' not in grammar:
        return None
    try:
        (only,) = json.loads(grammar)["grammars"]
        schema = only["json_schema"]
        options = schema.pop("x-guidance")
        text = json.dumps(schema, ensure_ascii=False).encode()
    except (ValueError, LookupError, TypeError, AttributeError, RecursionError):
        return None
    usual = options == {"whitespace_pattern": JSON_WHITESPACE}
    return text if usual and not PICKY.search(text) and set(PROBES) - set(text) else None


def _allowed(mask: bytes) -> npt.NDArray[np.intp]:
    return np.flatnonzero(np.unpackbits(np.frombuffer(mask, np.uint8), bitorder="little"))

"""An authenticated connection between two engines.

Each side sends a nonce, and proves with an HMAC of both that it holds the secret. The caller proves
it first, so a stranger who calls gets nothing to try guesses against. Then come frames:

    two lengths, a tag, a MessagePack message, a tag, and if there is a payload, that and a tag

A tag is an HMAC under a key for this connection and direction, and counts the tags before it. So
nothing can be changed, replayed or reordered, and nothing is parsed before it has been checked.
Nothing is encrypted.
"""

import hashlib
import hmac
import os
import secrets
import socket
import struct
import threading
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from itertools import count
from typing import Any, Self

import msgspec

GREETING = b"headrace kv 2\n"
NONCE = TAG = 32
LENGTHS = struct.Struct("<QQ")
MOST_MESSAGE_BYTES = 256 << 20  # a prompt, with the pixels of its pictures
PIECE = 2 << 20  # a payload is hashed by pieces, on several cores, while it crosses
MOST_HASHERS = 16  # hashing costs more than all the rest of a transfer

_hashers = ThreadPoolExecutor(min(MOST_HASHERS, os.cpu_count() or 1), "link-hasher")


class LinkError(Exception):
    """Why a peer was of no use, as the end of a sentence."""


class Tags:
    def __init__(self, key: bytes) -> None:
        self._key, self._counter = key, count()

    def next(self, content: bytes | bytearray) -> bytes:
        tag = hmac.new(self._key, next(self._counter).to_bytes(8), "sha256")
        tag.update(content)
        return tag.digest()


class Link:
    """One thread uses it, and any may `cut` it. Its calls block until then."""

    def __init__(self, connection: socket.socket, incoming: Any) -> None:
        connection.settimeout(None)
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self._connection, self._decoder = connection, msgspec.msgpack.Decoder(incoming)
        self._closing = threading.Lock()
        self._timer: threading.Timer | None = None
        self._cause = "it closed the connection"
        self.payload_bytes = 0
        """Of the last message. They must be read before the next."""

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        if self._timer:
            self._timer.cancel()
        with self._closing:
            self._connection.close()

    def limit(self, seconds: float) -> None:
        """Cut it after so long, in place of any earlier limit."""
        if self._timer:
            self._timer.cancel()
        self._timer = threading.Timer(seconds, self.cut, [f"it took over {seconds:.3g} s"])
        self._timer.daemon = True
        self._timer.start()

    def cut(self, cause: str) -> None:
        with self._closing, suppress(OSError):
            self._cause = cause
            self._connection.shutdown(socket.SHUT_RDWR)

    def check_open(self) -> None:
        """For a side that expects nothing more. It does not wait."""
        with suppress(BlockingIOError):
            self._connection.recv(1, socket.MSG_DONTWAIT)
            raise LinkError(self._cause)

    def shake_hands(self, secret: bytes, calling: bool) -> None:
        ours = secrets.token_bytes(NONCE)
        self._write(GREETING + ours)
        if self._read(len(GREETING)) != GREETING:
            raise LinkError("it does not speak this protocol")
        theirs = bytes(self._read(NONCE))
        nonces = ours + theirs if calling else theirs + ours
        caller, called = (Tags(hmac.digest(secret, r + nonces, "sha256")) for r in (b"1", b"2"))
        self._out, self._in = (caller, called) if calling else (called, caller)
        if calling:
            self._write(self._out.next(b""))
        try:
            self._check(b"")
        except LinkError as error:
            raise LinkError(f"it did not show the same secret ({error})") from None
        if not calling:
            self._write(self._out.next(b""))

    def send(self, message: msgspec.Struct, payload: memoryview | None = None) -> None:
        if len(body := msgspec.msgpack.encode(message)) > MOST_MESSAGE_BYTES:
            raise LinkError(f"a message of {len(body)} bytes is too large")
        lengths = LENGTHS.pack(len(body), len(payload or b""))
        self._write(b"".join([lengths, self._out.next(lengths), body, self._out.next(body)]))
        if payload:
            digests = [_hashers.submit(_digest, piece) for piece in _pieces(payload)]
            self._write(payload)
            self._write(self._out.next(_joined(digests)))

    def receive(self) -> Any:
        self._check(lengths := self._read(LENGTHS.size))
        size, self.payload_bytes = LENGTHS.unpack(lengths)
        if size > MOST_MESSAGE_BYTES:
            raise LinkError(f"a message of {size} bytes is too large")
        self._check(body := self._read(size))
        try:
            return self._decoder.decode(body)
        except msgspec.DecodeError as error:
            raise LinkError(f"its message cannot be read ({error})") from None

    def read_payload(self, into: memoryview) -> None:
        """It must be just that large. If this raises, what was written there is not to be used."""
        if len(into) != self.payload_bytes:
            raise LinkError(f"it sent {self.payload_bytes} bytes in place of {len(into)}")
        if into:
            digests = [_hashers.submit(_digest, self._fill(piece)) for piece in _pieces(into)]
            self._check(_joined(digests))

    def _check(self, content: bytes | bytearray) -> None:
        if not hmac.compare_digest(self._read(TAG), self._in.next(content)):
            raise LinkError("what it sent fails authentication")

    def _read(self, size: int) -> bytearray:
        self._fill(memoryview(content := bytearray(size)))
        return content

    def _fill(self, view: memoryview) -> memoryview:
        rest = view
        while rest:
            try:
                size = self._connection.recv_into(rest, len(rest), socket.MSG_WAITALL)
            except OSError:
                size = 0
            if not size:
                raise LinkError(self._cause)
            rest = rest[size:]
        return view

    def _write(self, content: bytes | memoryview) -> None:
        try:
            self._connection.sendall(content)
        except OSError:
            raise LinkError(self._cause) from None


def _pieces(payload: memoryview) -> list[memoryview]:
    return [payload[first : first + PIECE] for first in range(0, len(payload), PIECE)]


def _digest(piece: memoryview) -> bytes:
    return hashlib.sha256(piece).digest()


def _joined(digests: list[Future[bytes]]) -> bytes:
    return b"".join(digest.result() for digest in digests)

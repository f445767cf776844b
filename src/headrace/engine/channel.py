"""Typed messages over one end of a socket pair: a length, then that many bytes of MessagePack.

A socket pair has no address, so nothing else can connect to it, and each side reads the end of
the stream the moment that the other dies, however it died.
"""

import logging
import os
import select
import socket
import struct
import time
from contextlib import suppress
from queue import SimpleQueue
from typing import Any, Generic, TypeVar

import msgspec

Incoming = TypeVar("Incoming")
Outgoing = TypeVar("Outgoing")

HEADER = struct.Struct("<Q")
READ_SIZE = 1 << 18


def frame(message: object) -> bytes:
    body = msgspec.msgpack.encode(message)
    return HEADER.pack(len(body)) + body


class Channel(Generic[Incoming, Outgoing]):
    def __init__(self, connection: socket.socket, incoming: Any) -> None:
        self.connection = connection
        self._decoder = msgspec.msgpack.Decoder(incoming)
        self._buffer = bytearray()

    @property
    def writable(self) -> bool:
        """Whether a short message could be sent without waiting."""
        return self._await(select.POLLOUT, 0)

    def readable_within(self, milliseconds: float) -> bool:
        """Whether `receive` need not wait: bytes have come, or the end has."""
        return self._await(select.POLLIN, milliseconds)

    def watch(self, until: float) -> None:
        """Wait to be readable, or for that monotonic time, and keep the core meanwhile."""
        while time.monotonic() < until and not self.readable_within(0):
            pass

    def send(self, message: Outgoing) -> None:
        self.write(frame(message))

    def write(self, encoded: bytes) -> None:
        """Blocks until all is sent, even if an event loop has made the socket non-blocking."""
        unsent = memoryview(encoded)
        while unsent:
            try:
                unsent = unsent[self.connection.send(unsent) :]
            except BlockingIOError:
                self._await(select.POLLOUT, None)

    def receive(self) -> list[Incoming]:
        """Wait for bytes, and return the messages they complete. Raises EOFError at the end."""
        try:
            data = self.connection.recv(READ_SIZE)
        except BlockingIOError:
            return []
        except OSError as error:
            raise EOFError from error
        if not data:
            raise EOFError
        self._buffer += data
        messages = []
        while len(self._buffer) >= HEADER.size:
            end = HEADER.size + HEADER.unpack_from(self._buffer)[0]
            if len(self._buffer) < end:
                break
            messages.append(self._decoder.decode(self._buffer[HEADER.size : end]))
            del self._buffer[:end]
        return messages

    def _await(self, event: int, milliseconds: float | None) -> bool:
        poller = select.poll()
        poller.register(self.connection, event)
        return bool(poller.poll(milliseconds))


def listen(channel: Channel[Incoming, Any], inbox: SimpleQueue[Incoming]) -> None:
    """Queue messages, and end this process when the other goes, even in mid-load."""
    try:
        with suppress(EOFError):
            while True:
                for message in channel.receive():
                    inbox.put(message)
    except Exception:
        logging.getLogger("headrace.engine").exception("The engine got a message it cannot read")
        os._exit(1)
    os._exit(0)

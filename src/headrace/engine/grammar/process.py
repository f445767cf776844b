"""The engine's handle on a grammar process."""

import mmap
import os
import tempfile
import weakref
from contextlib import suppress

import msgspec
import numpy as np

from headrace.engine.channel import Channel
from headrace.engine.child import Child
from headrace.protocol.grammar import FREE, Notice, Order, mask_bytes
from headrace.protocol.messages import Vocabulary


class SharedMasks:
    """They outlive any one process, since the device may still be reading them when it dies."""

    def __init__(self, vocab_size: int, rows: int) -> None:
        width, self.descriptor = mask_bytes(vocab_size), _memory_file()
        weakref.finalize(self, os.close, self.descriptor)
        os.ftruncate(self.descriptor, (1 + rows) * width)
        self.rows = np.frombuffer(mmap.mmap(self.descriptor, 0), np.uint8).reshape(-1, width)
        self.rows[FREE] = 0xFF


class GrammarProcess:
    """Starts the process without waiting for it."""

    def __init__(self, vocabulary: Vocabulary, masks: SharedMasks) -> None:
        self.listening = False  # until it says so, sending could block
        # A file, since a pipe would hold the engine until the process had started and read it.
        with tempfile.TemporaryFile() as source:
            source.write(msgspec.msgpack.encode(vocabulary))
            source.seek(0)
            self.child = Child("headrace.engine.grammar", [masks.descriptor], source)
        self.channel = Channel[Notice, Order](self.child.connection, Notice)

    def send(self, order: Order) -> None:
        with suppress(ConnectionError):  # the channel's next read will say that it died
            self.channel.send(order)


def _memory_file() -> int:
    """The descriptor of a file with no name, and no disk behind it where the system allows."""
    if hasattr(os, "memfd_create"):
        return os.memfd_create("masks")
    with tempfile.TemporaryFile() as file:
        return os.dup(file.fileno())

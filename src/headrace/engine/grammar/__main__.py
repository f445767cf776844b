"""A grammar process. Its arguments are the descriptors of its channel and of the shared masks.

It reads a `Vocabulary` from stdin, and ends when the engine does.
"""

import mmap
import os
import socket
import sys
import threading
import time
from collections import defaultdict
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from functools import partial

import msgspec
import numpy as np

from headrace.engine.channel import Channel
from headrace.engine.grammar.backend import Mask
from headrace.engine.grammar.matchers import Cursor, Matchers
from headrace.malloc import keep_little_spare, trim_heap
from headrace.protocol.grammar import (
    Compile,
    Compiled,
    Fill,
    Forget,
    Listening,
    Notice,
    Order,
    mask_bytes,
)
from headrace.protocol.messages import Vocabulary

STACK_BYTES = 64 << 20  # well beyond that on which the front end tried each grammar
REST_MILLISECONDS = 500  # with no order, after which free memory is given back


def serve(channel: Channel[Order, Notice], matchers: Matchers, masks: Mask) -> None:
    # This thread sends only when the engine waits for it, or each could block the other's sending.
    announcer, sending = ThreadPoolExecutor(1), threading.Lock()

    def send(notice: Notice) -> None:
        with sending:
            channel.send(notice)

    def announce(ids: list[int], start: Future[Cursor]) -> None:
        error = start.exception()
        announcer.submit(send, Compiled(ids, str(error) if error else None))

    send(Listening())
    order, answered, awake_until = None, 0.0, 0.0
    while True:
        channel.watch(awake_until)
        if isinstance(order, Forget) and not channel.readable_within(REST_MILLISECONDS):
            trim_heap()
        for order in channel.receive():
            match order:
                case Compile(constraints):
                    waiting = defaultdict(list)
                    for request_id, constraint in constraints.items():
                        waiting[matchers.open(request_id, constraint)].append(request_id)
                    for start, ids in waiting.items():
                        start.add_done_callback(partial(announce, ids))
                case Fill(tokens, drafts, first, watch):
                    short = time.monotonic() - answered < watch  # or watching would be in vain
                    filled = matchers.fill(tokens, masks[first:])
                    matchers.fill_drafts(drafts, filled, masks[first:])
                    send(filled)
                    answered = time.monotonic()
                    awake_until = answered + watch * short
                case Forget(ids):
                    for request_id in ids:
                        matchers.forget(request_id)


def main() -> None:
    keep_little_spare()
    threading.stack_size(STACK_BYTES)
    sys.setswitchinterval(2e-4)  # so that a step's masks do not queue behind a compiling thread
    connection, shared = map(int, sys.argv[1:])
    vocabulary = msgspec.msgpack.decode(sys.stdin.buffer.read(), type=Vocabulary)
    try:
        matchers = Matchers(vocabulary)
    except ValueError as error:
        sys.exit(f"llguidance cannot read this model's tokenizer: {error}")
    masks = np.frombuffer(mmap.mmap(shared, 0), np.uint8).reshape(-1, mask_bytes(vocabulary.size))
    with suppress(EOFError, ConnectionError):
        serve(Channel(socket.socket(fileno=connection), Order), matchers, masks)
    os._exit(0)  # without waiting for a grammar that is still being compiled


if __name__ == "__main__":
    main()

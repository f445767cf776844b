import math
import socket
import threading
import time

import msgspec
import pytest

from headrace.engine.channel import HEADER, Channel
from headrace.protocol.messages import Abort, Command


@pytest.mark.parametrize("piece", [1, 7, 1000])
def test_messages_arrive_whole_however_the_bytes_are_cut(piece):
    messages = [Abort([]), Abort(list(range(100))), Abort([7])]
    bodies = [msgspec.msgpack.encode(message) for message in messages]
    data = b"".join(HEADER.pack(len(body)) + body for body in bodies)
    ours, theirs = socket.socketpair()
    with ours:
        channel, received = Channel(ours, Command), []
        with theirs:
            for start in range(0, len(data), piece):
                theirs.sendall(data[start : start + piece])
                received += channel.receive()
        assert received == messages
        with pytest.raises(EOFError):
            channel.receive()


def test_watching_ends_with_its_time_a_message_or_the_other_side():
    ours, theirs = socket.socketpair()
    with ours:
        channel = Channel(ours, Command)
        with theirs:
            channel.watch(time.monotonic() + 0.001)
            assert not channel.readable_within(0)
            threading.Timer(0.01, Channel(theirs, Command).send, [Abort([7])]).start()
            channel.watch(math.inf)
            assert channel.readable_within(0) and channel.receive() == [Abort([7])]
        channel.watch(math.inf)
        with pytest.raises(EOFError):
            channel.receive()


def test_a_large_message_arrives_whole_through_a_socket_that_uvloop_made_non_blocking():
    message, received = Abort(list(range(1_000_000))), []
    ours, theirs = socket.socketpair()
    ours.setblocking(False)
    with ours, theirs:
        sender, receiver = Channel(ours, Command), Channel(theirs, Command)
        assert sender.receive() == []

        def send():
            try:
                sender.send(message)
            finally:
                ours.shutdown(socket.SHUT_WR)

        thread = threading.Thread(target=send)
        thread.start()
        while not received:
            received += receiver.receive()
        thread.join()
    assert received == [message]

"""The client's writes, with the test standing where the engine would."""

import socket
from unittest.mock import Mock

import pytest

from headrace.engine import client as client_module
from headrace.engine.channel import Channel
from headrace.engine.client import EngineClient
from headrace.protocol.array import Array
from headrace.protocol.messages import Abort, Command, Submit

BULKY = Submit([], {b"key": {"pixels": Array("u1", (2**23,), bytes(2**23))}})


@pytest.fixture
def ends(monkeypatch):
    ours, theirs = socket.socketpair()
    with ours, theirs:
        theirs.settimeout(30)
        monkeypatch.setattr(client_module, "Child", lambda *_, **__: Mock(connection=ours))
        yield EngineClient(), Channel(theirs, Command)


@pytest.mark.parametrize("large", [BULKY, Abort(list(range(10**6)))], ids=["media", "long"])
def test_an_engine_that_reads_nothing_holds_up_no_caller_and_order_is_kept(ends, large):
    (client, engine), commands, received = ends, [Abort([1]), large, Abort([2]), large], []
    for command in commands:
        client.send(command)  # nothing reads yet
    while len(received) < len(commands):
        received += engine.receive()
    assert received == commands


def test_a_write_that_fails_ends_the_engine_so_that_no_request_waits_for_ever(ends):
    client, _ = ends
    client._channel.write = Mock(side_effect=MemoryError)
    client.send(BULKY)
    client._backlog.result()
    client._child.process.terminate.assert_called_once()

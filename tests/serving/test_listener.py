import asyncio
import socket
from contextlib import ExitStack

import uvloop

from headrace.serving.listener import BACKLOG, entrances, listen

BURST = 100  # within the smallest backlog that a kernel allows by default


def test_a_burst_of_clients_is_accepted_in_a_few_turns_of_the_loop():
    accepted = []

    class Visitor(asyncio.Protocol):
        def connection_made(self, transport):
            accepted.append(transport)
            transport.close()

    async def turns_to_accept(stack):
        listener = stack.enter_context(listen("127.0.0.1", 0))
        for _ in range(BURST):
            stack.enter_context(socket.create_connection(listener.getsockname()))
        for each in entrances(listener):
            server = await asyncio.get_running_loop().create_server(
                Visitor, sock=each, backlog=BACKLOG
            )
            stack.callback(server.close)
        turns = 0
        while len(accepted) < BURST and turns < BURST:
            await asyncio.sleep(0)
            turns += 1
        return turns

    async def main():
        with ExitStack() as stack:
            return await turns_to_accept(stack)

    assert uvloop.run(main()) <= 8

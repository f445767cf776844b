"""How long streams pause when a busy server's engine is killed, and when it is frozen.

Exits with 1 if a pause is over 20 s. An answer that is cut short or refused is an error.

Usage: recovery.py [--clients 16] MODEL [SERVE FLAGS]
"""

import argparse
import asyncio
import signal
import sys
import tempfile
import time
from contextlib import aclosing
from itertools import pairwise
from pathlib import Path

from reliability.subject import Subject, served

from headrace.api.openai.client import Chunk, connect

TOKENS, TARGET_SECONDS = 200, 20


async def longest_pause(server: Subject, clients: int, blow: signal.Signals) -> float:
    """The blow falls once every client has had a token."""
    arrivals: list[list[float]] = [[] for _ in range(clients)]
    lengths: list[int] = []
    engine = next(process for name, process in server.processes() if name == "engine")

    async def ask(number: int) -> None:
        def hear(chunk: Chunk) -> None:
            arrivals[number].append(time.perf_counter())
            if len(arrivals[number]) == 1 and all(arrivals):
                engine.send_signal(blow)
            if chunk.usage:
                lengths.append(chunk.usage.completion_tokens)

        body = {"prompt": [100 + number] * 32, "max_tokens": TOKENS, "ignore_eos": True}
        body["stream_options"] = {"include_usage": True}
        await client.stream("/completions", body, hear)

    async with aclosing(await connect(server.url)) as client:
        await asyncio.gather(*map(ask, range(clients)))
    assert lengths == [TOKENS] * clients, "an answer was cut short"
    assert not engine.is_running(), "the answers had ended before the blow"
    return max(later - earlier for times in arrivals for earlier, later in pairwise(times))


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("--clients", type=int, default=16)
    arguments, flags = parser.parse_known_args()
    pauses = []
    with tempfile.TemporaryDirectory() as folder, served(flags, Path(folder, "log")) as server:
        for name, blow in [("Killed", signal.SIGKILL), ("Frozen", signal.SIGSTOP)]:
            pauses.append(asyncio.run(longest_pause(server, arguments.clients, blow)))
            print(f"{name}: every answer is whole, after a pause of {pauses[-1]:.1f} s", flush=True)
    return int(max(pauses) > TARGET_SECONDS)


if __name__ == "__main__":
    sys.exit(main())

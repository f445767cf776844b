"""How long streams pause when a busy server's engine is killed, and when it is frozen.

Exits with 1 if a pause is over 20 s. An answer that is cut short or refused is an error.

Usage: recovery.py [--clients 16] MODEL [SERVE FLAGS]
"""

import argparse
import asyncio
import signal
import sys
import tempfile
from functools import partial
from pathlib import Path

from reliability.subject import Subject, served
from serving import streamed
from workloads import Workload

TOKENS, TARGET_SECONDS = 200, 20


async def longest_pause(server: Subject, clients: int, blow: signal.Signals) -> float:
    """The blow falls once every client has had a token."""
    engine = next(process for name, process in server.processes() if name == "engine")
    work = Workload([[100 + number] * 32 for number in range(clients)], [TOKENS] * clients, 1.0)
    run = await streamed(server.url, work, begun=partial(engine.send_signal, blow), ignore_eos=True)
    assert not engine.is_running(), "the answers had ended before the blow"
    return float(run.gaps.max())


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

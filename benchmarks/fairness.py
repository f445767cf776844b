"""One tenant's median time to a first token, alone and under another tenant's floods.

It starts a server with a keys file. Each flood asks for the most urgent priority, and keeps three
times as many requests open as there are slots. The target is a ratio of at most 2.

Usage: fairness.py [--prompt 512] [--probes 9] [--slots 16] [--budget 1024] MODEL [SERVE FLAGS]
"""

import argparse
import asyncio
import json
import random
import socket
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from statistics import median

import aiohttp

CHANCE = random.Random(0)


async def ask(http: aiohttp.ClientSession, key: str, prompt: int, answer: int) -> float:
    """Returns the time to the first token. No two prompts share a prefix."""
    body = {"prompt": CHANCE.choices(range(100, 1000), k=prompt), "max_tokens": answer}
    body |= {"ignore_eos": True, "stream": True, "priority": -100 if key == "loud" else 0}
    sent = time.perf_counter()
    async with http.post("/v1/completions", json=body, headers={"x-api-key": key}) as reply:
        while not (line := await reply.content.readline()).startswith(b"data:"):
            assert line, "the stream ended with no token"
        waited = time.perf_counter() - sent
        await reply.read()
    return waited


async def flood(http: aiohttp.ClientSession, prompt: int, answer: int) -> None:
    while True:
        await ask(http, "loud", prompt, CHANCE.randint(answer, 2 * answer))


async def probe(http: aiohttp.ClientSession, args: argparse.Namespace, pause: float) -> float:
    waits = []
    for _ in range(args.probes):
        await asyncio.sleep(CHANCE.uniform(pause, 2 * pause))
        waits.append(await ask(http, "quiet", args.prompt, 2))
    return median(waits)


async def measure(url: str, args: argparse.Namespace) -> bool:
    floods = {"slots": (8, 2 * args.prompt), "budget": (3 * args.prompt, 1)}
    floods["slots and budget"] = args.prompt // 2, args.slots // 2
    floods["pages"] = args.prompt, args.prompt  # if --kv-cache-memory-bytes is small
    options = {"connector": aiohttp.TCPConnector(limit=0), "timeout": aiohttp.ClientTimeout()}
    async with aiohttp.ClientSession(url, raise_for_status=True, **options) as http:
        await ask(http, "quiet", args.prompt, 2)
        pause, ratios = 2 * await ask(http, "quiet", args.prompt, 2), []
        print(f"{'flood':18}{'alone ms':>10}{'flooded ms':>12}{'ratio':>7}")
        for name, shape in floods.items():
            alone = await probe(http, args, pause / 4)
            clients = [asyncio.create_task(flood(http, *shape)) for _ in range(3 * args.slots)]
            await asyncio.sleep(4 * pause)
            flooded = await probe(http, args, pause)
            assert not any(client.done() for client in clients), "the flood was refused"
            for client in clients:
                client.cancel()
            await asyncio.gather(*clients, return_exceptions=True)
            await asyncio.sleep(2 * pause)
            ratios.append(flooded / alone)
            print(f"{name:18}{alone * 1e3:10.1f}{flooded * 1e3:12.1f}{ratios[-1]:7.2f}", flush=True)
    return max(ratios) <= 2


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    for name, default in {"prompt": 512, "probes": 9, "slots": 16, "budget": 1024}.items():
        parser.add_argument(f"--{name}", type=int, default=default)
    args, flags = parser.parse_known_args()
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    with tempfile.TemporaryDirectory() as folder:
        tenants = [{"name": name, "keys": [name]} for name in ("quiet", "loud")]
        (keys := Path(folder, "keys.json")).write_text(
            json.dumps({"version": 1, "tenants": tenants})
        )
        flags += ["--keys-file", keys, "--port", port, "--log-level", "warning"]
        flags += ["--max-num-seqs", args.slots, "--max-num-batched-tokens", args.budget]
        server = subprocess.Popen([sys.executable, "-m", "headrace", "serve", *map(str, flags)])
        try:
            while server.poll() is None:  # once it listens, a request waits for the model
                with socket.socket() as knock:
                    if not knock.connect_ex(("127.0.0.1", port)):
                        break
                time.sleep(0.1)
            held = asyncio.run(measure(f"http://127.0.0.1:{port}", args))
        finally:
            server.terminate()
            server.wait()
    sys.exit(not held)


if __name__ == "__main__":
    main()

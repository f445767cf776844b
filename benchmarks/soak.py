"""Seeded mixed traffic against `headrace serve`, in rounds. docs/reliability.md has the method.

Exits with 1 if a check fails, and with 2 if the server did not start or has ended. SIGINT or
SIGTERM cuts the run short, and the verdict is then on what was seen. Other flags go to the server.

Usage: soak.py                                    a tiny model on the CPU, 10,000 requests
       soak.py --shape qwen3-0.6b --seconds 300   on a GPU
"""

import argparse
import asyncio
import json
import random
import signal
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import AsyncExitStack, suppress
from importlib.util import find_spec
from itertools import count, islice, takewhile
from pathlib import Path
from typing import Any

import aiohttp
import numpy as np
import uvloop
from reliability.callers import GrpcCaller, behave, misbehave
from reliability.record import Record
from reliability.subject import TINY, NotServingError, served, write_model
from reliability.traffic import GRPC, PASSING, STANDING, Call, Traffic
from safetensors.numpy import save_file

ROUNDS, PATIENCE_SECONDS, PROGRESS_SECONDS = 9, 120, 15
TINY_POOL_BYTES = 4 << 20  # two contexts
GRPC_MODULES = ("grpc", "grpc_tools", "grpc_health", "grpc_reflection")


class Soak:
    def __init__(self, record: Record, traffic: Traffic, args: argparse.Namespace) -> None:
        self._record, self._traffic, self._args = record, traffic, args
        self._subject = record.subject

    async def run(self) -> None:
        whole, args = asyncio.current_task(), self._args
        assert whole
        for number in (signal.SIGINT, signal.SIGTERM):
            asyncio.get_running_loop().add_signal_handler(number, whole.cancel)
        watcher = asyncio.create_task(self._watch(whole))
        for number in range(ROUNDS):
            seeds = (f"{args.seed}/{number}/{index}" for index in count())
            if args.seconds:
                end = self._record.started + args.seconds * (number + 1) / ROUNDS
                if time.monotonic() > self._record.started + args.seconds:
                    break
                await self._round(number, takewhile(_before(end), seeds))
            else:
                await self._round(number, islice(seeds, -(-args.requests // ROUNDS)))
            await asyncio.to_thread(self._record.rest)
        watcher.cancel()

    async def _watch(self, whole: asyncio.Task[Any]) -> None:
        for second in count(1):
            await asyncio.gather(asyncio.sleep(1), asyncio.to_thread(self._record.watch_device))
            if not second % PROGRESS_SECONDS:
                print(self._record.progress, flush=True)
            if self._subject.process.poll() is not None:
                whole.cancel()

    async def _round(self, number: int, seeds: Iterator[str]) -> None:
        """Its connections all close with it, so that descriptors can be counted."""

        async def client() -> None:
            for seed in seeds:
                await self._call(self._traffic.usual(random.Random(seed)), seed)
                await asyncio.sleep(0)

        async def burst(make: Callable[[random.Random], list[Call]], pause: float) -> None:
            await asyncio.sleep(pause)
            calls = make(random.Random(seed := f"{self._args.seed}/{number}/{make.__name__}"))
            await asyncio.gather(*(self._call(call, seed) for call in calls))

        async with AsyncExitStack() as stack:
            # An idle connection is dropped before the server would close it under a request.
            connector = aiohttp.TCPConnector(limit=0, keepalive_timeout=1)
            self._session = await stack.enter_async_context(
                aiohttp.ClientSession(self._subject.url, connector=connector)
            )
            if self._traffic.grpc:
                self._grpc = GrpcCaller(self._subject.await_number(r"Serving gRPC on \S*:(\d+)"))
                stack.push_async_callback(self._grpc.channel.close)
            bursts = burst(self._traffic.full_context, 0), burst(self._traffic.flood, 2)
            await asyncio.gather(*bursts, *(client() for _ in range(self._args.clients)))

    async def _call(self, call: Call, seed: str) -> None:
        try:
            async with asyncio.timeout(PATIENCE_SECONDS):
                if call.route == GRPC:
                    ending = await self._grpc.call(call, random.Random(seed))
                elif call.manner == "prompt":
                    ending = await behave(self._session, call)
                else:
                    ending = await misbehave(self._subject.port, call, random.Random(seed))
        except Exception as error:
            self._record.fault(call, seed, error)
        else:
            self._record.end(call, ending)


def _before(end: float) -> Callable[[str], bool]:
    return lambda _: time.monotonic() < end


def write_adapters(root: Path, config: dict[str, Any]) -> list[str]:
    """More than fit on the device or the host, of several ranks. Returns the server's flags."""
    hidden, heads = config["hidden_size"], config["num_attention_heads"]
    queries, source = heads * config.get("head_dim", hidden // heads), np.random.default_rng(0)
    sizes = {"self_attn.q_proj": (hidden, queries), "self_attn.o_proj": (queries, hidden)}
    sizes["mlp.up_proj"] = hidden, config["intermediate_size"]
    for name, rank in zip(STANDING + PASSING, (16, 8, 4, 16, 1), strict=True):
        tensors = {
            f"base_model.model.model.layers.{layer}.{site}.lora_{half}.weight": (
                source.normal(0, 0.01, size).astype(np.float16)
            )
            for layer in range(config["num_hidden_layers"])
            for site, (inputs, outputs) in sizes.items()
            for half, size in (("A", (rank, inputs)), ("B", (outputs, rank)))
        }
        (folder := root / name).mkdir(parents=True)
        save_file(tensors, folder / "adapter_model.safetensors")
        (folder / "adapter_config.json").write_text(json.dumps({"r": rank, "lora_alpha": rank}))
    flags = ["--enable-lora", "--max-loras=3", f"--allowed-lora-path={root}", "--lora-modules"]
    return flags + [f"{name}={root / name}" for name in STANDING]


def soak(args: argparse.Namespace, extra: list[str], root: Path) -> int:
    config, shapes = TINY, Path(__file__).parent / "shapes"
    if args.shape:
        config = json.loads((shapes / args.shape / "config.json").read_text())
    context = args.max_model_len or config["max_position_embeddings"]
    adapters = "adapters" not in args.without
    grpc = "grpc" not in args.without and all(map(find_spec, GRPC_MODULES))
    wanted = ["vllm:num_preemptions_total", "vllm:prefix_cache_hits_total"]
    # The stores of responses and of answers to draft from are small, so that they fill early.
    flags = [*write_model(root / "model", config), f"--max-model-len={context}"]
    flags += ["--responses-store-bytes=200000", *["--grpc-port=0"] * grpc]
    if args.shape:
        share = args.gpu_memory_utilization
        flags.append(f"--gpu-memory-utilization={share}")
    else:
        share = None
        flags += ["--device=cpu", f"--kv-cache-memory-bytes={TINY_POOL_BYTES}"]
    if adapters:
        flags += write_adapters(root / "adapters", config)
    if "speculation" not in args.without:
        drafts = {"method": "suffix", "suffix_decoding_max_cached_requests": 200}
        flags.append(f"--speculative-config={json.dumps(drafts)}")
        wanted.append("vllm:spec_decode_num_accepted_tokens_total")

    print(f"Starting the server. Adapters: {adapters}; gRPC: {grpc}", flush=True)
    with served(flags + extra, args.log or root / "log") as subject:
        print(subject.log[-1500:], flush=True)
        pool = subject.await_number(r"KV cache: .*?(\d+) tokens")
        answer = 128 if args.shape else 24
        traffic = Traffic(config["vocab_size"], context, pool, answer, adapters, grpc)
        record, whole = Record(subject, wanted, share), False
        try:
            with suppress(asyncio.CancelledError):
                uvloop.run(Soak(record, traffic, args).run())
                whole = True
        finally:
            if not whole:
                print("The run was cut short.")
            print(f"{args.shape or 'A tiny model'}, {args.clients} clients: {traffic}")
            passed = record.verdict()
        return 2 if subject.process.poll() is not None else int(not (passed and whole))


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.formatter_class = argparse.RawDescriptionHelpFormatter
    parser.add_argument("--shape", help="a dense model under shapes/, run on an NVIDIA GPU")
    parser.add_argument("--max-model-len", type=int, help="Default: the model's whole context")
    parser.add_argument("--gpu-memory-utilization", type=float, default=0.92)
    parser.add_argument("--requests", type=int, default=10_000, help="apart from the bursts")
    parser.add_argument("--seconds", type=float, help="of traffic, in place of --requests")
    parser.add_argument("--clients", type=int, default=64)
    parser.add_argument("--seed", type=int, default=0)
    parts = ["adapters", "speculation", "grpc"]
    parser.add_argument("--without", nargs="+", choices=parts, default=[])
    parser.add_argument("--log", type=Path, help="where to keep the server's log")
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that the server is stopped
    with tempfile.TemporaryDirectory() as root:
        try:
            return soak(*parser.parse_known_args(), Path(root))
        except NotServingError as error:
            print(f"FAIL: {error}")
            return 2


if __name__ == "__main__":
    sys.exit(main())

"""What HTTP and structured output cost, with dummy weights and a tokenizer made up to fit them.

Exits with 1 if streaming keeps under 90% of the offline speed, or a schema costs 10% or more.

Usage: serving.py [SHAPE] [--schema-only | --many-schemas]
"""

import argparse
import asyncio
import json
import random
import socket
import string
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import aclosing, contextmanager, suppress
from copy import deepcopy
from functools import partial
from itertools import count
from pathlib import Path
from statistics import median
from typing import Any, NamedTuple

import numpy as np
import numpy.typing as npt
import uvloop
import workloads
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from headrace import LLM, SamplingParams
from headrace.api.openai.client import Chunk, ServerError, connect

CONTEXT, START_TIMEOUT = 16384, 300
CLIENTS, PROMPT_TOKENS, ANSWER_TOKENS, TURNS = 64, 512, 512, 3
RECORD: dict[str, Any] = {
    "type": "object",
    "properties": {
        "name": {"type": "string", "maxLength": 40},
        "age": {"type": "integer", "minimum": 0, "maximum": 120},
        "role": {"enum": ["miller", "carter", "smith"]},
    },
    "required": ["name", "age", "role"],
    "additionalProperties": False,
}
SCHEMA = {"type": "array", "items": RECORD, "minItems": 100}  # so that no answer ends early


def write_tokenizer(folder: Path, size: int) -> None:
    """Byte-level BPE with `size` tokens: every byte, and made-up words with or without a space."""
    source, special = random.Random(0), ["<unk>", "<s>", "</s>"]
    tokens = [*special, *sorted(pre_tokenizers.ByteLevel.alphabet())]
    vocab, merges = {token: index for index, token in enumerate(tokens)}, []
    stems = ["Ġ", *string.ascii_letters]
    while len(vocab) < size:
        stem, letter = source.choice(stems), source.choice(string.ascii_lowercase)
        if stem + letter not in vocab:
            vocab[stem + letter] = len(vocab)
            merges.append((stem, letter))
            stems += [stem + letter] * (len(stem) < 10)
    tokenizer = Tokenizer(models.BPE(vocab, merges))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens(special)
    tokenizer.save(str(folder / "tokenizer.json"))


@contextmanager
def served(shape: Path, *flags: str) -> Iterator[str]:
    """The URL of a server on loopback that is ready."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    url = f"http://127.0.0.1:{port}"
    with tempfile.TemporaryDirectory() as folder:
        write_tokenizer(Path(folder), json.loads((shape / "config.json").read_text())["vocab_size"])
        command = [sys.executable, "-m", "headrace", "serve", str(shape), f"--tokenizer={folder}"]
        command += ["--load-format=dummy", f"--max-model-len={CONTEXT}", f"--port={port}", *flags]
        with subprocess.Popen(command) as server:
            try:
                uvloop.run(wait_until_ready(url, server))
                yield url
            finally:
                server.terminate()


async def wait_until_ready(url: str, server: subprocess.Popen[bytes]) -> None:
    deadline = time.monotonic() + START_TIMEOUT
    while server.poll() is None and time.monotonic() < deadline:
        with suppress(ServerError):
            await streamed(url, workloads.Workload([[100, 101]], [1], 0.0), ignore_eos=True)
            return
        await asyncio.sleep(0.1)
    raise ServerError("The server did not start.")


def offline(shape: Path, work: workloads.Workload) -> float:
    params = [
        SamplingParams(temperature=work.temperature, max_tokens=length, ignore_eos=True)
        for length in work.output_lengths
    ]
    with LLM(shape, load_format="dummy", skip_tokenizer_init=True, max_model_len=CONTEXT) as llm:
        llm.generate([[100 + i] * 200 for i in range(64)], use_tqdm=False)
        started = time.perf_counter()
        llm.generate(work.prompts, params, use_tqdm=False)
        return time.perf_counter() - started


class Run(NamedTuple):
    seconds: float  # until the last answer ended
    late: float  # and until the last began
    gaps: npt.NDArray[np.float64]  # between one answer's events

    def __str__(self) -> str:
        usual, p99, longest = 1000 * np.percentile(self.gaps, [50, 99, 100])
        gaps = f"{usual:.2f} ms apart (p99 {p99:.1f}, longest {longest:.0f})"
        return f"{self.seconds:.2f} s: all had begun by {self.late:.2f} s, with events {gaps}"


async def streamed(
    url: str,
    work: workloads.Workload,
    own: Sequence[dict[str, Any]] = (),
    begun: Callable[[], None] | None = None,
    **fields: Any,
) -> Run:
    """Sends every request at once, with its `own` fields if any, and streams each to its end.

    `begun` is called when the last of them gets its first event.
    """
    produced: list[int] = []
    arrivals: list[list[float]] = [[] for _ in work.prompts]

    def hear(times: list[float], chunk: Chunk) -> None:
        times.append(time.perf_counter())
        if begun and len(times) == 1 and all(arrivals):
            begun()
        if chunk.usage:
            produced.append(chunk.usage.completion_tokens)

    shared = {"temperature": work.temperature, "stream_options": {"include_usage": True}} | fields
    bodies = [
        shared | {"prompt": prompt, "max_tokens": length}
        for prompt, length in zip(work.prompts, work.output_lengths, strict=True)
    ]
    for body, more in zip(bodies, own, strict=False):
        body |= more
    async with aclosing(await connect(url)) as client:
        started, counters = time.perf_counter(), [partial(hear, times) for times in arrivals]
        await asyncio.gather(*map(partial(client.stream, "/completions"), bodies, counters))
        seconds = time.perf_counter() - started
    assert sorted(produced) == sorted(work.output_lengths)
    late = max(times[0] for times in arrivals) - started
    return Run(seconds, late, np.concatenate([np.diff(times) for times in arrivals]))


def uniform(seed: int, answer_tokens: int = ANSWER_TOKENS) -> workloads.Workload:
    source = random.Random(seed)
    prompts = [source.choices(range(100, 10_000), k=PROMPT_TOKENS) for _ in range(CLIENTS)]
    return workloads.Workload(prompts, [answer_tokens] * CLIENTS, 0.6)


async def online(url: str, mixed: bool) -> list[float]:
    """Median seconds free and under the schema, and those of the mixed workload if it is asked."""
    free, shaped = {"ignore_eos": True}, {"structured_outputs": {"json": SCHEMA}}
    await streamed(url, uniform(0, 16), **free)
    await streamed(url, uniform(1, 16), **shaped)
    last = [await streamed(url, workloads.build("mixed"), **free)] if mixed else []
    seconds = []
    for seed, (name, fields) in enumerate([("free", free), ("schema", shaped)] * TURNS, 2):
        run = await streamed(url, uniform(seed), **fields)
        print(f"{name}: {run}", flush=True)
        seconds.append(run.seconds)
    return [median(seconds[::2]), median(seconds[1::2]), *(run.seconds for run in last)]


async def many_schemas(url: str) -> None:
    """Each client has a schema of its own, which it has sent before. There is no target."""

    def schemas(record: dict[str, Any]) -> list[dict[str, Any]]:
        each = [SCHEMA | {"items": record, "minItems": 100 + i} for i in range(CLIENTS)]
        return [{"structured_outputs": {"json": schema}} for schema in each]

    patterned = deepcopy(RECORD)
    patterned["properties"]["name"]["pattern"] = "^[a-zA-Z ]*$"
    kinds = {"free": [{"ignore_eos": True}] * CLIENTS}
    kinds |= {"a schema each": schemas(RECORD), "with a pattern": schemas(patterned)}
    seeds = count()
    for name, own in kinds.items():
        for _ in range(2):  # the second finds every grammar process started
            await streamed(url, uniform(next(seeds), 16), own)
        for _ in range(2):
            print(f"{name}: {await streamed(url, uniform(next(seeds)), own)}", flush=True)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("shape", nargs="?", default="qwen3-0.6b", help="a folder under shapes/")
    parser.add_argument("--schema-only", action="store_true", help="leave out the mixed workload")
    parser.add_argument("--many-schemas", action="store_true", help="one for each client, instead")
    arguments = parser.parse_args()
    shape = Path(__file__).parent / "shapes" / arguments.shape
    if arguments.many_schemas:
        with served(shape) as url:
            uvloop.run(many_schemas(url))
        return 0
    direct = None if arguments.schema_only else offline(shape, workloads.build("mixed"))
    with served(shape) as url:
        free, shaped, *mixed = uvloop.run(online(url, direct is not None))
    kept, cost = direct / mixed[0] if direct else 1, shaped / free - 1
    if direct:
        print(f"mixed: {direct:.2f} s offline, {mixed[0]:.2f} s streamed: {kept:.1%} of the speed")
    print(f"{CLIENTS} clients: {free:.2f} s, and {shaped:.2f} s under a schema: {cost:+.1%}")
    return int(kept < 0.9 or cost >= 0.1)


if __name__ == "__main__":
    sys.exit(main())

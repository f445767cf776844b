"""What a token costs at ten times the usual prompt length, client count and batch file size.

Time is the CPU time of the processes, with attention's arithmetic taken out by a plugin.
docs/reliability.md has the method. Exits with 1 if a cost grows by more than 1.5 times.

Usage: growth.py [parts] [server] [cache] [batch]
"""

import argparse
import asyncio
import json
import os
import random
import resource
import subprocess
import sys
import tempfile
import time
from collections import Counter, defaultdict
from collections.abc import Iterator
from contextlib import aclosing, contextmanager, suppress
from itertools import count
from pathlib import Path
from typing import Any

import psutil
import uvloop
from reliability.parts import ANSWER, CLIENTS, PARTS, PROMPT
from reliability.subject import TINY, Subject, resident_bytes, served, write_model

from headrace.api.openai.client import connect

Row = tuple[str, str, float, float]  # what, its unit, and its cost as usual and at ten times

LIMIT, SCALE, LINES, SHORT = 1.5, 10, 1000, 128
CONTEXT = 12 * PROMPT
MODEL = TINY | {"num_hidden_layers": 1, "max_position_embeddings": CONTEXT}
POOL_BYTES, TOKEN_BYTES = 256 << 20, 512
READ, WRITTEN = "vllm:prompt_tokens_total", "vllm:generation_tokens_total"
NO_ATTENTION = """\
from headrace.plugin import Plugin

ops = {"plan_attention": lambda batch, spec: None, "attend": lambda query, *_: query.contiguous()}
plugin = Plugin(ops=ops)
"""
_seeds = count()


def leave_attention_out(folder: Path) -> None:
    """For child processes. Keys and values are still computed, paged and stored."""
    (info := folder / "no_attention-1.dist-info").mkdir()
    (info / "METADATA").write_text("Metadata-Version: 2.1\nName: no_attention\nVersion: 1\n")
    (info / "entry_points.txt").write_text("[headrace.plugins]\nnone = no_attention:plugin\n")
    (folder / "no_attention.py").write_text(NO_ATTENTION)
    paths = filter(None, [str(folder), os.environ.get("PYTHONPATH")])
    os.environ |= {"PYTHONPATH": os.pathsep.join(paths), "OMP_NUM_THREADS": "1"}


def parts(model: list[str], root: Path) -> Iterator[Row]:
    """The best of three, each size in turn, so that both see the same machine."""
    for name, work in PARTS.items():
        best = {1: float("inf"), SCALE: float("inf")}
        for scale in [1, SCALE] * 3:
            started = time.process_time()
            tokens = sum(work(scale) for _ in range(SCALE // scale))
            best[scale] = min(best[scale], (time.process_time() - started) / tokens * 1e6)
        yield name, "us", best[1], best[SCALE]


def prompts(clients: int, length: int) -> list[list[int]]:
    return [random.Random(next(_seeds)).choices(range(3, 2048), k=length) for _ in range(clients)]


async def send(subject: Subject, bodies: list[dict[str, Any]]) -> None:
    async with aclosing(await connect(subject.url)) as client:
        routes = ["/completions" if "prompt" in body else "/chat/completions" for body in bodies]
        streams = zip(routes, bodies, strict=True)
        await asyncio.gather(*(client.stream(*each, lambda chunk: None) for each in streams))


def asking(each: list[Any], answer: int, **fields: Any) -> list[dict[str, Any]]:
    shared = {"max_tokens": answer, "ignore_eos": True, "temperature": 0} | fields
    return [shared | {"prompt": prompt} for prompt in each]


def cost(subject: Subject, counter: str, waves: list[list[dict[str, Any]]]) -> dict[str, float]:
    """Each process's microseconds for a token of the counter."""

    def spent() -> Counter[str]:
        return Counter({role: sum(each.cpu_times()[:2]) for role, each in subject.processes()})

    before, started = subject.metrics()[counter], spent()
    for wave in waves:
        uvloop.run(send(subject, wave))
    seconds, tokens = spent() - started, subject.metrics()[counter] - before
    return {role: seconds[role] / tokens * 1e6 for role in ("server", "engine")}


def answers(subject: Subject, length: int, **fields: Any) -> dict[str, float]:
    """The prompts are cached first. Sending them again, and finding them, counts."""
    uvloop.run(send(subject, asking(cached := prompts(CLIENTS, length), 1)))
    return cost(subject, WRITTEN, [asking(cached, 4 * ANSWER, **fields)])


def times(subject: Subject, scale: int) -> Iterator[tuple[str, dict[str, float]]]:
    """Both sizes do the same number of tokens, or of answers."""
    length, repeats = PROMPT * scale, range(SCALE // scale)

    def chat() -> dict[str, Any]:
        words = random.Random(next(_seeds)).choices("abcd", k=length // 2)
        turns = [" ".join(words[start : start + 64]) for start in range(0, len(words), 64)]
        return {"messages": [{"role": "user", "content": turn} for turn in turns], "max_tokens": 1}

    yield "chat prompt", cost(subject, READ, [[chat() for _ in range(CLIENTS)] for _ in repeats])
    waves = [asking(prompts(4, length), 1, prompt_logprobs=5) for _ in repeats]
    yield "scored prompt", cost(subject, READ, waves)
    yield "answer after it", answers(subject, length, stop="never again")
    yield "penalized answer after it", answers(subject, length, repetition_penalty=1.1)
    waves = [asking(prompts(CLIENTS * scale, SHORT), ANSWER // 2) for _ in repeats]
    yield "clients", cost(subject, WRITTEN, waves)
    usage = {"stream_options": {"include_usage": True, "continuous_usage_stats": True}}
    waves = [asking([prompts(CLIENTS * scale, 16)], ANSWER // 2, **usage) for _ in repeats]
    yield "prompts in one request", cost(subject, WRITTEN, waves)


def memory(subject: Subject, clients: int, length: int) -> dict[str, float]:
    """Bytes for each token that open requests hold: in their pages, and in the processes."""

    def resident() -> int:
        return sum(resident_bytes(each) for _, each in subject.processes())

    async def held() -> dict[str, float]:
        before, idle = subject.metrics(), resident()
        bodies = asking(prompts(clients, length), CONTEXT - length)  # so that none ends early
        work = asyncio.create_task(send(subject, bodies))
        now = Counter[str]()
        while now[WRITTEN] < clients * ANSWER // 4 or (now[READ] < clients * length):
            assert not work.done(), work.result()
            await asyncio.sleep(0.02)
            now = (levels := await asyncio.to_thread(subject.metrics)) - before
        grown = resident() - idle
        work.cancel()
        assert (running := levels["vllm:num_requests_running"]) == clients, f"{running} ran"
        tokens = now[READ] + now[WRITTEN]
        pages = levels["vllm:kv_cache_usage_perc"] * POOL_BYTES
        return {"pages": pages / tokens, "processes": grown / tokens}

    return uvloop.run(held())


def cache(model: list[str], root: Path) -> Iterator[Row]:
    """In a new server each time, since a process keeps the memory that it has touched."""

    def measure(clients: int, length: int) -> dict[str, float]:
        with serving(model, root) as subject:
            return memory(subject, clients, length)

    usual = measure(CLIENTS, PROMPT)
    sizes = {"prompt length": (CLIENTS, PROMPT * SCALE), "clients": (CLIENTS * SCALE, PROMPT)}
    for name, size in sizes.items():
        for kind, large in measure(*size).items():
            yield f"memory, {kind}: {name}", "B", usual[kind], large


def server(model: list[str], root: Path) -> Iterator[Row]:
    """The best of three, since a case takes a few tenths of a second, counted in clock ticks."""
    costs = defaultdict[str, list[tuple[float, float]]](list)
    with serving(model, root) as subject:
        for _ in range(3):
            pairs = zip(times(subject, 1), times(subject, SCALE), strict=True)
            for (case, usual), (_, large) in pairs:
                for role in usual:
                    costs[f"{role}: {case}"].append((usual[role], large[role]))
    for name, runs in costs.items():
        yield name, "us", min(run[0] for run in runs), min(run[1] for run in runs)
    with serving([*model, '--speculative-config={"method": "suffix"}'], root) as subject:
        # A greedy answer repeats itself, and then the drafter never has to search.
        usual, large = (answers(subject, PROMPT * scale, temperature=1) for scale in (1, SCALE))
        yield "engine: answer after it, with drafts", "us", usual["engine"], large["engine"]


@contextmanager
def serving(model: list[str], root: Path) -> Iterator[Subject]:
    with served([*model, f"--max-num-seqs={CLIENTS * SCALE}"], root / "log") as subject:
        assert "Plugins: " in subject.log, subject.log
        uvloop.run(send(subject, asking(prompts(2, PROMPT), 8)))
        yield subject


def run_batch(model: list[str], root: Path, lines: int) -> tuple[float, int]:
    """CPU seconds and peak bytes, of all its processes."""
    source, target = root / f"in{lines}", root / f"out{lines}"
    target.unlink(missing_ok=True)  # or the run would resume it
    with source.open("w") as file:
        for number, body in enumerate(asking(prompts(lines, SHORT), 8, model="base")):
            row = {"custom_id": str(number), "url": "/v1/completions", "body": body}
            file.write(json.dumps(row) + "\n")
    command = [sys.executable, "-m", "headrace", "run-batch", *model, "-i", source, "-o", target]
    before, peak = sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2]), 0
    with psutil.Popen(command, stderr=subprocess.DEVNULL) as process:
        while process.poll() is None:
            with suppress(psutil.Error):
                peak = max(peak, sum(map(resident_bytes, [process, *process.children()])))
            time.sleep(0.1)
    rows = [json.loads(line) for line in target.read_text().splitlines()]
    assert [row["response"]["status_code"] for row in rows] == [200] * lines
    return sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2]) - before, peak


def batch(model: list[str], root: Path) -> Iterator[Row]:
    """A file of one line gives the cost of starting. The pool is small, so both files fill it."""
    pool, sizes = 16 << 20, (LINES, LINES * SCALE)
    model = [*model, f"--kv-cache-memory-bytes={pool}"]
    # Starting costs more than the smaller file, and varies, so each is the best of three.
    rounds = [[run_batch(model, root, lines) for lines in (1, *sizes)] for _ in range(3)]
    (start, _), *best = map(min, zip(*rounds, strict=True))
    seconds, peaks = zip(*best, strict=True)
    each = [(spent - start) / (8 * n) * 1e6 for spent, n in zip(seconds, sizes, strict=True)]
    yield "run-batch: lines", "us", each[0], each[1]
    yield "memory, run-batch: lines", "B", *(peak / (pool / TOKEN_BYTES) for peak in peaks)


def main() -> int:
    sections = {each.__name__: each for each in (parts, server, cache, batch)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sections", nargs="*", help=f"of {', '.join(sections)}. Default: all")
    chosen, worst = parser.parse_args().sections or [*sections], 0.0
    if unknown := set(chosen) - set(sections):
        parser.error(f"There is no section {min(unknown)}.")
    with tempfile.TemporaryDirectory() as folder:
        leave_attention_out(root := Path(folder))
        model = write_model(root / "model", MODEL)
        model += ["--device=cpu", f"--kv-cache-memory-bytes={POOL_BYTES}"]
        print(f"{'for a token':46} {'usual':>9} {'ten times':>9}")
        for section in chosen:
            for name, unit, usual, large in sections[section](model, root):
                worst = max(worst, ratio := large / usual)
                row = f"{name:46} {usual:9.2f} {large:9.2f} {unit:2} {ratio:5.2f}x"
                print(row + " FAIL" * (ratio > LIMIT), flush=True)
    return int(worst > LIMIT)


if __name__ == "__main__":
    sys.exit(main())

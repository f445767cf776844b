"""Measure speculative decoding; exit with 1 if a target is missed.

`answers` runs real prompts through an engine with drafts and one without. The two take turns step
by step, so that a change in the machine's speed meets both. No prompt is asked twice.
`verify` times a step of 4 drafts a row beside a plain one, on a shape with dummy weights. On
Hopper, one engine times each of `--kernels` in turn: "tile=" and the fields of a Tile in
hopper/tiles.py, "short=" and those of ShortRows, or both joined by "+".

Usage: speculation.py answers [--model NAME] [--config JSON] [--workloads editing chat]
       speculation.py verify [--shape llama-3.1-8b] [--rows 1 8 32] [--profile]
                             [--kernels default tile=16,64,256,5+short=16,4,2,0.35]
"""

import argparse
import gc
import json
import random
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from functools import partial
from itertools import count, product
from pathlib import Path
from typing import Any, NamedTuple

import torch
from kernel_times import report

from headrace.config.engine import EngineConfig
from headrace.engine.core import Engine
from headrace.frontend.gate import read_end_tokens
from headrace.frontend.tokenizer import Tokenizer
from headrace.models.files import METADATA, TOKENIZER, fetch
from headrace.protocol.request import Request

CODE = '''def load_orders(path):
    """Read a CSV file of orders, and skip the rows that have no customer."""
    orders = []
    with open(path, newline="") as source:
        for row in csv.DictReader(source):
            if not row["customer"]:
                continue
            price = float(row["price"]) * int(row["quantity"])
            orders.append({"customer": row["customer"], "total": round(price, 2)})
    return sorted(orders, key=lambda order: order["total"], reverse=True)'''
LETTER = (
    "Dear Ms. Okafor, thank you for you're letter of 3 March. We have looked at the boiler in the "
    "east wing, and found that the pressure valve was instaled the wrong way round. Our engineer "
    "will come on Tuesday morning to replace it, and their will be no charge for the visit. Please "
    "make sure that someone is at home between eight and twelve, and that the cellar door is "
    "unlocked. We are sorry for the trouble that this has caused you and your tenants."
)
SETTINGS = """server:
  host: staging.example.com
  port: 8080
  workers: 4
  timeout_seconds: 30
database:
  name: inventory
  user: reader
  pool_size: 12
  retry_on_failure: true
logging:
  level: warning
  file: /var/log/inventory/server.log
  keep_days: 14"""
REPORT = (
    "The council met on Monday evening in the old corn exchange. It agreed to repair the "
    "footbridge over the mill race before the winter floods, at a cost of 48,000 pounds. The "
    "library will open on Sundays from the first of June, for a trial period of six months. A "
    "proposal to close the market square to cars was put off until the traffic survey is complete."
    " Residents of Orchard Lane asked for better street lighting, and the clerk will write to the "
    "county about it."
)
STAFF = """Maria Lindqvist, head of procurement, maria.lindqvist@northwind.example, Gothenburg
Tobias Achterberg, senior accountant, tobias.achterberg@northwind.example, Rotterdam
Priyanka Raghunathan, warehouse manager, priyanka.raghunathan@northwind.example, Leicester
Emeka Nwachukwu, customer support lead, emeka.nwachukwu@northwind.example, Dublin"""
LOG = """09:14:02 INFO worker 3 started job 8841 for customer Halvorsen
09:14:07 ERROR worker 3 could not reach the payment gateway at 10.4.2.19: connection timed out
09:14:09 INFO worker 1 finished job 8839 in 12.4 seconds
09:15:31 ERROR worker 2 rejected job 8843: the shipping address has no postal code
09:16:48 ERROR worker 1 ran out of disk space while writing /srv/exports/march-invoices.csv"""
TOPICS = [
    "why the sky is blue", "how bread rises", "what a mortgage is", "how bees find flowers",
    "why we have seasons", "how a bicycle stays up", "what causes tides", "how vaccines work",
    "why cats purr", "how glass is made", "what inflation does", "how rivers shape valleys",
    "why we dream", "how a compass works", "what makes thunder", "how cheese is aged",
]  # fmt: skip
FORMS = ["Explain {}.", "Tell a child {}.", "Write a poem about {}.", "Tell a story about {}."]


class Workload(NamedTuple):
    batches: list[list[str]]
    max_tokens: int
    least: float  # the speed to reach, as a multiple of that with no drafts


WORKLOADS = {
    "editing": Workload(
        [
            [
                f"Rename the variable orders to purchases. Give the whole code."
                f"\n\n```python\n{CODE}\n```"
            ],
            [f"Correct the spelling in this letter, and change nothing else.\n\n{LETTER}"],
            [f"Change the port to 9090, and give the whole file.\n\n```yaml\n{SETTINGS}\n```"],
        ],
        140,
        1.8,
    ),
    "extraction": Workload(
        [
            [
                f"{REPORT}\n\nQuote, word for word, "
                "the sentences about the footbridge and the library."
            ],
            [f"{STAFF}\n\nList each person's name and email address."],
            [f"{LOG}\n\nCopy out the lines of this log that contain ERROR."],
        ],
        120,
        1.8,
    ),
    "chat": Workload(
        [
            ["What should I think about before adopting a dog?"],
            ["Write a short story about a lighthouse keeper."],
            ["Why did the Roman Empire fall?"],
        ],
        120,
        0.97,
    ),
    "batch": Workload([[form.format(topic) for form in FORMS for topic in TOPICS]], 40, 0.97),
}
WARM_UP = Workload(
    [["Repeat this twice: The quick brown fox jumps over the lazy dog by the old stone bridge."]],
    48,
    0,
)
DRAFTS, MOST_COST = 4, 1.15
TIMED_STEPS, CONTEXT = 48, 512

ids = count()


@dataclass
class Tally:
    """The time of a batch is its prompts' until every request has a token, then its answers'."""

    prompt_seconds: float = 0.0
    answer_seconds: float = 0.0
    answer_tokens: int = 0
    tokens: int = 0


def race(
    engines: list[Engine], prompts: list[list[int]], tallies: list[Tally], **fields: Any
) -> None:
    unstarted, written = [set[int]() for _ in engines], [0] * len(engines)
    for engine, waiting in zip(engines, unstarted, strict=True):
        for prompt in prompts:
            engine.add(request := Request(next(ids), prompt, **fields))
            waiting.add(request.id)
    while busy := [index for index, engine in enumerate(engines) if not engine.idle]:
        index = min(busy, key=written.__getitem__)
        started = time.perf_counter()
        updates = engines[index].step()
        seconds, tally = time.perf_counter() - started, tallies[index]
        tokens = sum(len(update.tokens) for update in updates)
        if unstarted[index]:
            tally.prompt_seconds += seconds
        else:
            tally.answer_seconds += seconds
            tally.answer_tokens += tokens
        unstarted[index] -= {update.id for update in updates}
        written[index] += tokens
        tally.tokens += tokens


def answers(args: argparse.Namespace) -> bool:
    folder = fetch(args.model, METADATA + TOKENIZER)
    settings = {"max_model_len": 1024, "max_num_seqs": 64, "kv_cache_memory_bytes": 1 << 29}
    configs = [
        EngineConfig(model=args.model, speculative_config=entries, log_level="warning", **settings)
        for entries in ({}, args.config)
    ]
    engines, tokenizer = [Engine(config, folder) for config in configs], Tokenizer(folder)
    ends = frozenset(read_end_tokens(configs[0], folder, tokenizer))
    gc.freeze()

    def run(workload: Workload) -> list[Tally]:
        tallies = [Tally(), Tally()]
        for batch in workload.batches:
            chats = ([{"role": "user", "content": text}] for text in batch)
            prompts = [tokenizer.encode(tokenizer.template.render(chat), False) for chat in chats]
            race(engines, prompts, tallies, max_tokens=workload.max_tokens, stop_token_ids=ends)
        return tallies

    run(WARM_UP)
    print("| Workload | Plain, tokens/s | With drafts | Ratio | With prompts | Accepted | Target |")
    print("|---|---|---|---|---|---|---|")
    met = True
    for name in args.workloads:
        before = engines[1].load.acceptance
        tallies, after = run(WORKLOADS[name]), engines[1].load.acceptance
        assert before and after
        plain, drafted = (each.answer_tokens / each.answer_seconds for each in tallies)
        whole = [each.tokens / (each.prompt_seconds + each.answer_seconds) for each in tallies]
        accepted, least = sum(after.accepted) - sum(before.accepted), WORKLOADS[name].least
        met &= (reached := drafted / plain >= least)
        print(
            f"| {name} | {plain:.1f} | {drafted:.1f} | {drafted / plain:.2f} "
            f"| {whole[1] / whole[0]:.2f} | {accepted} of {after.drafted - before.drafted} "
            f"| {least}{'' if reached else ': MISSED'} |",
            flush=True,
        )
    return met


class Babble:
    """Stands in for a lookup, with drafts of a set length that are as good as never accepted."""

    length = 0

    def offer(self, sequence: object, unseen: int, most: int) -> list[float]:
        return [1.0] * min(self.length, most)

    def guess(self, sequence: object, count: int) -> list[int]:
        return random.choices(range(100, 1000), k=count)

    def finish(self, sequence: object) -> None:
        pass


@contextmanager
def using(kernels: str, engine: Any) -> Iterator[None]:
    """Record an idle engine's verifying steps again, with other kernels."""
    from headrace.platforms.gpu.attention import tiling
    from headrace.platforms.hopper import tiles

    before = tiles.TILES[8], tiling.SHORT_ROWS
    for name, _, fields in (choice.partition("=") for choice in kernels.split("+")):
        if name == "short":
            tiling.SHORT_ROWS = tiling.ShortRows(*json.loads(f"[{fields}]"))
        elif name == "tile":
            tiles.TILES[8] = (tiles.Tile(*json.loads(f"[{fields}]")),)
        elif name != "default":
            raise ValueError(f"--kernels has no choice {name!r}")
    tiling.choose_tiles.cache_clear()
    tiles.choose_tile.cache_clear()
    forward = engine._runner._forward
    graphs = forward._recordings._graphs
    with torch.inference_mode():
        forward.load_rows([], [])
        for shape in [shape for shape in graphs if shape.longest]:
            step = partial(forward._run_in_place, shape)
            step()
            graphs[shape] = forward._platform.record(step)
    yield
    tiles.TILES[8], tiling.SHORT_ROWS = before


def verify(args: argparse.Namespace) -> bool:
    folder = Path(__file__).parent / "shapes" / args.shape
    config = EngineConfig(
        model=str(folder),
        load_format="dummy",
        max_model_len=2048,
        max_num_seqs=max(args.rows),
        max_num_batched_tokens=CONTEXT,
        speculative_config={
            "method": "ngram",
            "num_speculative_tokens": DRAFTS,
            "self_tuning": False,
        },
        log_level="warning",
        **args.set,
    )
    engine, babble = Engine(config, folder), Babble()
    engine.scheduler._speculator._lookup = babble  # type: ignore[assignment, union-attr]
    gc.freeze()

    def milliseconds(drafts: int) -> float:
        babble.length = drafts
        for _ in range(8):
            engine.step()
        started = time.perf_counter()
        for _ in range(TIMED_STEPS):
            engine.step()
        return (time.perf_counter() - started) / TIMED_STEPS * 1000

    def compare(rows: int) -> tuple[float, float]:
        prompts = (random.choices(range(100, 1000), k=CONTEXT) for _ in range(rows))
        requests = [Request(next(ids), prompt, 1024) for prompt in prompts]
        for request in requests:
            engine.add(request)
        babble.length = 0
        for _ in range(rows + 4):
            engine.step()
        times = milliseconds(0), milliseconds(DRAFTS)
        for drafts in (0, DRAFTS) if args.profile else ():
            report(f"{drafts} drafts", partial(milliseconds, drafts))
        for request in requests:
            engine.abort(request.id)
        while not engine.idle:
            engine.step()
        return times

    print(f"| Requests | Plain step, ms | With {DRAFTS} drafts each | Ratio |\n|---|---|---|---|")
    met = True
    for kernels, rows in product(args.kernels or [""], args.rows):
        with using(kernels, engine) if kernels else nullcontext():
            plain, drafted = compare(rows)
        missed = rows == 1 and drafted / plain > MOST_COST
        met &= not missed
        ratio = f"{drafted / plain:.3f}{': MISSED' * missed}"
        print(f"| {rows} | {plain:.2f} | {drafted:.2f} | {ratio} | {kernels}".rstrip(), flush=True)
    return met


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", choices=["answers", "verify"])
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-360M-Instruct")
    parser.add_argument("--config", type=json.loads, default={"method": "suffix"})
    parser.add_argument("--workloads", nargs="+", choices=WORKLOADS, default=list(WORKLOADS))
    parser.add_argument("--shape", default="llama-3.1-8b", help="a folder name under shapes/")
    parser.add_argument("--rows", nargs="+", type=int, default=[1, 8, 32])
    parser.add_argument("--kernels", nargs="+", help="for verify")
    parser.add_argument("--profile", action="store_true", help="time each kernel too, for verify")
    parser.add_argument("--set", type=json.loads, default={}, help="more settings, for verify")
    args = parser.parse_args()
    sys.exit(0 if (answers if args.part == "answers" else verify)(args) else 1)


if __name__ == "__main__":
    main()

"""Times one layer of llama-3.1-8b's attention, in microseconds, with each of several tiles.

A tile is (rows, keys, warps, stages). The first line of a case is what the engine chooses.
"uniform" is what it runs under --deterministic, and "same" marks the tiles that give those bits.
"short" lines give values for SHORT_ROWS in platforms/gpu/attention/tiling.py.
"""

import argparse
from collections.abc import Callable
from functools import lru_cache, partial
from typing import Any, NamedTuple

import torch
from sweeping import compile_first, microseconds, platform
from torch import Tensor

from headrace.diagnostics.cases import row_tensors, slot_table
from headrace.ops.batch import AttentionSpec, KVCache
from headrace.platforms.gpu.attention import attend, tiling
from headrace.platforms.gpu.attention.decode import decode
from headrace.platforms.gpu.attention.plan import make_plan
from headrace.platforms.gpu.attention.prefill import prefill
from headrace.platforms.gpu.attention.tiling import ShortRows, Tile
from headrace.protocol.cache import PagedKV

SPEC = AttentionSpec(32, 128**-0.5, PagedKV(8, 128))
BF16, FP8 = torch.bfloat16, torch.float8_e4m3fn
# Each row is (tokens computed, tokens to compute now).
BATCHES = {
    "prompt of 8192": [(0, 8192)],
    "8 prompts of 1024": [(0, 1024)] * 8,
    "16 x 512 after 8000": [(8000, 512)] * 16,
    "16 x 8300": [(8200 + 13 * row, 1) for row in range(16)],
    "200 x 900": [(200 + 7 * row, 1) for row in range(200)],
    "1 x 400": [(400, 1)],
    "1 x 8000": [(8000, 1)],
    "1 x 400, 5 tokens": [(400, 5)],
    "1 x 8000, 5 tokens": [(8000, 5)],
    "32 x 900, 5 tokens": [(200 + 45 * row, 5) for row in range(32)],
}
FP8_TILES = [Tile(16, 64, *rest) for rest in ((4, 2), (4, 4), (2, 3), (1, 3), (8, 3))]
UNIFORM_TILES = [Tile(64, 64, 4, 2), Tile(64, 64, 4, 4), Tile(16, 64, 1, 3), Tile(16, 64, 4, 3)]
CHOSEN = tiling.SHORT_ROWS
SHORT = [
    ShortRows(*tile, cost)
    for tile in ((64, 4, 2), (64, 4, 3), (64, 8, 3), (16, 4, 2), (16, 4, 3))
    for cost in (1.0, 0.35)
]


class Case(NamedTuple):
    batch: str
    held: torch.dtype
    way: str  # chosen, short, portable or uniform
    tile: Any = None


def list_cases() -> list[Case]:
    cases = []
    for batch, rows in BATCHES.items():
        cases += [Case(batch, BF16, "chosen"), Case(batch, BF16, "uniform")]
        if rows[0][1] == 1:
            cases += [Case(batch, BF16, "uniform", tile) for tile in UNIFORM_TILES]
        elif rows[0][1] <= 8:
            cases += [Case(batch, BF16, "short", short) for short in SHORT]
        cases.append(Case(batch, FP8, "chosen"))
        if rows[0][1] > 8:
            cases.append(Case(batch, FP8, "portable"))
        elif rows[0][1] == 1 and len(rows) > 1:
            cases += [Case(batch, FP8, "portable", tile) for tile in FP8_TILES]
    return cases


@lru_cache(1)
def inputs(name: str, held: torch.dtype) -> tuple[Any, ...]:
    rows, device = BATCHES[name], platform().device
    table, slots, pages = slot_table(rows, device, platform().page_size, slots=256)
    *tensors, shape = row_tensors(slots, [count for _, count in rows], device)
    shape = shape._replace(longest=rows[0][1] if rows[0][1] > 1 else 0)
    torch.manual_seed(0)
    random = partial(torch.randn, dtype=BF16, device=device)
    cache = KVCache(*(random(pages, 8, table.page_size, 128).to(held) for _ in "kv"))
    return random(shape.tokens, 32, 128), cache, platform().ops.gather_batch(table, *tensors, shape)


def prepare(case: Case) -> Callable[[], Tensor]:
    query, cache, batch = inputs(case.batch, case.held)
    tiling.SHORT_ROWS = case.tile if case.way == "short" else CHOSEN
    tiling.choose_tiles.cache_clear()
    make = platform().ops.plan_attention if case.way == "chosen" else make_plan
    plan = batch.plans[SPEC] = make(batch, SPEC, uniform=case.way == "uniform")
    if not isinstance(case.tile, Tile):
        op = platform().ops.attend if case.way in ("chosen", "short") else attend
        return partial(op, query, cache, batch, SPEC)
    output, kernel = torch.empty_like(query), prefill if len(plan.prefill_work) else decode

    def run() -> Tensor:
        kernel(query, cache, batch, plan, None, output, tile=case.tile)
        return output

    return run


def warm(case: Case) -> None:
    prepare(case)()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--compile-only", action="store_true")
    parser.add_argument("--short", action="store_true", help="only the lines for short rows")
    cases, args = list_cases(), parser.parse_args()
    if args.short:
        cases = [case for case in cases if case.way == "short"]
    if args.compile_only:
        compile_first(warm, [(case,) for case in cases])
        return
    uniform = None
    for case in cases:
        name = f"{case.batch:20}{'fp8' if case.held is FP8 else 'bf16':6}{case.way:10}"
        name += f"{tuple(case.tile) if case.tile else ''!s:18}"
        try:
            run = prepare(case)
            time, same = microseconds([run] * 8), ""
            if case.way == "uniform":
                uniform = uniform if case.tile else run()
                same = "same" if case.tile and run().equal(uniform) else ""
            print(f"{name}{time:9.1f} {same}", flush=True)
        except Exception as error:
            print(f"{name} failed: {error!r:.300}", flush=True)


if __name__ == "__main__":
    main()

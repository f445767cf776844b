"""Times every path of the quantized linear layer beside bfloat16, on llama-3.1-8b's matrices.

Each line gives microseconds a call, for each matrix and for all four. A star marks the path that
platforms/gpu/quantized/tiling.py chooses. Gated calls include the activation. FP8's "op" line is
the platform's whole op, which on Hopper may fuse that activation.
"""

import argparse
import json
import multiprocessing
import os
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from functools import cache, partial
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from headrace.config.engine import EngineConfig
from headrace.diagnostics.quantized import LAYOUTS
from headrace.ops.experts import SILU
from headrace.platforms import select_platform
from headrace.platforms.gpu.experts.tiling import Tile
from headrace.platforms.gpu.quantized import linear, tiled, tiling, vector
from headrace.platforms.gpu.quantized.packing import Packed, pack

SHAPE = json.loads((Path(__file__).parent / "shapes/llama-3.1-8b/config.json").read_text())
HIDDEN, INNER = SHAPE["hidden_size"], SHAPE["intermediate_size"]
KV = HIDDEN // SHAPE["num_attention_heads"] * SHAPE["num_key_value_heads"]
MATRICES = {
    "qkv": (HIDDEN + 2 * KV, HIDDEN),
    "output": (HIDDEN, HIDDEN),
    "gate_up": (2 * INNER, HIDDEN),
    "down": (HIDDEN, INNER),
}
COLD_BYTES = 150 << 20  # of weights read in turn, so that none is still in the L2 cache
FEW_ROWS = 1024
RECORDED: list[Any] = []  # the graphs' memory pool lives only as long as one of them
OTHER_TILES = {
    16: [Tile(16, 128, 256, 4, 3), Tile(16, 128, 128, 4, 6)],
    64: [Tile(64, 128, 64, 4, 4)],
    256: [Tile(128, 256, 64, 8, 4), Tile(64, 128, 128, 4, 3)],
}


class Case(NamedTuple):
    rows: int
    layout: str
    path: str  # a function of `linear`, "project" or "op"
    tile: Tile | None = None  # in place of the chosen one
    longer: float = 1  # than the chosen span


def list_cases(rows: int, layouts: list[str], explore: bool) -> list[Case]:
    cases = [Case(rows, "bf16", "linear")]
    for layout in layouts:
        rounds = getattr(LAYOUTS[layout]((16, 256)), "rounds_inputs", False)
        paths = ["project"] * (rows == 1) + ["rounded" if rounds else "decoded"]
        paths += ["vendor_fp8", "op"] * (layout == "fp8")
        paths += ["unpacked"] * (rows > 64 and not rounds)
        cases += [Case(rows, layout, path) for path in paths]
        if explore and not rounds and 1 < rows <= FEW_ROWS:
            cases += [Case(rows, layout, "decoded", tile) for tile in OTHER_TILES.get(rows, [])]
            cases += [Case(rows, layout, "decoded", longer=longer) for longer in (0.5, 2)]
    return cases


@cache
def platform() -> Any:
    return select_platform(EngineConfig(model="", device="gpu"))


@cache
def weights(layout: str, matrix: str) -> list[Any]:
    """Copies of one matrix."""
    shape, device = MATRICES[matrix], platform().device
    if layout == "bf16":
        dense = torch.randn(shape, dtype=torch.bfloat16, device=device) / shape[1] ** 0.5
        copies = -(-COLD_BYTES // dense.nbytes)
        return [platform().ops.pack_linear(dense.clone(), None) for _ in range(copies)]
    (packed,) = pack([LAYOUTS[layout](shape, 0, device)], None, torch.bfloat16)
    tensors, copies = packed.tensors, -(-COLD_BYTES // packed.tensors.low.nbytes)
    clones = (tensors._make(t if t is None else t.clone() for t in tensors) for _ in range(copies))
    return [packed._replace(tensors=clone) for clone in clones]


def retiled(case: Case, x: Tensor, matrix: Packed, gating: Any, chained: bool) -> Tensor:
    tile = case.tile or tiling.choose_tile(x, len(x), matrix.form.low + matrix.form.high)
    steps = int(case.longer * tiling.choose_span(x, matrix.outputs, tile)) // tile.depth
    sums = tiled.multiply(x, None, matrix, tile, steps * tile.depth, x.dtype, chained)
    return tiled.finish(sums, gating, x.dtype, chained)


def prepare(case: Case, matrix: str) -> tuple[Callable[[Any], Tensor], bool]:
    """What runs one copy of the matrix, and whether that is the path that would be chosen."""
    ops, gated = platform().ops, matrix == "gate_up"
    x = torch.randn(case.rows, MATRICES[matrix][1], dtype=torch.bfloat16, device=platform().device)
    if case.layout == "bf16":
        return partial(ops.gated_linear if gated else ops.linear, x), False
    if case.path == "op":
        return lambda weight: ops.quantized_linear(x, [weight], gated), False
    path = vector.project if case.path == "project" else getattr(linear, case.path)
    if case.tile or case.longer != 1:
        path = partial(retiled, case)
    chained = isinstance(ops.run_quantized_experts, partial)
    chosen = path is linear.choose_path(x, weights(case.layout, matrix)[0])
    return lambda weight: path(x, weight, SILU if gated else None, chained), chosen


def warm(case: Case, matrix: str) -> None:
    """Leaves the case's kernels in Triton's cache."""
    prepare(case, matrix)[0](weights(case.layout, matrix)[0])


def microseconds(run: Callable[[Any], Tensor], copies: list[Any]) -> float:
    def work() -> None:
        for copy in copies:
            run(copy)

    run(copies[0])
    replay = platform().record(work)
    RECORDED.append(replay)
    start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    replay()
    start.record()
    for _ in range(3):
        replay()
    end.record()
    end.synchronize()
    return 1000 * start.elapsed_time(end) / (3 * len(copies))


def report(case: Case) -> None:
    times, name = [], f"{case.rows:5} {case.layout:10} {case.path}"
    name += f" {tuple(case.tile)}" if case.tile else ""
    name += f", span x {case.longer}" if case.longer != 1 else ""
    try:
        for matrix in MATRICES:
            (run, chosen), copies = prepare(case, matrix), weights(case.layout, matrix)
            times.append(microseconds(run, copies if case.rows <= FEW_ROWS else copies[:1]))
    except Exception as error:
        print(f"{name:50} failed: {error!r:.300}", flush=True)
        return
    cells = "".join(f"{time:9.1f}" for time in (*times, sum(times)))
    print(f"{name:50}{cells} {'*' * chosen}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, nargs="+", default=[1, 16, 64, 256, 8192])
    parser.add_argument("--layouts", nargs="+", choices=LAYOUTS, default=["awq", "fp8"])
    parser.add_argument("--explore", action="store_true", help="also try other tiles and splits")
    args = parser.parse_args()
    torch.set_num_threads(1)  # threads do not survive a fork
    cases = [case for rows in args.rows for case in list_cases(rows, args.layouts, args.explore)]
    # Compiling takes longer than timing, so forks do it side by side, before this takes the GPU.
    tasks = [(case, matrix) for matrix in MATRICES for case in cases if case.layout != "bf16"]
    forks = min(len(os.sched_getaffinity(0)), 12)
    with ProcessPoolExecutor(forks, multiprocessing.get_context("fork")) as pool:
        for task in tasks:
            pool.submit(warm, *task)  # what fails there is reported when it is timed
    print(f"{'rows':>5} {'layout':10} {'path':33}" + "".join(f"{m:>9}" for m in (*MATRICES, "all")))
    for case in cases:
        report(case)


if __name__ == "__main__":
    main()

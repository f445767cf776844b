"""Times Hopper's own linear layers beside the default path, on the matrices of one layer.

Each line gives microseconds a call, for each matrix. A star marks the tile that
platforms/hopper/tiles.py chooses. "=" says that a line gives the bits that the chosen tiles give,
and "!" that it does not. Gated calls include the activation. The last column runs the four
matrices in turn, with two norms between them.
"""

import argparse
import json
from dataclasses import astuple
from functools import cache, partial
from pathlib import Path
from typing import Any

import torch
from sweeping import compile_first, microseconds, platform
from torch import Tensor

from headrace.ops import matmul as vendor
from headrace.ops.matmul import LinearWeight
from headrace.platforms.gpu import activation
from headrace.platforms.gpu import matmul as portable
from headrace.platforms.gpu.attention.tiling import device_size
from headrace.platforms.gpu.experts.tiling import Tile as PortableTile
from headrace.platforms.hopper import invariant, matmul
from headrace.platforms.hopper.tiles import Tile, choose_tile

COLD_BYTES = 120 << 20  # of weights read in turn, so that none is still in the L2 cache
MOST_COPIES = 16
FEW = [
    *(Tile(16, 64, *ring) for ring in ((128, 5), (128, 10), (256, 5), (64, 10))),
    Tile(8, 64, 128, 6),
    Tile(64, 32, 128, 8),
    Tile(64, 32, 128, 4),
    PortableTile(16, 32, 256, 4, 4),  # on mma.sync, where all others are on wgmma
]
WIDE = [Tile(128, 128, 64, 6, 2), Tile(128, 256, 64, 4, 2), Tile(256, 128, 64, 4, 2)]
SOME = [Tile(64, 32, 128, 8), Tile(64, 64, 128, 6), Tile(64, 128, 64, 8)]
CANDIDATES = {
    16: FEW,
    32: [Tile(32, 64, 128, 8), Tile(32, 64, 128, 4), *SOME],
    64: [Tile(32, 64, 128, 8), *SOME, Tile(64, 64, 128, 3)],
    512: [*SOME[1:], Tile(128, 64, 64, 8, 2), Tile(128, 64, 128, 4, 2), *WIDE],
    1 << 30: WIDE,
}


def matrices_of(shape: str) -> dict[str, tuple[int, int]]:
    config = json.loads((Path(__file__).parent / "shapes" / shape / "config.json").read_text())
    hidden, inner, heads = (
        config[name] for name in ("hidden_size", "intermediate_size", "num_attention_heads")
    )
    size = config.get("head_dim", hidden // heads)
    return {
        "qkv": ((heads + 2 * config["num_key_value_heads"]) * size, hidden),
        "output": (hidden, heads * size),
        "gate_up": (2 * inner, hidden),
        "down": (hidden, inner),
    }


def random(*shape: int) -> Tensor:
    return torch.randn(shape, dtype=torch.bfloat16, device=platform().device)


@cache
def weights(shape: tuple[int, int]) -> list[LinearWeight]:
    matrix = random(*shape) / shape[1] ** 0.5
    copies = min(MOST_COPIES, max(4, -(-COLD_BYTES // matrix.nbytes)))
    return [LinearWeight(matrix.clone()) for _ in range(copies)]


def project(way: Any, x: Tensor, weight: LinearWeight, gated: bool) -> Tensor:
    if isinstance(way, Tile):
        return matmul.linear(x, weight, gated, way)
    if isinstance(way, PortableTile):
        return portable.linear(x, weight, gated, True, way)
    if way == "chosen":
        return invariant.linear(x, weight, gated)
    if way == "cuBLAS":
        return (activation.gated_linear if gated else vendor.linear)(x, weight)
    return (platform().ops.gated_linear if gated else platform().ops.linear)(x, weight)


def candidates(rows: int) -> list[Any]:
    return next(tiles for most, tiles in CANDIDATES.items() if rows <= most)


def warm(way: Any, shape: tuple[int, int], gated: bool) -> None:
    matrix = torch.empty(shape, dtype=torch.bfloat16, device=platform().device)
    project(way, matrix[:1], LinearWeight(matrix), gated)


def time_layer(way: Any, rows: int, matrices: dict[str, tuple[int, int]]) -> float:
    inputs = {name: random(rows, shape[1]) for name, shape in matrices.items()}
    scale = random(matrices["qkv"][1])

    def layer(copy: int) -> None:
        for name, shape in matrices.items():
            y = project(way, inputs[name], weights(shape)[copy], name == "gate_up")
            if name in ("output", "down"):
                platform().ops.rms_norm(y, scale, 1e-6)

    return microseconds([partial(layer, copy) for copy in range(4)])


def label(way: Any) -> str:
    if isinstance(way, PortableTile):
        return f"portable {tuple(way)}"
    return way if isinstance(way, str) else str(astuple(way))


def report(way: Any, rows: int, matrices: dict[str, tuple[int, int]]) -> None:
    line, processors = f"{rows:5} {label(way):32}", device_size(platform().device).processors
    try:
        for name, shape in matrices.items():
            run = partial(project, x=random(rows, shape[1]), gated=name == "gate_up")
            copies = weights(shape)
            time = microseconds([partial(run, way, weight=weight) for weight in copies])
            mark = "=" if run(way, weight=copies[0]).equal(run("chosen", weight=copies[0])) else "!"
            line += f"{time:8.1f}{'*' if way == choose_tile(rows, shape[0], processors) else mark}"
        print(f"{line}{time_layer(way, rows, matrices):8.1f}", flush=True)
    except Exception as error:
        print(f"{line} failed: {error!r:.300}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("shape", nargs="?", default="llama-3.1-8b")
    parser.add_argument(
        "--rows", type=int, nargs="+", default=[1, 5, 16, 32, 64, 128, 256, 512, 8192]
    )
    parser.add_argument("--compile-only", action="store_true")
    args = parser.parse_args()
    matrices = matrices_of(args.shape)
    if args.compile_only:
        ways = {way for rows in args.rows for way in candidates(rows)} | {"default"}
        compile_first(
            warm,
            [(way, shape, name == "gate_up") for name, shape in matrices.items() for way in ways],
        )
        return
    print(f"{'rows':>5} {'tile':32}" + "".join(f"{name:>8} " for name in (*matrices, "layer")))
    for rows in args.rows:
        for way in ["cuBLAS", "default", "chosen", *candidates(rows)]:
            report(way, rows, matrices)


if __name__ == "__main__":
    main()

"""Times Hopper's own linear layers beside the default path, on the matrices of one layer.

Each line gives microseconds a call, for each matrix. A star marks the tile that
platforms/hopper/tiles.py chooses. "=" says that a line gives the bits that the chosen tiles give,
and "!" that it does not. Gated calls include the activation. The last column runs the four
matrices in turn, with two norms between them. With --attend, it includes llama-3.1-8b's attention
for one short row, during which the next matrix can be on its way. Confirm a choice on whole steps,
with `speculation.py verify --kernels`: a kernel that wins here can lose there.
"""

import argparse
import json
from dataclasses import astuple
from functools import cache, partial
from pathlib import Path
from typing import Any

import torch
from attention_kernels import BF16, Case, prepare
from sweeping import compile_first, microseconds, platform
from torch import Tensor

from headrace.ops import matmul as vendor
from headrace.ops.matmul import LinearWeight
from headrace.platforms.gpu import activation
from headrace.platforms.gpu.attention.tiling import device_size
from headrace.platforms.hopper import invariant, matmul
from headrace.platforms.hopper.tiles import Tile, choose_tile

COLD_BYTES = 120 << 20  # of weights read in turn, so that none is still in the L2 cache
MOST_COPIES = 16
FEW = [Tile(16, 64, *ring) for ring in ((128, 5), (256, 5))]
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
    matrices = {
        "qkv": ((heads + 2 * config["num_key_value_heads"]) * size, hidden),
        "output": (hidden, heads * size),
    }
    if "moe_intermediate_size" in config:  # its experts have kernels of their own
        return matrices
    return matrices | {"gate_up": (2 * inner, hidden), "down": (hidden, inner)}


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
    if way == "chosen":
        return invariant.linear(x, weight, gated)
    if way == "cuBLAS":
        return (activation.gated_linear if gated else vendor.linear)(x, weight)
    return (platform().ops.gated_linear if gated else platform().ops.linear)(x, weight)


def ways(rows: int, brief: bool) -> list[Any]:
    candidates = next(tiles for most, tiles in CANDIDATES.items() if rows <= most)
    return ["cuBLAS", "default", "chosen", *([] if brief else candidates)]


def warm(way: Any, rows: int, shape: tuple[int, int], gated: bool) -> None:
    empty = partial(torch.empty, dtype=torch.bfloat16, device=platform().device)
    project(way, empty(rows, shape[1]), LinearWeight(empty(shape)), gated)


def attention(rows: int) -> Any:
    return prepare(Case("1 x 400" if rows == 1 else "1 x 400, 5 tokens", BF16, "chosen"))


def warm_attention(rows: int) -> None:
    attention(rows)()


def time_layer(way: Any, rows: int, matrices: dict[str, tuple[int, int]], attends: bool) -> float:
    attend = attention(rows) if attends else None
    inputs = {name: random(rows, shape[1]) for name, shape in matrices.items()}
    scale = random(matrices["qkv"][1])

    def layer(copy: int) -> None:
        for name, shape in matrices.items():
            y = project(way, inputs[name], weights(shape)[copy], name == "gate_up")
            if attend and name == "qkv":
                attend()
            if name in ("output", "down"):
                platform().ops.rms_norm(y, scale, 1e-6)

    return microseconds([partial(layer, copy) for copy in range(4)])


def label(way: Any) -> str:
    return way if isinstance(way, str) else str(astuple(way))


def report(way: Any, rows: int, matrices: dict[str, tuple[int, int]], attends: bool) -> None:
    line, processors = f"{rows:5} {label(way):32}", device_size(platform().device).processors
    try:
        for name, shape in matrices.items():
            run = partial(project, x=random(rows, shape[1]), gated=name == "gate_up")
            copies = weights(shape)
            time = microseconds([partial(run, way, weight=weight) for weight in copies])
            mark = "=" if run(way, weight=copies[0]).equal(run("chosen", weight=copies[0])) else "!"
            line += f"{time:8.1f}{'*' if way == choose_tile(rows, shape[0], processors) else mark}"
        print(f"{line}{time_layer(way, rows, matrices, attends):8.1f}", flush=True)
    except Exception as error:
        print(f"{line} failed: {error!r:.300}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("shapes", nargs="*", default=["llama-3.1-8b"])
    parser.add_argument(
        "--rows", type=int, nargs="+", default=[1, 5, 16, 32, 48, 64, 96, 112, 128, 256, 512, 8192]
    )
    parser.add_argument("--tiles-up-to", type=int, default=1 << 30, help="rows; then chosen only")
    parser.add_argument("--attend", action="store_true")
    parser.add_argument("--compile-only", action="store_true")
    args = parser.parse_args()
    lines = [(way, rows) for rows in args.rows for way in ways(rows, rows > args.tiles_up_to)]
    layers = {name: matrices_of(name) for name in args.shapes}
    if args.compile_only:
        matrices = [item for layer in layers.values() for item in layer.items()]
        compile_first(
            warm, [(*line, shape, name == "gate_up") for line in lines for name, shape in matrices]
        )
        if args.attend:
            compile_first(warm_attention, [(1,), (5,)])
        return
    for name, layer in layers.items():
        print(f"{'rows':>5} {name:32}" + "".join(f"{each:>8} " for each in (*layer, "layer")))
        for way, rows in lines:
            report(way, rows, layer, args.attend)


if __name__ == "__main__":
    main()

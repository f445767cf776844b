"""The tiles of matmul.py and strip.py. benchmarks/linear_kernels.py times them beside others."""

from dataclasses import dataclass
from functools import cache

from triton import cdiv


@dataclass(frozen=True)
class Tile:
    tokens: int
    columns: int  # rows of the weight matrix; 64 if there are fewer than 64 tokens
    depth: int  # inputs in one slot of the ring
    stages: int  # slots
    groups: int = 1  # of four warps, among which the tokens are divided


@dataclass(frozen=True)
class Strip:
    tokens: int  # at most: 8 or 16
    warps: int
    depth: int  # inputs that a warp reads at a time; a power of two, from 32
    stages: int  # such reads that are on their way at once
    prefetched: int  # MiB of a matrix that L2 is asked for while earlier kernels run
    registers: int  # of a thread


# The first that holds a step's tokens takes them. If none does, they go to matmul.py.
STRIPS = [Strip(8, 8, 128, 2, 8, 128)]

# For up to so many tokens, narrowest first. The first whose tiles take one lap is chosen, or else
# the last: narrow tiles fill the device, and wide ones read the tokens fewer times.
TILES = {
    8: (Tile(16, 64, 128, 5),),
    16: (Tile(16, 64, 256, 5),),
    32: (Tile(32, 64, 128, 8),),
    64: (Tile(64, 32, 128, 8), Tile(64, 64, 128, 6), Tile(64, 128, 64, 8)),
    128: (Tile(64, 64, 128, 6), Tile(128, 64, 64, 8, 2), Tile(128, 128, 64, 6, 2)),
}
MANY = Tile(128, 64, 64, 8, 2), Tile(128, 128, 64, 6, 2), Tile(128, 256, 64, 4, 2)


@cache
def choose_tile(tokens: int, width: int, processors: int) -> Tile:
    """For a matrix of `width` rows."""
    *narrow, widest = next((tiles for most, tiles in TILES.items() if tokens <= most), MANY)
    for tile in narrow:
        if cdiv(tokens, tile.tokens) * cdiv(width, tile.columns) <= processors:
            return tile
    return widest

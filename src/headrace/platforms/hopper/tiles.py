"""The tiles of matmul.py. benchmarks/linear_kernels.py times them beside others."""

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

"""Tile sizes, chosen from the tokens that an expert can expect and the size of the device."""

from typing import NamedTuple

from torch import Tensor

from headrace.platforms.gpu.attention import tiling


class Tile(NamedTuple):
    rows: int  # tokens
    columns: int  # rows of a weight matrix
    depth: int  # inputs taken at a time
    warps: int
    stages: int

    def options(self) -> dict[str, int]:
        sizes = {"ROWS": self.rows, "COLUMNS": self.columns, "DEPTH": self.depth}
        return sizes | {"num_warps": self.warps, "num_stages": self.stages}


# While an expert's tokens fit one tile, its weights are read once and reading is all that takes
# time. So a tile is taken while the average expert fills up to half or three quarters of it.
FEW, SOME, MANY = Tile(16, 64, 128, 4, 4), Tile(64, 128, 64, 4, 4), Tile(128, 256, 64, 8, 4)
FEW_TOKENS, SOME_TOKENS = 8, 48
FLOAT32 = Tile(32, 64, 32, 4, 2)  # multiplied without tensor cores, in registers

# A router's matrix is small. With few tokens, it is spread over as many programs as can be.
NARROW_ROUTER, WIDE_ROUTER = Tile(16, 16, 256, 4, 4), Tile(64, 64, 64, 4, 4)
NARROW_ROUTER_TOKENS = 512


def expert_tile(x: Tensor, tokens_per_expert: float) -> Tile:
    if tokens_per_expert <= FEW_TOKENS:
        return _fitted(FEW, x)
    return _fitted(SOME if tokens_per_expert <= SOME_TOKENS else MANY, x)


def uniform_tile(x: Tensor) -> Tile:
    """One for any number of tokens, since tiles of other heights may use other instructions."""
    return _fitted(SOME, x)


def router_tile(x: Tensor, uniform: bool = False) -> Tile:
    return _fitted(NARROW_ROUTER if uniform or len(x) <= NARROW_ROUTER_TOKENS else WIDE_ROUTER, x)


def _fitted(tile: Tile, x: Tensor) -> Tile:
    if x.element_size() > 2:
        return FLOAT32
    room = tiling.device_size(x.device).shared_memory
    if room < tiling.LARGE_SHARED_MEMORY:
        tile = tile._replace(columns=min(tile.columns, SOME.columns))
    stage = (tile.rows + tile.columns) * tile.depth * x.element_size()
    return tile._replace(stages=max(2, min(tile.stages, room // stage)))

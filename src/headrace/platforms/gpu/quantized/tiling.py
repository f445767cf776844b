"""Which kernel takes how many tokens, and in what tiles.

`benchmarks/quantized_kernels.py` times the paths side by side.
"""

import torch
import triton
from torch import Tensor

from headrace.platforms.gpu.attention import tiling
from headrace.platforms.gpu.experts.tiling import Tile

UNPACKED_TOKENS = 640  # above this, unpacking a matrix costs less than the vendor's product saves
VENDOR_FP8_TOKENS = 16  # above this, FP8 with one scale to a row goes to the vendor's library
FIXED_CHIP = (6, 1)  # the first of NVIDIA's with integer dot products

# For few, some and many tokens.
DECODING = Tile(16, 128, 128, 4, 4), Tile(64, 128, 128, 4, 3), Tile(128, 128, 64, 4, 4)
ROUNDED = Tile(16, 64, 128, 4, 6), Tile(64, 128, 128, 4, 4), Tile(128, 128, 128, 8, 3)
FLOAT32 = Tile(16, 64, 32, 4, 2)  # multiplied without tensor cores, in registers

PROGRAMS = {16: 4, 64: 2, 128: 2}  # that a processor needs to be busy, by a tile's tokens
MANY_PROGRAMS = 16  # to a processor
MOST_SPLITS, SHORTEST_SPLIT = 8, 512


def choose_tile(x: Tensor, tokens: float, bits: int) -> Tile:
    """`x` has the type that is multiplied."""
    if x.element_size() > 2:
        return FLOAT32
    tiles = ROUNDED if x.element_size() == 1 else DECODING
    tile = next((tile for tile in tiles if tokens <= tile.rows), tiles[-1])
    stage = (tile.rows * x.element_size() + tile.columns * bits // 8) * tile.depth
    room = tiling.device_size(x.device).shared_memory - tile.columns * tile.depth * 2
    return tile._replace(stages=max(2, min(tile.stages, room // stage)))


def choose_span(x: Tensor, outputs: int, tile: Tile) -> int:
    """The inputs that one program sums. Where tiles are too few, several programs share each."""
    tokens, inputs = x.shape
    tiles = triton.cdiv(tokens, tile.rows) * triton.cdiv(outputs, tile.columns)
    wanted = PROGRAMS[tile.rows] * tiling.device_size(x.device).processors // tiles
    # Partial sums go through memory, which is worth it for more inputs the more tokens there are.
    splits = max(1, min(wanted, MOST_SPLITS, inputs // max(SHORTEST_SPLIT, 16 * tile.rows)))
    return triton.cdiv(inputs, splits * tile.depth) * tile.depth


def choose_threads(x: Tensor, units: int, programs: int, fixed: bool) -> int:
    """For one token. Where programs are many, fewer threads spend less on adding up their sums."""
    many = not fixed and programs >= MANY_PROGRAMS * tiling.device_size(x.device).processors
    return min(max(triton.next_power_of_2(units), 32), 64 if many else 128)


def reaches(device: torch.device, capability: tuple[int, int]) -> bool:
    """Whether this is a GPU of NVIDIA's, of that compute capability or a later one."""
    nvidia = device.type == "cuda" and torch.version.hip is None
    return nvidia and torch.cuda.get_device_capability(device) >= capability

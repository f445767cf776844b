"""Tile sizes, chosen from the shape of the heads and the size of the device."""

from functools import cache
from typing import NamedTuple

import torch
import triton

from headrace.platforms.gpu.attention.geometry import Geometry, padded

LARGE_SHARED_MEMORY = 160 << 10


class Tile(NamedTuple):
    rows: int  # (token, head) pairs that share one KV head
    keys: int
    warps: int
    stages: int

    def options(self) -> dict[str, int]:
        return {
            "ROWS": self.rows,
            "KEYS": self.keys,
            "num_warps": self.warps,
            "num_stages": self.stages,
        }


class Split(NamedTuple):
    pieces: int  # how many to cut a step's decoding contexts into, if they are long enough
    shortest: int


class ShortRows(NamedTuple):
    """How heads of a usual size decode rows of several tokens."""

    rows: int  # of a tile, at most; further programs take the pairs that do not fit
    warps: int
    stages: int
    merge_cost: float  # of a piece's (token, head) pair, in cache entries read; it lengthens pieces


SHORT_ROWS = ShortRows(64, 4, 3, 0.35)


class DeviceSize(NamedTuple):
    processors: int
    shared_memory: int


@cache
def choose_tiles(
    heads: Geometry, longest: int, uniform: bool, size: int, held: int, device: torch.device
) -> tuple[Tile, Tile]:
    """For prefill and for decode. An element of a query has `size` bytes, and of the cache `held`.

    `longest` and `uniform` are the plan's.
    """
    prefill, decode = _plain_tiles(heads, size, device)
    if uniform:  # a tile's shape decides the order in which its weights are summed
        tile = prefill._replace(rows=max(prefill.rows, decode.rows))
        return tile, tile
    rows = max(decode.rows, min(padded(heads.group * longest), prefill.rows))
    if longest > 1 and decode.keys == 64:
        rows = max(decode.rows, min(rows, SHORT_ROWS.rows))
        decode = decode._replace(warps=SHORT_ROWS.warps, stages=SHORT_ROWS.stages)
    stages = decode.stages
    if held == 1 and decode.keys == 64:  # to have as many bytes on their way as with 16 bits
        stages += 1
    return prefill, decode._replace(rows=rows, stages=stages)


def _plain_tiles(heads: Geometry, element_size: int, device: torch.device) -> tuple[Tile, Tile]:
    group = padded(heads.group)
    key_bytes = (heads.key_block + heads.value_block) * element_size
    stages = 3 if device_size(device).shared_memory >= LARGE_SHARED_MEMORY else 2
    if heads.latent and 1024 < key_bytes <= 1280 and element_size == 2:
        return Tile(16, 32, 4, stages), Tile(group, 32, 4, stages)
    if key_bytes > 1024:
        return Tile(16, 16, 4, 1), Tile(group, 16, 4, 1)
    if key_bytes > 512 or element_size > 2:
        return Tile(32, 32, 4, 2), Tile(group, 32, 4, 2)
    return Tile(64, 64, 4, stages), Tile(group, 64, 4, 2)


def merged_entries(heads: Geometry, longest: int) -> float:
    """Merging a piece's result takes as long as reading this many entries of the cache."""
    return heads.group * (2.0 if heads.latent else longest * SHORT_ROWS.merge_cost)


@cache
def choose_split(kv_heads: int, device: torch.device) -> Split:
    return Split(max(1, 3 * device_size(device).processors // kv_heads), 64)


@cache
def device_size(device: torch.device) -> DeviceSize:
    if device.type == "cpu":  # Triton's interpreter
        return DeviceSize(4, 0)
    properties = triton.runtime.driver.active.utils.get_device_properties(device.index)
    return DeviceSize(properties["multiprocessor_count"], properties["max_shared_mem"])

"""How layers with different windows share one pool of pages.

Layers of one kind are dealt into *groups*, each with a page table. The pool is a number of
*columns*, and a page is the same stretch of every column. A group's layers take a column each, or
several to a column if they are smaller than the largest, so any group can use any page.
"""

from collections.abc import Sequence
from typing import NamedTuple

import torch

from headrace.layers.attention import CachedAttention, allocate_cache
from headrace.models.base import Model
from headrace.ops.batch import KVCache
from headrace.protocol.cache import KEY_TILE, Group
from headrace.runner.speculation.drafter import Drafter

MOST_GROUPS = 8  # each costs a page table, and a batch and a plan in every step
WINDOWS = 4  # columns are chosen to waste the least on a request this many windows long


class Kind(NamedTuple):
    group: Group
    keys: int  # elements a token
    values: int


class Layout:
    """`strides[g]` is how many of group g's layers share a column: its page n is entry n * that."""

    def __init__(self, model: Model, max_length: int, drafter: Drafter | None = None) -> None:
        self.layers = model.attention_layers() + (drafter.attention_layers() if drafter else [])
        grouped = model.grouped and (drafter is None or drafter.grouped)
        kinds: dict[Kind, list[CachedAttention]] = {}
        for layer in self.layers:
            kinds.setdefault(_kind_of(layer, max_length), []).append(layer)
        reaches = {kind.group for kind in kinds}

        self.groups = tuple(reaches) if len(reaches) == 1 else (Group(),)
        self.strides = [1]
        self.elements_per_token = sum(layer.spec.cache.elements_per_token for layer in self.layers)
        self._members: list[Sequence[CachedAttention]] = []
        if len(reaches) > 1 and grouped and len(kinds) <= MOST_GROUPS:
            self._deal(kinds)

    def _deal(self, kinds: dict[Kind, list[CachedAttention]]) -> None:
        self._unit = unit = max(kinds, key=lambda kind: kind.keys)
        strides = {kind: unit.keys // kind.keys for kind in kinds}
        if any((k.keys * n, k.values * n) != (unit.keys, unit.values) for k, n in strides.items()):
            return  # their pages cannot be made one size, so every layer keeps every token

        def count_groups(columns: int) -> dict[Kind, int]:
            return {kind: -(-len(kinds[kind]) // (columns * n)) for kind, n in strides.items()}

        def cost(columns: int) -> tuple[bool, int, int]:
            counts = count_groups(columns)
            pages = sum(n * (1 if kind.group.window else WINDOWS) for kind, n in counts.items())
            return sum(counts.values()) > MOST_GROUPS, columns * pages, -columns

        self._columns = min(range(1, len(self.layers) + 1), key=cost)
        self.elements_per_token = self._columns * (unit.keys + unit.values)
        self.groups, self.strides = (), []
        for kind, layers in kinds.items():
            size = self._columns * strides[kind]
            for first in range(0, len(layers), size):
                for layer in layers[first : first + size]:
                    layer.group = len(self.groups)
                self._members.append(layers[first : first + size])
                self.groups += (kind.group,)
                self.strides.append(strides[kind])

    def allocate(
        self, pages: int, page_size: int, dtype: torch.dtype, device: torch.device
    ) -> None:
        if not self._members:
            allocate_cache(self.layers, pages, page_size, dtype, device)
            return
        keys, values = (
            torch.empty(self._columns, pages * page_size * elements, dtype=dtype, device=device)
            for elements in (self._unit.keys, self._unit.values)
        )
        for layers, stride in zip(self._members, self.strides, strict=True):
            for index, layer in enumerate(layers):
                kind, (column, place) = layer.spec.cache, divmod(index, stride)
                entries = pages * stride, kind.kv_heads, page_size
                own = keys[column].view(*entries, kind.head_dim)[place:]
                if kind.latent:
                    layer.cache = KVCache(own, own[..., : kind.value_dim])
                else:
                    layer.cache = KVCache(own, values[column].view(*entries, -1)[place:])


def _kind_of(layer: CachedAttention, max_length: int) -> Kind:
    cache = layer.spec.cache
    frees = cache.window is not None and max(cache.window, KEY_TILE) < max_length
    keys = cache.kv_heads * cache.head_dim
    group = Group(cache.window, cache.chunked) if frees else Group()
    return Kind(group, keys, cache.elements_per_token - keys)

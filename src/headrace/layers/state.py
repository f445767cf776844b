"""Layers that keep a fixed amount of state for each running request."""

import math
import mmap
from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn


class StateShape(NamedTuple):
    shape: tuple[int, ...]
    dtype: torch.dtype


class StatefulLayer(nn.Module):
    """`shapes` declares one request's state; `allocate_state` sets `state` to match.

    A row whose first token is at position 0 starts afresh, whatever its slot holds. An empty row
    writes nothing. A slot's entries are all that there is to a request's state, so that it can be
    saved and restored by copying them.
    """

    shapes: tuple[StateShape, ...]
    state: tuple[Tensor, ...]  # each [slots and more, *shape], contiguous


def state_bytes(layers: Sequence[StatefulLayer]) -> int:
    """Of one request."""
    declared = (each for layer in layers for each in layer.shapes)
    return sum(math.prod(shape) * dtype.itemsize for shape, dtype in declared)


def allocate_state(
    layers: Sequence[StatefulLayer], entries: int, device: torch.device
) -> list[Tensor]:
    """Returns all of it, as a [layers, entries, *shape] stack for each shape."""
    stacks = {
        each: _zeros((count, entries, *each.shape), each.dtype, device)
        for each, count in Counter(each for layer in layers for each in layer.shapes).items()
    }
    shares = {each: iter(stack) for each, stack in stacks.items()}
    for layer in layers:
        layer.state = tuple(next(shares[each]) for each in layer.shapes)
    return [*stacks.values()]


def _zeros(shape: tuple[int, ...], dtype: torch.dtype, device: torch.device) -> Tensor:
    """In host memory they are fresh pages, which cost nothing until a slot is used."""
    if device.type != "cpu" or not (size := math.prod(shape) * dtype.itemsize):
        return torch.zeros(shape, dtype=dtype, device=device)
    return torch.frombuffer(mmap.mmap(-1, size, mmap.MAP_PRIVATE), dtype=dtype).view(shape)

"""Low-rank deltas for the rows of a batch, each from its own adapter.

A *row* here is a token, or for experts a token and one of its experts. Its *group* says whose
factors it takes: `place * experts + expert`, or -1 for none.
"""

from itertools import pairwise
from typing import Any, NamedTuple

from torch import Tensor

ALIGNMENT = 16  # elements


class LoraWeights(NamedTuple):
    """What the adapters on the device hold for one linear layer, which is made of *parts*.

    A part's factors start at an offset within its adapter's place. For each expert in turn there is
    A, [rank, inputs], and then B, [rank, outputs], already scaled. A rank of 0 means no change.
    """

    pool: Tensor  # [places, elements]; `elements` and the offsets are multiples of ALIGNMENT
    table: Tensor  # [places, parts, 2] int64 offset and rank; only its first dimension is strided
    edges: tuple[int, ...]  # part i has the output columns edges[i] : edges[i + 1]
    max_rank: int
    experts: int = 1


def plan_lora(groups: Tensor, count: int) -> Any:
    """Sort rows for `add_lora`, given their contiguous [rows] int32 groups, all below `count`."""
    ordered, order = groups.sort(stable=True)
    found, sizes = (part.tolist() for part in ordered.unique_consecutive(return_counts=True))
    return [pair for pair in zip(found, order.split(sizes), strict=True) if pair[0] >= 0]


def add_lora(y: Tensor, x: Tensor, plan: Any, weights: LoraWeights) -> Tensor:
    """Add `x @ A.T @ B` to contiguous [rows, outputs], in place, and return that.

    `x` is contiguous [rows / n, inputs], where n rows in a run share an input. A row's result does
    not depend on the other rows. `x @ A.T` may be rounded to the type of `x`.
    """
    table, inputs, sharing = weights.table.tolist(), x.shape[1], len(y) // len(x)
    for group, rows in plan:
        place, expert = divmod(group, weights.experts)
        if not any(rank for _, rank in table[place]):
            continue
        given, total = x[rows // sharing].float(), y[rows].float()
        for (offset, rank), (first, stop) in zip(
            table[place], pairwise(weights.edges), strict=True
        ):
            if rank:
                size = rank * (inputs + stop - first)
                factors = weights.pool[place].narrow(0, offset + expert * size, size).float()
                a, b = factors.split([rank * inputs, size - rank * inputs])
                total[:, first:stop].addmm_(given @ a.view(rank, -1).T, b.view(rank, -1))
        y[rows] = total.to(y.dtype)
    return y

"""Lays out this rank's share of an adapter in host memory, as it will lie on the device."""

from collections.abc import Callable
from itertools import accumulate
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor

from headrace.layers.lora import Bank, Part
from headrace.models.lora.files import AdapterError, Saved, read_saved
from headrace.models.lora.fitting import Factors, fit
from headrace.protocol.lora import Adapter

DTYPES = {"F64": torch.float64, "F32": torch.float32, "F16": torch.float16, "BF16": torch.bfloat16}


class Image(NamedTuple):
    factors: Tensor  # the start of a row of `Bank.pool`
    table: Tensor  # a row of `Bank.table`


def read_image(
    adapter: Adapter, bank: Bank, max_rank: int, empty: Callable[[int, torch.dtype], Tensor]
) -> Image:
    """`empty` makes a vector on the host."""
    saved = read_saved(Path(adapter.folder), keep_data=True)
    if saved.key != adapter.key:
        raise AdapterError("its files have changed since it was loaded. Load it again")
    found, parts = fit(saved, bank.adaptable, max_rank), bank.parts
    ranks = [max((each.rank for each in found.get(part.matrix, ())), default=0) for part in parts]
    *offsets, size = accumulate(map(Part.elements, parts, ranks), initial=0)
    image = Image(
        empty(size, bank.pool.dtype).zero_(), empty(2 * len(parts), torch.int64).view(-1, 2)
    )
    image.table.copy_(torch.tensor([offsets, ranks], dtype=torch.int64).T)
    for part, offset, rank in zip(parts, offsets, ranks, strict=True):
        if rank:
            _fill(image.factors[offset:], part, rank, saved, found[part.matrix])
    return image


def _fill(room: Tensor, part: Part, rank: int, saved: Saved, changes: list[Factors]) -> None:
    """Experts of a lower rank than the rest, or with no change, are left with zeros."""
    held, sizes = part.experts, [rank * part.inputs, rank * part.outputs]
    block = room[: len(held) * sum(sizes)].view(len(held), -1)
    into_a, into_b = (half.unflatten(1, (rank, -1)) for half in block.split(sizes, dim=1))
    for factors in changes:
        if factors.form == "plain" and factors.expert not in held:
            continue
        a, b = _tensor(saved, factors.a), _tensor(saved, factors.b).T
        if factors.form == "plain":
            first, a, b = factors.expert - held.start, a[None], b[None]
        else:
            count = part.matrix.experts
            a, b = a.unflatten(0, (count, -1)), b.unflatten(0, (-1, count)).transpose(0, 1)
            a, b = (b, a) if factors.form == "swapped" else (a, b)
            first, a, b = 0, a[part.held], b[part.held]
        own = slice(first, first + len(a)), slice(factors.rank)
        into_a[own] = a[..., part.columns]
        into_b[own] = b[..., factors.rows][..., part.rows].float() * factors.scale
    if not block.isfinite().all():
        kind = str(block.dtype).removeprefix("torch.")
        raise AdapterError(f"its weights for {part.matrix.name} are not all finite in {kind}")


def _tensor(saved: Saved, name: str) -> Tensor:
    stored = saved.tensors[name]
    data = bytearray(saved.data[slice(*stored.data_offsets)])  # a copy, which is aligned
    return torch.frombuffer(data, dtype=DTYPES[stored.dtype]).view(stored.shape)

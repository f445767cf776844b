"""LoRA deltas. The kernels read each row's group themselves, so a step can be replayed."""

import ctypes
from functools import cache

import torch
from torch import Tensor

from headrace.ops.lora import LoraWeights
from headrace.platforms.cpu.native.library import PARALLEL_ELEMENTS, kernels


def plan_lora(groups: Tensor, count: int) -> Tensor:
    assert groups.dtype is torch.int32 and groups.is_contiguous()
    return groups


def add_lora(y: Tensor, x: Tensor, plan: Tensor, weights: LoraWeights) -> Tensor:
    pool, table, edges, max_rank, experts = weights
    rows, parts = len(y), len(edges) - 1
    assert y.dtype is x.dtype is pool.dtype and y.shape == (len(plan), edges[-1])
    low = torch.empty(rows, parts, max_rank, dtype=torch.float32)
    arguments = (
        max_rank * (x.numel() + y.numel()) >= PARALLEL_ELEMENTS,
        *(each.data_ptr() for each in (y, x, low, plan, pool, table)),
        ctypes.addressof(_lasting(edges)),
        rows, rows // len(x), x.shape[1], parts, max_rank, experts, pool.stride(0), table.stride(0),
    )  # fmt: skip
    library = kernels(x.dtype)
    library.shrink_lora(*arguments)
    library.expand_lora(*arguments)
    return y


@cache
def _lasting(edges: tuple[int, ...]) -> "ctypes.Array[ctypes.c_int64]":
    """A replay keeps its address."""
    return (ctypes.c_int64 * len(edges))(*edges)

"""Quantized experts: the kernels of the linear layers, between a sort and a weighted sum."""

from functools import partial
from typing import Any, NamedTuple

import torch
import triton
from torch import Tensor

from headrace.ops.experts import Gating, Routes
from headrace.ops.quantized import QuantizedExperts
from headrace.platforms.gpu.chaining import chain
from headrace.platforms.gpu.experts.grouped import FIELDS, SUMMED_COLUMNS, sort_kernel, sum_kernel
from headrace.platforms.gpu.quantized import tiled, tiling, vector
from headrace.platforms.gpu.quantized.linear import run_parts
from headrace.platforms.gpu.quantized.packing import Packed, pack
from headrace.platforms.gpu.quantized.rounding import round_inputs

HEADROOM = 1.5  # of a tile over the tokens of the average expert


class PackedExperts(NamedTuple):
    gate_up: list[Packed]
    down: Packed
    gating: Gating


def pack_quantized_experts(weights: QuantizedExperts, dtype: torch.dtype) -> Any:
    gate_up = pack([weights.gate, weights.up], weights.gate_up_bias, dtype)
    return PackedExperts(gate_up, pack([weights.down], weights.down_bias, dtype)[0], weights.gating)


def run_quantized_experts(
    x: Tensor, routes: Routes, weights: Any, shared: Tensor | None = None, chained: bool = False
) -> Tensor:
    (tokens, top_k), hidden, count = routes.experts.shape, x.shape[1], len(weights.down.tensors.low)
    run: Any = partial(vector.project, chained=chained, experts=routes.experts)
    if tokens > 1:
        crowd = HEADROOM * tokens * top_k / count
        pairs = _sort(routes.experts, count, tiling.choose_tile(x, crowd, 8).rows, chained)
        run = partial(_run_sorted, pairs=pairs, crowd=crowd, chained=chained)
    gated = run_parts(partial(run, x), weights.gate_up, weights.gating, chained)
    outputs, result = run(gated, weights.down, None), torch.empty_like(x)
    sum_kernel[(tokens * triton.cdiv(hidden, SUMMED_COLUMNS),)](
        outputs, *routes, shared, result, count, top_k, hidden, SUMMED_COLUMNS, **chain(chained)
    )
    return result


def project_quantized_experts(
    x: Tensor, experts: Tensor, weights: Any, down: bool, chained: bool = False
) -> Tensor:
    count = len(weights.down.tensors.low)
    crowd = HEADROOM * experts.numel() / count
    pairs = _sort(experts, count, tiling.choose_tile(x, crowd, 8).rows, chained)
    run = partial(_run_sorted, x, pairs=pairs, crowd=crowd, chained=chained)
    return run_parts(run, [weights.down] if down else weights.gate_up, None, chained)


def _sort(experts: Tensor, count: int, rows: int, chained: bool) -> tiled.Pairs:
    pairs = experts.numel()
    capacity = min(pairs, pairs // rows + count)
    order = experts.new_empty(pairs, dtype=torch.int32)
    tiles = order.new_empty(capacity, FIELDS.value)
    sort_kernel[(count,)](
        experts, order, tiles, len(experts), rows, capacity, experts.shape[1],
        num_warps=8, **chain(chained),
    )  # fmt: skip
    return tiled.Pairs(order, tiles)


def _run_sorted(
    x: Tensor,
    matrix: Packed,
    gating: Gating | None,
    pairs: tiled.Pairs,
    crowd: float,
    chained: bool,
) -> Tensor:
    form, dtype = matrix.form, x.dtype
    x, scales = round_inputs(x, form, chained) if matrix.rounds_inputs else (x, None)
    tile = tiling.choose_tile(x, crowd, form.low + form.high)
    sums = tiled.multiply(x, scales, matrix, tile, matrix.inputs, dtype, chained, pairs)
    return tiled.finish(sums, gating, dtype, chained)

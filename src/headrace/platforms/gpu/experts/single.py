"""Experts for one token: two matrix-vector kernels, the second of which also sums the experts."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from headrace.ops.experts import ExpertWeights, Routes
from headrace.platforms.gpu.chaining import await_inputs, await_inputs_as_fence, chain
from headrace.platforms.gpu.experts.product import activate, below

TILE = 2048  # weights in one load
WIDEST = 1024
EARLY_LOADS = tl.constexpr(4)  # of the second kernel, made while the first still runs


@triton.jit
def _read(weights: tl.tensor, inside: tl.tensor) -> tl.tensor:
    return tl.load(weights, inside, 0.0, eviction_policy="evict_first")


@triton.jit
def single_up_kernel(
    x: tl.tensor,
    experts: tl.tensor,
    matrices: tl.tensor,
    biases: tl.tensor,
    gated: tl.tensor,
    EXPERTS: tl.constexpr,
    INNER: tl.constexpr,
    HIDDEN: tl.constexpr,
    GATING: tl.constexpr,
    ROWS: tl.constexpr,
    BLOCK: tl.constexpr,
    CHAINED: tl.constexpr,
) -> None:
    """A program computes ROWS activations of one of the token's experts."""
    rank, unit = tl.program_id(1), tl.program_id(0) * ROWS + tl.arange(0, ROWS)
    real = below(unit, INNER, ROWS)
    await_inputs_as_fence(CHAINED)  # the next kernel reads the routes early
    expert = tl.load(experts + rank).to(tl.int64)
    if expert >= EXPERTS:
        return
    row = expert * 2 * INNER + unit
    gates, ups = tl.zeros([ROWS, BLOCK], tl.float32), tl.zeros([ROWS, BLOCK], tl.float32)
    for first in tl.static_range(0, HIDDEN, BLOCK):
        column = first + tl.arange(0, BLOCK)[None, :]
        part = tl.load(x + column, column < HIDDEN, 0.0).to(tl.float32)
        weights = matrices + row[:, None] * HIDDEN + column
        inside = real[:, None] & (column < HIDDEN)
        gates += _read(weights, inside).to(tl.float32) * part
        ups += _read(weights + INNER * HIDDEN, inside).to(tl.float32) * part
    gate, up = tl.sum(gates, 1), tl.sum(ups, 1)
    if biases is not None:
        gate += tl.load(biases + row, real).to(tl.float32)
        up += tl.load(biases + row + INNER, real).to(tl.float32)
    tl.store(gated + rank * INNER + unit, activate(gate, up, GATING), real)


@triton.jit
def single_down_kernel(
    gated: tl.tensor,
    experts: tl.tensor,
    shares: tl.tensor,
    matrices: tl.tensor,
    biases: tl.tensor,
    shared: tl.tensor,
    result: tl.tensor,
    EXPERTS: tl.constexpr,
    TOP_K: tl.constexpr,
    INNER: tl.constexpr,
    HIDDEN: tl.constexpr,
    BLOCK: tl.constexpr,
    CHAINED: tl.constexpr,
) -> None:
    """A program computes one output, from a row of each of the token's experts."""
    unit, rank = tl.program_id(0), tl.arange(0, triton.next_power_of_2(TOP_K))
    # ".cg" reads past this processor's own cache, which may hold an earlier layer's routes.
    expert = tl.load(experts + rank, rank < TOP_K, EXPERTS, cache_modifier=".cg").to(tl.int64)
    chosen, row = expert < EXPERTS, expert * HIDDEN + unit
    column = tl.arange(0, BLOCK)[None, :]
    weights = matrices + row[:, None] * INNER + column
    early: tl.tuple = ()
    for first in tl.static_range(0, min(INNER, EARLY_LOADS * BLOCK), BLOCK):
        early += (_read(weights + first, chosen[:, None] & (column < INNER - first)),)
    await_inputs(CHAINED)
    share = tl.load(shares + rank, rank < TOP_K, 0.0).to(tl.float32)
    products = tl.zeros([rank.shape[0], BLOCK], tl.float32)
    for first in tl.static_range(0, INNER, BLOCK):
        inside = chosen[:, None] & (column < INNER - first)
        part = tl.load(gated + rank[:, None] * INNER + first + column, inside, 0.0)
        if first < EARLY_LOADS * BLOCK:
            weight = early[first // BLOCK]
        else:
            weight = _read(weights + first, inside)
        products += weight.to(tl.float32) * part.to(tl.float32)
    outputs = tl.sum(products, 1)
    if biases is not None:
        outputs += tl.load(biases + row, chosen, 0.0).to(tl.float32)
    total = tl.sum(outputs * share)
    if shared is not None:
        total += tl.load(shared + unit).to(tl.float32)
    tl.store(result + unit, total)


def run_single(
    x: Tensor, routes: Routes, weights: ExpertWeights, shared: Tensor | None, chained: bool
) -> Tensor:
    top_k, (count, hidden, inner) = routes.experts.shape[1], weights.down.shape
    gated, result = x.new_empty(top_k, inner), torch.empty_like(x)
    block = min(WIDEST, triton.next_power_of_2(hidden))
    rows = TILE // block
    single_up_kernel[(triton.cdiv(inner, rows), top_k)](
        x, routes.experts, weights.gate_up, weights.gate_up_bias, gated,
        count, inner, hidden, weights.gating, rows, block, **chain(chained),
    )  # fmt: skip
    block = min(triton.next_power_of_2(inner), TILE // triton.next_power_of_2(top_k))
    single_down_kernel[(hidden,)](
        gated, *routes, weights.down, weights.down_bias, shared, result,
        count, top_k, inner, hidden, block, **chain(chained),
    )  # fmt: skip
    return result

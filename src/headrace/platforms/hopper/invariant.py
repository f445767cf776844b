"""Hopper's ops under `deterministic`. Its tensor-core steps give the same bits in any tile."""

from functools import partial
from typing import Any

from torch import Tensor

from headrace.ops.batch import AttentionSpec, Batch, KVCache
from headrace.ops.experts import Routes
from headrace.ops.matmul import LinearWeight
from headrace.platforms.gpu import matmul as portable
from headrace.platforms.gpu.attention import tiling
from headrace.platforms.gpu.attention.decode import decode
from headrace.platforms.gpu.attention.prefill import prefill
from headrace.platforms.gpu.experts import routing
from headrace.platforms.gpu.experts.grouped import run_grouped
from headrace.platforms.gpu.experts.tiling import SOME_TOKENS, expert_tile
from headrace.platforms.gpu.invariant import InvariantOps
from headrace.platforms.hopper.ops import GLUON_VERIFIED, HopperOps
from headrace.platforms.hopper.tiles import choose_tile

if GLUON_VERIFIED:
    from headrace.platforms.hopper import matmul


def linear(x: Tensor, weight: LinearWeight, gated: bool = False) -> Tensor:
    """The weight alone decides which kernel runs."""
    if not (GLUON_VERIFIED and matmul.covers(weight)):
        return portable.linear(x, weight, gated, chained=True)
    tile = choose_tile(len(x), len(weight.matrix), tiling.device_size(x.device).processors)
    return matmul.linear(x, weight, gated, tile)


def run_experts(
    x: Tensor, routes: Routes, weights: Any, shared: Tensor | None = None, chained: bool = False
) -> Tensor:
    """Leaves out the tile for few tokens, which uses another instruction."""
    tile = expert_tile(x, max(routes.experts.numel() / len(weights.down), SOME_TOKENS))
    return run_grouped(x, routes, weights, shared, chained, tile)


def attend(
    query: Tensor, cache: KVCache, batch: Batch, spec: AttentionSpec, sinks: Tensor | None = None
) -> Tensor:
    """Leaves out Hopper's prefill kernel, which visits tiles newest first."""
    output, plan = query.new_empty(len(query), spec.heads, spec.cache.value_dim), batch.plans[spec]
    if len(plan.prefill_work):
        prefill(query, cache, batch, plan, sinks, output)
    decode(query, cache, batch, plan, sinks, output, chained=True)
    return output


class HopperInvariantOps(InvariantOps, HopperOps):
    linear = staticmethod(partial(linear, gated=False))
    gated_linear = staticmethod(partial(linear, gated=True))
    route = staticmethod(partial(routing.route, chained=True, uniform=True))
    run_experts = staticmethod(partial(run_experts, chained=True))
    attend = staticmethod(attend)

"""The portable GPU ops, chained so that launches overlap, and Hopper's own where they apply."""

import logging
from functools import partial
from typing import Any

import triton
from torch import Tensor

from headrace.ops import matmul
from headrace.ops.batch import AttentionSpec, Batch, KVCache
from headrace.ops.matmul import LinearWeight
from headrace.platforms.gpu import activation, experts, latent, norm, recurrent, rope
from headrace.platforms.gpu.attention.decode import decode
from headrace.platforms.gpu.attention.plan import Plan, make_plan
from headrace.platforms.gpu.attention.prefill import prefill
from headrace.platforms.gpu.attention.tiling import Tile, device_size
from headrace.platforms.gpu.experts import routing
from headrace.platforms.gpu.ops import TritonOps
from headrace.platforms.hopper import vector
from headrace.platforms.hopper.ordering import longest_first
from headrace.platforms.hopper.tiles import choose_tile
from headrace.protocol.cache import PagedKV

PAGE_SIZE = 64  # prefill attention copies a page at a time, and is a tenth slower with 16
FEW_TOKENS = 64  # up to here, our own matrix products are faster than cuBLAS
# Two warp groups hold half of the sums each, and read an entry once for 64 (token, head) pairs.
LATENT_PREFILL = {PagedKV(1, 576, value_head_dim=512, latent=True): Tile(64, 32, 8, 3)}

# Gluon is experimental, and a barrier that it lowers differently is a hang, not an error.
GLUON_VERIFIED = triton.__version__.startswith(("3.6.", "3.7."))
if GLUON_VERIFIED:
    from headrace.platforms.hopper import gated as fused
    from headrace.platforms.hopper import matmul as few
    from headrace.platforms.hopper import prefill as tuned
else:
    logging.getLogger(__name__).info(
        "Long prompts will be a little slower: the Gluon kernels are off, since they have not been "
        "run with Triton %s.",
        triton.__version__,
    )


def _are_few(x: Tensor, weight: LinearWeight) -> bool:
    return GLUON_VERIFIED and 0 < len(x) <= FEW_TOKENS and few.covers(weight)


def _few(x: Tensor, weight: LinearWeight, gated: bool) -> Tensor:
    tile = choose_tile(len(x), len(weight.matrix), device_size(x.device).processors)
    return few.linear(x, weight, gated, tile)


def linear(x: Tensor, weight: LinearWeight) -> Tensor:
    if vector.covers(x, weight):
        return vector.project(x, weight, gated=False)
    if _are_few(x, weight):
        return _few(x, weight, gated=False)
    return matmul.linear(x, weight)


def gated_linear(x: Tensor, weight: LinearWeight) -> Tensor:
    if vector.covers(x, weight):
        return vector.project(x, weight, gated=True)
    if _are_few(x, weight):
        return _few(x, weight, gated=True)
    if GLUON_VERIFIED and fused.covers(x, weight):
        return fused.gated_linear(x, weight.matrix)
    return activation.silu_and_mul(matmul.linear(x, weight), chained=True)


def quantized_linear(x: Tensor, weight: Any, gated: bool = False, chained: bool = True) -> Tensor:
    if GLUON_VERIFIED and gated and len(weight) == 1 and fused.covers_fp8(x, weight[0]):
        return fused.gated_fp8(x, weight[0], chained)
    return TritonOps.quantized_linear(x, weight, gated, chained)


def plan_attention(batch: Batch, spec: AttentionSpec, uniform: bool = False) -> Plan:
    plan = make_plan(batch, spec, uniform)
    return longest_first(plan) if GLUON_VERIFIED and tuned.covers_heads(plan.heads) else plan


def attend(
    query: Tensor, cache: KVCache, batch: Batch, spec: AttentionSpec, sinks: Tensor | None = None
) -> Tensor:
    plan = batch.plans[spec]
    output = query.new_empty(len(query), spec.heads, spec.cache.value_dim)
    if len(plan.prefill_work):
        if GLUON_VERIFIED and sinks is None and tuned.covers(plan.heads, query):
            tuned.prefill(query, cache, batch, plan, output)
        else:
            tile = LATENT_PREFILL.get(spec.cache) if query.element_size() == 2 else None
            prefill(query, cache, batch, plan, sinks, output, tile)
    decode(query, cache, batch, plan, sinks, output, chained=True)
    return output


class HopperOps(TritonOps):
    rms_norm = staticmethod(partial(norm.rms_norm, chained=True))
    add_rms_norm = staticmethod(partial(norm.add_rms_norm, chained=True))
    linear = staticmethod(linear)
    gated_linear = staticmethod(gated_linear)
    silu_and_mul = staticmethod(partial(activation.silu_and_mul, chained=True))
    route = staticmethod(partial(routing.route, chained=True))
    run_experts = staticmethod(partial(experts.run_experts, chained=True))
    quantized_linear = staticmethod(quantized_linear)
    run_quantized_experts = staticmethod(partial(TritonOps.run_quantized_experts, chained=True))
    project_experts = staticmethod(partial(TritonOps.project_experts, chained=True))
    plan_lora = staticmethod(partial(TritonOps.plan_lora, chained=True))
    add_lora = staticmethod(partial(TritonOps.add_lora, chained=True))
    rope_and_store = staticmethod(partial(rope.rope_and_store, chained=True))
    fold_and_store = staticmethod(partial(latent.fold_and_store, chained=True))
    plan_attention = staticmethod(plan_attention)
    attend = staticmethod(attend)
    causal_conv = staticmethod(partial(recurrent.causal_conv, chained=True))
    selective_scan = staticmethod(partial(recurrent.selective_scan, chained=True))
    state_space_scan = staticmethod(partial(recurrent.state_space_scan, chained=True))
    gated_delta_rule = staticmethod(partial(recurrent.gated_delta_rule, chained=True))
    gated_rms_norm = staticmethod(partial(recurrent.gated_rms_norm, chained=True))

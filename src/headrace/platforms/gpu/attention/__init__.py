"""Paged attention.

Rows of one token, and the short rows of a step that verifies drafts, go to the decode kernel, cut
along their context so that even one long request fills the device. Other rows go to the prefill
kernel, cut along their queries. A planning kernel lists those pieces once a step, from lengths that
only the device knows; the host launches as many programs as there could be pieces, and the spare
ones return at once.

Under a *uniform* plan no context is cut, and both kernels take tiles of one shape. A token's sums
are then taken in one order, whichever kernel computes it and whatever else is in the batch.
"""

from typing import Any

from torch import Tensor

from headrace.ops.batch import AttentionSpec, Batch, KVCache
from headrace.platforms.gpu.attention.decode import decode
from headrace.platforms.gpu.attention.plan import make_plan
from headrace.platforms.gpu.attention.prefill import prefill


def plan_attention(batch: Batch, spec: AttentionSpec, uniform: bool = False) -> Any:
    return make_plan(batch, spec, uniform)


def attend(
    query: Tensor,
    cache: KVCache,
    batch: Batch,
    spec: AttentionSpec,
    sinks: Tensor | None = None,
) -> Tensor:
    output = query.new_empty(len(query), spec.heads, spec.cache.value_dim)
    plan = batch.plans[spec]
    if len(plan.prefill_work):
        prefill(query, cache, batch, plan, sinks, output)
    decode(query, cache, batch, plan, sinks, output)
    return output

"""The portable ops, with every choice that followed the batch made once and for all."""

from functools import partial
from typing import Any

from torch import Tensor

from headrace.ops.experts import Routes
from headrace.ops.sampling import SamplingTable
from headrace.platforms.gpu import attention, matmul
from headrace.platforms.gpu.experts import routing
from headrace.platforms.gpu.experts.grouped import run_grouped
from headrace.platforms.gpu.experts.tiling import uniform_tile
from headrace.platforms.gpu.ops import TritonOps


def run_experts(
    x: Tensor, routes: Routes, weights: Any, shared: Tensor | None = None, chained: bool = False
) -> Tensor:
    return run_grouped(x, routes, weights, shared, chained, uniform_tile(x))


def sample(logits: Tensor, params: SamplingTable, slots: Tensor, lengths: Tensor) -> Tensor:
    """One row's penalty widens all rows' logits, and their type decides the order of its sums."""
    return TritonOps.sample(logits.float(), params, slots, lengths)


class InvariantOps(TritonOps):
    linear = staticmethod(partial(matmul.linear, gated=False))
    gated_linear = staticmethod(partial(matmul.linear, gated=True))
    route = staticmethod(partial(routing.route, uniform=True))
    run_experts = staticmethod(partial(run_experts, chained=False))
    plan_attention = staticmethod(partial(attention.plan_attention, uniform=True))
    sample = staticmethod(sample)

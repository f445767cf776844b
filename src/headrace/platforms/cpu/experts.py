"""Experts as linear layers of their own, so that they get the CPU's packed layouts and kernels."""

from typing import Any, NamedTuple

from torch import Tensor

from headrace.ops.contracts import Ops
from headrace.ops.experts import SILU, ExpertWeights, Gating, Routes, by_expert, mix
from headrace.ops.matmul import LinearWeight


class PackedExperts(NamedTuple):
    layers: list[list[LinearWeight]]  # each expert's gate and up, and its down
    gating: Gating


def pack_experts(ops: type[Ops], weights: ExpertWeights) -> Any:
    each = map(weights.layers, range(len(weights.down)))
    layers = [[ops.pack_linear(*layer) for layer in expert] for expert in each]
    return PackedExperts(layers, weights.gating)


def run_experts(
    ops: type[Ops], x: Tensor, routes: Routes, weights: Any, shared: Tensor | None = None
) -> Tensor:
    def run(expert: int, rows: Tensor) -> Tensor:
        gate_up, down = weights.layers[expert]
        if weights.gating == SILU:
            return ops.linear(ops.gated_linear(rows, gate_up), down)
        return ops.linear(weights.gating.apply(ops.linear(rows, gate_up)), down)

    return mix(x, routes, len(weights.layers), run, shared)


def project_experts(ops: type[Ops], x: Tensor, experts: Tensor, weights: Any, down: bool) -> Tensor:
    chosen = experts.clamp(max=len(weights.layers) - 1)
    return by_expert(x, chosen, lambda expert, rows: ops.linear(rows, weights.layers[expert][down]))

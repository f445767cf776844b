"""Linear layers and experts whose weights stay quantized. The references unpack them each time."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from headrace.ops.experts import SILU, Gating, Routes, by_expert, mix
from headrace.ops.layouts import Quantized, tensors_of
from headrace.ops.matmul import silu_and_mul

UNPACKED = 1 << 20  # weights that a reference holds in float32 at a time


class QuantizedWeight(NamedTuple):
    parts: Sequence[Quantized]  # of one input; their outputs are joined. They may differ in layout
    bias: Tensor | None = None


class QuantizedExperts(NamedTuple):
    """Stacks of experts. The gate and the up projection may differ in their layouts' details."""

    gate: Quantized  # [experts, inner, hidden]
    up: Quantized
    down: Quantized  # [experts, hidden, inner]
    gate_up_bias: Tensor | None = None  # [experts, 2 * inner]
    down_bias: Tensor | None = None  # [experts, hidden]
    gating: Gating = SILU


def take_rows(layout: Quantized, rows: slice | Tensor) -> Quantized:
    """Some outputs of one matrix."""
    tensors = {name: t[rows] for name, t in tensors_of(layout).items() if name != "order"}
    return replace(layout, **tensors)


def take_expert(stack: Quantized, expert: int) -> Quantized:
    """One matrix of a stack."""
    return replace(stack, **{name: t[expert] for name, t in tensors_of(stack).items()})


def expert_layers(weights: QuantizedExperts, expert: int) -> list[QuantizedWeight]:
    """One expert's gate and up projection, and its down projection."""
    gate, up, down = (take_expert(stack, expert) for stack in weights[:3])
    first, second = (None if bias is None else bias[expert] for bias in weights[3:5])
    return [QuantizedWeight([gate, up], first), QuantizedWeight([down], second)]


def pack_quantized(weight: QuantizedWeight, dtype: torch.dtype) -> Any:
    """Put a weight into the form that `quantized_linear` reads, for inputs of this type.

    What it is given stays as it is, and may share memory with the result.
    """
    return weight


def quantized_linear(x: Tensor, weight: Any, gated: bool = False) -> Tensor:
    """As `linear`, or if `gated` as `gated_linear`.

    A platform may round the inputs of a part that `rounds_inputs`, and may round each weight to
    the type of `x`. The reference does neither.
    """
    y = x.new_empty(len(x), sum(part.shape[0] for part in weight.parts))
    exact, done, step = x.float(), 0, max(1, UNPACKED // x.shape[1])
    for part in weight.parts:
        for first in range(0, part.shape[0], step):
            product = exact @ take_rows(part, slice(first, first + step)).dequantize().T
            columns = slice(done, done + product.shape[1])
            y[:, columns] = product if weight.bias is None else product + weight.bias[columns]
            done = columns.stop
    return silu_and_mul(y) if gated else y


def pack_quantized_experts(weights: QuantizedExperts, dtype: torch.dtype) -> Any:
    """Put one layer's experts into the form that `run_quantized_experts` reads."""
    return weights


def run_quantized_experts(
    x: Tensor, routes: Routes, weights: Any, shared: Tensor | None = None
) -> Tensor:
    """As `run_experts`."""

    def run(expert: int, rows: Tensor) -> Tensor:
        gate_up, down = expert_layers(weights, expert)
        return quantized_linear(weights.gating.apply(quantized_linear(rows, gate_up)), down)

    return mix(x, routes, weights.down.shape[0], run, shared)


def project_quantized_experts(x: Tensor, experts: Tensor, weights: Any, down: bool) -> Tensor:
    """As `project_experts`."""

    def run(expert: int, rows: Tensor) -> Tensor:
        return quantized_linear(rows, expert_layers(weights, expert)[down])

    return by_expert(x, experts.clamp(max=weights.down.shape[0] - 1), run)


def quantized_rows(layout: Quantized, ids: Tensor, dtype: torch.dtype) -> Tensor:
    """An embedding: [tokens] integers to those rows of the matrix, as [tokens, inputs]."""
    return take_rows(layout, ids).dequantize().to(dtype)

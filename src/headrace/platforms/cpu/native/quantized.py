"""Linear layers and experts on quantized weights. quantized.h describes the layout."""

from itertools import groupby
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from headrace.ops import quantized as reference
from headrace.ops.experts import SILU, Routes, by_expert, mix
from headrace.ops.layouts import E8M0_BIAS, FP4_VALUES, Quantized, Scaled
from headrace.ops.matmul import silu_and_mul
from headrace.ops.quantized import QuantizedExperts, QuantizedWeight, expert_layers
from headrace.platforms.codes import Codes, read_codes
from headrace.platforms.cpu.native.arena import Arena
from headrace.platforms.cpu.native.experts import Joined, join, run_experts
from headrace.platforms.cpu.native.library import kernels

NIBBLES, SPLIT, BYTES, E4M3 = range(4)
TABLE_TYPES = torch.bfloat16, torch.float16, torch.float32
RUN, SHORTEST_SPAN = 32, 16
REPACKED = 1 << 22  # weights at a time
# Twice an E2M1 value is an integer, which takes a fifth bit and half the work to decode.
FP4_ZERO = 12
FP4_CODES = torch.tensor(
    [FP4_ZERO + int(2 * sign * value) for sign in (1, -1) for value in FP4_VALUES],
    dtype=torch.uint8,
)

_arena = Arena()


class Rows(NamedTuple):
    """Some outputs, packed but not yet in panels."""

    form: tuple[int, ...]  # kind, bits, zero, group, the tables' type, and if inputs are rounded
    tensors: tuple[Any, ...]  # words, scales, zeros, minimums and row scales
    order: Tensor | None


class Panels(NamedTuple):
    arguments: tuple[int, ...]  # of the C struct, from `outputs` to `rounds_inputs`
    tensors: list[Tensor | None]  # which those point into
    outputs: int
    order: Tensor | None


def pack_quantized(weight: QuantizedWeight, dtype: torch.dtype) -> Any:
    inputs = weight.parts[0].shape[1]
    groups = (getattr(part, "group", RUN) for part in weight.parts)
    if any(group < inputs and group % SHORTEST_SPAN for group in groups):
        return weight
    pieces = [piece for part in weight.parts for piece in _pack_rows(part, dtype)]
    packed: list[Panels] = []
    for _, alike in groupby(pieces, _likeness):
        done = sum(panels.outputs for panels in packed)
        bias = None if weight.bias is None else weight.bias[done:]
        packed.append(_lay_out(list(alike), bias, inputs, kernels(dtype).lanes))
    return packed


def _pack_rows(layout: Quantized, dtype: torch.dtype) -> list[Rows]:
    order, step = getattr(layout, "order", None), max(1, REPACKED // layout.shape[1])
    # GGUF files are made for llama.cpp, which rounds the inputs of all their matrices.
    rounds = not isinstance(layout, Scaled) or layout.rounds_inputs
    packed = map(_pack_codes, read_codes(layout, step, dtype))
    return [Rows((*form, rounds), tensors, order) for form, tensors in packed]


def _pack_codes(rows: Codes) -> tuple[tuple[int, ...], tuple[Any, ...]]:
    (count, inputs), codes, bits, zero = rows.codes.shape, rows.codes, max(rows.bits, 4), rows.zero
    zeros = None if rows.zeros is None else rows.zeros.bfloat16()
    row_scales = torch.ones(count) if rows.row_scales is None else rows.row_scales
    if rows.element == "int8":
        codes, zero, zeros = codes ^ 128, 128, None if zeros is None else zeros + 128
    elif rows.element == "fp4":
        codes, bits, zero, row_scales = FP4_CODES[codes.int()], 5, FP4_ZERO, row_scales / 2
        zeros = None if zeros is None else 2 * zeros + FP4_ZERO
    scales = rows.scales
    if scales.dtype == torch.uint8:
        scales = torch.exp2(scales.float() - E8M0_BIAS).bfloat16()
    elif scales.dtype not in TABLE_TYPES:
        scales = scales.bfloat16()  # which holds any float of 8 bits

    runs = F.pad(codes, (0, -inputs % RUN)).view(count, -1, RUN)
    if bits < 8:
        high = [_plane(runs >> 4, bits - 4)] if bits > 4 else []
        runs = torch.cat([_plane(runs & 15, 4), *high], dim=-1)
    kind = E4M3 if rows.element == "fp8" else {4: NIBBLES, 8: BYTES}.get(bits, SPLIT)
    group = rows.group if rows.group < inputs else inputs + -inputs % RUN
    form = kind, bits, zero, group, TABLE_TYPES.index(scales.dtype)
    return form, (runs.view(torch.int32).flatten(1), scales, zeros, rows.minimums, row_scales)


def _plane(runs: Tensor, bits: int) -> Tensor:
    fields = runs.unflatten(-1, (bits, 4 // bits, 2, 4))  # word, layer, nibble, byte
    joined = fields[..., 0, :] | fields[..., 1, :] << 4
    words = joined[..., 0, :]
    for layer in range(1, 4 // bits):
        words = words | joined[..., layer, :] << layer * bits
    return words.flatten(-2)


def _likeness(rows: Rows) -> tuple[Any, ...]:
    order = None if rows.order is None else rows.order.tolist()
    return rows.form, [tensor is None for tensor in rows.tensors], order


def _lay_out(pieces: list[Rows], bias: Tensor | None, inputs: int, lanes: int) -> Panels:
    columns = zip(*(piece.tensors for piece in pieces), strict=True)
    *tables, row_scales = (None if parts[0] is None else torch.cat(parts) for parts in columns)
    assert row_scales is not None
    outputs = len(row_scales)
    offsets = torch.zeros(outputs) if bias is None else bias[:outputs].float()
    tables.append(torch.stack([row_scales, offsets], dim=1))
    tensors = [None if table is None else _in_panels(table, lanes) for table in tables]
    addresses = (0 if tensor is None else tensor.data_ptr() for tensor in tensors)
    return Panels((outputs, inputs, *addresses, *pieces[0].form), tensors, outputs, pieces[0].order)


def _in_panels(table: Tensor, lanes: int) -> Tensor:
    """[outputs, columns] as [panels, columns, 2, lanes], padded with zeros."""
    middle, columns = -(-len(table) // 2), table.shape[1]
    padded = middle + -middle % lanes
    panels = _arena.zeros(2 * padded * columns, table.dtype).view(-1, columns, 2, lanes)
    for index, half in enumerate((table[:middle], table[middle:])):
        half = F.pad(half, (0, 0, 0, padded - len(half)))
        panels[:, :, index] = half.view(-1, lanes, columns).mT
    return panels


def quantized_linear(x: Tensor, weight: Any, gated: bool = False) -> Tensor:
    if isinstance(weight, QuantizedWeight):
        return reference.quantized_linear(x, weight, gated)
    if len(weight) == 1:
        return _multiply(x, weight[0], gated)
    y = torch.cat([_multiply(x, panels, False) for panels in weight], dim=1)
    return silu_and_mul(y) if gated else y


def _multiply(x: Tensor, panels: Panels, gated: bool) -> Tensor:
    x = x.contiguous() if panels.order is None else x.index_select(1, panels.order)
    rows, inputs = x.shape
    assert inputs == panels.arguments[1] and not (gated and panels.outputs % 2)
    y = x.new_empty(rows, panels.outputs // (1 + gated))
    kernels(x.dtype).quantized_linear(
        True, y.data_ptr(), x.data_ptr(), rows, gated, *panels.arguments
    )
    return y


def pack_quantized_experts(weights: QuantizedExperts, dtype: torch.dtype) -> Any:
    each = (expert_layers(weights, expert) for expert in range(weights.down.shape[0]))
    layers = [[pack_quantized(layer, dtype) for layer in layers] for layers in each]
    if not all(_is_one_call(layer) for expert in layers for layer in expert):
        return layers, weights.gating
    arguments = [[panels.arguments for [panels] in expert] for expert in layers]
    return join(kernels(dtype).quantized_linear, arguments, weights.gating, layers)


def _is_one_call(weight: Any) -> bool:
    return isinstance(weight, list) and len(weight) == 1 and weight[0].order is None


def run_quantized_experts(
    x: Tensor, routes: Routes, weights: Any, shared: Tensor | None = None
) -> Tensor:
    if isinstance(weights, Joined):
        return run_experts(x, routes, weights, shared)
    layers, gating = weights

    def run(expert: int, rows: Tensor) -> Tensor:
        gate_up, down = layers[expert]
        joined = quantized_linear(rows, gate_up, gating == SILU)
        return quantized_linear(joined if gating == SILU else gating.apply(joined), down)

    return mix(x, routes, len(layers), run, shared)


def project_quantized_experts(x: Tensor, experts: Tensor, weights: Any, down: bool) -> Tensor:
    layers: Any = weights.weights if isinstance(weights, Joined) else weights[0]
    chosen = experts.clamp(max=len(layers) - 1)
    return by_expert(x, chosen, lambda expert, rows: quantized_linear(rows, layers[expert][down]))

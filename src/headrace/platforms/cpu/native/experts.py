"""Routers and experts."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from headrace.ops.experts import SILU, ExpertWeights, Gating, Router, Routes
from headrace.platforms.cpu.native import matmul
from headrace.platforms.cpu.native.library import PARALLEL_ELEMENTS, Kernel, kernels


class Joined(NamedTuple):
    """One layer's experts, as tables of the calls that run them."""

    gate_up: Tensor  # [experts, bytes of a record]
    down: Tensor
    hidden: int
    inner: int
    gating: Gating
    weights: object  # which the records point into


def route(x: Tensor, router: Router) -> Routes:
    rule, x = router.routing, x.contiguous()
    matrix, bias = _readable(router.matrix, x), _readable(router.bias, x)
    correction = None if router.correction is None else router.correction.float()
    assert matrix is not None and matrix.shape[1] == x.shape[1]
    experts = x.new_empty(len(x), rule.top_k, dtype=torch.int32)
    shares = x.new_empty(len(x), rule.top_k, dtype=torch.float32)
    kernels(x.dtype).route(
        len(x) > 1,
        *map(_address, (experts, shares, x, matrix, bias, correction)),
        _is_wide(matrix), _is_wide(bias), len(x), *matrix.shape,
        rule.top_k, rule.sigmoid, rule.normalize, rule.groups, rule.top_groups, rule.scale,
    )  # fmt: skip
    return Routes(experts, shares)


def pack_experts(weights: ExpertWeights) -> Joined:
    each = map(weights.layers, range(len(weights.down)))
    layers = [[matmul.pack_linear(*layer) for layer in expert] for expert in each]
    arguments = [[matmul.describe(layer) for layer in expert] for expert in layers]
    return join(kernels(weights.down.dtype).linear, arguments, weights.gating, layers)


def join(
    kernel: Kernel, arguments: Sequence[Sequence[Sequence[int]]], gating: Gating, weights: object
) -> Joined:
    """`arguments` are the kernel's from `outputs` on, for each expert's two layers."""

    def table(layer: int, gated: bool) -> Tensor:
        records = (kernel.record(False, 0, 0, 0, gated, *expert[layer]) for expert in arguments)
        joined = torch.frombuffer(bytearray().join(records), dtype=torch.uint8)
        return joined.view(len(arguments), -1)

    hidden, inner, *_ = arguments[0][1]
    return Joined(table(0, gating == SILU), table(1, False), hidden, inner, gating, weights)


def run_experts(x: Tensor, routes: Routes, weights: Joined, shared: Tensor | None = None) -> Tensor:
    x, library, count = x.contiguous(), kernels(x.dtype), len(weights.down)
    experts = routes.experts if routes.experts.dtype is torch.int32 else routes.experts.long()
    experts, shares = experts.contiguous(), _readable(routes.shares, x)
    shared = None if shared is None else shared.to(x.dtype).contiguous()
    (tokens, top_k), hidden, inner, pairs = experts.shape, *weights[2:4], experts.numel()
    assert x.shape == (tokens, hidden)
    parallel = pairs * hidden >= PARALLEL_ELEMENTS

    rows, places, starts = x.new_empty(pairs, hidden), *_integers(pairs, count + 1)
    library.sort_routes(
        parallel,
        *map(_address, (rows, places, starts, x, experts)),
        experts.dtype is torch.int64, pairs, top_k, hidden, count,
    )  # fmt: skip

    def run(calls: Tensor, y: Tensor, x: Tensor) -> Tensor:
        library.run_groups(True, *map(_address, (y, x, starts, calls)), *calls.shape)
        return y

    gating, gated = weights.gating, x.new_empty(pairs, inner)
    if gating == SILU:
        run(weights.gate_up, gated, rows)
    else:
        joined = run(weights.gate_up, x.new_empty(pairs, 2 * inner), rows)
        library.apply_gating(
            parallel, gated.data_ptr(), joined.data_ptr(), pairs, inner,
            gating.slope, gating.cubic, gating.shift, gating.limit or math.inf,
        )  # fmt: skip
    run(weights.down, rows, gated)

    y = torch.empty_like(x)
    addresses = map(_address, (y, rows, places, shares, shared))
    library.mix_experts(parallel, *addresses, _is_wide(shares), tokens, top_k, hidden)
    return y


def _integers(*sizes: int) -> list[Tensor]:
    return [torch.empty(size, dtype=torch.int32, device="cpu") for size in sizes]


def _readable(tensor: Tensor | None, x: Tensor) -> Tensor | None:
    """The kernels read reals in float32 or in the type of `x`."""
    if tensor is None:
        return None
    return (tensor if tensor.dtype is x.dtype else tensor.float()).contiguous()


def _is_wide(tensor: Tensor | None) -> bool:
    return tensor is not None and tensor.dtype is torch.float32


def _address(tensor: Tensor | None) -> int:
    return 0 if tensor is None else tensor.data_ptr()

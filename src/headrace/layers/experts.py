"""Routed experts. Ranks hold a part of each or some of them, and all route every token."""

import logging
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from headrace.layers.build import Build, QuantizedSource
from headrace.layers.lora import ExpertSites
from headrace.ops.contracts import Ops
from headrace.ops.experts import SILU, ExpertWeights, Routes
from headrace.ops.layouts import Matrix, stack, unpack
from headrace.ops.mesh import Shard
from headrace.ops.quantized import QuantizedExperts

logger = logging.getLogger(__name__)

# What checkpoints call an expert's gate, up and down projections.
SPELLINGS = (("gate_proj", "up_proj", "down_proj"), ("w1", "w3", "w2"))


class QuantizedStacks(NamedTuple):
    weights: QuantizedExperts
    dtype: torch.dtype  # of the inputs


class Experts(nn.Module):
    """Gives this rank's part of the sum. Native and rewired models both use it."""

    lora: ExpertSites | None = None

    def __init__(
        self, ops: Ops, weights: ExpertWeights | QuantizedStacks, places: Tensor | None = None
    ) -> None:
        """`places` is that of `expert_places`."""
        super().__init__()
        self._places = places
        self.ops, self.quantized = ops, isinstance(weights, QuantizedStacks)
        if isinstance(weights, QuantizedStacks):
            self.weights = ops.pack_quantized_experts(*weights)
            self.gating = weights.weights.gating
        else:
            self.weights, self.gating = ops.pack_experts(weights), weights.gating

    def forward(self, x: Tensor, routes: Routes, shared: Tensor | None = None) -> Tensor:
        if self._places is not None:
            routes = routes._replace(experts=self._places[routes.experts])
        if self.lora is not None and self.lora.down.active:
            return self._adapted(x, routes, shared, self.lora)
        run = self.ops.run_quantized_experts if self.quantized else self.ops.run_experts
        return run(x, routes, self.weights, shared)

    def project(self, x: Tensor, experts: Tensor, down: bool) -> Tensor:
        run = self.ops.project_quantized_experts if self.quantized else self.ops.project_experts
        return run(x, experts, self.weights, down)

    def _adapted(
        self, x: Tensor, routes: Routes, shared: Tensor | None, sites: ExpertSites
    ) -> Tensor:
        """The unfused form, since a delta comes before the activation and before the sum."""
        experts, plan = routes.experts, sites.plan(routes.experts)
        joined = sites.gate_up.add(self.project(x, experts, False), x, plan)
        inner = self.ops.silu_and_mul(joined) if self.gating == SILU else self.gating.apply(joined)
        outputs = sites.down.add(self.project(inner, experts, True), inner, plan)
        absent = experts[..., None] >= sites.down.weights.experts
        outputs = outputs.view(*experts.shape, -1).masked_fill_(absent, 0)
        total = outputs.mul_(routes.shares[..., None]).sum(1, dtype=torch.float32)
        return (total if shared is None else total + shared).to(x.dtype)


def expert_places(shard: Shard, count: int, device: torch.device) -> Tensor | None:
    """If a rank holds some experts, the place of each among those. The rest are past the last."""
    if not shard.whole_experts:
        return None
    held, _ = shard.of_experts(count, 1)
    places = torch.full((count + 1,), held.stop - held.start, dtype=torch.int32, device=device)
    places[held] = torch.arange(held.stop - held.start)
    return places


def read_experts(
    build: Build, count: int, hidden: int, inner: int
) -> ExpertWeights | QuantizedStacks:
    """This rank's slice, from a checkpoint that stores experts one by one, or stacked."""
    names = next((n for n in SPELLINGS if f"{build.prefix}0.{n[0]}.weight" in build.weights), None)
    if isinstance(build.weights, QuantizedSource):
        return _read_quantized(build, names, count, hidden, inner)
    if names:
        return _stack(build, names, count, hidden, inner)
    whole, (held, part) = slice(None), build.shard.of_experts(count, inner)
    cut = part.stop - part.start < inner
    runs = [part, slice(inner + part.start, inner + part.stop)] if cut else [whole]
    halves = [build.read("gate_up_proj", count, 2 * inner, hidden, index=(held, r)) for r in runs]
    gate_up = torch.cat(halves, dim=1) if len(halves) > 1 else halves[0]
    down = build.read("down_proj", count, hidden, inner, index=(held, whole, part))
    return ExpertWeights(gate_up, down)


def _stack(
    build: Build, names: tuple[str, str, str], count: int, hidden: int, inner: int
) -> ExpertWeights:
    """Each expert goes straight to its place, so a layer is never held twice."""
    held, part = build.shard.of_experts(count, inner)
    count = held.stop - held.start
    for expert in range(count):
        gate, up, down = (build / (held.start + expert) / name for name in names)
        matrix = down.read("weight", hidden, inner, index=(slice(None), part))
        if expert == 0:
            width = matrix.shape[1]
            gate_ups = matrix.new_empty(count, 2 * width, hidden)
            downs = matrix.new_empty(count, hidden, width)
        downs[expert] = matrix
        gate_ups[expert, :width] = gate.read("weight", inner, hidden, index=(part,))
        gate_ups[expert, width:] = up.read("weight", inner, hidden, index=(part,))
    return ExpertWeights(gate_ups, downs)


def _read_quantized(
    build: Build, names: tuple[str, str, str] | None, count: int, hidden: int, inner: int
) -> ExpertWeights | QuantizedStacks:
    whole, (held, part) = slice(None), build.shard.of_experts(count, inner)
    experts = range(count)[held]

    def one_by_one(name: str, shape: tuple[int, int], index: tuple[slice, ...]) -> Matrix:
        each = [build.read_matrix(f"{e}.{name}.weight", *shape, index=index) for e in experts]
        return stack(each) or torch.stack([unpack(matrix, build.dtype) for matrix in each])

    stacks: list[Any]
    if names:
        stacks = [one_by_one(name, (inner, hidden), (part,)) for name in names[:2]]
        stacks.append(one_by_one(names[2], (hidden, inner), (whole, part)))
    else:
        stacks = [
            build.read_matrix("gate_up_proj", count, 2 * inner, hidden, index=(held, rows))
            for rows in (part, slice(inner + part.start, inner + part.stop))
        ]
        stacks += [build.read_matrix("down_proj", count, hidden, inner, index=(held, whole, part))]
    if not any(isinstance(each, Tensor) for each in stacks):
        return QuantizedStacks(QuantizedExperts(*stacks), build.dtype)
    logger.info("%s are held unpacked: not all are quantized, or not alike", build.prefix[:-1])
    gate, up, down = (unpack(each, build.dtype) for each in stacks)
    return ExpertWeights(torch.cat([gate, up], dim=1), down)

"""The conformance checks of the ops that LoRA adds. See `checks`."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from itertools import accumulate

import torch
from torch import Tensor

from headrace.diagnostics.cases import random_tensor
from headrace.diagnostics.quantized import LAYOUTS, ternary
from headrace.diagnostics.subject import Subject
from headrace.ops.experts import ExpertWeights
from headrace.ops.lora import ALIGNMENT, LoraWeights
from headrace.ops.quantized import QuantizedExperts

Results = dict[str, Tensor]
COUNT, HIDDEN, INNER = 3, 128, 96


def random_lora(
    on: Subject,
    made: torch.dtype,
    inputs: int,
    widths: list[int],
    ranks: list[list[int]],
    experts: int = 1,
) -> LoraWeights:
    """`ranks` is by place and part. What no adapter holds is NaN."""
    table = torch.zeros(len(ranks), len(widths), 2, dtype=torch.int64)
    room = [experts * max(map(max, ranks)) * (inputs + width) for width in widths]
    *offsets, size = accumulate((-(-each // ALIGNMENT) * ALIGNMENT for each in room), initial=0)
    pool = torch.full((len(ranks), size), torch.nan)
    for place, own in enumerate(ranks):
        table[place] = torch.tensor([offsets, own]).T
        for offset, rank, width in zip(offsets, own, widths, strict=True):
            held = experts * rank * (inputs + width)
            factors = random_tensor(held, seed=offset + place) * (inputs * max(rank, 1)) ** -0.25
            pool[place, offset : offset + held] = factors
    edges = (0, *accumulate(widths))
    return LoraWeights(
        on.cast(pool.to(made)), on.place(table), edges, max(map(max, ranks)), experts
    )


def add_lora(on: Subject, made: torch.dtype, experts: int = 1, sharing: int = 1) -> Results:
    inputs, widths = (600, [264, 40]) if experts == 1 else (44, [20])
    ranks = [[3, 20][: len(widths)], [16, 0][: len(widths)]]
    weights, count = random_lora(on, made, inputs, widths, ranks, experts), len(ranks) * experts
    groups = (torch.arange(54) * 7 % 11 % (count + 1) - 1).int()
    x = on.cast(random_tensor(len(groups) // sharing, inputs, seed=1).to(made))
    y = on.cast(random_tensor(len(groups), sum(widths), seed=2).to(made))
    return {"the sum": on.ops.add_lora(y, x, on.ops.plan_lora(on.place(groups), count), weights)}


def project_experts(on: Subject, made: torch.dtype) -> Results:
    gate_up, down, bias = (
        on.cast((random_tensor(COUNT, *shape) / 8).to(made))
        for shape in ((2 * INNER, HIDDEN), (HIDDEN, INNER), (HIDDEN,))
    )
    weights = on.ops.pack_experts(ExpertWeights(gate_up, down, down_bias=bias))
    return _project(on, on.ops.project_experts, weights)


def project_quantized_experts(on: Subject, made: torch.dtype) -> Results:
    shapes = (COUNT, INNER, HIDDEN), (COUNT, INNER, HIDDEN), (COUNT, HIDDEN, INNER)
    gate, up, down = (
        on.place(replace(LAYOUTS["mxfp4"](shape, seed), rounds_inputs=False))
        for seed, shape in enumerate(shapes)
    )
    weights = on.ops.pack_quantized_experts(QuantizedExperts(gate, up, down), on.dtype)
    return _project(on, on.ops.project_quantized_experts, weights)


def _project(on: Subject, project: Callable[..., Tensor], weights: object) -> Results:
    results = {}
    for tokens in (1, 9):
        experts = on.place(random_tensor(tokens, COUNT, seed=4).topk(2).indices.int())
        for down, shape in ((False, (tokens, HIDDEN)), (True, (2 * tokens, INNER))):
            x = on.cast(ternary(*shape))
            results[f"{tokens} tokens ({down=})"] = project(x, experts, weights, down)
    return results


CHECKS: dict[str, Callable[[Subject, torch.dtype], Results]] = {
    "plan_lora, add_lora": add_lora,
    "add_lora: experts": partial(add_lora, experts=3, sharing=2),
    "project_experts": project_experts,
    "project_quantized_experts": project_quantized_experts,
}

"""Expert layers that follow transformers' stacked layout, and their routers.

Every such layer is first made to run in plain PyTorch. Those that compute what our ops do then
move to them, and so do their routers. As elsewhere, both are recognized by their answers.
"""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import product
from typing import Any

import torch
from torch import Tensor, nn

from headrace.layers import experts as layers
from headrace.models.adapter.context import Target
from headrace.models.adapter.kept import KeptExperts
from headrace.models.adapter.lora import AdaptableOps
from headrace.models.adapter.recognize import REFERENCE, agree
from headrace.models.adapter.trace import Call, Trace, swap
from headrace.ops.contracts import Ops
from headrace.ops.experts import SILU, ExpertWeights, Gating, Router, Routes, Routing
from headrace.protocol.lora import Adaptable

GROUP = 8  # experts computed at once, which bounds the activations
GELU = Gating(slope=math.sqrt(8 / math.pi), cubic=0.044715 * math.sqrt(8 / math.pi))  # by tanh
PROBE_ROWS = 64


class Experts(nn.Module):
    """Correct for any activation, and fast once `fused` is set.

    Until then, `static` runs every expert on every token, and drops what was not routed. That
    wastes arithmetic, but needs nothing from the host, so the step can be recorded or compiled.
    """

    def __init__(self, stacked: Any, static: bool) -> None:
        super().__init__()
        self.stacked, self._static = stacked, static
        self.fused: layers.Experts | None = None

    def forward(self, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
        if self.fused is not None:
            routes = Routes(top_k_index.contiguous(), top_k_weights.contiguous())
            return self.fused(hidden_states.contiguous(), routes)
        x, count = hidden_states, len(self.stacked.down_proj)
        total = torch.zeros_like(x, dtype=torch.float32)
        if self._static or torch.compiler.is_compiling():
            ids = torch.arange(count, device=x.device)[:, None, None]
            shares = torch.where(top_k_index == ids, top_k_weights, 0).sum(-1, keepdim=True).float()
            for first in range(0, count, GROUP):
                group = slice(first, first + GROUP)
                # Not a product alone: an expert may overflow on a token that is not meant for it.
                weighted = self._run(x, group) * shares[group]
                total += torch.where(shares[group] != 0, weighted, 0).sum(0)
        else:
            for expert in top_k_index[top_k_index < count].unique().tolist():
                tokens, ranks = torch.where(top_k_index == expert)
                y = self._run(x[tokens], slice(expert, expert + 1))[0]
                total.index_add_(0, tokens, y.float() * top_k_weights[tokens, ranks, None])
        return total.to(x.dtype)

    def _run(self, x: Tensor, group: slice) -> Tensor:
        """[tokens, hidden] to [experts, tokens, hidden]."""
        stacked = self.stacked
        if stacked.has_gate:
            joined = self._project(x, "gate_up_proj", group)
            inner = stacked._apply_gate(joined.flatten(0, 1)).unflatten(0, joined.shape[:2])
        else:
            inner = stacked.act_fn(self._project(x, "up_proj", group))
        return self._project(inner, "down_proj", group)

    def _project(self, x: Tensor, name: str, group: slice) -> Tensor:
        matrices = getattr(self.stacked, name)[group]
        matrices = matrices if self.stacked.is_transposed else matrices.mT
        y = torch.bmm(x.expand(len(matrices), -1, -1), matrices)
        return (
            y + getattr(self.stacked, f"{name}_bias")[group, None] if self.stacked.has_bias else y
        )


class FusedRouter(nn.Module):
    """Answers as transformers' routers do, but with no logits."""

    def __init__(self, ops: Ops, router: Router) -> None:
        super().__init__()
        self._ops, self._router = ops, router

    def forward(self, hidden_states: Tensor) -> tuple[None, Tensor, Tensor]:
        routes = self._ops.route(hidden_states.flatten(0, -2).contiguous(), self._router)
        return None, routes.shares, routes.experts


def stacked_experts(model: nn.Module, static: bool) -> dict[nn.Module, nn.Module]:
    """Replacements for the modules that declare the layout and hold nothing beyond it."""
    known = {f"{name}_proj{end}" for name in ("gate_up", "up", "down") for end in ("", "_bias")}
    return {
        module: Experts(module, static)
        for module in model.modules()
        if all(hasattr(module, flag) for flag in ("is_transposed", "has_gate", "has_bias"))
        and not getattr(module, "has_post_expert_norm", False)
        and dict(module.named_parameters()).keys() <= known
    }


@contextmanager
def never_waiting(model: nn.Module) -> Iterator[None]:
    """Experts wait only until they are fused. If some never are, the CPU's recorder sees that."""
    waiting = [each for each in model.modules() if isinstance(each, Experts) and not each._static]
    for experts in waiting:
        experts._static = True
    try:
        yield
    finally:
        for experts in waiting:
            experts._static = False


def fuse_experts(trace: Trace, target: Target) -> None:
    """Move traced experts, and the routers that feed them directly, to our ops where they agree."""
    for parent in trace.only_calls():
        for call in parent.children:
            if not isinstance(call.module, Experts) or not _fuse(call, target):
                continue
            for feeder in parent.children:
                if _feeds(feeder, call) and feeder.module not in trace.lenders:
                    _replace_router(feeder, parent, target)


def _fuse(call: Call, target: Target) -> bool:
    module: Any = call.module
    if module.fused is not None or not module.stacked.has_gate:
        return False
    stacked = module.stacked
    if any(tensor.dtype != target.dtype for tensor in (call.input, *stacked.parameters())):
        return False
    if (found := _find_gating(stacked)) is None:
        return False
    gating, interleaved = found

    def take(name: str) -> Tensor | None:
        """In our layout. The module gives it up, so that the model is never held twice."""
        if (tensor := stacked._parameters.pop(name, None)) is None:
            return None
        tensor = (
            tensor.detach().mT if stacked.is_transposed and tensor.ndim == 3 else tensor.detach()
        )
        if interleaved and name.startswith("gate_up"):
            return torch.cat([tensor[:, 0::2], tensor[:, 1::2]], dim=1).contiguous()
        return tensor.contiguous()

    tensors: list[Any] = [
        take(f"{n}_proj{end}") for end in ("", "_bias") for n in ("gate_up", "down")
    ]
    module.fused = layers.Experts(target.ops, ExpertWeights._make([*tensors, gating]))
    if isinstance(target.ops, AdaptableOps) and (name := target.ops.names.get(module)):
        count, hidden, inner = tensors[1].shape
        count, inner, *kept = getattr(stacked, "kept", KeptExperts(count, inner))
        stack = Adaptable(name, inner, hidden, count, stacked.is_transposed, interleaved)
        quantized = isinstance(module.fused.weights, layers.Experts)
        module.fused.lora = target.ops.bank.expert_sites(stack, quantized, *kept)
    return True


def _find_gating(stacked: Any) -> tuple[Gating, bool] | None:
    """The activation, and whether gate and up columns alternate."""
    width = stacked.gate_up_proj.shape[2 if stacked.is_transposed else 1]
    noise = torch.randn(PROBE_ROWS, width, generator=torch.Generator().manual_seed(0))
    probe = (noise * torch.logspace(-2, 3, PROBE_ROWS)[:, None]).to(stacked.gate_up_proj.device)
    theirs = stacked._apply_gate(probe.clone())
    numbers = [float(n) for n in vars(stacked).values() if type(n) in (int, float) and n > 0]
    clamped = (
        Gating(slope=slope, shift=shift, limit=limit)
        for slope, shift, limit in product([1.0, *numbers], [0.0, 1.0], numbers)
    )
    layouts = {False: probe, True: torch.cat([probe[:, 0::2], probe[:, 1::2]], dim=1)}
    for gating in (SILU, GELU, *clamped):
        for interleaved, joined in layouts.items():
            if agree(gating.apply(joined), theirs):
                return gating, interleaved
    return None


def _feeds(router: Call, experts: Call) -> bool:
    """Whether it maps tokens to (logits, shares, experts), and those two go on unchanged."""
    output = router.output
    if len(router.values) != 1 or not isinstance(output, tuple) or len(output) != 3:
        return False
    return output[1] is experts.values[2] and output[2] is experts.values[1]


def _replace_router(call: Call, parent: Call, target: Target) -> None:
    if (router := _find_router(call, target.dtype)) is None:
        return
    ours = FusedRouter(target.ops, router)
    swap(parent.module, {call.module: ours})
    try:
        parent.replay(parent.input)
    except (AttributeError, RuntimeError, TypeError):  # it has a use for the logits
        swap(parent.module, {ours: call.module})


def _find_router(call: Call, dtype: torch.dtype) -> Router | None:
    held = call.module.state_dict()
    vectors = [name for name, tensor in held.items() if tensor.ndim == 1]
    matrix = held.get("weight")
    if matrix is None or matrix.ndim != 2 or len(held) != 1 + len(vectors) or len(vectors) > 1:
        return None
    if matrix.shape[1] != call.input.shape[-1] or call.input.dtype != dtype:
        return None
    # Some keep it in float32. Ours multiplies in the model's type, so nothing may be lost to that.
    narrow = matrix.to(dtype).contiguous()
    if not narrow.to(matrix.dtype).equal(matrix) or any(
        len(held[n]) != len(matrix) for n in vectors
    ):
        return None

    # Made-up weights, since real ones may be near zero, or have ties. Logits grow row by row.
    generator = torch.Generator().manual_seed(0)
    made = {name: torch.randn(held[name].shape, generator=generator) / 4 for name in held}
    x = torch.randn(PROBE_ROWS, matrix.shape[1], generator=generator) * matrix.shape[1] ** -0.5
    x *= torch.logspace(0, 1, PROBE_ROWS)[:, None]
    made = {name: tensor.to(matrix.device) for name, tensor in made.items()}
    x = x.to(matrix.device)
    _, shares, experts = call.replay(x[(None,) * (call.input.ndim - 2)], made)
    theirs = _spread(Routes(experts, shares), len(matrix))
    vector, stand_in = (held[vectors[0]].float(), made[vectors[0]]) if vectors else (None, None)
    for rule, role in product(_routings(call.module, experts.shape[1]), ("bias", "correction")):
        probed = Router(rule, made["weight"], **{role: stand_in})
        if agree(_spread(REFERENCE.route(x, probed), len(matrix)), theirs):
            return Router(rule, narrow, **{role: vector})
    return None


def _routings(module: Any, top_k: int) -> Iterator[Routing]:
    scale = float(getattr(module, "routed_scaling_factor", 1))
    groupings = [(1, 1)]
    groups, top = getattr(module, "num_group", None), getattr(module, "topk_group", None)
    if groups and top and top < groups and len(module.weight) % groups == 0:
        members = len(module.weight) // groups
        groupings += [(groups, top)] if members > 1 and members * top >= top_k else []
    for sigmoid, normalize, grouping in product((False, True), (True, False), groupings):
        yield Routing(top_k, sigmoid, normalize, scale, *grouping)


def _spread(routes: Routes, count: int) -> Tensor:
    """[tokens, experts] shares, in which the order of a token's choices does not show."""
    shares = routes.shares.float()
    return shares.new_zeros(len(shares), count).scatter(1, routes.experts.long(), shares)

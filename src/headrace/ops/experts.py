"""Mixtures of experts: a router sends each token to a few of many gated MLPs."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

TINY = 1e-20  # keeps a sum of scores from being zero


@dataclass(frozen=True)
class Routing:
    """How a router's logits become a choice of experts, and their shares of the output."""

    top_k: int
    sigmoid: bool = False  # or else the scores are a softmax over all experts
    normalize: bool = True  # the chosen scores are divided by their sum
    scale: float = 1.0  # and then multiplied by this
    groups: int = 1  # equal runs of experts,
    top_groups: int = 1  # of which a token may use this many


class Router(NamedTuple):
    routing: Routing
    matrix: Tensor  # [experts, hidden], contiguous
    bias: Tensor | None = None  # [experts], added to the logits
    correction: Tensor | None = None  # [experts] float32: sways the choice, and not the shares


class Routes(NamedTuple):
    experts: Tensor  # [tokens, top_k] integers
    shares: Tensor  # [tokens, top_k] reals


@dataclass(frozen=True)
class Gating:
    """gate * sigmoid(slope * gate + cubic * gate ** 3) * (up + shift). By default, SiLU's."""

    slope: float = 1.0
    cubic: float = 0.0
    shift: float = 0.0
    limit: float | None = None  # first caps the gate from above, and `up` on both sides

    def apply(self, joined: Tensor) -> Tensor:
        """The columns of `joined` are the gate and then the up projection."""
        gate, up = joined.float().chunk(2, dim=-1)
        if self.limit is not None:
            gate, up = gate.clamp(max=self.limit), up.clamp(-self.limit, self.limit)
        opening = torch.sigmoid(gate * (self.slope + self.cubic * gate * gate))
        return (gate * opening * (up + self.shift)).to(joined.dtype)


SILU = Gating()


class ExpertWeights(NamedTuple):
    """Every tensor is contiguous."""

    gate_up: Tensor  # [experts, 2 * inner, hidden]: an expert's gate rows, then its up rows
    down: Tensor  # [experts, hidden, inner]
    gate_up_bias: Tensor | None = None  # [experts, 2 * inner]
    down_bias: Tensor | None = None  # [experts, hidden]
    gating: Gating = SILU

    def layers(self, expert: int) -> list[tuple[Tensor, Tensor | None]]:
        """The matrix and the bias of each of one expert's two linear layers."""
        pairs = (self.gate_up, self.gate_up_bias), (self.down, self.down_bias)
        return [(stack[expert], None if bias is None else bias[expert]) for stack, bias in pairs]


def route(x: Tensor, router: Router) -> Routes:
    """Choose experts for contiguous [tokens, hidden], best first. All arithmetic is in float32.

    Experts rank by their logits, and a group by its best expert. Given a correction, they rank by
    their scores plus that, and a group by the sum of its best two. A token that holds NaN still
    gets experts that exist. Returns int32 experts and float32 shares.
    """
    rule, matrix, bias, correction = router
    logits = F.linear(x.float(), matrix.float(), None if bias is None else bias.float())
    scores = logits.sigmoid() if rule.sigmoid else logits.softmax(-1)
    merits = logits if correction is None else scores + correction
    if rule.top_groups < rule.groups:
        grouped = merits.unflatten(1, (rule.groups, -1))
        standing = grouped.topk(1 if correction is None else 2).values.sum(-1)
        barred = standing.topk(rule.groups - rule.top_groups, largest=False).indices
        penalty = torch.zeros_like(standing).scatter(1, barred, -torch.inf)
        merits = (grouped + penalty[..., None]).flatten(1)
    experts = merits.topk(rule.top_k).indices
    shares = scores.gather(1, experts)
    if rule.normalize:
        shares = shares / (shares.sum(-1, keepdim=True) + TINY)
    return Routes(experts.int(), shares * rule.scale)


def pack_experts(weights: ExpertWeights) -> Any:
    """Put one layer's experts into the layout that `run_experts` reads."""
    return weights


def run_experts(x: Tensor, routes: Routes, weights: Any, shared: Tensor | None = None) -> Tensor:
    """For each token, its experts' outputs times their shares, plus `shared`, summed in float32.

    `x`, `shared` and the result are contiguous [tokens, hidden]. The routes are contiguous, and may
    be of any integer and any real type. A token may name one expert twice. An expert past the
    last gives zeros.
    """

    def run(expert: int, rows: Tensor) -> Tensor:
        gate_up, down = weights.layers(expert)
        return F.linear(weights.gating.apply(F.linear(rows, *gate_up)), *down)

    return mix(x, routes, len(weights.down), run, shared)


def project_experts(x: Tensor, experts: Tensor, weights: Any, down: bool) -> Tensor:
    """One of `run_experts`' two linear layers alone, so that a LoRA delta can follow it.

    `experts` is as in the routes. The result is contiguous, with a row for each token and each of
    its experts in turn, and so is `x` if `down`; otherwise `x` has a row a token. The row of an
    expert past the last may hold anything.
    """

    def run(expert: int, rows: Tensor) -> Tensor:
        return F.linear(rows, *weights.layers(expert)[down])

    return by_expert(x, experts.clamp(max=len(weights.down) - 1), run)


def by_expert(x: Tensor, experts: Tensor, run: Callable[[int, Tensor], Tensor]) -> Tensor:
    """`project_experts`, given a way to run one expert. Reads from the device."""
    chosen, order = experts.flatten().sort(stable=True)
    found, sizes = (part.tolist() for part in chosen.unique_consecutive(return_counts=True))
    work = zip(found, x[order // (len(order) // len(x))].split(sizes), strict=True)
    return torch.cat([run(expert, rows) for expert, rows in work])[order.argsort()]


def mix(
    x: Tensor,
    routes: Routes,
    count: int,
    run: Callable[[int, Tensor], Tensor],
    shared: Tensor | None,
) -> Tensor:
    """`run_experts`, given a way to run one of `count` experts. Reads from the device."""
    outputs = by_expert(
        x, routes.experts, lambda e, rows: run(e, rows) if e < count else torch.zeros_like(rows)
    ).view(*routes.experts.shape, -1)
    total = (outputs * routes.shares.float()[..., None]).sum(1)
    return (total if shared is None else total + shared).to(x.dtype)

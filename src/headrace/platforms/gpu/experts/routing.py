"""The router: float32 logits, then scores, groups, top-k and shares in one pass."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from headrace.ops import experts as contract
from headrace.ops.experts import Router, Routes
from headrace.platforms.gpu.chaining import await_inputs, chain
from headrace.platforms.gpu.experts.product import below, multiply
from headrace.platforms.gpu.experts.tiling import router_tile

TINY = tl.constexpr(contract.TINY)
BARRED = tl.constexpr(float("-inf"))
WORST = tl.constexpr(-1e30)  # stands for NaN: last in rank, but never barred, even summed in twos


@triton.jit(do_not_specialize=["tokens"])
def logits_kernel(
    x: tl.tensor,
    matrix: tl.tensor,
    bias: tl.tensor,
    logits: tl.tensor,
    tokens: tl.tensor,
    EXPERTS: tl.constexpr,
    HIDDEN: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    DEPTH: tl.constexpr,
    CHAINED: tl.constexpr,
) -> None:
    ACROSS: tl.constexpr = (EXPERTS + COLUMNS - 1) // COLUMNS
    token = (tl.program_id(0) // ACROSS * ROWS + tl.arange(0, ROWS)).to(tl.int64)
    expert = tl.program_id(0) % ACROSS * COLUMNS + tl.arange(0, COLUMNS)
    real, exists = token < tokens, below(expert, EXPERTS, COLUMNS)
    await_inputs(CHAINED)
    total = multiply(x + token * HIDDEN, real, matrix + expert * HIDDEN, exists, HIDDEN, DEPTH)
    if bias is not None:
        total += tl.load(bias + expert, exists).to(tl.float32)[None, :]
    target = logits + token[:, None] * EXPERTS + expert[None, :]
    tl.store(target, total, real[:, None] & exists[None, :])


@triton.jit
def single_logits_kernel(
    x: tl.tensor,
    matrix: tl.tensor,
    bias: tl.tensor,
    logits: tl.tensor,
    HIDDEN: tl.constexpr,
    CHAINED: tl.constexpr,
) -> None:
    """For one token. A program reads one expert's weights while earlier kernels still run."""
    expert, column = tl.program_id(0), tl.arange(0, triton.next_power_of_2(HIDDEN))
    weights = tl.load(matrix + expert * HIDDEN + column, column < HIDDEN, 0.0)
    offset = 0.0 if bias is None else tl.load(bias + expert).to(tl.float32)
    await_inputs(CHAINED)
    inputs = tl.load(x + column, column < HIDDEN, 0.0)
    tl.store(logits + expert, tl.sum(weights.to(tl.float32) * inputs.to(tl.float32)) + offset)


@triton.jit
def _keep_best_groups(merits: tl.tensor, R: tl.constexpr, TWO: tl.constexpr) -> tl.tensor:
    """`merits` has a row for each group. A group stands by its best expert, or its best TWO."""
    standing = tl.max(merits, 1)
    if TWO:
        member = tl.arange(0, merits.shape[1])[None, :]
        best = tl.min(tl.where(merits == standing[:, None], member, merits.shape[1]), 1)
        standing += tl.max(tl.where(member == best[:, None], BARRED, merits), 1)
    group = tl.arange(0, merits.shape[0])
    tied_earlier = (standing[None, :] == standing[:, None]) & (group[None, :] < group[:, None])
    ahead = tl.sum(((standing[None, :] > standing[:, None]) | tied_earlier).to(tl.int32), 1)
    return tl.where(ahead[:, None] < R.top_groups, merits, BARRED)


@triton.jit
def choose_kernel(
    logits: tl.tensor,
    correction: tl.tensor,
    experts: tl.tensor,
    shares: tl.tensor,
    EXPERTS: tl.constexpr,
    R: tl.constexpr,
    CHAINED: tl.constexpr,
) -> None:
    """One program a token, whose experts lie in a [groups, members] tile."""
    MEMBERS: tl.constexpr = EXPERTS // R.groups
    group = tl.arange(0, triton.next_power_of_2(R.groups))[:, None]
    member = tl.arange(0, triton.next_power_of_2(MEMBERS))[None, :]
    expert, exists = group * MEMBERS + member, (group < R.groups) & (member < MEMBERS)
    token = tl.program_id(0).to(tl.int64)
    await_inputs(CHAINED)
    merits = tl.load(logits + token * EXPERTS + expert, exists, BARRED)
    if R.sigmoid:
        scores = tl.sigmoid(merits)
    else:
        scores = tl.exp(merits - tl.max(merits))
        scores /= tl.sum(scores)
    if correction is not None:
        merits = scores + tl.load(correction + expert, exists, 0.0)
    merits = tl.where(exists, tl.where(merits > WORST, merits, WORST), BARRED)
    if R.top_groups < R.groups:
        merits = _keep_best_groups(merits, R, correction is not None)

    ranks = tl.full(expert.shape, R.top_k, tl.int32)
    for rank in tl.static_range(tl.constexpr(R.top_k)):
        best = tl.min(tl.where(merits == tl.max(merits), expert, EXPERTS))
        taken = (expert == best) & exists
        ranks, merits = tl.where(taken, rank, ranks), tl.where(taken, BARRED, merits)
    chosen = ranks < R.top_k
    if R.normalize:
        scores /= tl.sum(tl.where(chosen, scores, 0.0)) + TINY
    tl.store(experts + token * R.top_k + ranks, expert, chosen)
    tl.store(shares + token * R.top_k + ranks, scores * R.scale, chosen)


def route(x: Tensor, router: Router, chained: bool = False, uniform: bool = False) -> Routes:
    rule, matrix, bias, correction = router
    tokens, (count, hidden), tile = len(x), matrix.shape, router_tile(x, uniform)
    logits = x.new_empty(tokens, count, dtype=torch.float32)
    if tokens == 1 and not uniform:
        single_logits_kernel[(count,)](x, matrix, bias, logits, hidden, **chain(chained))
    else:
        logits_kernel[(triton.cdiv(tokens, tile.rows) * triton.cdiv(count, tile.columns),)](
            x, matrix, bias, logits, tokens, count, hidden, **tile.options(), **chain(chained)
        )
    shape = tokens, rule.top_k
    routes = Routes(x.new_empty(shape, dtype=torch.int32), logits.new_empty(shape))
    choose_kernel[(tokens,)](
        logits, correction, *routes, count, rule, num_warps=1, **chain(chained)
    )
    return routes

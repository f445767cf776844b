"""The conformance suite for ops.

A check runs one op on a subject and returns its results by name. It is run on the device and on
the references, and the two must agree. `made` is the type that its real inputs are rounded to.
"""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

from headrace.diagnostics import encoder_checks, lora, quantized, recurrent
from headrace.diagnostics.cases import (
    Rows,
    filled_cache,
    int32,
    random_tensor,
    row_tensors,
    sampling_table,
    slot_table,
)
from headrace.diagnostics.subject import MismatchError, Subject
from headrace.ops.batch import AttentionSpec, Batch, KVCache
from headrace.ops.contracts import Ops
from headrace.ops.experts import SILU, ExpertWeights, Gating, Router, Routes, Routing
from headrace.ops.latent import Folding
from headrace.ops.rope import HeadNorms
from headrace.protocol.cache import PagedKV

Results = dict[str, Tensor]
Check = Callable[[Subject, torch.dtype], Results]

# Each row is (tokens computed, tokens to compute now).
MIXED = [(0, 1), (70, 1), (0, 150), (333, 1), (130, 67), (15, 2), (127, 1), (128, 1)]
DECODE = [(700, 1), (3, 1), (255, 1)]
LATENT = PagedKV(1, 40 + 24, value_head_dim=40, latent=True)
SHORT = [(0, 19), (40, 1), (15, 2)]
SAMPLINGS: list[dict[str, float]] = [
    {"temperature": 0},
    {"temperature": 0.7},
    {"temperature": 1.5, "top_k": 3},
    {"temperature": 1.5, "top_k": 3000},
    {"top_p": 0.8},
    {"temperature": 3, "top_p": 0.02},
    {"temperature": 2, "min_p": 0.3},
    {"temperature": 4, "top_k": 40, "top_p": 0.6, "min_p": 0.01},
]


def _reals(on: Subject, made: torch.dtype, *shape: int, seed: int = 0, scale: float = 1) -> Tensor:
    return on.cast((random_tensor(*shape, seed=seed) * scale).to(made))


def _step(
    on: Subject, made: torch.dtype, rows: Rows, kind: PagedKV, page_size: int = 16
) -> tuple[Batch, KVCache, int]:
    """A batch, a cache that is NaN wherever no token lies, and the count of real tokens."""
    table, slots, pages = slot_table(rows, page_size=page_size)
    counts = [count for _, count in rows]
    batch = Ops.gather_batch(table, *row_tensors(slots, counts, padded=on.pads))
    keys, values = map(on.cast, filled_cache(table, pages, kind, made))
    cache = KVCache(keys, keys[..., : kind.value_dim] if kind.latent else values)
    return on.place(batch), cache, sum(counts)


def _tokens(on: Subject, made: torch.dtype, batch: Batch, real: int, *shape: int) -> Tensor:
    """[tokens, *shape], the same for the real tokens whether or not the batch is padded."""
    padding = _reals(on, made, batch.shape.tokens - real, *shape, seed=9)
    return torch.cat([_reals(on, made, real, *shape), padding])


def rms_norm(on: Subject, made: torch.dtype) -> Results:
    x, weight = _reals(on, made, 5, 576), _reals(on, made, 576, seed=1)
    normed, wide = on.ops.rms_norm(x, weight, 0.1), on.ops.rms_norm(x, weight.float(), 0.1)
    return {"the norm": normed, "the norm with a float32 weight": wide, "the input": x}


def add_rms_norm(on: Subject, made: torch.dtype) -> Results:
    x, residual = _reals(on, made, 5, 576), _reals(on, made, 5, 576, seed=2)
    normed, stream = on.ops.add_rms_norm(x, residual, _reals(on, made, 576, seed=1), 0.1)
    return {"the norm": normed, "the sum": stream}


def linear(on: Subject, made: torch.dtype, gated: bool = False) -> Results:
    results = {}
    for tokens, inputs, biased in (
        (1, 2304, False),
        (1, 72, True),
        (37, 72, False),
        (5, 200, True),
    ):
        matrix = _reals(on, made, 2 * 100, inputs, seed=1, scale=inputs**-0.5)
        weight = on.ops.pack_linear(matrix, _reals(on, made, 2 * 100, seed=2) if biased else None)
        op = on.ops.gated_linear if gated else on.ops.linear
        results[f"[{tokens}, {inputs}]"] = op(_reals(on, made, tokens, inputs), weight)
    return results


def silu_and_mul(on: Subject, made: torch.dtype) -> Results:
    return {"the product": on.ops.silu_and_mul(_reals(on, made, 5, 2 * 1100))}


def route(on: Subject, made: torch.dtype, rule: Routing, corrected: bool = False) -> Results:
    x, matrix = _reals(on, made, 19, 72), _reals(on, made, 24, 72, seed=1, scale=72**-0.5)
    vector = random_tensor(24, seed=2).to(made) / 4
    extra = (None, on.place(vector.float())) if corrected else (on.cast(vector), None)
    routes = on.ops.route(x, Router(rule, matrix, *extra))
    return {"the experts": routes.experts, "the shares": routes.shares}


def run_experts(on: Subject, made: torch.dtype, clamped: bool = False) -> Results:
    count, hidden, inner, results = 6, 72, 40, {}
    gate_up = _reals(on, made, count, 2 * inner, hidden, seed=1, scale=hidden**-0.5)
    down = _reals(on, made, count, hidden, inner, seed=2, scale=inner**-0.5)
    biases = [_reals(on, made, *m.shape[:2], seed=3) if clamped else None for m in (gate_up, down)]
    gating = Gating(slope=1.702, shift=1.0, limit=1.5) if clamped else SILU
    weights = on.ops.pack_experts(ExpertWeights(gate_up, down, biases[0], biases[1], gating))
    for tokens in (1, 7, 150):
        shares, experts = random_tensor(tokens, count + 1, seed=4).softmax(-1).topk(3)
        routes = Routes(on.place(experts.int()), on.place(shares))
        x, shared = (_reals(on, made, tokens, hidden, seed=s, scale=1 / s) for s in (1, 8))
        results[f"{tokens} tokens"] = on.ops.run_experts(
            x, routes, weights, None if clamped else shared
        )
    return results


def rope_and_store(
    on: Subject, made: torch.dtype, normed: bool = False, wide: bool = False
) -> Results:
    batch, cache, real = _step(on, made, SHORT, PagedKV(3, 80))
    angles = random_tensor(64, 40) * 3
    table = on.place(torch.cat([angles.cos(), angles.sin()], -1))
    scales = _reals(on, made, 80, seed=3), _reals(on, made, 80, seed=4)
    if wide:
        scales = scales[0].float(), scales[1].float()
    qkv, norms = _tokens(on, made, batch, real, 6 + 2 * 3, 80), HeadNorms(*scales, 0.1)
    query = on.ops.rope_and_store(qkv, table, norms if normed else None, batch, cache)
    return {"the query": query[:real], "the keys": cache.keys, "the values": cache.values}


def fold_and_store(on: Subject, made: torch.dtype) -> Results:
    angles = random_tensor(64, 12) * 3
    results: Results = {}
    table = on.place(torch.cat([angles.cos(), angles.sin()], -1))
    maps, norm = _reals(on, made, 3, 16, 40, seed=3, scale=1 / 4), _reals(on, made, 40, seed=4)
    for pairs, interleaved in (("halves", False), ("neighbours", True)):
        batch, cache, real = _step(on, made, SHORT, LATENT)
        query, entry = _tokens(on, made, batch, real, 3 * (16 + 24) + 64).tensor_split([-64], dim=1)
        folding = Folding(maps, norm, 0.1, interleaved)
        query = on.ops.fold_and_store(
            query.unflatten(1, (3, -1)), entry, table, folding, batch, cache
        )
        results |= {f"the query, by {pairs}": query[:real], f"the cache, by {pairs}": cache.keys}
    return results


def store_kv(on: Subject, made: torch.dtype) -> Results:
    batch, cache, real = _step(on, made, SHORT, PagedKV(3, 40, value_head_dim=24))
    key, value = _tokens(on, made, batch, real, 3, 64).split([40, 24], dim=-1)
    on.ops.store_kv(key, value, batch, cache)
    return {"the keys": cache.keys, "the values": cache.values}


def attend(
    on: Subject,
    made: torch.dtype,
    kind: PagedKV,
    softcap: float | None = None,
    sinks: bool = False,
    page_size: int = 16,
) -> Results:
    spec, results = AttentionSpec(3 * kind.kv_heads, 0.2, kind, softcap), {}
    extra = on.place(torch.linspace(5, -1, spec.heads)) if sinks else None
    for name, rows in (("a mixed batch", MIXED), ("a decoding batch", DECODE)):
        batch, cache, real = _step(on, made, rows, kind, page_size)
        # With the stride that it has within the joined projections.
        query = _tokens(on, made, batch, real, spec.heads + 2, kind.head_dim)[:, : spec.heads]
        batch.plans = {spec: on.ops.plan_attention(batch, spec)}
        results[name] = on.ops.attend(query, cache, batch, spec, extra)[:real]
        results[f"{name}'s second layer"] = on.ops.attend(query, cache, batch, spec, extra)[:real]
    return results


def gather_batch(on: Subject, made: torch.dtype) -> Results:
    table, slots, _ = slot_table(MIXED)
    counts = [count for _, count in MIXED]
    batch = on.ops.gather_batch(
        on.place(table), *map(on.place, row_tensors(slots, counts, padded=on.pads))
    )
    tokens, rows = sum(counts), len(counts)
    if (batch.cache_indices[tokens:] != -1).any() or batch.context_lens[rows:].any():
        raise MismatchError("padding must have cache_indices of -1 and context_lens of 0")
    per_token = ("token_ids", "positions", "cache_indices")
    per_row = ("slots", "query_starts", "context_lens", "last_tokens")
    return {name: getattr(batch, name)[:tokens] for name in per_token} | {
        name: getattr(batch, name)[:rows] for name in per_row
    }


def advance(on: Subject, made: torch.dtype) -> Results:
    table, slots, _ = slot_table([(0, 600), (31, 1), (16, 17), (5, 1)])
    table, rows = on.place(table), row_tensors(slots, [100, 1, 17, 1])[:2]
    appended = on.ops.advance(table, *map(on.place, (*rows, int32([7, 8, 9, -1]))))
    known = torch.arange(table.tokens.shape[1]) < table.lengths.cpu()[:, None]
    results = {"computed": table.computed, "lengths": table.lengths}
    return results | {"the counts": appended, "tokens": table.tokens.cpu() * known}


def write_drafts(on: Subject, made: torch.dtype) -> Results:
    table, slots, _ = slot_table([(31, 1), (5, 1)])
    drafts = torch.stack([int32([slots[1], position, position + 1]) for position in range(4, 9)])
    table, drafts = on.place(table), on.place(drafts)
    on.ops.write_drafts(table, drafts)
    return {"tokens": table.tokens, "the input": drafts}


def accept_drafts(on: Subject, made: torch.dtype) -> Results:
    table, slots, _ = slot_table([(5, 1), (9, 1), (16, 1), (31, 1)])
    for slot, length in zip(slots, (6, 10, 17), strict=False):
        table.tokens[slot, length : length + 2] = 7
    table, rows = on.place(table), row_tensors(slots, [3, 3, 3, 1])[:2]
    drawn, limits = int32([7, 7, 8, 7, 9, 7, 7, 7, 7, -1]), int32([3] * 6 + [1, 3, 3, 3])
    appended = on.ops.accept_drafts(table, *map(on.place, (*rows, drawn, limits)))
    known = torch.arange(table.tokens.shape[1]) < table.lengths.cpu()[:, None]
    results = {"computed": table.computed, "lengths": table.lengths}
    return results | {"the counts": appended, "tokens": table.tokens.cpu() * known}


def penalize(on: Subject, made: torch.dtype) -> Results:
    table, slots, _ = slot_table([(39, 1), (9, 1)], vocab=30)
    settings = {"repetition_penalty": 1.5, "presence_penalty": 0.25, "frequency_penalty": -0.5}
    arguments = random_tensor(2, 50), sampling_table([settings] * 16), int32(slots), table
    logits, params, rows, table = map(on.place, arguments)
    return {"the logits": on.ops.penalize(logits, params, rows, table, 45)}


def constrain(on: Subject, made: torch.dtype) -> Results:
    logits = _reals(on, made, 5, 9001)
    masks = (random_tensor(3, 1128, seed=1) * 1000).int().to(torch.uint8)
    masked = on.ops.constrain(logits, on.place(masks), on.place(int32([2, 0, 0, 1, 2])))
    forbidden = masked == -torch.inf
    kept = masked.masked_fill(forbidden, 0)
    return {"the forbidden tokens": forbidden.int(), "the others": kept, "the input": logits}


def sample(on: Subject, made: torch.dtype) -> Results:
    rows = 4 * len(SAMPLINGS)
    logits = random_tensor(rows, 9001) * 3
    logits[rows // 2 :].round_()  # ties
    logits[:, 2048:4100] = -torch.inf
    logits[8:16, :5000], logits[8:16, 5002:] = -torch.inf, -torch.inf  # as under a grammar
    logits[0, 4321], logits[1, 3], logits[2] = torch.nan, torch.inf, -torch.inf
    arguments = sampling_table(4 * SAMPLINGS), int32(range(rows)).flip(0), int32(range(rows)) + 11
    return {"the tokens": on.ops.sample(on.cast(logits.to(made)), *map(on.place, arguments))}


def score(on: Subject, made: torch.dtype) -> Results:
    order = random_tensor(3, 200).argsort()  # no ties, even in 16 bits
    scores = on.ops.score(on.cast(order / 16), on.place(int32([0, 77, 199])), 5)
    return dict(scores._asdict())


CHECKS: dict[str, Check] = {
    "rms_norm": rms_norm,
    "add_rms_norm": add_rms_norm,
    "pack_linear, linear": linear,
    "gated_linear": partial(linear, gated=True),
    "silu_and_mul": silu_and_mul,
    "route": partial(route, rule=Routing(4)),
    "route: corrected groups": partial(
        route, rule=Routing(3, True, True, 2.5, 4, 2), corrected=True
    ),
    "pack_experts, run_experts": run_experts,
    "run_experts: biases, clamps": partial(run_experts, clamped=True),
    **quantized.CHECKS,
    **lora.CHECKS,
    "rope_and_store": rope_and_store,
    "rope_and_store: head norms": partial(rope_and_store, normed=True),
    "rope_and_store: float32 norms": partial(rope_and_store, normed=True, wide=True),
    "fold_and_store": fold_and_store,
    "store_kv": store_kv,
    "plan_attention, attend": partial(attend, kind=PagedKV(2, 64)),
    "attend: odd head size": partial(attend, kind=PagedKV(1, 40)),
    "attend: small pages": partial(attend, kind=PagedKV(1, 64), page_size=4),
    "attend: large pages": partial(attend, kind=PagedKV(1, 64), page_size=256),
    "attend: short window": partial(attend, kind=PagedKV(1, 64, window=9)),
    "attend: long window": partial(attend, kind=PagedKV(1, 64, window=200)),
    "attend: chunks": partial(attend, kind=PagedKV(1, 64, window=96, chunked=True)),
    "attend: softcap": partial(attend, kind=PagedKV(1, 64), softcap=3.0),
    "attend: sinks": partial(attend, kind=PagedKV(1, 64), sinks=True),
    "attend: value size": partial(attend, kind=PagedKV(1, 192, value_head_dim=128)),
    "attend: latent": partial(attend, kind=LATENT),
    "causal_conv": recurrent.causal_conv,
    "selective_scan": recurrent.selective_scan,
    "state_space_scan": recurrent.state_space_scan,
    "gated_delta_rule": recurrent.gated_delta_rule,
    "gated_rms_norm": recurrent.gated_rms_norm,
    "add_layer_norm": encoder_checks.add_layer_norm,
    "rotate_heads": encoder_checks.rotate_heads,
    "attend_both_ways": encoder_checks.attend_both_ways,
    "attend_both_ways: window": partial(encoder_checks.attend_both_ways, reach=20, hiding=True),
    "gather_batch": gather_batch,
    "advance": advance,
    "write_drafts": write_drafts,
    "accept_drafts": accept_drafts,
    "penalize": penalize,
    "constrain": constrain,
    "sample": sample,
    "score": score,
}

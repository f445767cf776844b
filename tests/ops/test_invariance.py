"""Under `deterministic`, each GPU op gives a token the same bits in any batch.

When tests/engine/test_deterministic.py fails on a GPU, these name the op.
"""

import pytest
import torch

from headrace.config.engine import EngineConfig
from headrace.ops.batch import AttentionSpec, KVCache
from headrace.ops.contracts import Ops
from headrace.ops.experts import ExpertWeights, Router, Routing
from headrace.ops.matmul import LinearWeight
from headrace.platforms import select_platform
from headrace.platforms.invariance.scoring import score
from headrace.protocol.cache import PagedKV
from tests.ops.cases import filled_cache, random_tensor, row_tensors, slot_table

SPECS = {
    "llama": AttentionSpec(32, 0.1, PagedKV(8, 128)),
    "fp8": AttentionSpec(32, 0.1, PagedKV(8, 128)),
    "window": AttentionSpec(6, 0.1, PagedKV(2, 64, window=100), softcap=5.0),
    "wide": AttentionSpec(4, 0.1, PagedKV(2, 256)),
    "latent": AttentionSpec(16, 0.1, PagedKV(1, 576, value_head_dim=512, latent=True)),
}


@pytest.fixture
def ops(target, request, monkeypatch):
    if target.interpreted:
        from headrace.platforms.gpu.invariant import InvariantOps
        from tests.interpreter import sum_every_row_alike

        sum_every_row_alike(monkeypatch)
        return InvariantOps()
    if target.device == "cpu":
        pytest.skip("the CPU's kernels are tested in tests/platforms/cpu")
    kernels = request.node.callspec.params["target"].removeprefix("gpu-")
    config = EngineConfig(model="", device="gpu", kernels=kernels, deterministic=True)
    return select_platform(config).ops


@pytest.fixture
def dtype(target):
    return torch.float16 if target.interpreted else torch.bfloat16


def assert_rows_alike(op, x, counts):
    """The last tokens of `x`, taken alone, give what they gave among all."""
    whole = op(x)
    shares = {n: (op(x[-n:].clone()) != whole[-n:]).float().mean().item() for n in counts}
    assert not any(shares.values()), f"the share of outputs that differ, by tokens: {shares}"
    return whole


@pytest.mark.parametrize("name", ["linear", "gated_linear"])
@pytest.mark.parametrize("biased", [False, True])
def test_linear(target, ops, dtype, assert_close, name, biased):
    tokens, outputs, inputs, counts = 70, 140, 72, [1]
    if not target.interpreted:
        tokens, counts = 1500, [1, 5, 16, 17, 33, 64, 100, 200, 600]
        outputs, inputs = (9000, 200) if biased else (4096, 2048)
    like = {"dtype": dtype, "device": target.device}
    matrix = random_tensor(outputs, inputs, **like, seed=1) * inputs**-0.5
    bias = random_tensor(outputs, **like, seed=2) if biased else None
    x, weight = random_tensor(tokens, inputs, **like), ops.pack_linear(matrix, bias)
    whole = assert_rows_alike(lambda rows: getattr(ops, name)(rows, weight), x, counts)
    exact = LinearWeight(matrix.float(), bias.float() if biased else None)
    assert_close(whole, getattr(Ops, name)(x.float(), exact))


def test_stacked_product(target, ops, dtype, assert_close):
    from headrace.platforms.gpu.matmul import stacked_product

    x = random_tensor(70, 2, 40, dtype=dtype, device=target.device)
    maps = random_tensor(2, 40, 24, dtype=dtype, device=target.device, seed=1)
    whole = assert_rows_alike(
        lambda rows: stacked_product(rows.transpose(0, 1), maps).transpose(0, 1), x, [1]
    )
    assert_close(whole, torch.einsum("thi,hio->tho", x.float(), maps.float()))


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["rms_norm", "route", "run_experts", "score"])
def test_by_token(target, ops, dtype, name):
    like = {"dtype": dtype, "device": target.device}
    x = random_tensor(1100, 1024, **like)
    router = Router(Routing(4), x[:16] / 32)
    stacks = (random_tensor(16, *shape, **like) / 32 for shape in ((512, 1024), (1024, 256)))
    experts = ops.pack_experts(ExpertWeights(*stacks))

    def scores(rows):
        logits = rows.repeat(1, 50)[:, :50_257] * 3
        found = score(logits, rows.argmin(1), len(rows) % 7 + 3)
        return torch.cat([found.top_logprobs[:, :3], found.top_ids[:, :3]], dim=1)

    calls = {
        "rms_norm": lambda rows: ops.rms_norm(rows, x[0], 1e-6),
        "route": lambda rows: torch.cat(ops.route(rows, router), dim=1),
        "run_experts": lambda rows: ops.run_experts(rows, ops.route(rows, router), experts),
        "score": scores,
    }
    assert_rows_alike(calls[name], x, [1, 2, 30, 150, 600])


@pytest.mark.parametrize("name", SPECS)
def test_attention(target, ops, dtype, name):
    """A prompt's last tokens: in the whole, in a later chunk, as drafts, and decoded."""
    if target.interpreted and name != "window":
        pytest.skip("sized for a GPU")
    spec, length = SPECS[name], 140 if target.interpreted else 1500
    table, slots, pages = slot_table([(0, length), (77, 1)], target.device)
    cache = filled_cache(table, pages, spec.cache, dtype)
    if name == "fp8":
        cache = KVCache(*(half.to(torch.float8_e4m3fn) for half in cache))
    shape = length + 1, spec.heads, spec.cache.head_dim
    query = random_tensor(*shape, dtype=dtype, device=target.device)

    def attend(ops, first, end, longest=0):
        table.computed[slots[0]] = first
        *rows, shape = row_tensors(slots, [end - first, 1], target.device)
        batch = Ops.gather_batch(table, *rows, shape._replace(longest=longest))
        batch.plans = {spec: ops.plan_attention(batch, spec)}
        return ops.attend(query[first : end + 1], cache, batch, spec)[:-1]

    begin = 120 if target.interpreted else 0
    whole = attend(ops, begin, length)
    parts = {"chunk": (length - 15, length - 2), "drafts": (125, 130, 5)}
    parts |= {f"token {at}": (at, at + 1) for at in (length - 1, 127, 128)}
    shares = {
        part: (attend(ops, *span) != whole[span[0] - begin : span[1] - begin]).float().mean().item()
        for part, span in parts.items()
    }
    assert not any(shares.values()), f"the share of outputs that differ: {shares}"
    expected = attend(Ops, begin, length).float()
    assert (whole - expected).norm() / expected.norm() < 2 * torch.finfo(dtype).eps


def test_scores_match_the_reference_and_break_ties_by_token():
    logits = random_tensor(5, 1001, dtype=torch.bfloat16) * 4
    logits[:, [900, 7, 300]], logits[:, 5] = 20.0, -torch.inf
    tokens = torch.tensor([300, 5, 0, 1000, 9])
    found, expected = score(logits, tokens, 6), Ops.score(logits, tokens, 6)
    assert found.top_ids[:, :3].tolist() == [[7, 300, 900]] * 5
    assert torch.equal(found.ranks, expected.ranks)
    torch.testing.assert_close(found.logprobs, expected.logprobs)
    torch.testing.assert_close(found.top_logprobs, expected.top_logprobs)

import pytest
import torch
import torch.nn.functional as F

from headrace.ops.batch import AttentionSpec
from headrace.ops.contracts import Ops
from headrace.protocol.cache import PagedKV
from tests.ops.cases import filled_cache, random_tensor, row_tensors, slot_table

# Each row is (tokens computed, tokens to compute now).
MIXED = [(0, 1), (70, 1), (0, 150), (333, 1), (130, 67), (15, 2), (127, 1), (128, 1)]
DECODE = [(700, 1), (3, 1), (255, 1)]
SPECS = {
    "grouped": AttentionSpec(4, 0.2, PagedKV(2, 64)),
    "odd sizes": AttentionSpec(3, 0.2, PagedKV(1, 40)),
    "short window": AttentionSpec(2, 0.2, PagedKV(2, 64, window=9)),
    "long window": AttentionSpec(3, 0.2, PagedKV(1, 64, window=200)),
}


# What only rewired models ask for. Each is tried with and without sinks.
RARER = {
    "softcap": AttentionSpec(2, 0.5, PagedKV(1, 32, window=100), softcap=3.0),
    "chunks": AttentionSpec(2, 0.2, PagedKV(1, 32, window=96, chunked=True)),
    "narrow values": AttentionSpec(2, 0.1, PagedKV(2, 192, value_head_dim=128)),
}


def run(ops, spec, batch, query, cache, *sinks):
    batch.plans = {spec: ops.plan_attention(batch, spec)}
    ops.attend(query, cache, batch, spec, *sinks)  # a plan serves many layers
    return ops.attend(query, cache, batch, spec, *sinks)


def prepare(spec, rows, dtype, device, padded=False, page_size=16):
    table, slots, pages = slot_table(rows, device, page_size, slots=len(rows) + 3)
    batch = Ops.gather_batch(table, *row_tensors(slots, [n for _, n in rows], device, padded))
    shape = batch.shape.tokens, spec.heads + 2, spec.cache.head_dim
    query = random_tensor(*shape, dtype=dtype, device=device)[:, : spec.heads]
    return batch, query, filled_cache(table, pages, spec.cache, dtype)


def check(target, dtype, spec, rows, page_size=16, sinks=()):
    batch, query, cache = prepare(spec, rows, dtype, target.device, target.pads, page_size)
    real = sum(count for _, count in rows)
    expected = run(Ops, spec, batch, query.float(), cache, *sinks)[:real]
    actual = run(target.ops, spec, batch, query, cache, *sinks)[:real]
    errors = (actual - expected).norm(dim=-1) / expected.norm(dim=-1)  # of each token's each head
    assert errors.max() < 2 * max(torch.finfo(dtype).eps, 1e-5)


@pytest.mark.parametrize("name", SPECS)
def test_the_reference_is_masked_softmax_attention(name):
    spec = SPECS[name]
    batch, query, cache = prepare(spec, [(200, 150)], torch.float32, "cpu")
    pages = batch.page_table[batch.slots[0]]
    keys, values = (half[pages].transpose(0, 1).flatten(1, 2)[:, :350] for half in cache)
    mask = torch.ones(350, 350, dtype=torch.bool).tril().triu(1 - (spec.cache.window or 350))[200:]
    expected = F.scaled_dot_product_attention(
        query.transpose(0, 1), keys, values, mask, scale=spec.scale, enable_gqa=True
    )
    torch.testing.assert_close(run(Ops, spec, batch, query, cache), expected.transpose(0, 1))


@pytest.mark.parametrize("name", SPECS)
@pytest.mark.parametrize("rows", [MIXED, DECODE], ids=["mixed", "decode"])
def test_attention(target, dtype, name, rows):
    check(target, dtype, SPECS[name], rows)


@pytest.mark.parametrize("name", RARER)
@pytest.mark.parametrize("sunk", [False, True])
def test_rarer_attention(target, name, sunk):
    sinks = [torch.tensor([5.0, -1.0], device=target.device)] * sunk
    check(target, torch.float16, RARER[name], [(0, 1), (333, 1), (130, 67), (15, 2)], sinks=sinks)


def test_store_kv(target, dtype):
    table, slots, pages = slot_table([(0, 19), (40, 1)], target.device)
    batch = Ops.gather_batch(table, *row_tensors(slots, [19, 1], target.device, target.pads))
    joined = random_tensor(3, batch.shape.tokens, 64, dtype=dtype, device=target.device)
    key, value = joined.transpose(0, 1).split([40, 24], dim=-1)
    caches = [filled_cache(table, pages, PagedKV(3, 40, value_head_dim=24), dtype) for _ in "ab"]
    target.ops.store_kv(key, value, batch, caches[0])
    Ops.store_kv(key, value, batch, caches[1])
    torch.testing.assert_close(*caches, rtol=0, atol=0, equal_nan=True)
    assert torch.equal(caches[0].values[table.pages[slots[1], 2], :, 8], value[19])


@pytest.mark.parametrize("page_size", [4, 64, 256])
def test_page_sizes(target, page_size):
    check(target, torch.float16, SPECS["grouped"], [(300, 1), (270, 40)], page_size)


@pytest.mark.gpu
@pytest.mark.parametrize(("heads", "window"), [(32, None), (16, None), (56, 1000)])
@pytest.mark.parametrize(
    "rows",
    [
        [(100_000, 1)],
        [(30_000, 1), *[(17 * n, 1) for n in range(250)]],
        [(0, 4096), (8000, 700), (5000, 1), (5000, 5)],
    ],
    ids=["one long", "ragged", "prompts"],
)
def test_full_size(target, heads, window, rows):
    if target.device == "cpu":
        pytest.skip("sized for a GPU")
    check(target, torch.bfloat16, AttentionSpec(heads, 0.1, PagedKV(8, 128, window)), rows)


@pytest.mark.gpu
def test_more_pieces_than_processors(target):
    if target.device == "cpu":
        pytest.skip("sized for a GPU")
    rows = [(0, 300), (500, 130), (70, 1), (0, 33), (129, 260)]
    check(target, torch.bfloat16, AttentionSpec(32, 0.1, PagedKV(8, 128)), rows, page_size=64)


def test_hopper_orders_pieces_across_prompts(target):
    if not target.pads:
        pytest.skip("only the Triton kernels have a plan")
    from headrace.platforms.gpu.attention.plan import make_plan
    from headrace.platforms.hopper.ordering import COMPARED, longest_first

    spec, rows = AttentionSpec(96, 0.1, PagedKV(1, 16)), [(0, 300), (90, 1), (0, 300), (130, 99)]
    plan = make_plan(prepare(spec, rows, torch.float16, target.device, padded=True)[0], spec)
    listed, ordered = (each.prefill_work[:, :5].tolist() for each in (plan, longest_first(plan)))

    def grade(piece):
        """The keys that it reads, to three binary digits."""
        count, _, _, position, part = piece
        keys = count and position + min((128 * part + 127) // 96 + 1, count)
        dropped = max(keys.bit_length() - 3, 0)
        return keys >> dropped << dropped

    assert len(listed) > COMPARED.value and ordered != listed
    assert ordered == sorted(listed, key=grade, reverse=True)

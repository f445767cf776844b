import pytest
import torch

from headrace.config.engine import EngineConfig
from headrace.ops.batch import AttentionSpec, KVCache
from headrace.ops.contracts import Ops
from headrace.platforms import select_platform
from headrace.protocol.cache import PagedKV
from tests.ops.cases import filled_cache, random_tensor, row_tensors, slot_table
from tests.ops.test_attention import prepare, run

FP8 = torch.float8_e4m3fn
SPECS = {
    "grouped": AttentionSpec(4, 0.2, PagedKV(1, 128)),
    "window": AttentionSpec(2, 0.2, PagedKV(1, 64, window=9)),
}


@pytest.fixture
def ops(target):
    if target.pads:
        return target.ops
    return select_platform(EngineConfig(model="", device="cpu", kv_cache_dtype="fp8")).ops


@pytest.fixture
def dtype(target):
    return torch.float16 if target.interpreted else torch.bfloat16


@pytest.mark.parametrize("name", SPECS)
def test_attention_reads_it(target, ops, dtype, name):
    check(target, ops, dtype, SPECS[name], [(133, 1), (70, 9)])


@pytest.mark.gpu
@pytest.mark.parametrize(("size", "page_size"), [(128, 64), (64, 16)])
def test_long_prompts_read_it(target, ops, dtype, size, page_size):
    if target.device == "cpu":
        pytest.skip("sized for a GPU")
    rows = [(0, 2048), (3001, 700), (5000, 1), (0, 5)]
    check(target, ops, dtype, AttentionSpec(32, 0.1, PagedKV(8, size)), rows, page_size)


def check(target, ops, dtype, spec, rows, page_size=16):
    batch, query, cache = prepare(spec, rows, dtype, target.device, target.pads, page_size)
    cache, real = KVCache(*(half.to(FP8) for half in cache)), sum(count for _, count in rows)
    expected = run(Ops, spec, batch, query.float(), KVCache(*(x.float() for x in cache)))[:real]
    errors = (run(ops, spec, batch, query, cache)[:real] - expected).norm(dim=-1)
    assert (errors / expected.norm(dim=-1)).max() < 2 * torch.finfo(dtype).eps


@pytest.mark.parametrize("rotating", [False, True])
def test_a_write_rounds_and_saturates(target, ops, dtype, rotating):
    table, slots, pages = slot_table([(0, 5)], target.device)
    batch = Ops.gather_batch(table, *row_tensors(slots, [5], target.device, target.pads))
    qkv = random_tensor(batch.shape.tokens, 3, 64, dtype=dtype, device=target.device) * 300
    if target.interpreted:  # which drops the carry when it rounds up to a power of two
        qkv = torch.where(qkv.abs() > 448, qkv, qkv.to(FP8).to(dtype))
    given = qkv[:5, 1:].float()
    cache = KVCache(*(x.to(FP8) for x in filled_cache(table, pages, PagedKV(1, 64), dtype)))
    if rotating:
        still = torch.tensor([1.0] * 32 + [0.0] * 32, device=target.device).repeat(8, 1)
        ops.rope_and_store(qkv, still, None, batch, cache)
    else:
        ops.store_kv(qkv[:, 1:2], qkv[:, 2:], batch, cache)
    held = torch.stack([half.float()[table.pages[slots[0], 0], 0, :5] for half in cache], dim=1)
    assert given.abs().max() > 500
    torch.testing.assert_close(held, given.clamp(-448, 448), rtol=2**-4, atol=2**-9)

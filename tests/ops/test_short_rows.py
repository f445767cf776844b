"""Rows of a few tokens, as a step that verifies drafts has."""

import pytest
import torch

from headrace.ops.batch import AttentionSpec
from headrace.ops.contracts import Ops
from headrace.protocol.cache import PagedKV
from tests.ops.test_attention import prepare, run

# The third row's last piece holds no key that its first token sees.
ROWS = [(0, 3), (70, 1), (126, 5)]
SPECS = {
    "window": AttentionSpec(2, 0.2, PagedKV(1, 32, window=66)),
    "chunks": AttentionSpec(2, 0.2, PagedKV(1, 32, window=64, chunked=True)),
    "more heads than one tile holds": AttentionSpec(48, 0.2, PagedKV(2, 32)),
    "latent": AttentionSpec(4, 0.2, PagedKV(1, 48, value_head_dim=32, latent=True)),
}


def check(target, dtype, spec, rows, sinks=()):
    if not target.pads:
        pytest.skip("only the GPU's kernels read the longest row's length")
    batch, query, cache = prepare(spec, rows, dtype, target.device, padded=True)
    batch.shape = batch.shape._replace(longest=max(count for _, count in rows))
    real = sum(count for _, count in rows)
    expected = run(Ops, spec, batch, query.float(), cache, *sinks)[:real]
    actual = run(target.ops, spec, batch, query, cache, *sinks)[:real]
    assert len(batch.plans[spec].prefill_work) == 0
    errors = (actual - expected).norm(dim=-1) / expected.norm(dim=-1)
    assert errors.max() < 2 * torch.finfo(dtype).eps


@pytest.mark.parametrize("name", SPECS)
def test_the_decode_kernel_takes_them(target, name):
    sinks = [torch.tensor([5.0, -1.0], device=target.device)] * (name == "window")
    check(target, torch.float16, SPECS[name], ROWS, sinks)


@pytest.mark.gpu
@pytest.mark.parametrize(("kv_heads", "longest"), [(8, 5), (4, 8)])
@pytest.mark.parametrize("contexts", [[30_000], range(0, 3000, 61)], ids=["one long", "ragged"])
def test_full_size(target, kv_heads, longest, contexts):
    rows = [(context, longest - row % longest) for row, context in enumerate(contexts)]
    check(target, torch.bfloat16, AttentionSpec(32, 0.1, PagedKV(kv_heads, 128)), rows)

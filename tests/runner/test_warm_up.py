"""A kernel's first launch compiles it, which should happen neither in a graph nor in a request."""

from itertools import product

import pytest

from headrace.ops.contracts import Ops
from headrace.platforms.cpu.platform import CpuPlatform
from tests.checkpoints import write_checkpoint, write_tokenizer
from tests.engine.test_grammar import Bench
from tests.matching import start_engine


@pytest.fixture
def ops(monkeypatch):
    """Those of a CPU that warms up as a GPU does."""
    ops = Ops()
    monkeypatch.setattr(CpuPlatform, "records_graphs", True)
    monkeypatch.setattr(CpuPlatform, "cache_memory", lambda _, rehearse, size: rehearse() or size)
    monkeypatch.setattr("headrace.platforms.cpu.platform.select_ops", lambda config: ops)
    return ops


@pytest.mark.parametrize("rows", [3, 64])
def test_each_recorded_shape_is_like_one_that_ran_before(rows, ops, tmp_path, monkeypatch):
    ran, recorded = [], []

    def gather_batch(table, slots, query_starts, shape):
        ran.append(shape)
        return Ops.gather_batch(table, slots, query_starts, shape)

    ops.gather_batch = gather_batch
    monkeypatch.setattr(CpuPlatform, "record", lambda _, work: recorded.append(*work.args))
    limits = {"max_model_len": 16, "max_num_seqs": rows, "max_num_batched_tokens": 600}
    start_engine(write_checkpoint(tmp_path, "llama"), device="cpu", **limits)

    # Whatever tile serves a fourfold range of counts has been used.
    counts = [shape.tokens for shape in ran]
    assert max(counts) == max(shape.tokens for shape in recorded)
    for shape in recorded:
        assert any(shape.tokens <= count < 4 * shape.tokens for count in counts)
    assert {shape.rows > 1 for shape in ran if not shape.chunks} == {False, True}


def test_no_request_gives_an_op_logits_of_a_new_type(ops, tmp_path):
    seen = set()

    def watched(name):
        def op(logits, *rest):
            seen.add((name, logits.dtype))
            return getattr(Ops, name)(logits, *rest)

        return op

    for name in ("penalize", "constrain", "sample", "score"):
        setattr(ops, name, watched(name))
    bench = Bench(write_tokenizer(write_checkpoint(tmp_path)), dtype="bfloat16", enforce_eager=True)
    warmed = seen.copy()
    seen.clear()
    asks = [{}, {"logprobs": 2}, {"presence_penalty": 1}, {"logit_bias": {5: 1}}, {"min_tokens": 2}]
    for regex, fields in product([None, "[ab]{3}"], asks):
        bench.run(bench.request(regex, max_tokens=3, **fields))
    assert seen == warmed

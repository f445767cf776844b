"""The edges of the C kernels: threads, ranges, conversions and memory."""

import pytest
import torch

from headrace.ops.contracts import Ops
from headrace.ops.matmul import LinearWeight
from headrace.platforms.cpu.native import arena
from headrace.platforms.cpu.ops import NativeOps
from tests.ops.cases import random_tensor, row_tensors, slot_table
from tests.ops.conftest import Target
from tests.ops.test_experts import SMALL, check_experts


def test_the_gate_holds_over_the_whole_range(c_ops):
    gates = torch.cat([torch.linspace(-120, 120, 4001), torch.tensor([-1e30, 1e30])])
    x = torch.stack([gates, torch.ones_like(gates)], 1)
    actual = c_ops.gated_linear(x, c_ops.pack_linear(torch.eye(2), None))
    torch.testing.assert_close(actual, Ops.silu_and_mul(x), rtol=1e-6, atol=1e-30)


def test_a_linear_refuses_inputs_that_it_would_misread(c_ops):
    packed = c_ops.pack_linear(random_tensor(4, 8), None)
    for x in (random_tensor(1, 7), random_tensor(1, 8, dtype=torch.bfloat16)):
        with pytest.raises(AssertionError):
            c_ops.linear(x, packed)


def test_onednn_keeps_the_types_that_the_cpu_has_instructions_for(c_ops, monkeypatch):
    if not torch.backends.mkldnn.is_available():
        pytest.skip("needs oneDNN")
    monkeypatch.setattr("headrace.platforms.cpu.matmul.has_instructions", lambda dtype: True)
    x, exact = random_tensor(3, 40), LinearWeight(random_tensor(64, 40, seed=1) / 6)
    packed = c_ops.pack_linear(*exact)
    assert packed.matrix.is_mkldnn
    torch.testing.assert_close(c_ops.linear(x, packed), Ops.linear(x, exact))
    torch.testing.assert_close(c_ops.gated_linear(x, packed), Ops.gated_linear(x, exact))
    check_experts(Target(c_ops, "cpu"), torch.float32, SMALL["plain"], [5])
    assert not NativeOps(invariant=True).pack_linear(*exact).matrix.is_mkldnn


def test_weights_outlive_the_arena_and_do_not_overlap(monkeypatch):
    monkeypatch.setattr(arena, "CHUNK_BYTES", 4096)
    pool = arena.Arena()
    tensors = [pool.zeros(size, torch.float32).fill_(size) for size in (1, 700, 500, 5000, 3)]
    del pool
    assert all((tensor == len(tensor)).all() for tensor in tensors)
    assert all(tensor.data_ptr() % arena.ALIGNMENT == 0 for tensor in tensors)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_every_16_bit_value_is_rounded_as_pytorch_rounds_it(c_ops, dtype):
    x = torch.arange(-(2**15), 2**15, dtype=torch.int16).view(dtype).view(256, 256)
    _, sums = c_ops.add_rms_norm(x.clone(), x.T.clone(), torch.ones(256, dtype=dtype), 1e-6)
    torch.testing.assert_close(sums, x + x.T, rtol=0, atol=0, equal_nan=True)


def test_a_padded_batch(c_ops):
    table, slots, _ = slot_table([(0, 40), (31, 1)])
    rows = row_tensors(slots, [40, 1], padded=True)
    actual, expected = c_ops.gather_batch(table, *rows), Ops.gather_batch(table, *rows)
    for name in ("token_ids", "positions", "cache_indices", "context_lens", "last_tokens"):
        assert torch.equal(getattr(actual, name), getattr(expected, name))

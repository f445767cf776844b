"""The device-neutral op tests and odder shapes, on every variant of the CPU's ops."""

import pytest
import torch

from headrace.diagnostics.lora import random_lora
from headrace.diagnostics.subject import REFERENCE, Subject, compare
from headrace.ops.batch import AttentionSpec
from headrace.ops.contracts import Ops
from headrace.ops.experts import Router, Routing
from headrace.ops.matmul import LinearWeight
from headrace.platforms.cpu.ops import TorchOps
from headrace.protocol.cache import PagedKV
from tests.ops import test_attention as attention
from tests.ops import test_experts as experts
from tests.ops import test_pointwise as pointwise
from tests.ops.cases import filled_cache, random_tensor, row_tensors, slot_table
from tests.ops.conftest import Target

test_attention = attention.test_attention
test_store_kv = attention.test_store_kv
test_linears = pointwise.test_linears
test_rope_and_store = pointwise.test_rope_and_store

VARIANTS = [
    *(
        f"{path}-{dtype}"
        for path in ("c", "pytorch")
        for dtype in ("bfloat16", "float16", "float32")
    ),
    # Each of these is a build of its own, so one type stands for all.
    *(f"{name}-bfloat16" for name in ("4 lanes", "16 lanes", "avx2", "other dot")),
]


class Padded(Target):
    pads = True  # the runner pads no CPU batch, but the contracts allow it


@pytest.fixture(params=VARIANTS)
def variant(request):
    return request.param.split("-")


@pytest.fixture
def dtype(variant):
    return getattr(torch, variant[1])


@pytest.fixture
def target(request, variant):
    path = variant[0]
    if path == "pytorch":
        return Target(TorchOps(), "cpu")
    if path == "other dot" and "linear" not in request.node.name:
        pytest.skip("only its linear layers differ")
    if path != "c":
        request.getfixturevalue("build_as")(path)
    return Padded(request.getfixturevalue("c_ops"), "cpu")


@pytest.mark.parametrize(
    ("outputs", "inputs"), [(1, 1), (2, 3), (17, 9), (33, 64), (94, 101), (322, 1500)]
)
def test_linears_of_any_shape(target, dtype, assert_close, outputs, inputs):
    matrix = random_tensor(outputs, inputs, dtype=dtype, seed=1) / inputs**0.5
    bias = random_tensor(outputs, dtype=dtype, seed=2)
    packed, exact = target.ops.pack_linear(matrix, bias), LinearWeight(matrix.float(), bias.float())
    for rows in [*range(1, 8), 13, 110]:
        x = random_tensor(rows, inputs + 1, dtype=dtype)[:, 1:]
        assert_close(target.ops.linear(x, packed), Ops.linear(x.float(), exact))
        if outputs % 2 == 0:
            gated, expected = target.ops.gated_linear(x, packed), Ops.gated_linear(x.float(), exact)
            step = max(torch.finfo(dtype).eps, 1e-6)
            assert (gated - expected).norm() <= 2 * step * expected.norm()


@pytest.fixture
def kernels(target):
    return pytest.skip("a promise of the C kernels") if not target.pads else target.ops


def test_a_row_of_a_linear_is_the_same_in_any_batch_on_any_threads(kernels, dtype, threads):
    x = random_tensor(160, 600, dtype=dtype)
    packed = kernels.pack_linear(random_tensor(150, 600, dtype=dtype), None)
    x[50, 9], x[51, 300], x[1::7, 270] = torch.nan, torch.inf, 900  # outliers take a second pass
    alone = torch.cat([kernels.linear(row, packed) for row in x.split(1)])
    assert (~alone.isfinite()).sum(1).tolist() == [0] * 50 + [150] * 2 + [0] * 108
    for count, rows in [(1, 2), (2, 5), (1, 160), (5, 160)]:
        threads(count)
        batched = kernels.linear(x[:rows], packed)
        torch.testing.assert_close(batched, alone[:rows], rtol=0, atol=0, equal_nan=True)


def test_linears_at_any_scale_and_beside_outliers(kernels, dtype):
    if dtype != torch.bfloat16:
        pytest.skip("only bfloat16 is multiplied as integers")
    matrix = random_tensor(40, 700, seed=1) * torch.logspace(-12, 12, 40)[:, None]
    x = random_tensor(24, 700) * torch.logspace(-15, 15, 24)[:, None]
    x[::2, 5] *= 30_000  # as large as SmolLM2's, and where it can hide no error
    matrix[:, 5] = 0
    # The largest sums: both sides alike, spread evenly or held by one input.
    matrix[0], matrix[1], matrix[2], matrix[2, 7] = 0, -1.99, 0, 1.99
    x[1], x[3], x[5], x[5, 7] = 0, -1.99, 0, 1.99
    x, matrix = x.bfloat16(), matrix.bfloat16()
    found = kernels.linear(x, kernels.pack_linear(matrix, None)).double()
    x, matrix = x.double(), matrix.double()
    # Beyond the result's own rounding, errors follow the size of an output for ordinary inputs.
    typical = x[:, 6:].square().mean(1, keepdim=True).sqrt() * matrix.norm(dim=1)
    assert ((found - x @ matrix.T).abs() <= found.abs() / 256 + typical / 1000).all()


@pytest.mark.parametrize("name", experts.SMALL)
def test_experts(target, dtype, threads, name):
    threads(3)
    experts.check_experts(target, dtype, experts.SMALL[name], (1, 2, 70))


def test_a_row_of_lora_is_right_and_the_same_in_any_batch(kernels, dtype, threads):
    widths, ranks = [1, 301, 45], [[5, 16, 0], [1, 3, 9]]
    groups = torch.tensor([0] * 9 + [-1] * 4 + [1] * 7 + [0, 1, -1], dtype=torch.int32)
    x, y = random_tensor(23, 101, dtype=dtype), random_tensor(23, 347, dtype=dtype, seed=1)

    def add(on, rows):
        weights, plan = (
            random_lora(on, dtype, 101, widths, ranks),
            on.ops.plan_lora(groups[rows], 2),
        )
        return on.ops.add_lora(on.cast(y[rows].clone()), on.cast(x[rows]), plan, weights)

    ours = Subject(kernels, "cpu", dtype)
    alone = torch.cat([add(ours, slice(row, row + 1)) for row in range(len(x))])
    compare("the sum", alone, add(REFERENCE, slice(None)), dtype)
    threads(3)
    assert torch.equal(add(ours, slice(None)), alone)


@pytest.mark.parametrize("wide", [False, True])
def test_routers_of_odd_sizes_in_either_type(kernels, dtype, wide):
    x, stored = random_tensor(9, 101, dtype=dtype), torch.float32 if wide else dtype
    matrix, bias = random_tensor(21, 101, dtype=stored, seed=1) / 9, random_tensor(21, dtype=stored)
    router = Router(Routing(3, groups=7, top_groups=2), matrix, bias)
    torch.testing.assert_close(kernels.route(x, router), Ops.route(x, router))


@pytest.mark.parametrize("size", [1, 7, 37])
def test_norms_of_odd_sizes(target, dtype, assert_close, size):
    pointwise.test_norms(target, dtype, assert_close, size)


@pytest.mark.parametrize("head_dim", [2, 22])
def test_rope_on_odd_heads(target, dtype, assert_close, head_dim):
    pointwise.test_rope_and_store(target, dtype, assert_close, 6, 2, head_dim, normed=True)


@pytest.mark.parametrize(
    ("heads", "kind", "page_size"),
    [
        (2, PagedKV(2, 6), 4),
        (71, PagedKV(1, 20), 16),  # more heads in a group than queries in a block
        (14, PagedKV(2, 104, window=33), 256),
        (4, PagedKV(1, 256, window=1), 8),
    ],
)
def test_attention_on_odd_heads(target, dtype, threads, heads, kind, page_size):
    threads(3)
    rows = [(0, 1), (31, 1), (32, 1), (0, 25), (290, 1), (61, 9)]
    attention.check(target, dtype, AttentionSpec(heads, 0.15, kind), rows, page_size)


@pytest.mark.parametrize("name", attention.RARER)
@pytest.mark.parametrize("sinks", [[], [torch.tensor([5.0, -torch.inf])]], ids=["plain", "sinks"])
def test_rarer_attention(target, dtype, name, sinks):
    rows = [(0, 1), (333, 1), (130, 67), (15, 2)]
    attention.check(target, dtype, attention.RARER[name], rows, sinks=sinks)


@pytest.mark.parametrize("name", ["odd sizes", "short window", *attention.RARER])
def test_a_token_attends_the_same_in_any_chunk(kernels, dtype, name):
    spec, sinks = (attention.SPECS | attention.RARER)[name], torch.tensor([1.0, -torch.inf, 0.0])
    table, slots, pages = slot_table([(0, 140)])
    cache = filled_cache(table, pages, spec.cache, dtype)
    query = random_tensor(140, spec.heads, spec.cache.head_dim, dtype=dtype)

    def attend(sizes):
        table.computed.zero_()
        for part in query.split(sizes):
            batch = kernels.gather_batch(table, *(rows := row_tensors(slots, [len(part)])))
            batch.plans[spec] = kernels.plan_attention(batch, spec)
            yield kernels.attend(part, cache, batch, spec, sinks[: spec.heads])
            table.computed[rows[0]] += len(part)

    whole, parts = (torch.cat([*attend(sizes)]) for sizes in (140, [1, 2, 59, 1, 1, 1, 5, 69, 1]))
    assert torch.equal(whole, parts)

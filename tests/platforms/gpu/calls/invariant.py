"""The kernels that run only under `deterministic`, and those for a step that verifies drafts."""

import torch

from headrace.ops.batch import AttentionSpec
from headrace.ops.contracts import Ops
from headrace.ops.matmul import LinearWeight
from headrace.platforms.gpu import matmul
from headrace.protocol.cache import PagedKV
from tests.ops.cases import filled_cache, row_tensors, slot_table


def call(ops, target):
    x = torch.zeros(256, 1024, dtype=torch.bfloat16)
    matmul.linear(x, LinearWeight(x, x[0]), gated=True)
    matmul.stacked_product(x.view(4, 64, -1), x.view(4, -1, 64))
    if target != "sm_90":
        return
    from headrace.platforms.hopper.invariant import HopperInvariantOps

    for tokens in (5, 256):
        HopperInvariantOps.gated_linear(x[:tokens], LinearWeight(x))

    spec = AttentionSpec(32, 0.1, PagedKV(8, 128))
    table, slots, pages = slot_table([(20, 8)], slots=512)
    *rows, shape = row_tensors(slots, [8])
    batch = Ops.gather_batch(table, *rows, shape._replace(longest=8))
    batch.plans = {spec: ops.plan_attention(batch, spec)}
    ops.attend(
        x[:32].view(8, 32, 128), filled_cache(table, pages, spec.cache, x.dtype), batch, spec
    )

"""The kernels for one token's router, for a few tokens' linear layers, and for drafts."""

import torch

from headrace.ops.experts import Router, Routing
from headrace.ops.matmul import LinearWeight
from tests.ops.cases import int32, row_tensors, slot_table


def call(ops, target):
    x = torch.zeros(256, 1024, dtype=torch.bfloat16)
    ops.route(
        x[:1], Router(Routing(2, sigmoid=True, groups=4, top_groups=2), x[:8], None, torch.zeros(8))
    )
    table, slots, _ = slot_table([(20, 1)])
    ops.write_drafts(table, int32([[0, 21, 1]]))
    ops.accept_drafts(table, *row_tensors(slots, [2])[:2], int32([1, 1]), int32([2, 2]))
    ops.linear(x[:2], LinearWeight(x[:200], x[0, :200]))

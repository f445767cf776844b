"""The portable attention plan, with the prompts' pieces in one falling order of work.

The prefill kernel deals pieces to its programs in advance, which is even only in that order. The
portable plan sorts within each row, and leaves the rest to the device's own scheduler.
"""

import torch
import triton
import triton.language as tl

from headrace.ops.batch import AttentionSpec, Batch
from headrace.platforms.gpu.attention.plan import FIELDS, PREFILL_ROWS, Plan, make_plan

MOVED, COMPARED = tl.constexpr(8), tl.constexpr(512)  # pieces: by one program, and at a time


@triton.jit
def _keys_read(
    work: tl.tensor, piece: tl.tensor, pieces: tl.tensor, GROUP: tl.constexpr
) -> tl.tensor:
    """0 for a piece that is empty or past the end."""
    fields, real = work + piece * FIELDS, piece < pieces
    count, position = tl.load(fields, real, 0), tl.load(fields + 3, real, 0)
    tokens = tl.cdiv((tl.load(fields + 4, real, 0) + 1) * PREFILL_ROWS, GROUP)
    return tl.where(count > 0, position + tl.minimum(tokens, count), 0)


@triton.jit(do_not_specialize=["pieces"])
def order_kernel(
    work: tl.tensor, ordered: tl.tensor, pieces: tl.tensor, GROUP: tl.constexpr
) -> None:
    """A piece's place is the count of those that read more keys, or as many and come earlier."""
    piece = tl.program_id(0) * MOVED + tl.arange(0, MOVED)[:, None]
    own, ahead = _keys_read(work, piece, pieces, GROUP), tl.zeros([MOVED, COMPARED], tl.int32)
    for first in range(0, pieces, COMPARED):
        other = first + tl.arange(0, COMPARED)[None, :]
        theirs = _keys_read(work, other, pieces, GROUP)
        passes = (theirs > own) | ((theirs == own) & (other < piece))
        ahead += (passes & (other < pieces)).to(tl.int32)
    place, field = tl.sum(ahead, 1, keep_dims=True), tl.arange(0, FIELDS)[None, :]
    fields = tl.load(work + piece * FIELDS + field, piece < pieces)
    tl.store(ordered + place * FIELDS + field, fields, piece < pieces)


def plan_attention(batch: Batch, spec: AttentionSpec, uniform: bool = False) -> Plan:
    plan = make_plan(batch, spec, uniform)
    if not (pieces := len(plan.prefill_work)):
        return plan
    ordered = torch.empty_like(plan.prefill_work)
    order_kernel[(triton.cdiv(pieces, MOVED.value),)](
        plan.prefill_work, ordered, pieces, plan.heads.group
    )
    return plan._replace(prefill_work=ordered)

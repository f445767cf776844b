"""Puts the pieces of all of a step's prompts in one falling order of work.

The prefill kernel deals pieces to its programs in advance, and their shares are equal only in such
an order. The portable plan sorts within each row, and leaves the rest to the device's scheduler.
"""

import torch
import triton
import triton.language as tl

from headrace.platforms.gpu.attention.plan import FIELDS, PREFILL_ROWS, Plan

MOVED, COMPARED = tl.constexpr(8), tl.constexpr(512)  # pieces: by one program, and at a time
DROPPED_BITS = tl.constexpr(21)  # of a float32's 23, which leaves four grades to a doubling


@triton.jit
def _grade(work: tl.tensor, piece: tl.tensor, pieces: tl.tensor, GROUP: tl.constexpr) -> tl.tensor:
    """Rises with the keys that a piece reads. It is 0 for one that is empty or past the end.

    It is coarse so that a row's neighbouring pieces stay together, and share their keys in L2.
    """
    fields, real = work + piece * FIELDS, piece < pieces
    count, position = tl.load(fields, real, 0), tl.load(fields + 3, real, 0)
    tokens = tl.cdiv((tl.load(fields + 4, real, 0) + 1) * PREFILL_ROWS, GROUP)
    keys = tl.where(count > 0, tl.maximum(position + tl.minimum(tokens, count), 1), 0)
    return keys.to(tl.float32).to(tl.int32, bitcast=True) >> DROPPED_BITS


@triton.jit(do_not_specialize=["pieces"])
def order_kernel(
    work: tl.tensor, ordered: tl.tensor, pieces: tl.tensor, GROUP: tl.constexpr
) -> None:
    """A piece's place is the count of those of a higher grade, or of its own that come earlier."""
    piece = tl.program_id(0) * MOVED + tl.arange(0, MOVED)[:, None]
    own, ahead = _grade(work, piece, pieces, GROUP), tl.zeros([MOVED, COMPARED], tl.int32)
    for first in range(0, pieces, COMPARED):
        other = first + tl.arange(0, COMPARED)[None, :]
        theirs = _grade(work, other, pieces, GROUP)
        ahead += ((theirs > own) | ((theirs == own) & (other < piece))).to(tl.int32)
    place, field = tl.sum(ahead, 1, keep_dims=True), tl.arange(0, FIELDS)[None, :]
    fields = tl.load(work + piece * FIELDS + field, piece < pieces)
    tl.store(ordered + place * FIELDS + field, fields, piece < pieces)


def longest_first(plan: Plan) -> Plan:
    if not (pieces := len(plan.prefill_work)):
        return plan
    ordered = torch.empty_like(plan.prefill_work)
    order_kernel[(triton.cdiv(pieces, MOVED.value),)](
        plan.prefill_work, ordered, pieces, plan.heads.group
    )
    return plan._replace(prefill_work=ordered)

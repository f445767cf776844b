"""Fits the attention of hybrids to our fused op: heads that rotate in part, and gated outputs."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn

from headrace.models.adapter.linears import adapt, join
from headrace.ops.contracts import Ops
from headrace.ops.matmul import LinearWeight
from headrace.ops.rope import HeadNorms


class HeadLayout(NamedTuple):
    """Our op pairs element i of a head with i + width / 2, and a definition with i + rotated / 2.

    Scores do not depend on the order of the elements, so long as queries and keys share it. So the
    weights are put in an order in which the pairs are ours, and the others turn by no angle.
    """

    heads: int
    kv_heads: int
    width: int
    rotated: int  # the leading elements of each query and key head

    def order(self, device: torch.device) -> Tensor:
        """Which of the definition's elements each of ours is."""
        elements = torch.arange(self.width, device=device)
        parts = elements.tensor_split([self.rotated])
        return torch.cat([part.view(2, len(part) // 2) for part in parts], dim=1).flatten()

    def norms(self, norms: HeadNorms | None) -> HeadNorms | None:
        if norms is None:
            return None
        order = self.order(norms.query.device)
        return HeadNorms(norms.query[order], norms.key[order], norms.eps)

    def arrange(self, joined: LinearWeight) -> list[LinearWeight]:
        """The QKV projection, then the output gate's if there is one. Empty if they do not fit."""
        (matrix, bias), plain = joined, self.heads + 2 * self.kv_heads
        if len(matrix) == plain * self.width and self.rotated == self.width:
            return [joined]
        paired = self.rotated <= self.width and self.rotated % 2 == self.width % 2 == 0
        if not paired or len(matrix) / self.width not in (plain, plain + self.heads):
            return []
        rows = torch.arange(len(matrix), device=matrix.device).view(-1, self.width)
        front, keys, values = rows.tensor_split([-2 * self.kv_heads, -self.kv_heads])
        queries, *gates = front.view(self.heads, -1, self.width).unbind(1)  # they alternate
        turned = torch.cat([queries, keys])[:, self.order(matrix.device)]
        chosen = [part.flatten() for part in (torch.cat([turned, values]), *gates)]
        return [LinearWeight(matrix[part], None if bias is None else bias[part]) for part in chosen]

    def take(self, inward: Sequence[nn.Module], ops: Ops) -> list[LinearWeight]:
        """Arranged and packed. As with `linears.take`, the layers are emptied."""
        joined = LinearWeight(*join(inward))
        rows = self.arrange(LinearWeight(torch.arange(len(joined.matrix))))
        packed = [
            adapt(ops.pack_linear(*part), inward, ops, order.matrix)
            for part, order in zip(self.arrange(joined), rows, strict=True)
        ]
        for linear in inward:
            linear._parameters.clear()
        return packed

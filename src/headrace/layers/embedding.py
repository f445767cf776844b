"""Looks tokens up in an embedding, which stays packed if it is quantized, and splits it."""

from collections.abc import Callable
from functools import partial
from itertools import pairwise

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from headrace.layers.build import Build
from headrace.ops.layouts import Matrix
from headrace.ops.mesh import Shard

ALIGNMENT = 8  # of a rank's rows, without which matrix libraries take their slow kernels


def row_reader(build: Build, matrix: Matrix) -> Callable[[Tensor], Tensor]:
    """A function from [tokens] ids to their rows, [tokens, hidden] in the model's type."""
    if isinstance(matrix, Tensor):
        return lambda ids: F.embedding(ids, matrix)
    ops, dtype = build.ops, build.dtype
    return lambda ids: ops.quantized_rows(matrix, ids, dtype)


class VocabularyPart:
    """A rank's rows of an embedding or of a head.

    All ranks hold equally many, so that any vocabulary can be split: where it does not divide, the
    last ranks also hold some rows that are another's to answer for.
    """

    def __init__(self, shard: Shard, vocabulary: int) -> None:
        self._shard = shard
        share = min(vocabulary, -(-vocabulary // (shard.size * ALIGNMENT)) * ALIGNMENT)
        bounds = [min(rank * share, vocabulary) for rank in range(shard.size + 1)]
        firsts = [min(start, vocabulary - share) for start in bounds]
        # By rank, and counted from the first row that it holds.
        self._owned = [
            slice(start - first, stop - first)
            for (start, stop), first in zip(pairwise(bounds), firsts, strict=False)
        ]
        self.rows = slice(firsts[shard.rank], firsts[shard.rank] + share)

    def look_up(self, read: Callable[[Tensor], Tensor], ids: Tensor) -> Tensor:
        """The rows of any ids, given a way to `read` those that this rank holds."""
        own, ids = self._owned[self._shard.rank], ids - self.rows.start
        foreign = (ids < own.start) | (ids >= own.stop)
        rows = read(ids.masked_fill(foreign, 0))
        return self._shard.all_reduce(rows.masked_fill(foreign[..., None], 0))

    def join(self, logits: Tensor) -> Tensor:
        """The logits of the whole vocabulary, on every rank, from those of the rows held."""
        parts = zip(self._shard.all_gather(logits), self._owned, strict=True)
        return torch.cat([part[..., own] for part, own in parts], dim=-1)


def split_reader(build: Build, matrix: Matrix, part: VocabularyPart) -> Callable[[Tensor], Tensor]:
    """As `row_reader`, for a matrix that has the rows of `part`."""
    read = row_reader(build, matrix)
    return read if build.shard.size == 1 else partial(part.look_up, read)


class SplitHead(nn.Module):
    def __init__(self, linear: nn.Module, part: VocabularyPart) -> None:
        super().__init__()
        self.linear, self._part = linear, part

    def forward(self, hidden: Tensor) -> Tensor:
        return self._part.join(self.linear(hidden))

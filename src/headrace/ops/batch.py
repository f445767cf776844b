"""The tensors that describe one step's batch and a layer's cache."""

from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, NamedTuple

from torch import Tensor

from headrace.protocol.cache import PagedKV

if TYPE_CHECKING:
    from headrace.ops.rows import MediaRow

FP8_MAX = 448.0


class KVCache(NamedTuple):
    """One layer's share of the page pool. Unwritten entries may hold anything, NaN included.

    It has the model's type, or else float8_e4m3fn with no scale, in which a value saturates.
    """

    keys: Tensor  # [pages, kv_heads, page_size, head_dim], contiguous
    values: Tensor  # [pages, kv_heads, page_size, value_dim], contiguous, or part of latent keys

    def rounded(self, x: Tensor) -> Tensor:
        """`x` as the cache holds it."""
        narrow = self.keys.element_size() == 1
        return (x.clamp(-FP8_MAX, FP8_MAX) if narrow else x).to(self.keys.dtype)


class AttentionSpec(NamedTuple):
    """Layers with equal specs share one attention plan in each step."""

    heads: int
    scale: float
    cache: PagedKV
    softcap: float | None = None  # scaled scores become softcap * tanh(score / softcap)


class BatchShape(NamedTuple):
    """What the host knows of a batch. A recorded graph serves every batch within one shape."""

    tokens: int
    rows: int
    chunks: int  # an upper bound on the rows that hold more than one token
    longest: int = 0  # unless it is 0, an upper bound on the tokens in one row


@dataclass
class Batch:
    """The tokens of several requests, packed end to end; a *row* is one request's run of them.

    A batch may be padded. Padding rows are empty; padding tokens follow the last row and have
    `cache_indices` of -1, and what is computed for them may be anything, NaN included. So no op
    may let one token's values affect another's, apart from attention. All tensors are int32.
    """

    shape: BatchShape
    token_ids: Tensor  # [tokens]
    positions: Tensor  # [tokens]
    cache_indices: Tensor  # [tokens] page * page_size + offset
    slots: Tensor  # [rows]
    query_starts: Tensor  # [rows + 1] row i holds tokens query_starts[i] : query_starts[i + 1]
    context_lens: Tensor  # [rows] tokens in the cache once this step has written its own
    last_tokens: Tensor  # [rows] the index of each row's last token
    page_table: Tensor  # [slots, max pages]
    page_size: int
    plans: dict[AttentionSpec, Any] = field(default_factory=dict)
    groups: list["Batch"] = field(default_factory=list)  # if layers differ in their page tables
    media: list["MediaRow"] = field(default_factory=list)  # never under a recorded graph

    def of(self, group: int) -> "Batch":
        """The batch as one group of layers sees it: with its own pages and plans."""
        return self.groups[group] if self.groups else self

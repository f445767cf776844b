"""What a layer keeps between steps, and how much of it the engine can hold."""

from msgspec import Struct

from headrace.protocol.speculation import Drafting

KEY_TILE = 64
"""Attention may read, and then mask, keys from a multiple of this before the edge of a window."""


class PagedKV(Struct, frozen=True):
    """Keys and values in pages. A request may resume at any page boundary."""

    kv_heads: int
    head_dim: int
    window: int | None = None  # a token sees this many tokens, itself included
    chunked: bool = False  # the window does not slide: a token sees back to a multiple of it
    value_head_dim: int | None = None  # where it differs from that of the keys
    latent: bool = False  # the values are the leading part of the keys, and are stored once

    @property
    def value_dim(self) -> int:
        return self.value_head_dim or self.head_dim

    @property
    def elements_per_token(self) -> int:
        return self.kv_heads * (self.head_dim + (0 if self.latent else self.value_dim))

    def oldest_seen(self, position: int) -> int:
        """The first position that the token at `position` attends to."""
        return _oldest_seen(self.window, self.chunked, position)


class Group(Struct, frozen=True):
    """Layers that share a page table. A request gives up the pages that their window has passed."""

    window: int | None = None
    chunked: bool = False
    tile: int = KEY_TILE

    def oldest_read(self, position: int) -> int:
        """The first position whose page is needed to compute `position` or any after it."""
        return _oldest_seen(self.window, self.chunked, position) // self.tile * self.tile

    def most_pages(self, length: int, step_tokens: int, page_size: int) -> int:
        """What a request of up to `length` tokens needs at one time."""
        pages = -(-length // page_size)
        if self.window is None:
            return pages
        return min(pages, -(-(self.window + self.tile + step_tokens) // page_size) + 1)


def _oldest_seen(window: int | None, chunked: bool, position: int) -> int:
    if window is None:
        return 0
    return position - position % window if chunked else max(0, position + 1 - window)


class RequestState(Struct, frozen=True):
    """State that is kept by slot and cannot be saved, so a request may resume only from its start.

    The part that grows is charged to the request's pages, so that the pool bounds it.
    """

    fixed_bytes: int
    bytes_per_token: int = 0


class Capacity(Struct, frozen=True):
    """The limits that the memory plan guarantees. One request of `max_model_len` always fits."""

    num_pages: int
    page_size: int
    max_model_len: int
    max_num_seqs: int
    max_num_batched_tokens: int
    resumes_at_pages: bool = True  # False if the model keeps a `RequestState`
    groups: tuple[Group, ...] = (Group(),)
    saved_states: int = 0  # if there are any, a request may resume only where one was saved
    whole_prompts: bool = False  # an encoder's: each is computed in one step
    stages: int = 1  # of a pipeline
    drafting: Drafting | None = None

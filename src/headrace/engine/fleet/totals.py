"""What several engines amount to."""

from collections.abc import Sequence
from itertools import zip_longest
from typing import Any

from msgspec import Struct, structs

from headrace.protocol.messages import Ready


def add(one: Any, other: Any) -> Any:
    """Field by field and place by place, so that a new counter needs nothing here."""
    if one is None or other is None:
        return other if one is None else one
    if isinstance(one, Struct):
        return type(one)(*map(add, structs.astuple(one), structs.astuple(other)))
    if isinstance(one, tuple):
        return tuple(add(*pair) for pair in zip_longest(one, other))
    return one + other


def together(replicas: Sequence[Ready]) -> Ready:
    """The pages and slots of all, and the limits that a request must keep to on any of them."""
    each = [ready.capacity for ready in replicas]
    capacity = structs.replace(
        each[0],
        num_pages=sum(one.num_pages for one in each),
        max_num_seqs=sum(one.max_num_seqs for one in each),
        max_model_len=min(one.max_model_len for one in each),
        max_num_batched_tokens=min(one.max_num_batched_tokens for one in each),
    )
    return structs.replace(replicas[0], capacity=capacity)

"""Encodes the pictures that a step's rows reach, and keeps the latest for reuse."""

import logging
from collections import OrderedDict
from collections.abc import Callable
from functools import partial
from typing import TypeVar
from weakref import WeakValueDictionary

import torch
from torch import Tensor

from headrace.models.base import Model
from headrace.ops.attention import Span
from headrace.ops.rows import MediaRow
from headrace.platforms.base import Platform
from headrace.protocol.request import Media, Request
from headrace.protocol.step import StepPlan

logger = logging.getLogger(__name__)

Name = TypeVar("Name")

KEPT_STEPS = 4  # the cache holds this many steps' worth of tokens

Key = tuple[str, bytes]  # with the cache salt, since a hit shows in the time to the first token


def failing_alone(encode: Callable[[list[Name]], None], names: list[Name]) -> dict[Name, str]:
    """Encode them together, or else one by one. Returns why each that failed did.

    A fault of the device itself comes again in the forward pass, and ends the engine there.
    """
    try:
        encode(names)
        return {}
    except Exception as error:
        if len(names) == 1:
            logger.exception("The encoder failed")
            return {names[0]: f"The encoder failed ({type(error).__name__}). The log says why."}
    return {name: why for each in names for name, why in failing_alone(encode, [each]).items()}


class Encodings:
    """An item that is evicted between two chunks of its tokens is encoded again."""

    def __init__(self, platform: Platform, model: Model, step_tokens: int) -> None:
        self._platform, self._model, self._step_tokens = platform, model, step_tokens
        self._kept: OrderedDict[Key, Tensor] = OrderedDict()  # least recently used first
        self._tokens = 0
        self.received = WeakValueDictionary[Key, Tensor]()
        """What peers have encoded, in host memory for as long as the requests that asked live."""

    def has(self, key: Key) -> bool:
        return key in self._kept

    def one(self, salt: str, item: Media) -> Callable[[], list[Tensor]] | str:
        """An encoding apart from any step, on its way to the host, or why there is none."""
        key = salt, item.key
        found = self._fetch({key: item}).get(key) or self._platform.download([self._kept[key]])
        self._trim()
        return found

    def rows(
        self, plan: StepPlan, requests: dict[int, Request], failures: dict[int, str]
    ) -> list[MediaRow]:
        """`requests` holds at least those that have items, and `failures` is added to; by slot."""
        reached: list[tuple[Span, Request, list[Media]]] = []
        first = 0
        for slot, start, count in zip(plan.slots, plan.starts, plan.counts, strict=True):
            if (request := requests.get(slot)) and request.media and start < request.media[-1].stop:
                items = [i for i in request.media if i.start < start + count and start < i.stop]
                reached.append((Span(slot, first, count, start), request, items))
            first += count
        failed = self._fetch({(r.cache_salt, i.key): i for _, r, items in reached for i in items})
        rows = []
        for span, request, items in reached:
            salt = request.cache_salt
            if causes := [failed[salt, i.key] for i in items if (salt, i.key) in failed]:
                failures[span.slot], items = causes[0], []
            rows.append(MediaRow(span, request.media, [self._part(span, salt, i) for i in items]))
        self._trim()
        return rows

    def rehearse(self) -> Tensor | None:
        """Encode the worst batch. Returns a stand-in for a full cache, to hold through a step."""
        item = self._model.largest_media()
        if item is None or item.start == item.stop:
            return None
        encoded = self._model.encode([item] * max(1, self._step_tokens // max(1, item.cost)))
        tokens = (KEPT_STEPS + 1) * self._step_tokens + len(encoded[0])
        return encoded[0].new_empty(tokens, encoded[0].shape[1])

    def _trim(self) -> None:
        while self._tokens > KEPT_STEPS * self._step_tokens and len(self._kept) > 1:
            self._tokens -= len(self._kept.popitem(last=False)[1])

    def _fetch(self, items: dict[Key, Media]) -> dict[Key, str]:
        """In batches within the budget, which items that were evicted may take a step past."""
        batches: list[list[Key]] = []
        left = 0
        for key, item in items.items():
            if key in self._kept:
                self._kept.move_to_end(key)
                continue
            if (encoding := self.received.get(key)) is not None:
                sent = self._platform.upload(encoding.view(torch.uint8).numpy())
                self._kept[key] = sent.view(encoding.dtype)
                self._tokens += len(encoding)
                continue
            if not batches or item.cost > left:
                batches.append([])
                left = self._step_tokens
            batches[-1].append(key)
            left -= item.cost
        encode = partial(self._encode, items)
        return {key: why for batch in batches for key, why in failing_alone(encode, batch).items()}

    def _encode(self, items: dict[Key, Media], keys: list[Key]) -> None:
        # A view would keep its whole batch alive.
        encoded = [each.clone() for each in self._model.encode([items[key] for key in keys])]
        self._kept.update(zip(keys, encoded, strict=True))
        self._tokens += sum(map(len, encoded))

    def _part(self, span: Span, salt: str, item: Media) -> tuple[int, Tensor]:
        first, stop = max(item.start, span.position), min(item.stop, span.position + span.size)
        tokens = self._kept[salt, item.key][first - item.start : stop - item.start]
        return span.start + first - span.position, tokens

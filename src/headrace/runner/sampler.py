"""Turns each row's logits into a token, by its own request's settings."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import numpy.typing as npt
import torch
from torch import Tensor

from headrace.platforms.base import Platform
from headrace.protocol.request import Request
from headrace.protocol.step import StepPlan
from headrace.runner.bans import Bans
from headrace.runner.state import SlotState

WORKING_ELEMENTS = 1 << 23  # rows are taken in groups, so that temporaries stay about this size
FOREVER = 2**31 - 1


class Offsets(NamedTuple):
    """Amounts added to some tokens' logits, each while the request is shorter than its `until`."""

    tokens: npt.NDArray[np.int64]
    amounts: npt.NDArray[np.float32]
    until: npt.NDArray[np.int32]


class Masks(NamedTuple):
    """The tokens that a step's grammars allow. The arrays are those of `ops.constrain`."""

    masks: npt.NDArray[np.uint8]
    picks: npt.NDArray[np.int32]
    complete: set[int]  # rows that can only end, which min_tokens must not forbid
    last: list[int] | None = None  # rows whose draft cannot be accepted, since no mask follows it


class Draws(NamedTuple):
    """Whose token each row of logits is for, on the host and on the device.

    Under drafts a slot has several rows, and each takes `ahead` of the drafts as already drawn.
    """

    slots: list[int]
    slots_there: Tensor
    ahead: Sequence[int] = ()
    ahead_there: Tensor | None = None


def _offsets(request: Request) -> Offsets | None:
    bias = request.sampling.logit_bias or {}
    entries = [(token, amount, FOREVER) for token, amount in bias.items()]
    if request.min_tokens:
        until = len(request.prompt) + request.min_tokens
        entries += [(token, -math.inf, until) for token in request.stop_token_ids]
    if not entries:
        return None
    tokens, amounts, untils = zip(*entries, strict=True)
    return Offsets(
        np.array(tokens, np.int64), np.array(amounts, np.float32), np.array(untils, np.int32)
    )


class Sampler:
    def __init__(self, platform: Platform, state: SlotState) -> None:
        self._ops, self._upload = platform.ops, platform.upload
        self._state, self._table, self._params = state, state.table, state.sampling
        self._offsets: dict[int, Offsets] = {}  # by slot
        self._penalized: set[int] = set()
        self._bans = Bans(platform, state.table)

    def admit(self, slot: int, request: Request) -> None:
        self._bans.admit(slot, request.sampling)
        self._offsets.pop(slot, None)
        self._penalized.discard(slot)
        if offsets := _offsets(request):
            self._offsets[slot] = offsets
        if request.sampling.penalized:
            self._penalized.add(slot)

    def sample(self, logits: Tensor, plan: StepPlan, draws: Draws, masks: Masks | None) -> Tensor:
        """[rows] tokens. `logits` is left as it is, since logprobs report the model's own."""
        offset = [row for row, slot in enumerate(draws.slots) if slot in self._offsets]
        penalized = [row for row, slot in enumerate(draws.slots) if slot in self._penalized]
        if masks:
            offset = [row for row in offset if row not in masks.complete]
        banned = self._bans.concern(draws.slots)
        if offset or penalized or banned:
            logits = logits.to(torch.float32, copy=True)
        if offset:
            self._add_offsets(logits, offset, draws)
        if penalized:
            self._penalize(logits, penalized, plan, draws)
        if banned:
            self._bans.apply(logits, draws.slots, draws.ahead)
        if masks:
            packed, picks = self._upload(masks.masks), self._upload(masks.picks)
            logits = self._ops.constrain(logits, packed, picks)
        if draws.ahead_there is None:
            return self._ops.sample(logits, self._params, draws.slots_there, self._table.lengths)
        table, params, slots = self._state.spread(draws.slots_there, draws.ahead_there)
        return self._ops.sample(logits, params, slots, table.lengths)

    def _add_offsets(self, logits: Tensor, rows: list[int], draws: Draws) -> None:
        offsets = [self._offsets[draws.slots[row]] for row in rows]
        tokens, amounts, until = (
            self._upload(np.concatenate(column)) for column in zip(*offsets, strict=True)
        )
        owners = self._upload(np.repeat(rows, [len(each.tokens) for each in offsets]))
        lengths = self._table.lengths[draws.slots_there[owners]]
        if draws.ahead_there is not None:
            lengths += draws.ahead_there[owners]
        amounts = torch.where(lengths < until, amounts, 0)
        logits.view(-1).index_add_(0, owners * logits.shape[1] + tokens, amounts)

    def _penalize(self, logits: Tensor, rows: list[int], plan: StepPlan, draws: Draws) -> None:
        spans = zip(plan.slots, plan.starts, plan.counts, strict=True)
        longest = max(start + count for slot, start, count in spans if slot in self._penalized)
        group_size = max(1, WORKING_ELEMENTS // (logits.shape[1] + longest))
        for group in self._upload(np.array(rows)).split(group_size):
            table, params, slots = self._table, self._params, draws.slots_there[group]
            if draws.ahead_there is not None:
                history = table.tokens[slots, :longest]
                table, params, slots = self._state.spread(slots, draws.ahead_there[group])
                table = replace(table, tokens=history)
            logits[group] = self._ops.penalize(logits[group], params, slots, table, longest)

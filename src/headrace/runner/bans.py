"""Takes tokens out of the draw: all but the allowed ones, and any that would end a banned run."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import numpy.typing as npt
import torch
from torch import Tensor

from headrace.ops.slots import SlotTable
from headrace.platforms.base import Platform
from headrace.protocol.request import Sampling

Integers = npt.NDArray[np.int64]


class Runs(NamedTuple):
    """A request's banned runs, laid flat so that the device can match them with its own tokens."""

    lasts: Integers  # [runs]
    leads: Integers  # [other tokens, 3]: its run, how far it stands before the last, the token


class Bans:
    def __init__(self, platform: Platform, table: SlotTable) -> None:
        self._upload, self._table = platform.upload, table
        self._allowed: dict[int, Integers] = {}  # by slot
        self._runs: dict[int, Runs] = {}

    def admit(self, slot: int, sampling: Sampling) -> None:
        self._allowed.pop(slot, None)
        self._runs.pop(slot, None)
        if sampling.allowed_token_ids:
            self._allowed[slot] = np.array(sampling.allowed_token_ids, np.int64)
        if runs := sampling.banned_runs:
            leads = [
                (number, back, token)
                for number, run in enumerate(runs)
                for back, token in enumerate(reversed(run[:-1]), 1)
            ]
            lasts = np.array([run[-1] for run in runs], np.int64)
            self._runs[slot] = Runs(lasts, np.array(leads, np.int64).reshape(-1, 3))

    def concern(self, slots: list[int]) -> bool:
        return not (self._allowed.keys().isdisjoint(slots) and self._runs.keys().isdisjoint(slots))

    def apply(self, logits: Tensor, slots: list[int], ahead: Sequence[int]) -> None:
        """In place. `slots` and `ahead` are those of `Draws`."""
        if rows := [row for row, slot in enumerate(slots) if slot in self._allowed]:
            places = [row * logits.shape[1] + self._allowed[slots[row]] for row in rows]
            self._keep_only(logits, np.array(rows), np.concatenate(places))
        if rows := [row for row, slot in enumerate(slots) if slot in self._runs]:
            self._forbid_endings(logits, {row: slots[row] for row in rows}, ahead)

    def _keep_only(self, logits: Tensor, rows: Integers, places: Integers) -> None:
        flat, index = logits.view(-1), self._upload(places)
        kept = flat[index]
        logits.index_fill_(0, self._upload(rows), -math.inf)
        flat.index_copy_(0, index, kept)

    def _forbid_endings(
        self, logits: Tensor, slots_by_row: dict[int, int], ahead: Sequence[int]
    ) -> None:
        places, leads, count = [], [], 0
        for row, slot in slots_by_row.items():
            runs = self._runs[slot]
            places.append(row * logits.shape[1] + runs.lasts)
            shift = np.array([count, -ahead[row] if ahead else 0, 0])
            leads.append(np.insert(runs.leads + shift, 0, slot, axis=1))
            count += len(runs.lasts)
        misses = logits.new_zeros(count)
        if len(joined := np.concatenate(leads)):
            slot_of, run_of, back, token = self._upload(joined).T
            position = self._table.lengths[slot_of] - back
            in_prompt = position < self._table.prompt_lens[slot_of]
            differs = self._table.tokens[slot_of, position.clamp(min=0)] != token
            misses.index_add_(0, run_of, (in_prompt | differs).to(misses.dtype))
        amounts = torch.where(misses > 0, 0.0, -math.inf)
        logits.view(-1).index_add_(0, self._upload(np.concatenate(places)), amounts)

"""Keeps the device's per-slot tables in line with the scheduler's plans."""

from array import array
from collections.abc import Iterable
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from headrace.ops.sampling import SamplingTable
from headrace.ops.slots import SlotTable
from headrace.platforms.base import Platform
from headrace.protocol.step import Admission, PageGrant, StepPlan

REAL_FIELDS = (
    "temperature",
    "top_p",
    "min_p",
    "repetition_penalty",
    "presence_penalty",
    "frequency_penalty",
)
ALIGNED = 4  # elements: a kernel is compiled anew for a pointer that is off its usual alignment


class SlotState:
    """`tables` has one for each group of layers, alike but for their pages. See `Layout`."""

    def __init__(self, platform: Platform, slots: int, max_length: int, strides: list[int]) -> None:
        self._upload, self._strides = platform.upload, strides
        device, page_size = platform.device, platform.page_size
        pages = len(strides), slots, -(-max_length // page_size)
        self._pages = torch.zeros(pages, dtype=torch.int32, device=device)
        # One matrix a type, a field to each row, so that a step's admissions take two writes.
        self._integers = torch.zeros(6, slots, dtype=torch.int32, device=device)
        self._reals = torch.zeros(len(REAL_FIELDS), slots, device=device)
        lengths, computed, prompt_lens, top_k, seed_low, seed_high = self._integers
        self.table = SlotTable(
            # A step writes one token past its row, and a prompt that is only read may fill it.
            tokens=torch.empty(slots, max_length + 1, dtype=torch.int32, device=device),
            pages=self._pages[0],
            lengths=lengths,
            computed=computed,
            prompt_lens=prompt_lens,
            page_size=page_size,
        )
        self.tables = [replace(self.table, pages=pages) for pages in self._pages]
        reals = dict(zip(REAL_FIELDS, self._reals, strict=True))
        self.sampling = SamplingTable(top_k=top_k, seed_low=seed_low, seed_high=seed_high, **reals)

    def apply(self, plan: StepPlan) -> None:
        if plan.admissions:
            self._admit(plan.admissions)
        if plan.grants:
            self._write(self._pages.flatten(0, 1), map(self._entries, plan.grants))

    def write_tokens(self, tokens: list[tuple[int, int, int]]) -> None:
        self._write(self.table.tokens, ((slot, at, [max(0, token)]) for slot, at, token in tokens))

    def spread(self, slots: Tensor, ahead: Tensor) -> tuple[SlotTable, SamplingTable, Tensor]:
        """Tables with an entry for each of `slots`, as if it were `ahead` longer, and the entries.

        Their `tokens` and `pages` still go by the real slots.
        """
        size = len(slots)
        padded = slots.new_zeros(-(-size // ALIGNED) * ALIGNED)
        padded[:size] = slots
        integers, reals = (x.index_select(1, padded) for x in (self._integers, self._reals))
        lengths, computed, prompt_lens, top_k, seed_low, seed_high = integers
        lengths[:size] += ahead
        table = replace(self.table, lengths=lengths, computed=computed, prompt_lens=prompt_lens)
        named = dict(zip(REAL_FIELDS, reals, strict=True))
        sampling = SamplingTable(top_k=top_k, seed_low=seed_low, seed_high=seed_high, **named)
        return table, sampling, torch.arange(size, dtype=torch.int32, device=slots.device)

    def _entries(self, grant: PageGrant) -> tuple[int, int, list[int]]:
        row, stride = grant.group * self._pages.shape[1] + grant.slot, self._strides[grant.group]
        return row, grant.first, [page * stride for page in grant.pages]

    def _admit(self, admissions: list[Admission]) -> None:
        integers, reals = [], []
        for admission in admissions:
            prompt_len, sampling = len(admission.request.prompt), admission.request.sampling
            length = prompt_len + len(admission.generated)
            seed_high, seed_low = divmod(sampling.seed, 2**32)
            integers.append(
                (length, admission.computed, prompt_len, sampling.top_k, seed_low, seed_high)
            )
            reals.append([getattr(sampling, name) for name in REAL_FIELDS])
        slots = self._upload(np.array([admission.slot for admission in admissions]))
        self._integers[:, slots] = self._upload(np.array(integers, np.uint32).view(np.int32)).T
        self._reals[:, slots] = self._upload(np.array(reals, np.float32)).T
        runs = ((a.slot, 0, a.request.prompt + a.generated) for a in admissions)
        self._write(self.table.tokens, runs)

    def _write(self, table: Tensor, runs: Iterable[tuple[int, int, list[int]]]) -> None:
        """Write each (row, first column, values) into a table, all in one scatter."""
        values, shifts, sizes = array("i"), [], []
        for row, first, run in runs:
            shifts.append(row * table.shape[1] + first - len(values))
            sizes.append(len(run))
            values.fromlist(run)
        indices = np.arange(len(values)) + np.repeat(shifts, sizes)
        table.view(-1).index_copy_(0, self._upload(indices), self._upload(np.asarray(values)))

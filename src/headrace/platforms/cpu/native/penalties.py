"""Penalties on the tokens that a request already holds."""

import torch
from torch import Tensor

from headrace.ops.sampling import SamplingTable
from headrace.ops.slots import SlotTable
from headrace.platforms.cpu.native.library import kernels
from headrace.platforms.cpu.native.slots import ANY_DTYPE


def penalize(
    logits: Tensor, params: SamplingTable, slots: Tensor, table: SlotTable, longest: int
) -> Tensor:
    assert logits.dtype is torch.float32
    logits, slots = logits.contiguous(), slots.int().contiguous()
    result, (rows, vocab) = torch.empty_like(logits), logits.shape
    penalties = params.repetition_penalty, params.frequency_penalty, params.presence_penalty
    tensors = result, logits, *penalties, table.tokens, table.lengths, table.prompt_lens, slots
    sizes = table.tokens.stride(0), rows, vocab, min(longest, table.tokens.shape[1])
    kernels(ANY_DTYPE).penalize(rows > 1, *(each.data_ptr() for each in tensors), *sizes)
    return result

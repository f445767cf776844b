"""Sampling that looks at only as many tokens as each row's filters can keep."""

import numpy as np
import torch
from torch import Tensor

from headrace.ops.sampling import SamplingTable, gumbel_noise, keep_mask
from headrace.ops.slots import SlotTable
from headrace.protocol.step import NO_TOKEN

FIRST_SHORTLIST = 128


def constrain(logits: Tensor, masks: Tensor, picks: Tensor) -> Tensor:
    forbidden = np.unpackbits(~masks[picks].numpy(), -1, logits.shape[1], "little")
    return logits.masked_fill(torch.from_numpy(forbidden.view(bool)), -torch.inf)


def penalize(
    logits: Tensor, params: SamplingTable, slots: Tensor, table: SlotTable, longest: int
) -> Tensor:
    """Each row reads its own tokens once, and its prompt only under a repetition penalty."""
    result = logits.clone()
    tokens, lengths, prompts = (x.numpy() for x in (table.tokens, table.lengths, table.prompt_lens))
    penalties = params.repetition_penalty, params.frequency_penalty, params.presence_penalty
    by_row = (penalty[slots].numpy() for penalty in penalties)
    rows = zip(result.numpy(), slots.tolist(), *by_row, strict=True)
    with np.errstate(over="ignore", invalid="ignore"):
        for row, slot, repetition, frequency, presence in rows:
            history = tokens[slot, : min(lengths[slot], longest)]
            if repetition != 1:
                seen = np.zeros(len(row), bool)
                seen[history.astype(np.intp)] = True
                found = row[at := seen.nonzero()[0]]
                row[at] = np.where(found > 0, found / repetition, found * repetition)
            if frequency or presence:
                at, counts = np.unique(history[prompts[slot] :], return_counts=True)
                row[at] = row[at] - frequency * counts.astype(np.float32) - presence
    return result


def sample(logits: Tensor, params: SamplingTable, slots: Tensor, lengths: Tensor) -> Tensor:
    logits = logits.float()
    winners = torch.from_numpy(logits.numpy().argmax(-1))  # ten times as fast as PyTorch's
    usable = logits.gather(1, winners[:, None])[:, 0].isfinite()
    for row in (usable & (params.temperature[slots] > 0)).nonzero()[:, 0].tolist():
        slot = slots[row : row + 1]
        scaled, tokens = _survivors(logits[row : row + 1] / params.temperature[slot], params, slot)
        winners[row] = tokens[
            0, (scaled + gumbel_noise(params, slot, lengths[slot], tokens)).argmax()
        ]
    return torch.where(usable, winners, NO_TOKEN).int()


def _survivors(scaled: Tensor, params: SamplingTable, slot: Tensor) -> tuple[Tensor, Tensor]:
    """The scaled logits that pass one row's filters, and their tokens, both [1, n]."""
    vocab = scaled.shape[1]
    top_k = int(params.top_k[slot])
    if not top_k and params.top_p[slot] >= 1 and params.min_p[slot] <= 0:
        return scaled, torch.arange(vocab, dtype=torch.int32)[None]
    total = (scaled - scaled.max()).exp().sum(-1, keepdim=True)
    size = top_k + FIRST_SHORTLIST
    while True:
        ordered, tokens = scaled.topk(min(size, vocab))
        keep = keep_mask(ordered, params, slot, total)
        whole_top_k = not top_k or size >= vocab or ordered[0, -1] < ordered[0, top_k - 1]
        exhausted = size >= vocab or ordered[0, -1] == -torch.inf  # as under a grammar
        if exhausted or (whole_top_k and not keep[0, -1]):
            return ordered.masked_fill_(~keep, -torch.inf), tokens.int()
        size *= 16

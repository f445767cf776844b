"""Logprobs that do not depend on the rows beside them, or on how many alternatives those want."""

import torch
from torch import Tensor

from headrace.ops.sampling import Scores

UNIT = 2.0**38  # of mass; 2**24 tokens of mass 1 still fit an int64


def score(logits: Tensor, tokens: Tensor, k: int) -> Scores:
    """As the reference. Of equal logits, the lowest token comes first."""
    shifted = logits.float() - logits.amax(-1, keepdim=True)
    # Integers have one sum, in whatever order it is taken.
    total = shifted.exp().mul_(UNIT).long().sum(-1, keepdim=True)
    logprobs = shifted.sub_(total.float().div_(UNIT).log_())
    chosen = logprobs.gather(-1, tokens.long().clamp(min=0)[:, None])
    ranks = (logprobs > chosen).sum(-1, dtype=torch.int32) + 1
    # The bits of a positive float rise with it, so these keys are in order, and none is equal.
    keys = logprobs.abs().view(torch.int32).long().bitwise_left_shift_(32)
    ids = keys.add_(torch.arange(logits.shape[1], device=logits.device)).topk(k, largest=False)[1]
    return Scores(chosen[:, 0], ranks, ids, logprobs.gather(-1, ids))

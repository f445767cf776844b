"""Distils the target into a student, from saved answers."""

from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from head_training.answers import Answers
from head_training.optimizer import Soap
from head_training.students import Student
from torch import Tensor

ROWS, WARM_UP = 8, 10
FREQUENT = 2560  # the softmax is over these tokens, and those of the batch
TEMPERATURE = 0.7  # of the target's distribution, since drafts are judged against its peak
REGRESSION = 0.15  # the weight of the squared error of every logit, which keeps rare tokens in line
NEAR = 3  # a draft goes deeper in training where the right token was among this many
SPARE = 16  # answers to keep out of training, which show its progress


class Round(NamedTuple):
    steps: int
    rate: float
    depth: int  # tokens of a draft to learn


def rank_tokens(data: Answers, vocabulary: int) -> Tensor:
    """The most frequent first. Ties go to the lower id, which the tokenizer merged earlier."""
    counts = data.tokens[_answering(data, slice(None))].bincount(minlength=vocabulary)
    return counts.argsort(descending=True, stable=True)


def _answering(data: Answers, rows: Tensor | slice, ahead: int = 0) -> Tensor:
    """The places whose next token is an answer's, with `ahead` more after it."""
    following = torch.arange(data.tokens.shape[1]) + 1
    return (following >= data.start[rows, None]) & (following + ahead < data.stop[rows, None])


def new_student(kind: Any, target: Any, data: Answers) -> Student:
    torch.manual_seed(0)
    sample = _answering(data, slice(96))
    taps, tokens, final = (each[:96][sample] for each in (data.taps, data.tokens, data.final))
    return kind(target, taps.float(), tokens, final.float())


def train(student: Student, target: Any, data: Answers, pool: Tensor, plan: Round) -> None:
    """`pool` has the rows of `data` in one epoch."""
    steps, rate, deepest = plan
    optimizer = Soap(weight.requires_grad_() for weight in student.weights.values())
    head = target.lm_head.weight.detach()
    frequent = rank_tokens(data, len(head))[:FREQUENT]
    spread = head.T.cov()
    order = torch.cat([pool[torch.randperm(len(pool))] for _ in range(steps)])
    for step, rows in enumerate(order[: steps * ROWS].split(ROWS), 1):
        candidates = torch.cat([frequent, data.tokens[rows].flatten()]).unique()
        _loss(student, data, rows, head[candidates], candidates, spread, deepest).backward()
        torch.nn.utils.clip_grad_norm_(student.weights.values(), 1)
        optimizer.step(rate * min(step / WARM_UP, 1, 1.5 * (1.02 - step / steps)))
        if step % 100 == 0 or step == steps:
            shares = " ".join(f"{share:.3f}" for share in _matches(student, data, head, deepest))
            print(f"Step {step}: right to each depth {shares}", flush=True)


def _loss(
    student: Student,
    data: Answers,
    rows: Tensor,
    head: Tensor,
    ids: Tensor,
    spread: Tensor,
    deepest: int,
) -> Tensor:
    tokens, final, chosen = data.tokens[rows], data.final[rows].float(), _answering(data, rows, 1)
    teacher = torch.zeros(*tokens.shape, len(ids))
    known = _answering(data, rows)
    teacher[known] = (final[known] @ head.T / TEMPERATURE).softmax(-1)
    drafts = student.drafts(data.taps[rows].float(), tokens, chosen)
    output, loss, count = next(drafts), 0.0, chosen.sum()
    for depth in range(deepest):
        row, place = chosen.nonzero().T
        logits, error = output @ head.T, output - final[row, place + depth + 1]
        loss += F.cross_entropy(logits, teacher[row, place + depth + 1], reduction="sum")
        loss += REGRESSION * (error @ spread * error).sum()
        if depth + 1 < deepest:
            right = torch.searchsorted(ids, tokens[row, place + depth + 2])
            near = (logits > logits.gather(1, right[:, None])).sum(1) < NEAR
            chosen = chosen.index_put((row, place), near) & _answering(data, rows, depth + 2)
            output = drafts.send(chosen)
    return loss / count


@torch.no_grad()
def _matches(student: Student, data: Answers, head: Tensor, deepest: int) -> list[float]:
    rows = slice(SPARE)
    tokens, chosen = data.tokens[rows], _answering(data, rows, deepest)
    drafts = student.drafts(data.taps[rows].float(), tokens, chosen)
    output, count, shares = next(drafts), int(chosen.sum()), []
    for depth in range(deepest):
        right = (output @ head.T).argmax(-1) == tokens.roll(-depth - 2, 1)[chosen]
        chosen = chosen.masked_scatter(chosen, right)
        shares.append(int(right.sum()) / count)
        if depth + 1 < deepest:
            output = drafts.send(chosen)
    return shares

"""The engine's scores as logprobs, with the text of their tokens."""

from collections.abc import Sequence
from typing import Any

from headrace.frontend.outputs import Logprob, Logprobs
from headrace.frontend.tokenizer import Tokenizer
from headrace.protocol.request import PackedScores, Score


def logprobs_of(token: int, score: Score, tokenizer: Tokenizer | None) -> Logprobs:
    def text(token: int) -> str | None:
        return tokenizer.decode_piece(token) if tokenizer else None

    found = {token: Logprob(score.logprob, score.rank, text(token))}
    for rank, (other, logprob) in enumerate(zip(score.top_ids, score.top_logprobs, strict=True)):
        if other != token:
            found[other] = Logprob(logprob, rank + 1, text(other))
    return found


class PromptLogprobs(Sequence[Logprobs | None]):
    """Makes each position when it is read. A long prompt's would be millions of objects at once."""

    def __init__(
        self, prompt: list[int], scores: PackedScores, tokenizer: Tokenizer | None
    ) -> None:
        if len(scores) != len(prompt) - 1:
            raise ValueError(f"{len(scores)} scores came for a prompt of {len(prompt)} tokens")
        self._prompt, self._scores, self._tokenizer = prompt, scores, tokenizer

    def __len__(self) -> int:
        return len(self._prompt)

    def __getitem__(self, index: int | slice) -> Any:
        at = range(len(self))[index]
        if isinstance(at, range):
            return [self[each] for each in at]
        return logprobs_of(self._prompt[at], self._scores[at - 1], self._tokenizer) if at else None

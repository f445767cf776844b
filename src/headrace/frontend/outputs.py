"""What a request gives back. A whole answer is its stream of deltas, folded up."""

from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Generic, TypeVar

from headrace.protocol.request import FinishReason
from headrace.protocol.timing import Timing

if TYPE_CHECKING:
    import numpy as np
    import numpy.typing as npt

Output = TypeVar("Output")


@dataclass(frozen=True, slots=True)
class Logprob:
    logprob: float
    rank: int
    decoded_token: str | None


Logprobs = dict[int, Logprob]
"""One position, by token id: the token that stands there, then the likeliest others in order."""


@dataclass(slots=True)
class CompletionOutput:
    """One of a request's `n` answers, or a delta of it."""

    index: int
    text: str = ""
    token_ids: list[int] = field(default_factory=list)
    cumulative_logprob: float | None = None
    logprobs: list[Logprobs] | None = None
    finish_reason: FinishReason | None = None
    stop_reason: int | str | None = None
    """The stop string or stop token id that ended it; None for the model's own end token."""
    timing: Timing | None = field(default=None, repr=False, compare=False)
    """On the first delta, for the server's metrics."""

    def finished(self) -> bool:
        return self.finish_reason is not None


@dataclass(slots=True)
class RequestOutput:
    request_id: str
    prompt: str | None
    prompt_token_ids: list[int]
    prompt_logprobs: list[Logprobs | None] | None = None
    outputs: list[CompletionOutput] = field(default_factory=list)
    finished: bool = False
    num_cached_tokens: int = 0


@dataclass(slots=True)
class PoolingOutput:
    data: "npt.NDArray[np.float32]"
    """A vector, or one for each token."""


@dataclass(slots=True)
class EmbeddingOutput:
    embedding: list[float]


@dataclass(slots=True)
class ClassificationOutput:
    probs: list[float]


@dataclass(slots=True)
class ScoringOutput:
    score: float


@dataclass(slots=True)
class PoolingRequestOutput(Generic[Output]):
    """What a pooling model made of one input, or of one pair."""

    request_id: str
    outputs: Output
    prompt_token_ids: list[int]
    num_cached_tokens: int = 0
    finished: bool = True


def fold(answer: CompletionOutput, delta: CompletionOutput) -> None:
    """Add a delta to the answer that it continues."""
    answer.text += delta.text
    answer.token_ids += delta.token_ids
    if delta.logprobs is not None:
        answer.logprobs = answer.logprobs or []
        answer.logprobs += delta.logprobs
        answer.cumulative_logprob = delta.cumulative_logprob
    answer.finish_reason, answer.stop_reason = delta.finish_reason, delta.stop_reason


def snapshot(answer: CompletionOutput) -> CompletionOutput:
    """A copy that later deltas leave alone."""
    logprobs = answer.logprobs and answer.logprobs.copy()
    return replace(answer, token_ids=answer.token_ids.copy(), logprobs=logprobs)

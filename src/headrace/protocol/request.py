"""What the engine is asked to do, and what it answers."""

import struct
from collections.abc import Iterable
from typing import Literal

from msgspec import Struct

from headrace.protocol.array import Array
from headrace.protocol.lora import Adapter
from headrace.protocol.pooling import Pooling
from headrace.protocol.timing import Timing

FinishReason = Literal["stop", "length", "abort", "error"]


class Sampling(Struct, frozen=True, omit_defaults=True):
    """How to pick each token. Every value has passed the front end's validation."""

    temperature: float = 0.0  # 0 is greedy
    top_k: int = 0  # 0 is off
    top_p: float = 1.0
    min_p: float = 0.0
    seed: int = 0  # 64 bits, unsigned
    repetition_penalty: float = 1.0
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    logit_bias: dict[int, float] | None = None
    allowed_token_ids: list[int] | None = None
    banned_runs: list[list[int]] | None = None  # the answer never holds one of these

    @property
    def penalized(self) -> bool:
        return self.repetition_penalty != 1 or bool(self.presence_penalty or self.frequency_penalty)


class Allowance(Struct, frozen=True):
    """An answer that has not written `marker` in its first `tokens` is made to, as `spelling`."""

    tokens: int
    marker: str
    spelling: tuple[int, ...]


class Constraint(Struct, frozen=True, omit_defaults=True):
    """The form that an answer must have."""

    grammar: str  # as its backend reads it; if empty, any answer will do
    after: str = ""  # the answer is free until it has written this
    backend: str = "guidance"  # or "xgrammar"
    allowance: Allowance | None = None  # for reasoning


class Media(Struct, frozen=True, omit_defaults=True):
    """A picture or a recording, whose encoding stands for the prompt's tokens `start` to `stop`.

    With both at 0 it is an input beside the prompt, which the model takes up in `admit`.
    """

    key: bytes  # a hash of everything that its encoding depends on
    start: int
    stop: int
    inputs: dict[str, Array]  # for the encoder
    cost: int  # in tokens of a step's encoder budget
    whole: bool = False  # its tokens see each other: they must be within max_num_batched_tokens


class Request(Struct, frozen=True, omit_defaults=True):
    """One sequence to extend. The prompt and `max_tokens` together fit the context.

    One with `pooling` ends with its prompt, which may fill the context. Its `max_tokens` is 1.
    So may the prompt of one whose single token will be dropped.
    """

    id: int
    prompt: list[int]
    max_tokens: int
    sampling: Sampling = Sampling()
    min_tokens: int = 0
    stop_token_ids: frozenset[int] = frozenset()
    logprobs: int | None = None  # how many alternatives to report beside each token
    prompt_logprobs: int | None = None
    priority: int = 0  # lower runs first, among its tenant's requests
    cache_salt: str = ""  # requests share cached prefixes only within one salt
    constraint: Constraint | None = None
    media: tuple[Media, ...] = ()  # in the prompt's order
    pooling: Pooling | None = None
    adapter: Adapter | None = None
    answered: tuple[int, ...] = ()  # by an engine that has died; they count towards `max_tokens`
    tenant: str = ""
    weight: int = 1  # of its tenant's share of the engine


class Score(Struct, array_like=True, gc=False):
    """The model's own distribution at one position, before penalties and temperature."""

    logprob: float  # of the token that stands there
    rank: int  # 1 is the likeliest
    top_ids: list[int]
    top_logprobs: list[float]


class PackedScores(Struct, array_like=True, gc=False):
    """Scores with one count of alternatives, in a fifth of the memory that their objects take."""

    alternatives: int = 0
    records: bytearray = bytearray()

    @property
    def _record(self) -> str:
        return f"<di{self.alternatives}i{self.alternatives}d"

    def extend(self, scores: Iterable[Score]) -> None:
        for score in scores:
            self.alternatives, tops = len(score.top_ids), (*score.top_ids, *score.top_logprobs)
            self.records += struct.pack(self._record, score.logprob, score.rank, *tops)

    def __len__(self) -> int:
        return len(self.records) // struct.calcsize(self._record)

    def __getitem__(self, index: int) -> Score:
        start = range(len(self))[index] * struct.calcsize(self._record)
        logprob, rank, *tops = struct.unpack_from(self._record, self.records, start)
        return Score(logprob, rank, tops[: self.alternatives], tops[self.alternatives :])


class Update(Struct, array_like=True, omit_defaults=True, gc=False):
    """New tokens for one request. Facts about the prompt come with its first update."""

    id: int
    tokens: list[int]
    finish: FinishReason | None = None
    scores: list[Score] | None = None
    cached_tokens: int = 0
    prompt_scores: PackedScores | None = None  # for every prompt token but the first
    error: str | None = None  # why it failed, unless the logits were at fault
    pooled: Array | None = None
    timing: Timing | None = None

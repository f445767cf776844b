"""The course of one job, from which its metrics, its span and its line in the log are all made."""

from dataclasses import dataclass

from headrace.frontend.gate import Job
from headrace.protocol.timing import Timing


@dataclass(slots=True)
class Answer:
    """One that has begun. Times are monotonic."""

    first: float
    last: float
    timing: Timing | None  # an input of a pooling job has none
    tokens: int = 0
    ending: str | None = None

    @property
    def decode(self) -> float:
        return self.last - self.first


class Course:
    def __init__(self, model: str, adapter: str | None, job: Job, arrived: float) -> None:
        self.model, self.adapter, self.job = model, adapter, job
        self.arrived = self.ended = arrived
        self.prompt_tokens = len(job.requests[0].prompt) if job.requests else 0
        self.cached_tokens = 0
        self.answers: dict[int, Answer] = {}
        self.cut_short = "abort"  # the ending of each answer that has none of its own

    @property
    def endings(self) -> list[str]:
        found = (self.answers.get(index) for index in range(len(self.job.requests)))
        return [(answer and answer.ending) or self.cut_short for answer in found]

    @property
    def generated_tokens(self) -> int:
        return sum(answer.tokens for answer in self.answers.values())

    def seconds(self) -> dict[str, float]:
        """By phase, for those that its earliest answer reached."""
        phases = {"e2e": self.ended - self.arrived}
        if answer := next(iter(self.answers.values()), None):
            phases["first_token"] = answer.first - self.arrived
            if timing := answer.timing:
                phases |= {"queue": timing.queue, "prefill": timing.prefill}
                phases |= {"decode": answer.decode, "inference": timing.prefill + answer.decode}
        return phases

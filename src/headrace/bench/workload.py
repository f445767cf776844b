"""Which requests to send, and when."""

import math
import random
from dataclasses import dataclass, replace
from typing import Annotated, NamedTuple

from msgspec import Meta

from headrace.config.engine import Positive
from headrace.errors import StartupError

Rate = Annotated[float, Meta(gt=0)]
Seconds = Annotated[float, Meta(ge=0, le=86_400)]


class Turn(NamedTuple):
    pause: float  # seconds after the answer before it
    message: list[int]


class Arrival(NamedTuple):
    """A conversation."""

    seconds: float  # after the start of the run
    prompt: list[int]
    later_turns: list[Turn]


@dataclass(frozen=True, kw_only=True)
class Workload:
    """The requests to send. Prompts are random token ids, so no tokenizer is needed."""

    num_prompts: Positive = 64
    """How many requests to send. Each turn of a conversation is one."""
    input_len: Positive = 128
    """Tokens in each prompt, apart from a shared prefix and earlier turns."""
    output_len: Positive = 128
    """Tokens in each answer."""
    max_concurrency: Positive | None = None
    """The most conversations open at once. Default: no limit."""
    request_rate: Rate | None = None
    """Requests a second, as a Poisson process. Default: all at once."""
    vocab_size: Positive = 10_000
    """Prompts are drawn from the token ids below this."""
    prompt_seed: int = 0
    """Seeds prompts and arrivals. A server that has seen a seed may have its prompts cached."""
    num_turns: Positive = 1
    """Requests in each conversation. A prompt begins with the earlier prompts and answers."""
    think_time: Seconds = 0.0
    """The mean of the random pause, in seconds, between an answer and the next turn."""
    random_prefix_len: Annotated[int, Meta(ge=0)] = 0
    """Tokens of a shared prefix, like a system prompt, that opens each conversation."""
    prefix_repetition_num_prefixes: Positive = 1
    """How many different shared prefixes there are."""

    def __post_init__(self) -> None:
        if self.think_time and self.num_turns == 1:
            raise StartupError("--think-time is the pause between turns, so it needs --num-turns.")
        if self.prefix_repetition_num_prefixes > 1 and not self.random_prefix_len:
            raise StartupError("--prefix-repetition-num-prefixes needs --random-prefix-len.")

    def arrivals(self) -> list[Arrival]:
        draw = random.Random(self.prompt_seed)
        messages = [self._tokens(draw, self.input_len) for _ in range(self.num_prompts)]
        # Apart, so that a rate changes nothing else. In random order, as a router would see them.
        other = random.Random(f"conversations {self.prompt_seed}")
        count = self.prefix_repetition_num_prefixes
        prefixes = [self._tokens(other, self.random_prefix_len) for _ in range(count)]
        arrivals, seconds = [], 0.0
        for start in range(0, self.num_prompts, self.num_turns):
            first, *rest = messages[start : start + self.num_turns]
            turns = [Turn(self.think_time * other.expovariate(1), message) for message in rest]
            arrivals.append(Arrival(seconds, other.choice(prefixes) + first, turns))
            if self.request_rate:
                seconds += draw.expovariate(self.request_rate / self.num_turns)
        return arrivals

    def repeated_tokens(self, arrivals: list[Arrival]) -> int:
        """Prompt tokens that an earlier request held too: what a boundless cache could find."""
        prefix, exchange = self.random_prefix_len, self.input_len + self.output_len
        distinct = {tuple(arrival.prompt[:prefix]) for arrival in arrivals}
        return prefix * (len(arrivals) - len(distinct)) + sum(
            prefix + exchange * earlier
            for arrival in arrivals
            for earlier in range(1, len(arrival.later_turns) + 1)
        )

    def warm_up_prompt(self) -> list[int]:
        """Unlike those that are timed, so that it leaves them nothing in the prefix cache."""
        return self._tokens(random.Random(f"warm-up {self.prompt_seed}"), self.input_len)

    def _tokens(self, draw: random.Random, count: int) -> list[int]:
        return draw.choices(range(self.vocab_size), k=count)


@dataclass(frozen=True, kw_only=True)
class Sweep:
    """Runs of one workload at several rates."""

    request_rates: tuple[Rate, ...] = ()
    """Run once at each of these rates, with other prompts each time."""
    seconds_per_rate: Annotated[float, Meta(gt=0, le=86_400)] | None = None
    """Send as many requests as arrive in about this time, in place of `--num-prompts`."""

    def runs(self, workload: Workload) -> list[Workload]:
        if not self.request_rates:
            if self.seconds_per_rate:
                raise StartupError("--seconds-per-rate needs --request-rates.")
            return [workload]
        if workload.request_rate:
            raise StartupError("Give --request-rate or --request-rates, not both.")
        seeds = random.Random(f"sweep {workload.prompt_seed}")
        return [
            replace(
                workload,
                request_rate=rate,
                num_prompts=self._count(workload, rate),
                prompt_seed=seeds.getrandbits(48),
            )
            for rate in self.request_rates
        ]

    def _count(self, workload: Workload, rate: float) -> int:
        if not self.seconds_per_rate:
            return workload.num_prompts
        if workload.num_prompts != Workload.num_prompts:
            raise StartupError("Give --num-prompts or --seconds-per-rate, not both.")
        if math.isinf(rate):
            raise StartupError("--seconds-per-rate needs finite rates.")
        return math.ceil(rate * self.seconds_per_rate / workload.num_turns) * workload.num_turns

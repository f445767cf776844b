"""One tenant's rights, quotas, usage and stored responses. Used on the event loop."""

import math
import time
from collections.abc import Callable, Collection, Iterable
from dataclasses import dataclass
from fnmatch import fnmatchcase

from headrace.api.faults import RATE_LIMITED, PushedBack
from headrace.api.openai.responses.store import Store
from headrace.config.keys import TenantSettings

MINUTE, DAY = 60, 86_400

Clock = Callable[[], float]


@dataclass
class Usage:
    requests: int = 0
    refused_requests: int = 0
    open_requests: int = 0
    prompt_tokens: int = 0
    cached_tokens: int = 0
    completion_tokens: int = 0


class Quota:
    """A bucket that refills evenly. What an answer overdraws is paid back by waiting."""

    def __init__(self, name: str, size: int, seconds: int, clock: Clock) -> None:
        self._name, self._size, self._rate, self._clock = name, size, size / seconds, clock
        self._level, self._read_at = float(size), clock()

    def spend(self, amount: int) -> None:
        now = self._clock()
        self._level = min(self._size, self._level + (now - self._read_at) * self._rate) - amount
        self._read_at = now

    def refusal(self) -> PushedBack | None:
        self.spend(0)
        if self._level >= 1:
            return None
        wait = math.ceil((1 - self._level) / self._rate)
        message = f"This key has used its {self._name} of {self._size}. Try again in {wait} s."
        return PushedBack(message, RATE_LIMITED, wait)


class Tenant:
    def __init__(
        self,
        settings: TenantSettings,
        portion: float = 1.0,
        store_bytes: int = 0,
        clock: Clock = time.monotonic,
    ) -> None:
        """`portion` is its weight over that of all tenants."""
        self.name, self.admin, self.weight = settings.name, settings.admin, settings.weight
        self.portion, self.usage = portion, Usage()
        self.responses = Store(int(store_bytes * portion))
        self._models, self._most_open = settings.models, settings.max_concurrent_requests

        def quotas(**periods: int) -> list[Quota]:
            sizes = ((name, getattr(settings, name)) for name in periods)
            return [Quota(name, size, periods[name], clock) for name, size in sizes if size]

        self._requests = quotas(requests_per_minute=MINUTE)
        self._tokens = quotas(tokens_per_minute=MINUTE, tokens_per_day=DAY)

    def may_use(self, model: str) -> bool:
        return any(model == each or fnmatchcase(model, each) for each in self._models)

    def offered(self, names: Collection[str], adapters: Iterable[str]) -> list[str]:
        """What it may ask for, of one model's names and adapters. To it, no others exist."""
        return [*(names if any(map(self.may_use, names)) else ()), *filter(self.may_use, adapters)]

    def check(self) -> None:
        """Raises `PushedBack`, with the longest wait, unless it may send a request now."""
        refusals = [found for each in self._requests + self._tokens if (found := each.refusal())]
        if refusals:
            raise max(refusals, key=lambda refusal: refusal.retry_after)
        if self._most_open and self.usage.open_requests >= self._most_open:
            message = f"This key has its max_concurrent_requests of {self._most_open} open."
            raise PushedBack(message, RATE_LIMITED)

    def count_request(self) -> None:
        self.usage.requests += 1
        for quota in self._requests:
            quota.spend(1)

    def count_tokens(self, prompt: int = 0, completion: int = 0) -> None:
        self.usage.prompt_tokens += prompt
        self.usage.completion_tokens += completion
        for quota in self._tokens:
            quota.spend(prompt + completion)

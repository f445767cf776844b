"""One request's stay on the server: whose it is, and what it holds of the bounded queue."""

import threading
import time
from collections import Counter
from contextvars import ContextVar
from dataclasses import dataclass, field

from headrace.api.faults import OVERLOADED, PushedBack
from headrace.api.tenancy.tenant import Tenant
from headrace.config.keys import TenantSettings
from headrace.frontend.tenancy import tenant_name

ANYONE = TenantSettings(name="", keys=(), admin=True)


class Room:
    """So much of something for all open requests, or with no size, any amount.

    When it is full a tenant may still fill its own portion, so a flood shuts out only its sender.
    It may also have one request, however large, so that a retry can always succeed.
    """

    def __init__(self, setting: str = "", size: int | None = None) -> None:
        self._setting, self._size = setting, size
        self._total, self._held = 0, Counter[Tenant]()
        self._lock = threading.Lock()  # long requests are read in threads

    def take(self, tenant: Tenant, amount: int, already: int) -> None:
        """`already` is what the same request holds."""
        with self._lock:
            held, size = self._held[tenant], self._size
            full = size and self._total + amount > size and held + amount > size * tenant.portion
            if full and held > already:
                message = f"The server is at its {self._setting} of {size}. Try again shortly."
                raise PushedBack(message, OVERLOADED)
            self._held[tenant] += amount
            self._total += amount

    def release(self, tenant: Tenant, amount: int) -> None:
        with self._lock:
            self._held[tenant] -= amount
            self._total -= amount


@dataclass(frozen=True)
class Limits:
    answers: Room = field(default_factory=Room)
    body_bytes: Room = field(default_factory=Room)
    audio_bytes: Room = field(default_factory=Room)
    client_timeout: float | None = None
    request_timeout: float | None = None


class Visit:
    """Entering it admits the request, or raises `PushedBack`. Leaving gives all back."""

    def __init__(self, tenant: Tenant, limits: Limits) -> None:
        self.tenant, self.limits = tenant, limits
        self._arrived = time.monotonic()
        self._held: Counter[Room] | None = None
        self._lock = threading.Lock()  # a thread may go on preparing a request that was cancelled

    def __enter__(self) -> None:
        try:
            self.tenant.check()
            self.limits.answers.take(self.tenant, 1, 0)
        except PushedBack:
            self.tenant.usage.refused_requests += 1
            raise
        self._held = Counter({self.limits.answers: 1})
        self.tenant.count_request()
        self.tenant.usage.open_requests += 1

    def __exit__(self, *failure: object) -> None:
        with self._lock:
            held, self._held = self._held, None
        for room, amount in (held or {}).items():
            room.release(self.tenant, amount)
        self.tenant.usage.open_requests -= 1

    @property
    def admitted(self) -> bool:
        return self._held is not None

    @property
    def seconds_left(self) -> float | None:
        timeout = self.limits.request_timeout
        return timeout and self._arrived + timeout - time.monotonic()

    def hold(self, room: Room, total: int) -> None:
        """Raise what it holds of `room` to `total`, or else raise `PushedBack`."""
        with self._lock:
            if self._held is None or total <= (already := self._held[room]):
                return
            try:
                room.take(self.tenant, total - already, already)
            except PushedBack:
                self.tenant.usage.refused_requests += 1
                raise
            self._held[room] = total

    def expect(self, answers: int) -> None:
        """For a request with more than one, before anything is sent."""
        self.hold(self.limits.answers, answers)

    def make_current(self) -> None:
        """For the running task, and the tasks and threads that work for it."""
        _current.set(self)
        tenant_name.set(self.tenant.name)


_current = ContextVar[Visit]("visit")


def current_visit() -> Visit:
    """Routes that run with no guard before them serve anyone."""
    return _current.get(None) or Visit(Tenant(ANYONE), Limits())

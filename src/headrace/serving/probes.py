"""What a server tells orchestrators and load balancers, and how it stops taking work."""

from collections.abc import Callable

from fastapi import APIRouter, Response
from starlette.types import ASGIApp, Receive, Scope, Send

from headrace.api.anthropic import errors as anthropic
from headrace.api.openai import errors as openai

DRAINING = "The server is stopping, and takes no new requests."

Trouble = Callable[[], str | None]


class Probes:
    def __init__(self, outage: Trouble, starting: Trouble = lambda: None) -> None:
        self._outage, self._starting = outage, starting
        self.draining = False

    @property
    def unhealthy(self) -> str | None:
        return self._outage()

    @property
    def unready(self) -> str | None:
        return DRAINING if self.draining else self.unhealthy or self._starting()

    def routes(self) -> APIRouter:
        router = APIRouter()

        @router.get("/health")
        async def health() -> Response:
            return _verdict(self.unhealthy)

        @router.get("/ready")
        async def ready() -> Response:
            return _verdict(self.unready)

        return router


class Door:
    """Counts the POSTs that are under way, and turns new ones away once the server drains."""

    def __init__(self, app: ASGIApp, probes: Probes) -> None:
        self._app, self._probes = app, probes
        self.inside = 0

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope.get("method") != "POST":
            await self._app(scope, receive, send)
        elif self._probes.draining:
            await _refusal(scope["path"])(scope, receive, send)
        else:
            self.inside += 1
            try:
                await self._app(scope, receive, send)
            finally:
                self.inside -= 1


def _verdict(trouble: str | None) -> Response:
    return openai.error_response(503, trouble) if trouble else Response()


def _refusal(path: str) -> Response:
    headers = {"Retry-After": "1", "Connection": "close"}  # so that the retry is balanced anew
    if anthropic.is_anthropic_path(path):
        return anthropic.error_response(503, DRAINING, headers)
    return openai.error_response(503, DRAINING, headers=headers)

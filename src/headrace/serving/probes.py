"""What a server tells orchestrators and load balancers, and how it stops taking work."""

from collections.abc import Callable

from fastapi import APIRouter, Response
from starlette.types import ASGIApp, Receive, Scope, Send

from headrace.api.openai.errors import error_response
from headrace.api.refusing import error_at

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
    """Turns new POSTs away once the server drains."""

    def __init__(self, app: ASGIApp, probes: Probes) -> None:
        self._app, self._probes = app, probes

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if not (self._probes.draining and scope.get("method") == "POST"):
            return await self._app(scope, receive, send)
        headers = {"Retry-After": "1", "Connection": "close"}  # so that the retry is balanced anew
        await error_at(scope["path"], 503, DRAINING, headers)(scope, receive, send)


def _verdict(trouble: str | None) -> Response:
    return error_response(503, trouble) if trouble else Response()

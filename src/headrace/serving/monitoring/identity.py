"""Gives each request an id, and notes the trace that its caller is part of."""

import re
import secrets
from collections.abc import Awaitable, Callable, Iterable
from contextvars import ContextVar

from starlette.types import ASGIApp, Message, Receive, Scope, Send

from headrace.log import request_id

ID_HEADER = b"x-request-id"
TRACE_HEADERS = (b"traceparent", b"tracestate")
# It goes into logs and back out in a header, so it is short and plain.
SOUND_ID = re.compile(rb"[\w.:/=+@-]{1,128}")

trace_headers = ContextVar[dict[str, str]]("trace_headers")


def identify(headers: Iterable[tuple[bytes, bytes]]) -> str:
    """For the running task and those that it starts. Returns the id."""
    name, trace = None, {}
    for header, value in headers:
        if header == ID_HEADER and SOUND_ID.fullmatch(value):
            name = value.decode()
        elif header in TRACE_HEADERS:
            trace[header.decode()] = value.decode("latin-1")
    request_id.set(name := name or secrets.token_hex(16))
    trace_headers.set(trace)
    return name


class Identify:
    """Puts the id on the answer, and tells `answered` the route and the status."""

    def __init__(self, app: ASGIApp, answered: Callable[[str, int], None]) -> None:
        self._app, self._answered = app, answered

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self._app(scope, receive, send)
        header, begun = (ID_HEADER, identify(scope["headers"]).encode()), False

        def mark(message: Message) -> Awaitable[None]:  # no coroutine, since every chunk passes
            nonlocal begun
            if not begun:
                begun = True
                message["headers"] = [*message.get("headers", ()), header]
                self._answered(_route(scope), message["status"])
            return send(message)

        try:
            await self._app(scope, receive, mark)
        except Exception:
            if not begun:
                self._answered(_route(scope), 500)
            raise


def _route(scope: Scope) -> str:
    """Its pattern. The path itself is the client's to choose, and may hold anything."""
    return getattr(scope.get("route"), "path", "none")

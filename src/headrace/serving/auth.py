"""The guard before every route. Only what is named here is open, so none can be forgotten."""

import asyncio

from starlette.responses import Response
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from headrace.api.faults import BAD_KEY, NOT_ADMIN, TOO_SLOW, PushedBack
from headrace.api.refusing import refusal_at
from headrace.api.tenancy.visit import Visit
from headrace.errors import RequestError
from headrace.serving.tenants import Tenants

OPEN_PATHS = frozenset({"/health", "/ready"})
ADMIN_PATHS = ("/admin/", "/metrics", "/v1/load_lora_adapter", "/v1/unload_lora_adapter")
NO_KEY = (
    "The API key is missing or wrong. "
    "It goes in the header Authorization: Bearer KEY, or in x-api-key."
)


class Guard:
    """Checks the key, and admits a POST to the queue before any of its body is read."""

    def __init__(self, app: ASGIApp, tenants: Tenants) -> None:
        self._app, self._tenants = app, tenants

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "lifespan" or (path := scope["path"]) in OPEN_PATHS:
            return await self._app(scope, receive, send)
        for_admins = path.startswith(ADMIN_PATHS)
        if (visit := self._tenants.visit(dict(scope["headers"]))) is None:
            return await refusal(path)(scope, receive, send)
        if for_admins and not visit.tenant.admin:
            error = RequestError("This route needs an admin key.", code=NOT_ADMIN)
        else:
            visit.make_current()
            if for_admins or scope.get("method") != "POST":
                return await self._app(scope, receive, send)
            try:
                with visit:
                    return await self._app(scope, _metered(receive, visit, path), send)
            except PushedBack as pushed_back:
                error = pushed_back
        await refusal_at(path, error)(scope, receive, send)


def refusal(path: str) -> Response:
    return refusal_at(path, RequestError(NO_KEY, code=BAD_KEY))


def _metered(receive: Receive, visit: Visit, path: str) -> Receive:
    """A body that stalls, or that there is no room for, raises in the route that reads it."""
    limits, size, ended = visit.limits, 0, False
    room = limits.audio_bytes if path.startswith("/v1/audio/") else limits.body_bytes

    async def metered() -> Message:
        nonlocal size, ended
        if ended:
            return await receive()
        try:
            async with asyncio.timeout(limits.client_timeout):
                message = await receive()
        except TimeoutError:
            problem = f"No more of the body came for {limits.client_timeout:g} s."
            raise RequestError(problem, code=TOO_SLOW) from None
        size, ended = size + len(message.get("body", b"")), not message.get("more_body")
        visit.hold(room, size)
        return message

    return metered

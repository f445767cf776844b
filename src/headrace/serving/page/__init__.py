"""The page at `/`: a chat box and live charts, in one document that loads nothing else."""

import hashlib
from base64 import b64encode
from functools import cache
from importlib.resources import files

from fastapi import APIRouter, Response
from starlette.datastructures import Headers
from starlette.types import ASGIApp, Message, Receive, Scope, Send

SCRIPTS = ("server.js", "readings.js", "charts.js", "chat.js", "main.js")


@cache
def _document() -> tuple[str, dict[str, str]]:
    """With the headers that let its own script and style run, and no other."""

    def read(name: str) -> str:
        return files(__name__).joinpath(name).read_text(encoding="utf-8")

    def digest(text: str) -> str:
        return f"'sha256-{b64encode(hashlib.sha256(text.encode()).digest()).decode()}'"

    style, script = read("page.css"), "\n".join(map(read, SCRIPTS))
    html = read("index.html").replace("/* style */", style).replace("/* script */", script)
    policy = [
        "default-src 'none'",
        f"script-src {digest(script)}",
        f"style-src {digest(style)}",
        "connect-src 'self'",
        "img-src data:",
        "base-uri 'none'",
        "form-action 'none'",
        "frame-ancestors 'none'",
        # With these two, a browser refuses to read any string as HTML.
        "require-trusted-types-for 'script'",
        "trusted-types 'none'",
    ]
    return html, {
        "Content-Security-Policy": "; ".join(policy),
        "X-Content-Type-Options": "nosniff",
        "Referrer-Policy": "no-referrer",
        "Cache-Control": "no-store",
    }


def page_routes() -> APIRouter:
    router = APIRouter()

    @router.get("/", include_in_schema=False)
    async def page() -> Response:
        html, headers = _document()
        return Response(html, 200, headers, "text/html")

    return router


class AskForKey:
    """A browser cannot put a key on its first request, so there the body of a 401 is the page.

    The page is the same on every server, and holds no data. It asks for the key, and sends it with
    each call. It is never a cookie, which another site's requests would carry too.
    """

    def __init__(self, app: ASGIApp) -> None:
        self._app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        at_root = scope.get("method") == "GET" and scope["path"] == "/"
        if not at_root or "text/html" not in Headers(scope=scope).get("accept", ""):
            return await self._app(scope, receive, send)
        refused = False

        async def unless_refused(message: Message) -> None:
            nonlocal refused
            if not (refused := refused or message.get("status") == 401):
                await send(message)

        await self._app(scope, receive, unless_refused)
        if refused:
            html, headers = _document()
            headers = headers | {"WWW-Authenticate": "Bearer"}
            await Response(html, 401, headers, "text/html")(scope, receive, send)

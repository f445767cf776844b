"""The API key. It guards whatever is not named as open, so a new route cannot be forgotten."""

import hashlib
import hmac
import os
from collections.abc import Mapping

from starlette.responses import Response
from starlette.types import ASGIApp, Receive, Scope, Send

from headrace.api.anthropic import errors as anthropic
from headrace.api.openai import errors as openai

OPEN_PATHS = frozenset({"/health", "/ready"})


class Key:
    def __init__(self, key: str) -> None:
        self._digest = _digest(os.fsencode(key))

    def is_in(self, headers: Mapping[bytes, bytes]) -> bool:
        scheme, _, token = headers.get(b"authorization", b"").partition(b" ")
        # Anthropic's clients may send both headers, and have the right key in only one.
        keys = [headers.get(b"x-api-key", b""), token if scheme.lower() == b"bearer" else b""]
        return any(hmac.compare_digest(_digest(key), self._digest) for key in keys if key)


class RequireKey:
    def __init__(self, app: ASGIApp, key: str) -> None:
        self._app, self._key = app, Key(key)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        app = self._app
        if scope["type"] != "lifespan" and not self._admits(scope):
            app = refusal(scope["path"])
        await app(scope, receive, send)

    def _admits(self, scope: Scope) -> bool:
        return scope["path"] in OPEN_PATHS or self._key.is_in(dict(scope["headers"]))


def refusal(path: str) -> Response:
    message = (
        "The API key is missing or wrong. "
        "It goes in the header Authorization: Bearer KEY, or in x-api-key."
    )
    headers = {"WWW-Authenticate": "Bearer"}
    if anthropic.is_anthropic_path(path):
        return anthropic.error_response(401, message, headers)
    return openai.error_response(401, message, code="invalid_api_key", headers=headers)


def _digest(key: bytes) -> bytes:
    """Digests are of one length, so the time a comparison takes does not tell even the key's."""
    return hashlib.sha256(key).digest()

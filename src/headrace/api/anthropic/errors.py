"""Errors in the shape that Anthropic's clients read."""

from collections.abc import Mapping
from typing import Any

from starlette.responses import Response

from headrace.api.faults import OVERLOADED, http_headers, http_status, shortened
from headrace.api.http import json_response
from headrace.errors import RequestError

PREFIX = "/v1/messages"
KINDS = {
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    413: "request_too_large",
    429: "rate_limit_error",
    504: "timeout_error",
}


def is_anthropic_path(path: str) -> bool:
    """For whatever refuses a request before a route has seen it."""
    return f"{path}/".startswith(f"{PREFIX}/")


def error_body(status: int, message: str) -> dict[str, Any]:
    kind = KINDS.get(status, "api_error" if status >= 500 else "invalid_request_error")
    return {"type": "error", "error": {"type": kind, "message": shortened(message)}}


def error_response(status: int, message: str, headers: Mapping[str, str] | None = None) -> Response:
    return json_response(error_body(status, message), status, headers)


def refusal(error: RequestError) -> Response:
    body = error_body(status := http_status(error), str(error))
    if error.code == OVERLOADED:
        body["error"]["type"] = "overloaded_error"
    return json_response(body, status, http_headers(error))

"""Errors in the shape that OpenAI's clients read."""

from collections.abc import Mapping
from typing import Any

from starlette.responses import Response

from headrace.api.faults import http_headers, http_status, shortened
from headrace.api.http import json_response
from headrace.errors import RequestError


def error_body(
    status: int, message: str, param: str | None = None, code: str | None = None
) -> dict[str, Any]:
    kind = "server_error" if status >= 500 else "invalid_request_error"
    kind = "rate_limit_error" if status == 429 else kind
    return {"error": {"message": shortened(message), "type": kind, "param": param, "code": code}}


def error_response(
    status: int,
    message: str,
    param: str | None = None,
    code: str | None = None,
    headers: Mapping[str, str] | None = None,
) -> Response:
    return json_response(error_body(status, message, param, code), status, headers)


def unsupported(param: str, part: str | None = None) -> RequestError:
    """`part` names what is refused, if that is less than the whole field."""
    message = f"{part or param} is not supported. Leave it out."
    return RequestError(message, param, "unsupported_parameter")


def refusal(error: RequestError) -> Response:
    return error_response(
        http_status(error), str(error), error.param, error.code, http_headers(error)
    )

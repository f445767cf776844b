"""For whatever refuses a request before a route has seen it, in the shape of the path's API."""

from collections.abc import Mapping

from starlette.responses import Response

from headrace.api.anthropic import errors as anthropic
from headrace.api.openai import errors as openai
from headrace.errors import RequestError


def refusal_at(path: str, error: RequestError) -> Response:
    return (anthropic if anthropic.is_anthropic_path(path) else openai).refusal(error)


def error_at(
    path: str, status: int, message: str, headers: Mapping[str, str] | None = None
) -> Response:
    if anthropic.is_anthropic_path(path):
        return anthropic.error_response(status, message, headers)
    return openai.error_response(status, message, headers=headers)

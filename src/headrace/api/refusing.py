"""For whatever refuses a request before a route has seen it."""

from starlette.responses import Response

from headrace.api.anthropic import errors as anthropic
from headrace.api.openai import errors as openai
from headrace.errors import RequestError


def refusal_at(path: str, error: RequestError) -> Response:
    """In the shape of the API that the path belongs to."""
    return (anthropic if anthropic.is_anthropic_path(path) else openai).refusal(error)

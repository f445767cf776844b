"""What every API says alike of a request that it refuses."""

import re
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager

from headrace.errors import EngineError, RequestError

LARGEST_BODY_BYTES = 64 * 2**20
# A message may quote the request, which can be that large.
LONGEST_MESSAGE = 500
# Parsing holds the interpreter lock, so these bound how long one body can hold up every stream.
MOST_BRACKETS = 2**20
MOST_OBJECTS = 2**16  # in a list of messages, items or tools

BAD_KEY = "invalid_api_key"
NOT_ADMIN = "admin_key_required"
MODEL_NOT_FOUND = "model_not_found"
TOO_SLOW = "body_timeout"
TOO_LARGE = "request_too_large"
RATE_LIMITED = "rate_limit_exceeded"
OVERLOADED = "server_overloaded"
UNAVAILABLE = "model_unavailable"
STATUS_OF_CODE: dict[str | None, int] = {
    BAD_KEY: 401,
    NOT_ADMIN: 403,
    MODEL_NOT_FOUND: 404,
    TOO_SLOW: 408,
    TOO_LARGE: 413,
    RATE_LIMITED: 429,
    OVERLOADED: 503,
    UNAVAILABLE: 503,
}


class PushedBack(RequestError):
    """Nothing is wrong with the request, which may come again in `retry_after` seconds."""

    def __init__(self, message: str, code: str, retry_after: int = 1) -> None:
        super().__init__(message, code=code)
        self.retry_after = retry_after


class TimedOut(EngineError):
    """The request was ended because it, or its reader, took too long."""


def http_status(error: RequestError) -> int:
    return STATUS_OF_CODE.get(error.code, 400)


def http_headers(error: RequestError) -> dict[str, str]:
    if isinstance(error, PushedBack):
        return {"Retry-After": str(error.retry_after)}
    if error.code == TOO_SLOW:
        return {"Connection": "close"}
    return {"WWW-Authenticate": "Bearer"} if error.code == BAD_KEY else {}


def body_too_large() -> RequestError:
    message = f"The body is larger than {LARGEST_BODY_BYTES // 2**20} MiB."
    return RequestError(message, code=TOO_LARGE)


def no_such_model(name: str | None, offered: Iterable[str]) -> RequestError:
    served = ", ".join(map(repr, offered)) or "none for this key"
    asked = f"model {name!r}" if name else "default model"
    message = f"There is no {asked} here. This server has {served}."
    return RequestError(message, "model", MODEL_NOT_FOUND)


def check_objects(count: int, param: str) -> None:
    if count > MOST_OBJECTS:
        raise RequestError(f"{param} may hold {MOST_OBJECTS} entries, and has {count}.", param)


def shortened(message: str) -> str:
    if len(message) <= LONGEST_MESSAGE:
        return message
    return f"{message[: LONGEST_MESSAGE // 2]} ... {message[-LONGEST_MESSAGE // 2 :]}"


@contextmanager
def wire_names(names: Mapping[str, str]) -> Iterator[None]:
    """Has the gate's refusals name each field as the client spelled it."""
    try:
        yield
    except RequestError as error:
        if not (name := names.get(error.param or "")):
            raise
        message = re.sub(rf"(?<!the )\b{error.param}\b", name, str(error))
        message = message if name in message else f"{name}: {message}"
        raise RequestError(message, name, error.code) from None

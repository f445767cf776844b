"""The parts of HTTP that do not depend on whose API is spoken."""

import asyncio
from collections.abc import Callable, Coroutine, Mapping
from typing import Any, TypeVar

import msgspec
import pydantic
import pydantic_core
from starlette.requests import Request
from starlette.responses import Response
from starlette.types import Receive

from headrace.api.faults import (
    LARGEST_BODY_BYTES,
    MOST_BRACKETS,
    TOO_LARGE,
    body_too_large,
    check_objects,
)
from headrace.api.threads import in_thread
from headrace.errors import RequestError

Body = TypeVar("Body", bound=pydantic.BaseModel)
Prepared = TypeVar("Prepared")

# Up to this size, parsing and tokenizing cost less than the trip to a thread and back.
SHORT_BODY_BYTES = 2048
# These may hold a grammar, and even a short one can take seconds to compile.
GRAMMAR_FIELDS = frozenset(
    {"output_config", "output_format", "response_format", "structured_outputs", "text", "tools"}
)


async def read_request(
    request: Request, kind: type[Body], prepare: Callable[[Body], Prepared], may_wait: bool = False
) -> Prepared:
    """Parse a JSON body and hand it to `prepare`, off the event loop if that may be slow."""
    # Any web page may post other types to a server on its reader's machine, unasked.
    if not request.headers.get("content-type", "").lower().startswith("application/json"):
        raise RequestError("Send the header Content-Type: application/json.")
    data = await _read_body(request)
    short = len(data) <= SHORT_BODY_BYTES
    body = _parse(data, kind) if short else await in_thread(lambda: _parse(data, kind))
    may_wait = may_wait or not GRAMMAR_FIELDS.isdisjoint(body.model_fields_set)
    if short and not may_wait:
        return prepare(body)
    return await in_thread(lambda: prepare(body), may_wait)


async def _read_body(request: Request) -> bytes:
    declared = request.headers.get("content-length", "")
    if declared.isdecimal() and float(declared) > LARGEST_BODY_BYTES:
        raise body_too_large()
    pieces, size = [], 0
    async for piece in request.stream():
        pieces.append(piece)
        if (size := size + len(piece)) > LARGEST_BODY_BYTES:
            raise body_too_large()
    return b"".join(pieces)


def _parse(data: bytes, kind: type[Body]) -> Body:
    if len(data) > MOST_BRACKETS and data.count(b"{") + data.count(b"[") > MOST_BRACKETS:
        message = f"The body has more than {MOST_BRACKETS} opening brackets and braces."
        raise RequestError(message, code=TOO_LARGE)
    try:
        fields = pydantic_core.from_json(data, cache_strings="keys")  # or it would keep prompts
    except ValueError as error:
        raise RequestError(f"The body is not valid JSON: {error}.") from None
    if not isinstance(fields, dict):
        raise RequestError("The body must be a JSON object.")
    for field, value in fields.items():
        if isinstance(value, list) and value and isinstance(value[0], dict):
            check_objects(len(value), field)
    try:
        return kind.model_validate({k: v for k, v in fields.items() if v is not None})
    except pydantic.ValidationError as error:
        fault = error.errors(include_url=False, include_input=False)[0]
        name, *path = fault["loc"]
        where = "".join(f"[{step}]" if isinstance(step, int) else f".{step}" for step in path)
        problem = fault["msg"][0].lower() + fault["msg"][1:]
        raise RequestError(f"{name}{where} is not valid: {problem}.", str(name)) from None


def json_response(
    content: Any, status: int = 200, headers: Mapping[str, str] | None = None
) -> Response:
    return Response(msgspec.json.encode(content), status, headers, "application/json")


async def while_connected(receive: Receive, work: Coroutine[Any, Any, None]) -> None:
    """Do `work`, and cancel it if the client leaves. The body must have been read."""
    task = asyncio.create_task(work)

    async def watch() -> None:
        while (await receive())["type"] != "http.disconnect":
            pass
        task.cancel()

    watcher = asyncio.create_task(watch())
    try:
        await task
    except asyncio.CancelledError:
        if not watcher.done():
            raise
    finally:
        watcher.cancel()

"""Runs a request and sends its response: as events, or as the body that the last event holds."""

import itertools
import time
import uuid
from collections.abc import Iterable, Iterator
from typing import Any

from msgspec.json import encode
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from headrace.api import sse
from headrace.api.backend import Backend, DeliverEvents
from headrace.api.faults import wire_names
from headrace.api.http import json_response, while_connected
from headrace.api.openai.errors import error_response
from headrace.api.openai.responses.history import conversation
from headrace.api.openai.responses.items import ITEMS, added_tools
from headrace.api.openai.responses.output import Notice, Output
from headrace.api.openai.responses.request import ResponsesRequest
from headrace.api.openai.responses.store import Store, Stored
from headrace.api.openai.responses.tools import Toolbox
from headrace.api.pings import pinging
from headrace.errors import EngineError, RequestError
from headrace.frontend.chat.events import Event, Finish, Usage
from headrace.frontend.chat.prepare import PreparedChat

Json = dict[str, Any]

WIRE_NAMES = {
    "prompt": "input",
    "messages": "input",
    "max_tokens": "max_output_tokens",
    "structured_outputs": "text.format",
    "reasoning_effort": "reasoning.effort",
}


class ResponsesReply(Response):
    def __init__(
        self, backend: Backend, store: Store, request: ResponsesRequest, arrived: float
    ) -> None:
        super().__init__()
        request.check_served_by(backend)
        backend = backend.serving(request.model)
        self._backend, self._store, self._arrived = backend, store, arrived
        self._streamed = request.stream
        self._conversation = conversation(request, store)
        toolbox = Toolbox(request.tools + added_tools(self._conversation), request.tool_choice)
        chat = request.as_chat(self._conversation, toolbox)
        self._chat: PreparedChat | RequestError
        try:
            with wire_names(WIRE_NAMES):
                self._chat = backend.prepare_chat(chat)
        except RequestError as error:
            # Codex recognises an overflow by the code of a failed response.
            if not (request.stream and error.code == "context_length_exceeded"):
                raise
            self._chat = error
        self._id = f"resp_{uuid.uuid4().hex}"
        self._response: Json = {
            "id": self._id,
            "object": "response",
            "created_at": int(time.time()),
            "completed_at": None,
            "model": backend.name,
            "status": "in_progress",
            "error": None,
            "incomplete_details": None,
            "output": [],
            "usage": None,
        } | request.echo()
        self._output = Output(self._id, toolbox)
        self._sequence = itertools.count()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        work = self._stream(send) if self._streamed else self._whole(scope, receive, send)
        await while_connected(receive, work)

    async def _whole(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def gather(events: list[Event]) -> None:
            for _ in self._read(events):
                pass

        try:
            await self._run(gather)
        except EngineError as error:
            response = error_response(self._backend.status_of(error), str(error))
        else:
            response = json_response(self._response)
        await response(scope, receive, send)

    async def _stream(self, send: Send) -> None:
        async def announce(send: Send, notices: Iterable[Notice]) -> None:
            await sse.write(send, b"".join(map(self._frame, notices)))

        await sse.begin(send)
        opening = [(kind, {"response": self._response}) for kind in ("created", "in_progress")]
        await announce(send, opening)
        try:
            with pinging(send) as noting:
                await self._run(lambda events: announce(noting, self._read(events)))
        except RequestError as error:
            await announce(send, [self._fail(error.code, str(error))])
        except EngineError as error:
            await announce(send, [self._fail("server_error", str(error))])
        await sse.end(send)

    async def _run(self, deliver: DeliverEvents) -> None:
        if isinstance(self._chat, RequestError):
            raise self._chat
        await self._backend.run_chat(self._id, self._chat, self._arrived, deliver)

    def _read(self, events: list[Event]) -> Iterator[Notice]:
        for event in events:
            yield from self._end(event) if isinstance(event, Finish) else self._output.write(event)

    def _end(self, finish: Finish) -> Iterator[Notice]:
        if finish.reason in ("abort", "error"):
            raise EngineError("The engine ended the request before its answer was complete.")
        cut = finish.reason == "length"
        status = "incomplete" if cut else "completed"
        yield from self._output.close(status)
        self._response |= {
            "status": status,
            "completed_at": None if cut else int(time.time()),
            "incomplete_details": {"reason": "max_output_tokens"} if cut else None,
            "output": self._output.items,
            "usage": _usage(finish.usage),
        }
        if self._response["store"]:  # before the client hears of the end, and asks for more
            items = self._conversation + ITEMS.validate_python(self._output.items)
            entry = Stored(encode(self._response), ITEMS.dump_json(items))
            self._response["store"] = self._store.put(self._id, entry)
        yield status, {"response": self._response}

    def _fail(self, code: str | None, message: str) -> Notice:
        """An item left open stays so, or a client might run half of a call."""
        error = {"code": code, "message": message}
        failed = {"status": "failed", "error": error, "output": self._output.items, "store": False}
        return "failed", {"response": self._response | failed}

    def _frame(self, notice: Notice) -> bytes:
        kind = f"response.{notice[0]}"
        event = {"type": kind, "sequence_number": next(self._sequence)} | notice[1]
        return sse.named_event(event)


def _usage(usage: Usage) -> Json:
    return {
        "input_tokens": usage.prompt_tokens,
        "input_tokens_details": {"cached_tokens": usage.cached_tokens, "cache_write_tokens": 0},
        "output_tokens": usage.completion_tokens,
        "output_tokens_details": {"reasoning_tokens": usage.reasoning_tokens},
        "total_tokens": usage.prompt_tokens + usage.completion_tokens,
    }

"""Runs a checked request and sends its message, as server-sent events or in one body."""

import uuid
from functools import partial

from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from headrace.api import sse
from headrace.api.anthropic.blocks import BlockStream, ending, usage_fields, whole_block
from headrace.api.anthropic.conversation import Json
from headrace.api.anthropic.errors import error_body, error_response
from headrace.api.anthropic.request import MessageRequest
from headrace.api.backend import Backend
from headrace.api.http import json_response, while_connected
from headrace.api.pings import pinging
from headrace.errors import EngineError
from headrace.frontend.chat.events import Answer, Event, Usage
from headrace.frontend.chat.prepare import PreparedChat

PING = sse.named_event({"type": "ping"})


class MessageReply(Response):
    def __init__(
        self, backend: Backend, request: MessageRequest, chat: PreparedChat, arrived: float
    ) -> None:
        super().__init__()
        self._backend, self._chat, self._arrived = backend, chat, arrived
        self._streamed, self._hide_thinking = request.stream, request.thinking.display == "omitted"
        self._id = f"msg_{uuid.uuid4().hex}"
        self._empty: Json = {
            "id": self._id,
            "type": "message",
            "role": "assistant",
            "model": backend.name,
            "content": [],
            "stop_reason": None,
            "stop_sequence": None,
            # What is cached is not known before the request runs: the last usage corrects this.
            "usage": usage_fields(Usage(chat.prompt_tokens, 0, 0, 0)),
        }

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        work = self._stream(send) if self._streamed else self._whole(scope, receive, send)
        await while_connected(receive, work)

    async def _whole(self, scope: Scope, receive: Receive, send: Send) -> None:
        answer = Answer()

        async def gather(events: list[Event]) -> None:
            answer.fold(events)

        try:
            await self._backend.run_chat(self._id, self._chat, self._arrived, gather)
        except EngineError as error:
            response = error_response(self._backend.status_of(error), str(error))
        else:
            assert answer.finish
            content = [whole_block(part, self._hide_thinking) for part in answer.parts]
            body = {"content": content, "usage": usage_fields(answer.finish.usage)}
            response = json_response(self._empty | body | ending(answer.finish))
        await response(scope, receive, send)

    async def _stream(self, send: Send) -> None:
        blocks = BlockStream(self._hide_thinking)

        async def deliver(send: Send, events: list[Event]) -> None:
            frames = (frame for event in events for frame in blocks.frames(event))
            await sse.write(send, b"".join(map(sse.named_event, frames)))

        await sse.begin(send)
        await sse.write(send, sse.named_event({"type": "message_start", "message": self._empty}))
        last = b""
        try:
            with pinging(send, PING) as noting:
                await self._backend.run_chat(
                    self._id, self._chat, self._arrived, partial(deliver, noting)
                )
        except EngineError as error:
            last = sse.named_event(error_body(500, str(error)))
        await sse.end(send, last)

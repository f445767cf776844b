"""The routes under /v1/messages, and the status that each kind of error gets."""

import time
from collections.abc import Callable
from typing import TypeVar

from fastapi import APIRouter, Request, Response

from headrace.api.anthropic.conversation import UNPROCESSED
from headrace.api.anthropic.errors import PREFIX, error_response, refusal
from headrace.api.anthropic.reply import MessageReply
from headrace.api.anthropic.request import CountRequest, MessageRequest
from headrace.api.backend import Backend
from headrace.api.faults import wire_names
from headrace.api.http import json_response, read_request
from headrace.errors import EngineError, RequestError
from headrace.frontend.chat.prepare import PreparedChat
from headrace.frontend.chat.request import ChatRequest
from headrace.frontend.media.images import BAD_IMAGE

Asked = TypeVar("Asked", bound=CountRequest)

WIRE_NAMES = {
    "prompt": "messages",
    "stop": "stop_sequences",
    "structured_outputs": "output_config.format",
    "continue_final_message": "messages",
}


def anthropic_routes(backend: Backend) -> APIRouter:
    router = APIRouter(prefix=PREFIX)

    async def answer(
        request: Request, kind: type[Asked], reply: Callable[[Asked], Response]
    ) -> Response:
        def checked(body: Asked) -> Response:
            backend.check_model(body.model)
            return reply(body)

        try:
            return await read_request(request, kind, checked, backend.takes_images)
        except RequestError as error:
            if error.code == BAD_IMAGE:
                return error_response(400, f"{UNPROCESSED} image. {error}")
            return refusal(error)
        except EngineError as error:
            return error_response(503, str(error))

    @router.post("")
    async def messages(request: Request) -> Response:
        arrived = time.monotonic()

        def reply(body: MessageRequest) -> Response:
            chosen = backend.serving(body.model)
            return MessageReply(chosen, body, _prepare(backend, body.for_chat()), arrived)

        return await answer(request, MessageRequest, reply)

    @router.post("/count_tokens")
    async def count_tokens(request: Request) -> Response:
        def reply(body: CountRequest) -> Response:
            return json_response({"input_tokens": len(backend.chat_tokens(body.for_chat()))})

        return await answer(request, CountRequest, reply)

    return router


def _prepare(backend: Backend, chat: ChatRequest) -> PreparedChat:
    try:
        with wire_names(WIRE_NAMES):
            return backend.prepare_chat(chat)
    except RequestError as error:
        if error.code != "context_length_exceeded":
            raise
    # Agents look for these words, and read from the numbers how much of their history to drop.
    length, most = len(backend.chat_tokens(chat)), backend.dispatcher.capacity.max_model_len - 1
    raise RequestError(f"prompt is too long: {length} tokens > {most} maximum", "messages")

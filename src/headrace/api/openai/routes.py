"""The routes under /v1, and the status that each kind of error gets."""

import time

from fastapi import APIRouter, Request, Response

from headrace.api.backend import Backend
from headrace.api.http import json_response, read_request
from headrace.api.openai.chat import ChatReply, ChatRequest
from headrace.api.openai.completions import CompletionReply, CompletionRequest
from headrace.api.openai.errors import error_response, refusal
from headrace.api.openai.reply import Asked, Reply
from headrace.errors import EngineError, RequestError


def model_card(
    name: str, created: int, max_model_len: int | None, parent: str | None
) -> dict[str, str | int | None]:
    return {
        "id": name,
        "object": "model",
        "created": created,
        "owned_by": "headrace",
        "max_model_len": max_model_len,
        "parent": parent,
    }


def openai_routes(backend: Backend) -> APIRouter:
    router = APIRouter(prefix="/v1")

    async def answer(request: Request, kind: type[Asked], reply: type[Reply[Asked]]) -> Response:
        arrived = time.monotonic()
        try:
            return await read_request(
                request,
                kind,
                lambda body: reply(backend.serving(body.model), body, arrived),
                backend.takes_images,
            )
        except RequestError as error:
            return refusal(error)
        except EngineError as error:
            return error_response(503, str(error))

    @router.post("/chat/completions")
    async def chat_completions(request: Request) -> Response:
        return await answer(request, ChatRequest, ChatReply)

    @router.post("/completions")
    async def completions(request: Request) -> Response:
        return await answer(request, CompletionRequest, CompletionReply)

    def card(name: str) -> dict[str, str | int | None]:
        parent = None if name in backend.names else backend.name
        return model_card(name, backend.created, backend.dispatcher.capacity.max_model_len, parent)

    @router.get("/models")
    async def models() -> Response:
        return json_response({"object": "list", "data": list(map(card, backend.offered))})

    @router.get("/models/{id:path}")  # names on the Hub hold a slash
    async def model(id: str) -> Response:
        try:
            backend.check_model(id)
        except RequestError as error:
            return refusal(error)
        return json_response(card(id)) if id else await models()

    return router

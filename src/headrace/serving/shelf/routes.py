"""Hands each HTTP request to the routes of the model that it names."""

import asyncio
import time
from collections import deque
from contextlib import ExitStack
from operator import attrgetter

from fastapi import APIRouter, Request, Response
from starlette.types import Message, Receive, Scope, Send

from headrace.api.http import json_response, read_request, while_connected
from headrace.api.openai.routes import model_card
from headrace.api.openai.transcription_form import FORM_READ, TranscriptionForm, read_form
from headrace.api.refusing import refusal_at
from headrace.config.server import ServerConfig
from headrace.errors import RequestError
from headrace.serving.openapi import BODIES
from headrace.serving.shelf.model import Model
from headrace.serving.shelf.shelf import Shelf


def shelf_routes(shelf: Shelf, config: ServerConfig) -> APIRouter:
    router, created = APIRouter(), int(time.time())

    async def run_on_a_model() -> Response:
        return _Handover(shelf, config)

    for path, body in BODIES.items():
        if "model" in body.model_fields:
            router.post(path)(run_on_a_model)

    def card(model: Model, name: str) -> dict[str, str | int | None]:
        limits = model.loaded.backend.dispatcher.capacity if model.loaded else model.entry.engine
        parent = model.name if name in model.adapters else None
        return model_card(name, created, limits.max_model_len, parent) | {"status": model.status}

    @router.get("/v1/models")
    async def models() -> Response:
        cards = [card(each, name) for each in shelf.models for name in each.offered]
        return json_response({"object": "list", "data": cards})

    @router.get("/v1/models/{id:path}")
    async def model(id: str) -> Response:
        try:
            return json_response(card(shelf.find(id), id)) if id else await models()
        except RequestError as error:
            return refusal_at("/v1/models", error)

    return router


class _Handover(Response):
    """Reads the body to learn its model, and keeps that model loaded until the answer is sent."""

    def __init__(self, shelf: Shelf, config: ServerConfig) -> None:
        super().__init__()
        self._shelf, self._config = shelf, config

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        body = deque[Message]()

        async def record() -> Message:
            body.append(message := await receive())
            return message

        async def replay() -> Message:
            # `while_connected` alone listens for the client's leaving, and cancels the route.
            return body.popleft() if body else await asyncio.Future[Message]()

        async def answer(name: str | None) -> None:
            async with self._shelf.borrow(name) as loaded:
                await loaded.app(scope, replay, send)

        try:
            with ExitStack() as stack:
                if (kind := BODIES[scope["route"].path]) is TranscriptionForm:
                    request = Request(scope, receive)
                    form, file = await read_form(request, self._config.max_audio_bytes)
                    scope[FORM_READ], name = (form, stack.enter_context(file)), form.model
                else:  # as its own kind, so that nothing is loaded for a malformed request
                    name = await read_request(Request(scope, record), kind, attrgetter("model"))
                await while_connected(receive, answer(name))
        except RequestError as error:
            await refusal_at(scope["path"], error)(scope, receive, send)

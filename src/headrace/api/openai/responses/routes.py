"""Create, retrieve and delete a response."""

import time

from fastapi import APIRouter, Request, Response

from headrace.api.backend import Backend
from headrace.api.http import json_response, read_request
from headrace.api.openai.errors import error_response, refusal
from headrace.api.openai.responses.reply import ResponsesReply
from headrace.api.openai.responses.request import ResponsesRequest
from headrace.api.openai.responses.store import WHY_ABSENT, Store
from headrace.api.tenancy.visit import current_visit
from headrace.errors import EngineError, RequestError


def responses_routes(backend: Backend) -> APIRouter:
    router = APIRouter(prefix="/v1/responses")

    @router.post("")
    async def create_response(request: Request) -> Response:
        arrived = time.monotonic()
        try:
            return await read_request(
                request,
                ResponsesRequest,
                lambda body: ResponsesReply(backend, _store(), body, arrived),
                backend.takes_images,
            )
        except RequestError as error:
            return refusal(error)
        except EngineError as error:
            return error_response(503, str(error))

    return router


def stored_response_routes() -> APIRouter:
    router = APIRouter(prefix="/v1/responses")

    @router.get("/{response_id}")
    async def retrieve_response(request: Request, response_id: str) -> Response:
        if request.query_params.get("stream", "false").lower() != "false":
            message = "stream is not supported for a stored response. Leave it out."
            return error_response(400, message, "stream", "unsupported_parameter")
        if (stored := _store().get(response_id)) is None:
            return _absent(response_id)
        return Response(stored.response, media_type="application/json")

    @router.delete("/{response_id}")
    async def delete_response(response_id: str) -> Response:
        if not _store().delete(response_id):
            return _absent(response_id)
        return json_response({"id": response_id, "object": "response", "deleted": True})

    return router


def _store() -> Store:
    return current_visit().tenant.responses


def _absent(response_id: str) -> Response:
    message = f"The response {response_id!r} is not here. {WHY_ABSENT}"
    return error_response(404, message, "response_id", "response_not_found")

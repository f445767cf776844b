"""The routes of pooling models: OpenAI's embeddings, and the others in vLLM's shapes."""

import base64
import time
import uuid
from collections.abc import Callable, Iterable
from typing import Any, Generic, TypeVar

from fastapi import APIRouter, Request, Response
from msgspec import Raw
from msgspec.json import encode
from starlette.types import Receive, Scope, Send

from headrace.api.backend import Backend
from headrace.api.http import json_response, read_request, while_connected
from headrace.api.openai.errors import error_response, refusal
from headrace.api.openai.pooling_requests import (
    ClassifyRequest,
    EmbeddingRequest,
    PoolingFields,
    PoolingRequest,
    RerankRequest,
    ScoreRequest,
)
from headrace.api.tenancy.visit import current_visit
from headrace.api.threads import in_thread
from headrace.errors import EngineError, RequestError
from headrace.frontend.pooling.job import Floats, Result

Json = dict[str, Any]
Asked = TypeVar("Asked", bound=PoolingFields)
Writer = Callable[[Backend, Asked, list[Result]], Json]

FEW_NUMBERS = 2**14  # writing more would hold up the event loop


def _numbers(data: Floats, request: EmbeddingRequest) -> Raw:
    """Written at once, so that no long call keeps the interpreter from other threads."""
    if request.encoding_format == "base64":
        return Raw(b'"%b"' % base64.b64encode(data.astype("<f4", copy=False).tobytes()))
    if data.ndim > 1:
        return Raw(b"[%b]" % b",".join(encode(vector.tolist()) for vector in data))
    return Raw(encode(data.tolist()))


def _listed(entries: Iterable[Json]) -> Json:
    data = [{"index": index, **entry} for index, entry in enumerate(entries)]
    return {"object": "list", "created": int(time.time()), "data": data}


def embeddings(backend: Backend, request: EmbeddingRequest, results: list[Result]) -> Json:
    return _listed({"object": "embedding", "embedding": _numbers(r.data, request)} for r in results)


def pooling(backend: Backend, request: PoolingRequest, results: list[Result]) -> Json:
    return _listed(
        {"object": "pooling", "data": _numbers(r.data, request), "shape": r.data.shape}
        for r in results
    )


def classify(backend: Backend, request: ClassifyRequest, results: list[Result]) -> Json:
    labels = backend.dispatcher.pooling.recipe.labels
    return _listed(
        {"label": labels[r.data.argmax()], "probs": r.data.tolist(), "num_classes": len(labels)}
        for r in results
    )


def score(backend: Backend, request: ScoreRequest, results: list[Result]) -> Json:
    return _listed({"object": "score", "score": r.data.item()} for r in results)


def rerank(backend: Backend, request: RerankRequest, results: list[Result]) -> Json:
    scores, texts = [r.data.item() for r in results], request.texts
    order = sorted(range(len(scores)), key=lambda index: -scores[index])[: request.top_n or None]
    ranked: list[Json] = [{"index": index, "relevance_score": scores[index]} for index in order]
    for entry in ranked if request.return_documents else ():
        entry["document"] = {"text": texts[entry["index"]]}
    return {"results": ranked}


ROUTES: dict[str, tuple[type[PoolingFields], Writer[Any]]] = {
    "/v1/embeddings": (EmbeddingRequest, embeddings),
    "/pooling": (PoolingRequest, pooling),
    "/classify": (ClassifyRequest, classify),
    **dict.fromkeys(["/score", "/v1/score"], (ScoreRequest, score)),
    **dict.fromkeys(["/rerank", "/v1/rerank", "/v2/rerank"], (RerankRequest, rerank)),
}


class PoolingReply(Response, Generic[Asked]):
    """Checks a request as it is made, and runs it for as long as the client stays."""

    def __init__(
        self, backend: Backend, request: Asked, write: Writer[Asked], arrived: float
    ) -> None:
        super().__init__()
        self._backend, self._request, self._write, self._arrived = backend, request, write, arrived
        self._job = request.job(backend)
        current_visit().expect(len(self._job.inputs))

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        await while_connected(receive, self._answer(scope, receive, send))

    async def _answer(self, scope: Scope, receive: Receive, send: Send) -> None:
        try:
            results = await self._backend.pool(self._job, self._arrived)
        except EngineError as error:
            response = error_response(self._backend.status_of(error), str(error))
        else:
            few = sum(result.data.size for result in results) <= FEW_NUMBERS
            response = (
                self._whole(results) if few else await in_thread(lambda: self._whole(results))
            )
        await response(scope, receive, send)

    def _whole(self, results: list[Result]) -> Response:
        tokens = self._job.token_count
        head = {"id": f"pool-{uuid.uuid4().hex}", "model": self._backend.name}
        usage = {"usage": {"prompt_tokens": tokens, "total_tokens": tokens}}
        return json_response(head | self._write(self._backend, self._request, results) | usage)


def pooling_routes(backend: Backend) -> APIRouter:
    router = APIRouter()

    def add(path: str, kind: type[Asked], write: Writer[Asked]) -> None:
        @router.post(path, name=write.__name__)
        async def answer(request: Request) -> Response:
            arrived = time.monotonic()
            try:
                return await read_request(
                    request, kind, lambda body: PoolingReply(backend, body, write, arrived)
                )
            except RequestError as error:
                return refusal(error)
            except EngineError as error:
                return error_response(503, str(error))

    for path, (kind, write) in ROUTES.items():
        add(path, kind, write)
    return router

"""Passes requests to replicas, and to another if one fails before it has sent anything."""

import asyncio
import logging
from collections.abc import AsyncIterator, Iterable
from typing import Any

from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from prometheus_client.core import Metric
from prometheus_client.parser import text_string_to_metric_families
from prometheus_client.registry import Collector
from ray.exceptions import RayActorError
from starlette.requests import Request
from starlette.responses import Response, StreamingResponse

from headrace.api.faults import LARGEST_BODY_BYTES, body_too_large
from headrace.api.refusing import error_at, refusal_at
from headrace.config.server import ServerConfig
from headrace.serving.auth import OPEN_PATHS, refusal
from headrace.serving.cluster.affinity import affinity_of
from headrace.serving.cluster.model import Part
from headrace.serving.tenants import Tenants

logger = logging.getLogger(__name__)

PAUSES = (0, 0.1, 1, 10)  # seconds before each attempt; Serve finds a sick replica within the last
PASSED_ON = ("type", "asgi", "http_version", "method", "query_string", "headers")


class Ingress:
    def __init__(self, model: Any, key: str | None) -> None:
        self._model, self._tenants = model, Tenants(ServerConfig(api_key=key))

    async def __call__(self, request: Request) -> Response:
        path = request.scope["path"].removeprefix(request.scope.get("root_path", "")) or "/"
        scope = {name: request.scope[name] for name in PASSED_ON} | {"path": path}
        # Replicas check it too. Here it keeps a stranger from filling memory, or starting one.
        if path not in OPEN_PATHS and not self._tenants.visit(dict(request.headers.raw)):
            return refusal(path)
        if (request.method, path) == ("GET", "/metrics"):
            answers = await self._model.broadcast("whole_answer", scope).results_async()
            return Response(generate_latest(Gathered(answers)), media_type=CONTENT_TYPE_LATEST)
        body = bytearray()
        async for piece in request.stream():
            body += piece
            if len(body) > LARGEST_BODY_BYTES:
                return refusal_at(path, body_too_large())
        return await self._relay(scope, bytes(body))

    async def _relay(self, scope: dict[str, Any], body: bytes) -> Response:
        affinity = affinity_of(body)
        for attempt, pause in enumerate(PAUSES):
            await asyncio.sleep(pause)
            parts = self._model.options(stream=True).answer.remote(
                scope, body, affinity=None if attempt else affinity
            )
            try:
                first: Part = await anext(parts)
            except RayActorError as error:
                logger.warning("A replica was lost: %s", type(error).__name__)
                continue
            except asyncio.CancelledError:
                parts.cancel()
                raise
            if first.status != 503 or attempt == len(PAUSES) - 1 or scope["method"] != "POST":
                response = StreamingResponse(_bodies(first, parts), first.status)
                response.raw_headers = list(first.headers)
                return response
        return error_at(scope["path"], 503, f"{len(PAUSES)} replicas failed under this request.")


class Gathered(Collector):
    """The metrics of all replicas, told apart by a label."""

    def __init__(self, answers: list[tuple[str, Part]]) -> None:
        self._families: dict[str, Metric] = {}
        for replica, part in answers:
            for family in text_string_to_metric_families(part.body.decode()):
                samples, family.samples = family.samples, []
                self._families.setdefault(family.name, family).samples += [
                    each._replace(labels=each.labels | {"ray_replica": replica}) for each in samples
                ]

    def collect(self) -> Iterable[Metric]:
        return self._families.values()


async def _bodies(first: Part, rest: Any) -> AsyncIterator[bytes]:
    """If the replica dies now, the error cuts the connection, so that no answer looks whole."""
    try:
        yield first.body
        async for part in rest:
            yield part.body
    finally:
        rest.cancel()

"""The web application: every route that the server has, behind its key."""

from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager
from functools import cache

from fastapi import APIRouter, FastAPI, Request, Response
from prometheus_client import CONTENT_TYPE_LATEST
from starlette.exceptions import HTTPException
from starlette.middleware.cors import CORSMiddleware
from starlette.requests import ClientDisconnect

from headrace.api.anthropic.routes import anthropic_routes
from headrace.api.backend import Backend
from headrace.api.http import json_response
from headrace.api.openai.lora import load_modules, lora_routes
from headrace.api.openai.pooling import pooling_routes
from headrace.api.openai.responses.routes import responses_routes, stored_response_routes
from headrace.api.openai.routes import openai_routes
from headrace.api.openai.tokenizing import tokenizer_routes
from headrace.api.openai.transcriptions import transcription_routes
from headrace.api.refusing import error_at
from headrace.config.server import ServerConfig
from headrace.frontend.streams import Streams
from headrace.serving.auth import Guard
from headrace.serving.cors import cors_options
from headrace.serving.monitoring.identity import Identify
from headrace.serving.monitoring.monitor import Monitor
from headrace.serving.openapi import openapi_document
from headrace.serving.page import AskForKey, page_routes
from headrace.serving.probes import Door, Probes
from headrace.serving.tenants import Tenants


def build_app(config: ServerConfig, streams: Streams, tenants: Tenants | None = None) -> FastAPI:
    tenants = tenants or Tenants(config)
    dispatcher = streams.dispatcher
    names = config.served_model_name or (dispatcher.config.model,)
    monitor = Monitor(config)
    metrics = monitor.watch(names[0], dispatcher)
    backend = Backend(names, streams, metrics.observe)
    metrics.adapters = backend.adapters
    load_modules(backend, config.lora_modules)
    probes = Probes(lambda: dispatcher.engine.outage)
    routes = model_routes(backend, config)
    # It watches from the start, so that an engine which dies while idle is noticed too.
    app = surround(routes, config, tenants, monitor, probes, lambda: streams.watch())
    app.state.backend = backend
    return app


def model_routes(backend: Backend, config: ServerConfig) -> APIRouter:
    """A route keeps nothing of the model but `backend`, which may be a weak proxy."""
    router = APIRouter()
    router.include_router(openai_routes(backend))
    router.include_router(responses_routes(backend))
    router.include_router(anthropic_routes(backend))
    router.include_router(tokenizer_routes(backend))
    router.include_router(pooling_routes(backend))
    router.include_router(transcription_routes(backend, config))
    if config.allowed_lora_path:
        router.include_router(lora_routes(backend, config.allowed_lora_path))
    return router


def surround(
    routes: APIRouter,
    config: ServerConfig,
    tenants: Tenants,
    monitor: Monitor,
    probes: Probes,
    begin: Callable[[], None],
) -> FastAPI:
    """Adds what spans all models. `begin` is called on the event loop, before any request."""

    @asynccontextmanager
    async def lifespan(app: FastAPI) -> AsyncIterator[None]:
        begin()
        yield
        monitor.close()

    # FastAPI's own document would bring docs pages, whose scripts come from a CDN.
    app = FastAPI(lifespan=lifespan, openapi_url=None)
    app.state.probes = probes
    app.include_router(page_routes())
    app.include_router(routes)
    app.include_router(stored_response_routes())
    app.include_router(probes.routes())
    app.include_router(tenants.routes())
    app.add_middleware(Guard, tenants=tenants)
    app.add_middleware(Door, probes=probes)
    if tenants.keyed:
        app.add_middleware(AskForKey)
    if cors := cors_options(config):  # outside the guard: a preflight carries no key
        app.add_middleware(CORSMiddleware, **cors)
    app.add_middleware(Identify, answered=monitor.answered)  # the last one added is the outermost

    @app.get("/metrics")
    async def scrape() -> Response:
        return Response(monitor.scrape(), media_type=CONTENT_TYPE_LATEST)

    # Written when it is first asked for, so that it costs the start nothing.
    document = cache(lambda: openapi_document(app, keyed=tenants.keyed))

    @app.get("/openapi.json")
    async def openapi() -> Response:
        return json_response(document())

    @app.exception_handler(HTTPException)
    async def no_such_route(request: Request, error: HTTPException) -> Response:
        message = f"{error.detail}: {request.method} {request.scope['path']}"
        return error_at(request.scope["path"], error.status_code, message, error.headers)

    @app.exception_handler(ClientDisconnect)
    async def left_in_mid_request(request: Request, error: ClientDisconnect) -> Response:
        return Response(status_code=400)  # read by nobody, but it keeps a traceback out of the log

    return app

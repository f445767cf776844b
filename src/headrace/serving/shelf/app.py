"""The web application of a server with several models."""

import weakref
from collections.abc import Sequence

from fastapi import FastAPI

from headrace.api.backend import Backend
from headrace.api.openai.lora import load_modules
from headrace.config.catalog import Entry
from headrace.config.server import ServerConfig
from headrace.frontend.dispatcher import SERVER_RESTARTS, Dispatcher
from headrace.frontend.streams import Streams
from headrace.serving.app import model_routes, surround
from headrace.serving.monitoring.monitor import Monitor
from headrace.serving.probes import Probes
from headrace.serving.shelf.inspection import check_entries, check_files
from headrace.serving.shelf.model import Loaded, Model
from headrace.serving.shelf.routes import shelf_routes
from headrace.serving.shelf.shelf import Shelf
from headrace.serving.tenants import Tenants


def build_shelf(
    config: ServerConfig, entries: Sequence[Entry], tenants: Tenants
) -> tuple[FastAPI, Shelf]:
    check_entries(entries)
    monitor = Monitor(config)
    metrics = {entry.names[0]: monitor.watch(entry.names[0], None) for entry in entries}

    def load(entry: Entry) -> Loaded:
        streams = Streams(Dispatcher(entry.engine, SERVER_RESTARTS))
        try:
            backend = Backend(entry.names, streams, metrics[entry.names[0]].observe)
            load_modules(backend, entry.server.lora_modules)
            app = FastAPI(openapi_url=None)
            # FastAPI's caches keep every route's function, and would keep its tokenizer with it.
            app.include_router(model_routes(weakref.proxy(backend), entry.server))
        except BaseException:
            streams.close()
            raise
        return Loaded(streams, backend, app)

    def changed(model: Model) -> None:
        backend = model.loaded.backend if model.loaded else None
        watched = monitor.watch(model.name, backend.dispatcher if backend else None)
        watched.adapters = backend.adapters if backend else {}

    shelf = Shelf(entries, check_files, load, changed)
    probes = Probes(lambda: shelf.outage, lambda: shelf.unready)
    app = surround(shelf_routes(shelf, config), config, tenants, monitor, probes, shelf.watch)
    app.state.backend = shelf
    return app, shelf

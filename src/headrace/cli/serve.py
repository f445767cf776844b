"""`headrace serve`."""

import signal
import sys
import threading
from collections.abc import Sequence
from contextlib import ExitStack, closing, suppress
from dataclasses import dataclass
from importlib import import_module
from typing import Annotated

import tyro

from headrace.cli.flags import Parsed, checked, parse_with_models
from headrace.config.catalog import CATALOG_SETTINGS, ENTRY_KINDS, read_catalog
from headrace.config.engine import EngineConfig
from headrace.config.keys import read_tenants, with_key_from_environment
from headrace.config.server import ServerConfig
from headrace.errors import StartupError
from headrace.log import configure_logging
from headrace.serving.cors import cors_options
from headrace.serving.listener import listen, reserve_for_grpc
from headrace.serving.monitoring.otlp import find_exporter
from headrace.serving.tls import check_tls

NAMES_FLAG = "--served-model-name"


@dataclass(frozen=True, kw_only=True)
class Engine(EngineConfig):
    """Which model to run, and how."""

    model: Annotated[tyro.conf.Positional[str], tyro.conf.arg(metavar="MODEL")]
    """A model name on the Hugging Face Hub, or a folder."""


@dataclass(frozen=True)
class Flags:
    """Serve a model over OpenAI's and Anthropic's APIs, and gRPC."""

    server: ServerConfig
    engine: Engine


def _parse(arguments: Sequence[str]) -> Parsed[Flags]:
    try:
        return parse_with_models("serve", Flags, arguments, ENTRY_KINDS)
    except SystemExit as stop:
        named = any(word.replace("_", "-").startswith(NAMES_FLAG) for word in arguments)
        if stop.code and named and arguments[0].startswith("-"):
            hint = f"{NAMES_FLAG} takes every word up to the next flag, so put MODEL before it."
            print(hint, file=sys.stderr)
        raise


def _import_the_server() -> None:
    import_module("headrace.serving.app")
    import_module("headrace.serving.server")


def run(arguments: Sequence[str]) -> None:
    flags, models = _parse(arguments)
    server, engine = checked(ServerConfig, flags.server), checked(EngineConfig, flags.engine)
    server = with_key_from_environment(server)
    entries = read_catalog(server, engine, models) if models else None
    for name in CATALOG_SETTINGS:
        if not entries and getattr(server, name) != getattr(ServerConfig, name):
            raise StartupError(f"{name} is for the list of models in a --config file.")
    if server.otlp_traces_endpoint:
        find_exporter(server.otlp_traces_endpoint)  # or its fault would wait for the model
    keys = read_tenants(server.keys_file, server.api_key)
    check_tls(server)
    cors_options(server)  # a fault in any of these is better found before the model loads
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # unwinds a load that is under way
    with (
        suppress(KeyboardInterrupt),
        listen(server.host, server.port) as listener,
        reserve_for_grpc(server.host, server.grpc_port) as grpc_port,
        ExitStack() as stack,
    ):
        if entries:
            from headrace.serving.server import Server
            from headrace.serving.shelf.app import build_shelf
            from headrace.serving.tenants import Tenants

            configure_logging(engine.log_level, engine.log_format)
            app, shelf = build_shelf(server, entries, tenants := Tenants(server, keys))
            with closing(shelf):
                Server(server, app, shelf, tenants).run_on(listener, grpc_port)
            return

        from headrace.frontend.dispatcher import SERVER_RESTARTS, Dispatcher
        from headrace.frontend.streams import Streams

        # The engine takes seconds to import torch, in which this process would only wait.
        importing = threading.Thread(target=_import_the_server)
        importing.start()
        # A failed start waits for it too, because some modules refuse to load during the exit.
        stack.callback(importing.join)
        with closing(Streams(Dispatcher(engine, SERVER_RESTARTS))) as streams:
            importing.join()
            from headrace.serving.app import build_app
            from headrace.serving.server import Server
            from headrace.serving.tenants import Tenants

            app = build_app(server, streams, tenants := Tenants(server, keys))
            Server(server, app, streams, tenants).run_on(listener, grpc_port)

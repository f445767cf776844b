"""Where traces go. It imports next to nothing, so that it can be checked before a model loads."""

import os
from importlib.util import find_spec
from urllib.parse import urlsplit

from headrace.errors import StartupError

PROTOCOL_VARIABLES = ("OTEL_EXPORTER_OTLP_TRACES_PROTOCOL", "OTEL_EXPORTER_OTLP_PROTOCOL")
EXPORTERS = {
    "grpc": "opentelemetry.exporter.otlp.proto.grpc",
    "http/protobuf": "opentelemetry.exporter.otlp.proto.http",
}


def find_exporter(endpoint: str) -> str:
    """The module that sends spans to `endpoint`. Raises `StartupError` if none can."""
    variable = next(filter(os.environ.get, PROTOCOL_VARIABLES), None)
    try:
        url = urlsplit(endpoint if "://" in endpoint else f"//{endpoint}")
        sound = url.hostname and url.port != 0 and url.scheme in ("", "grpc", "http", "https")
    except ValueError:
        sound = False
    if not sound:
        raise StartupError("otlp_traces_endpoint is not a URL such as http://localhost:4317.")
    protocol = "http/protobuf" if url.path.strip("/") else "grpc"  # which has no paths
    if variable and (protocol := os.environ[variable]) not in EXPORTERS:
        raise StartupError(f"{variable} is {protocol!r}. It may be grpc or http/protobuf.")
    if protocol != "grpc" and not url.scheme.startswith("http"):
        raise StartupError(f"For {protocol}, otlp_traces_endpoint must begin with http or https.")
    try:
        installed = find_spec("opentelemetry.sdk") and find_spec(EXPORTERS[protocol])
    except ModuleNotFoundError:
        installed = None
    if not installed:
        raise StartupError(
            "otlp_traces_endpoint needs the otel extra: run `pip install '.[otel]'` in "
            "Headrace's folder."
        )
    return f"{EXPORTERS[protocol]}.trace_exporter"

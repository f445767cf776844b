"""The settings of the server. Each is a flag of `headrace serve`."""

from dataclasses import dataclass, field
from typing import Annotated

from msgspec import Meta

Text = Annotated[str, Meta(min_length=1)]


@dataclass(frozen=True, kw_only=True)
class ServerConfig:
    """Where to listen, and whom to answer."""

    host: Text = "127.0.0.1"
    """The address to listen on. 0.0.0.0 lets other machines in."""
    port: Annotated[int, Meta(ge=0, le=65535)] = 8000
    """The port to listen on. 0 takes a free one, which the log names."""
    grpc_port: Annotated[int, Meta(ge=0, le=65535)] | None = None
    """Serve gRPC too, on this port. 0 takes a free one. It needs the grpc extra."""
    api_key: Text | None = field(default=None, repr=False)
    """The key for all routes but /health and /ready. Default: $HEADRACE_API_KEY, or none."""
    keys_file: Text | None = None
    """A YAML file of tenants, with their keys, models and quotas."""
    ssl_certfile: Text | None = None
    """A PEM certificate chain, with which HTTP and gRPC are served over TLS."""
    ssl_keyfile: Text | None = None
    """Its private key, unless that is in the same file."""
    ssl_ca_certs: Text | None = None
    """The authorities that sign clients' certificates."""
    ssl_cert_reqs: Annotated[int, Meta(ge=0, le=2)] = 0
    """Whether a client shows a certificate: 0 for no, 1 if it has one, 2 always."""
    allowed_origins: tuple[Text, ...] = ()
    """The origins whose web pages may call the server, or * for all."""
    allowed_methods: tuple[Text, ...] = ("*",)
    """The methods that those pages may use."""
    allowed_headers: tuple[Text, ...] = ("*",)
    """The headers that those pages may send."""
    allow_credentials: bool = False
    """Those pages may send cookies."""
    max_num_queued_reqs: Annotated[int, Meta(ge=1)] = 2**16
    """The most answers that wait or run. Further requests get a 503."""
    max_queued_body_bytes: Annotated[int, Meta(ge=1)] = 2**31
    """The same for the size of all open requests' bodies."""
    max_queued_audio_bytes: Annotated[int, Meta(ge=1)] = 2**34
    """The same for the size of all uploaded recordings."""
    request_timeout: Annotated[float, Meta(gt=0, le=2**31)] | None = None
    """Seconds from a request's arrival, after which it is ended. Default: never."""
    client_timeout: Annotated[float, Meta(gt=0, le=2**31)] = 300
    """Seconds for which a client may stall in sending its request, or in reading its answer."""
    shutdown_timeout: Annotated[float, Meta(ge=0, le=2**31)] = 25
    """Seconds that open requests have to finish after SIGTERM."""
    enable_log_requests: bool = False
    """Log each request that ends or is refused: its id, counts and times, but no text."""
    otlp_traces_endpoint: Text | None = field(default=None, repr=False)
    """An OpenTelemetry collector to send a span to for each request. It needs the otel extra."""
    responses_store_bytes: Annotated[int, Meta(ge=0)] = 2**28
    """The memory for stored responses of the Responses API. 0 stores none."""
    max_audio_bytes: Annotated[int, Meta(ge=1)] = 2**30
    """The largest recording that may be uploaded. It is kept on disk while it is transcribed."""
    max_audio_seconds: Annotated[int, Meta(ge=1)] = 43_200
    """The longest recording that is transcribed."""
    served_model_name: tuple[Text, ...] = ()
    """The model's names in the API, of which answers carry the first. Default: MODEL."""
    lora_modules: tuple[Text, ...] = ()
    """LoRA adapters that requests may name as their model, each as NAME=PATH."""
    allowed_lora_path: Text | None = None
    """A folder from which admins may load LoRA adapters, and so unload any. Default: none."""
    memory_budget_bytes: Annotated[int, Meta(ge=1)] | None = None
    """The device memory that the models of a config file share."""
    model_idle_timeout: Annotated[float, Meta(ge=0, le=2**31)] = 900
    """Seconds without a request, after which one of those models is stopped. 0 means never."""
    model_wait_timeout: Annotated[float, Meta(gt=0, le=2**31)] = 300
    """Seconds that a request waits for one of those models to find room and load."""

"""Replicas on a Ray cluster, as a Ray Serve application. Only `build_app` is public."""

from collections.abc import Mapping
from dataclasses import dataclass, field, fields
from typing import Any

from headrace.config.catalog import CATALOG_SETTINGS
from headrace.config.checking import build_settings, refuse_unknown
from headrace.config.engine import EngineConfig
from headrace.config.keys import with_key_from_environment
from headrace.config.server import ServerConfig
from headrace.errors import StartupError

SERVE_LISTENS = "Ray Serve's proxies do the listening, over HTTP, as its http_options say"
NOT_ON_A_CLUSTER = {
    "host": SERVE_LISTENS,
    "port": SERVE_LISTENS,
    "grpc_port": SERVE_LISTENS,
    **dict.fromkeys(
        ["ssl_certfile", "ssl_keyfile", "ssl_ca_certs", "ssl_cert_reqs"], SERVE_LISTENS
    ),
    "allowed_origins": SERVE_LISTENS,
    "keys_file": "each replica would count quotas and usage by itself",
    **dict.fromkeys(CATALOG_SETTINGS, "an application has one model"),
    "device_ids": "Ray chooses the devices",
    "responses_store_bytes": "one replica cannot read what another has stored",
    "allowed_lora_path": "a load would reach only one replica, so name adapters in lora_modules",
}


@dataclass(frozen=True, kw_only=True)
class Scale:
    autoscaling_config: dict[str, Any] = field(default_factory=dict)


def build_app(args: Mapping[str, Any]) -> Any:
    """`args` are the settings of `headrace serve`, and Ray Serve's `autoscaling_config`."""
    engine, server, scale = _read(args)
    try:
        from headrace.serving.cluster.deployments import bind
    except ImportError as error:
        raise StartupError(
            f"This needs Ray ({error}). In Headrace's folder, run: pip install '.[ray]'"
        ) from None
    return bind(engine, with_key_from_environment(server), scale.autoscaling_config)


def _read(args: Mapping[str, Any]) -> list[Any]:
    kinds: list[Any] = [EngineConfig, ServerConfig, Scale]
    owners = {each.name: kind for kind in kinds for each in fields(kind)}
    refuse_unknown(args, owners, "setting")
    for name in NOT_ON_A_CLUSTER.keys() & args:
        raise StartupError(f"{name} cannot be set on a cluster: {NOT_ON_A_CLUSTER[name]}.")
    if "model" not in args:
        raise StartupError("The application needs the argument model.")
    given = {**args, "responses_store_bytes": 0}
    return [
        build_settings(kind, {name: value for name, value in given.items() if owners[name] is kind})
        for kind in kinds
    ]

"""One certificate for HTTP and gRPC."""

import ssl
from pathlib import Path
from typing import Any

from headrace.config.server import ServerConfig
from headrace.errors import StartupError

FILES = ("ssl_certfile", "ssl_keyfile", "ssl_ca_certs")


def check_tls(config: ServerConfig) -> None:
    given = [name for name in (*FILES, "ssl_cert_reqs") if getattr(config, name)]
    if not given:
        return
    if not config.ssl_certfile:
        raise StartupError(f"{given[0]} needs ssl_certfile.")
    if bool(config.ssl_cert_reqs) != bool(config.ssl_ca_certs):
        raise StartupError("To check clients, set both ssl_ca_certs and ssl_cert_reqs.")
    for name in FILES:
        try:
            _read(getattr(config, name))
        except OSError as error:
            raise StartupError(f"{name} {error.filename}: {error.strerror}.") from None
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    problem = "ssl_certfile and ssl_keyfile must be a PEM certificate and its unencrypted key."
    try:
        context.load_cert_chain(config.ssl_certfile, config.ssl_keyfile, password="")
        if config.ssl_ca_certs:
            problem = "ssl_ca_certs must hold PEM certificates."
            context.load_verify_locations(config.ssl_ca_certs)
    except ssl.SSLError:
        raise StartupError(problem) from None


def uvicorn_options(config: ServerConfig) -> dict[str, Any]:
    return {name: getattr(config, name) for name in (*FILES, "ssl_cert_reqs")}


def grpc_credentials(config: ServerConfig) -> Any:
    import grpc

    if not config.ssl_certfile:
        return None
    pair = _read(config.ssl_keyfile or config.ssl_certfile), _read(config.ssl_certfile)
    required = config.ssl_cert_reqs == ssl.CERT_REQUIRED
    return grpc.ssl_server_credentials([pair], _read(config.ssl_ca_certs), required)


def _read(path: str | None) -> bytes | None:
    return Path(path).read_bytes() if path else None

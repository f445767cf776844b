"""Which web pages may call the server."""

import re
from typing import Any

import msgspec

from headrace.config.server import ServerConfig
from headrace.errors import StartupError


def cors_options(config: ServerConfig) -> dict[str, Any] | None:
    """For Starlette's middleware, or None if no page of another origin may."""
    if not (origins := _listed(config, "allowed_origins")):
        return None
    for origin in origins:
        if not re.fullmatch(r"\*|null|[a-z][a-z0-9+.-]*://[^/*\s]+", origin):
            raise StartupError(
                f"allowed_origins holds {origin!r}. Give *, or a scheme and a host with no path, "
                "such as https://app.example.com."
            )
    return {
        "allow_origins": origins,
        "allow_methods": _listed(config, "allowed_methods"),
        "allow_headers": _listed(config, "allowed_headers"),
        "allow_credentials": config.allow_credentials,
        "expose_headers": ["Retry-After", "X-Request-Id"],
    }


def _listed(config: ServerConfig, name: str) -> list[str]:
    """vLLM takes each of these as one JSON list."""
    words = list(getattr(config, name))
    if len(words) != 1 or not words[0].startswith("["):
        return words
    try:
        return msgspec.json.decode(words[0], type=list[str])
    except msgspec.DecodeError:
        raise StartupError(f"{name} is {words[0]}, which is not a JSON list of strings.") from None

"""The keys file: who may use a server, and how much of it. It is a stored format."""

import hashlib
import os
import re
from dataclasses import replace
from typing import Annotated

from msgspec import Meta, Struct

from headrace.config.server import ServerConfig
from headrace.errors import StartupError

VERSION = "1"
HASHED = "sha256:"
OPERATOR = "default"  # the tenant whose key is `api_key`
# The second is read so that a server that has moved from vLLM does not come up unguarded.
KEY_VARIABLES = "HEADRACE_API_KEY", "VLLM_API_KEY"

Positive = Annotated[int, Meta(ge=1, le=2**53)]


class TenantSettings(Struct, frozen=True, kw_only=True):
    name: str
    keys: tuple[str, ...]
    admin: bool = False
    models: tuple[str, ...] = ("*",)
    weight: Annotated[int, Meta(ge=1, le=1000)] = 1
    max_concurrent_requests: Positive | None = None
    requests_per_minute: Positive | None = None
    tokens_per_minute: Positive | None = None
    tokens_per_day: Positive | None = None


class KeysFile(Struct, frozen=True):
    version: int
    tenants: Annotated[tuple[TenantSettings, ...], Meta(min_length=1)]


def digest(key: bytes) -> bytes:
    return hashlib.sha256(key).digest()


def with_key_from_environment(server: ServerConfig) -> ServerConfig:
    """Unlike a flag, a variable does not show in the list of processes. The setting wins."""
    name = next(filter(os.environ.__contains__, KEY_VARIABLES), None)
    if server.api_key or name is None:
        return server
    if not (key := os.environ[name].strip()):  # a secret made from a file ends in a line break
        raise StartupError(f"{name} is empty. Give it a key, or unset it to serve with none.")
    return replace(server, api_key=key)


def read_tenants(keys_file: str | None, api_key: str | None) -> dict[bytes, TenantSettings]:
    """By the digest of each key. No message quotes a key."""
    found: dict[bytes, TenantSettings] = {}
    if api_key:
        name = OPERATOR if keys_file else ""
        found[digest(os.fsencode(api_key))] = TenantSettings(name=name, keys=(), admin=True)
    if not keys_file:
        return found
    from headrace.config.document import Document  # YAML would slow every other start

    document = Document(keys_file, "keys_file")
    if document.text_of("version") not in (None, VERSION):
        raise document.fault(["version"], f"this release reads only version {VERSION}")
    for index, tenant in enumerate(document.read(KeysFile).tenants):
        if not re.fullmatch(r"[\w.@-]{1,64}", tenant.name):
            problem = "a name is made of 1 to 64 letters, digits and _.@-, with no spaces"
            raise document.fault(["tenants", index, "name"], problem)
        if any(tenant.name == other.name for other in found.values()):
            raise document.fault(["tenants", index, "name"], f"the name {tenant.name} is taken")
        if not tenant.keys:
            raise document.fault(["tenants", index, "keys"], "a tenant needs at least one key")
        for number, key in enumerate(tenant.keys):
            try:
                if (each := _digest_of(key)) in found:
                    raise ValueError(f"this key is also one of {found[each].name}'s")
            except ValueError as error:
                raise document.fault(["tenants", index, "keys", number], str(error)) from None
            found[each] = tenant
    return found


def _digest_of(key: str) -> bytes:
    if key.lower().startswith(HASHED):
        if not re.fullmatch(r"[0-9a-fA-F]{64}", key := key[len(HASHED) :]):
            raise ValueError(f"{HASHED} must be followed by 64 hexadecimal digits")
        return bytes.fromhex(key)
    if not re.fullmatch(r"[!-~]+", key):  # as when an editor has made its quotes curly
        raise ValueError("a key is made of ASCII letters, digits and punctuation, with no spaces")
    return digest(key.encode())

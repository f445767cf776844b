"""A server's tenants and its bounded queue. One of these serves all its models and APIs."""

from collections.abc import Mapping
from dataclasses import asdict

from fastapi import APIRouter, Response

from headrace.api.http import json_response
from headrace.api.tenancy.tenant import Tenant
from headrace.api.tenancy.visit import ANYONE, Limits, Room, Visit, current_visit
from headrace.config.keys import TenantSettings, digest, read_tenants
from headrace.config.server import ServerConfig


class Tenants:
    def __init__(
        self,
        config: ServerConfig,
        keys: Mapping[bytes, TenantSettings] | None = None,
        bounded: bool = True,
    ) -> None:
        """`keys` may be read beforehand, so that a fault is found before a model loads."""
        keys = read_tenants(config.keys_file, config.api_key) if keys is None else keys
        everyone = {each.name: each for each in keys.values()} or {"": ANYONE}
        weights = sum(each.weight for each in everyone.values())
        self.by_name = {
            name: Tenant(each, each.weight / weights, config.responses_store_bytes)
            for name, each in everyone.items()
        }
        # The time that a look-up takes tells something of a digest, and so nothing of a key.
        self._by_digest = {key: self.by_name[each.name] for key, each in keys.items()}
        self._limits = _limits(config) if bounded else Limits()

    @property
    def keyed(self) -> bool:
        return bool(self._by_digest)

    @property
    def idle(self) -> bool:
        """A request is open from its admission on, in any API, before an engine knows of it."""
        return not any(tenant.usage.open_requests for tenant in self.by_name.values())

    def visit(self, headers: Mapping[bytes, bytes]) -> Visit | None:
        """None if the key is missing or wrong."""
        if not self.keyed:
            return Visit(self.by_name[""], self._limits)
        scheme, _, token = headers.get(b"authorization", b"").partition(b" ")
        # Anthropic's clients may send both headers, and have the right key in only one.
        for key in headers.get(b"x-api-key"), token if scheme.lower() == b"bearer" else None:
            if key and (tenant := self._by_digest.get(digest(key))):
                return Visit(tenant, self._limits)
        return None

    def routes(self) -> APIRouter:
        router = APIRouter()

        @router.get("/usage")
        async def usage() -> Response:
            return json_response(_report(current_visit().tenant))

        @router.get("/admin/usage")
        async def usage_of_all() -> Response:
            return json_response({"tenants": list(map(_report, self.by_name.values()))})

        return router


def _limits(config: ServerConfig) -> Limits:
    names = "max_num_queued_reqs", "max_queued_body_bytes", "max_queued_audio_bytes"
    answers, bodies, audio = (Room(name, getattr(config, name)) for name in names)
    return Limits(answers, bodies, audio, config.client_timeout, config.request_timeout)


def _report(tenant: Tenant) -> dict[str, object]:
    return {"name": tenant.name, **asdict(tenant.usage)}

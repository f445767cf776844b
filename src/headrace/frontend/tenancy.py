"""What keeps one tenant's work apart from another's, below the APIs."""

from contextvars import ContextVar

from msgspec.structs import replace

from headrace.protocol.request import Request

tenant_name = ContextVar("tenant_name", default="")
"""Whom the running task works for. It is empty on a server with no keys file."""


def owned(request: Request, tenant: str, weight: int) -> Request:
    """Every cache follows the salt. No name holds a slash, so no client can write another's."""
    salt = f"{tenant}/{request.cache_salt}"
    return replace(request, tenant=tenant, weight=weight, cache_salt=salt)

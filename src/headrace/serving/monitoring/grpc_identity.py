"""Request ids and trace headers, from a call's metadata."""

from collections.abc import Awaitable, Callable
from typing import Any

import grpc

from headrace.serving.monitoring.identity import identify


def headers_of(call: Any) -> dict[bytes, bytes]:
    """Its text metadata, in the form of HTTP's headers."""
    return {
        name.encode(): value.encode(errors="replace")
        for name, value in call.invocation_metadata
        if isinstance(value, str)
    }


class IdentifyCall(grpc.aio.ServerInterceptor):  # type: ignore[misc]
    """It runs in the task that goes on to handle the call."""

    async def intercept_service(
        self, continuation: Callable[[Any], Awaitable[Any]], call: Any
    ) -> Any:
        identify(headers_of(call).items())
        return await continuation(call)

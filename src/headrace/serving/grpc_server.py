"""Serves gRPC beside HTTP, on the same event loop and behind the same key."""

import logging
import socket
from collections.abc import Awaitable, Callable
from typing import Any

import grpc
from grpc_health.v1 import health, health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha import reflection

from headrace.api.backend import Lender
from headrace.api.faults import LARGEST_BODY_BYTES
from headrace.api.grpc.schema import inference_service
from headrace.api.grpc.service import Inference
from headrace.errors import StartupError
from headrace.serving.listener import address_of
from headrace.serving.monitoring.grpc_identity import IdentifyCall, headers_of
from headrace.serving.probes import DRAINING, Probes
from headrace.serving.tenants import Tenants

logger = logging.getLogger(__name__)

OPTIONS = [
    ("grpc.so_reuseport", 0),  # or a second server could take the port too, and half of the calls
    ("grpc.max_receive_message_length", LARGEST_BODY_BYTES),  # a long context outgrows the usual
]


class GrpcServer:
    """Make it on the loop that is to run it."""

    def __init__(self, models: Lender, tenants: Tenants, probes: Probes) -> None:
        guards = [IdentifyCall(), RequireKey(tenants), Draining(probes)]
        self._probes = probes
        self._serving: bool | None = None
        handlers = [Inference(models).handler()]
        self._server = grpc.aio.server(handlers=handlers, interceptors=guards, options=OPTIONS)
        self._health, self._name = health.aio.HealthServicer(), inference_service().full_name
        health_pb2_grpc.add_HealthServicer_to_server(self._health, self._server)
        services = [self._name, health.SERVICE_NAME, reflection.SERVICE_NAME]
        reflection.enable_server_reflection(services, self._server)

    async def start(self, reserved: socket.socket, credentials: Any = None) -> None:
        """gRPC cannot adopt a socket, so the one that has kept its port gives way here."""
        address = address_of(reserved)
        reserved.close()
        try:
            if credentials:
                self._server.add_secure_port(address, credentials)
            else:
                self._server.add_insecure_port(address)
        except RuntimeError:
            raise StartupError(f"Cannot listen on {address}. Give another --grpc-port.") from None
        await self.follow_readiness()
        await self._server.start()
        logger.info("Serving gRPC on %s", address)

    async def follow_readiness(self) -> None:
        """Have the health service say what /ready says, of the server and of its one service."""
        if (serving := not self._probes.unready) != self._serving:
            self._serving, statuses = serving, health_pb2.HealthCheckResponse
            for name in health.OVERALL_HEALTH, self._name:
                await self._health.set(name, statuses.SERVING if serving else statuses.NOT_SERVING)

    async def stop(self, grace_seconds: float) -> None:
        await self._health.enter_graceful_shutdown()
        await self._server.stop(grace_seconds)


class RequireKey(grpc.aio.ServerInterceptor):  # type: ignore[misc]
    """Guards every service but health, so a new one cannot be forgotten."""

    def __init__(self, tenants: Tenants) -> None:
        self._tenants = tenants

    async def intercept_service(
        self, continuation: Callable[[Any], Awaitable[Any]], call: Any
    ) -> Any:
        if visit := self._tenants.visit(headers_of(call)):
            visit.make_current()  # this task goes on to handle the call
        if visit or call.method.startswith(f"/{health.SERVICE_NAME}/"):
            return await continuation(call)
        return grpc.stream_stream_rpc_method_handler(_refuse)  # which fits a call of any kind


class Draining(grpc.aio.ServerInterceptor):  # type: ignore[misc]
    """Turns away new work once the server drains."""

    def __init__(self, probes: Probes) -> None:
        self._probes, self._service = probes, f"/{inference_service().full_name}/"

    async def intercept_service(
        self, continuation: Callable[[Any], Awaitable[Any]], call: Any
    ) -> Any:
        is_work = call.method.startswith(self._service) and not call.method.endswith("/Abort")
        if is_work and self._probes.draining:
            return grpc.stream_stream_rpc_method_handler(_turn_away)
        return await continuation(call)


async def _turn_away(requests: Any, context: Any) -> None:
    await context.abort(grpc.StatusCode.UNAVAILABLE, DRAINING)


async def _refuse(requests: Any, context: Any) -> None:
    await context.abort(
        grpc.StatusCode.UNAUTHENTICATED,
        "The API key is missing or wrong. It goes in the metadata, as authorization: Bearer KEY.",
    )

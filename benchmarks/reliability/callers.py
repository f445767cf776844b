"""Clients that behave, that read slowly, and that leave."""

import asyncio
import http.client
import io
import json
import random
import socket
import struct
from contextlib import closing
from types import SimpleNamespace
from typing import Any

import aiohttp
from reliability.answers import judge, require
from reliability.traffic import Call

WINDOW_BYTES = 2048  # of a slow reader, so that the server's own buffers fill
SLOW_READS = 12
GRPC_STATUSES = {"INVALID_ARGUMENT": 400, "NOT_FOUND": 404}


def encoded(call: Call) -> bytes:
    return call.body if isinstance(call.body, bytes) else json.dumps(call.body).encode()


async def behave(session: aiohttp.ClientSession, call: Call) -> str:
    payload = aiohttp.BytesPayload(encoded(call), content_type="application/json")
    async with session.post(call.route, data=payload) as response:
        headers = {name.lower(): value for name, value in response.headers.items()}
        return judge(call, response.status, headers, await response.read())


async def misbehave(port: int, call: Call, source: random.Random) -> str:
    body, loop = encoded(call), asyncio.get_running_loop()
    head = f"POST {call.route} HTTP/1.1\r\nHost: 127.0.0.1\r\nConnection: close\r\n"
    head += f"Content-Type: application/json\r\nContent-Length: {len(body)}\r\n\r\n"
    cuts = {"connected": 0, "mid-head": len(head) // 2, "mid-body": len(head) + len(body) // 2}
    with socket.socket() as connection:
        connection.setblocking(False)
        if call.manner == "slow" and call.kind != "full context":  # which would take minutes
            connection.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, WINDOW_BYTES)
        await loop.sock_connect(connection, ("127.0.0.1", port))
        await loop.sock_sendall(connection, (head.encode() + body)[: cuts.get(call.manner)])
        if call.manner == "slow":
            return judge(call, *_parsed(await _read_slowly(connection)))
        if call.manner in ("first-byte", "mid-answer"):
            await loop.sock_recv(connection, 1)
        if call.manner in ("waiting", "mid-answer"):
            await asyncio.sleep(source.expovariate(10))
        if source.random() < 0.5:  # a reset, as when a client is killed
            connection.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
    return "left"


async def _read_slowly(connection: socket.socket) -> bytes:
    pieces: list[bytes] = []
    while not pieces or pieces[-1]:
        if slow := len(pieces) < SLOW_READS:
            await asyncio.sleep(0.1)
        size = 256 if slow else 1 << 20
        pieces.append(await asyncio.get_running_loop().sock_recv(connection, size))
    return b"".join(pieces)


def _parsed(data: bytes) -> tuple[int, dict[str, str], bytes]:
    recorded: Any = SimpleNamespace(makefile=lambda mode: io.BytesIO(data))
    with closing(http.client.HTTPResponse(recorded)) as response:
        response.begin()
        return response.status, {k.lower(): v for k, v in response.getheaders()}, response.read()


class GrpcCaller:
    """It needs the grpc extra, so nothing of that is imported until one is made."""

    def __init__(self, port: int) -> None:
        import grpc
        from google.protobuf.message_factory import GetMessageClass

        from headrace.api.grpc.schema import inference_service

        method = inference_service().methods_by_name["Generate"]
        self._request, self._error = GetMessageClass(method.input_type), grpc.aio.AioRpcError
        self.channel = grpc.aio.insecure_channel(
            f"127.0.0.1:{port}", [("grpc.enable_http_proxy", 0)]
        )
        self._generate = self.channel.unary_stream(
            "/headrace.v1.Inference/Generate",
            self._request.SerializeToString,
            GetMessageClass(method.output_type).FromString,
        )

    async def call(self, call: Call, source: random.Random) -> str:
        assert isinstance(call.body, dict)
        stream, ended = self._generate(self._request(**call.body)), 0
        if call.manner not in ("prompt", "slow"):
            await asyncio.sleep(source.expovariate(10))
            stream.cancel()
            return "left"
        try:
            async for response in stream:
                ended += sum(bool(delta.finish_reason) for delta in response.deltas)
                await asyncio.sleep(0.1 * (call.manner == "slow"))
        except self._error as error:
            name = error.code().name
            if name == "RESOURCE_EXHAUSTED":
                return "pushed back"
            clear = GRPC_STATUSES.get(name) in call.refusals and error.details()
            require(clear, f"{name}: {error.details()}")
            return "refused"
        require(not call.must_refuse, "a bad request was answered")
        require(ended == call.body["sampling_params"]["n"], f"{ended} answers ended")
        return "answered"

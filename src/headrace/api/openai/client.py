"""A streaming client of any OpenAI-compatible server, for `headrace chat` and `headrace bench`.

It is built on aiohttp because, at 256 streams, httpx spends several times the CPU on each chunk.
"""

from collections.abc import AsyncIterator, Callable, Mapping
from contextlib import asynccontextmanager
from typing import Any

import aiohttp
import msgspec
from msgspec import Struct

from headrace.errors import HeadraceError

# A queued request may rightly be silent for minutes.
TIMEOUT = aiohttp.ClientTimeout(total=None, sock_connect=30, sock_read=1800)


class ServerError(HeadraceError):
    """The server could not be reached, refused a request, or broke off its answer."""


class Delta(Struct, gc=False):
    content: str | None = None


class Choice(Struct, gc=False):
    delta: Delta | None = None
    finish_reason: str | None = None
    token_ids: tuple[int, ...] | None = None


class PromptDetails(Struct):
    cached_tokens: int | None = None


class Usage(Struct):
    completion_tokens: int
    prompt_tokens_details: PromptDetails | None = None


class Chunk(Struct, gc=False):
    """As much of an event as we read. The rest is skipped without being built."""

    choices: tuple[Choice, ...] = ()
    usage: Usage | None = None
    error: Any = None


class Model(Struct):
    id: str


class Models(Struct):
    data: list[Model]


_decode_chunk = msgspec.json.Decoder(Chunk).decode


class Client:
    """Talks to one model. `connect` makes it, since it belongs to the running event loop."""

    def __init__(self, url: str, api_key: str | None, model: str) -> None:
        if not url.startswith(("http://", "https://")):
            raise ServerError(f"The URL {url} must begin with http:// or https://.")
        if api_key and not api_key.isprintable():
            raise ServerError("--api-key holds a line break or another control character.")
        self.model = model
        self._url = url.rstrip("/").removesuffix("/v1") + "/v1"
        self._session = aiohttp.ClientSession(
            connector=aiohttp.TCPConnector(limit=0),
            headers={"Authorization": f"Bearer {api_key}"} if api_key else None,
            timeout=TIMEOUT,
        )

    async def aclose(self) -> None:
        await self._session.close()

    async def first_model(self) -> str:
        async with self._request("GET", "/models") as response:
            models = msgspec.json.decode(await response.read(), type=Models).data
        if not models:
            raise ServerError(f"{self._url} serves no model.")
        return models[0].id

    async def stream(
        self, route: str, body: Mapping[str, Any], on_chunk: Callable[[Chunk], None]
    ) -> None:
        """Post a request for one answer. Returns only if that answer came to its end."""
        finished, rest = False, b""
        body = {**body, "model": self.model, "stream": True}
        async with self._request("POST", route, body) as response:
            async for data in response.content.iter_any():
                *lines, rest = (rest + data).split(b"\n")
                for line in lines:
                    if not line.startswith(b"data:") or line[5:].strip() == b"[DONE]":
                        continue
                    chunk = _decode_chunk(line[5:])
                    if chunk.error:
                        raise ServerError(f"The server broke off: {_message(line[5:])}")
                    if chunk.choices and chunk.choices[0].finish_reason:
                        finished = True
                    on_chunk(chunk)
        if not finished:
            raise ServerError("The stream ended before the answer did.")

    @asynccontextmanager
    async def _request(
        self, method: str, route: str, body: Any = None
    ) -> AsyncIterator[aiohttp.ClientResponse]:
        url = self._url + route
        data = body and aiohttp.BytesPayload(
            msgspec.json.encode(body), content_type="application/json"
        )
        try:
            async with self._session.request(method, url, data=data) as response:
                if response.status != 200:
                    hint = " Give the key with --api-key." if response.status == 401 else ""
                    message = _message(await response.read())
                    raise ServerError(f"{url} answered {response.status}: {message}{hint}")
                yield response
        except aiohttp.ClientConnectorError as error:
            raise ServerError(
                f"Cannot reach {self._url} ({error.strerror}). "
                "Start a server with `headrace serve MODEL`, or name another with --url."
            ) from None
        except (aiohttp.ClientError, TimeoutError) as error:
            raise ServerError(
                f"The request to {url} failed: {type(error).__name__}: {error}"
            ) from None
        except msgspec.DecodeError as error:
            raise ServerError(f"{url} does not answer as the OpenAI API does: {error}.") from None


async def connect(url: str, api_key: str | None = None, model: str = "") -> Client:
    """`url` may end in /v1 or leave that out. With no `model`, the server's first is taken."""
    client = Client(url, api_key, model)
    try:
        client.model = model or await client.first_model()
    except BaseException:
        await client.aclose()
        raise
    return client


def _message(body: bytes) -> str:
    try:
        return str(msgspec.json.decode(body)["error"]["message"])
    except (msgspec.DecodeError, KeyError, TypeError):
        return body[:200].decode(errors="replace").strip()

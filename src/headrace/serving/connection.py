"""Drops an HTTP connection whose client has stopped sending its headers, or taking its answer."""

import asyncio
from typing import Any

from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol


def impatient(seconds: float) -> type[HttpToolsProtocol]:
    """The transport says when its buffer fills and drains, so a chunk costs nothing more."""

    class Connection(HttpToolsProtocol):
        _for_headers: asyncio.TimerHandle | None = None
        _for_reader: asyncio.TimerHandle | None = None

        def connection_made(self, transport: Any) -> None:
            super().connection_made(transport)
            self._await_headers()

        def on_message_begin(self) -> None:
            super().on_message_begin()
            self._await_headers()

        def on_headers_complete(self) -> None:
            _cancel(self._for_headers)
            super().on_headers_complete()

        def on_response_complete(self) -> None:
            super().on_response_complete()
            if self.cycle.response_complete and self.cycle.more_body:  # refused before it was read
                self._await_headers()

        def pause_writing(self) -> None:
            super().pause_writing()
            self._await_reader(None)

        def resume_writing(self) -> None:
            _cancel(self._for_reader)
            super().resume_writing()

        def connection_lost(self, exc: Exception | None) -> None:
            _cancel(self._for_headers)
            _cancel(self._for_reader)
            super().connection_lost(exc)

        def _await_headers(self) -> None:
            _cancel(self._for_headers)
            self._for_headers = self.loop.call_later(seconds, self.transport.abort)

        def _await_reader(self, unsent_before: int | None) -> None:
            unsent = self.transport.get_write_buffer_size()
            if unsent_before is not None and unsent >= unsent_before:
                self.transport.abort()  # closing would wait for the buffer to drain
            else:
                self._for_reader = self.loop.call_later(seconds, self._await_reader, unsent)

    return Connection


def _cancel(timer: asyncio.TimerHandle | None) -> None:
    if timer:
        timer.cancel()

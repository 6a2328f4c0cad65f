"""A connection, within limits that uvicorn's fast parser lacks: on headers, on stalling, and on how many there are."""

from __future__ import annotations

import asyncio
import json
from http import HTTPStatus
from typing import Any

from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

from cubepy.serve.limits import Limits

HEADER_BYTES = 64 << 10
_LINGER_SECONDS = 1  # to close at once, with a request unread, could reset the connection before the refusal is read


class Connection(HttpToolsProtocol):
    def __init__(self, limits: Limits, **arguments: Any) -> None:
        super().__init__(**arguments)
        self._limits, self._header_bytes = limits, 0
        self._is_in_headers = self._is_refused = False
        self._request_timer: asyncio.TimerHandle | None = None
        self._reading_timer: asyncio.TimerHandle | None = None

    def connection_made(self, transport: Any) -> None:
        super().connection_made(transport)
        transport.set_write_buffer_limits(0)  # so that `pause_writing` tells of any byte that is not taken
        if len(self.connections) > (most := self._limits.connections):
            self.connections.discard(self)
            self._refuse(HTTPStatus.SERVICE_UNAVAILABLE, f"the server has its limit of {most:,} connections")
        else:
            self._await_request()

    def connection_lost(self, exc: Exception | None) -> None:
        for timer in filter(None, (self._request_timer, self._reading_timer)):
            timer.cancel()
        super().connection_lost(exc)

    def data_received(self, data: bytes) -> None:
        if self._is_refused:
            return
        self._header_bytes += len(data)
        super().data_received(data)
        if self._header_bytes > HEADER_BYTES:
            message = f"the headers are larger than the limit of {HEADER_BYTES:,} bytes"
            self._refuse(HTTPStatus.REQUEST_HEADER_FIELDS_TOO_LARGE, message)
        elif self.cycle is None or self.cycle.response_complete:  # any byte stops uvicorn's own timer
            self._await_request()

    def on_message_begin(self) -> None:
        self._is_in_headers = True
        super().on_message_begin()

    def on_headers_complete(self) -> None:
        self._header_bytes, self._is_in_headers = 0, False
        if self._request_timer is not None:
            self._request_timer.cancel()
            self._request_timer = None
        super().on_headers_complete()

    def on_body(self, body: bytes) -> None:
        self._header_bytes = 0
        super().on_body(body)

    def _await_request(self) -> None:
        if self._request_timer is None:
            self._request_timer = self.loop.call_later(self._limits.idle_seconds, self._give_up)

    def _give_up(self) -> None:
        if self._is_in_headers:
            message = f"the headers did not arrive within {self._limits.idle_seconds:g} seconds"
            self._refuse(HTTPStatus.REQUEST_TIMEOUT, message)
        else:
            self.transport.close()

    def pause_writing(self) -> None:
        super().pause_writing()
        self._require_reading(None)

    def resume_writing(self) -> None:
        if self._reading_timer is not None:
            self._reading_timer.cancel()
        super().resume_writing()

    def _require_reading(self, earlier: int | None) -> None:
        """A client that never takes its answer would hold it and the connection for ever."""
        if (unsent := self.transport.get_write_buffer_size()) == earlier:
            self.transport.abort()
        else:
            self._reading_timer = self.loop.call_later(self._limits.idle_seconds, self._require_reading, unsent)

    def _refuse(self, status: HTTPStatus, message: str) -> None:
        if self._is_refused or self.transport.is_closing():
            return
        self._is_refused = True
        if self.cycle is not None and not self.cycle.response_complete:  # whose answer can no longer follow
            self.cycle.disconnected = True
        body = json.dumps({"error": message})
        head = f"content-type: application/json\r\ncontent-length: {len(body)}\r\nconnection: close"
        self.transport.write(f"HTTP/1.1 {status.value} {status.phrase}\r\n{head}\r\n\r\n{body}".encode())
        self.loop.call_later(_LINGER_SECONDS, self.transport.abort)

"""Receives request bodies, within limits on the size of each, on their sum, and on time."""

from __future__ import annotations

import asyncio
import contextlib
import zlib
from collections.abc import AsyncGenerator, AsyncIterator
from http import HTTPStatus

from starlette.requests import Request

from cubepy.serve.limits import HTTPError, Limits, quoted

RETRY_SOON = {"Retry-After": "1"}
_ZLIB_OR_GZIP = 32 + zlib.MAX_WBITS


class BodyReader:
    def __init__(self, limits: Limits) -> None:
        self._limits = limits
        self._held = 0

    def _require_room(self, size: int, more: int) -> None:
        if size > self._limits.body_bytes:
            message = f"the body is larger than the limit of {self._limits.body_bytes:,} bytes"
            raise HTTPError(message, HTTPStatus.REQUEST_ENTITY_TOO_LARGE)
        if self._held + more > self._limits.held_bodies * self._limits.body_bytes:
            message = "the server holds too much data of other requests. Try again later."
            raise HTTPError(message, HTTPStatus.TOO_MANY_REQUESTS, RETRY_SOON)

    @contextlib.asynccontextmanager
    async def received(self, request: Request) -> AsyncIterator[bytes]:
        """Its bytes count against the sum until the block ends."""
        if (stated := request.headers.get("content-length", "")).isdecimal():
            self._require_room(int(stated), int(stated))
        chunks, size = [], 0
        try:
            try:
                async with (
                    asyncio.timeout(self._limits.body_seconds),
                    contextlib.aclosing(self._plain(request)) as plain,
                ):
                    async for chunk in plain:
                        self._require_room(size + len(chunk), len(chunk))
                        chunks.append(chunk)
                        size, self._held = size + len(chunk), self._held + len(chunk)
            except TimeoutError:
                message = f"the body did not arrive within {self._limits.body_seconds:g} seconds"
                raise HTTPError(message, HTTPStatus.REQUEST_TIMEOUT, {"Connection": "close"}) from None
            body = b"".join(chunks)
            chunks.clear()
            yield body
        finally:
            self._held -= size

    async def _plain(self, request: Request) -> AsyncGenerator[bytes, None]:
        encoding = request.headers.get("content-encoding", "identity").lower()
        if encoding not in ("identity", "gzip", "deflate"):
            message = f"Content-Encoding must be gzip or deflate, not {quoted(encoding)}"
            raise HTTPError(message, HTTPStatus.UNSUPPORTED_MEDIA_TYPE)
        inflater, size = None if encoding == "identity" else zlib.decompressobj(_ZLIB_OR_GZIP), 0
        async for chunk in request.stream():
            self._require_room(size := size + len(chunk), 0)
            try:
                if inflater is None or not chunk:
                    yield chunk
                else:  # a small chunk may inflate to the limit, and zlib lets other threads run
                    yield await asyncio.to_thread(inflater.decompress, chunk, self._limits.body_bytes + 1)
            except zlib.error as error:
                raise HTTPError(f"the body is not valid {encoding}: {error}") from None
            if inflater is not None and inflater.unused_data:
                raise HTTPError(f"the body goes on after the end of its {encoding} data")
        if inflater is not None and not inflater.eof:
            raise HTTPError(f"the body's {encoding} data is cut short")

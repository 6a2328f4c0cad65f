"""Runs an endpoint under uvicorn until a signal comes."""

from __future__ import annotations

import ipaddress
import json
import os
import signal
import socket

import uvicorn
from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

from cubepy.errors import ServingError
from cubepy.serve.endpoint import Endpoint

DRAIN_SECONDS = 30
IDLE_SECONDS = 75  # longer than load balancers keep a connection, so that they never use one that is closing
HEADER_BYTES = 64 << 10


class _Connection(HttpToolsProtocol):
    """uvicorn's fast parser, which by itself would store headers without end."""

    _header_bytes = 0

    def on_headers_complete(self) -> None:
        self._header_bytes = 0
        super().on_headers_complete()

    def on_body(self, body: bytes) -> None:
        self._header_bytes = 0
        super().on_body(body)

    def data_received(self, data: bytes) -> None:
        self._header_bytes += len(data)
        super().data_received(data)
        if self._header_bytes > HEADER_BYTES and not self.transport.is_closing():
            body = json.dumps({"error": f"the headers are larger than the limit of {HEADER_BYTES:,} bytes"})
            head = f"content-type: application/json\r\ncontent-length: {len(body)}\r\nconnection: close"
            self.transport.write(f"HTTP/1.1 431 Request Header Fields Too Large\r\n{head}\r\n\r\n{body}".encode())
            self.transport.close()


def bind(host: str, port: int) -> socket.socket:
    """Before the model loads, so that a port in use is found at once. Connections are refused until `run`."""
    try:
        family, kind, protocol, _, address = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)[0]
        bound = socket.socket(family, kind, protocol)
    except (OSError, UnicodeError) as error:
        raise ServingError(f"{host!r} is not an address to listen on: {error}") from None
    try:
        if os.name == "posix":  # on Windows it would let two servers share a port
            bound.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        bound.bind(address)
    except OSError as error:
        bound.close()
        raise ServingError(f"cannot listen on {host}, port {port}: {error.strerror}") from None
    return bound


def is_loopback(bound: socket.socket) -> bool:
    return ipaddress.ip_address(bound.getsockname()[0]).is_loopback


def url_of(bound: socket.socket) -> str:
    host, port = bound.getsockname()[:2]
    return f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"


def server_for(endpoint: Endpoint) -> uvicorn.Server:
    return uvicorn.Server(
        uvicorn.Config(
            endpoint,
            interface="asgi3",
            http=_Connection,
            lifespan="off",
            ws="none",
            log_level="warning",
            proxy_headers=False,
            server_header=False,
            timeout_keep_alive=IDLE_SECONDS,
            timeout_graceful_shutdown=DRAIN_SECONDS,
        )
    )


def run(endpoint: Endpoint, bound: socket.socket, announcement: str) -> bool:
    """On SIGTERM or Ctrl-C it stops listening, and answers the requests that have begun. False if some were left."""
    server = server_for(endpoint)
    # uvicorn raises a signal again once it has drained, and Python's handlers would turn that into a failure.
    previous = {number: signal.signal(number, server.handle_exit) for number in (signal.SIGINT, signal.SIGTERM)}
    try:
        bound.listen(server.config.backlog)
        print(announcement, flush=True)
        server.run([bound])
    finally:
        for number, handler in previous.items():
            signal.signal(number, handler)
    return not endpoint.has_abandoned

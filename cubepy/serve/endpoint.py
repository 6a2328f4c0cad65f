"""The routes of the Open Inference Protocol for one `Serving`, as an ASGI application."""

from __future__ import annotations

import asyncio
import hmac
import json
import logging
import re
import sys
import time
from collections.abc import Callable, Mapping
from http import HTTPStatus
from typing import Any, TypeVar

import numpy as np
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from cubepy import errors
from cubepy.nn.serving.serving import Serving
from cubepy.serve import metrics, protocol
from cubepy.serve.bodies import RETRY_SOON, BodyReader
from cubepy.serve.limits import HTTPError, Limits, quoted
from cubepy.serve.offload import offloaded
from cubepy.serve.signature import Signature
from cubepy.tensors import trees

T = TypeVar("T")

VERSION = "1"  # of the model, for clients that insist on naming one
_CLIENT_LEFT = 499  # nobody receives it, but the metrics count it
# JSON up to these sizes is converted in a few milliseconds, for which other requests can wait.
_INLINE_BYTES, _INLINE_NUMBERS = 128 << 10, 8192
_MODEL_ROUTE = re.compile(r"/v2/models/([^/]+)(?:/versions/([^/]+))?(/ready|/infer)?")
_STATUSES: list[tuple[Any, int]] = [
    (errors.OverloadError, HTTPStatus.TOO_MANY_REQUESTS),
    (errors.ClosedError, HTTPStatus.SERVICE_UNAVAILABLE),
    (errors.DeadlineError, HTTPStatus.GATEWAY_TIMEOUT),
    # What a model says of an input that it cannot take, such as a token beyond its vocabulary.
    (
        errors.ArgumentError | errors.BoundsError | errors.DTypeError | errors.KernelAssertionError | errors.RangeError,
        HTTPStatus.BAD_REQUEST,
    ),
]
_log = logging.getLogger("cubepy.serve")


def _json(content: Any, status: int = HTTPStatus.OK, headers: Mapping[str, str] | None = None) -> Response:
    return Response(json.dumps(content), int(status), headers, "application/json")


def _failure(error: Exception) -> Response:
    if isinstance(error, HTTPError):
        return _json({"error": str(error)}, error.status, error.headers)
    if isinstance(error, ClientDisconnect):
        return _json({"error": "the client left"}, _CLIENT_LEFT)
    for kind, status in _STATUSES:
        if isinstance(error, kind):
            return _json({"error": str(error)}, status, RETRY_SOON if kind is errors.OverloadError else None)
    _log.error("a request failed", exc_info=error)
    return _json({"error": f"{type(error).__name__}: {error}"}, HTTPStatus.INTERNAL_SERVER_ERROR)


async def _converted(is_large: bool, convert: Callable[..., T], *args: Any) -> T:
    return await offloaded(convert, *args) if is_large else convert(*args)


def _require_method(request: Request, *methods: str) -> None:
    if request.method not in methods:
        message = f"this route takes {methods[0]}, not {request.method}"
        raise HTTPError(message, HTTPStatus.METHOD_NOT_ALLOWED, {"Allow": ", ".join(methods)})


class Endpoint:
    def __init__(
        self, name: str, serving: Serving, signature: Signature, limits: Limits, token: str | None = None
    ) -> None:
        self._name, self._serving, self._signature, self.limits = name, serving, signature, limits
        self._token = None if token is None else token.encode()
        self._bodies, self._metrics = BodyReader(limits), metrics.Metrics(name, serving)
        self.has_abandoned = False
        self._about = {
            "name": "cubepy",
            "version": sys.modules["cubepy"].__version__,
            "extensions": ["binary_tensor_data"],
        }

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        try:
            response = await self.respond(Request(scope, receive))
        except asyncio.CancelledError:  # which only a server that is stopping does
            self.has_abandoned = True
            response = _json({"error": "the server stopped before this was answered"}, HTTPStatus.SERVICE_UNAVAILABLE)
        await response(scope, receive, send)

    async def respond(self, request: Request) -> Response:
        start, path = time.perf_counter(), request.scope["path"].removeprefix(request.scope.get("root_path", ""))
        try:
            response = await self._route(request, path.removesuffix("/"))
        except Exception as error:
            response = _failure(error)
        if path.endswith("/infer"):
            self._metrics.count(response.status_code, time.perf_counter() - start)
        return response

    async def _route(self, request: Request, path: str) -> Response:
        if path in ("/v2/health/live", "/v2/health/ready"):  # open to probes, which carry no token
            _require_method(request, "GET", "HEAD")
            return self._health(path.rpartition("/")[2])
        self._require_token(request)
        if path in ("/v2", "/metrics"):
            _require_method(request, "GET", "HEAD")
            return (
                _json(self._about) if path == "/v2" else Response(self._metrics.text(), 200, None, metrics.CONTENT_TYPE)
            )
        if (route := _MODEL_ROUTE.fullmatch(path)) is None:
            message = f"there is no route {quoted(path)}. The model is at /v2/models/{self._name}."
            raise HTTPError(message, HTTPStatus.NOT_FOUND)
        name, version, action = route.groups()
        if name != self._name:
            raise HTTPError(f"there is no model {quoted(name)}, only {quoted(self._name)}", HTTPStatus.NOT_FOUND)
        if version not in (None, VERSION):
            raise HTTPError(f"there is no version {quoted(version)}, only {quoted(VERSION)}", HTTPStatus.NOT_FOUND)
        if action == "/infer":
            _require_method(request, "POST")
            return await self._infer(request)
        _require_method(request, "GET", "HEAD")
        return self._health("ready", name=name) if action else self._metadata()

    def _require_token(self, request: Request) -> None:
        if self._token is None:
            return
        scheme, _, given = request.headers.get("authorization", "").partition(" ")
        if scheme.lower() != "bearer":
            message = 'a token is needed: send the header "Authorization: Bearer TOKEN"'
            raise HTTPError(message, HTTPStatus.UNAUTHORIZED, {"WWW-Authenticate": "Bearer"})
        if not hmac.compare_digest(given.strip().encode("latin-1"), self._token):
            challenge = {"WWW-Authenticate": 'Bearer error="invalid_token"'}
            raise HTTPError("the bearer token is wrong", HTTPStatus.UNAUTHORIZED, challenge)

    def _health(self, question: str, **more: str) -> Response:
        if (failure := self._serving._device_failure()) is None:
            return _json({**more, question: True})
        return _json({**more, question: False, "error": failure}, HTTPStatus.SERVICE_UNAVAILABLE)

    def _metadata(self) -> Response:
        platform, inputs, outputs = self._signature
        specs = {"inputs": [spec.metadata() for spec in inputs], "outputs": [spec.metadata() for spec in outputs]}
        return _json({"name": self._name, "versions": [VERSION], "platform": platform, **specs})

    async def _infer(self, request: Request) -> Response:
        async with self._bodies.received(request) as body:
            end = protocol.json_end(body, request.headers.get(protocol.JSON_LENGTH_HEADER))
            inference = await _converted(end > _INLINE_BYTES, protocol.decode, body, end, self._signature, self.limits)
            result = await self._run(request, inference)
        trees.flatten(result, arrays := list[Any](), also=np.ndarray)
        heading, inference = {"model_name": self._name, "model_version": VERSION}, inference._replace(inputs=[])
        specs = zip(self._signature.outputs, arrays, strict=True)
        is_large = (
            sum(array.size for spec, array in specs if inference.outputs.get(spec.name) is False) > _INLINE_NUMBERS
        )
        body, length = await _converted(is_large, protocol.encode, heading, inference, self._signature, arrays)
        if length is None:
            return Response(body, media_type="application/json")
        return Response(body, headers={protocol.JSON_LENGTH_HEADER: str(length)}, media_type="application/octet-stream")

    async def _run(self, request: Request, inference: protocol.InferenceRequest) -> Any:
        """A client that leaves gives up its place in the queue."""
        answer = asyncio.create_task(self._serving.run_async(*inference.inputs, timeout_ms=inference.timeout_ms))
        disconnection = asyncio.create_task(self._disconnection(request))
        try:
            await asyncio.wait([answer, disconnection], return_when=asyncio.FIRST_COMPLETED)
            if not answer.done():
                raise ClientDisconnect
            return answer.result()
        finally:
            answer.cancel()
            disconnection.cancel()

    @staticmethod
    async def _disconnection(request: Request) -> None:
        while (await request.receive())["type"] != "http.disconnect":
            pass

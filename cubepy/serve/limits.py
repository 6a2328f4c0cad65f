"""The limits on HTTP requests, and the error for a request that breaks one or is malformed."""

from __future__ import annotations

import json
import math
from http import HTTPStatus
from typing import Any, NamedTuple

_MAX_QUOTED = 80


class Limits(NamedTuple):
    body_bytes: int = 64 << 20  # before and after decompression
    rows: int = 1024
    nesting: int = 32  # of JSON arrays and objects
    body_seconds: float = 60.0  # for a body to arrive
    held_bodies: int = 16  # all requests together hold at most this many times `body_bytes`
    # For a request's headers to arrive, or a client to go on reading. It is longer than load balancers keep a
    # connection, so that they never use one that is closing.
    idle_seconds: float = 75.0
    connections: int = 4096


class NonFinite(float):
    """`NaN` or `Infinity`, where the JSON says so. A plain float that is infinite was a number such as 1e999."""


class HTTPError(Exception):
    def __init__(self, message: str, status: int = HTTPStatus.BAD_REQUEST, headers: dict[str, str] | None = None):
        super().__init__(message)
        self.status, self.headers = status, headers


def quoted(value: Any) -> str:
    """A client's value within a message: as JSON, and short."""
    if isinstance(value, dict) or (
        isinstance(value, list) and not all(type(item) is int for item in value[:_MAX_QUOTED])
    ):
        return "an object" if isinstance(value, dict) else "an array"
    if type(value) is float and math.isinf(value):
        return "a number that is too large for any float"
    text = json.dumps(value[:_MAX_QUOTED] if isinstance(value, list | str) else value)
    return text if len(text) <= _MAX_QUOTED else text[:_MAX_QUOTED] + "…"

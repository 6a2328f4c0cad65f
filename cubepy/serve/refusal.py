"""An HTTP request that gets an error, and the limits that it may have passed."""

from __future__ import annotations

import json
from http import HTTPStatus
from typing import Any, NamedTuple

_SHOWN = 80


class Limits(NamedTuple):
    body_bytes: int = 64 << 20  # before and after decompression
    rows: int = 1024
    nesting: int = 32  # of JSON arrays and objects
    body_seconds: float = 60.0  # for a body to arrive
    held_bodies: int = 16  # all requests together hold at most this many times `body_bytes`


class RefusalError(Exception):
    def __init__(self, message: str, status: int = HTTPStatus.BAD_REQUEST, headers: dict[str, str] | None = None):
        super().__init__(message)
        self.status, self.headers = status, headers


def shown(value: Any) -> str:
    """A client's value within a message: as JSON, and short."""
    if isinstance(value, dict) or (isinstance(value, list) and not all(type(item) is int for item in value[:_SHOWN])):
        return "an object" if isinstance(value, dict) else "an array"
    text = json.dumps(value[:_SHOWN] if isinstance(value, list | str) else value)
    return text if len(text) <= _SHOWN else text[:_SHOWN] + "…"

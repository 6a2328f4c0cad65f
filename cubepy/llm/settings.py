"""A model file's settings, checked as they are read."""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import Any

from cubepy.errors import ModelError

_REQUIRED: Any = object()


class Settings:
    """A null counts as a missing key, as it does in Hugging Face's files."""

    def __init__(self, values: object, source: str) -> None:
        if not isinstance(values, Mapping):
            raise ModelError(f"{source} should hold keys and values, not {values!r:.60}")
        self.values, self.source = values, source

    def get(self, key: str, kind: Any, default: Any = _REQUIRED) -> Any:
        value = self.values.get(key)
        if value is None and default is _REQUIRED:
            raise ModelError(f"{self.source} has no `{key}`")
        if value is not None and not isinstance(value, kind):
            raise ModelError(f"{self.source}: `{key}` cannot be {value!r:.60}")
        return default if value is None else value

    def positive(self, key: str, default: Any = _REQUIRED, kind: Any = int | float) -> Any:
        value = self.get(key, kind, default)
        if value is not default and not 0 < value < math.inf:
            raise ModelError(f"{self.source}: `{key}` must be above 0, not {value}")
        return value

    def count(self, key: str, default: Any = _REQUIRED) -> Any:
        return self.positive(key, default, int)

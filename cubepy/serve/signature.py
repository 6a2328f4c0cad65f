"""A served model's inputs and outputs, in the terms of the Open Inference Protocol."""

from __future__ import annotations

import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from cubepy.errors import ArgumentError, DTypeError

# Little-endian, as on the wire. BYTES is left out: no tensor holds text.
DATATYPES: dict[str, np.dtype[Any]] = {
    "BOOL": np.dtype("?"),
    **{f"UINT{8 * size}": np.dtype(f"<u{size}") for size in (1, 2, 4, 8)},
    **{f"INT{8 * size}": np.dtype(f"<i{size}") for size in (1, 2, 4, 8)},
    **{f"FP{8 * size}": np.dtype(f"<f{size}") for size in (2, 4, 8)},
}
_NAMES = {(dtype.kind, dtype.itemsize): name for name, dtype in DATATYPES.items()}
ANY_SIZE = -1


def datatype_of(dtype: Any) -> str:
    return _NAMES[np.dtype(dtype).kind, np.dtype(dtype).itemsize]


def model_name(given: str | None, file: Path) -> str:
    """One that needs no escaping in a URL. It defaults to the file's, with `_` for other characters."""
    if not isinstance(given, str | None):
        raise DTypeError(f"a model's name is a string, not a {type(given).__name__}")
    name = re.sub(r"^\.|[^A-Za-z0-9_.-]", "_", file.stem if given is None else given)
    if given is not None and (name != given or not name):
        raise ArgumentError(f"a model's name has ASCII letters, digits, `_`, `-` and inner dots, unlike {given!r}")
    return name


class TensorSpec(NamedTuple):
    """An input or an output. Axis 0 is its rows."""

    name: str
    datatype: str
    shape: tuple[int, ...] | None  # None if even its rank may vary
    wider: str | None = None  # another datatype that an input takes, if the values fit

    def fits(self, shape: Sequence[int]) -> bool:
        if self.shape is None:
            return bool(shape)
        return len(shape) == len(self.shape) and all(
            wanted in (ANY_SIZE, size) for wanted, size in zip(self.shape, shape, strict=True)
        )

    def metadata(self) -> dict[str, Any]:
        return {"name": self.name, "datatype": self.datatype, "shape": list(self.shape or [ANY_SIZE])}


class Signature(NamedTuple):
    platform: str
    inputs: tuple[TensorSpec, ...]
    outputs: tuple[TensorSpec, ...]

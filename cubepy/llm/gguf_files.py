"""The GGUF container. `gguf.GGUFReader` makes several arrays of each string, which takes seconds for a vocabulary."""

from __future__ import annotations

import functools
import math
import mmap
import re
import struct
from pathlib import Path
from typing import Any

import gguf
import ml_dtypes
import numpy as np

from cubepy.errors import ModelError, ModelNotFoundError, UnsupportedModelError
from cubepy.llm.settings import Settings
from cubepy.llm.weights import Stored

_KIND = gguf.GGUFValueType
_NUMBERS = {
    **{_KIND[f"INT{bits}"]: code for bits, code in zip((8, 16, 32, 64), "bhiq", strict=True)},
    **{_KIND[f"UINT{bits}"]: code for bits, code in zip((8, 16, 32, 64), "BHIQ", strict=True)},
    _KIND.FLOAT32: "f",
    _KIND.FLOAT64: "d",
    _KIND.BOOL: "?",
}
_DTYPES: dict[str, Any] = {"F32": np.float32, "F16": np.float16, "BF16": ml_dtypes.bfloat16}


class _Cursor:
    def __init__(self, data: mmap.mmap) -> None:
        self._data, self.at = data, len(b"GGUF")

    def numbers(self, code: str, count: int) -> tuple[Any, ...]:
        form = struct.Struct(f"<{count}{code}")
        self.at += form.size
        return form.unpack_from(self._data, self.at - form.size)

    def text(self) -> str:
        start = self.at + 8
        self.at = start + int.from_bytes(self._data[self.at : start], "little")
        if self.at > len(self._data):
            raise struct.error("a string passes the end of the file")
        return self._data[start : self.at].decode(errors="replace")

    def value(self, kind: int) -> Any:
        if kind == _KIND.STRING:
            return self.text()
        if kind != _KIND.ARRAY:
            return self.numbers(_NUMBERS[_KIND(kind)], 1)[0]
        (kind,), (count,) = self.numbers("I", 1), self.numbers("Q", 1)
        if kind in _NUMBERS:
            return list(self.numbers(_NUMBERS[_KIND(kind)], count))
        return [self.text() if kind == _KIND.STRING else self.value(kind) for _ in range(count)]


def _header(path: Path) -> tuple[dict[str, Any], list[tuple[str, tuple[int, ...], int, int]], int]:
    """The metadata; each tensor's name, shape, format and offset; and where these end."""
    with path.open("rb") as file:
        if file.read(4) != b"GGUF":
            raise ModelError(
                f"{path} is not a GGUF file. For safetensors, give the folder that has config.json. "
                "For a bundle, call `llm.load_bundle`."
            )
        with mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data:
            cursor, tensors = _Cursor(data), []
            (version,), (tensor_count, key_count) = cursor.numbers("I", 1), cursor.numbers("Q", 2)
            if version not in (2, 3):
                raise UnsupportedModelError(f"{path} has GGUF's version {version}. cubepy reads little-endian 2 and 3.")
            metadata = {cursor.text(): cursor.value(*cursor.numbers("I", 1)) for _ in range(key_count)}
            for _ in range(tensor_count):
                name, shape = cursor.text(), cursor.numbers("Q", *cursor.numbers("I", 1))[::-1]
                tensors.append((name, shape, cursor.numbers("I", 1)[0], cursor.numbers("Q", 1)[0]))
            return metadata, tensors, cursor.at


def _array(path: Path, start: int, shape: tuple[int, ...], format: str) -> Any:
    """Mapped by itself, so that its pages leave memory with it."""
    data = np.asarray(np.memmap(path, np.uint8, "r", start, shape))
    return data.view(_DTYPES.get(format, np.uint8))


def _read_part(path: Path) -> tuple[Settings, dict[str, Stored]]:
    try:
        values, tensors, end = _header(path)
    except ModelError:
        raise
    except (struct.error, ValueError, OverflowError, RecursionError) as error:
        raise ModelError(f"{path} is truncated or damaged: {error}") from None
    metadata, size, stored = Settings(values, str(path)), path.stat().st_size, {}
    first = end + -end % metadata.count("general.alignment", gguf.GGUF_DEFAULT_ALIGNMENT)
    for name, shape, number, offset in tensors:
        if number not in gguf.GGML_QUANT_SIZES:
            raise UnsupportedModelError(f"{path}: {name} has a weight format that is unknown, numbered {number}")
        kind = gguf.GGMLQuantizationType(number)
        block, block_bytes = gguf.GGML_QUANT_SIZES[kind]
        if name in stored or not shape or not all(shape) or shape[-1] % block:
            raise ModelError(f"{path} is damaged: it cannot hold {name} as {kind.name} of shape {shape}")
        byte_shape = (*shape[:-1], shape[-1] // block * block_bytes)
        if first + offset + math.prod(byte_shape) > size:
            raise ModelError(f"{path} is truncated or damaged: {name} passes its end")
        stored[name] = Stored(shape, kind.name, functools.partial(_array, path, first + offset, byte_shape, kind.name))
    return metadata, stored


def read_file(path: Path) -> tuple[Settings, dict[str, Stored]]:
    """The metadata and the tensors. The first part of a split file brings in the others."""
    metadata, stored = _read_part(path)
    if (parts := metadata.get("split.count", int, 1)) > 1:
        if not (found := re.fullmatch(r"(.*)-00001-of-(\d{5})\.gguf", path.name)):
            raise ModelError(
                f"{path} is one of {parts} parts. Name the first, which ends in -00001-of-{parts:05}.gguf."
            )
        for number in range(2, parts + 1):
            if not (part := path.with_name(f"{found[1]}-{number:05}-of-{found[2]}.gguf")).exists():
                raise ModelNotFoundError(f"{part} is missing. Put all {parts} parts of the model in one folder.")
            stored |= _read_part(part)[1]
    return metadata, stored

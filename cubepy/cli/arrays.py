"""Arrays that are named on the command line."""

from __future__ import annotations

import math
import os
import re
import zipfile
import zlib
from collections.abc import Iterable

import numpy as np

from cubepy.dsl.types import SCALAR_TYPES, HostArray, ScalarType, convert
from cubepy.errors import ArgumentError

HELP = "[NAME=]FILE.npy, FILE.npz for several by name, or a type to make one up, as in [NAME=]f32[1,3,224,224]"
_TYPE = re.compile(r"(\w+)\[([\w,\s]*)\]")
_MAX_ELEMENTS = 1 << 29


def dummy(dtype: ScalarType, shape: tuple[int, ...]) -> HostArray:
    """Normal floats; and integers that are all 1, which is a valid index and an open mask."""
    if len(shape) > 32 or math.prod(size or 1 for size in shape) > _MAX_ELEMENTS:
        raise ArgumentError(f"an input of shape {shape} is too large for a bundle")
    values = np.random.default_rng(0).standard_normal(shape, np.float32) if dtype.is_float else np.ones(shape, np.int8)
    return convert(values, dtype)


def _read(file: str) -> HostArray | dict[str, HostArray]:
    try:
        found = np.load(file, mmap_mode="r")  # which checks the header against the file's size
        if isinstance(found, np.ndarray):
            return np.array(found)
        with found:
            return {name: np.asarray(array) for name, array in found.items()}
    except (ValueError, EOFError, MemoryError, zipfile.BadZipFile, zlib.error, OSError) as error:
        if isinstance(error, OSError) and getattr(error, "winerror", None) != 8:  # how Windows refuses to map too much
            raise
        raise ArgumentError(f"{file} is not a whole .npy or .npz file of numbers. Write one with np.save.") from None


def _value(text: str) -> HostArray | dict[str, HostArray]:
    if os.path.exists(text) or not (match := _TYPE.fullmatch(text)):
        return _read(text)
    if match[1] not in SCALAR_TYPES:
        raise ArgumentError(f"there is no dtype {match[1]!r}. Use one of {', '.join(SCALAR_TYPES)}.")
    sizes = match[2].replace(",", " ").split()
    if not all(size.isdecimal() for size in sizes):
        raise ArgumentError(f"{text} must have a number for each axis")
    return dummy(SCALAR_TYPES[match[1]], tuple(map(int, sizes)))


def parse(words: Iterable[str]) -> tuple[list[HostArray], dict[str, HostArray]]:
    """Those without names, and those with."""
    unnamed, named = [], dict[str, HostArray]()
    for word in words:
        name, _, text = word.partition("=") if "=" in word and not os.path.exists(word) else ("", "", word)
        value = _value(text)
        if isinstance(value, dict) and (name or list(value) == ["arr_0"]):
            if len(value) != 1:
                raise ArgumentError(f"{text} holds {len(value)} arrays, so it cannot be the one input `{name}`")
            (value,) = value.values()
        if not (name or isinstance(value, dict)):
            unnamed.append(value)
            continue
        given = value if isinstance(value, dict) else {name: value}
        if twice := given.keys() & named.keys():
            raise ArgumentError(f"input `{min(twice)}` is given twice")
        named |= given
    return unnamed, named

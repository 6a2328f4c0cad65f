"""Weights on disk: safetensors files, with the format's version in their metadata."""

from __future__ import annotations

import json
import os
import re
from collections import Counter
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import safetensors

from cubepy.dsl.types import BF16, HostArray, ScalarType, from_storage, to_storage
from cubepy.errors import ArgumentError, DTypeError, RecordError
from cubepy.nn.files import PathName, as_path, read_bytes, replace_file
from cubepy.runtime.arrays import convert_in_range

FORMAT_KEY = "cubepy_format"
FORMAT = 1
_MAX_HEADER_BYTES = 100_000_000  # beyond which safetensors refuses to read a file

Renaming = Mapping[str, str | None] | Callable[[str], str | None] | None

_DTYPES = {
    **{f"{letter}{8 * size}": f"<{kind}{size}" for letter, kind in ("Ii", "Uu") for size in (1, 2, 4, 8)},
    **{f"F{8 * size}": f"<f{size}" for size in (2, 4, 8)},
    "BOOL": "?",
    "BF16": "<u2",
}
# How some files that are mistaken for records begin.
_LOOKALIKES = {
    b"PK\x03\x04": "a zip archive, such as a PyTorch checkpoint, which is never opened because loading one runs code",
    b"\x80": "a pickle, which is never opened because loading one runs code",
    b"version https://git-lfs": "a Git LFS pointer; fetch the real file with `git lfs pull`",
    b"\x93NUMPY": "a NumPy array file",
    b"\x89CUBE": "a bundle, which `cb.deploy.load` opens",
    b"\x89HDF": "an HDF5 file, as Keras writes",
    b"GGUF": "a GGUF file",
    **dict.fromkeys((b"<!DOCTYPE", b"<!doctype", b"<html"), "a web page, saved in place of the file that it shows"),
}


def _stored(key: str, array: HostArray, dtype: ScalarType | None) -> tuple[str, HostArray]:
    if key == "__metadata__" or re.search("[\ud800-\udfff]", key):  # the format's own key, and what is not UTF-8
        raise RecordError(f"safetensors cannot hold an array named {key!r}. Rename it.")
    if dtype is not None:
        array = convert_in_range(array, dtype, key)
        if dtype is BF16:
            return "BF16", to_storage(array, BF16)
    if array.dtype.kind not in "biuf" or array.itemsize > 8:
        raise DTypeError(f"a record holds bools, integers and floats of up to 64 bits, and {key} has {array.dtype}")
    name = "BOOL" if array.dtype.kind == "b" else f"{array.dtype.kind.upper()}{8 * array.itemsize}"
    return name, array.astype(_DTYPES[name], copy=False)


def write(
    path: PathName,
    arrays: Mapping[str, HostArray],
    dtypes: Mapping[str, ScalarType] | None = None,
    metadata: Mapping[str, str] | None = None,
) -> None:
    """Arrays named in `dtypes` are rounded. The header is made here since `safetensors.numpy` cannot write bf16."""
    stored = [(key, *_stored(key, array, (dtypes or {}).get(key))) for key, array in arrays.items()]
    stored.sort(key=lambda entry: -entry[2].itemsize)  # which aligns them all
    header: dict[str, Any] = {"__metadata__": {FORMAT_KEY: str(FORMAT), **(metadata or {})}}
    end = 0
    for key, name, array in stored:
        header[key] = {"dtype": name, "shape": array.shape, "data_offsets": [end, end := end + array.nbytes]}
    text = json.dumps(header, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)
    if len(text) > _MAX_HEADER_BYTES:
        raise RecordError(
            f"cannot write {os.fspath(path)}: its names and plain data take {len(text):,} bytes, and safetensors "
            f"reads at most {_MAX_HEADER_BYTES:,}. Save long lists and texts as arrays."
        )
    replace_file(path, [len(text).to_bytes(8, "little"), text, *(array.ravel().data for _, _, array in stored)])


def _lookalike(data: bytes) -> str | None:
    return next((what for start, what in _LOOKALIKES.items() if data.startswith(start) and data[8:9] != b"{"), None)


def read_file(path: PathName) -> tuple[dict[str, HostArray], dict[str, str]]:
    """The arrays and the metadata."""
    data, name = read_bytes(path), os.fspath(path)
    try:
        entries = safetensors.deserialize(data)  # type: ignore[no-untyped-call, unused-ignore]
    except safetensors.SafetensorError as error:
        what = _lookalike(data) or (f"truncated, damaged or not safetensors ({error})" if data else "empty")
        raise RecordError(f"{name} is {what}") from None
    pairs = json.loads(data[8 : 8 + int.from_bytes(data[:8], "little")], object_pairs_hook=list)
    if repeated := [key for key, count in Counter(key for key, _ in pairs).items() if count > 1]:
        raise RecordError(f"{name} lists {repeated[0]} twice, which safetensors forbids")  # its reader takes the last
    metadata = dict(dict(pairs).get("__metadata__") or ())
    version = metadata.get(FORMAT_KEY, str(FORMAT))  # other writers give none
    if version != str(FORMAT):
        raise RecordError(f"{name} has format {version}, and this cubepy reads format {FORMAT}. Upgrade cubepy.")
    return {key: _array(name, key, entry) for key, entry in sorted(entries)}, metadata


def _array(file: str, key: str, entry: dict[str, Any]) -> HostArray:
    if entry["dtype"] not in _DTYPES:
        raise RecordError(f"{file}: {key} has dtype {entry['dtype']}, which cubepy does not read")
    try:
        stored = np.frombuffer(entry["data"], _DTYPES[entry["dtype"]]).reshape(entry["shape"])
    except ValueError as error:  # the format allows any number of axes, and any sizes beside a zero
        raise RecordError(f"{file}: {key} has a shape that no array can ({error})") from None
    if entry["dtype"] == "BOOL":
        return np.asarray(stored.view(np.uint8) != 0)  # a kernel takes only 0 and 1
    return from_storage(stored, BF16) if entry["dtype"] == "BF16" else stored


def _read_shards(index: Path) -> dict[str, HostArray]:
    data = read_bytes(index)
    try:
        places = {key: Path(shard) for key, shard in json.loads(data)["weight_map"].items()}
    except (ValueError, KeyError, TypeError, AttributeError):
        what = _lookalike(data) or 'not an index of shards, which is JSON with a "weight_map"'
        raise RecordError(f"{index} is {what}") from None
    shards = {}
    for shard in dict.fromkeys(places.values()):
        if shard.anchor or ".." in shard.parts:
            raise RecordError(f"{index} names the shard {shard}, which is outside its folder")
        shards[shard] = read_file(index.parent / shard)[0]
    if absent := [f"{key} in {shard}" for key, shard in places.items() if key not in shards[shard]]:
        raise RecordError(f"{index} lists weights that its shards lack:\n  " + "\n  ".join(absent))
    return {key: shards[shard][key] for key, shard in places.items()}


def _record_in(folder: Path) -> Path:
    found = sorted(folder.glob("*.safetensors.index.json")) or sorted(folder.glob("*.safetensors"))
    found = [path for path in found if path.name in ("model.safetensors.index.json", "model.safetensors")] or found
    if len(found) != 1:
        names = ", ".join(path.name for path in found)
        raise RecordError(f"the folder {folder} holds " + (f"{names}. Name one." if found else "no safetensors file"))
    return found[0]


def _new_name(name: str, rename: Renaming) -> str | None:
    if callable(rename):
        return rename(name)
    if not isinstance(rename, Mapping | None):
        raise DTypeError(f"rename takes a dict of patterns and replacements, or a function, not {rename!r}")
    for pattern, replacement in (rename or {}).items():
        try:
            if replacement is not None:
                name = re.sub(pattern, replacement, name)
            elif re.search(pattern, name):
                return None
        except (re.error, TypeError) as error:
            raise ArgumentError(f"cannot rename {pattern!r} to {replacement!r}: {error}") from None
    return name


def read_record(path: PathName, *, rename: Renaming = None) -> dict[str, HostArray]:
    """The arrays of a safetensors file, of the shards that an index lists, or of a folder with either.

    `rename` maps regular expressions to replacements, which apply in order, or is a function of a name. None in
    place of a new name leaves the array out.
    """
    file = _record_in(as_path(path)) if os.path.isdir(as_path(path)) else as_path(path)
    arrays = _read_shards(file) if file.suffix == ".json" else read_file(file)[0]
    old_names: dict[str, str] = {}
    for old in arrays:
        if (new := _new_name(old, rename)) is not None and old_names.setdefault(new, old) != old:
            raise RecordError(f"{file}: {old_names[new]} and {old} are both renamed to {new}")
    return {new: arrays[old] for new, old in old_names.items()}


def require_ties(arrays: Mapping[str, HostArray], weights: Mapping[str, object]) -> None:
    """Of two values for one weight, one would be lost without a word."""
    first_names: dict[int, str] = {}
    for name in (name for name in weights if name in arrays):
        first = first_names.setdefault(id(weights[name]), name)
        if first != name and not np.array_equal(arrays[first], arrays[name], equal_nan=True):
            raise RecordError(f"{first} and {name} differ, but are one weight in the model. Untie them, or drop one.")

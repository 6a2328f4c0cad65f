"""Reads a model and its tensors. A model is not trusted: it can name no file outside its own folder."""

from __future__ import annotations

import io
import math
import os
import re
from pathlib import Path, PureWindowsPath
from typing import Any

import numpy as np
import onnx
from google.protobuf.message import DecodeError
from onnx import numpy_helper

from cubepy.dsl.types import HostArray
from cubepy.errors import DTypeError, OnnxAccessError, OnnxError, OnnxNotFoundError
from cubepy.nn.files import as_path
from cubepy.runtime.arrays import MAX_ELEMENTS

_MAX_MODEL_BYTES = 2**31 - 1  # protobuf's
_LFS_POINTER = b"version https://git-lfs"
_NOT_FETCHED = "is a Git LFS pointer, and not the file itself. Fetch it with `git lfs pull`."
# What people take for a model, by how it starts.
_OTHER_FILES = {
    rb"\Z": "is empty",
    _LFS_POINTER: _NOT_FETCHED,
    rb"(?i)\s*<(!doctype|html)": "is a web page. Download the model from the page's link to the raw file.",
    rb"PK\x03\x04": "is a zip archive. Unpack it, or, if it is PyTorch's, convert it with torch.onnx.export.",
    rb"\x1f\x8b": "is compressed with gzip. Unpack it first.",
    rb"(?s).{4}ORTM": "is in ONNX Runtime's own format. Use the .onnx file that it was made from.",
    rb'(?s).{4}\0{4}\{"': "is a safetensors file, which holds weights and no graph. Read it with Module.load.",
}


def _access_error(what: str, error: OSError) -> OnnxAccessError:
    kind = OnnxNotFoundError if isinstance(error, FileNotFoundError) else OnnxAccessError
    return kind(f"cannot read {what}: {error.strerror}")


def _parsed(data: bytes, name: str) -> onnx.ModelProto:
    for start, what in _OTHER_FILES.items():
        if re.match(start, data):
            raise OnnxError(f"{name} {what}")
    try:
        return onnx.ModelProto.FromString(data)
    except DecodeError:
        raise OnnxError(f"{name} is not an ONNX model, or it is damaged or cut short") from None


def _contents(path: Path) -> bytes:
    try:
        if (size := path.stat().st_size) > _MAX_MODEL_BYTES:
            raise OnnxError(f"{path} has {size:,} bytes, and an ONNX model has under 2 GiB. Is it the external data?")
        return path.read_bytes()
    except OSError as error:
        raise _access_error(str(path), error) from None


def read_model(source: Any) -> tuple[onnx.ModelProto, Path | None]:
    """The model without its external data, and its file if it has one."""
    path, name = None, "this data"
    if isinstance(source, onnx.ModelProto):
        model = source
    elif isinstance(source, bytes | bytearray | memoryview):
        model = _parsed(bytes(source), name)
    elif isinstance(source, str | os.PathLike):
        path, name = as_path(source, "an ONNX model"), os.fspath(source)
        model = _parsed(_contents(path), name)
    elif isinstance(source, io.BufferedIOBase | io.RawIOBase):
        if isinstance(opened := getattr(source, "name", None), str):
            path, name = Path(opened), opened
        model = _parsed(source.read() or b"", name)
    else:
        raise DTypeError(
            f"load_onnx takes a path, bytes, a binary file or an onnx.ModelProto, not a {type(source).__name__}"
        )
    if not model.graph.output or not model.opset_import:
        raise OnnxError(f"{name} is not a whole ONNX model: it names no {'opset' if model.graph.output else 'output'}")
    return model, path


def _own_folders(model: Path) -> list[Path]:
    """Hugging Face's cache fills a snapshot with links, to its repository's blobs or to those that all share."""
    folder = model.parent.resolve()
    repositories = [up.parent for up in folder.parents if up.name == "snapshots" and "--" in up.parent.name]
    return [folder, *(owner / "blobs" for each in repositories for owner in (each, each.parent))]


def _data_file(model: Path, location: str) -> Path:
    relative = PureWindowsPath(location)  # which knows the separators and roots of every system
    if location and "\0" not in location and not relative.anchor and ".." not in relative.parts:
        found = Path(os.path.realpath(model.parent.joinpath(*relative.parts)))
        if any(map(found.is_relative_to, _own_folders(model))) or found.parent == model.resolve().parent:
            return found
    raise OnnxError(f"the external data {location!r} is not within the model's folder, so it will not be read")


def _external_bytes(tensor: onnx.TensorProto, model: Path | None, needed: int) -> bytes:
    entries = {entry.key: entry.value for entry in tensor.external_data}
    location = os.fsdecode(entries.get("location", ""))
    if model is None:
        raise OnnxError(f"`{tensor.name}` is in the external data {location!r}. Pass the model's path to load_onnx.")
    path = _data_file(model, location)
    try:
        size = path.stat().st_size
        if not path.is_file():
            raise OnnxError(f"the external data {path} is not a regular file")
        offset, length = int(entries.get("offset", 0)), int(entries.get("length", 0)) or needed
        with path.open("rb") as file:
            if file.read(len(_LFS_POINTER)) == _LFS_POINTER:
                raise OnnxError(f"the external data {path} {_NOT_FETCHED}")
            if offset < 0 or length != needed or offset + length > size:
                raise OnnxError(
                    f"`{tensor.name}`, of shape {tuple(tensor.dims)}, cannot be {length:,} bytes from offset "
                    f"{offset:,} of {path}, which has {size:,}. The file is cut short, or belongs to another model."
                )
            file.seek(offset)
            return file.read(length)
    except OSError as error:
        raise _access_error(f"{path}, the external data that must be beside the model", error) from None


def _bits(code: int) -> int:
    """Those under a byte are packed."""
    packed = re.search(r"(?:INT|FLOAT)([246])(?!\d)", onnx.TensorProto.DataType.Name(code))
    return int(packed[1]) if packed else 8 * onnx.helper.tensor_dtype_to_np_dtype(code).itemsize


def read_tensor(tensor: onnx.TensorProto | onnx.SparseTensorProto, model: Path | None) -> HostArray:
    name = tensor.values.name if isinstance(tensor, onnx.SparseTensorProto) else tensor.name
    count = math.prod(tensor.dims)
    if min(tensor.dims, default=0) < 0 or count > MAX_ELEMENTS:
        raise OnnxError(f"`{name}` has shape {tuple(tensor.dims)}, and a tensor holds 0 to {MAX_ELEMENTS:,} elements")
    try:
        if isinstance(tensor, onnx.SparseTensorProto):
            values, indices = read_tensor(tensor.values, model), read_tensor(tensor.indices, model)
            if values.shape != indices.shape[:1] or indices.min(initial=0) < 0:  # which NumPy would repeat or wrap
                raise ValueError("each of its values needs one index, from 0 up")
            dense = np.zeros(tuple(tensor.dims), values.dtype)
            dense.flat[indices if indices.ndim == 1 else np.ravel_multi_index(tuple(indices.T), dense.shape)] = values
            return dense
        if tensor.data_location == onnx.TensorProto.EXTERNAL:
            data = _external_bytes(tensor, model, -(-count * _bits(tensor.data_type) // 8))
            tensor = onnx.TensorProto(dims=tensor.dims, data_type=tensor.data_type, raw_data=data)
        array = numpy_helper.to_array(tensor)
        return np.asarray(array.view(np.uint8) != 0) if array.dtype == bool else array  # a kernel takes only 0 and 1
    except OnnxError:
        raise
    except (ValueError, TypeError, LookupError) as error:
        raise OnnxError(f"the tensor `{name}` is damaged: {error}") from None

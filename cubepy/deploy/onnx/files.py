"""Reads a model and its tensors. A model is not trusted: it can name no file outside its own folder."""

from __future__ import annotations

import math
import os
from pathlib import Path, PureWindowsPath
from typing import Any

import numpy as np
import onnx
from google.protobuf.message import DecodeError
from onnx import numpy_helper

from cubepy.dsl.types import HostArray
from cubepy.errors import DTypeError, OnnxAccessError, OnnxError, OnnxNotFoundError
from cubepy.runtime.arrays import MAX_ELEMENTS

_MAX_MODEL_BYTES = 2**31 - 1  # protobuf's


def _access_error(what: str, error: OSError) -> OnnxAccessError:
    kind = OnnxNotFoundError if isinstance(error, FileNotFoundError) else OnnxAccessError
    return kind(f"cannot read {what}: {error.strerror}")


def _parsed(data: bytes, name: str) -> onnx.ModelProto:
    if data.startswith(b"version https://git-lfs"):
        raise OnnxError(f"{name} is a Git LFS pointer, and not the model itself. Fetch it with `git lfs pull`.")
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
        path, name = Path(source), os.fspath(source)
        model = _parsed(_contents(path), name)
    else:
        raise DTypeError(f"load_onnx takes a path, bytes or an onnx.ModelProto, not a {type(source).__name__}")
    if not model.graph.output or not model.opset_import:
        raise OnnxError(f"{name} is not a whole ONNX model: it names no {'opset' if model.graph.output else 'output'}")
    return model, path


def _data_file(model: Path, location: str) -> Path:
    spelling = PureWindowsPath(location)  # which knows the separators and roots of every system
    if location and "\0" not in location and not spelling.anchor and ".." not in spelling.parts:
        found = Path(os.path.realpath(model.parent.joinpath(*spelling.parts)))
        # Hugging Face's cache makes the model and its data links, both into one other folder.
        if found.is_relative_to(model.parent.resolve()) or found.parent == model.resolve().parent:
            return found
    raise OnnxError(f"the external data {location!r} is not within the model's folder, so it will not be read")


def _external_bytes(tensor: onnx.TensorProto, model: Path | None, most: int) -> bytes:
    entries = {entry.key: entry.value for entry in tensor.external_data}
    location = entries.get("location", "")
    if model is None:
        raise OnnxError(f"`{tensor.name}` is in the external data {location!r}. Pass the model's path to load_onnx.")
    path = _data_file(model, location)
    try:
        size = path.stat().st_size
        if not path.is_file():
            raise OnnxError(f"the external data {path} is not a regular file")
        offset = int(entries.get("offset", 0))
        length = int(entries.get("length", min(max(size - offset, 0), most)))
        if offset < 0 or not 0 <= length <= most or offset + length > size:
            raise OnnxError(
                f"`{tensor.name}`, of shape {tuple(tensor.dims)}, cannot be {length:,} bytes from offset {offset:,} of "
                f"{path}, which has {size:,}. The file is cut short, or belongs to another model."
            )
        with path.open("rb") as file:
            file.seek(offset)
            return file.read(length)
    except OSError as error:
        raise _access_error(f"{path}, the external data that must be beside the model", error) from None


def read_tensor(tensor: onnx.TensorProto | onnx.SparseTensorProto, model: Path | None) -> HostArray:
    name = tensor.values.name if isinstance(tensor, onnx.SparseTensorProto) else tensor.name
    count = math.prod(tensor.dims)
    if min(tensor.dims, default=0) < 0 or count > MAX_ELEMENTS:
        raise OnnxError(f"`{name}` has shape {tuple(tensor.dims)}, and a tensor holds 0 to {MAX_ELEMENTS:,} elements")
    try:
        if isinstance(tensor, onnx.SparseTensorProto):
            values, indices = read_tensor(tensor.values, model), read_tensor(tensor.indices, model)
            dense = np.zeros(tuple(tensor.dims), values.dtype)
            dense.flat[indices if indices.ndim == 1 else np.ravel_multi_index(tuple(indices.T), dense.shape)] = values
            return dense
        if tensor.data_location == onnx.TensorProto.EXTERNAL:
            most = count * onnx.helper.tensor_dtype_to_np_dtype(tensor.data_type).itemsize
            data = _external_bytes(tensor, model, most)
            tensor = onnx.TensorProto(dims=tensor.dims, data_type=tensor.data_type, raw_data=data)
        return numpy_helper.to_array(tensor)
    except OnnxError:
        raise
    except (ValueError, TypeError, LookupError) as error:
        raise OnnxError(f"the tensor `{name}` is damaged: {error}") from None

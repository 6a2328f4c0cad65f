"""Inference requests and responses of the Open Inference Protocol, with its binary tensor extension."""

from __future__ import annotations

import json
import re
from collections.abc import Iterator, Mapping, Sequence
from http import HTTPStatus
from typing import Any, NamedTuple

import numpy as np

from cubepy.dsl.types import HostArray
from cubepy.serve import tensor_data
from cubepy.serve.limits import HTTPError, Limits, NonFinite, quoted
from cubepy.serve.signature import DATATYPES, Signature, TensorSpec

JSON_LENGTH_HEADER = "Inference-Header-Content-Length"
_MAX_RANK = 32
_KINDS = {str: "a string", list: "an array", dict: "an object", bool: "true or false", int: "an integer"}
# Of other extensions. To ignore one would give an answer that the client did not ask for.
_UNSUPPORTED = ("classification", "shared_memory_region", "sequence_id")
# The closing quote is optional, so that no text is scanned twice.
_STRING = re.compile(rb'"(?:[^"\\]++|\\.)*+"?', re.DOTALL)
_STEPS = bytes.maketrans(b"[{]}", b"\x01\x01\xff\xff")
_NOT_BRACKETS = bytes(set(range(256)) - set(b"[{]}"))
_SCANNED_AT_ONCE = 1 << 16


class InferenceRequest(NamedTuple):
    id: str | None
    inputs: list[HostArray]  # in the signature's order
    outputs: dict[str, bool]  # by name, whether each is wanted as bytes
    timeout_ms: float | None


def _require_shallow(text: bytes, limit: int) -> None:
    if text.count(b"[") + text.count(b"{") <= limit:
        return
    steps, depth = np.frombuffer(_STRING.sub(b"", text).translate(_STEPS, _NOT_BRACKETS), np.int8), 0
    for start in range(0, len(steps), _SCANNED_AT_ONCE):
        depths = depth + np.cumsum(steps[start : start + _SCANNED_AT_ONCE])
        if depths.max() > limit:
            raise HTTPError(f"the JSON is nested more than {limit} deep")
        depth = depths[-1]


def _parse(body: bytes, end: int, limits: Limits) -> Any:
    _require_shallow(text := body[:end], limits.nesting)
    try:
        return json.loads(text.decode("utf-8-sig"), parse_constant=NonFinite)
    except UnicodeDecodeError as error:
        raise HTTPError(
            f"the JSON is not UTF-8 at byte {error.start}. If binary data follows it, send {JSON_LENGTH_HEADER}."
        ) from None
    except ValueError as error:
        part = "the body" if end == len(body) else f"what {JSON_LENGTH_HEADER} marks off, {end} bytes,"
        raise HTTPError(f"{part} is not valid JSON: {str(error).partition(';')[0]}") from None


def _optional(holder: Mapping[str, Any], key: str, kind: type, default: Any = None) -> Any:
    if (value := holder.get(key)) is None:
        return default
    if type(value) is not kind:
        raise HTTPError(f"{key} must be {_KINDS[kind]}, not {quoted(value)}")
    return value


def _required(holder: Mapping[str, Any], key: str, kind: type) -> Any:
    if (value := _optional(holder, key, kind)) is None:
        raise HTTPError(f"{key} is missing")
    return value


def _parameters(holder: Mapping[str, Any]) -> dict[str, Any]:
    parameters: dict[str, Any] = _optional(holder, "parameters", dict, {})
    for name in _UNSUPPORTED:
        if parameters.get(name):
            raise HTTPError(f"the parameter {name} belongs to an extension that this server lacks")
    return parameters


def _matched(entries: list[Any], specs: Sequence[TensorSpec], role: str) -> Iterator[tuple[TensorSpec, dict[str, Any]]]:
    by_name, seen = {spec.name: spec for spec in specs}, set()
    for entry in entries:
        if not isinstance(entry, dict) or not isinstance(name := entry.get("name"), str):
            raise HTTPError(f"each of {role}s must be an object with a name")
        if name not in by_name:
            raise HTTPError(f"the model has no {role} {quoted(name)}. It has {', '.join(map(quoted, by_name))}.")
        if name in seen:
            raise HTTPError(f"{role} {quoted(name)} is listed twice")
        seen.add(name)
        yield by_name[name], entry


def _shape(entry: Mapping[str, Any], spec: TensorSpec, limits: Limits) -> list[int]:
    shape: list[int] = _required(entry, "shape", list)
    if len(shape) > _MAX_RANK or not all(type(size) is int and 0 < size < 2**64 for size in shape):
        raise HTTPError(f"shape must be up to {_MAX_RANK} integers from 1 up, not {quoted(shape)}")
    if not spec.fits(shape):
        raise HTTPError(f"shape must be {spec.metadata()['shape']}, where -1 is any size, not {shape}")
    if shape[0] > limits.rows:
        message = f"it has {shape[0]:,} rows, and a request may have {limits.rows:,}"
        raise HTTPError(message, HTTPStatus.REQUEST_ENTITY_TOO_LARGE)
    return shape


def _tensor(
    entry: Mapping[str, Any], spec: TensorSpec, binary: memoryview, limits: Limits
) -> tuple[HostArray, memoryview]:
    """With the binary data that is left."""
    if (datatype := _required(entry, "datatype", str)) not in (spec.datatype, spec.wider):
        allowed = " or ".join(filter(None, (spec.datatype, spec.wider)))
        raise HTTPError(f"datatype must be {allowed}, not {quoted(datatype)}")
    shape, size = _shape(entry, spec, limits), _optional(_parameters(entry), "binary_data_size", int)
    if size is None:
        return tensor_data.from_json(_required(entry, "data", list), spec.datatype, shape), binary
    if entry.get("data") is not None:
        raise HTTPError("it has both data and binary_data_size")
    if not 0 <= size <= len(binary):
        raise HTTPError(f"binary_data_size is {quoted(size)}, but {len(binary)} bytes are left after the JSON")
    array = tensor_data.from_bytes(binary[:size], datatype, shape)
    return array if datatype == spec.datatype else tensor_data.narrowed(array, spec.datatype), binary[size:]


def _inputs(entries: list[Any], specs: Sequence[TensorSpec], binary: memoryview, limits: Limits) -> list[HostArray]:
    arrays = {}
    for spec, entry in _matched(entries, specs, "input"):
        try:
            arrays[spec.name], binary = _tensor(entry, spec, binary, limits)
        except HTTPError as error:
            raise HTTPError(f"input {quoted(spec.name)}: {error}", error.status) from None
    if missing := [spec.name for spec in specs if spec.name not in arrays]:
        raise HTTPError(f"input {quoted(missing[0])} is missing")
    if len(binary):
        raise HTTPError(f"{len(binary)} bytes follow the last input's binary data")
    return [arrays[spec.name] for spec in specs]


def json_end(body: bytes, json_length: str | None) -> int:
    """`json_length` is the header that says where binary data starts."""
    if json_length is not None and not (re.fullmatch("[0-9]{1,19}", json_length) and int(json_length) <= len(body)):
        raise HTTPError(f"{JSON_LENGTH_HEADER} must be from 0 to the body's {len(body)}, not {quoted(json_length)}")
    return len(body) if json_length is None else int(json_length)


def decode(body: bytes, end: int, signature: Signature, limits: Limits) -> InferenceRequest:
    """The JSON stops at `end`."""
    if not isinstance(request := _parse(body, end, limits), dict):
        raise HTTPError(f'the body must be a JSON object with "inputs", not {quoted(request)}')
    parameters = _parameters(request)
    as_bytes = _optional(parameters, "binary_data_output", bool, False)
    outputs = {
        spec.name: _optional(_parameters(entry), "binary_data", bool, as_bytes)
        for spec, entry in _matched(_optional(request, "outputs", list, []), signature.outputs, "output")
    }
    if not 0 <= (microseconds := _optional(parameters, "timeout", int, 0)) < 2**63:
        raise HTTPError(f"timeout must be a number of microseconds from 0 up, not {quoted(microseconds)}")
    return InferenceRequest(
        _optional(request, "id", str),
        _inputs(_required(request, "inputs", list), signature.inputs, memoryview(body)[end:], limits),
        outputs or {spec.name: as_bytes for spec in signature.outputs},
        microseconds / 1e3 or None,
    )


def encode(
    heading: Mapping[str, Any], inference: InferenceRequest, signature: Signature, arrays: Sequence[HostArray]
) -> tuple[bytes, int | None]:
    """The body, and the length of its JSON if binary data follows that."""
    results = {spec.name: (spec, array) for spec, array in zip(signature.outputs, arrays, strict=True)}
    entries, binary = [], []
    for name, as_bytes in inference.outputs.items():
        spec, array = results[name]
        array = array.astype(DATATYPES[spec.datatype], copy=False)  # a device may have held it in 32 bits
        entry: dict[str, Any] = {"name": name, "datatype": spec.datatype, "shape": array.shape}
        if as_bytes:
            binary.append(array.tobytes())
            entries.append(entry | {"parameters": {"binary_data_size": array.nbytes}})
        else:
            entries.append(entry | {"data": array.ravel().tolist()})
    response = {**heading, **({} if inference.id is None else {"id": inference.id}), "outputs": entries}
    text = json.dumps(response, separators=(",", ":")).encode()
    return b"".join([text, *binary]), len(text) if binary else None

"""Positions, plane operations and fragments. A fragment is an array of (rows, columns, planes)."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from cubepy.backends.cpu.batch import Batch, Mask
from cubepy.dsl.ir import Instruction, Op
from cubepy.dsl.types import HostArray, ScalarType, from_storage, to_storage

PLANE_SIZE = 32

_COMBINERS: dict[str, np.ufunc] = {
    "sum": np.add,
    "product": np.multiply,
    "min": np.minimum,
    "max": np.maximum,
    "all": np.logical_and,
    "any": np.logical_or,
}


def position(batch: Batch, name: str) -> Any:
    match name:
        case "cube_column":
            return (batch.cube_of + batch.first_cube).astype(np.uint32)
        case "unit":
            return batch.unit_of.astype(np.uint32)
        case "plane" | "lane":
            return np.divmod(batch.unit_of, PLANE_SIZE)[name == "lane"].astype(np.uint32)
        case "plane_size":
            return np.uint32(PLANE_SIZE)
    return np.uint32(0)  # all cubes are in the first row


def _by_plane(batch: Batch, mask: Mask, value: Any, idle: Any) -> HostArray:
    """A (planes, lanes) array, with `idle` where a lane is not running or past the cube's end."""
    cubes = np.where(mask.bits, value, idle).reshape(batch.cubes, batch.cube_units)
    return np.pad(cubes, ((0, 0), (0, -batch.cube_units % PLANE_SIZE)), constant_values=idle).reshape(-1, PLANE_SIZE)


def _by_unit(batch: Batch, planes: HostArray) -> HostArray:
    lanes = np.broadcast_to(planes, (len(planes), PLANE_SIZE))
    return lanes.reshape(batch.cubes, -1)[:, : batch.cube_units].reshape(-1)


def _neutral(name: str, dtype: ScalarType) -> Any:
    lowest, highest = (-np.inf, np.inf) if dtype.is_float else (dtype.lowest, dtype.highest)
    return dtype.dtype.type({"min": highest, "max": lowest, "product": 1, "all": 1}.get(name, 0))


def step(instruction: Instruction) -> Callable[..., Any]:
    op, type_ = instruction.op, instruction.type
    reach, _, name = str(instruction.detail).rpartition("_")

    def reduce(batch: Batch, mask: Mask, value: Any) -> HostArray:
        lanes = _by_plane(batch, mask, value, _neutral(name, type_))
        return _by_unit(batch, _COMBINERS[name].reduce(lanes, axis=1, dtype=lanes.dtype, keepdims=True))

    def scan(batch: Batch, mask: Mask, value: Any) -> HostArray:
        lanes = _by_plane(batch, mask, value, _neutral(name, type_))
        if reach == "exclusive":
            lanes = np.pad(lanes[:, :-1], ((0, 0), (1, 0)), constant_values=_neutral(name, type_))
        return _by_unit(batch, _COMBINERS[name].accumulate(lanes, axis=1, dtype=lanes.dtype))

    def shuffle(batch: Batch, mask: Mask, value: Any, lane: Any) -> HostArray:
        lanes = _by_plane(batch, mask, value, _neutral("sum", type_))
        sources = _by_plane(batch, mask, lane, np.uint32(0)) % PLANE_SIZE
        return _by_unit(batch, np.take_along_axis(lanes, sources, axis=1))

    def ballot(batch: Batch, mask: Mask, vote: Any) -> HostArray:
        words = np.packbits(_by_plane(batch, mask, vote, np.False_), axis=1, bitorder="little").view("<u4")
        return np.pad(_by_unit(batch, words)[None], ((0, 3), (0, 0)))

    def fill(batch: Batch, mask: Mask, value: Any) -> HostArray:
        return np.broadcast_to(_per_plane(batch, value), (type_.rows, type_.columns, batch.size // PLANE_SIZE))

    def load(batch: Batch, mask: Mask, offset: Any, stride: Any) -> Any:
        addresses = _tile(batch, mask, instruction, type_, offset, stride)
        return from_storage(batch.memories[instruction.place].data[addresses], type_.element)

    def store(batch: Batch, mask: Mask, offset: Any, stride: Any, value: HostArray) -> None:
        addresses = _tile(batch, mask, instruction, instruction.args[2].type, offset, stride)
        running = _per_plane(batch, mask.bits)
        stored = to_storage(value[..., running], instruction.place.element)
        batch.memories[instruction.place].data[addresses[..., running]] = stored

    def multiply(batch: Batch, mask: Mask, a: HostArray, b: HostArray, total: HostArray) -> Any:
        left, right = (np.moveaxis(operand, -1, 0).astype(np.float32, order="C") for operand in (a, b))
        return (np.moveaxis(left @ right, 0, -1) + total).astype(total.dtype)

    def extract(batch: Batch, mask: Mask, value: HostArray) -> HostArray:
        return _by_unit(batch, value[_held(len(value), instruction.detail)].T)

    def construct(batch: Batch, mask: Mask, *elements: Any) -> HostArray:
        value = np.empty((type_.rows, type_.columns, batch.size // PLANE_SIZE), type_.element.dtype)
        for k, element in enumerate(elements):
            value[_held(type_.rows, k)] = np.broadcast_to(element, batch.size).reshape(-1, PLANE_SIZE).T
        return value

    steps: dict[Op, Callable[..., Any]] = {
        Op.PLANE_REDUCE: reduce,
        Op.PLANE_SCAN: scan,
        Op.PLANE_SHUFFLE: shuffle,
        Op.PLANE_BALLOT: ballot,
        Op.FRAGMENT_FILL: fill,
        Op.FRAGMENT_CONVERT: lambda batch, mask, value: value.astype(type_.element.dtype),
        Op.FRAGMENT_LOAD: load,
        Op.FRAGMENT_STORE: store,
        Op.FRAGMENT_EXTRACT: extract,
        Op.FRAGMENT_CONSTRUCT: construct,
        Op.FRAGMENT_MMA: multiply,
    }
    return steps[op]


def _held(rows: int, element: int) -> tuple[HostArray, HostArray]:
    """The row and column of that element of each lane. As on NVIDIA's GPUs, a lane has a pair from each 8 by 8."""
    lanes, (across, down) = np.arange(PLANE_SIZE), divmod(element // 2, rows // 8)
    return 8 * down + lanes // 4, 8 * across + lanes % 4 * 2 + element % 2


def _per_plane(batch: Batch, value: Any) -> HostArray:
    return np.broadcast_to(value, batch.size)[::PLANE_SIZE]


def _tile(batch: Batch, mask: Mask, access: Instruction, kind: Any, offset: Any, stride: Any) -> HostArray:
    """The address of each element of each plane's fragment."""
    storage = batch.memories[access.place]
    rows, columns = np.arange(kind.rows)[:, None, None], np.arange(kind.columns)[None, :, None]
    line, within = (columns, rows) if access.detail else (rows, columns)
    addresses = np.clip(_per_plane(batch, offset) + line * _per_plane(batch, stride) + within, 0, storage.length - 1)
    if storage.base is not None:
        addresses = addresses + _per_plane(batch, storage.base)
    if batch.detector:  # the plane's first unit answers for the access
        running = _per_plane(batch, mask.bits)
        batch.detector.access(batch, access, _per_plane(batch, batch.numbers)[running], addresses[..., running])
    return addresses  # type: ignore[no-any-return]

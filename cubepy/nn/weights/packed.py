"""A weight in a few bits, which stays so in a GPU's memory."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, ClassVar, Self

import numpy as np

from cubepy.dsl.annotations import DType
from cubepy.dsl.foreign import is_bf16_array
from cubepy.dsl.types import F32, HostArray, ScalarType, as_dtype
from cubepy.errors import ArgumentError, DTypeError, RangeError, ShapeError
from cubepy.kernels.layout import Shape
from cubepy.kernels.matmul.packing import Packing
from cubepy.kernels.matmul.weight_formats import WeightField, WeightFormat, numbers_for
from cubepy.nn.module import Module
from cubepy.nn.stored import StoredWeight
from cubepy.nn.weights import gguf, rounding
from cubepy.nn.weights.split import binding_limit, hold, in_parts, row_spans, whole
from cubepy.runtime.arrays import convert_in_range
from cubepy.runtime.device import Device, queue_of
from cubepy.tensors import Tensor
from cubepy.tensors.ops import creation, joining, packing, splitting
from cubepy.tensors.schedule.execution import realise

# Weights that are worked on at a time: for NumPy about what a cache holds, and for a GPU enough to hide its launches.
_HOST_CHUNK, _DEVICE_CHUNK = 1 << 19, 1 << 24


class PackedWeight(Module, StoredWeight):
    """A frozen weight in a `WeightFormat`. Assigned to a module's attribute, it reads as a tensor of `dtype`.

    It is made from a matrix of numbers for each of the format's fields, as they are stored, or by a class method.
    """

    GGUF_FORMATS: ClassVar[tuple[str, ...]] = tuple(gguf.FORMATS)

    like: Tensor

    def __init__(
        self,
        format: WeightFormat,
        fields: Sequence[Any],
        shape: Sequence[int],
        *,
        dtype: DType = None,
        device: Device | str | None = None,
    ) -> None:
        if not isinstance(format, WeightFormat):
            raise DTypeError(f"a packed weight's format is an nn.WeightFormat, not {format!r}")
        if len(fields) != len(format.fields):
            raise ArgumentError(f"{format.name} has {len(format.fields)} fields, not {len(fields)}")
        rows, depth = _matrix_shape(shape)
        numbers = [
            _stored(f"field {k} of {format.name}", field, given, (rows, numbers_for(depth, field)))
            for k, (field, given) in enumerate(zip(format.fields, fields, strict=True))
        ]
        self._join(format, lambda start, stop: [each[start:stop] for each in numbers], (rows, depth), dtype, device)

    @classmethod
    def from_gguf(
        cls, data: Any, format: str, shape: Sequence[int], *, dtype: DType = None, device: Device | str | None = None
    ) -> Self:
        """From the bytes of a GGUF file's matrix. `shape` is in NumPy's order, which is the file's reversed."""
        format = getattr(format, "name", format)  # as the `gguf` package has it
        if not isinstance(format, str) or format not in gguf.FORMATS:
            raise ArgumentError(f"cubepy reads GGUF's {', '.join(gguf.FORMATS)}, and not the format {format!r}")
        form, block, size, fields_of = gguf.FORMATS[format]
        rows, depth = _matrix_shape(shape)
        data = np.frombuffer(data, np.uint8) if isinstance(data, bytes | bytearray | memoryview) else np.asarray(data)
        if data.dtype != np.uint8:
            raise DTypeError(f"a GGUF tensor's data is bytes or an array of uint8, not of {data.dtype}")
        if depth % block:
            raise ShapeError(f"{format} has blocks of {block}, and so no rows of {depth}. Is the shape reversed?")
        if data.size != (wanted := rows * depth // block * size):
            raise ShapeError(f"a {format} matrix of shape {(rows, depth)} takes {wanted:,} bytes, not {data.size:,}")

        def fields(start: int, stop: int) -> list[HostArray]:
            blocks = np.ascontiguousarray(by_row[start:stop]).reshape(-1, size)
            return [each.reshape(stop - start, -1) for each in fields_of(blocks)]

        by_row, weight = data.reshape(rows, -1), cls.__new__(cls)
        weight._join(form, fields, (rows, depth), dtype, device)
        return weight

    @classmethod
    def quantize(cls, weight: Any, width: str, *, dtype: DType = None, device: Device | str | None = None) -> Self:
        """A matrix or a convolution's filters as "int4" or "int8", rounded on the device a few rows at a time.

        A tensor keeps its dtype and device, unless others are given.
        """
        if not isinstance(width, str) or width not in rounding.FORMATS:
            raise ArgumentError(f"a weight is quantized to {' or '.join(map(repr, rounding.FORMATS))}, not {width!r}")
        if isinstance(weight, Tensor):
            device, dtype = weight.device if device is None else device, weight.dtype if dtype is None else dtype
            weight = weight.detach()
        elif not is_bf16_array(weight):
            weight = creation.as_numbers(weight, F32)
        if weight.ndim < 2 or not weight.size:
            raise ShapeError(f"only a weight with two or more axes and some elements is quantized, not {weight.shape}")
        depth, limit = math.prod(weight.shape[1:]), binding_limit(device)
        chunk = min(_HOST_CHUNK if queue_of(device).runs_numpy else _DEVICE_CHUNK, limit // 8)

        def rounded(start: int, stop: int) -> Sequence[Tensor]:
            given = splitting.rows_of(weight, start, stop) if isinstance(weight, Tensor) else weight[start:stop]
            return _computed(rounding.rounded(packing.as_rows(creation.tensor(given, device=device)), taps, width))

        def part(first: int, end: int) -> Sequence[Tensor]:
            chunks = [rounded(first + start, first + stop) for start, stop in row_spans(end - first, depth, chunk)]
            return chunks[0] if len(chunks) == 1 else _computed([joining.concat(x) for x in zip(*chunks, strict=True)])

        taps, row_bytes = weight.shape[2:], -(-depth * rounding.FORMATS[width].fields[0].bits // 32) * 4
        codes, scales = zip(*(part(*span) for span in row_spans(len(weight), row_bytes, limit)), strict=True)
        packed = cls.__new__(cls)
        packed._hold(
            rounding.FORMATS[width], {"codes": whole(codes), "scales": whole(scales)}, weight.shape, dtype, device
        )
        return packed

    def _join(
        self,
        form: WeightFormat,
        fields: Callable[[int, int], Sequence[HostArray]],
        shape: tuple[int, int],
        dtype: DType,
        device: creation.Where,
    ) -> None:
        layout = Packing(shape[1], form, F32)
        length = layout.joined_starts[-1]

        def part(first: int, end: int) -> Tensor:
            def fill(span: tuple[int, int]) -> None:
                words[slice(*span)] = packing.joined(layout, fields(first + span[0], first + span[1]))

            words = np.empty((end - first, length), np.uint32)
            with ThreadPoolExecutor(4) as threads:
                list(threads.map(fill, row_spans(end - first, shape[1], _HOST_CHUNK)))
            return creation.tensor(words, device=device)

        self._hold(form, {"words": in_parts(shape[0], 4 * length, binding_limit(device), part)}, shape, dtype, device)

    def _hold(
        self, form: WeightFormat, arrays: Mapping[str, Any], shape: Shape, dtype: DType, device: creation.Where
    ) -> None:
        if not (wanted := as_dtype(F32 if dtype is None else dtype)).is_float:
            raise DTypeError(f"a packed weight reads as floats, not as {wanted}")
        self.format, self.shape, self._arrays = form, tuple(shape), tuple(arrays)
        for name, array in arrays.items():
            hold(self, name, array)
        self.register_buffer("like", creation.tensor(0, wanted, device=device), persistent=False)  # which `to` converts

    def forward(self) -> Tensor:
        """The weight, which is unpacked only if something other than a matmul, convolution or look-up reads it."""
        return packing.unpacked(
            [getattr(self, name) for name in self._arrays], self.shape, self.format, self.like.dtype
        )

    def extra_repr(self) -> str:
        return self.format.name


def _computed(tensors: Sequence[Tensor]) -> Sequence[Tensor]:
    realise([each._node for each in tensors])
    return tensors


def _matrix_shape(shape: Sequence[int]) -> tuple[int, int]:
    if len(sizes := creation.as_shape(shape)) != 2 or 0 in sizes:
        raise ShapeError(f"a packed matrix has some rows and some columns, not shape {sizes}")
    return sizes[0], sizes[1]


def _stored(what: str, field: WeightField, given: Any, shape: Shape) -> HostArray:
    values = creation.as_numbers(given, None)
    if values.shape != shape:
        raise ShapeError(f"{what} must have shape {shape}, not {values.shape}")
    if isinstance(field.kind, ScalarType):
        return convert_in_range(values, field.kind, what)
    if values.dtype.kind == "f":
        raise DTypeError(f"{what} takes integers, not {values.dtype}")
    lowest = -(1 << field.bits - 1) * field.is_signed
    for extreme in int(values.min()), int(values.max()):
        if not lowest <= extreme < lowest + (1 << field.bits):
            raise RangeError(f"{what} holds {lowest} to {lowest + (1 << field.bits) - 1}, and not {extreme}")
    return values

"""What a model declares of its inputs, and the checks of what it is given."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from onnx import TypeProto

from cubepy.dsl.foreign import as_numpy
from cubepy.dsl.types import F32, F64, ScalarType, promote
from cubepy.errors import ArgumentError, DTypeError, ShapeError
from cubepy.importers.onnx.values import DTYPES, HOST_DTYPES, Place, Value, Wide
from cubepy.nn.conversion import converted, fitted
from cubepy.runtime.arrays import convert_in_range
from cubepy.runtime.sizes.dims import Dim
from cubepy.tensors import Tensor
from cubepy.tensors.ops import creation, overflow

Dimensions = tuple[int | str | None, ...]


def innermost(declared: TypeProto) -> TypeProto:
    """That of the tensors within sequences and optionals."""
    while (kind := declared.WhichOneof("value")) in ("sequence_type", "optional_type"):
        declared = getattr(declared, kind).elem_type
    return declared


def dimensions(declared: TypeProto) -> Dimensions | None:
    """Each is a size, or a name or None if it may vary. None if even the rank may."""
    if not declared.tensor_type.HasField("shape"):
        return None
    axes = declared.tensor_type.shape.dim
    return tuple(d.dim_value if d.HasField("dim_value") and d.dim_value >= 0 else d.dim_param or None for d in axes)


@dataclass(frozen=True)
class Input:
    name: str
    dtype: ScalarType
    shape: Dimensions | None
    is_optional: bool
    is_sequence: bool
    decides_shape: bool  # whether a shape or a branch depends on its values
    is_multiplied: bool  # whether a matmul or convolution reads it
    is_computed_with: bool  # and not only cast to float
    stays_wide: bool  # whether it is f32 in a model of halves too

    @classmethod
    def of(cls, name: str, declared: TypeProto, **uses: bool) -> Input:
        is_optional = declared.HasField("optional_type")
        is_sequence = (declared.optional_type.elem_type if is_optional else declared).HasField("sequence_type")
        tensors = innermost(declared)
        shape = None if is_sequence else dimensions(tensors)
        return cls(name, DTYPES[tensors.tensor_type.elem_type], shape, is_optional, is_sequence, **uses)

    def accepted(self, given: Any, place: Place) -> Value:
        if given is None:
            if not self.is_optional:
                raise DTypeError(f"this model needs its input `{self.name}`")
            return None
        if isinstance(given, Mapping):  # as ONNX Runtime takes them
            raise DTypeError(f"the input `{self.name}` cannot be a dict. To pass inputs by name, write net(**inputs).")
        if not self.is_sequence:
            return self._one(given, place)
        if not isinstance(given, list | tuple):
            raise DTypeError(f"the input `{self.name}` is a list of tensors, not a {type(given).__name__}")
        return [self._one(item, place) for item in given]

    def _one(self, given: Any, place: Place) -> Value:
        half = place.half if self.dtype is F32 and not self.stays_wide else None
        value = self._converted(given, place, half)
        return Wide(value, half) if half and value.dtype is F32 else value

    def _converted(self, given: Any, place: Place, half: ScalarType | None) -> Value:
        is_rounded = self.dtype is F64 and not self.is_computed_with and "f64" not in place.device.features
        dtype = half if half and self.is_multiplied else place.held(F32 if is_rounded else self.dtype)
        if isinstance(given, Tensor):
            self._require_shape(given.shape)
            fits = given.dtype.is_float if dtype.is_float else promote(given.dtype, dtype) is dtype
            if not fits:
                raise DTypeError(self._mismatch(given.dtype))
            return given if given.dtype in (dtype, half) else overflow.converted(given, dtype)
        given = as_numpy(given)
        is_python = not isinstance(given, np.ndarray | np.generic)
        if not is_python and given.dtype == HOST_DTYPES[self.dtype]:
            given = np.asarray(given, self.dtype.dtype)  # NumPy does not count bfloat16 as a float
        numbers = creation.as_numbers(given, self.dtype)
        self._require_shape(numbers.shape)
        kinds = ("fiu" if is_python else "f") if dtype.is_float else "b" if dtype.is_bool else "biu"
        if numbers.dtype.kind not in kinds and numbers.size:
            raise DTypeError(self._mismatch(numbers.dtype))
        what = f"the input `{self.name}`"
        if self.decides_shape and is_python:  # which `cb.jit` also takes as fixed
            return convert_in_range(numbers, self.dtype, what).astype(HOST_DTYPES[self.dtype])
        if self.is_multiplied or not dtype.is_float:  # and so is no mask
            return creation.tensor(convert_in_range(numbers, dtype, what), dtype, device=place.device)
        if half:
            fitted(numbers, half, what, is_lenient=True)  # it stays f32, but what follows from it would overflow
        return converted(numbers, dtype, place.device, what)

    def _mismatch(self, found: object) -> str:
        return f"the input `{self.name}` holds {self.dtype}, not {found}. Convert it with .astype()."

    def _require_shape(self, shape: tuple[int, ...]) -> None:
        if self.shape is None:
            return
        pairs = zip(self.shape, shape, strict=False)
        if len(shape) != len(self.shape) or any(isinstance(own, int) and own != size for own, size in pairs):
            wanted = ", ".join("?" if size is None else str(size) for size in self.shape)
            raise ShapeError(f"the input `{self.name}` has shape ({wanted}) in this model, not {shape}")


def _as_dim(name: str, bounds: Any) -> Dim:
    if isinstance(bounds, Dim):
        return bounds
    low, high = bounds if isinstance(bounds, tuple | list) and len(bounds) == 2 else (1, bounds)
    return Dim(name, min=low, max=high)


def named_axes(inputs: Sequence[Input], bounds: Mapping[str, Any]) -> dict[str, dict[int, Dim]]:
    """For each input, the dims of its axes that have bounds."""
    names = dict.fromkeys(size for each in inputs for size in each.shape or () if isinstance(size, str))
    if unknown := [name for name in bounds if name not in names]:
        known = f"Their axes are named {', '.join(map(repr, names))}." if names else "None of their axes has a name."
        raise ArgumentError(f"this model's inputs have no axis named {unknown[0]!r}. {known}")
    dims: dict[Any, Dim] = {name: _as_dim(name, each) for name, each in bounds.items()}
    found = {each.name: {k: dims[size] for k, size in enumerate(each.shape or ()) if size in dims} for each in inputs}
    return {name: axes for name, axes in found.items() if axes}

"""The axes whose sizes vary from request to request, and the values with which they may be padded."""

from __future__ import annotations

import bisect
import functools
import math
import numbers
from collections.abc import Container, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from cubepy.dsl.types import HostArray
from cubepy.errors import ArgumentError, DTypeError, RangeError, ShapeError
from cubepy.nn.serving.arrays import BatchKey, Shapes
from cubepy.runtime.sizes.dims import Dim

_KEYS_KEPT = 4096


class Extent(NamedTuple):
    """Of one row of a request that may be padded."""

    shapes: Shapes
    elements: int  # of the inputs that may be padded
    padding: tuple[HostArray | None, ...]  # for each input


def doubling(sizes: range) -> list[int]:
    """The smallest of these, the largest, and the next one from each power of two between."""
    places = {bisect.bisect_left(sizes, 1 << k) for k in range(sizes[-1].bit_length() + 1)}
    return sorted({sizes[min(place, len(sizes) - 1)] for place in places})


def padding_as(name: str, value: Any, dtype: np.dtype[Any]) -> HostArray:
    """A float may be rounded. Nothing else may change."""
    try:
        with np.errstate(over="raise", invalid="raise"):
            converted = np.array(value, dtype)
        if isinstance(value, numbers.Real | np.bool_) if dtype.kind in "fc" else converted.item() == value:
            return converted
    except (ArithmeticError, TypeError, ValueError):
        pass
    raise RangeError(f"`{name}` holds {dtype}, so it cannot be padded with {value!r}")


def _without(shape: tuple[int, ...], axes: Container[int]) -> tuple[int, ...]:
    """A row's shape as a key has it, with -1 for these axes of the input."""
    return tuple(-1 if axis in axes else size for axis, size in enumerate(shape, 1))


class Axes:
    """`names` are those of the model's inputs by position. `rows` is the dim of axis 0, and `dims` has the others."""

    def __init__(
        self, names: Sequence[str], dims: Mapping[str, Mapping[int, Dim]], padding: Mapping[str, Any] | None
    ) -> None:
        self.names, self.dims = names, {name: dict(axes) for name, axes in dims.items()}
        rows = {axes.pop(0) for axes in self.dims.values() if 0 in axes}
        if len(rows) > 1 or any(rows & {*axes.values()} for axes in self.dims.values()):
            raise ArgumentError("axis 0 is the rows, so it has the same dim in every input, and no other axis has that")
        self.rows = rows.pop() if rows else None
        if not isinstance(padding, Mapping | None) or any(np.ndim(value) for value in (padding or {}).values()):
            raise DTypeError(f'padding gives one value for each input, as in {{"ids": 0}}, not {padding!r}')
        self._padding = dict(padding or {})
        self._padded = self._padded_dims()
        self.has_padding = bool(self._padded)
        self.may_pad = True  # until padding is seen to change an answer
        self._placed = functools.lru_cache(_KEYS_KEPT)(self._place)
        self.form = functools.lru_cache(_KEYS_KEPT)(self._form)

    def _padded_dims(self) -> set[Dim]:
        """Those that have a padding value in all their inputs."""
        dims = {name: {*axes.values()} for name, axes in self.dims.items()}
        bare = {dim: name for name in dims if name not in self._padding for dim in dims[name]}
        for name in self._padding:
            if not dims.get(name):
                varying = ", ".join(f"`{each}`" for each in dims if dims[each])
                advice = "Give it one with `dynamic_shapes=` or `--dim`, and for a bundle do so at export."
                raise ArgumentError(
                    f"`{name}` cannot be padded, since it is no input with a dim after axis 0. "
                    + (f"Those are {varying}." if varying else advice)
                )
            if dims[name] <= bare.keys():
                dim = min(dims[name], key=str)
                raise ArgumentError(
                    f"`{bare[dim]}` needs a padding value too, since it shares `{dim.name}` with `{name}`"
                )
        return {dim for name in self._padding for dim in dims[name]} - bare.keys()

    def names_in(self, key: BatchKey) -> list[str]:
        count = len(key[1]) - len(key[0])
        return [*self.names[:count], *(f"input_{k}" for k in range(len(self.names), count)), *key[0]]

    def dims_in(self, key: BatchKey) -> list[dict[int, Dim]]:
        """For each input, by axis."""
        found = []
        for name, (shape, _) in zip(self.names_in(key), key[1], strict=True):
            rank, axes = 1 + len(shape), self.dims.get(name, {})
            if missing := [axis for axis in axes if not -rank < axis < rank]:
                raise ShapeError(f"`{name}` needs an axis {missing[0]} after its rows, and each row has shape {shape}")
            found.append({axis % rank: dim for axis, dim in axes.items()})
        return found

    def _form(self, key: BatchKey) -> BatchKey:
        """Without the sizes of dims, so one for all the batches that a plan can run."""
        pairs = zip(self.dims_in(key), key[1], strict=True)
        return key[0], tuple((_without(shape, axes), dtype) for axes, (shape, dtype) in pairs)

    def place(self, key: BatchKey) -> tuple[BatchKey, Extent | None]:
        """The key of the batches that a request may join. One that breaks the bounds is refused before it joins any."""
        if not self.dims:
            return key, None
        padded = self._placed(key)
        return padded if self.may_pad else (key, None)

    def _place(self, key: BatchKey) -> tuple[BatchKey, Extent | None]:
        sizes: dict[Dim, tuple[int, str]] = {}
        described, padding, elements = [], [], 0
        for name, axes, (shape, dtype) in zip(self.names_in(key), self.dims_in(key), key[1], strict=True):
            for axis, dim in axes.items():
                size, where = shape[axis - 1], f"axis {axis} of `{name}`"
                dim._require(size, where)
                if (first := sizes.setdefault(dim, (size, where)))[0] != size:
                    raise ShapeError(f"`{dim.name}` is {first[0]} in {first[1]}, but {size} in {where}")
            common = _without(shape, [axis for axis, dim in axes.items() if dim in self._padded])
            described.append((common, dtype))
            padding.append(padding_as(name, self._padding[name], dtype) if common != shape else None)
            elements += math.prod(shape) * (common != shape)
        if tuple(described) == key[1]:
            return key, None
        return (key[0], tuple(described)), Extent(tuple(shape for shape, _ in key[1]), elements, tuple(padding))

    def examples(self, key: BatchKey, inputs: Sequence[HostArray]) -> Iterator[list[HostArray]]:
        """The request, repeated or cut to sizes that span the bounds."""
        dims = self.dims_in(key)
        steps = {dim: doubling(dim.sizes) for axes in dims for dim in axes.values()}
        for step in range(max(map(len, steps.values()), default=1)):
            example = list(inputs)
            for k, axes in enumerate(dims):
                for axis, dim in axes.items():
                    if inputs[k].shape[axis]:
                        example[k] = example[k].take(range(steps[dim][: step + 1][-1]), axis, mode="wrap")
            yield example

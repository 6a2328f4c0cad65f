"""A request's arguments as arrays of rows, and a model's result as arrays that can be cut by row."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, Protocol, runtime_checkable

import numpy as np

from cubepy.dsl.foreign import as_numpy
from cubepy.dsl.types import HostArray
from cubepy.errors import ArgumentError, DTypeError, ShapeError
from cubepy.nn.data import as_rows
from cubepy.tensors import trees

# The names of the inputs given by keyword, which come last, and each input's trailing shape and dtype.
# Requests with one key can share a batch.
BatchKey = tuple[tuple[str, ...], tuple[tuple[tuple[int, ...], np.dtype[Any]], ...]]
Shapes = tuple[tuple[int, ...], ...]  # of one row of each input, or of each output


def _as_input(name: str, value: Any) -> HostArray:
    if isinstance(value, Mapping) or (isinstance(value, tuple) and value and isinstance(value[0], _ArrayLike)):
        stars = "**" if isinstance(value, Mapping) else "*"
        raise DTypeError(f"{name} is a {type(value).__name__}, not an array. Pass several inputs as `{stars}inputs`.")
    if isinstance(value, np.ma.MaskedArray):
        raise DTypeError(f"{name} has a mask, which a batch would lose. Fill it first, with .filled(value).")
    return np.asarray(as_rows(name, value))


def as_inputs(positional: Sequence[Any], named: Mapping[str, Any]) -> tuple[BatchKey, list[HostArray]]:
    names = tuple(sorted(named)) if named else ()
    arrays = [*positional, *[named[name] for name in names]] if names else [*positional]
    if not arrays:
        raise ArgumentError("a request needs at least one array")
    described = []
    for k, array in enumerate(arrays):
        if type(array) is not np.ndarray or not array.ndim:
            name = f"input {k}" if k < len(positional) else f"`{names[k - len(positional)]}`"
            array = arrays[k] = _as_input(name, array)
        if len(array) != len(arrays[0]):
            raise ShapeError(f"the inputs must have equal numbers of rows, not {len(arrays[0])} and {len(array)}")
        described.append((array.shape[1:], array.dtype))
    if not len(arrays[0]):
        raise ShapeError(f"a request needs at least one row, and this has shape {arrays[0].shape}")
    return (names, tuple(described)), arrays


def as_arguments(value: Any) -> tuple[Sequence[Any], Mapping[str, Any]]:
    """Of what a hook returns: a tuple is several inputs, and a mapping names them."""
    if isinstance(value, Mapping):
        return (), value
    return (value if isinstance(value, tuple) else (value,)), {}


def call(model: Any, names: Sequence[str], inputs: Sequence[Any]) -> Any:
    count = len(inputs) - len(names)
    return model(*inputs[:count], **dict(zip(names, inputs[count:], strict=True)))


@runtime_checkable
class _ArrayLike(Protocol):
    def __array__(self) -> HostArray: ...


class Outputs(NamedTuple):
    tree: trees.Tree
    arrays: list[HostArray]

    @property
    def shapes(self) -> Shapes:
        return tuple(array.shape[1:] for array in self.arrays)

    def rows(self, start: int, stop: int, shapes: Shapes | None = None) -> Outputs:
        """A copy, so that no caller holds or sees another's rows. Each is cut to `shapes`."""
        if shapes is None:
            return Outputs(self.tree, [array[start:stop].copy() for array in self.arrays])
        pairs = zip(self.arrays, shapes, strict=True)
        return Outputs(self.tree, [array[start:stop, *map(slice, shape)].copy() for array, shape in pairs])

    def value(self) -> Any:
        return self.arrays[0] if self.tree is None else trees.unflatten(self.tree, iter(self.arrays))


def _require_only_arrays(tree: trees.Tree) -> None:
    if tree is not None:
        kind, labels, branches = tree
        if isinstance(kind, str) and labels[1] is not None:
            raise DTypeError(
                f"the model's result holds a {labels[0].__name__}, which cannot be divided among callers. "
                "Return an array with one row per input row, or a tuple, list, dict or dataclass of them."
            )
        for branch in branches:
            _require_only_arrays(branch)


def read_outputs(result: Any, rows: int) -> Outputs:
    found: list[Any] = []
    tree = trees.flatten(result, found, also=(np.ndarray, _ArrayLike))
    _require_only_arrays(tree)
    if not found:
        raise DTypeError(f"the model returned {result!r}, which holds no array")
    arrays = [np.asanyarray(as_numpy(item)) for item in found]
    for array in arrays:
        if array.shape[:1] != (rows,):
            raise ShapeError(f"the model must return one row per input row, but gave shape {array.shape} for {rows}")
    return Outputs(tree, arrays)


def joined(parts: Sequence[Outputs]) -> Outputs:
    forms = [(part.tree, [(array.shape[1:], array.dtype.kind) for array in part.arrays]) for part in parts]
    if any(form != forms[0] for form in forms):
        raise ShapeError("the model gave outputs of different forms for the parts of a request that was split")
    columns = zip(*(part.arrays for part in parts), strict=True)
    return Outputs(parts[0].tree, [np.concatenate(column) for column in columns])

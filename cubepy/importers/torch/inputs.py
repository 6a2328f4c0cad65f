"""What a model was imported for, and the checks of what it is given."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from cubepy.dsl.foreign import HOST_ARRAYS, is_bf16
from cubepy.dsl.types import BF16, F32, I32, I64, ScalarType, find_dtype, promote
from cubepy.errors import ArgumentError, DTypeError, ShapeError, UnsupportedTorchError
from cubepy.importers.torch.dtypes import DTYPES, Place
from cubepy.kernels.layout import Shape
from cubepy.nn.conversion import converted
from cubepy.runtime.arrays import convert_in_range
from cubepy.runtime.sizes.dims import Dim
from cubepy.tensors import Tensor, trees
from cubepy.tensors.ops import creation, overflow

ARRAYS = (np.generic, *HOST_ARRAYS)


def flattened(given: Mapping[str, Any]) -> tuple[dict[str, trees.Tree], list[Any]]:
    leaves: list[Any] = []
    trees.register_holders(dict(given), ARRAYS)
    return {name: trees.flatten(value, leaves, also=ARRAYS) for name, value in given.items()}, leaves


def _paths(tree: trees.Tree, path: str) -> Iterator[str]:
    if tree is None:
        yield path
    elif tree[0] is not trees.OTHER:
        for key, branch in zip(tree[1] or range(len(tree[2])), tree[2], strict=True):
            yield from _paths(branch, f"{path}[{key!r}]")


def leaf_names(arguments: Mapping[str, trees.Tree]) -> list[str]:
    return [path for name, tree in arguments.items() for path in _paths(tree, name)]


def dtype_for(example: Any, float: ScalarType) -> ScalarType:
    """What PyTorch would be given for it. Only its own tensors are taken at their word."""
    if isinstance(example, torch.Tensor):
        if example.dtype not in DTYPES or example.layout is not torch.strided or example.is_nested:
            raise UnsupportedTorchError(f"an input is {example.dtype} in {example.layout}, which cubepy lacks")
        return DTYPES[example.dtype]
    own = example.dtype if isinstance(example, Tensor) else find_dtype(creation.as_numbers(example, None).dtype) or I32
    return float if own.is_float else I64 if own is I32 else own


def accepted(given: Any, dtype: ScalarType, name: str, place: Place) -> Tensor:
    """As a tensor that stands for one of PyTorch's `dtype`."""
    held, what = place.held(dtype), f"the input `{name}`"
    if isinstance(given, Tensor):
        if given.dtype is held or (dtype, given.dtype) in ((I64, I32), (F32, place.half)):
            return given
        if not (given.dtype.is_float if held.is_float else promote(given.dtype, held) is held or given.dtype is I64):
            raise DTypeError(f"{what} holds {dtype} in this model, not {given.dtype}. Convert it with .astype().")
        if given.dtype is I64:
            return overflow.narrowed(given, held, f"{what} does not fit in {held}")
        return place.converted(given, I64) if dtype is I64 else overflow.converted(given, held)
    numbers = creation.as_numbers(given, dtype)
    kinds = ("f" if isinstance(given, ARRAYS) else "fiu") if held.is_float else "b" if held.is_bool else "biu"
    if numbers.dtype.kind not in kinds and numbers.size:
        raise DTypeError(f"{what} holds {dtype} in this model, not {numbers.dtype}. Convert it with .astype().")
    if held.is_float:
        is_half = dtype is F32 and place.half is (BF16 if is_bf16(given) else find_dtype(numbers.dtype)) is not None
        return converted(numbers, place.half if is_half and place.half else held, place.device, what)
    if held is I64 and I32.holds(int(numbers.min(initial=0)), int(numbers.max(initial=0))):
        held = I32
    return creation.tensor(convert_in_range(numbers, held, what), held, device=place.device)


def _shown(tree: trees.Tree) -> str:
    if tree is None:
        return "tensor"
    kind, labels, branches = tree
    if kind is trees.OTHER:
        return repr(trees.unflatten(tree, iter(())))
    keys = [f"{label}=" for label in labels] if labels else [""] * len(branches)
    return f"{kind.__name__}({', '.join(key + _shown(each) for key, each in zip(keys, branches, strict=True))})"


@dataclass(frozen=True)
class Inputs:
    arguments: dict[str, trees.Tree]
    dtypes: Sequence[ScalarType]
    shapes: Sequence[tuple[int | str | Dim, ...]]  # a string is a size that the program's own guards check

    def leaves(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> tuple[dict[str, Any], list[Any]]:
        """A call's arguments by name, and the tensors in them."""
        given = dict(zip(self.arguments, args, strict=False))
        kwargs = {name: value for name, value in kwargs.items() if value is not None or name in self.arguments}
        if len(args) > len(given) or any(name in given or name not in self.arguments for name in kwargs):
            found = f"{len(args)} by position" + "".join(f" and `{name}`" for name in kwargs)
            raise DTypeError(f"this model's inputs are {', '.join(self.arguments) or 'none'}, and it got {found}")
        given |= kwargs
        leaves: list[Any] = []
        for name, tree in self.arguments.items():
            if name not in given:
                raise DTypeError(f"this model needs its input `{name}`" + f", {_shown(tree)}" * (tree is not None))
            if tree is None and isinstance(given[name], int | float | list):
                leaves.append(given[name])
            elif (own := trees.flatten(given[name], leaves, also=ARRAYS)) != tree:
                advice = " To pass inputs by name, write net(**inputs)." * isinstance(given[name], Mapping) * (not tree)
                raise DTypeError(f"this model was imported with `{name}` as {_shown(tree)}, not {_shown(own)}.{advice}")
        return given, leaves

    def require_shapes(self, shapes: Sequence[Shape], names: Sequence[str]) -> None:
        first: dict[Dim, tuple[Any, str]] = {}
        for wanted, shape, name in zip(self.shapes, shapes, names, strict=True):
            pairs = list(zip(wanted, shape, strict=False))
            if len(shape) != len(wanted) or any(isinstance(own, int) and own != size for own, size in pairs):
                sizes = ", ".join(own.name if isinstance(own, Dim) else str(own) for own in wanted)
                raise ShapeError(
                    f"the input `{name}` has shape ({sizes}) in this model, not {shape}."
                    + " To let an axis vary, import the model with dynamic_shapes." * (len(shape) == len(wanted))
                )
            for dim, size in ((own, size) for own, size in pairs if isinstance(own, Dim)):
                if not (dim.min <= size <= dim.max and size % dim.multiple_of == 0):
                    raise ShapeError(f"`{dim.name}` is {size} in the input `{name}`, and must be {dim.bounds}")
                before, where = first.setdefault(dim, (size, name))
                if before != size:
                    raise ShapeError(f"`{dim.name}` is {before} in the input `{where}`, and {size} in `{name}`")

    def dims(self) -> dict[tuple[int, int], Dim]:
        axes = ((k, axis, own) for k, shape in enumerate(self.shapes) for axis, own in enumerate(shape))
        return {(k, axis): own for k, axis, own in axes if isinstance(own, Dim)}


def any_size(name: str, lowest: int | None = None, highest: Any = None) -> Dim:
    is_bounded = isinstance(highest, int) and highest < I32.highest
    return Dim(name, min=max(lowest or 1, 1), max=highest if is_bounded else I32.highest)


def _as_dim(given: Any, name: str) -> Dim | None:
    if isinstance(given, Dim):
        return given
    if isinstance(given, torch.export.Dim):
        return any_size(given.__name__, given.min, given.max)
    if isinstance(given, type(torch.export.Dim.AUTO)):
        return None if given.type.name == "STATIC" else any_size(name, given.min, given.max)
    if given is None or isinstance(given, int):
        return None
    raise DTypeError(f"dynamic_shapes gives {name} as {given!r}. It takes a cb.Dim, PyTorch's own, or None.")


def _axes_by_leaf(tree: trees.Tree, given: Any, path: str) -> Iterator[Any]:
    """`given` is nested as the argument is."""
    if tree is None:
        yield given
    elif tree[0] is not trees.OTHER:
        keys = tree[1] or range(len(tree[2]))
        if isinstance(given, list | tuple) and len(given) == len(keys):
            given = dict(zip(keys, given, strict=True))
        if not (given is None or (isinstance(given, Mapping) and all(key in keys for key in given))):
            raise ArgumentError(f"dynamic_shapes must nest as `{path}` does, which is {_shown(tree)}")
        for key, branch in zip(keys, tree[2], strict=True):
            yield from _axes_by_leaf(branch, (given or {}).get(key), f"{path}[{key!r}]")


def declared_shapes(
    arguments: dict[str, trees.Tree], shapes: Sequence[Shape], dynamic_shapes: Any
) -> list[tuple[int | str | Dim, ...]]:
    whole = dict, tuple(arguments), tuple(arguments.values())
    if isinstance(dynamic_shapes, Mapping) and (unknown := [key for key in dynamic_shapes if key not in arguments]):
        raise ArgumentError(f"dynamic_shapes names {unknown[0]!r}, and the example's inputs are {', '.join(arguments)}")
    declared: list[tuple[int | str | Dim, ...]] = []
    by_leaf = _axes_by_leaf(whole, dynamic_shapes, "the example")
    for name, shape, given in zip(leaf_names(arguments), shapes, by_leaf, strict=True):
        axes = dict(enumerate(given)) if isinstance(given, list | tuple) else {} if given is None else given
        if not isinstance(axes, Mapping) or not all(axis in range(-len(shape), len(shape)) for axis in axes):
            raise ArgumentError(
                f"dynamic_shapes maps axes of `{name}`, of shape {shape}, to dims, and is not {given!r}"
            )
        dims = {axis % len(shape): _as_dim(dim, f"{name}.shape[{axis}]") for axis, dim in axes.items()}
        declared.append(tuple(dims.get(axis) or size for axis, size in enumerate(shape)))
    return declared

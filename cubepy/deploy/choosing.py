"""Finds the plan of an entry that takes some inputs, and the values of its expressions."""

from __future__ import annotations

from collections.abc import Sequence

from cubepy.deploy.format.contents import Buffer, Entry, Variant
from cubepy.deploy.format.formulas import specs_of
from cubepy.deploy.format.sizing import values_of
from cubepy.errors import ShapeError
from cubepy.runtime.sizes.expressions import Operation

Shapes = Sequence[tuple[int, ...]]


def choose_plan(entry: Entry, shapes: Shapes, buffers: Sequence[Buffer]) -> tuple[Variant, list[int]]:
    dims = None
    for variant in entry.variants:
        if _has_constants_of(variant, shapes):
            dims = _dims(entry, variant, shapes)
            if (values := values_of(variant, dims, buffers)) is not None:
                return variant, values
    if dims is not None:
        sizes = ", ".join(f"`{dim.name}` is {size}" for dim, size in zip(entry.dims, dims, strict=True))
        raise ShapeError(f"the bundle has no plan for these inputs, where {sizes or 'no size varies'}")

    def described(shapes: Sequence[tuple[int | str, ...]]) -> str:
        texts = (f"({', '.join(map(str, shape))}{',' * (len(shape) == 1)})" for shape in shapes)
        return ", ".join(f"{port.name} {text}" for port, text in zip(entry.variants[0].inputs, texts, strict=True))

    taken = (described([spec.shape for spec in specs_of(entry, each, each.inputs)]) for each in entry.variants)
    raise ShapeError(
        f"the bundle takes {' or '.join(dict.fromkeys(taken))}, not {described(shapes)}. "
        "It runs the shapes that it was exported for, and `dynamic_shapes=` or `batch_sizes=` adds more."
    )


def _has_constants_of(variant: Variant, shapes: Shapes) -> bool:
    for port, shape in zip(variant.inputs, shapes, strict=True):
        axes = [variant.expressions[axis] for axis in port.shape]
        if len(axes) != len(shape) or any(
            axis.operation == Operation.CONSTANT and axis.left != size for axis, size in zip(axes, shape, strict=True)
        ):
            return False
    return True


def _dims(entry: Entry, variant: Variant, shapes: Shapes) -> list[int]:
    bound: dict[int, tuple[int, str]] = {}
    for port, shape in zip(variant.inputs, shapes, strict=True):
        for axis, (expression, size) in enumerate(zip(port.shape, shape, strict=True)):
            operation, number, _ = variant.expressions[expression]
            if operation == Operation.DIM:
                dim, where = entry.dims[number], f"axis {axis} of `{port.name}`"
                dim._require(size, where)
                if (first := bound.setdefault(number, (size, where)))[0] != size:
                    raise ShapeError(f"`{dim.name}` is {first[0]} in {first[1]}, but {size} in {where}")
    return [bound[number][0] for number in range(len(entry.dims))]

"""Kernels with one unit for each element, or for each vector of them."""

from __future__ import annotations

import math
from typing import Any

from cubepy.dsl.annotations import Array, Const, i32
from cubepy.dsl.function import func
from cubepy.dsl.intrinsics import check_index, index
from cubepy.dsl.types import I32
from cubepy.kernels.formula import Access, Fused, Recipe, evaluate_and_store, reading
from cubepy.kernels.heuristics.elementwise import band_height
from cubepy.kernels.layout import View, unravel
from cubepy.runtime.arrays import MAX_ELEMENTS, Dense
from cubepy.runtime.launch.kernel import kernel
from cubepy.runtime.sizes.symbols import highest


@kernel(checked=False)
def elementwise(fused: Fused) -> None:
    evaluate_and_store(fused, index(), ())


@kernel(checked=False)
def elementwise_in_bands(fused: Fused, vectors: i32, width: i32, height: Const[int]) -> None:
    """Units go down each column of a band of rows in turn, so that they read neighbours in a transposed operand too."""
    band, column, row = unravel(index(), (0, width, height))
    vector = (band * height + row) * width + column
    if vector < vectors:
        evaluate_and_store(fused, vector, ())


def _band(fused: Fused, size: int) -> tuple[int, int] | None:
    """Its width in vectors and its height, if an operand has its neighbours in different rows of the result."""
    for data, (access, _, _, shape, strides) in fused.operands:
        if access is Access.GATHER and 1 in strides[:-1]:
            width, rest = divmod(math.prod(shape[strides.index(1) + 1 :]), fused.lanes)
            if not rest and (height := band_height(highest(size), highest(width), data.dtype.size)):
                return width, height
    return None


def apply(recipe: Recipe) -> None:
    """Fill the recipe's flat `outs`."""
    (size,) = recipe.outs[0].shape
    lanes = recipe.lanes_for(size)
    if not size:
        return
    fused, vectors = recipe.bind(lanes), -(-size // lanes)
    if recipe.is_total and (band := _band(fused, size)):
        elementwise_in_bands.forall(vectors + -vectors % math.prod(band))(fused, vectors, *band)
    else:
        elementwise.forall(vectors)(fused)


def copy(view: View) -> Dense:
    out = Dense.empty(view.data.stream, view.data.dtype, (math.prod(view.layout.shape),))
    apply(reading(view)._replace(outs=(out,)))
    return out


def contiguous(view: View) -> Dense:
    """The elements in row-major order, without a copy if they already are."""
    return view.data.reshaped(math.prod(view.layout.shape)) if view.layout.is_dense else copy(view)


@func
def narrow_index(given: Any) -> Any:
    """As i32. One that wrapped could pass for a valid index, so it becomes one that no array has."""
    narrow = i32(given)
    return narrow if given.dtype(narrow) == given and (narrow < 0) == (given < 0) else MAX_ELEMENTS


@kernel(checked=False)
def check_labels(out: Array[i32], labels: Array[Any], classes: i32, ignored: i32) -> None:
    i = index()
    out[i] = label = narrow_index(labels[i])
    if label != ignored:
        check_index(labels[i], classes, "class label")


def checked_labels(labels: View, classes: int, ignored: int) -> Dense:
    """The labels as i32. One that is neither a class nor `ignored` is a `BoundsError`."""
    source = contiguous(labels)
    out = Dense.empty(source.stream, I32, source.shape)
    check_labels.forall(source.shape[0])(out, source, classes, ignored)
    return out

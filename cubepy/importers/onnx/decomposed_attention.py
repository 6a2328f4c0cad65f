"""Runs the nodes that `patterns` took for attention. Only now are the shapes known, and with them whether it is."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from cubepy.dsl.mathematics import where
from cubepy.dsl.types import F32
from cubepy.importers.onnx.graph import Op
from cubepy.importers.onnx.ops.contrib.linear import factors_of
from cubepy.importers.onnx.ops.elementwise import wide
from cubepy.importers.onnx.running import Subgraph
from cubepy.importers.onnx.values import Value, Wide
from cubepy.kernels.layout import Shape
from cubepy.nn.layers.attention import scaled_dot_product_attention
from cubepy.tensors import Tensor
from cubepy.tensors.ops import creation
from cubepy.tensors.ops.arithmetic import common_shape, promoted

# The ops that may stand between the matmul and the softmax, and which of their inputs the scores may be.
SCORE_INPUTS = {"Add": (0, 1), "Mul": (0, 1), "Div": (0,), "Where": (1, 2), "Cast": (0,)}
_MASKED = -1e30  # so low that adding a score leaves it as it is


class ScoreOp(NamedTuple):
    """A node that scales or masks the scores."""

    name: str
    position: int  # of the scores among the inputs
    inputs: tuple[int, ...]


def _number(value: Value) -> float:
    """NaN unless it is one number, known when planning."""
    return float(value.item()) if isinstance(value, np.ndarray) and value.size == 1 else math.nan


def _is_movable(factor: float) -> bool:
    """Whether it can be applied earlier or later than the model says, with no overflow."""
    return 1e-6 < factor < 1e6


def _scale_and_mask(
    score_ops: Sequence[ScoreOp], shape: Shape, trains: bool, original: Subgraph
) -> tuple[float, Tensor | None] | None:
    """The ops as `scores * scale + mask`, if they are that."""
    scale, mask = 1.0, None
    for op, position, inputs in score_ops:
        others = [original.values[slot] for k, slot in enumerate(inputs) if k != position]
        if common_shape(op, [shape, *(each.shape for each in others)]) != shape:
            return None
        if op == "Add":
            added = others[0].tensor if isinstance(others[0], Wide) else original.place.tensor(others[0])
            mask = added if mask is None else wide(mask) + wide(added)
        elif op == "Where":
            # A row that is all filled gives the scores no gradient, which it would if the fill were added.
            fill = _number(others[1])
            if not fill <= (-math.inf if trains or (mask is not None and mask.requires_grad) else _MASKED):
                return None
            kept, condition = creation.zeros((), F32) if mask is None else wide(mask), original.place.tensor(others[0])
            mask = where(condition, kept, fill) if position == 1 else where(condition, fill, kept)
        elif op != "Cast":
            number = _number(others[0])
            if not _is_movable(number):
                return None
            factor = number if op == "Mul" else 1 / number
            scale, mask = scale * factor, None if mask is None else wide(mask) * factor
    return scale, mask


def _unscaled(product: Tensor, x: Value, factor: Value) -> tuple[Tensor, float]:
    if isinstance(x, Tensor) and x.shape == product.shape and _is_movable(_number(factor)):
        return x, _number(factor)
    return product, 1.0


def _attention(
    query: Tensor,
    keys: Tensor,
    value: Tensor,
    *factors: Value,
    score_ops: list[ScoreOp],
    axis: int,
    products: Sequence[Mapping[str, Any]],
    original: Subgraph,
) -> Value:
    """`factors` are a pair whose product is the query, and one for the keys, or else None.

    `products` has the attributes of the two matmuls, which ONNX Runtime may have fused with transposes and a factor.
    """
    (plain_query, first), (plain_keys, second) = _unscaled(query, *factors[:2]), _unscaled(keys, *factors[2:])
    trains = query.requires_grad or keys.requires_grad
    (query, keys, alpha), (_, value, _) = (
        factors_of(plain_query, plain_keys, products[0]),
        factors_of(value, value, products[1]),
    )
    if (
        min(query.ndim, keys.ndim, value.ndim) > 1
        and query.dtype.is_float
        and value.dtype.is_float
        and _is_movable(alpha)
    ):
        shape = (*common_shape("MatMul", [query.shape[:-2], keys.shape[:-2]]), query.shape[-2], keys.shape[-1])
        if axis in (-1, len(shape) - 1) and (found := _scale_and_mask(score_ops, shape, trains, original)):
            query, key, values = promoted("MatMul", (query, keys.mT, value))  # a model may cast some to float
            mixed = scaled_dot_product_attention(query, key, values, found[1], scale=found[0] * alpha * first * second)
            return mixed.astype(value.dtype)
    return original()[0]


DECOMPOSED_ATTENTION = Op.of(_attention, name="DecomposedAttention", folds=False)

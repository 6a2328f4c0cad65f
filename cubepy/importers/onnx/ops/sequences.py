"""Sequences, which are lists, and optionals, which are a value or None."""

from __future__ import annotations

from typing import Any

import numpy as np

from cubepy.dsl.annotations import Const
from cubepy.dsl.types import HostArray
from cubepy.errors import BoundsError, OnnxError
from cubepy.importers.onnx.ops.shapes import pieces
from cubepy.importers.onnx.registry import op, scalar
from cubepy.importers.onnx.running import Subgraph
from cubepy.importers.onnx.values import Value
from cubepy.tensors import Tensor
from cubepy.tensors.ops import joining
from cubepy.tensors.ops.axes import unstack


def _position(given: Any, items: list[Value], last: int) -> int:
    position = last if given is None else scalar(given)
    if not -len(items) <= position <= last or last < 0:
        raise BoundsError(f"position {position} is out of range for a sequence of {len(items)}")
    return position + len(items) if position < 0 else position


@op("SequenceEmpty", folds=False)
def empty(*, dtype: int = 0) -> list[Value]:
    return []


@op("SequenceConstruct", folds=False)
def construct(*items: Value) -> list[Value]:
    return list(items)


@op("SequenceLength", folds=False, inspects=(0,))
def length(items: Value) -> HostArray:
    return np.array(len(items), np.int64)


@op("SequenceAt", folds=False)
def item_at(items: Value, position: Const[Any]) -> Value:
    return items[_position(position, items, len(items) - 1)]


@op("SequenceInsert", folds=False)
def insert(items: Value, item: Value, position: Const[Any] = None) -> list[Value]:
    at = _position(position, items, len(items))
    return [*items[:at], item, *items[at:]]


@op("SequenceErase", folds=False)
def erase(items: Value, position: Const[Any] = None) -> list[Value]:
    at = _position(position, items, len(items) - 1)
    return [*items[:at], *items[at + 1 :]]


@op("SequenceMap", folds=False)
def mapped(*inputs: Value, body: Subgraph) -> tuple[list[Value], ...]:
    columns = [each if isinstance(each, list) else [each] * len(inputs[0]) for each in inputs]
    results = [body(*items) for items in zip(*columns, strict=True)]
    return tuple([each[k] for each in results] for k in range(len(body.graph.outputs)))


@op("SplitToSequence", folds=False)
def split(x: Tensor, split: Const[Any] = None, *, axis: int, keepdims: int) -> list[Tensor]:
    if split is None and not keepdims:
        return list(unstack(x, axis))
    if not isinstance(split, list):
        each = 1 if split is None else split
        split = [min(each, x.shape[axis] - start) for start in range(0, x.shape[axis], each)]
    return pieces(x, split, axis)


@op("ConcatFromSequence", folds=False)
def concat(items: list[Tensor], *, axis: int, new_axis: int) -> Tensor:
    return (joining.stack if new_axis else joining.concat)(items, axis)


@op("Optional", folds=False)
def optional(value: Value = None, *, type: None = None) -> Value:
    return value


@op("OptionalHasElement", folds=False, inspects=(0,))
def has_element(value: Value = None) -> HostArray:
    return np.array(value is not None)


@op("OptionalGetElement", folds=False)
def element(value: Value) -> Value:
    if value is None:
        raise OnnxError("its optional input is empty")
    return value

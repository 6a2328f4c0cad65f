"""Branches and loops, which Python runs: a plan holds the branch that was taken, and every step of a loop."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from typing import Any

import numpy as np

from cubepy.dsl.annotations import Const
from cubepy.errors import OnnxError, ShapeError
from cubepy.importers.onnx.registry import op, scalar
from cubepy.importers.onnx.running import Subgraph
from cubepy.importers.onnx.values import Value, read_back
from cubepy.tensors import Tensor
from cubepy.tensors.ops import creation, joining
from cubepy.tensors.ops.axes import unstack


@op("If", folds=False)
def branch(condition: Const[Any], *, then_branch: Subgraph, else_branch: Subgraph) -> tuple[Value, ...]:
    return tuple(then_branch() if scalar(condition) else else_branch())


def _stacked(steps: Sequence[Sequence[Value]], output: int, axis: int, body: Subgraph) -> Tensor:
    """One output of the body, from every step."""
    if steps:
        return joining.stack([body.place.tensor(results[output]) for results in steps], axis)
    declared = body.graph.output_types[output].tensor_type
    shape = [size.dim_value for size in declared.shape.dim]
    shape.insert(axis % (len(shape) + 1), 0)
    return creation.zeros(shape, body.place.dtype(declared.elem_type or 1))


@op("Loop", folds=False)
def loop(trips: Const[Any] = None, condition: Value = None, *carried: Value, body: Subgraph) -> tuple[Value, ...]:
    if trips is None and condition is None:
        raise OnnxError("it has neither a trip count nor a condition, so it would never end")
    goes_on, steps = np.array(True) if condition is None else condition, []
    for step in itertools.count() if trips is None else range(scalar(trips)):
        if condition is not None and not read_back(goes_on, "its condition").item():
            break
        results = body(np.array(step, np.int64), goes_on, *carried)
        goes_on, carried = results[0], tuple(results[1 : 1 + len(carried)])
        steps.append([None] * (1 + len(carried)) + results[1 + len(carried) :])
    return *carried, *(_stacked(steps, k, 0, body) for k in range(1 + len(carried), len(body.graph.outputs)))


@op("Scan", folds=False, since=9)
def scan(
    *inputs: Tensor,
    body: Subgraph,
    num_scan_inputs: int,
    scan_input_axes: Sequence[int] = (),
    scan_input_directions: Sequence[int] = (),
    scan_output_axes: Sequence[int] = (),
    scan_output_directions: Sequence[int] = (),
) -> tuple[Value, ...]:
    count = len(inputs) - num_scan_inputs
    state, steps = list(inputs[:count]), []
    scanned = [
        unstack(x, axis or 0)[:: -1 if is_backward else 1]
        for x, axis, is_backward in itertools.zip_longest(inputs[count:], scan_input_axes, scan_input_directions)
    ]
    if len(set(map(len, scanned))) > 1:
        raise ShapeError(f"the inputs that it scans have different lengths: {list(map(len, scanned))}")
    for items in zip(*scanned, strict=True):
        results = body(*state, *items)
        state = results[:count]
        steps.append([None] * count + results[count:])
    outputs = itertools.zip_longest(range(count, len(body.graph.outputs)), scan_output_axes, scan_output_directions)
    return *state, *(_stacked(steps[:: -1 if back else 1], k, axis or 0, body) for k, axis, back in outputs)

"""Interprets a program over lazy tensors, so that fusion, gradients, `cb.jit` and export see only ordinary ops.

A node whose inputs are all known when planning is *folded*: the same op runs at once on the `cpu` device, outside any
trace, and its result is known in turn. That is how shapes are computed. Inputs and weights are never known.
`size_arithmetic` folds what depends on variable sizes.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from cubepy.errors import CubeError, DTypeError, OnnxError
from cubepy.importers.onnx import halves, integers, size_arithmetic
from cubepy.importers.onnx.graph import ABSENT, Graph, Node, Program
from cubepy.importers.onnx.registry import Call
from cubepy.importers.onnx.values import HOST_DTYPES, MAX_FOLDED, Place, Symbolic, Value, Wide, half_of
from cubepy.runtime.device import device
from cubepy.runtime.replay.capture import untraced
from cubepy.tensors import Tensor
from cubepy.tensors.ops import overflow

_MAX_CACHED = 32  # results for each node


@dataclass(frozen=True)
class Subgraph:
    """A branch or a loop's body, as a function that sees the values around it."""

    graph: Graph
    values: dict[int, Value]
    place: Place

    def __call__(self, *inputs: Value) -> list[Value]:
        if len(inputs) != len(self.graph.inputs):
            raise OnnxError(f"its subgraph takes {len(self.graph.inputs)} inputs, and is given {len(inputs)}")
        around = {slot: self.values[slot] for slot in self.graph.captures}
        return _run_graph(self.graph, around, inputs, self.place)


def run_program(program: Program, weights: Mapping[int, Tensor], inputs: Sequence[Value], place: Place) -> list[Value]:
    token = overflow.advice.set(integers.advice(place))
    try:
        with place.device:
            return _run_graph(program.graph, {**program.constants, **weights}, inputs, place)
    finally:
        overflow.advice.reset(token)


def _run_graph(graph: Graph, values: dict[int, Value], inputs: Sequence[Value], place: Place) -> list[Value]:
    values[ABSENT] = None
    values.update(zip(graph.inputs, inputs, strict=True))
    for node in graph.nodes:
        _run_node(node, values, place)
    return [values[slot] for slot in graph.outputs]


def _run_node(node: Node, values: dict[int, Value], place: Place) -> None:
    inputs = [values[slot] for slot in node.inputs]
    try:
        if any(isinstance(each, Symbolic) for each in inputs):
            results = size_arithmetic.folded(node, inputs, _folded)
            inputs = inputs if results else [_as_input(node, k, each, place) for k, each in enumerate(inputs)]
        else:
            results = _folded(node, inputs) if node.op.folds else None
        if results is None:
            subgraphs = {name: Subgraph(graph, values, place) for name, graph in node.subgraphs.items()}
            dtypes = list(map(half_of, inputs))
            if half := next(filter(None, dtypes), None):
                arguments = halves.as_arguments(node, inputs, half)
                results = halves.as_results(node, _results(node, arguments, subgraphs, place), dtypes, place)
            else:
                results = _results(node, integers.with_limits(node, inputs, place), subgraphs, place)
    except CubeError as error:
        error.args = (f"{node.label}: {error}",)
        raise
    except (ArithmeticError, AttributeError, LookupError, TypeError, ValueError) as error:
        shapes = ", ".join(str(getattr(each, "shape", type(each).__name__)) for each in inputs)
        raise OnnxError(f"{node.label} failed on inputs {shapes}: {type(error).__name__}: {error}") from error
    for slot in node.last_reads:
        del values[slot]
    values.update((slot, result) for slot, result in zip(node.outputs, results, strict=True) if slot)


def _as_input(node: Node, position: int, value: Value, place: Place) -> Value:
    is_needed = isinstance(value, Symbolic) and not node.op.parameter(position).takes_symbols
    return place.tensor(value) if is_needed else value


def _results(node: Node, inputs: list[Value], subgraphs: Mapping[str, Subgraph], place: Place) -> list[Value]:
    """One for each output, with None for those that nothing reads."""
    op = node.op
    arguments = [op.parameter(k).argument(value, place) for k, value in enumerate(inputs)]
    if op.is_users:  # it may write what it is given, which other nodes also read
        arguments = [each.copy() if isinstance(each, Tensor) else each for each in arguments]
    call = {"call": Call(node, place)} if op.takes_call else {}
    result = op.function(*arguments, **node.attributes, **subgraphs, **call)
    results = result if isinstance(result, tuple) else (result,)
    if not all(isinstance(each, Tensor | Wide | Symbolic | np.ndarray | list | None) for each in results):
        raise DTypeError(f"an op returns a tensor or a tuple of them, not {result!r}")
    if any(node.outputs[len(results) :]):
        raise OnnxError(f"it has {len(node.outputs)} outputs, and its op gave {len(results)}")
    return [results[k] if slot else None for k, slot in enumerate(node.outputs)]


def _folded(node: Node, inputs: list[Value]) -> Any:
    """Its results as arrays, or None if it is for the device."""
    if not all(each is None or isinstance(each, np.ndarray) for each in inputs):
        return None
    if any(each is not None and each.size > MAX_FOLDED for each in inputs):
        return untraced(_computed_on_host, node, inputs) if node.decides_shape else None
    key = tuple(None if each is None else (each.dtype, each.shape, each.tobytes()) for each in inputs)
    try:
        return node.folded[key]
    except KeyError:
        results = untraced(_computed_on_host, node, inputs)
    if len(node.folded) >= _MAX_CACHED:
        node.folded.clear()
    node.folded[key] = results
    return results


def _computed_on_host(node: Node, inputs: list[Value]) -> list[Value] | None:
    with device("cpu") as host:
        results = _results(node, inputs, {}, Place(host))
    if not node.decides_shape and any(each is not None and each.size > MAX_FOLDED for each in results):
        return None  # they are lazy, so nothing was computed
    return [np.asarray(each.numpy(), HOST_DTYPES[each.dtype]) if isinstance(each, Tensor) else each for each in results]

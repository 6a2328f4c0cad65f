"""Finds the values on which a shape, an axis or a branch depends."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Mapping
from typing import NamedTuple

from cubepy.dsl.ir.flows import reached
from cubepy.importers.onnx.graph import ABSENT, Graph, Node


class ShapeValues(NamedTuple):
    known: set[int]  # those that follow from shapes and constants alone, and so are computed when planning
    inputs: set[int]  # the model's own inputs among the rest


def _edges(node: Node) -> Iterator[tuple[int, int]]:
    """Pairs of a value, and one whose elements follow from its elements."""
    sources = [slot for k, slot in enumerate(node.inputs) if k not in node.op.inspects]
    for graph in node.subgraphs.values():
        # A loop's last inputs are its body's, and the body's results come round again.
        yield from zip(sources[::-1], graph.inputs[::-1], strict=False)
        yield from zip(graph.outputs, graph.inputs[node.op.name == "Loop" :], strict=False)
        yield from zip(graph.outputs[::-1], node.outputs[::-1], strict=False)
    if not node.subgraphs or node.op.name not in ("If", "Loop"):
        yield from ((source, output) for source in sources for output in node.outputs)


def find_dataflow(graph: Graph) -> tuple[Mapping[int, list[int]], Mapping[int, list[int]]]:
    """For each value, those that follow from it, and those from which it follows."""
    forward, backward = defaultdict[int, list[int]](list), defaultdict[int, list[int]](list)
    for source, result in (edge for node in graph.all_nodes() for edge in _edges(node) if ABSENT not in edge):
        forward[source].append(result)
        backward[result].append(source)
    return forward, backward


def find_shape_dependence(graph: Graph) -> ShapeValues:
    """It also marks the nodes that compute them."""
    nodes = list(graph.all_nodes())
    forward, backward = find_dataflow(graph)
    wanted, varying = [], list(graph.inputs)
    for node in nodes:
        wanted += [slot for k, slot in enumerate(node.inputs) if node.op.parameter(k).is_const]
        if node.op.name == "Loop":
            wanted += [*node.inputs[1:2], *node.subgraphs["body"].outputs[:1]]
        if node.op.is_opaque:
            varying += node.outputs
    # Where a shape follows from the data, the weights that compute it are still weights.
    known = reached(backward, set(wanted) - reached(forward, varying) - {ABSENT})
    for node in nodes:
        node.decides_shape = not known.isdisjoint(node.outputs)
    return ShapeValues(known, reached(backward, wanted).intersection(graph.inputs))

"""Puts nodes after those that they read. The standard demands it, but converters to f16 and int8 append theirs last."""

from __future__ import annotations

import graphlib
from collections.abc import Sequence

from onnx import NodeProto

from cubepy.errors import OnnxError


def _reads(node: NodeProto) -> set[str]:
    """With what its subgraphs take from outside."""
    names = set(node.input)
    for graph in (each.g for each in node.attribute if each.type == each.GRAPH):
        own = {each.name for each in (*graph.input, *graph.initializer)}.union(*(each.output for each in graph.node))
        names |= {each.name for each in graph.output}.union(*map(_reads, graph.node)) - own
    return names


def in_order(nodes: Sequence[NodeProto]) -> Sequence[NodeProto]:
    producers: dict[str, int] = {}
    for number, node in enumerate(nodes):
        for name in filter(None, node.output):
            if producers.setdefault(name, number) != number:
                raise OnnxError(f"the value `{name}` is given twice")
    needs = {k: sorted(producers[name] for name in _reads(node) if name in producers) for k, node in enumerate(nodes)}
    if all(producer < number for number, each in needs.items() for producer in each):
        return nodes
    try:
        return [nodes[number] for number in graphlib.TopologicalSorter(needs).static_order()]
    except graphlib.CycleError as error:
        raise OnnxError(f"the value `{nodes[error.args[1][0]].output[0]}` depends on itself") from None

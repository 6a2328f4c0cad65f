"""Finds ops that exporters spell out in several nodes, and that are faster or more exact as one.

The node that ends a pattern is replaced, and those before it are dropped if nothing else reads them.
"""

from __future__ import annotations

import itertools
from collections import Counter
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from cubepy.dsl.types import BF16, F16, F32, HostArray
from cubepy.importers.onnx.decomposed_attention import SCORE_INPUTS, SPELT_ATTENTION, Step
from cubepy.importers.onnx.graph import ABSENT, Graph, Node
from cubepy.importers.onnx.ops.activations import LOG_SOFTMAX_OVER
from cubepy.importers.onnx.values import DTYPES

_MAX_STEPS = 8  # between attention's first product and its softmax


def _is_to_float(cast: Node) -> bool:
    return DTYPES[cast.attributes["to"]] in (F16, BF16, F32)


class _Matcher:
    def __init__(self, graph: Graph, constants: Mapping[int, HostArray]) -> None:
        self._makers = {slot: node for node in graph.nodes for slot in node.outputs if slot}
        # Tensors are lazy, so one whose shape alone is read is never computed.
        readers = (node for node in graph.nodes if node.op.name not in ("Shape", "Size"))
        self._readers = Counter([*graph.outputs, *(slot for node in readers for slot in node.reads())])
        self._constants = constants

    def _maker(self, slot: int, *names: str, readers: int = 1) -> Node | None:
        node = self._makers.get(slot)
        return node if node and node.op.name in names and self._readers[slot] == readers else None

    def _constant(self, slot: int) -> Any:
        return self._constants[slot].tolist() if slot in self._constants and self._constants[slot].size < 64 else None

    def _kept_axes(self, reduction: Node) -> Any:
        axes = self._constant(reduction.inputs[1]) if reduction.inputs[1:] else reduction.attributes.get("axes")
        return axes if reduction.attributes["keepdims"] else None

    def log_softmax(self, node: Node) -> Node | None:
        """`s - log(sum(exp(s)))` for `s = x - max(x)`, which rounds the likeliest class's result to 0."""
        if (
            node.op.name == "Sub"
            and (log := self._maker(node.inputs[1], "Log"))
            and (total := self._maker(log.inputs[0], "ReduceSum"))
            and (weights := self._maker(total.inputs[0], "Exp"))
            and weights.inputs[0] == node.inputs[0]
            and (shifted := self._maker(node.inputs[0], "Sub", readers=2))
            and (peak := self._maker(shifted.inputs[1], "ReduceMax"))
            and peak.inputs[0] == shifted.inputs[0]
            and (axes := self._kept_axes(peak))
            and axes == self._kept_axes(total)
        ):
            return replace(
                node, op=LOG_SOFTMAX_OVER, inputs=peak.inputs[:1], attributes={"axes": axes}, typed_like=[[0]]
            )
        return None

    def _from_softmax(self, slot: int) -> list[Node]:
        """A softmax, then perhaps PyTorch's guard, which gives zeros for a row that is all masked, and casts."""
        casts: list[Node] = []
        while (cast := self._maker(slot, "Cast")) and _is_to_float(cast):
            casts, slot = [cast, *casts], cast.inputs[0]
        if (
            (guard := self._maker(slot, "Where"))
            and self._constant(guard.inputs[1]) in (0, [0])
            and (test := self._maker(guard.inputs[0], "IsNaN"))
            and test.inputs == guard.inputs[2:]
            and (softmax := self._maker(guard.inputs[2], "Softmax", readers=2))
        ):
            return [softmax, test, guard, *casts]
        return [softmax, *casts] if (softmax := self._maker(slot, "Softmax")) else []

    def _from_product(self, slot: int, most: int = _MAX_STEPS) -> list[Node]:
        """A product, and the nodes that scale and mask it on its way to `slot`."""
        if product := self._maker(slot, "MatMul"):
            return [product]
        if most and (step := self._maker(slot, *SCORE_INPUTS)) and (step.op.name != "Cast" or _is_to_float(step)):
            for scores in (step.inputs[k] for k in SCORE_INPUTS[step.op.name]):
                if step.inputs.count(scores) == 1 and (before := self._from_product(scores, most - 1)):
                    return [*before, step]
        return []

    def attention(self, node: Node) -> Node | None:
        """`softmax(query @ keys) @ value`, with any factors and masks before the softmax."""
        if (
            node.op.name != "MatMul"
            or node.inputs[0] == node.inputs[1]
            or not (weighing := self._from_softmax(node.inputs[0]))
            or not (scoring := self._from_product(weighing[0].inputs[0]))
        ):
            return None
        steps = [
            Step(step.op.name, step.inputs.index(last.outputs[0]), tuple(step.inputs))
            for last, step in itertools.pairwise(scoring)
        ]
        spelt = Graph([], [replace(each) for each in (*scoring, *weighing, node)], node.outputs, [])
        attributes = {"steps": steps, "axis": weighing[0].attributes["axis"]}
        inputs = [*scoring[0].inputs, node.inputs[1]]
        for operand in scoring[0].inputs:  # PyTorch multiplies each by the root of the scale
            scaled = self._maker(operand, "Mul")
            inputs += scaled.inputs if scaled else [ABSENT, ABSENT]
        fused = replace(node, op=SPELT_ATTENTION, inputs=inputs, attributes=attributes, subgraphs={"spelt": spelt})
        return replace(fused, typed_like=[[2]])


def replace_patterns(graph: Graph, constants: Mapping[int, HostArray]) -> None:
    for node in graph.nodes:
        for subgraph in node.subgraphs.values():
            replace_patterns(subgraph, constants)
    matcher = _Matcher(graph, constants)
    graph.nodes = [matcher.attention(node) or matcher.log_softmax(node) or node for node in graph.nodes]
    graph.prune()

"""Finds ops that exporters spell out in several nodes, and that are faster or more exact as one.

The node that ends a pattern is replaced, and those before it are dropped if nothing else reads them.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from cubepy.deploy.onnx.graph import ABSENT, Graph, Node
from cubepy.deploy.onnx.ops.activations import LOG_SOFTMAX_OVER
from cubepy.deploy.onnx.ops.attention import SPELT_ATTENTION
from cubepy.dsl.types import HostArray


class _Matcher:
    def __init__(self, graph: Graph, constants: Mapping[int, HostArray]) -> None:
        self._makers = {slot: node for node in graph.nodes for slot in node.outputs if slot}
        self._readers = Counter([*graph.outputs, *(slot for node in graph.nodes for slot in node.reads())])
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
            return replace(node, op=LOG_SOFTMAX_OVER, inputs=peak.inputs[:1], attributes={"axes": axes})
        return None

    def _softmax(self, slot: int) -> Node | None:
        """Perhaps behind PyTorch's guard, which gives zeros for a row that is all masked."""
        if (guard := self._maker(slot, "Where")) and self._constant(guard.inputs[1]) in (0, [0]):
            test = self._maker(guard.inputs[0], "IsNaN")
            return (
                self._maker(guard.inputs[2], "Softmax", readers=2) if test and test.inputs == guard.inputs[2:] else None
            )
        return self._maker(slot, "Softmax")

    def attention(self, node: Node) -> Node | None:
        """`softmax(query @ keys * factor + mask) @ value`, perhaps without the factor or the mask."""
        if node.op.name != "MatMul" or not (softmax := self._softmax(node.inputs[0])):
            return None
        added = self._maker(softmax.inputs[0], "Add")
        for scores, mask in (added.inputs, added.inputs[::-1]) if added else [[softmax.inputs[0], ABSENT]]:
            scaled = self._maker(scores, "Mul", "Div")
            unscaled, factor = scaled.inputs if scaled else (scores, ABSENT)
            if product := self._maker(unscaled, "MatMul"):
                attributes = {
                    "divides": scaled is not None and scaled.op.name == "Div",
                    "is_guarded": softmax.outputs[0] != node.inputs[0],
                    "softmax": softmax,
                }
                inputs = [*product.inputs, node.inputs[1], factor, mask]
                return replace(node, op=SPELT_ATTENTION, inputs=inputs, attributes=attributes)
        return None


def replace_patterns(graph: Graph, constants: Mapping[int, HostArray]) -> None:
    for node in graph.nodes:
        for subgraph in node.subgraphs.values():
            replace_patterns(subgraph, constants)
    matcher = _Matcher(graph, constants)
    graph.nodes = [matcher.attention(node) or matcher.log_softmax(node) or node for node in graph.nodes]
    graph.prune()

"""Finds ops that exporters decompose into several nodes, and that are faster or more exact as one.

The node that ends a pattern is replaced, and those before it are dropped if nothing else reads them.
"""

from __future__ import annotations

import itertools
import math
from collections import Counter
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from cubepy.dsl.types import BF16, F16, F32, HostArray
from cubepy.importers.onnx.decomposed_attention import DECOMPOSED_ATTENTION, SCORE_INPUTS, ScoreOp
from cubepy.importers.onnx.graph import ABSENT, Graph, Node
from cubepy.importers.onnx.ops.activations import LOG_SOFTMAX_OVER
from cubepy.importers.onnx.ops.signal import PHASE
from cubepy.importers.onnx.values import DTYPES

_MAX_SCORE_OPS = 8  # between attention's first matmul and its softmax
_FUSED_MATMUL = "com.microsoft.FusedMatMul"


def _is_to_float(cast: Node) -> bool:
    return DTYPES[cast.attributes["to"]] in (F16, BF16, F32)


class _Matcher:
    def __init__(self, graph: Graph, constants: Mapping[int, HostArray]) -> None:
        self._producers = {slot: node for node in graph.nodes for slot in node.outputs if slot}
        # Tensors are lazy, so one whose shape alone is read is never computed.
        readers = (node for node in graph.nodes if node.op.name not in ("Shape", "Size"))
        self._readers = Counter([*graph.outputs, *(slot for node in readers for slot in node.reads())])
        self._constants = constants

    def _producer(self, slot: int, *names: str, readers: int = 1) -> Node | None:
        node = self._producers.get(slot)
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
            and (log := self._producer(node.inputs[1], "Log"))
            and (total := self._producer(log.inputs[0], "ReduceSum"))
            and (weights := self._producer(total.inputs[0], "Exp"))
            and weights.inputs[0] == node.inputs[0]
            and (shifted := self._producer(node.inputs[0], "Sub", readers=2))
            and (peak := self._producer(shifted.inputs[1], "ReduceMax"))
            and peak.inputs[0] == shifted.inputs[0]
            and (axes := self._kept_axes(peak))
            and axes == self._kept_axes(total)
        ):
            return replace(
                node, op=LOG_SOFTMAX_OVER, inputs=peak.inputs[:1], attributes={"axes": axes}, typed_like=[[0]]
            )
        return None

    def _operand(self, slot: int, name: str, number: float) -> int | None:
        """That of the op that gives `slot`, if its other one is this number."""
        node = self._producers.get(slot)
        found = self._constant(node.inputs[1]) if node and node.op.name == name else None
        return node.inputs[0] if node and isinstance(found, float) and abs(found - number) < 1e-6 else None

    def _is_spectrum(self, slot: int) -> bool:
        while (node := self._producers.get(slot)) and node.op.name in ("Gather", "Slice", "Transpose", "Squeeze"):
            slot = node.inputs[0]
        return node is not None and node.op.name in ("STFT", "DFT")

    def phase(self, node: Node) -> Node | None:
        """`atan2` of a spectrum as PyTorch exports it, which is -π or NaN where the imaginary part is exactly 0.

        That is so at a real signal's first and last frequency. ONNX Runtime's rounding errors there hide it.
        """
        if (
            node.op.name == "Where"
            and (turned := self._producer(node.inputs[1], "Where"))
            and (angle := self._producer(node.inputs[2], "Atan", readers=3))
            and (ratio := self._producer(angle.inputs[0], "Div"))
            and [self._operand(turned.inputs[0], "Greater", 0), self._operand(node.inputs[0], "Less", 0)]
            == ratio.inputs
            and self._operand(turned.inputs[1], "Add", math.pi) == node.inputs[2]
            and self._operand(turned.inputs[2], "Sub", math.pi) == node.inputs[2]
            and all(map(self._is_spectrum, ratio.inputs))
        ):
            return replace(node, op=PHASE, inputs=ratio.inputs, typed_like=[[0]])
        return None

    def _from_softmax(self, slot: int) -> list[Node]:
        """A softmax, then perhaps PyTorch's guard, which gives zeros for a row that is all masked, and casts."""
        casts: list[Node] = []
        while (cast := self._producer(slot, "Cast")) and _is_to_float(cast):
            casts, slot = [cast, *casts], cast.inputs[0]
        if (
            (guard := self._producer(slot, "Where"))
            and self._constant(guard.inputs[1]) in (0, [0])
            and (test := self._producer(guard.inputs[0], "IsNaN"))
            and test.inputs == guard.inputs[2:]
            and (softmax := self._producer(guard.inputs[2], "Softmax", readers=2))
        ):
            return [softmax, test, guard, *casts]
        return [softmax, *casts] if (softmax := self._producer(slot, "Softmax")) else []

    def _from_matmul(self, slot: int, most: int = _MAX_SCORE_OPS) -> list[Node]:
        """A matmul, and the nodes that scale and mask it on its way to `slot`."""
        if matmul := self._producer(slot, "MatMul", _FUSED_MATMUL):
            return [matmul]
        if most and (node := self._producer(slot, *SCORE_INPUTS)) and (node.op.name != "Cast" or _is_to_float(node)):
            for scores in (node.inputs[k] for k in SCORE_INPUTS[node.op.name]):
                if node.inputs.count(scores) == 1 and (before := self._from_matmul(scores, most - 1)):
                    return [*before, node]
        return []

    def attention(self, node: Node) -> Node | None:
        """`softmax(query @ keys) @ value`, with any factors and masks before the softmax."""
        if (
            node.op.name not in ("MatMul", _FUSED_MATMUL)
            or not {name for name, value in node.attributes.items() if value != (name == "alpha")}
            <= {"transB", "transBatchB"}
            or node.inputs[0] == node.inputs[1]
            or not (weighing := self._from_softmax(node.inputs[0]))
            or not (scoring := self._from_matmul(weighing[0].inputs[0]))
        ):
            return None
        score_ops = [
            ScoreOp(each.op.name, each.inputs.index(last.outputs[0]), tuple(each.inputs))
            for last, each in itertools.pairwise(scoring)
        ]
        original = Graph([], [replace(each) for each in (*scoring, *weighing, node)], node.outputs, [])
        attributes = {"score_ops": score_ops, "axis": weighing[0].attributes["axis"]}
        attributes["products"] = scoring[0].attributes, node.attributes
        inputs = [*scoring[0].inputs, node.inputs[1]]
        for operand in scoring[0].inputs:  # PyTorch multiplies each by the root of the scale
            scaled = self._producer(operand, "Mul")
            inputs += scaled.inputs if scaled else [ABSENT, ABSENT]
        fused = replace(node, op=DECOMPOSED_ATTENTION, inputs=inputs, attributes=attributes, typed_like=[[2]])
        return replace(fused, subgraphs={"original": original})


def replace_patterns(graph: Graph, constants: Mapping[int, HostArray]) -> None:
    for node in graph.nodes:
        for subgraph in node.subgraphs.values():
            replace_patterns(subgraph, constants)
    matcher = _Matcher(graph, constants)
    graph.nodes = [
        matcher.attention(node) or matcher.log_softmax(node) or matcher.phase(node) or node for node in graph.nodes
    ]
    graph.prune()

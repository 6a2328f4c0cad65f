"""`QuantizeLinear` to integers of 2, 4 or 16 bits, which no device has. The codes are held in a wider dtype."""

from __future__ import annotations

from collections.abc import Mapping

from onnx import TensorProto

from cubepy.importers.onnx.graph import Graph

_RANGES = {"INT2": (-2, 1), "UINT2": (0, 3), "INT4": (-8, 7), "UINT4": (0, 15)}
_RANGES |= {"INT16": (-32768, 32767), "UINT16": (0, 65535)}
_LIMITS = {getattr(TensorProto, name, None): limits for name, limits in _RANGES.items()}
# The first result of each holds only elements of its first input, so the wider dtype changes nothing.
SELECTING = frozenset(
    {"Identity", "Reshape", "Flatten", "Transpose", "Squeeze", "Unsqueeze", "Expand", "Tile", "Slice", "Split"}
    | {"Gather", "GatherElements", "DepthToSpace", "SpaceToDepth", "MaxPool"}
)


def limit_quantizers(graph: Graph, stored: Mapping[int, int]) -> list[int]:
    """Makes each saturate as the element type of its `stored` zero point does.

    It gives those types whose codes something reads that could tell the wider dtype from them.
    """
    narrow = {slot: code for slot, code in stored.items() if code in _LIMITS}
    codes, refused = dict[int, int](), []
    for node in graph.all_nodes():
        name = node.op.name
        if name == "Identity" and node.inputs[0] in narrow:
            narrow[node.outputs[0]] = narrow[node.inputs[0]]
        for position, slot in enumerate(node.inputs):
            if position == 0 and name in SELECTING and (code := codes.get(slot) or narrow.get(slot)):
                outputs = filter(None, node.outputs[: None if name == "Split" else 1])
                codes |= {output: code for output in outputs if output not in narrow}
            elif slot in codes and name not in ("DequantizeLinear", "Shape", "Size"):
                refused.append(codes[slot])
        if name == "QuantizeLinear" and node.inputs[2:] and (code := narrow.get(node.inputs[2])):
            node.limits, codes[node.outputs[0]] = _LIMITS[code], code
    graphs = graph, *(subgraph for node in graph.all_nodes() for subgraph in node.subgraphs.values())
    return refused + [codes[slot] for each in graphs for slot in each.outputs if slot in codes]

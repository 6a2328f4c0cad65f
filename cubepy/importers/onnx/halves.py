"""Which values are really halves, in a file of halves or after `net.to(cb.f16)`.

Matmuls and convolutions read halves, and all else computes in f32, up to the next of them or the model's outputs. So a
norm or a loss is right however it is decomposed, and a residual stream may pass 65,504. Most of those values never
leave a kernel.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence

import numpy as np

from cubepy.dsl.ir.flows import reached
from cubepy.dsl.types import F32, ScalarType, convert
from cubepy.importers.onnx.graph import Graph, Node
from cubepy.importers.onnx.shape_dependence import find_dataflow
from cubepy.importers.onnx.values import HOST_DTYPES, Place, Value, Wide, dtype_of, half_of
from cubepy.tensors import Tensor

# Ops that deal with halves themselves, and the inputs that they multiply.
_OPERANDS: dict[str, tuple[int, ...]] = {
    **dict.fromkeys(("MatMul", "Gemm", "Conv", "ConvTranspose"), (0, 1)),
    **dict.fromkeys(("RNN", "GRU", "LSTM"), (0, 1, 2, 3, 5, 6, 7)),
    **dict.fromkeys(("Cast", "QuantizeLinear", "DequantizeLinear", "TopK", "Einsum"), ()),
    "Attention": (0, 1, 2, 4, 5),
    "DecomposedAttention": (0, 1, 2, 3, 5),
    "ai.onnx.preview.FlexAttention": (0, 1, 2),
    **dict.fromkeys(("com.microsoft.FusedMatMul", "com.microsoft.TransposeMatMul"), (0, 1)),
    "com.microsoft.MatMulNBits": (0,),
    "com.microsoft.GatherBlockQuantized": (),
    "com.microsoft.Attention": (0, 1, 4),
    "com.microsoft.MultiHeadAttention": (0, 1, 2, 6, 7),
    "com.microsoft.GroupQueryAttention": (0, 1, 2, 3, 4),
}
# Ops that give all their inputs' elements in another order, and ops that give some of them.
_VIEWS = {"Identity", "Reshape", "Flatten", "Squeeze", "Unsqueeze", "Transpose", "Expand", "Tile", "Concat"}
_VIEWS |= {"DepthToSpace", "SpaceToDepth", "Dropout"}
_SELECTIONS = _VIEWS | {"Slice", "Split", "Pad", "Resize", "Upsample", "MaxPool", "TensorScatter"}
_SELECTIONS |= {"Gather", "GatherElements", "GatherND", "Where"}
# Ops that give the same halves whether they compute in halves or in f32.
_ROUNDING_ONCE = {"Add", "Sub", "Mul", "Relu", "Clip"}
# Ops that hand values on as they are. What they take as a tensor is rounded, as for a user's op.
_PASS_THROUGH = {"If", "Loop", "Scan", "Shape", "Size", "CastLike", "BitCast", "SplitToSequence", "ConcatFromSequence"}


def _operands(node: Node) -> Sequence[int]:
    if node.op.name == "Einsum" and len(node.inputs) > 1:
        return range(len(node.inputs))
    return _OPERANDS.get(node.op.name, ())


def _passes_through(node: Node) -> bool:
    return node.op.name in _PASS_THROUGH or node.op.name.startswith(("Sequence", "Optional")) or node.op.is_users


def _find_multiplied(nodes: Sequence[Node]) -> set[int]:
    multiplied = set[int]()
    for node in reversed(nodes):
        multiplied.update(slot for k, slot in enumerate(node.inputs) if k in _operands(node))
        if node.op.name in _VIEWS and node.outputs[0] in multiplied:
            multiplied.update(node.inputs)
    return multiplied


def _find_wide(nodes: Sequence[Node], multiplied: set[int], passing: set[str]) -> set[int]:
    """The values that are computed with, and are not `multiplied`. Ops named in `passing` only hand theirs on."""
    wide = {slot for node in nodes for subgraph in node.subgraphs.values() for slot in subgraph.outputs} - multiplied
    for node in reversed(nodes):
        if node.op.name not in passing or not wide.isdisjoint(filter(None, node.outputs)):
            wide |= {slot for k, slot in enumerate(node.inputs) if k not in node.op.inspects} - multiplied
    return wide


def mark_rounded(graph: Graph) -> set[int]:
    """Marks the values to round where they are made, so that few are stored in f32, and gives those multiplied."""
    nodes = list(graph.all_nodes())
    multiplied = _find_multiplied(nodes)
    wide = _find_wide(nodes, multiplied, _SELECTIONS)
    # A convolution is quicker if it rounds its sums, and they fit if what these ops make of them does.
    wide_sums = _find_wide(nodes, multiplied, _SELECTIONS | {"Add", "Relu", "Clip"})
    for node in nodes:
        node.rounded = set(node.outputs) - (wide_sums if node.op.name in ("Conv", "ConvTranspose") else wide)
    return multiplied


def find_angles(graph: Graph, matrices: Iterable[int]) -> set[int]:
    """What the angles of position encodings are made from. A position would multiply the error in a rounded frequency.

    They are the arguments of sines and cosines that no layer's weight has a part in.
    """
    forward, backward = find_dataflow(graph)
    angles = {node.inputs[0] for node in graph.all_nodes() if node.op.name in ("Sin", "Cos")}
    return reached(backward, angles - reached(forward, matrices))


def _unwrapped(value: Value, rounds: bool) -> Value:
    if not isinstance(value, Wide):
        return value
    return value.rounded if rounds else value.tensor


def _widened(value: Value) -> Value:
    if isinstance(value, Wide):
        return value.tensor
    if half_of(value) is None:
        return value
    return value.astype(F32) if isinstance(value, Tensor) else value.astype(np.float32)


def _as_half(value: Value, half: ScalarType) -> Value:
    """A constant such as a padding of zeros, if rounding leaves it as it is."""
    if isinstance(value, np.ndarray) and value.dtype == np.float32 and np.array_equal(convert(value, half), value):
        return value.astype(HOST_DTYPES[half])
    return value


def as_arguments(node: Node, inputs: list[Value], half: ScalarType) -> list[Value]:
    """What its op is given, where some inputs are halves."""
    if _passes_through(node):
        return inputs
    if node.op.name in _OPERANDS:
        return [_unwrapped(each, k in _operands(node)) for k, each in enumerate(inputs)]
    rounds_once = node.op.name in _ROUNDING_ONCE and node.outputs[0] in node.rounded
    if (rounds_once or node.op.name in _SELECTIONS) and not any(isinstance(each, Wide) for each in inputs):
        kept = [_as_half(each, half) for each in inputs]
        data = (each for k, each in enumerate(kept) if each is not None and not node.op.parameter(k).is_const)
        if F32 not in map(dtype_of, data):
            return kept
    return list(map(_widened, inputs))


def as_results(node: Node, results: list[Value], halves: list[ScalarType | None], place: Place) -> list[Value]:
    """What its op gave, with f32 marked as wide where the model means halves. `halves` has a dtype for each input."""
    if _passes_through(node):
        return results
    marked = []
    for slot, result, sources in zip(node.outputs, results, node.typed_like, strict=True):
        half = next(filter(None, (halves[k] for k in sources)), None)
        if half and isinstance(result, Tensor | np.ndarray) and dtype_of(result) is F32:
            wide = Wide(place.tensor(result), half)
            result = wide.rounded if slot in node.rounded else wide
        marked.append(result)
    return marked

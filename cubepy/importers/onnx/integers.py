"""A model's 64-bit integers on a device that holds them in 32 bits: each result is right, or it raises.

Such a value has the dtype of one that the model declares with 32 bits. Those may wrap, so they are found beforehand.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import Any

import numpy as np
from onnx import TensorProto

from cubepy.dsl.types import F32, I32, U32, ScalarType
from cubepy.importers import narrowing
from cubepy.importers.narrowing import NARROWED
from cubepy.importers.onnx.graph import Graph, Node
from cubepy.importers.onnx.registry import Call
from cubepy.importers.onnx.values import Place, Value, dtype_of
from cubepy.tensors import Tensor
from cubepy.tensors.ops import bounds, overflow

_SURE_IN_F32 = 1024  # below which an f32 that is off by a few ULP still has the right whole part

_COMPARISONS = {"Equal", "Less", "LessOrEqual", "Greater", "GreaterOrEqual"}
_BOUNDING = {"Min", "Max", "Clip", *_COMPARISONS}
# Ops whose first output has the dtype of the inputs that `typed_like` names. To miss one costs only a check.
_KEEP_DTYPE = set(
    """Abs Add BitShift BitwiseAnd BitwiseNot BitwiseOr BitwiseXor CastLike Clip Concat CumSum Div Einsum Expand Flatten
    Gather GatherElements GatherND Gemm Identity MatMul Max Min Mod Mul Neg PRelu Pad Pow ReduceL1 ReduceMax ReduceMin
    ReduceProd ReduceSum ReduceSumSquare Relu Reshape ScatterElements ScatterND Sign Slice Squeeze Sub Tile Transpose
    Unsqueeze Where""".split()  # noqa: SIM905
)


def mark_32_bit(graph: Graph, declared: Iterable[tuple[int, ScalarType]]) -> None:
    """Marks the nodes whose result the model means to have 32 bits, from the dtypes of its inputs and weights."""
    found = {slot for slot, dtype in declared if dtype in (I32, U32)}
    for node in graph.all_nodes():
        if node.op.name in _KEEP_DTYPE:
            node.is_32_bit = any(node.inputs[k] in found for k in node.typed_like[0])
        else:
            is_cast = node.attributes.get("to") in (TensorProto.INT32, TensorProto.UINT32)
            node.is_32_bit = is_cast or node.op.name in ("MatMulInteger", "ConvInteger")
        if node.is_32_bit:
            found.add(node.outputs[0])


def advice(place: Place) -> str:
    return "Export the model with a wider dtype there." if "i64" in place.device.features else NARROWED


def is_narrowed(dtype: ScalarType, call: Call) -> bool:
    """Whether a result of this dtype may stand for one of 64 bits."""
    return dtype in (I32, U32) and not call.node.is_32_bit and "i64" not in call.place.device.features


def message(dtype: ScalarType, call: Call) -> str:
    return f"the result of {call.node.op.name} does not fit in {dtype}. {NARROWED}"


def exactly(call: Call, function: Callable[..., Any], *operands: Tensor, in_floats: Any = None) -> Tensor:
    """Arithmetic that is checked against the same in f32, unless the last step of `function` cannot wrap."""
    result: Tensor = function(*operands)
    if not is_narrowed(result.dtype, call) or not bounds.may_wrap(result):
        return result
    return narrowing.checked(result, in_floats or function, operands, message(result.dtype, call))


def converted(x: Tensor, dtype: ScalarType, call: Call) -> Tensor:
    """`astype`, for a dtype as the device holds it."""
    return narrowing.converted(x, dtype, message(dtype, call)) if is_narrowed(dtype, call) else x.astype(dtype)


def truncated(x: Tensor, dtype: ScalarType, call: Call) -> Tensor:
    """The whole part of what ONNX Runtime computes in doubles, and the device in its widest float."""
    if x.dtype is not F32:
        return x.astype(dtype)
    problem = (
        f"{call.node.op.name} needs doubles for integers this large. "
        "Run the model unexported on a device with f64, such as `cpu`."
    )
    return overflow.checked(x.astype(dtype), ~(abs(x) >= _SURE_IN_F32), problem)


def with_limits(node: Node, inputs: list[Value], place: Place) -> list[Value]:
    """Models write a huge constant for "no limit". Where it only bounds a tensor, it need not fit the device."""
    if node.op.name not in _BOUNDING or "i64" in place.device.features:
        return inputs
    rank = max((each.ndim for each in inputs if isinstance(each, Tensor)), default=None)
    return inputs if rank is None else [_limit(node.op.name, k, each, rank, place) for k, each in enumerate(inputs)]


def _limit(op: str, position: int, value: Value, rank: int, place: Place) -> Value:
    if not isinstance(value, np.ndarray) or value.dtype not in (np.int64, np.uint64):
        return value
    held = place.held(dtype_of(value))
    if op in _COMPARISONS:  # a tensor compares exactly with any Python int
        return value.item() if value.size == 1 and value.ndim <= rank else value
    if op == "Min" or (op, position) == ("Clip", 2):
        return np.asarray(np.minimum(value, held.highest))
    return np.asarray(np.maximum(value, held.lowest)) if op == "Max" or position == 1 else value

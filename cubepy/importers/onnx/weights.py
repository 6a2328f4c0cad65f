"""Sorts a model's stored tensors into constants, parameters and buffers, which ONNX does not tell apart."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping

import numpy as np
from onnx import SparseTensorProto, TensorProto

from cubepy.dsl.types import I8, U8, HostArray
from cubepy.importers.onnx.graph import Graph
from cubepy.importers.onnx.narrow_codes import SELECTING
from cubepy.importers.onnx.translation import Stored
from cubepy.importers.onnx.values import MAX_FOLDED, NARROWER, Place, dtype_of
from cubepy.nn.conversion import is_mask
from cubepy.nn.module import Module, Parameter
from cubepy.tensors import Tensor
from cubepy.tensors.ops.creation import tensor

Use = tuple[str, int]  # an op, and the position of an input
Path = tuple[str, ...]

GATHER_PACKED = "com.microsoft.GatherBlockQuantized"
_LEARNED: dict[str, tuple[int, ...]] = {
    **dict.fromkeys(("Conv", "ConvTranspose", "Gemm", "BatchNormalization", "InstanceNormalization"), (1, 2)),
    **dict.fromkeys(("LayerNormalization", "GroupNormalization", "RMSNormalization", "PRelu", "MatMul"), (1, 2)),
}
_NOT_LEARNED: dict[str, tuple[int, ...]] = {
    **dict.fromkeys(("QuantizeLinear", "DequantizeLinear", "Clip"), (1, 2)),
    **dict.fromkeys(("NegativeLogLikelihoodLoss", "SoftmaxCrossEntropyLoss", "STFT", "Pad", "OneHot"), (2,)),
    **dict.fromkeys(("QLinearConv", "QLinearMatMul"), (1, 4, 6)),
    "BatchNormalization": (3, 4),
    "Attention": (3,),
    "RotaryEmbedding": (1, 2, 3),
    **dict.fromkeys(("com.microsoft.MatMulNBits", GATHER_PACKED), (2, 3)),
    **dict.fromkeys(("com.microsoft.MatMulIntegerToFloat", "com.microsoft.DynamicQuantizeMatMul"), (2, 3)),
    "com.microsoft.QGemm": (1, 4, 7),
    "com.microsoft.QAttention": (3, 4),
    "com.microsoft.DynamicQuantizeLSTM": (8, 10),
    "com.microsoft.GroupQueryAttention": (7, 8),
}
# DequantizeLinear gives the same result for these in a wider dtype, and so does QuantizeLinear within its limits.
_WIDER = {
    **dict.fromkeys((getattr(TensorProto, name, None) for name in ("INT4", "INT2")), TensorProto.INT8),
    **dict.fromkeys((getattr(TensorProto, name, None) for name in ("UINT4", "UINT2")), TensorProto.UINT8),
    **dict.fromkeys((TensorProto.INT16, TensorProto.UINT16), TensorProto.INT32),
}
_BLIND_TO_WIDTH = {("QuantizeLinear", 2), *((op, 0) for op in SELECTING)}


def find_uses(graph: Graph) -> Mapping[int, list[Use]]:
    """By slot. What reads a value through `Identity`, as PyTorch writes equal weights, counts as reading it."""
    uses, origins = defaultdict[int, list[Use]](list), dict[int, int]()
    for node in graph.all_nodes():
        sources = [origins.get(slot, slot) for slot in node.inputs]
        if node.op.name == "Identity":
            origins[node.outputs[0]] = sources[0]
            continue
        for position, slot in enumerate(sources):
            uses[slot].append((node.op.name, position))
        for slot in (slot for subgraph in node.subgraphs.values() for slot in subgraph.outputs):
            uses[origins.get(slot, slot)].append(("", 0))
    for slot in graph.outputs:
        uses[origins.get(slot, slot)].append(("", 0))
    return uses


def type_in_file(stored: Stored) -> int:
    return int((stored.data.values if isinstance(stored.data, SparseTensorProto) else stored.data).data_type)


def element_type(stored: Stored, uses: list[Use]) -> int:
    code = type_in_file(stored)
    if code in (TensorProto.INT4, TensorProto.UINT4) and all(op == GATHER_PACKED for op, _ in uses):
        return int(TensorProto.INT8)  # since to that op, a uint8 holds several codes
    may_widen = all(op == "DequantizeLinear" or (op, position) in _BLIND_TO_WIDTH for op, position in uses)
    return _WIDER.get(code, code) if may_widen else code


def _is_learned(stored: Stored, values: HostArray, uses: list[Use]) -> bool:
    if not stored.is_initializer or not dtype_of(values).is_float or not values.size:
        return False
    if any(position in _NOT_LEARNED.get(op, ()) for op, position in uses):
        return False
    if any(position in _LEARNED.get(op, ()) for op, position in uses):
        return True
    if values.size == 1:  # exporters store the numbers in a formula as initializers too
        return stored.name.endswith(("weight", "bias"))
    numbers = np.asarray(values, dtype_of(values).dtype)
    is_low = numbers <= -65504
    return not (is_low.any() and is_mask(numbers[is_low], numbers[~is_low], is_lenient=True))


def as_weight(stored: Stored, values: HostArray, uses: list[Use], place: Place) -> Tensor | None:
    """A parameter or a buffer, or None for a constant."""
    dtype, is_learned = dtype_of(values), _is_learned(stored, values, uses)
    is_data = dtype.is_float or dtype in (I8, U8)
    if not is_learned and values.size <= (1 if stored.is_initializer and is_data else MAX_FOLDED):
        return None
    if (narrow := NARROWER.get(dtype)) and narrow.holds(int(values.min()), int(values.max())):
        dtype = narrow  # so that it can move to any device
    weight = tensor(np.asarray(values, dtype.dtype), place.held(dtype), device=place.device)
    return Parameter(weight) if is_learned else weight


def is_matrix(weight: Tensor) -> bool:
    return weight.dtype.is_float and sum(length > 1 for length in weight.shape) > 1


class Weights(Module):
    """Those whose names start alike."""


def attach(root: Module, stored: Stored, weight: Tensor) -> Path:
    """Put it at its dotted name, as `net.fc.weight`. A part of the name that is taken gets an underscore."""
    *folders, last = (part or "_" for part in (stored.name if stored.is_initializer else "constants._").split("."))
    owner, path = root, []
    for part in folders:
        while hasattr(owner, part) and not isinstance(getattr(owner, part), Weights):
            part += "_"
        if not hasattr(owner, part):
            setattr(owner, part, Weights())
        owner = getattr(owner, part)
        path.append(part)
    if not stored.is_initializer:
        last = str(len(vars(owner)))
    while hasattr(owner, last):
        last += "_"
    if isinstance(weight, Parameter):
        setattr(owner, last, weight)
    else:
        owner.register_buffer(last, weight, persistent=stored.is_initializer)
    return (*path, last)

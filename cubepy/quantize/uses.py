"""Finds a model's weights by running it, and sees how each is read."""

from __future__ import annotations

import math
from typing import NamedTuple

import numpy as np

from cubepy.kernels.layout import Layout
from cubepy.nn.inference import Evaluating, Inference, Result
from cubepy.nn.module import Module, Parameter
from cubepy.quantize.storage import BITS
from cubepy.tensors.graph import Node, Rearranging, WithEpilogue
from cubepy.tensors.handle import Handle
from cubepy.tensors.jit.functionalization import Snapshot
from cubepy.tensors.ops.arithmetic import CAST
from cubepy.tensors.ops.gathering import GATHER
from cubepy.tensors.ops.linalg import MATMUL, WIDE_MATMUL
from cubepy.tensors.schedule.execution import realise
from cubepy.tensors.tensor import Tensor

_FEWEST_ELEMENTS = 512  # a buffer takes at least 256 bytes, so less would save nothing
_SHORTEST_ROW = 16  # that is worth a scale of its own


class Weight(NamedTuple):
    tensor: Tensor
    is_transposed: bool
    widths: tuple[str, ...]  # those that it can have, from the narrowest. The last, "f32", leaves it as it is.

    def bytes(self, width: str) -> float:
        return self.tensor.size * (self.tensor.dtype.size if width == "f32" else BITS[width] / 8)


class _Watching(Evaluating):
    def __init__(self) -> None:
        super().__init__({})
        self._views: dict[Node, tuple[int, Layout]] = {}  # with the id of the tensor that each shows
        self.in_rows: dict[int, bool] = {}  # by id, for those that matmuls or look-ups read: whether transposed

    def first_sight(self, handle: Handle) -> Snapshot:
        shared = super().first_sight(handle).node
        realise([shared])
        own = Node(shared.queue, shared.shape, shared.dtype, shared.buffer)  # copies of a layer share values
        self._views[own] = id(handle), Layout.dense(own.shape)
        return Snapshot(own)

    def adopt(self, handle: Handle) -> None:
        super().adopt(handle)
        node = handle._node
        primitive = node.primitive
        position = int(isinstance(primitive, WithEpilogue))
        if not node.sources or node.sources[position] not in self._views:
            return
        owner, layout = self._views[node.sources[position]]
        if primitive is CAST:
            self._views[node] = owner, layout
        elif isinstance(primitive, Rearranging) and (view := primitive.layout(layout, *node.settings)):
            self._views[node] = owner, view
        elif primitive is GATHER or isinstance(primitive, WithEpilogue):
            self.in_rows.setdefault(owner, primitive in (MATMUL, WIDE_MATMUL) and abs(layout.strides[-2]) > 1)


def _described(weight: Tensor, is_in_rows: bool, is_transposed: bool) -> Weight:
    largest = float(np.abs(weight.numpy()).max())
    shape = weight.shape[::-1] if is_transposed else weight.shape
    is_depthwise = len(shape) > 2 and shape[1] == 1
    takes_integers = is_in_rows and not is_depthwise and math.prod(shape[1:]) >= _SHORTEST_ROW and largest < 1e38
    takes_halves = weight.dtype.size > 2 and 1e-3 < largest <= 65504  # or most would be subnormal
    return Weight(weight, is_transposed, ("int4", "int8") * takes_integers + ("f16",) * takes_halves + ("f32",))


def find_weights(inference: Inference) -> tuple[dict[str, Weight], Result]:
    """Those that could be smaller, by name; and the model's result.

    They are parameters, and other tensors that matmuls or look-ups read, but never a module's buffers.
    """
    watching, model = _Watching(), inference.model
    result, state = inference.run(watching)
    names = {id(each): name for name, each in model.named_parameters()} if isinstance(model, Module) else {}
    buffers = set(map(id, model.buffers())) if isinstance(model, Module) else set()
    found: dict[str, Weight] = {}
    for each in state:
        is_in_rows = id(each) in watching.in_rows
        is_weight = isinstance(each, Parameter) or (is_in_rows and id(each) not in buffers)
        if is_weight and each.dtype.is_float and each.ndim > 1 and each.size >= _FEWEST_ELEMENTS:
            is_transposed = each.ndim == 2 and watching.in_rows.get(id(each), False)
            found[names.get(id(each), f"#{len(found)}")] = _described(each, is_in_rows, is_transposed)
    return found, result

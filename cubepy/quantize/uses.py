"""Finds a model's weights by running it, and sees how each is read."""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import NamedTuple

from cubepy.kernels.layout import Layout
from cubepy.nn.inference import Evaluating, Inference, Result
from cubepy.nn.module import Module, Parameter
from cubepy.quantize.storage import BITS
from cubepy.tensors.graph import Node, Rearranging, Unpacking, WithEpilogue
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
    is_in_rows: bool  # whether a product or a look-up reads it
    is_transposed: bool
    widths: tuple[str, ...]  # those that it can have, from the narrowest. The last, "f32", leaves it as it is.

    def bytes(self, width: str) -> float:
        return self.tensor.size * (self.tensor.dtype.size if width == "f32" else BITS[width] / 8)


class _Watching(Evaluating):
    def __init__(self) -> None:
        super().__init__({})
        self._views: dict[Node, tuple[int, Layout]] = {}  # with the id of the tensor that each shows
        self.in_rows: dict[int, bool] = {}  # by id, for those that matmuls or look-ups read: whether transposed
        self.packed: set[int] = set()  # the ids of packed weights' arrays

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
        if isinstance(primitive, Unpacking):
            self.packed |= {self._views[each][0] for each in node.sources if each in self._views}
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
    largest = float(abs(weight.detach()).max().item())
    shape = weight.shape[::-1] if is_transposed else weight.shape
    is_depthwise = len(shape) > 2 and shape[1] == 1
    takes_integers = is_in_rows and not is_depthwise and math.prod(shape[1:]) >= _SHORTEST_ROW and largest < 1e38
    takes_halves = weight.dtype.size > 2 and 1e-3 < largest <= 65504  # or most would be subnormal
    return Weight(
        weight, is_in_rows, is_transposed, ("int4", "int8") * takes_integers + ("f16",) * takes_halves + ("f32",)
    )


def _modules_of(inferences: Mapping[str, Inference]) -> dict[str, Module]:
    """By what goes before the names of their tensors. An entry of a bundle may be a module's method."""
    found: dict[int, tuple[str, Module]] = {}
    for name, inference in inferences.items():
        owner = getattr(inference.model, "__self__", inference.model) if name else inference.model
        if isinstance(owner, Module):
            found.setdefault(id(owner), (name, owner))
    return {f"{name}." * (len(found) > 1): module for name, module in found.values()}


def named_tensors(inferences: Mapping[str, Inference]) -> dict[str, Tensor]:
    return {
        prefix + name: each
        for prefix, module in _modules_of(inferences).items()
        for name, each in (*module.named_parameters(), *module.named_buffers())
    }


def find_weights(inferences: Mapping[str, Inference]) -> tuple[dict[str, Weight], list[Tensor], list[Result]]:
    """Those that could be smaller, by name; the arrays of those that are packed; and the result of each entry.

    The first are parameters, and other tensors that matmuls or look-ups read, but never buffers, nor state.
    """
    results, read, in_rows, packed = [], dict[int, Tensor](), dict[int, bool](), set[int]()
    for inference in inferences.values():
        result, state = inference.run(watching := _Watching())
        results.append(result)
        read |= {id(each): each for each in state}
        in_rows, packed = watching.in_rows | in_rows, packed | watching.packed
    names = {id(each): name for name, each in reversed(named_tensors(inferences).items())}
    buffers = {id(each) for module in _modules_of(inferences).values() for each in module.buffers()} | packed
    written = {id(handle) for result in results for handle, _ in result.written}
    found: dict[str, Weight] = {}
    for key, each in read.items():
        is_weight = key not in written and (isinstance(each, Parameter) or (key in in_rows and key not in buffers))
        if is_weight and each.dtype.is_float and each.ndim > 1 and each.size >= _FEWEST_ELEMENTS:
            is_transposed = each.ndim == 2 and in_rows.get(key, False)
            found[names.get(key, f"#{len(found)}")] = _described(each, key in in_rows, is_transposed)
    return found, [each for key, each in read.items() if key in packed], results

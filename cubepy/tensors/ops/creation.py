"""New tensors: from data, or filled with one number."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from cubepy.dsl.annotations import DType
from cubepy.dsl.foreign import as_numpy, is_bf16, is_bf16_array
from cubepy.dsl.target import FEATURES
from cubepy.dsl.types import (
    BF16,
    F32,
    FROM_NUMPY,
    I32,
    HostArray,
    ScalarType,
    as_dtype,
    convert,
    find_dtype,
    largest_float,
    promote,
    to_storage,
)
from cubepy.errors import ArgumentError, DeviceError, DTypeError, RangeError, ShapeError
from cubepy.kernels.layout import Shape
from cubepy.runtime.arrays import convert_finite, default_dtype, missing_feature, require_fit, require_indexable
from cubepy.runtime.device import Device, queue_of
from cubepy.runtime.queue import Queue
from cubepy.runtime.sizes.symbols import SYMBOLIC, Size, as_size, current, planning, python_type, varies
from cubepy.tensors.autodiff.backward import Opaque, Vertex, recording
from cubepy.tensors.graph import FLAT_INDEX, Node
from cubepy.tensors.ops import overflow, sizes, views
from cubepy.tensors.tensor import Tensor

Where = Device | str | None

_KEPT_DTYPES = {spelling: dtype for spelling, dtype in FROM_NUMPY.items() if dtype.size < 8}


def supported_dtype(queue: Queue, spelling: DType) -> ScalarType:
    dtype = as_dtype(spelling)
    if feature := missing_feature(dtype, queue.target.features):
        raise DeviceError(f"{dtype} needs {FEATURES[feature]}, which {queue.label} lacks")
    return dtype


def _has_items(shape: Any) -> bool:
    return isinstance(shape, Sequence) or (type(shape) is not Size and np.ndim(shape) > 0)


def as_shape(shape: Any, lowest: int = 0) -> Shape:
    try:
        given = tuple(map(as_size, shape if _has_items(shape) else (shape,)))
    except TypeError:
        raise DTypeError(f"a shape is an integer or a tuple of them, not {shape!r}") from None
    if any(size < lowest for size in given):
        raise ShapeError(f"a shape cannot have negative sizes, as {given} does")
    return given


def _leaf(node: Node, requires_grad: bool) -> Tensor:
    if requires_grad and not node.dtype.is_float:
        raise DTypeError(f"only floats have gradients, not {node.dtype}. Pass dtype=cb.f32.")
    return Tensor._of(node, Vertex() if requires_grad else None)


def tracked(x: Tensor, requires_grad: bool) -> Tensor:
    """A new tensor's last step: if asked, gradients are taken with respect to it, and go no further."""
    return _leaf(x._node, True) if requires_grad else x


def as_numbers(data: Any, dtype: ScalarType | None) -> HostArray:
    if isinstance(data, np.ma.MaskedArray):
        raise DTypeError("a tensor has no mask. Fill the masked array first, with .filled(value).")
    data = data.astype(np.float32) if is_bf16_array(data) else as_numpy(data)
    try:
        values = np.asarray(data)
    except ValueError as error:
        raise ShapeError(f"the data is not rectangular: {error}") from None
    if values.dtype.kind in "fO" and not isinstance(data, np.ndarray | Tensor) and not (dtype and dtype.is_float):
        # NumPy turns integers that are too large for it into floats or objects.
        exact = np.asarray(data, object) if values.dtype.kind == "O" or (np.abs(values) >= 2**63).any() else None
        if exact is not None and all(type(item) is int for item in exact.flat):
            for extreme in (exact.min(), exact.max()):
                require_holds(dtype or I32, extreme)
            return exact.astype((dtype or I32).dtype)
    if values.dtype.kind not in "biuf":
        raise DTypeError(f"a tensor holds bools, integers or floats, not {values.dtype} (from a {type(data).__name__})")
    return values


def require_holds(dtype: ScalarType, number: int) -> None:
    if not dtype.holds(number):
        shown = number if varies(number) or not abs(number) >> 128 else "this integer"
        raise RangeError(f"{shown} does not fit in {dtype}, which holds {dtype.lowest} to {dtype.highest}")


def converted(queue: Queue, data: Any, dtype: DType = None) -> tuple[HostArray, ScalarType]:
    """What a tensor of `data` would hold. It may share `data`'s memory."""
    if dtype is None and type(data) is np.ndarray and (kept := _KEPT_DTYPES.get(data.dtype)):
        require_indexable(data.shape)
        return data, kept
    wanted = (
        supported_dtype(queue, dtype) if dtype is not None else BF16 if is_bf16(data) or is_bf16_array(data) else None
    )
    values = as_numbers(data, wanted)
    if wanted is None:
        wanted = default_dtype(values.dtype)
        if wanted is None or wanted.size == 8:
            wanted = F32 if values.dtype.kind == "f" else I32 if values.dtype.itemsize < 4 else as_dtype("u32")
    require_indexable(values.shape)
    require_fit(values, wanted)
    try:
        return convert_finite(values, wanted, "the data"), wanted
    except RangeError as error:
        raise RangeError(f"{error}. Clip it, or make the tensor with a wider dtype.") from None


def from_host(queue: Queue, data: Any, dtype: DType = None) -> Node:
    if is_bf16_array(data) and (dtype is None or as_dtype(dtype) is BF16):  # its bits need no pass on the host
        require_indexable(data.shape)
        return Node(queue, data.shape, BF16, queue.upload(data.view(np.uint16)))
    values, wanted = converted(queue, data, dtype)
    return Node(queue, values.shape, wanted, queue.upload(to_storage(values, wanted)))


def _holds_tracked(data: Any) -> bool:
    if not isinstance(data, list | tuple):
        return isinstance(data, Tensor) and data.requires_grad
    return not {bool, int, float}.issuperset(map(type, data)) and any(map(_holds_tracked, data))


def holds_symbols(data: Any) -> bool:
    """Whether a variable size is in it, at any depth of lists and tuples."""
    if planning.get() is None:
        return False
    return any(map(holds_symbols, data)) if isinstance(data, list | tuple) else isinstance(current(data), SYMBOLIC)


def as_operand(queue: Queue, data: Any, dtype: DType = None) -> Tensor:
    """Host data in a place where a tensor would have a gradient."""
    if holds_symbols(data):
        return sizes.listed(queue, data, dtype)
    node = from_host(queue, data, dtype)
    if node.dtype.is_float and recording.get() and _holds_tracked(data):
        return Tensor._of(node, Opaque("gradients do not flow through a list of tensors. Join them with cb.stack."))
    return Tensor._of(node)


def tensor(data: Any, dtype: DType = None, *, device: Where = None, requires_grad: bool = False) -> Tensor:
    """A copy of `data` on a device. float64 becomes f32 and int64 becomes i32, unless `dtype` says."""
    if holds_symbols(data):
        return _leaf(sizes.listed(queue_of(device), data, dtype)._node, requires_grad)
    if isinstance(data, Tensor):
        dtype, device = data.dtype if dtype is None else dtype, data.device if device is None else device
        wanted = as_dtype(dtype)
        # Only integers that may not fit need a look on the host.
        may_overflow = data.dtype.is_integer and wanted.is_integer and promote(data.dtype, wanted) is not wanted
        if queue_of(device) is data._node.queue and not may_overflow:
            return _leaf(overflow.converted(data.detach(), wanted)._node, requires_grad)
    return _leaf(from_host(queue_of(device), data, dtype), requires_grad)


def asarray(obj: Any, dtype: DType = None, *, device: Where = None, copy: bool | None = None) -> Tensor:
    """Like `tensor`, but a tensor keeps its gradients, and is itself the result if nothing needs to change."""
    if isinstance(obj, Tensor):
        is_in_place = device is None or queue_of(device) is obj._node.queue
        if is_in_place and (dtype is None or as_dtype(dtype) is obj.dtype):
            return obj.copy() if copy else obj
    if copy is False:
        raise ArgumentError(f"this {type(obj).__name__} cannot become such a tensor without a copy")
    if not isinstance(obj, Tensor):
        return as_operand(queue_of(device), obj, dtype)
    moved = obj if device is None else move(obj, device)
    return moved if dtype is None else overflow.converted(moved, as_dtype(dtype))


def move(x: Tensor, device: Device | str) -> Tensor:
    if find_dtype(device) is not None:
        raise DTypeError("`to` moves a tensor between devices. Convert it with .astype().")
    if queue_of(device) is x._node.queue:
        return x.copy()
    moved = tensor(x, device=device)
    if x.requires_grad and recording.get():
        problem = "gradients do not flow between devices. Use cb.tensor(x, device=..., requires_grad=True)."
        moved._set_vertex(Opaque(problem))
    return moved


def constant(queue: Queue, shape: Shape, dtype: ScalarType, number: Any) -> Tensor:
    """One number everywhere, which takes no memory unless it is realised."""
    return Tensor._of(constant_node(queue, shape, dtype, number))


def constant_node(queue: Queue, shape: Shape, dtype: ScalarType, number: Any) -> Node:
    if dtype is F32 and type(number) in (float, int) and -3e38 < number < 3e38:
        return Node.constant(queue, shape, dtype, float(number))
    if isinstance(number := current(number), SYMBOLIC):
        return sizes.filled(queue, shape, dtype, number)._node
    return Node.constant(queue, shape, dtype, rounded(number, dtype))


def rounded(number: Any, dtype: ScalarType) -> Any:
    """The number as `dtype` holds it. One that is too large raises."""
    if isinstance(number, int) and (dtype.is_integer or abs(number) >> 1023):
        require_holds(dtype, number)
        return number
    require_fit(given := np.asarray(float(number)), dtype)
    held = convert(given, dtype).item()
    if math.isinf(held) and math.isfinite(number):
        raise RangeError(
            f"{number:g} is too large for {dtype}, which holds up to {largest_float(dtype):g}. "
            "Use a wider dtype, or cb.inf for a mask."
        )
    return held


def as_fill(number: Any, dtype: ScalarType) -> Any:
    """A number that is to be stored. A mask's huge negative one becomes the lowest that a half holds."""
    if dtype.size == 2 and not isinstance(number, SYMBOLIC) and overflow.LOWEST_MASK <= number <= overflow.HIGHEST_MASK:
        return max(number, -largest_float(dtype))
    return number


def flat_index(queue: Queue, shape: Shape) -> Tensor:
    require_indexable(shape)
    return Tensor._of(Node(queue, shape, I32, None, FLAT_INDEX))


def full(
    shape: int | Sequence[int],
    fill_value: Any,
    dtype: DType = None,
    *,
    device: Where = None,
    requires_grad: bool = False,
) -> Tensor:
    """A tensor with `fill_value` everywhere, whose dtype is bool, i32 or f32 like the value's."""
    if isinstance(fill_value, Tensor) and not fill_value.ndim:  # which is not read back
        value = asarray(fill_value, dtype, device=device)
        return tracked(views.broadcast_to(value, shape).copy(), requires_grad)
    number = (
        fill_value.item() if isinstance(fill_value, np.generic | np.ndarray) and not fill_value.ndim else fill_value
    )
    if (kind := python_type(number)) not in (bool, int, float):
        raise DTypeError(f"the fill value must be one number, not a {type(fill_value).__name__}")
    queue, shape = queue_of(device), as_shape(shape)
    require_indexable(shape)
    wanted = supported_dtype(queue, kind if dtype is None else dtype)
    return _leaf(constant(queue, shape, wanted, as_fill(number, wanted))._node, requires_grad)


def zeros(
    shape: int | Sequence[int], dtype: DType = None, *, device: Where = None, requires_grad: bool = False
) -> Tensor:
    return full(shape, 0.0, dtype, device=device, requires_grad=requires_grad)


def ones(
    shape: int | Sequence[int], dtype: DType = None, *, device: Where = None, requires_grad: bool = False
) -> Tensor:
    return full(shape, 1.0, dtype, device=device, requires_grad=requires_grad)


def empty(shape: int | Sequence[int], dtype: DType = None, *, device: Where = None) -> Tensor:
    """The same as `zeros`: a tensor's contents are never undefined."""
    return zeros(shape, dtype, device=device)


def full_like(x: Tensor, fill_value: Any, dtype: DType = None, *, device: Where = None) -> Tensor:
    """`fill_value` in the shape of `x`, and by default with its dtype and on its device."""
    if not isinstance(x, Tensor):
        raise DTypeError(f"a tensor can be made like another tensor, not like a {type(x).__name__}")
    return full(x.shape, fill_value, x.dtype if dtype is None else dtype, device=x.device if device is None else device)


def zeros_like(x: Tensor, dtype: DType = None, *, device: Where = None) -> Tensor:
    return full_like(x, 0, dtype, device=device)


def ones_like(x: Tensor, dtype: DType = None, *, device: Where = None) -> Tensor:
    return full_like(x, 1, dtype, device=device)


def empty_like(x: Tensor, dtype: DType = None, *, device: Where = None) -> Tensor:
    """The same as `zeros_like`."""
    return full_like(x, 0, dtype, device=device)

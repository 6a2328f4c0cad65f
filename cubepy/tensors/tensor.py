"""The `Tensor` class. Its methods are thin: each family of ops has a module of its own."""

from __future__ import annotations

import math
import operator
import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeAlias

import numpy as np

from cubepy.dsl.annotations import DType
from cubepy.dsl.foreign import HOST_ARRAYS
from cubepy.dsl.types import HostArray
from cubepy.errors import ArgumentError, DTypeError, GradientError, ShapeError
from cubepy.runtime.arrays import require_indexable
from cubepy.runtime.device import Device, device_of
from cubepy.runtime.sizes.symbols import SYMBOLIC
from cubepy.tensors.autodiff.backward import (
    Gradients,
    Outlet,
    Vertex,
    backpropagate,
    no_grad,
    recorded,
    recording,
)
from cubepy.tensors.autodiff.kept_losses import losses
from cubepy.tensors.graph import CONSTANT, RESULT, MultiResult, Node, Primitive, Rearranging, Updating
from cubepy.tensors.handle import Handle, active_mode
from cubepy.tensors.pytorch_hints import NO_STORED_GRADIENTS, redirect
from cubepy.tensors.schedule.execution import download, realise

ARRAY_API_VERSIONS = ("2021.12", "2022.12", "2023.12", "2024.12", "2025.12")

Axes: TypeAlias = int | Sequence[int] | None
Operator: TypeAlias = Callable[["Tensor", Any], "Tensor"]

_new = object.__new__
_node_of, _vertex_of = operator.attrgetter("_own_node"), operator.attrgetter("_own_vertex")


def apply(primitive: Primitive, inputs: Sequence[Tensor], *settings: Any) -> Tensor:
    """The pending result of a primitive, recorded for `backward()` if an input is tracked."""
    states = inputs if (mode := active_mode.get()) is None else [*map(mode.state_of, inputs)]
    return apply_to_nodes(primitive, tuple(map(_node_of, states)), tuple(map(_vertex_of, states)), settings)


def apply_to_nodes(
    primitive: Primitive, sources: tuple[Node, ...], parents: tuple[Vertex | None, ...], settings: tuple[Any, ...]
) -> Tensor:
    first = sources[0]
    shape, dtype = primitive.result(*sources, *settings)
    if shape is not first.shape:
        require_indexable(shape)
    if first.primitive is CONSTANT and type(primitive) is Rearranging:
        node = Node.constant(first.queue, shape, dtype, first.number)
    else:
        node = Node(first.queue, shape, dtype, None, primitive, sources, settings)
    if not (any(parents) and dtype.is_float and primitive.gradient is not None and recording.get()):
        return _new(Tensor)._start(node, None)
    return _new(Tensor)._start(node, recorded(primitive, parents, sources, node, settings))


def apply_update(
    primitive: Updating, inputs: Sequence[Tensor], *settings: Any, number: Any = None, for_gradient: Any = ()
) -> Tensor:
    """As `apply`. The gradient gets settings of its own."""
    states = inputs if (mode := active_mode.get()) is None else [*map(mode.state_of, inputs)]
    sources, parents = tuple(map(_node_of, states)), tuple(map(_vertex_of, states))
    base = sources[0]
    node = Node(base.queue, base.shape, base.dtype, None, primitive, sources, settings)
    node.number = number
    node.follow_parts(base.owner)
    is_tracked = any(parents) and primitive.gradient is not None and recording.get()
    return _new(Tensor)._start(node, recorded(primitive, parents, sources, node, for_gradient) if is_tracked else None)


def apply_multiple(primitive: MultiResult, inputs: Sequence[Tensor], *settings: Any) -> list[Tensor]:
    """As `apply`, with a tensor for each result."""
    sources, parents = tuple(x._node for x in inputs), tuple(x._vertex for x in inputs)
    op = Node(sources[0].queue, (), sources[0].dtype, None, primitive, sources, settings)
    described = enumerate(primitive.result(*sources, *settings))
    nodes = [Node(op.queue, shape, dtype, None, RESULT, (op,), (k,)) for k, (shape, dtype) in described]
    op.results = [weakref.ref(node) for node in nodes]
    if not (any(parents) and primitive.gradient is not None and recording.get()):
        return list(map(Tensor._of, nodes))
    vertex = Vertex(primitive, parents, sources, nodes, settings)
    return [Tensor._of(node, Outlet(vertex, k) if node.dtype.is_float else None) for k, node in enumerate(nodes)]


def _operator(name: str, reflected: bool = False) -> Operator:
    def method(self: Tensor, other: Any) -> Tensor:
        if not isinstance(other, _OPERANDS):
            return NotImplemented  # type: ignore[no-any-return]
        return arithmetic.operate(name, other, self) if reflected else arithmetic.operate(name, self, other)

    return method


def _stored(target: Tensor, result: Tensor) -> Tensor:
    """The end of an augmented assignment."""
    if result.shape != target.shape:
        raise ShapeError(f"a result of shape {result.shape} cannot be stored in a tensor of shape {target.shape}")
    if (result.dtype.is_float, result.dtype.is_bool) != (target.dtype.is_float, target.dtype.is_bool):
        raise DTypeError(f"a result of {result.dtype} cannot be stored in a tensor of {target.dtype}")
    value = overflow.converted(result, target.dtype)
    if views.is_element(target):  # a number, in NumPy, which `+=` replaces
        return value
    writes.assign(target, value)
    return target


def _augmented(compute: Operator) -> Operator:
    def method(self: Tensor, other: Any) -> Tensor:
        with self._stream.lock:
            return _stored(self, compute(self, other))

    return method


def _operators(name: str) -> tuple[Operator, Operator, Operator]:
    """The plain, reflected and augmented forms."""
    return _operator(name), _operator(name, reflected=True), _augmented(lambda a, b: arithmetic.operate(name, a, b))


def _require_unused(method: str, keywords: dict[str, Any]) -> None:
    """`np.sum(t)` and its like call the method of that name, and pass it their own defaults."""
    for name, value in keywords.items():
        if not (value is None and name in ("out", "dtype")) and not (name == "ddof" and value == 0):
            advice = {"ddof": " Use `correction`.", "dim": " Use `axis`.", "keepdim": " Use `keepdims`."}.get(name, "")
            raise DTypeError(f"{method} takes no `{name}`.{advice}")


class Tensor(Handle):
    """An array on a device. Ops are checked when they are called, and run when a result is needed.

    Make one with `cb.tensor`, `cb.zeros`, `cb.ones` or `cb.full`.
    """

    __slots__ = ()
    __array_ufunc__ = None  # so that `array + tensor` is a tensor op
    __hash__ = object.__hash__

    def __init__(self, *args: object) -> None:
        raise DTypeError("make a tensor with cb.tensor(data)")

    @property
    def device(self) -> Device:
        return device_of(self._node.queue)

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def requires_grad(self) -> bool:
        """Whether `backward()` can lead back through it."""
        return self._vertex is not None

    def numpy(self) -> HostArray:
        """A copy on the host. NumPy has no bf16, so that arrives as float32."""
        return download(self._node)

    def item(self) -> Any:
        if self.size != 1:
            raise ShapeError(f"a tensor of shape {self.shape} is not one number. Reduce it, or use .numpy().")
        return self.numpy().item()

    def tolist(self) -> Any:
        return self.numpy().tolist()

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> HostArray:
        if copy is False:
            raise ArgumentError("a tensor cannot become a NumPy array without a copy")
        return np.asarray(self.numpy(), dtype)

    def __dlpack__(
        self, *, stream: Any = None, max_version: Any = None, dl_device: Any = None, copy: bool | None = None
    ) -> Any:
        return dlpack.to_capsule(self, stream, max_version, dl_device, copy)

    def __dlpack_device__(self) -> tuple[int, int]:
        """Where the exported copy lies."""
        return dlpack.HOST

    def __array_namespace__(self, *, api_version: str | None = None) -> Any:
        if api_version is not None and api_version not in ARRAY_API_VERSIONS:
            raise ArgumentError(f"the array API's version is one of {ARRAY_API_VERSIONS}, not {api_version!r}")
        return namespace.of(self._node.queue)

    def __index__(self) -> int:
        if self.shape or not self.dtype.is_integer:
            raise DTypeError(f"a tensor of {self.dtype} and shape {self.shape} is not one integer")
        return int(self)

    def __bool__(self) -> bool:
        return bool(self.item())

    def __int__(self) -> int:
        return int(self.item())

    def __float__(self) -> float:
        return float(self.item())

    def __format__(self, spec: str) -> str:
        return format(self.item(), spec) if spec else str(self)

    def __len__(self) -> int:
        if not self.shape:
            raise DTypeError("a tensor with no axes has no length")
        return self.shape[0]

    def __iter__(self) -> Iterator[Tensor]:
        return map(self.__getitem__, range(len(self)))

    def __contains__(self, value: Any) -> bool:
        return bool(arithmetic.operate("equal", self, value).any())

    def __repr__(self) -> str:
        values = np.array2string(self.numpy(), separator=", ", prefix="tensor(")
        is_shape_hidden = "..." in values or (not self.size and self.ndim > 1)
        facts = f"shape={self.shape}, " * is_shape_hidden + f"dtype={self.dtype}, device={self.device.kind!r}"
        facts += ", requires_grad=True" * self.requires_grad
        fits = len(f"tensor({values}, {facts})".rpartition("\n")[2]) <= np.get_printoptions()["linewidth"]
        gap = " " if fits else "\n       "
        return f"tensor({values},{gap}{facts})"

    def copy(self) -> Tensor:
        """A tensor with the same value, which can be written without changing this one."""
        if not (self.requires_grad and recording.get()):
            return Tensor._of(self._node)
        node = self._node  # values never change, so only the gradient needs a step
        return Tensor._of(node, Vertex(arithmetic.CAST, (self._vertex,), (node,), node, (self.dtype,)))

    def __copy__(self) -> Tensor:
        return type(self)._of(self._node, Vertex()) if self._is_leaf() else self.copy()

    def __deepcopy__(self, memo: object) -> Tensor:
        return self.__copy__()

    def __reduce__(self) -> Any:
        raise DTypeError("a tensor cannot be pickled. Pass its .numpy(), or save a module with .save(path).")

    def detach(self) -> Tensor:
        """The same value, with no path back for gradients."""
        return Tensor._of(self._node)

    def astype(self, dtype: DType) -> Tensor:
        return arithmetic.astype(self, dtype)

    def to(self, device: Device | str) -> Tensor:
        """A copy on another device, through the host. Gradients do not flow between devices."""
        return creation.move(self, device)

    def to_device(self, device: Device | str, /, *, stream: None = None) -> Tensor:
        """The array API standard's name for `to`."""
        if stream is not None:
            raise ArgumentError("a device has one queue, so there is no stream to choose")
        return self.to(device)

    def backward(self) -> Gradients:
        """The gradient of this one number with respect to each tracked tensor that it depends on."""
        if self.size != 1:
            raise ShapeError(f"backward() needs one number, not shape {self.shape}. Use .sum() or .mean() first.")
        if self._vertex is None:
            raise GradientError(
                "this tensor depends on nothing that was made with requires_grad=True, or was computed in no_grad()"
            )
        losses.note(self._vertex, self._node)
        with no_grad():
            return Gradients(backpropagate({self._vertex: gates.seed_for(self)}))

    def _assign(self, value: Tensor) -> None:
        writes.assign(self, value)

    def _buffer_to_write(self, kernel: str, arguments: Sequence[Any], written: Sequence[Any]) -> Any:
        return writes.launch_result(self, kernel, arguments, written)

    def _wants_gradient(self) -> bool:
        return self._vertex is not None and recording.get()

    def _record_launch(self, *launch: Any) -> Any:
        return launches.record(*launch)

    def _end_launch(self) -> None:
        if self._alias is not None:
            writes.update_bases(self)

    def reshape(self, *shape: int | Sequence[int]) -> Tensor:
        return views.reshape(self, shape[0] if len(shape) == 1 else shape)

    def transpose(self, *axes: int | Sequence[int]) -> Tensor:
        """The axes in the given order, or reversed, as in NumPy. Two that PyTorch would swap differently raise."""
        if len(axes) == 2:
            views.refuse_swap(self, axes)
        return views.permute_dims(self, (axes[0] if len(axes) == 1 else axes) if axes else range(self.ndim)[::-1])

    def swapaxes(self, axis1: int, axis2: int) -> Tensor:
        return axes.swapaxes(self, axis1, axis2)

    def squeeze(self, axis: Axes = None) -> Tensor:
        return axes.squeeze(self, axis)

    def flatten(self) -> Tensor:
        return views.with_shape(self, (self.size,))

    @property
    def T(self) -> Tensor:
        return self.transpose()

    @property
    def mT(self) -> Tensor:
        """The last two axes swapped."""
        if self.ndim < 2:
            raise ShapeError(f"mT needs two axes or more, not shape {self.shape}")
        return views.permute_dims(self, (*range(self.ndim - 2), -1, -2))

    def __getitem__(self, index: Any) -> Tensor:
        return indexing.read(self, index)

    def __setitem__(self, index: Any, value: Any) -> None:
        with self._stream.lock:  # or another thread's write to other elements could be lost
            if type(index) is int and row_writes.write_row(self, index, value):
                return
            if not indexing.is_written_back(self, index, value):
                writes.assign(self, indexing.replaced(self, index, value))

    def sum(self, axis: Axes = None, *, dtype: DType = None, keepdims: bool = False, **unused: Any) -> Tensor:
        _require_unused("sum", unused)
        return reductions.sum(self, axis, dtype=dtype, keepdims=keepdims)

    def prod(self, axis: Axes = None, *, dtype: DType = None, keepdims: bool = False, **unused: Any) -> Tensor:
        _require_unused("prod", unused)
        return reductions.prod(self, axis, dtype=dtype, keepdims=keepdims)

    def any(self, axis: Axes = None, *, keepdims: bool = False, **unused: Any) -> Tensor:
        _require_unused("any", unused)
        return reductions.any(self, axis, keepdims=keepdims)

    def all(self, axis: Axes = None, *, keepdims: bool = False, **unused: Any) -> Tensor:
        _require_unused("all", unused)
        return reductions.all(self, axis, keepdims=keepdims)

    def mean(self, axis: Axes = None, *, keepdims: bool = False, **unused: Any) -> Tensor:
        _require_unused("mean", unused)
        return reductions.mean(self, axis, keepdims=keepdims)

    def var(self, axis: Axes = None, *, correction: float = 0, keepdims: bool = False, **unused: Any) -> Tensor:
        _require_unused("var", unused)
        return statistics.var(self, axis, correction=correction, keepdims=keepdims)

    def std(self, axis: Axes = None, *, correction: float = 0, keepdims: bool = False, **unused: Any) -> Tensor:
        _require_unused("std", unused)
        return statistics.std(self, axis, correction=correction, keepdims=keepdims)

    def max(self, axis: Axes = None, *, keepdims: bool = False, **unused: Any) -> Tensor:
        _require_unused("max", unused)
        return reductions.max(self, axis, keepdims=keepdims)

    def min(self, axis: Axes = None, *, keepdims: bool = False, **unused: Any) -> Tensor:
        _require_unused("min", unused)
        return reductions.min(self, axis, keepdims=keepdims)

    def argmax(self, axis: int | None = None, *, keepdims: bool = False) -> Tensor:
        return reductions.argmax(self, axis, keepdims=keepdims)

    def argmin(self, axis: int | None = None, *, keepdims: bool = False) -> Tensor:
        return reductions.argmin(self, axis, keepdims=keepdims)

    def __matmul__(self, other: Any) -> Tensor:
        return linalg.matmul(self, other)

    def __rmatmul__(self, other: Any) -> Tensor:
        return linalg.matmul(other, self)

    __imatmul__ = _augmented(__matmul__)

    def __neg__(self) -> Tensor:
        return arithmetic.operate("negative", self)

    def __pos__(self) -> Tensor:
        return self.copy()

    def __abs__(self) -> Tensor:
        return arithmetic.operate("abs", self)

    def __invert__(self) -> Tensor:
        return arithmetic.operate("invert", self)

    __add__, __radd__, __iadd__ = _operators("add")
    __sub__, __rsub__, __isub__ = _operators("subtract")
    __mul__, __rmul__, __imul__ = _operators("multiply")
    __truediv__, __rtruediv__, __itruediv__ = _operators("divide")
    __floordiv__, __rfloordiv__, __ifloordiv__ = _operators("floor_divide")
    __mod__, __rmod__, __imod__ = _operators("remainder")
    __pow__, __rpow__, __ipow__ = _operators("pow")
    __and__, __rand__, __iand__ = _operators("and")
    __or__, __ror__, __ior__ = _operators("or")
    __xor__, __rxor__, __ixor__ = _operators("xor")
    __lshift__, __rlshift__, __ilshift__ = _operators("left_shift")
    __rshift__, __rrshift__, __irshift__ = _operators("right_shift")
    __eq__ = _operator("equal")  # type: ignore[assignment]
    __ne__ = _operator("not_equal")  # type: ignore[assignment]
    __lt__, __gt__ = _operator("less"), _operator("less", reflected=True)
    __le__, __ge__ = _operator("less_equal"), _operator("less_equal", reflected=True)

    def _cubepy_math(self, name: str, *operands: Any) -> Tensor:
        return arithmetic.bitcast(*operands) if name == "bitcast" else arithmetic.operate(name, *operands)


redirect(
    Tensor,
    grad=NO_STORED_GRADIENTS,
    view="Write `x.reshape(...)`.",
    permute="Write `x.transpose(...)` with every axis. To swap two, write `x.swapaxes(a, b)`.",
    unsqueeze="Write `x[:, None]` or `cb.expand_dims(x, axis=...)`.",
    values="`x.max(axis)` and `cb.sort(x)` give the values themselves.",
    indices="Write `x.argmax(axis)`, `x.argmin(axis)` or `cb.argsort(x)`.",
    clone="Write `x.copy()`.",
    contiguous="Leave it out: the scheduler chooses layouts.",
    masked_fill="Write `cb.where(mask, value, x)`.",
    **dict.fromkeys(("float", "half", "long"), "Write `x.astype(dtype)`, such as `cb.f32`, `cb.f16` or `cb.i32`."),
    **dict.fromkeys(("cpu", "cuda"), "Tensors start on the best device. Write `x.numpy()` or `x.to(device)`."),
)

_OPERANDS = (Tensor, int, float, np.generic, list, tuple, *HOST_ARRAYS, *SYMBOLIC)


def realize(*tensors: Tensor) -> None:
    """Start computing the tensors. It does not wait for them."""
    nodes, queue = [], None
    for tensor in tensors:
        if not isinstance(tensor, Tensor):
            raise DTypeError(f"realize takes tensors, not a {type(tensor).__name__}")
        nodes.append(tensor._node)
    realise(nodes)
    for node in nodes:
        if node.queue is not queue:
            (queue := node.queue).submit_soon()


# This import circle stays: `a + b` is an op, each op returns a `Tensor`, and ops write their gradients with one
# another. The alternative is to attach the methods to the class later, out of sight of readers and type checkers.
from cubepy.tensors import dlpack, gates, namespace, row_writes, writes  # noqa: E402
from cubepy.tensors.autodiff import launches  # noqa: E402
from cubepy.tensors.ops import (  # noqa: E402
    arithmetic,
    axes,
    creation,
    indexing,
    linalg,
    overflow,
    reductions,
    statistics,
    views,
)

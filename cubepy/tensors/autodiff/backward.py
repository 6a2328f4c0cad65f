"""Reverse-mode gradients. Each op on a tracked tensor leaves a vertex that knows how to go back."""

from __future__ import annotations

import contextlib
import contextvars
import heapq
import itertools
import weakref
from collections.abc import Callable, Container, Iterator, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

from cubepy.errors import GradientError, NoGradientError
from cubepy.tensors.graph import Node, Primitive, Saves, blank

if TYPE_CHECKING:
    from cubepy.tensors.tensor import Tensor

recording: contextvars.ContextVar[bool] = contextvars.ContextVar("cubepy_recording", default=True)
_ages = itertools.count()
_MAX_PIECES = 4  # sparse gradients of one value that wait for the rest, as those of a query, a key and a value do


@contextlib.contextmanager
def grad_mode(records: bool) -> Iterator[None]:
    token = recording.set(records)
    try:
        yield
    finally:
        recording.reset(token)


def no_grad() -> Any:
    """Record nothing for `backward()` within this block, or in this decorated function."""
    return grad_mode(False)


class Vertex:
    """It holds values, not tensors, so later writes cannot reach it."""

    __slots__ = ("__weakref__", "age", "holder", "inputs", "parents", "primitive", "result", "settings")

    def __init__(
        self,
        primitive: Primitive | None = None,
        parents: tuple[Vertex | None, ...] = (),
        inputs: tuple[Node, ...] = (),
        result: Any = None,  # a node, or a list of them
        settings: tuple[Any, ...] = (),
    ) -> None:
        self.age = next(_ages)
        self.primitive = primitive
        self.parents = parents
        self.inputs = inputs
        self.result = result
        self.settings = settings
        self.holder: weakref.ref[Any] | None = None  # a tensor with this value, whose gradient may be asked for

    @property
    def is_leaf(self) -> bool:
        return self.primitive is None and type(self) is Vertex


def recorded(
    primitive: Primitive, parents: tuple[Vertex | None, ...], inputs: tuple[Node, ...], result: Node, settings: Any
) -> Vertex:
    """It keeps what the op saves. The gradient is given blanks for the rest."""
    if (saves := primitive.saves) is Saves.ALL:
        return Vertex(primitive, parents, inputs, result, settings)
    if saves is Saves.FACTORS:
        kept = [x if other else blank(x) for x, other in zip(inputs, reversed(parents), strict=True)]
    else:
        kept = [x if saves is Saves.POSITIONS and not x.dtype.is_float else blank(x) for x in inputs]
    return Vertex(primitive, parents, tuple(kept), blank(result), settings)


class Sparse(NamedTuple):
    """A gradient that is zero outside a small part. `added_to(total)` costs only that part. None is zeros."""

    added_to: Callable[[Tensor | None], Tensor]
    piece: Any  # that part, if it is a large share of the whole
    joined: Callable[[list[Any]], Tensor | None]  # the whole gradient from such pieces, if they fill it


def _with_sparse(total: Any, parts: Sequence[Sparse]) -> Any:
    pieces = [part.piece for part in parts]
    if len(pieces) > 1 and all(pieces) and (whole := parts[0].joined(pieces)) is not None:
        return whole if total is None else total + whole
    for part in parts:
        total = part.added_to(total)
    return total


class Opaque(Vertex):
    """A change that has no gradient. It is an error only if a backward pass arrives here."""

    __slots__ = ("problem",)

    def __init__(self, problem: str) -> None:
        super().__init__()
        self.problem = problem


class Joint(Vertex):
    """A step with several results and a gradient of its own making. Each result has an `Outlet`.

    `backward(grads, wanted)` gets the results' gradients by number, and whether each parent's is wanted.
    """

    __slots__ = ("backward",)

    def __init__(self, parents: tuple[Vertex | None, ...], backward: Callable[..., Sequence[Any]]) -> None:
        super().__init__(None, parents)
        self.backward = backward


class Outlet(Vertex):
    """One result of a `Joint` or of a `MultiResult` primitive."""

    __slots__ = ("number",)

    def __init__(self, joint: Vertex, number: int) -> None:
        super().__init__(None, (joint,))
        self.number = number


class Gradients:
    """What `backward()` gives: `grads[x]` for each tracked `x` that had a part in the loss."""

    def __init__(self, by_vertex: dict[Vertex, Tensor]) -> None:
        self._by_vertex = by_vertex

    def __getitem__(self, tensor: Tensor) -> Tensor:
        if tensor not in self:
            if getattr(tensor, "_vertex", None) is None:
                raise NoGradientError("this is not a tensor that was made with requires_grad=True")
            raise NoGradientError(f"this tensor of shape {tensor.shape} had no part in the loss")
        return self._by_vertex[tensor._vertex].detach()  # type: ignore[index]

    def __contains__(self, tensor: object) -> bool:
        return getattr(tensor, "_vertex", None) in self._by_vertex

    def __len__(self) -> int:
        """How many tensors made with `requires_grad=True` have a gradient."""
        return sum(vertex.is_leaf for vertex in self._by_vertex)

    __iter__ = None  # or Python would iterate by indexing with integers


def backpropagate(
    seeds: dict[Vertex, Tensor], ends: Container[Vertex] = (), within: Container[Vertex] | None = None
) -> dict[Vertex, Tensor]:
    """The gradients at the leaves, at the `ends` where it stops, and at results that a tensor still names.

    It visits only vertices `within`, youngest first, so that each has its whole gradient before it passes any on.
    If recording is on, the gradients have gradients themselves.
    """
    sums: dict[Vertex, Any] = dict(seeds)
    pending, found = sorted((-vertex.age, vertex) for vertex in seeds), {}
    sparse: dict[Vertex, list[Sparse]] = {}
    while pending:
        _, vertex = heapq.heappop(pending)
        grad = _with_sparse(sums.pop(vertex), sparse.pop(vertex)) if vertex in sparse else sums.pop(vertex)
        is_end = vertex in ends or vertex.is_leaf
        if is_end or (vertex.holder is not None and vertex.holder() is not None):
            found[vertex] = grad
        if is_end:
            continue
        wanted = [parent is not None and (within is None or parent in within) for parent in vertex.parents]
        for parent, is_wanted, part in zip(vertex.parents, wanted, _parts(vertex, grad, wanted), strict=True):
            part = part() if is_wanted and callable(part) else part
            if parent is None or not is_wanted or part is None:
                continue
            if parent not in sums:
                heapq.heappush(pending, (-parent.age, parent))
            if type(part) is Sparse:
                sums.setdefault(parent, None)
                sparse.setdefault(parent, []).append(part)
                if part.piece is None or len(sparse[parent]) == _MAX_PIECES:
                    sums[parent] = _with_sparse(sums[parent], sparse.pop(parent))
            elif sums.get(parent) is None:
                sums[parent] = part
            else:
                sums[parent] = sums[parent] | part if type(part) is dict else sums[parent] + part
    return found


def _parts(vertex: Vertex, grad: Any, wanted: list[bool]) -> Sequence[Any]:
    if isinstance(vertex, Opaque):
        raise GradientError(vertex.problem)
    if isinstance(vertex, Outlet):
        return ({vertex.number: grad},)
    if isinstance(vertex, Joint):
        return vertex.backward(grad, wanted)
    assert vertex.primitive is not None and vertex.primitive.gradient is not None
    records = recording.get()
    if type(grad) is dict:
        tensor = next(iter(grad.values()))._of
        outlets = (Outlet(vertex, k) if records and x.dtype.is_float else None for k, x in enumerate(vertex.result))
        result = list(map(tensor, vertex.result, outlets))
    else:
        tensor = grad._of
        result = tensor(vertex.result, vertex if records else None)
    inputs = map(tensor, vertex.inputs, vertex.parents) if records else map(tensor, vertex.inputs)
    return vertex.primitive.gradient(grad, result, *inputs, *vertex.settings)

"""`cb.jit`: plan a function once, and replay the plan."""

from __future__ import annotations

import contextlib
import functools
import threading
import warnings
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np

from cubepy.dsl.foreign import HOST_ARRAYS
from cubepy.errors import DTypeError, TraceError
from cubepy.kernels.layout import Shape
from cubepy.runtime.device import chosen_device
from cubepy.runtime.replay.plan import Plan
from cubepy.runtime.sizes.symbols import Symbols
from cubepy.runtime.tuning import default_tuning, epoch
from cubepy.tensors import trees
from cubepy.tensors.autodiff.backward import recording
from cubepy.tensors.handle import active_mode
from cubepy.tensors.jit.dynamic_shapes import Bound, DynamicShapes, shapes_of
from cubepy.tensors.jit.executable import Executable, Incoming, StateChanged, as_tensors
from cubepy.tensors.jit.reach import Reach
from cubepy.tensors.jit.tracing import Trace
from cubepy.tensors.tensor import Tensor

MAX_PLANS = 16
# Plans in a row that are worth a warning: those that cannot be kept, as a first call that makes its state cannot;
# and those that a change outdates after one call.
_WARN_UNKEPT, _WARN_OUTDATED = 3, 32
_RUNS_THAT_PAY = 8  # for a plan that nobody asked for
_PLAIN = frozenset((Tensor, np.ndarray))


@functools.lru_cache(maxsize=16)
def _plain_call(count: int) -> trees.Tree:
    return trees.flatten(((np.empty(0),) * count, {}), [], also=np.ndarray)


class NotRepeatable(Exception):
    """A replay might not give what a call would. The function has not run."""


class Jitted:
    """Call it as the function itself. `print(jitted.plan)` shows what the last call ran."""

    def __init__(self, function: Callable[..., Any], is_exact: bool = False, dynamic_shapes: Any = None) -> None:
        if not callable(function):
            raise DTypeError(f"jit takes a function or a module, not a {type(function).__name__}")
        functools.update_wrapper(self, function, updated=())
        self._function = function
        self._shapes = None if dynamic_shapes is None else DynamicShapes(function, dynamic_shapes)
        self._executables: list[tuple[Any, Executable]] = []  # with their keys, the most recently used first
        self._last: Plan | None = None
        self._is_exact = is_exact  # whether even its counts and logs must come out as they would without a plan
        self._wasted, self._why_wasted = 0, ""  # plans in a row
        self._on_state: Callable[[], None] | None = None  # called before a plan that writes what it reaches
        self._epoch = epoch()
        self._lock = threading.RLock()

    @property
    def plan(self) -> Plan | None:
        """That of the last call."""
        return self._last

    def __get__(self, instance: object, owner: type | None = None) -> Any:
        return self if instance is None else functools.partial(self, instance)

    def __call__(self, *args: Any, **keywords: Any) -> Any:
        if active_mode.get() is not None:  # it becomes part of the outer plan
            return self._function(*args, **keywords)
        given: list[Any] = []
        if not keywords and _PLAIN.issuperset(map(type, args)):  # the commonest call, and the quickest
            call, given = _plain_call(len(args)), list(args)
        else:
            call = trees.flatten((args, keywords), given, also=HOST_ARRAYS)
        arguments: list[Any] = [x if isinstance(x, Tensor) else Incoming(x) for x in given]
        bound = None if self._shapes is None else self._bound(self._shapes, call, arguments)
        key, dims = self._key(call, arguments, bound), bound.sizes if bound else ()
        with self._lock:
            if self._epoch != epoch():  # tuning may have found better kernels
                self._epoch, self._executables = epoch(), []
            for place, (known, executable) in enumerate(self._executables):
                if known == key and executable.guards.hold(arguments) and (not dims or executable.at(dims)):
                    if place:
                        self._executables.insert(0, self._executables.pop(place))
                    break
            else:
                arguments = as_tensors(arguments)
                executable = self._trace(call, arguments, bound)
            if self._on_state is not None and executable.writes_state:
                self._on_state()
            self._last = executable.plan
            executable.runs += 1
            if executable.runs == (_RUNS_THAT_PAY if self._is_exact else 2):
                self._wasted = 0
            try:
                return executable.run(self._function, call, arguments, given, dims)
            except StateChanged:
                pass
            return self(*args, **keywords)

    def _result_shapes(self, shapes: tuple[Shape, ...]) -> list[Shape] | None:
        """Those that the last call would have given with other sizes of its dims, if its plan holds for them."""
        with self._lock:
            if self._shapes is None or not self._executables or self._executables[0][1].plan is not self._last:
                return None
            (call, *_), executable = self._executables[0]
            return executable.result_shapes(self._shapes.bind(call, shapes).sizes)

    def _holds_for(self, others: Iterable[tuple[Shape, ...]]) -> bool:
        """Whether the last call would have taken the same branches with each of these sizes of its dims."""
        with self._lock:
            branches = any(each.plan is self._last and each.branches for _, each in self._executables[:1])
            return not branches or all(self._result_shapes(shapes) is not None for shapes in others)

    def _bound(self, shapes: DynamicShapes, call: trees.Tree, arguments: Sequence[Any]) -> Bound:
        _require_hashable(call)
        return shapes.bind(call, tuple([x.shape for x in arguments]))

    def _key(self, call: trees.Tree, arguments: Sequence[Any], bound: Bound | None) -> Any:
        first: dict[int, int] = {}
        kinds, tracked = [], []
        for k, x in enumerate(arguments):
            node, vertex = (x, None) if type(x) is Incoming else (x._own_node, x._own_vertex)
            shape = node.shape if bound is None else bound.patterns[k]
            kinds.append((shape, node.dtype, node.queue, vertex and vertex.is_leaf, first.setdefault(id(x), k)))
            if vertex is not None:
                tracked.append(vertex)
        # The function can look an argument up in `Gradients` that it is given, so it matters which of theirs that is.
        keys = trees.gradient_keys(call) if tracked else ()
        return call, kinds, [vertex in keys and vertex for vertex in tracked], recording.get(), chosen_device()

    def _trace(self, call: trees.Tree, arguments: list[Tensor], bound: Bound | None) -> Executable:
        _require_hashable(call)
        outdated = self._drop_outdated()
        symbols = Symbols(bound.dims, bound.sizes) if bound and bound.dims else None
        with symbols.active() if symbols else contextlib.nullcontext():
            shapes = shapes_of(bound.patterns, bound.dims, symbols.sizes) if bound and symbols else ()
            trace = self._traced(call, arguments, {}, shapes)
            if pinned := {k: x for k, x in enumerate(arguments) if id(x) in trace.reached}:
                trace.guards.restore()
                del trace
                trace = self._traced(call, arguments, pinned, shapes)
            executable = Executable(trace, pinned, symbols)
        if obstacle := _obstacle(trace):
            self._waste(obstacle, _WARN_UNKEPT)
            return executable
        trace.guards.keep()
        self._executables[:] = [(self._key(call, arguments, bound), executable), *self._executables[: MAX_PLANS - 1]]
        if outdated:
            self._waste(f"`{outdated}` keeps changing. Make it a tensor, and update that in place.", _WARN_OUTDATED)
        return executable

    def _traced(
        self, call: trees.Tree, arguments: list[Tensor], pinned: dict[int, Tensor], shapes: Sequence[Shape]
    ) -> Trace:
        reach = Reach(self._function, trees.others(call), self._is_exact)
        if self._is_exact and (cause := reach.erratic or reach.unseen):
            raise NotRepeatable(f"it uses {cause}.")
        try:
            with default_tuning():
                return Trace(self._function, call, arguments, pinned, reach, shapes)
        except TraceError:
            reach.finish().restore()
            raise

    def _drop_outdated(self) -> str:
        """Frees plans whose Python state has changed, unless only in flags, which may well change back. Names one."""
        changed = ""
        for key, executable in list(self._executables):
            if failed := [each for each in executable.guards.python.failed() if type(each.value) not in (bool, str)]:
                self._executables.remove((key, executable))
                changed = failed[0].name
        return changed

    def _waste(self, reason: str, warn_at: int) -> None:
        self._wasted, self._why_wasted = self._wasted + 1, reason
        if self._wasted == warn_at and not self._is_exact:
            warnings.warn(f"cb.jit is planning this function again in every call, because {reason}", stacklevel=4)


def _require_hashable(call: trees.Tree) -> None:
    try:
        hash(call)
    except TypeError as error:
        raise DTypeError(
            f"cb.jit plans again when an argument changes, which it cannot tell of a mutable one ({error}). "
            "Pass tensors, NumPy arrays, immutable values, and tuples, lists, dicts or dataclasses of them."
        ) from None


def _obstacle(trace: Trace) -> str:
    """Why its plan is right for this call alone."""
    advice = "or update an existing one in place, as in `state[...] = value`."
    if trace.kept:
        return f"it stores a new tensor in Python state. Return that tensor, {advice}"
    if trace.reach and trace.reach.erratic:
        return f"it uses {trace.reach.erratic}. Pass what that gives as an argument."
    if failed := trace.guards.failed():
        return f"it both reads and changes `{failed[0].name}`. Pass in a tensor for that, {advice}"
    return ""


def jit(function: Callable[..., Any], *, dynamic_shapes: Any = None) -> Jitted:
    """`function`, with its results and its writes, but planned once and then replayed without its Python.

    `dynamic_shapes`, such as `{"x": {0: cb.Dim("batch", max=32)}}`, names axes whose sizes need no new plan.
    """
    return Jitted(function, dynamic_shapes=dynamic_shapes)

"""`cb.jit`: plan a function once, and replay the plan."""

from __future__ import annotations

import functools
import threading
import warnings
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from cubepy.dsl.foreign import HOST_ARRAYS
from cubepy.errors import DTypeError
from cubepy.runtime.device import chosen_device
from cubepy.runtime.tuning import epoch
from cubepy.tensors import overlay, trees
from cubepy.tensors.assumptions import kind_of
from cubepy.tensors.autodiff import recording
from cubepy.tensors.plans import Incoming, Plan, StateChanged, as_tensors
from cubepy.tensors.tensor import Tensor
from cubepy.tensors.tracing import Trace

MAX_PLANS = 16
_WARN_AFTER = 3  # traces in a row that cannot be kept; a first call that makes its state is one
_PLAIN = frozenset((Tensor, np.ndarray))


@functools.lru_cache(maxsize=16)
def _plain_call(count: int) -> trees.Tree:
    return trees.flatten(((np.empty(0),) * count, {}), [], also=np.ndarray)


class Jitted:
    """Call it as the function itself. `print(jitted.plan)` shows what the last call ran."""

    def __init__(self, function: Callable[..., Any]) -> None:
        if not callable(function):
            raise DTypeError(f"jit takes a function or a module, not a {type(function).__name__}")
        functools.update_wrapper(self, function, updated=())
        self._function = function
        self._plans: list[tuple[Any, Plan]] = []  # with their keys, the most recently used first
        self._last: Plan | None = None
        self._unkept = 0
        self._epoch = epoch()
        self._lock = threading.RLock()

    @property
    def plan(self) -> Plan | None:
        """That of the last call."""
        return self._last

    def __get__(self, instance: object, owner: type | None = None) -> Any:
        return self if instance is None else functools.partial(self, instance)

    def __call__(self, *args: Any, **keywords: Any) -> Any:
        if overlay.current.get() is not None:  # it becomes part of the outer plan
            return self._function(*args, **keywords)
        given: list[Any] = []
        if not keywords and _PLAIN.issuperset(map(type, args)):  # the commonest call, and the quickest
            call, given = _plain_call(len(args)), list(args)
        else:
            call = trees.flatten((args, keywords), given, also=HOST_ARRAYS)
        arguments: list[Any] = [x if isinstance(x, Tensor) else Incoming(x) for x in given]
        key = self._key(call, arguments)
        with self._lock:
            if self._epoch != epoch():  # tuning may have found better kernels
                self._epoch, self._plans = epoch(), []
            for place, (known, plan) in enumerate(self._plans):
                if known == key and plan._assumptions.hold(arguments):
                    if place:
                        self._plans.insert(0, self._plans.pop(place))
                    break
            else:
                arguments = as_tensors(arguments)
                plan = self._trace(call, arguments)
            self._last = plan
            try:
                return plan._run(self._function, call, arguments, given)
            except StateChanged:
                pass
            return self(*args, **keywords)

    def _key(self, call: trees.Tree, arguments: Sequence[Tensor | Incoming]) -> Any:
        first: dict[int, int] = {}
        kinds = [(kind_of(x), x._is_view, first.setdefault(id(x), k)) for k, x in enumerate(arguments)]
        # The function can look an argument up in `Gradients` that it is given, so it matters which of theirs that is.
        leaves = [x._vertex for x in arguments if x._vertex is not None]
        keys = trees.gradient_keys(call) if leaves else ()
        return call, kinds, [leaf in keys and leaf for leaf in leaves], recording.get(), chosen_device()

    def _trace(self, call: trees.Tree, arguments: list[Tensor]) -> Plan:
        try:
            hash(call)
        except TypeError as error:
            raise DTypeError(
                f"cb.jit plans again when an argument changes, which it cannot tell of a mutable one ({error}). "
                "Pass tensors, NumPy arrays, immutable values, and tuples, lists, dicts or dataclasses of them."
            ) from None
        self._plans[:] = [(key, plan) for key, plan in self._plans if not plan._assumptions.are_outdated]
        trace = Trace(self._function, call, arguments, ())
        if pinned := {k: x for k, x in enumerate(arguments) if id(x) in trace.reached}:
            del trace
            trace = Trace(self._function, call, arguments, pinned)
        plan = Plan(trace, pinned)
        self._unkept = self._unkept + 1 if trace.kept else 0
        if not trace.kept:
            self._plans[:] = [(self._key(call, arguments), plan), *self._plans[: MAX_PLANS - 1]]
        elif self._unkept == _WARN_AFTER:
            warnings.warn(
                "cb.jit is planning this function again in every call, because it stores a new tensor in Python state. "
                "Return that tensor, or update an existing one in place, as in `state[...] = value`.",
                stacklevel=3,
            )
        return plan


def jit(function: Callable[..., Any]) -> Jitted:
    """`function`, with its results and its writes, but planned once and then replayed without its Python."""
    return Jitted(function)

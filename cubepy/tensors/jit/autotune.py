"""`cb.autotune`: a function that finds its own best settings, for each size of input."""

from __future__ import annotations

import ast
import contextlib
import enum
import functools
import hashlib
import inspect
import itertools
import math
import types
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from cubepy.dsl.captures import Captures
from cubepy.dsl.deferred import signature_of
from cubepy.dsl.foreign import HOST_ARRAYS
from cubepy.dsl.function import Function
from cubepy.dsl.types import ScalarType
from cubepy.errors import ArgumentError, CubeError, DTypeError
from cubepy.runtime.device import queue_of
from cubepy.runtime.launch.kernel import Kernel
from cubepy.runtime.queue import Queue
from cubepy.runtime.sizes.symbols import planning
from cubepy.runtime.tuning.session import Budget, bucket, checked_seconds, current_budget, epoch
from cubepy.runtime.tuning.trials import WRONG, Autotuner, Verdict, stored_choice
from cubepy.tensors import trees
from cubepy.tensors.jit.trials import AutotuneTrial
from cubepy.tensors.ops.creation import holds_symbols
from cubepy.tensors.tensor import Tensor

Settings = dict[str, Any]
MAX_CANDIDATES = 4096


class Autotuned:
    """Call it as the function itself, without the settings."""

    def __init__(
        self,
        function: Callable[..., Any],
        candidates: list[Settings],
        key: Callable[..., Any] | None,
        reference: Callable[..., Any] | None,
        tolerance: float | None,
        budget: Budget,
    ) -> None:
        _require_settings(function, candidates)
        functools.update_wrapper(self, function, updated=())
        self._function, self._candidates, self._key, self._reference = function, candidates, key, reference
        self._tolerance, self._budget = tolerance, budget
        self._name = getattr(function, "__qualname__", type(function).__qualname__)
        self._names = {name for settings in candidates for name in settings}
        self._chosen: dict[tuple[Queue, str], tuple[int, Settings]] = {}  # each with its epoch
        self._last: Settings | None = None
        self._trials: tuple[Verdict, ...] = ()

    @property
    def settings(self) -> Settings | None:
        """Those of the last call."""
        return None if self._last is None else dict(self._last)

    @property
    def trials(self) -> tuple[Verdict, ...]:
        """From the last time that it tuned: each `candidate`, with its `time` or its `problem`."""
        return self._trials

    def __get__(self, instance: object, owner: type | None = None) -> Any:
        return self if instance is None else functools.partial(self, instance)

    def __call__(self, /, *args: Any, **keywords: Any) -> Any:
        if not self._names.isdisjoint(keywords):
            settings = self._candidates[0] | {name: keywords[name] for name in self._names.intersection(keywords)}
        else:
            arrays: list[Any] = []
            call = trees.flatten((args, dict(sorted(keywords.items()))), arrays, also=HOST_ARRAYS)
            queue = next((x._stream for x in arrays if isinstance(x, Tensor)), None) or queue_of(None)
            own = self._key(*args, **keywords) if self._key else None
            known: int | None
            # Another candidate is known to be right only for the keys at which it was checked.
            if planning.get() and holds_symbols(own if self._key else [trees.others(call), [x.shape for x in arrays]]):
                known, settings = epoch(), self._candidates[0]
            else:
                key = repr(own) if self._key else ", ".join(_kinds(call, iter(arrays)))
                known, settings = self._chosen.get((queue, key), (None, self._candidates[0]))
            if known != epoch():
                settings = self._choose(queue, key, call, arrays)
        self._last = settings
        return self._function(*args, **keywords | settings)

    @functools.cached_property
    def _digest(self) -> str:
        """Of all that decides the winner, so that an edit tunes again."""
        parts = (self._candidates, self._tolerance, [*_sources(self._function), *_sources(self._reference)])
        return hashlib.sha256(repr(parts).encode()).hexdigest()[:16]

    def _choose(self, queue: Queue, key: str, call: trees.Tree, arrays: list[Any]) -> Settings:
        title, shared = f"{self._name}({key})", current_budget()
        problem, budget = f"{title} {self._digest}", shared or Budget(**vars(self._budget))
        with queue.lock:  # so that of several threads one tunes, and has the device to itself
            chosen, is_final = stored_choice(queue, problem, self._candidates)
            if budget.seconds_left and (chosen is None or (shared is not None and not is_final)):
                trial = AutotuneTrial(self._function, self._reference, call, arrays)
                autotuner = Autotuner(queue, title, problem, self._candidates, trial, self._reference, self._tolerance)
                winner = self._tune(autotuner, budget, trial.has_values)
                chosen = chosen if winner is None else winner
        if chosen is None:
            return self._candidates[0]
        self._chosen[queue, key] = epoch(), chosen
        return dict(chosen)

    def _tune(self, autotuner: Autotuner, budget: Budget, has_values: bool) -> Any:
        try:
            winner = autotuner.run(budget)
        except CubeError:
            if has_values:
                raise
            return None  # the reference may have refused made-up values
        self._trials = autotuner.verdicts()
        wrong = [each for each in self._trials if (each.problem or "").startswith(WRONG)]
        listing = "".join(f"\n  {each.candidate}: {each.problem}" for each in wrong)
        standard = "the reference" if self._reference else "the first that ran"
        if winner is None and wrong:
            raise ArgumentError(f"no candidate of {autotuner.title} agrees with the reference:{listing}")
        if winner is None and has_values:
            raise autotuner.errors[0]
        if wrong:
            warnings.warn(
                f"candidates of {autotuner.title} disagree with {standard}, and are not used:{listing}", stacklevel=4
            )
        return winner


def _kinds(tree: trees.Tree, arrays: Iterator[Any]) -> Iterator[str]:
    """What arguments must share to share their settings."""
    if tree is None:
        x = next(arrays)
        yield f"{x.dtype}[{' '.join(map(bucket, x.shape))}]"
    elif tree[0] is not trees.OTHER:
        for branch in tree[2]:
            yield from _kinds(branch, arrays)
    elif issubclass(kind := tree[1][0], bool | str | enum.Enum | ScalarType | types.NoneType):
        yield repr(tree[1][1])
    else:
        yield bucket(int(tree[1][1])) if issubclass(kind, int | np.integer) else kind.__name__


def _sources(function: Any) -> Iterator[str]:
    """The function's text, and the kernels and helpers that it names."""
    function = inspect.unwrap(function) if callable(function) else None
    if not inspect.isfunction(function):
        return
    with contextlib.suppress(OSError):
        yield "".join(inspect.getsource(function).split())
    named = [function.__globals__.get(name) for name in function.__code__.co_names]
    for cell in function.__closure__ or ():
        with contextlib.suppress(ValueError):  # not yet assigned
            named.append(cell.cell_contents)
    seen: set[Function] = set()
    for value in named:  # which grows. No path or line is taken in, so that results can be shipped.
        helper = value._definition.function if isinstance(value, Kernel) else value
        if isinstance(helper, Function) and helper not in seen and not helper._is_library:
            seen.add(helper)
            outer = Captures().names(helper)
            named += outer.values()
            yield ast.unparse(helper._tree) + repr({k: v for k, v in outer.items() if isinstance(v, int | float | str)})


def _expand(candidates: Any) -> list[Settings]:
    expanded: Iterable[Any] = ()
    if isinstance(candidates, Mapping):
        for name, values in candidates.items():
            if isinstance(values, str) or not isinstance(values, Sequence):
                raise ArgumentError(f"the candidates for {name!r} must be a list, tuple or range, not {values!r}")
        lists = (itertools.islice(values, MAX_CANDIDATES + 1) for values in candidates.values())
        expanded = (dict(zip(candidates, values, strict=True)) for values in itertools.product(*lists))
    elif isinstance(candidates, Iterable):
        expanded = candidates
    found = list(itertools.islice(expanded, MAX_CANDIDATES + 1))
    if not found or not all(isinstance(each, Mapping) and each and all(type(n) is str for n in each) for each in found):
        raise ArgumentError(
            'cb.autotune takes the values of each setting, as in @cb.autotune({"units": [64, 128]}), '
            'or a list of candidates, as in @cb.autotune([{"units": 64}, {"units": 128}])'
        )
    if len(found) > MAX_CANDIDATES:
        raise ArgumentError(f"cb.autotune takes at most {MAX_CANDIDATES:,} candidates")
    return [dict(each) for each in found]


def _require_settings(function: Any, candidates: list[Settings]) -> None:
    if isinstance(function, Kernel) or not callable(function):
        raise DTypeError("cb.autotune decorates a Python function that launches kernels, and picks their launch size")
    signature = signature_of(function)
    for settings in candidates:
        try:
            signature.bind_partial(**settings)
        except TypeError as error:
            raise ArgumentError(f"the function cannot take the settings {settings}: {error}") from None


def autotune(
    candidates: Mapping[str, Sequence[Any]] | Iterable[Mapping[str, Any]],
    *,
    key: Callable[..., Any] | None = None,
    reference: Callable[..., Any] | None = None,
    tolerance: float | None = None,
    budget_s: float = 10.0,
    progress: bool = True,
) -> Callable[[Callable[..., Any]], Autotuned]:
    """Makes a function choose among settings, which it takes as keywords, when it first meets inputs of a new size.

    `candidates` lists the settings to try, the best guess first, or gives the values of each to try in all
    combinations. One whose outputs differ by more than the relative `tolerance` from those of `reference`, or else
    of the first candidate, is rejected. Calls with equal `key(*args)` share their settings.
    """
    expanded, budget = _expand(candidates), Budget(checked_seconds(budget_s), bool(progress))
    for name, given in (("key", key), ("reference", reference)):
        if given is not None and not callable(given):
            raise DTypeError(f"{name} is a function of the tuned function's arguments, not {given!r}")
    if tolerance is not None and not (isinstance(tolerance, int | float) and 0 <= tolerance < math.inf):
        raise ArgumentError(f"tolerance is a relative error, from 0 up, not {tolerance!r}")
    return lambda function: Autotuned(function, expanded, key, reference, tolerance, budget)

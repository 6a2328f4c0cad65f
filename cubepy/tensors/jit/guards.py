"""Guards: the Python state that a traced function could read, as it was before the function ran."""

from __future__ import annotations

import array
import contextlib
import operator
import random
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from functools import partial
from types import CellType
from typing import Any, ClassVar, NamedTuple

import numpy as np

MISSING: Any = object()


class Watched:
    """An object that tells of assignments to it, so that guards on its attributes cost nothing until then."""

    _unguarded: ClassVar[str] = ""  # an attribute that a plan follows in some other way

    def __setattr__(self, name: str, value: Any) -> None:
        super().__setattr__(name, value)
        edits.mark = object()

    def __delattr__(self, name: str) -> None:
        super().__delattr__(name)
        edits.mark = object()


class Edits:
    mark = object()  # replaced at each assignment to any `Watched`


edits = Edits()


def same(a: Any, b: Any) -> bool:
    """Whether only `is` could tell them apart. A list or a dict is the same only as itself."""
    if a is b or type(a) is not type(b):
        return a is b
    if isinstance(a, tuple):
        return len(a) == len(b) and (all(map(operator.is_, a, b)) or all(map(same, a, b)))
    if isinstance(a, float | np.floating):
        return float(a).hex() == float(b).hex()  # for NaN and the sign of zero
    return isinstance(a, int | str | bytes | np.integer | range | slice) and bool(a == b)


def _same_state(a: Any, b: Any) -> bool:
    if isinstance(a, dict):
        return all(map(_same_state, a.values(), b.values()))
    return bool(np.array_equal(a, b)) if isinstance(a, np.ndarray) else bool(a == b)


class Guard(NamedTuple):
    name: str
    read: Callable[[], Any]
    write: Callable[[Any], Any]
    value: Any
    equals: Callable[[Any, Any], bool] = same

    def holds(self) -> bool:
        return self.equals(self.read(), self.value)


def on_entry(space: dict[str, Any], name: str) -> Guard:
    """A global, or an attribute in an object's dict."""

    def write(value: Any) -> Any:
        return space.pop(name) if value is MISSING else space.update({name: value})

    return Guard(name, partial(space.get, name, MISSING), write, space.get(name, MISSING))


def on_attribute(name: str, holder: Any, attribute: str) -> Guard:
    """One that is in a class, a slot or a closure's cell."""

    def write(value: Any) -> None:
        delattr(holder, attribute) if value is MISSING else setattr(holder, attribute, value)

    read: Callable[[], Any] = partial(getattr, holder, attribute, MISSING)
    if isinstance(holder, type):
        read = partial(vars(holder).get, attribute, MISSING)
    elif isinstance(holder, CellType):
        read = partial(cell_value, holder)
    return Guard(name, read, write, read())


def cell_value(cell: CellType) -> Any:
    try:
        return cell.cell_contents
    except ValueError:
        return MISSING


def on_size(name: str, space: dict[str, Any], unguarded: str) -> Guard:
    """A new attribute may be a layer, or may hide one of the class's."""

    def read() -> int:
        return len(space) - (unguarded in space)

    return Guard(name, read, lambda size: None, read())


def on_items(name: str, container: Any) -> Guard:
    """Those of a list, set or deque, or a dict's keys and then its values."""

    def read() -> tuple[Any, ...]:
        return (*container, *container.values()) if isinstance(container, dict) else tuple(container)

    def write(items: tuple[Any, ...]) -> None:
        if isinstance(container, array.array):
            del container[:]
        else:
            container.clear()
        if isinstance(container, dict):
            container.update(dict(zip(items, items[len(items) // 2 :], strict=False)))
        else:
            (container.update if isinstance(container, set) else container.extend)(items)

    return Guard(name, read, write, read())


def on_array(name: str, held: Any) -> Guard:
    def write(data: bytes) -> None:
        held[...] = np.frombuffer(data, held.dtype).reshape(held.shape)

    return Guard(name, held.tobytes, write, held.tobytes())


def on_objects(name: str, held: Any) -> Guard:
    def write(items: tuple[Any, ...]) -> None:
        held.flat = np.fromiter(items, object)

    return Guard(name, lambda: tuple(held.flat), write, tuple(held.flat))


def on_context(variable: ContextVar[Any]) -> Guard:
    def read() -> Any:
        try:
            return variable.get()
        except LookupError:
            return MISSING

    return Guard(variable.name, read, lambda value: value is MISSING or variable.set(value), read())


def on_generator(name: str, value: Any) -> Guard | None:
    """None unless it is a generator of random numbers whose state can be read."""
    if isinstance(value, random.Random) and not isinstance(value, random.SystemRandom):
        return Guard(name, value.getstate, value.setstate, value.getstate())
    if (type(value).__module__, type(value).__name__) == ("torch._C", "Generator"):
        return Guard(name, value.get_state, value.set_state, value.get_state(), lambda a, b: bool(a.equal(b)))
    if not type(value).__module__.startswith("numpy.random"):
        return None
    if isinstance(value, np.random.RandomState):
        return Guard(name, partial(value.get_state, False), value.set_state, value.get_state(False), _same_state)
    if isinstance(value, np.random.Generator):
        return on_attribute(name, value.bit_generator, "state")._replace(equals=_same_state)
    return None


class Guards:
    def __init__(self) -> None:
        self.bindings: list[Guard] = []  # each usually reads the very object that it saved
        self.contents: list[Guard] = []
        self.marked: list[Guard] = []  # which can fail only after an edit
        self.generators: list[Guard] = []  # whose state matters only if the function draws from them
        self._reads: list[Callable[[], Any]] = []
        self._values: list[Any] = []
        self._held_at = object()

    def __iter__(self) -> Iterator[Guard]:
        return iter((*self.bindings, *self.contents, *self.marked, *self.generators))

    def failed(self) -> list[Guard]:
        return [guard for guard in self if not guard.holds()]

    def keep(self) -> None:
        """Prepares for `hold`, once the function has run and changed none of this."""
        self.generators = []
        self._reads, self._values = [guard.read for guard in self.bindings], [guard.value for guard in self.bindings]

    def hold(self) -> bool:
        if (mark := edits.mark) is not self._held_at:
            if not all(map(Guard.holds, self.marked)):
                return False
            self._held_at = mark
        if not all(map(operator.is_, map(operator.call, self._reads), self._values)):
            return all(map(Guard.holds, self.bindings + self.contents))
        return all(map(Guard.holds, self.contents))

    def restore(self) -> None:
        for guard in self.failed():
            guard.write(guard.value)
            edits.mark = object()

    @contextlib.contextmanager
    def as_before(self) -> Iterator[None]:
        """For running the function again as it ran then."""
        present = Guards()
        present.bindings = [guard._replace(value=guard.read()) for guard in self]
        try:
            self.restore()
            yield
        finally:
            present.restore()

"""Runs a function over stand-ins for the state that it reaches, for `cb.jit` and `cb.checkpoint`.

State is of three kinds. *Handles* are tensors that existed before: the overlay sees each when it is first touched,
and keeps writes to itself. *Settings* are Python values that steer the function, such as a module's mode. *Live*
numbers, such as a random counter, come from the host and differ in each run.
"""

from __future__ import annotations

import contextlib
import contextvars
import threading
import weakref
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any, NamedTuple

from cubepy.dsl.types import ScalarType
from cubepy.kernels.layout import Shape
from cubepy.runtime.queue import Queue
from cubepy.tensors.graph import Node
from cubepy.tensors.handle import Handle
from cubepy.tensors.jit.reach import Reach
from cubepy.tensors.ops import creation, views
from cubepy.tensors.tensor import Tensor

Fields = dict[str, Any]
Producer = Callable[[], Any]

current: contextvars.ContextVar[FunctionalMode | None] = contextvars.ContextVar("cubepy_overlay", default=None)
_SLOTS = {name: vars(Handle)[name] for name in ("_node", "_vertex", "_shape", "_dtype", "_stream")}


def fields_for(node: Node, vertex: Any) -> Fields:
    return {"_node": node, "_vertex": vertex, "_shape": node.shape, "_dtype": node.dtype, "_stream": node.queue}


class Reached(NamedTuple):
    handle: Any
    before: Fields
    now: Fields

    @property
    def is_written(self) -> bool:
        return self.now["_node"] is not self.before["_node"] or self.now["_vertex"] is not self.before["_vertex"]


class FunctionalMode:
    """This one shows the state as it is. Subclasses change what `first_sight`, `setting` and `numbers` give."""

    def __init__(self, reach: Reach | None = None) -> None:
        self.below, self.reach = current.get(), reach
        self.reached: dict[int, Reached] = {}
        self.made: weakref.WeakValueDictionary[int, Handle] = weakref.WeakValueDictionary()
        self.settings_read: dict[Hashable, tuple[Producer, Any]] = {}
        self.settings_written: dict[Hashable, tuple[Callable[[Any], None], Any]] = {}
        self.draws: list[list[Node]] = []

    def first_sight(self, handle: Handle) -> Fields:
        return fields_for(_get(self.below, handle, "_node"), _get(self.below, handle, "_vertex"))

    def setting(self, key: Hashable, read: Producer) -> Any:
        return _read_setting(self.below, key, read)

    def numbers(self, queue: Queue | None, dtype: Any, count: int, produce: Producer) -> list[Node]:
        self.draws.append(_numbers(self.below, queue, dtype, count, produce))
        return self.draws[-1]

    def calls(self, module: Any) -> None:
        """Told of each module before it runs."""
        if self.below is not None:
            self.below.calls(module)
        if self.reach is not None:
            self.reach.add(module)

    def made_value(self, node: Node) -> None:
        """Told of each value that a handle is given, before it is computed."""

    def fields(self, handle: Handle) -> Fields | None:
        """None for a handle that the function made."""
        reached = self.reached.get(id(handle))
        if reached is None:
            if id(handle) in self.made:
                return None
            before = self.first_sight(handle)
            reached = self.reached[id(handle)] = Reached(handle, before, dict(before))
        return reached.now

    @contextlib.contextmanager
    def active(self) -> Iterator[None]:
        _watching.change(+1)
        token = current.set(self)
        try:
            yield
        finally:
            current.reset(token)
            _watching.change(-1)


def _get(overlay: FunctionalMode | None, handle: Handle, name: str) -> Any:
    while overlay is not None:
        if (fields := overlay.fields(handle)) is not None:
            return fields[name]
        overlay = overlay.below
    return _SLOTS[name].__get__(handle)


def _set(overlay: FunctionalMode | None, handle: Handle, name: str, value: Any) -> None:
    try:
        _SLOTS["_vertex"].__get__(handle)
    except AttributeError:  # which a new handle is given first
        while overlay is not None:
            overlay.made[id(handle)], overlay = handle, overlay.below
    while overlay is not None:
        if name == "_node":
            overlay.made_value(value)
        if (fields := overlay.fields(handle)) is not None:
            fields[name] = value
            return
        overlay = overlay.below
    _SLOTS[name].__set__(handle, value)


class _Watching:
    """Puts properties in place of `Handle`'s slots only while there is an overlay, so that eager ops pay nothing."""

    def __init__(self) -> None:
        self._lock, self._overlays = threading.Lock(), 0

    def change(self, by: int) -> None:
        with self._lock:
            self._overlays += by
            if self._overlays == max(by, 0):
                for name, slot in _SLOTS.items():
                    setattr(Handle, name, self._property(name) if self._overlays else slot)

    @staticmethod
    def _property(name: str) -> property:
        return property(lambda h: _get(current.get(), h, name), lambda h, value: _set(current.get(), h, name, value))


_watching = _Watching()


def _read_setting(overlay: FunctionalMode | None, key: Hashable, read: Producer) -> Any:
    if overlay is None:
        return read()
    if key in overlay.settings_written:
        return overlay.settings_written[key][1]
    if key not in overlay.settings_read:
        overlay.settings_read[key] = read, overlay.setting(key, read)
    return overlay.settings_read[key][1]


def read_setting(key: Hashable, read: Producer) -> Any:
    return _read_setting(current.get(), key, read)


def write_setting(key: Hashable, write: Callable[[Any], None], value: Any) -> None:
    if (overlay := current.get()) is None:
        write(value)
    else:
        overlay.settings_written[key] = write, value


def constants(queue: Any, dtype: Any, numbers: Sequence[Any] | None) -> list[Node]:
    return [creation.constant_node(queue, (), dtype, number) for number in numbers or ()]


def _numbers(
    overlay: FunctionalMode | None, queue: Queue | None, dtype: Any, count: int, produce: Producer
) -> list[Node]:
    return constants(queue, dtype, produce()) if overlay is None else overlay.numbers(queue, dtype, count, produce)


def live(queue: Queue, dtype: ScalarType, count: int, produce: Producer, shape: Shape = ()) -> list[Tensor]:
    """A tensor for each of the `count` numbers that `produce` gives. A plan calls it anew in each run."""
    numbers = map(Tensor._of, _numbers(current.get(), queue, dtype, count, produce))
    return [views.broadcast_to(number, shape) if shape else number for number in numbers]


def effect(action: Callable[[], None]) -> None:
    """Do something on the host, once for each run: again when a plan is replayed, and not when recomputing."""
    _numbers(current.get(), None, None, 0, action)

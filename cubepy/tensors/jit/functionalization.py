"""Functionalization: runs a function so that its reads of outside state are seen, and its writes are kept aside.

State is of three kinds. *Handles* are tensors that existed before: the mode sees each when it is first touched.
*Settings* are Python values that the function branches on, such as a module's mode. *Live* numbers, such as a
random counter, come from the host and differ in each run.
"""

from __future__ import annotations

import contextlib
import weakref
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any, NamedTuple

from cubepy.dsl.types import ScalarType
from cubepy.kernels.layout import Shape
from cubepy.runtime.queue import Queue
from cubepy.tensors.autodiff.backward import Vertex
from cubepy.tensors.graph import Node
from cubepy.tensors.handle import Handle, State, active_mode
from cubepy.tensors.jit.reach import Reach
from cubepy.tensors.ops import creation, views
from cubepy.tensors.tensor import Tensor

Producer = Callable[[], Any]


class Snapshot(NamedTuple):
    """What a handle names at one moment."""

    node: Node
    vertex: Vertex | None = None


def snapshot(state: State) -> Snapshot:
    return Snapshot(state._own_node, state._own_vertex)


class Reached(NamedTuple):
    handle: Any
    before: Snapshot
    now: State

    @property
    def is_written(self) -> bool:
        return snapshot(self.now) != self.before


class FunctionalMode:
    """This one shows the state as it is. Subclasses change what `first_sight`, `setting` and `numbers` give."""

    def __init__(self, reach: Reach | None = None) -> None:
        self.below: FunctionalMode | None = active_mode.get()
        self.reach = reach
        self.reached: dict[int, Reached] = {}
        self.made: weakref.WeakValueDictionary[int, Handle] = weakref.WeakValueDictionary()
        self.settings_read: dict[Hashable, tuple[Producer, Any]] = {}
        self.settings_written: dict[Hashable, tuple[Callable[[Any], None], Any]] = {}
        self.draws: list[list[Node]] = []

    def first_sight(self, handle: Handle) -> Snapshot:
        return snapshot(handle if self.below is None else self.below.state_of(handle))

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

    def adopt(self, handle: Handle) -> None:
        """Told of each handle that the function makes, before its value is computed."""
        self.made[id(handle)] = handle
        if self.below is not None:
            self.below.adopt(handle)

    def state_of(self, handle: Handle) -> State:
        """What the function sees of a handle, and writes."""
        reached = self.reached.get(id(handle))
        if reached is None:
            if id(handle) in self.made:
                return handle
            before = self.first_sight(handle)
            reached = self.reached[id(handle)] = Reached(handle, before, State(*before))
        return reached.now

    @contextlib.contextmanager
    def active(self) -> Iterator[None]:
        token = active_mode.set(self)
        try:
            yield
        finally:
            active_mode.reset(token)


def _read_setting(mode: FunctionalMode | None, key: Hashable, read: Producer) -> Any:
    if mode is None:
        return read()
    if key in mode.settings_written:
        return mode.settings_written[key][1]
    if key not in mode.settings_read:
        mode.settings_read[key] = read, mode.setting(key, read)
    return mode.settings_read[key][1]


def read_setting(key: Hashable, read: Producer) -> Any:
    return _read_setting(active_mode.get(), key, read)


def write_setting(key: Hashable, write: Callable[[Any], None], value: Any) -> None:
    if (mode := active_mode.get()) is None:
        write(value)
    else:
        mode.settings_written[key] = write, value


def constants(queue: Any, dtype: Any, numbers: Sequence[Any] | None) -> list[Node]:
    return [creation.constant_node(queue, (), dtype, number) for number in numbers or ()]


def _numbers(mode: FunctionalMode | None, queue: Queue | None, dtype: Any, count: int, produce: Producer) -> list[Node]:
    return constants(queue, dtype, produce()) if mode is None else mode.numbers(queue, dtype, count, produce)


def live(queue: Queue, dtype: ScalarType, count: int, produce: Producer, shape: Shape = ()) -> list[Tensor]:
    """A tensor for each of the `count` numbers that `produce` gives. A plan calls it anew in each run."""
    numbers = map(Tensor._of, _numbers(active_mode.get(), queue, dtype, count, produce))
    return [views.broadcast_to(number, shape) if shape else number for number in numbers]


def effect(action: Callable[[], None]) -> None:
    """Do something on the host, once for each run: again when a plan is replayed, and not when recomputing."""
    _numbers(active_mode.get(), None, None, 0, action)

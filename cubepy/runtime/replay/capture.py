"""While a capture is on, what would go to a device's queue is written down instead."""

from __future__ import annotations

import contextvars
from collections.abc import Callable, Collection, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple, NoReturn, TypeVar

from cubepy.dsl.ir.nodes import TOKEN_PARAMETER
from cubepy.errors import DeviceError, TraceError
from cubepy.runtime.faults.reports import token
from cubepy.runtime.faults.taints import Ledger, Taint, current_owner, spread
from cubepy.runtime.program import Sender

if TYPE_CHECKING:
    from cubepy.runtime.queue import Queue

# A capture's taints have a bit for each of its records, and above those one for each slot that is an input.
INPUT_BITS = 256

T = TypeVar("T")

capturing: contextvars.ContextVar[Capture | None] = contextvars.ContextVar("cubepy_capture", default=None)


def untraced(function: Callable[..., T], /, *args: Any) -> T:
    """Calls it for real: outside any trace, and outside the caller's `with` blocks, such as a device or `no_grad`."""
    return contextvars.Context().run(function, *args)


class Slot:
    """Stands for a buffer."""

    __slots__ = ("number", "size", "taint")

    def __init__(self, number: int, size: int) -> None:
        self.number, self.size = number, size
        self.taint: Taint | None = None

    @property
    def allocation(self) -> NoReturn:
        raise TraceError("this tensor has no value: it was made while cb.jit was tracing a function that then failed")


class Captured(NamedTuple):
    program: Any  # None for a copy from the first slot to the second
    slots: tuple[int, ...]
    scalars: list[Any]
    cubes: Any
    label: str

    def accesses(self) -> tuple[set[int], set[int]]:
        """The slots that it only reads, and those that it writes."""
        written = {self.slots[1]} if self.program is None else {self.slots[k] for k, _ in self.program.writes}
        return set(self.slots) - written, written


class Capture:
    def __init__(self, steady_slots: Callable[[], Collection[int]] = tuple) -> None:
        self.steady_slots = steady_slots  # those of the state that has not been written so far
        self.queue: Queue | None = None
        self.sizes: list[int] = []
        self.steps: list[Captured] = []
        self.fixed: dict[int, Any] = {}  # slots that are real buffers
        self.foreign: set[int] = set()  # those among them that are a user's, whose contents change
        self.label = ""  # of the ops being captured
        self.ledger = Ledger()
        self.senders: list[Sender] = []  # of the steps that can report
        self.reports: Slot | None = None  # the report buffer, if a step looks into it
        self.verdicts: dict[int, Slot] = {}  # by the suspects that each is on
        self._uploads: list[Slot] = []  # held, so that a kernel which writes one is given a copy

    @property
    def prints(self) -> bool:
        return any(step.program is not None and step.program.prints for step in self.steps)

    @property
    def records(self) -> int:
        """Each step that can report has its own, until they run out and the rest share the last."""
        return min(len(self.senders), INPUT_BITS - 1)

    def input(self, queue: Queue, size: int) -> Any:
        """A slot that each run fills, with a value that may depend on a fault."""
        slot = self.allocate(queue, size)
        slot.taint = Taint(self.ledger, 1 << INPUT_BITS + slot.number)
        return slot

    def allocate(self, queue: Queue, size: int) -> Any:
        self._use(queue)
        self.sizes.append(size)
        return Slot(len(self.sizes) - 1, size)

    def constant(self, queue: Queue, buffer: Any) -> Any:
        self._uploads.append(slot := self.allocate(queue, buffer.size))
        self.fixed[slot.number] = buffer
        return slot

    def dispatch(
        self, queue: Queue, program: Any, buffers: Sequence[Any], scalars: list[Any], cubes: Any
    ) -> Taint | None:
        self._use(queue)
        slots, own = [b if type(b) is Slot else self._adopt(queue, b) for b in buffers], None
        self.steps.append(Captured(program, tuple(slot.number for slot in slots), scalars, cubes, self.label))
        if program is None:
            return None
        if program.reports:
            self.senders.append(program.sender)
            scalars[TOKEN_PARAMETER] = token(self.records, len(self.senders) - 1)
            own = Taint(self.ledger, 1 << self.records, None, program.is_direct)
            self.ledger.claims.append((self.records, (), current_owner(), program.is_direct))
        spread(program, slots, own)
        return own

    def _adopt(self, queue: Queue, buffer: Any) -> Any:
        slot = self.constant(queue, buffer)
        self.foreign.add(slot.number)
        return slot

    def _use(self, queue: Queue) -> None:
        self.queue = self.queue or queue
        if queue is not self.queue:
            raise DeviceError(f"a function under cb.jit can use one device, not {self.queue.label} and {queue.label}")

    def refuse_reading(self) -> NoReturn:
        raise TraceError(
            "a function under cb.jit cannot read a tensor back or wait for the device: it is run once, to be planned, "
            "when no values exist. Return the tensor and read it outside, and choose between values with cb.where."
        )

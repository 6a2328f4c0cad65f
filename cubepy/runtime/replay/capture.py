"""While a capture is on, what would go to a device's queue is written down instead."""

from __future__ import annotations

import contextvars
from collections.abc import Callable, Collection, Sequence
from typing import Any, NoReturn, TypeVar

from cubepy.dsl.ir.nodes import TOKEN_PARAMETER
from cubepy.errors import DeviceError, TraceError
from cubepy.runtime.faults.reports import token
from cubepy.runtime.faults.taints import Ledger, Taint, current_owner, spread
from cubepy.runtime.program import Program, Sender
from cubepy.runtime.replay.plan import Dispatch, Plan
from cubepy.runtime.sizes.symbols import Size, highest, planning

# A capture's taints have a bit for each of its records, and above those one for each slot that is an input.
INPUT_BITS = 256

T = TypeVar("T")

capturing: contextvars.ContextVar[Capture | None] = contextvars.ContextVar("cubepy_capture", default=None)


def untraced(function: Callable[..., T], /, *args: Any) -> T:
    """Calls it for real: outside any trace, and outside the caller's `with` blocks, such as a device or `no_grad`."""
    return contextvars.Context().run(function, *args)


class Slot:
    """Stands for one of the plan's buffers."""

    __slots__ = ("number", "size", "taint")

    def __init__(self, number: int, size: int) -> None:
        self.number, self.size = number, size
        self.taint: Taint | None = None

    @property
    def allocation(self) -> NoReturn:
        raise TraceError("this tensor has no value: it was made while cb.jit was tracing a function that then failed")


class Capture:
    def __init__(self, constant_slots: Callable[[], Collection[int]] = tuple) -> None:
        self.constant_slots = constant_slots  # those of the state that has not been written so far
        self.constant_arguments: set[int] = set()  # slots that most runs are expected to give the same value
        self.unpacked: set[int] = set()  # slots that are worth folding, however much larger than their sources
        self.queue: Any = None  # the `Destination` of all its work
        self.plan: Plan = Plan()
        self.label = ""  # of the ops being captured
        self.ledger = Ledger()
        self.senders: list[Sender] = []  # of the dispatches that can report
        self.reports: Slot | None = None  # the report buffer, if a dispatch looks into it
        self.verdicts: dict[int, Slot] = {}  # by the suspects that each is on
        self._words: dict[Size, int] = {}
        self._uploads: list[Slot] = []  # held, so that a kernel which writes one is given a copy

    @property
    def records(self) -> int:
        """Each dispatch that can report has its own, until they run out and the rest share the last."""
        return min(len(self.senders), INPUT_BITS - 1)

    def input(self, queue: Any, size: int) -> Any:
        """A slot that each run fills, with a value that may depend on a fault."""
        slot = self.allocate(queue, size)
        slot.taint = Taint(self.ledger, 1 << INPUT_BITS + slot.number)
        return slot

    def allocate(self, queue: Any, size: int) -> Any:
        self._use(queue)
        return Slot(self.plan.add_buffer(size), highest(size))

    def constant(self, queue: Any, buffer: Any) -> Any:
        self._uploads.append(slot := self.allocate(queue, buffer.size))
        self.plan.constants[slot.number] = buffer
        return slot

    def dispatch(
        self, queue: Any, program: Program, buffers: Sequence[Any], scalars: list[Any], cubes: Any
    ) -> Taint | None:
        self._use(queue)
        slots, own = [b if type(b) is Slot else self._adopt(queue, b) for b in buffers], None
        numbers = tuple(slot.number for slot in slots)
        if program.reads_sizes:
            numbers += (self._table_for(scalars),)
        self.plan.dispatches.append(Dispatch(program, numbers, scalars, cubes, self.label))
        if program.reports:
            self.senders.append(program.sender)
            scalars[TOKEN_PARAMETER] = token(self.records, len(self.senders) - 1)
            own = Taint(self.ledger, 1 << self.records, None, program.is_direct)
            self.ledger.claims.append((self.records, (), current_owner(), program.is_direct))
        spread(program, slots, own)
        return own

    def _table_for(self, scalars: list[Any]) -> int:
        """The buffer of sizes, which starts with the dims. Each scalar that is a symbol becomes its place there."""
        plan, symbols = self.plan, planning.get()
        assert symbols is not None
        if plan.table is None:
            plan.table, self._words = plan.add_buffer(0), {size: k for k, size in enumerate(symbols.sizes)}
        for k, scalar in enumerate(scalars):
            if type(scalar) is Size:
                scalars[k] = self._words.setdefault(scalar, len(self._words))
        plan.words, plan.sizes[plan.table] = list(self._words), 4 * len(self._words)
        return plan.table

    def _adopt(self, queue: Any, buffer: Any) -> Any:
        slot = self.constant(queue, buffer)
        self.plan.external.add(slot.number)
        return slot

    def _use(self, queue: Any) -> None:
        self.queue = self.queue or queue
        if queue is not self.queue:
            raise DeviceError(f"a function under cb.jit can use one device, not {self.queue.label} and {queue.label}")

    def refuse_reading(self) -> NoReturn:
        raise TraceError(
            "a function under cb.jit cannot read a tensor back or wait for the device: it is run once, to be planned, "
            "when no values exist. Return the tensor and read it outside, and choose between values with cb.where."
        )

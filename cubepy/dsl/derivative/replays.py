"""The backward pass of one unit, in a form that any other unit can run: it changes nothing but variables."""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from typing import Any

from cubepy.dsl.derivative import addresses
from cubepy.dsl.derivative.gradient_arrays import GradientArrays
from cubepy.dsl.derivative.gradient_path import atomic_of
from cubepy.dsl.derivative.recomputation import is_buffer
from cubepy.dsl.ir import Block, Builder, Constant, Instruction, Op, Statement, Value, Variable, instructions
from cubepy.dsl.ir.copier import Copier
from cubepy.dsl.types import BOOL


class HeldGradients(GradientArrays):
    """What a unit would add to an element's gradient goes to a variable, and clearing one only raises a flag.

    That covers the loads that have `sums`, and the unit's own elements. Any other access writes its buffer as usual.
    """

    def __init__(self, *common: Any, sums: Mapping[Instruction, Variable]) -> None:
        super().__init__(*common)
        self.added, self.cleared = dict(sums), dict[Variable, Variable]()
        for array in (array for array in self.accesses if is_buffer(array) and array in self.private - self.final):
            its = self.accesses[array]
            elements = dict(zip(its, zip(*addresses.indices(its) or [], strict=True), strict=True))
            one_of_each = {element: access for access, element in elements.items()}
            if addresses.moved_lanes(its[0]) == 1 and addresses.are_distinct(list(one_of_each.values())):
                held = {element: Variable("added", self.gradients[array].element) for element in one_of_each}
                self.added |= {access: held[element] for access, element in elements.items()}
                self.cleared |= {added: Variable("cleared", BOOL) for added in held.values()}
        for added, is_cleared in self.cleared.items():
            self.build.set(added, 0)
            self.build.set(is_cleared, False)

    def add(self, load: Instruction, grads: Sequence[Value | None]) -> None:
        if load not in self.added:
            super().add(load, grads)
        elif grads[0] is not None:
            self.build.set(self.added[load], self.build.add(self.build.get(self.added[load]), grads[0]))

    def take(self, write: Instruction) -> list[Value]:
        if write not in self.added:
            return super().take(write)
        build, gradient, added = self.build, self.gradients[write.place], self.added[write]
        ((position, fits),) = self._elements(write)
        build.set(grad := Variable("grad", gradient.element), 0)
        with build.when(fits):
            build.set(grad, build.get(added))
            with build.when(build.invert(build.get(self.cleared[added]))):
                build.set(grad, build.add(build.get(grad), build.load(gradient, position)))
            if atomic_of(write) is None:
                build.set(added, 0)
                build.set(self.cleared[added], True)
        return [build.get(grad)]


class Replay(Copier):
    """A copy for the unit at `index`.

    It keeps track of what the `adjoints` hold, and writes only changes. In reverse, `total += x` takes an adjoint and
    puts it back, which would keep every branch alive in every copy, though each copy wants only one.
    """

    def __init__(self, build: Builder, body: Block, index: Sequence[Value], adjoints: Collection[Variable]) -> None:
        super().__init__(build, body, ())
        self.index, self.adjoints = {f"INDEX_{k}": each for k, each in enumerate(index)}, adjoints
        self.known: dict[Variable, Value] = {}  # what each holds
        self.pending: dict[Variable, Value] = {}  # what each is to hold by the next branch

    def instruction(self, old: Instruction, args: list[Value]) -> Value | None:
        if old.op is Op.POSITION:
            return self.index[old.detail]
        if old.op is Op.PARAMETER or is_buffer(old.place):
            return self.build.emit(old.op, old.type, args, old.detail, old.place)
        if old.op is Op.ADD and getattr(old.args[0], "place", None) in self.adjoints and _is_zero(args[0]):
            return args[1]
        if old.place not in self.adjoints:
            return super().instruction(old, args)
        variable = self.places.setdefault(old.place, Variable(old.place.name, old.place.type))
        if old.op is Op.SET:
            self.pending[variable] = args[0]
            return None
        if variable not in self.pending and variable not in self.known:
            self.known[variable] = self.build.get(variable)
        return self.pending.get(variable) or self.known[variable]

    def block(self, statements: Block) -> None:
        super().block(statements)
        self.write_back()

    def control(self, statement: Statement) -> None:
        self.write_back()
        super().control(statement)

    def nested(self, statements: Block) -> Block:
        before, block = dict(self.known), super().nested(statements)
        changed = {i.place for i in instructions(block) if i.op is Op.SET}
        self.known = {variable: value for variable, value in before.items() if variable not in changed}
        return block

    def write_back(self) -> None:
        for variable, value in self.pending.items():
            if value is not self.known.get(variable):
                self.build.set(variable, value)
        self.known, self.pending = self.known | self.pending, {}


def _is_zero(value: Value) -> bool:
    return isinstance(value, Constant) and value.value == 0

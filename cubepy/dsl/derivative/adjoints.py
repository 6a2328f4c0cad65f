"""Reverse mode: the kernel that takes the gradients of a launch's results to those of its arguments.

Each unit computes again the values that it needs, and then visits its statements in reverse order with an *adjoint*,
a gradient of 32 bits or more, for each lane of each active value and place.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from cubepy.dsl.derivative import tile_rules
from cubepy.dsl.derivative.activity import rules_of
from cubepy.dsl.derivative.arguments import Arguments
from cubepy.dsl.derivative.checkpoints import MOST_UNROLLED, Checkpoints, reverse_turns
from cubepy.dsl.derivative.decisions import decide_on_unmoved_values
from cubepy.dsl.derivative.gradient_arrays import GradientArrays
from cubepy.dsl.derivative.gradient_path import ASSIGNMENTS, GradientPath, refuse
from cubepy.dsl.derivative.jumps import JumpFree
from cubepy.dsl.derivative.partials import partial_of
from cubepy.dsl.derivative.recomputation import Recomputation, Region, exit_of, is_buffer
from cubepy.dsl.derivative.singular_values import SingularValues
from cubepy.dsl.derivative.undo_log import UndoLog
from cubepy.dsl.derivative.visibility import restore_visibility
from cubepy.dsl.gc_pause import gc_paused
from cubepy.dsl.ir import (
    Block,
    Builder,
    Constant,
    If,
    Instruction,
    Loop,
    Module,
    Op,
    Statement,
    Value,
    Variable,
    blocks_of,
    walk,
)
from cubepy.dsl.ir.nodes import buffers
from cubepy.dsl.ir.opcodes import TILE_OPS
from cubepy.dsl.passes.dead_code import remove_dead_code
from cubepy.dsl.passes.scopes import dissolve_scopes
from cubepy.dsl.types import I32, TileType, element_of, lanes_of, widened


class Backward(NamedTuple):
    """A backward kernel, and what its launch must give it. `arguments.py` says in which order."""

    module: Module
    inputs: tuple[int, ...]  # the arrays whose values from before the launch it needs
    gradients: tuple[int, ...]  # those whose gradients it reads or changes
    spread: tuple[int, ...]  # those whose gradients may have a power of two of copies, to be summed
    claimed: tuple[int, ...]  # those that need a zeroed i32 for each element
    logs: dict[int, int]  # for each array with an undo log, how many stores write to that
    scratch_words: int  # for each index of the launch, apart from those logs


@gc_paused()
def differentiate(
    module: Module, wanted: Collection[int], seeded: Collection[int], arrays: int, scalars: int
) -> Backward:
    """From the gradients of the `seeded` arrays to those of the `wanted`. A launch has so many arrays and scalars."""
    source = JumpFree(decide_on_unmoved_values(dissolve_scopes(module)))
    path = GradientPath(source.body, wanted, seeded)
    sweep = Sweep(Arguments(Builder(), module.geometry, arrays, scalars), path, Recomputation(source, path), wanted)
    restore_visibility(body := sweep.kernel())
    backward = remove_dead_code(replace(module, name=f"{module.name}_backward", body=body))
    bound = [memory.argument for memory in buffers(backward.body)]
    return Backward(
        backward,
        tuple(k for k in bound if k < arrays),
        tuple(k - arrays for k in bound if arrays <= k < 2 * arrays),
        tuple(sorted(array.argument for array in sweep.arrays.spread)),
        tuple(k - 2 * arrays - 1 for k in bound if k > 2 * arrays),
        {array.argument: len(log.latest) for array, log in sweep.logs.items()},
        sweep.arguments.scratch_words,
    )


class Sweep:
    def __init__(
        self,
        arguments: Arguments,
        path: GradientPath,
        plan: Recomputation,
        wanted: Collection[int],
        arrays: Callable[..., GradientArrays] = GradientArrays,
    ) -> None:
        self.arguments, self.build, self.path, self.plan = arguments, arguments.build, path, plan
        body = plan.kernel.body
        self.arrays = arrays(arguments, body, path, wanted, self.value)
        self.singular_values = SingularValues(self.build, path)
        self.values: dict[Value, Value] = {}  # as last computed
        # An adjoint is a value while its parts come from its own block, and those from others meet in a variable.
        self.sums: dict[tuple[Any, int], Value] = {}
        self.variables: dict[tuple[Any, int], Variable] = {}
        blocks = [body, *(inner for statement in walk(body) for inner in blocks_of(statement))]
        self.homes: dict[Any, Block] = {statement: block for block in blocks for statement in block}
        self.entries: dict[Loop, tuple[Checkpoints, Variable]] = {}  # the state before it, and its count of turns
        logged = dict.fromkeys(place for turn in plan.turns.values() for place in turn.restored if is_buffer(place))
        stores = [i for i in path.used if i.op in ASSIGNMENTS and i.place in logged and i in plan.kernel.kept]
        self.logs = {
            array: UndoLog(arguments, k, array, [store for store in stores if store.place is array])
            for k, array in enumerate(logged)
        }

    def kernel(self) -> Block:
        build = self.build
        with build.inside([]) as body:
            self.there_and_back(self.plan.kernel.body, self.plan.kernel.kept)
        # A loop may carry a variable that only its first turn sets.
        saved = dict.fromkeys(p for turn in self.plan.turns.values() for p in turn.restored if isinstance(p, Variable))
        for variable in (*self.variables.values(), *saved):
            build.set(variable, self.zero(variable.type))
        for gradient in self.arrays.gradients.values():
            for k in build.each_index(gradient.length, MOST_UNROLLED):
                build.store(gradient, k, build.zero(gradient.element))
        for log in self.logs.values():
            log.start()
        return build.block + body

    def value(self, old: Value) -> Value:
        if isinstance(old, Constant):
            return self.build.constant(old.type, old.value)
        if old.op is Op.LOCATE:  # beside each access, where the bounds pass looks for it
            return self.build.emit(old.op, old.type, [*map(self.value, old.args)], old.detail)
        return self.values[old]

    def there_and_back(self, block: Block, kept: set[Any]) -> None:
        """A branch at the turning point goes both ways within itself, so that its values stay in view."""
        block = [statement for statement in block if statement in kept or statement in self.path.reversed]
        last = block.pop() if block and isinstance(block[-1], If) else None
        self.forward(block, kept, records=True)
        if isinstance(last, If):
            self.branch(last, lambda arm: self.there_and_back(arm, kept))
        self.backward(block)

    def branch(self, statement: If, visit: Any) -> None:
        arms = []
        for arm in blocks_of(statement):
            with self.build.inside([]) as block:
                visit(arm)
            arms.append(block)
        if any(arms):
            self.build.branch(self.value(statement.condition), *arms)

    def forward(self, block: Block, kept: set[Any], records: bool) -> None:
        """With `records`, it notes what its loops need in order to be reversed."""
        build = self.build
        for old in block:
            if old not in kept:
                continue
            if isinstance(old, If):
                self.branch(old, lambda arm: self.forward(arm, kept, records))
            elif isinstance(old, Loop):
                self.loop(old, kept, self.plan.turns.get(old) if records else None)
            elif isinstance(old, Instruction) and old.op is Op.FACTORS:
                build.location = old.location
                self.values[old] = self.singular_values.forward(old, [*map(self.value, old.args)])
            elif isinstance(old, Instruction) and old.op is not Op.LOCATE:
                build.location = old.location
                if old.op is Op.STORE and old.place in self.logs:
                    self.logs[old.place].note(old, self.value)
                new = self.values[old] = build.emit(
                    old.op, old.type, [*map(self.value, old.args)], old.detail, old.place
                )
                if isinstance(new, Instruction):
                    new.name = new.name or old.name

    def loop(self, loop: Loop, kept: set[Any], turn: Region | None) -> None:
        build, count = self.build, Variable("turns", I32)
        if turn:
            entry = Checkpoints(self.arguments, turn.restored, self.logs, is_single=True)
            entry.save(build.zero(I32))
            self.entries[loop] = entry, count
        build.set(count, 0)
        with build.loop() as label:
            self.forward(loop.body[:-1], kept, records=False)
            build.set(count, build.add(build.get(count), 1))
            build.break_if(self.value(exit_of(loop).condition), label)

    def backward(self, block: Sequence[Statement]) -> None:
        for old in reversed(block):
            if old not in self.path.reversed:
                continue
            if isinstance(old, If):
                self.branch(old, self.backward)
            elif isinstance(old, Loop):
                self.reverse_loop(self.plan.turns[old], *self.entries[old])
            elif isinstance(old, Instruction):
                self.build.location = old.location
                for target, lane, grad in self.reverse_write(old) if old.op in ASSIGNMENTS else self.reverse_value(old):
                    if grad is not None and target in self.path.active:
                        self.add(target, lane, grad, self.homes.get(target) is self.homes[old])

    def reverse_loop(self, turn: Region, entry: Checkpoints, count: Variable) -> None:
        build = self.build
        entry.restore(build.zero(I32))
        starts = {counter: build.get(counter) for counter in turn.counters}

        def begin(number: Value) -> Block:
            for counter, step in turn.counters.items():
                build.set(counter, build.add(starts[counter], build.mul(build.convert(number, counter.type), step)))
            return turn.body

        reverse_turns(
            build,
            build.get(count),
            Checkpoints(self.arguments, turn.carried, self.logs, is_single=False) if turn.carried else None,
            lambda number: self.forward(begin(number), turn.kept, records=False),
            lambda number: self.there_and_back(begin(number), turn.kept),
        )

    def reverse_write(self, old: Instruction) -> list[tuple[Any, int, Any]]:
        grads: Sequence[Value | None]
        if old.op is Op.SET:
            grads = [self.take(self.variable(old.place, lane)) for lane in range(lanes_of(old.place.type))]
        elif old.op in TILE_OPS:
            gradient, clears = self.arrays.gradients[old.place], self.arrays.must_clear(old)
            grads = [tile_rules.take_from_array(self.build, old, gradient, clears, self.value)]
        else:
            grads = self.arrays.take(old)
        return [(old.args[-1], lane, grad) for lane, grad in enumerate(grads)]

    def reverse_value(self, old: Instruction) -> list[tuple[Any, int, Any]]:
        """The parts of its adjoint, each with the operand or place and the lane that it goes to."""
        build, grads = self.build, [self.total(old, lane) for lane in range(lanes_of(old.type))]
        grad: Any = grads[0]
        operands = [(k, arg) for k, arg in enumerate(old.args) if arg in self.path.active]
        match old.op:
            case _ if not any(grads):
                return []
            case Op.GET:
                return [(old.place, lane, each) for lane, each in enumerate(grads)]
            case Op.LOAD:
                self.arrays.add(old, grads)
                return []
            case Op.TILE_LOAD | Op.TILE_GATHER:
                tile_rules.add_to_array(build, old, self.arrays.gradients[old.place], grad, self.value)
                return []
            case Op.CONSTRUCT:
                return [(arg, 0, grads[k]) for k, arg in operands]
            case Op.EXTRACT:
                return [(old.args[0], old.detail, grad)]
            case Op.FACTORS:
                parts = self.singular_values.backward(old, self.value(old), grads)
                return [(arg, 0, part) for arg, part in zip(old.args, parts, strict=False)]
            case Op.SELECT:
                condition, zero = self.value(old.args[0]), build.zero(grad.type)
                return [(arg, 0, build.select(condition, *(grad, zero)[:: 3 - 2 * k])) for k, arg in operands]
            case Op.CONVERT | Op.CAST:
                return [(old.args[0], 0, build.convert(grad, widened(element_of(old.args[0].type))))]
            case _ if old.op in TILE_OPS:
                return [(arg, 0, tile_rules.passed_back(build, old, k, grad, self.value)) for k, arg in operands]
            case _ if rules_of(old) is None:
                refuse(old, f"`{old.detail or old.op.value}` has no derivative")
        return [
            (arg, 0, partial.formula.apply(build, [*map(self.value, partial.values(old)), grad]))
            for k, arg in operands
            if (partial := partial_of(old, k))
        ]

    def variable(self, target: Any, lane: int) -> Variable:
        if (target, lane) not in self.variables:
            dtype = widened(element_of(target.type))
            type_ = TileType(dtype, target.type.shape) if isinstance(target.type, TileType) else dtype
            self.variables[target, lane] = Variable(f"d_{target.name or 'value'}", type_)
        return self.variables[target, lane]

    def add(self, target: Any, lane: int, grad: Value, is_at_home: bool) -> None:
        if is_at_home:
            self.sums[target, lane] = self.sum(self.sums.get((target, lane)), grad)
        else:
            variable = self.variable(target, lane)
            self.build.set(variable, self.sum(self.build.get(variable), grad))

    def total(self, old: Instruction, lane: int) -> Value | None:
        near, variable = self.sums.pop((old, lane), None), self.variables.get((old, lane))
        return near if variable is None else self.sum(near, self.take(variable))

    def take(self, variable: Variable) -> Value:
        grad = self.build.get(variable)
        self.build.set(variable, self.zero(variable.type))
        return grad

    def sum(self, left: Value | None, right: Value) -> Value:
        if left is None:
            return right
        is_tile = isinstance(right.type, TileType)
        return tile_rules.mapped(self.build, Builder.add, left, right) if is_tile else self.build.add(left, right)

    def zero(self, type_: Any) -> Value:
        return tile_rules.zeros(self.build, type_) if isinstance(type_, TileType) else self.build.zero(type_)

"""Runs a module on many whole cubes at once: each instruction is one NumPy call.

A scalar is an array with one entry per unit, or a NumPy scalar if all units agree. A vector has a
leading axis of lanes. Control flow is a mask of the units that are running.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from cubepy.backends.cpu import planes
from cubepy.backends.cpu.batch import Batch, Mask
from cubepy.backends.cpu.memory import Storage, accessor
from cubepy.backends.cpu.races import RaceDetector
from cubepy.dsl.ir import Block, Constant, If, Instruction, Jump, Loop, Memory, Module, Op, Return, Space, instructions
from cubepy.dsl.ir.nodes import Break, Continue, Scope, buffers, parameters, places
from cubepy.dsl.ir.opcodes import FRAGMENT_OPS, PLANE_OPS
from cubepy.dsl.ir.semantics import meaning
from cubepy.dsl.types import FragmentType, HostArray, lanes_of

# Units per batch: enough to hide Python's cost per instruction, and few enough to stay in cache.
_BATCH_UNITS = 1 << 15
_BATCH_VALUES = 1 << 25

Step = Callable[..., Any]


class Program:
    def __init__(self, module: Module, debug: bool) -> None:
        self.module = module
        self.debug = debug
        used = instructions(module.body)
        self.steps = {instruction: _step(instruction) for instruction in used}
        arguments = [arg for i in used for arg in i.args]
        self.constants = {c: c.type.dtype.type(c.value) for c in arguments if isinstance(c, Constant)}
        self.buffers = buffers(module.body)
        self.scratch = [p for p in places(module.body) if isinstance(p, Memory) and p.space is not Space.BUFFER]
        self.scalars = np.dtype([(str(p.detail), p.type.dtype) for p in parameters(module.body)])
        units = module.geometry.units
        per_unit = len(used) + sum(
            m.length * _width(m) // (units if m.space is Space.SHARED else 1) for m in self.scratch
        )
        self.cubes_per_batch = max(1, min(_BATCH_UNITS, _BATCH_VALUES // per_unit) // units)

    def run(self, allocations: Sequence[HostArray], scalars: bytes, cubes: int) -> None:
        arrays = {m: Storage.over(m, allocation) for m, allocation in zip(self.buffers, allocations, strict=True)}
        values = np.frombuffer(scalars, self.scalars)[0] if scalars else None  # none if they spilled
        detector = RaceDetector(self.module) if self.debug else None
        with np.errstate(all="ignore"):
            for first in range(0, cubes, self.cubes_per_batch):
                batch = Batch(
                    first, min(self.cubes_per_batch, cubes - first), self.module.geometry.units, values, detector
                )
                batch.memories = arrays | {memory: Storage.scratch(memory, batch) for memory in self.scratch}
                _Execution(self, batch).block(self.module.body, batch.everyone)


def _width(memory: Memory) -> int:
    element = memory.element
    return (
        element.rows * element.columns // planes.PLANE_SIZE if isinstance(element, FragmentType) else lanes_of(element)
    )


class _Execution:
    def __init__(self, program: Program, batch: Batch) -> None:
        self.steps = program.steps
        self.batch = batch
        self.values: dict[Any, Any] = dict(program.constants)
        self.waiting: dict[tuple[type, Any], Mask | None] = {}  # units that jumped, by where to

    def block(self, block: Block, mask: Mask | None) -> Mask | None:
        """Run the units in `mask`, and return those that reach the end."""
        values, steps, batch = self.values, self.steps, self.batch
        for statement in block:
            if mask is None:
                break
            if type(statement) is Instruction:
                values[statement] = steps[statement](batch, mask, *[values[arg] for arg in statement.args])
            elif isinstance(statement, If):
                then, otherwise = mask.split(values[statement.condition])
                ends = self.block(statement.then, then), self.block(statement.otherwise, otherwise)
                mask = mask if ends[0] is then and ends[1] is otherwise else Mask.union(*ends)
            elif isinstance(statement, Scope):
                mask = Mask.union(self.block(statement.body, mask), self.waiting.pop((Break, statement.label), None))
            elif isinstance(statement, Loop):
                while mask is not None:
                    mask = Mask.union(
                        self.block(statement.body, mask), self.waiting.pop((Continue, statement.label), None)
                    )
                mask = self.waiting.pop((Break, statement.label), None)
            else:
                assert isinstance(statement, Jump)
                self.jump(statement, mask)
                return None
        return mask

    def jump(self, jump: Jump, mask: Mask) -> None:
        if isinstance(jump, Return):
            self.batch.alive -= mask.count
        else:
            target = (type(jump), jump.label)
            self.waiting[target] = Mask.union(self.waiting.get(target), mask)


def _step(instruction: Instruction) -> Step:
    """A function of the batch, the mask and the operands."""
    op, detail, place = instruction.op, instruction.detail, instruction.place
    if op in PLANE_OPS or op in FRAGMENT_OPS:
        return planes.step(instruction)
    match op:
        case Op.PARAMETER:
            return lambda batch, mask: batch.scalars[str(detail)]
        case Op.POSITION:
            return lambda batch, mask: planes.position(batch, detail)
        case Op.GET:
            return lambda batch, mask: batch.variables[place]
        case Op.SET:
            return lambda batch, mask, value: batch.assign(place, value, mask)
        case Op.LOAD | Op.STORE | Op.ATOMIC:
            return accessor(instruction)
        case Op.BARRIER:
            return lambda batch, mask: batch.detector and batch.detector.barrier(batch, mask)
        case Op.CONSTRUCT:
            return lambda batch, mask, *lanes: np.stack(np.broadcast_arrays(*map(np.atleast_1d, lanes)))
        case Op.EXTRACT:
            return lambda batch, mask, vector: vector[detail] if vector.shape[1] > 1 else vector[detail, 0]
    function = meaning(op, detail, instruction.args[0].type, instruction.type)
    return lambda batch, mask, *operands: function(*operands)

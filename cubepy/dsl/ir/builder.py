"""Appends instructions to a block, folding constants and sharing repeated arithmetic."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any, TypeAlias

import numpy as np

from cubepy.dsl.ir.nodes import (
    Block,
    Break,
    Constant,
    If,
    Instruction,
    Label,
    Loop,
    Memory,
    Value,
    Variable,
    ends_in_jump,
)
from cubepy.dsl.ir.opcodes import ARITHMETIC, COMPARISONS, PURE, Op
from cubepy.dsl.ir.semantics import meaning
from cubepy.dsl.location import Location
from cubepy.dsl.types import BOOL, I32, U32, U64, Number, ScalarType, Type, VectorType, convert

Operand: TypeAlias = Value | Number

_ZERO_IS_NEUTRAL = {Op.ADD, Op.SUB, Op.OR, Op.XOR, Op.SHL, Op.SHR, Op.SHIFT_LEFT, Op.SHIFT_RIGHT}
_ONE_IS_NEUTRAL = {Op.MUL, Op.FLOOR_DIV, Op.QUOTIENT}
_COMMUTATIVE = {Op.ADD, Op.MUL, Op.AND, Op.OR, Op.XOR}
_REARRANGING = {Op.EXTRACT, Op.CONSTRUCT, Op.SELECT}
_CONVERSIONS = {Op.CONVERT, Op.CAST, Op.BITCAST}
_UNDOING_THEMSELVES = {Op.NOT, Op.BITCAST}
_ZERO_ABSORBS = {Op.MUL, Op.AND}


class Builder:
    def __init__(self) -> None:
        self.block: Block = []
        self.location: Location | None = None
        self._constants: dict[tuple[ScalarType, str], Constant] = {}
        self._folded: dict[tuple[Any, ...], Constant] = {}
        # Pure instructions that are visible here, oldest first.
        self._known: dict[tuple[Any, ...], Instruction] = {}

    def constant(self, type_: ScalarType, value: Number) -> Constant:
        """`value` as a `type_`: integers wrap and floats round."""
        key = (type_, repr(value))  # repr tells -0.0 from 0.0, and NaN equals itself
        if (constant := self._constants.get(key)) is None:
            if type_.is_integer and isinstance(value, int):
                held: Number = (value - type_.lowest) % (1 << type_.bits) + type_.lowest
            else:
                held = convert(np.asarray(float(value)), type_).item()
            constant = self._constants[key] = self._constants.setdefault((type_, repr(held)), Constant(type_, held))
        return constant

    def zero(self, type_: Type) -> Value:
        if isinstance(type_, ScalarType):
            return self.constant(type_, 0)
        if isinstance(type_, VectorType):
            return self.construct([self.constant(type_.element, 0)] * type_.lanes)
        return self.emit(Op.FRAGMENT_FILL, type_, (self.constant(type_.element, 0),))

    def emit(
        self, op: Op, type_: Type | None, args: Sequence[Value] = (), detail: Any = None, place: Any = None
    ) -> Value:
        args = tuple(args)
        if op not in PURE:
            instruction = Instruction(op, type_, args, detail, place, self.location)
            self.block.append(instruction)
            return instruction
        if op in ARITHMETIC and (simpler := self._simplify(op, type_, args, detail)) is not None:
            return simpler
        key = (op, type_, args, detail)
        known = self._known.get(key)
        if known is None:
            known = self._known[key] = Instruction(op, type_, args, detail, None, self.location)
            self.block.append(known)
        return known

    def apply(self, op: Op, first: Value, *rest: Operand, detail: Any = None) -> Value:
        """Arithmetic on operands of one type, which plain numbers take too."""
        args = [first] + [self._typed(operand, first.type) for operand in rest]
        return self.emit(op, BOOL if op in COMPARISONS else first.type, args, detail)

    def add(self, left: Value, right: Operand) -> Value:
        return self.apply(Op.ADD, left, right)

    def sub(self, left: Value, right: Operand) -> Value:
        return self.apply(Op.SUB, left, right)

    def mul(self, left: Value, right: Operand) -> Value:
        return self.apply(Op.MUL, left, right)

    def invert(self, value: Value) -> Value:
        return self.apply(Op.NOT, value)

    def all_of(self, conditions: Sequence[Value]) -> Value:
        result: Value = self.constant(BOOL, True)
        for condition in dict.fromkeys(conditions):
            result = self.apply(Op.AND, result, condition)
        return result

    def is_below(self, index: Value, length: Value) -> Value:
        """`0 <= index < length`, in one unsigned comparison."""
        unsigned = U64 if index.type.size == 8 else U32
        return self.apply(Op.LT, self.convert(index, unsigned), self.convert(length, unsigned))

    def select(self, condition: Value, if_true: Value, if_false: Operand) -> Value:
        return self.emit(Op.SELECT, if_true.type, (condition, if_true, self._typed(if_false, if_true.type)))

    def convert(self, value: Value, type_: ScalarType) -> Value:
        return self.emit(Op.CONVERT, type_, (value,))

    def cast(self, value: Value, type_: ScalarType) -> Value:
        return self.emit(Op.CAST, type_, (value,))

    def bitcast(self, value: Value, type_: Type) -> Value:
        return self.emit(Op.BITCAST, type_, (value,))

    def construct(self, lanes: Sequence[Value]) -> Value:
        """A vector of the lanes, or the lane itself if there is only one."""
        if len(lanes) == 1:
            return lanes[0]
        return self.emit(Op.CONSTRUCT, VectorType(lanes[0].type, len(lanes)), lanes)

    def extract(self, vector: Value, lane: int) -> Value:
        if not isinstance(vector.type, VectorType):
            return vector
        return self.emit(Op.EXTRACT, vector.type.element, (vector,), lane)

    def lanes(self, value: Value) -> list[Value]:
        count = value.type.lanes if isinstance(value.type, VectorType) else 1
        return [self.extract(value, lane) for lane in range(count)]

    def get(self, variable: Variable) -> Value:
        return self.emit(Op.GET, variable.type, place=variable)

    def set(self, variable: Variable, value: Operand) -> None:
        self.emit(Op.SET, None, (self._typed(value, variable.type),), place=variable)

    def load(self, memory: Memory, index: Value, type_: Type | None = None) -> Value:
        return self.emit(Op.LOAD, type_ or memory.element, (index,), place=memory)

    def store(self, memory: Memory, index: Value, value: Value) -> None:
        self.emit(Op.STORE, None, (index, value), place=memory)

    def atomic(self, name: str, memory: Memory, index: Value, *operands: Operand) -> Value:
        typed = (self._typed(operand, memory.element) for operand in operands)
        return self.emit(Op.ATOMIC, memory.element, (index, *typed), name, memory)

    def mark(self) -> int:
        return len(self._known)

    def forget(self, mark: int) -> None:
        """Stop sharing the instructions made since `mark`: they are going out of view."""
        while len(self._known) > mark:
            self._known.popitem()

    @contextmanager
    def inside(self, block: Block) -> Iterator[Block]:
        """Append to a block that is nested in the current one."""
        outer, mark = self.block, self.mark()
        self.block = block
        try:
            yield block
        finally:
            self.block = outer
            self.forget(mark)

    @contextmanager
    def elsewhere(self, block: Block) -> Iterator[None]:
        """Append to a block finished earlier, from where nothing made since is visible."""
        outer, known = self.block, self._known
        self.block, self._known = block, {}
        try:
            yield
        finally:
            self.block, self._known = outer, known

    def branch(self, condition: Value, then: Block, otherwise: Block) -> None:
        if ends_in_jump(self.block):
            return
        if isinstance(condition, Constant):
            self.block += then if condition.value else otherwise
        else:
            self.block.append(If(condition, then, otherwise, self.location))

    @contextmanager
    def when(self, condition: Value) -> Iterator[None]:
        with self.inside([]) as then:
            yield
        self.branch(condition, then, [])

    def break_if(self, condition: Value, label: Label) -> None:
        self.branch(condition, [Break(label, self.location)], [])

    @contextmanager
    def loop(self) -> Iterator[Label]:
        loop = Loop(Label(), [])
        with self.inside(loop.body):
            yield loop.label
        self.block.append(loop)

    def each_index(self, length: int, most_unrolled: int, name: str = "cursor") -> Iterator[Value]:
        """Unrolled if it is short, which lets a driver keep an array in registers. Otherwise it builds a loop."""
        if length <= most_unrolled:
            yield from (self.constant(I32, k) for k in range(length))
            return
        cursor = Variable(name, I32)
        self.set(cursor, 0)
        with self.loop() as label:
            self.break_if(self.apply(Op.EQ, at := self.get(cursor), length), label)
            yield at
            self.set(cursor, self.add(at, 1))

    def _typed(self, operand: Operand, type_: Any) -> Value:
        return operand if isinstance(operand, Value) else self.constant(type_, operand)

    def _simplify(self, op: Op, type_: Any, args: tuple[Any, ...], detail: Any) -> Value | None:
        first: Any = args[0]
        if op in _REARRANGING:
            if op is Op.EXTRACT:
                return first.args[detail] if first.op is Op.CONSTRUCT else None
            return _reassembled(type_, args) if op is Op.CONSTRUCT else self._simplify_select(*args)
        if op in _CONVERSIONS and first.type == type_:
            return args[0]  # type: ignore[no-any-return]
        if type(first) is Constant and all(type(a) is Constant for a in args):
            return self._fold(op, type_, args, detail) if isinstance(type_, ScalarType) else None
        if op in _UNDOING_THEMSELVES and first.op is op and first.args[0].type == type_:
            return first.args[0]  # type: ignore[no-any-return]
        if len(args) == 2 and not first.type.is_float:
            left, right = args[::-1] if op in _COMMUTATIVE and type(first) is Constant else args
            if type(right) is Constant:
                return _with_constant(op, left, right)
        return None

    def _simplify_select(self, condition: Value, if_true: Value, if_false: Value) -> Value | None:
        if isinstance(condition, Constant):
            return if_true if condition.value else if_false
        if if_true is if_false:
            return if_true
        if if_true.type is BOOL:
            if if_false is condition or if_false is self.constant(BOOL, False):
                return self.apply(Op.AND, condition, if_true)
            if if_true is condition or if_true is self.constant(BOOL, True):
                return self.apply(Op.OR, condition, if_false)
        return None

    def _fold(self, op: Op, type_: ScalarType, args: tuple[Constant, ...], detail: Any) -> Constant:
        key = (op, type_, args, detail)
        if key not in self._folded:
            with np.errstate(all="ignore"):
                operands = (arg.type.dtype.type(arg.value) for arg in args)
                result = meaning(op, detail, args[0].type, type_)(*operands)
            self._folded[key] = self.constant(type_, result.item())
        return self._folded[key]


def _reassembled(type_: Type, lanes: tuple[Value, ...]) -> Value | None:
    """The vector that `lanes` were taken from, if they are all of it and in order."""
    sources = {
        lane.args[0] if isinstance(lane, Instruction) and lane.op is Op.EXTRACT and lane.detail == k else None
        for k, lane in enumerate(lanes)
    }
    source = sources.pop()
    return source if source is not None and not sources and source.type == type_ else None


def _with_constant(op: Op, left: Value, right: Constant) -> Value | None:
    """Identities of integers and bools. Floats have none that survive NaN and -0.0."""
    if right.value == 0:
        return left if op in _ZERO_IS_NEUTRAL else right if op in _ZERO_ABSORBS else None
    if right.type is BOOL:
        return left if op is Op.AND else right if op is Op.OR else None
    return left if right.value == 1 and op in _ONE_IS_NEUTRAL else None

"""Checks that a module is well formed, so that a compiler bug stops here and not in a driver."""

from __future__ import annotations

from typing import Any

from cubepy.dsl.ir import semantics
from cubepy.dsl.ir.nodes import (
    Block,
    Break,
    Constant,
    Continue,
    If,
    Instruction,
    Jump,
    Label,
    Loop,
    Memory,
    Module,
    Scope,
    Space,
    Value,
    Variable,
)
from cubepy.dsl.ir.opcodes import ATOMICS, COMPARISONS, FRAGMENT_OPS, Op
from cubepy.dsl.types import BOOL, F32, I32, U32, FragmentType, Kind, ScalarType, VectorType, element_of
from cubepy.errors import CompileError

_INTEGERS = (Kind.SIGNED, Kind.UNSIGNED)
_NUMBERS = (*_INTEGERS, Kind.FLOAT)
_BITS = (Kind.BOOL, *_INTEGERS)

# Operations whose operands and result share one scalar type: the operand count, and its kinds.
_UNIFORM: dict[Op, tuple[int, tuple[Kind, ...]]] = {
    **dict.fromkeys((Op.ADD, Op.SUB, Op.MUL, Op.FLOOR_DIV, Op.MOD, Op.POW, Op.MIN, Op.MAX), (2, _NUMBERS)),
    **dict.fromkeys((Op.SHL, Op.SHR, Op.SHIFT_LEFT, Op.SHIFT_RIGHT), (2, _INTEGERS)),
    **dict.fromkeys((Op.AND, Op.OR, Op.XOR), (2, _BITS)),
    Op.DIV: (2, (Kind.FLOAT,)),
    Op.QUOTIENT: (2, (Kind.UNSIGNED,)),
    Op.NEG: (1, _NUMBERS),
    Op.NOT: (1, _BITS),
    Op.FMA: (3, (Kind.FLOAT,)),
}
# The kinds that each reduction and scan takes.
_ACROSS: dict[tuple[Op, str], tuple[Kind, ...]] = {
    **{(Op.PLANE_REDUCE, name): _NUMBERS for name in ("sum", "product", "min", "max")},
    **{(Op.PLANE_REDUCE, name): (Kind.BOOL,) for name in ("all", "any")},
    **{(Op.PLANE_SCAN, f"{reach}clusive_{name}"): _NUMBERS for reach in ("in", "ex") for name in ("sum", "product")},
}
_NO_RESULT = frozenset({Op.SET, Op.STORE, Op.FRAGMENT_STORE, Op.BARRIER, Op.REPORT})
_PLACES: dict[Op, type] = {
    **dict.fromkeys((Op.GET, Op.SET), Variable),
    **dict.fromkeys((Op.LOAD, Op.STORE, Op.ATOMIC, Op.FRAGMENT_LOAD, Op.FRAGMENT_STORE), Memory),
}


def verify(module: Module) -> None:
    _Verifier(module).block(module.body)


class _Verifier:
    def __init__(self, module: Module) -> None:
        self.module = module
        self.visible: set[Value] = set()
        self.seen: set[Instruction] = set()
        self.enclosing: dict[Label, Loop | Scope] = {}

    def require(self, condition: bool, problem: str) -> None:
        if not condition:
            raise CompileError(
                f"cubepy made invalid IR for kernel `{self.module.name}`: {problem}. "
                "This is a bug in cubepy; please report it with the kernel."
            )

    def use(self, value: Value) -> None:
        self.require(isinstance(value, Constant) or value in self.visible, "a value is used out of view")

    def block(self, block: Block) -> None:
        for statement in block:
            if isinstance(statement, Instruction):
                for arg in statement.args:
                    self.use(arg)
                self.require(statement not in self.seen, "an instruction appears twice")
                self.seen.add(statement)
                if not _is_well_typed(statement):
                    types = ", ".join(str(arg.type) for arg in statement.args)
                    self.require(False, f"{statement.op.value}({types}) cannot give {statement.type}")
                self.visible.add(statement)
            elif isinstance(statement, If):
                self.use(statement.condition)
                self.require(statement.condition.type is BOOL, "a condition is not a bool")
                self.block(statement.then)
                self.block(statement.otherwise)
            elif isinstance(statement, Loop | Scope):
                self.require(statement.label not in self.enclosing, "a label is used twice")
                self.enclosing[statement.label] = statement
                self.block(statement.body)
                del self.enclosing[statement.label]
            else:
                self.jump(statement, block)
        self.visible.difference_update(block)

    def jump(self, jump: Jump, block: Block) -> None:
        self.require(jump is block[-1], "a jump is not last in its block")
        if isinstance(jump, Break):
            self.require(jump.label in self.enclosing, "a break is outside its target")
        elif isinstance(jump, Continue):
            self.require(isinstance(self.enclosing.get(jump.label), Loop), "a continue is outside its loop")


def _is_well_typed(instruction: Instruction) -> bool:
    op, result = instruction.op, instruction.type
    types: list[Any] = [arg.type for arg in instruction.args]
    if (result is None) != (op in _NO_RESULT) or type(instruction.place) is not _PLACES.get(op, type(None)):
        return False
    if op in _UNIFORM:
        count, kinds = _UNIFORM[op]
        return isinstance(result, ScalarType) and result.kind in kinds and types == [result] * count
    if op in COMPARISONS:
        ordered = BOOL not in types or op in (Op.EQ, Op.NE)
        return (
            result is BOOL and len(types) == 2 and isinstance(types[0], ScalarType) and types[0] is types[1] and ordered
        )
    if op in FRAGMENT_OPS:
        return _is_valid_fragment_op(instruction, types)
    if instruction.place is not None:
        return _is_valid_access(instruction, types)
    match op, types:
        case Op.SELECT, _:
            return isinstance(result, ScalarType) and types == [BOOL, result, result]
        case ((Op.CONVERT | Op.CAST), [ScalarType() as source]):
            return isinstance(result, ScalarType) and (op is Op.CONVERT or BOOL not in (source, result))
        case Op.BITCAST, [source]:
            return bool(source.size == result.size >= 4)
        case Op.FROM_BITS, [source]:
            return source is U32 and result.size < 4
        case Op.TO_BITS, [source]:
            return result is U32 and source.size < 4
        case Op.CONSTRUCT, _:
            return isinstance(result, VectorType) and types == [result.element] * result.lanes
        case Op.EXTRACT, [VectorType() as source]:
            return result is source.element and 0 <= instruction.detail < source.lanes
        case Op.NATIVE, _ if instruction.detail == "dot_bytes":
            return result is I32 and types == [I32, I32]
        case ((Op.MATH | Op.NATIVE), [ScalarType() as source, *_]):
            name = instruction.detail
            known = name in (semantics.MATH if op is Op.MATH else semantics.NATIVE)
            fits = name == "abs" or source.is_float != (name in semantics.INTEGER_MATH)
            gives = BOOL if name in semantics.FLOAT_TESTS else source
            return known and fits and result is gives and types == [source] * (1 + (name in semantics.BINARY_MATH))
        case ((Op.PARAMETER | Op.POSITION), []):
            return isinstance(result, ScalarType) and result.size >= 4
        case Op.LOCATE, _:
            return result is I32 and len(types) % 2 == 0 and all(t.is_integer for t in types)
        case ((Op.PLANE_REDUCE | Op.PLANE_SCAN), [ScalarType() as source]):
            return result is source and source.kind in _ACROSS.get((op, instruction.detail), ())
        case Op.PLANE_SHUFFLE, _:
            return types == [result, U32]
        case Op.PLANE_BALLOT, _:
            return types == [BOOL] and result == VectorType(U32, 4)
        case ((Op.BARRIER | Op.REPORT), _):
            return all(isinstance(t, ScalarType) for t in types)
    return False


def _is_valid_access(instruction: Instruction, types: list[Any]) -> bool:
    op, result, place = instruction.op, instruction.type, instruction.place
    if op is Op.GET:
        return not types and result == place.type
    if op is Op.SET:
        return types == [place.type]
    if op is Op.ATOMIC:
        count = {"load": 0, "compare_exchange": 2}.get(instruction.detail, 1)
        allowed = instruction.detail in ATOMICS and place.space is not Space.LOCAL
        dtypes = (I32, U32) if instruction.detail in ("and", "or", "xor") else (I32, U32, F32)
        return allowed and result is place.element and result in dtypes and types == [I32] + [result] * count
    accessed, indices = (result, types) if op is Op.LOAD else (types[-1], types[:-1])
    if indices == [I32, I32]:
        return isinstance(place.element, VectorType) and accessed is place.element.element
    as_vector = place.space is not Space.LOCAL and element_of(accessed) is place.element
    return indices == [I32] and (accessed == place.element or as_vector)


def _is_valid_fragment_op(instruction: Instruction, types: list[Any]) -> bool:
    result = instruction.type
    match instruction.op, types:
        case Op.FRAGMENT_FILL, [source]:
            return isinstance(result, FragmentType) and source is result.element
        case Op.FRAGMENT_CONVERT, [FragmentType() as source]:
            return bool(result == FragmentType(source.role, result.element, source.rows, source.columns))
        case Op.FRAGMENT_EXTRACT, [FragmentType() as source]:
            return result is source.element
        case Op.FRAGMENT_CONSTRUCT, _:
            return isinstance(result, FragmentType) and set(types) == {result.element}
        case Op.FRAGMENT_LOAD, _:
            return isinstance(result, FragmentType) and types == [I32, I32]
        case Op.FRAGMENT_STORE, [offset, stride, FragmentType()]:
            return offset is stride is I32
        case Op.FRAGMENT_MMA, [FragmentType("a") as a, FragmentType("b") as b, FragmentType("sum") as total]:
            fits = (a.rows, a.columns, b.columns) == (total.rows, b.rows, total.columns)
            return result == total and fits and a.element is b.element
    return False

"""Which SPIR-V instruction each IR instruction is, by the kind of its first operand."""

from __future__ import annotations

from typing import TypeVar

from cubepy.backends.spirv.spec import GLSL, BuiltIn
from cubepy.backends.spirv.spec import Opcode as S
from cubepy.dsl.ir import Op
from cubepy.dsl.types import Kind

T = TypeVar("T")


def _kinds(signed: T, unsigned: T | None = None, floating: T | None = None, boolean: T | None = None) -> dict[Kind, T]:
    choices = {Kind.SIGNED: signed, Kind.UNSIGNED: unsigned or signed, Kind.FLOAT: floating, Kind.BOOL: boolean}
    return {kind: choice for kind, choice in choices.items() if choice is not None}


# These take the IR's operands as they are.
DIRECT: dict[Op, dict[Kind, S]] = {
    Op.ADD: _kinds(S.IAdd, floating=S.FAdd),
    Op.SUB: _kinds(S.ISub, floating=S.FSub),
    Op.MUL: _kinds(S.IMul, floating=S.FMul),
    Op.DIV: {Kind.FLOAT: S.FDiv},
    Op.QUOTIENT: {Kind.UNSIGNED: S.UDiv},
    Op.NEG: _kinds(S.SNegate, floating=S.FNegate),
    Op.AND: _kinds(S.BitwiseAnd, boolean=S.LogicalAnd),
    Op.OR: _kinds(S.BitwiseOr, boolean=S.LogicalOr),
    Op.XOR: _kinds(S.BitwiseXor, boolean=S.LogicalNotEqual),
    Op.NOT: _kinds(S.Not, boolean=S.LogicalNot),
    Op.SHIFT_LEFT: _kinds(S.ShiftLeftLogical),
    Op.SHIFT_RIGHT: _kinds(S.ShiftRightArithmetic, S.ShiftRightLogical),
    Op.EQ: _kinds(S.IEqual, floating=S.FOrdEqual, boolean=S.LogicalEqual),
    Op.NE: _kinds(S.INotEqual, floating=S.FUnordNotEqual, boolean=S.LogicalNotEqual),
    Op.LT: _kinds(S.SLessThan, S.ULessThan, S.FOrdLessThan),
    Op.LE: _kinds(S.SLessThanEqual, S.ULessThanEqual, S.FOrdLessThanEqual),
    Op.GT: _kinds(S.SGreaterThan, S.UGreaterThan, S.FOrdGreaterThan),
    Op.GE: _kinds(S.SGreaterThanEqual, S.UGreaterThanEqual, S.FOrdGreaterThanEqual),
    Op.SELECT: dict.fromkeys(Kind, S.Select),
    Op.BITCAST: dict.fromkeys(Kind, S.Bitcast),
    Op.CONSTRUCT: dict.fromkeys(Kind, S.CompositeConstruct),
    Op.FRAGMENT_FILL: {Kind.FLOAT: S.CompositeConstruct},
    Op.FRAGMENT_CONVERT: {Kind.FLOAT: S.FConvert},
    Op.FRAGMENT_MMA: {Kind.FLOAT: S.CooperativeMatrixMulAddKHR},
}

EXTENDED: dict[Op, dict[Kind, GLSL]] = {
    Op.MIN: _kinds(GLSL.SMin, GLSL.UMin, GLSL.FMin),
    Op.MAX: _kinds(GLSL.SMax, GLSL.UMax, GLSL.FMax),
    Op.FMA: {Kind.FLOAT: GLSL.Fma},
}

NATIVE: dict[str, GLSL | S] = {
    "abs": GLSL.FAbs,
    "sqrt": GLSL.Sqrt,
    "rsqrt": GLSL.InverseSqrt,
    "exp2": GLSL.Exp2,
    "log2": GLSL.Log2,
    "sin": GLSL.Sin,
    "cos": GLSL.Cos,
    "floor": GLSL.Floor,
    "ceil": GLSL.Ceil,
    "trunc": GLSL.Trunc,
    "round": GLSL.RoundEven,
    "count_ones": S.BitCount,
    "reverse_bits": S.BitReverse,
}

ATOMIC: dict[str, dict[Kind, S]] = {
    "add": _kinds(S.AtomicIAdd, floating=S.AtomicFAddEXT),
    "min": _kinds(S.AtomicSMin, S.AtomicUMin),
    "max": _kinds(S.AtomicSMax, S.AtomicUMax),
    "and": _kinds(S.AtomicAnd),
    "or": _kinds(S.AtomicOr),
    "xor": _kinds(S.AtomicXor),
    "exchange": _kinds(S.AtomicExchange),
    "compare_exchange": _kinds(S.AtomicCompareExchange),
    "load": _kinds(S.AtomicLoad),
}

PLANE: dict[str, dict[Kind, S]] = {
    "sum": _kinds(S.GroupNonUniformIAdd, floating=S.GroupNonUniformFAdd),
    "product": _kinds(S.GroupNonUniformIMul, floating=S.GroupNonUniformFMul),
    "min": _kinds(S.GroupNonUniformSMin, S.GroupNonUniformUMin, S.GroupNonUniformFMin),
    "max": _kinds(S.GroupNonUniformSMax, S.GroupNonUniformUMax, S.GroupNonUniformFMax),
    "all": {Kind.BOOL: S.GroupNonUniformAll},
    "any": {Kind.BOOL: S.GroupNonUniformAny},
}

# The built-in variable, and which of its three lanes if it is a vector.
POSITION: dict[str, tuple[BuiltIn, int | None]] = {
    "unit": (BuiltIn.LocalInvocationIndex, None),
    "cube_column": (BuiltIn.WorkgroupId, 0),
    "cube_row": (BuiltIn.WorkgroupId, 1),
    "cube_columns": (BuiltIn.NumWorkgroups, 0),
    "plane_size": (BuiltIn.SubgroupSize, None),
    "plane": (BuiltIn.SubgroupId, None),
    "lane": (BuiltIn.SubgroupLocalInvocationId, None),
}

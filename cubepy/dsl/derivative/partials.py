"""What an instruction passes back to each operand, as a formula that names only the values that it needs."""

from __future__ import annotations

import functools
from typing import Any, NamedTuple

from cubepy.dsl.derivative.activity import rules_of
from cubepy.dsl.derivative.tangents import vjp
from cubepy.dsl.frontend.entry import inline_helper
from cubepy.dsl.ir import Builder, Constant, Instruction, Op, Value
from cubepy.dsl.ir.copier import Copier
from cubepy.dsl.ir.tiles import Formula
from cubepy.dsl.trace import Trace
from cubepy.dsl.types import ScalarType, element_of, widened


class Partial(NamedTuple):
    """The formula takes the values at `used` among the operands and the result, and then the result's gradient."""

    formula: Formula
    used: tuple[int, ...]

    def values(self, instruction: Instruction) -> list[Value]:
        return [(*instruction.args, instruction)[k] for k in self.used]


def partial_of(instruction: Instruction, operand: int) -> Partial | None:
    """Of arithmetic, or of a tile's map. None where the result is flat."""
    dtypes = tuple(element_of(value.type) for value in (*instruction.args, instruction))
    if instruction.op is Op.TILE_MAP:
        return _of_formula(instruction.detail, dtypes, operand)
    rule = (rules_of(instruction) or ())[operand]
    return rule and _of_rule(rule, dtypes)


def _parameters(build: Builder, dtypes: tuple[ScalarType, ...]) -> list[Value]:
    return [build.emit(Op.PARAMETER, dtype, detail=k) for k, dtype in enumerate(dtypes)]


@functools.cache
def _of_rule(rule: Any, dtypes: tuple[ScalarType, ...]) -> Partial:
    build, wide = Builder(), widened(dtypes[-1])
    *values, grad = _parameters(build, (*dtypes, wide))
    factor = inline_helper(build, rule, wide, *(build.convert(value, widened(value.type)) for value in values))
    if isinstance(factor, Constant):
        return _pruned(build, dtypes, grad if factor.value == 1 else build.mul(grad, factor))
    return _pruned(build, dtypes, _unless_zero(build, grad, build.mul(grad, factor)))


@functools.lru_cache(maxsize=1024)
def _of_formula(formula: Formula, dtypes: tuple[ScalarType, ...], operand: int) -> Partial | None:
    """By forward mode, on a trace that takes and gives 32 bits or more, so that no gradient is rounded to a half."""
    build, wide = Builder(), tuple(widened(dtype) if dtype.is_float else dtype for dtype in dtypes)
    narrow = [build.convert(*each) for each in zip(_parameters(build, wide[:-1]), dtypes, strict=False)]
    result = build.convert(formula.apply(build, narrow), wide[-1])
    if (derivative := vjp(Trace("this operation", wide[:-1], build.block, result), operand)) is None:
        return None
    build = Builder()
    *values, _, grad = _parameters(build, (*dtypes, wide[-1]))
    operands = [build.convert(*each) for each in zip(values, wide, strict=False)]
    passed = Copier(build, derivative.body, [*operands, grad]).copy(derivative.result)
    return _pruned(build, dtypes, _unless_zero(build, grad, passed))


def _unless_zero(build: Builder, grad: Value, passed: Value) -> Value:
    """A value that was computed and not chosen has a gradient of 0, and may well have an infinite derivative."""
    return build.select(build.apply(Op.NE, grad, 0), passed, 0)


def _pruned(build: Builder, dtypes: tuple[ScalarType, ...], result: Value) -> Partial:
    trace = Trace("partial", (*dtypes, widened(dtypes[-1])), build.block, result)
    read = {i.detail for i in trace.body if isinstance(i, Instruction) and i.op is Op.PARAMETER}
    used, build = tuple(sorted(read - {len(dtypes)})), Builder()
    taken = (*used, len(dtypes))
    operands: Any = dict(zip(taken, _parameters(build, tuple(trace.operands[k] for k in taken)), strict=True))
    return Partial(Formula(build.block, Copier(build, trace.body, operands).copy(trace.result)), used)

"""Activity analysis: which values of a trace depend on an operand, and whether that can be differentiated."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from cubepy.dsl.derivative.rules import DERIVATIVE_RULES
from cubepy.dsl.ir import Instruction, Op, Value, instructions
from cubepy.dsl.ir.flows import flows_in, reached
from cubepy.dsl.trace import Trace
from cubepy.dsl.types import element_of
from cubepy.errors import GradientError

_FROM_FLOAT_BITS = (Op.BITCAST, Op.TO_BITS)
_REINTERPRETING = (*_FROM_FLOAT_BITS, Op.FROM_BITS)


def rules_of(instruction: Instruction) -> tuple[Any, ...] | None:
    """None for an instruction that only moves values about."""
    return DERIVATIVE_RULES.get(instruction.detail if instruction.op in (Op.MATH, Op.NATIVE) else instruction.op)


def active_values(trace: Trace, operand: int) -> set[Any]:
    """The float values, variables and local arrays whose derivative may be other than zero."""
    body = instructions(trace.body)
    floats, integers = _flows(body, lambda dtype: dtype.is_float), _flows(body, lambda dtype: dtype.is_integer)
    active = reached(floats, [i for i in body if i.op is Op.PARAMETER and i.detail == operand])
    for factors in body:
        if factors.op is Op.FACTORS and factors in active:
            assert factors.location is not None
            raise GradientError(
                factors.location.explain(
                    f"`{trace.name}` has no derivative: `svd` has none in an elementwise function",
                    "Call it in a kernel that is launched with `forall`.",
                )
            )
    for cast in body:
        if cast.op in _FROM_FLOAT_BITS and cast.args[0] in active:
            bits = reached(integers, [cast])
            remade = [i for i in body if i.op in (*_REINTERPRETING, Op.CONVERT) and i.args[0] in bits]
            if trace.result in reached(floats, [i for i in remade if i.type.is_float]):
                assert cast.location is not None
                raise GradientError(
                    cast.location.explain(
                        f"`{trace.name}` has no derivative: its result is computed from the bits of this float",
                        "Use float arithmetic, `.detach()` the operand, or give the gradient with @cb.custom_op.",
                    )
                )
    return active


def _flows(body: list[Instruction], is_wanted: Callable[[Any], bool]) -> dict[Any, list[Any]]:
    """From each value or place, to those of the wanted kind that are made from it."""

    def sources(instruction: Instruction) -> list[Value]:
        if instruction.type is None or not is_wanted(dtype := element_of(instruction.type)):
            return []
        rules = rules_of(instruction) if dtype.is_float else None
        return [arg for k, arg in enumerate(instruction.args) if rules is None or rules[k] is not None]

    return flows_in(body, sources)

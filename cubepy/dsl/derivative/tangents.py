"""Forward mode: each float that depends on the operand gets a tangent, computed beside it on the same path.

So loops need no tape, and a branch that is not taken computes nothing.
"""

from __future__ import annotations

import functools
from typing import Any, NamedTuple

from cubepy.dsl.derivative.activity import active_values, rules_of
from cubepy.dsl.frontend.tracing import inline_into_trace
from cubepy.dsl.gc_pause import gc_paused
from cubepy.dsl.ir import Constant, Instruction, Memory, Module, Op, Rewriter, Value, Variable
from cubepy.dsl.ir.nodes import ONE_UNIT
from cubepy.dsl.passes.scopes import dissolve_scopes
from cubepy.dsl.trace import Trace
from cubepy.dsl.types import BOOL, ScalarType, element_of, lanes_of, widened


class Tangent(NamedTuple):
    """A derivative, in 32 bits or more. It is zero unless `is_live`: unless the operand reached it on this path.

    Only a live one is multiplied by a partial derivative, which may be infinite. Testing `rate != 0` instead would
    be wrong at the next order, as for `sin(x * x)` at 0.
    """

    rate: Value
    is_live: Value


@gc_paused()
def vjp(trace: Trace, operand: int) -> Trace | None:
    """The gradient of one operand, from all the operands and then the result's gradient. None if it is always 0."""
    active = active_values(trace, operand)
    if trace.result not in active:
        return None
    forward = _Forward(trace, active)
    forward.block(trace.body)
    build, (tangent,) = forward.build, forward.tangents[trace.result]
    grad = build.emit(Op.PARAMETER, trace.dtype, detail=len(trace.operands))
    result = build.convert(forward.scaled(tangent, forward.widen(grad)), trace.operands[operand])
    body = dissolve_scopes(Module(trace.name, ONE_UNIT, build.block)).body
    return Trace(trace.name, (*trace.operands, trace.dtype), body, result)


class _Forward(Rewriter):
    def __init__(self, trace: Trace, active: set[Any]) -> None:
        super().__init__(Module(trace.name, ONE_UNIT, trace.body))
        self.active = active
        # Both have an item for each lane. A shadow is the two places that hold a place's tangent.
        self.tangents: dict[Value, list[Tangent]] = {}
        self.shadows: dict[Any, list[tuple[Any, Any]]] = {}

    def instruction(self, old: Instruction, args: list[Value]) -> Value | None:
        if old.op is Op.REPORT and old.detail.kind == "print":
            return None
        new = super().instruction(old, args)
        if old.op in (Op.SET, Op.STORE) and old.place in self.active:
            for places, tangent in zip(self.shadow(old.place), self.tangent(old.args[-1]), strict=True):
                for place, value in zip(places, tangent, strict=True):
                    self.build.emit(old.op, None, (*args[:-1], value), place=place)
        elif old in self.active:
            assert new is not None
            self.tangents[old] = self.follow(old, args, new)
        return new

    def follow(self, old: Instruction, args: list[Value], new: Value) -> list[Tangent]:
        build, dtype = self.build, _rate_type(old.type)
        match old.op:
            case Op.PARAMETER:
                return [Tangent(build.constant(dtype, 1), build.constant(BOOL, True))]
            case Op.GET | Op.LOAD:
                return [
                    Tangent(build.emit(old.op, dtype, args, place=rate), build.emit(old.op, BOOL, args, place=is_live))
                    for rate, is_live in self.shadow(old.place)
                ]
            case Op.CONSTRUCT:
                return [self.tangent(lane)[0] for lane in old.args]
            case Op.EXTRACT:
                return [self.tangent(old.args[0])[old.detail]]
            case Op.SELECT:
                (if_true,), (if_false,) = map(self.tangent, old.args[1:])
                return [Tangent(*(build.select(args[0], a, b) for a, b in zip(if_true, if_false, strict=True)))]
            case Op.CONVERT:
                ((rate, is_live),) = self.tangent(old.args[0])
                return [Tangent(build.convert(rate, dtype), is_live)]
        return [self.chain(old, args, new)]

    def chain(self, old: Instruction, args: list[Value], new: Value) -> Tangent:
        build, rules = self.build, rules_of(old)
        assert rules is not None, f"{old.op.value} {old.detail} has no derivative rule"
        values = [self.widen(value) for value in (*args, new)]
        terms = []
        for arg, rule in zip(old.args, rules, strict=True):
            if rule is not None and arg in self.active:
                (tangent,) = self.tangent(arg)
                partial = inline_into_trace(build, rule, _rate_type(old.type), *values)
                terms.append(Tangent(self.scaled(tangent, partial), tangent.is_live))
        return functools.reduce(
            lambda a, b: Tangent(build.add(a.rate, b.rate), build.apply(Op.OR, a.is_live, b.is_live)), terms
        )

    def scaled(self, tangent: Tangent, factor: Value) -> Value:
        rate, is_live = tangent
        if _is_one(factor):
            return rate
        return self.build.select(is_live, factor if _is_one(rate) else self.build.mul(rate, factor), 0)

    def tangent(self, old: Value) -> list[Tangent]:
        if old in self.active:
            return self.tangents[old]
        return [Tangent(self.build.zero(_rate_type(old.type)), self.build.zero(BOOL))] * lanes_of(old.type)

    def shadow(self, place: Variable | Memory) -> list[tuple[Any, Any]]:
        def beside(name: str, dtype: ScalarType) -> Variable | Memory:
            return (
                Variable(name, dtype) if isinstance(place, Variable) else Memory(name, place.space, dtype, place.length)
            )

        if place not in self.shadows:
            held = place.type if isinstance(place, Variable) else place.element
            self.shadows[place] = [
                (beside(f"d_{place.name}", _rate_type(held)), beside(f"{place.name}_is_live", BOOL))
                for _ in range(lanes_of(held))
            ]
        return self.shadows[place]

    def widen(self, value: Value) -> Value:
        return self.build.convert(value, widened(value.type))


def _rate_type(type_: Any) -> ScalarType:
    return widened(element_of(type_))


def _is_one(value: Value) -> bool:
    return isinstance(value, Constant) and value.value == 1

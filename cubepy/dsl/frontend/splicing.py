"""Calling a trace: its IR is copied into the caller's."""

from __future__ import annotations

from typing import Any

from cubepy.dsl.frontend.context import Context
from cubepy.dsl.frontend.promotion import coerce
from cubepy.dsl.frontend.values import Dynamic
from cubepy.dsl.ir import Instruction, Op, Value
from cubepy.dsl.ir.copier import Copier
from cubepy.dsl.polyfills import layout, rounding
from cubepy.dsl.trace import Trace

# These work on bits, which hides their derivatives. So a trace has a named `MATH` for each of their results instead.
NOT_INLINED: dict[Any, tuple[str, ...]] = {
    layout.frexp: ("frexp_fraction", "frexp_exponent"),
    layout.ldexp: ("ldexp",),
    rounding.modf: ("modf_fraction", "modf_whole"),
}
_HELPERS = {name: helper for helper, names in NOT_INLINED.items() for name in names}


def splice(context: Context, trace: Trace, args: list[Any]) -> Dynamic:
    operands = [coerce(context, arg, dtype) for arg, dtype in zip(args, trace.operands, strict=True)]
    return Dynamic(_Splicer(context, trace, operands).copy(trace.result))


class _Splicer(Copier):
    def __init__(self, context: Context, trace: Trace, operands: list[Value]) -> None:
        super().__init__(context.build, trace.body, operands)
        self.context = context

    def instruction(self, old: Instruction, args: list[Value]) -> Value | None:
        if old.op is not Op.MATH or (helper := _HELPERS.get(old.detail)) is None:
            return super().instruction(old, args)
        results = self.context.call(helper, [Dynamic(arg) for arg in args], {})
        chosen = results[NOT_INLINED[helper].index(old.detail)] if isinstance(results, tuple) else results
        return coerce(self.context, chosen, old.type)

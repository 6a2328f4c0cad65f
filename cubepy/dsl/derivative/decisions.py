"""Keeps a backward kernel on the path that the launch took, though `singular_values` moves what `svd` gives.

Whatever is computed from the factors is computed again from unmoved ones. Comparisons, and all else that is flat, read
that copy. `dsl.linalg` decides for itself, since its functions are smooth and must suit the values that they get.
"""

from __future__ import annotations

from dataclasses import replace
from typing import Any

from cubepy.dsl import linalg
from cubepy.dsl.derivative.activity import rules_of
from cubepy.dsl.ir import Instruction, Module, Op, Rewriter, Space, Value, Variable, instructions
from cubepy.dsl.ir.flows import flows_in, reached
from cubepy.dsl.ir.opcodes import ARITHMETIC, COMPARISONS

_COMPUTING = ARITHMETIC | {Op.STRAIGHT_THROUGH, Op.FACTORS}


def decide_on_unmoved_values(module: Module) -> Module:
    used = instructions(module.body)
    factors = [each for each in used if each.op is Op.FACTORS]
    if not factors:
        return module
    private = [each for each in used if _is_private(each.place)]
    flows = flows_in(private, lambda i: i.args if i.op in _COMPUTING and not _is_decision(i) else ())
    return _Decisions(module, reached(flows, factors)).run()


def _is_private(place: Any) -> bool:
    return place is None or isinstance(place, Variable) or place.space is Space.LOCAL


def _is_in_linalg(instruction: Instruction) -> bool:
    place = instruction.location
    while place is not None and place.path != linalg.__file__:
        place = place.caller
    return place is not None


def _is_decision(instruction: Instruction) -> bool:
    is_flat = (rules := rules_of(instruction)) is not None and not any(rules)
    is_discrete = instruction.op in COMPARISONS or (instruction.op is Op.CONVERT and not instruction.type.is_float)
    return (is_flat or is_discrete) and not _is_in_linalg(instruction)


class _Decisions(Rewriter):
    def __init__(self, module: Module, moved: set[Any]) -> None:
        super().__init__(module)
        self.moved = moved
        self.unmoved: dict[Any, Any] = {}  # the copy of each value or place that is moved

    def instruction(self, old: Instruction, args: list[Value]) -> Value | None:
        build = self.build
        unmoved = [self.unmoved.get(each, new) for each, new in zip(old.args, args, strict=True)]
        if _is_decision(old):
            return super().instruction(old, unmoved)
        if old.op is Op.FACTORS:
            self.unmoved[old] = build.construct(unmoved[old.detail**2 :])
        elif old.place in self.moved:
            place = self.unmoved.setdefault(old.place, replace(old.place))
            self.unmoved[old] = build.emit(old.op, old.type, unmoved, old.detail, place)
        elif old in self.moved:
            self.unmoved[old] = super().instruction(old, unmoved)
            if old.detail == "abs" and old.type.is_float and not _is_in_linalg(old):
                above, below = (build.convert(build.apply(op, unmoved[0], 0), old.type) for op in (Op.GT, Op.LT))
                return build.mul(args[0], build.sub(above, below))
        return super().instruction(old, args)

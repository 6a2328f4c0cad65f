"""Which part of a kernel lies between the arrays that want a gradient and those that have one."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Collection
from typing import Any, NoReturn

from cubepy.dsl.derivative.activity import rules_of
from cubepy.dsl.derivative.partials import partial_of
from cubepy.dsl.ir import Block, Instruction, Memory, Op, Space, Statement, Variable, blocks_of, instructions
from cubepy.dsl.ir.flows import reached
from cubepy.dsl.ir.nodes import buffers
from cubepy.dsl.ir.opcodes import FRAGMENT_OPS, PLANE_OPS, WRITES
from cubepy.dsl.types import element_of
from cubepy.errors import GradientError

ASSIGNMENTS = WRITES | {Op.SET}
READS = frozenset({Op.GET, Op.LOAD, Op.ATOMIC, Op.TILE_LOAD, Op.TILE_GATHER, Op.FRAGMENT_LOAD})
_TO_BITS = (Op.BITCAST, Op.TO_BITS)


def refuse(instruction: Instruction, reason: str, advice: str = "") -> NoReturn:
    way_out = f"{advice} Or give" if advice else "Give"
    problem, advice = f"this kernel has no gradient: {reason}", f"{way_out} the gradient with @cb.custom_op."
    raise GradientError(instruction.location.explain(problem, advice) if instruction.location else problem)


def refuse_cooperation(instruction: Instruction) -> None:
    """Each unit runs backward by itself."""
    is_shared = isinstance(instruction.place, Memory) and instruction.place.space is Space.SHARED
    if instruction.op is Op.BARRIER or instruction.op in PLANE_OPS or instruction.op in FRAGMENT_OPS or is_shared:
        refuse(instruction, "its units work together here", "Write it with slices, for a `tiles` launch.")


def atomic_of(write: Instruction) -> str | None:
    return write.detail.atomic if write.op is Op.TILE_STORE else write.detail  # type: ignore[no-any-return]


def _dtype(node: Any) -> Any:
    return element_of(node.element if isinstance(node, Memory) else node.type)


class GradientPath:
    """`active` has the floats and places on it, and `reversed` the statements that the backward pass must visit."""

    def __init__(self, body: Block, wanted: Collection[int], seeded: Collection[int]) -> None:
        self.used, arrays = instructions(body), buffers(body)
        floats = self.flows = self._flows(lambda dtype: dtype.is_float)
        self.results = [array for array in arrays if array.argument in seeded]
        sources: dict[Any, list[Any]] = defaultdict(list)
        for source, targets in floats.items():
            for target in targets:
                sources[target].append(source)
        varied = reached(floats, [array for array in arrays if array.argument in wanted])
        useful = reached(sources, self.results)
        self.active = varied & useful
        self._refuse_bits(varied, useful)
        self.reversed: set[Statement] = set()
        self._mark(body)
        for instruction in self.used:
            if instruction.op is Op.BARRIER and self.reversed:
                refuse_cooperation(instruction)
        for instruction in self.used:
            if instruction in self.reversed:
                self._require_rule(instruction)

    def _flows(self, is_wanted: Callable[[Any], bool]) -> dict[Any, list[Any]]:
        """From each value or place of the wanted kind, to those of that kind that are made from it."""
        flows: dict[Any, list[Any]] = defaultdict(list)
        for instruction in self.used:
            place: Variable | Memory | None = instruction.place
            if place is not None:
                if is_wanted(_dtype(place)) and instruction.op in ASSIGNMENTS:
                    flows[instruction.args[-1]].append(place)
                if is_wanted(_dtype(place)) and instruction.op in READS:
                    flows[place].append(instruction)
            elif instruction.type is not None and instruction.op is not Op.LOCATE and is_wanted(_dtype(instruction)):
                has_rules = _dtype(instruction).is_float and (instruction.op is Op.TILE_MAP or rules_of(instruction))
                for k, arg in enumerate(instruction.args):
                    if is_wanted(_dtype(arg)) and (not has_rules or partial_of(instruction, k)):
                        flows[arg].append(instruction)
        return flows

    def _refuse_bits(self, varied: set[Any], useful: set[Any]) -> None:
        """A float that is rebuilt from its bits would seem to be flat."""
        casts = [
            i
            for i in self.used
            if not varied.isdisjoint(i.args)
            and any(each.op in _TO_BITS for each in (instructions(i.detail.body) if i.op is Op.TILE_MAP else [i]))
        ]
        integers = self._flows(lambda dtype: dtype.is_integer) if casts else {}
        remade = {arg for i in self.used if i in useful and i.place is None for arg in i.args if _dtype(arg).is_integer}
        if not remade.isdisjoint(reached(integers, casts)):
            first = next(cast for cast in casts if not remade.isdisjoint(reached(integers, [cast])))
            refuse(first, "its result is computed from the bits of this float", "Use float arithmetic.")

    def _mark(self, block: Block) -> bool:
        for statement in block:
            if not isinstance(statement, Instruction):
                is_on_path = any([self._mark(inner) for inner in blocks_of(statement)])  # noqa: C419 - all are marked
            elif statement.op in ASSIGNMENTS:
                is_idle = atomic_of(statement) == "add" and self.active.isdisjoint((statement, statement.args[-1]))
                is_on_path = statement.place in self.active and not is_idle
            else:
                is_on_path = statement in self.active
            if is_on_path:
                self.reversed.add(statement)
        return not self.reversed.isdisjoint(block)

    def _require_rule(self, instruction: Instruction) -> None:
        refuse_cooperation(instruction)
        if instruction.op in ASSIGNMENTS and atomic_of(instruction) not in (None, "add"):
            refuse(instruction, f"of the atomics only sums have one, and this is `atomic_{atomic_of(instruction)}`")
        if instruction.op is Op.ATOMIC and instruction in self.active:
            refuse_order(instruction)
        if instruction.op is Op.BITCAST:
            refuse(instruction, "its result is computed from the bits of this float", "Use float arithmetic.")
        if instruction.op is Op.TILE_SCAN and instruction.detail[0] != "sum":
            refuse(instruction, "it has a cumulative product", "Take the cumulative sum of logarithms.")


def refuse_order(atomic: Instruction) -> NoReturn:
    refuse(
        atomic,
        "it uses what this atomic found or left, which depends on the order of the units",
        "Do that in an earlier launch.",
    )

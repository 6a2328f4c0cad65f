"""Decides which ops share a kernel, and which values get memory.

From the results backward, an op joins the first kernel that reads it, if that kernel can compute it where it is
needed. Later readers then find it in memory.
"""

from __future__ import annotations

import enum
import functools
import math
from collections import defaultdict
from dataclasses import dataclass, field, replace

from cubepy.backends.driver import Limits
from cubepy.kernels import rows
from cubepy.kernels.heuristics.reductions import longest_row
from cubepy.kernels.layout import Layout, merge_axes
from cubepy.runtime.sizes.symbols import highest, lowest, planning, varies
from cubepy.tensors.graph import RESULT, Elementwise, Launching, Reducing, Updating, WithEpilogue
from cubepy.tensors.schedule.lowering import GIVEN, Input, Op

_MAX_FUSED = 48  # ops in one kernel, which bounds the time that compiling it takes
RESERVED_BUFFERS = 2  # for reports, and for scalars that do not fit the push constants


class Stage(enum.Enum):
    """Where in a kernel an op is computed."""

    ELEMENT = "for each element of the result, or of the rows"
    ROW = "once for each row"
    BEFORE = "for each element that the anchor reduces, or writes in its base"


@dataclass(eq=False)
class Group:
    """The ops of one kernel. It has an anchor, or a row length, or neither."""

    order: int
    stages: dict[Op, Stage] = field(default_factory=dict)  # the last op first
    stored: list[Op] = field(default_factory=list)
    anchor: Op | None = None  # the op whose own kernel does the work
    length: int | None = None
    twin: Op | None = None  # a second product of the anchor's one row, which the same kernel makes
    prologue: Group | None = None  # it computes the one row that is the anchor's first input

    @property
    def anchors(self) -> list[Op]:
        return [op for op in (self.anchor, self.twin) if op]

    @functools.cached_property
    def inputs(self) -> list[Op]:
        """What it reads from memory, once it is complete."""
        members = self.members
        sources = (source.op for op in members for source in op.inputs)
        return list(dict.fromkeys(op for op in sources if op not in members and not op.is_generated))

    @property
    def members(self) -> dict[Op, None]:
        """Each after its inputs."""
        return (self.prologue.members if self.prologue else {}) | dict.fromkeys(reversed(self.stages))

    @property
    def outputs(self) -> list[Op]:
        return self.prologue.stored + self.stored if self.prologue else self.stored

    def stage_of_inputs(self, op: Op) -> Stage | None:
        """None if the op reads memory itself."""
        if isinstance(op.primitive, Launching):
            return None
        if isinstance(op.primitive, Reducing):
            return Stage.BEFORE if op is self.anchor else Stage.ELEMENT
        return self.stages[op]

    def buffers(self) -> int:
        reads = {
            (source.op, source.layout, self.stage_of_inputs(op) or position)
            for op in self.stages
            for position, source in enumerate(op.inputs)
            if source.op not in self.stages and not source.op.is_generated
        }
        return len(reads) + len(self.stored)


def _spread(source: Input) -> int | None:
    """How many times in a row each of the op's elements is read, if that is all that the layout does."""
    size = math.prod(source.layout.shape)
    if not size or size % source.op.size:
        return None
    length = size // source.op.size
    return length if merge_axes([source.layout]) == merge_axes([Layout((source.op.size, length), (1, 0))]) else None


def group(ops: list[Op], limits: Limits, fuses: bool) -> tuple[list[Group], set[Op]]:
    """The groups, in the order in which they run; and the ops that stay unstored, and may be computed again."""
    readers: dict[Op, list[tuple[Op, Input]]] = defaultdict(list)
    homes: dict[Op, Group] = {}
    awaited: set[Op] = set()
    for order, op in reversed(list(enumerate(ops))):
        if op.primitive is GIVEN or op.is_generated:
            continue
        if op.primitive is RESULT:  # its op's kernel stores it
            producer = op.inputs[0].op
            homes[op] = homes.setdefault(producer, Group(order, anchor=producer))
            homes[op].order, homes[op].stages[op] = order, Stage.ELEMENT  # before a copy of any of its results
            homes[op].stored.append(op)
            continue
        if op in homes:
            homes[op].stages[op] = Stage.ELEMENT
        else:
            is_awaited = op.is_held or any(reader in awaited for reader, _ in readers[op])
            homes[op] = _home(order, op, readers[op] if fuses and not op.is_ahead else [], homes, is_awaited, limits)
            if is_awaited and op not in homes[op].stored:
                awaited.add(op)
        for source in op.inputs:
            readers[source.op].append((op, source))
    groups = sorted(set(homes.values()), key=lambda home: home.order)
    absorbed = {home for home in groups if fuses and home.length and _fuse_into_gemv(home, readers, homes, limits)}
    return [home for home in groups if home not in absorbed], awaited


def _home(
    order: int, op: Op, readers: list[tuple[Op, Input]], homes: dict[Op, Group], is_awaited: bool, limits: Limits
) -> Group:
    """The group of the op's first reader if it can join that, or else a new one."""
    if not readers:
        return _alone(order, op, limits)
    first = min((homes[reader] for reader, _ in readers), key=lambda home: home.order)
    reads = [(reader, source) for reader, source in readers if homes[reader] is first]
    # A loop that carries a pending value would otherwise compile a longer kernel in each step.
    is_carried = op.is_recomputed and not all(reader.is_recomputed for reader, _ in readers)
    is_costly = is_carried or not (isinstance(op.primitive, Elementwise) and op.primitive.is_total)
    stored = op.is_root or (is_awaited and is_costly) or len(reads) < len(readers)
    if (grown := _joined(first, op, reads, stored, limits)) is None:
        return _alone(order, op, limits)
    vars(first).update(vars(grown))
    return first


def _fuse_into_gemv(
    prologue: Group, readers: dict[Op, list[tuple[Op, Input]]], homes: dict[Op, Group], limits: Limits
) -> bool:
    """Has the matmuls that read a single row compute it themselves, if the first kernel to need any of it is one."""
    later = {homes[reader] for op in prologue.stored for reader, _ in readers[op]} - {prologue}
    in_turn = sorted(later, key=lambda home: home.order)
    takers = [home for home in in_turn if _gemv_can_take(prologue, home, limits)]
    if not takers or takers[0] is not in_turn[0]:
        return False
    for home in takers:
        home.prologue = prologue if home is takers[0] else replace(prologue, stored=[])
    return True


def _gemv_can_take(prologue: Group, home: Group, limits: Limits) -> bool:
    if home.anchor is None or not _fuses_row(home.anchor, max(op.dtype.size for op in prologue.stages), limits):
        return False
    row = home.anchor.inputs[0]
    reads = [source for op in home.stages for source in op.inputs if source.op in prologue.stages]
    return (
        reads == [product.inputs[0] for product in home.anchors]
        and row.is_whole
        and not row.op.is_constant
        and row.layout.shape == (1, prologue.length)
        and prologue.stages[row.op] is Stage.ELEMENT
        and _fits(limits, prologue, home)
    )


def _fuses_row(product: Op, widest: int, limits: Limits) -> bool:
    """Whether it has one row, which its kernel could make from values of up to `widest` bytes."""
    if not isinstance(product.primitive, WithEpilogue) or product.primitive.fuses_row is None:
        return False
    (row, weights), packed = product.inputs[:2], product.packed
    size = math.prod(row.layout.shape)
    if varies(size) or row.layout.shape != (1, size) or (packed and packed.is_transposed):
        return False
    layout = Layout.dense((packed.rows, size)).permuted((1, 0)) if packed else weights.layout
    return not varies(math.prod(layout.shape)) and product.primitive.fuses_row(
        layout, packed is not None, row.op.dtype, widest, limits
    )


def _can_pair(home: Group, op: Op, limits: Limits) -> bool:
    """Two products of one row with weights of one kind, as in a gated layer, share a kernel and its epilogue."""

    def kind(product: Op) -> tuple[object, ...]:
        weights = [(source.layout, source.op.dtype) for source in product.inputs[1:]]
        return product.primitive, product.dtype, product.packed, product.inputs[0][:2], weights

    if home.anchor is None or home.twin or op.is_constant or not _fuses_row(op, op.inputs[0].op.dtype.size, limits):
        return False
    return bool(_fuses_row(home.anchor, op.inputs[0].op.dtype.size, limits) and kind(op) == kind(home.anchor))


def _fits(limits: Limits, *groups: Group) -> bool:
    """Whether one kernel can hold them. Variable sizes take a buffer too."""
    buffers = sum(each.buffers() for each in groups) + RESERVED_BUFFERS + (planning.get() is not None)
    return sum(len(each.stages) for each in groups) <= _MAX_FUSED and buffers <= limits.max_buffers


def _row_length(op: Op, limits: Limits) -> int | None:
    """That of a reduction whose rows fit in the registers of a group reduction."""
    if isinstance(op.primitive, Reducing):
        blocks, length, columns = op.settings
        if blocks and columns == 1 and lowest(length) and 1 < highest(length) <= longest_row(limits):
            return length  # type: ignore[no-any-return]
    return None


def _alone(order: int, op: Op, limits: Limits) -> Group:
    length = _row_length(op, limits)
    anchor = None if length or isinstance(op.primitive, Elementwise) else op
    return Group(order, {op: Stage.ROW if length else Stage.ELEMENT}, [op], anchor, length)


def _can_feed(op: Op, update: Op) -> bool:
    """An update's kernel writes its base in place, so it must not read that too."""
    is_apart = update.inputs[0].op not in (op, *(source.op for source in op.inputs))
    return is_apart and isinstance(op.primitive, Elementwise) and op.primitive.is_total


def _joined(home: Group, op: Op, reads: list[tuple[Op, Input]], stored: bool, limits: Limits) -> Group | None:
    """What `home` would be with the op in it."""
    if home.anchor and isinstance(home.anchor.primitive, Updating) and not _can_feed(op, home.anchor):
        return None
    grown = Group(home.order, dict(home.stages), home.stored + [op] * stored, home.anchor, home.length, home.twin)
    wanted = set()
    for reader, source in reads:
        stage = Stage.BEFORE if isinstance(reader.primitive, Updating) else home.stage_of_inputs(reader)
        if not source.is_whole:
            length = None if op.is_constant and not reader.is_constant else _spread(source)
            if stage is not Stage.ELEMENT or home.anchor or not lowest(length) or grown.length not in (None, length):
                return None
            stage, grown.length = Stage.ROW, length
        wanted.add(stage)
    stage = wanted.pop()
    is_too_long = highest(grown.length or 0) > longest_row(limits)
    if wanted or stage is None or (stage is Stage.BEFORE and stored) or is_too_long:
        return None

    is_plain = grown.anchor is None and grown.length is None
    if (length := _row_length(op, limits)) is not None:
        if is_plain:  # all so far turns out to be done once for each row
            grown.stages, grown.length, stage = dict.fromkeys(grown.stages, Stage.ROW), length, Stage.ROW
        reductions = sum(isinstance(member.primitive, Reducing) for member in grown.stages)
        if stage is not Stage.ROW or grown.length != length or reductions >= rows.MAX_REDUCTIONS:
            return None
    elif isinstance(op.primitive, WithEpilogue) and _can_pair(grown, op, limits):
        grown.twin = op
    elif not isinstance(op.primitive, Elementwise):
        if not is_plain or not isinstance(op.primitive, Reducing | WithEpilogue):
            return None
        grown.anchor = op
    elif grown.length and not op.primitive.is_total:  # spare units would repeat its prints
        return None
    if grown.length and any(isinstance(m.primitive, Elementwise) and not m.primitive.is_total for m in grown.stages):
        return None
    grown.stages[op] = stage
    return grown if _fits(limits, grown) else None

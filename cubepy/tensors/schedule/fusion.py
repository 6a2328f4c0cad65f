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
from cubepy.kernels.layout import Layout, merge_axes
from cubepy.tensors.graph import Elementwise, Launching, Reducing, WithEpilogue
from cubepy.tensors.schedule.lowering import Input, Op

_MAX_FUSED = 48  # ops in one kernel, which bounds the time that compiling it takes
RESERVED_BUFFERS = 2  # for reports, and for scalars that do not fit the push constants


class Stage(enum.Enum):
    """Where in a kernel an op is computed."""

    ELEMENT = "for each element of the result, or of the rows"
    ROW = "once for each row"
    BEFORE = "for each element that the anchor reduces"


@dataclass(eq=False)
class Group:
    """The ops of one kernel. It has an anchor, or a row length, or neither."""

    order: int
    stages: dict[Op, Stage] = field(default_factory=dict)  # the last op first
    stored: list[Op] = field(default_factory=list)
    anchor: Op | None = None  # the op whose own kernel does the work
    length: int | None = None
    feeder: Group | None = None  # whose one row is the anchor's first input, and which this kernel does first

    @functools.cached_property
    def inputs(self) -> list[Op]:
        """What it reads from memory, once it is complete."""
        members = self.members
        sources = (source.op for op in members for source in op.inputs)
        return list(dict.fromkeys(op for op in sources if op not in members and not op.is_generated))

    @property
    def members(self) -> dict[Op, None]:
        """Each after its inputs."""
        return (self.feeder.members if self.feeder else {}) | dict.fromkeys(reversed(self.stages))

    @property
    def outputs(self) -> list[Op]:
        return self.feeder.stored + self.stored if self.feeder else self.stored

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


def group(ops: list[Op], limits: Limits, fuses: bool) -> list[Group]:
    """In the order in which they run."""
    readers: dict[Op, list[tuple[Op, Input]]] = defaultdict(list)
    homes: dict[Op, Group] = {}
    # Ops that may be asked for again, or that something unstored would then compute again.
    awaited: set[Op] = set()
    for order, op in reversed(list(enumerate(ops))):
        if op.primitive is None or op.is_generated:
            continue
        first = min((homes[reader] for reader, _ in readers[op]), key=lambda home: home.order, default=None)
        is_awaited = op.is_held or any(reader in awaited for reader, _ in readers[op])
        is_costly = not (isinstance(op.primitive, Elementwise) and op.primitive.is_total)
        stored = op.is_root or (is_awaited and is_costly) or any(homes[r] is not first for r, _ in readers[op])
        reads = [(reader, source) for reader, source in readers[op] if homes[reader] is first]
        home = _joined(first, op, reads, stored, limits) if fuses and first else None
        if first and home:
            vars(first).update(vars(home))
        homes[op] = first if first and home else _alone(order, op, limits)
        if is_awaited and op not in homes[op].stored:
            awaited.add(op)
        for source in op.inputs:
            readers[source.op].append((op, source))
    groups = sorted(set(homes.values()), key=lambda home: home.order)
    fed = {home for home in groups if fuses and home.length and _feed(home, readers, homes, limits)}
    return [home for home in groups if home not in fed]


def _feed(feeder: Group, readers: dict[Op, list[tuple[Op, Input]]], homes: dict[Op, Group], limits: Limits) -> bool:
    """Has the products that read a single row make it themselves, if the first kernel to need any of it is one."""
    later = {homes[reader] for op in feeder.stored for reader, _ in readers[op]} - {feeder}
    in_turn = sorted(later, key=lambda home: home.order)
    takers = [home for home in in_turn if _may_feed(feeder, home, limits)]
    if not takers or takers[0] is not in_turn[0]:
        return False
    for home in takers:
        home.feeder = feeder if home is takers[0] else replace(feeder, stored=[])
    return True


def _may_feed(feeder: Group, home: Group, limits: Limits) -> bool:
    anchor = home.anchor
    if anchor is None or not isinstance(anchor.primitive, WithEpilogue) or anchor.primitive.takes_row is None:
        return False
    row, weights = anchor.inputs[:2]
    reads = [source for op in home.stages for source in op.inputs if source.op in feeder.stages]
    if reads != [row] or not row.is_whole or row.op.is_steady or row.layout.shape != (1, feeder.length):
        return False
    layout = Layout.dense((anchor.packed.rows, row.op.size)).permuted((1, 0)) if anchor.packed else weights.layout
    widest = max(op.dtype.size for op in feeder.stages)
    return (
        feeder.stages[row.op] is Stage.ELEMENT
        and anchor.primitive.takes_row(layout, row.op.dtype, widest, limits)
        and _fits(limits, feeder, home)
    )


def _fits(limits: Limits, *groups: Group) -> bool:
    """Whether one kernel can hold them."""
    buffers = sum(each.buffers() for each in groups)
    return sum(len(each.stages) for each in groups) <= _MAX_FUSED and buffers <= limits.max_buffers - RESERVED_BUFFERS


def _row_length(op: Op, limits: Limits) -> int | None:
    """That of a reduction whose rows fit in a team's registers."""
    if isinstance(op.primitive, Reducing):
        blocks, length, columns = op.settings
        if blocks and columns == 1 and 1 < length <= rows.longest_row(limits):
            return int(length)
    return None


def _alone(order: int, op: Op, limits: Limits) -> Group:
    length = _row_length(op, limits)
    anchor = None if length or isinstance(op.primitive, Elementwise) else op
    return Group(order, {op: Stage.ROW if length else Stage.ELEMENT}, [op], anchor, length)


def _joined(home: Group, op: Op, reads: list[tuple[Op, Input]], stored: bool, limits: Limits) -> Group | None:
    """What `home` would be with the op in it."""
    grown = Group(home.order, dict(home.stages), home.stored + [op] * stored, home.anchor, home.length)
    wanted = set()
    for reader, source in reads:
        stage = home.stage_of_inputs(reader)
        if not source.is_whole:
            length = None if op.is_steady and not reader.is_steady else _spread(source)
            if stage is not Stage.ELEMENT or home.anchor or not length or grown.length not in (None, length):
                return None
            stage, grown.length = Stage.ROW, length
        wanted.add(stage)
    stage = wanted.pop()
    if wanted or stage is None or (stage is Stage.BEFORE and stored) or (grown.length or 0) > rows.longest_row(limits):
        return None

    is_plain = grown.anchor is None and grown.length is None
    if (length := _row_length(op, limits)) is not None:
        if is_plain:  # all so far turns out to be done once for each row
            grown.stages, grown.length, stage = dict.fromkeys(grown.stages, Stage.ROW), length, Stage.ROW
        reductions = sum(isinstance(member.primitive, Reducing) for member in grown.stages)
        if stage is not Stage.ROW or grown.length != length or reductions >= rows.MAX_REDUCTIONS:
            return None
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

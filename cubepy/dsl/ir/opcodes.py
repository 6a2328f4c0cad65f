"""The instruction set. Arithmetic is on scalars only: GPUs are scalar machines, so a vector is
just a unit of memory traffic, built by `CONSTRUCT` and read by `EXTRACT`."""

from __future__ import annotations

import enum


class Op(enum.Enum):
    # Arithmetic that every target has. Integers wrap.
    ADD = "add"
    SUB = "sub"
    MUL = "mul"
    DIV = "div"  # floats only
    NEG = "neg"
    FMA = "fma"
    MIN = "min"  # with a NaN, targets give either operand
    MAX = "max"
    AND = "and"
    OR = "or"
    XOR = "xor"
    NOT = "not"
    EQ = "eq"
    NE = "ne"
    LT = "lt"
    LE = "le"
    GT = "gt"
    GE = "ge"
    SELECT = "select"  # condition, if true, if false
    BITCAST = "bitcast"
    CONSTRUCT = "construct"
    EXTRACT = "extract"  # detail: the lane

    # Arithmetic with the language's meaning. Passes build it from the two groups around it.
    FLOOR_DIV = "floor_div"
    MOD = "mod"
    POW = "pow"
    SHL = "shl"
    SHR = "shr"
    CONVERT = "convert"
    MATH = "math"  # detail: a name in `semantics.MATH`

    # What hardware does, defined only for the operands that the passes give it.
    QUOTIENT = "quotient"  # unsigned, by anything but zero
    SHIFT_LEFT = "shift_left"  # by less than the width
    SHIFT_RIGHT = "shift_right"
    CAST = "cast"  # between numbers, a float being within the integer's range
    NATIVE = "native"  # detail: a name in `semantics.NATIVE`
    FROM_BITS = "from_bits"  # the narrow scalar in the low bits of a u32
    TO_BITS = "to_bits"

    # Values with a gradient of their own. To all but `dsl.derivative` they only pass their operands on.
    STRAIGHT_THROUGH = "straight_through"  # a value, and the surrogate whose gradient it takes
    FACTORS = "factors"  # the entries of a matrix, then of its U, S and Vh, which it gives as lanes; detail: its size

    # Inputs.
    PARAMETER = "parameter"  # detail: its index among the launch's scalars
    POSITION = "position"  # detail: a name such as UNIT_POS

    # Memory. An index counts in values of the type accessed; an extra one picks a vector's lane.
    GET = "get"
    SET = "set"
    LOCATE = "locate"  # index, length, index, length, ... to a flat index; detail: a `Check`
    LOAD = "load"  # index[, lane]
    STORE = "store"  # index[, lane], value
    ATOMIC = "atomic"  # index, [expected,] value; detail: a name in `ATOMICS`
    BARRIER = "barrier"  # detail: whether it orders buffers as well as shared memory

    # Planes.
    PLANE_REDUCE = "plane_reduce"  # detail: sum, product, min, max, all or any
    PLANE_SCAN = "plane_scan"  # detail: inclusive_ or exclusive_, then sum or product
    PLANE_SHUFFLE = "plane_shuffle"  # value, lane
    PLANE_BALLOT = "plane_ballot"

    # Fragments. Offsets and strides count in the memory's elements.
    FRAGMENT_FILL = "fragment_fill"
    FRAGMENT_CONVERT = "fragment_convert"
    FRAGMENT_LOAD = "fragment_load"  # offset, stride; detail: whether it is column-major
    FRAGMENT_STORE = "fragment_store"  # offset, stride, value; the same detail
    FRAGMENT_EXTRACT = "fragment_extract"  # detail: which of the unit's own elements
    FRAGMENT_CONSTRUCT = "fragment_construct"  # the unit's own elements
    FRAGMENT_MMA = "fragment_mma"  # a, b, sum

    # Tiles, which `ir.tiles` describes. They are lowered before any other pass runs.
    TILE_MAP = "tile_map"  # tiles that broadcast, and scalars; detail: a `Formula`
    TILE_RANGE = "tile_range"  # a row of 0, 1, 2, ...
    TILE_TRANSPOSE = "tile_transpose"
    TILE_REDUCE = "tile_reduce"  # tile, length; detail: sum, product, min or max, and the axis
    TILE_SCAN = "tile_scan"  # the same
    TILE_MATMUL = "tile_matmul"  # a, b, depth[, sum]
    TILE_ITEM = "tile_item"  # the scalar in a tile of one element
    TILE_IS_LAST = "tile_is_last"  # tile, rows, columns: whether no later element is equal
    TILE_LOAD = "tile_load"  # offset, two strides, rows, columns; detail: an `Access`
    TILE_STORE = "tile_store"  # the same, and the tile
    TILE_GATHER = "tile_gather"  # positions, rows, columns
    TILE_SCATTER = "tile_scatter"  # the same, and the tile; detail: an atomic or None. Skips negative positions.
    TILE_TAKE = "tile_take"  # as a gather, but each element is exchanged for zero, atomically
    TILE_CHECK = "tile_check"  # indices, rows, columns, the length that they index; detail: a `Site`

    # A message for the host; detail: its `Site`.
    REPORT = "report"

    __hash__ = object.__hash__  # Enum's own is written in Python, and ops key the hottest tables


def _span(first: Op, last: Op) -> frozenset[Op]:
    members = list(Op)
    return frozenset(members[members.index(first) : members.index(last) + 1])


ATOMICS = ("add", "min", "max", "and", "or", "xor", "exchange", "compare_exchange", "load")
COMPARISONS = _span(Op.EQ, Op.GE)
ARITHMETIC = _span(Op.ADD, Op.TO_BITS)
PLANE_OPS = _span(Op.PLANE_REDUCE, Op.PLANE_BALLOT)
FRAGMENT_OPS = _span(Op.FRAGMENT_FILL, Op.FRAGMENT_MMA)
TILE_OPS = _span(Op.TILE_MAP, Op.TILE_CHECK)

# These depend on their operands alone, so they can be shared and moved.
PURE = ARITHMETIC | {Op.PARAMETER, Op.POSITION}
WRITES = frozenset({Op.STORE, Op.ATOMIC, Op.FRAGMENT_STORE, Op.TILE_STORE, Op.TILE_SCATTER, Op.TILE_TAKE})
EFFECTS = WRITES | {Op.SET, Op.BARRIER, Op.REPORT, Op.TILE_CHECK}

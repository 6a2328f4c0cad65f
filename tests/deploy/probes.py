"""Bundles that are put together by hand, so that a test knows each of their buffers and expressions."""

import functools
import operator
import tempfile
from pathlib import Path

import numpy as np

import cubepy as cb
from cubepy import Array, i32
from cubepy.deploy import bundle as bundles
from cubepy.deploy.format.contents import Buffer, Entry, Kind, Port, Variant
from cubepy.dsl.types import I8, I32, U32
from cubepy.runtime.sizes.dims import Dim
from cubepy.runtime.sizes.expressions import Expression, Operation
from cubepy.runtime.sizes.table import Table

CAPACITY = 2048
START = np.pad(np.int32([5, -6, 7]), (0, CAPACITY - 3))
RANDOM, WEIGHT = np.arange(1, 7, dtype=np.uint32), np.int32([9, 8, 0])
_FAULTS, _X, _Y, _SIZES, _STATE, _RANDOM, _WEIGHT = range(7)
_BUFFERS = (
    *map(Buffer, (256, 4 * CAPACITY, 256, 256)),
    Buffer(4 * CAPACITY, Kind.STATE, START[:3].tobytes()),
    Buffer(256, Kind.RANDOM, RANDOM.tobytes()),
    Buffer(256, Kind.WEIGHT, WEIGHT[:2].tobytes()),
)

# A formula is a number, the name of a dim, or an operation and its operands.
_OPERATIONS = {
    "+": (Operation.ADD, operator.add),
    "*": (Operation.MULTIPLY, operator.mul),
    "//": (Operation.FLOOR_DIVIDE, operator.floordiv),
    "min": (Operation.MIN, min),
    "max": (Operation.MAX, max),
    "<": (Operation.LESS, operator.lt),
    "bits": (Operation.BIT_LENGTH, int.bit_length),
    "2**": (Operation.POWER_OF_TWO, lambda power: 2**power),
}
_LEAST, _MOST = -(2**63), 2**63 - 1
# For n = 2, these come as near to the limits as they may, and those of UNDEFINED just pass them.
SOUND = (
    *(("+", "n", _MOST - 2), ("+", ("*", "n", -1), _LEAST + 2), ("*", "n", 2**62 - 1), ("*", "n", -(2**62))),
    *(("*", -1, _LEAST + 1), ("*", -(2**62), "n"), ("*", 0, _LEAST), ("*", 3**20, 3**19)),
    *(("//", each, "n") for each in (-7, -6, 7, _LEAST, _MOST)),
    *(("//", _MOST, 2**33 + 1), ("min", -1, "n"), ("max", -1, "n"), ("min", 2**32 + 1, 5), ("max", 2**32 + 1, 5)),
    *(("<", "n", 2), ("<", -1, "n"), ("<", _MOST - 1, _MOST), ("bits", 0), ("bits", "n"), ("bits", _MOST)),
    *(("2**", 0), ("2**", 31), ("//", ("2**", 62), 2**40)),
)
UNDEFINED = (
    *((each, "a size overflows") for each in (("+", "n", _MOST - 1), ("+", -1, _LEAST), ("*", "n", 2**62))),
    *((each, "a size overflows") for each in (("*", -1, _LEAST), ("*", "n", -(2**62) - 1), ("*", _LEAST, "n"))),
    *((each, "divided by a number that is not positive") for each in (("//", "n", 0), ("//", _LEAST, -1))),
    *((each, "an operand is out of range") for each in (("bits", -1), ("2**", -1), ("2**", 63))),
)


def value_of(formula, n):
    if not isinstance(formula, tuple):
        return n if formula == "n" else formula
    return _OPERATIONS[formula[0]][1](*(value_of(each, n) for each in formula[1:]))


def _variant(dims, inputs=(), outputs=(), steps=(), words=(), guards=()):
    """A port is a name, a dtype, a buffer and formulas. A step is the formulas of its cubes and its work."""

    def number(formula):
        if isinstance(formula, tuple):
            return table.add(_OPERATIONS[formula[0]][0], *map(number, formula[1:]))
        is_dim = isinstance(formula, str)
        return table.add(Operation.DIM, dims.index(formula)) if is_dim else table.number(formula)

    def ports(listed):
        return tuple(Port(name, dtype, buffer, tuple(map(number, shape))) for name, dtype, buffer, *shape in listed)

    table = Table()
    step = _exported().entries[0].variants[0].steps[-1]._replace(buffers=(_X, _SIZES, _STATE, _FAULTS))
    parts = tuple(map(number, guards)), _SIZES, tuple(map(number, words)), ports(inputs), ports(outputs)
    steps = tuple(step._replace(cubes=number(cubes), work=number(work)) for cubes, work in steps)
    return Variant(table.expressions, *parts, steps)


@cb.kernel
def _add(x: Array[i32], sizes: Array[i32], state: Array[i32]) -> None:
    k = cb.CUBE_POS * 16 + cb.UNIT_POS
    if k < sizes[0]:
        assert x[k] != 7, "seven"
        state[k] += x[k]


@functools.cache
def _exported():
    """For its kernel, and the scalars of its step."""

    def model(x, sizes, state):
        _add[CAPACITY // 16, 16](x, sizes, state)
        return state

    with cb.device("cpu"), tempfile.TemporaryDirectory() as folder:
        example = tuple(np.zeros(size, np.int32) for size in (CAPACITY, 1, CAPACITY))
        cb.deploy.export(model, example, path := Path(folder, "add.cube"))
        return bundles.read(path)


def contents():
    """`add` adds `x` to the start of the state: once below 100 columns, and otherwise twice. `peek` shows buffers."""
    dims = Dim("rows", min=0, max=4), Dim("columns", min=2, max=501, multiple_of=2)
    count = "*", "rows", "columns"
    ports = [("x", I32, _X, "rows", "columns"), ("y", I8, _Y, "rows")], [("total", I32, _STATE, count)]
    step = ("//", ("+", count, 15), 16), count
    plans = tuple(
        _variant(["rows", "columns"], *ports, [step] * times, [count], guards)
        for times, guards in ((1, [("<", "columns", 100)]), (2, []))
    )
    return _exported()._replace(buffers=_BUFFERS, entries=(Entry("add", "dict", dims, plans), viewer(CAPACITY)))


def viewer(state_length):
    shown = ("state", I32, _STATE, state_length), ("random", U32, _RANDOM, len(RANDOM)), ("weight", I32, _WEIGHT, 3)
    return Entry("peek", "dict", (), (_variant([], outputs=shown),))


def calculator(name, formulas=(), axis=None, cubes=0, work=0, guards=()):
    """An entry that gives its size words, for the length `n` of its input."""
    ports = [("x", I32, _X, "n")], [("words", U32, _SIZES, axis or len(formulas))]
    steps = [(cubes, work)] * bool(cubes or work)
    return Entry(name, "dict", (Dim("n", max=8),), (_variant(["n"], *ports, steps, formulas, guards),))


def with_work(contents, work, repeats=1, cubes=None):
    """Only the first plan is left. `cubes` replaces those of some steps, by their numbers."""
    plan = contents.entries[0].variants[0]
    expressions = list(plan.expressions)

    def constant(value):
        expressions.append(Expression(Operation.CONSTANT, value))
        return len(expressions) - 1

    steps = [step._replace(work=constant(work)) for step in plan.steps]
    for k, count in (cubes or {}).items():
        steps[k] = steps[k]._replace(cubes=constant(count))
    plan = plan._replace(expressions=tuple(expressions), steps=tuple(steps) * repeats)
    return contents._replace(entries=(contents.entries[0]._replace(variants=(plan,)),))

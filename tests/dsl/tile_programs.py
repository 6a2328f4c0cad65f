"""Random tile kernels, and what CPython makes of the same text over NumPy arrays.

Every value stays a small whole number, NaN or infinite, so the two must agree exactly in any order of summation.
"""

import itertools
import types
import warnings
from typing import NamedTuple

import numpy as np
from hypothesis import strategies as st

import cubepy as cb
from tests.dsl import modules

SIZES = (1, 2, 3, 4, 5, 8, 8, 12, 16, 16, 20, 32, 40)
LARGEST = 16  # beyond which a value is folded back
SLICES = {
    ("m", "k"): "a[m, k]",
    ("k", "n"): "b[k, n]",
    ("m", "n"): "c[m, n]",
    ("n",): "c[-1, n]",
    ("m",): "a[m, 0]",
    ("k",): "b[k, -1]",
}
HEADER = """
@cb.func
def fold(x):
    return x - cb.floor(x * 0.125) * 8

@cb.func
def either(first, second, wants_first):
    if wants_first:
        return first.astype(f32)
    return second.astype(f32)

@cb.kernel
def kernel(a, b, c, ids, out, grid, sums):
    i, j = cb.index()
"""


class Value(NamedTuple):
    text: str
    axes: tuple[str, ...]
    bound: float


class Program(NamedTuple):
    source: str
    grid: tuple[int, int]
    arrays: dict[str, np.ndarray]

    def __repr__(self):
        shapes = {name: f"{array.dtype}{array.shape}" for name, array in self.arrays.items()}
        return f"{self.source}\n# over {self.grid}, with {shapes}"


class Writer:
    def __init__(self, chance, sizes):
        self.chance, self.sizes = chance, sizes
        self.lines, self.values, self.depth, self.count, self.outputs = [], [], 1, 0, 0

    def say(self, line):
        self.lines.append("    " * self.depth + line)

    def named(self, value):
        """As f32, and folded if it may be large."""
        self.count += 1
        text = f"({value.text}).astype(f32)"
        self.say(f"t{self.count} = {f'fold({text})' if value.bound > LARGEST else text}")
        self.values.append(Value(f"t{self.count}", value.axes, min(value.bound, LARGEST)))
        return self.values[-1]

    def leaf(self, axes):
        known = [value for value in self.values if value.axes == axes]
        if known and self.chance.random() < 0.6:
            return self.chance.choice(known)
        if axes in SLICES:
            return Value(SLICES[axes], axes, 4)
        if axes[::-1] in SLICES:
            return Value(SLICES[axes[::-1]] + ".T", axes, 4)
        return Value(f"({SLICES[axes[:1]]}[:, None] - {SLICES[axes[1:]]})", axes, 8)

    def operand(self, axes, levels):
        """Something that broadcasts to those axes."""
        kind = self.chance.choice(["whole", "whole", "number", "last", "first", "total"])
        if kind == "number":
            return Value(self.chance.choice(["2", "-1.0", "0", "(i - j)"]), (), 4)
        if kind == "total":
            whole = self.named(self.tile(axes, levels))
            return Value(f"fold({whole.text}.sum())", (), LARGEST)
        if kind == "whole" or len(axes) == 1:
            return self.tile(axes, levels)
        part = self.tile(axes[1:] if kind == "last" else axes[:1], levels)
        return part._replace(
            text=f"({part.text})" + ("[:, None]" if kind == "first" else self.chance.choice(["", "[None, :]"]))
        )

    def tile(self, axes, levels):
        if not levels:
            return self.leaf(axes)
        kinds = [self.arithmetic, self.arithmetic, self.choice, self.product, self.product, self.reduction, self.other]
        value = self.chance.choice(kinds)(axes, levels - 1)
        return self.named(value) if value.bound > LARGEST or self.chance.random() < 0.5 else value

    def arithmetic(self, axes, levels):
        left, right = self.chance.sample([self.tile(axes, levels), self.operand(axes, levels)], 2)
        form = self.chance.choice(["({} + {})", "({} - {})", "({} * {})", "cb.maximum({}, {})", "cb.minimum({}, {})"])
        return Value(form.format(left.text, right.text), axes, max(left.bound * right.bound, left.bound + right.bound))

    def choice(self, axes, levels):
        test, first, second = self.tile(axes, levels), self.leaf(axes), self.operand(axes, 0)
        condition = self.chance.choice(["{} > 0", "~({} <= 1)", "cb.isnan({})", "({0} > -2) & ({0} != 1)"]).format(
            test.text
        )
        return Value(f"cb.where({condition}, {first.text}, {second.text})", axes, LARGEST)

    def product(self, axes, levels):
        inner = self.chance.choice("mnk")
        shapes = [(axes[0], inner), (inner, *axes[1:])]
        if len(axes) == 1 and self.chance.random() < 0.5:
            shapes = [(inner,), (inner, axes[0])]
        left, right = (self.tile(shape, self.chance.choice([0, levels])) for shape in shapes)
        forms = [
            "cb.matmul({}, {}, dtype=f32)",
            "cb.matmul({}.astype(f16), {}.astype(f16), dtype=f32)",
            "({}.astype(f32) @ {})",
        ]
        text = self.chance.choice(forms).format(left.text, right.text)
        return Value(f"({self.leaf(axes).text} + {text})" if self.chance.random() < 0.3 else text, axes, np.inf)

    def reduction(self, axes, levels):
        name = self.chance.choice(["sum", "sum", "max", "min", "argmax", "argmin", "any", "all"])
        axis = self.chance.randrange(2)
        whole = self.named(
            self.tile(axes if len(axes) == 2 else (*axes, self.chance.choice("mnk"))[:: 2 * axis - 1], levels)
        ).text
        options = f"(axis={self.chance.choice([axis, axis - 2])}, keepdims={len(axes) == 2})"
        text = f"{whole}.{name}{options}.astype(f32)"
        if name[-3:] in ("max", "min") and self.chance.random() < 0.9:  # or an empty axis must be reported
            text = f"({text} if {whole}.shape[{axis}] else {whole}.sum{options})"
        return Value(f"({whole} - {text})" if len(axes) == 2 else text, axes, np.inf)

    def other(self, axes, levels):
        x, kind = self.tile(axes, levels), self.chance.randrange(7)
        if kind == 0:
            return Value(
                f"cb.cumulative_sum({x.text}.astype(f32), axis={self.chance.randrange(len(axes))})", axes, np.inf
            )
        if kind == 1:
            return Value(f"({x.text} + cb.arange({self.leaf(axes).text}.shape[-1]).astype(f32))", axes, np.inf)
        if kind == 2:
            return Value(f"either({x.text}, {self.leaf(axes).text}, (i + j) % 2 == 0)", axes, LARGEST)
        if kind == 3 and len(axes) == 2:
            return Value(f"{self.tile(axes[::-1], levels).text}.T", axes, LARGEST)
        if kind == 4:
            return Value(f"(cb.zeros({self.leaf(axes).text}.shape) - abs({x.text}))", axes, x.bound)
        gathers = {("m", "n"): "c[ids[m], n]", ("m", "k"): "a[ids[m], k]", ("m",): "c[ids[m], 0]"}
        return Value(f"({x.text} + {gathers.get(axes, '1')})", axes, x.bound + 4)

    def block(self, header, body):
        values, self.depth = list(self.values), self.depth + 1
        self.lines.append("    " * (self.depth - 1) + header)
        body()
        self.values, self.depth = values, self.depth - 1

    def loop(self):
        chance, size, axes = (
            self.chance,
            self.sizes["k"],
            self.chance.choice([("m", "n"), ("m", "n"), ("m",), ("n", "m")]),
        )
        self.count += 1
        name, outside = f"t{self.count}", self.values
        self.say(f"{name} = {chance.choice(['0.0', '0', '-cb.inf', f'{self.leaf(axes).text}.astype(f32)'])}")
        self.values = [value for value in outside if "k" not in value.axes]

        def body():
            self.say(f"k = slice(start, start + {size})")
            if chance.random() < 0.2:
                self.block(f"if start == {size} * j:", lambda: self.say(chance.choice(["continue", "break"])))
            term = self.named(self.tile(axes, 2)).text
            forms = ["{0} += {1}", "{0} = cb.maximum({0}, {1})", "{0} = fold({0} * 2 + {1})"]
            if axes == ("m", "n"):
                forms += ["{0} += cb.matmul(a[m, k], b[k, n], dtype=f32)"] * 3
            self.say(chance.choice(forms).format(name, term))

        self.block(f"for start in range(0, a.shape[1], {size}):", body)
        self.say(f"k = slice(0, {size})")
        self.values = [value for value in outside if "k" not in value.axes]
        self.output(self.named(Value(f"{name} + {SLICES.get(axes, 'c[m, n].T')}", axes, np.inf)))

    def output(self, value):
        place = f"i, j, {self.outputs}, " + "0, " * (len(value.axes) == 1)
        name = self.named(value).text
        self.say(f"out[{place}{', '.join(f':{name}.shape[{k}]' for k in range(len(value.axes)))}] = {name}")
        self.outputs += 1

    def rewrite(self):
        """Other units read what this one wrote, and a view sees the write."""
        self.say("view = grid[m, n]")
        self.say(f"grid[m, n] {self.chance.choice(['=', '+='])} {self.operand(('m', 'n'), 1).text}")
        self.output(Value(self.chance.choice(["view.T", "grid[m, n].T.copy()"]), ("n", "m"), np.inf))

    def scatter(self):
        value = self.named(self.tile(("m", "n"), 1)).text
        index = self.chance.choice(["m", "ids[m]"])
        if self.chance.random() < 0.6:
            self.say(f"cb.atomic_add(sums, ({index}, n), {value})")
        else:
            self.say(f"out[i, j, {self.outputs}, ids[m] % 5, : {value}.shape[1]] = {value}")
            self.outputs += 1

    def statement(self):
        axes = tuple(self.chance.choices("mnk", k=self.chance.choice([1, 2, 2, 2])))
        kind = self.chance.choice(["plain", "plain", "plain", "loop", "loop", "branch", "rewrite", "scatter"])
        if kind == "plain":
            self.output(self.tile(axes, 2))
        elif kind == "branch":
            self.block(f"if {self.named(self.leaf(axes)).text}.sum() > 0:", lambda: self.output(self.tile(axes, 1)))
        else:
            getattr(self, kind)()


@st.composite
def programs(draw):
    chance = draw(st.randoms(use_true_random=True))
    sizes = {axis: chance.choice(SIZES) for axis in "mnk"}
    lengths = {axis: max(1, chance.choice([size, 2 * size, size + 1, size - 1, 8, 24])) for axis, size in sizes.items()}
    grid = tuple(min(3, -(-lengths[axis] // sizes[axis]) + (chance.random() < 0.2)) for axis in "mn")
    writer = Writer(chance, sizes)
    writer.say("m, n = slice(i * {m}, (i + 1) * {m}), slice(j * {n}, j * {n} + {n})".format(**sizes))
    writer.say(
        chance.choice(
            ["k = slice({0})", "k = slice(-{0}, None)", "k = slice(j - 1, j - 1 + {0})", "k = slice(1, 2 * {0}, 2)"]
        ).format(sizes["k"])
    )
    for _ in range(draw(st.integers(1, 3))):
        writer.statement()

    rng, dtype = np.random.default_rng(chance.getrandbits(32)), chance.choice([np.float32, np.float16])

    def filled(axes):
        shape = [lengths[axis] if chance.random() < 0.97 else chance.choice([1, lengths[axis] + 1]) for axis in axes]
        values = rng.integers(-4, 5, shape).astype(dtype)
        if chance.random() < 0.3:
            values.flat[rng.integers(values.size)] = chance.choice([np.nan, np.inf, -np.inf])
        return values

    rows, columns, side = lengths["m"], lengths["n"], max(8, *sizes.values())
    arrays = {"a": filled("mk"), "b": filled("kn"), "c": filled("mn")}
    arrays["ids"] = rng.integers(-rows, rows + (chance.random() < 0.1), rows).astype(np.int32)
    arrays["out"] = np.full((*grid, max(1, writer.outputs), side, side), 99, np.float32)
    arrays |= {"grid": np.ones((rows, columns), np.float32), "sums": np.zeros((rows, columns), np.float32)}
    return Program(HEADER + "\n".join(writer.lines) + "\n", grid, arrays)


def compiled(source):
    return modules.run_cell(source, {"cb": cb, "f16": cb.f16, "f32": cb.f32})["kernel"]


def run_in_numpy(source, grid, *arguments):
    """With NumPy's own functions in the place of cubepy's."""
    own = types.SimpleNamespace(
        **{name: getattr(np, name) for name in ("floor", "where", "isnan", "maximum", "minimum", "arange", "inf")},
        func=lambda function: function,
        kernel=lambda function: function,
        matmul=np.matmul,
        zeros=lambda shape, dtype=np.float32: np.zeros(shape, dtype),
        cumulative_sum=np.cumsum,
        atomic_add=np.add.at,
    )
    kernel = modules.run_cell(source, {"cb": own, "f16": np.float16, "f32": np.float32})["kernel"]
    with np.errstate(all="ignore"), warnings.catch_warnings(action="ignore"):
        for index in itertools.product(*map(range, grid)):
            own.index = lambda index=index: index if len(index) > 1 else index[0]
            kernel(*arguments)

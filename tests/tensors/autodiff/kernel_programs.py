"""Random kernels of floats, and the gradients that PyTorch gives for the same text, run as Python in float64."""

import itertools
import re
import types
from typing import NamedTuple

import numpy as np
from hypothesis import strategies as st

import cubepy as cb
from tests.dsl import modules

UNITS, WIDTH, TABLE = 3, 4, 5
HEADER = """
from typing import NamedTuple

class Pair(NamedTuple):
    first: f32
    second: f32

@cb.func
def turned(p, angle):
    return Pair(p.first * cb.cos(angle) - 0.5 * p.second, cb.sin(p.first + angle))

@cb.func
def search(value, limit):
    for step in range(4):
        if value > limit:
            return cb.tanh(value * limit)
        value = 0.5 * value + 0.37
    return value

@cb.kernel
def kernel(x, table, ids, scale: f32, row, sums):
    i = cb.index()
    a, b, c = x[i, 0], x[i, 1] * scale, row[i, 2]
    pair = Pair(b, x[i, 3])
    kept = cb.local(f32, 4)
"""
TILE_HEADER = """
@cb.kernel
def kernel(x, y, z, ids, scale: f32, out, sums):
    i = cb.index()
    m, n = slice(i * {0}, i * {0} + {0}), slice(0, {1})
    a, b, c = z[m, n] * scale, cb.sin(out[m, n]), z[m, n] * 0.5
"""


class Program(NamedTuple):
    source: str
    arrays: dict
    written: tuple[str, ...]
    tracked: list[str]
    weights: dict  # of the results that the loss uses
    launch: str
    size: int


class _Scalars:
    def __init__(self, random):
        self.random, self.counters, self.names = random, [], (f"k{n}" for n in itertools.count())
        self.statements = 0

    def pick(self, *options):
        """Each is text, or a function that makes it."""
        choice = self.random.choice(options)
        return choice() if callable(choice) else choice

    def column(self):
        return self.pick("0", "1", "2", "-1", "ids[i] % 4", *(f"{k} % 4" for k in self.counters * 3))

    def value(self, depth=2):
        def v():
            return self.value(depth - 1)

        if depth == 0 or self.random.random() < 0.2:
            arrays = (f"{name}{self.column()}]" for name in ("x[i, ", "row[i, ", "kept[", "x[i - 1, "))
            gathers = "table[ids[i]]", f"table[{self.column()}]", "x[ids[i] % 3, 1]"
            return self.pick(*"abc" * 3, "scale", "pair.first", "pair.second", *arrays, *gathers)
        return self.pick(
            lambda: f"(0.5 * {v()} {self.pick('+', '-')} 0.5 * {v()})",
            lambda: f"cb.tanh({v()} * {v()})",
            lambda: f"cb.{self.pick('sin', 'cos', 'tanh', 'atan')}({v()})",
            lambda: f"({v()} / (1 + {v()} ** 2))",
            lambda: f"cb.exp(-abs({v()} + 0.11))",
            lambda: f"cb.where({self.test()}, {v()}, {v()})",
            lambda: f"({v()} if {self.test()} else {v()})",
            lambda: f"{self.pick('min', 'max')}({v()} + 0.07, {v()})",
            lambda: "cb.where({0} > 0.2, cb.{1}({0}), 0.3)".format(self.value(0), self.pick("sqrt", "log")),
            lambda: f"search({v()}, {v()} + 0.013)",
        )

    def test(self):
        floats = f"{self.value(0)} > {self.random.uniform(-0.6, 0.6):.3f}"
        return self.pick(floats, floats, "ids[i] % 2 == 0", *(f"{k} % 3 == 1" for k in self.counters))

    def block(self, depth, count):
        return [line for _ in range(count) for line in self.statement(depth)]

    def nested(self, depth):
        return ["    " + line for line in self.block(depth - 1, self.random.randint(1, 3))]

    def loop(self, depth):
        name, longest = next(self.names), "3" if self.counters else "21"
        count = self.pick("2", "ids[i]", "ids[i] + 1", longest)
        is_while = self.random.random() < 0.3
        head = [f"for {name} in {self.pick(f'range({count})', f'range({count}, 0, -2)')}:"]
        if is_while:
            head = [f"{name} = 0", f"while {name} < {count} and a < 0.93:", f"    {name} += 1"]
        self.counters.append(name)
        body = self.nested(depth)
        self.counters.pop()
        return head + body + (["else:", *self.nested(1)] if self.random.random() < 0.15 else [])

    def statement(self, depth):
        name, value = self.pick(*"abc"), self.value()
        simple = [
            [f"{name} = {value}"],
            [f"{name} = 0.7 * {name} + 0.3 * {value}"],
            [f"{name} += 0.1 * {value}"],
            [f"a, b = b, {value}"],
            [f"row[i, {self.column()}] {self.pick('=', '+= 0.1 *')} {value}"],
            [f"kept[{self.column()}] {self.pick('=', '+= 0.1 *')} {value}"],
            [f"cb.atomic_add(sums, {self.pick('ids[i]', self.column)}, {value})"],
            [f"pair = turned(pair, {value})"],
        ]
        if self.random.random() < (0.2 if self.counters else 0.05):
            jump = self.pick("return", *(("break", "continue") * 2 if self.counters else ()))
            return [f"if {self.test()}:", f"    {name} = {value}", f"    {jump}"]
        self.statements += 1
        if depth == 0 or self.statements > 10 or self.random.random() < 0.5:
            return self.random.choice(simple)
        return self.pick(
            lambda: self.loop(depth),
            lambda: [f"if {self.test()}:", *self.nested(depth)],
            lambda: [f"if {self.test()}:", *self.nested(depth), "else:", *self.nested(depth)],
        )


class _Tiles(_Scalars):
    """Every value has the rows `m` and the columns `n`."""

    def __init__(self, random, rows, depth):
        super().__init__(random)
        self.rows, self.depth = rows, depth

    def value(self, depth=2):
        def v():
            return self.value(depth - 1)

        def reduced():
            name = self.pick("sum", "mean", "max", "min", "prod")
            return f"cb.sin({v()} + z[m, n]).{name}({self.pick('axis=0, keepdims=True', 'axis=1, keepdims=True', '')})"

        if depth == 0 or self.random.random() < 0.2:
            return self.pick(*"abc", "z[m, n]", "out[m, n]", "(a * z[0, n])", "(b * x[m, 0][:, None])")
        keys = self.pick(f":{self.depth}", *(f"{k} : {k} + {self.depth}" for k in self.counters * 3))
        return self.pick(
            lambda: f"(0.5 * {v()} - 0.5 * {v()})",
            lambda: f"cb.tanh({v()} * {v()} * scale)",
            lambda: f"cb.sin({v()} + {reduced()})",
            lambda: f"cb.sin({v()} + x[m, {keys}] @ y[{keys}, n])",
            lambda: f"cb.tanh({v()} @ {v()}.T @ {v()} * 0.1)",
            lambda: f"cb.sin({v()} + (x[m, {keys}] @ y[{keys}, 0])[:, None])",
            lambda: f"cb.sin(cb.cumulative_sum({v()}, axis={self.pick('0', '1')}))",
            lambda: f"cb.where(z[m, n] > 0.25, cb.sqrt(z[m, n]), {v()})",
            lambda: f"({v()} * y[ids[m], n])",
            lambda: f"({v()} * z[z.shape[0] - 1 : z.shape[0] - 1 + {self.rows}, n])",  # clipped to one row
        )

    def test(self):
        return self.pick("i == 0", "ids[0] == 0", "scale > 0.1", *(f"{k} > 0" for k in self.counters))

    def statement(self, depth):
        name, kind = self.pick(*"abc"), self.random.random()
        if kind < 0.25 and depth and not self.counters:
            self.counters.append(counter := next(self.names))
            body = self.nested(depth)
            self.counters.pop()
            return [f"for {counter} in range(0, x.shape[1], {self.depth}):", *body]
        if kind < 0.4 and depth:
            return [f"if {self.test()}:", *self.nested(depth)]
        if kind > 0.85 and not self.counters:
            return [f"out[m, n] = {self.value()}"]
        if kind > 0.75:
            return [f"cb.atomic_add(sums, {self.pick('(ids[m], n)', '(m, n)')}, {self.value()})"]
        value = self.value().replace("out[m, n]", "b") if self.counters else self.value()
        return [f"{name} = 0.5 * {name} + 0.5 * {value}"]


def _program(random, header, lines, shapes, ids, written, launch, size):
    rng = np.random.default_rng(random.getrandbits(32))
    arrays = {
        name: rng.integers(0, ids, shape, np.int32) if name == "ids" else rng.uniform(-1, 1, shape).astype(np.float32)
        for name, shape in shapes.items()
    }
    floats = [name for name in shapes if name != "ids"]
    used = random.choice([written, written, written[:1]])
    weights = {name: rng.uniform(-1, 1, shapes[name]).astype(np.float32) for name in used}
    source = header + "".join(f"    {line}\n" for line in lines)
    return Program(source, arrays, written, random.sample(floats, random.randint(1, 5)), weights, launch, size)


def _scalar_program(random):
    lines = _Scalars(random).block(3, random.randint(2, 5))
    lines += ["row[i, 0] = row[i, 0] * a + b * c + pair.second * kept[1]"] * (random.random() < 0.8)
    lines += ["cb.atomic_add(sums, i, a)"]
    shapes = dict(x=(UNITS, WIDTH), table=TABLE, ids=UNITS, scale=(), row=(UNITS, WIDTH), sums=TABLE)  # noqa: C408
    return _program(random, HEADER, lines, shapes, TABLE, ("row", "sums"), "forall", UNITS)


def _tile_program(random):
    most_rows, most_columns, most_depth = (random.choice((2, 3, 4, 8)) for _ in range(3))
    rows, columns = random.randint(1, 2 * most_rows + 1), random.randint(1, most_columns)
    depth = random.choice((1, most_depth, most_depth + 1, 11 * most_depth - 1))
    lines = [*_Tiles(random, most_rows, most_depth).block(2, random.randint(1, 3)), "out[m, n] = a * b + c"]
    shape, header = (rows, columns), TILE_HEADER.format(most_rows, most_columns)
    shapes = dict(x=(rows, depth), y=(depth, columns), z=shape, ids=rows, scale=(), out=shape, sums=shape)  # noqa: C408
    return _program(random, header, lines, shapes, min(rows, depth), ("out", "sums"), "tiles", -(-rows // most_rows))


scalar_programs = st.randoms(use_true_random=True).map(_scalar_program)
tile_programs = st.randoms(use_true_random=True).map(_tile_program)


def in_cubepy(program):
    """The results, and the gradients."""
    kernel = modules.run_cell(program.source, {"cb": cb, "f32": cb.f32})["kernel"]
    given = {name: cb.tensor(array, requires_grad=name in program.tracked) for name, array in program.arrays.items()}
    arguments = {name: x.copy() if name in program.written else x for name, x in given.items()}
    getattr(kernel, program.launch)(program.size)(*arguments.values())
    loss = sum((arguments[name] * cb.tensor(weights)).sum() for name, weights in program.weights.items())
    grads = loss.backward() if loss.requires_grad else {}
    return {name: arguments[name].numpy() for name in program.written} | {
        f"d_{name}": grads[given[name]].numpy() if loss.requires_grad and given[name] in grads else 0
        for name in program.tracked
    }


class _Array:
    """Each write makes a new tensor, so PyTorch keeps the old values."""

    def __init__(self, tensor):
        self.tensor, self.shape = tensor, tensor.shape

    def __getitem__(self, index):
        value = self.tensor[index]
        return value if value.ndim or value.is_floating_point() else int(value)

    def __setitem__(self, index, value):
        self.tensor = self.tensor.clone()
        self.tensor[index] = value


def in_torch(torch, program, dtype):
    def atomic_add(array, index, value):
        positions = torch.arange(array.tensor.numel()).reshape(array.shape)[index]
        added = array.tensor.flatten().index_add(0, positions.flatten(), value.expand(positions.shape).flatten())
        array.tensor = added.reshape(array.shape)

    def where(condition, if_true, if_false):
        return torch.where(torch.as_tensor(condition), if_true, if_false)

    def of_positive(function):  # PyTorch gives NaN where such a value is not chosen
        return lambda x: function(torch.where(x > 0, x, 1))

    own = types.SimpleNamespace(
        **{name: getattr(torch, name) for name in ("sin", "cos", "tanh", "atan", "exp")},
        sqrt=of_positive(torch.sqrt),
        log=of_positive(torch.log),
        func=lambda function: function,
        kernel=lambda function: function,
        where=where,
        local=lambda _, length: _Array(torch.zeros(length, dtype=dtype)),
        cumulative_sum=torch.cumsum,
        atomic_add=atomic_add,
    )
    source = re.sub(r"(\S.*) \+= (.*)", r"\1 = \1 + (\2)", program.source)
    source = re.sub(r"\.(max|min)\(", r".a\1(", source).replace("axis=", "dim=").replace("keepdims", "keepdim")
    kernel = modules.run_cell(source, {"cb": own, "f32": float})["kernel"]
    given = {
        name: torch.tensor(array, dtype=torch.int64 if name == "ids" else dtype, requires_grad=name != "ids")
        for name, array in program.arrays.items()
    }
    arguments = {name: _Array(x) if x.ndim else x for name, x in given.items()}
    for index in range(program.size):
        own.index = lambda index=index: index
        kernel(*arguments.values())
    sum((arguments[name].tensor * torch.tensor(weights)).sum() for name, weights in program.weights.items()).backward()
    return {name: arguments[name].tensor.detach().numpy() for name in program.written} | {
        f"d_{name}": np.zeros(given[name].shape) if given[name].grad is None else given[name].grad.numpy()
        for name in program.tracked
    }

"""Generated derivatives, against PyTorch running the same source in float64, one element at a time."""

import itertools
import math
import random
import textwrap
import types

import numpy as np
import pytest

import cubepy as cb
from cubepy.dsl.derivative.rules import DERIVATIVE_RULES, OF_ONE_VALUE
from cubepy.dsl.ir import semantics
from tests.dsl.modules import run_cell

torch = pytest.importorskip("torch")


def in_torch(function):
    return lambda *operands: function(*(torch.as_tensor(operand, dtype=torch.float64) for operand in operands))


def torch_frexp(x):
    exponent = math.frexp(x.item())[1]
    return x * 2.0**-exponent, exponent


TORCH_FUNCTIONS = {
    **{name: getattr(torch, name) for name in (*semantics.FLOAT_MATH, "abs") if hasattr(torch, name)},
    "minimum": torch.minimum,
    "maximum": torch.maximum,
    "where": lambda condition, a, b: a if condition else b,
    "fma": lambda a, b, c: a * b + c,
    "cbrt": lambda x: x.sign() * x.abs() ** (1 / 3),
    "gamma": lambda x: math.copysign(1, math.gamma(x.item())) * x.lgamma().exp(),
    "remainder": lambda a, b: a - (a / b).round() * b,
    "nextafter": lambda a, b: a,
    "frexp": torch_frexp,
    "ldexp": lambda x, exponent: x * 2.0**exponent,
    "modf": lambda x: (x.frac(), x.trunc()),
}
# It stands for both `cb` and `math`.
TORCH = types.SimpleNamespace(
    **{name: in_torch(function) for name, function in TORCH_FUNCTIONS.items()},
    func=lambda function: function,
    elementwise=lambda function: function,
    f32=None,
    local=lambda dtype, length: [0.0] * length,
    unroll=iter,
    vector=lambda *lanes: torch.stack(lanes),
    vector_type=lambda dtype, lanes: None,
)


def by_torch(source, columns):
    """Rows of the value, the first derivatives and the second ones, with a column for each element."""
    f = run_cell(source, {"cb": TORCH, "math": TORCH})["f"]

    def gradient(y, point):
        if not (isinstance(y, torch.Tensor) and y.requires_grad):
            return [0.0] * len(point)
        return [0.0 if g is None else g for g in torch.autograd.grad(y, point, create_graph=True, allow_unused=True)]

    def derivatives(numbers):
        point = [torch.tensor(number, dtype=torch.float64, requires_grad=True) for number in numbers]
        first = gradient(value := f(*point), point)
        return [
            torch.as_tensor(y).item() for y in (value, *first, *itertools.chain(*(gradient(g, point) for g in first)))
        ]

    return np.array([derivatives(numbers) for numbers in zip(*columns, strict=True)]).T


def partial(f, k):
    """The derivative of an elementwise `f` by its operand `k`."""
    return cb.grad(lambda *operands: f(*operands).sum(), k)


def by_cubepy(source, columns, dtype, order):
    f = run_cell(source, {"cb": cb, "math": math})["f"]
    point = [cb.tensor(column, dtype, requires_grad=True) for column in columns]

    def gradient(y):
        grads = y.sum().backward() if y.requires_grad else ()
        return [grads[x].numpy() if x in grads else np.zeros(x.shape) for x in point]

    second = (gradient(partial(f, k)(*point)) for k in range(len(point)) if order == 2)
    return np.array([f(*point).numpy(), *gradient(f(*point)), *itertools.chain(*second)])


def require_derivatives(source, *columns, dtype=cb.f32, order=2):
    source = textwrap.dedent(source)
    columns = [np.asarray(column, np.float32).tolist() for column in columns]
    expected = by_torch(source, columns)[: None if order == 2 else 1 + len(columns)]
    assert np.isfinite(expected).all()
    # PyTorch's trigamma is only good to about 1e-9.
    tolerance = 1e-4 if dtype is cb.f32 else 1e-8 if "gamma" in source else 1e-11
    np.testing.assert_allclose(
        by_cubepy(source, columns, dtype, order), expected, tolerance, tolerance / 10, err_msg=source
    )


def returning(expression, parameters="x, y"):
    return f"@cb.elementwise\ndef f({parameters}):\n    return {expression}\n"


X = [-2.7, -1.3, -0.6, -0.2, 0.3, 0.9, 1.6, 3.4]
Y = [0.8, -1.9, 2.3, -0.45, -1.1, 0.35, 2.9, 1.25]
DOMAINS = {
    **dict.fromkeys(("sqrt", "rsqrt", "log", "log2", "log10", "log1p"), "abs(x)"),
    **dict.fromkeys(("asin", "acos", "atanh"), "x / 4"),
    "acosh": "1 + x * x",
}
OF_X = [
    *(f"cb.{name}({DOMAINS.get(name, 'x')})" for name in OF_ONE_VALUE),
    *(f"x * cb.{name}(x)" for name in ("floor", "ceil", "trunc", "round", "abs")),
    *("math.gamma(x)", "math.lgamma(x)", "math.lgamma(30 * x + 0.5)", "-x", "x**3", "x**-2", "abs(x) ** 0.5", "2**x"),
    *("math.frexp(x)[0] ** 2 * math.frexp(x)[1]", "math.ldexp(x * x, 3)", "math.modf(x)[0] ** 2 * math.modf(x)[1]"),
]
OF_BOTH = [
    *(f"x * (x {operator} y)" for operator in "+-*/%"),
    *(f"x * math.{name}(x, y)" for name in ("atan2", "hypot", "copysign", "fmod", "remainder", "nextafter")),
    *(f"x * {name}(x, y)" for name in ("min", "max", "cb.minimum", "cb.maximum")),
    *("abs(x) ** y", "cb.fma(x, y, x * x)", "cb.where(x < y, x * y, y * y)", "x * cb.floor(x / y) + y"),
]


@pytest.mark.parametrize("expression", OF_X + OF_BOTH)
def test_each_function_in_f64(cpu, expression):
    columns = (X,) if expression in OF_X else (X, Y)
    require_derivatives(returning(expression, ", ".join("xy"[: len(columns)])), *columns, dtype=cb.f64)


def test_every_float_function_has_slopes():
    assert set(semantics.FLOAT_MATH) <= set(DERIVATIVE_RULES)


def test_the_functions_whose_slopes_need_more_than_a_formula(library_device):
    require_derivatives(returning("math.lgamma(x) + math.ldexp(math.frexp(x)[0] * math.modf(x)[0], 2)", "x"), X)


PROGRAMS = {
    "the softcap": returning("y * cb.tanh(x / y) if x > 0 else x"),
    "a loop that ends when it converges": """
        @cb.elementwise
        def f(x):
            root = 1 + x * x
            while abs(root * root - (1 + x * x)) > 0.01:
                root = (root + (1 + x * x) / root) / 2
            return root
        """,
    "jumps and helpers": """
        @cb.func
        def step(a, b):
            if a > 1:
                return b, cb.sin(a)
            return a * b + 0.5, a

        @cb.elementwise
        def f(x):
            a, b = x, 0.7
            for k in range(5):
                if k == 1 and x < 0:
                    continue
                a, b = step(a, b)
                if a < -1:
                    return a * b
                if b > 0.95:
                    break
            else:
                a = a * a
            return a + b
        """,
    "local arrays and tuples, indexed at run time": """
        @cb.elementwise
        def f(x):
            powers = cb.local(cb.f32, 4)
            powers[0] = 1.0
            for k in range(1, 4):
                powers[k] = powers[k - 1] * x / k
            k = int(abs(x))
            return powers[-1 - k] * (x, 2.0, cb.cos(x), x * x)[k]
        """,
    "vectors": """
        @cb.elementwise
        def f(x):
            pair = cb.vector(x, cb.floor(x))
            kept = cb.local(cb.vector_type(cb.f32, 2), 2)
            for k in range(2):
                pair = pair * cb.cos(pair) + x
                kept[k] = pair
            return kept[0][0] * kept[1][1]
        """,
    "untaken branches that hold NaN": returning(
        "(cb.sqrt(x) if x > 0 else x * x) + cb.where(x < 0, cb.log(-x), 1 / (x + abs(x)))", "x"
    ),
    "an infinite slope at a value that is constant on this path": """
        @cb.elementwise
        def f(x):
            clipped, kept = 0.0, cb.local(cb.f32, 2)
            if x > 0:
                clipped = x
            kept[int(x > 0)] = x * x
            return cb.sqrt(clipped) + cb.sqrt(max(x, 0.0)) + cb.sqrt(kept[1]) + x
        """,
}


@pytest.mark.parametrize("name", PROGRAMS)
def test_control_flow(library_device, name):
    require_derivatives(PROGRAMS[name], *((X, Y) if "f(x, y)" in PROGRAMS[name] else (X,)))


def test_a_slope_of_zero_still_has_a_derivative(cpu):
    require_derivatives(returning("cb.sin(x * x)", "x"), [0, 0.5, 1, 1.5])


def random_function(seed, size):
    """Its values stay near 1, so that rounding is not amplified."""
    choose = random.Random(seed).choice

    def expression(depth=size):
        if not depth:
            return choose(["x", "y", "a", "b", "a", "b", f"kept[{choose([0, 1, 'int(x > y)'])}]", "0.75"])
        forms = ["cb.sin({} + {})", "cb.tanh({} * {})", "({} / (2 + cb.cos({})))", "cb.atan({} - {})", "bend({}, {})"]
        forms += ["max({}, {} - 0.125)", "cb.log1p(cb.exp({} - {}))", f"({{}} if {condition()} else {{}})"]
        return choose(forms).format(expression(depth - 1), expression(choose([0, depth - 1])))

    def condition():
        return f"{choose('xyab')} {choose('<>')} {choose([-0.53, 0.07, 0.61])}"

    def block(depth, in_loop):
        lines = []
        for _ in range(choose([2, 3])):
            kind = choose(["assign", "assign", "jump", *["if", "for"] * bool(depth)])
            if kind == "assign":
                lines.append(f"{choose(['a', 'b', 'kept[int(y > 0)]'])} = {expression()} + x / 8")
            elif kind == "jump":
                jump = choose([f"return a * {expression(1)}", *["break", "continue"] * in_loop])
                lines.append(f"if {condition()} and {condition()}: {jump}")
            elif kind == "if":
                lines += [f"if {condition()}:", *block(depth - 1, in_loop), "else:", *block(depth - 1, in_loop)]
            else:
                lines += [f"for _ in range({choose(['2', 'int(abs(x))'])}):", *block(depth - 1, True)]
        return [f"    {line}" for line in lines]

    helper = ["@cb.func", "def bend(u, v):", "    if u < -0.3: return v", "    return cb.erf(u * v)"]
    opening = ["@cb.elementwise", "def f(x, y):", "    a, b, kept = cb.sin(x), cb.cos(y), cb.local(x.dtype, 2)"]
    return "\n".join([*helper, *opening, *block(size, False), "    return a * b + kept[0] * y - kept[1]", ""])


@pytest.mark.parametrize("seed", range(5))
def test_random_functions_in_f64(cpu, seed):
    require_derivatives(random_function(seed, 2), X, Y, dtype=cb.f64)


def test_a_random_function_on_each_device(library_device):
    require_derivatives(random_function(100, 1), X, Y, order=1)


def gradients(f, *operands):
    grads = f(*operands).sum().backward()
    return [grads[x].tolist() for x in operands if isinstance(x, cb.Tensor) and x.requires_grad]


def test_an_operand_that_is_not_differentiated_adds_no_nan(library_device):
    f = cb.elementwise(lambda x, y: x * x + cb.sqrt(y) + x**y)
    assert gradients(f, cb.tensor([-3.0, 0.0], requires_grad=True), cb.tensor([0.0, 0.0])) == [[-6, 0]]


def test_a_flat_branch_stops_an_infinite_gradient(library_device):
    relu = cb.elementwise(lambda x: x if x > 0 else 0.0)
    assert gradients(lambda x: cb.sqrt(relu(x)), cb.tensor([-1.0, 4.0], requires_grad=True)) == [[0, 0.25]]


def test_each_result_has_its_own_gradient_summed_over_broadcasts(cpu):
    f = cb.elementwise(lambda x, y, n: (x * y * n, cb.sqrt(x), cb.floor(x) + y, int(x)))
    x, y = cb.tensor([[0.0], [4.0]], requires_grad=True), cb.tensor([1.0, 2.0, 3.0], requires_grad=True)
    n = cb.tensor(2)
    assert gradients(lambda x, y: f(x, y, n)[0], x, y) == [[[12], [12]], [8, 8, 8]]
    assert gradients(lambda x, y: f(x, y, n)[2], x, y) == [[[0], [0]], [2, 2, 2]]
    assert not f(x, y, n)[3].requires_grad


def test_the_slopes_of_halves_are_computed_in_f32(library_device):
    x = cb.tensor([2.0**-10], cb.f16, requires_grad=True)
    loss = cb.elementwise(lambda x: 1 / x)(x) * 2.0**-10  # the slope alone, -2²⁰, is too large for f16
    grad = loss.backward()[x]
    assert (grad.dtype, grad.item()) == (cb.f16, -1024)


def test_the_fourth_derivative(cpu):
    f, x = cb.elementwise(lambda x: cb.exp(2 * x) if x > 0 else x**5), cb.tensor([-1.5, 0.5])
    for _ in range(4):
        f = partial(f, 0)
    np.testing.assert_allclose(f(x).numpy(), [-180, 16 * math.e], rtol=1e-6)


@pytest.mark.parametrize(
    "expression",
    ["cb.bitcast(cb.bitcast(x, cb.i32) >> 1, cb.f32)", "x + float(cb.bitcast(x, cb.i32))"],
)
def test_a_result_made_from_bits_has_no_derivative(cpu, expression):
    f = run_cell(returning(f"y * ({expression})"), {"cb": cb})["f"]
    x, y = cb.tensor([2.0], requires_grad=True), cb.tensor([3.0], requires_grad=True)
    with pytest.raises(cb.CubeError, match=r"(?s):3: `f` has no derivative: .* bits of this float\n.*\^"):
        f(x, y).backward()
    assert gradients(f, x.detach(), y) == [f(x, 1.0).tolist()]


def test_bits_may_choose_a_branch(cpu):
    f = cb.elementwise(lambda x: x * x if cb.bitcast(x, cb.i32) < 0 else x)
    assert gradients(f, cb.tensor([-3.0, 3.0], requires_grad=True)) == [[-6, 1]]

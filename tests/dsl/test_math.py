"""The math library against NumPy and CPython in float64. `pytest -rP` shows the errors measured."""

import math
import re
from fractions import Fraction
from pathlib import Path

import numpy as np
import pytest

import cubepy as cb
from cubepy.dsl.ir import semantics
from cubepy.dsl.polyfills.exponentials import exp_from_exp2
from tests.dsl.scalars import (
    all_pairs,
    any_floats,
    complaints,
    differs,
    evaluate,
    rounded,
    special_floats,
    supports,
    ulp_errors,
    without_subnormals,
)

FLOATS = [cb.f32, cb.f64, cb.f16, cb.bf16]
SAMPLES = 3000


def from_cpython(function, on_error):
    def total(x):
        try:
            return function(x)
        except (ValueError, OverflowError):
            return on_error(x)

    return lambda values: np.array([total(x) for x in values.tolist()])


def gamma_error(x):
    return math.nan if x <= -1 else math.copysign(math.inf, x)


def cube_root(x):
    """glibc's is off by a few ULP, so a step of Newton's method follows, in exact arithmetic."""
    if not math.isfinite(x) or x == 0:
        return x
    root = Fraction(math.cbrt(x))
    return float((2 * root + Fraction(x) / root**2) / 3)


def log_gamma(x):
    """For small negative numbers, `math.lgamma` is itself off by tens of ULP."""
    return math.log(abs(math.gamma(x))) if -100 < x < -1 else math.lgamma(x)


# The function, its reference, and the interval in which most happens.
UNARY = {
    "sqrt": (math.sqrt, np.sqrt, (0, 100)),
    "rsqrt": (cb.rsqrt, lambda x: 1 / np.sqrt(x), (0, 100)),
    "cbrt": (math.cbrt, np.vectorize(cube_root, [float]), (-100, 100)),
    "exp": (math.exp, np.exp, (-105, 90)),
    "exp2": (math.exp2, np.exp2, (-150, 130)),
    "expm1": (math.expm1, np.expm1, (-45, 90)),
    "log": (math.log, np.log, (0, 10)),
    "log2": (math.log2, np.log2, (0, 10)),
    "log10": (math.log10, np.log10, (0, 10)),
    "log1p": (math.log1p, np.log1p, (-1, 10)),
    "sin": (math.sin, np.sin, (-2e4, 2e4)),
    "cos": (math.cos, np.cos, (-2e4, 2e4)),
    "tan": (math.tan, np.tan, (-2e4, 2e4)),
    "asin": (math.asin, np.asin, (-1, 1)),
    "acos": (math.acos, np.acos, (-1, 1)),
    "atan": (math.atan, np.atan, (-20, 20)),
    "sinh": (math.sinh, np.sinh, (-91, 91)),
    "cosh": (math.cosh, np.cosh, (-91, 91)),
    "tanh": (math.tanh, np.tanh, (-21, 21)),
    "asinh": (math.asinh, np.asinh, (-20, 20)),
    "acosh": (math.acosh, np.acosh, (1, 20)),
    "atanh": (math.atanh, np.atanh, (-1, 1)),
    "erf": (math.erf, from_cpython(math.erf, None), (-7, 7)),
    "erfc": (math.erfc, from_cpython(math.erfc, None), (-7, 28)),
    "gamma": (math.gamma, from_cpython(math.gamma, gamma_error), (-42, 36)),
    "lgamma": (math.lgamma, from_cpython(log_gamma, lambda _: math.inf), (-20, 20)),
    "floor": (cb.floor, np.floor, (-1e7, 1e7)),
    "ceil": (cb.ceil, np.ceil, (-1e7, 1e7)),
    "trunc": (cb.trunc, np.trunc, (-1e7, 1e7)),
    "round": (cb.round, np.rint, (-1e7, 1e7)),
    "abs": (abs, np.abs, (-1, 1)),
}


def nearest_remainder(a, b):
    pairs = zip(a.tolist(), b.tolist(), strict=True)
    return np.array([math.nan if y == 0 or math.isinf(x) else math.remainder(x, y) for x, y in pairs])


BINARY = {
    "pow": (pow, np.power),
    "atan2": (math.atan2, np.atan2),
    "hypot": (cb.hypot, np.hypot),
    "copysign": (math.copysign, np.copysign),
    "fmod": (math.fmod, np.fmod),
    "remainder": (math.remainder, nearest_remainder),
    "/": (cb.func(lambda a, b: a / b), np.divide),
}


def documented_tolerances():
    """The table of docs/kernels/math.md: each name in a row's first column, and the ULP in its last."""
    text = (Path(__file__).parents[2] / "docs/kernels/math.md").read_text(encoding="utf-8")
    rows = re.findall(r"^\|([^|]*\|[^|]*)\|.*\| (\d+) \|$", text, re.MULTILINE)
    return {name: int(ulp) for names, ulp in rows for name in re.findall(r"`(?:math\.|cb\.)?([^`]+)`", names)}


TOLERANCES = documented_tolerances()


def check_accuracy(name, dtype, actual, reference, *operands):
    with np.errstate(all="ignore"):
        exact = reference(*(operand.astype(np.float64) for operand in operands))
    errors = ulp_errors(actual, exact, dtype, least_size=float(name == "lgamma"))
    print(f"{name} {dtype} {errors.max():.2f} ULP")
    tolerance = TOLERANCES[name] if dtype.size >= 4 else min(TOLERANCES[name], 0.51)
    return complaints(name, errors > tolerance, actual, exact, *operands)


def unary_samples(rng, dtype, interval):
    signs = rng.choice([-1, 1], SAMPLES)
    tiny = signs * np.exp2(rng.uniform(-30, 0, SAMPLES))
    parts = [
        special_floats(dtype),
        any_floats(rng, dtype, SAMPLES),
        rng.uniform(*interval, SAMPLES) * (rng.choice([1, 8.4], SAMPLES) if dtype is cb.f64 else 1),
        rng.uniform(-3, 3, SAMPLES),
        signs * np.exp2(rng.uniform(-8, 40, SAMPLES)),
        tiny,
        rng.integers(-12, 4, SAMPLES) + tiny,
        np.arange(1, SAMPLES) * math.pi / 2,
        np.arange(-400, 400) / 2,
        [16367173 * 2.0**72],  # of all f32, the nearest to a multiple of π/2
    ]
    return without_subnormals(rounded(np.concatenate(parts), dtype), dtype)


def binary_samples(rng, dtype):
    reach = 0.7 * np.finfo(dtype.dtype).maxexp
    bases = np.concatenate([rng.uniform(0, 3, SAMPLES), 1 + rng.normal(0, 1e-3, SAMPLES)])
    parts = [
        all_pairs(special_floats(dtype)),
        all_pairs(np.arange(-12, 13) / 2),
        (any_floats(rng, dtype, SAMPLES), any_floats(rng, dtype, SAMPLES)),
        rng.normal(0, 10, (2, SAMPLES)),
        (rng.normal(0, 1e8, SAMPLES), rng.normal(0, 10, SAMPLES)),
        (rng.normal(0, 3, SAMPLES), rng.integers(-40, 40, SAMPLES)),
        (bases, rng.uniform(-reach, reach, 2 * SAMPLES) / np.log(bases)),
    ]
    return without_subnormals(rounded(np.concatenate(parts, axis=1), dtype), dtype)


def test_every_float_function_is_measured():
    assert set(semantics.FLOAT_MATH) <= {*UNARY, *BINARY, "nextafter"}


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
def test_functions_of_one_float_meet_their_tolerances(device, dtype, rng):
    # Narrow floats share f32's code, so a few functions stand for the rest.
    names = UNARY if dtype.size >= 4 else ("sqrt", "exp", "log", "tanh", "erf", "sin", "floor", "round", "abs")
    if supports(device, dtype):
        samples = np.stack([unary_samples(rng, dtype, UNARY[name][2]) for name in names])
        results = evaluate({name: UNARY[name][0] for name in names}, dtype, samples)
        rows = zip(names, samples, strict=True)
        wrong = [line for name, x in rows for line in check_accuracy(name, dtype, results[name], UNARY[name][1], x)]
        assert not wrong, "\n".join(wrong)


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
def test_functions_of_two_floats_meet_their_tolerances(device, dtype, rng):
    if supports(device, dtype):
        a, b = binary_samples(rng, dtype)
        results = evaluate({name: entry[0] for name, entry in BINARY.items()}, dtype, a, b)
        wrong = [line for n, entry in BINARY.items() for line in check_accuracy(n, dtype, results[n], entry[1], a, b)]
        assert not wrong, "\n".join(wrong)


def next_float(a, b, dtype):
    if dtype is not cb.bf16:
        return np.nextafter(a, b)
    patterns = (np.arange(1 << 16, dtype=np.uint32) << 16).view(np.float32)
    ladder = np.unique(patterns[~np.isnan(patterns)])
    stepped = ladder[np.clip(np.searchsorted(ladder, a) + np.where(b > a, 1, -1), 0, len(ladder) - 1)]
    return np.where(np.isnan(a) | np.isnan(b), np.nan, np.where(a == b, b, stepped))


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
def test_floor_division_modulo_and_nextafter_are_exactly_numpys(device, dtype, rng):
    if supports(device, dtype):
        a, b = binary_samples(rng, dtype)
        functions = {
            "//": cb.func(lambda a, b: a // b),
            "%": cb.func(lambda a, b: a % b),
            "nextafter": math.nextafter,
        }
        results = evaluate(functions, dtype, a, b)
        with np.errstate(all="ignore"):
            # At equal zeros NumPy's f16 keeps the first sign, and C and Python the second.
            expected = {"//": a // b, "%": a % b, "nextafter": np.where(a == b, b, next_float(a, b, dtype))}
        wrong = [
            line
            for name, actual in results.items()
            for line in complaints(name, differs(actual, expected[name], dtype), actual, expected[name], a, b)
        ]
        assert not wrong, "\n".join(wrong)


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
def test_classification(device, dtype, rng):
    if supports(device, dtype):
        x = np.concatenate([special_floats(dtype), any_floats(rng, dtype, SAMPLES)])
        functions = {"isnan": math.isnan, "isinf": math.isinf, "isfinite": math.isfinite, "signbit": cb.signbit}
        for name, actual in evaluate(functions, dtype, x, result=np.bool_).items():
            counts = ~np.isnan(x) | (name != "signbit")  # a NaN's sign is not promised
            np.testing.assert_array_equal(actual[counts], getattr(np, name)(x)[counts], name)


@pytest.mark.parametrize("dtype", FLOATS[:2], ids=str)
def test_whole_results_are_exact(device, dtype, rng):
    """`int(...)` of any of these must not fall one short."""
    if not supports(device, dtype):
        return
    divisors = rng.integers(1, 1 << rng.integers(1, 24, SAMPLES))
    quotients = rng.integers(0, np.minimum(2**24 // divisors, 2**21))
    powers = [(b, e, b**e) for b in range(-40, 41) for e in range(25) if abs(b**e) < 2**24]
    sides = [(m * m - n * n, 2 * m * n, m * m + n * n) for m in range(45) for n in range(m)]
    cases = {
        "/": (BINARY["/"][0], np.transpose([quotients * divisors, divisors, quotients])),
        "/ 49": (cb.func(lambda a, _: a / 49), [(49 * n, 0, n) for n in range(SAMPLES)]),
        "**": (pow, [*powers, *((2, e, 2.0**e) for e in range(-126, 128)), *((n * n, 0.5, n) for n in range(99))]),
        "** 0.5": (cb.func(lambda a, _: a**0.5), [(n * n, 0, n) for n in range(SAMPLES)]),
        "hypot": (cb.hypot, sides),
        "cbrt": (cb.func(lambda a, _: math.cbrt(a)), [(n**3, 0, n) for n in range(-255, 256)]),
        "log2": (cb.func(lambda a, _: math.log(a, 2)), [(2.0**n, 0, n) for n in range(-126, 128)]),
        "log10": (cb.func(lambda a, _: math.log10(a)), [(10**n, 0, n) for n in range(11)]),
        "exp2": (cb.func(lambda a, _: math.exp2(a)), [(n, 0, 2.0**n) for n in range(-126, 128)]),
        "gamma": (cb.func(lambda a, _: math.gamma(a)), [(n + 1, 0, math.factorial(n)) for n in range(13)]),
        "tanh": (cb.func(lambda a, _: math.tanh(a)), [(n, 0, 1) for n in range(20, 200)]),
    }
    a, b, exact = np.stack([np.resize(np.array(rows, dtype.dtype), (SAMPLES, 3)).T for _, rows in cases.values()], 1)
    results = evaluate({name: case[0] for name, case in cases.items()}, dtype, a, b)
    wrong = [
        line
        for k, (name, actual) in enumerate(results.items())
        for line in complaints(name, actual != exact[k], actual, exact[k], a[k], b[k])
    ]
    assert not wrong, "\n".join(wrong)


def test_rounding_large_doubles(device):
    if not supports(device, cb.f64):
        return
    x = np.add.outer([0, 1, 2**24, 2**31 + 1, 2**40, 2**51 + 1, 2**52 + 1, 2**53], [0, 0.25, 0.5 - 2**-54, 0.5, 0.75])
    x = np.concatenate([x.ravel(), -x.ravel(), [np.inf, np.nan]])
    names = ("round", "trunc", "floor", "ceil")
    for name, found in evaluate({name: getattr(cb, name) for name in names}, cb.f64, x).items():
        np.testing.assert_array_equal(found, getattr(np, name)(x), name)


@pytest.mark.parametrize("dtype", FLOATS[:3], ids=str)
def test_taking_floats_apart(device, dtype, rng):
    if not supports(device, dtype):
        return
    x = np.concatenate([special_floats(dtype), any_floats(rng, dtype, SAMPLES), rounded(rng.normal(0, 9, 99), dtype)])
    n = (rng.integers(-2, 3, len(x)) * rng.integers(0, np.finfo(x.dtype).maxexp * 2, len(x))).astype(np.int32)
    n[::50], n[1::50] = 2**31 - 1, -(2**31)
    functions = {
        "significand": cb.func(lambda x, _: math.frexp(x)[0]),
        "exponent": cb.func(lambda x, _: math.frexp(x)[1]),
        "fraction": cb.func(lambda x, _: math.modf(x)[0]),
        "whole": cb.func(lambda x, _: math.modf(x)[1]),
        "ldexp": math.ldexp,
    }
    with np.errstate(all="ignore"):
        expected = (np.frexp(x)[0], np.frexp(x)[1] * np.isfinite(x), *np.modf(x), np.ldexp(x, n))
    results = evaluate(functions, (dtype, cb.i32), x, n)
    wrong = [
        line
        for (name, actual), exact in zip(results.items(), expected, strict=True)
        for line in complaints(name, differs(actual, exact, dtype), actual, exact, x, n)
    ]
    assert not wrong, "\n".join(wrong)


def test_isclose(device):
    a, b = all_pairs(np.float32([0, 0.01, 1, 1.05, 1.2, -1, 1e30, 1.01e30, np.inf, -np.inf, np.nan]))
    functions = {
        "default": math.isclose,
        "relative": cb.func(lambda a, b: math.isclose(a, b, rel_tol=0.1)),
        "absolute": cb.func(lambda a, b: math.isclose(a, b, abs_tol=0.1)),
    }
    for name, actual in evaluate(functions, cb.f32, a, b, result=np.bool_).items():
        assert actual.tolist() == list(map(functions[name], a.tolist(), b.tolist())), name


def test_constant_operands_fold_to_the_same_results(device):
    functions = {
        "2 ** x": cb.func(lambda x: 2**x),
        "(-2) ** x": cb.func(lambda x: (-2.0) ** x),
        "x ** -1.5": cb.func(lambda x: (x * x) ** -1.5),
        "x % 3": cb.func(lambda x: x % 3.0),
        "1e10 % x": cb.func(lambda x: 1e10 % x),
        "x // -2": cb.func(lambda x: x // -2),
        "7 // x": cb.func(lambda x: 7 // x),
        "x % inf": cb.func(lambda x: x % math.inf),
        "1 / x": cb.func(lambda x: 1 / x),
        "atan2": cb.func(lambda x: math.atan2(0.0, x) + math.atan2(x, 1)),
        "hypot": cb.func(lambda x: math.hypot(x, 3, 4)),
        "log": cb.func(lambda x: math.log(abs(x), 3)),
        "ldexp": cb.func(lambda x: math.ldexp(x, 3) + math.ldexp(1.5, int(x))),
        "round": cb.func(lambda x: round(x / 7, 2) + round(x / 2) + math.floor(x / 4) + math.ceil(x / 3)),
        "degrees": cb.func(lambda x: math.degrees(x) + math.radians(x) + math.dist((x, 1), (2, x))),
    }
    x = np.float32([-9, -6, -1, 2, 3, 5, 11])
    for name, actual in evaluate(functions, cb.f32, x).items():
        np.testing.assert_allclose(actual, list(map(functions[name], x.tolist())), rtol=1e-6, err_msg=name)


def test_outside_a_kernel_the_functions_keep_numpys_dtypes():
    assert cb.exp(1) == math.e
    assert cb.atan2(np.float32([1]), 2.0).dtype == cb.hypot(3, np.float32([4])).dtype == np.float32
    assert cb.sqrt([4, 9]).tolist() == [2, 3]


@cb.kernel
def quick_exponentials(x, out):
    out[cb.index()] = exp_from_exp2(x[cb.index()])


def test_exp_from_the_hardware_exp2_is_within_2_ulp(cpu):
    """Only NVIDIA's GPUs use it."""
    x = np.linspace(-87, 88.72, 100_001, dtype=np.float32)
    extremes = np.float32([0, np.nan, np.inf, -np.inf, 88.73, -110, 200, -200, 1e7, -1e7, 3e38, -3e38])
    out, at_extremes = np.zeros_like(x), np.zeros_like(extremes)
    quick_exponentials.forall(len(x))(x, out)
    quick_exponentials.forall(len(extremes))(extremes, at_extremes)
    exact = np.exp(x.astype(np.float64))
    assert (np.abs(out - exact) / np.spacing(exact.astype(np.float32))).max() <= 2
    np.testing.assert_array_equal(at_extremes, [1, np.nan, *[np.inf, 0] * 5])

"""`@cb.elementwise` as an op: its arguments, dtypes, errors and captures. Values are compared with CPython."""

import contextlib
import cProfile
import io
import logging
import math
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import pytest

import cubepy as cb
from cubepy import Array, Const, f32, i32
from tests import rigs
from tests.dsl.modules import run_cell


@cb.elementwise
def softcap(v, cap):
    return cap * cb.tanh(v / cap) if v > 0 else v


@cb.elementwise
def affine(x, scale=2, *, shift=1):
    return x * scale + shift


@cb.elementwise
def collatz(n):
    steps = 0
    while n != 1:
        n = n // 2 if n % 2 == 0 else 3 * n + 1
        steps += 1
    return steps


def in_python(function, *operands):
    return np.vectorize(function)(*operands)


def define(source, **names):
    return run_cell(source, {"cb": cb, "math": math, **names})


def test_it_broadcasts_tensors_arrays_and_numbers(library_device, rng):
    v, cap = rng.normal(0, 3, (5, 1, 3)), rng.uniform(1, 2, (7, 1))
    np.testing.assert_allclose(softcap(cb.tensor(v), cb.tensor(cap)).numpy(), in_python(softcap, v, cap), rtol=1e-5)
    np.testing.assert_allclose(softcap(v, cb.tensor(cap)).numpy(), in_python(softcap, v, cap), rtol=1e-5)
    np.testing.assert_allclose(softcap(cb.tensor(v).T, 1.5).numpy(), in_python(softcap, v.T, 1.5), rtol=1e-5)
    assert softcap(4.0, cb.tensor(2.0)).item() == pytest.approx(2 * math.tanh(2))
    assert softcap(cb.zeros((0, 3)), 1.0).numpy().shape == (0, 3)


def test_a_new_number_compiles_nothing(library_device, caplog):
    x = cb.tensor([-1.0, 2.0, 3.0, 4.0])
    softcap(x, 1.0).numpy()
    with caplog.at_level(logging.DEBUG, "cubepy"):
        for cap in (2.0, 0.5, np.float64(30)):
            np.testing.assert_allclose(softcap(x, cap).numpy(), in_python(softcap, x.numpy(), cap), rtol=1e-5)
    assert "compiling" not in caplog.text


def test_it_fuses_with_its_neighbours(vulkan, caplog):
    x = cb.tensor(np.arange(8.0))
    with caplog.at_level(logging.DEBUG, "cubepy"):
        result = (affine(softcap(x - 3, 2.5)) * x).numpy()
    np.testing.assert_allclose(result, [affine(softcap(v - 3, 2.5)) * v for v in range(8)], rtol=1e-5)
    assert sum(message.startswith("compiling") for message in caplog.messages) == 1


def test_keywords_and_defaults(cpu):
    x = cb.tensor([1.0, 2.0])
    assert affine(x).tolist() == [3, 5]
    assert affine(shift=x, x=3).tolist() == [7, 8]
    assert affine(x, x, shift=0.5).tolist() == [1.5, 4.5]


def test_constants_choose_the_code(cpu):
    @cb.func
    def double(v):
        return 2 * v

    @cb.elementwise
    def repeated(x, times: Const[int], step=double, ending="plain"):
        for _ in cb.unroll(range(times)):
            x = step(x)
        return x if ending == "plain" else x > 4

    x = cb.tensor([-1.0, 2.0])
    assert [repeated(x, times).tolist() for times in (1, 3)] == [[-2, 4], [-8, 16]]
    assert repeated(x, 1, abs).tolist() == [1, 2]
    assert repeated(x, 2, affine, "test").tolist() == [False, True]
    with pytest.raises(TypeError, match="argument `times` of repeated is `Const`"):
        repeated(x, x)


class Polar(NamedTuple):
    radius: f32
    angle: f32


def test_several_results(library_device):
    @cb.elementwise
    def polar(x, y):
        return Polar(math.hypot(x, y), math.atan2(y, x)), x < 0, 7

    point, is_left, seven = polar(cb.tensor([3.0, -4.0]), 4.0)
    np.testing.assert_allclose(point.radius.numpy(), [5, math.sqrt(32)], rtol=1e-6)
    np.testing.assert_allclose(point.angle.numpy(), [math.atan2(4, 3), 0.75 * math.pi], rtol=1e-6)
    assert (is_left.tolist(), is_left.dtype, seven.tolist(), seven.dtype) == ([False, True], cb.bool, [7, 7], i32)


def test_tuples_structs_and_methods(cpu):
    @dataclass(frozen=True)
    class Line:
        slope: f32

        @cb.elementwise
        def at(self, x, *offsets):
            return self.slope * x + sum(offsets)

    class Layer:
        @cb.elementwise
        def halve(self, x):
            return x / 2

    x = cb.tensor([1.0, 2.0])
    assert Line(3.0).at(x, x, 10).tolist() == [14, 18]
    assert Line(x).at(5).tolist() == [5, 10]
    assert Layer().halve(x).tolist() == [0.5, 1]


@pytest.mark.parametrize(
    ("dtype", "number", "gives"),
    [
        *((dtype, 3, dtype) for dtype in (cb.u8, cb.i32, cb.u32, cb.i64, cb.f16, cb.bf16, cb.f32, cb.f64)),
        *((dtype, 1.5, dtype) for dtype in (cb.f16, cb.bf16, cb.f64)),
        (cb.i32, 1.5, cb.f32),
        (cb.bool, 3, cb.i32),
        (cb.u32, 2**31 + 1, cb.u32),
        (cb.i64, 2**40, cb.i64),
        (cb.f64, 0.1, cb.f64),
        (cb.f32, 2**40, cb.f32),
    ],
)
def test_numbers_take_the_tensors_dtype(cpu, dtype, number, gives):
    result = affine(cb.tensor([0, 1], dtype), number, shift=0)
    assert (result.dtype, result.tolist()) == (gives, [0, number])


def test_an_annotation_gives_a_number_its_type(cpu):
    @cb.elementwise
    def terms(x, exact: cb.f64, short: f32, large: float):
        return x * exact, x * short, x * (large * large)

    for dtype in (cb.f32, cb.f64):
        results = terms(cb.ones((), dtype), 0.1, 0.1, 2**20)
        assert [result.item() for result in results] == [0.1, float(np.float32(0.1)), 2**40]


def test_an_int_must_fit_the_type_that_it_takes(cpu):
    levels = cb.tensor([200], cb.u8)
    with pytest.raises(OverflowError, match="affine uses 300 as u8"):
        affine(levels, 300)
    assert cb.elementwise(lambda x, n: x / n if x < n else 0.0)(levels, 400).tolist() == [0.5]


def test_an_int_can_count_a_loop(library_device):
    @cb.elementwise
    def power(x, n):
        result = 1
        for _ in range(n):
            result *= x
        return result

    assert power(cb.tensor([2.0, 3.0, -1.0, 0.5]), 3).tolist() == [8, 27, -1, 0.125]


def test_kernels_helpers_and_python_call_it(library_device):
    @cb.func
    def twice(v):
        return softcap(softcap(v, 3.0), cap=2.0)

    @cb.kernel
    def capped(x: Array[f32]) -> None:
        x[cb.index()] = twice(x[cb.index()])

    values = np.array([-1, 5], np.float32)
    capped.forall(2)(values)
    expected = [-1, 2 * math.tanh(3 * math.tanh(5 / 3) / 2)]
    np.testing.assert_allclose(values, expected, rtol=1e-5)
    np.testing.assert_allclose([twice(-1.0), twice(5.0)], expected)
    np.testing.assert_allclose(twice(cb.tensor([-1.0, 5.0])).numpy(), expected, rtol=1e-5)


def test_a_rebound_name_reaches_the_next_call_and_not_a_pending_one(library_device):
    names = define(
        "GAIN = 2\n"
        "@cb.func\ndef gain(v):\n    return GAIN * v\n"
        "@cb.func\ndef square(v):\n    return v * v\n"
        "@cb.elementwise\ndef f(x):\n    return gain(x)\n"
    )
    x, results = cb.tensor([5.0], requires_grad=True), []
    for changes in ({}, {"GAIN": 3}, {"GAIN": 2}, {"gain": names["square"]}):
        names.update(changes)
        results.append(names["f"](x))
    names["gain"] = None
    assert [result.item() for result in results] == [10, 15, 10, 25]
    assert [result.backward()[x].item() for result in results] == [2, 3, 2, 10]


def test_a_loop_runs_as_long_as_each_element_needs(library_device):
    numbers = np.arange(1, 100)  # on a zero past the end, the loop would never stop
    assert collatz(cb.tensor(numbers)).tolist() == [collatz(int(n)) for n in numbers]


def test_only_real_elements_are_checked_beside_a_matmul_or_a_sum(library_device):
    @cb.elementwise
    def checked_log(v):
        assert v > 0
        return math.log(v)

    values = np.arange(1.0, 16.0).reshape(3, 5)
    x = cb.tensor(values)
    np.testing.assert_allclose(checked_log(x @ x.T).numpy(), np.log(values @ values.T), rtol=1e-5)
    np.testing.assert_allclose(checked_log(x).sum(-1).numpy(), np.log(values).sum(-1), rtol=1e-5)


def test_jit_replays_it_with_its_gradient(library_device):
    step = cb.jit(cb.grad(lambda x: softcap(x, 2.0).sum()))
    for v in (1.0, 3.0):
        np.testing.assert_allclose(step(cb.tensor([-v, v])).numpy(), [1, math.cosh(v / 2) ** -2], rtol=1e-5)


def test_cpu_runs_all_elements_at_once(cpu):
    def python_calls(size):
        x, profile = cb.tensor(np.linspace(-1, 1, size)), cProfile.Profile()
        profile.runcall(lambda: softcap(x, 2.0).numpy())
        return sum(entry.callcount for entry in profile.getstats())

    python_calls(8)  # compiles
    assert python_calls(20_000) < 2 * python_calls(8)


def test_asserts_bounds_and_prints(library_device):
    @cb.elementwise
    def pick(x, k):
        assert x < 100, f"{x} is too large"
        if x == 3:
            print("three at", k)
        powers = cb.local(f32, 2)
        powers[0], powers[1] = x, x * x
        return powers[k]

    x = cb.tensor([1.0, 2.0, 3.0, 4.0], requires_grad=True)
    result = pick(x, -1)
    with contextlib.redirect_stdout(io.StringIO()) as printed:
        assert result.tolist() == [1, 4, 9, 16]
        assert result.sum().backward()[x].tolist() == [2, 4, 6, 8]
    assert printed.getvalue() == "three at -1\n"
    with pytest.raises(cb.BoundsError, match=r"index 2 is out of range for `powers` of length 2\n.*return powers\[k\]"):
        pick(cb.tensor([1.0] * 4), 2).numpy()
    with pytest.raises(cb.KernelAssertionError, match=r"`pick`, assertion failed: 200.0 is too large"):
        pick(cb.tensor([200.0] * 4), 0).numpy()


@pytest.mark.parametrize(
    ("parameters", "body", "line", "message"),
    [
        ("x", "return x + missing", 3, "`missing`"),
        ("x", "return x[0]", 3, "run-time f32"),
        ("x", "return x + cb.index()", 3, "`cb.index()` has no meaning in an elementwise function"),
        ("x", "return x + cb.UNIT_POS", 3, "`UNIT_POS` has no meaning in an elementwise function"),
        ("x", "return cb.plane_sum(x)", 3, "has no meaning in an elementwise function"),
        ("x", "return f(x - 1)", 3, "`f` calls itself"),
        ("x", "y = x", 2, "`f` returns None"),
        ("x", "return x, 'label'", 3, "`f` returns a string"),
        ("x", "return cb.vector(x, x)", 3, "`f` returns a run-time f32x2"),
        ("x", "if x > 0: return x", 3, "the result of `f` is a run-time f32 on one path and None on another"),
        ("x: cb.i32", "return x", 2, "`x` of `f` is annotated i32, but is a run-time f32"),
        ("x, **options", "return x", 2, "`f` takes `**options`"),
    ],
)
def test_a_mistake_is_located_at_the_call(cpu, parameters, body, line, message):
    f = define(f"@cb.elementwise\ndef f({parameters}):\n    {body}\n")["f"]
    with pytest.raises(cb.CompileError, match=rf"(?s)^<cell \d+>:{line}: .*\^") as caught:
        f(cb.ones(2))
    assert message in str(caught.value)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda x: softcap(x), TypeError, r"softcap takes \(v, cap\): missing"),
        (lambda x: softcap(x, cb.ones(3)), ValueError, r"softcap cannot broadcast shapes \(2,\) and \(3,\)"),
        (lambda x: softcap(x, {}), TypeError, "argument `cap` of softcap cannot be a builtins.dict"),
        (lambda x: softcap(x.tolist(), 1.0), TypeError, "softcap needs a tensor, or only numbers"),
        (lambda x: softcap(x.numpy(), 1.0), TypeError, "softcap needs a tensor, or only numbers"),
    ],
)
def test_a_wrong_argument_is_named(cpu, call, error, message):
    with pytest.raises(error, match=message) as caught:
        call(cb.ones(2))
    assert isinstance(caught.value, cb.CubeError)


@pytest.mark.parametrize("name", ["vulkan-portable"])
def test_what_the_device_lacks_is_refused_at_the_call(name):
    with rigs.open_device(name):
        terms = [cb.tensor([float(k)]) for k in range(8)]
        total = cb.elementwise(lambda *terms: sum(terms))
        assert total(*terms[:7], 10).item() == 31
        with pytest.raises(cb.LaunchError, match=r"reads 8 tensors in one kernel, and .* has buffers for 7"):
            total(*terms)
        with pytest.raises(cb.DeviceError, match="f64 needs"):
            cb.elementwise(lambda x: f32(cb.f64(x) / 3))(terms[0])


@pytest.mark.parametrize("dtype", [np.float32, np.float16, np.int8, bool])
@pytest.mark.parametrize("constant", [0, -0.0, 1])
def test_many_choices_beside_a_constant_keep_every_bit(cpu, rng, dtype, constant):
    values = [-0.0, np.nan, -np.inf, 1.5] if np.dtype(dtype).kind == "f" else [0, -1, 5]
    x, chosen = rng.choice(values, (50, 60)).astype(dtype), rng.random((60, 50)) < 0.5
    fill, condition, y = np.array(constant).astype(dtype), cb.tensor(chosen), cb.tensor(x).T
    full = cb.full(y.shape, fill.item(), y.dtype)
    assert cb.where(condition, y, full).numpy().tobytes() == np.where(chosen, x.T, fill).tobytes()
    assert cb.where(condition, full, y).numpy().tobytes() == np.where(chosen, fill, x.T).tobytes()

"""Each op, layer and loss, with its gradient, takes all sizes in one plan that has no guards."""

import copy
import math
import re
from functools import partial

import numpy as np
import pytest

import cubepy as cb
from cubepy import nn
from cubepy.errors import VariableSizeError
from cubepy.nn import functional as F
from cubepy.tensors import trees
from tests.tensors.jit.variable import BATCH, LENGTH, assert_same
from tests.tensors.jit.variable_table import CASES, B, L, M


def with_gradients(function):
    """Its results, their gradients for the inputs and any weights, and the buffers that it leaves."""
    is_module = isinstance(function, nn.Module)

    def differentiated(*inputs):
        cb.seed(0)
        inputs, results = [cb.tensor(x, requires_grad=True) for x in inputs], []
        trees.flatten(function(*inputs), results)
        terms = [(y * cb.cos(cb.arange(y.size).reshape(y.shape))).sum() for y in results if y.requires_grad]
        found = sum(terms).backward() if terms else {}
        gradients = [found[x] for x in (*inputs, *(function.parameters() if is_module else ())) if x in found]
        return [y.detach() for y in results], gradients, [x.copy() for x in function.buffers()] if is_module else ()

    return differentiated


def check_case(case, tolerance=1e-4):
    batch, least, most = min(case.least, 1), case.least, case.most
    dims = {B: cb.Dim(B, min=batch, max=4), L: cb.Dim(L, min=least, max=most), M: cb.Dim(M, min=least, max=9)}
    sizes = [
        (3, most // 2 + 1, 5),
        (1, max(least, 1), max(least, 1)),
        (4, most, 9),
        (2, 3, 3),
        (batch, min(4, most), 7),
        (2, least, least),
    ]
    function = case.function() if isinstance(case.function, partial) else case.function
    plain, planned = map(with_gradients, (function, copy.deepcopy(function)))
    fast = cb.jit(planned, dynamic_shapes=[[[dims.get(n) for n in pattern] for pattern in case.patterns]])
    rng = np.random.default_rng(0)
    for each in sizes:
        known = dict(zip(dims, each, strict=True))
        inputs = [cb.tensor(2 * rng.standard_normal([known.get(n, n) for n in shape])) for shape in case.patterns]
        assert_same(fast(*inputs), plain(*inputs), tolerance)
    executable = fast._executables[0][1]
    assert not [(executable._symbols.show(x), line) for x, line in executable._symbols.guards.items()]
    assert len(fast._executables) == 1


@cb.kernel
def fill(out: cb.Array[cb.f32], value: cb.f32, times: cb.Const[int]):
    out[cb.index()] = value * times


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda x: list(x), "`Tensor.__iter__` cannot take the variable size `batch`"),
        (lambda x: F.conv1d(x[None], x[None]), "`conv1d` cannot take the variable size `length`"),
        (lambda x: F.max_pool1d(x, x.shape[0]), "`max_pool1d` cannot take the variable size `batch`"),
        (lambda x: F.sinusoidal_embedding(x, x.shape[1]), "`sinusoidal_embedding` cannot take"),
        (lambda x: F.interpolate(x[None], scale_factor=0.7), "Give the result's size"),
        (lambda x: cb.arange(9) < 0.3 * x.shape[1], "rounded as Python rounds it"),
        (lambda x: cb.tensor(0.29 * x.shape[1], cb.i32), "`tensor` cannot take the variable size `0.29 * length`"),
        (lambda x: x * (x.shape[1] // 0.1), "rounded as Python rounds it"),
        (lambda x: x * math.trunc(x.shape[1] / 3 + 1), "rounded as Python rounds it"),
        (lambda x: x * (x.shape[1] * 0.3 > 3), "compared as a float"),
        (lambda x: x * (x.shape[1] / 3 > math.pi), "compared as a float"),
        (lambda x: x * (x.shape[1] * np.float32(0.5) > 3), "compared as a float"),
        (lambda x: x * 3 ** x.shape[1], "cannot be a Python int"),
        (lambda x: x * np.prod(x.shape), "`math.prod`"),
        (lambda x: x * cb.log(x.shape[1]), "Wrap it in `cb.tensor`"),
        (lambda x: fill.forall(1)(cb.zeros(1), 1 / x.shape[1], 1), "`value` of kernel `fill` is `1 / length`"),
        (lambda x: fill.forall(1)(cb.zeros(1), 1, x.shape[1]), "`times` of kernel `fill` is a Const"),
        (lambda x: fill.forall(1)(cb.zeros(1), 1, x.shape), "cannot be `(batch, length)`"),
    ],
)
def test_what_cannot_vary_names_itself_and_the_line(cpu, function, message):
    line = f"test_variable_ops.py:{function.__code__.co_firstlineno}: "
    with pytest.raises(VariableSizeError, match=f"{line}.*{re.escape(message)}"):
        cb.jit(function, dynamic_shapes=[[BATCH, LENGTH]])(cb.ones((2, 3)))


def test_a_float_of_sizes_is_rounded_as_python_s_is(library_device):
    def floats(n):
        return [
            n / 7,
            n / 8,
            n * 0.3,
            0.29 * n + 0.1,
            n / -0.7,
            (n + 1) * (1 / 3),
            1e-5 / n,
            n // 2.5,
            2**20 * n**3,
            -(2**20) * n**3,
        ]

    fast = cb.jit(lambda x: cb.tensor(floats(x.shape[0])) + 0 * x[0], dynamic_shapes=[[LENGTH]])
    for n in range(1, 71):
        np.testing.assert_array_equal(fast(cb.ones(n)).numpy(), np.float32(floats(n)))


@pytest.mark.parametrize(
    "function",
    [
        lambda n: cb.tensor([math.trunc((n - 9) / 2), math.trunc((n - 9) / -3), math.floor(n * 0.25 + 0.5)]),
        lambda n: cb.tensor([max(n / 8, 1.0), min(n / 4, math.pi), min(n / -2, -math.inf)]),
        lambda n: cb.tensor([n / 10 > 0.3, n / 10 == 0.7, n / -3 <= -4, 3 / (n - 5.5) < n / 7, n < 50 / n]),
        lambda n: cb.arange(-n / 2, n / 2),
        lambda n: cb.arange(0.5, n / 4, 0.75),
    ],
)
def test_a_quotient_of_sizes_compares_and_rounds_as_python_s_does(cpu, function):
    fast = cb.jit(lambda x: function(x.shape[0]), dynamic_shapes=[[LENGTH]])
    for n in range(1, 20):
        assert_same(fast(cb.ones(n)), function(n))


def test_a_float_of_large_sizes_is_whole_where_python_s_is(library_device):
    def floats(n):
        return [n * 0.333, (n * n) ** 0.5, n * -0.333, n * 0.333 - 50_000]

    fast = cb.jit(lambda x: cb.tensor(floats(x.shape[0])) + 0 * x[0], dynamic_shapes=[[cb.Dim("n", max=500_000)]])
    for n in range(1000, 500_000, 7000):
        found = fast(cb.ones(n)).tolist()
        assert found[0] == n * 333 // 1000 and (n > 4096 or found[1] == n)
        assert found[2:] == [-found[0], found[0] - 50_000]
    assert [fast(cb.ones(n))[0].item() for n in range(1, 40)] == [np.float32(n * 0.333) for n in range(1, 40)]


def test_integers_of_sizes_are_exact(cpu):
    def integers(x):
        n = x.shape[0]
        return cb.full((), 3**20 * n**3, cb.i64), cb.tensor([n / 3, n * -0.75], cb.i32)

    fast = cb.jit(integers, dynamic_shapes=[[LENGTH]])
    for n in range(1, 71, 4):
        assert [each.tolist() for each in fast(cb.ones(n))] == [3**20 * n**3, [int(n / 3), int(n * -0.75)]]


@pytest.mark.parametrize("name", CASES)
def test_one_plan_gives_what_plain_calls_give(cpu, name):
    check_case(CASES[name])

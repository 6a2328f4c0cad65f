"""The table of ops against NumPy: values with NaN and infinity, and gradients by central differences in float64.

Each new formula, dtype and rank is a kernel to compile. So `cpu` takes many cases, and the other devices one.
"""

import math
import warnings
from typing import NamedTuple

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import cubepy as cb
from tests.tensors.ops.op_table import OPS, Pick, Reference

NUMPY = Reference()


class Case(NamedTuple):
    shape: tuple[int, ...]
    dtype: type
    is_strided: bool
    has_specials: bool
    seed: int


def cases(op, dtypes):
    sizes = st.sampled_from([2, 3, 1, 4, 5, 7, *[0] * op.takes_empty])
    shapes = st.lists(sizes, min_size=op.least_rank, max_size=4).map(tuple).filter(lambda shape: math.prod(shape) < 65)
    return st.builds(Case, shapes, st.sampled_from(dtypes), st.booleans(), st.booleans(), st.integers(0, 1 << 30))


def values_for(case):
    rng, dtype = np.random.default_rng(case.seed), np.dtype(case.dtype)
    if dtype.kind != "f":
        return np.asarray(rng.integers(*{"b": (0, 2), "u": (0, 9), "i": (-4, 5)}[dtype.kind], case.shape), dtype)
    values = rng.integers(-8, 9, case.shape) / 4
    specials = rng.choice([np.nan, np.inf, -np.inf], case.shape)
    return np.where(rng.random(case.shape) < 0.15 * case.has_specials, specials, values).astype(dtype)


def seen(base, case):
    """The same elements as `base`, from a view of something larger if the case says so."""
    return base[::-2].T if case.is_strided and case.shape else base


def base_for(values, case):
    return np.repeat(values.T[::-1], 2, 0) if case.is_strided and case.shape else values


def results(op, library, x, case):
    with warnings.catch_warnings(), np.errstate(all="ignore"):
        if library is NUMPY:
            warnings.simplefilter("ignore", RuntimeWarning)  # such as for the mean of nothing
        found = op.formula(library, x, Pick(case.seed))
    return list(found) if isinstance(found, tuple | list) else [found]


def require_values(op, case):
    values = values_for(case)
    found = results(op, cb, seen(cb.tensor(base_for(values, case)), case), case)
    for tensor, expected in zip(found, map(np.asarray, results(op, NUMPY, values, case)), strict=True):
        if expected.dtype.itemsize == 8:
            expected = expected.astype(f"{expected.dtype.kind}4")
        assert (tensor.shape, tensor.dtype.dtype) == (expected.shape, expected.dtype)
        if op.is_exact or expected.dtype.kind != "f":
            np.testing.assert_array_equal(tensor.numpy(), expected)
        else:
            np.testing.assert_allclose(tensor.numpy(), expected, rtol=1e-5, atol=1e-6)


def smooth_values(case):
    """Distinct, and away from 0 and from whole numbers, where ops have corners."""
    rng, size = np.random.default_rng(case.seed), math.prod(case.shape)
    sizes = (rng.choice(90, size, replace=False) + 40 + rng.uniform(0.2, 0.8, size)) / 80
    return (sizes * rng.choice([-1, 1], size)).reshape(case.shape).astype(np.float32).astype(np.float64)


def weighted_loss(op, library, x, case, power=1):
    rng, floats = np.random.default_rng(case.seed), (cb.f32, cb.f64, np.float64)
    found = [result for result in results(op, library, x, case) if any(result.dtype == kind for kind in floats)]
    with np.errstate(invalid="ignore"):
        return sum((result**power * rng.integers(-9, 10, result.shape)).sum() for result in found)


def slopes(function, values, step=1e-6):
    steps = np.eye(values.size).reshape(values.size, *values.shape) * step
    return np.reshape([function(values + h) - function(values - h) for h in steps], values.shape) / (2 * step)


def require_gradient(op, case):
    values = smooth_values(case)
    base = cb.tensor(base_for(values, case), requires_grad=True)
    loss = weighted_loss(op, cb, seen(base, case), case)
    if not np.isfinite(weighted_loss(op, NUMPY, values, case)):  # such as the variance of nothing
        return
    expected = slopes(lambda x: weighted_loss(op, NUMPY, np.asarray(x), case), values)
    found = seen(loss.backward()[base].numpy(), case) if getattr(loss, "requires_grad", False) else 0 * values
    np.testing.assert_allclose(found, expected, rtol=1e-4, atol=1e-5 * np.abs(expected).max(initial=1))


def require_second_order(op, case):
    """Of a loss in cubes of the results, so that even a linear op's gradient is differentiated."""
    values, direction = smooth_values(case), np.random.default_rng(case.seed).uniform(-1, 1, case.shape)

    def loss(library, x):
        return weighted_loss(op, library, x, case, power=3) + (x**3).sum()

    def slope(x):
        return (loss(NUMPY, np.asarray(x + 1e-4 * direction)) - loss(NUMPY, np.asarray(x - 1e-4 * direction))) / 2e-4

    if np.isfinite(loss(NUMPY, values)):
        found = cb.grad(lambda x: (cb.grad(lambda y: loss(cb, y))(x) * direction).sum())(cb.tensor(values, cb.f64))
        expected = slopes(slope, values, 1e-4)
        np.testing.assert_allclose(found.numpy(), expected, rtol=1e-4, atol=1e-5 * np.abs(expected).max(initial=1))


@pytest.mark.parametrize("name", OPS)
def test_values_in_many_shapes(cpu, name):
    @settings(max_examples=25)
    @given(cases(OPS[name], OPS[name].dtypes))
    def check(case):
        require_values(OPS[name], case)

    check()


@pytest.mark.parametrize("name", [name for name, op in OPS.items() if np.float32 in op.dtypes])
def test_gradients_in_many_shapes(cpu, name):
    @settings(max_examples=8)
    @given(cases(OPS[name], [np.float32]))
    def check(case):
        require_gradient(OPS[name], case)

    check()


@pytest.mark.parametrize("name", [name for name, op in OPS.items() if np.float32 in op.dtypes])
@pytest.mark.parametrize("seed", [0, 4])
def test_second_order(cpu, name, seed):
    require_second_order(OPS[name], Case((3, 4), np.float64, is_strided=False, has_specials=False, seed=seed))


@pytest.mark.parametrize("name", OPS)
def test_on_each_device(library_device, name):
    op, case = OPS[name], Case((3, 5), OPS[name].dtypes[0], is_strided=True, has_specials=True, seed=4)
    require_values(op, case)
    if case.dtype is np.float32:
        require_gradient(op, case)


def test_ops_with_kernels_of_their_own_are_replayed(library_device):
    def step(x, rows):
        noisy = cb.concat([x, cb.randint(3, high=9)])
        noisy[rows] = cb.top_k(noisy, 2).values
        noisy[noisy > 7] = 0
        return cb.cumulative_sum(noisy)[rows]

    def run(function):
        cb.seed(1)
        return [function(cb.tensor([k, 5, 1]), cb.tensor([k, -1])).tolist() for k in range(4)]

    assert run(cb.jit(step)) == run(step)

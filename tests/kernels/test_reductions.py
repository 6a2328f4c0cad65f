"""Reductions against NumPy."""

import numpy as np
import pytest

import cubepy as cb

CASES = [
    ((), None),
    ((1,), 0),
    ((7, 13), 1),
    ((7, 13), 0),
    ((5, 200), -1),
    ((3, 1001), 1),
    ((2, 20_001), 1),
    ((100_003,), None),
    ((700, 8), 0),
    ((3, 130, 5), 1),
    ((4, 5, 6), (0, 2)),
    ((4, 5, 6), ()),
    ((0, 4), 0),
    ((0, 4), 1),
]


@pytest.mark.parametrize(("shape", "axis"), CASES, ids=str)
def test_integer_sums_are_exact(library_device, rng, shape, axis):
    values = rng.integers(-(2**31), 2**31, shape, np.int32)
    total = cb.tensor(values).sum(axis, dtype=cb.i32)
    np.testing.assert_array_equal(total.numpy(), values.sum(axis, np.int32), strict=True)


@pytest.mark.parametrize("name", ["sum", "mean", "max", "min", "argmax", "argmin"])
@pytest.mark.parametrize("axis", [None, 0, 1])
def test_floats(library_device, rng, name, axis):
    values = rng.random((37, 101), np.float32) + 1
    expected = getattr(values.astype(np.float64), name)(axis, keepdims=True)
    result = getattr(cb, name)(cb.tensor(values), axis, keepdims=True)
    assert result.shape == expected.shape
    np.testing.assert_allclose(result.numpy(), expected, rtol=1e-6)


def test_views(library_device, rng):
    values = rng.integers(0, 100, (6, 10, 14), np.int32)
    x = cb.tensor(values)
    np.testing.assert_array_equal(x.T.sum(0).numpy(), values.T.sum(0))
    np.testing.assert_array_equal(x[1:, ::-3].max((1, 2)).numpy(), values[1:, ::-3].max((1, 2)))


@pytest.mark.parametrize("axis", [0, 1])
def test_long_float_sums_do_not_drift(library_device, axis):
    x = cb.full((300_000, 4)[:: 1 - 2 * axis], 0.1)  # added one by one in f32, these are off by 0.3%
    np.testing.assert_allclose(x.sum(axis).numpy(), [300_000 * float(np.float32(0.1))] * 4, rtol=2e-6)


def test_narrow_types_add_up_in_wide_ones(library_device):
    assert cb.ones(4097, cb.f16).mean().item() == 1
    assert cb.ones(6000, cb.f16).sum().item() == 6000
    assert cb.full(1001, 255, cb.u8).sum().item() == 255_255
    assert cb.tensor(np.arange(1001) % 3 == 0).sum().item() == 334


def test_nan_wins_and_ties_go_to_the_first(library_device):
    values = np.array([[1, np.nan, 5, np.nan, 0], [-np.inf] * 5, [2, 7, 7, 0, 0]], np.float32)
    for name in ("max", "min", "argmax", "argmin"):
        np.testing.assert_array_equal(getattr(cb.tensor(values), name)(1).numpy(), getattr(values, name)(1))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: cb.ones((2, 3)).sum(2), r"axis 2 is out of range for shape \(2, 3\)"),
        (lambda: cb.ones((2, 3)).sum((0, -2)), "name one axis twice"),
        (lambda: cb.ones((0, 3)).max(0), "no max along an empty axis"),
    ],
)
def test_bad_axes(cpu, call, message):
    with pytest.raises(ValueError, match=message):
        call()

"""The kernels behind scans, sorts, joins, gathers and scatters, at sizes on both sides of their chunks and runs."""

import numpy as np
import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

import cubepy as cb

LENGTHS = st.sampled_from([0, 1, 15, 16, 17, 31, 32, 33, 64, 65, 257, 260, 1031])
SIDES = st.sampled_from([1, 3, 4, 0])


@settings(max_examples=10)
@given(SIDES, LENGTHS, SIDES)
@example(2, 4100, 1)
@example(1, 4099, 3)
def test_scans(library_device, blocks, length, columns):
    values = np.random.default_rng(0).integers(-99, 99, (blocks, length, columns), np.int32)
    np.testing.assert_array_equal(cb.cumulative_sum(cb.tensor(values), 1).numpy(), values.cumsum(1))


def test_a_scan_of_many_columns(vulkan, rng):
    values = rng.integers(0, 99, (259, 1 << 14), np.int32)
    np.testing.assert_array_equal(cb.cumulative_sum(cb.tensor(values), 0).numpy(), values.cumsum(0))


def test_a_running_sum_of_halves_accumulates_in_f32(library_device):
    result = cb.cumulative_sum(cb.tensor(np.ones(3001), cb.f16))
    np.testing.assert_array_equal(result.numpy(), np.arange(1, 3002).astype(np.float16), strict=True)


@settings(max_examples=10)
@given(SIDES, LENGTHS, st.floats(0, 1))
@example(2, 1031, 1)
@example(3, 1031, 0.005)
@example(1, 1031, 0.1)
def test_sorts_are_stable_and_put_nan_last(library_device, rows, length, share):
    pool = np.array([-np.inf, -0.0, 0.0, np.inf, np.nan, *np.linspace(-9, 9, 40)], np.float32)
    values, k = np.random.default_rng(0).choice(pool, (rows, length)), round(length * share)
    x, ranks = cb.tensor(values), np.searchsorted(np.sort(pool), values)
    np.testing.assert_array_equal(cb.argsort(x).numpy(), np.argsort(values, stable=True))
    np.testing.assert_array_equal(cb.top_k(x, k).indices.numpy(), np.argsort(-ranks, stable=True)[:, :k])


@settings(max_examples=6)
@given(SIDES, st.sampled_from([1, 5, 67]), LENGTHS, SIDES)
@example(3, 5, 257, 4)
def test_gathers_and_their_sums(library_device, blocks, length, count, columns):
    rng = np.random.default_rng(0)
    values, indices = rng.integers(0, 9, (blocks, length, columns)), rng.integers(0, length, count)
    x = cb.tensor(values, cb.f32, requires_grad=True)
    rows = cb.take(x, indices, 1)
    np.testing.assert_array_equal(rows.numpy(), values[:, indices])
    counts = np.broadcast_to(np.bincount(indices, minlength=length)[:, None], values.shape)
    np.testing.assert_array_equal(rows.sum().backward()[x].numpy(), counts)


@settings(max_examples=8)
@given(SIDES, st.lists(st.sampled_from([4, 8, 3, 0, 1]), min_size=1, max_size=4), SIDES)
@example(3, [4, 8, 3, 1, 4], 1)
def test_joins_with_and_without_whole_vectors(library_device, blocks, lengths, columns):
    rng = np.random.default_rng(0)
    parts = [rng.random((blocks, length, columns)).astype(np.float16) for length in lengths]
    np.testing.assert_array_equal(cb.concat(list(map(cb.tensor, parts)), 1).numpy(), np.concat(parts, 1), strict=True)


@pytest.mark.parametrize("dtype", [cb.bool, cb.i8, cb.bf16, cb.f64], ids=str)
def test_narrow_and_wide_dtypes(library_device, rng, dtype):
    if dtype is cb.f64 and "f64" not in library_device.features:
        with pytest.raises(cb.DeviceError, match="f64 needs"):
            cb.arange(3.0, dtype=dtype)
        return
    values, indices = rng.integers(-5, 6, (37, 4)).astype(dtype.dtype), rng.integers(0, 37, (37, 1))
    x, total = cb.tensor(values, dtype), values.copy()
    np.add.at(total, indices[:, 0], values)
    joined = cb.concat([x, cb.sort(x, 0)])[cb.arange(73, -1, -1)]
    np.testing.assert_array_equal(joined.numpy(), np.concat([values, np.sort(values, 0)])[::-1], strict=True)
    np.testing.assert_array_equal(cb.scatter_add(x, indices, x, 0).numpy(), total, strict=True)

"""Elementwise kernels that read a large transposed operand."""

import numpy as np
import pytest

import cubepy as cb


@pytest.mark.parametrize(
    ("shape", "axes", "dtype"),
    [((264, 251), (1, 0), np.float32), ((264, 251), (1, 0), np.float16), ((3, 12, 12, 157), (0, 3, 1, 2), np.int32)],
)
def test_a_last_band_that_is_not_whole(vulkan, rng, shape, axes, dtype):
    values = rng.integers(0, 1000, shape).astype(dtype)
    other = rng.integers(0, 1000, values.transpose(axes).shape).astype(dtype)
    added = cb.jit(lambda x, y: cb.permute_dims(x, axes) + y)
    np.testing.assert_array_equal(added(values, other).numpy(), values.transpose(axes) + other)
    assert added.plan.kernels == ("elementwise_in_bands: add",)

"""Resizing by a factor picks PyTorch's pixels, where the size is rounded down and where a source is on a border."""

import itertools

import numpy as np
import pytest

import cubepy as cb
from cubepy.nn import functional as F

FACTORS = [1 / 3, 0.6, 0.7, 0.99, 1.01, 1.1, 1.3, 2.05, 2.3]
SHAPES = [(7,), (210,), (7, 10), (9, 125), (5, 4, 7)]
SMOOTH = {1: ["linear"], 2: ["bilinear", "bicubic"], 3: ["trilinear"]}


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("shape", SHAPES, ids=str)
def test_each_mode_and_factor(shape, dtype, cpu, torch, rng):
    x, modes = rng.standard_normal((1, 2, *shape)).astype(dtype), ["nearest", "nearest-exact", "area"]
    for mode, factor, recomputes in itertools.product(modes + SMOOTH[len(shape)], FACTORS, [None, True]):
        options = {"scale_factor": factor, "mode": mode, "recompute_scale_factor": recomputes}
        expected = torch.nn.functional.interpolate(torch.tensor(x), **options).numpy()
        found = F.interpolate(cb.tensor(x, dtype), **options).numpy()
        np.testing.assert_allclose(found, expected, atol=2e-4, err_msg=str(options), strict=True)

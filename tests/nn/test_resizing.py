"""Resizing by a factor picks PyTorch's pixels, where the size is rounded down and where a source is on a border."""

import itertools

import numpy as np
import pytest

import cubepy as cb
from cubepy.errors import ArgumentError, VariableSizeError
from cubepy.nn import functional as F
from cubepy.nn.layers.resampling_axes import as_ratio
from cubepy.tensors.ops.quotients import nearest_quotient, quotient_error
from tests.nn.twins import require_same
from tests.tensors.jit.variable import BATCH, LENGTH, check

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


@pytest.mark.parametrize("mode", ["nearest", "nearest-exact", "area"])
def test_sources_on_a_border_fall_to_one_side_on_every_device(mode, library_device, torch):
    for before, after in [(4, 12), (26, 64), (14, 46), (6, 74), (20, 6), (30, 58), (44, 26), (2, 82)]:
        x = np.arange(before, dtype=np.float32).reshape(1, 1, before)
        expected = torch.nn.functional.interpolate(torch.tensor(x), after, mode=mode)
        np.testing.assert_allclose(F.interpolate(cb.tensor(x), after, mode=mode).numpy(), expected, rtol=1e-6)


def test_means_whose_bounds_overflow_a_product(cpu, rng):
    x, place = rng.standard_normal(100_003), np.arange(50_000)
    starts, ends, sums = place * x.size // 50_000, -(-(place + 1) * x.size // 50_000), np.cumsum(np.append(0, x))
    found = F.adaptive_avg_pool1d(cb.tensor(x[None]), 50_000).numpy()[0]
    np.testing.assert_allclose(found, (sums[ends] - sums[starts]) / (ends - starts), atol=1e-6)


def test_quotients_have_the_bits_of_a_cpu(gpu, rng):
    a, b = np.float32([rng.integers(-50, 9000, 4000) / 2, np.append(rng.integers(1, 99, 2000), rng.random(2000))])
    np.testing.assert_array_equal(nearest_quotient(cb.tensor(a), cb.tensor(b)).numpy(), a / b)
    np.testing.assert_allclose(
        quotient_error(cb.tensor(a), cb.tensor(b)).numpy() / abs(a / b + 1e-9),
        (np.float64(a) / b - a / b) / abs(a / b + 1e-9),
        atol=1e-13,
    )


@pytest.mark.parametrize("real", [cb.f32, cb.f64])
def test_a_ratio_stands_for_a_factor_only_where_they_agree(real):
    lengths, factors = np.arange(1, 4000), [*FACTORS, 0.5, 2, 1 / 300, 1 / 41, 0.1]
    ratios = {factor: ratio for factor in factors if (ratio := as_ratio(factor, real, 4000))}
    assert {0.5, 2, 1 / 3, 0.1} <= ratios.keys()
    for factor, ratio in ratios.items():
        products = lengths.astype(real.dtype) * real.dtype.type(factor)
        np.testing.assert_array_equal(np.floor(products), lengths * ratio.numerator // ratio.denominator)


@pytest.mark.parametrize("mode", ["bilinear", "bicubic"])
def test_antialiasing(mode, cpu, torch, rng):
    sizes = [{"size": size} for size in [(3, 4), (1, 1), (11, 5), (20, 29), (4, 13)]]
    for options, aligns in itertools.product(sizes + [{"scale_factor": f} for f in (0.45, 1.7)], [False, True]):
        options = {**options, "mode": mode, "antialias": True, "align_corners": aligns}
        require_same(
            torch, F.interpolate, torch.nn.functional.interpolate, rng.standard_normal((2, 2, 11, 13)), **options
        )
    x, options = rng.standard_normal((1, 1, 11, 30)), {"scale_factor": 1.05, "mode": mode, "antialias": True}
    expected = torch.nn.functional.interpolate(torch.tensor(x), **options)  # whose gradient resizes both axes
    np.testing.assert_allclose(F.interpolate(cb.tensor(x), **options).numpy(), expected, atol=2e-5)
    with pytest.raises(ArgumentError, match="antialias is for"):
        F.interpolate(cb.ones((1, 1, 4, 4)), 2, antialias=True)


SIDES = ((1, 26), (2, 1), (1, 70), (3, 14), (1, 44))
RESIZINGS = {
    "doubled": lambda x: F.interpolate(x, scale_factor=2),
    "by a third": lambda x: F.interpolate(F.pad(x, (2, 0)), scale_factor=1 / 3, mode="nearest-exact"),
    "to a fixed size": lambda x: F.interpolate(x, (5, 46)),
    "to a variable size": lambda x: F.interpolate(x, (x.shape[3], 2 * x.shape[3] + 12)),
    "bilinear": lambda x: F.interpolate(x, scale_factor=2.5, mode="bilinear"),
    "bicubic": lambda x: F.interpolate(x, (x.shape[3], 9), mode="bicubic", align_corners=True),
    "antialiased": lambda x: F.interpolate(x, (x.shape[3], 9), mode="bilinear", antialias=True),
    "area": lambda x: F.interpolate(x, (x.shape[3], 9), mode="area"),
    "windows": lambda x: F.fold(F.unfold(x, 3, padding=1, stride=2), x.shape[2:], 3, padding=1, stride=2),
    "sampled": lambda x: F.grid_sample(x, F.affine_grid(x[:, :, :3, 0] / 4, x.shape), padding_mode="reflection"),
}


@pytest.mark.parametrize("device", ["cpu", pytest.param("vulkan", marks=pytest.mark.exhaustive)], indirect=True)
@pytest.mark.parametrize("function", RESIZINGS.values(), ids=list(RESIZINGS))
def test_one_plan_serves_all_sizes(function, device):
    check(function, (BATCH, 2, 4, LENGTH), sizes=SIDES)


def test_a_factor_that_no_ratio_stands_for_is_refused_for_variable_sizes(cpu):
    with pytest.raises(VariableSizeError, match=r"times 0\.7"):
        check(lambda x: F.interpolate(x, scale_factor=0.7), (BATCH, 2, LENGTH), sizes=SIDES)

"""`grid_sample`, `affine_grid`, `unfold` and `fold` agree with PyTorch's, and so do their gradients."""

import itertools

import numpy as np
import pytest

import cubepy as cb
from cubepy import nn
from cubepy.errors import ArgumentError, ShapeError
from cubepy.nn import functional as F
from tests.nn.twins import require_same


@pytest.mark.parametrize(
    ("mode", "size"), [("bilinear", (5, 9)), ("bicubic", (5, 1)), ("bicubic", (5, 9)), ("bilinear", (3, 2, 5))]
)
def test_grid_sample(mode, size, cpu, torch, rng):
    x, grid = rng.standard_normal((2, 3, *size)), rng.uniform(-3.2, 3.2, (2, *[4] * len(size), len(size)))
    grid[0, 0], grid[0, 1] = -1, 1
    for padding, aligns in itertools.product(["zeros", "border", "reflection"], [False, True]):
        options = {"mode": mode, "padding_mode": padding, "align_corners": aligns}
        require_same(torch, F.grid_sample, torch.nn.functional.grid_sample, x, grid, **options)


def test_nearest_samples(cpu, torch, rng):
    x, grid = rng.standard_normal((2, 3, 5, 4)), rng.integers(-12, 13, (2, 6, 7, 2)) / 4
    for padding, aligns in itertools.product(["zeros", "border", "reflection"], [False, True]):
        options = {"mode": "nearest", "padding_mode": padding, "align_corners": aligns}
        require_same(torch, F.grid_sample, torch.nn.functional.grid_sample, x, **options, grid=grid)


def test_nearest_samples_give_the_grid_a_gradient_of_zeros(cpu, torch, rng):
    x, grid = rng.standard_normal((2, 3, 5, 4)), rng.uniform(-1, 1, (2, 6, 7, 2))
    options = {"mode": "nearest", "align_corners": False}
    require_same(torch, F.grid_sample, torch.nn.functional.grid_sample, x, grid, **options)


@pytest.mark.filterwarnings("ignore:Since version 1.3.0")
@pytest.mark.parametrize("size", [(2, 3, 4, 5), (1, 3, 1, 2), (2, 1, 2, 3, 4)])
def test_affine_grid(size, cpu, torch, rng):
    theta = rng.standard_normal((size[0], len(size) - 2, len(size) - 1))
    for aligns in (False, True):
        require_same(torch, F.affine_grid, torch.nn.functional.affine_grid, theta, size=size, align_corners=aligns)


@pytest.mark.parametrize("batch", [(), (2,)])
@pytest.mark.parametrize("window", [(1,), (3,), ((2, 3), (2, 1), (1, 2), (3, 2))])
def test_unfold_and_fold(batch, window, cpu, torch, rng):
    x = rng.standard_normal((*batch, 3, 7, 6))
    require_same(torch, nn.Unfold(*window), torch.nn.Unfold(*window), x)
    columns = rng.standard_normal(F.unfold(cb.tensor(x), *window).shape)
    require_same(torch, nn.Fold((7, 6), *window), torch.nn.Fold((7, 6), *window), columns)


def test_together_on_a_device(gpu, torch, rng):
    def warp(f):
        def function(x, theta):
            y = f.grid_sample(x, f.affine_grid(theta, (2, 3, 7, 9), False), align_corners=False)
            y = f.fold(f.unfold(y, 3, padding=1, stride=2), (7, 9), 3, padding=1, stride=2)
            return f.interpolate(y, (3, 4), mode="bicubic", antialias=True)

        return function

    x, theta = rng.standard_normal((2, 3, 5, 4)), rng.standard_normal((2, 2, 3))
    require_same(torch, warp(F), warp(torch.nn.functional), x, theta)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda x: F.grid_sample(x, x), ShapeError, "does not fit"),
        (lambda x: F.grid_sample(x, x[..., :2], "linear"), ArgumentError, "bilinear, nearest"),
        (lambda x: F.affine_grid(x[0], (1, 1, 2, 2)), ShapeError, "takes matrices"),
        (lambda x: F.unfold(x, 5), ShapeError, "window spans"),
        (lambda x: F.fold(x[0], 4, 2), ShapeError, r"channels \* 4, 9"),
    ],
)
def test_refusals(call, error, message, cpu):
    with pytest.raises(error, match=message):
        call(cb.tensor(np.ones((1, 1, 4, 4))))

"""Activations agree with PyTorch's, also at their corners and far from zero."""

import math

import numpy as np
import pytest

import cubepy as cb
from cubepy import nn
from cubepy.nn import functional
from tests.nn.twins import require_same, twins

VALUES = np.append(np.linspace(-7, 7, 29), [-1e4, -100, -21, -1e-6, 21, 100, 1e4]).reshape(2, 3, 6)
PLAIN = "ReLU ReLU6 Hardtanh LeakyReLU PReLU ELU CELU SELU Sigmoid LogSigmoid Hardsigmoid Tanh Softsign Softplus SiLU"
CASES = [(name, ()) for name in f"{PLAIN} Hardswish Mish GELU GLU".split()] + [
    ("Hardtanh", (-2.5, 0.5)),
    ("LeakyReLU", (0.3,)),
    ("PReLU", (3, 0.1)),
    ("ELU", (0.4,)),
    ("CELU", (2.5,)),
    ("Softplus", (2.0, 3.0)),
    ("GELU", ("tanh",)),
    ("GLU", (0,)),
    ("Softmax", (1,)),
    ("LogSoftmax", (-1,)),
]


@pytest.mark.parametrize(("name", "args"), CASES, ids=str)
def test_values_and_gradients(cpu, torch, name, args):
    require_same(torch, *twins(torch, lambda nn: getattr(nn, name)(*args)), VALUES)


@pytest.mark.parametrize("name", ["sigmoid", "mish", "selu", "hardswish"])
def test_each_kind_of_formula_on_each_device(library_device, torch, name):
    require_same(torch, getattr(functional, name), getattr(torch.nn.functional, name), VALUES)


@pytest.mark.parametrize(("name", "args"), CASES, ids=str)
def test_halves_stay_halves_and_nan_stays_nan(cpu, name, args):
    result = getattr(nn, name)(*args)(cb.full((2, 3, 2), np.nan, cb.f16))
    assert result.dtype == cb.f16
    assert np.isnan(result.numpy()).all()


def test_gelu_of_every_half_is_within_one_step(gpu):
    x = np.arange(1 << 16).astype(np.uint16).view(np.float16)
    x = x[np.isfinite(x)]
    exact = np.array([value * math.erfc(-value / math.sqrt(2)) / 2 for value in x.tolist()])
    np.testing.assert_allclose(functional.gelu(cb.tensor(x)).numpy(), exact, rtol=2**-10, atol=2**-24)


@pytest.mark.parametrize("layer", [nn.SiLU, nn.ReLU6, nn.ELU])
def test_inplace_changes_the_input(cpu, layer):
    x = cb.tensor(VALUES)
    layer(inplace=True)(x)
    np.testing.assert_array_equal(x.numpy(), layer()(cb.tensor(VALUES)).numpy())


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda x: functional.glu(x), "odd length"),
        (lambda x: functional.hardtanh(x, 1, 0), "above its max_val"),
        (lambda x: functional.celu(x, 0), "cannot be 0"),
        (lambda x: functional.silu(x.astype(int), inplace=True), "cannot be stored"),
        (lambda x: functional.sigmoid([1.0]), "sigmoid"),
        (lambda x: nn.PReLU(2)(x), "one for each channel"),
    ],
)
def test_mistakes(cpu, call, message):
    with pytest.raises(cb.CubeError, match=message):
        call(cb.zeros((2, 3)))

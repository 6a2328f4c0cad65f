"""Packed weights give what their unpacked values give."""

import numpy as np
import pytest

import cubepy as cb
from cubepy.kernels.matmul.weight_formats import symmetric
from cubepy.nn import functional
from cubepy.tensors.ops import packing


def packed(rng, shape, bits, block):
    """A function that gives the weight, and its values in float64."""
    rows, depth = shape[0], int(np.prod(shape[1:]))
    codes = rng.integers(-(2 ** (bits - 1)), 2 ** (bits - 1), (rows, depth))
    scales = (rng.random((rows, -(-depth // block))) / 2**bits).astype(np.float16)
    values = (codes * scales.astype(np.float64).repeat(block, 1)[:, :depth]).reshape(rows, *shape[2:], shape[1])
    stored = cb.tensor(packing.pack(codes, bits)), cb.tensor(scales)
    return lambda: packing.unpacked(stored, shape, symmetric(bits, block)), np.moveaxis(values, -1, 1)


@pytest.mark.parametrize(("bits", "block"), [(4, 8), (8, 42)])
def test_unpacking(library_device, rng, bits, block):
    weight, values = packed(rng, (5, 7, 2, 3), bits, block)
    np.testing.assert_array_equal(weight().numpy(), values)
    np.testing.assert_array_equal(packing.as_rows(values)[:, :7], values[:, :, 0, 0])


@pytest.mark.parametrize(("bits", "block", "depth"), [(4, 32, 72), (8, 72, 72), (4, 16, 35)])
@pytest.mark.parametrize("rows", [1, 9])
def test_products_read_them_packed(gpu, rng, bits, block, depth, rows):
    (weight, values), x = packed(rng, (200, depth), bits, block), rng.standard_normal((rows, depth))
    layer = cb.jit(lambda x: functional.linear(x, weight()[4:]))
    np.testing.assert_allclose(layer(x).numpy(), x @ values[4:].T, atol=1e-5)
    assert layer.plan.memory < 4 * values.size


def test_convolutions_read_them_packed(gpu, torch, rng):
    (weight, values), x = packed(rng, (96, 8, 3, 3), 4, 32), rng.standard_normal((1, 16, 5, 5))
    layer = cb.jit(lambda x: functional.conv2d(x, weight(), groups=2))
    np.testing.assert_allclose(
        layer(x).numpy(), torch.conv2d(torch.tensor(x), torch.tensor(values), groups=2), atol=1e-5
    )
    assert layer.plan.memory < 4 * values.size


def test_widened_halves_are_read_as_halves(gpu, rng):
    weight, x = cb.tensor(rng.standard_normal((200, 72)), cb.f16), rng.standard_normal((9, 72))
    layer = cb.jit(lambda x: functional.linear(x, weight.astype(cb.f32)))
    np.testing.assert_allclose(layer(x).numpy(), x @ weight.numpy().T, atol=1e-4)
    assert layer.plan.memory < 4 * weight.size

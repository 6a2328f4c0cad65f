"""Fused GEMV, against NumPy in float64."""

from dataclasses import replace

import numpy as np
import pytest

import cubepy as cb
from cubepy.nn import functional
from tests.kernels.forcing import patched
from tests.kernels.test_packing import packed


def normalised(x):
    centred = x - x.mean(-1, keepdims=True)
    return centred / ((centred * centred).mean(-1, keepdims=True) + 1e-5) ** 0.5


def kernels_of(function, rng, depth, columns, dtype=cb.f32):
    """Checks `function(x, weight)`, which takes tensors or arrays and gives a list of them."""
    x, weight = (
        cb.tensor(rng.standard_normal(shape) * scale, dtype)
        for shape, scale in (((1, depth), 1), ((columns, depth), depth**-0.5))
    )
    fast, tolerance = cb.jit(function), 1e-5 if dtype is cb.f32 else 1e-2
    expected = function(x.numpy().astype(float), weight.numpy().astype(float))
    for results in (fast(x, weight), function(x, weight)):
        for result, wanted in zip(results, expected, strict=True):
            np.testing.assert_allclose(result.numpy(), wanted, tolerance, tolerance)
    return [name.partition(":")[0] for name in fast.plan.kernels]


@pytest.mark.parametrize(("depth", "columns", "dtype"), [(132, 5, cb.f32), (1288, 19, cb.f16)], ids=str)
def test_a_norm_and_its_projection_are_one_kernel(gpu, rng, depth, columns, dtype):
    assert kernels_of(lambda x, w: [normalised(x) @ w.T + 1], rng, depth, columns, dtype) == ["fused_gemv"]


def residual_and_mean(x, w):
    total = x * 2 + 1
    mean = total.mean(-1, keepdims=True)
    return [(total - mean) @ w.T, total, mean]


def three_projections(x, w):
    row = normalised(x)
    return [row @ w[:4].T, row @ w[4:8].T, row @ w[8:].T]


def added_to_its_own_product(x, w):
    row = normalised(x)
    return [row @ w.T + row]


def read_earlier_by_another_kernel(x, w):
    row = normalised(x)
    return [row[:, ::-1] @ w[:4].T, row @ w[4:].T]


def read_later_by_another_kernel(x, w):
    return read_earlier_by_another_kernel(x, w)[::-1]


def gated(x, w):
    row = normalised(x)
    gate = row @ w.T
    return [abs(gate) * (row @ (w * 2).T + 1), gate]


def gated_with_no_norm(x, w):
    return [(x @ w.T - 1) / (abs(x @ (w * 2).T) + 1)]


def products_of_two_rows(x, w):
    return [x @ w.T - (x * 2) @ w.T]


@pytest.mark.parametrize(
    ("function", "kernels"),
    [
        (gated, ["elementwise", "fused_gemv"]),
        (gated_with_no_norm, ["elementwise", "fused_gemv"]),
        (products_of_two_rows, ["group_gemv", "elementwise", "group_gemv"]),
        (residual_and_mean, ["fused_gemv"]),
        (three_projections, ["fused_gemv"] * 3),
        (added_to_its_own_product, ["fused_rows", "group_gemv"]),
        (read_earlier_by_another_kernel, ["fused_rows", "group_gemv", "group_gemv"]),
        (read_later_by_another_kernel, ["fused_gemv", "group_gemv"]),
    ],
)
def test_whatever_else_needs_the_row_has_it_in_time(vulkan, rng, function, kernels):
    assert kernels_of(function, rng, 128, 128) == kernels


def test_weights_that_are_not_aligned(vulkan, rng):
    assert kernels_of(lambda x, w: [normalised(x[:, 1:]) @ w[:, 1:].T], rng, 133, 3) == ["fused_gemv"]


def test_packed_weights(vulkan, rng):
    (weight, values), x = packed(rng, (30, 160), 4, 32), rng.standard_normal((1, 160))
    layer = cb.jit(lambda x: functional.linear(normalised(x), weight()[4:]))
    np.testing.assert_allclose(layer(x).numpy(), normalised(x) @ values[4:].T, atol=1e-5)
    assert len(layer.plan.kernels) == 1


@pytest.mark.parametrize("depth", [160, 1312, 168])
@pytest.mark.parametrize("bits", [(4, 4), (8, 8), (4, 8)], ids=str)
def test_a_gated_layer_of_packed_weights(library_device, rng, depth, bits):
    (gate, gates), (up, ups) = (packed(rng, (37, depth), each, 32) for each in bits)
    x = rng.standard_normal((1, depth)) / depth**0.5
    layer = cb.jit(lambda x: abs(functional.linear(x, gate())) * functional.linear(x, up()))
    np.testing.assert_allclose(layer(x).numpy(), abs(x @ gates.T) * (x @ ups.T), rtol=1e-4, atol=1e-5)
    assert library_device._queue.runs_numpy or len(layer.plan.kernels) == len(set(bits))


@pytest.mark.parametrize(("wide", "kernels"), [("float32", 1), ("float64", 2)])
def test_the_most_reductions_in_the_least_shared_memory(vulkan, rng, wide, kernels):
    def twice_normalised(x, w):
        return [normalised(normalised(x.astype(wide))).astype(x.dtype) @ w.T]

    with patched(vulkan._queue, "limits", replace(vulkan.limits, max_shared_bytes=16 << 10)):
        assert len(kernels_of(twice_normalised, rng, 1408, 3)) == kernels


def test_an_infinity_in_the_row_meets_only_its_own_weights(vulkan):
    x = cb.tensor(np.r_[np.zeros(131), np.inf][None])
    layer = cb.jit(lambda x, w: (x - x.min(-1, keepdims=True)) @ w.T)
    assert layer(x, np.ones((3, 132))).tolist() == [[np.inf] * 3]
    assert len(layer.plan.kernels) == 1


def test_gradients_find_the_row(vulkan, torch, rng):
    arrays = rng.standard_normal((1, 128)), rng.standard_normal((6, 128))
    ours, theirs = ([module.tensor(a, requires_grad=True) for a in arrays] for module in (cb, torch))
    loss = ((normalised(ours[0]) @ ours[1].T) ** 2).mean()
    loss.item()
    gradients = loss.backward()
    ((normalised(theirs[0]) @ theirs[1].T) ** 2).mean().backward()
    for mine, other in zip(ours, theirs, strict=True):
        np.testing.assert_allclose(gradients[mine].numpy(), other.grad, 1e-4, 1e-4)

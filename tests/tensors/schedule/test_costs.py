"""How many kernels a graph compiles and launches."""

import logging

import numpy as np
import pytest

import cubepy as cb


@cb.kernel
def pull(x: cb.Array[cb.f32], out: cb.Array[cb.f32]):
    out.flat[cb.index()] = -x.flat[cb.index()]


@cb.custom_op
def force(x):
    pull.forall(x.size)(x, out := cb.zeros(x.shape))
    return out


@force.backward
def _(grad, result, x):
    return force(grad)


def test_a_loop_that_carries_a_pending_value_compiles_few_kernels(vulkan, caplog):
    def final(x, v, force, gravity):
        for _ in range(100):
            v = v + 0.004 * (force(x) + gravity)
            x = x + 0.004 * v
        return x

    gravity, shape = np.float32([0, -9.8, 0]), (37, 3)
    loss = cb.value_and_grad(lambda v: (final(cb.ones(shape), v, force, cb.tensor(gravity)) ** 2).sum())
    with caplog.at_level(logging.DEBUG, "cubepy"):
        value, grad = loss(cb.zeros(shape))
        found = value.item(), grad.numpy()
    assert sum(message.startswith("compiling") for message in caplog.messages) <= 25
    x, slope = (
        final(np.full(shape, start), np.full(shape, v), np.negative, g) for start, v, g in [(1, 0, gravity), (0, 1, 0)]
    )
    np.testing.assert_allclose(found[0], (x**2).sum(), rtol=1e-4)
    np.testing.assert_allclose(found[1], 2 * x * slope, rtol=1e-4)


def test_an_outer_product_stays_unstored_however_often_it_is_read(vulkan):
    column = cb.tensor(np.arange(512, dtype=np.float32))
    differences = column[:, None] - column
    before = vulkan.memory_usage().used
    assert [abs(differences + k).max().item() for k in range(5)] == [511, 512, 513, 514, 515]
    assert vulkan.memory_usage().used - before < 512 * 512


@pytest.mark.parametrize("first", ["values", "indices"])
def test_an_op_with_several_results_runs_once_whichever_is_read_first(device, rng, first):
    data = rng.standard_normal((3, 9)).astype(np.float32)
    with cb.profile() as profile:
        top = cb.top_k(cb.tensor(data), 4)
        getattr(top, first).numpy()
        values, indices = top.values.numpy(), top.indices.numpy()
    assert sum("sort" in each.ops for each in profile.dispatches) == 1
    np.testing.assert_array_equal(indices, np.argsort(-data)[:, :4])
    np.testing.assert_array_equal(values, -np.sort(-data)[:, :4])


def test_a_plan_of_an_op_with_several_results_follows_its_input(device, rng):
    planned = cb.jit(lambda x: (cb.top_k(x, 2), cb.argsort(x), cb.sort(x * 2)))
    for data in rng.standard_normal((3, 2, 70)).astype(np.float32):
        top, order, doubled = planned(data)
        np.testing.assert_array_equal(top.values.numpy(), np.take_along_axis(data, top.indices.numpy(), 1))
        np.testing.assert_array_equal(order.numpy(), np.argsort(data))
        np.testing.assert_array_equal(doubled.numpy(), np.sort(data * 2))


def test_a_result_among_several_has_a_second_derivative(device):
    x = cb.tensor([3.0, 1.0, 2.0])
    slope = cb.grad(lambda x: (cb.top_k(x, 2).values ** 3).sum())
    assert slope(x).tolist() == [27, 0, 12]
    assert cb.grad(lambda x: slope(x).sum())(x).tolist() == [18, 0, 12]


def test_products_of_one_input_follow_each_other(vulkan, rng):
    """So that no barrier parts them."""
    x, *weights = (cb.tensor(rng.standard_normal((40, 40))) for _ in range(4))
    heads = cb.jit(lambda x: [cb.cumulative_sum(x @ weight, axis=1) for weight in weights])
    for found, weight in zip(heads(x), weights, strict=True):
        np.testing.assert_allclose(found.numpy(), (x.numpy() @ weight.numpy()).cumsum(axis=1), atol=1e-3)
    with cb.profile() as profile:
        heads(x)
    assert "111" in "".join(str(int("matmul" in each.ops)) for each in profile.dispatches)

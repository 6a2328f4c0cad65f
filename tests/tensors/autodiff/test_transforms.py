"""`cb.grad`, gradients of intermediates, custom ops and checkpoints, against formulas and plain backward passes."""

import gc

import numpy as np
import pytest

import cubepy as cb
from cubepy import Array, f32, nn


def test_orders_nest(library_device):
    f = lambda x: (cb.sin(x) * x**2).sum()  # noqa: E731
    found = [f(cb.tensor(0.7)), cb.grad(f)(0.7), cb.grad(cb.grad(f))(0.7), cb.grad(cb.grad(cb.grad(f)))(0.7)]
    x, s, c = 0.7, np.sin(0.7), np.cos(0.7)
    expected = [s * x**2, c * x**2 + 2 * x * s, (2 - x**2) * s + 4 * x * c, (6 - x**2) * c - 6 * x * s]
    np.testing.assert_allclose([value.item() for value in found], expected, rtol=1e-5)
    assert not any(value.requires_grad for value in found)


def test_a_hessian_vector_product_through_matmul(library_device, rng):
    a, x, v = rng.standard_normal((4, 4)), rng.standard_normal(4), rng.standard_normal(4)
    slope = cb.grad(lambda x: cb.exp(a @ x).sum())
    found = cb.grad(lambda x: (slope(x) * v).sum())(x)
    np.testing.assert_allclose(found.numpy(), a.T @ (np.exp(a @ x) * (a @ v)), rtol=1e-4)


def test_an_inner_grad_takes_the_outer_variable_as_a_constant(cpu):
    assert cb.grad(lambda x: x * cb.grad(lambda y: x + y)(x))(3.0).item() == 1
    assert cb.grad(lambda x: x * cb.grad(lambda y: x * y)(x))(3.0).item() == 6


def test_backward_passes_through_a_grad(cpu):
    w = cb.tensor(3.0, requires_grad=True)
    penalty = cb.grad(lambda x: w * x * x)(2.0) ** 2
    assert penalty.backward()[w].item() == 96
    with cb.no_grad():
        slope = cb.grad(lambda x: w * x * x)(2.0)
    assert (slope.item(), slope.requires_grad) == (12, False)


def test_trees_positions_and_other_results(cpu):
    def f(params, label, x):
        return (params["w"] * x).sum(), {"twice": 2 * x, "label": label}

    params = {"w": cb.tensor([1.0, 2.0]), "unused": [cb.ones(3)]}
    (value, aux), (grads, x_grad) = cb.value_and_grad(f, (0, 2), has_aux=True)(params, "a", cb.tensor([3.0, 4.0]))
    assert (value.item(), aux["twice"].tolist(), aux["label"]) == (11, [6, 8], "a")
    assert (grads["w"].tolist(), grads["unused"][0].tolist(), x_grad.tolist()) == ([3, 4], [0, 0, 0], [1, 2])


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: cb.grad(lambda x: x)(cb.ones(2)), r"one number, not shape \(2,\)"),
        (lambda: cb.grad(lambda x: (x, x))(1.0), "Pass has_aux=True"),
        (lambda: cb.grad(lambda x: x)(cb.ones(1, int)), "only floats have gradients"),
        (lambda: cb.grad(lambda x: x)(1), "no tensor or float to differentiate"),
        (lambda: cb.grad(lambda x: x, 1)(1.0), "there are 1 positional arguments"),
        (lambda: cb.grad(cb.ones(1)), r"use \.backward\(\)"),
    ],
)
def test_mistakes(cpu, call, message):
    with pytest.raises(cb.CubeError, match=message):
        call()


def test_gradients_of_intermediates(cpu):
    x = cb.tensor([1.0, 2.0], requires_grad=True)
    hidden, unused, written = x * 3, x + 1, cb.zeros(2)
    written += x
    grads = (hidden * hidden + written).sum().backward()
    assert (grads[hidden].tolist(), grads[written].tolist(), len(grads)) == ([6, 12], [1, 1], 1)
    with pytest.raises(KeyError, match="had no part in the loss"):
        grads[unused]


def test_depth_is_unlimited(cpu):
    def deep(x):
        for _ in range(3000):
            x = x + 0.5
        return x * x

    assert cb.grad(cb.grad(deep))(0.0).item() == 2


@cb.kernel
def multiply(a: Array[f32], b: Array[f32], out: Array[f32]) -> None:
    out[cb.index()] = a[cb.index()] * b[cb.index()]


def launch_square(x):
    multiply.forall(len(x))(x, x, out := cb.zeros(x.shape))
    return out


@cb.custom_op
def product(a, b, scale=1.0):
    multiply.forall(len(a))(a, b, out := cb.zeros(a.shape))
    return out * scale


@product.backward
def _(grad, result, a, b, scale):
    return product(grad, b, scale), product(grad, a, scale)


def test_a_custom_op_has_its_own_gradient_to_any_order(device):
    x = cb.tensor([1.0, 2.0], requires_grad=True)
    cube = lambda x: product(scale=2.0, b=x, a=product(x, x)).sum()  # noqa: E731
    assert cube(x).backward()[x].tolist() == [6, 24]
    assert cb.grad(lambda x: cb.grad(cube)(x).sum())(x).tolist() == [12, 24]
    assert cb.jit(cb.grad(cube))(x).tolist() == [6, 24]


def test_a_custom_op_with_several_results_sees_its_arguments_as_they_were(cpu):
    @cb.custom_op
    def both(x, steps):
        return cb.exp(x), x * steps, steps + 1

    both.backward(lambda grad, result, x, steps: (grad[0] * result[0] + grad[1] * steps, None))
    x, steps = cb.tensor([0.0, 1.0], requires_grad=True), cb.tensor([2, 3])
    first, second, count = both(x, steps)
    steps += 10
    assert (second.sum().backward()[x].tolist(), count.requires_grad) == ([2, 3], False)
    np.testing.assert_allclose((first + second).sum().backward()[x].numpy(), [3, 3 + np.e], rtol=1e-6)
    curvature = cb.grad(lambda x: cb.grad(lambda x: both(x, steps)[0].sum())(x).sum())(x)
    np.testing.assert_allclose(curvature.numpy(), [1, np.e], rtol=1e-6)


def test_a_custom_ops_writes_reach_its_arguments(cpu):
    x, out = cb.tensor([3.0], requires_grad=True), cb.zeros(1)
    cb.custom_op(lambda x, out: multiply.forall(1)(x, x, out))(x, out)
    assert out.item() == 9
    with pytest.raises(RuntimeError, match="Use what it returns"):
        out.backward()


@pytest.mark.parametrize(
    ("backward", "message"),
    [
        (None, "has no gradient. Give it one with @launch_square.backward"),
        (lambda grad, result, x: (grad, grad), "for each of 1 tensor arguments, not 2"),
        (lambda grad, result, x: grad.sum(), r"gave shape \(\) for tensor argument 0, which has shape \(2,\)"),
    ],
)
def test_a_wrong_backward(cpu, backward, message):
    square = cb.custom_op(launch_square)
    square.backward(backward)
    with pytest.raises(RuntimeError, match=message):
        square(cb.ones(2, requires_grad=True)).sum().backward()


def test_a_custom_op_may_not_hide_a_tracked_tensor(cpu):
    w = cb.ones(1, requires_grad=True)
    with pytest.raises(RuntimeError, match="not one of its arguments"):
        cb.custom_op(lambda x: x * w)(cb.ones(1)).backward()


@pytest.mark.parametrize("outer", [lambda f: f, cb.jit, cb.checkpoint], ids=["plain", "jit", "nested"])
def test_a_checkpoint_sees_the_first_runs_state_and_writes_once(device, outer):
    net, calls = nn.Sequential(nn.Linear(3, 16), nn.Dropout(0.5), nn.Linear(16, 3)), cb.zeros(())
    x = cb.tensor([[1.0, 2.0, 3.0]], requires_grad=True)

    def block(x):
        calls[...] = calls + 1
        return cb.tanh(net(x) * calls)

    def gradients(block):
        def run():
            grads = block(block(x)).sum().backward()
            return [grads[t] for t in (x, *net.parameters())]

        cb.seed(3)
        calls[...] = 0
        return np.concatenate([grad.numpy().ravel() for grad in (cb.jit(run) if outer is cb.jit else run)()])

    wrapped = cb.checkpoint(block)
    np.testing.assert_allclose(gradients(outer(wrapped)), gradients(block), rtol=1e-5, atol=1e-7)
    assert calls.item() == 2


def test_a_checkpoint_has_second_derivatives(cpu):
    assert cb.grad(cb.grad(cb.checkpoint(lambda x: x * x * x)))(2.0).item() == 12


def test_checkpoints_lower_the_peak_of_memory():
    def block(x, w):
        for _ in range(8):
            x = cb.tanh(x @ w)
        return x

    def train(block):
        with cb.device("cpu", memory_limit=3 << 20):  # 48 arrays, and there are 64 layers
            x, w = cb.ones((256, 64)), cb.tensor(np.eye(64), requires_grad=True)
            for _ in range(8):
                cb.realize(x := block(x, w))
            return x.sum().backward()[w].numpy()

    assert train(cb.checkpoint(block)).all()
    with pytest.raises(MemoryError):
        train(block)


@pytest.mark.parametrize("wrap", [lambda step: step, cb.jit], ids=["eager", "replayed"])
def test_training_leaves_nothing_behind(device, wrap):
    net = nn.Sequential(nn.Linear(4, 4), nn.Dropout(0.1))
    optimizer = nn.optim.Adam(net.parameters())
    step = wrap(lambda x, y: optimizer.step(nn.functional.cross_entropy(net(x), y).backward()))

    def usage_after(steps):
        for _ in range(steps):
            step(cb.tensor(np.ones((4, 4))), cb.tensor(np.arange(4)))
        device.sync()
        gc.collect()
        ours = sum(str(type(each).__module__).startswith("cubepy") for each in gc.get_objects())
        return ours, device.memory_usage().used

    settled, later = usage_after(12), usage_after(24)
    assert later[0] < settled[0] + 12
    assert later[1] == settled[1]


def test_the_other_result_keeps_its_gradient_for_an_outer_call():
    outer = cb.grad(lambda y: cb.grad(lambda x: (x * x, x * y * y), has_aux=True)(2.0)[1])
    assert outer(3.0).item() == 12


def test_the_backward_pass_sees_numpy_arguments_as_they_were():
    product = cb.custom_op(lambda w, batch: w * batch)
    product.backward(lambda grad, result, w, batch: grad * batch)
    for function in (product, cb.checkpoint(lambda w, batch: w * batch)):
        w, batch = cb.ones(2, requires_grad=True), np.array([1.0, 2.0])
        loss = function(w, batch).sum()
        batch[:] = 7
        assert loss.backward()[w].tolist() == [1, 2]

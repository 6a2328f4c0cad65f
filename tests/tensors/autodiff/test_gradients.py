"""Gradients against central differences of the same formula in NumPy's float64."""

import math
import types

import numpy as np
import pytest

import cubepy as cb
from cubepy import Array, f32

SMOOTH = "sqrt cbrt exp exp2 expm1 log log2 log10 log1p sin cos tan asin acos atan sinh cosh tanh asinh atanh abs floor"
NUMPY = types.SimpleNamespace(
    **{name: getattr(np, name) for name in f"{SMOOTH} acosh atan2 hypot copysign minimum maximum where".split()},
    rsqrt=lambda x: x**-0.5,
    erf=np.vectorize(math.erf),
    erfc=np.vectorize(math.erfc),
    fma=lambda a, b, c: a * b + c,
)


def assigned(x, index, value):
    x = x.copy()
    x[index] = value
    return x


def require_gradients(formula, *shapes):
    rng = np.random.default_rng(1)
    arrays = [rng.uniform(0.2, 0.8, shape).astype(np.float32).astype(np.float64) for shape in shapes]
    weights = rng.standard_normal(np.shape(formula(NUMPY, *arrays)))
    inputs = [cb.tensor(array, requires_grad=True) for array in arrays]
    result = formula(cb, *inputs)
    np.testing.assert_allclose(result.numpy(), formula(NUMPY, *arrays), rtol=1e-5, atol=1e-6)
    grads = (result * weights).sum().backward()
    for tensor, array in zip(inputs, arrays, strict=True):
        slopes = np.zeros_like(array)
        for place in np.ndindex(array.shape):
            for step in (1e-6, -1e-6):
                array[place] += step
                slopes[place] += (formula(NUMPY, *arrays) * weights).sum() / (2 * step)
                array[place] -= step
        assert grads[tensor].shape == array.shape
        np.testing.assert_allclose(grads[tensor].numpy(), slopes, rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize("name", [*SMOOTH.split(), "rsqrt", "erf", "erfc", "acosh"])
def test_functions_of_one_value(cpu, name):
    require_gradients(lambda m, x: getattr(m, name)(x + (name == "acosh")), (5,))


@pytest.mark.parametrize("name", ["atan2", "hypot", "copysign", "minimum", "maximum"])
def test_functions_of_two(cpu, name):
    require_gradients(lambda m, a, b: getattr(m, name)(a - 0.5, b - 0.5), (3, 4), (4,))


@cb.elementwise
def angle(y, x):
    return math.atan2(y, x)


@pytest.mark.parametrize("function", [cb.atan2, angle], ids=["op", "elementwise"])
def test_atan2_is_flat_at_the_origin_as_in_pytorch(device, function):
    y, x = (cb.tensor(values, requires_grad=True) for values in ([0.0, 3.0], [0.0, 4.0]))
    grads = function(y, x).sum().backward()
    np.testing.assert_allclose([grads[y], grads[x]], [[0, 4 / 25], [0, -3 / 25]], rtol=1e-5)


FORMULAS = {
    "arithmetic": (lambda m, a, b: (a - b) * a / b + a**b + a % b + m.fma(a, b, -a), (3, 4), (3, 1)),
    "choice": (lambda m, a, b: m.where(a > b, a * a, -b), (3, 4), ()),
    "matmul": (lambda m, a, b: m.tanh(a @ b.T), (2, 3, 4), (5, 4)),
    "broadcast matmul": (lambda m, a, b, v: a @ b @ v, (2, 1, 3, 4), (3, 4, 2), (2,)),
    "reductions": (lambda m, x: x.max(0) * x.mean((0, 1)) + x.min() + x.sum(1, keepdims=True), (3, 4)),
    "views": (lambda m, x: x.transpose(2, 0, 1).reshape(4, 6)[::-1, 1::2] * x[0, :, 1], (2, 3, 4)),
    "assignment": (lambda m, x, v: assigned(x * x, np.s_[1:, ::2], v), (3, 4), (2,)),
}


@pytest.mark.parametrize("name", FORMULAS)
def test_formulas(device, name):
    require_gradients(*FORMULAS[name])


def test_backward_stores_nothing_and_can_be_repeated(cpu):
    x, unused = cb.tensor([1.0, 2.0], requires_grad=True), cb.ones(2, requires_grad=True)
    loss = (x * x).sum()
    assert loss.backward()[x].tolist() == loss.backward()[x].tolist() == [2, 4]
    with pytest.raises(KeyError, match="had no part in the loss"):
        loss.backward()[unused]


def test_a_later_write_does_not_change_a_saved_value(device):
    x, factor = cb.ones(2, requires_grad=True), cb.tensor([3.0, 4.0])
    loss = (x * factor).sum()
    negate.forall(2)(factor)
    assert (factor.tolist(), loss.backward()[x].tolist()) == ([-3, -4], [3, 4])


def test_no_grad_and_detach_stop_recording(cpu):
    x = cb.tensor([3.0], requires_grad=True)
    with cb.no_grad():
        frozen = x * 2
    assert (frozen * x.detach() * x).sum().backward()[x].item() == 18
    with pytest.raises(cb.CubeError, match="depends on nothing that was made with requires_grad"):
        frozen.backward()


def test_a_long_chain_needs_no_recursion(cpu):
    x = y = cb.tensor(1.0, requires_grad=True)
    for _ in range(3000):
        y = y + x
    assert y.backward()[x].item() == 3001


@cb.kernel
def negate(x: Array[f32]) -> None:
    x[cb.index()] *= -1


def test_backward_crosses_a_launch(cpu):
    x = cb.ones(2, requires_grad=True)
    y = x * 2
    negate.forall(2)(y)
    assert (y + x).sum().backward()[x].tolist() == [-1, -1]


def test_a_tracked_leaf_changes_only_under_no_grad(cpu):
    x = cb.ones(2, requires_grad=True)
    with pytest.raises(cb.CubeError, match=r"only within `cb.no_grad\(\)`"):
        x -= 1
    with cb.no_grad():
        x *= 3
    assert (x * x).sum().backward()[x].tolist() == [6, 6]


def test_more_ties_than_a_half_can_count_still_share_the_gradient(cpu):
    x = cb.ones(2**17, cb.f16, requires_grad=True)
    np.testing.assert_array_equal(x.max().backward()[x].numpy(), 2.0**-17)


LISTED = {
    "operand": lambda x: x * [x[1], x[0]],
    "nested": lambda x: cb.stack([x, [x[0], 1.0]]),
    "assigned": lambda x: assigned(x, slice(None), (x[1], x[0])),
    "asarray": lambda x: cb.asarray([[x[0], x[1]]]) + x,
}


@pytest.mark.parametrize("name", LISTED)
def test_a_gradient_is_not_lost_in_a_list(cpu, name):
    x = cb.tensor([1.0, 2.0], requires_grad=True)
    loss = LISTED[name](x).sum()
    assert loss.item() == LISTED[name](x.detach()).sum().item()
    with pytest.raises(cb.CubeError, match=r"Join them with cb\.stack"):
        loss.backward()

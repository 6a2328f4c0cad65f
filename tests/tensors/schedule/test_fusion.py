"""What shares a kernel, and that sharing one changes no value."""

import math

import numpy as np
import pytest

import cubepy as cb
from cubepy.nn import functional
from tests import rigs


@cb.elementwise
def softcap(v, cap):
    return cap * cb.tanh(v / cap) if v > 0 else v


def gelu(z):
    return 0.5 * z * np.vectorize(math.erfc)(-z / math.sqrt(2))


def softmax(z):
    return np.exp(z) / np.exp(z).sum(-1, keepdims=True)


def normalised(z):
    return (z - z.mean(-1, keepdims=True)) / np.sqrt(z.var(-1, keepdims=True) + 1e-5)


def chain(m, x, b):
    return m.tanh(m.sqrt(abs(x * 2 + b) + 1) * x - 3) / 2 + x


# Each takes x of shape (..., n), w of (n, n) and b of (n,): first in cubepy, and then in NumPy.
ONE_KERNEL = {
    "gelu": (lambda x, w, b: functional.gelu(x @ w + b), lambda x, w, b: gelu(x @ w + b)),
    "softcap": (
        lambda x, w, b: softcap(x @ w + b, 30.0),
        lambda x, w, b: np.where(x @ w + b > 0, 30 * np.tanh((x @ w + b) / 30), x @ w + b),
    ),
    "chain": (lambda x, w, b: chain(cb, x, b), lambda x, w, b: chain(np, x, b)),
    "softmax": (lambda x, w, b: functional.softmax(x, -1), lambda x, w, b: softmax(x)),
    "layer norm": (lambda x, w, b: functional.layer_norm(x, len(b), b, w[0]), lambda x, w, b: normalised(x) * b + w[0]),
    "views": (lambda x, w, b: ((x * (b + 1)).mT - 1)[..., ::2] * 3,) * 2,
    "rows": (lambda x, w, b: ((x - b) ** 2).mean(-1) + 1,) * 2,
    "columns": (lambda x, w, b: abs(x * b).max(0) * 2,) * 2,
    "apart": (lambda x, w, b: (x.reshape(2, -1, 1) * b + 1).sum((0, 2)) / 100,) * 2,
}


@pytest.fixture
def dispatches(monkeypatch):
    """`count(function)` is how many kernels it takes."""

    def count(device, function):
        driver, calls = device._queue.driver, []
        record = driver.record
        with monkeypatch.context() as patch:
            patch.setattr(driver, "record", lambda *args: (calls.append(1), record(*args)))
            result = function()
            cb.realize(result)
        return result, len(calls)

    return count


@pytest.mark.parametrize("case", ONE_KERNEL)
@pytest.mark.parametrize(("shape", "dtype"), [((2, 5, 7), cb.f32), ((6, 24), cb.f16)], ids=["ragged", "halves"])
def test_one_kernel(library_device, dispatches, rng, case, shape, dtype):
    tensors = [cb.tensor(rng.standard_normal(s) / 2, dtype) for s in (shape, (shape[-1],) * 2, shape[-1:])]
    ours, theirs = ONE_KERNEL[case]
    result, count = dispatches(library_device, lambda: ours(*tensors))
    tolerance = 2e-6 if dtype is cb.f32 else 4e-3
    np.testing.assert_allclose(
        result.numpy(), theirs(*(t.numpy().astype(float) for t in tensors)), tolerance, tolerance
    )
    assert count == 1 or library_device._queue.runs_numpy


@pytest.mark.parametrize("length", [2, 130, 1024, 4096, 4097, 16_384, 16_388])
def test_rows_of_every_size(library_device, rng, length):
    values = rng.standard_normal((3, length))
    np.testing.assert_allclose(functional.softmax(cb.tensor(values), 1).numpy(), softmax(values), rtol=3e-6)


def test_the_switch_gives_each_op_a_kernel(vulkan, dispatches):
    with cb.device("vulkan", fusion=False) as unfused:
        x = cb.tensor(np.eye(4))
        result, count = dispatches(unfused, lambda: ((x @ x + 1) * 2).sum(0))
    assert (result.tolist(), count) == ([10] * 4, 4)


def test_a_product_that_gradients_need_is_computed_once(vulkan, dispatches):
    x, w = cb.tensor(np.eye(4)), cb.tensor(np.ones((4, 4)), requires_grad=True)
    z = x @ w + 1
    y, count = dispatches(vulkan, lambda: cb.exp(z))
    x._node.buffer = None  # so that nothing more can be computed from it
    assert (count, z.tolist()) == (1, [[2] * 4] * 4)
    np.testing.assert_allclose(y.numpy(), math.exp(2), rtol=1e-6)


def test_more_operands_than_a_kernel_can_bind(library_device):
    terms = [cb.tensor(np.full((2, 3), k)) for k in range(70)]
    assert sum(terms).sum(1).tolist() == [3 * 69 * 35] * 2


# Small whole numbers, so that every order of summing gives the same result.
UNARY = [
    lambda x: x * 2 - 1,
    lambda x: abs(x) % 5,
    lambda x: x.T,
    lambda x: x[::-1],
    lambda x: x[:, 1:] if x.shape[1] > 1 else x,
    lambda x: x.reshape(x.shape[::-1]),
    lambda x: x.sum(0, keepdims=True) % 7,
    lambda x: x.sum(1, keepdims=True) % 7,
    lambda x: x.max(1, keepdims=True),
    lambda x: x - x.min(1, keepdims=True),
    lambda x: x - x.max(keepdims=True),
]


def run_graph(seed, first, second):
    """Works on tensors and on arrays, which it leaves as they are."""
    rng, values = np.random.default_rng(seed), [first, second]
    for _ in range(10):
        a, b = (values[-1 - min(int(rng.geometric(0.5)) - 1, len(values) - 1)] for _ in range(2))
        choice = rng.integers(6)
        if choice < 2 and all(m == n or 1 in (m, n) for m, n in zip(a.shape, b.shape, strict=True)):
            values.append((a * b) % 11 if choice else a + b)
        elif choice == 2 and a.shape[1] == b.shape[1]:
            values.append((a @ b.T) % 5)
        elif choice == 3:
            values.append(a.copy())
            values[-1][0] = b[-1, -1]
            values[-1] += 1
        else:
            values.append(UNARY[rng.integers(len(UNARY))](a))
    return [values[-1], *(values[k] for k in rng.integers(2, len(values), 2))]


def check_graph(seed, devices):
    rng = np.random.default_rng(seed)
    shape = rng.choice([1, 2, 3, 4, 8, 13, 20], 2)
    inputs = rng.integers(-3, 4, (3, 2, *shape)).astype(np.int32 if seed % 2 else np.float32)
    for device in devices:
        with device:
            eager = run_graph(seed, *map(cb.tensor, inputs[0]))
            if seed % 3:
                cb.realize(*eager)
            fast = cb.jit(lambda *given: run_graph(seed, *given))
            for found, given in [(eager, inputs[0]), *((fast(*given), given) for given in inputs)]:
                for result, expected in zip(found, run_graph(seed, *given), strict=True):
                    np.testing.assert_array_equal(result.numpy(), expected, f"seed {seed} on {device}")


def test_random_graphs_agree_with_numpy_eager_and_replayed(library_device):
    for seed in range(24 if library_device.kind == "cpu" else 4):
        check_graph(seed, [library_device])


def test_random_graphs_agree_unfused():
    rigs.open_device("vulkan")
    for seed in range(8):
        check_graph(seed, [cb.device("vulkan", fusion=False)])


def test_a_small_value_that_several_kernels_read_is_computed_once(vulkan, rng):
    values = rng.random((2, 4, 4), np.float32)
    chain = cb.jit(lambda x, w: x @ -w @ -w @ -w.mT)
    expected = values[0] @ -values[1] @ -values[1] @ -values[1].T
    np.testing.assert_allclose(chain(*values).numpy(), expected, 1e-5)
    assert chain.plan.kernels.count("elementwise: negative") == 2


def test_a_deep_layer_with_a_small_result_is_one_kernel(vulkan, rng):
    x, w, b = (rng.standard_normal(shape, np.float32) / 5 for shape in ((128, 784), (784, 128), 128))
    layer = cb.jit(lambda x, w, b: functional.gelu(x @ w + b))
    np.testing.assert_allclose(layer(x, w, b).numpy(), gelu(x.astype(float) @ w + b), atol=1e-5)
    assert len(layer.plan.kernels) == 1

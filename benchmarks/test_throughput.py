"""Memory bandwidth and the cost of a launch, through the public API, beside PyTorch on CUDA."""

import numpy as np
import pytest

import cubepy as cb
from cubepy import Array, f32

ELEMENTS = 240 * 2**20 // 4


def on_cuda(torch, name, operation, *arrays):
    """The peer for `compare`: `operation` on CUDA copies of the arrays."""
    if torch is None:
        return name, None, None
    operands = [torch.from_numpy(array).cuda() for array in arrays]
    return name, lambda: operation(*operands), torch.cuda.synchronize


def test_add(compare, torch):
    left, right = np.random.default_rng(0).random((2, ELEMENTS), np.float32)
    a, b = cb.tensor(left), cb.tensor(right)
    np.testing.assert_array_equal((a + b).numpy(), left + right)
    peer = on_cuda(torch, "PyTorch", lambda a, b: a + b, left, right)
    work = 3 * left.nbytes / 1e9
    compare("a + b on 240 MiB", lambda: cb.realize(a + b), peer, repeats=100, work=work, unit="GB/s", target=0.95)


@pytest.mark.parametrize("axis", [None, 0, 1])
def test_sum(compare, torch, axis):
    values = np.random.default_rng(0).random((8192, 8192), np.float32)
    x = cb.tensor(values)
    np.testing.assert_allclose(x.sum(axis).numpy(), values.sum(axis, np.float64), rtol=1e-5)
    peer = on_cuda(torch, "PyTorch", lambda x: x.sum(axis), values)
    work = values.nbytes / 1e9
    compare(
        f"sum of 8192², axis {axis}",
        lambda: cb.realize(x.sum(axis)),
        peer,
        repeats=100,
        work=work,
        unit="GB/s",
        target=0.9,
    )


@cb.kernel
def saxpy(a: f32, x: Array[f32], y: Array[f32]) -> None:
    i = cb.index()
    y[i] = a * x[i] + y[i]


def test_launch(compare, torch):
    """Each launch depends on the one before. Half a PyTorch op's speed is twice its time."""
    ones = np.ones(1024, np.float32)
    x, y, launches = cb.tensor(ones), cb.zeros(1024), [0]

    def launch():
        launches[0] += 1
        saxpy.forall(1024)(2.0, x, y)

    compare(
        "launching a cached kernel",
        launch,
        on_cuda(torch, "PyTorch eager", lambda a, b: a + b, ones, ones),
        repeats=2000,
        target=0.5,
    )
    np.testing.assert_array_equal(y.numpy(), 2 * launches[0] * ones)

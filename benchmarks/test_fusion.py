"""Fused kernels, replay and the cost of an eager op, beside PyTorch on CUDA."""

import numpy as np
import pytest

import cubepy as cb
from benchmarks.test_throughput import ELEMENTS, on_cuda, saxpy
from cubepy import nn
from cubepy.nn import functional

SIDE = 8192


def chain(m, x):
    """Ten ops."""
    return m.sqrt(abs((x * 2 + 1) * x - 3) + 0.5) * 0.25 - x + 1


@pytest.mark.parametrize("peer", ["PyTorch eager", "copy"])
def test_chain(compare, torch, peer):
    values = np.random.default_rng(0).random(ELEMENTS, np.float32)
    x = cb.tensor(values)
    np.testing.assert_allclose(chain(cb, x).numpy(), chain(np, values.astype(np.float64)), atol=1e-5)
    operation, target = (lambda x: x.clone(), 0.9) if peer == "copy" else (lambda x: chain(torch, x), 5.0)
    theirs, work = on_cuda(torch, peer, operation, values), 2 * values.nbytes / 1e9
    name = f"ten-op chain, beside {peer.split()[-1]}"
    compare(name, lambda: cb.realize(chain(cb, x)), theirs, repeats=100, work=work, unit="GB/s", target=target)


@pytest.mark.parametrize("name", ["softmax", "layer_norm"])
def test_rows(compare, torch, name):
    values = np.random.default_rng(0).standard_normal((SIDE + 2, SIDE), np.float32)
    arrays = values[2:], values[0], values[1]
    exact = values[2:].astype(np.float64)
    if name == "softmax":
        exact = np.exp(exact) / np.exp(exact).sum(1, keepdims=True)
    else:
        exact = (exact - exact.mean(1, keepdims=True)) / np.sqrt(exact.var(1, keepdims=True) + 1e-5) * values[
            0
        ] + values[1]

    def operation(module, x, weight, bias):
        return module.softmax(x, 1) if name == "softmax" else module.layer_norm(x, (SIDE,), weight, bias)

    tensors = [cb.tensor(array) for array in arrays]
    np.testing.assert_allclose(
        operation(functional, *tensors).numpy(), exact, rtol=1e-5, atol=1e-6 * np.abs(exact).max()
    )
    peer = on_cuda(torch, "PyTorch", lambda *given: operation(torch.nn.functional, *given), *arrays)
    work = 2 * arrays[0].nbytes / 1e9
    compare(
        f"{name} of 8192²",
        lambda: cb.realize(operation(functional, *tensors)),
        peer,
        repeats=100,
        work=work,
        unit="GB/s",
        target=0.9,
    )


def test_replay(compare):
    """The peer is the target itself: 3 µs for each dispatch."""
    x, y, calls = cb.ones(1024), cb.zeros(1024), [0]

    @cb.jit
    def thousand():
        for _ in range(1000):
            saxpy.forall(1024)(2.0, x, y)

    def replay():
        calls[0] += 1
        thousand()

    compare("replay of 1,000 dispatches", replay, ("3 µs each", 3e-3, None), repeats=10, target=1.0)
    np.testing.assert_array_equal(y.numpy(), np.full(1024, 2000 * calls[0]))


def test_eager_op(compare, torch):
    ones = np.ones(1024, np.float32)
    a, b = cb.tensor(ones), cb.tensor(ones)
    np.testing.assert_array_equal((a + b).numpy(), 2 * ones)
    peer = on_cuda(torch, "PyTorch eager", lambda a, b: a + b, ones, ones)
    compare("a small eager op", lambda: cb.realize(a + b), peer, repeats=2000, target=1 / 2)


def test_eager_matmul(compare, torch):
    left, right = np.ones((200, 640), np.float32), np.ones((640, 2560), np.float32)
    a, b = cb.tensor(left), cb.tensor(right)
    np.testing.assert_array_equal((a @ b).numpy(), left @ right)
    peer = on_cuda(torch, "PyTorch eager", lambda a, b: a @ b, left, right)
    compare("an eager matmul of 200 x 640 x 2560", lambda: cb.realize(a @ b), peer, repeats=500, target=1 / 2)


def make_step(library, device):
    """A step of Adam on the 784-128-10 network, and its batch, in cubepy or in PyTorch."""
    rng, layers = np.random.default_rng(0), nn if library is cb else library.nn
    net = layers.Sequential(layers.Linear(784, 128), layers.ReLU(), layers.Dropout(0.2), layers.Linear(128, 10)).to(
        device
    )
    optimizer = (nn if library is cb else library).optim.Adam(net.parameters(), lr=1e-3)

    def step(x, y):
        loss = layers.functional.cross_entropy(net(x), y)
        if library is cb:
            optimizer.step(loss.backward())
        else:
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
        return loss

    return step, [
        library.tensor(a, device=device) for a in (rng.random((128, 784), np.float32), rng.integers(0, 10, 128))
    ]


@pytest.mark.parametrize("how", ["replayed", "eager"])
def test_training_step(compare, torch, gpu, how):
    step, batch = make_step(cb, gpu)
    step = cb.jit(step) if how == "replayed" else step
    peer = ("PyTorch eager", None, None)
    if torch is not None:
        their_step, their_batch = make_step(torch, "cuda")
        peer = ("PyTorch eager", lambda: their_step(*their_batch), torch.cuda.synchronize)
    assert step(*batch).item() > 2
    compare(f"{how} training step", lambda: step(*batch), peer, repeats=50, target=5.0 if how == "replayed" else None)
    assert step(*batch).item() < 0.2  # it has learnt its one batch

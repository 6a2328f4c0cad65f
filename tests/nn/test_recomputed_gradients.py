"""Losses, norms and activations that compute values again for their gradients agree with PyTorch in float64."""

import numpy as np
import pytest

import cubepy as cb
from cubepy.nn import functional as F
from tests.tensors.jit import variable

_rng = np.random.default_rng(0)
X, WEIGHT, BIAS = (_rng.standard_normal(shape).astype(np.float32) for shape in ((3, 5, 4), (5, 4), (5, 4)))
LABELS = np.array([[0, 4, 2, 2], [1, 3, 1, 0], [2, 2, 2, 2]])


def labelled(function, labels=LABELS):
    return lambda xp, f, *arrays: function(f, xp.tensor(labels), *arrays)


# Each is a function of a library, its functional module and the arrays.
CASES = {
    "cross_entropy": (labelled(lambda f, y, x: f.cross_entropy(x, y, ignore_index=2, reduction="none")), X),
    "smoothed": (labelled(lambda f, y, x: f.cross_entropy(x, y, ignore_index=2, label_smoothing=0.2)), X),
    "one_row": (labelled(lambda f, y, x: f.cross_entropy(x, y), np.array(3)), X[0, :, 0]),
    "probabilities": (lambda xp, f, x, p: f.cross_entropy(x, f.softmax(p, 1), label_smoothing=0.1), X, X[::-1]),
    "layer_norm": (lambda xp, f, x, w, b: f.layer_norm(x, (5, 4), w, b), X, WEIGHT, BIAS),
    "bare_layer_norm": (lambda xp, f, x: f.layer_norm(x, (4,)), X),
    "layer_norm_of_one_row": (lambda xp, f, x, w: f.layer_norm(x, (5, 4), w), X[0], WEIGHT),
    "weight_alone": (lambda xp, f, w: f.rms_norm(xp.asarray(X, dtype=w.dtype), (4,), w, 1e-3), WEIGHT[0]),
    "rms_norm": (lambda xp, f, x, w: f.rms_norm(x, (4,), w, 1e-3), X, WEIGHT[0]),
    "gelu": (lambda xp, f, x: f.gelu(x) * f.gelu(x, approximate="tanh"), X),
    "silu": (lambda xp, f, x: f.silu(x) + f.mish(x) * x, X),
    "thirds": (lambda xp, f, x: x[:, 3:] * x[:, :1] + x[:, 1:3] ** 2 + x.sum(1)[:, None], X),
    "overlapping": (lambda xp, f, x: x[:, 2:] * x[:, :3], X),
    "gapped": (lambda xp, f, x: x[:, 3:] * x[:, :2], X),
    "linear": (lambda xp, f, x, w: f.linear(x, w) * 2, X, WEIGHT),
}


@pytest.mark.parametrize("name", CASES)
def test_first_and_second_derivatives(cpu, torch, name):
    function, *arrays = CASES[name]
    every = tuple(range(len(arrays)))

    def derivatives(xp, f, grad, inputs):
        first = grad(lambda *x: xp.sin(function(xp, f, *x)).sum(), every)
        second = grad(lambda *x: sum((each**2).sum() for each in first(*x)), every)
        return function(xp, f, *inputs), *first(*inputs), *second(*inputs)

    def their_grad(of, _):
        return lambda *x: torch.autograd.grad(of(*x), x, create_graph=True)

    theirs = [torch.tensor(x.copy(), dtype=torch.float64, requires_grad=True) for x in arrays]
    expected = derivatives(torch, torch.nn.functional, their_grad, theirs)
    for found, wanted in zip(derivatives(cb, F, cb.grad, list(map(cb.tensor, arrays))), expected, strict=True):
        np.testing.assert_allclose(found.numpy(), wanted.detach(), rtol=1e-4, atol=1e-5 * wanted.abs().max().item())


def test_cross_entropy_of_long_odd_rows_of_halves(library_device, torch, rng):
    """Rows end within vectors, and are too long for registers. Some logits are masked, and all have a large mean."""
    logits, labels = (rng.standard_normal((3, 16_411)) * 4 + 900).astype(np.float16), np.array([16_410, -100, 5])
    logits[:, 100:200] = -np.inf
    weight = rng.uniform(0.5, 2, 16_411).astype(np.float32)
    theirs, ours = torch.tensor(logits.astype(float), requires_grad=True), cb.tensor(logits, requires_grad=True)
    expected = torch.nn.functional.cross_entropy(theirs, torch.tensor(labels), torch.tensor(weight).double())
    (expected * 1024).backward()
    loss = F.cross_entropy(ours[None].astype(cb.f32).reshape(3, -1), cb.tensor(labels), cb.tensor(weight))
    np.testing.assert_allclose((loss * 1024).backward()[ours].numpy(), theirs.grad, rtol=1e-3, atol=1e-4)
    np.testing.assert_allclose(loss.item(), expected.item(), rtol=1e-6)


def test_cross_entropy_with_variable_sizes(vulkan):
    def loss(x):
        labels = cb.where(x[:, 0] > 1, -100, x.detach().argmin(1))
        return F.cross_entropy(x, labels, reduction="sum", label_smoothing=0.1)

    variable.check(cb.value_and_grad(loss), (variable.LENGTH, 19), dims=(variable.LENGTH,), sizes=((7,), (1,), (70,)))

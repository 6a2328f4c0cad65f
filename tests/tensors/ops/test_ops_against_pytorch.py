"""Gradients where differences cannot tell: at ties, zeros, bounds and infinities. And DLPack."""

import numpy as np
import pytest

import cubepy as cb

CORNERS = [[0, 2, 2, -1, 0.5], [3, 0, 0, 3, 1], [1, 1, 1, 1, 1], [0, 0, 0, 0, 0]]
MASKED = [[-np.inf, 2, 1, 100], [-np.inf, -np.inf, 0, 0], [np.nan, 1, 2, 3]]


CASES = {
    "prod": (CORNERS, lambda x: cb.prod(x, 1), lambda t, x: x.prod(1)),
    "cumulative_prod": (CORNERS, lambda x: cb.cumulative_prod(x, 1), lambda t, x: x.cumprod(1)),
    "cumulative_max": (CORNERS, lambda x: cb.cumulative_max(x, 1), lambda t, x: x.cummax(1).values),
    "cumulative_min": (MASKED, lambda x: cb.cumulative_min(x, 1), lambda t, x: x.cummin(1).values),
    "sort": (CORNERS, lambda x: cb.sort(x, descending=True), lambda t, x: x.sort(descending=True, stable=True).values),
    "clip": (CORNERS, lambda x: cb.clip(x, 0, 2), lambda t, x: x.clamp(0, 2)),
    "sign": (CORNERS, cb.sign, lambda t, x: x.sign()),
    "std": (CORNERS, lambda x: x.std(1, correction=1), lambda t, x: x.std(1)),
    "2-norm": (CORNERS, lambda x: cb.vector_norm(x, 1), lambda t, x: t.linalg.vector_norm(x, 2, 1)),
    "3-norm": (CORNERS, lambda x: cb.vector_norm(x, 1, ord=3), lambda t, x: t.linalg.vector_norm(x, 3, 1)),
    "logaddexp": (CORNERS, lambda x: cb.logaddexp(x, x[:1]), lambda t, x: t.logaddexp(x, x[:1])),
    "softmax": (MASKED, cb.softmax, lambda t, x: x.softmax(1)),
    "log_softmax": (MASKED, cb.log_softmax, lambda t, x: x.log_softmax(1)),
    "logsumexp": (MASKED, lambda x: cb.logsumexp(x, 1), lambda t, x: x.logsumexp(1)),
    "nextafter": (CORNERS, lambda x: cb.nextafter(x, 9), lambda t, x: t.nextafter(x, t.tensor(9.0))),
}


@pytest.mark.parametrize("name", CASES)
def test_corners(cpu, torch, rng, name):
    values, ours, theirs = CASES[name]
    x, twin = cb.tensor(values, cb.f32, requires_grad=True), torch.tensor(values, dtype=torch.float32).requires_grad_()
    found, expected = ours(x), theirs(torch, twin)
    weights = rng.uniform(1, 2, found.shape).astype(np.float32)
    expected.backward(torch.tensor(weights))
    np.testing.assert_allclose(found.numpy(), expected.detach().numpy(), rtol=1e-5, atol=1e-6)
    np.testing.assert_allclose((found * weights).sum().backward()[x].numpy(), twin.grad.numpy(), rtol=1e-5, atol=1e-6)


@pytest.mark.parametrize(("ours", "theirs"), [(cb.f32, "float32"), (cb.bf16, "bfloat16"), (cb.bool, "bool")], ids=str)
def test_dlpack(device, torch, ours, theirs):
    source = torch.tensor([[0, 1.5, -3e20], [4, 5, 6]]).to(getattr(torch, theirs)).T
    x = cb.from_dlpack(source)
    assert (x.dtype, x.tolist()) == (ours, source.tolist())
    for exported in (torch.from_dlpack(x), torch.from_dlpack(x.__dlpack__())):
        assert exported.dtype == source.dtype
        assert torch.equal(exported, source)


def test_the_limits_of_bf16(torch):
    ours, theirs = cb.finfo(cb.bf16), torch.finfo(torch.bfloat16)
    assert ours[:5] == (theirs.bits, theirs.eps, theirs.max, theirs.min, theirs.smallest_normal)

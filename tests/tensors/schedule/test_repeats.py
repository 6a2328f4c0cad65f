"""Groups that are alike are launched once, and each still has its own buffers and numbers."""

import numpy as np

import cubepy as cb
from cubepy.tensors.schedule import scheduler


def layers(m, x, weights, table):
    for n, weight in enumerate(weights):
        x = m.tanh(x @ weight * (n + 2) + 0.25 * n)
        table[n] = x[n % 2]
    return x, table * 1


def launches_of(depth, monkeypatch):
    rng, launch, launched = np.random.default_rng(0), scheduler._Planner.launch, []
    x, weights = rng.normal(size=(2, 3)).astype(np.float32), rng.normal(size=(depth, 3, 3)).astype(np.float32) / 9
    planned = cb.jit(lambda x, weights: layers(cb, x, weights, cb.zeros((depth, 3))))
    with monkeypatch.context() as patch:
        patch.setattr(scheduler._Planner, "launch", lambda self: launched.append(self) or launch(self))
        found = planned(x, [cb.tensor(each) for each in weights])
    for ours, theirs in zip(found, layers(np, x.astype(np.float64), weights, np.zeros((depth, 3))), strict=True):
        np.testing.assert_allclose(ours.numpy(), theirs, atol=1e-4)
    return len(launched)


def test_more_layers_cost_no_more_launches_to_plan(vulkan, monkeypatch):
    assert 0 < launches_of(9, monkeypatch) == launches_of(5, monkeypatch)


def test_groups_that_differ_only_in_what_they_share_or_how_they_read_it_are_apart(vulkan):
    def results(a, b):
        return a * a - b, a * b - b, b * b - a, a * b.T - b, a * b - b.T, a * 2 - 2, a * 2 - 3, b * 4 - 5

    a, b = np.arange(18, dtype=np.float32).reshape(2, 3, 3)
    for ours, theirs in zip(cb.jit(results)(a, b), results(a, b), strict=True):
        np.testing.assert_array_equal(ours.numpy(), theirs)

"""Export leaves a model as it was, and refuses one whose calls differ."""

import time

import numpy as np
import pytest

import cubepy as cb
from cubepy import nn

X = np.float32([[1, 2], [3, 4]])


class Stateful(nn.Module):
    def __init__(self):
        self.count, self.cache, self.log = 0, None, []
        self.a, self.b = cb.ones(2), cb.zeros(2)


class Counts(Stateful):
    def forward(self, x):
        self.count += 1
        return x if self.count < 100 else -x


class Swaps(Stateful):
    def forward(self, x):
        self.a, self.b = self.b, self.a
        return x * self.a


class Accumulates(Stateful):
    def forward(self, x):
        self.a = self.a + 1
        return x * self.a


class RemembersAnInput(Stateful):
    def forward(self, x):
        if self.cache is None:
            self.cache = x.mean(0)
        return x - self.cache


class CountsInADict(Stateful):
    def __init__(self):
        super().__init__()
        self.seen = {"calls": 0}

    def forward(self, x):
        self.seen["calls"] += 1
        return x * (2 if self.seen["calls"] > 100 else 1)


class Draws(Stateful):
    def forward(self, x):
        return x + np.random.default_rng().normal(size=2)


class ReadsAClock(Stateful):
    def forward(self, x):
        return x * (time.perf_counter() % 1)


class FillsACache(Stateful):
    def forward(self, x):
        if self.cache is None:
            self.cache = self.a * len(x)
        return x * self.cache


class KeepsNotes(Stateful):
    def forward(self, x):
        self.count += 1
        self.b = x * 2
        self.log.append(x.sum())
        return self.b + 1


def state(model):
    return model.count, model.cache, list(model.log), model.a.tolist(), model.b.tolist()


@pytest.mark.parametrize("kind", [Counts, CountsInADict, Swaps, Accumulates, RemembersAnInput, Draws, ReadsAClock])
def test_a_model_whose_calls_differ_is_refused_and_left_as_it_was(cpu, tmp_path, kind):
    with pytest.raises(cb.deploy.ExportError, match="changes its own state"):
        cb.deploy.export(model := kind(), X, tmp_path / "m.cube")
    assert state(model) == state(kind())


@pytest.mark.parametrize("kind", [FillsACache, KeepsNotes])
def test_caches_and_notes_are_no_state(cpu, tmp_path, kind):
    cb.deploy.export(model := kind(), X, tmp_path / "m.cube", batch_sizes=[1])
    assert state(model) == state(kind())
    for x in (X * 5, X[:1]):
        np.testing.assert_array_equal(cb.deploy.load(tmp_path / "m.cube")(x), kind()(cb.tensor(x)).numpy())

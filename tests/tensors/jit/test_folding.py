"""Work on weights alone is done once, and again whenever they change."""

import gc
import weakref

import numpy as np
import pytest

import cubepy as cb
from cubepy import Array, f32


@cb.kernel
def add_one(x: Array[f32]) -> None:
    x[cb.index()] += 1


@cb.kernel(checked=False)
def add_into(total: Array[f32], x: Array[f32]) -> None:
    total[cb.index()] += x[cb.index()]


def test_every_kind_of_change_is_seen(gpu):
    weight, x = cb.tensor([1.0, 4.0, 9.0]), np.ones((2, 3))
    scaled = cb.jit(lambda x: x * cb.sqrt(weight))

    def require_current():
        for _ in range(2):
            np.testing.assert_allclose(scaled(x).numpy(), x * np.sqrt(weight.numpy()), 1e-6)

    require_current()
    assert scaled.plan.kernels == ("elementwise: multiply",)
    weight[1] = 16
    require_current()
    add_one.forall(3)(weight)
    require_current()
    double = cb.jit(lambda: weight.__imul__(2) is None)
    for _ in range(4):  # whose results take turns among a few buffers
        double()
        require_current()


def test_an_array_that_kernels_fill_in_turns_starts_afresh_in_each_call(gpu):
    weight = cb.tensor([1.0, 2.0])

    @cb.jit
    def accumulate(x):
        total = weight * 2
        add_into.forall(2)(total, weight)
        before = total + x
        cb.realize(before)
        add_into.forall(2)(total, weight)
        add_into.forall(2)(total, x)
        return before + total

    for _ in range(3):
        assert accumulate(np.ones(2)).tolist() == [9, 16]


def test_a_fault_in_work_on_weights_is_raised_in_every_call(gpu):
    table, rows = cb.ones((3, 2)) + 1, cb.tensor([0, 7])
    look_up = cb.jit(lambda x: x + cb.take(table, rows, axis=0))
    for _ in range(2):
        with pytest.raises(cb.BoundsError):
            look_up(np.ones((2, 2))).numpy()


def test_a_plan_does_not_keep_old_weights(vulkan):
    weight = cb.tensor([1.0, 4.0])
    scaled = cb.jit(lambda x: x * cb.sqrt(weight))
    scaled(np.ones((3, 2)))
    old = weakref.ref(weight._node)
    weight[...] = cb.tensor([2.0, 3.0])
    cb.realize(weight)
    gc.collect()
    assert old() is None


def test_a_deep_graph_is_planned_whole(vulkan):
    @cb.jit
    def count(x):
        for _ in range(1500):
            x = x + 1
        return x[::-1] * 1

    assert count(np.arange(3)).tolist() == [1502, 1501, 1500]

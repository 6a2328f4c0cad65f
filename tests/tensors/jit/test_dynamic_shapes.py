"""`cb.jit(dynamic_shapes=...)`: one plan for all sizes, guards where the function branches, and named refusals."""

import math

import numpy as np
import pytest

import cubepy as cb
from cubepy import nn
from cubepy.runtime.queue import Queue
from tests.tensors.jit.variable import BATCH, LENGTH, assert_same, check

ROWS = (BATCH, LENGTH, 8)
SHAPES = {"x": {0: BATCH, 1: LENGTH}}


def test_sizes_are_numbers_in_tensor_ops(library_device):
    def function(x):
        batch, length, _ = x.shape
        scaled = x * length**-0.5 + x / length - (batch * length) % 7 + cb.full((length, 1), batch // 2)
        return scaled, x.astype(cb.i32) * length, x.astype(cb.f16) * (1 / length), x.shape, length / 2

    check(function, ROWS, tolerance=2e-3)


def test_slices_take_python_s_rules(library_device):
    def function(x):
        length = x.shape[1]
        return (
            x[:, 1:],
            x[:, ::-2],
            x[:, -3:],
            x[:, length // 2 : length + 9],
            x[:, -1],
            x[:, length - 1],
            x[:, 40:2:-3],
        )

    check(function, ROWS)


def test_a_branch_on_a_size_is_planned_for_each_side(library_device):
    check(lambda x: x.sum(1) if x.shape[1] > 10 else -x.max(1), ROWS, plans=2)
    check(lambda x: x[:, : min(x.shape[1], 5)] * (2 if x.shape[0] % 2 else 3), ROWS, plans=3)


def test_a_size_of_one_broadcasts_only_behind_a_guard(library_device):
    other = cb.Dim("other", max=70)
    sizes = ((4, 4), (1, 6), (6, 1), (9, 9), (1, 1))
    fast = check(lambda x, y: x + y, (LENGTH,), (other,), dims=(LENGTH, other), sizes=sizes, plans=3)
    with pytest.raises(ValueError, match="cannot broadcast"):
        fast(cb.ones(2), cb.ones(3))


def test_a_dim_may_be_zero(library_device):
    count = cb.Dim("count", min=0, max=9)
    sizes = ((3,), (0,), (9,))
    check(lambda x: (x * 2, x.sum(0), x.T @ x, cb.concat([x, x])), (count, 4), dims=(count,), sizes=sizes)


@cb.kernel
def scale_rows(out: cb.Array[cb.f32], x: cb.Array[cb.f32], factor: cb.f32, last: cb.i32):
    row, column = cb.index()
    out[row, column] = x[row, last - column] * factor + x.shape[0]


@cb.kernel
def count_cubes(out: cb.Array[cb.i32]):
    if cb.UNIT_POS == 0:
        cb.atomic_add(out, 0, cb.CUBE_COUNT)


def test_a_user_s_launches_take_sizes(device):
    def function(x):
        out, count = cb.empty_like(x), cb.zeros(1, cb.i32)
        scale_rows.forall(*x.shape)(out, x, x.shape[1], x.shape[1] - 1)
        count_cubes[x.shape[1], 32](count)
        return out, count

    check(function, (BATCH, LENGTH))


def test_a_training_step_takes_any_batch(library_device):
    def trained(wrap):
        cb.seed(0)
        layer, rng = nn.Linear(8, 3), np.random.default_rng(0)
        optimizer = nn.optim.SGD(layer.parameters(), lr=0.1)

        def step(x):
            loss = (nn.functional.dropout(layer(x), 0.25) ** 2).mean()
            optimizer.step(loss.backward())
            return loss

        step = wrap(step)
        losses = [step(cb.tensor(rng.standard_normal((*sizes, 8)))) for sizes in ((2, 9), (5, 70), (1, 1))]
        return losses, layer.weight

    assert_same(trained(lambda step: cb.jit(step, dynamic_shapes=SHAPES)), trained(lambda step: step))


def test_gradients_come_back_through_a_replay(cpu):
    fast = cb.jit(lambda x: cb.tanh(x).mean(1), dynamic_shapes=SHAPES)
    for length in (4, 9):
        x = cb.full((2, length), 0.5, requires_grad=True)
        np.testing.assert_allclose(fast(x).sum().backward()[x].numpy(), (1 - math.tanh(0.5) ** 2) / length, rtol=1e-6)


def test_new_sizes_compile_nothing_and_seldom_record(vulkan, monkeypatch):
    layer, length = nn.Linear(8, 8), cb.Dim("length", max=512)
    fast = cb.jit(lambda x: layer(x).mean(0), dynamic_shapes={"x": {0: length}})
    fast(cb.ones((20, 8)))
    recordings, prerecord = [], Queue.prerecord
    monkeypatch.setattr(Queue, "program", None)
    monkeypatch.setattr(Queue, "prerecord", lambda *given: recordings.append(1) or prerecord(*given))
    expected = (np.ones(8) @ layer.weight.numpy().T + layer.bias.numpy()).astype(np.float32)
    for size in range(1, 513, 3):
        np.testing.assert_allclose(fast(np.ones((size, 8), np.float32)).numpy(), expected, atol=1e-5)
    assert len(recordings) < 3


def test_a_result_holds_only_the_memory_of_its_own_size(vulkan):
    fast = cb.jit(lambda x: x + 1, dynamic_shapes={"x": {0: cb.Dim("n", max=1 << 22)}})
    fast(cb.ones(5))
    before = vulkan.memory_usage().used
    results = [fast(cb.ones(5)) for _ in range(20)]
    assert vulkan.memory_usage().used - before < 1 << 16
    assert results[-1].tolist() == [2] * 5


def test_arguments_are_matched_by_name_and_nesting(cpu):
    def function(pair, *, named, unused=None):
        return pair[0].sum() + pair[1]["b"].sum() * named.shape[0]

    shapes = {"pair": [{0: LENGTH}, {"b": [None, LENGTH]}], "named": {-1: BATCH}, "unused": {0: BATCH}}
    fast = cb.jit(function, dynamic_shapes=shapes)
    for n in (2, 5):
        assert fast((cb.ones(n), {"b": cb.ones((3, n))}), named=np.ones(n)).item() == n + 3 * n * n
    assert len(fast._executables) == 1


@pytest.mark.parametrize(
    ("shapes", "x", "y", "message"),
    [
        ({"x": {0: BATCH}}, 6, 1, "`batch` is 6 in axis 0 of `x`, and must be from 1 to 5"),
        ({"x": {0: BATCH}, "y": {0: BATCH}}, 2, 3, "`batch` is 2 in axis 0 of `x`, and 3 in axis 0 of `y`"),
        ({"x": {0: cb.Dim("n", max=9, multiple_of=4)}}, 6, 1, "must be from 1 to 9 in multiples of 4"),
        ({"z": {0: BATCH}}, 1, 1, "names 'z', and the parameters are x, y"),
        ({"x": {1: BATCH}}, 1, 1, "`x` has 1 axes"),
        ({"x": BATCH}, 1, 1, "must give dims for those"),
        ({"x": {0: "batch"}}, 1, 1, "a cb.Dim or None for each axis"),
        ({"x": {0: BATCH}, "y": {0: cb.Dim("batch", max=9)}}, 1, 1, "two dims named 'batch'"),
    ],
)
def test_mistakes_are_named(cpu, shapes, x, y, message):
    with pytest.raises(cb.CubeError, match=message):
        cb.jit(lambda x, y: x.sum() + y.sum(), dynamic_shapes=shapes)(cb.ones(x), cb.ones(y))


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda x: x * len(x), "`batch` varies from call to call, so it cannot be a Python int"),
        (lambda x: x / math.sqrt(x.shape[1]), "cannot be a Python float"),
        (lambda x: x * (x.shape[1] in {1, 2}), "cannot be a key"),
        (lambda x: x * np.ones(3) * np.sqrt(x.shape[1]), "cannot be in a NumPy array"),
        (lambda x: x * round(x.shape[1] / 2, 1), "cannot be rounded to digits"),
        (lambda x: x * (x.shape[1] & 1), "cannot be masked"),
        (lambda x: cb.unstack(x, 1), "`unstack` cannot take the variable size `length`"),
    ],
)
def test_what_needs_a_fixed_number_names_the_line(cpu, function, message):
    with pytest.raises(cb.CubeError, match=rf"test_dynamic_shapes.py:{function.__code__.co_firstlineno}: .*{message}"):
        cb.jit(function, dynamic_shapes=SHAPES)(cb.ones((2, 3)))


def test_a_size_that_is_kept_in_python_is_that_of_its_call(cpu):
    class Counter:
        seen = 0

    def count(x):
        Counter.seen += x.shape[1]
        return x * Counter.seen

    fast = cb.jit(count, dynamic_shapes=SHAPES)
    assert [fast(cb.ones((1, n))).max().item() for n in (3, 4)] == [3, 7]
    assert Counter.seen == 7

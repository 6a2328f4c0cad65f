"""Indexing and item assignment with arrays and masks, against NumPy."""

import math

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import cubepy as cb
from cubepy import nn
from cubepy.runtime.queue import Queue
from tests.tensors.ops.op_table import Pick


def random_index(shape, pick):
    """It may be one that NumPy refuses, since the arrays need not broadcast."""
    items, axis, has_ellipsis = [], 0, False
    while pick.random() < 0.85:
        kind = pick.choice(
            ["new", "flag", "rest", *["integer", "slice", "array", "array", "mask"] * (axis < len(shape))]
        )
        if kind == "new" or (kind == "rest" and has_ellipsis):
            items.append(None)
        elif kind == "flag":
            items += [pick.random() < 0.8] * (pick.random() < 0.3)
        elif kind == "rest":
            items.append(...)
            axis, has_ellipsis = pick.randint(axis, len(shape)), True
        elif kind == "mask":
            covered = shape[axis : axis + pick.randint(1, 2)]
            items.append(pick.integers(0, 2, covered).astype(bool))
            axis += len(covered)
        else:
            length, axis = shape[axis], axis + 1
            if kind == "slice" or not length:
                items.append(slice(pick.choice([None, 1]), pick.choice([None, -1]), pick.choice([1, 2, -1])))
            elif kind == "integer":
                items.append(pick.randrange(-length, length))
            else:
                items.append(pick.integers(-length, length, pick.choice([(3,), (3,), (1,), (2, 1), (2, 3), ()])))
    return (*items, *[slice(None)] * ((len(shape) - axis) * has_ellipsis))


def spelt(index, pick):
    """Each array as it is, as a list or as a tensor."""
    forms = (lambda a: a, cb.tensor, cb.tensor, lambda a: a.tolist() if a.size else a)
    return tuple(pick.choice(forms)(item) if isinstance(item, np.ndarray) else item for item in index)


def require_like_numpy(shape, index, pick):
    places = np.arange(math.prod(shape)).reshape(shape)
    x = cb.tensor(places, cb.f32, requires_grad=True)
    try:
        picked = np.asarray(places[index])
    except IndexError:
        with pytest.raises(cb.BoundsError):
            x[spelt(index, pick)]
        return
    weights = pick.integers(1, 9, picked.shape)
    found = x[spelt(index, pick)]
    np.testing.assert_array_equal(found.numpy(), picked.astype(np.float32), strict=True)
    expected = np.bincount(picked.ravel(), weights.ravel(), places.size).reshape(shape)
    np.testing.assert_array_equal((found * weights).sum().backward()[x].numpy(), expected)

    # Every number is distinct, so the result shows which element of `x` or `value` each place has.
    sizes = [1 if pick.random() < 0.3 else size for size in picked.shape[pick.choice([0, 0, 1, 9]) :]]
    numbers = places.size + np.arange(math.prod(sizes)).reshape(sizes)
    value, written, weights = cb.tensor(numbers, cb.f32, requires_grad=True), x.copy(), pick.integers(1, 9, shape)
    written[spelt(index, pick)] = value
    places.flat[picked.ravel()] = np.broadcast_to(numbers, picked.shape).ravel()
    np.testing.assert_array_equal(written.numpy(), places)
    grads, shares = (written * weights).sum().backward(), np.bincount(places.ravel(), weights.ravel(), 1000)
    np.testing.assert_array_equal(grads[x].numpy().ravel(), shares[: places.size])
    np.testing.assert_array_equal(grads[value].numpy(), shares[numbers])


@settings(max_examples=400)
@given(st.lists(st.sampled_from([3, 2, 1, 4, 0]), max_size=4).map(tuple), st.integers(0, 1 << 30))
def test_random_indices(cpu, shape, seed):
    pick = Pick(seed)
    require_like_numpy(shape, random_index(shape, pick), pick)


ROWS, MASK = np.array([2, -1, 0, 2]), np.arange(12).reshape(3, 4) % 3 == 0


@pytest.mark.parametrize("index", [(ROWS,), (MASK,), np.s_[ROWS[:, None], 1:, ROWS]], ids=["rows", "mask", "mixed"])
def test_on_each_device(library_device, index):
    require_like_numpy((3, 4, 4), index, Pick(5))


def test_the_last_of_equal_indices_wins(library_device, rng):
    indices, values = rng.integers(0, 7, 3001), np.arange(3001, dtype=np.float32)
    x, expected = cb.zeros(7), np.zeros(7)
    x[cb.tensor(indices)] = expected[indices] = values
    np.testing.assert_array_equal(x.numpy(), expected)


@pytest.mark.parametrize(("bad", "dtype"), [(3, cb.i32), (-4, cb.i32), (2**32 - 1, cb.u32)])
def test_an_index_out_of_range_is_raised_by_every_read_of_the_result(library_device, bad, dtype):
    x, indices = cb.tensor([1.0, 2.0, 3.0]), cb.tensor([1, bad], dtype)
    read = x[indices]
    x[indices] = 7
    cb.realize(read, x)
    with pytest.raises(cb.BoundsError, match=f"index {bad} is out of range for length 3"):
        library_device.sync()
    for spoilt in (read, x, read, x + 1):
        with pytest.raises(cb.BoundsError, match=f"index {bad} is out of range for length 3"):
            spoilt.tolist()
    x[...] = 5
    assert x.tolist() == [5, 5, 5]


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: cb.ones((2, 3))[cb.tensor([0]), cb.tensor([3])], "index 3 is out of range for length 3"),
        (lambda: cb.ones(3)[cb.tensor([2**32 + 1], cb.i64)], "index 4294967297 is out of range for length 3"),
        (lambda: cb.ones(3)[cb.tensor([2**64 - 1], cb.u64)], "index 18446744073709551615 is out of range"),
        (lambda: nn.functional.cross_entropy(cb.ones((1, 3)), cb.tensor([2**32 - 100], cb.u32)), "label 4294967196 "),
        (lambda: cb.ones(0)[cb.tensor([0])], "index 0 is out of range for length 0"),
        (lambda: cb.scatter_add(cb.ones(3), cb.tensor([5]), 1), "index 5 is out of range for length 3"),
        (lambda: cb.one_hot(cb.tensor([-1]), 3), "class label -1 is out of range for length 3"),
    ],
)
def test_each_op_checks_indices_in_a_tensor(cpu, call, message):
    with pytest.raises(cb.BoundsError, match=message):
        call().numpy()


def test_only_a_length_is_read_back(cpu, monkeypatch):
    sizes, finish = [], Queue.finish
    monkeypatch.setattr(Queue, "finish", lambda q, reads=(): (sizes.extend(a.size for _, a in reads), finish(q, reads)))
    x = cb.arange(10.0)
    x[x > 5] = 0
    x[cb.argsort(x)[:2]] = cb.tensor(x[3:5])
    cb.realize(x)
    assert sizes == []
    cb.realize(x[x > 1], *cb.unique_all(x), cb.repeat(x, cb.arange(10)))
    assert sizes == [1, 1, 1]


def test_augmented_assignment_through_arrays(cpu):
    x, expected = cb.arange(5), np.arange(5)
    for array in (x, expected):
        array[array > 2] *= 10
        array[[0, 0, 1]] += 1
    np.testing.assert_array_equal(x.numpy(), expected)

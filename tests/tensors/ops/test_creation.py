"""New tensors: ranges, grids, random numbers, and copies to and from other libraries."""

import math

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import cubepy as cb

SMALL = st.integers(-9, 9)


@given(SMALL, SMALL, SMALL.filter(bool), st.sampled_from([1, 0.25, 2**27]))
def test_arange(cpu, start, stop, step, scale):
    numbers, dtype = (start * scale, stop * scale, step * scale), np.float32 if scale < 1 else np.int32
    np.testing.assert_array_equal(cb.arange(*numbers).numpy(), np.arange(*numbers).astype(dtype), strict=True)


@given(SMALL, SMALL, st.integers(0, 9), st.booleans())
def test_linspace(cpu, start, stop, num, endpoint):
    found, expected = (m.linspace(start / 7, stop / 7, num, endpoint=endpoint) for m in (cb, np))
    np.testing.assert_allclose(found.numpy(), expected, atol=2e-7)
    ends = [0, -1][: 1 + endpoint] if num else []
    np.testing.assert_array_equal(found.numpy()[ends], expected[ends].astype(np.float32))


@given(st.integers(0, 5), st.integers(0, 5), SMALL)
def test_eye(cpu, rows, columns, k):
    np.testing.assert_array_equal(cb.eye(rows, columns, k=k).numpy(), np.eye(rows, columns, k, "f"), strict=True)


def test_grids_on_each_device(library_device):
    assert cb.arange(250, 0, -100, dtype=cb.u8).tolist() == [250, 150, 50]
    assert cb.linspace(-1, 1, 5).tolist() == [-1, -0.5, 0, 0.5, 1]
    assert cb.eye(2, 3, k=1).tolist() == [[0, 1, 0], [0, 0, 1]]


def draws():
    cb.seed(7)
    return [cb.uniform(101), cb.bernoulli(101, p=0.3), cb.randint(101, low=-5, high=2**31), cb.normal(101)]


def test_every_device_draws_the_same(library_device):
    *exact, normal = draws()
    with cb.device("cpu"):
        *expected, expected_normal = draws()
    assert [x.tolist() for x in exact] == [x.tolist() for x in expected]
    np.testing.assert_allclose(normal.numpy(), expected_normal.numpy(), rtol=1e-5, atol=1e-6)


def normal_share(x):
    return (1 + np.vectorize(math.erf)((x - 3) / (2 * math.sqrt(2)))) / 2


@pytest.mark.parametrize(
    ("draw", "share_below"),
    [
        (lambda n: cb.uniform(n, low=-2, high=6), lambda x: (x + 2) / 8),
        (lambda n: cb.uniform(n, low=-3e38, high=3e38), lambda x: (x + 3e38) / 6e38),
        (lambda n: cb.uniform(n, dtype=cb.f64), lambda x: x),
        (lambda n: cb.normal(n, mean=3, std=2), normal_share),
        (lambda n: cb.normal(n, mean=3, std=2, dtype=cb.f64), normal_share),
        (lambda n: cb.randint(n, high=3 << 30, dtype=cb.u32), lambda x: x / (3 << 30)),
        (lambda n: cb.randint(n, low=-(2**31), high=2**31), lambda x: x / 2**32 + 0.5),
        (lambda n: cb.randint(n, low=-(2**63), high=2**62, dtype=cb.i64), lambda x: (x + 2.0**63) / (3 << 62)),
    ],
)
def test_distributions(cpu, draw, share_below):
    cb.seed(0)
    first, second = (draw(20_000).numpy().astype(np.float64) for _ in range(2))
    # Kolmogorov and Smirnov's statistic passes this bound once in a thousand seeds.
    assert np.abs(share_below(np.sort(first)) - np.linspace(0, 1, 20_000)).max() < 1.95 / math.sqrt(20_000)
    assert abs(np.corrcoef(first, second)[0, 1]) < 0.03 > abs(np.corrcoef(first[1:], first[:-1])[0, 1])


def test_discrete_draws_have_no_favourites(cpu):
    cb.seed(0)
    for values in (
        cb.randint(30_000, low=-1, high=2, dtype=cb.i8) + 1,
        cb.randint(30_000, high=3 << 30, dtype=cb.u32) % 3,
    ):
        np.testing.assert_allclose(np.bincount(values.numpy()), [10_000] * 3, rtol=0.03)
    shares = cb.bernoulli((30_000, 3), p=cb.tensor([0, 0.3, 1])).mean(0)
    np.testing.assert_allclose(shares.numpy(), [0, 0.3, 1], rtol=0.03)
    assert cb.uniform(30_000, dtype=cb.bf16).max().item() < 1


def test_gradients_reach_a_distributions_parameters(cpu):
    mean, std = cb.zeros(3, requires_grad=True), cb.ones((), requires_grad=True)
    sample = cb.normal((2, 3), mean=mean, std=std)
    grads = sample.sum().backward()
    assert (grads[mean].tolist(), grads[std].item()) == ([2, 2, 2], sample.sum().item())
    weights = cb.uniform(2, requires_grad=True)
    assert (weights * 3).sum().backward()[weights].tolist() == [3, 3]


@pytest.mark.parametrize(
    "dtype", [np.bool_, np.int8, np.uint32, np.int64, np.uint64, np.float16, np.float32, np.float64]
)
@pytest.mark.parametrize("shape", [(), (0, 2), (2, 3)], ids=str)
def test_dlpack_with_numpy(cpu, dtype, shape):
    values = np.arange(math.prod(shape)).astype(dtype).reshape(shape).T
    x = cb.from_dlpack(values)
    exported = np.from_dlpack(x)
    np.testing.assert_array_equal(exported, values, strict=True)
    exported[...] = values[...] = 1
    assert not x.size or x.flatten()[0].item() == 0


def test_dlpack_does_not_narrow_for_a_device_without_f64():
    with cb.device("cpu", profile="portable"), pytest.raises(cb.DeviceError, match=r"use cb.tensor\(array\)"):
        cb.from_dlpack(np.ones(2))


def test_a_fill_value_may_be_a_tensor(cpu):
    value = cb.tensor(3.0, requires_grad=True)
    filled = cb.full((2, 2), value)
    assert (filled.tolist(), filled.sum().backward()[value].item()) == ([[3, 3], [3, 3]], 4)
    assert cb.full(1, value, cb.i32).tolist() == cb.full(1, np.array(3)).tolist() == [3]


def test_asarray_copies_only_when_it_must(cpu):
    x = cb.ones(2, requires_grad=True)
    assert cb.asarray(x) is cb.asarray(x, cb.f32, device="cpu", copy=False) is x is not cb.asarray(x, copy=True)
    assert cb.asarray(x, cb.f16).sum().backward()[x].tolist() == [1, 1]
    assert cb.asarray([[1], [2]]).tolist() == [[1], [2]]
    assert cb.empty((1, 2)).tolist() == [cb.empty_like(x).tolist()] == [[0, 0]]


@pytest.mark.parametrize(
    ("make", "text"),
    [
        (lambda: cb.tensor(1.5, requires_grad=True), "tensor(1.5, dtype=f32, device='cpu', requires_grad=True)"),
        (lambda: cb.eye(2, dtype=int), "tensor([[1, 0],\n        [0, 1]], dtype=i32, device='cpu')"),
        (lambda: cb.zeros((0, 3)), "tensor([], shape=(0, 3), dtype=f32, device='cpu')"),
        (
            lambda: cb.arange(2000),
            "tensor([   0,    1,    2, ..., 1997, 1998, 1999],\n       shape=(2000,), dtype=i32, device='cpu')",
        ),
    ],
)
def test_repr(cpu, make, text):
    assert repr(make()) == text

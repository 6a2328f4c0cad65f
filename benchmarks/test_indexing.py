"""A sort, a cumulative sum, a top-k and a gather of rows, beside PyTorch."""

import numpy as np
import pytest

import cubepy as cb
from benchmarks.test_matmul import random

pytestmark = pytest.mark.parametrize("gpu", ["vulkan"], indirect=True)


@pytest.fixture(params=["eager", "replayed"])
def beside_pytorch(request, compare, torch):
    def measure(name, ours, theirs, arrays, target):
        """`ours` gives one tensor, whose kernels also write any others. Returns its value."""
        given, peer = list(map(cb.tensor, arrays)), ("PyTorch eager", None, None)
        if torch is not None:
            copies = [torch.tensor(array, device="cuda") for array in arrays]
            peer = peer[0], lambda: theirs(torch, *copies), torch.cuda.synchronize
        ours = cb.jit(ours) if request.param == "replayed" else ours
        compare(f"{name}, {request.param}", lambda: cb.realize(ours(*given)), peer, repeats=20, target=target)
        return ours(*given).numpy()

    return measure


def test_sort(beside_pytorch, small):
    x = random(0, 9000 if small else 1 << 24, "f32")
    found = beside_pytorch(
        f"Sort of {x.size:,}", lambda x: cb.argsort(x), lambda torch, x: torch.sort(x, stable=True), [x], 0.5
    )
    np.testing.assert_array_equal(found, np.argsort(x, stable=True))


def test_cumulative_sum(beside_pytorch, small):
    x = random(0, 9000 if small else 1 << 24, "f32")
    found = beside_pytorch(
        f"Cumulative sum of {x.size:,}", lambda x: cb.cumulative_sum(x), lambda _, x: x.cumsum(0), [x], 0.6
    )
    exact = x.cumsum(dtype=np.float64)
    assert np.abs(found - exact).max() < 1e-5 * np.abs(exact).max()


@pytest.mark.parametrize(("k", "target"), [(50, 0.7), (400, None)])
def test_top_k(beside_pytorch, small, k, target):
    x = random(0, (8, 9000 if small else 1 << 17), "f32")
    name = f"Top {k} of 8 x {x.shape[1]:,}"
    found = beside_pytorch(name, lambda x: cb.top_k(x, k).indices, lambda _, x: x.topk(k), [x], target)
    np.testing.assert_array_equal(found, np.argsort(-x, stable=True)[:, :k])


@pytest.mark.parametrize("dtype", ["f16", "f32"])
def test_gather_of_rows(beside_pytorch, small, dtype):
    rows, count, columns = (50, 20, 1024) if small else (32_000, 16_384, 4096)
    table, indices = random(0, (rows, columns), dtype), np.random.default_rng(0).integers(0, rows, count, np.int32)
    name = f"Gather of {count:,} rows of {columns:,}, {dtype}"
    found = beside_pytorch(name, lambda x, i: x[i], lambda _, x, i: x.index_select(0, i), [table, indices], 0.8)
    np.testing.assert_array_equal(found, table[indices])

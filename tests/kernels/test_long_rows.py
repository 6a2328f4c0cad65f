"""Scans, sorts, selections and gathers of rows that take whole cubes. `cpu-audit` reports strays and races."""

import numpy as np
import pytest

import cubepy as cb
from cubepy.runtime.profiles import PROFILES
from tests import rigs
from tests.kernels.forcing import for_hardware, slow
from tests.kernels.test_other_gpus import posing
from tests.nn import dry_runs
from tests.tensors.jit import variable

# NaNs of both signs and other payloads, infinities, zeros, and the least numbers.
SPECIAL = np.uint32([0x7FC00000, 0xFFC00001, 0x7FFFFFFF, 0x7F800000, 0xFF800000, 0, 1 << 31, 1 << 23]).view(np.float32)


@pytest.fixture
def audited():
    with rigs.open_device("cpu-audit") as device:
        yield
        device.sync()


def drawn(shape, dtype=np.float32):
    """With ties throughout, and at both ends."""
    rng = np.random.default_rng(0)
    if np.dtype(dtype).kind != "f":
        return rng.choice(rng.integers(-(2**31), 2**31, 700).astype(np.int32), shape).astype(dtype)
    with np.errstate(under="ignore"):
        return rng.choice(np.concat([SPECIAL, rng.standard_normal(700, np.float32)]), shape).astype(dtype)


def require_first(x, k, largest):
    values = x.numpy()
    ranks = np.searchsorted(np.sort(values, axis=None), values)
    order, top = np.argsort(-ranks if largest else ranks, stable=True)[:, :k], cb.top_k(x, k, largest=largest)
    np.testing.assert_array_equal(top.indices.numpy(), order)
    expected = np.take_along_axis(values, order, 1)
    np.testing.assert_array_equal(found := top.values.numpy(), expected, strict=True)
    np.testing.assert_array_equal(np.signbit(found[found == 0]), np.signbit(expected[found == 0]))


@pytest.mark.parametrize("name", ["cpu-audit", *map(for_hardware, rigs.LIBRARY_DEVICES[1:-1])])
def test_a_radix_sort_and_a_selection(name):
    with rigs.open_device(name):
        for shape, k in (((2, 8193), 8193), ((1, 8192), 700), ((2, 12_290), 50), ((1, 37_000), 512), ((3, 1024), 1)):
            require_first(cb.tensor(drawn(shape)), k, largest=True)
        require_first(cb.zeros((1, 8200)), 300, largest=True)


@pytest.mark.slow
def test_a_radix_sort_on_a_driver(vulkan):
    require_first(cb.tensor(drawn((2, 8193), np.int32)), 8193, largest=False)


@pytest.mark.parametrize(
    "dtype", [slow(cb.f16), *map(for_hardware, (cb.u32, cb.f32, cb.bf16, cb.i8, cb.u8, cb.bool))], ids=str
)
def test_other_dtypes_within_a_phones_limits(dtype):
    with posing(PROFILES["mobile"].limits):
        for k in (8200, 40):
            require_first(cb.tensor(drawn((1, 8200), dtype.dtype), dtype), k, largest=False)


@pytest.mark.parametrize("shape", [(1, 512), (2, 4096), (1, 8193), (3, 2051), for_hardware((1, 17_000_001))], ids=str)
def test_running_sums_and_maxima(request, rng, shape):
    request.getfixturevalue("audited" if shape[1] < 1e6 else "vulkan")
    values = rng.integers(-9, 10, shape).astype(np.float32)
    np.testing.assert_array_equal(cb.cumulative_sum(cb.tensor(values), 1).numpy(), values.cumsum(1))
    values = values.cumsum(1)
    values[0, -100] = np.nan
    np.testing.assert_array_equal(cb.cumulative_max(cb.tensor(values), 1).numpy(), np.maximum.accumulate(values, 1))


@pytest.mark.parametrize(("columns", "dtype"), [(1032, np.float16), (384, np.float32), (131, np.int8)])
def test_gathering_long_rows(audited, rng, columns, dtype):
    table, indices = rng.integers(-99, 99, (2, 5, 2 * columns)).astype(dtype), rng.integers(-5, 5, 7)
    found = cb.take(cb.tensor(table)[..., columns:], cb.tensor(indices), 1)
    np.testing.assert_array_equal(found.numpy(), table[:, indices, columns:], strict=True)


@pytest.mark.exhaustive
def test_variable_lengths(audited):
    length = cb.Dim("length", min=40, max=9000)
    sizes = {"dims": (length,), "sizes": ((5000,), (40,), (9000,), (4097,))}
    fast = variable.check(lambda x: (cb.top_k(x, 40), cb.argsort(x), cb.cumulative_sum(x, 1)), (2, length), **sizes)
    values = drawn((2, 4100))
    np.testing.assert_array_equal(fast(values)[1].numpy(), np.argsort(values, stable=True))


@pytest.mark.exhaustive
def test_a_bundle_selects_and_sorts(cpu, tmp_path):
    values = drawn((2, 9000))
    cb.deploy.export(lambda x: (cb.top_k(x, 300).indices, cb.argsort(x)), (values,), tmp_path / "top.cube")
    order = np.argsort(values, stable=True)
    for device in ("cpu", "vulkan", "wgpu"):
        top, found = cb.deploy.load(tmp_path / "top.cube", device)(values)
        np.testing.assert_array_equal(found, order)
        np.testing.assert_array_equal(np.take_along_axis(values, top, 1), np.sort(values)[:, :-301:-1])


@pytest.mark.parametrize(
    ("function", "shape", "kernels", "passes"),
    [
        (cb.cumulative_sum, (1 << 24,), 3, 3),
        (lambda x: cb.top_k(x, 50), (8, 1 << 17), 2, 1),
        slow(cb.sort, (1 << 24,), 20, 20),
    ],
)
def test_dispatches_and_passes_over_memory(function, shape, kernels, passes):
    with dry_runs.planning():
        costs = dry_runs.costs(function, x := cb.zeros(shape))
    assert len(costs.kernels) == kernels
    assert costs.moved < 1.07 * passes * 4 * x.size

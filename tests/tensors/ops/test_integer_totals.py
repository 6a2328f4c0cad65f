"""Integer sums and products are right or raise, against Python's integers."""

import re
import warnings

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import cubepy as cb
from tests import rigs

TOP, BOTTOM = 2**31 - 1, -(2**31)


def places(x):
    return np.arange(x.shape[1])[None] % 2


def scatter_in_numpy(x, y):
    result = y.copy()
    np.add.at(result, (np.arange(len(x))[:, None], places(x)), x)
    return result


# Each takes two matrices of one shape: cubepy's form, which takes a dtype too, and NumPy's.
TOTALS = {
    "sum": (lambda x, y, **k: x.sum(**k), lambda x, y: x.sum()),
    "column sums": (lambda x, y, **k: x.sum(0, **k), lambda x, y: x.sum(0)),
    "prod": (lambda x, y, **k: x.prod(1, **k), lambda x, y: x.prod(1)),
    "cumulative_sum": (lambda x, y, **k: cb.cumulative_sum(x, 1, **k), lambda x, y: x.cumsum(1)),
    "cumulative_prod": (lambda x, y, **k: cb.cumulative_prod(x, 1, **k), lambda x, y: x.cumprod(1)),
    "matmul": (lambda x, y, **k: cb.matmul(x, y.T, **k), lambda x, y: x @ y.T),
    "vecdot": (lambda x, y, **k: cb.vecdot(x, y[0], **k), lambda x, y: x @ y[0]),
    "outer": (lambda x, y, **k: cb.tensordot(x[0], y[0], 0, **k), lambda x, y: x[0][:, None] * y[0]),
    "einsum": (lambda x, y, **k: cb.einsum("ij,ij->", x, y, **k), lambda x, y: (x * y).sum()),
    "trace": (lambda x, y, **k: cb.einsum("ii", x[:, : len(x)], **k), lambda x, y: np.diagonal(x).sum()),
    "scatter_add": (lambda x, y, **k: cb.scatter_add(y, places(x), x, **k), scatter_in_numpy),
}


def require_right_or_raising(name, x, y):
    """It must raise if the total does not fit, and only then."""
    ours, theirs = TOTALS[name]
    result = ours(cb.tensor(x, x.dtype), cb.tensor(y, y.dtype))
    expected = np.asarray(theirs(x.astype(object), y.astype(object)), object)
    if all(map(result.dtype.holds, expected.flat)):
        assert result.tolist() == expected.tolist()
    else:
        with pytest.raises(cb.RangeError, match=f"does not fit in {result.dtype}"):
            result.numpy()


@st.composite
def matrices(draw, dtypes):
    dtype = draw(st.sampled_from(dtypes))
    low, high = int(np.iinfo(dtype).min), int(np.iinfo(dtype).max)
    root = int(high**0.5)
    edges = [n for n in (low, low + 1, high, high - 1, high // 2 + 1, low // 2, root, root + 1, -root) if n >= low]
    numbers = st.sampled_from(edges) | st.integers(max(low, -2), 2) | st.sampled_from([0, 1])
    rows, columns = draw(st.integers(1, 2)), draw(st.integers(2, 5))
    both = draw(st.lists(numbers, min_size=2 * rows * columns, max_size=2 * rows * columns))
    return np.array(both, dtype).reshape(2, rows, columns)


@pytest.mark.parametrize("name", TOTALS)
@settings(max_examples=60)
@given(matrices([np.int32, np.uint32, np.int64, np.uint64, np.int8, np.uint8]))
def test_totals_near_the_limits(cpu, name, pair):
    require_right_or_raising(name, *pair)


@pytest.mark.parametrize("name", TOTALS)
@settings(max_examples=40)
@given(matrices([np.int32, np.uint32, np.int8]))
def test_totals_near_the_limits_without_i64(name, pair):
    with cb.device("cpu", profile="portable"):
        require_right_or_raising(name, *pair)


@pytest.mark.parametrize("name", ["sum", "prod", "cumulative_sum", "matmul", "scatter_add"])
def test_totals_on_each_device(library_device, name):
    signs = np.array([[1, 1, 1, 1, 1, 1]], np.int32)
    for row in ([TOP, TOP, 5, BOTTOM, BOTTOM, 0], [TOP, 0, 1, 1, 1, 1], [BOTTOM, 1, -1, 1, 1, 1], [-7, 1, 2, 3, 4, 5]):
        require_right_or_raising(name, np.array([row], np.int32), signs)
    require_right_or_raising(name, np.array([[65536, 65536, 1, 1, 1, 1]], np.int32), 65536 * signs)


@pytest.mark.parametrize("dtype", [cb.i32, cb.i64], ids=str)
def test_long_totals_that_cancel(library_device, rng, dtype):
    half = rng.integers(-dtype.highest, dtype.highest, 35_000)
    values, weights = np.concatenate([half, [11], -half]), np.concatenate([half, [3], half])
    with rigs.needing(library_device, *rigs.features_for(dtype)):
        x, w = cb.tensor(values, dtype), cb.tensor(weights, dtype)
        assert (x.sum().item(), (x @ w).item()) == (11, 33)
        assert x.mean().item() == pytest.approx(11 / 70_001, rel=1e-6)
        assert abs(x).mean().item() == pytest.approx(np.abs(values).mean(), rel=1e-6)
        for overflowing in (abs(x).sum, lambda: x @ x):
            with pytest.raises(cb.RangeError):
                overflowing().item()


@pytest.mark.parametrize("profile", [None, "portable"])
def test_bytes_overflow_only_in_their_millions(profile):
    with cb.device("cpu", profile=profile):
        pixels = cb.tensor(np.full((3000, 3000), 255, np.uint8))
        assert (pixels // 2).sum().item() == 127 * 3000**2
        assert pixels.mean().item() == 255
        with pytest.raises(OverflowError):
            pixels.sum().item()


def test_one_step_of_einsum_may_undo_another(cpu):
    x, signs = cb.tensor([[TOP, TOP], [TOP, TOP - 1]]), cb.tensor([1, -1])
    assert cb.einsum("ij,j->", x, signs).item() == 1
    assert cb.einsum("ij,ij,j->", x, cb.ones_like(x), signs).item() == 1


def test_scatter_add_does_not_cut_wider_values(cpu):
    with pytest.raises(cb.RangeError, match="does not fit in u8"):
        cb.scatter_add(cb.zeros(2, cb.u8), [0], cb.tensor([256])).numpy()


@pytest.mark.parametrize("profile", [None, "portable"])
@pytest.mark.parametrize("name", TOTALS)
def test_the_advice_works(name, profile):
    ours, theirs = TOTALS[name]
    values = np.array([[2**30 + 5, 2**30 + 7, 3], [2**30, 2**30, 1]], np.int32)
    with cb.device("cpu", profile=profile):
        x = cb.tensor(values)
        with pytest.raises(cb.RangeError) as caught:
            ours(x, x).numpy()
        (how, wider), (_, wrapping) = re.findall(r"(dtype=|astype\()cb\.(\w+)", str(caught.value))
        found = ours(x, x, dtype=wider) if how == "dtype=" else ours(x.astype(wider), x.astype(wider))
        expected = np.asarray(theirs(values.astype(object), values.astype(object)), object)
        np.testing.assert_allclose(found.numpy(), expected.astype(float), rtol=1e-6)
        wrapped = np.asarray(theirs(values, values)).astype(np.int32)
        np.testing.assert_array_equal(ours(x, x, dtype=wrapping).numpy(), wrapped, strict=True)


def test_a_negative_power_of_an_integer_raises(cpu):
    base = cb.tensor([2, 3])
    assert (base ** cb.tensor([3, 0])).tolist() == [8, 1]
    assert (base**-1)[0].item() == 0.5
    for power in (base ** cb.tensor([3, -1]), 2**-base):
        with pytest.raises(cb.RangeError, match="a negative power"):
            power.numpy()


def test_a_replay_checks_each_call(library_device):
    total = cb.jit(lambda x: x.sum())
    assert total(np.array([1, 2, 3])).item() == 6
    with pytest.raises(cb.RangeError):
        total(np.array([TOP, 2, 3])).item()
    assert total(np.array([TOP, 2, -3])).item() == TOP - 1


def test_a_bundle_checks_each_call(device, tmp_path):
    cb.deploy.export(lambda x: x.sum(), np.array([1, 2, 3]), tmp_path / "sum.cube")
    with warnings.catch_warnings(action="ignore"):  # of a driver that cuts loops short
        total = cb.deploy.load(tmp_path / "sum.cube")
    with pytest.raises(cb.RangeError, match=r"sum does not fit in i32. Pass dtype=cb.f32"):
        total(np.array([TOP, 2, 3]))
    assert total(np.array([TOP, 2, -3])) == TOP - 1


FREE = {
    "bools": lambda x, **k: (x > 0).sum(**k),
    "bytes": lambda x, **k: x.astype(cb.u8).sum(1, **k),
    "converted bools": lambda x, **k: (x > 0).astype(cb.i32).sum(1, **k),
    "places": lambda x, **k: (cb.arange(64) * (x > 0)).sum(**k),
    "running count": lambda x, **k: cb.cumulative_sum(x > 0, 1, **k),
    "product of bools": lambda x, **k: (x > 0).prod(**k),
    "histogram": lambda x, **k: cb.scatter_add(cb.zeros(9, cb.i32), x[0], 1, **k),
    "quantized matmul": lambda x, **k: cb.matmul(x.astype(cb.i8).astype(cb.i32), (x.T > 0) * 3, **k),
}


@pytest.mark.parametrize("name", FREE)
def test_what_cannot_overflow_costs_nothing(vulkan, name):
    def kernels(**options):
        planned = cb.jit(lambda x: FREE[name](x, **options))
        planned(np.ones((3, 64), np.int32))
        return planned.plan.kernels

    assert len(kernels()) == len(kernels(dtype=cb.i32))
    assert "range_check" not in " ".join(kernels())


def test_a_long_sum_takes_no_more_kernels_with_i64(vulkan):
    checked, wrapping = cb.jit(lambda x: x.sum()), cb.jit(lambda x: x.sum(dtype=cb.i32))
    assert checked(np.ones(1 << 18, np.int32)).item() == wrapping(np.ones(1 << 18, np.int32)).item() == 1 << 18
    assert len(checked.plan.kernels) == len(wrapping.plan.kernels)


@pytest.mark.parametrize("values", [[2**24 + 1, 2**24 + 2], [-(2**31), 2**31 - 1], [2**31 - 1, 2**31 - 4, 2**31 - 2]])
def test_the_variance_of_large_integers(cpu, values):
    assert cb.tensor(values).var().item() == pytest.approx(np.var(values), rel=1e-6)

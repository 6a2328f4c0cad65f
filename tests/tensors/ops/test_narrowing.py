"""No finite number becomes infinite on its way into a narrower dtype, and masks still work."""

import itertools
import operator

import numpy as np
import pytest

import cubepy as cb

HALVES = np.array([-65504, -2, 0, 2**-10, 0.5, 65504], np.float16)


@cb.elementwise
def scaled(v, factor):
    return v * factor


@cb.elementwise
def masked(v, fill):
    return fill if v < 0 else v


@cb.kernel
def copy(out: cb.Array[cb.f32], values: cb.Array[cb.f32]) -> None:
    out[cb.index()] = values[cb.index()]


def assigned(x, value, index=0):
    x = x.copy()
    x[index] = value
    return x


AT_THE_CALL = [
    "cb.tensor([1, 1e300])",
    "cb.tensor(np.array([np.inf, -1e300]))",
    "cb.tensor(np.array([70000]), cb.f16)",
    "cb.tensor(np.float32([65520]), cb.f16)",
    "cb.tensor([3.4e38], cb.bf16)",
    "cb.tensor([1e10], cb.i32)",
    "cb.tensor([np.nan], cb.i32)",
    "cb.asarray(np.float64(1e300))",
    "cb.full(2, 1e300)",
    "cb.full(2, -1e300)",
    "cb.full(2, 1e10, cb.i32)",
    "cb.full_like(half, -70000)",
    "cb.pad(half, 1, constant_values=(0, 1e6))",
    "cb.arange(70000, dtype=cb.f16)",
    "cb.linspace(0, 1e6, 3, dtype=cb.f16)",
    "cb.uniform(2, high=1e6, dtype=cb.f16)",
    "single * 1e300",
    "half * np.float64(1e300)",
    "single + np.array([1e300])",
    "cb.concat([single, [1e300]])",
    "cb.where(half > 0, 1e6, half)",
    "cb.maximum(half, 1e6)",
    "assigned(half, 1e6)",
    "assigned(half, np.float32(1e6), [0])",
    "assigned(half, np.array([1, 1e6]), ...)",
    "cb.scatter(half, [0], 1e6)",
    "cb.jit(lambda x: x)(np.array([1e300]))",
    "copy.forall(2)(single, np.array([1, 1e300]))",
    "scaled(half, 1e6)",
    "scaled(half, -1e9)",
    "scaled(half, 10**6)",
    "scaled(single, 1e300)",
]
WHEN_READ = [
    "half + 1e6",
    "10**6 * half",
    "half * cb.tensor([1, 70000])",
    "cb.concat([half, cb.tensor([70000])])",
    "half @ cb.tensor([1, 70000])",
    "assigned(half, single * 1e6, ...)",
    "operator.iadd(half.copy(), single * -1e6)",
    "cb.asarray(single * 1e6, cb.f16)",
    "cb.tensor(cb.full(1, 1e300, cb.f64), cb.f32)",
    "cb.normal(9, std=1e7, dtype=cb.f16)",
]


def evaluated(call):
    return eval(call, {**globals(), "operator": operator, "half": cb.ones(2, cb.f16), "single": cb.ones(2)})


@pytest.mark.parametrize("call", AT_THE_CALL)
def test_data_that_does_not_fit_raises_at_the_call(cpu, call):
    evaluated("half + 1, 1 * half, single * 1.0, half * 1.0")  # so that the op's quick path is tried too
    with pytest.raises(cb.RangeError):
        evaluated(call)


@pytest.mark.parametrize("call", WHEN_READ)
def test_a_tensor_that_does_not_fit_raises_when_it_is_read(cpu, call):
    result = evaluated(call)
    with pytest.raises(cb.RangeError, match="too large for f"):
        result.numpy()


def test_assignment_on_each_device(library_device):
    half, values = cb.zeros(5, cb.f16), [65519, -np.inf, np.nan, -1e9, 1]
    np.testing.assert_array_equal(assigned(half, cb.tensor(values), ...).numpy(), [65504, -np.inf, np.nan, -65504, 1])
    with pytest.raises(cb.RangeError):
        assigned(half, cb.tensor([0, 0, 65520.0, 0, 0]), ...).numpy()


def test_what_fits_or_is_infinite_passes(cpu):
    values = [np.inf, -np.inf, np.nan, 65519, 1e-30]
    np.testing.assert_array_equal(cb.tensor(values, cb.f16).numpy(), [np.inf, -np.inf, np.nan, 65504, 0])
    assert cb.tensor([-0.9, 255.9], cb.u8).tolist() == [0, 255]
    assert cb.tensor([1e6]).astype(cb.f16).item() == np.inf


def test_a_large_number_may_give_a_result_that_fits(library_device):
    x = cb.tensor(HALVES, requires_grad=True)
    np.testing.assert_array_equal((x / 2**20).numpy(), (HALVES.astype(float) / 2**20).astype(np.float16), strict=True)
    assert (x[2:5] * 1e5).tolist() == [0, np.float16(1e5 / 1024), np.float16(5e4)]
    assert (x / 2**20).sum().backward()[x].tolist() == [2**-20] * 6


def test_a_tiny_number_keeps_its_digits(cpu):
    x = cb.tensor([60000, 2**-13], cb.f16)
    for _ in range(2):
        assert ((x * 1e-8)[0].item(), (x / 1e-8)[1].item()) == (np.float16(6e-4), np.float16(2**-13 / 1e-8))
        assert (x * 0.5).dtype is (x / 2.0).dtype is cb.f16


@pytest.mark.parametrize("number", [2.0**24, 2**24 + 0.5, -0.5, 1e300, np.inf, -np.inf, np.nan])
def test_integers_compare_exactly_with_a_float(cpu, number):
    values = [-(2**31), -1, 0, 2**24, 2**24 + 1, 2**31 - 1]
    for name in ("lt", "le", "gt", "ge", "eq", "ne"):
        compare = getattr(operator, name)
        assert compare(cb.tensor(values), number).tolist() == [compare(value, number) for value in values], name


@pytest.mark.parametrize(("dtype", "size"), [(cb.f16, 1e9), (cb.f16, 10**400), (cb.bf16, 3.4e38), (cb.f32, 1e300)])
def test_comparing_and_clipping_with_a_number_beyond_the_dtype(cpu, dtype, size):
    top = cb.finfo(dtype).max
    values = [-np.inf, -top, 0, top, np.inf, np.nan]
    x = cb.tensor(values, dtype)
    for name, number in itertools.product(("lt", "le", "gt", "ge", "eq", "ne"), (size, -size)):
        compare = getattr(operator, name)
        assert compare(x, number).tolist() == [compare(value, number) for value in values], (name, number)
    np.testing.assert_array_equal(cb.clip(x, -size, size).numpy(), [-top, -top, 0, top, top, np.nan])


MASKS = {
    "where": lambda x, hidden: cb.where(hidden, -1e9, x),
    "where, smaller": lambda x, hidden: cb.where(~hidden, x, -1e6),
    "assignment": lambda x, hidden: assigned(x, np.finfo(np.float32).min, hidden),
    "full": lambda x, hidden: cb.where(hidden, cb.full_like(x, -1e9), x),
    "added": lambda x, hidden: x + hidden.astype(x.dtype) * -1e9,
    "added in place": lambda x, hidden: operator.iadd(x.copy(), hidden * -1e9),
    "elementwise": lambda x, hidden: masked(x, -1e9),
}


@pytest.mark.parametrize("dtype", [cb.f16, cb.bf16], ids=str)
@pytest.mark.parametrize("name", MASKS)
def test_masks(cpu, name, dtype):
    x = cb.tensor([1, -1, 1], dtype)
    scores = MASKS[name](x, x < 0)
    assert scores.dtype is dtype
    assert np.isfinite(scores.numpy()).all()
    assert cb.softmax(scores).tolist() == [0.5, 0, 0.5]


def test_a_mask_of_integers_adds_no_kernel(vulkan):
    pooled = cb.jit(lambda x, mask: (x * mask[:, None]).sum(0))
    assert pooled(np.ones((3, 8), np.float16), np.array([1, 1, 0])).tolist() == [2] * 8
    assert len(pooled.plan.kernels) == 1

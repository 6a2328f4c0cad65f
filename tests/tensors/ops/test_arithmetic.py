"""Elementwise ops, their dtypes and their fusion, against NumPy."""

import operator

import numpy as np
import pytest

import cubepy as cb

OPERATORS = "add sub mul floordiv mod eq ne lt le gt ge"


@pytest.mark.parametrize("dtype", [np.int32, np.float32])
def test_operators(library_device, rng, dtype):
    a, b = (rng.integers(1, 50, (2, 37)) * rng.choice([-1, 1], (2, 37))).astype(dtype)
    for name in (OPERATORS + " and_ or_ xor" * (dtype is np.int32)).split():
        op = getattr(operator, name)
        np.testing.assert_array_equal(op(cb.tensor(a), cb.tensor(b)).numpy(), op(a, b), err_msg=name, strict=True)


def test_numbers_and_arrays_on_either_side(library_device):
    values = np.array([1, 2, 4], np.float32)
    x = cb.tensor(values)
    result = (1 - x) * (8 / x) + (values - x * [1, 0, 2]) + 2**x - abs(-x) ** 2
    expected = (1 - values) * (8 / values) + (values - values * [1, 0, 2]) + 2**values - values**2
    np.testing.assert_array_equal(result.numpy(), expected)


@pytest.mark.parametrize(
    ("left", "right"),
    [((), ()), ((5, 8), (8,)), ((5, 8), (5, 1)), ((5, 7), (7,)), ((3, 1, 6), (4, 1)), ((9,), ()), ((0, 3), (3,))],
    ids=str,
)
def test_broadcasting(library_device, rng, left, right):
    a, b = rng.random(left, np.float32), rng.random(right, np.float32)
    np.testing.assert_array_equal((cb.tensor(a) - cb.tensor(b)).numpy(), a - b, strict=True)


@pytest.mark.parametrize("dtype", [np.float16, np.int8, np.uint8, np.bool_])
@pytest.mark.parametrize("length", [1, 3, 1001])
def test_narrow_types_of_odd_length(library_device, rng, dtype, length):
    # Exact in f16 whether or not the multiply-add is fused, and large enough to wrap a byte.
    a, b = rng.integers(0, 2 if dtype is np.bool_ else 45, (2, length)).astype(dtype)
    np.testing.assert_array_equal((cb.tensor(a) * cb.tensor(b) + cb.tensor(a)).numpy(), a * b + a, strict=True)


def test_fusion_rounds_each_half_precision_step(library_device):
    x = cb.tensor([2048, 1], cb.f16)
    assert ((x + 1) - x).tolist() == [0, 1]


@pytest.mark.parametrize(
    ("make", "dtype"),
    [
        (lambda: cb.tensor(np.zeros(1)), cb.f32),
        (lambda: cb.tensor([1]), cb.i32),
        (lambda: cb.tensor([1]) / 2, cb.f32),
        (lambda: cb.tensor([1]) * 0.5, cb.f32),
        (lambda: cb.tensor([1]) + cb.ones(1, cb.f16), cb.f16),
        (lambda: cb.ones(1, cb.f16) * 2.5, cb.f16),
        (lambda: cb.ones(1, cb.f16) + cb.ones(1, cb.bf16), cb.f32),
        (lambda: cb.ones(1, cb.u8) + 1, cb.u8),
        (lambda: cb.sqrt(cb.tensor([4])), cb.f32),
        (lambda: cb.tensor([True]).sum(), cb.i32),
        (lambda: cb.ones(1) > 0, cb.bool),
    ],
)
def test_result_dtypes(cpu, make, dtype):
    assert make().dtype is dtype


def test_floats_saturate_to_integers(library_device):
    result = cb.tensor([np.nan, np.inf, -1e20, -2.7, 2.7]).astype(cb.i32)
    assert result.tolist() == [0, 2**31 - 1, -(2**31), -2, 2]


@pytest.mark.parametrize(
    ("call", "kind", "message"),
    [
        (lambda: cb.ones((2, 3)) + cb.ones(4), ValueError, r"add cannot broadcast shapes \(2, 3\) and \(4,\)"),
        (lambda: cb.ones(1) & cb.ones(1), TypeError, "and takes bools and integers, not f32"),
        (lambda: cb.ones(1, cb.u32) + cb.ones(1, cb.i32), TypeError, "cannot mix u32 and i32"),
        (lambda: cb.ones(1, cb.u8) + 256, OverflowError, "256 does not fit in u8"),
        (lambda: cb.tensor([2**31]), OverflowError, "2147483648 does not fit in i32"),
        (lambda: cb.tensor([2**70]), OverflowError, "does not fit in i32"),
        (lambda: cb.tensor([[1], [1, 2]]), ValueError, "not rectangular"),
        (lambda: cb.tensor([1j]), TypeError, "not complex128"),
        (lambda: cb.tensor("text"), TypeError, "a tensor holds bools, integers or floats"),
        (lambda: cb.zeros((2, -1)), ValueError, "negative sizes"),
        (lambda: cb.zeros((2**16, 2**16)), ValueError, "at most 2,147,483,647 elements"),
        (lambda: bool(cb.ones(2)), ValueError, r"shape \(2,\) is not one number"),
    ],
)
def test_mistakes_raise_at_the_call(cpu, call, kind, message):
    with pytest.raises(kind, match=message) as caught:
        call()
    assert isinstance(caught.value, cb.CubeError)


def test_mixing_devices(vulkan):
    with pytest.raises(cb.DeviceError, match=r"add got tensors on the vulkan device .* and on the cpu device"):
        cb.ones(1) + cb.ones(1, device="cpu")
    assert (cb.ones(1) + cb.ones(1, device="cpu").to(vulkan)).item() == 2


@pytest.mark.parametrize(("dtype", "number"), [(np.uint8, -1), (np.uint8, 256), (np.int8, -129), (np.int32, 2**40)])
def test_comparing_with_a_number_that_the_dtype_cannot_hold(cpu, dtype, number):
    values = np.array([np.iinfo(dtype).min, 1, np.iinfo(dtype).max], dtype)
    for op in (operator.eq, operator.ne, operator.lt, operator.le, operator.gt, operator.ge):
        np.testing.assert_array_equal(
            op(cb.tensor(values), number).numpy(), op(values.astype(np.int64), number), strict=True
        )


@pytest.mark.parametrize(
    ("dtype", "data"), [(np.float64, [0.1, 1e300]), (np.float64, [2**40 + 1, 1]), (np.int64, [2**40 + 1, 1])]
)
def test_data_beside_a_64_bit_tensor_keeps_its_bits(cpu, dtype, data):
    values = np.array([1, 2], dtype)
    x = cb.tensor(values, dtype)
    np.testing.assert_array_equal((x + data).numpy(), values + data, strict=True)
    np.testing.assert_array_equal((np.array(data) @ x).numpy(), np.array(data) @ values, strict=True)


def test_a_wrong_kind_of_argument_is_named(cpu):
    with pytest.raises(cb.CubeError, match="astype takes a tensor, not a ndarray"):
        cb.astype(np.ones(2), cb.i32)
    with pytest.raises(cb.CubeError, match=r"Convert it with .astype\(\)"):
        cb.ones(2).to(cb.f16)
    with pytest.raises(cb.CubeError, match="0 is not a cubepy dtype"):
        cb.zeros(2, 0)

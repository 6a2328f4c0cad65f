"""The array API standard's names and dtype functions, and what each op says about a mistake."""

import importlib.util
import itertools

import numpy as np
import pytest

import cubepy as cb
from cubepy import Array, f32
from tests import rigs

# The main namespace of version 2025.12, without complex numbers and 16-bit integers.
STANDARD = """
Device __array_api_version__ __array_namespace_info__ abs acos acosh add all any arange argmax argmin argsort asarray
asin asinh astype atan atan2 atanh bitwise_and bitwise_invert bitwise_left_shift bitwise_or bitwise_right_shift
bitwise_xor bool broadcast_arrays broadcast_shapes broadcast_to can_cast ceil clip concat conj copysign cos cosh
count_nonzero cumulative_prod cumulative_sum diff divide e empty empty_like equal exp expand_dims expm1 eye finfo flip
float32 float64 floor floor_divide from_dlpack full full_like greater greater_equal hypot iinfo inf int32 int64 int8
isdtype isfinite isin isinf isnan less less_equal linspace log log10 log1p log2 logaddexp logical_and logical_not
logical_or logical_xor matmul matrix_transpose max maximum mean meshgrid min minimum moveaxis multiply nan negative
newaxis nextafter nonzero not_equal ones ones_like permute_dims pi positive pow prod real reciprocal remainder repeat
reshape result_type roll round searchsorted sign signbit sin sinh sort sqrt square squeeze stack std subtract sum
take take_along_axis tan tanh tensordot tile tril triu trunc uint32 uint64 uint8 unique_all unique_counts unique_inverse
unique_values unstack var vecdot where zeros zeros_like
"""
DTYPES = [cb.bool, cb.i8, cb.u8, cb.i32, cb.u32, cb.i64, cb.u64, cb.f16, cb.f32, cb.f64]


def test_every_name_of_the_standard_exists(cpu):
    namespace = cb.ones(1).__array_namespace__()
    assert [name for name in STANDARD.split() if not hasattr(namespace, name)] == []
    info = namespace.__array_namespace_info__()
    assert info.default_device() is cpu
    assert info.dtypes(kind="real floating") == {"float32": cb.f32, "float64": cb.f64}


def test_a_tensors_namespace_makes_tensors_beside_it(vulkan):
    xp = cb.ones(1, device="cpu").__array_namespace__()
    made = [xp.asarray(0.1), xp.asarray(np.ones(1)), xp.zeros(1), xp.full(1, 0.1), xp.arange(0.5), xp.linspace(0, 1, 2)]
    assert {(x.device.kind, x.dtype) for x in made} == {("cpu", cb.f64)}
    assert [xp.arange(2).dtype, xp.asarray([1]).dtype, xp.asarray(np.float32(1)).dtype] == [cb.i32, cb.i32, cb.f32]
    narrow = cb.ones(1, device=cb.device("cpu", profile="portable")).__array_namespace__()
    assert [narrow.asarray(np.ones(1)).dtype, narrow.from_dlpack(np.arange(2)).dtype] == [cb.f32, cb.i32]


@pytest.mark.parametrize("offset", [-4, -1, 0, 2])
def test_the_namespaces_linalg(cpu, offset):
    values = np.arange(24).reshape(2, 3, 4)
    x = cb.tensor(values)
    linalg = x.__array_namespace__().linalg
    assert linalg.diagonal(x, offset=offset).tolist() == np.linalg.diagonal(values, offset=offset).tolist()
    assert linalg.trace(x, offset=offset).tolist() == np.linalg.trace(values, offset=offset).tolist()
    assert linalg.outer(x[0, 0], x[1, 1]).tolist() == np.outer(values[0, 0], values[1, 1]).tolist()


def test_scipy_and_scikit_learn_give_numpys_answers():
    if not importlib.util.find_spec("sklearn"):
        rigs.lacking("SciPy and scikit-learn on tensors", "run `python3 scripts/run.py install peers`")
    result = rigs.run_python(rigs.ROOT / "tests/tensors/array_api_peers.py", SCIPY_ARRAY_API=1)
    assert not result.returncode, result.stderr


def test_dtype_functions():
    for dtype in DTYPES:
        for kind in ("bool", "signed integer", "unsigned integer", "integral", "real floating", ("numeric", "bool")):
            assert cb.isdtype(dtype, kind) == np.isdtype(dtype.dtype, kind)
        assert (dtype.kind, dtype.itemsize) == (dtype.dtype.kind, dtype.dtype.itemsize)
        if not dtype.is_bool:
            ours, theirs = (m.finfo(dtype) if dtype.is_float else m.iinfo(dtype.dtype) for m in (cb, np))
            assert ours[:-1] == tuple(getattr(theirs, field) for field in ours._fields[:-1])
    for source, target in itertools.product(DTYPES, repeat=2):
        is_rounded = source.is_integer and source.size == 8 and target.is_float  # which NumPy calls safe
        assert cb.can_cast(source, target) == (np.can_cast(source.dtype, target.dtype) and not is_rounded)
    assert [cb.result_type(cb.u8, other) for other in (1, 1.0, cb.i8, cb.f16)] == [cb.u8, cb.f32, cb.i32, cb.f16]
    assert cb.broadcast_shapes((2, 1), 3, ()) == (2, 3)


@cb.kernel
def shaped(x: Array[f32]) -> None:
    i = cb.index()
    x[i] = cb.nextafter(cb.sign(x[i]) * cb.clip(cb.square(x[i]), max=4), 9) + cb.logaddexp(x[i], -cb.inf)


def test_formulas_work_in_kernels_and_on_the_host(device):
    values = np.array([-3, -0.5, 1, 5], np.float32)
    expected = np.nextafter(np.sign(values) * np.minimum(values**2, 4), 9) + values
    shaped.forall(4)(values)
    np.testing.assert_array_equal(values, expected)
    assert cb.add([1], [2]).tolist() == [3]


@pytest.mark.parametrize(
    ("dtype", "step", "bits"), [(cb.f32, 2**-23, np.int32(2**30)), (cb.bf16, 2**-7, np.float16(2))]
)
def test_nextafter_and_bitcast(library_device, dtype, step, bits):
    x = cb.nextafter(cb.tensor([1, 1, 1, np.nan], dtype), cb.tensor([9, 0, 1, 1], dtype))
    np.testing.assert_array_equal(x.numpy(), [1 + step, 1 - step / 2, 1, np.nan])
    assert cb.bitcast(cb.tensor([2], dtype), bits.dtype).item() == bits


def test_one_integer_is_an_index(cpu):
    assert "abc"[cb.tensor([3, 9, 1]).argmax()] == "b"


def test_copy_keywords_and_membership(cpu):
    x = cb.arange(4)
    square = cb.reshape(x, (2, 2), copy=True)
    square[0] = 7
    assert (7 in square, 7 in x) == (True, False)
    assert cb.astype(x, cb.i32, copy=False) is x is not cb.astype(x, cb.i32, device=cpu)
    assert cb.astype(x, cb.f16, copy=False).dtype is cb.f16


def test_a_sum_takes_a_dtype(cpu):
    x = cb.tensor([2**30, 2**30, 2**30])
    assert (x.sum(dtype=cb.i64).item(), x.prod(dtype=cb.f32).item()) == (3 * 2**30, 2.0**90)


def test_an_order_that_is_no_swap_may_leave_a_matrix_as_it_is(cpu):
    values = np.arange(6).reshape(2, 3)
    x = cb.tensor(values)
    for kept in (x.transpose((0, 1)), np.transpose(x, (0, 1)), cb.permute_dims(x, (0, 1))):
        assert kept.tolist() == values.tolist()
    for swapped in (x.transpose(1, 0), x.transpose(-1, -2), x.transpose(), np.transpose(x)):
        assert swapped.tolist() == values.T.tolist()


MISTAKES = [
    ("x[[2]]", IndexError, "index 2 is out of range for length 2"),
    ("x[[2**40]]", IndexError, "index 1099511627776 is out of range"),
    ("x[[0.5]]", TypeError, "an index array holds integers or bools, not float64"),
    ("x[[0, 1], [0, 1, 2]]", IndexError, "shapes (2,) and (3,) cannot be broadcast together"),
    ("x[[True]]", IndexError, "a mask of shape (1,) does not fit shape (2, 3) from axis 0 on"),
    ("x[x > 0, 0]", IndexError, "too many indices for shape (2, 3)"),
    ("x.__setitem__([0, 1], [1, 2])", ValueError, "shape (2,) cannot be broadcast to (2, 3)"),
    ("[1][x]", TypeError, "is not one integer"),
    ("cb.take(x, x)", TypeError, "indices must be integers, not f32"),
    ("cb.gather(x, [0])", ValueError, "needs indices with as many axes as shape (2, 3)"),
    ("cb.gather(x, [[0]] * 3)", ValueError, "cannot broadcast indices of shape (3, 1) with shape (2, 3)"),
    ("cb.scatter(x[:1], [[0], [0]], 1)", ValueError, "reach beyond shape (1, 3)"),
    ("cb.scatter_add(cb.arange(2), [0], 0.5)", TypeError, "cannot add floats to a tensor of i32"),
    ("cb.one_hot(cb.arange(2), -1)", ValueError, "the number of classes must be at least 0"),
    ("cb.concat([x, x.T])", ValueError, "cannot join shapes (2, 3) and (3, 2) along axis 0"),
    ("cb.concat([])", ValueError, "concat needs at least one tensor"),
    ("cb.concat(x, x)", TypeError, "takes a list or tuple of tensors"),
    ("cb.stack([x, x.T])", ValueError, "stack needs tensors of one shape"),
    ("cb.expand_dims(x, 3)", ValueError, "distinct places from -3 to 2, not 3"),
    ("cb.squeeze(x, 0)", ValueError, "cannot drop axis 0 of shape (2, 3)"),
    ("cb.moveaxis(x, (0, 1), 0)", ValueError, "2 axes to move and 1 places"),
    ("x.transpose(0, 1)", ValueError, "write x.swapaxes(0, 1) or x.transpose(1, 0)"),
    ("x.transpose(-2, -1)", ValueError, "write x.swapaxes(-2, -1) or x.transpose(1, 0)"),
    ("x[None].transpose(1, 2)", ValueError, "write x.swapaxes(1, 2) or x.transpose(0, 2, 1)"),
    ("x.std(False)", TypeError, "not a bool"),
    ("cb.argsort(x, True)", TypeError, "not a bool"),
    ("x.max(cb.tensor(0))", TypeError, "write cb.maximum(x, y)"),
    ("cb.roll(x, (1, 2, 3), (0, 1))", ValueError, "3 shifts for 2 axes"),
    ("cb.repeat(x, -1)", ValueError, "counts cannot be negative"),
    ("cb.repeat(x, cb.tensor([2, -1]), 0)", ValueError, "counts cannot be negative"),
    ("cb.repeat(x, cb.full(3, 2**31 - 1), 1)", ValueError, "add up to more than 2,147,483,647"),
    ("cb.repeat(x, [1, 2])", ValueError, "one count or 6, not shape (2,)"),
    ("cb.pad(x, -1)", ValueError, "pad_width cannot be negative"),
    ("cb.pad(x, (1, 1, 1, 1))", ValueError, "a (before, after) pair or 2 such pairs"),
    ("cb.pad(x, 1, 'mean')", ValueError, "pad's mode is one of"),
    ("cb.pad(x[:0], 1, 'edge')", ValueError, "nothing to copy along axis 0"),
    ("cb.cumulative_sum(x)", ValueError, "needs an axis for shape (2, 3)"),
    ("cb.sum(x, dtype=bool)", TypeError, "sum gives numbers, not bool"),
    ("cb.sort(x, None)", TypeError, "the axis must be one integer"),
    ("cb.sort([1])", TypeError, "sort takes a tensor, not a list"),
    ("cb.top_k(x, 4)", ValueError, "cannot take 4 elements along axis 1"),
    ("cb.searchsorted(x, 1)", ValueError, "a tensor of one axis"),
    ("cb.nonzero(x.sum())", ValueError, "needs a tensor with an axis"),
    ("cb.var(x, correction=-1)", ValueError, "correction must be a number from 0 up"),
    ("cb.matrix_norm(x, ord=2)", ValueError, 'ord is "fro", 1, -1, inf or -inf'),
    ("cb.tensordot(x, x, 1)", ValueError, "cannot pair axes (1,) of shape (2, 3) with axes (0,)"),
    ("cb.vecdot(x, x.T)", ValueError, "equal lengths along axis -1"),
    ("cb.rearrange(x, 'a b -> b a', c=1)", ValueError, "a length for `c`, which is not in the pattern"),
    ("cb.einsum(x, 'ij')", TypeError, "pattern must be a string"),
    ("x << 1", TypeError, "left_shift takes integers, not f32"),
    ("cb.bitcast(x, cb.u8)", TypeError, "numbers of one size, not from f32 to u8"),
    ("cb.arange(0, 1, 0)", ValueError, "step cannot be 0"),
    ("cb.arange(cb.inf)", ValueError, "takes finite numbers"),
    ("cb.arange(257, dtype=cb.u8)", OverflowError, "256 does not fit in u8"),
    ("cb.arange(2**40)", ValueError, "at most 2,147,483,647 elements"),
    ("cb.linspace(0, 1, 2.5)", TypeError, "num must be an integer"),
    ("cb.tril(x[0])", ValueError, "needs two axes or more"),
    ("cb.zeros_like([1])", TypeError, "not like a list"),
    ("cb.asarray([1], copy=False)", ValueError, "without a copy"),
    ("cb.tensor(cb.full(1, 300), cb.u8)", OverflowError, "300 does not fit in u8"),
    ("cb.uniform(2, low=1, high=0)", ValueError, "is above its high"),
    ("cb.normal(2, std=-1)", ValueError, "std cannot be negative"),
    ("cb.normal(2, dtype=int)", TypeError, "normal gives floats"),
    ("cb.bernoulli(2, p=1.5)", ValueError, "p must be from 0 to 1"),
    ("cb.randint(2, high=0)", ValueError, "no integer from 0 up to 0"),
    ("cb.randint(2, high=129, dtype=cb.i8)", OverflowError, "128 does not fit in i8"),
    ("cb.from_dlpack([1])", TypeError, "has no __dlpack__"),
    ("np.from_dlpack(x, copy=False)", BufferError, "cannot be exported without a copy"),
    ("cb.finfo(cb.i32)", TypeError, "takes a float dtype"),
    ("cb.isdtype(cb.i32, 'int')", ValueError, "a kind of dtype is one of"),
]


@pytest.mark.parametrize(("call", "kind", "message"), MISTAKES, ids=[call for call, *_ in MISTAKES])
def test_mistakes_raise_at_the_call(cpu, call, kind, message):
    with pytest.raises(kind) as caught:
        eval(call, {"cb": cb, "np": np, "x": cb.ones((2, 3))})
    assert isinstance(caught.value, cb.CubeError)
    assert message in str(caught.value)

"""`svd`, `inv`, `det` and `normalize`, in kernels, on tensors and on the host, against NumPy in float64."""

import numpy as np
import pytest

import cubepy as cb
from cubepy import Array, f32, mat3, vec3
from tests import rigs

SPECTRA = [(3, 2, 1, 0.5), (1, 1, 1, 1), (2, 2, 1, 1), (2, 1, 1, 1), (1, 0.9999, 0.999, 0.5), (1, 1e-3, 1e-3, 1e-3)]
SINGULAR_SPECTRA = [(1, 1, 0, 0), (1, 0, 0, 0), (2, 1, 0, 0), (1, 1e-4, 1e-8, 0)]


@pytest.fixture(params=["cpu", *(pytest.param(name, marks=pytest.mark.exhaustive) for name in rigs.GPU_DEVICES)])
def any_target(request):
    """For long kernels, which software drivers are slow to compile."""
    with rigs.open_device(request.param) as opened:
        yield opened
        opened.sync()


def with_spectra(rng, size, spectra, each=8):
    """About half are reflected."""
    u, v = np.linalg.qr(rng.normal(size=(2, each, len(spectra), size, size)))[0]
    u[::2, :, 0] *= -1
    return (u * np.array(spectra)[:, None, :size] @ v).reshape(-1, size, size)


def regular(rng, size):
    eye = np.eye(size)
    special = [eye, -eye, eye[::-1], np.roll(eye, 1, 0), np.diag([1, -1, 1, 1][:size]), np.diag([1, 2, 3, 4][:size])]
    return np.concatenate([special, with_spectra(rng, size, SPECTRA)])


def singular(rng, size):
    special = [np.zeros((size, size)), np.ones((size, size)), np.eye(size, k=1)]
    return np.concatenate([special, with_spectra(rng, size, SINGULAR_SPECTRA)])


def scaled(matrices, scales, dtype):
    return np.concatenate([matrices * scale for scale in scales]).astype(dtype)


def check_svd(a, parts):
    epsilon, (u, s, vh) = np.finfo(a.dtype).eps, (np.asarray(part, np.float64) for part in parts)
    expected = np.linalg.svd(a.astype(np.float64), compute_uv=False)
    largest = np.where(expected[:, :1] > 0, expected[:, :1], 1)
    np.testing.assert_allclose(s / largest, expected / largest, rtol=0, atol=32 * epsilon)
    np.testing.assert_allclose(u * (s / largest)[:, None] @ vh, a / largest[..., None], rtol=0, atol=32 * epsilon)
    for factor in (u, vh):
        np.testing.assert_allclose(factor @ factor.mT - np.eye(a.shape[-1]), 0, atol=32 * epsilon)
    assert (s >= 0).all()
    assert (np.diff(s) <= 0).all()


def check_inv(a, found):
    exact = np.linalg.inv(a.astype(np.float64))
    errors = abs(np.asarray(found) - exact).max((1, 2)) / abs(exact).max((1, 2))
    assert (errors <= 8 * np.finfo(a.dtype).eps * np.linalg.cond(a.astype(np.float64))).all()


def check_det(a, found):
    wide = a.astype(np.float64)
    bound = 16 * np.finfo(a.dtype).eps * np.linalg.norm(wide, axis=2).prod(1)
    exponents = np.frexp(abs(wide).max((1, 2)))[1]  # NumPy goes by way of a logarithm, which loses digits far from 1
    expected = np.ldexp(np.linalg.det(np.ldexp(wide, -exponents[:, None, None])), exponents * a.shape[-1])
    assert (abs(np.asarray(found) - expected) <= bound).all()


@pytest.mark.parametrize("size", [3, *(pytest.param(n, marks=pytest.mark.exhaustive) for n in (2, 4))])
def test_tensors(device, rng, size):
    invertible = regular(rng, size)
    every = np.concatenate([invertible, singular(rng, size)])
    check_inv(a := scaled(invertible, (1, 1e30, 1e-28), "f"), cb.inv(cb.tensor(a)))
    check_det(a := scaled(every, (1, 1e8, 1e-6), "f"), cb.det(cb.tensor(a)))
    if size < 4:
        check_svd(a := scaled(every, (1, 1e13, 1e38 / 2, 1e-13, 1e-30), "f"), cb.svd(cb.tensor(a)))


@pytest.mark.parametrize("size", [2, 3, 4])
@pytest.mark.parametrize("where", ["host", "cpu", pytest.param("vulkan", marks=pytest.mark.exhaustive)])
def test_doubles(rng, size, where):
    def wrap(a):
        return a if where == "host" else cb.tensor(a, dtype=cb.f64, device=rigs.open_device(where))

    invertible = regular(rng, size)
    every = np.concatenate([invertible, singular(rng, size)])
    check_inv(a := scaled(invertible, (1, 1e300, 1e-300), "d"), cb.inv(wrap(a)))
    check_det(a := scaled(every, (1, 1e70, 1e-70), "d"), cb.det(wrap(a)))
    if size < 4:
        check_svd(a := scaled(every, (1, 1e100, 1e300, 1e-100, 1e-290), "d"), cb.svd(wrap(a)))


@pytest.mark.parametrize(
    ("size", "dtype", "where"),
    [
        *((size, "d", "host") for size in (2, 3, 4)),
        (4, "f", "cpu"),
        *(pytest.param(3, "f", name, marks=pytest.mark.exhaustive) for name in rigs.GPU_DEVICES),
        pytest.param(4, "d", "vulkan", marks=pytest.mark.exhaustive),
    ],
)
def test_rows_and_columns_of_any_scale(rng, size, dtype, where):
    """Powers of two change no digits, so the answers are those of the unscaled matrices, shifted."""
    info, plain = np.finfo(dtype), with_spectra(rng, size, [(3, 2, 1.5, 1)], 3000).astype(dtype)
    most = info.maxexp - 8
    rows, columns = (rng.integers(-most, most, (len(plain), size)) * rng.integers(0, 2, (len(plain), 1)) for _ in "rc")
    shifts = rows[:, :, None] + columns[:, None]
    fit = (abs(shifts).max((1, 2)) < most) & (abs(plain).min((1, 2)) > 1 / 32)
    plain, shifts, total = plain[fit].astype("d"), shifts[fit], (rows + columns)[fit].sum(1)
    a = np.ldexp(plain, shifts).astype(dtype)
    given = a if where == "host" else cb.tensor(a, a.dtype, device=rigs.open_device(where))
    inverses = np.ldexp(np.asarray(cb.inv(given), "d"), shifts.mT)
    errors = abs(inverses - np.linalg.inv(plain)).max((1, 2))
    assert np.median(errors) < 2 * info.eps and errors.max() < 1000 * info.eps  # scales choose the pivots
    found, fits = np.asarray(cb.det(given), "d"), abs(total) < most
    np.testing.assert_allclose(np.ldexp(found, -total)[fits], np.linalg.det(plain)[fits], rtol=16 * info.eps)
    assert (found == np.copysign(np.inf, np.linalg.det(plain)))[total > info.maxexp].all()


def test_terms_that_overflow_and_cancel(cpu):
    big = np.float32(1e20)
    triangle = np.eye(4) + np.eye(4, k=1) * 1e30
    assert cb.det(cb.full((3, 3), 1e30)).item() == 0 and cb.det(cb.tensor(triangle)).item() == 1
    assert cb.det(cb.tensor([[big, big], [big, big * 1.01]])).item() == pytest.approx(1e38, rel=1e-4)
    inverse = cb.inv(cb.tensor([[1e-30, 1e30], [0, 1e30]])).numpy()
    np.testing.assert_allclose(inverse, [[1e30, -1e30], [0, 1e-30]], rtol=1e-6)


@pytest.mark.parametrize("order", [2, 3, 20, -2])
def test_norms_of_any_scale(cpu, rng, order):
    v = rng.uniform(0.5, 1, (5, 7))
    expected = np.linalg.vector_norm(v, axis=1, ord=order)
    for dtype, scales in [("f", [1, 1e37, 1e-35, 1e15, 1e-15]), ("d", [1, 1e307, 1e-305, 1e160, 1e-160])]:
        given = (v * np.array(scales)[:, None]).astype(dtype)
        for x in (given, cb.tensor(given, given.dtype)):
            found = np.asarray(cb.vector_norm(x, 1, ord=order), "d")
            np.testing.assert_allclose(found / scales, expected, rtol=64 * np.finfo(dtype).eps)  # 1 / 3 is rounded


def test_in_a_kernel(any_target, rng):
    @cb.kernel
    def factor(a: Array[mat3], matrices: Array[mat3], vectors: Array[vec3], numbers: Array[f32]):
        i = cb.index()
        parts = cb.svd(a[i])
        matrices[0, i], vectors[0, i], matrices[1, i] = parts
        matrices[2, i], numbers[0, i] = cb.inv(a[i]), cb.det(a[i])
        vectors[1, i], numbers[1, i] = cb.normalize(a[i][0]), cb.vector_norm(a[i][0])

    count = len(invertible := regular(rng, 3))
    a = np.concatenate([scaled(invertible, (1, 1e30, 1e-28), "f"), np.zeros((1, 3, 3), "f")])
    matrices, vectors, numbers = (np.zeros((3, len(a), *shape), "f") for shape in [(3, 3), (3,), ()])
    factor.forall(len(a))(a, matrices, vectors, numbers)
    check_svd(a, (matrices[0], vectors[0], matrices[1]))
    check_inv(a[:-1], matrices[2, :-1])
    check_det(a[:count], numbers[0, :count])
    lengths = np.linalg.norm(a[:, 0].astype(np.float64), axis=1)
    np.testing.assert_allclose(numbers[1], lengths, rtol=1e-6)
    np.testing.assert_allclose(vectors[1], a[:, 0] / np.where(lengths, lengths, 1)[:, None], atol=1e-6)


@pytest.mark.parametrize("wrap", [cb.tensor, np.asarray])
def test_leading_axes_are_a_batch(cpu, rng, wrap):
    a, b, m = (rng.normal(size=shape).astype("f") for shape in [(4, 1, 3), (5, 3), (2, 1, 3, 3)])
    long = rng.normal(size=(7, 4)).astype("f") * np.array([1, 1e30, 1e-30, 0], "f")
    lengths = np.linalg.norm(long.astype(np.float64), axis=0)
    for found, expected in [
        (cb.cross(wrap(a), b), np.cross(a, b)),
        (cb.outer(wrap(a), b), np.einsum("...i,...j", a, b)),
        (cb.trace(wrap(m)), np.linalg.trace(m)),
        (cb.det(wrap(m)), np.linalg.det(m)),
        (cb.det(wrap(m[0, 0])), np.linalg.det(m[0, 0])),
        (cb.inv(wrap(m).mT), np.linalg.inv(m.mT)),
        (cb.inv(wrap(m[:0])), m[:0]),
        (cb.svd(wrap(m)).S, np.linalg.svd(m).S),
        (cb.vector_norm(wrap(a), axis=-1), np.linalg.norm(a, axis=-1)),
        (cb.normalize(wrap(long), axis=0), long / np.where(lengths, lengths, 1)),
    ]:
        assert isinstance(found, cb.Tensor) == (wrap is cb.tensor)
        np.testing.assert_allclose(np.asarray(found), expected.astype("f"), rtol=1e-4, atol=1e-6, strict=True)


def test_halves_are_computed_in_f32_and_integers_give_floats(cpu):
    m = np.array([[300, 299], [301, 300]])
    assert (cb.det(cb.tensor(m, dtype=cb.f16)).dtype, cb.det(cb.tensor(m)).dtype) == (cb.f16, f32)
    assert cb.det(cb.tensor(m, dtype=cb.f16)) == cb.det(cb.tensor(m)) == cb.det(m) == 1

    @cb.kernel
    def both(halves: cb.matrix_type(cb.f16, 2, 2), whole: cb.matrix_type(cb.i32, 2, 2), out: Array[f32]):
        out[0], out[1] = cb.det(halves), cb.inv(2 * whole)[0, 1]

    both.forall(1)(m, [[1, 1], [0, 1]], out := np.zeros(2, "f"))
    assert out.tolist() == [1, -0.5]


def test_what_has_no_answer_is_not_finite(cpu):
    assert not np.isfinite(cb.inv(cb.ones((3, 3))).numpy()).any()
    for poison in (np.nan, np.inf):
        assert np.isnan(cb.svd(cb.tensor([[1, 0, 0], [0, 1, poison], [0, 0, 1]])).S.numpy()).all()


def test_the_batch_may_vary_under_jit(cpu, rng, traces):
    inverse = cb.jit(lambda x: cb.inv(x) * cb.det(x)[:, None, None], dynamic_shapes=[{0: cb.Dim("n", max=64)}])
    for count in (3, 9, 5):
        a = rng.normal(size=(count, 2, 2))
        adjugate = np.linalg.inv(a) * np.linalg.det(a)[:, None, None]
        np.testing.assert_allclose(inverse(cb.tensor(a)).numpy(), adjugate, atol=1e-4)
    assert len(traces) == 1


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: cb.svd(cb.eye(4)), r"svd takes square matrices of 2 to 3 rows, not shape \(4, 4\)"),
        (lambda: cb.inv(np.ones((2, 3))), r"inv takes square matrices of 2 to 4 rows, not shape \(2, 3\)"),
        (lambda: cb.det(cb.ones(3)), "det needs two axes or more"),
        (lambda: cb.cross(cb.ones(3), cb.ones(2)), r"cross needs a last axis of length 3, not shapes \(3,\) and"),
        (lambda: cb.trace(cb.eye(2) > 0), "trace takes numbers, not bool"),
    ],
)
def test_mistakes(cpu, call, message):
    with pytest.raises(cb.CubeError, match=message):
        call()

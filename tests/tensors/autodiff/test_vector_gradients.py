"""Gradients through vectors, matrices, arrays of structs and `svd`, against PyTorch in float64."""

# ruff: noqa: F811 - the fixture is imported

import contextlib
from typing import NamedTuple

import numpy as np
import pytest

import cubepy as cb
from cubepy import Array, f32, mat3, vec3
from tests import rigs
from tests.tensors.ops.test_small_linalg import any_target, regular, singular, with_spectra  # noqa: F401

torch = pytest.importorskip("torch")


def gradients(function, *arrays):
    """Of a fixed weighted sum of the result."""
    tensors = [cb.tensor(array, requires_grad=True) for array in arrays]
    result = function(*tensors)
    grads = (result * cb.tensor(weights(result.shape))).sum().backward()
    return [grads[tensor].numpy() for tensor in tensors]


def weights(shape):
    return np.random.default_rng(1).normal(size=shape)


def in_pytorch(function, *arrays):
    tensors = [torch.tensor(array, dtype=torch.float64, requires_grad=True) for array in arrays]
    result = function(*tensors)
    return [g.numpy() for g in torch.autograd.grad((result * torch.tensor(weights(result.shape))).sum(), tensors)]


def check(ours, theirs, *arrays, tolerance=1e-4):
    arrays = [array.astype(np.float32) for array in arrays]
    for found, expected in zip(gradients(ours, *arrays), in_pytorch(theirs, *arrays), strict=True):
        np.testing.assert_allclose(found, expected, rtol=0, atol=tolerance * abs(expected).max())


class Body(NamedTuple):
    position: vec3
    inertia: mat3
    mass: f32


@cb.kernel
def torques(bodies: Array[Body], turn: mat3, out: Array[vec3]):
    i = cb.index()
    bodies[i].position += turn[0] * bodies[i].mass
    position, inertia, mass = bodies[i]
    m = inertia + cb.outer(position, position)
    for _ in range(i % 3):
        m = turn @ m.T
    spin = cb.cross(cb.normalize(position), cb.inv(inertia) @ m[:, i % 3])
    cb.atomic_add(out, i % 2, spin * cb.det(inertia) + mass * cb.trace(m) * cb.vector_norm(position))


def test_through_an_array_of_structs(any_target, rng):
    def ours(position, inertia, mass, turn):
        out = cb.zeros((2, 3))
        torques.forall(5)(Body(position.copy(), inertia, mass), turn, out)
        return out

    def theirs(positions, inertias, masses, turn):
        terms = []
        for i, (position, inertia, mass) in enumerate(zip(positions, inertias, masses, strict=True)):
            position = position + turn[0] * mass
            m = inertia + position.outer(position)
            for _ in range(i % 3):
                m = turn @ m.T
            spin = torch.linalg.cross(position / position.norm(), inertia.inverse() @ m[:, i % 3])
            terms.append(spin * inertia.det() + mass * m.trace() * position.norm())
        return torch.stack([sum(terms[::2]), sum(terms[1::2])])

    has_room = any_target.limits.max_buffers >= 10
    with contextlib.nullcontext() if has_room else pytest.raises(cb.LaunchError, match="needs 10 buffers"):
        check(ours, theirs, *(rng.normal(size=shape) for shape in [(5, 3), (5, 3, 3), 5, (3, 3)]))


def flow(svd):
    """A function of all three factors, which does not depend on the signs that they are given."""

    def function(a):
        u, s, vh = svd(a)
        return (u * (s * s)[:, None, :]) @ u.mT + (u * (s + 1)[:, None, :] ** 0.5) @ vh + vh[:, :1] * vh[:, :1]

    return function


@pytest.mark.parametrize("size", [2, 3])
def test_svd_with_distinct_values(any_target, rng, size):
    check(flow(cb.svd), flow(torch.linalg.svd), with_spectra(rng, size, [(3, 2, 1), (1, 0.9, 0.01)]))


def polar(a):
    """`U @ Vh` by Newton's iteration, which has a gradient where PyTorch's `svd` has none."""
    for _ in range(30):
        a = (a + a.inverse().mT) / 2
    return a


@pytest.mark.parametrize("size", [2, 3])
@pytest.mark.parametrize("scale", [1, 1e25, 1e-25])
def test_svd_with_repeated_values(cpu, rng, size, scale):
    def rotation(a):
        u, _, vh = cb.svd(a * scale)
        return u @ vh

    gaps = [
        (1, 1, 1),
        (2, 1, 1),
        (2, 2, 1),
        *((1, 1 - gap, 1 - 3 * gap) for gap in (1e-6, 1e-5, 5e-5, 1e-4, 2e-4, 1e-3)),
    ]
    special = regular(rng, size)[:6]
    check(rotation, polar, np.concatenate([special, with_spectra(rng, size, gaps)]))
    every = np.concatenate([regular(rng, size), singular(rng, size)])
    check(lambda a: ((cb.svd(a * scale).S / scale) ** 2).sum(1), lambda a: (a * a).sum((1, 2)), every)


def test_a_rotation_with_two_values_near_zero(cpu, rng):
    def rotation(a):
        u, _, vh = cb.svd(a)
        return u @ vh

    for spectrum in [(1, 1e-5, 1e-5), (1, 3e-6, 1e-6), (1e-5, 1, -2e-5)]:
        check(rotation, polar, np.diag(spectrum)[None])
    check(rotation, polar, with_spectra(rng, 3, [(1, 5e-5, 5e-5)]), tolerance=1e-2)  # rounding moves them by 0.2%


@cb.func
def softened(s):
    return cb.log1p(s)


@cb.func
def logarithm(s):
    return cb.log(s)


@cb.func
def corotated(s):
    return 2 * (s - 1) + 3 * (s[0] * s[1] * s[-1] - 1) * s[0] * s[1] * s[-1] / s


@cb.func
def clamped(s):
    return cb.minimum(cb.maximum(s, 0.975), 1.0075)


@cb.kernel
def spectral(f: cb.Const, size: cb.Const[int], a: Array, out: Array):
    i = cb.index()
    entries = tuple(a[i, k // size, k % size] for k in range(size * size))
    u, s, vh = cb.svd(cb.matrix_type(a.dtype, size, size)(*entries))
    result = u * f(s) @ vh
    for k in cb.unroll(range(size * size)):
        out[i, k // size, k % size] = result[k // size, k % size]


def spectral_errors(f, a, on_host=None):
    """For each matrix, against central differences of NumPy in float64, relative to the largest entry."""

    def total(a):
        u, s, vh = np.linalg.svd(a)
        return (u * (on_host or f)(s.T).T[:, None] @ vh * weights(a.shape)).sum((1, 2))

    x, out, size = cb.tensor(a, a.dtype, requires_grad=True), cb.zeros(a.shape, a.dtype), a.shape[-1]
    spectral.forall(len(a))(f, size, x, out)
    found = (out * cb.tensor(weights(a.shape), a.dtype)).sum().backward()[x].numpy().reshape(len(a), -1)
    steps = np.eye(size * size).reshape(-1, size, size) * 1e-7
    expected = np.stack([total(a + step) - total(a - step) for step in steps], 1) / 2e-7
    return abs(found - expected).max(1) / np.maximum(abs(expected).max(1), 1)


NEAR_REST = [(1, 1 - gap, 1 - 2 * gap) for gap in (0, 1e-7, 1e-6, 1e-5, 1e-4, 5e-4, 1e-3, 3e-3, 1e-2)]


@pytest.mark.parametrize(
    ("f", "size", "dtype"),
    [
        (corotated, 3, "f"),
        (logarithm, 2, "f"),
        (softened, 3, "f"),
        *(pytest.param(f, 3, t, marks=pytest.mark.exhaustive) for f, t in [(clamped, "f"), (logarithm, "d")]),
    ],
)
def test_a_function_of_equal_singular_values(any_target, rng, f, size, dtype):
    a = np.concatenate([regular(rng, size), with_spectra(rng, size, NEAR_REST)])
    a = np.concatenate([a, singular(rng, size)]) if f is softened else a  # the others are not smooth there
    with rigs.needing(any_target, "f64") if dtype == "d" else contextlib.nullcontext():
        assert spectral_errors(f, a.astype(dtype)).max() < (5e-3 if dtype == "f" else 1e-5)


@cb.func
def tightly_clamped(s):
    return cb.clip(s, 0.9996, 1.0004)


@cb.func
def yielding(s):
    strain = cb.log(s)
    deviation = strain - sum(strain) / 3
    for _ in range(int(cb.vector_norm(deviation) * 2000)):
        strain = strain - deviation / 2
    return cb.exp(strain)


@cb.func
def kinked(s):
    return 1 + abs(s - 1.0004)


@pytest.mark.parametrize("f", [tightly_clamped, yielding, kinked])
def test_equal_singular_values_take_the_branches_of_the_launch(cpu, rng, f):
    """Each has a kink that is nearer than the backward pass moves them."""
    a = with_spectra(rng, 3, [(1, 1, 1), (1.0001, 1, 0.9999)]).astype("f")
    on_host = {yielding: lambda s: s, kinked: lambda s: 2.0004 - s}.get(f, f)
    assert spectral_errors(f, a, on_host).max() < 5e-3


@cb.func
def relaxed(f: mat3, steps: int) -> mat3:
    for _ in range(steps):
        u, s, vh = cb.svd(f)
        f = f - 0.05 * (u * cb.log(s) @ u.T @ f + 2 * (f - u @ vh))
    return f


@cb.kernel
def relax(f: Array[mat3], steps: int):
    f[cb.index()] = relaxed(f[cb.index()], steps)


def test_a_simulation_that_starts_at_rest(any_target):
    def ours(f):
        relax.forall(1)(f := f.copy(), 6)
        return f

    def linearised(f):  # a turn stays, and a strain decays
        return (f - f.mT) / 2 + (f + f.mT) / 2 * 0.85**6

    check(ours, linearised, np.eye(3)[None], tolerance=5e-3)


@cb.kernel
def split(a: Array[mat3], left: Array[mat3], right: Array[mat3]):
    u, s, vh = cb.svd(a[cb.index()])
    left[cb.index()], right[cb.index()] = u * cb.sqrt(s), (vh.T * cb.sqrt(s)).T


@cb.kernel
def outer_products(a: Array[mat3], projectors: Array[mat3], values: Array[vec3]):
    u, s, vh = cb.svd(a[0])
    values[0] = s
    for k in cb.unroll(range(3)):
        projectors[k] = cb.outer(u.T[k], vh[k])


def test_factors_that_meet_after_their_launch_are_refused_at_equal_values(cpu):
    def of_tensors(a):
        u, s, vh = cb.svd(a)
        return u * (s - 1)[:, None] @ vh

    def of_a_kernel(a):
        split.forall(1)(a, left := cb.zeros(a.shape), right := cb.zeros(a.shape))
        return left @ right

    def of_projectors(a):
        outer_products.forall(1)(a, projectors := cb.zeros((3, 3, 3)), values := cb.zeros((1, 3)))
        return (projectors * values.T[..., None]).sum(0, keepdims=True)

    for function in (of_a_kernel, of_projectors):
        check(function, lambda a: a, np.diag([3, 2, 1])[None])
    for function in (of_tensors, of_a_kernel, of_projectors, lambda a: cb.svd(a).U @ cb.svd(a).Vh):
        with pytest.raises(cb.KernelAssertionError, match=r"(?s)two equal singular values.*in the kernel that"):
            gradients(function, np.eye(3, dtype="f")[None])


def test_svd_in_an_elementwise_function_is_refused(cpu):
    @cb.elementwise
    def stretch(a, b):
        return cb.svd(cb.mat2(a, b, 0, 1)).S[0]

    with pytest.raises(cb.CubeError, match="`svd` has none in an elementwise function"):
        gradients(stretch, np.ones(2, "f"), np.ones(2, "f"))


def leibniz(a):
    if a.shape[-1] == 1:
        return a[:, 0, 0]
    minors = (a[:, 1:][:, :, [j for j in range(a.shape[-1]) if j != k]] for k in range(a.shape[-1]))
    return sum((-1) ** k * a[:, 0, k] * leibniz(minor) for k, minor in enumerate(minors))


@pytest.mark.parametrize("size", [2, 3, 4])
def test_det_and_inv(cpu, rng, size):
    check(cb.det, leibniz, np.concatenate([regular(rng, size), singular(rng, size)]))
    check(cb.inv, torch.linalg.inv, regular(rng, size)[:10])


@pytest.mark.parametrize("scales", [(1e-25, 1e-25, 1e30), (1e-15, 1e-15, 1e-15)])
def test_det_and_inv_of_rows_of_any_scale(cpu, rng, scales):
    a = with_spectra(rng, 3, [(3, 2, 1)]) * np.array(scales)[:, None]
    check(cb.det, leibniz, a)
    check(lambda b: cb.inv(b * 1e30) * 1e30, torch.linalg.inv, regular(rng, 3)[:10])


@cb.kernel
def volumes(a: Array[cb.mat4], out: Array[f32]):
    out[cb.index()] = cb.det(a[cb.index()])


@pytest.mark.parametrize("scales", [(1e25, 1e25, 1e-25, 1e-25), (1e-25, 1e-25, 1e25, 1e25), (1, 1, 1, 0)])
def test_det_of_four_rows_whose_minors_leave_the_range(any_target, rng, scales):
    def of_a_kernel(a):
        volumes.forall(len(a))(a, out := cb.zeros(len(a)))
        return out

    a = (rng.normal(size=(4, 4, 4)) * np.array(scales)[:, None]).astype(np.float32)
    (expected,) = in_pytorch(leibniz, a)
    for function in (cb.det, of_a_kernel):
        error = abs(gradients(function, a)[0] - expected)
        assert (error <= 1e-4 * abs(expected).max(-1, keepdims=True)).all()


@pytest.mark.parametrize("size", [2, 3, 4])
def test_det_has_a_second_derivative(cpu, rng, size):
    def theirs(a):
        return torch.autograd.grad(leibniz(a).sum(), a, create_graph=True)[0]

    check(cb.grad(lambda a: cb.det(a).sum()), theirs, singular(rng, size))


@cb.kernel
def directions(v: Array[vec3], out: Array[cb.vec4]):
    out[cb.index()] = cb.vec4(cb.normalize(v[cb.index()]), cb.vector_norm(v[cb.index()]))


@pytest.mark.parametrize("scale", [1, 1e25, 1e-25, 0])
def test_lengths_and_directions_at_any_scale(any_target, rng, scale):
    def in_kernel(v):
        directions.forall(len(v))(v, out := cb.zeros((len(v), 4)))
        return out

    v = rng.normal(size=(4, 3)) * scale
    if not scale:
        assert not np.any([gradients(in_kernel, v), gradients(cb.normalize, v)])
        return
    check(cb.normalize, lambda v: v / v.norm(dim=1, keepdim=True), v)
    check(lambda v: in_kernel(v)[:, :3], lambda v: v / v.norm(dim=1, keepdim=True), v)
    check(lambda v: cb.vector_norm(v, 1), lambda v: v.norm(dim=1), v)
    check(lambda v: in_kernel(v)[:, 3], lambda v: v.norm(dim=1), v)


def test_products_of_tensors(cpu, rng):
    def theirs(a, b):
        a, b = torch.broadcast_tensors(a, b)
        return torch.linalg.cross(a, b) * torch.einsum("...i,...i", a, b)[..., None]

    arrays = rng.normal(size=(4, 1, 3)), rng.normal(size=(2, 3))
    check(lambda a, b: cb.cross(a, b) * cb.trace(cb.outer(a, b))[..., None], theirs, *arrays)

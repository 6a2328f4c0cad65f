"""Vectors and matrices as values, and arrays of them and of structs. NumPy is the reference."""

import re
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
import pytest

import cubepy as cb
from cubepy import Array, Const, f32, i32, mat2, mat3, mat4, vec2, vec3, vec4

mat2x3, ivec2 = cb.matrix_type(f32, 2, 3), cb.vector_type(i32, 2)
UP, SHEAR = cb.normalize(vec3(0, 2, 0)), 2 * mat3((1, 1, 0), (0, 1, 0), (0, 0, 1))


@cb.func
def formulas(m: mat3, v: vec3, k: i32) -> tuple[mat3, ...]:
    power = mat3(cb.eye(3))
    for _ in range(k):
        power @= m
    wide, block = mat2x3(m[0], v), mat4(vec4(m[0], 1), vec4(m[1], 2), vec4(m[2], 3), vec4(v, 4))
    return (
        power if k % 2 else -power.T,
        m * m - 2 / (abs(m) + 1) + v,
        cb.where(m > 0, cb.floor(m / 2), cb.clip(m, -2, -1)),
        mat3(m @ v, v @ m, cb.cross(v, m[:, k])),
        wide.T @ wide + cb.outer(v, UP) @ SHEAR,
        block[1:, 1:] + block[:3, 3],
        mat3(
            v @ v, cb.trace(m), m[k, 1], m[-1][k], abs(v).y, len(m), wide.shape[1], sum(sum(m)), (m, m.T)[k % 2][0, 1]
        ),
    )


def in_numpy(m, v, k):
    power, wide = np.linalg.matrix_power(m, k), np.array([m[0], v])
    block = np.column_stack([np.vstack([m, v]), [1, 2, 3, 4]])
    numbers = [v @ v, m.trace(), m[k, 1], m[-1, k], abs(v[1]), 3, 3, m.sum(), m[1, 0] if k % 2 else m[0, 1]]
    return [
        power if k % 2 else -power.T,
        m * m - 2 / (abs(m) + 1) + v,
        np.where(m > 0, m // 2, m.clip(-2, -1)),
        [m @ v, v @ m, np.cross(v, m[:, k])],
        wide.T @ wide + np.outer(v, [0, 1, 0]) @ [[2, 2, 0], [0, 2, 0], [0, 0, 2]],
        block[1:, 1:] + block[:3, 3],
        np.reshape(numbers, (3, 3)),
    ]


@cb.kernel
def apply_formulas(m: Array[mat3], v: Array[vec3], out: Array[mat3]):
    i = cb.index()
    for row, result in enumerate(formulas(m[i], v[i], i % 3)):
        out[i, row] = result


def test_operators_mean_what_they_do_in_numpy(device, rng):
    m, v, out = rng.integers(-4, 5, (6, 3, 3)) * 1.0, rng.integers(-4, 5, (6, 3)) * 1.0, np.zeros((6, 7, 3, 3), "f")
    apply_formulas.forall(6)(m, v, out)
    np.testing.assert_allclose(out, [in_numpy(m[i], v[i], i % 3) for i in range(6)], atol=1e-5)


@pytest.mark.parametrize("given", [np.array, np.ndarray.tolist, lambda a: tuple(a.tolist())])
def test_a_helper_runs_on_the_host(rng, given):
    m, v = rng.integers(-4, 5, (3, 3)) * 1.0, rng.integers(-4, 5, 3) * 1.0
    results = formulas(given(m), given(v), 2)
    assert all(isinstance(result, np.ndarray) and result.dtype == np.float32 for result in results)
    np.testing.assert_allclose(results, in_numpy(m, v, 2), atol=1e-5)


class Ray(NamedTuple):
    origin: vec3
    direction: vec3 = (0, 0, 1)


def test_on_the_host_too_a_declared_vector_is_a_value():
    @cb.func
    def advanced(ray: Ray, start: vec3, *steps: vec3, last: vec3 = (1, 1, 1)):
        start += ray.origin + ray.direction + (steps[0] + steps[1]) + (last + last)
        return start

    start = np.zeros(3)
    assert advanced(Ray((1, 2, 3)), start, (10, 0, 0), [0, 10, 0]).tolist() == [13, 14, 6]
    assert not start.any()
    with pytest.raises(cb.CubeError, match=r"`start` of `advanced`: f32x3 takes numbers of shape \(3,\)"):
        advanced(Ray(UP), (1, 2))
    points = np.zeros((5, 3)) + UP
    points[0, 0] = 1
    assert type(points) is np.ndarray
    assert [cb.vector(*lanes).dtype for lanes in [(1, 2), (1, 0.5), (np.float16(1), 0.5)]] == ["i4", "f4", "f2"]


def test_the_host_does_not_drop_a_gradient(cpu):
    with pytest.raises(cb.CubeError, match="would drop a tensor's gradient"):
        vec2(cb.tensor(1.0, requires_grad=True), 0)


def test_the_numbers_of_an_element_share_one_bounds_check():
    @cb.kernel
    def copy(a: Array[mat4], b: Array[mat4]):
        b[cb.index()] = a[cb.index()]

    @cb.kernel
    def copy_fewer(a: Array[vec2], b: Array[vec2]):
        b[cb.index()] = a[cb.index()]

    m = np.zeros((2, 4, 4), "f")
    shaders = copy.forall(2).emit("wgsl", m, m), copy_fewer.forall(2).emit("wgsl", m[:, 0, :2], m[:, 0, :2])
    assert len(re.findall(r"\bif\b", shaders[0])) <= 2 * len(re.findall(r"\bif\b", shaders[1]))


def test_arrays_of_structs_take_variable_sizes(cpu, rng, traces):
    @cb.kernel
    def advance(rays: Array[Ray], out: Array[vec3]):
        out[cb.index()] = rays[-1 - cb.index()].origin + rays.direction[cb.index()]

    def advanced(x):
        advance.forall(x.shape[0])(Ray(x, 2 * x), out := cb.zeros_like(x))
        return out

    replayed = cb.jit(advanced, dynamic_shapes=[{0: cb.Dim("n", max=64)}])
    for x in (rng.normal(size=(count, 3)) for count in (5, 3, 9)):
        np.testing.assert_allclose(replayed(cb.tensor(x)).numpy(), x[::-1] + 2 * x, atol=1e-6)
    assert len(traces) == 1


def test_a_rebound_constant_is_seen(cpu):
    offset = vec2(1, 2)

    @cb.kernel
    def shift(x: Array[vec2], turn: Const[mat2]):
        x[0] = turn @ x[0] + offset

    x = np.zeros((1, 2), "f")
    shift.forall(1)(x, mat2(0))
    offset = offset * 10
    shift.forall(1)(x, mat2(0, 1, 1, 0))
    assert x.tolist() == [[12, 21]]
    with pytest.raises(ValueError, match="read-only"):
        offset[0] = 0


@cb.kernel
def transform(points: Array[vec3], m: mat2x3, out: Array[vec2]):
    out.flat[cb.index()] = m @ points.flat[cb.index()] + points.size


@pytest.mark.parametrize("given", [np.array, np.ndarray.tolist, cb.tensor, lambda m: (m[0], range(3, 6))])
def test_a_matrix_argument_is_any_sequence_of_its_shape(cpu, rng, given):
    points, m, out = rng.normal(size=(2, 4, 3)), np.arange(6.0).reshape(2, 3), cb.zeros((2, 4, 2))
    transform.forall(8)(points, given(m), out)
    np.testing.assert_allclose(out.numpy(), points @ m.T + 8, atol=1e-5)


class State(NamedTuple):
    strain: mat2
    cell: ivec2


@dataclass(frozen=True)
class Particle:
    position: vec3
    mass: float
    state: State

    @property
    def moment(self):
        return self.position * self.mass


PARTICLE = np.dtype(
    [("tag", "u1"), ("mass", "f4"), ("position", "f4", 3), ("state", [("strain", "f4", (2, 2)), ("cell", "i4", 2)])]
)


@cb.kernel
def move(particles: Array[Particle], totals: Array[vec3]):
    i, kept = cb.index(), cb.local(Particle, 2)
    kept[i % 2] = particles[i]
    p = kept[0]
    cb.atomic_add(totals, i % 2, kept[i % 2].moment)
    if i % 2 == 0:
        particles[i] = replace(p, state=State(p.state.strain.T, (i, len(particles))))
    particles[i].position += UP
    particles[i].position.z = -1
    particles[i].state.strain[1] *= 2
    particles.mass[i] += particles.position[i, 0]


@pytest.mark.parametrize("on_device", [False, True])
def test_an_array_of_structs(device, rng, on_device):
    given, totals = np.zeros(6, PARTICLE), np.zeros((2, 3), "f")
    for field in (given["tag"], given["mass"], given["position"], given["state"]["strain"]):
        field[...] = rng.integers(1, 9, field.shape)
    expected, moments = given.copy(), given["position"] * given["mass"][:, None]
    expected["state"]["strain"][::2] = given["state"]["strain"][::2].mT
    expected["state"]["cell"][::2] = [(0, 6), (2, 6), (4, 6)]
    expected["state"]["strain"][:, 1] *= 2
    expected["position"] = given["position"] * (1, 1, 0) + (0, 1, -1)
    expected["mass"] += given["position"][:, 0]

    def arrays(x):
        return x["position"], x["mass"], x["state"]["strain"], x["state"]["cell"]

    fields = [cb.tensor(x) for x in arrays(given)] if on_device else arrays(given)
    move.forall(6)(Particle(*fields[:2], State(*fields[2:])) if on_device else given, totals)
    for found, wanted in zip((*fields, given["tag"]), (*arrays(expected), expected["tag"]), strict=True):
        np.testing.assert_array_equal(found, wanted)
    np.testing.assert_array_equal(totals, moments.reshape(3, 2, 3).sum(0))


def test_shared_arrays_of_vectors_and_matrices(device, rng):
    @cb.kernel
    def scatter_matrix(points: Array[vec2], out: Array[mat2]):
        staged, total = cb.shared(vec2, 8), cb.shared(mat2, 1)
        staged[cb.UNIT_POS] = points[cb.UNIT_POS]
        if cb.UNIT_POS == 0:
            total[0] = 0
        cb.sync_cube()
        cb.atomic_add(total, 0, cb.outer(staged[cb.UNIT_POS], staged[-1 - cb.UNIT_POS]))
        cb.sync_cube()
        if cb.UNIT_POS == 0:
            out[()] = total[0]

    points, out = rng.integers(-9, 9, (8, 2)) * 1.0, np.zeros((2, 2), "f")
    scatter_matrix[1, 8](points, out)
    np.testing.assert_array_equal(out, points.T @ points[::-1])


def test_an_index_out_of_range_is_reported_and_writes_nothing(device):
    @cb.kernel
    def shift(x: Array[vec2]):
        x[cb.index() + 1] = (1, 2)

    x = cb.zeros((2, 2))
    shift.forall(2)(x)
    with pytest.raises(cb.BoundsError, match="index 2 is out of range for axis 0 of `x` of length 2"):
        device.sync()
    assert x.tolist() == [[0, 0], [1, 2]]


@dataclass(frozen=True)
class Ring:
    """With every operator that is not arithmetic."""

    data: Array[f32]
    start: i32

    __len__ = cb.func(lambda self: len(self.data))
    __getitem__ = cb.func(lambda self, k: self.data[(self.start + k) % len(self)])
    __call__ = cb.func(lambda self, k, scale=1: self[k] * scale)
    __matmul__ = cb.func(lambda self, other: self[0] * other[1])
    __lt__ = cb.func(lambda self, other: self[0] < other[0])
    __eq__ = cb.func(lambda self, other: self[0] == other[0])
    __contains__ = cb.func(lambda self, x: self[0] == x or self[1] == x)
    __bool__ = cb.func(lambda self: self.start > 0)
    __abs__ = cb.func(lambda self: abs(self[0]))

    @cb.func
    def __setitem__(self, k, value):
        self.data[(self.start + k) % len(self)] = value


@cb.func
def use_rings(data, out):
    a, b = Ring(data, 2), Ring(data, 0)
    a[1] += 10
    for k, x in enumerate((a[1], a(2, scale=3), a @ b, a < b, a > b, a != b, 11 in a, 2 in a, not a, not b, abs(a))):
        out[k] = x


def test_a_struct_has_the_operators_that_its_class_defines(cpu):
    @cb.kernel
    def launched(data: Array[f32], out: Array[f32]):
        use_rings(data, out)

    found, expected = ((np.array([1, 2, -3], "f"), np.zeros(11, "f")) for _ in range(2))
    launched.forall(1)(*found)
    use_rings(*expected)
    assert [x.tolist() for x in found] == [x.tolist() for x in expected]


POINTS, FLAT, M = np.zeros((4, 3), "f"), np.zeros((4, 2), "f"), np.zeros((2, 3))
STATE = State(np.zeros((4, 2, 2), "f"), np.zeros((4, 2), "i4"))


@pytest.mark.parametrize(
    ("kernel", "arguments", "message"),
    [
        (transform, (FLAT, M, FLAT), "`points` of kernel `transform` must have shape (..., 3), not (4, 2)"),
        (transform, (POINTS, M.T, FLAT), "`m` of kernel `transform` must be a matrix of 2 rows of 3, not of 3"),
        (transform, (POINTS, M[:, :2], FLAT), "row 0 of argument `m` of kernel `transform` must be a vector of 3"),
        (transform, (POINTS, (1, 2), FLAT), "must be a matrix of 2 rows of 3, not 2 numbers"),
        (transform, (POINTS, M[0], FLAT), "not a NumPy array of float64 and shape (3,)"),
        (move, (POINTS, POINTS), "must be a NumPy structured array or a Particle of arrays"),
        (move, (np.zeros(4, PARTICLE[["mass"]]), POINTS), "`particles` of kernel `move` has no field `position`"),
        (move, (Particle(POINTS, np.zeros(5), STATE), POINTS), "`position` has (4,) and `mass` has (5,)"),
        (move, (Particle(FLAT, np.zeros(4), STATE), POINTS), "field `position` of argument `particles` of kernel"),
    ],
)
def test_a_wrong_shape_names_the_argument(cpu, kernel, arguments, message):
    with pytest.raises(cb.LaunchError, match=re.escape(message)):
        kernel.forall(1)(*arguments)


@cb.func
def assigning(x, states):
    m = states[0].strain
    m[0, 0] = 1


@cb.func
def storing(x, states):
    states[0].strain = x[0][:2]


@cb.func
def wanting_numbers(x: Array[f32], states):
    pass


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda x, s: s[0].strain @ x[0], "cannot multiply f32x2x2 by f32x3: 2 columns against 3 rows"),
        (lambda x, s: s[0].strain + mat3(0), "matrices of 2 and 3 rows do not combine"),
        (lambda x, s: mat3(x[0], x[1]), "Give 3 rows of 3, 9 numbers row by row, or one number for all"),
        (lambda x, s: mat3(x[0]), "these are not the entries of f32x3x3"),
        (lambda x, s: cb.cross(x[0], s[0].cell), "`cross` takes vectors of 3 lanes, not a run-time i32x2"),
        (lambda x, s: cb.svd(mat4(1)), "`svd` takes a square matrix of 2 to 3 rows, not a run-time f32x4x4"),
        (lambda x, s: cb.eye(5), "a matrix has 2 to 4 rows and columns, not 5 by 5"),
        (lambda x, s: x[0].w, "It has x, y, z, shape and dtype"),
        (lambda x, s: x[0, 1, 2], "`x` has 1 axis, but is given 3 indices"),
        (lambda x, s: x.vectors(4), "`vectors` needs an array of numbers, and this one holds f32x3"),
        (lambda x, s: x[0:2], "a slice needs an array of numbers"),
        (lambda x, s: s[0, 1], "an array of `State` takes one integer for each axis, and has 1"),
        (lambda x, s: cb.atomic_add(s, 0, 1), "`atomic_add` cannot take an array of `State`"),
        (lambda x, s: cb.atomic_exchange(x, 0, x[1]), "cannot take a whole f32x3 in one step"),
        (assigning, "an entry of a matrix cannot be assigned"),
        (storing, "`states_strain` holds f32x2x2, but is given a run-time f32x2"),
        (wanting_numbers, "must be an array of f32, not an array of f32x3"),
    ],
)
def test_mistakes(cpu, mistake, message):
    helper = cb.func(mistake)

    @cb.kernel
    def apply(x: Array[vec3], states: Array[State]):
        helper(x, states)

    with pytest.raises(cb.CompileError, match=re.escape(message)):
        apply.tiles(1)(POINTS, STATE) if "slice" in message else apply.forall(1)(POINTS, STATE)

"""Gradients through launches: what they are, what they cost, and what is refused."""

import math
import re

import numpy as np
import pytest

import cubepy as cb
from cubepy import Array, f32
from examples import tiles
from tests import rigs
from tests.dsl import modules


def tracked(*arrays):
    return [cb.tensor(array, requires_grad=True) for array in arrays]


def launched(launcher, shape, *constants):
    """As a function that returns the array after its arguments."""

    def function(*inputs):
        out = cb.zeros(shape, inputs[0].dtype)
        launcher(*inputs, out, *constants)
        return out

    return function


def assert_like_torch(torch, function, reference, *arrays, tolerance=1e-4):
    inputs = tracked(*arrays)
    result = function(*inputs)
    weights = np.random.default_rng(1).standard_normal(result.shape).astype(arrays[0].dtype)
    grads = (result * cb.tensor(weights, result.dtype)).sum().backward()
    doubles = [torch.tensor(array, dtype=torch.float64, requires_grad=True) for array in arrays]
    (reference(*doubles) * torch.tensor(weights)).sum().backward()
    for x, double in zip(inputs, doubles, strict=True):
        assert grads[x].dtype == x.dtype
        np.testing.assert_allclose(grads[x].numpy(), double.grad, rtol=0, atol=tolerance * double.grad.abs().max())


@cb.kernel
def square(x: Array[f32], out: Array[f32]) -> None:
    out[cb.index()] = x[cb.index()] * x[cb.index()]


@cb.kernel
def swing(angle: Array[f32], rate: f32, steps: int) -> None:
    i, speed = cb.index(), 0.0
    for _ in range(steps + i):
        speed -= rate * cb.sin(angle[i])
        angle[i] += rate * speed


def swung(angle, rate, steps=40):
    angle = angle.copy()
    swing.forall(angle.shape[0])(angle, rate, steps)
    return angle


def swung_in_torch(torch, angles, rate, steps=40):
    def one(i, angle):
        speed = 0.0
        for _ in range(steps + i):
            speed = speed - rate * torch.sin(angle)
            angle = angle + rate * speed
        return angle

    return torch.stack([one(*each) for each in enumerate(angles)])


ANGLES, RATE = np.float32([0.3, -1.0, 2.0]), np.array(0.05, np.float32)


def test_a_loop_that_overwrites_its_element_with_a_tensor_as_its_scalar(device, torch):
    assert_like_torch(torch, swung, lambda *args: swung_in_torch(torch, *args), ANGLES, RATE)


def test_a_loop_is_far_longer_than_its_checkpoints(vulkan, torch):
    function, reference = lambda *args: swung(*args, 2000), lambda *args: swung_in_torch(torch, *args, 2000)
    assert_like_torch(torch, function, reference, ANGLES[:1], RATE / 10, tolerance=1e-3)


@cb.kernel
def sweep_rows(x: Array[f32], sweeps: int) -> None:
    i = cb.index()
    for _ in range(sweeps):
        for k in range(1, x.shape[1]):
            x[i, k] = cb.sin(x[i, k] + 0.5 * x[i, k - 1])


def swept(x, sweeps=3):
    x = x.copy()
    sweep_rows.forall(len(x))(x, sweeps)
    return x


@pytest.mark.slow
def test_rows_are_updated_in_place_again_and_again(vulkan, torch, rng):
    def reference(x):
        columns = list(x.T)
        for k in [*range(1, len(columns))] * 3:
            columns[k] = torch.sin(columns[k] + 0.5 * columns[k - 1])
        return torch.stack(columns, 1)

    assert_like_torch(torch, swept, reference, rng.standard_normal((70, 30), np.float32))


def test_overwriting_more_than_can_be_put_back_is_reported(vulkan):
    (x,) = tracked(np.ones((1 << 15, 4), np.float32))
    with pytest.raises(cb.KernelAssertionError, match=r"(?s)overwrites more of `x`.*x\[i, k\] = .*another array"):
        swept(x, 10).sum().backward()[x].numpy()


@cb.kernel
def guarded(x: Array[f32], out: Array[f32]) -> None:
    i = cb.index()
    root = cb.sqrt(x[i])
    out[i] = cb.where(x[i] > 0, cb.log(x[i]), 0)
    if x[i] > 0:
        out[i] += root


def test_what_is_not_chosen_gives_no_nan(device):
    (x,) = tracked(np.float32([-1, 0, 4]))
    np.testing.assert_allclose(launched(guarded.forall(3), 3)(x).sum().backward()[x].numpy(), [0, 0, 0.5], rtol=1e-6)


@cb.kernel
def in_vectors(x: Array[f32], out: Array[f32]) -> None:
    i = cb.index()
    kept = cb.local(cb.vector_type(f32, 4), 2)
    kept[i % 2] = x.vectors(4)[i] * x.vectors(4)[0]
    out.vectors(4)[i] = kept[0] + 2 * kept[1]


def test_vectors_and_a_last_one_that_is_not_whole(device, torch, rng):
    def reference(x):
        return x * x[torch.arange(10) % 4] * (1 + torch.arange(10) // 4 % 2)

    assert_like_torch(torch, launched(in_vectors.forall(3), 10), reference, rng.standard_normal(10, np.float32))


@cb.kernel
def pull(points: Array[cb.vec3], frames: Array[cb.mat3], out: Array[cb.vec3]) -> None:
    i = cb.index()
    span = cb.inv(frames[i]) @ (points[i] - points[i - 1])
    cb.atomic_add(out, i - 1, cb.normalize(span) * cb.det(frames[i]) + cb.vector_norm(span) * cb.svd(frames[i])[1])


def test_small_vectors_and_matrices(cpu, torch, rng):
    def reference(points, frames):
        span = torch.linalg.solve(frames, points - points.roll(1, 0))
        length = span.norm(dim=1, keepdim=True)
        return (span / length * frames.det()[:, None] + length * torch.linalg.svdvals(frames)).roll(-1, 0)

    arrays = rng.standard_normal((4, 3), np.float32), rng.standard_normal((4, 3, 3), np.float32)
    assert_like_torch(torch, launched(pull.forall(4), (4, 3)), reference, *arrays)


@cb.kernel
def pairs(x: Array, out: Array) -> None:
    i = cb.index()
    out[i] = x[i] * x[i - 1]


@pytest.mark.parametrize(("dtype", "tolerance"), [(np.float16, 2e-3), (np.float64, 1e-14)])
def test_other_widths(cpu, torch, rng, dtype, tolerance):
    x = rng.standard_normal(9).astype(dtype)
    (given,), expected = [cb.tensor(x, dtype, requires_grad=True)], np.roll(x, 1).astype(float) + np.roll(x, -1)
    found = launched(pairs.forall(9), 9)(given).sum().backward()[given]
    assert found.dtype == given.dtype
    np.testing.assert_allclose(found.numpy(), expected, atol=tolerance)


@cb.kernel
def by_position(x: Array[f32], out: Array[f32]) -> None:
    if cb.ABSOLUTE_POS < len(x):
        out[cb.ABSOLUTE_POS] = x[cb.ABSOLUTE_POS] * x[cb.UNIT_POS]


def test_a_launch_of_cubes_whose_units_work_alone(device, torch, rng):
    function, x = launched(by_position[3, 4], 10), rng.standard_normal(10, np.float32)
    assert_like_torch(torch, function, lambda x: x * x[torch.arange(10) % 4], x)


@cb.kernel
def all_write(x: Array, out: Array) -> None:
    out[0] = 3 * x[0]


@cb.kernel
def all_write_a_slice(x: Array[f32], out: Array[f32]) -> None:
    out[:4] = 3 * x[:4]


@cb.kernel
def all_scatter(x: Array[f32], out: Array[f32]) -> None:
    out[2 - cb.arange(3)] = 3 * x[:3]


@pytest.mark.parametrize(
    ("launcher", "size", "dtype"),
    [
        (all_write.forall(100), 1, cb.f32),
        (all_write.forall(100), 1, cb.f64),
        (all_write.tiles(100), 1, cb.f32),
        (all_write_a_slice.tiles(100), 3, cb.f32),
        (all_scatter.tiles(100), 3, cb.f32),
    ],
    ids=["units", "f64", "tiles", "slices", "positions"],
)
def test_those_that_store_one_value_count_once(device, launcher, size, dtype):
    with rigs.needing(device, *["f64"] * (dtype is cb.f64)):
        x = cb.tensor(np.ones(size), dtype, requires_grad=True)
        assert launched(launcher, size)(x).sum().backward()[x].tolist() == [3] * size


def test_views_one_tensor_twice_and_numpy_arguments(device):
    (x,) = tracked(np.float32([[1, 2], [3, 4]]))
    y, counts = x.copy(), np.float32([5, 7])
    square.forall(2)(x.T[1], y[0])  # [[4, 16], [3, 4]]
    row = y[1].copy()
    square.forall(2)(row, row)
    scaled = cb.zeros(2)
    product.forall(2)(row, counts, scaled)
    counts[:] = 0
    assert (y.sum() + scaled.sum()).backward()[x].tolist() == [[0, 4], [1 + 30, 8 + 1 + 56]]


@cb.kernel
def product(a: Array[f32], b: Array[f32], out: Array[f32]) -> None:
    out[cb.index()] = a[cb.index()] * b[cb.index()]


def test_the_gradient_is_of_what_was_launched_though_a_captured_name_changes(cpu):
    cell = modules.run_cell("@cb.kernel\ndef scale(x):\n    x[cb.index()] *= FACTOR", {"cb": cb, "FACTOR": 2.0})
    (x,) = tracked(np.float32([1]))
    y = x.copy()
    cell["scale"].forall(1)(y)
    cell["FACTOR"] = 5.0
    cell["scale"].forall(1)(y)
    cell["FACTOR"] = 7.0
    assert y.backward()[x].tolist() == [10]


def loss_of(angle, rate):
    return (swung(swung(angle, rate, 3), rate, 3) ** 2).sum()


WAYS = {
    "grad": lambda: cb.grad(loss_of, (0, 1)),
    "jit of grad": lambda: cb.jit(cb.grad(loss_of, (0, 1))),
    "grad of jit": lambda: cb.grad(cb.jit(loss_of), (0, 1)),
    "checkpoint": lambda: cb.grad(cb.checkpoint(loss_of), (0, 1)),
    "variable sizes": lambda: cb.jit(cb.grad(loss_of, (0, 1)), dynamic_shapes=({0: cb.Dim("n", max=8)}, None)),
}


@pytest.mark.parametrize("way", WAYS)
def test_transforms(vulkan, torch, way):
    function = WAYS[way]()
    for angles, rate in ((ANGLES, 0.1), (ANGLES + 1, 0.2), (ANGLES[:2], 0.3)):
        doubles = [torch.tensor(each, dtype=torch.float64, requires_grad=True) for each in (angles, rate)]
        (swung_in_torch(torch, swung_in_torch(torch, *doubles, 3), doubles[1], 3) ** 2).sum().backward()
        for found, double in zip(function(cb.tensor(angles), cb.tensor(rate)), doubles, strict=True):
            np.testing.assert_allclose(found.numpy(), double.grad, rtol=1e-4)


@pytest.mark.slow
def test_pytorch_trains_through_a_launch(vulkan, torch):
    x = torch.tensor([1.0, -3.0], requires_grad=True)
    cb.to_torch(launched(square.forall(2), 2))(x).sum().backward()
    assert x.grad.tolist() == [2, -6]


def test_the_tutorials_softmax_and_matmul(device, torch, rng):
    x, y = rng.standard_normal((5, 13), np.float32), rng.standard_normal((13, 9), np.float32)
    assert_like_torch(torch, launched(tiles.softmax.tiles(5), (5, 13), 16), lambda x: x.softmax(1), x)
    assert_like_torch(torch, launched(tiles.matmul.tiles(2, 2), (5, 9), 4, 8, 4), torch.matmul, x, y)


@pytest.mark.parametrize("name", ["cpu", pytest.param("vulkan", marks=pytest.mark.exhaustive)])
@pytest.mark.slow
def test_the_tutorials_attention(name, torch, rng):
    q, k, v = (rng.standard_normal((1, length, 8)).astype(np.float16) for length in (65, 129, 129))
    with cb.device(name):
        function = launched(tiles.attend.tiles(1, 2), q.shape, 8)
        assert_like_torch(torch, function, torch.nn.functional.scaled_dot_product_attention, q, k, v, tolerance=3e-3)


REFUSED = {
    "cb.sync_cube()": "units work together",
    "out[i] = cb.plane_sum(x[i])": "units work together",
    "out[i] = x[i] * cb.plane_sum(cb.f32(i))": "units work together",
    "cb.atomic_exchange(out, i, x[i])": "`atomic_exchange`",
    "cb.atomic_max(out, 0, x[i])": "`atomic_max`",
    "out[cb.atomic_add(counts, 0, 1)] = x[i]": "order of the units",
    "out[i] = cb.atomic_add(out, 0, x[i])": "order of the units",
    "out[i] = cb.bitcast(cb.bitcast(x[i], cb.i32) + 1, cb.f32)": "bits of this float",
}


@pytest.mark.parametrize("line", REFUSED)
def test_what_has_no_gradient_runs_and_is_refused_at_its_line(cpu, line):
    source = f"@cb.kernel\ndef kernel(x, counts, out):\n    i = cb.UNIT_POS\n    out[i] = x[i]\n    {line}\n"
    (x,), out = tracked(np.ones(4, np.float32)), cb.zeros(4)
    modules.run_cell(source, {"cb": cb})["kernel"][1, 4](x, cb.zeros(1, cb.i32), out)
    with pytest.raises(cb.CubeError, match=f":5: this kernel has no gradient: .*{REFUSED[line]}") as caught:
        out.sum().backward()
    assert line in str(caught.value) and "@cb.custom_op" in str(caught.value)


@cb.kernel
def with_statistics(x: Array[f32], out: Array[f32], peak: Array[f32]) -> None:
    out[cb.index()] = 2 * x[cb.index()]
    cb.atomic_max(peak, 0, x[cb.index()])
    print(x[cb.index()])


def test_what_is_off_the_gradients_path_is_neither_refused_nor_repeated(cpu, capfd):
    (x,), out, peak = tracked(np.float32([3])), cb.zeros(1), cb.zeros(1)
    with_statistics.forall(1)(x, out, peak)
    assert (out.backward()[x].tolist(), peak.tolist(), capfd.readouterr().out) == ([2], [3], "3.0\n")


def test_a_second_derivative_and_a_written_leaf_are_refused(cpu):
    first = cb.grad(lambda x: launched(square.forall(1), 1)(x).sum())
    with pytest.raises(cb.CubeError, match="kernel `square` has no second derivative"):
        cb.grad(lambda x: first(x).sum())(cb.ones(1))
    (x,) = tracked(np.float32([3]))
    square.forall(1)(x, x)
    assert x.tolist() == [9]
    with pytest.raises(cb.CubeError, match=r"kernel `square` wrote, which was made with requires_grad=True"):
        x.backward()


def test_only_wanted_gradients_are_bound_and_own_elements_need_no_atomic():
    with cb.device("cpu"):
        (a,), b = tracked(np.ones(4, np.float32)), cb.ones(4)
        shader, shared = (
            product.forall(4).emit_backward("wgsl", a, b, b),
            all_write.forall(4).emit_backward("wgsl", a, b),
        )
    assert re.findall(r"var<storage, .*> (\w+): array<f32>", shader) == ["b", "d_a", "d_out"]
    assert "d_x: array<atomic<u32>>" in shared


def test_a_backward_pass_copies_nothing_and_shows_in_a_profile(vulkan):
    (x,), weights = tracked(np.ones(100, np.float32)), cb.tensor(np.ones(100, np.float32))
    with cb.profile() as profile:
        (launched(square.forall(100), 100)(x) * weights).sum().backward()[x].numpy()
    names = [each.kernel for each in profile.dispatches]
    assert names.count("square_backward") == 1 and "copy" not in names


def test_a_backward_kernel_grows_linearly_with_its_kernel(cpu):
    def size(lines):
        step = (
            "    if a > {0}:\n        return\n    for _ in range(n):\n        a = cb.sin(a * x[{0}])\n    out[i] = a\n"
        )
        head = "@cb.kernel\ndef kernel(x, n, out):\n    i = cb.index()\n    a = x[i]\n"
        kernel = modules.run_cell(head + "".join(map(step.format, range(lines))), {"cb": cb})["kernel"]
        return len(kernel.forall(1).emit_backward("spirv", cb.ones(1), 1, cb.ones(1)))

    assert size(10) < 10 * size(1)


def test_memory_grows_by_one_array_a_launch(vulkan):
    def peak(launches):
        (x,) = tracked(np.ones(1 << 14, np.float32))
        before, y = vulkan._queue.pool.lent, x.copy()
        for _ in range(launches):
            square.forall(len(y))(y, y)
        most = vulkan._queue.pool.lent - before
        assert y.sum().backward()[x][0].item() == 2.0**launches
        return most / x.size / 4

    assert peak(10) <= 11 and peak(100) <= 101


@cb.custom_op
def cubed(x, slope):
    return x**3


@cubed.backward
def _(grad, result, x, slope):
    return grad * slope * x**2


def test_gradcheck_tells_them_apart_in_a_large_mean(cpu, rng):
    (x,) = tracked(rng.standard_normal((224, 224), np.float32))
    assert cb.gradcheck(lambda x: (cubed(x, 3.0) + 9).mean(), x, samples=8)
    assert cb.gradcheck(lambda x: abs(x).mean(), x, samples=8)
    for slope in (3.1, 0.0):
        with pytest.raises(cb.GradientError, match="finite differences"):
            cb.gradcheck(lambda x, slope: (cubed(x, slope) + 9).mean(), x, slope, samples=8)
    with pytest.raises(cb.ArgumentError, match="Use a larger one"):
        cb.gradcheck(cb.sin, x, step=1e-12)


def test_gradcheck_tells_a_right_gradient_from_a_wrong_one(cpu, rng):
    (x,) = tracked(rng.standard_normal((10, 20), np.float32))
    assert cb.gradcheck(cubed, x, 3.0)
    with pytest.raises(cb.CubeError, match=r"tensor argument 0 at \(\d+, \d+\) is .*finite differences give"):
        cb.gradcheck(cubed, x, 3.1)
    with pytest.raises(cb.CubeError, match="finite differences"):
        cb.gradcheck(cubed, x, math.nan)
    with pytest.raises(cb.CubeError, match="needs an argument with requires_grad=True"):
        cb.gradcheck(cubed, x.detach(), 3.0)
    assert cb.gradcheck(lambda angle, rate: (swung(angle, rate, 3), angle > 0), *tracked(ANGLES, RATE))


@cb.kernel
def pin(x: Array[f32]) -> None:
    x[0] = 0


@pytest.mark.parametrize("wrap", [lambda f: f, cb.jit, cb.checkpoint], ids=["eager", "jit", "checkpoint"])
def test_a_launch_within_no_grad_keeps_the_history_of_what_it_writes(cpu, torch, wrap):
    @wrap
    def pinned(y):
        with cb.no_grad():
            pin.forall(1)(y)

    def function(x):
        y = x * x
        pinned(y)
        return y * x

    def reference(x):
        y = x * x
        with torch.no_grad():
            y[0] = 0
        return y * x

    assert_like_torch(torch, function, reference, np.float32([1, 2, 3]))


def test_a_distance_of_zero_has_a_gradient_of_zero(device, torch):
    @cb.kernel
    def distances(points: Array[cb.vec2], out: Array[f32]) -> None:
        i, j = cb.index()
        out[i, j] = math.dist(points[i], points[j])

    points = np.float32([[0, 0], [3, 4], [1, -1]])
    assert_like_torch(torch, launched(distances.forall(3, 3), (3, 3)), lambda p: torch.cdist(p, p), points)
    assert_like_torch(torch, lambda p: cb.hypot(p[:, 0], p[:, 1]), lambda p: torch.view_as_complex(p).abs(), points)

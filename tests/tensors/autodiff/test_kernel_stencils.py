"""A stencil's gradient is gathered, with no atomics, wherever that is right and worth it.

For a long run: CUBEPY_GRADIENT_PROGRAMS=2000 CUBEPY_FUZZ_SEED=1 pytest tests/tensors/autodiff/test_kernel_stencils.py
"""

import itertools
import os
import random
import re
import types

import numpy as np
import pytest

import cubepy as cb
from cubepy import Array, f32
from cubepy.runtime.launch.backward import Launch
from tests.dsl import modules
from tests.tensors.autodiff.test_kernel_gradients import assert_like_torch, launched, tracked

COUNT = int(os.environ.get("CUBEPY_GRADIENT_PROGRAMS", "0"))
SEED = int(os.environ.get("CUBEPY_FUZZ_SEED", "0"))


@pytest.fixture
def gathers(monkeypatch):
    """The position of each array whose gradient has been gathered."""
    found, run = [], Launch.run_gather
    monkeypatch.setattr(Launch, "run_gather", lambda *args: (found.append(args[2]), run(*args)))
    return found


def kernel_of(lines, rank=1):
    """As a kernel, and as a Python function that takes the index too."""
    names, body = ", ".join("ijk"[:rank]), "".join(f"    {line}\n" for line in lines)
    source = f"@cb.kernel\ndef kernel(x, w, out):\n    {names} = cb.index()\n{body}"
    return modules.run_cell(source, {"cb": cb})["kernel"], f"def unit(x, w, out, {names}):\n{body}"


def check(torch, lines, launch, shapes, wanted=(0,)):
    """Of `x`, `w` and the old `out`. PyTorch runs the same lines for one unit after another."""
    kernel, source = kernel_of(lines, len(launch))
    rng = np.random.default_rng(2)
    *arrays, weights = (rng.standard_normal(shape, np.float32) for shape in (*shapes, shapes[2]))
    given = [cb.tensor(array, requires_grad=k in wanted) for k, array in enumerate(arrays)]
    kernel.forall(*launch)(*given[:2], out := given[2].copy())
    loss = (out * cb.tensor(weights)).sum() + sum(given[k].sum() for k in wanted)
    with cb.device()._queue.poisoning():  # so that an element which nothing writes shows
        grads = loss.backward()
        found = [grads[given[k]].numpy() for k in wanted]

    class Elements(dict):
        def __init__(self, tensor):
            super().__init__(zip(np.ndindex(*tensor.shape), tensor.flatten(), strict=True))
            self.shape = tensor.shape

        def __getitem__(self, index):
            return super().__getitem__(self.wrapped(index))

        def __setitem__(self, index, value):
            super().__setitem__(self.wrapped(index), value)

        def wrapped(self, index):
            return tuple(range(n)[i] for i, n in zip(np.atleast_1d(index), self.shape, strict=True))

    def atomic_add(array, index, value):
        array[index] = array[index] + value

    doubles = [torch.tensor(array, dtype=torch.float64, requires_grad=True) for array in arrays]
    names = {"cb": types.SimpleNamespace(sin=torch.sin, atomic_add=atomic_add)}
    exec(re.sub(r"(a|out\[.*\]) ([-+*])= (.*)", r"\1 = \1 \2 (\3)", source), names)  # with nothing in place
    x, w, out = map(Elements, doubles)
    for index in np.ndindex(*launch):
        names["unit"](x, w, out, *index)
    (sum(out[at] * float(weights[at]) for at in out) + sum(each.sum() for each in doubles)).backward()
    for k, gradient in zip(wanted, found, strict=True):
        expected = doubles[k].grad.numpy()
        np.testing.assert_allclose(gradient, expected, atol=2e-4 * np.abs(expected).max(), err_msg=source)


def random_stencil(rng):
    """Its lines, its launch and its arrays' shapes. No index is out of range, but many count from the end."""
    rank = rng.choice([1, 1, 2, 2, 3])
    launch, names = [rng.randint(1, 7 - rank) for _ in range(rank)], "ijk"[:rank]
    orders = {name: rng.sample(range(rank), rank) for name in "xw"}
    lanes = {name: rng.choice([(), (), (3,)]) for name in "xw"}
    shapes = {n: [max(1, launch[k] + rng.choice([0, 0, 0, 0, 1, 3, -1])) for k in orders[n]] for n in "xw"}
    own = ", ".join(names)

    def read():
        name = rng.choice("xxxw")
        indices = [f"{names[k]} {rng.choice('+-')} {rng.choice([0, 0, 1, 1, 2, 5])}" for k in orders[name]]
        guards = [f"{rng.choice([0, -n, -n])} <= {index} < {n}" for index, n in zip(indices, shapes[name], strict=True)]
        indices += [str(rng.randrange(n)) for n in lanes[name]]
        return f"{name}[{', '.join(indices)}]", " and ".join(guards)

    lines = [f"a = out[{own}]" if rng.random() < 0.1 else "a = 0.5"]
    for _ in range(rng.randint(1, 5)):
        value, guard = read()
        steps = ["a += {}", "a -= 2 * {}", "a *= {}", "a = cb.sin(a + {})", "a = max(a, {})", "a = {}"]
        lines.append(f"if {guard}:")
        if rng.random() < 0.3:
            lines.append(f"    if {rng.choice([f'{value} > 0', f'{rng.choice(names)} % 2 == 0', 'a < 0.25'])}:")
            lines.append("        " + rng.choice(["return", "a = -a", f"out[{own}] = {value}", f"a += {value}"]))
        lines.append("    " + rng.choice(steps).format(value))
        if rng.random() < 0.2:
            lines += ["else:", "    " + rng.choice(["a *= 3", f"out[{own}] += a", "return"])]
    lines.append(rng.choice([*[f"out[{own}] = a"] * 3, f"out[{own}] += a", f"out[{own}] *= a"]))
    return lines, launch, [*((*shapes[name], *lanes[name]) for name in "xw"), launch]


def check_many(torch, monkeypatch, count):
    monkeypatch.setattr("cubepy.dsl.derivative.gathers._ATOMIC_COST", 1 << 30)  # right, even where it is not worth it
    for number in range(COUNT or count):
        rng = random.Random(f"{SEED} {number}")
        check(torch, *random_stencil(rng), wanted=rng.choice([(0,), (0, 1), (0, 1, 2)]))


def test_random_ones_agree_with_pytorch_and_have_no_races(cpu, torch, monkeypatch, gathers):
    with cb.device("cpu", debug=True):
        check_many(torch, monkeypatch, 30)
    assert len(gathers) > 15


def test_random_ones_agree_with_pytorch_on_every_target(gpu, torch, monkeypatch, gathers):
    check_many(torch, monkeypatch, 3)
    assert gathers


HEAVY = ["a = x[i] * x[i - 1] * x[i - 2]", *["a = cb.sin(a) + 1"] * 20, "out[i] = a"]
CASES = {  # the lines, the lengths of the launch and of `x`, and whether it gathers
    "wrapping": (["out[i] = x[i - 1] * x[i - 6]"], 6, 6, True),
    "wrapping in a longer array": (["out[i] = x[i - 2] * x[i + 1]"], 4, 6, True),
    "an interior": (["out[i + 1] = x[i] - 2 * x[i + 1] + x[i + 2]"], 4, 6, True),
    "a store in each arm": (["if i == 0:", "    out[i] = x[i]", "else:", "    out[i] = x[i] * x[i - 1]"], 6, 6, True),
    "an overwritten result": (["out[i] = x[i - 1]", "if i > 2:", "    out[i] = 2 * x[i]"], 6, 6, True),
    "a result in steps": (["out[i] = x[i - 1]", "out[i] += x[i]", "out[i] -= 3 * x[i - 2]"], 6, 6, True),
    "an atomic result": (["cb.atomic_add(out, i // 2, x[i] * x[i - 1])"], 6, 6, True),
    "a shorter array, where two units wrap to one element": (["out[i] = x[i - 3]"], 6, 3, False),
    "a result that is read back": (["out[i] = x[i - 1]", "out[i] = cb.sin(out[i])"], 6, 6, False),
    "a result that units may share": (["out[5 - i] = x[i] * x[i - 1]"], 6, 6, False),
    "a result that may be the same element": (["out[i] = x[i - 1]", "out[i + i // 9] = x[i]"], 6, 6, False),
    "a stride": (["out[i] = x[2 * i] * x[2 * i - 1]"], 3, 6, False),
    "a fixed element too": (["out[i] = x[i - 1] * x[0]"], 6, 6, False),
    "a loop": (["a = x[i - 1]", "for _ in range(i):", "    a *= x[i]", "out[i] = a"], 6, 6, False),
    "much work to repeat": (HEAVY, 6, 6, False),
    "too many offsets": (["out[i] = " + " + ".join(f"x[i + {k}]" for k in range(33))], 6, 40, False),
}


@pytest.mark.parametrize("case", CASES)
def test_which_are_gathered(cpu, torch, gathers, case):
    lines, launch, length, is_gathered = CASES[case]
    check(torch, lines, [launch], [(length,), (1,), (6,)])
    assert gathers == [0] * is_gathered


@pytest.mark.parametrize("column", ["-1", "i % 2"])
def test_two_indices_that_may_name_one_element_are_not_gathered(cpu, torch, gathers, column):
    check(torch, ["out[i, 1] = x[i - 1]", f"out[i, {column}] = 2 * x[i]"], [4], [(4,), (1,), (4, 2)])
    check(torch, [f"out[i] = x[i - 1, 1] * x[i - 1, {column}]"], [4], [(4, 2), (1,), (4,)])
    assert not gathers


def test_other_gradients_come_from_the_usual_kernel(cpu, torch, gathers):
    check(torch, ["out[i] += w[0] * (x[i] - x[i - 1])"], [6], [(6,), (1,), (6,)], wanted=(0, 1, 2))
    assert gathers == [0]


@cb.kernel
def laplacian(u: Array, out: Array) -> None:
    i, j = cb.index()
    total = -4 * u[i, j]
    for row, column in ((i - 1, j), (i + 1, j), (i, j - 1), (i, j + 1)):
        if 0 <= row < u.shape[0] and 0 <= column < u.shape[1]:
            total += u[row, column]
    out[i, j] = total


def laplacian_of(u):
    return launched(laplacian.forall(*u.shape), u.shape)(u)


def in_numpy(u):
    padded = np.pad(u.astype(float), 1)
    return padded[:-2, 1:-1] + padded[2:, 1:-1] + padded[1:-1, :-2] + padded[1:-1, 2:] - 4 * padded[1:-1, 1:-1]


def test_five_points_take_five_loads_no_atomic_and_no_zeroing(vulkan):
    (u,), weights = tracked(np.ones((20, 30), np.float32)), cb.tensor(np.ones((20, 30), np.float32))
    shader = laplacian.forall(20, 30).emit_backward("wgsl", u, weights)
    assert "atomic" not in shader and shader.count("d_out[") == 5

    def dispatches(function):
        cb.realize(loss := (function(u) * weights).sum())
        with cb.profile() as profile:
            loss.backward()[u].numpy()
        return [each.kernel for each in profile.dispatches]

    with_no_kernel = cb.custom_op(laplacian_of)
    with_no_kernel.backward(lambda grad, result, u: grad)
    assert dispatches(laplacian_of) == [*dispatches(with_no_kernel), "laplacian_backward"]


def test_the_kernel_grows_linearly_with_the_guarded_offsets(cpu):
    def size(count):
        steps = ([f"if i + {k} < len(x):", f"    a += x[i + {k}]"] for k in range(1, count))
        kernel, _ = kernel_of(["a = x[i]", *itertools.chain(*steps), "out[i] = a"])
        shader = kernel.forall(1).emit_backward("wgsl", cb.ones(1, requires_grad=True), cb.ones(1), cb.ones(1))
        assert "atomic" not in shader
        return len(shader)

    assert size(32) < 8.5 * size(4)


@pytest.mark.parametrize(("dtype", "tolerance"), [(np.float16, 1e-2), (np.float64, 1e-14)])
def test_other_widths(cpu, rng, gathers, dtype, tolerance):
    weights, u = rng.standard_normal((5, 4)).astype(dtype), cb.ones((5, 4), dtype, requires_grad=True)
    found = (laplacian_of(u) * cb.tensor(weights, dtype)).sum().backward()[u]
    assert found.dtype == u.dtype and gathers
    np.testing.assert_allclose(found.numpy(), in_numpy(weights), atol=tolerance)


@cb.kernel
def crossed(x: Array[cb.vec3], out: Array[cb.vec3]) -> None:
    i = cb.index()
    out[i] = cb.cross(x[i], x[i - 1])


@cb.kernel
def one_lane(x: Array[cb.vec3], out: Array[f32]) -> None:
    out[cb.index()] = x[cb.index()][1] * x[cb.index() - 1][1]


def test_vectors_and_lanes_that_nothing_reads(device, torch, rng, gathers):
    x = rng.standard_normal((5, 3), np.float32)
    with device._queue.poisoning():
        assert_like_torch(torch, launched(crossed.forall(5), (5, 3)), lambda x: x.cross(x.roll(1, 0), 1), x)
        assert_like_torch(torch, launched(one_lane.forall(5), 5), lambda x: (x * x.roll(1, 0))[:, 1], x)
    assert gathers == [0, 0]


def test_one_tensor_as_two_stencils(cpu, torch, rng, gathers):
    kernel, _ = kernel_of(["out[i] = x[i - 1] * w[i - 2]"])
    function, x = launched(kernel.forall(5), 5), rng.standard_normal(5, np.float32)
    assert_like_torch(torch, lambda x: function(x, x), lambda x: x.roll(1) * x.roll(2), x)
    assert gathers == [0, 1]


def test_a_stencil_in_place_is_not_gathered(cpu, torch, gathers):
    check(torch, ["out[2 * i] = out[2 * i + 1] * out[2 * i - 1]"], [3], [(1,), (1,), (6,)], wanted=(2,))
    assert not gathers


def test_an_index_out_of_range_is_still_reported(device):
    (x,), (kernel, _) = tracked(np.ones(4, np.float32)), kernel_of(["out[i] = x[i] + x[i + 1]"])
    with pytest.raises(cb.BoundsError, match="index 4 is out of range"):
        launched(kernel.forall(4), 4)(x, cb.ones(1)).sum().backward()[x].numpy()


def test_an_unchecked_kernel(cpu, torch, rng, gathers):
    @cb.kernel(checked=False)
    def differences(x: Array[f32], out: Array[f32]) -> None:
        if (i := cb.index()) > 0:
            out[i] = x[i] * x[i - 1]

    function, x = launched(differences.forall(5), 5), rng.standard_normal(5, np.float32)
    assert_like_torch(torch, function, lambda x: x * x.roll(1) * (torch.arange(5) > 0), x)
    assert gathers


def energy(u):
    return (laplacian_of(laplacian_of(u)) ** 2).sum() / 2


WAYS = {
    "jit of grad": lambda: cb.jit(cb.grad(energy)),
    "grad of jit": lambda: cb.grad(cb.jit(energy)),
    "checkpoint": lambda: cb.grad(cb.checkpoint(energy)),
    "variable sizes": lambda: cb.jit(cb.grad(energy), dynamic_shapes=({0: cb.Dim("n", max=200)},)),
}


@pytest.mark.parametrize("way", WAYS)
def test_transforms(vulkan, rng, gathers, way):
    function = WAYS[way]()
    for rows in (5, 5, 150, 2):
        u = rng.standard_normal((rows, 3), np.float32)
        expected = in_numpy(in_numpy(in_numpy(in_numpy(u))))
        np.testing.assert_allclose(function(cb.tensor(u)).numpy(), expected, atol=1e-2)
    assert gathers


def test_a_launch_that_may_be_longer_than_the_array_is_not_gathered(vulkan, gathers):
    kernel, _ = kernel_of(["out[i] = x[i - 3] if i - 3 < x.shape[0] else 0.0"])
    gradient = cb.grad(lambda x, w: launched(kernel.forall(w.shape[0]), w.shape)(x, w).sum())
    function = cb.jit(gradient, dynamic_shapes=(None, {0: cb.Dim("n", max=8)}))
    assert [function(cb.ones(3), cb.ones(n)).tolist() for n in (3, 5)] == [[1, 1, 1], [2, 2, 1]]
    assert not gathers

"""A write through a view reaches its base, as in NumPy, or raises and changes nothing."""

import contextlib
import gc
import operator
import random
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import cubepy as cb
from cubepy import Array, f32
from tests.tensors.ops.op_table import OPS, Pick, Reference

NUMPY = Reference()


@cb.kernel
def double(x: Array[f32]) -> None:
    x.flat[cb.index()] *= 2


@cb.kernel
def swap(a: Array[f32], b: Array[f32]) -> None:
    i = cb.index()
    a[i], b[i] = b[i], a[i]


def ramp(*shape):
    values = np.arange(np.prod(shape), dtype=np.float32).reshape(shape)
    return cb.tensor(values), values


def write_in_many_ways(t):
    for i in range(60):  # often enough for Python to specialise the code
        t[i % 2] += 1
    t[0][1] = 7
    t[1][2] += 5
    t[:, 1] *= 2
    t[1, -1] -= 5
    t.T[0] = 3
    t.reshape(6)[4:] += 10
    t[:1] = operator.iadd(t[:1], 1)
    row = t[1]
    row /= 2
    row[0] = -1


def test_item_assignment_and_its_augmented_forms(device):
    t, expected = ramp(2, 3)
    write_in_many_ways(t), write_in_many_ways(expected)
    np.testing.assert_array_equal(t.numpy(), expected)


def test_they_hold_under_a_tracer_that_keeps_every_local(cpu):
    (t, expected), seen, before = ramp(2, 3), [], sys.gettrace()

    def tracer(frame, event, argument):
        seen.append((dict(frame.f_locals), argument))
        return tracer

    sys.settrace(tracer)
    try:
        write_in_many_ways(t)
        double.forall(3)(t[0])
    finally:
        sys.settrace(before)
    write_in_many_ways(expected)
    expected[0] *= 2
    assert seen
    np.testing.assert_array_equal(t.numpy(), expected)


SCRIPT = """import cubepy as cb
t = cb.zeros((2, 2), device="cpu")
t[0] += 1
t[1][0] = 5
t[1][1] += 2
print("got", t.tolist())
"""


@pytest.mark.parametrize("tool", [["coverage", "run"], ["pdb"]], ids=["coverage", "pdb"])
def test_they_hold_under_coverage_and_the_debugger(tool, tmp_path):
    (tmp_path / "writes.py").write_text(SCRIPT)
    commands = "next\nnext\n" + "step\np list(locals())\n" * 40 + "continue\nquit\n"
    command = [sys.executable, "-m", *tool, "writes.py"]
    done = subprocess.run(command, input=commands, cwd=tmp_path, capture_output=True, text=True, check=True)
    assert "got [[1.0, 1.0], [5.0, 2.0]]" in done.stdout


def random_index(pick, shape):
    def item(length):
        start = pick.randrange(length)
        return pick.choice([start, slice(None), slice(start, None), slice(None, None, -1), slice(start, None, 2)])

    return (*map(item, shape[: pick.randint(0, len(shape))]), *[None] * (pick.random() < 0.1), ...)


def random_view(pick, shape):
    size = int(np.prod(shape))
    rows = pick.choice([k for k in range(1, size + 1) if size % k == 0])
    order, index = tuple(pick.sample(range(len(shape)), len(shape))), random_index(pick, shape)
    return pick.choice([lambda x: x[index]] * 2 + [lambda x: x.transpose(order), lambda x: x.reshape(rows, -1)])


def random_write(pick, shape):
    index, number = random_index(pick, shape), pick.randint(1, 9)

    def augmented(x):
        x[index] += number

    def launched(x):
        double.forall(x.size)(x) if isinstance(x, cb.Tensor) else np.multiply(x, 2, out=x)

    return pick.choice(
        [augmented, launched, lambda x: operator.setitem(x, index, number), lambda x: x.__isub__(number)]
    )


class Twin:
    """A view holds what it was taken with, until it or a view of it is written."""

    def __init__(self, tensor, array, base=None):
        self.tensor, self.array, self.held = tensor, array, array.copy()
        self.lineage = [*(base.lineage if base and np.shares_memory(array, base.array) else ()), self]
        self.is_current = base is None or base.is_current


@pytest.mark.parametrize("seed", range(40))
def test_random_programs_agree_with_numpy_or_raise(cpu, seed):
    pick, writes = random.Random(seed), 0
    twins = [Twin(*ramp(3, 4, 2))]
    for _ in range(40):
        twin = pick.choice(twins)
        if pick.random() < 0.5 and twin.is_current:
            view = random_view(pick, twin.array.shape)
            twins.append(Twin(view(twin.tensor), view(twin.array), twin))
        elif not twin.is_current:
            with pytest.raises(cb.CubeError, match="out of date"):
                random_write(pick, twin.array.shape)(twin.tensor)
        else:
            write, writes = random_write(pick, twin.array.shape), writes + 1
            write(twin.tensor), write(twin.array)
            for each in twins:
                if each in twin.lineage:
                    each.held = each.array.copy()
                elif each.lineage[0] is twin.lineage[0]:
                    each.is_current = False
        for each in twins:
            np.testing.assert_array_equal(each.tensor.numpy(), each.held, strict=True)
    assert writes


def test_a_view_of_a_view_that_is_gone_reaches_the_base(device):
    t, expected = ramp(3, 4)
    for x in (t, expected):
        corner = x.T[1:][::2, :2]
        corner += 100
        corner[0] = -1
    np.testing.assert_array_equal(t.numpy(), expected)


def test_the_advice_for_a_stale_view_works(cpu):
    t, _ = ramp(2, 2)
    row = t[0]
    t += 1
    with pytest.raises(ValueError, match=r"Take the view again, or write to a `.copy\(\)`"):
        row[0] = 9
    own = row.copy()
    own[0] = t[0][1] = 9
    assert (t.tolist(), own.tolist(), row.tolist()) == ([[1, 9], [3, 4]], [9, 1], [0, 1])


def test_what_numpy_would_not_write_raises(cpu):
    t, expected = ramp(2, 2)
    with pytest.raises(ValueError, match="broadcast"):
        cb.broadcast_to(t, (3, 2, 2))[0] = 1
    element = t[0, 1]
    element += 5  # as a NumPy scalar does, it becomes another
    with pytest.raises(ValueError):
        t[0, 1][...] = 5
    assert element.item() == 6
    np.testing.assert_array_equal(t.numpy(), expected)


def test_copies_are_their_own(cpu):
    t, expected = ramp(2, 2)
    for own in (t.detach(), t.flatten(), t[t >= 0], t[[0, 1]], t.T.reshape(4), t.copy()):
        own[...] = 5
        assert own.sum().item() == 20
    np.testing.assert_array_equal(t.numpy(), expected)


@pytest.mark.parametrize("name", OPS)
def test_an_op_gives_a_view_only_where_numpy_does(cpu, name):
    op = OPS[name]
    for seed in range(4):
        values = np.arange(1, 13).reshape(3, 1, 4).astype(op.dtypes[0])
        t = cb.tensor(values)
        with np.errstate(all="ignore"):
            found, theirs = op.formula(cb, t, Pick(seed)), op.formula(NUMPY, values, Pick(seed))
        for ours, array in zip(*(x if isinstance(x, tuple | list) else [x] for x in (found, theirs)), strict=True):
            if ours is not t and not np.shares_memory(array, values) and ours.ndim:
                with contextlib.suppress(ValueError):  # a broadcast one refuses
                    ours[...] = 0
                np.testing.assert_array_equal(t.numpy(), values)


def test_a_kernel_writes_through_a_view(device):
    t, expected = ramp(3, 4)
    double.forall(3)(t[:, 1])
    expected[:, 1] *= 2
    with pytest.raises(ValueError, match="writes another view"):
        swap.forall(4)(t[0], t[1])
    np.testing.assert_array_equal(t.numpy(), expected)


@pytest.mark.parametrize("is_argument", [True, False])
def test_a_planned_function_writes_through_views(device, is_argument):
    t, expected = ramp(2, 2, 3)
    planned = cb.jit(write_in_many_ways) if is_argument else cb.jit(lambda: write_in_many_ways(t[1]))
    for _ in range(3):
        planned(t[1]) if is_argument else planned()
        write_in_many_ways(expected[1])
    np.testing.assert_array_equal(t.numpy(), expected)


def test_a_view_that_a_plan_returns_cannot_be_written(cpu):
    t, _ = ramp(2, 2)
    row = cb.jit(lambda x: x[0])(t)
    with pytest.raises(ValueError, match=r"came out of a cb\.jit"):
        row[0] = 5
    assert row.tolist() == [0, 1]


def test_garbage_that_holds_a_tensor_is_not_taken_for_state(cpu):
    traces = []

    @cb.jit
    def doubled(x):
        traces.append(1)
        circle = [x * 2]
        circle.append(circle)
        return circle[0] + 1

    gc.disable()
    try:
        assert [doubled(cb.tensor([float(k)])).item() for k in range(4)] == [1, 3, 5, 7]
    finally:
        gc.enable()
    assert len(traces) == 1


def test_gradients_pass_through_writes_to_views(cpu):
    torch = pytest.importorskip("torch")

    def loss(x, y):
        t = x * 1
        t[0] *= y
        t.T[1][1:] = y[:1] * 3
        t[1][2] += x[0, 0]
        return (t * t).sum()

    values = np.arange(6, dtype=np.float32).reshape(2, 3) + 1, np.float32([2, 3, 5])
    ours, theirs = ([library.tensor(x, requires_grad=True) for x in values] for library in (cb, torch))
    grads = loss(*ours).backward()
    loss(*theirs).backward()
    for x, expected in zip(ours, theirs, strict=True):
        np.testing.assert_allclose(grads[x].numpy(), expected.grad.numpy())


def test_a_view_of_a_parameter_is_written_only_without_recording(cpu):
    weight = cb.tensor([[1.0, 2.0]], requires_grad=True)
    with pytest.raises(cb.CubeError, match="no_grad"):
        weight[0][1] = 5
    with cb.no_grad():
        weight[0][1] = 5
    assert (weight.tolist(), weight.requires_grad) == ([[1, 5]], True)


@cb.kernel
def mark(x: Array[f32], place: cb.i32) -> None:
    x[place] = 1


@pytest.mark.parametrize("how", ["assignment", "kernel", "augmented"])
def test_threads_lose_no_writes(cpu, how):
    t, accepted, interval = cb.zeros(400), [], sys.getswitchinterval()

    def write(start):
        for i in range(start, 400, 4):
            if how == "assignment":
                t[i] = 1
            elif how == "kernel":
                earlier = t.copy()  # so that the launch cannot write in place
                mark.forall(1)(t, i)
                del earlier
            else:
                try:
                    t[i : i + 1] += 1
                except ValueError:
                    continue
            accepted.append(i)

    sys.setswitchinterval(1e-5)
    try:
        with ThreadPoolExecutor(4) as pool:
            list(pool.map(write, range(4)))
    finally:
        sys.setswitchinterval(interval)
    assert np.flatnonzero(t.numpy()).tolist() == sorted(accepted)
    assert len(accepted) == 400 or how == "augmented"


def test_a_write_without_recording_leaves_the_history_as_pytorch_does(cpu):
    x = cb.ones(2, requires_grad=True)
    t = x * 3
    with cb.no_grad():
        t[0] = 7
        t[1:][0] += 1
        view = t[:1]
    with pytest.raises(cb.CubeError, match="taken within"):
        view *= 2
    assert (t.tolist(), (t + x).sum().backward()[x].tolist()) == ([7, 4], [4, 4])

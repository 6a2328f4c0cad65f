"""`export(dynamic_shapes=...)`: one bundle gives what the plain call gives, at every size and in every player."""

import numpy as np
import pytest

import cubepy as cb
from cubepy import nn
from cubepy.deploy import bundle as bundles
from cubepy.tensors import trees
from tests.deploy import players
from tests.deploy.players import RESET, Call
from tests.tensors.jit.networks import network
from tests.tensors.jit.test_random_networks import seeds
from tests.tensors.jit.variable import BATCH, LENGTH, SIZES, assert_same

SHAPES = {"x": {0: BATCH, 1: LENGTH}}


def plans_in(path):
    with bundles.opened(path) as contents:
        return [len(entry.variants) for entry in contents.entries]


def rows(batch, length):
    return np.random.default_rng(length).standard_normal((batch, length, 8)).astype(np.float32)


@pytest.fixture(scope="module")
def branching(tmp_path_factory):
    with cb.device("cpu"):
        layer = nn.Linear(8, 4)

        def model(x):
            y = cb.tanh(layer(x)) * x.shape[1] ** -0.5
            numbers = cb.ceil(cb.tensor([x.shape[1] * 0.3, 2**45 * x.shape[1] ** 2]))
            return (y[:, 1:] if x.shape[1] > 10 else cb.concat([y, y], 1)), y.mean(1), numbers

        path = tmp_path_factory.mktemp("sizes") / "branching.cube"
        report = cb.deploy.export(model, rows(2, 5), path, dynamic_shapes=SHAPES)
        assert report.ran_bundle
        return path, {
            sizes: [y.numpy() for y in model(cb.tensor(rows(*sizes)))] for sizes in (*SIZES, (1, 10), (1, 11))
        }


@pytest.mark.parametrize("name", ["cpu", *players.ON_THIS_MACHINE])
def test_both_sides_of_a_branch_in_every_player(name, branching):
    path, expected = branching
    *results, too_long = players.find(name).run(path, [{"x": rows(*sizes)} for sizes in (*expected, (1, 71))])
    for found, wanted in zip(results, expected.values(), strict=True):
        for array, reference in zip(found.values(), wanted, strict=True):
            np.testing.assert_allclose(array, reference, atol=1e-5, strict=True)
    assert "length" in too_long.message
    assert plans_in(path) == [2]


@pytest.mark.parametrize("seed", seeds(40, [20]))
def test_random_networks(library_device, seed, tmp_path):
    net = network(seed)
    sizes = list(net.sizes())
    cb.deploy.export(net.function, tuple(net.inputs(sizes[-1])), tmp_path / "n.cube", dynamic_shapes=net.dynamic_shapes)
    bundle = cb.deploy.load(tmp_path / "n.cube")
    for inputs in map(net.inputs, sizes):
        assert_same(tensors_in(bundle(*inputs)), tensors_in(net.function(*map(cb.tensor, inputs))))


def tensors_in(result):
    trees.flatten(result, found := [], also=np.ndarray)
    return list(map(cb.asarray, found))


def test_a_bundle_says_what_it_takes(branching):
    bundle = cb.deploy.load(branching[0], "cpu")
    assert bundle.dims == {"batch": BATCH, "length": LENGTH}
    assert [x.shape for x in (*bundle.inputs, bundle.outputs[1])] == [("batch", "length", 8), ("batch", 4)]


def test_state_takes_inputs_of_any_length(cpu, tmp_path):
    total, count = cb.zeros(8), cb.zeros((), cb.i32)

    def add(x):
        total[...] += x.sum((0, 1))
        count[...] += x.shape[0] * x.shape[1]

    entries = {"add": add, "mean": lambda: total / count}
    cb.deploy.export(entries, {"add": rows(1, 2), "mean": ()}, tmp_path / "m.cube", dynamic_shapes={"add": SHAPES})
    given = [rows(1, 3), rows(4, 70)]
    calls = [Call("add", {"x": given[1]}), RESET, *(Call("add", {"x": x}) for x in given), Call("mean", {})]
    expected = np.concatenate([x.reshape(-1, 8) for x in given]).mean(0)
    np.testing.assert_allclose(players.find("cpu").run(tmp_path / "m.cube", calls)[-1]["output"], expected, atol=1e-6)


def test_a_table_that_the_model_caches_is_right_for_every_length(cpu, tmp_path):
    class Caching(nn.Module):
        def __init__(self):
            self.table = None

        def forward(self, x):
            if self.table is None or self.table.shape[0] < x.shape[1]:
                self.table = cb.sin(cb.arange(x.shape[1]))
            return x * self.table[: x.shape[1], None]

    cb.deploy.export(model := Caching(), rows(1, 4), tmp_path / "c.cube", dynamic_shapes=SHAPES)
    assert model.table is None
    found = cb.deploy.load(tmp_path / "c.cube")(rows(2, 9))
    np.testing.assert_allclose(found, rows(2, 9) * np.sin(np.arange(9))[:, None], atol=1e-5)


def test_a_gradient_is_exported_and_a_training_step_refused(cpu, tmp_path):
    cb.deploy.export(cb.grad(lambda x: (x**2).mean()), rows(1, 4), tmp_path / "g.cube", dynamic_shapes=[SHAPES["x"]])
    np.testing.assert_allclose(cb.deploy.load(tmp_path / "g.cube")(rows(2, 5)), rows(2, 5) / 40, rtol=1e-6)
    layer = nn.Linear(8, 1)
    with pytest.raises(cb.deploy.ExportError, match="cannot train"):
        cb.deploy.export(lambda x: layer(x).sum().backward()[layer.bias], rows(1, 4), tmp_path / "g.cube")


def test_branches_on_dims_too_large_to_enumerate(cpu, tmp_path):
    height, width = cb.Dim("height", max=3000), cb.Dim("width", max=3000)

    def model(x):
        return x[0, 0] + (1 if x.shape[0] * x.shape[1] > 8_900_000 else 2 if x.shape[0] > x.shape[1] else 3)

    cb.deploy.export(model, np.zeros((2, 2), np.int8), tmp_path / "b.cube", dynamic_shapes=[[height, width]])
    bundle = cb.deploy.load(tmp_path / "b.cube")
    assert [bundle(np.zeros(shape, np.int8)) for shape in ((3000, 2990), (3, 2), (2, 2))] == [1, 2, 3]


def folded_in_fours(x):
    return x.reshape(x.shape[0], x.shape[1] // 4, 32)


def test_a_size_at_which_the_model_fails_is_refused_with_a_way_out(cpu, tmp_path):
    line = folded_in_fours.__code__.co_firstlineno + 1
    with pytest.raises(cb.deploy.ExportError, match=rf"(?s)sizes.py:{line}: .* `length` is 1, .*`multiple_of`"):
        cb.deploy.export(folded_in_fours, rows(1, 8), tmp_path / "f.cube", dynamic_shapes=SHAPES)
    assert not (tmp_path / "f.cube").exists()
    shapes = {"x": {1: cb.Dim("length", max=70, multiple_of=4)}}
    cb.deploy.export(folded_in_fours, rows(1, 8), tmp_path / "f.cube", dynamic_shapes=shapes)
    np.testing.assert_array_equal(cb.deploy.load(tmp_path / "f.cube")(rows(1, 12)), rows(1, 12).reshape(1, 3, 32))


def cut_until_short(x):
    while x.shape[1] > 2:
        x = x[:, 1:]
    return x


@pytest.mark.parametrize(
    ("model", "options", "message"),
    [
        (cut_until_short, {}, r"sizes.py:\d+: the model branches on a variable size in more ways"),
        (lambda x: x * len(x), {}, r"sizes.py:\d+: `batch` varies"),
        (lambda x: x.sum() if x.shape[1] > 3 else x, {}, "numbers of axes, depend on the sizes"),
        (lambda x: x, {"batch_sizes": [2]}, "covers every batch size"),
        (lambda x: x, {"dynamic_shapes": {"x": {1: cb.Dim("n", min=3, max=9)}}}, "`n` is 2 in axis 1 of `x`"),
        (lambda x: x, {"dynamic_shapes": {"x": {1: cb.Dim("n", max=1 << 24)}}}, "536,870,912 bytes"),
    ],
)
def test_refusals(cpu, tmp_path, model, options, message):
    with pytest.raises(cb.CubeError, match=message):
        cb.deploy.export(model, rows(1, 2), tmp_path / "r.cube", **{"dynamic_shapes": SHAPES, **options})

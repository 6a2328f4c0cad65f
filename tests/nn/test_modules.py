"""Buffers, freezing, shared weights, containers and initialisers."""

import contextlib
import copy
import io

import numpy as np
import pytest

import cubepy as cb
from cubepy import nn
from cubepy.errors import ArgumentError, DTypeError, RecordError


def assembled(package, ones):
    net = package.ModuleDict({"blocks": package.ModuleList([package.Linear(2, 3), package.LayerNorm(3)])})
    net["head"] = package.Sequential(package.Flatten(), package.Identity(5)).append(package.Linear(2, 3))
    net.head[2].weight = net.blocks[0].weight
    net.head.register_buffer("count", ones(2))
    net.head.register_buffer("table", ones(4), persistent=False)
    net.head.register_buffer("absent", None)
    return net


def test_names_are_those_of_pytorch(cpu, torch):
    ours, theirs = assembled(nn, cb.ones), assembled(torch.nn, torch.ones)
    assert set(ours.state_dict()) == set(theirs.state_dict())
    for walk in ("named_parameters", "named_buffers", "named_modules", "named_children"):
        assert list(dict(getattr(ours, walk)())) == list(dict(getattr(theirs, walk)()))
    our_order, their_order = [], []
    ours.apply(lambda module: our_order.append(type(module).__name__))
    theirs.apply(lambda module: their_order.append(type(module).__name__))
    assert our_order == their_order


def test_buffers_load_move_and_copy(cpu):
    net = assembled(nn, cb.ones)
    twin, count = copy.deepcopy(net), net.head.count
    missing, unexpected = net.load_state_dict({"head.count": [3, 4], "head.table": [0]}, strict=False)
    assert unexpected == ["head.table"] and set(missing) == set(net.state_dict()) - {"head.count"}
    net.to(cb.f16)
    assert (count.tolist(), count.dtype, net.head.table.dtype) == ([3, 4], cb.f16, cb.f16)
    assert twin.head.count.tolist() == [1, 1] and twin.head[2].weight is twin.blocks[0].weight
    with pytest.raises(RecordError, match=r"head.count: shape \(3,\)"):
        net.load_state_dict({"head.count": [1, 2, 3]}, strict=False)
    with pytest.raises(DTypeError, match="plain tensor"):
        net.head.count = 3
    with pytest.raises(ArgumentError, match="already has"):
        net.register_buffer("head", cb.ones(1))


def test_a_replayed_step_follows_freezing(cpu):
    net = nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 1))
    optimizer = nn.optim.SGD(net.parameters(), lr=0.1)
    step = cb.jit(lambda x: optimizer.step(net(x).sum().backward()))
    for trained in (True, True, True, False, False, True):
        net[0].requires_grad_(trained)
        before = net[0].bias.tolist()
        step(np.ones((1, 2)))
        assert (net[0].bias.tolist() != before) == trained


def test_summary_counts_a_shared_weight_once(cpu):
    net = assembled(nn, cb.ones)
    net.blocks[1].bias.requires_grad = False
    lines = net.summary().splitlines()
    assert lines[-2].split() == ["head.2", "Linear", "3×2", "3", "3"]
    assert lines[-1] == "18 parameters, 15 trainable; 96 bytes with buffers"


@pytest.mark.parametrize("encoding", ["cp932", "cp1251", "cp1252", "cp874"])
def test_a_summary_can_be_printed_in_the_code_pages_of_windows(cpu, encoding):
    with contextlib.redirect_stdout(io.TextIOWrapper(io.BytesIO(), encoding)) as pipe:
        print(nn.Linear(2, 3).summary(), flush=True)
    assert "3x2 3" in pipe.buffer.getvalue().decode(encoding).replace("×", "x")


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("constant_", {"val": 3}),
        ("eye_", {}),
        ("uniform_", {"a": -1, "b": 3}),
        ("normal_", {"mean": 1, "std": 2}),
        ("trunc_normal_", {"std": 2}),
        ("trunc_normal_", {"a": 1, "b": 3}),
        ("xavier_uniform_", {"gain": 2}),
        ("xavier_normal_", {}),
        ("kaiming_uniform_", {"a": 2}),
        ("kaiming_normal_", {"mode": "fan_out", "nonlinearity": "tanh"}),
        ("orthogonal_", {"gain": 2}),
    ],
)
def test_initialisers_draw_as_pytorch_does(cpu, torch, name, options):
    cb.seed(0)
    torch.manual_seed(0)
    shape = (9, 7) if name == "eye_" else (60, 100, 5)
    weight, expected = nn.Parameter(cb.zeros(shape)), getattr(torch.nn.init, name)(torch.empty(shape), **options)
    assert getattr(nn.init, name)(weight, **options) is weight and weight.requires_grad
    ours, theirs = (np.quantile(each.numpy(), [0.05, 0.3, 0.5, 0.7, 0.95]) for each in (weight, expected))
    np.testing.assert_allclose(ours, theirs, atol=0.06 * expected.std().item())
    if name == "orthogonal_":
        rows = weight.numpy().reshape(60, -1)
        np.testing.assert_allclose(rows @ rows.T, 4 * np.eye(60), atol=1e-5)


def test_registering_by_name(cpu):
    net = nn.Sequential()
    net.add_module("block", nn.Sequential(nn.Linear(2, 2, bias=False)))
    net.get_submodule("block.0").register_parameter("bias", nn.Parameter([1.0, 2.0]))
    assert list(net.state_dict()) == ["block.0.weight", "block.0.bias"]
    assert net(cb.zeros(2)).tolist() == [1, 2]
    with pytest.raises(cb.CubeError, match="already has an attribute 'forward'"):
        net.add_module("forward", nn.ReLU())
    with pytest.raises(cb.CubeError, match=r"must be an nn\.Parameter or None, not a Tensor"):
        net.register_parameter("scale", cb.ones(2))
    with pytest.raises(cb.CubeError, match=r"holds no module 'block\.1'"):
        net.get_submodule("block.1")


def test_a_habit_from_pytorch_is_redirected(cpu):
    layer = nn.Linear(2, 2)
    for owner, name, advice in [
        (layer.weight, "grad", r"grads\[parameter\]"),
        (layer.weight, "view", "reshape"),
        (layer, "half", r"to\(dtype"),
        (nn.optim.SGD(layer.parameters()), "zero_grad", r"step\(grads\)"),
    ]:
        with pytest.raises(AttributeError, match=f"no attribute '{name}'.*{advice}"):
            getattr(owner, name)
    layer.add_module("half", nn.ReLU())
    assert isinstance(layer.half, nn.ReLU)


@pytest.mark.parametrize(
    "replace",
    [
        lambda net: net.__setitem__(0, nn.Linear(2, 2)),
        lambda net: net.__setitem__(2, nn.Tanh()),
        lambda net: setattr(net[0], "weight", nn.Parameter(cb.ones((2, 2)))),
        lambda net: setattr(net[0], "bias", nn.Parameter(cb.ones(2))),
        lambda net: setattr(net[1], "running_mean", cb.ones(2)),
    ],
    ids=["a layer", "one with no weights", "a parameter", "one that was None", "a buffer"],
)
def test_a_replay_follows_what_is_assigned_to_a_module(replace, cpu):
    net, other = nn.Sequential(nn.Linear(2, 2, bias=False), nn.BatchNorm1d(2), nn.Identity()).eval(), nn.Linear(2, 2)
    fast, unrelated, x = cb.jit(net), cb.jit(other), cb.tensor([[30.0, 50.0]])
    before, plan = fast(x).tolist(), (unrelated(x), unrelated.plan)[1]
    replace(net)
    assert fast(x).tolist() == net(x).tolist() != before
    unrelated(x)
    assert unrelated.plan is plan


def test_two_weights_are_never_saved_under_one_name(cpu):
    net = nn.Module()
    net.heads = {1: nn.Linear(1, 1), "1": nn.Linear(1, 1)}
    with pytest.raises(ArgumentError, match=r"both be saved as `heads\.1\.weight`"):
        net.state_dict()


def test_unflatten_works_out_a_size_in_an_empty_batch(cpu):
    assert nn.Unflatten(1, (-1, 2))(cb.ones((0, 6))).shape == (0, 3, 2)

"""Forward hooks run as PyTorch's do, and plans follow them."""

import contextlib

import numpy as np
import pytest

import cubepy as cb
from cubepy import nn
from cubepy.nn.replaying import Replayed
from tests.nn.twins import require_same, twins


def test_order_arguments_and_gradients(cpu, torch, rng):
    def build(n):
        net = n.Sequential(n.Linear(3, 4), n.Tanh())
        net[0].register_forward_pre_hook(lambda module, args: args[0] + 1)
        net[0].register_forward_pre_hook(lambda module, args: (args[0] * 3,), prepend=True)
        net[0].register_forward_pre_hook(lambda module, args, kwargs: ((), {"input": -args[0]}), with_kwargs=True)
        net[0].register_forward_hook(lambda module, args, kwargs, y: y * kwargs["input"].sum(), with_kwargs=True)
        net[0].register_forward_hook(lambda module, args, y: y - module.bias * 2, prepend=True)
        net[1].register_forward_hook(lambda module, args, y: None)
        net[1].register_forward_hook(lambda module, args, y: y * 0).remove()
        return net

    require_same(torch, *twins(torch, build), rng.standard_normal((2, 3)) / 9)


def test_always_call(cpu, torch):
    def seen(n, x):
        layer, log = n.Linear(3, 4), []
        layer.register_forward_hook(lambda *_: log.append("plain"))
        layer.register_forward_hook(lambda module, args, y: log.append(y is None), always_call=True)
        for width in (3, 2):
            with contextlib.suppress(ValueError, RuntimeError):
                layer(x[:, :width])
        return log

    assert seen(nn, cb.ones((1, 3))) == seen(torch.nn, torch.ones(1, 3)) == ["plain", False, True]


class Twice(nn.Module):
    def forward(self, x):
        return x * 2


@pytest.mark.parametrize("make", [Twice, nn.ReLU])
@pytest.mark.parametrize("replayed", [cb.jit, lambda net: Replayed(net, True, "")], ids=["jit", "unasked"])
def test_plans_follow_hooks_and_what_they_read(make, replayed, gpu):
    net, x, shift = nn.Sequential(make()), np.ones((1, 1), np.float32), [1.0]
    fast, times = replayed(net), 2 if make is Twice else 1

    def value():
        return {fast(cb.tensor(x)).item() for _ in range(3)}

    assert value() == {times}
    with net[0].register_forward_hook(lambda module, args, y: y + shift[0]):
        assert value() == {times + 1}
        shift[0] = 5.0
        assert value() == {times + 5}
        with net.register_forward_pre_hook(lambda module, args: args[0] * 10):
            assert value() == {10 * times + 5}
        assert value() == {times + 5}
    assert value() == {times}


def test_a_bundle_holds_what_hooks_compute(gpu, tmp_path):
    net, x = nn.Sequential(Twice()), np.ones((1, 2), np.float32)
    net[0].register_forward_hook(lambda module, args, y: y + args[0])
    cb.deploy.export(net, (x,), tmp_path / "net.cube")
    assert cb.deploy.load(tmp_path / "net.cube")(x).tolist() == [[3, 3]]

"""Random networks with random dims give what their plain calls give."""

import pytest

import cubepy as cb
from tests.tensors.jit.networks import network
from tests.tensors.jit.variable import assert_same


def seeds(count, in_ci):
    return [k if k in in_ci else pytest.param(k, marks=pytest.mark.exhaustive) for k in range(count)]


def check_network(seed):
    net = network(seed)
    fast = cb.jit(net.function, dynamic_shapes=net.dynamic_shapes)
    for sizes in net.sizes():
        inputs = net.inputs(sizes)
        assert_same(fast(*inputs), net.function(*map(cb.tensor, inputs)))
    guards = [
        (each._symbols.show(x), line) for _, each in fast._executables for x, line in each._symbols.guards.items()
    ]
    assert len(fast._executables) <= 1 + ("branch" in net.steps), (net.steps, guards)
    assert "branch" in net.steps or not guards, (net.steps, guards)


@pytest.mark.parametrize("seed", seeds(300, range(30)))
def test_in_numpy(cpu, seed):
    check_network(seed)


@pytest.mark.parametrize("seed", seeds(40, [20]))
def test_on_each_device(library_device, seed):
    check_network(seed)

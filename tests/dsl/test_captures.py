"""Globals and closure variables are constants, and a launch sees whichever were rebound since the last."""

import enum
import math
import types
from dataclasses import dataclass

import numpy as np
import pytest

import cubepy as cb
from cubepy.runtime.launch import kernel as kernels
from tests.dsl import modules

_FILE = """\
from dataclasses import dataclass
import cubepy as cb

GAIN = 2

@cb.func
def inner(v):
    return v * GAIN

@cb.func
def outer(v):
    return inner(v) + 1

class Settings:
    OFFSET = 10

@dataclass(frozen=True)
class Box:
    side: int
    DEPTH = 1

    @property
    def volume(self):
        return self.side * self.DEPTH * GAIN

    @classmethod
    @cb.func
    def unit(cls):
        return cls(cls.DEPTH + EXTRA)

EXTRA = 0

@cb.kernel
def kernel(out, box):
    out[0] = outer(3) + Settings.OFFSET + abs(-box.volume) + box.unit().side
"""


def result_of(kernel, *arguments):
    """What the device stores, which must be what CPython does."""
    found, expected = np.zeros(1, np.float32), np.zeros(1, np.float32)
    kernel.forall(1)(found, *arguments)
    kernel.__wrapped__(expected, *arguments)
    assert found.tobytes() == expected.tobytes(), (found, expected)
    return found[0]


def test_each_kind_of_rebinding_is_seen(device, tmp_path):
    module = modules.load(tmp_path / "settings.py", _FILE)
    box = module.Box(5)
    changes = [
        (module, "GAIN", 3),
        (module, "GAIN", 0.5),
        (module.Settings, "OFFSET", 20),
        (module, "Settings", types.new_class("Settings", exec_body=lambda names: names.update(OFFSET=300))),
        (module.Box, "DEPTH", 4),
        (module, "EXTRA", 100),
        (module, "inner", cb.func(lambda v: v * v)),
        (module, "abs", cb.func(lambda v: v)),
        (module.Box, "volume", property(lambda box: box.side)),
    ]
    results = [result_of(module.kernel, box)]
    for owner, name, value in changes:
        setattr(owner, name, value)
        results.append(result_of(module.kernel, box))
    assert len(set(results)) == len(results)


def test_a_closure_variable_and_an_attribute_of_a_module(device):
    scale, settings = 2, types.ModuleType("settings")
    settings.bias = 1

    @cb.kernel
    def kernel(out):
        out[0] = 7 * scale + settings.bias

    assert result_of(kernel) == 15
    scale = -1
    assert result_of(kernel) == -6
    settings.bias = 0.5
    assert result_of(kernel) == -6.5


def test_kernels_from_one_factory_keep_their_own_values(device):
    def make(step, function):
        @cb.kernel
        def kernel(out):
            out[0] = function(step)

        return kernel

    made = [make(2.5, math.floor), make(2.5, math.ceil), make(4.5, math.ceil)]
    assert [result_of(kernel) for kernel in made] == [2, 3, 5]


def test_values_that_python_calls_equal_are_told_apart(cpu):
    @cb.kernel
    def kernel(out):
        out[0] = math.copysign(1, value[0])

    @cb.kernel
    def with_const(out, value: cb.Const):
        out[0] = value * 1.0

    for zero in (0.0, -0.0, 0, False):
        value = (zero,)
        assert result_of(kernel) == math.copysign(1, zero)
        assert math.copysign(1, result_of(with_const, zero)) == math.copysign(1, zero)


def test_a_rebinding_does_not_reach_a_launch_already_made(device):
    @cb.kernel
    def kernel(out, at):
        out[at] = value

    out = cb.zeros(3)
    for at, value in enumerate((5, 6, 5)):  # noqa: B007
        kernel.forall(1)(out, at)
    assert out.numpy().tolist() == [5, 6, 5]


def test_only_a_new_value_compiles_again(cpu, monkeypatch):
    compiled, specialise = [], kernels.Specialisation
    monkeypatch.setattr(kernels, "Specialisation", lambda *given: compiled.append(1) or specialise(*given))

    @cb.kernel
    def kernel(out):
        out[0] = sizes[1]

    for size in (1000, 1000, 2000, 1000):
        sizes = (0, size)
        assert result_of(kernel) == size
    assert len(compiled) == 2


def test_a_name_may_be_defined_after_the_kernel_or_after_a_failed_launch(cpu):
    @cb.kernel
    def kernel(out):
        out[0] = late

    with pytest.raises(cb.CompileError, match="`late` is not defined"):
        result_of(kernel)
    late = 4
    assert result_of(kernel) == 4
    late = [4]
    with pytest.raises(cb.CompileError, match="`late` is a list"):
        result_of(kernel)


class Edge(enum.Enum):
    CLAMP = "clamp"
    WRAP = "wrap"


@dataclass(frozen=True)
class Options:
    edge: Edge
    name: str
    taps: tuple
    dtype: object = cb.i32


def test_a_branch_on_a_constant_vanishes(device):
    @cb.kernel
    def kernel(out):
        if options.edge is Edge.CLAMP:
            out[0] = [not_defined]  # noqa: F821
        elif options.name == "sum" and options.dtype == cb.i32:
            out[0] = sum(options.taps)
        else:
            out[0] = len(options.taps)

    for name, expected in (("sum", 7), ("count", 2)):
        options = Options(Edge.WRAP, name, (3, np.int8(4)))
        assert result_of(kernel) == expected


@pytest.mark.parametrize("value", [(1, [2]), Options(Edge.WRAP, "", ({},)), (np.zeros(1),), bytearray(1)], ids=repr)
def test_something_mutable_is_refused_at_any_depth(cpu, value):
    @cb.kernel
    def kernel(out):
        out[0] = value is None

    with pytest.raises(cb.CompileError, match="could change after the kernel is compiled"):
        result_of(kernel)


class Level(enum.IntEnum):
    HIGH = 4


class Access(enum.IntFlag):
    READ = 1
    WRITE = 2


class Saturating(int):
    def __add__(self, other):
        return min(int(self) + other, 255)


def test_subclasses_of_numbers_are_numbers_unless_they_redefine_an_operator(cpu):
    @cb.kernel
    def kernel(out):
        out[0] = value + 10 + Level.HIGH.value + Access.WRITE.value

    for value in (4, Level.HIGH, type("Metres", (float,), {})(4)):  # noqa: B007
        assert result_of(kernel) == 20
    for value in (Saturating(4), Access.READ):
        with pytest.raises(cb.CompileError, match=f"`value` is of the class {type(value).__name__}, which has its own"):
            result_of(kernel)

"""Each case breaks the SPIR-V or WGSL emitter in one way, and names tests of the shared suite that must then fail.

The broken shaders are valid, so it is each device's results that give them away. The Metal rig has its own cases.
"""

import re

import numpy as np
import pytest

import cubepy as cb
from cubepy.backends import wgsl
from cubepy.backends.spirv import emitter, interface, spec
from cubepy.dsl.ir import Op, Space
from tests import rigs
from tests.dsl import test_dtypes, test_planes, test_shared_memory


def sharing(device, rng):
    """Three tests, since on a real GPU any one race may happen to come out right."""
    test_shared_memory.test_units_exchange_values_of_every_dtype(device, rng, cb.f32)
    test_shared_memory.test_a_tile_with_two_axes_transposes_a_matrix(device, rng)
    test_shared_memory.test_each_call_of_a_helper_has_its_own_array(device, rng)


def operators(device, rng):
    test_dtypes.test_integer_operators_wrap_floor_and_mask(device, cb.i32, rng)


def edit_wgsl(pattern, replacement):
    def plant(monkeypatch):
        emit = wgsl.emit
        monkeypatch.setattr(wgsl, "emit", lambda *job: re.sub(pattern, replacement, emit(*job).decode()).encode())

    return plant


def drop_barriers(monkeypatch):
    monkeypatch.setattr(emitter._Emitter, "barrier", lambda self, orders_buffers: 0)


def make_shared_arrays_private(monkeypatch):
    monkeypatch.setitem(interface._STORAGE, Space.SHARED, spec.StorageClass.Function)


def swap_subtractions(monkeypatch):
    write = emitter._Emitter.instruction
    monkeypatch.setattr(
        emitter._Emitter, "instruction", lambda self, i, args: write(self, i, args[::-1] if i.op is Op.SUB else args)
    )


# The tests that must fail, and how to plant the fault in each language.
BREAKAGES = {
    "dropped barrier": (sharing, {"spirv": drop_barriers, "wgsl": edit_wgsl(r"\w+Barrier\(\);", "")}),
    "wrong address space": (
        sharing,
        {"spirv": make_shared_arrays_private, "wgsl": edit_wgsl("var<workgroup>", "var<private>")},
    ),
    "swapped operands": (
        operators,
        {"spirv": swap_subtractions, "wgsl": edit_wgsl(r"(?<== )([a-z]\w*) - ([a-z]\w*);", r"\2 - \1;")},
    ),
}


@pytest.fixture(autouse=True)
def empty_cache(monkeypatch, tmp_path):
    monkeypatch.setenv("CUBEPY_CACHE_DIR", str(tmp_path / "cache"))


@pytest.mark.parametrize("name", [name for name in rigs.GPU_DEVICES if not name.startswith("metal")])
@pytest.mark.parametrize("breakage", BREAKAGES)
def test_the_suite_notices(name, breakage, monkeypatch):
    tests, planters = BREAKAGES[breakage]
    with rigs.without_programs(rigs.open_device(name)) as device:
        planters[device._queue.driver.target.language](monkeypatch)
        with pytest.raises(AssertionError, match=r"Arrays are not equal|\d+ wrong"):
            tests(device, np.random.default_rng(0))


def ballot(device, rng):
    test_planes.test_a_ballot_has_one_bit_per_lane(device=device, rng=rng, units=128)


@pytest.mark.parametrize("name", ["chromium"])
@pytest.mark.parametrize(
    ("plant", "tests", "refusal"),
    [
        (edit_wgsl("enable subgroups;", ""), ballot, "subgroups"),
        (edit_wgsl(r"workgroupBarrier\(\);", r"if (local_invocation_index < 9) { \g<0> }"), sharing, "uniform control"),
        (edit_wgsl("return;", "return; return;"), sharing, "warning: code is unreachable"),
    ],
    ids=["undeclared extension", "divergent barrier", "warning"],
)
def test_the_browser_refuses_what_wgpu_lets_through(name, plant, tests, refusal, monkeypatch):
    with rigs.without_programs(rigs.open_device(name)) as device:
        plant(monkeypatch)
        with pytest.raises(cb.DeviceError, match=refusal):
            tests(device, np.random.default_rng(0))

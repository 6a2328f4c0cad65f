"""`emit` needs no GPU, gives the same shader in every process, and asks only for what the kernel uses."""

import dataclasses
import re
import struct

import numpy as np
import pytest

import cubepy as cb
from cubepy.backends.spirv.spec import VERSION_1_3, Capability, ExecutionMode, Opcode
from cubepy.runtime.launch.kernel import EMIT_TARGETS
from tests import rigs
from tests.backends import samples


@pytest.fixture(scope="module")
def digests():
    return samples.digests(EMIT_TARGETS)


@pytest.mark.parametrize("hash_seed", [1, 2])
def test_another_process_emits_the_same(digests, hash_seed, tmp_path):
    """It has other string hashes and addresses, no driver, and compiles the kernels in another order."""
    result = rigs.run_python(
        "-m", samples.__name__, *EMIT_TARGETS, PYTHONHASHSEED=hash_seed, VK_ICD_FILENAMES=tmp_path / "none.json"
    )
    assert result.returncode == 0, result.stderr
    assert result.stdout.splitlines() == digests


def test_the_current_device_changes_nothing(digests, device):
    assert set(samples.digests(EMIT_TARGETS, ["f16", "float atomics", "plane sum"])) < set(digests)


@pytest.mark.parametrize("target", EMIT_TARGETS)
def test_sizes_and_scalars_change_nothing(target):
    other = samples.scale.forall(10**6).emit(target, -7.0, samples.array(cb.f32, 3))
    assert other == samples.emit("f32", target)


def requirements(code):
    """The version, capabilities and extensions of a SPIR-V module."""
    words = struct.unpack(f"<{len(code) // 4}I", code)
    at, found = 5, set()
    while at < len(words):
        length, opcode = divmod(words[at], 1 << 16)
        if opcode == Opcode.Capability:
            found.add(Capability(words[at + 1]).name)
        elif opcode == Opcode.Extension:
            found.add(code[4 * at + 4 : 4 * (at + length)].rstrip(b"\0").decode())
        at += length
    return words[1], found


HALVES = {"Float16", "StorageBuffer16BitAccess"}
BEYOND_SHADER = {
    "f16": HALVES,
    "live f64": {"Float64"},
    "plane position": {"GroupNonUniform"},
    "plane sum": {"GroupNonUniformArithmetic"},
    "plane vote": {"GroupNonUniformVote"},
    "plane shuffle": {"GroupNonUniform", "GroupNonUniformShuffle"},
    "plane ballot": {"GroupNonUniformBallot"},
    "fragments": HALVES
    | {"CooperativeMatrixKHR", "SPV_KHR_cooperative_matrix", "VulkanMemoryModel", "SPV_KHR_vulkan_memory_model"},
}


@pytest.mark.parametrize("name", samples.SAMPLES)
def test_spirv_is_for_vulkan_1_1_with_only_the_capabilities_used(name):
    assert requirements(samples.emit(name, "spirv")) == (VERSION_1_3, {"Shader", *BEYOND_SHADER.get(name, ())})


@pytest.mark.parametrize("name", [name for name in samples.SAMPLES if name != "fragments"])
def test_wgsl_goes_beyond_the_core_only_where_the_kernel_does(name):
    code = samples.emit(name, "wgsl")
    assert ("enable f16;" in code) == (name == "f16")
    assert ("subgroup" in code) == name.startswith("plane")
    assert ("enable subgroups;" in code) == name.startswith("plane")
    assert bool(re.search(r"\b[fiu]64\b", code)) == (name == "live f64")


def test_wgsl_refuses_fragments_by_name():
    with pytest.raises(cb.DeviceError, match="needs matrix fragments, which wgsl lacks"):
        samples.emit("fragments", "wgsl")


@cb.kernel
def divided(x: cb.Array[cb.f32], out: cb.Array[cb.f16]) -> None:
    out[cb.index()] = cb.f16(1 / x[cb.index()])


@pytest.mark.parametrize(("is_slow", "widths"), [(False, {16, 32}), (True, {16})])
def test_f32_has_no_rounding_mode_where_that_is_slow(monkeypatch, is_slow, widths):
    target = dataclasses.replace(EMIT_TARGETS["spirv"], strict_floats=True, has_slow_rounding_mode=is_slow)
    monkeypatch.setitem(EMIT_TARGETS, "spirv", target)
    words = np.frombuffer(divided.forall(4).emit("spirv", np.ones(4, np.float32), np.ones(4, np.float16)), np.uint32)
    modes = [tuple(words[k + 2 : k + 4]) for k in np.flatnonzero(words == 4 << 16 | Opcode.ExecutionMode)]
    assert {width for mode, width in modes if mode == ExecutionMode.RoundingModeRTE} == widths
    assert {width for mode, width in modes if mode == ExecutionMode.SignedZeroInfNanPreserve} == {16, 32}

"""The rig runs MSL that this project did not write: what spirv-cross makes of our SPIR-V.

The rig and the emitter could share a misreading of MSL, and spirv-cross is what MoltenVK runs on Apple's hardware.
The cases have no signed overflow and no ballot: spirv-cross leaves both undefined, and the rig holds it to that.
"""

import dataclasses
import shutil
import struct
import subprocess

import pytest

import cubepy as cb
from cubepy.backends.spirv.spec import Decoration, Opcode, StorageClass
from tests import metal_rig, rigs
from tests.dsl import test_atomics, test_planes, test_shared_memory, test_vectors
from tests.kernels import test_matmul, test_reductions
from tests.metal_rig import framework


def with_scalars_at(code, slot):
    """Gives the push constants a binding, or spirv-cross would put them in the first buffer's slot."""
    words, at, starts = list(struct.unpack(f"<{len(code) // 4}I", code)), 5, []
    while at < len(words):
        starts.append((words[at] & 0xFFFF, at))
        at += words[at] >> 16
    first = next(at for opcode, at in starts if opcode == Opcode.Decorate)
    blocks = [
        words[at + 2] for op, at in starts if op == Opcode.Variable and words[at + 3] == StorageClass.PushConstant
    ]
    for block in blocks:
        words[first:first] = [4 << 16 | Opcode.Decorate, block, Decoration.Binding, slot]
    return struct.pack(f"<{len(words)}I", *words)


@pytest.fixture
def crossed(monkeypatch):
    """A `metal` device whose kernels go through SPIR-V."""
    if shutil.which("spirv-cross") is None:
        rigs.lacking("the MSL rig against spirv-cross", "install spirv-cross")
    device, translated = metal_rig.open_device(), []
    driver, compile_text = device._queue.driver, device._queue.driver.compile

    def compile_spirv(shader, saved):
        command = ["spirv-cross", "-", "--msl", "--msl-version", "30000", "--msl-decoration-binding"]
        code = with_scalars_at(shader.code, len(shader.bindings))
        translated.append(subprocess.run(command, input=code, capture_output=True, check=True).stdout)
        return compile_text(dataclasses.replace(shader, name="main0", code=translated[-1]), saved)

    # Debian's spirv-cross is older than cooperative matrices and float atomics.
    driver.target = dataclasses.replace(driver.target, language="spirv", features=("f16", "i64", "planes"))
    driver.limits = dataclasses.replace(driver.limits, fragments=())
    device._queue.target, device._queue.limits = driver.target, driver.limits
    monkeypatch.setattr(driver, "compile", compile_spirv)
    # Its output does not state the cube's size, and the stand-in would then allow only a small one.
    monkeypatch.setattr(framework.MTLComputePipelineState, "maxTotalThreadsPerThreadgroup", lambda _: 1024)
    with device:
        yield device
        device.sync()
    assert translated


CASES = {
    "shared halves": lambda *given: test_shared_memory.test_units_exchange_values_of_every_dtype(*given, cb.f16),
    "shared longs": lambda *given: test_shared_memory.test_units_exchange_values_of_every_dtype(*given, cb.i64),
    "barriers in a loop": test_shared_memory.test_each_call_of_a_helper_has_its_own_array,
    "two axes": test_shared_memory.test_a_tile_with_two_axes_transposes_a_matrix,
    "atomics": lambda *given: test_atomics.test_rivals_act_as_if_they_took_turns(*given, cb.u32, True),
    "float atomics": lambda *given: test_atomics.test_rivals_act_as_if_they_took_turns(*given, cb.f32, False),
    "vectors and math": test_vectors.test_arithmetic_comparisons_and_math_go_lane_by_lane,
    "scans": lambda device, rng: test_planes.test_reductions_and_scans_cover_the_lanes_that_reach_them(
        device=device, rng=rng, dtype=cb.f32, units=77
    ),
    "shuffles": lambda *given: test_planes.test_shuffles_read_the_lane_that_they_name(*given, cb.f32, 128),
    "matmul": lambda *given: test_matmul.test_transposed_batches(*given, cb.f32, (False, True)),
    "argmax": lambda *given: test_reductions.test_floats(*given, "argmax", 1),
}


@pytest.mark.parametrize("case", CASES)
def test_the_suite_passes_on_its_output(crossed, rng, case):
    CASES[case](crossed, rng)

"""Shaders that cubepy did not write, launched on tensors. The SPIR-V comes from glslang."""

import shutil
import subprocess

import numpy as np
import pytest

import cubepy as cb
from tests import rigs

WGSL = """
/* A /* nested */ comment: @group(0) @binding(7) var<storage> ghost: array<f32>; */
struct Scalars { scale: f32, shift: i32, }  // @compute fn unused /*
@binding(1) @group(0) var<storage, read_write> out: array<f32>;
@group(0) @binding(0u)
var<storage> x : array< f32 >;
@group(0) @binding(2) var<uniform> scalars: Scalars;

@workgroup_size(4, 2) @compute
fn affine(@builtin(global_invocation_id) id: vec3u, @builtin(num_workgroups) grid: vec3u) {
    let i = id.y * grid.x * 4u + id.x;
    if (i < arrayLength(&out)) {
        out[i] += scalars.scale * x[arrayLength(&x) - 1u - i] + f32(scalars.shift);
    }
}
"""
GLSL = """#version 450
layout(local_size_x = 4, local_size_y = 2) in;
layout(binding = 0) readonly buffer X { float x[]; };
layout(binding = 1) buffer Out { float result[]; };
layout(push_constant) uniform Scalars { float scale; int shift; };
void main() {
    uint i = gl_GlobalInvocationID.y * gl_NumWorkGroups.x * 4 + gl_GlobalInvocationID.x;
    if (i < result.length()) result[i] += scale * x[x.length() - 1 - i] + shift;
}
"""


@pytest.fixture
def glslang(tmp_path):
    if shutil.which("glslang") is None:
        rigs.lacking("raw SPIR-V from glslang", rigs.GET_TOOLS)

    def compile_(source, version="vulkan1.1"):
        (tmp_path / "kernel.comp").write_text(source)
        command = ["glslang", "--target-env", version, "-e", "affine", "--source-entrypoint", "main", "kernel.comp"]
        subprocess.run(command, cwd=tmp_path, check=True, capture_output=True)
        return (tmp_path / "comp.spv").read_bytes()

    return compile_


@pytest.fixture(params=["wgpu", "vulkan", "vulkan-bare"])
def affine(request):
    """The one kernel, in the language of the current device."""
    with rigs.open_device(request.param):
        if request.param == "wgpu":
            yield cb.raw_kernel(WGSL)
        else:  # the two versions declare buffers differently
            yield cb.raw_kernel(request.getfixturevalue("glslang")(GLSL, f"vulkan1.{int(request.param == 'vulkan')}"))


def test_it_sees_each_arrays_own_length_and_the_whole_grid(affine, rng):
    values = rng.integers(0, 100, 45).astype(np.float32)
    out = cb.ones(45)
    affine[2, 3](cb.tensor(values) + 1, out, 2, -3)
    np.testing.assert_array_equal((out * 2).numpy(), 2 * (1 + 2 * (values[::-1] + 1) - 3))


def test_tensors_keep_their_value_semantics(affine):
    x = cb.tensor([1.0, 2.0, 3.0])
    earlier = x.copy()
    affine[1](x, x, 10.0, 0)
    assert (x.tolist(), earlier.tolist()) == ([31, 22, 13], [1, 2, 3])


def test_numpy_arrays_are_written_back(affine):
    out = np.zeros(6, np.float32)
    affine[1](np.arange(3.0), out[::2], 1.0, 1)
    affine[0](np.arange(3.0), out[::2], 1.0, 1)
    assert out.tolist() == [3, 0, 2, 0, 1, 0]


@pytest.mark.parametrize(
    ("launch", "message"),
    [
        (lambda k, x: k[1](x, x.copy()), "takes 2 arrays and then scale, shift, and got 2 arguments"),
        (lambda k, x: k[1](x, x.copy(), 1.0, 0.5), "`shift` of kernel `affine` must be a number of type i32"),
        (lambda k, x: k[1](x.astype(int), x, 1.0, 0), "binding 0 of kernel `affine` holds f32, not i32"),
        (lambda k, x: k[1](x[:0], x, 1.0, 0), "binding 0 of kernel `affine` is an empty array"),
        (lambda k, x: k[1]([1.0], x, 1.0, 0), "binding 0 of kernel `affine` must be a tensor"),
        (lambda k, x: k[65_536], "1 to 3 integers from 0 to 65,535"),
        (lambda k, x: k[(1, 1), 64], "The shader itself sets the cube size"),
        (lambda k, x: k(x), "needs a launch size"),
    ],
)
def test_wrong_launches(affine, launch, message):
    x = cb.ones(3)
    with pytest.raises(cb.LaunchError, match=message):
        launch(affine, x)
    assert x.tolist() == [1, 1, 1]


@pytest.mark.parametrize("kind", ["wgpu", "vulkan"])
def test_wide_elements_and_triples_are_not_misread(kind, request):
    def with_input(wgsl, glsl):
        if kind == "wgpu":
            source = WGSL.replace("array< f32 >", f"array<{wgsl}>").replace("- 1u - i]", "- 1u - i])")
            return cb.raw_kernel(source.replace("* x[", "* f32(x["))
        source = GLSL.replace("float x[]", f"{glsl} x[]").replace("- 1 - i]", "- 1 - i])")
        return cb.raw_kernel(request.getfixturevalue("glslang")(source.replace("* x[", "* float(x[")))

    with rigs.open_device(kind) as device:
        out = cb.zeros(3)
        with pytest.raises(cb.LaunchError, match="binding 0 of kernel `affine` must be an array of f64"):
            with_input("f64", "double")[1](cb.ones(3), out, 1.0, 0)
        if "f64" in device.features:
            with_input("f64", "double")[1](np.array([1.0, 2.0, 3.0]), out, 1.0, 0)
            assert out.tolist() == [3, 2, 1]
        source = WGSL.replace("array< f32 >", "array<vec3f>").replace("- 1u - i]", "- 1u - i].x")
        triples = cb.raw_kernel(source) if kind == "wgpu" else with_input(None, "vec3")
        with pytest.raises(cb.LaunchError, match="Pad the last axis to 4"):
            triples[1](cb.ones((4, 3)), out, 1.0, 0)


def test_the_wrong_kind_of_device(cpu):
    with pytest.raises(cb.DeviceError, match=r'raw wgsl, which needs cb.device\("wgpu"\)'):
        cb.raw_kernel(WGSL)[1](cb.ones(1), cb.ones(1), 1.0, 0)


def test_wgsl_that_wgpu_refuses_leaves_the_device_usable():
    with rigs.open_device("wgpu"):
        x = cb.ones(2) * 2
        with pytest.raises(cb.DeviceError, match="missing_name"):
            cb.raw_kernel(WGSL.replace("scalars.scale", "missing_name"))[1](x, cb.ones(2), 1.0, 0)
        assert x.tolist() == [2, 2]


def test_choosing_an_entry_point():
    both = WGSL + "@compute @workgroup_size(1) fn clear() { out[0] = -1.0; }"
    with pytest.raises(cb.CompileError, match=r"several entry points. Pass entry_point= one of 'affine', 'clear'"):
        cb.raw_kernel(both)
    with rigs.open_device("wgpu"):
        out = cb.ones(2)
        cb.raw_kernel("\ufeff" + both.replace("\n", "\r\n"), entry_point="clear")[1](cb.ones(2), out, 0.0, 0)
        assert out.tolist() == [-1, 1]


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("@compute\n", "\n", "no compute entry point"),
        ("@binding(1)", "@binding(3)", "bindings 0, 1, 2 and so on. This has 0, 3"),
        ("@binding(1) @group(0)", "@binding(1) @group(1)", r"`out` must be a buffer in @group\(0\)"),
        ("@binding(2)", "@binding(5)", r"at @binding\(2\)"),
        ("shift: i32", "shift: vec2<i32>", "one struct of f32, i32 and u32"),
        ("shift: i32", "@align(16) shift: i32", "one struct of f32, i32 and u32"),
    ],
)
def test_wgsl_with_another_interface(old, new, message):
    with pytest.raises(cb.CompileError, match=message):
        cb.raw_kernel(WGSL.replace(old, new))


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("binding = 1", "set = 1, binding = 1", "binding 1 must be a storage buffer in set 0"),
        ("push_constant", "binding = 2", "binding 2 must be a storage buffer in set 0. Scalars go in push constants"),
        ("int shift;", "layout(offset = 16) int shift;", "member 1 of the push constants"),
    ],
)
def test_spirv_with_another_interface(glslang, old, new, message):
    with pytest.raises(cb.CompileError, match=message):
        cb.raw_kernel(glslang(GLSL.replace(old, new)))


def test_bytes_that_are_not_whole_spirv(glslang):
    code = glslang(GLSL)
    for length in range(4, len(code), 7):
        with pytest.raises(cb.CompileError, match="truncated or damaged"):
            cb.raw_kernel(code[:length])
    with pytest.raises(cb.CompileError, match="not SPIR-V"):
        cb.raw_kernel(WGSL.encode())
    with pytest.raises(cb.CompileError, match=r"Compile it for Vulkan 1\.1"):
        cb.raw_kernel(glslang(GLSL, "vulkan1.3"))


def test_spirv_beyond_the_device_is_refused(glslang):
    rigs.open_device("vulkan")
    with cb.device("vulkan", profile="portable"):
        arguments = cb.ones(1), cb.ones(1), 1.0, 0
        with pytest.raises(cb.DeviceError, match="needs 64-bit floats"):
            cb.raw_kernel(glslang(GLSL.replace("+ shift", "+ float(double(x[0]) / shift)")))[1](*arguments)
        with pytest.raises(cb.LaunchError, match="256 units in a cube"):
            cb.raw_kernel(glslang(GLSL.replace("size_y = 2", "size_y = 64")))[1](*arguments)


def test_planes_are_asked_to_be_full_only_if_they_divide_the_cubes_width(vulkan, glslang, monkeypatch):
    size, pipelines, stages = vulkan.limits.plane_size, vulkan._queue.driver._pipelines, []
    real = pipelines._stage
    monkeypatch.setattr(pipelines, "_stage", lambda *given: stages.append(real(*given)) or stages[-1])
    for width, height in ((size, 2), (size // 2, 4)):
        source = f"""#version 450
            #extension GL_KHR_shader_subgroup_arithmetic : require
            layout(local_size_x = {width}, local_size_y = {height}) in;
            layout(binding = 0) buffer Out {{ int total[]; }};
            void main() {{ int lanes = subgroupAdd(1); if (subgroupElect()) atomicAdd(total[0], lanes); }}"""
        total = cb.tensor([0], device=vulkan)
        cb.raw_kernel(glslang(source))[1](total)
        assert total.item() == 2 * size
    assert [bool(stage.flags) for stage in stages] == [vulkan._queue.driver._physical.fills_planes, False]

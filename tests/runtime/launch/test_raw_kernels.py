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


def test_it_takes_variable_sizes(affine):
    def function(x):
        out = cb.ones_like(x)
        affine[x.size // 8](x, out, x.size, -x.size)
        return out

    fast = cb.jit(function, dynamic_shapes={"x": {0: cb.Dim("n", max=99)}})
    for n in (20, 1, 99, 21):
        x, expected = np.arange(n, dtype=np.float32), np.ones(n)
        expected[: n // 8 * 8] += (n * x[::-1] - n)[: n // 8 * 8]
        np.testing.assert_array_equal(fast(x).numpy(), expected)
    assert len(fast._executables) == 1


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
    with pytest.raises(TypeError, match="entry_point is a function's name, not a list"):
        cb.raw_kernel(both, entry_point=["clear"])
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


def glsl(declarations, body, size="local_size_x = 8"):
    extensions = (
        "KHR_shader_subgroup_arithmetic KHR_shader_subgroup_vote EXT_shader_explicit_arithmetic_types_int64 "
        "EXT_shader_explicit_arithmetic_types_float16 EXT_shader_subgroup_extended_types_int64 "
        "EXT_shader_subgroup_extended_types_float16 EXT_shader_atomic_float KHR_cooperative_matrix "
        "KHR_memory_scope_semantics"
    )
    enabled = "".join(f"#extension GL_{name} : enable\n" for name in extensions.split())
    buffer = "layout(binding = 0) buffer X { float x[]; };"
    return f"#version 450\n{enabled}layout({size}) in; {buffer} {declarations} void main() {{ {body} }}"


# The bytes are worked out by hand, from the layout rules of each specification.
SHARED_GLSL = {
    "shared float s[20000];": 80_000,
    "shared vec3 s[5000];": 80_000,
    "shared mat3 s[50][40];": 96_000,
    "struct P { bool on; vec2 at; float mass; }; shared P s[4000];": 96_000,
    "layout(constant_id = 0) const int N = 300; shared float s[(N + 1) * N / 2];": 180_600,
    "layout(local_size_y_id = 1) in; shared float s[gl_WorkGroupSize.x << 12];": 131_072,
}
SHARED_WGSL = {
    "var<workgroup> s: array<f32, 20000>;": 80_000,
    "alias T = vec3<f32>; var < workgroup > s : array<T, 0x1388u>;": 80_000,
    "var<workgroup> s: array<array<mat3x3f, 40>, 50>;": 96_000,
    "struct P { on: atomic<u32>, at: array<vec2f, 1>, mass: f32, } var<workgroup> s: array<P, 4000>;": 96_000,
    "override N: i32 = 300i; const M = (1u << 1); var<workgroup> s: array<f32, u32((N + 1) * N) / M>;": 180_600,
}


def wgsl(declarations, body="let p = &s;"):
    buffer = "@group(0) @binding(0) var<storage, read_write> x: array<f32>;"
    kernel = "@compute @workgroup_size(u32(1)) fn m() { touch(); x[0] = 2; }"
    return f"{buffer} fn touch() {{ {body} }} {declarations} {kernel}"


@pytest.mark.parametrize("declared", SHARED_GLSL)
def test_spirv_with_too_much_shared_memory(declared, glslang, vulkan):
    code = glslang(glsl(declared + " void touch() { s[int(x[0])] = s[0]; }", "touch();"))
    with pytest.raises(cb.LaunchError, match=f"needs {SHARED_GLSL[declared]:,} bytes of shared memory"):
        cb.raw_kernel(code)[1](cb.ones(1))


@pytest.mark.parametrize("declared", SHARED_WGSL)
def test_wgsl_with_too_much_shared_memory(declared):
    with rigs.open_device("wgpu"), pytest.raises(cb.LaunchError, match=f"needs {SHARED_WGSL[declared]:,} bytes of sh"):
        cb.raw_kernel(wgsl(declared))[1](cb.ones(1))


@pytest.mark.parametrize("kind", ["wgpu", "vulkan"])
def test_shared_memory_that_the_entry_point_does_not_reach_is_free(kind, request):
    if kind == "wgpu":
        code = wgsl("var<workgroup> s: array<f32, 20000>; fn idle() { if true { } s[0] = 1; }", "")
    else:
        code = request.getfixturevalue("glslang")(glsl("shared float s[20000];", "x[0] = 2;"))
    assert cb.raw_kernel(code)._shader.shared_bytes == 0


@pytest.mark.parametrize(
    ("size", "message"),
    [
        ("local_size_z = 9", "has 9 units along z, and .* allows 8"),
        ("local_size_y = 17", "has 17 units along y, and .* allows 16"),
        ("local_size_z = 9, local_size_z_id = 0", "has 9 units along z"),
    ],
)
def test_each_axis_of_a_cube_has_its_own_limit(size, message, glslang, vulkan, monkeypatch):
    driver = vulkan._queue.driver
    assert min(driver.raw_limits.cube) >= 64
    monkeypatch.setattr(driver, "raw_limits", driver.raw_limits._replace(cube=(128, 16, 8)))
    with pytest.raises(cb.LaunchError, match=message):
        cb.raw_kernel(glslang(glsl("", "x[0] = 2;", size)))[1](cb.ones(1))


EXTRAS = [
    ("plane operations on f16 or 64-bit", "x[0] = float(subgroupMax(int64_t(x[1]) << 40) >> 37);"),
    ("plane operations on f16 or 64-bit", "x[0] = subgroupAllEqual(f16vec2(x[1])) ? 8 : 0;"),
    ("atomics on f32 in shared memory", "s = 0; barrier(); atomicAdd(s, 1); barrier(); x[0] = s;"),
    ("atomics on f32 in buffers", "atomicExchange(x[0], 8);"),
]


@pytest.mark.parametrize(("extra", "body"), EXTRAS)
def test_what_no_capability_declares_is_turned_on_or_refused(extra, body, glslang, vulkan, monkeypatch):
    """The validation layer fails this test if a feature is used and off."""
    code, driver = glslang(glsl("shared float s;", body)), vulkan._queue.driver
    if rigs.STRICT or any(each.startswith(extra) for each in driver.raw_limits.extras):
        cb.raw_kernel(code)[1](x := cb.ones(2))
        assert x.tolist() == [8, 1]
    monkeypatch.setattr(driver, "raw_limits", driver.raw_limits._replace(extras=()))
    with pytest.raises(cb.DeviceError, match=f"{extra}|which .* lacks. `device.features`"):
        cb.raw_kernel(code)[1](cb.ones(2))


def test_raw_fragments_must_be_offered_and_fill_their_planes(glslang, vulkan):
    def launch(rows, columns, size):
        kind = f"coopmat<float, gl_ScopeSubgroup, {rows}, {columns}, gl_MatrixUseAccumulator>"
        body = f"coopMatStore({kind}(3), x, 0, {columns}, gl_CooperativeMatrixLayoutRowMajor);"
        cb.raw_kernel(glslang(glsl("\n#pragma use_vulkan_memory_model\n", body, size)))[1](
            x := cb.zeros(rows * columns)
        )
        return x.numpy()

    with rigs.needing(vulkan, "fragments"):
        plane = vulkan.limits.plane_size
        rows, columns, *_ = next((shape for shape in vulkan.limits.fragments if shape.total == "f32"), (8, 8))
        assert (launch(rows, columns, f"local_size_x = {plane}") == 3).all()
        with pytest.raises(cb.DeviceError, match="a fragment size that"):
            launch(24, 40, f"local_size_x = {plane}")
        with pytest.raises(cb.LaunchError, match=f"along x must be a multiple of {plane}, not 1"):
            launch(rows, columns, f"local_size_y = {plane}")

"""Tile kernels, against the same text in CPython over NumPy, and with the rest of cubepy."""

import math
import re
import textwrap

import numpy as np
import pytest

import cubepy as cb
from cubepy import Array, Const, f32
from cubepy.backends.cpu.encoding import decode
from cubepy.cli import main
from cubepy.dsl.ir import Loop, Op, Space, instructions, places, walk
from cubepy.dsl.passes.pipeline import lower_for_shaders
from cubepy.runtime.launch.kernel import EMIT_TARGETS
from examples import tiles
from tests import rigs
from tests.dsl import tile_programs


def source_of(body, parameters="x, out"):
    return f"@cb.kernel\ndef kernel({parameters}):\n    i = cb.index()\n" + textwrap.indent(
        textwrap.dedent(body), "    "
    )


def agree(body, grid=1, **arrays):
    source = source_of(body, ", ".join(arrays))
    expected = [array.copy() for array in arrays.values()]
    tile_programs.run_in_numpy(source, (grid,), *expected)
    tensors = [cb.tensor(array, dtype=array.dtype) for array in arrays.values()]
    tile_programs.compiled(source).tiles(grid)(*tensors)
    for found, wanted in zip(tensors, expected, strict=True):
        np.testing.assert_array_equal(found.numpy(), wanted)


def numbers(*shape, dtype=np.float32):
    return np.random.default_rng(shape).integers(0, 9, shape).astype(dtype)


@pytest.fixture
def watched(cpu):
    """`cpu`, with the race checker."""
    with cb.device("cpu", debug=True) as device:
        yield device


BODIES = {
    "an axis clipped to one broadcasts": "out[:4, :8] = x[:4, :8] + x[8:12, :8] * x[:4, 11:19]",
    "negative bounds": "out[-3:, i - 2 : i + 2] = 7\nout[0, :4] = x[1, -6:-2]",
    "steps": "out[1:9:2, :12:3] = x[:4, 2:10:2] + x[:4 : 2**31 - 1, :1]",
    "a bound from min": "out[0, 4 : min(4 + 16, x.shape[0])] = x[1, 4 : min(20, len(x))]",
    "a view sees a later write": "old = out[:9, :9]\nout[:9, :9] = x[:9, :9]\nout[:9, :9] = old.T + 1",
    "a copy does not": "old = out[:9, :9].copy()\nout[:9, :9] = x[:9, :9]\nout[:9, :9] += old.T",
    "an overlapping move": "for k in range(3):\n    out[:9, 1:12] = out[:9, :11] + x[:9, :11]",
    "scalars between tiles": "out[0, 0] += 1\nout[:9, :12] *= out[0, 0]\nout[1, 1] = out[:9, :12].sum()",
    "while": "k = t = 0\nwhile k < 12:\n t += x[:9, k : k + 4] @ x[:9, k : k + 4].T\n k += 4\nout[:9, :9] = t",
    "no turns": "t = 5.0\nfor k in range(i):\n    t = t + x[:9, :12]\nout[:9, :12] = t",
    "a loop that a tile ends": "t = x[:9, :12] + 1\nwhile t.max() < 100:\n    t = t * 2\nout[:9, :12] = t",
    "swaps": "a, b = x[0, :12], x[1, :12]\nfor k in range(5):\n    a, b = b, a + b\nout[0, :12] = a",
    "bools": "a, b = x[:9, :12] > 3, x[:9, :12] % 2 == 0\nout[:9, :12] = (a + b) * 2 + (a * ~b) + a.sum(axis=0)",
    "means": "out[0, :8] = x[:8, :8].mean(axis=0) + x[:8, :8].mean()\nout[1, 0] = x[20:24, 0].mean()",
    "argmax of all": "out[0, 0] = x[:16, :16].argmax()\nout[0, 1] = x[:16, 3].argmin()",
    "dot": "out[0, 0] = x[0, :16] @ x[1, :16]\nout[1, :9] = x[:9, :3].prod(axis=1)",
    "index tiles": "k = cb.arange(8, -1, -1)\nout[:9, :9] = x[k[:, None], k] + x[:9, k - 9]",
    "the last index wins": "out[cb.arange(9) // 4, cb.arange(9) % 2] = x[:9, 0]",
    "a product of what it wrote": "out[:9, :12] = x[:9, :12]\nout[:9, :9] = out[:9, :12] @ out[:9, :12].T",
}


@pytest.mark.parametrize("body", BODIES.values(), ids=BODIES)
def test_it_means_what_numpy_does(watched, body):
    agree(body, x=numbers(9, 12), out=numbers(9, 12)[::-1].copy())


def test_separated_indices_put_their_axis_first(watched):
    agree("out[:3, :5] = x[1, :5, cb.arange(3)]", x=numbers(2, 5, 4), out=numbers(3, 5))


@pytest.mark.parametrize("dtype", [np.bool_, np.int8, np.uint8, np.uint32, np.float16, np.int64, np.float64])
@pytest.mark.parametrize(
    "name", ["cpu", *(pytest.param(each, marks=pytest.mark.exhaustive) for each in ("vulkan", "wgpu"))]
)
def test_dtypes(name, dtype):
    body = """
        t = x[:16, :16]
        out[:16, :16] = cb.where(t.T > 0, t.T, t.max(axis=0))
        out[0, :16] = t.cumsum(axis=0).min(axis=1)
    """
    with rigs.open_device(name):
        agree(body, x=numbers(8, 8, dtype=dtype), out=numbers(8, 8, dtype=dtype))


@pytest.mark.parametrize("dtype", [np.int32, np.int64, np.float64])
def test_products_of_other_dtypes(watched, dtype):
    agree("out[:16, :16] = x[:16, :16] @ x[:16, :16].T", x=numbers(9, 12, dtype=dtype), out=numbers(9, 9, dtype=dtype))


def test_bf16(watched):
    x, out = cb.tensor(values := numbers(9, 16) % 4).astype(cb.bf16), cb.zeros((9, 9), cb.bf16)
    tiles.matmul.tiles(1, 1)(x, x.T, out, 16, 16, 8)
    np.testing.assert_array_equal(out.numpy(), values @ values.T)


def test_tiles_larger_than_shared_memory_pass_through_it_in_parts(cpu):
    with cb.device("cpu", debug=True, profile="portable"):
        agree("t = x[:96, :96] + 1\nout[:96, :96] = t @ t + t.T", x=numbers(90, 90), out=numbers(90, 90))


@cb.kernel
def effects(x: Array[f32], counts: Array[cb.i32], totals: Array[f32]):
    place = cb.atomic_add(counts, 0, 1)
    cb.atomic_add(totals[:4], x[cb.index(), :4])
    cb.atomic_add(totals, slice(4 + place, 5 + place), 1.0)
    print("once")


def test_an_effect_happens_once_for_each_index(device, capfd):
    x, counts, totals = numbers(3, 4), np.zeros(1, np.int32), np.zeros(7, np.float32)
    effects.tiles(3)(x, counts, totals)
    assert (counts.tolist(), totals.tolist()) == ([3], [*x.sum(axis=0), 1, 1, 1])
    assert capfd.readouterr().out.count("once") == 3


@cb.func
def running_scores(x, out):
    out[:16, :16] = cb.cumulative_sum(cb.maximum(cb.matmul(x[:16, :16], x[:16, :16].T, dtype=f32), 150), axis=1)


@cb.kernel
def calls_running_scores(x, out):
    running_scores(x, out)


def test_a_helper_also_runs_on_the_host(cpu):
    x, (on_host, in_kernel) = numbers(9, 12, dtype=np.float16), np.zeros((2, 9, 9), np.float32)
    running_scores(x, on_host)
    calls_running_scores.tiles(1)(x, in_kernel)
    np.testing.assert_array_equal(
        [on_host, in_kernel], [np.maximum(x.astype(int) @ x.astype(int).T, 150).cumsum(1)] * 2
    )


FAULTS = {
    "out[:4, :8] = x[:4, :8] + x[7:11, :8]": "axes of length 4 and 2 do not broadcast",
    "out[:4, 8:16] = x[:4, :8]": "an axis of length 8 does not fit a slice of 4",
    "out[:4, :4] = x[:4, :16] @ x[:16, :4]": "12 columns cannot be multiplied by one with 9 rows",
    "out[0, 0] = x[20:24, 0].max()": "an empty axis has no maximum",
    "out[0, :4] = x[9, :4]": "index 9 is out of range for axis 0 of `x` of length 9",
    "out[0, :4] = x[0, cb.arange(4) * 4]": "index 12 is out of range for axis 1 of `x` of length 12",
    "out[0, : min(4, i - 1)] = 0": "this slice has 11 elements, and its tile has room for 4",
}


@pytest.mark.parametrize(("body", "message"), FAULTS.items())
def test_what_only_the_run_can_tell_is_reported_with_its_line(watched, body, message):
    with pytest.raises((cb.KernelAssertionError, cb.BoundsError), match=re.escape(message)) as caught:
        tile_programs.compiled(source_of(body)).tiles(1)(numbers(9, 12), numbers(9, 12))
    assert body in str(caught.value)


MISTAKES = {
    "t = x[0, :]": "greatest length of this slice is not known",
    "t = x[0, i:2]": "greatest length of this slice is not known",
    "t = x[0, 4:0:-1]": "must be positive",
    "t = x[:4]": "has 2 axes, but is given 1",
    "t = x[:4, :4, None]": "would have 3 axes",
    "t = x[:4, :4] + x[:4, :8]": "a tile of 4 by 4 f32 and a tile of 4 by 8 f32 do not broadcast",
    "t = x[:4, :8] @ x[:4, :8]": "cannot be multiplied",
    "out[:4, 0] = x[:4, :4]": "does not fit a slice of 4",
    "t = 1 if x[0, :4] > 0 else 2": "neither true nor false",
    "t = x[0, x[0, :4] > 0]": "cannot be indexed by a tile of 4 bool",
    "t = (x[0, :4] + 1)[0]": "only to add an axis",
    "t = x[0, :4]; t += 1": "may change the array `x` too",
    "t = x[0, :4] + 1; u = t; t += 1": "may change `u` too",
    "t = out[0, :4] if i else x[0, :4]; out[0, :4] = 1; out[1, :4] = t": "Add `.copy()`",
    "t = x[0, :4] if i else x[0, :8]": "a tile of 4 f32 on one path and a tile of 8 f32 on another",
    "t = cb.UNIT_POS": "no meaning in a `tiles` launch",
    "out[:1024, :1024] = 0": "262,144 elements there, such as 512 by 512",
}


@pytest.mark.parametrize(("body", "message"), MISTAKES.items())
def test_a_mistake_is_refused_at_its_line(cpu, body, message):
    with pytest.raises(cb.CompileError, match=re.escape(message)) as caught:
        tile_programs.compiled(source_of(body)).tiles(1)(numbers(9, 12), numbers(9, 12))
    assert body in str(caught.value)


def test_the_size_that_a_refusal_names_fits(cpu):
    x, out = numbers(9, 9), numbers(9, 9)
    with cb.device("cpu", profile="portable"):
        with pytest.raises(cb.CompileError, match=r"shared memory(?s:.*)One of (\d+) by (\d+) fits") as caught:
            tiles.matmul.tiles(1, 1)(x, x, out, 4, 4096, 4)
        tiles.matmul.tiles(1, 1)(x, x, out, *map(int, re.findall(r"(\d+) by (\d+) fits", str(caught.value))[0]), 4)
    np.testing.assert_array_equal(out, x @ x)


@pytest.mark.parametrize(("profile", "size"), [(None, 64), (None, 80), ("portable", 64)])
def test_attention_on_each_profile(cpu, rng, profile, size):
    q, k, v = rng.standard_normal((3, 1, 65, size)).astype(np.float16)
    out = np.zeros_like(q)
    with cb.device("cpu", debug=True, profile=profile):
        tiles.attend.tiles(1, 2)(q, k, v, out, size)
    np.testing.assert_allclose(out, tiles.numpy_softmax(q.astype(np.float64) @ k.mT / math.sqrt(size)) @ v, atol=2e-3)


def test_a_causal_mask_from_the_clipped_shape(watched):
    body = """
        rows, total = slice(i * 16, i * 16 + 16), 0.0
        for start in range(0, rows.stop, 16):
            keys = x[start : start + 16, :32]
            scores = cb.matmul(x[rows, :32], keys.T, dtype=f32)
            down, across = rows.start + cb.arange(scores.shape[0]), start + cb.arange(scores.shape[1])
            total += cb.matmul(cb.where(across <= down[:, None], scores, 0).astype(f16), keys, dtype=f32)
        out[rows, :32] = total
    """
    agree(body, 3, x=numbers(33, 24, dtype=np.float16), out=numbers(33, 24))


@pytest.mark.parametrize("name", ["cpu", "vulkan"])
def test_halves_use_the_matrix_units(name):
    x, out = numbers(20, 24, dtype=np.float16), numbers(20, 20)
    with rigs.open_device(name) as device:
        tiles.matmul.tiles(1, 2)(x, x.T, out, 32, 16, 16)
    np.testing.assert_array_equal(out, x.astype(np.float32) @ x.T)
    program = list(tiles.matmul._definition.programs.values())[-1]
    assert bool(program.shader.products) == (bool(device.limits.fragments) and device.limits.hardware.has_matrix_units)


def test_a_word_of_shared_memory_does_not_misalign_the_fragments_after_it(cpu):
    """NVIDIA's driver then multiplies other elements, with no error. Software drivers do not mind."""
    body = "out[:16, :16] = cb.matmul((x[:16, :16] + x[0, :4].sum()).astype(f16), x[:16, :16].astype(f16), dtype=f32)"
    kernel, x = tile_programs.compiled(source_of(body)), numbers(16, 16)
    kernel.tiles(1)(x, x.copy())
    (program,) = kernel._definition.programs.values()
    lowered = lower_for_shaders(decode(program.shader.code), EMIT_TARGETS["spirv"])
    shared = [place for place in places(lowered.body) if getattr(place, "space", None) is Space.SHARED]
    assert len(shared) == 2
    assert all(memory.length * memory.element.size % 16 == 0 for memory in shared)


def test_a_loop_adds_products_straight_to_their_total(cpu):
    x = numbers(8, 8)
    tiles.matmul.tiles(1, 1)(x, x, x.copy(), 12, 12, 8)
    module = list(tiles.matmul._definition.programs.values())[-1].awaited_pipeline().module
    assert {Op.FMA, Op.ADD} & {i.op for i in instructions(module.body) if i.type is f32} == {Op.FMA}


def test_attention_reads_its_queries_once_and_has_two_barriers_in_its_loop(cpu):
    x = numbers(1, 8, 16, dtype=np.float16)
    tiles.attend.tiles(1, 1)(x, x, x, x.copy(), 16)
    module = list(tiles.attend._definition.programs.values())[-1].awaited_pipeline().module
    (loop,) = (statement for statement in walk(module.body) if isinstance(statement, Loop))
    inner = instructions(loop.body)
    assert {i.place.name for i in inner if i.op is Op.LOAD} == {"k", "v"}
    assert sum(i.op is Op.BARRIER for i in inner) == 2


def test_sums_keep_their_layout_through_a_branch_and_a_reduction(cpu):
    body = """
        peak = 0.0
        for k in range(0, len(x), 16):
            scores = cb.matmul(x[:32, :16], x[k : k + 16, :16].T, dtype=f32)
            if k > 0:
                scores = scores * 2
            peak = cb.maximum(peak, scores.max(axis=1, keepdims=True))
        out[:32, :1] = peak
    """
    kernel, x, out = tile_programs.compiled(source_of(body)), numbers(32, 16, dtype=np.float16), numbers(32, 1)
    kernel.tiles(1)(x, out)
    np.testing.assert_array_equal(out[:, 0], (x.astype(np.float32) @ x.T * np.repeat([1, 2], 16)).max(axis=1))
    (program,) = kernel._definition.programs.values()
    assert "scratch" not in {place.name for place in places(program.awaited_pipeline().module.body)}


def test_without_matrix_units_a_row_of_sums_is_reduced_within_a_plane(cpu):
    x = numbers(64, 64)
    kernel = tile_programs.compiled(source_of("out[:64] = (x[:64, :16] @ x[:16, :64]).max(axis=1)"))
    kernel.tiles(1)(x, out := np.zeros(64, np.float32))
    np.testing.assert_array_equal(out, (x[:, :16] @ x[:16]).max(axis=1))
    (program,) = kernel._definition.programs.values()
    assert "partials" not in {place.name for place in places(program.awaited_pipeline().module.body)}


def test_aligned_rows_move_as_vectors():
    def code(width):
        return tiles.softmax.tiles(1).emit("wgsl", numbers(1, width), numbers(1, width), 1024)

    assert code(1000).count("array<vec4<f32>>") == 2
    assert "array<vec4<f32>>" not in code(999)


@pytest.mark.parametrize("language", ["spirv", "wgsl", "msl"])
def test_emit(language):
    x = numbers(8, 8)
    code = tiles.matmul.tiles(1, 1).emit(language, x, x, x, 16, 16, 8)
    assert (b"a_tile" if language == "spirv" else "a_tile") in code


def test_the_emit_command(capfd):
    options = ["--target", "wgsl", "--tiles", "1", "--arg", "x=f32[:,:]", "--arg", "out=f32[:,:]", "--arg", "width=256"]
    assert not main(["emit", f"{tiles.__file__}:softmax", *options])
    assert "workgroupBarrier" in capfd.readouterr().out


def softmax(x, width=64):
    out = cb.zeros_like(x)
    tiles.softmax.tiles(x.shape[0])(x, out, width)
    return out


SHAPES = {"x": {0: cb.Dim("rows", max=8), 1: cb.Dim("columns", max=64)}}


@pytest.mark.parametrize("name", ["cpu", "vulkan"])
def test_one_plan_serves_variable_sizes(name, traces):
    with rigs.open_device(name):
        fast = cb.jit(lambda x: softmax(x), dynamic_shapes=SHAPES)
        for x in (numbers(4, 64), numbers(3, 9), numbers(8, 40)):
            np.testing.assert_allclose(fast(cb.tensor(x)).numpy(), tiles.numpy_softmax(x), rtol=1e-5)
    assert len(traces) == 1


@pytest.mark.parametrize("name", ["cpu", "vulkan"])
def test_export(name, tmp_path):
    with rigs.open_device(name) as device:
        cb.deploy.export(lambda x: softmax(x), (numbers(4, 16),), tmp_path / "tiles.cube", dynamic_shapes=SHAPES)
        found = cb.deploy.load(tmp_path / "tiles.cube", device)(x := numbers(3, 41))
    np.testing.assert_allclose(found, tiles.numpy_softmax(x), rtol=1e-5)


@cb.kernel
def double(x: Array[f32], out: Array[f32], size: Const[int]):
    part = slice(cb.index() * size, (cb.index() + 1) * size)
    out[part] = 2 * x[part]


def test_autotune_passes_over_a_size_that_does_not_fit_and_the_profiler_names_the_kernel(cpu):
    @cb.autotune({"size": [1 << 20, 32]}, progress=False)
    def doubled(x, size):
        double.tiles(-(-len(x) // size))(x, out := cb.zeros_like(x), size)
        return out

    x = cb.arange(100.0)
    assert doubled(x).tolist() == list(range(0, 200, 2))
    assert doubled.settings == {"size": 32}
    with cb.profile() as profile:
        doubled(x).numpy()
    assert "double" in str(profile)

"""Matmul against NumPy in float64, with every tiling forced in turn."""

import re

import numpy as np
import pytest

import cubepy as cb
from cubepy.dsl.types import F32
from cubepy.kernels.heuristics.matmul import FRAGMENT_SHAPES, register_tilings
from cubepy.kernels.matmul import fragments
from cubepy.kernels.matmul.gemv import DirectGemv, GroupGemv
from tests import rigs
from tests.kernels.forcing import REGISTER_TILINGS, for_hardware, fragment_tilings, multiplying_by, slow

# The largest error, relative to the sum of the products' magnitudes: one rounding of the result for
# halves, whose sums are f32, and a few for f32.
TOLERANCE = {"f32": 1e-6, "f16": 6e-4, "bf16": 4e-3}


def require_matmul(a, b):
    left, right = a.numpy().astype(np.float64), b.numpy().astype(np.float64)
    product = a @ b
    assert product.dtype is a.dtype
    assert product.shape == (left @ right).shape
    error, scale = np.abs(product.numpy() - left @ right), np.abs(left) @ np.abs(right)
    assert (error <= TOLERANCE[str(a.dtype)] * scale).all(), (error / scale).max()


def operand(rng, shape, dtype, transposed=False):
    if transposed:
        return cb.tensor(rng.standard_normal((*shape[:-2], shape[-1], shape[-2])), dtype).mT
    return cb.tensor(rng.standard_normal(shape), dtype)


@pytest.mark.parametrize(
    ("left", "right"),
    [
        ((1, 1), (1, 1)),
        ((33, 17), (17, 65)),
        ((64, 48), (48, 32)),
        ((5,), (5,)),
        ((7,), (3, 7, 2)),
        ((3, 2, 7), (7,)),
        ((2, 1, 5, 9), (3, 9, 6)),
        ((4, 5, 9), (9, 6)),
        ((3, 0), (0, 4)),
        ((0, 3), (3, 4)),
        ((0, 2, 3), (0, 3, 4)),
    ],
    ids=str,
)
def test_shapes(library_device, rng, left, right):
    require_matmul(operand(rng, left, cb.f32), operand(rng, right, cb.f32))


@pytest.mark.parametrize("dtype", [cb.f32, cb.f16], ids=str)
@pytest.mark.parametrize("transposed", [(False, False), (False, True), (True, False), (True, True)], ids=str)
def test_transposed_batches(library_device, rng, dtype, transposed):
    require_matmul(operand(rng, (2, 40, 72), dtype, transposed[0]), operand(rng, (2, 72, 48), dtype, transposed[1]))


@pytest.mark.parametrize("dtype", [cb.f32, cb.f16, cb.bf16], ids=str)
def test_slices_of_larger_arrays(library_device, rng, dtype):
    a, b = operand(rng, (40, 50), dtype), operand(rng, (60, 45), dtype)
    require_matmul(a[3:36, ::-2], b[1:51:2, 5:40])


@pytest.mark.parametrize("dtype", [cb.f32, cb.f16], ids=str)
def test_what_lies_beside_an_operand_does_not_leak_in(library_device, rng, dtype):
    padded = np.full((2, 48, 48), np.nan)
    padded[:, 8:32, 8:32] = rng.standard_normal((2, 24, 24))
    both = cb.tensor(padded, dtype)
    require_matmul(both[0, 8:32, 8:32], both[1, 8:32, 8:32])


def test_halves_are_summed_in_f32(library_device):
    ones = cb.ones((8, 4096), cb.f16)  # an f16 sum would stop growing at 2,048
    np.testing.assert_array_equal((ones @ ones.T).numpy(), np.full((8, 8), 4096))


def test_integers_are_exact_and_wrap_with_a_dtype(library_device, rng):
    a, b = rng.integers(-(2**31), 2**31, (2, 19, 19), np.int32)
    np.testing.assert_array_equal(cb.matmul(cb.tensor(a), cb.tensor(b), dtype=cb.i32).numpy(), a @ b)


@pytest.mark.parametrize("number", range(len(REGISTER_TILINGS)))
def test_each_register_tiling(library_device, rng, number):
    offered = list(register_tilings(library_device.limits, F32))
    tiling = offered[min(number, len(offered) - 1)]
    rows, columns, depth = tiling.rows + 4, tiling.columns + 8, 3 * tiling.depth + 4
    with multiplying_by(tiling):
        require_matmul(operand(rng, (rows, depth), cb.f32), operand(rng, (depth, columns), cb.f32))


@pytest.mark.parametrize("dtype", [np.int32, np.float16])
def test_sliced_k_and_split_k_with_ragged_edges(vulkan, rng, dtype):
    a, b = (rng.integers(-2, 3, shape).astype(dtype) for shape in ((2, 19, 263), (2, 263, 35)))
    with multiplying_by(next(tiling for tiling in REGISTER_TILINGS if tiling.slices > 1), splits=2):
        np.testing.assert_array_equal((cb.tensor(a) @ cb.tensor(b)).numpy(), a.astype(int) @ b.astype(int))


# By how much the tile is passed, the whole steps, what is left of the depth, and the splits.
EDGES = {"aligned": (8, 3, 8, 1), "ragged": (3, 3, 3, 1), "split-K": (6, 3, 6, 2), "whole steps": (8, 17, 0, 3)}
SMALL_TILING = len(FRAGMENT_SHAPES) - 3


def tilings_and_edges():
    for number in range(len(FRAGMENT_SHAPES)):
        for name, edge in EDGES.items():
            case = pytest.param if number == SMALL_TILING else slow if name == "aligned" else for_hardware
            yield case(number, *edge, id=f"{number}-{name}")


@pytest.mark.parametrize(("number", "extra", "steps", "rest", "splits"), list(tilings_and_edges()))
def test_each_fragment_tiling(vulkan, rng, number, extra, steps, rest, splits):
    offered = fragment_tilings(vulkan)
    tiling = offered[min(number, len(offered) - 1)]
    rows, columns, depth = tiling.rows + extra, tiling.columns + extra, steps * tiling.depth + rest
    with multiplying_by(tiling, splits):
        require_matmul(operand(rng, (2, rows, depth), cb.f16), operand(rng, (2, depth, columns), cb.f16))


@pytest.mark.parametrize("method", [REGISTER_TILINGS[-1], DirectGemv(), GroupGemv(8)], ids=str)
def test_splits_of_the_depth_add_up(library_device, rng, method):
    with multiplying_by(method, splits=3):
        require_matmul(operand(rng, (2, 3, 204), cb.f32), operand(rng, (2, 204, 12), cb.f32, transposed=True))


@pytest.mark.parametrize("dtype", [cb.f32, cb.f16], ids=str)
@pytest.mark.parametrize(("rows", "depth", "columns"), [(1, 512, 24), (2, 4104, 5), (3, 333, 7), (21, 600, 1)])
@pytest.mark.parametrize("transposed", [False, True])
def test_gemv(library_device, rng, dtype, rows, depth, columns, transposed):
    a, b = operand(rng, (rows, depth), dtype, not transposed), operand(rng, (depth, columns), dtype, transposed)
    require_matmul(a, b)


def test_halves_go_to_the_matrix_units_where_there_are_some(vulkan, rng):
    a, b = operand(rng, (40, 72), cb.f16), operand(rng, (72, 48), cb.f16)
    product = cb.jit(cb.matmul)
    product(a, b)
    assert product.plan.kernels[0].startswith("fragment_matmul") == ("fragments" in vulkan.features)


def test_tuning_finds_every_choice_right(vulkan, rng, capfd):
    a, b = operand(rng, (1, 1100), cb.f32), operand(rng, (1100, 52), cb.f32)
    with cb.tuning():
        require_matmul(a, b)
    assert re.search(r"tuned matmul .* ([2-9]) of \1 tried, 0 rejected", capfd.readouterr().err.replace("(", ""))


def test_more_rows_of_tiles_than_one_band(library_device, rng):
    require_matmul(operand(rng, (32 * 11 + 1, 17), cb.f32), operand(rng, (17, 65), cb.f32))


@pytest.mark.parametrize(
    ("left", "right", "message"),
    [
        ((2, 3), (4, 5), r"shapes \(2, 3\) and \(4, 5\): 3 columns against 4 rows"),
        ((2, 2, 3), (3, 3, 4), "cannot broadcast the leading axes"),
        ((), (3,), "needs an axis on both sides"),
    ],
)
def test_shapes_that_do_not_fit(cpu, left, right, message):
    with pytest.raises(ValueError, match=message):
        cb.ones(left) @ cb.ones(right)


@pytest.mark.parametrize("name", ["cpu-audit"])
def test_units_that_a_tile_has_no_vector_for_read_nothing_beyond_it(name, rng):
    """As with Metal's small fragments, or with planes of 128."""
    with rigs.open_device(name) as device:
        tiling = fragments.Tiling((8, 8, 8), device.limits.plane_size, (2, 2), (1, 1, 1))
        depth = 16 * tiling.depth
        with multiplying_by(tiling, 1):
            require_matmul(operand(rng, (16, depth), cb.f16, transposed=True), operand(rng, (depth, 16), cb.f16))


@pytest.mark.parametrize("rows", [1, 3, 40])
def test_halves_give_unrounded_sums_where_f32_is_asked(rows, device, rng):
    a, b = (rng.uniform(100, 200, shape).astype(np.float16) for shape in ((rows, 128), (128, 24)))
    for found in (
        cb.matmul(cb.tensor(a), b, dtype=cb.f32),
        cb.einsum("ij,jk", cb.tensor(a), cb.tensor(b), dtype=cb.f32),
    ):
        np.testing.assert_allclose(found.numpy(), a.astype(np.float32) @ b.astype(np.float32), rtol=1e-5, strict=True)


@pytest.mark.parametrize("number", [0, SMALL_TILING, for_hardware(4)])
def test_fragments_give_unrounded_sums(vulkan, rng, number):
    offered = fragment_tilings(vulkan)
    tiling = offered[min(number, len(offered) - 1)]
    a, b = (rng.integers(100, 200, shape) for shape in ((tiling.rows + 3, 40), (40, tiling.columns + 8)))
    with multiplying_by(tiling):
        found = cb.matmul(cb.tensor(a, cb.f16), cb.tensor(b, cb.f16), dtype=cb.f32)
        np.testing.assert_array_equal(found.numpy(), a @ b)
        # The same sums on their way to halves, which are stored in wider vectors.
        scaled = (cb.matmul(cb.tensor(a, cb.f16), cb.tensor(b, cb.f16), dtype=cb.f32) / 1024).astype(cb.f16)
        np.testing.assert_array_equal(scaled.numpy(), (a @ b / 1024).astype(np.float16))

"""Cooperative-matrix fragments, in the sizes that each device lists."""

import numpy as np
import pytest

import cubepy as cb
from cubepy import Array, Const, bf16, f16, f32, i32
from tests import rigs

TOTALS = {"f16": f16, "f32": f32}


def shapes_of(device):
    """(rows, columns, depth, dtype of the sum). A device without any is asked for one, to be refused."""
    return [(m, n, k, TOTALS[total]) for m, n, k, total in device.limits.fragments or [(16, 16, 16, "f32")]]


def square_shape(device):
    return next(shape for shape in shapes_of(device) if shape[0] == shape[1] == shape[2] and shape[3] is f32)


def plane_size(device):
    return device.limits.plane_size or 32


def small_integers(rng, *shape):
    """Their products and sums are exact in f16."""
    return rng.integers(-3, 4, shape).astype(np.float16)


@cb.kernel
def multiply(a: Array[f16], b: Array[f16], c: Array, shape: Const[tuple], transposed: Const[bool]):
    """`c += a @ b`, a tile to each plane. With `transposed`, all three are stored by columns."""
    m, n, k, total = shape
    row, column = cb.CUBE_POS * m, cb.PLANE_POS * n
    at = column * c.shape[1] + row if transposed else row * c.shape[1] + column
    sums = cb.load_fragment(cb.fragment_type("sum", total, m, n), c, at, c.shape[1], transposed)
    for step in range(0, a.shape[0 if transposed else 1], k):
        left_at = step * a.shape[1] + row if transposed else row * a.shape[1] + step
        right_at = column * b.shape[1] + step if transposed else step * b.shape[1] + column
        left = cb.load_fragment(cb.fragment_type("a", f16, m, k), a, left_at, a.shape[1], transposed)
        right = cb.load_fragment(cb.fragment_type("b", f16, k, n), b, right_at, b.shape[1], transposed)
        sums = cb.mma(left, right, sums)
    cb.store_fragment(sums, c, at, c.shape[1], transposed=transposed)


@pytest.mark.parametrize("transposed", [False, True])
@rigs.needs("fragments")
def test_every_listed_product(device, rng, transposed):
    for m, n, k, total in shapes_of(device):
        a, b = small_integers(rng, 3 * m, 4 * k), small_integers(rng, 4 * k, 2 * n)
        c = small_integers(rng, 3 * m, 2 * n).astype(total.dtype)
        expected = c + a.astype(np.float64) @ b.astype(np.float64)
        operands = (a.T, b.T, c.T) if transposed else (a, b, c)
        multiply[3, 2 * plane_size(device)](*operands, (m, n, k, total), transposed)
        np.testing.assert_array_equal(c, expected)


@rigs.needs("fragments")
def test_sums_in_f32_keep_what_f16_would_lose(device):
    m, n, k, _ = shape = square_shape(device)
    a, b, c = np.full((m, k), 255, np.float16), np.full((k, n), 255, np.float16), np.ones((m, n), np.float32)
    multiply[1, plane_size(device)](a, b, c, shape, False)
    assert (c == 255 * 255 * k + 1).all()


@pytest.mark.parametrize("lanes", [1, 2, 8])
@rigs.needs("fragments")
def test_through_padded_shared_tiles_that_are_filled_by_vectors(device, rng, lanes):
    n = square_shape(device)[0]

    @cb.kernel
    def square(x: Array[f16], out: Array[f32]):
        tile, result = cb.shared(f16, (n + 1, n + 8)), cb.shared(f32, (n, n))
        for k in range(cb.UNIT_POS, n * n // lanes, cb.CUBE_DIM):
            row, column = divmod(k * lanes, n)
            tile.vectors(lanes)[((row + 1) * (n + 8) + column) // lanes] = x.vectors(lanes)[k]
        cb.sync_cube()
        left = cb.load_fragment(cb.fragment_type("a", f16, n, n), tile, n + 8, n + 8)
        right = cb.load_fragment(cb.fragment_type("b", f16, n, n), tile, n + 8, n + 8, transposed=True)
        cb.store_fragment(cb.mma(left, right, cb.fragment_type("sum", f32, n, n)(0.5)), result, 0, n)
        cb.sync_cube()
        for k in range(cb.UNIT_POS, n * n // 4, cb.CUBE_DIM):
            out.vectors(4)[k] = result.vectors(4)[k] * 2

    x, out = small_integers(rng, n, n), np.zeros((n, n), np.float32)
    square[1, plane_size(device)](x, out)
    np.testing.assert_array_equal(out, 2 * (x.astype(np.float64) @ x.T + 0.5))


@rigs.needs("fragments")
def test_local_arrays_conversion_and_planes_that_go_their_own_way(device, rng):
    n = square_shape(device)[0]
    A, B, Sum = (cb.fragment_type(role, dtype, n, n) for role, dtype in (("a", f16), ("b", f16), ("sum", f32)))

    @cb.kernel
    def accumulate(x: Array[f16], out: Array[f16]):
        sums = cb.local(Sum, 2)
        left = cb.load_fragment(A, x, 0, n)
        if cb.PLANE_POS == 1:
            left = A(1)
        for turn in range(cb.PLANE_POS + 1):
            sums[(turn + cb.PLANE_POS) % 2] = cb.mma(left, B(turn + 1), sums[(turn + cb.PLANE_POS) % 2])
        if cb.PLANE_POS == 3:
            return
        for k in cb.unroll(range(2)):
            cb.store_fragment(cb.fragment_type("sum", f16, n, n)(sums[k]), out, (cb.PLANE_POS * 2 + k) * n * n, n)

    x, out = small_integers(rng, n, n), np.zeros((4, 2, n, n), np.float16)
    accumulate[1, 4 * plane_size(device)](x, out)
    expected = np.zeros(out.shape)
    for plane in range(3):
        for turn in range(plane + 1):
            expected[plane, (turn + plane) % 2] += (np.ones((n, n)) if plane == 1 else x) @ np.full((n, n), turn + 1)
    np.testing.assert_array_equal(out, expected)


@cb.kernel
def copy_tile(x: Array[f32], out: Array[f32], source: i32, target: i32, stride: i32, n: Const[int]):
    tile = cb.load_fragment(cb.fragment_type("sum", f32, n, n), x, source, stride)
    cb.store_fragment(tile, out, target, n)


@rigs.needs("fragments")
def test_a_tile_out_of_range_or_misaligned_is_reported(device):
    n = square_shape(device)[0]
    launch, x = copy_tile[1, plane_size(device)], cb.ones(n * n + 4)
    for source, stride in [(8, n), (1, n), (-4, n), (0, n + 4), (0, n - 1), (0, -n), (2**31 - 4, n), (0, 2**30)]:
        out = cb.full(n * n, 5.0)
        launch(x, out, source, 0, stride, n)
        with pytest.raises(cb.BoundsError) as caught:
            device.sync()
        assert str(caught.value).splitlines()[0] == (
            f"{rigs.place_of(copy_tile, 'load_fragment')}: in kernel `copy_tile`, a fragment at offset {source} "
            f"with stride {stride} is misaligned, or out of range for `x` of length {n * n + 4}"
        )
        assert not out.numpy().any()
    launch(x, out, 4, 4, n, n)
    with pytest.raises(cb.BoundsError, match="out of range for `out`"):
        device.sync()
    assert not out.numpy().any()
    launch(x, out, 4, 0, n, n)
    assert out.numpy().all()


@rigs.needs("fragments")
def test_sizes_that_the_device_lacks_are_named(device):
    n, x = square_shape(device)[0], cb.ones(1024)
    copy_tile[1, plane_size(device)](x, cb.zeros(1024), 0, 0, n, n)
    with pytest.raises(cb.DeviceError, match=f"a fragment size that .* lacks. It has .*{n}x{n}x{n} into f32"):
        copy_tile[1, plane_size(device)](x, cb.zeros(1024), 0, 0, 12, 12)
    with pytest.raises(cb.LaunchError, match=f"cube size must be a multiple of {plane_size(device)}"):
        copy_tile[1, plane_size(device) + 1](x, cb.zeros(1024), 0, 0, n, n)


A, B, SUM = (cb.fragment_type(role, f16, 16, 16) for role in ("a", "b", "sum"))


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (cb.func(lambda x: cb.mma(B(0), A(0), SUM(0))), 'Give an "a" of M by K'),
        (cb.func(lambda x: cb.mma(A(0), B(0), 0.0)), "expected a fragment, not"),
        (cb.func(lambda x: SUM(0) * 2), "fragments have no arithmetic"),
        (cb.func(lambda x: B(A(0))), "A conversion changes only the dtype"),
        (cb.func(lambda x: cb.fragment_type("a", f32, 16, 16)(0)), 'an "a" or "b" fragment holds f16 or bf16'),
        (cb.func(lambda x: cb.fragment_type("sum", bf16, 16, 16)(0)), "f32 or f16, not bf16"),
        (cb.func(lambda x: cb.mma(cb.fragment_type("a", bf16, 16, 16)(0), B(0), SUM(0))), "Give both the same dtype"),
        (cb.func(lambda x: cb.fragment_type("a", bf16, 16, 16)(A(0))), "into a shared array of bf16, and load"),
        (cb.func(lambda x: cb.local(cb.fragment_type("sum", i32, 16, 16), 2)), "f32 or f16, not i32"),
        (cb.func(lambda x: cb.fragment_type("c", f16, 16, 16)), "a fragment's role is"),
        (cb.func(lambda x: cb.load_fragment(A, x, 0, 20)), "multiples of 8 elements"),
        (
            cb.func(lambda x: cb.load_fragment(A, cb.shared(f32, 256), 0, 16)),
            "Use a shared array or an argument of f16",
        ),
        (cb.func(lambda x: cb.load_fragment(A, x, cb.UNIT_POS * 8, 16)), "the same operands in every unit"),
        (cb.func(lambda x: cb.store_fragment(A(0), x, 0, 16) if cb.UNIT_POS else None), "not reached by every unit"),
    ],
)
def test_mistakes(cpu, mistake, message):
    @cb.kernel
    def apply(x: Array[f16]):
        mistake(x)

    with pytest.raises(cb.CompileError, match=message):
        apply[1, 32](cb.zeros(512, dtype=f16))

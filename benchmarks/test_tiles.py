"""The tile kernels of the tutorial, beside the library's own kernels and Triton's."""

import importlib.util
import math

import numpy as np
import pytest

import cubepy as cb
from benchmarks.test_matmul import random, require_matmul
from cubepy.nn import functional
from examples import tiles

pytestmark = pytest.mark.parametrize("gpu", ["vulkan"], indirect=True)

# Rows, columns and depth. The target is for the first of each dtype.
TILINGS = {
    "f16": [(128, 128, 32), (128, 128, 64), (128, 256, 32), (64, 64, 32)],
    "f32": [(128, 128, 16), (128, 128, 8), (128, 128, 32), (64, 64, 16)],
}


@pytest.mark.parametrize(("dtype", "tiling"), [(dtype, each) for dtype in TILINGS for each in TILINGS[dtype]], ids=str)
def test_matmul(compare, gpu, small, dtype, tiling):
    size, target = 72 if small else 4096, 0.85 if tiling == TILINGS[dtype][0] else None
    left, right = random(0, (size, size), dtype), random(1, (size, size), dtype)
    a, b = cb.tensor(left), cb.tensor(right)
    out = cb.zeros_like(a)

    def ours():
        tiles.matmul.tiles(-(-size // tiling[0]), -(-size // tiling[1]))(a, b, out, *tiling)

    ours()
    require_matmul(out, left, right, dtype)
    name, peer = (
        f"tile matmul {size}, {dtype}, {'x'.join(map(str, tiling))}",
        ("the library", lambda: cb.realize(a @ b), gpu.sync),
    )
    compare(name, ours, peer, repeats=10, work=2 * size**3 / 1e12, unit="TFLOP/s", target=target)


@pytest.mark.parametrize("name", ["softmax", "layer_norm"])
def test_rows(compare, gpu, torch, small, name):
    size = 100 if small else 8192
    arrays = [random(0, (size, size), "f32") * 8, random(1, size, "f32"), random(2, size, "f32")]
    some = arrays[0][::97].astype(np.float64)
    if name == "softmax":
        arrays, exact = arrays[:1], tiles.numpy_softmax(some)
    else:
        normalized = (some - some.mean(1, keepdims=True)) / np.sqrt(some.var(1, keepdims=True) + 1e-5)
        exact = normalized * arrays[1] + arrays[2]
    operands, out = list(map(cb.tensor, arrays)), cb.zeros((size, size))

    def ours():
        getattr(tiles, name).tiles(size)(*operands, out, size)

    ours()
    assert np.abs(out.numpy()[::97] - exact).max() < 1e-5 * np.abs(exact).max()
    peer = ("Triton", None, None)
    if torch is not None and importlib.util.find_spec("triton"):
        from benchmarks.peers.triton_rows import prepared

        theirs, their_out = prepared(name, *arrays)
        theirs()
        assert np.abs(their_out.cpu().numpy()[::97] - exact).max() < 1e-5 * np.abs(exact).max()
        peer = ("Triton", theirs, torch.cuda.synchronize)
    title, work = f"tile {name.replace('_', ' ')}, {size} x {size}", 2 * arrays[0].nbytes / 1e9
    compare(title, ours, peer, repeats=50, work=work, unit="GB/s", target=0.95)


@pytest.mark.parametrize("size", [64, 128])
def test_attention(compare, gpu, small, size):
    heads, tokens = (1, 72) if small else (16, 4096)
    arrays = np.random.default_rng(0).standard_normal((3, heads, tokens, size), np.float32).astype(np.float16)
    q, k, v = map(cb.tensor, arrays)
    out, batched = cb.zeros_like(q), [cb.tensor(array[None]) for array in arrays]

    def ours():
        tiles.attend.tiles(heads, -(-tokens // 64))(q, k, v, out, size)

    ours()
    rows, (query, key, value) = np.linspace(0, tokens - 1, 16).astype(int), arrays.astype(np.float64)
    exact = tiles.numpy_softmax(query[:, rows] @ key.mT / math.sqrt(size)) @ value
    assert np.abs(out.numpy()[:, rows] - exact).max() < 5e-3 * np.abs(exact).max()
    library = cb.jit(functional.scaled_dot_product_attention)
    peer = ("the library", lambda: library(*batched), gpu.sync)
    compare(f"tile attention, {heads} x {tokens:,} x {size}", ours, peer, repeats=5, unit="ms", target=0.7)

"""A layer with packed weights, for one token and for a prompt, beside the same layer in halves."""

import functools

import numpy as np
import pytest

import cubepy as cb
from cubepy.kernels.matmul import weight_formats
from cubepy.tensors.ops import packing

pytestmark = pytest.mark.parametrize("gpu", ["vulkan"], indirect=True)

FORMATS = {
    "int4": weight_formats.symmetric(4),
    "int8": weight_formats.symmetric(8),
    "MatMulNBits": weight_formats.offset(4),
    "MatMulNBits with zero points": weight_formats.affine(4, has_packed_zero_points=True),
}
BLOCK, LAYERS = 32, 16  # whose weights are more than a cache holds


@pytest.mark.parametrize("rows", [1, 256])
@pytest.mark.parametrize("name", FORMATS)
def test_layer(compare, gpu, small, name, rows):
    form, size, rng = FORMATS[name], 64 if small else 4096, np.random.default_rng(0)

    def random_bytes(count, bits):
        return cb.tensor(rng.integers(0, 256, (size, count * bits // 8), np.uint8))

    def layer():
        codes, scales = (
            random_bytes(size, form.bits),
            cb.tensor(rng.random((size, size // BLOCK)) / 2**form.bits, cb.f16),
        )
        tables = [scales, *(random_bytes(size // BLOCK, bits) for bits in form.tables[1:])]
        return functools.partial(packing.unpacked, codes, tables, (size, size), form, BLOCK, cb.f16)

    layers = [layer() for _ in range(2 if small else LAYERS)]
    weights, x = [each().copy() for each in layers], cb.tensor(rng.standard_normal((rows, size)), cb.f16)
    exact = x.numpy().astype(np.float64) @ weights[0].numpy().T
    cb.realize(*weights)
    packed, halves = (
        cb.jit(lambda x: [x @ each().T for each in layers]),
        cb.jit(lambda x: [x @ each.T for each in weights]),
    )
    assert np.abs(packed(x)[0].numpy() - exact).max() < 2e-3 * np.abs(exact).max()
    halves(x)
    peer = "f16 weights", lambda: halves(x), gpu.sync
    compare(f"{len(layers)} layers of {size}, {rows} rows, {name}", lambda: packed(x), peer, repeats=10)

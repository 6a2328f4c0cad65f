"""Softmax and layer norm in Triton, with a row in each program, as the tile kernels have it."""

import torch
import triton
import triton.language as tl

_tuned = triton.autotune([triton.Config({}, num_warps=warps) for warps in (4, 8, 16)], key=["width"])


@_tuned
@triton.jit
def _softmax(x, out, width, BLOCK: tl.constexpr):
    columns = tl.arange(0, BLOCK)
    places, inside = tl.program_id(0) * width + columns, columns < width
    row = tl.load(x + places, mask=inside, other=-float("inf"))
    shares = tl.exp(row - tl.max(row, axis=0))
    tl.store(out + places, shares / tl.sum(shares, axis=0), mask=inside)


@_tuned
@triton.jit
def _layer_norm(x, weight, bias, out, width, BLOCK: tl.constexpr):
    columns = tl.arange(0, BLOCK)
    places, inside = tl.program_id(0) * width + columns, columns < width
    row = tl.load(x + places, mask=inside, other=0.0)
    centred = tl.where(inside, row - tl.sum(row, axis=0) / width, 0.0)
    scaled = centred * tl.rsqrt(tl.sum(centred * centred, axis=0) / width + 1e-5)
    result = scaled * tl.load(weight + columns, mask=inside) + tl.load(bias + columns, mask=inside)
    tl.store(out + places, result, mask=inside)


def prepared(name, *arrays):
    """A call that launches the kernel of that name, and the tensor that it writes."""
    operands = [torch.from_numpy(array).cuda() for array in arrays]
    (rows, width), out = arrays[0].shape, torch.empty_like(operands[0])
    launcher = {"softmax": _softmax, "layer_norm": _layer_norm}[name][(rows,)]
    return lambda: launcher(*operands, out, width, BLOCK=triton.next_power_of_2(width)), out
